"""Arrays that are too large to store are made a slice at a time."""

import numpy as np
import pytest

import pmlang as pm
from pmlang.ir.verify import verify
from pmlang.passes.loops.slicing import in_slices
from pmlang.reference import evaluate
from tests.changing_sizes import family


def table(given, m, n):
    a, b, t, (i, j, c) = given("a", m, 3), given("b", n, 3), pm.temp("t", shape=(m, n)), pm.indices(m, n, 3)
    t[i, j] = pm.sum([c], a[i, c] * b[j, c])
    return t, i, j


def folds_both_ways(given, m, n):
    t, i, j = table(given, m, n)
    pm.output("y")[i] = pm.argmax([j], t[i, j])
    pm.output("z")[j] = pm.sum([i], t[i, j]) + pm.max([i], -pm.abs(t[i, j]))


def softmax_of_columns(given, m, n):
    t, i, j = table(given, m, n)
    raised = pm.exp(t[i, j] - pm.max([i], t[i, j]))
    pm.output("y")[i] = pm.sum([j], raised / pm.sum([i], raised) * j)


def scatters(given, m, n):
    t, i, j = table(given, m, n)
    t[i, i % n] = 0.0
    pm.output("y", shape=(4,))[pm.cast("int32", pm.clip(0, 3, t[i, j]))] += 1.0


def joins_two_axes(given, m, n):
    x, t, (b, i, j) = given("x", 2, m), pm.temp(shape=(2, m, n)), pm.indices(2, m, n)
    t[b, i, j] = pm.sin(x[b, i] * given("w", n)[j])
    rows, (r,) = pm.reshape(t, (2 * m, n)), pm.indices(2 * m)
    pm.output("y")[r] = pm.sum([j], pm.exp(rows[r, j] - pm.max([j], rows[r, j]))) - rows[r, r % n]


def centred_both_ways(given, m, n):
    t, i, j = table(given, m, n)
    pm.output("y").write(pm.max([i, j], t[i, j] - pm.max([i], t[i, j]) - pm.max([j], t[i, j])))


def reads_its_transpose(given, m, n):
    t, i, j = table(given, m, n)
    pm.output("y").write(pm.sum([i, j], t[i, j] * t[j, i % n]))


def sliced(define, rows):
    own = family(define, "mn")
    feeds = own.feeds(rows, 20)
    program = pm.to_program(own.graph, feeds=feeds).program
    tables = [tensor for tensor in program.tensors if tensor.shape[-2:] == (rows, 20)]
    return program, in_slices(program, tables[:1], 2600), feeds


@pytest.mark.parametrize("rows", [40, 43])
@pytest.mark.parametrize(
    "define", [folds_both_ways, softmax_of_columns, scatters, joins_two_axes, centred_both_ways]
)
def test_slices_give_the_same_results(define, rows):
    program, result, feeds = sliced(define, rows)
    assert max(tensor.size for tensor in verify(result).tensors) < rows * 20
    found = evaluate(result, feeds)
    for name, expected in evaluate(program, feeds).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-5)


def test_rows_that_need_each_other_are_left_alone():
    assert sliced(reads_its_transpose, 40)[1] is None
