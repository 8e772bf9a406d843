"""Running a plan: one foreign call takes all its steps."""

from __future__ import annotations

import ctypes
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.cpu import machine, pool
from pmlang.backends.cpu.backend import Launch
from pmlang.backends.cpu.evaluator import ENTRY, ZERO_BYTES
from pmlang.backends.cpu.objects import compiled
from pmlang.backends.kernel.backend import Backend, Code
from pmlang.backends.kernel.device import Device, DeviceArray, Feed, HostArray
from pmlang.backends.kernel.form import flat
from pmlang.backends.kernel.host import HostStages
from pmlang.backends.kernel.plan import Plan, make_plan
from pmlang.errors import DeviceError
from pmlang.ir import Checked, Program, Role, Tensor, affine
from pmlang.ir.dtypes import Array
from pmlang.reference import evaluate

_ALIGNMENT = 64
_LARGE = 1 << 17  # bytes from which fresh memory comes from the system, a page at a time
_SPARES = 3
_WORTH_COMPILING = 1 << 22  # elements
_TUNING_SECONDS = 0.05


def allocate(size: int) -> Array:
    """Bytes that start on a cache line."""
    try:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise DeviceError(f"there isn't enough memory for an array of {size:,} bytes") from None
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def aligned_copy(values: Array) -> Array:
    copy = allocate(values.nbytes).view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@cache
def _zeros() -> Array:
    return aligned_copy(np.zeros(ZERO_BYTES, np.uint8))


class _Step(NamedTuple):
    source: str
    launch: Launch
    slots: list[int]


class _Steps:
    """Linked kernels. They take their arguments from a table of the `id` of contiguous arrays."""

    def __init__(self, steps: Sequence[_Step], table: ctypes.Array[ctypes.c_uint64], threads: int) -> None:
        self.threads, self._table, self._run = threads, table, pool.entry()
        self._launches = [each.launch for each in steps]
        imports = {"zeros": _zeros().ctypes.data}
        self._libraries = {
            source: machine.load(compiled(machine.host(), source).result(), ENTRY, imports=imports)
            for source in dict.fromkeys(each.source for each in steps)
        }
        words: list[int] = []
        self._starts = []
        for source, launch, slots in steps:
            self._starts.append(8 * len(words))
            words += [self._libraries[source][ENTRY], launch.tasks, len(slots), *slots, *slots]
        self._words = np.array(words, np.uint64)
        scratch = max((each.scratch for each in self._launches), default=0)
        self._scratch = allocate(threads * scratch)
        program = self._words.ctypes.data, len(steps), ctypes.addressof(table)
        self._call = (ctypes.c_int64 * 8)(0, *program, 0, 0, self._scratch.ctypes.data, scratch)
        self._address = ctypes.addressof(self._call)

    def run(self) -> None:
        self._call[0] = pool.pool(self.threads)
        if failed := self._run(self._address):
            extent, site = self._launches[failed - 1].checks[self._call[4] - 1]
            raise Checked(affine(0), extent, site).error(self._call[5])

    def time_each(self) -> list[float]:
        """The seconds of each step, whether or not its checks hold."""
        call = (ctypes.c_int64 * 8)(pool.pool(self.threads), 0, 1, *self._call[3:])
        seconds, address, first = [], ctypes.addressof(call), self._words.ctypes.data
        for offset in self._starts:
            call[1] = first + offset
            start = time.perf_counter()
            self._run(address)
            seconds.append(time.perf_counter() - start)
        return seconds


