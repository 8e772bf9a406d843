"""Rendering stores: to registers or to memory, lane by lane or as vectors, and folded across the lanes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from pmlang.backends.cpu.codegen import operations
from pmlang.backends.cpu.codegen.assembler import Value, joined, type_name
from pmlang.backends.cpu.codegen.convention import CACHE_LINE
from pmlang.backends.cpu.codegen.evaluator import Evaluator
from pmlang.backends.cpu.codegen.vectors import (
    LONGEST_SHUFFLE,
    SQUARE,
    can_transpose,
    lane_step,
    stored_type,
    whole_lanes,
    write_across,
)
from pmlang.backends.loops.nest import Store, in_any_order, initial_state, next_state
from pmlang.ir import Affine, Apply, Expr, Load, Tensor
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import INT64
from pmlang.ir.traverse import postorder, substitute

State = tuple[Value, ...]


class Writer:
    """Some stores wait for others to join them, until `finish_vectors` or `finish_scope` is called."""

    def __init__(self, evaluator: Evaluator, read: frozenset[Tensor]) -> None:
        self._evaluator, self._code, self._read = evaluator, evaluator.code, read
        self._across_lanes: dict[tuple[str, tuple[Load, ...]], State] = {}
        self._written: list[tuple[Load, Value]] = []  # which a load of the same element needn't wait for
        self._strided: dict[tuple[Tensor, Affine], Value] = {}
        self._strided_targets: dict[Tensor, Load] = {}

    def store(self, store: Store, lanes: int, is_one_place: bool) -> None:
        """It `is_one_place` if it stands in a vector loop, and every lane has the same targets."""
        evaluator = self._evaluator
        with evaluator.checking(TRUE, store.guard):
            guard = None if store.guard is TRUE else evaluator.value(store.guard)
        with evaluator.checking(store.guard, *store.expressions):
            if store.fold and is_one_place:
                self._fold_later(store, store.fold, lanes, guard)
            elif (
                store.fold and len(store.targets) == 1 and store.targets[0].tensor not in evaluator.registers
            ):
                self._write(store.targets[0], evaluator.value(store.values[0]), lanes, guard, store.fold)
            else:
                for target, value in zip(store.targets, self._results(store)):
                    self._write(target, value, 1 if is_one_place else lanes, guard)
        evaluator.changed(store.writes)
        while self._written:
            evaluator.remember(*self._written.pop())

    def _results(self, store: Store) -> State:
        value = self._evaluator.value
        if store.fold is None:
            return tuple(map(value, store.values))
        if len(store.targets) == 1:
            return (self._evaluator.folded(store.fold, value(store.targets[0]), store.values[0]),)
        return _next_state(store.fold, [*map(value, store.targets)], [*map(value, store.values)])

    def _fold_later(self, store: Store, fold: str, lanes: int, guard: Value | None) -> None:
        """A loop's vectors are folded with each other first, since folding across lanes is slow."""
        evaluator, fold = self._evaluator, in_any_order(fold)
        neutral = [*map(evaluator.value, initial_state(fold, [value.dtype for value in store.values]))]
        values = [*map(evaluator.value, store.values)]
        values = values if guard is None else [*map(guard.select, values, neutral)]
        targets = tuple(substitute(target, evaluator.point) for target in store.targets)
        earlier = self._across_lanes.get(key := (fold, targets))  # type: ignore[arg-type]
        width = earlier[0].lanes if earlier else whole_lanes(lanes)
        state = tuple(value.spread(lanes).padded(width, own) for value, own in zip(values, neutral))
        self._across_lanes[key] = _next_state(fold, earlier, state) if earlier else state  # type: ignore[index]

    def finish_vectors(self) -> None:
        for (fold, targets), state in self._across_lanes.items():
            while (half := state[0].lanes // 2) > 0:
                low, high = ([part.shuffled(range(at, at + half)) for part in state] for at in (0, half))
                state = _next_state(fold, low, high)
            totals = _next_state(fold, [*map(self._evaluator.value, targets)], state)
            for target, total in zip(targets, totals):
                self._write(target, total, 1, None)
            self._evaluator.changed([target.tensor for target in targets])
            self._written.clear()
        self._across_lanes.clear()

    def _write(
        self, target: Load, value: Value, lanes: int, guard: Value | None, fold: str | None = None
    ) -> None:
        evaluator, tensor = self._evaluator, target.tensor
        if tensor in evaluator.registers:
            value = value if guard is None else guard.select(value, evaluator.value(target))
            evaluator.registers.store(tensor, [*map(evaluator.placed, target.subscripts)], value)
            return
        position = evaluator.position(target)
        step = lane_step(position)[1]
        may_join = can_transpose(step, lanes) or (type(step) is int and 1 < step <= LONGEST_SHUFFLE)
        if may_join and not (guard or fold or tensor in self._read or target.can_fail):
            if self._strided_targets.setdefault(tensor, target) is not target:  # the two may overlap
                self.finish_scope()
                self._strided_targets[tensor] = target
            self._strided[tensor, position] = value.spread(lanes)
        elif tensor.size != 0:
            if tensor in self._strided_targets:
                self.finish_scope()
            self._write_lanes(tensor, position, value.spread(lanes), guard, fold)
            if not (guard or fold or target.can_fail) and (lanes == 1 or step == 1):
                self._written.append((target, value.spread(lanes)))

    def _write_lanes(
        self, tensor: Tensor, position: Affine, value: Value, guard: Value | None, fold: str | None
    ) -> None:
        evaluator, (start, step, _) = self._evaluator, lane_step(position)
        if step == 1 and (guard is None or guard.lanes == 1):
            _write(evaluator.address(tensor, start), value, guard, fold)
            return
        code, is_whole = self._code, value.lanes == whole_lanes(value.lanes)
        if step == 1 and guard and code.isa.has_masks and value.dtype.itemsize >= 4 and is_whole and not fold:
            pointer = evaluator.address(tensor, start)
            masked = code.callee(f"llvm.masked.store.{value.suffix}.p0", "void", [value, pointer, guard])
            if code.isa.has("avx512f"):
                code.do(masked)
                return
            is_partial = (~guard).any()  # AVX's masked store takes as long as a dozen plain ones
            _write(pointer, value, ~is_partial, None)
            with code.when(is_partial & guard.any()):
                code.do(masked)
            return
        for lane in range(value.lanes):
            if step is None:
                at = evaluator.integer(position).lane(lane).to(INT64)
                pointer = evaluator.bases[tensor].offset(at, value.dtype)
            else:
                pointer = evaluator.address(tensor, start + lane * step)
            _write(pointer, value.lane(lane), guard and guard.lane(lane), fold)

    def finish_scope(self) -> None:
        """Strided stores that fill each other's gaps become one vector, and other neighbours a square."""
        waiting, self._strided, self._strided_targets = self._strided, {}, {}
        single = dict(waiting)
        for tensor, position in waiting:
            start, step, lanes = lane_step(position)
            assert step is not None
            run = [(tensor, position + gap) for gap in range(SQUARE if can_transpose(step, lanes) else step)]
            is_last = (tensor, position + len(run)) not in waiting  # which may overlap the one before
            if all(place in waiting for place in run) and run[-1 if is_last else 0] in single:
                values = [waiting[place].to(stored_type(tensor.dtype)) for place in run]
                single = {place: value for place, value in single.items() if place not in run}
                pointer = self._evaluator.address(tensor, start)
                if can_transpose(step, lanes):
                    write_across(pointer, values, step)
                else:
                    order = [side * lanes + lane for lane in range(lanes) for side in range(step)]
                    pointer.write(joined(values).shuffled(order))
        for (tensor, position), value in single.items():
            self._write_lanes(tensor, position, value, None, None)

    def prefetch(self, load: Load) -> None:
        """Each line in which a vector of neighbouring elements starts, or else the first lane's."""
        evaluator, size = self._evaluator, load.dtype.itemsize
        start, step, lanes = lane_step(evaluator.position(load))
        lines = range(-start.offset * size % CACHE_LINE, lanes * size, CACHE_LINE) if step == 1 else [0]
        for offset in lines if step is not None else ():
            with evaluator.under_guard():
                pointer = evaluator.address(load.tensor, start + offset // size)
            if (key := ("prefetch", pointer.text)) not in self._code.known:
                self._code.prefetch(self._code.remember(key, self._code.pinned(pointer)))


def _write(pointer: Value, value: Value, guard: Value | None, fold: str | None) -> None:
    code, stored = pointer.code, stored_type(value.dtype)
    with nullcontext() if guard is None else code.when(guard):
        if fold:
            old = code.here(f"load {type_name(stored, value.lanes)}, {pointer}, align 1", stored, value.lanes)
            value = operations.apply(fold, operations.cast(old, value.dtype), value)
        pointer.write(value.to(stored))


def _next_state(fold: str, state: Sequence[Value], values: Sequence[Value]) -> State:
    """The fold's own definition, applied to values."""
    operands = [*state, *values]
    names = [Load(Tensor(str(number), (), value.dtype), ()) for number, value in enumerate(operands)]
    known: dict[Expr, Value] = dict(zip(names, operands))
    results = next_state(fold, names[: len(state)], names[len(state) :])
    for expr in postorder(*results):
        if isinstance(expr, Apply):
            first, *others = [known[operand] for operand in expr.operands]
            is_choice = expr.op == "where"
            known[expr] = first.select(*others) if is_choice else operations.apply(expr.op, first, *others)
    return tuple(known[result] for result in results)
