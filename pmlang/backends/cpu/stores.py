"""Rendering the stores of a tile."""

from __future__ import annotations

from contextlib import nullcontext

from pmlang.backends.cpu import operations
from pmlang.backends.cpu.assembler import Value, type_name
from pmlang.backends.cpu.evaluator import Evaluator
from pmlang.backends.cpu.reads import LONGEST_SHUFFLE, stored_type
from pmlang.backends.cpu.tiles import lane_step
from pmlang.backends.kernel.form import Store
from pmlang.ir import Load
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import INT64

# Each store comes with the number of points that it serves.
Tile = list[tuple[Store, int]]


def write_tile(evaluator: Evaluator, tile: Tile) -> None:
    for store, lanes in _write_interleaved(evaluator, tile):
        with evaluator.checking(TRUE, store.guard):
            is_wanted = None if store.guard is TRUE else evaluator.value(store.guard)
        with evaluator.checking(store.guard, store.value, store.position):
            if store.target.tensor.size:
                _write_lanes(evaluator, store, lanes, is_wanted)


def _write_lanes(evaluator: Evaluator, store: Store, lanes: int, is_wanted: Value | None) -> None:
    value, (start, step, _) = evaluator.value(store.value), lane_step(store.position)
    if step == 1 and (is_wanted is None or is_wanted.lanes == 1):
        _write(store, evaluator.address(store.target, start), value.spread(lanes), is_wanted)
        return
    for lane in range(lanes):
        if step is None:
            at = evaluator.integer(store.position).lane(lane).to(INT64)
            pointer = evaluator.base(store.target.tensor).offset(at, value.dtype)
        else:
            pointer = evaluator.address(store.target, start + lane * step)
        _write(store, pointer, value.lane(lane), is_wanted and is_wanted.lane(lane))


def _write_interleaved(evaluator: Evaluator, tile: Tile) -> Tile:
    """Stores that fill each other's gaps are made as one vector. The others are returned."""
    left = dict(enumerate(tile))
    plain = {each.target: k for k, (each, _) in left.items() if each.guard is TRUE and not each.combine}
    for target in plain:
        start, step, lanes = lane_step(target.subscripts[0])
        if not step or not 1 < step <= LONGEST_SHUFFLE:
            continue
        run = [plain.get(Load(target.tensor, (target.subscripts[0] + k,)), -1) for k in range(step)]
        if all(k in left for k in run):
            members = [left.pop(k)[0] for k in run]
            with evaluator.checking(TRUE, start, *(each.value for each in members)):
                values = [evaluator.value(each.value).spread(lanes) for each in members]
            a, b, c, d = (values * 2)[:4]
            order = [side * lanes + lane for lane in range(lanes) for side in range(step)]
            woven = a.shuffled(range(2 * lanes), b).shuffled(order, c.shuffled(range(2 * lanes), d))
            _write(members[0], evaluator.address(target, start), woven)
    return list(left.values())


def _write(store: Store, pointer: Value, value: Value, is_wanted: Value | None = None) -> None:
    code, stored = pointer.code, stored_type(value.dtype)
    with nullcontext() if is_wanted is None else code.when(is_wanted):
        if store.combine:
            old = code.here(f"load {type_name(stored, value.lanes)}, {pointer}, align 1", stored, value.lanes)
            value = operations.apply(store.combine, operations.cast(old, value.dtype), value)
        code.do(f"store {value.to(stored)}, {pointer}, align 1")
