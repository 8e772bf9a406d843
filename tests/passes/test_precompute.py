import numpy as np
from hypothesis import given, settings

import pmlang as pm
from pmlang.ir import Role
from pmlang.ir.verify import verify
from pmlang.passes.precompute import split
from pmlang.passes.simplify import simplify
from pmlang.reference import evaluate
from tests.random_programs import assert_matches, random_programs


def run_split(program, known, feeds):
    ahead, rest = map(verify, split(program, known))
    assert set(ahead.inputs) <= set(known)
    return evaluate(rest, feeds | evaluate(ahead, feeds)), ahead, rest


@settings(max_examples=40)
@given(random_programs())
def test_the_two_parts_give_the_values_of_the_whole(case):
    program = simplify(pm.to_program(case.graph, list(case.expected), case.feeds).program)
    for known in (list(program.inputs)[::2], list(program.inputs)):
        assert_matches(run_split(program, known, case.feeds)[0], case.expected)


def test_weights_numbers_and_tables_are_computed_ahead_but_no_broadcast(rng):
    with pm.Node(name="staged") as graph:
        i, j = pm.indices(100, 100)
        w = pm.state("w", init_value=rng.random(100, np.float32))
        x, rate = pm.input("x", shape=(100, 100)), pm.parameter("rate")
        outer = pm.sqrt(w[i]) * w[j]
        pm.output("y")[i, j] = x[i, j] * outer * (1 - rate) + pm.cos(i * 0.5) + x[i, j] * (j * 0.25)
    feeds = {"x": rng.random((100, 100), np.float32), "w": w.init_value, "rate": 0.25}
    program = simplify(pm.to_program(graph, ["y"], feeds).program)
    known = [tensor for tensor, role in program.inputs.items() if role is not Role.DATA]
    results, ahead, rest = run_split(program, known, feeds)
    np.testing.assert_allclose(results["y"], graph("y", feeds), rtol=1e-5, atol=1e-6)
    assert max(tensor.size for tensor in ahead.outputs.values()) == 100
    assert {tensor.dtype.name for tensor in (*rest.inputs, *rest.producers)} == {"float32"}
