"""The rewrites that follow saturation: hoisting dequantisation, checking products, and ordering."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from pmlang.ir import Apply, Const, Expr, Load, Program, Reduce, Statement, Tensor, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.definitions import Definitions, by_stretches
from pmlang.ir.derivatives import Value
from pmlang.ir.dtypes import FLOAT32, is_float
from pmlang.ir.guards import is_in_range, split_guard
from pmlang.ir.inline import is_elementwise
from pmlang.ir.primitives import identity
from pmlang.ir.sizes import hint, most
from pmlang.ir.traverse import has_loads, in_order, loads, substitute, substitution
from pmlang.passes.optimise.folding import is_normal
from pmlang.passes.precompute import from_weights

_WORTH_HOISTING = 1 << 14  # terms
_MOST_SCALES = 8


class _Scaled(NamedTuple):
    """A value as what is left without its scales, each of which is a "mul" or a "truediv"."""

    rest: Expr
    scales: tuple[tuple[str, Expr], ...] = ()


def with_hoisted_scales(program: Program) -> tuple[Program, list[Tensor]]:
    """sum((x - z) * s * (w * t)) -> sum((x - z) * w) * (s * t), and tests that s * t is a normal number."""
    if not any(_is_from_bytes(statement.body) for statement in program.statements):
        return program, []
    hoisting = _Hoisting(program)
    for statement in program.statements:
        hoisting.add(statement)
    return program.with_statements(hoisting.definitions) if hoisting.is_changed else program, hoisting.tests


def _is_from_bytes(expr: Expr) -> bool:
    is_cast = isinstance(expr, Apply) and expr.op == "cast" and expr.dtype == FLOAT32
    return is_cast and expr.operands[0].dtype.name in ("int8", "uint8")


class _Hoisting:
    def __init__(self, program: Program) -> None:
        self.definitions, self.tests, self.is_changed = Definitions.rewriting(program), list[Tensor](), False
        self._fixed = from_weights(program)
        self._known: dict[Tensor, _Scaled] = {}  # at the point box(shape), for what is made from bytes

    def add(self, statement: Statement) -> None:
        definitions, body, out = self.definitions, statement.body, statement.out
        definitions.serve(statement)
        if is_elementwise(statement) and not body.can_fail and (found := self._apart(body)):
            rest = definitions.tabulate(out.shape, found.rest, ".unscaled") if found.scales else out
            self._known[out] = found._replace(rest=build.load(rest, box(out.shape)))
        elif isinstance(body, Reduce) and body.op == "add" and not (statement.write or body.can_fail):
            is_large = hint(statement.points) >= _WORTH_HOISTING and out not in self._fixed
            found = self._apart(body.body) if is_large else None
            if (
                found
                and found.scales
                and all(scale.indices.isdisjoint(body.over) for _, scale in found.scales)
            ):
                total = Reduce("add", body.over, found.rest)
                unscaled = build.load(definitions.tabulate(out.shape, total, ".unscaled"), statement.axes)
                statement = replace(statement, body=self._scaled(unscaled, found) or body)
        definitions.add(statement)

    def _scaled(self, total: Expr, found: _Scaled) -> Expr | None:
        scale: Expr = build.constant(1, FLOAT32)
        for op, factor in found.scales:
            scale = build.apply(op, scale, factor)
        if isinstance(scale, Const) and is_normal(scale) is not build.TRUE:
            return None
        if not isinstance(scale, Const):
            indices = in_order(scale.indices)
            axes = box(shape := tuple(index.extent for index in indices))
            table = self.definitions.tabulate(
                shape, substitute(scale, dict(zip(indices, map(affine, axes)))), ".scale"
            )
            test = is_normal(build.load(table, axes))
            self.tests.append(
                self.definitions.tabulate((), Reduce("min", axes, test) if axes else test, ".test")
            )
            scale = build.load(table, indices)
        self.is_changed = True
        return build.apply("mul", total, scale)

    def _is_fixed(self, expr: Expr) -> bool:
        return not expr.scope and all(
            load.tensor in self._fixed and is_in_range(load) for load in loads(expr)
        )

    def _apart(self, expr: Expr) -> _Scaled | None:
        """None unless it is bytes, perhaps less a zero point and padded, or a product with such a factor."""
        match expr:
            case Apply("cast") if _is_from_bytes(expr):
                return _Scaled(expr)
            case Load(tensor, subscripts) if tensor in self._known:
                moved, (rest, scales) = (
                    substitution(dict(zip(box(tensor.shape), subscripts))),
                    self._known[tensor],
                )
                return _Scaled(moved(rest), tuple((op, moved(scale)) for op, scale in scales))
            case Apply("add" | "sub", (steps, zero)) if self._is_fixed(zero):
                return _Scaled(expr) if (found := self._apart(steps)) and not found.scales else None
            case Apply("where", (inside, value, Const(0) as zero)) if not has_loads(inside):
                found = self._apart(value)
                is_safe = found and all(self._is_fixed(scale) for _, scale in found.scales)
                return (
                    found._replace(rest=build.where(inside, found.rest, zero)) if found and is_safe else None
                )
            case Apply("mul" | "truediv" as op, (a, b)):
                return self._product(op, a, b) or (self._product(op, b, a) if op == "mul" else None)
        return None

    def _product(self, op: str, a: Expr, b: Expr) -> _Scaled | None:
        found, other = self._apart(a), self._apart(b)
        if found is None or len(found.scales) > _MOST_SCALES:
            return None
        if other is None and self._is_fixed(b) and b.indices < a.indices:
            return found._replace(scales=(*found.scales, (op, b)))
        rest, scales = other or _Scaled(b)
        return _Scaled(build.apply(op, found.rest, rest), found.scales + scales) if op == "mul" else None


@by_stretches
def with_checked_products(program: Program) -> Program:
    """prod(x) -> prod(x) if that is a normal number, else prod(sign(x)) * exp(sum(log(abs(x)))).

    The part of [0, 2, 2, ...] that lacks the 0 can overflow, and would then make the whole NaN.
    """
    definitions = Definitions.rewriting(program)
    for statement in program.statements:
        match statement.body, statement.write:
            case Reduce("mul", over) as product, None if is_float(product.dtype) and most(points(over)) > 2:
                statement = replace(statement, body=_checked(statement, product, definitions))
        definitions.add(statement)
    return program.with_statements(definitions)


def _checked(statement: Statement, product: Reduce, definitions: Definitions) -> Expr:
    def folded(op: str, value: Value) -> Value:
        neutral = build.constant(identity(op, product.dtype), product.dtype)
        body = Reduce(op, product.over, build.where(guard, value.expr, neutral))
        total = definitions.define(statement.out.shape, statement.axes, body, note=".part")
        return Value(build.load(total, statement.axes), product.dtype)

    definitions.serve(statement)
    guard, factor, other = split_guard(statement)
    if other is not build.constant(1, product.dtype):
        guard, factor = build.TRUE, product.body
    term = Value(factor, product.dtype)
    plain, sign = folded("mul", term), folded("mul", term.apply("lt", 0).choose(-1, 1))
    by_logs = folded("add", term.apply("abs").apply("log")).apply("exp") * sign
    return build.where(is_normal(plain.expr), plain.expr, by_logs.expr)


def finish_early(program: Program) -> Program:
    """Move the elementwise statements that end a program up to the last other statement that they need.

    A step of training lists its updates last. A back end that fuses each with the sum that gives its
    gradient would otherwise keep every layer's activations and gradients to the end.
    """
    tail: set[Tensor] = set()
    for statement in reversed(program.statements):
        readers = program.consumers.get(statement.out, ())
        if is_elementwise(statement) and all(reader.out in tail for reader in readers):
            tail.add(statement.out)
    times: dict[Tensor, int] = {}
    for position, statement in enumerate(program.statements):
        ready = max((times.get(tensor, -1) for tensor in statement.reads), default=-1)
        times[statement.out] = ready if statement.out in tail else position
    for statement in reversed(program.statements):  # and no sooner than its first reader wants it
        if statement.out in tail and statement.out in program.consumers:
            times[statement.out] = min(times[reader.out] for reader in program.consumers[statement.out])
    return program.with_statements(
        sorted(program.statements, key=lambda step: (times[step.out], step.out in tail))
    )
