"""Writes to a few elements of a large state, which needn't cost a copy of the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pmlang.backends.kernel.form import Kernel, Store, flat, table_over
from pmlang.ir import Load, Program, Tensor, build
from pmlang.ir.dtypes import INT64
from pmlang.ir.traverse import in_order
from pmlang.passes.simplify import small_updates


class Update(NamedTuple):
    """The result `name` starts as the input of that name, and kernels change it only at some positions."""

    name: str
    positions: tuple[Tensor, ...]  # which kernels fill


def without_state_copies(kernels: Sequence[Kernel], program: Program) -> tuple[list[Kernel], list[Update]]:
    """The kernels, less those that copy a state before its writes, and with some that note the positions."""
    writers = {kernel.writes[0]: kernel for kernel in kernels}
    instead: dict[Kernel, list[Kernel]] = {}
    updates = []
    for state in small_updates(program):
        chain, first = [], writers.get(flat(program.outputs[state.name]))
        while first and (base := first.stores[0].base):
            chain.append(first)
            first = writers.get(base)
        if not chain or not first or not _copies(first, flat(state)):
            continue
        notes = [_noting_positions(kernel) for kernel in chain]
        # A reduction that was taken twice, in different orders, might give another position.
        if not any(note.all_reductions for note in notes):
            instead |= {first: [], **{kernel: [note, kernel] for note, kernel in zip(notes, chain)}}
            updates.append(Update(state.name, tuple(note.writes[0] for note in notes)))
    return [own for kernel in kernels for own in instead.get(kernel, [kernel])], updates


def _copies(kernel: Kernel, source: Tensor) -> bool:
    (store,) = kernel.stores
    return store.value is Load(source, store.target.subscripts)


def _noting_positions(kernel: Kernel) -> Kernel:
    """A point that stores nothing gives 0, which does no harm to copy."""
    (store,) = kernel.stores
    position = build.where(store.guard, build.as_value(store.position), build.constant(0, INT64))
    axes = tuple(in_order(position.indices))
    table = table_over(axes, f"{store.target.tensor.name}\0positions", INT64)
    return Kernel(axes, (Store(table, position),), kernel.label)
