"""Reverse-mode differentiation of a Program, statement by statement.

Each load sends its gradient back as an accumulating Write, which is then inverted where it can be.
A Loop's gradient is a reversed Loop, which works each trip out again from what the tapes restore.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial

from pmlang.errors import UnsupportedError
from pmlang.ir import build
from pmlang.ir.affine import Affine, affine, box, box_shape, points, ravel, renumbered
from pmlang.ir.definitions import StepDefinitions, copied, renamed
from pmlang.ir.dense_write import dense_body, solve
from pmlang.ir.derivatives import Flow, Value, all_hold, product_of_others, pull_back, varying_parts
from pmlang.ir.dtypes import FLOAT32, INT32, INT64, OPEN, DType, is_half
from pmlang.ir.expr import Apply, Const, Expr, Index, Load, Reduce, Tensor
from pmlang.ir.guards import conjuncts, has_data_bounds, is_in_range
from pmlang.ir.inline import inline, is_elementwise
from pmlang.ir.phases import as_scatter
from pmlang.ir.primitives import identity
from pmlang.ir.program import Carry, Label, Layer, Loop, Program, Statement, Step, Write, counters_in
from pmlang.ir.sizes import heuristic, hint, most
from pmlang.ir.stabilisers import stabilisers
from pmlang.ir.tapes import Reversal
from pmlang.ir.traverse import (
    has_loads,
    loads,
    own_indices,
    substitute,
    substitution,
    to_affine,
    varying_terms,
)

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
    definitions: StepDefinitions,
) -> list[Tensor | None]:
    """Define the gradient of `loss` for each variable, or give None if it is zero.

    Nothing flows through the tensors in `stopped`. The new statements go to `definitions`.
    """
    compact = inline(_affected(program, variables), partial(_is_merged, {*variables, *stopped}))
    # The gradient of a scatter is a gather, which here has no gaps.
    compact = compact.with_statements(
        (isinstance(step, Statement) and as_scatter(step)) or step for step in compact.steps
    )
    stopped = {*stopped, *stabilisers(compact.steps, loss, stopped).difference(variables)}
    varying = set(variables)
    _spread(compact.steps, varying, stopped)
    definitions.label = Label(loss.name + NOTE)
    sweep = _Sweep(_Shared(varying, set(stopped)), definitions)
    sweep.seed(loss, definitions.tabulate(loss.shape, build.constant(1.0, loss.dtype)), _Mask.NONE)
    sweep.run(compact.steps)
    return [sweep.totals.get(variable) for variable in variables]


def _spread(steps: Sequence[Step], varying: set[Tensor], stopped: Collection[Tensor]) -> None:
    """Add the tensors that have a derivative with respect to those in `varying`."""
    for step in steps:
        if isinstance(step, Statement):
            if _passes_on(step, varying, stopped):
                varying.add(step.out)
            continue
        count = -1
        while count != len(varying):
            count = len(varying)
            for initial, current, updated, final in step.carried:
                varying.update([current, final] if initial in varying or updated in varying else [])
            _spread(step.body, varying, stopped)


def _passes_on(statement: Statement, varying: set[Tensor], stopped: Collection[Tensor]) -> bool:
    base = statement.write.base if statement.write else None
    return statement.out not in stopped and (base in varying or bool(varying_parts(statement.body, varying)))


@heuristic
def _expands(statement: Statement) -> bool:
    """Whether it is larger than all of its sources: a window, a broadcast, or a contraction's terms."""
    return statement.out.size > sum(tensor.size for tensor in statement.reads)


def _affected(program: Program, variables: Sequence[Tensor]) -> Program:
    """The statements that depend on the variables, and those that are too large to be read as they are."""
    dependent = set(variables)
    large: set[Tensor] = set()
    for step in program.steps:
        if not dependent.isdisjoint(step.reads):
            dependent.update(step.results)
        elif isinstance(step, Loop) or not is_elementwise(step):
            continue
        elif _expands(step) or not large.isdisjoint(step.reads):
            large.add(step.out)
    kept = dependent | large
    return program.with_statements(step for step in program.steps if step.results[0] in kept)


