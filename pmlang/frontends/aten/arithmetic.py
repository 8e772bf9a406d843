"""Element-wise operators, products, reductions and sorting."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang import ops
from pmlang.frontends.aten.calls import Operator, along_axes, call, call_for, cast, formula, reshaped
from pmlang.frontends.aten.shapes import narrowed
from pmlang.ir.dtypes import BOOL
from pmlang.ops.defining import Operand, as_axes
from pmlang.ops.symbolic import is_number

_NAMESAKES = """acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor fmod log log1p mul neg
sigmoid sign sin sinh sqrt tan tanh"""
_FORMULAS: dict[str, Operator] = {
    **{name: getattr(pm, name) for name in ("atan2", "log10", "log2", "rsqrt")},
    "exp2": partial(operator.pow, 2),
    "trunc": lambda x: pm.truncdiv(x, 1),
}
_floor_divide, _inverse_root = formula("floor_divide", operator.floordiv), formula("rsqrt", pm.rsqrt)


def _elementwise(**names: str) -> dict[str, Operator]:
    return {name: partial(call, ops.TEMPLATES[f"elem_{suffix}"]) for name, suffix in names.items()}


def _combine(template: type[pm.Template], a: Operand, b: Operand, alpha: Operand = 1) -> Operand:
    return call(template, a, b if is_number(alpha, 1) else call(ops.elem_mul, b, alpha))


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Operand:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return call(ops.elem_truncdiv if rounding_mode else ops.elem_div, a, b)


def _power(base: Operand, exponent: Operand) -> Operand:
    if type(exponent) is float and abs(exponent) == 0.5:  # a root, which differs from a power at -inf and -0
        return call(ops.elem_sqrt, base) if exponent > 0 else _inverse_root(base)
    if type(exponent) in (int, float) and 2**24 < abs(exponent) < 2**53 and exponent % 2 == 1:
        return call(ops.elem_mul, _power(base, exponent - 1), base)  # in float32, it would be even
    return call(ops.elem_pow, base, exp=exponent)


def _round(x: Operand, decimals: int = 0) -> Operand:
    up, down = (ops.elem_mul, ops.elem_div)[:: -1 if decimals < 0 else 1]
    scale = 10.0 ** abs(decimals)
    return call(down, _round(call(up, x, scale)), scale) if decimals else call(ops.elem_round, x)


def _parts(z: Operand) -> Operand:
    """A complex array's real and imaginary parts, on a last axis."""
    pairs = reshaped(z, (*z.dims, 1))
    return _concatenate(
        [cast(np.finfo(z.dtype).dtype, part) for part in (pairs, call(ops.elem_mul, pairs, -1j))], -1
    )


def _complex(real: Operand, imaginary: Operand) -> Operand:
    return call(ops.elem_add, real, call(ops.elem_mul, imaginary, 1j))


def _concatenate(parts: Sequence[Operand], axis: int = 0) -> Operand:
    """An empty vector may be joined to a tensor of any rank."""
    parts = [x for x in parts if x.dims != (0,)] or parts[:1]
    return call(ops.concat, *parts, axis=axis) if len(parts) > 1 else parts[0]


@along_axes
def _reduce(
    template: type[pm.Template], x: Operand, axes: Any = None, keepdim: bool = False, dtype: Any = None
) -> Operand:
    return call(template, x, axes=None if axes == [] else axes, keepdims=keepdim)


def _any(x: Operand, axes: Any = None, keepdim: bool = False) -> Operand:
    truths = cast(BOOL, x)
    return truths if axes == [] else _reduce(ops.reduce_max, truths, axes, keepdim)


@along_axes
def _search(template: type[pm.Template], x: Operand, axis: int | None = None, keep: bool = False) -> Operand:
    if axis is None:
        return reshaped(call(template, call(ops.batch_flatten, x)), (1,) * len(x.dims) * keep)
    return call(template, x, axis=axis, keepdims=keep)


def _extreme(reduce: Any, search: Any, x: Operand, axis: int | None = None, keepdim: bool = False) -> Any:
    value = _reduce(reduce, x, axis, keepdim)
    return value if axis is None else (value, _search(search, x, axis, keepdim))


@along_axes
def _var_mean(x: Operand, axes: Any = None, correction: Any = None, keepdim: bool = False) -> list[Operand]:
    axes = as_axes(axes or None, len(x.dims))
    correction = 1 if correction is None else correction
    mean, variance = call_for(2, ops.mean_and_variance, x, axes=axes, correction=correction)
    kept = [size for axis, size in enumerate(mean.dims) if keepdim or axis not in axes]
    return [reshaped(variance, kept), reshaped(mean, kept)]


