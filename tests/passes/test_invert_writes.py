import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmlang.ir import (
    Apply,
    Program,
    Role,
    Statement,
    Tensor,
    Write,
    affine,
    box,
    build,
    ravel,
    unravel,
)
from pmlang.ir.dtypes import FLOAT64
from pmlang.ir.padding import with_padding
from pmlang.ir.verify import verify
from pmlang.passes.simplify import invert_writes
from pmlang.reference import run_statements


def both_forms(shape, axes, body, write, spoilt=None):
    """The dense program, its feeds, its values and the Write's own. Not all of `spoilt` is finite."""
    statement = Statement(Tensor("out", tuple(shape), FLOAT64), axes, body, write)
    program = Program(
        "write", dict.fromkeys(statement.reads, Role.DATA), (statement,), {"out": statement.out}
    )
    rng = np.random.default_rng(0)
    feeds = {tensor.name: np.array(rng.uniform(0.5, 1.5, tensor.shape)) for tensor in program.inputs}
    if spoilt:
        feeds[spoilt].flat[[0, -1]] = np.inf, rng.choice([-np.inf, np.nan])
    dense = verify(invert_writes(verify(program)))
    return dense, feeds, run_statements(dense, feeds)["out"], run_statements(program, feeds)["out"]


def inverted(*case, spoilt=None):
    """The dense program, once it has given the Write's own values."""
    dense, _, ours, written = both_forms(*case, spoilt)
    np.testing.assert_allclose(ours, written)
    return dense


def operand(name, indices):
    return build.load(Tensor(name, tuple(index.extent for index in indices), FLOAT64), indices)


def inside(subscripts, shape):
    return build.all_of([build.within(each, extent) for each, extent in zip(subscripts, shape)])


@st.composite
def writes(draw):
    axes = box(draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)))
    some_axes = st.lists(st.sampled_from(axes), unique=True, max_size=3)

    def subscript():
        steps = st.sampled_from([1, 1, 1, 2, 3, 4, 6, -1, -2])
        total = sum(
            (affine(index) * draw(steps) for index in draw(some_axes)), affine(draw(st.integers(0, 2)))
        )
        divisor = draw(st.integers(2, 4))
        total = draw(st.sampled_from([total, total, total, total // divisor, total % divisor]))
        return total - total.low + draw(st.sampled_from([0, 0, 1, -1]))

    subscripts = [subscript() for _ in range(draw(st.integers(0, 3)))]
    shape = [max(each.high + draw(st.sampled_from([1, 1, 2, 0])), 1) for each in subscripts]
    guard = inside(subscripts, shape)
    if draw(st.integers(0, 4)) == 0:
        test = build.apply("gt", operand("mask", axes), build.constant(1, FLOAT64))
        guard = build.all_of([guard, test])
    body = build.apply("mul", operand("a", draw(some_axes)), operand("b", draw(some_axes)))
    base = draw(st.sampled_from([Tensor("base", tuple(shape), FLOAT64), build.constant(0, FLOAT64)]))
    combine = draw(st.sampled_from([None, "add", "add", "add", "max", "mul"]))
    return shape, axes, body, Write(tuple(subscripts), base, combine, guard)


@settings(max_examples=200)
@given(writes())
def test_any_quasi_affine_write_keeps_its_values(case):
    inverted(*case)


@settings(max_examples=150)
@given(writes())
def test_an_infinity_reaches_only_what_it_did(case):
    for spoilt in "ab":
        inverted(*case, spoilt=spoilt)


@settings(max_examples=100)
@given(writes())
def test_padding_keeps_the_values_or_says_that_it_may_not(case):
    for spoilt in (None, "a", "b"):
        dense, feeds, _, written = both_forms(*case, spoilt)
        padded, test = with_padding(dense)
        if test is None or run_statements(verify(test), feeds)["passes"]:
            np.testing.assert_allclose(run_statements(verify(padded), feeds)["out"], written)
        else:
            assert spoilt


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("spoilt", "ab")
def test_an_infinity_in_a_convolution_of_vectors_stays_in_its_window(stride, spoilt):
    i, k = axes = box((20, 3))
    write = Write((affine(i) * stride + affine(k),), build.constant(0, FLOAT64), "add")
    body = build.apply("mul", operand("a", [i]), operand("b", [k]))
    assert not inverted([20 * stride + 2], axes, body, write, spoilt=spoilt).statements[-1].write


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_reshape_becomes_a_view(order):
    axes = box((4, 15))
    subscripts = unravel(ravel(list(map(affine, axes)), (4, 15)), (5, 2, 6))
    write = Write(tuple(subscripts[k] for k in order), build.constant(0, FLOAT64), "add")
    (statement,) = inverted([(5, 2, 6)[k] for k in order], axes, operand("x", axes), write).statements
    assert statement.body is statement.loads[0]


@pytest.mark.parametrize(
    ("taps", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (7, 2, 3), (1, 2, 0), (4, 4, 0)]
)
def test_a_transposed_convolution_is_a_contraction_with_no_work_on_the_gaps(taps, stride, padding):
    width = 32
    n, f, p, c, k = axes = box((2, 5, (width + 2 * padding - taps) // stride + 1, 3, taps))
    subscripts, shape = (affine(n), affine(c), affine(p) * stride + affine(k) - padding), (2, 3, width)
    body = build.apply("mul", operand("dy", (n, f, p)), operand("w", (f, c, k)))
    write = Write(subscripts, build.constant(0, FLOAT64), "add", inside(subscripts, shape))
    sums = with_padding(inverted(shape, axes, body, write, spoilt="dy"))[0].statements
    total = max(sums, key=lambda each: each.points)
    assert isinstance(total.body.body, Apply) and total.body.body.op == "mul"
    assert all(each.is_linear for load in total.loads for each in load.subscripts)
    assert total.points <= 1.2 * np.prod([index.extent for index in axes])
