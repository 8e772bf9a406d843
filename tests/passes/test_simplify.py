import numpy as np
import pytest
from hypothesis import given, settings

import pmlang as pm
from pmlang.ir.verify import verify
from pmlang.passes.simplify import simplify
from pmlang.reference import evaluate, run_statements
from tests.random_programs import assert_matches, random_programs


def formula(function, x):
    with pm.Node(name="formula") as graph:
        i = pm.index(0, len(x) - 1)
        pm.output("y")[i] = function(pm.input("x", shape=x.shape)[i])
    return pm.to_program(graph, ["y"], {"x": x}).program


@settings(max_examples=60)
@given(random_programs())
def test_simplifying_keeps_values_and_leaves_only_real_scatters(case):
    program = verify(simplify(pm.to_program(case.graph, list(case.expected), case.feeds).program))
    assert_matches(run_statements(program, case.feeds), case.expected)
    assert all(any(s.can_fail for s in each.write.subscripts) for each in program.statements if each.write)


@pytest.mark.parametrize(
    ("function", "statements"),
    [
        (lambda x: (x * 1 - 0) / 1, 0),
        (lambda x: -(-x), 0),  # noqa: B002
        (lambda x: pm.cast("float32", pm.cast("float64", x)), 0),
        (lambda x: pm.cast("float32", pm.cast("float16", x)), 2),
        (lambda x: pm.maximum(pm.maximum(x, 0), 0), 1),
        (lambda x: pm.exp(x) + pm.exp(x), 2),
        (lambda x: x + 0, 1),
        (lambda x: x * 0, 1),
        (lambda x: x / 4 + x / 3 + x / 2.0**-140, 5),
        (lambda x: pm.sum([pm.index(0, 0)], x), 0),
    ],
)
def test_identities_keep_every_bit(function, statements):
    x = np.array([0.0, -0.0, 1.1, -3e38, 1e-44, np.inf, np.nan], np.float32)
    program = formula(function, x)
    simpler = verify(simplify(program))
    assert len(simpler.statements) == statements
    ours, theirs = (evaluate(each, {"x": x})["y"] for each in (simpler, program))
    np.testing.assert_array_equal(ours, theirs)
    assert np.signbit(ours[0]) == np.signbit(theirs[0])


def test_a_gather_from_a_constant_value_is_still_checked():
    with pm.Node(name="gather") as graph:
        i, table = pm.index(0, 1), pm.temp("table", shape=(3,))
        table.write(1.0)
        pm.output("y")[i] = table[pm.input("ids", shape=(2,))[i]]
    feeds = {"ids": np.array([0, 3])}
    with pytest.raises(pm.SubscriptError):
        evaluate(simplify(pm.to_program(graph, ["y"], feeds).program), feeds)
