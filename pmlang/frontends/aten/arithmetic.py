"""Element-wise operators, products, reductions and sorting."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from pmlang import lang as pm
from pmlang import ops
from pmlang.frontends.aten.calls import Operator, along_axes, call, call_for_two
from pmlang.ops.defining import Operand, as_axes
from pmlang.ops.symbolic import scaled

_FUNCTIONS = """abs atan2 ceil cos erf exp expm1 floor fmod log log10 log1p log2 maximum minimum round rsqrt
sigmoid sign sin sqrt tanh"""
_FORMULAS = "acos acosh asin asinh atan atanh cosh sinh tan"


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Operand:
    return a / b if rounding_mode is None else a // b if rounding_mode == "floor" else pm.truncdiv(a, b)


def _power(base: Operand, exponent: Operand) -> Operand:
    """PyTorch takes a root for these exponents, which differs from a power at -inf and -0."""
    root = {0.5: pm.sqrt, -0.5: pm.rsqrt}.get(exponent) if type(exponent) is float else None
    if type(exponent) in (int, float) and 2**24 < abs(exponent) < 2**53 and exponent % 2 == 1:
        return base ** (exponent - 1) * base  # float32 would round it to an even number
    return root(base) if root else base**exponent


@along_axes
def _reduce(
    template: type[pm.Template], x: Operand, axes: Any = None, keepdim: bool = False, dtype: Any = None
) -> Operand:
    return call(template, x, axes=None if axes == [] else axes, keepdims=keepdim)


def _any(x: Operand, axes: Any = None, keepdim: bool = False) -> Operand:
    truths = pm.cast(bool, x)
    return truths if axes == [] else _reduce(ops.reduce_max, truths, axes, keepdim)


@along_axes
def _search(template: type[pm.Template], x: Operand, axis: int | None = None, keep: bool = False) -> Operand:
    if axis is None:
        return pm.reshape(call(template, call(ops.batch_flatten, x)), (1,) * len(x.dims) * keep)
    return call(template, x, axis=axis, keepdims=keep)


def _extreme(reduce: Any, search: Any, x: Operand, axis: int | None = None, keepdim: bool = False) -> Any:
    value = _reduce(reduce, x, axis, keepdim)
    return value if axis is None else (value, _search(search, x, axis, keepdim))


@along_axes
def _var_mean(x: Operand, axes: Any = None, correction: Any = None, keepdim: bool = False) -> list[Operand]:
    axes = as_axes(axes or None, len(x.dims))
    correction = 1 if correction is None else correction
    mean, variance = call_for_two(ops.mean_and_variance, x, axes=axes, correction=correction)
    return [moment if keepdim else pm.squeeze(moment, axes) for moment in (variance, mean)]


@along_axes
def _scan(template: type[pm.Template], x: Operand, axis: int, dtype: Any = None) -> Operand:
    return call(template, x, axis=axis)


@along_axes
def _top_k(x: Operand, k: int, axis: int = -1, largest: bool = True, is_sorted: bool = True) -> list[Operand]:
    return call_for_two(ops.top_k, x, k=k, axis=axis, largest=largest)


@along_axes
def _sort(x: Operand, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Operand]:
    return _top_k(x, x.dims[dim], dim, descending)


# Their tensor operands are first converted to the result's type, as PyTorch does.
PROMOTING: dict[str, Operator] = {
    **{name: getattr(pm, name) for name in _FUNCTIONS.split()},
    **{name: partial(call, ops.TEMPLATES[f"elem_{name}"]) for name in _FORMULAS.split()},
    "add": lambda a, b, alpha=1: a + scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - scaled(b, alpha),
    "mul": operator.mul,
    "div": _divide,
    "true_divide": operator.truediv,
    "neg": operator.neg,
    "pow": _power,
    "exp2": partial(operator.pow, 2),
    "remainder": operator.mod,
    "reciprocal": partial(call, ops.reciprocal),
    "trunc": lambda x: pm.truncdiv(x, 1),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "bitwise_not": operator.invert,
    "clamp": lambda x, min=None, max=None: pm.clip(min, max, x),
    "hardtanh": lambda x, low=-1, high=1: pm.clip(low, high, x),
    "relu": partial(call, ops.relu),
    "leaky_relu": lambda x, slope=0.01: call(ops.leaky_relu, x, alpha=slope),
    "gelu": partial(call, ops.gelu),
    "sum": partial(_reduce, ops.reduce_sum),
    "prod": partial(_reduce, ops.reduce_prod),
    "mean": partial(_reduce, ops.reduce_mean),
    "cumsum": partial(_scan, ops.cumulative_sum),
    "cumprod": partial(_scan, ops.cumulative_prod),
    "cat": lambda parts, axis=0: call(
        ops.concat, *([x for x in parts if x.dims != (0,)] or parts[:1]), axis=axis
    ),
}

# Of those, the ones whose Python numbers are converted too.
FITS_NUMBERS = {"add", "sub", "remainder", "fmod", "pow", "clamp"}
FITS_NUMBERS |= {name for name in PROMOTING if name.startswith("bitwise")}

# Their operands are first converted to one type.
COMPARING: dict[str, Operator] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "ne")},
    "eq": pm.equal,
}

OPERATORS: dict[str, Operator] = {
    **PROMOTING,
    **COMPARING,
    "where": pm.where,
    "isnan": pm.isnan,
    "isinf": partial(call, ops.elem_is_inf),
    "logical_not": pm.logical_not,
    "logical_and": partial(call, ops.elem_and),
    "logical_or": partial(call, ops.elem_or),
    "logical_xor": lambda a, b: pm.cast(bool, a) ^ pm.cast(bool, b),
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