@along_axes
def _scan(template: type[pm.Template], x: Operand, axis: int, dtype: Any = None) -> Operand:
    return call(template, x, axis=axis)


@along_axes
def _top_k(x: Operand, k: int, axis: int = -1, largest: bool = True, is_sorted: bool = True) -> list[Operand]:
    return call_for(2, ops.top_k, x, k=k, axis=axis, largest=largest)


@along_axes
def _sort(x: Operand, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Operand]:
    return _top_k(x, x.dims[dim], dim, descending)


# Their tensor operands are first converted to the result's type, as PyTorch does.
PROMOTING: dict[str, Operator] = {
    **_elementwise(**{name: name for name in _NAMESAKES.split()}),
    **_elementwise(maximum="max", minimum="min", true_divide="div", remainder="mod"),
    **_elementwise(bitwise_and="bit_and", bitwise_or="bit_or", bitwise_xor="xor", bitwise_not="invert"),
    **_elementwise(bitwise_left_shift="lshift", bitwise_right_shift="rshift"),
    **_elementwise(__lshift__="lshift", __rshift__="rshift"),
    **{name: formula(name, function) for name, function in _FORMULAS.items()},
    "add": partial(_combine, ops.elem_add),
    "sub": partial(_combine, ops.elem_sub),
    "div": _divide,
    "pow": _power,
    "round": _round,
    "reciprocal": partial(call, ops.reciprocal),
    "clamp": lambda x, min=None, max=None: call(ops.elem_clip, x, minval=min, maxval=max),
    "hardtanh": lambda x, low=-1, high=1: call(ops.elem_clip, x, minval=low, maxval=high),
    "relu": partial(call, ops.relu),
    "leaky_relu": lambda x, slope=0.01: call(ops.leaky_relu, x, alpha=slope),
    "gelu": partial(call, ops.gelu),
    "sum": partial(_reduce, ops.reduce_sum),
    "prod": partial(_reduce, ops.reduce_prod),
    "mean": partial(_reduce, ops.reduce_mean),
    "cumsum": partial(_scan, ops.cumulative_sum),
    "cumprod": partial(_scan, ops.cumulative_prod),
    "cat": _concatenate,
}

# Of those, the ones whose Python numbers are converted too.
FITS_NUMBERS = {"add", "sub", "remainder", "fmod", "pow", "clamp"}
FITS_NUMBERS |= {name for name in PROMOTING if name.startswith(("bitwise", "__"))}

# Their operands are first converted to one type.
COMPARING: dict[str, Operator] = {
    **_elementwise(lt="less", le="less_equal", gt="greater", ge="greater_equal", eq="equal"),
    "ne": formula("not_equal", lambda a, b: pm.logical_not(pm.equal(a, b))),
}

OPERATORS: dict[str, Operator] = {
    **PROMOTING,
    **COMPARING,
    **_elementwise(abs="abs", where="where", isnan="is_nan", isinf="is_inf"),
    **_elementwise(logical_not="not", logical_and="and", logical_or="or"),
    "logical_xor": lambda a, b: call(ops.elem_xor, cast(BOOL, a), cast(BOOL, b)),
    "view_as_real": _parts,
    "view_as_complex": lambda x: reshaped(
        _complex(narrowed(x, -1, 0, 1), narrowed(x, -1, 1, 1)), x.dims[:-1]
    ),
    "_linalg_det": lambda a: [call(ops.det, a), None, None],
    "mm": partial(call, ops.matmul),
    "bmm": partial(call, ops.matmul),
    "addmm": lambda c, a, b, **factors: call(ops.gemm, a, b, c, **factors),
    "amax": partial(_reduce, ops.reduce_max),
    "amin": partial(_reduce, ops.reduce_min),
    "any": _any,
    "max": partial(_extreme, ops.reduce_max, ops.reduce_argmax),
    "min": partial(_extreme, ops.reduce_min, ops.reduce_argmin),
    "argmax": partial(_search, ops.reduce_argmax),
    "argmin": partial(_search, ops.reduce_argmin),
    "var_mean": _var_mean,
    "var": lambda *args, **named: _var_mean(*args, **named)[0],
    "topk": _top_k,
    "sort": _sort,
}
