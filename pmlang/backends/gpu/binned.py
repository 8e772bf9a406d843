"""Scatters onto few elements: each workgroup combines its points in its own copy, then adds that in."""

from __future__ import annotations

from dataclasses import dataclass

from pmlang.backends.gpu.capabilities import Capabilities, stored_bytes
from pmlang.backends.gpu.emitter import Emitter
from pmlang.backends.gpu.grid import Grid
from pmlang.backends.gpu.shader import Value
from pmlang.backends.gpu.stores import (
    adds_in_halves,
    atomic_word,
    combine_atomically,
    combine_in_storage,
    evaluate,
    when,
)
from pmlang.backends.gpu.sweeps import MAX_TERMS, Share, Term, serial, sweep, weight
from pmlang.backends.gpu.trips import trips
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.form import Kernel
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import BOOL, FLOAT64
from pmlang.ir.primitives import identity

_THREADS = 256
_POINTS_PER_BIN = 8  # that a workgroup must have, for a private copy to pay
_SWAP_ROUNDS = 64  # allowed for a compare-and-swap, where loops are cut short


@dataclass(frozen=True)
class Binned:
    groups: int

    def __str__(self) -> str:
        return f"{self.groups} private copies"


def binned_schedules(kernel: Kernel, capabilities: Capabilities) -> list[Binned]:
    store, total = kernel.stores[0], points(kernel.axes)
    bins = store.target.tensor
    if not store.collides or kernel.reductions or bins.dtype in (BOOL, FLOAT64) or total > MAX_TERMS:
        return []
    groups = min(total // (_POINTS_PER_BIN * max(bins.size, _THREADS)), 4 * capabilities.cores)
    if groups < 8 or stored_bytes(bins) > capabilities.workgroup_bytes:
        return []
    rounds = ceil_div(total, groups * _THREADS) * (_SWAP_ROUNDS + trips(kernel.expressions, capabilities))
    return [Binned(groups), Binned(2 * groups)] if rounds <= capabilities.max_trips else []


def render_binned(kernel: Kernel, schedule: Binned, capabilities: Capabilities) -> Code:
    emitter, (store,) = Emitter(kernel, capabilities, serial), kernel.stores
    shader, tensor, dtype, op = emitter.shader, store.target.tensor, store.target.dtype, store.combine
    assert op is not None and dtype != BOOL
    grid, register = Grid(emitter, schedule.groups, _THREADS), capabilities.register(dtype)
    word, in_halves = atomic_word(capabilities, dtype, op, in_storage=False), adds_in_halves(dtype, op)
    words = tensor.size * (2 if in_halves else 1)
    emitter.workgroup_memory["bins"] = f"array<atomic<{word}>, {words}>"
    empty = emitter.math.wide(emitter.math.constant(identity(op, dtype), dtype))
    with shader.block(f"for (var at = thread; at < {words}u; at += {_THREADS}u)"):
        shader.line(f"atomicStore(&bins[at], {'0u' if in_halves else f'bitcast<{word}>({empty})'});")
    shader.barrier()

    def visit(terms: list[Term], _: list[Value]) -> list[Value]:
        for position, value, condition in [
            evaluate(emitter, store, term.point, term.counts) for term in terms
        ]:
            at = emitter.word(emitter.bounded(position, tensor.size))
            when(emitter, condition, [combine_atomically(emitter, store, "bins", word, at.text, value)])
        return []

    share = Share(grid.group * _THREADS + grid.thread, schedule.groups * _THREADS)
    sweep(emitter, kernel.axes, share, weight(kernel.expressions, kernel.axes), visit)
    shader.barrier()
    with shader.block(f"for (var at = thread; at < {tensor.size}u; at += {_THREADS}u)"):
        text = f"bitcast<{register}>(atomicLoad(&bins[at]))"
        if in_halves:
            low, high = "atomicLoad(&bins[2u * at])", "atomicLoad(&bins[2u * at + 1u])"
            text = (
                f"vec2u({low}, {high})"
                if register == "pair"
                else f"{register}(u64({low}) | (u64({high}) << 32u))"
            )
        total = shader.fresh(text, register)
        write = combine_in_storage(emitter, store, Value("at", "u32"), total)
        when(emitter, emitter.math.apply("ne", dtype, total, empty), [write])
    return grid.code(schedule)
