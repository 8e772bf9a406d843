"""Reverse-mode differentiation of a Program, statement by statement.

Each load sends its gradient back as an accumulating Write, which is then inverted where it can be.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial

from pmlang.errors import UnsupportedError
from pmlang.ir import build
from pmlang.ir.affine import Affine, affine, box, points, ravel
from pmlang.ir.definitions import Definitions
from pmlang.ir.dense_write import dense_body
from pmlang.ir.derivatives import Value, product_of_others
from pmlang.ir.dtypes import FLOAT16, FLOAT32, INT64, OPEN
from pmlang.ir.equations import Equation, solve
from pmlang.ir.expr import Apply, Const, Expr, Index, Load, Reduce, Tensor
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import inline, is_elementwise
from pmlang.ir.primitives import identity
from pmlang.ir.program import Label, Layer, Program, Statement, Write
from pmlang.ir.pullback import Flow, all_hold, pull_back, varying_parts
from pmlang.ir.traverse import loads, substitute

# What the name of each new statement holds, after that of the statement that it differentiates.
NOTE = ".grad"


class _Mask(IntEnum):
    """Why elements of a tensor may be unused. Those may be NaN, which a zero gradient must not pass on."""

    NONE = 0
    ELEMENTS = 1  # chosen by their position or their own value
    ROWS = 2  # chosen by other data, which may leave out all that a sum contributes to


def gradients(
    program: Program,
    loss: Tensor,
    variables: Sequence[Tensor],
    stopped: Collection[Tensor],
    definitions: Definitions,
) -> list[Tensor | None]:
    """Define the gradient of `loss` for each variable, or give None if it is zero.

    Nothing flows through the tensors in `stopped`. The new statements go to `definitions`.
    """
    compact = inline(_affected(program, variables), partial(_is_merged, {*variables, *stopped}))
    varying = set(variables)
    steps = []
    for statement in compact.statements:
        base = statement.write.base if statement.write else None
        if statement.out not in stopped and (base in varying or varying_parts(statement.body, varying)):
            varying.add(statement.out)
            steps.append(statement)
    sweep = _Sweep(varying, definitions, loss)
    for statement in reversed(steps):
        if statement.out in sweep.totals:
            sweep.visit(statement)
    return [sweep.totals.get(each) for each in variables]


def _expands(statement: Statement) -> bool:
    """Whether it is larger than all of its sources: a window, a broadcast, or a contraction's terms."""
    return statement.out.size > sum(each.size for each in statement.reads)


def _affected(program: Program, variables: Sequence[Tensor]) -> Program:
    """The statements that depend on the variables, and those that are too large to be read as they are."""
    dependent = set(variables)
    large: set[Tensor] = set()
    for each in program.statements:
        if not dependent.isdisjoint(each.reads):
            dependent.add(each.out)
        elif is_elementwise(each) and (_expands(each) or not large.isdisjoint(each.reads)):
            large.add(each.out)
    kept = dependent | large
    return program.with_statements(each for each in program.statements if each.out in kept)


