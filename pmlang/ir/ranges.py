"""Bounds on integer expressions, which say how wide a tensor must be stored and where a type wraps."""

from __future__ import annotations

from collections.abc import Iterable

from pmlang.ir.affine import Affine, points
from pmlang.ir.dtypes import UNBOUNDED, Range, is_float, range_of_type
from pmlang.ir.expr import Apply, Const, Expr, Load, Reduce, Tensor
from pmlang.ir.program import Statement
from pmlang.ir.sizes import least, most
from pmlang.ir.traverse import postorder


def contains(outer: Range, inner: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Ranges:
    """A tensor that none of `statements` defines may hold any value of its type."""

    def __init__(self, statements: Iterable[Statement] = ()) -> None:
        self.tensors: dict[Tensor, Range] = {}
        self._unwrapped: dict[Expr, Range] = {}
        for statement in statements:
            if statement.write is None and statement.out.dtype.kind in "iu":
                self.tensors[statement.out] = self.of(statement.body)

    def of_tensor(self, tensor: Tensor) -> Range:
        return self.tensors.get(tensor) or range_of_type(tensor.dtype)

    def of(self, expr: Expr) -> Range:
        return range_of_type(expr.dtype) if self.may_wrap(expr) else self._unwrapped[expr]

    def may_wrap(self, expr: Expr) -> bool:
        if expr not in self._unwrapped:
            for part in postorder(expr):
                if part not in self._unwrapped:
                    self._unwrapped[part] = self._bound(part)
        return not contains(range_of_type(expr.dtype), self._unwrapped[expr])

    def _bound(self, expr: Expr) -> Range:
        match expr:
            case _ if expr.dtype.kind not in "iu":
                return range_of_type(expr.dtype)
            case Const(value):
                return value, value
            case Affine():
                return least(expr.low), most(expr.high)
            case Load(tensor):
                return self.of_tensor(tensor)
            case Reduce("max" | "min", _, body):
                return self.of(body)
            case Reduce("add", over, body):
                (low, high), count = self.of(body), points(over)
                return least(low * count), most(high * count)
            case Apply("cast", (Apply("min", (Apply("max", (_, Const(low))), Const(high))),)) if (
                low <= 0 <= high
            ):
                return int(max(low, -(2**64))), int(min(high, 2**64))  # of floats too, as NaN becomes 0
            case Apply("cast", (operand,)) if is_float(operand.dtype):
                return range_of_type(expr.dtype)
            case Apply(op, operands):
                return _bound_of(op, [self.of(operand) for operand in operands]) or range_of_type(expr.dtype)
        return UNBOUNDED


def _bound_of(op: str, operands: list[Range]) -> Range | None:
    (low, high), (other_low, other_high) = operands[-min(len(operands), 2)], operands[-1]
    match op:
        case "cast":
            return low, high
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "neg":
            return -high, -low
        case "invert":
            return ~high, ~low
        case "abs":
            return max(low, -high, 0), max(-low, high)
        case "max":
            return max(low, other_low), max(high, other_high)
        case "min":
            return min(low, other_low), min(high, other_high)
        case "where":
            return min(low, other_low), max(high, other_high)
        case "mul" | "square":
            corners = [a * b for a in (low, high) for b in (other_low, other_high)]
            return min(corners), max(corners)
        case "lshift" if 0 <= other_low == other_high < 64:
            return low << other_low, high << other_low
        case "rshift" if 0 <= other_low == other_high < 64:
            return low >> other_low, high >> other_low
        case "floordiv" if 0 < other_low == other_high:
            return low // other_low, high // other_low
        case "floordiv" | "truncdiv" | "rshift" | "fmod":
            largest = max(-low, high)
            return (0 if min(low, other_low) >= 0 else -largest), largest
        case "mod":
            return min(other_low + 1, 0), max(other_high - 1, 0)
        case "floor" | "ceil" | "round":
            return low, high
        case "sign":
            return -1, 1
        case "and_" | "or_" | "xor":
            top = 1 << max(~low, high, ~other_low, other_high).bit_length()
            return (0 if min(low, other_low) >= 0 else -top), top - 1
        case "lshift" | "pow" if 0 <= other_low <= other_high < 64:
            largest = max(-low, high) << other_high if op == "lshift" else max(-low, high, 1) ** other_high
            return (0 if low >= 0 else -largest), largest
    return None