@heuristic
def _is_merged(kept: set[Tensor], producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
    """Whether to differentiate a producer as part of its reader, so that it gets no gradient of its own."""
    if producer.out in kept:
        return False
    if _expands(producer):
        return True
    if isinstance(producer.body, Load) and not all(
        subscript.is_linear for subscript in producer.body.subscripts
    ):
        return False
    is_one_to_one = points(own_indices(load)) == reader.points <= producer.out.size
    # Steps of one layer are recomputed instead of stored. Across layers, reports would name the wrong one.
    return uses == 1 and is_one_to_one and producer.label.layer is reader.label.layer


@dataclass
class _Shared:
    """What the sweeps over a Program and over the bodies of its Loops all add to."""

    varying: set[Tensor]
    stopped: set[Tensor]
    layers: dict[Layer | None, Layer | None] = field(default_factory=lambda: {None: None})
    restored: dict[Tensor, Tensor] = field(default_factory=dict)


class _Sweep:
    def __init__(self, shared: _Shared, definitions: StepDefinitions, in_loop: bool = False) -> None:
        self._shared, self._definitions, self._in_loop = shared, definitions, in_loop
        self._varying, self._layers, self._is_open = shared.varying, shared.layers, definitions.is_open
        self.totals: dict[Tensor, Tensor] = {}
        self._masks: dict[Tensor, _Mask] = {}

    def seed(self, tensor: Tensor, total: Tensor, mask: _Mask) -> None:
        self.totals[tensor], self._masks[tensor] = total, mask

    def run(self, steps: Sequence[Step]) -> None:
        for step in reversed(steps):
            if not any(result in self.totals for result in step.results):
                continue
            if isinstance(step, Loop):
                self._through_loop(step)
            elif _passes_on(step, self._varying, self._shared.stopped):
                self.visit(step)

    def _serve(self, step: Step) -> None:
        label = step.label
        if label.layer is not None and label.layer not in self._layers:
            name, op_name = f"{label.layer.name}_backward", f"{label.layer.op_name}_backward"
            self._layers[label.layer] = replace(label.layer, name=name, op_name=op_name)
        self._definitions.label = Label(
            step.results[0].name + NOTE, self._layers[label.layer], (), label.source
        )

    def _through_loop(self, loop: Loop) -> None:
        self._serve(loop)
        outer, varying, label = self._definitions, self._varying, self._definitions.label
        reversal = Reversal(loop, outer)
        body, again = reversal.body, reversal.tensors
        steps = self._trip_again(loop, reversal)
        carried = [carry for carry in loop.carried if carry.current in varying]
        free = [tensor for tensor in loop.free if tensor in varying]
        # Whose each carried gradient is: before the reversed Loop, as a trip starts, and as one ends.
        flows = [(carry.final, again[carry.updated], again[carry.current]) for carry in carried]
        flows += [(tensor, tensor, tensor) for tensor in free]
        inner = _Sweep(self._shared, body, in_loop=True)
        currents = [outer.like(owner, NOTE) for owner, _, _ in flows]
        for (_, start, _), current in zip(flows, currents):
            inner.seed(start, current, _Mask.ELEMENTS)
        inner.run(steps)
        outer.label = body.label = label

        gradients: list[Carry] = []
        unchanged: dict[Tensor, Tensor] = {}
        finals = []
        for (owner, _, end), current in zip(flows, currents):
            initial = self.totals.get(owner) or outer.add_zeros(outer.like(owner, NOTE))
            updated = inner.totals.get(end) or body.add_zeros(body.like(current, ".next"))
            if updated is current:
                unchanged[current] = initial
            else:
                if updated not in body.order or any(carry.updated is updated for carry in gradients):
                    updated = body.tabulate(updated.shape, build.whole(updated))
                gradients.append(Carry(initial, current, updated, outer.like(current, ".final")))
            finals.append(initial if current in unchanged else gradients[-1].final)
        if gradients:
            made, rewound = reversal.finished([carry.updated for carry in gradients], self._shared.restored)
            made = [renamed(step, unchanged) for step in made]
            outer.add_step(
                Loop(reversal.counter, reversal.trips, (*gradients, *rewound), tuple(made), None, label)
            )
        for tensor, final in zip(free, finals[len(carried) :]):
            self.seed(tensor, final, self._masks.get(tensor, _Mask.ELEMENTS))
        for carry, final in zip(carried, finals):
            if carry.initial in varying:
                self._receive(carry.initial, final, _Mask.ELEMENTS)

    def _trip_again(self, loop: Loop, reversal: Reversal) -> Sequence[Step]:
        """Add a Loop's body to that of its reversal, which then has each value of the trip."""
        again, shared = reversal.tensors, self._shared
        steps = copied(loop.body, again, reversal.trip, reversal.body, ".again")
        for tensors in (shared.varying, shared.stopped):
            tensors.update([new for old, new in again.items() if old in tensors])
        results = {again[carry.updated].name: again[carry.updated] for carry in loop.carried}
        trip = inline(
            Program("", {}, tuple(steps), results, in_loop=True), partial(_is_merged, shared.stopped)
        )
        for step in trip.steps:
            reversal.body.add_step(step)
        return trip.steps

    def _table(self, axes: tuple[Index, ...], body: Expr, note: str) -> Value:
        tensor = self._definitions.define(box_shape(axes), axes, body, note=note)
        return Value(build.load(tensor, axes), tensor.dtype)

    def _position(self, indices: Sequence[Index], dtype: DType = INT64) -> Value:
        """The row-major position in a box, as an operand."""
        dtype = OPEN if self._is_open else dtype
        position = ravel(list(map(affine, indices)), box_shape(indices))
        return Value(build.cast(position, dtype), dtype)

    def visit(self, statement: Statement) -> None:
        label, out, body = statement.label, statement.out, statement.body
        if out.dtype.kind == "c" or any(tensor.dtype.kind == "c" for tensor in statement.reads):
            raise UnsupportedError("complex values can't be differentiated", label.source)
        self._serve(statement)
        stored = body
        if statement.write:
            assert not isinstance(body, Reduce), "the language gives a reduction a statement of its own"
            start = self._through_write(statement, statement.write)
        elif isinstance(body, Reduce):
            start, stored = self._through_reduction(statement, body), body.body
            body = body.body
        else:
            start, stored = Flow((), build.whole(self.totals[out])), build.whole(out)
        for load, flow in pull_back(body, start.gradient, stored, self._varying):
            gradient, inherited = self._without_unused(statement, start.gradient, flow.gradient)
            write = Write(
                load.subscripts, build.constant(0, load.dtype), "add", all_hold(start.guards + flow.guards)
            )
            mask = max(inherited, _mask_of(load, flow.guards))
            if statement.write and has_loads(statement.write.guard):  # as after a Loop's exit
                mask = _Mask.ROWS
            if self._in_loop and (load.can_fail or hint(points(own_indices(load))) < hint(load.tensor.size)):
                self._add_in_place(load.tensor, statement.loops, gradient, write, mask)
            else:
                self._receive(
                    load.tensor, self._written(load.tensor.shape, statement.loops, gradient, write), mask
                )

    def _add_in_place(
        self, tensor: Tensor, axes: tuple[Index, ...], body: Expr, write: Write, mask: _Mask
    ) -> None:
        """Add to a part of a total, in time that doesn't depend on the rest."""
        kept = own_indices(*write.subscripts)
        summed = [index for index in axes if index not in kept]
        tests = conjuncts(write.guard)
        outer = [test for test in tests if test.indices.isdisjoint(summed)]
        is_guarded = len(outer) < len(tests) and any(at.can_fail for at in write.subscripts)
        if points(summed) > 1 and not is_guarded and not has_data_bounds(write.guard):
            loops, values = renumbered([*kept, *summed])
            moved = substitution(values)
            term = moved(build.where(write.guard, body, build.constant(0, body.dtype)))
            axes = loops[: len(kept)]
            body = self._table(axes, build.reduce("add", loops[len(kept) :], term), ".total").expr
            outer += map(build.within, write.subscripts, tensor.shape) if len(outer) < len(tests) else []
            subscripts = tuple(to_affine(moved(at)) for at in write.subscripts)
            write = replace(write, subscripts=subscripts, guard=moved(build.all_of(outer)))
        write = replace(write, base=self.totals.get(tensor, write.base))
        total = self._definitions.define(tensor.shape, axes, body, write)
        self.seed(tensor, total, min(mask, self._masks.get(tensor, mask)))

    def _receive(self, tensor: Tensor, part: Tensor, mask: _Mask) -> None:
        if tensor in self.totals:
            total = build.apply("add", build.whole(self.totals[tensor]), build.whole(part))
            part, mask = self._definitions.tabulate(tensor.shape, total), min(mask, self._masks[tensor])
        self.totals[tensor], self._masks[tensor] = part, mask

    def _written(self, shape: tuple[int, ...], axes: tuple[Index, ...], body: Expr, write: Write) -> Tensor:
        if write.combine == "add" and is_half(body.dtype):  # sums widen, as they do in the language
            wide = self._written(
                shape, axes, build.cast(body, FLOAT32), replace(write, base=build.constant(0, FLOAT32))
            )
            return self._definitions.tabulate(shape, build.cast(build.whole(wide), body.dtype))
        # Lowering makes one operation for each point of a Write, which a gathered window could only exceed.
        is_kept = self._is_open and any(len(subscript.terms) > 1 for subscript in write.subscripts)
        is_kept |= self._in_loop and isinstance(write.base, Tensor)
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
        flow = Flow(guards, Load(total, write.subscripts))
        if self._in_loop and points(axes) <= out.size:
            # It is read before the total changes, which is then in place.
            part = self._table(axes, build.where(write.guard, flow.gradient, zero), ".part")
            flow = Flow(guards, part.expr)
        if isinstance(write.base, Tensor) and write.base in self._varying:
            kept = total
            if write.combine != "add":
                kept = self._written(out.shape, axes, zero, replace(write, base=total, combine=None))
                mask = max(mask, _Mask.ELEMENTS)
            self._receive(write.base, kept, mask)
        return flow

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
        moving = list(map(varying_terms, write.subscripts))
        if not any(at.can_fail or counters_in(at) for at in moving):
            spans = tuple(at.high - at.low + 1 for at in moving)
            if not solve(axes, tuple(at - at.low for at in moving), spans).free:
                return []
        # Few GPUs have atomic operations on 64 bits.
        position = self._position(axes, INT32 if most(points(axes)) < 2**31 else INT64)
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
                is_spoilt = Value(all_hold([is_dead.expr, build.negate(other.is_finite.expr)]), dtype)
                return build.apply("mul", incoming, is_spoilt.choose(0, other).expr), mask
        value, is_unused = Value(gradient, dtype), Value(incoming, incoming.dtype).apply("eq", 0)
        is_spoilt = Value(all_hold([is_unused.expr, value.apply("isnan").expr]), dtype)
        return is_spoilt.choose(0, value).expr, mask

    def _reached(self, statement: Statement, factor: Expr) -> Value:
        """The greatest magnitude of the gradient at the results that an element of `factor` goes into."""
        kept = [index for index in statement.axes if index in factor.indices]
        loops, moved = renumbered(kept + [index for index in statement.axes if index not in kept])
        size = build.apply("abs", build.load(self.totals[statement.out], statement.axes))
        body = Reduce("max", loops[len(kept) :], substitute(size, moved))
        tensor = self._definitions.tabulate(box_shape(kept), body, ".reached")
        return Value(build.load(tensor, kept), tensor.dtype)


def _mask_of(load: Load, guards: Sequence[Expr]) -> _Mask:
    tested = loads(*guards)
    if tested:
        return _Mask.ELEMENTS if load in tested else _Mask.ROWS
    return _Mask.ELEMENTS if guards and is_in_range(load) else _Mask.NONE  # padding leaves nothing out
