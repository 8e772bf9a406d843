"""Element-wise operators, products and reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pmlang import ops
from pmlang.frontends.onnx import size_algebra
from pmlang.frontends.onnx.reading import dtype_of
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import MAX_FOLDED, Value
from pmlang.ir.dtypes import BOOL, INT64, DType, is_float
from pmlang.lang import Template
from pmlang.lang.sizes import broadcast_shape, matmul_shape, same_size
from pmlang.ops.defining import as_axes
from pmlang.ops.symbolic import choose, greatest, is_equal, least

_NAMED_ALIKE = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log1p Round Sigmoid
Sign Sin Sinh Sqrt Tan Tanh"""
_PLAIN = {name: ops.TEMPLATES[f"elem_{name.lower()}"] for name in _NAMED_ALIKE.split()} | {
    "BitwiseAnd": ops.elem_bit_and,
    "BitwiseNot": ops.elem_invert,
    "BitwiseOr": ops.elem_bit_or,
    "BitwiseXor": ops.elem_xor,
    "Reciprocal": ops.reciprocal,
    "Relu": ops.relu,
    "Softplus": ops.softplus,
    "Xor": ops.elem_xor,
}
# Those that shape arithmetic uses, each with its meaning on sizes and the type of its result.
_ON_SIZES: dict[str, tuple[type[Template], Callable[..., Any], DType | None]] = {
    "Add": (ops.elem_add, size_algebra.add, None),
    "And": (ops.elem_and, operator.and_, BOOL),
    "Equal": (ops.elem_equal, size_algebra.equal, BOOL),
    "Greater": (ops.elem_greater, operator.gt, BOOL),
    "GreaterOrEqual": (ops.elem_greater_equal, operator.ge, BOOL),
    "Less": (ops.elem_less, operator.lt, BOOL),
    "LessOrEqual": (ops.elem_less_equal, operator.le, BOOL),
    "Mul": (ops.elem_mul, size_algebra.multiply, None),
    "Neg": (ops.elem_neg, operator.neg, None),
    "Not": (ops.elem_not, partial(is_equal, False), BOOL),
    "Or": (ops.elem_or, operator.or_, BOOL),
    "Sub": (ops.elem_sub, size_algebra.subtract, None),
}


def _on_integers(function: Callable[..., Any], *operands: Value) -> Callable[..., Any] | None:
    """A fold, if the operands are what sizes are made of. Real arithmetic stays in the graph."""
    if not all(x.dtype.kind in "bi" and x.is_foldable for x in operands):
        return None
    is_small = math.prod(broadcast_shape(*(x.dims for x in operands))) <= MAX_FOLDED
    return np.frompyfunc(function, len(operands), 1) if is_small else None


@translates(*_PLAIN)
def _plain(op: Operator) -> Value:
    return op.emit(_PLAIN[op.kind], *op.inputs())


@translates(*_ON_SIZES)
def _arithmetic(op: Operator) -> Value:
    template, on_sizes, dtype = _ON_SIZES[op.kind]
    return op.emit(template, *op.inputs(), to_type=dtype, fold=_on_integers(on_sizes, *op.inputs()))


@translates("Div")
def _div(op: Operator) -> Value:
    template = ops.elem_div if is_float(op[0].dtype) else ops.elem_truncdiv
    return op.emit(template, op[0], op[1], fold=_on_integers(size_algebra.truncated_quotient, op[0], op[1]))


@translates("Mod")
def _mod(op: Operator) -> Value:
    if op.get("fmod"):
        return op.emit(ops.elem_fmod, op[0], op[1])
    return op.emit(ops.elem_mod, op[0], op[1], fold=_on_integers(operator.mod, op[0], op[1]))


@translates("Pow")
def _pow(op: Operator) -> Value:
    base, exponent = op[0], op[1]
    if exponent.known is not None and exponent.is_constant and not exponent.dims:
        return op.emit(ops.elem_pow, base, exp=exponent.known.item())
    return op.emit(
        ops.elem_pow, base, exp=op.cast(exponent, base.dtype) if is_float(base.dtype) else exponent
    )


@translates("BitShift")
def _shift(op: Operator) -> Value:
    return op.emit({"LEFT": ops.elem_lshift, "RIGHT": ops.elem_rshift}[op.get("direction")], op[0], op[1])


@translates("Where")
def _where(op: Operator) -> Value:
    return op.emit(
        ops.elem_where, op[0], op[1], op[2], to_type=op[1].dtype, fold=_on_integers(choose, *op.inputs())
    )


@translates("Sum", "Mean", "Max", "Min")
def _variadic(op: Operator) -> Value:
    folds = {"Max": (ops.elem_max, greatest), "Min": (ops.elem_min, least)}
    template, on_sizes = folds.get(op.kind, (ops.elem_add, size_algebra.add))
    total, *others = op.inputs()
    for position, other in enumerate(others, 1):
        result = 0 if position == len(others) and op.kind != "Mean" else None
        total = op.emit(template, total, other, result=result, fold=_on_integers(on_sizes, total, other))
    return op.emit(ops.elem_div, total, len(op.operands)) if op.kind == "Mean" else total


@translates("Cast", "CastLike")
def _cast(op: Operator) -> Value:
    return op.cast(op[0], dtype_of(op.get("to"), "its result") if op.kind == "Cast" else op[1].dtype, 0)


@translates("BitCast")
def _bit_cast(op: Operator) -> Value:
    x, dtype = op[0], dtype_of(op.get("to"), "its result")
    same_size(x.dtype.itemsize, dtype.itemsize, "the bytes of an element before and after")
    if x.dtype.kind in "biu" and dtype.kind in "biu":
        return op.cast(x, dtype, 0)
    return op.select(ops.bit_cast, [x], [dtype], source=x.dtype.name, to=dtype.name)[0]


