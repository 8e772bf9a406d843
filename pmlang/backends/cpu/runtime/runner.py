"""Running a plan: giving each of its tensors an array, and calling its steps."""

from __future__ import annotations

import ctypes
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pmlang.backends.cpu.runtime import memory
from pmlang.backends.cpu.runtime.steps import RestartError, Step, Steps
from pmlang.backends.kernel.form import flat
from pmlang.backends.planning.device import Device, DeviceArray, Feed, HostArray, KernelInfo
from pmlang.backends.planning.host import Evaluate, HostStages
from pmlang.backends.planning.plan import Plan
from pmlang.backends.planning.steps import Overwrites
from pmlang.ir.dtypes import Array
from pmlang.ir.sizes import current, current_shape
from pmlang.reference import run_statements

_VAST_WEIGHT = 1 << 23  # bytes: it comes from memory however it is aligned, so it needs no copy
_LONG_RUN = 10**10  # operations, beside which a thread to wait on costs nothing
_LONG_LOOP = 10**7  # the same in a loop, where each may wait for the one before

Results = Sequence[tuple[int, Callable[[], Array]]]  # for each slot, what makes its array


class CpuRunner:
    """`prepare` transforms the first weights. Those that replace them go to the reference evaluator."""

    def __init__(self, device: Device, plan: Plan, threads: int, prepare: Evaluate = run_statements) -> None:
        self._device, self._plan, self._threads = device, plan, threads
        self._host = HostStages(plan, prepare)
        self.report, self._operations = plan.report, sum(step.info.operations for step in plan.steps)
        self._sizes: tuple[int, ...] | None = None  # the values of open sizes that the buffers are ready for
        self._may_be_long = False
        journals = list(dict.fromkeys(tensor for update in plan.updates for tensor in update.tensors))
        outside = [*plan.offsets, *plan.held, *plan.fed, *map(flat, [*plan.results, *journals])]
        slots = {
            **plan.places,
            **{tensor: slot for slot, tensor in enumerate(outside, len(plan.buffers))},
        }
        self._slots = slots
        self._table = (ctypes.c_uint64 * (len(plan.buffers) + len(outside)))()
        self._arrays: dict[int, Array] = {}  # those that last from run to run
        self._views: list[Array] = []  # of the temporaries that share one

        self._held = {tensor.name: slots[tensor] for tensor in plan.held}
        self._unplaced: dict[str, Array] = {}  # held values that an error or an interrupt has left over
        self._fed = [(tensor.name, slots[tensor]) for tensor in plan.fed]
        updated = {plan.outputs[update.name] for update in plan.updates}
        made = [tensor for tensor in (*plan.results, *journals) if tensor not in updated]
        self._results = [(slots[flat(tensor)], memory.result_maker(tensor)) for tensor in made]
        self._overwrites = plan.overwrites
        taken = {
            slots[flat(plan.outputs[name])] for name in (plan.overwrites.names if plan.overwrites else ())
        }
        self._other_results = [(slot, make) for slot, make in self._results if slot not in taken]
        self._updates = [
            (
                name,
                slots[flat(plan.outputs[name])],
                [(slots[flat(at)], slots[flat(trips)] if trips else None) for at, trips in notes],
            )
            for name, notes in plan.updates
        ]
        self._steps: Steps | None = None
        self._fixed_steps: Steps | None = None  # the same, once ready, if no size is open
        self._has_numbers = bool(plan.from_numbers.outputs)
        self.outputs = {name: slots[flat(tensor)] for name, tensor in plan.outputs.items()}

    @property
    def kernels(self) -> list[KernelInfo]:
        return self._plan.kernels

    @property
    def footprint(self) -> dict[int, int]:
        """The bytes of each array that it keeps, by address."""
        return {array.ctypes.data: array.nbytes for array in self._arrays.values()}

    def _ready(self) -> Steps:
        """Buffers only grow, so sizes that wander soon stop allocating."""
        plan, steps = self._plan, self._steps or self._link()
        sizes = plan.scope.values if plan.scope else ()
        if sizes != self._sizes:
            self._sizes = None
            for slot, size in enumerate(current_shape(plan.buffer_sizes)):
                if slot not in self._arrays or self._arrays[slot].size < size:
                    self._keep(slot, memory.allocate(size))
            self._views = [self._arrays[0][offset:] for offset in plan.offsets.values()]
            for tensor, view in zip(plan.offsets, self._views):
                self._table[self._slots[tensor]] = id(view)
            steps.resize(sizes)
            self._may_be_long = current(self._operations) >= (_LONG_LOOP if plan.has_loops else _LONG_RUN)
            self._sizes, self._fixed_steps = sizes, None if plan.scope else steps
        return steps

    def _link(self) -> Steps:
        """Linking waits for LLVM, so it is left until the weights are ready."""
        steps = [
            Step(step.info.source, step.launch, [self._slots[tensor] for tensor in step.arguments], step.jump)
            for step in self._plan.steps
        ]
        self._steps = Steps(steps, self._table, self._threads)
        return self._steps

    def _keep(self, slot: int, array: Array) -> None:
        self._arrays[slot], self._table[slot] = array, id(array)

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._unplaced |= self._host.held(weights)
        for name in list(self._unplaced):
            values = self._unplaced[name]
            is_given = name in weights or name in self._plan.constants
            is_own = not (is_given and values.flags.writeable) and memory.is_aligned(values)
            is_vast = name in weights and values.nbytes >= _VAST_WEIGHT and values.flags.c_contiguous
            self._keep(self._held[name], values if is_own or is_vast else memory.aligned_copy(values))
            del self._unplaced[name]

    def _bind(self, feeds: Mapping[str, Feed], results: Results) -> dict[int, Array]:
        """The arrays of one run, by slot."""
        table, arrays = self._table, {}
        if self._has_numbers:
            feeds = self._host.fed(feeds)
        for name, slot in self._fed:
            value = feeds[name]
            arrays[slot] = array = value.values if type(value) is HostArray else np.ascontiguousarray(value)
            table[slot] = id(array)
        for slot, make in results:
            arrays[slot] = array = make()
            table[slot] = id(array)
        for name, slot, _ in self._updates:
            state: Any = feeds[name]
            is_own = type(state) is HostArray
            arrays[slot] = array = memory.writable_copy(state) if is_own else memory.aligned_copy(state)
            table[slot] = id(array)
        return arrays

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        steps, slots, overwrites = self._fixed_steps or self._ready(), self.outputs, self._overwrites
        # Only a HostArray never changes, so only it can be mended later.
        olds = (
            {name: feeds[name].values for name, _, _ in self._updates if type(feeds[name]) is HostArray}
            if self._updates
            else {}
        )
        if overwrites and keep and all(_is_private(feeds[name]) for name in overwrites.states):
            arrays = self._overwrite(steps, feeds, overwrites)
        else:
            arrays = self._run_steps(steps, feeds, self._results)
        kept: dict[str, Any] = {}
        fetched, claimed = {}, set()
        for name in keep:
            claimed.add(slot := slots[name])
            kept[name] = HostArray(self._device, arrays[slot], overwrites is not None)
        for name in fetch:  # each is the caller's own to change
            slot = slots[name]
            fetched[name] = arrays[slot].copy() if slot in claimed else arrays[slot]
            claimed.add(slot)
        for name, _, journals in self._updates:
            if name in keep and name in olds and (changes := _positions_noted(journals, arrays)) is not None:
                kept[name].previous.append((olds[name], changes))
        return fetched, kept

    def _run_steps(
        self, steps: Steps, feeds: Mapping[str, Feed], results: Results, count: int | None = None
    ) -> dict[int, Array]:
        """The arrays on which the first `count` steps, or all, have run."""
        while True:
            arrays = self._bind(feeds, results)
            try:
                steps.run(self._may_be_long, count)
            except RestartError:
                continue
            return arrays

    def _overwrite(self, steps: Steps, feeds: Mapping[str, Feed], overwrites: Overwrites) -> dict[int, Array]:
        """Run with some results in their states' memory.

        As the last steps begin, every state's array is given its new values. So wherever an interrupt is
        raised, the states are all as they were or all advanced.
        """
        olds = [(self.outputs[name], partial(np.asarray, feeds[name].values)) for name in overwrites.names]
        arrays = self._run_steps(steps, feeds, [*self._other_results, *olds], overwrites.first_step)
        states = [feeds[name] for name in overwrites.states]
        for state in states:
            state.previous.clear()
        news = [arrays[self.outputs[name]] for name in overwrites.states]
        steps.finish(overwrites.first_step, map(setattr, states, itertools.repeat("values"), news))
        return arrays

    def run_once(self, feeds: Mapping[str, Feed]) -> dict[str, Array]:
        """Every output, in memory that suits weights."""
        tensors = self._plan.results
        blocks = zip(tensors, memory.in_one_block(tensors))
        self._results = [(self._slots[flat(tensor)], array.view) for tensor, array in blocks]
        self.hold({})
        return self.run(feeds, list(self.outputs), ())[0]

    def profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        steps = self._ready()
        arrays = self._run_steps(steps, feeds, self._results)
        runs = [steps.time_each() for _ in range(repeats)]
        del arrays  # which had to live until now
        return [statistics.median(times) for times in zip(*runs)]


def _is_private(feed: Feed) -> bool:
    return type(feed) is HostArray and feed.is_private


def _positions_noted(
    journals: Sequence[tuple[int, int | None]], arrays: Mapping[int, Array]
) -> list[Array] | None:
    """What some journals hold, given their slots. None if a loop made more trips than one had room for."""
    noted = []
    for slot, trips in journals:
        if trips is not None and arrays[trips] > len(arrays[slot]):
            return None
        noted.append(arrays[slot] if trips is None else arrays[slot][: arrays[trips]])
    return noted