class _Recycler:
    """Makes a large result in the memory of an earlier one that nothing refers to any longer."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._spares: list[Array] = []

    def __call__(self, shape: tuple[int, ...], dtype: Any) -> Array:
        # Every view refers to the array that owns the memory. So do the spare itself, and this call.
        free = next((each for each in self._spares if sys.getrefcount(each.base) == 2), None)
        if free is None:
            free = allocate(self._tensor.size * dtype.itemsize).view(dtype)
            self._spares = [*self._spares[1 - _SPARES :], free]
        return free.reshape(shape)


class CpuRunner:
    def __init__(self, device: Device, plan: Plan, threads: int, backend: Backend | None = None) -> None:
        """With a `backend`, large weights are first prepared by kernels of their own."""
        self._device, self._plan, self._backend = device, plan, backend
        self._host = HostStages(plan, self._prepared)
        self.report, self.kernels = plan.report, [step.info for step in plan.steps]
        results = list(dict.fromkeys(plan.outputs.values()))
        slots = dict(plan.places)
        outside = [*plan.held, *plan.fed, *map(flat, results)]
        slots |= {tensor: slot for slot, tensor in enumerate(outside, len(plan.buffer_sizes))}
        self._slots, self._threads = slots, threads
        self._table = (ctypes.c_uint64 * (len(plan.buffer_sizes) + len(outside)))()
        self._arrays: dict[int, Array] = {}
        for slot, size in enumerate(plan.buffer_sizes):
            self._keep(slot, allocate(size))
        self._held = {each.name: slots[each] for each in plan.held}
        self._fed = [(each.name, slots[each]) for each in plan.fed]
        self._results = [
            (
                slots[flat(each)],
                _Recycler(each) if each.size * each.dtype.itemsize >= _LARGE else np.empty,
                each.shape,
                each.dtype,
            )
            for each in results
        ]
        self.outputs = {name: slots[flat(tensor)] for name, tensor in plan.outputs.items()}

    @cached_property
    def _steps(self) -> _Steps:
        """Linking waits for LLVM, so it is left until the weights are ready."""
        steps = [
            _Step(each.info.source, each.launch, [self._slots[tensor] for tensor in each.arguments])
            for each in self._plan.steps
        ]
        return _Steps(steps, self._table, self._threads)

    def _keep(self, slot: int, array: Array) -> None:
        self._arrays[slot], self._table[slot] = array, id(array)

    def hold(self, weights: Mapping[str, Array]) -> None:
        for name, values in self._host.held(weights).items():
            is_ready = (
                name not in weights and values.flags.c_contiguous and values.ctypes.data % _ALIGNMENT == 0
            )
            self._keep(self._held[name], values if is_ready else aligned_copy(values))
        self._backend = None  # replacing a weight never compiles

    def _prepared(self, stage: Program, weights: Mapping[str, Array]) -> dict[str, Array]:
        if self._backend is None or sum(each.size for each in stage.outputs.values()) < _WORTH_COMPILING:
            return evaluate(stage, weights)
        fed = replace(stage, inputs=dict.fromkeys(stage.inputs, Role.DATA))
        runner = CpuRunner(self._device, make_plan(fed, self._backend), self._threads)
        runner.hold({})
        return runner.run(weights, list(stage.outputs), ())[0]

    def _bind(self, feeds: Mapping[str, Feed]) -> dict[int, Array]:
        """The arrays of one run, by slot."""
        feeds, table, arrays = self._host.fed(feeds), self._table, {}
        for name, slot in self._fed:
            value = feeds[name]
            arrays[slot] = array = value.values if type(value) is HostArray else np.ascontiguousarray(value)
            table[slot] = id(array)
        for slot, make, shape, dtype in self._results:
            arrays[slot] = array = make(shape, dtype)
            table[slot] = id(array)
        return arrays

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        arrays = self._bind(feeds)
        self._steps.run()
        kept: dict[str, DeviceArray] = {}
        fetched, claimed = {}, set()
        for name in keep:
            claimed.add(slot := self.outputs[name])
            kept[name] = HostArray(self._device, arrays[slot])
        for name in fetch:  # each is the caller's own to change
            slot = self.outputs[name]
            fetched[name] = arrays[slot].copy() if slot in claimed else arrays[slot]
            claimed.add(slot)
        return fetched, kept

    def profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        arrays = self._bind(feeds)
        self._steps.run()
        runs = [self._steps.time_each() for _ in range(repeats)]
        del arrays
        return [statistics.median(each) for each in zip(*runs)]


def measure(candidates: Sequence[Sequence[Code]], threads: int) -> list[float]:
    """The best time of each rendering of a kernel. Floats are 1; integers, which may be subscripts, are 0."""
    tensors = list(
        dict.fromkeys(each for codes in candidates for code in codes for each in code.kernel.tensors)
    )
    arrays = [aligned_copy(np.full(each.size, each.dtype.kind == "f", each.dtype)) for each in tensors]
    programs, table = [], (ctypes.c_uint64 * len(arrays))(*map(id, arrays))
    for codes in candidates:
        steps = [
            _Step(code.source, code.launch, [tensors.index(each) for each in code.kernel.tensors])
            for code in codes
        ]
        programs.append(_Steps(steps, table, threads))
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _TUNING_SECONDS
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([sum(each.time_each()) for each in programs])
    return [min(each) for each in zip(*rounds)]