@translates("Det")
def _det(op: Operator) -> Value:
    return op.emit(ops.det, op[0])


@translates("IsNaN")
def _is_nan(op: Operator) -> Value:
    return op.emit(ops.elem_is_nan, op[0], to_type=BOOL)


@translates("IsInf")
def _is_inf(op: Operator) -> Value:
    signs: dict[str, Any] = {sign: bool(op.get(f"detect_{sign}", 1)) for sign in ("positive", "negative")}
    return op.emit(ops.elem_is_inf, op[0], to_type=BOOL, **signs)


@translates("Clip")
def _clip(op: Operator) -> Value:
    largest = float(np.finfo(np.float32).max)
    low, high = (op.get("min", -largest), op.get("max", largest)) if op.opset < 11 else map(op.scalar, (1, 2))
    return op.emit(ops.elem_clip, op[0], minval=low, maxval=high)


@translates("LeakyRelu", "PRelu")
def _leaky_relu(op: Operator) -> Value:
    return op.emit(ops.leaky_relu, op[0], alpha=op[1] if op.kind == "PRelu" else op.get("alpha", 0.01))


@translates("Gelu")
def _gelu(op: Operator) -> Value:
    return op.emit(ops.gelu, op[0], approximate=op.get("approximate", "none"))


@translates("MatMul")
def _matmul(op: Operator) -> Value:
    matmul_shape(op[0].dims, op[1].dims)  # on a mismatch, the library would try the transpose
    return op.emit(ops.matmul, op.widened(0), op.widened(1), to_type=op[0].dtype)


@translates("Gemm")
def _gemm(op: Operator) -> Value:
    b, c = op[1], op.optional(2)
    flips: dict[str, Any] = {"transA": bool(op.get("transA")), "transB": bool(op.get("transB"))}
    if flips["transB"] and b.is_initializer and b.node is None and b.name in op.builder.transposable:
        b.dims, b.known, flips["transB"] = b.dims[::-1], None if b.known is None else b.known.T.copy(), False
    factors = {"alpha": op.get("alpha", 1.0), "beta": op.get("beta", 1.0)}
    template, operands = (
        (ops.gemm_no_bias, [op.widened(), b]) if c is None else (ops.gemm, [op.widened(), b, c])
    )
    return op.emit(template, *operands, to_type=op[0].dtype, **factors, **flips)


@translates("Einsum")
def _einsum(op: Operator) -> Value:
    return op.emit(ops.einsum, op.widened(), *op.inputs(1), to_type=op[0].dtype, equation=op.get("equation"))


# Each is a function of the elements, a reduction, and a function of its result.
_REDUCTIONS: dict[str, tuple[Any, type[Template], Any]] = {
    "ReduceL1": (ops.elem_abs, ops.reduce_sum, None),
    "ReduceL2": (ops.elem_square, ops.reduce_sum, ops.elem_sqrt),
    "ReduceLogSum": (None, ops.reduce_sum, ops.elem_log),
    "ReduceLogSumExp": (None, ops.reduce_log_sum_exp, None),
    "ReduceMax": (None, ops.reduce_max, None),
    "ReduceMean": (None, ops.reduce_mean, None),
    "ReduceMin": (None, ops.reduce_min, None),
    "ReduceProd": (None, ops.reduce_prod, None),
    "ReduceSum": (None, ops.reduce_sum, None),
    "ReduceSumSquare": (ops.elem_square, ops.reduce_sum, None),
}


@translates(*_REDUCTIONS)
def _reduce(op: Operator) -> Value:
    before, template, after = _REDUCTIONS[op.kind]
    x, keepdims = op[0], bool(op.get("keepdims", 1))
    axes = as_axes(op.numbers(1, "axes") or (() if op.get("noop_with_empty_axes") else None), x.rank)
    if op.kind == "ReduceMean" and keepdims and x.rank == 4 and axes == [2, 3]:
        return op.emit(ops.global_avg_pool, x)
    x = op.widened() if after else x
    x = x if before is None else op.step(before, x)
    if after is None:
        return op.emit(template, x, axes=tuple(axes), keepdims=keepdims, to_type=op[0].dtype)
    return op.emit(after, op.step(template, x, axes=tuple(axes), keepdims=keepdims), to_type=op[0].dtype)


@translates("Log")
def _log(op: Operator) -> Value:
    """Spelled out, log-sum-exp overflows, and loses the terms that are far below the largest."""
    total = op[0].origin
    terms = total.operands[0].origin if total and total.template is ops.reduce_sum else None
    if total and terms and terms.template is ops.elem_exp:
        return op.emit(ops.reduce_log_sum_exp, terms.operands[0], **total.settings)
    return op.emit(ops.elem_log, op[0])


@translates("ArgMax", "ArgMin")
def _search(op: Operator) -> Value:
    template = ops.reduce_argmax if op.kind == "ArgMax" else ops.reduce_argmin
    settings: dict[str, Any] = {
        "keepdims": bool(op.get("keepdims", 1)),
        "last": bool(op.get("select_last_index")),
    }
    return op.emit(template, op[0], to_type=INT64, axis=op.axis(0), **settings)


@translates("CumSum", "CumProd")
def _scan(op: Operator) -> Value:
    template = ops.cumulative_sum if op.kind == "CumSum" else ops.cumulative_prod
    settings: dict[str, Any] = {name: bool(op.get(name)) for name in ("exclusive", "reverse")}
    return op.emit(template, op[0], axis=op.numbers(1, "axis")[0], **settings)