def _is_merged(kept: set[Tensor], producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
    """Whether to differentiate a producer as part of its reader, so that it gets no gradient of its own."""
    if producer.out in kept:
        return False
    if _expands(producer):
        return True
    if isinstance(producer.body, Load) and not all(each.is_linear for each in producer.body.subscripts):
        return False
    is_one_to_one = points(load.indices) == reader.points <= producer.out.size
    # Steps of one layer are recomputed instead of stored. Across layers, reports would name the wrong one.
    return uses == 1 and is_one_to_one and producer.label.layer is reader.label.layer


class _Sweep:
    def __init__(self, varying: set[Tensor], definitions: Definitions, loss: Tensor) -> None:
        self._varying, self._definitions = varying, definitions
        self._layers: dict[Layer | None, Layer | None] = {None: None}
        definitions.label = Label(loss.name + NOTE)
        self._is_open = loss.dtype == OPEN
        self.totals = {loss: definitions.tabulate(loss.shape, build.constant(1.0, loss.dtype))}
        self._masks = {loss: _Mask.NONE}

    def _table(self, axes: tuple[Index, ...], body: Expr, note: str) -> Value:
        tensor = self._definitions.define(tuple(index.extent for index in axes), axes, body, note=note)
        return Value(build.load(tensor, axes), tensor.dtype)

    def _position(self, indices: Sequence[Index]) -> Value:
        """The row-major position in a box, as an operand."""
        dtype = OPEN if self._is_open else INT64
        position = ravel(list(map(affine, indices)), [index.extent for index in indices])
        return Value(build.cast(position, dtype), dtype)

    def visit(self, statement: Statement) -> None:
        label, out, body = statement.label, statement.out, statement.body
        if out.dtype.kind == "c" or any(each.dtype.kind == "c" for each in statement.reads):
            raise UnsupportedError("complex values can't be differentiated", label.source)
        if label.layer is not None and label.layer not in self._layers:
            name, op_name = f"{label.layer.name}_backward", f"{label.layer.op_name}_backward"
            self._layers[label.layer] = replace(label.layer, name=name, op_name=op_name)
        self._definitions.label = Label(out.name + NOTE, self._layers[label.layer], (), label.source)
        stored = body
        if statement.write:
            assert not isinstance(body, Reduce), "the language gives a reduction a statement of its own"
            start = self._through_write(statement, statement.write)
        elif isinstance(body, Reduce):
            start, stored = self._through_reduction(statement, body), body.body
            body = body.body
        else:
            start, stored = (
                Flow((), build.load(self.totals[out], statement.axes)),
                build.load(out, statement.axes),
            )
        for load, flow in pull_back(body, start.gradient, stored, self._varying):
            gradient, inherited = self._without_unused(statement, start.gradient, flow.gradient)
            write = Write(
                load.subscripts, build.constant(0, load.dtype), "add", all_hold(start.guards + flow.guards)
            )
            part = self._written(load.tensor.shape, statement.loops, gradient, write)
            self._receive(load.tensor, part, max(inherited, _mask_of(load, flow.guards)))

    def _receive(self, tensor: Tensor, part: Tensor, mask: _Mask) -> None:
        if tensor in self.totals:
            axes = box(tensor.shape)
            total = build.apply("add", build.load(self.totals[tensor], axes), build.load(part, axes))
            part, mask = self._definitions.tabulate(tensor.shape, total), min(mask, self._masks[tensor])
        self.totals[tensor], self._masks[tensor] = part, mask

    def _written(self, shape: tuple[int, ...], axes: tuple[Index, ...], body: Expr, write: Write) -> Tensor:
        if write.combine == "add" and body.dtype == FLOAT16:  # sums widen, as they do in the language
            wide = self._written(
                shape, axes, build.cast(body, FLOAT32), replace(write, base=build.constant(0, FLOAT32))
            )
            return self._definitions.tabulate(shape, build.cast(build.load(wide, box(shape)), FLOAT16))
        # Lowering makes one operation for each point of a Write, which a gathered window could only exceed.
        is_kept = self._is_open and any(len(each.terms) > 1 for each in write.subscripts)
        dense = None if is_kept else dense_body(shape, axes, body, write, self._definitions)
        if dense is None:
            return self._definitions.define(shape, axes, body, write)
        return self._definitions.tabulate(shape, dense)

    def _through_reduction(self, statement: Statement, reduction: Reduce) -> Flow:
        """The gradient of each term."""
        axes, over = statement.axes, reduction.over
        g = Value(build.load(self.totals[statement.out], axes), statement.out.dtype)
        if reduction.op == "add":
            return Flow((), g.expr)
        if reduction.op in ("max", "min"):  # the first of equals takes it all
            winner = self._table(axes, Reduce(f"arg{reduction.op}", over, reduction.body), ".winner")
            return Flow((winner.apply("eq", self._position(over)).expr,), g.expr)

        def folded(op: str, value: Value) -> Value:
            return self._table(axes, Reduce(op, over, value.expr), ".others")

        return Flow((), (g * product_of_others(Value(reduction.body, g.dtype), folded)).expr)

    def _through_write(self, statement: Statement, write: Write) -> Flow:
        """Send the base its gradient, and return that of each written value."""
        out, axes, total = statement.out, statement.axes, self.totals[statement.out]
        if write.combine == "mul":
            return self._through_product(statement, write)
        guards: tuple[Expr, ...] = (write.guard,)
        mask, zero = self._masks[out], build.constant(0, out.dtype)
        if write.combine in ("max", "min"):
            is_best = build.apply("eq", statement.body, Load(out, write.subscripts))
            write = replace(write, guard=all_hold([write.guard, is_best]))
        if write.combine != "add":
            guards = (write.guard, *self._is_last(out.shape, axes, write))
        if isinstance(write.base, Tensor) and write.base in self._varying:
            kept = total
            if write.combine != "add":
                kept = self._written(out.shape, axes, zero, replace(write, base=total, combine=None))
                mask = max(mask, _Mask.ELEMENTS)
            self._receive(write.base, kept, mask)
        return Flow(guards, Load(total, write.subscripts))

    def _through_product(self, statement: Statement, write: Write) -> Flow:
        """As `_through_write`, for one that multiplies."""
        out, axes, total = statement.out, statement.axes, self.totals[statement.out]
        term, places = Value(statement.body, out.dtype), box(out.shape)

        def at(source: Tensor | Const, subscripts: Sequence[Affine | Index]) -> Value:
            return Value(source if isinstance(source, Const) else build.load(source, subscripts), out.dtype)

        def folded(op: str, body: Value, subscripts: Sequence[Affine | Index] = write.subscripts) -> Value:
            start = build.constant(identity(op, out.dtype), out.dtype)
            return at(
                self._written(out.shape, axes, body.expr, replace(write, base=start, combine=op)), subscripts
            )

        if isinstance(write.base, Tensor) and write.base in self._varying:
            scaled = at(total, places) * folded("mul", term, places)
            self._receive(write.base, self._definitions.tabulate(out.shape, scaled.expr), self._masks[out])
        g, base = (at(source, write.subscripts) for source in (total, write.base))
        return Flow((write.guard,), (g * base * product_of_others(term, folded)).expr)

    def _is_last(self, shape: tuple[int, ...], axes: tuple[Index, ...], write: Write) -> list[Expr]:
        """The condition that no later point writes the same element, unless none can."""
        if not any(each.can_fail for each in write.subscripts):
            positions = map(affine, box(shape))
            if not solve(axes, list(map(Equation, write.subscripts, positions, shape)), len(shape)).free:
                return []
        position = self._position(axes)
        last = self._written(
            shape, axes, position.expr, replace(write, base=build.constant(0, position.dtype), combine="max")
        )
        return [build.apply("eq", Load(last, write.subscripts), position.expr)]

    def _without_unused(self, statement: Statement, incoming: Expr, gradient: Expr) -> tuple[Expr, _Mask]:
        """A load's gradient, with 0 * NaN = 0 for unused elements, and the mask that the load inherits."""
        mask, dtype = self._masks[statement.out], gradient.dtype
        if mask is _Mask.NONE or gradient is incoming:
            return gradient, mask
        match gradient:
            case Apply("mul", (first, factor)) if first is incoming and not (
                incoming.indices <= factor.indices or factor.indices <= incoming.indices
            ):
                if mask is _Mask.ELEMENTS or statement.write:
                    return gradient, _Mask.NONE
                # Cleaning the other factor keeps this a contraction.
                other, is_dead = Value(factor, dtype), self._reached(statement, factor).apply("eq", 0)
                is_spoilt = Value(
                    all_hold([is_dead.expr, build.negate(other.apply("abs").apply("lt", math.inf).expr)]),
                    dtype,
                )
                return build.apply("mul", incoming, is_spoilt.choose(0, other).expr), mask
        value, is_unused = Value(gradient, dtype), Value(incoming, incoming.dtype).apply("eq", 0)
        is_spoilt = Value(all_hold([is_unused.expr, value.apply("isnan").expr]), dtype)
        return is_spoilt.choose(0, value).expr, mask

    def _reached(self, statement: Statement, factor: Expr) -> Value:
        """The greatest magnitude of the gradient at the results that an element of `factor` goes into."""
        own = [index for index in statement.axes if index in factor.indices]
        order = own + [index for index in statement.axes if index not in own]
        loops = box([index.extent for index in order])
        size = build.apply("abs", build.load(self.totals[statement.out], statement.axes))
        body = Reduce("max", loops[len(own) :], substitute(size, dict(zip(order, map(affine, loops)))))
        tensor = self._definitions.define(
            tuple(index.extent for index in own), loops[: len(own)], body, note=".reached"
        )
        return Value(build.load(tensor, own), tensor.dtype)


def _mask_of(load: Load, guards: Sequence[Expr]) -> _Mask:
    tested = loads(*guards)
    if tested:
        return _Mask.ELEMENTS if load in tested else _Mask.ROWS
    return _Mask.ELEMENTS if guards and is_in_range(load) else _Mask.NONE  # padding leaves nothing out
