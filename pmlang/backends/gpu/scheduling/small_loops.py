"""The recipe for a loop with a small body: one workgroup makes many trips, with barriers between kernels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.codegen.folds import exchange_bytes
from pmlang.backends.gpu.codegen.render import StorageBarrier, render, work
from pmlang.backends.gpu.scheduling.direct import THREADS
from pmlang.backends.gpu.scheduling.threads import (
    MAX_TERMS,
    Grid,
    Team,
    below,
    guarded,
    power_of_two_above,
    trips,
)
from pmlang.backends.kernel.form import Kernel, Store
from pmlang.backends.kernel.grouping import Group, Member
from pmlang.backends.kernel.sequential import Repeat, kernels_in
from pmlang.backends.loops.nest import For, LoopIndex, Node, block, relocated
from pmlang.backends.planning.backend import Code, Stage, Trips
from pmlang.ir import Affine, Expr, Index, Load, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.definitions import with_tensors
from pmlang.ir.dtypes import INT64
from pmlang.ir.expr import Symbol
from pmlang.ir.sizes import hint, most
from pmlang.ir.traverse import loads

# As `work` counts. The first is about 64×64 terms, a guess at what a workgroup does during one launch.
_SMALL_WORK, _MAX_WORK = 1 << 18, 1 << 30
_SPARE_BYTES = 16  # of workgroup memory, through which threads agree on bounds and exits


def joined_trips(loop: Repeat, buffers: Mapping[Tensor, Tensor], capabilities: Capabilities) -> Trips | None:
    """As many trips to a dispatch as the bound on its length allows, if that is several."""
    kernels = list(kernels_in([loop]))
    reductions = [reduction for kernel in kernels for reduction in kernel.reductions]
    if (
        not kernels
        or not all(map(_is_small, kernels))
        or most(loop.counter.extent) > MAX_TERMS
        or exchange_bytes(reductions, THREADS) + _SPARE_BYTES > capabilities.workgroup_bytes
    ):
        return None
    boxes = [*(kernel.axes for kernel in kernels), *(reduction.over for reduction in reductions)]
    threads = min(max(power_of_two_above(points(box)) for box in boxes), THREADS)
    rounds, trip_work, operations = _costs(loop, threads, capabilities)
    fitting = min(capabilities.max_trips // most(rounds), _MAX_WORK // most(trip_work))
    if fitting < 2:
        return None

    joining, cap, outer = _Joining(buffers, threads), loop.counter.extent, None
    if most(cap) <= fitting:
        count, nest = cap, joining.loop(loop, {})
    else:
        count = 1 << (fitting.bit_length() - 1)
        run = Symbol(loop.counter.load, ceil_div(cap, count))
        last = build.apply("add", loop.trips, affine(count - 1))
        outer = loop._replace(counter=run, trips=build.apply("floordiv", last, affine(count)))
        start = build.as_value(affine(run) * count)
        stop = build.apply("min", loop.trips, build.apply("add", start, affine(count)))
        nest = replace(joining.loop(loop._replace(trips=stop), {}), start=start)
        joining.members.append(Kernel((), (Store(_BOUND, start),)))
        needs_long_division = build.as_affine(loop.trips) is None and capabilities.register(INT64) == "pair"
        if needs_long_division or any(load.tensor in nest.writes for load in loads(loop.trips)):
            return None

    whole = Group.of([Member(kernel, (), Index(0, 1)) for kernel in joining.members], {_BOUND.tensor: None})
    stores = {store.target.tensor: store for store in whole.stores}
    whole = replace(whole, stores=tuple(stores.values()), label=loop.label)
    if len(whole.tensors) + bool(whole.checks) > capabilities.max_buffers:
        return None

    def render_trips(kernel: Kernel) -> Code:
        schedule = f"up to {most(count)} trips by {threads} threads"
        code = render(joining.grid.nest(nest), kernel, schedule, capabilities)
        return code._replace(launch=code.launch._replace(group_work=count * trip_work))

    runs = outer.counter.extent if outer else 1
    return Trips(Stage(whole, render_trips), ceil_div(cap * operations, runs), outer)


def _is_small(kernel: Kernel) -> bool:
    is_plain = type(kernel) is Kernel and not any(store.collides for store in kernel.stores)
    return is_plain and hint(work(kernel)) <= _SMALL_WORK


def _costs(loop: Repeat, threads: int, capabilities: Capabilities) -> tuple[int, int, int]:
    """For one trip, at most: the rounds of a thread's loops, the work, and the arithmetic."""
    totals = [1, 1, 0]
    for item in loop.body:
        if isinstance(item, Repeat):
            costs = [1 + item.counter.extent * cost for cost in _costs(item, threads, capabilities)]
        else:
            turns = ceil_div(points(item.axes), threads)
            rounds = turns * trips(item.expressions, capabilities) + (turns + 2) * (turns != 1)
            costs = [rounds, work(item), item.operations]
        totals = [total + cost for total, cost in zip(totals, costs)]
    return totals[0], totals[1], totals[2]


_BOUND = build.load(Tensor("\0bound", (1,), INT64), [0])  # stands for a loop's own use of its bounds


class _Joining:
    """`members` are kernels that touch what the nests do."""

    def __init__(self, buffers: Mapping[Tensor, Tensor], threads: int) -> None:
        self.grid, self.members, self._buffers = Grid(1, threads), list[Kernel](), buffers
        self._team = Team(self.grid.thread, threads)

    def loop(self, loop: Repeat, counters: Mapping[Expr, Affine]) -> For:
        bound = Kernel((), (Store(_BOUND, with_tensors(loop.trips, self._buffers)),)).replaced(counters)
        self.members.append(bound)
        index = LoopIndex(loop.counter.load.tensor.name, loop.counter.extent)
        # A statement with too many operands copies the counter itself into a pool of them.
        inside = {**counters, loop.counter: affine(index), loop.counter.load: affine(index)}
        nodes = [
            self.loop(item, inside) if isinstance(item, Repeat) else self._kernel(item.replaced(inside))
            for item in loop.body
        ]
        until = loop.exit and with_tensors(loop.exit, self._buffers)
        return For(index, block(*nodes), stop=bound.stores[0].value, until=until)

    def _kernel(self, kernel: Kernel) -> Node:
        homes = {tensor: self._buffers.get(tensor, tensor) for tensor in kernel.tensors}
        self.members.append(kernel.renamed(homes))
        nest = self.grid.compute(kernel, self._team)
        nest = nest if kernel.axes else guarded(nest, below(self._team.lane, 1), kernel.writes)
        return block(
            relocated(nest, {old: partial(_in, new) for old, new in homes.items()}), StorageBarrier()
        )


def _in(tensor: Tensor, access: Load) -> Load:
    return Load(tensor, access.subscripts)
