"""Rendering the stores of a tile."""

from __future__ import annotations

from contextlib import nullcontext

from pmlang.backends.cpu import operations
from pmlang.backends.cpu.assembler import Value, type_name
from pmlang.backends.cpu.evaluator import Evaluator, Guards
from pmlang.backends.cpu.reads import LONGEST_SHUFFLE, stored_type
from pmlang.backends.cpu.tiles import lane_step
from pmlang.backends.kernel.form import Store
from pmlang.ir import Load
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import INT64

# Each store comes with the number of points that it serves.
Tile = list[tuple[Store, int]]


def write_tile(evaluator: Evaluator, tile: Tile) -> None:
    for each, lanes in _write_interleaved(evaluator, tile):
        guards: Guards = () if each.guard is TRUE else ((each.guard, True),)
        value = evaluator.value(each.value, guards)
        if each.target.tensor.size == 0:
            evaluator.integer(each.position, guards)
            continue
        is_wanted = evaluator.value(each.guard) if guards else None
        start, step, _ = lane_step(each.position)
        if step == 1 and (is_wanted is None or is_wanted.lanes == 1):
            _write(each, evaluator.address(each.target, start, guards), value.spread(lanes), is_wanted)
            continue
        for lane in range(lanes):
            if step is None:
                at = evaluator.integer(each.position, guards).lane(lane).to(INT64)
                pointer = evaluator.base(each.target.tensor).offset(at, value.dtype)
            else:
                pointer = evaluator.address(each.target, start + lane * step, guards)
            _write(each, pointer, value.lane(lane), is_wanted and is_wanted.lane(lane))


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
