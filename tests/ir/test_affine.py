import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmlang.ir import affine, box, build, ravel, unravel
from pmlang.ir.dtypes import convert
from pmlang.ir.guards import bounds, facts
from pmlang.ir.primitives import erf
from pmlang.reference.block import Block

EXTENTS = (4, 6, 3)
GRIDS = np.ix_(*map(np.arange, EXTENTS))
DIVISORS = st.sampled_from([-4, -3, 1, 2, 3, 4, 6, 8, 12, 24])


def extended(pairs):
    return st.one_of(
        st.builds(lambda a, b: (a[0] + b[0], a[1] + b[1]), pairs, pairs),
        st.builds(lambda a, k: (a[0] * k, a[1] * k), pairs, st.integers(-6, 12)),
        st.builds(lambda a, k: (a[0] + k, a[1] + k), pairs, st.integers(-9, 9)),
        st.builds(lambda a, d: (a[0] // d, a[1] // d), pairs, DIVISORS),
        st.builds(lambda a, d: (a[0] % d, a[1] % d), pairs, DIVISORS),
    )


PAIRS = st.recursive(st.sampled_from(list(zip(map(affine, box(EXTENTS)), GRIDS))), extended)


def values(expr):
    return np.broadcast_to(Block([range(extent) for extent in EXTENTS], {}).value(expr), EXTENTS)


@settings(max_examples=250)
@given(PAIRS)
def test_simplified_arithmetic_keeps_values_and_bounds(pair):
    expr, expected = pair
    np.testing.assert_array_equal(values(expr), np.broadcast_to(expected, EXTENTS))
    assert expr.low <= expected.min() and expected.max() <= expr.high


@settings(max_examples=200)
@given(PAIRS, PAIRS, st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"]), st.booleans())
def test_bounds_under_a_guard_hold_wherever_it_does(position, tested, op, outcome):
    condition = build.apply(op, tested[0], affine(2))
    low, high = bounds(position[0], facts([(condition, outcome)]))
    reached = values(position[0])[values(condition) == outcome]
    assert ((low <= reached) & (reached <= high)).all()


@pytest.mark.parametrize("shape", [(72,), (2, 36), (3, 2, 12), (2, 3, 2, 2, 3), (1, 72, 1)])
def test_reshaping_there_and_back_leaves_no_division(shape):
    flat = ravel([affine(each) for each in box(EXTENTS)], EXTENTS)
    assert ravel(unravel(flat, shape), shape) is flat


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-15), ("float32", 3e-7), ("float16", 1e-3)])
def test_erf_matches_the_standard_library(dtype, tolerance):
    x = np.concatenate([np.linspace(-7, 7, 4001), [1e-30, np.inf, -np.inf, np.nan]]).astype(dtype)
    np.testing.assert_allclose(erf(x), [math.erf(each) for each in x.tolist()], rtol=tolerance)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_floats_saturate_when_cast_to_integers(dtype):
    limits = np.iinfo(dtype)
    cast = convert(np.array([1e30, -np.inf, np.nan, 7.9], np.float32), np.dtype(dtype))
    assert cast.tolist() == [limits.max, limits.min, 0, 7]
