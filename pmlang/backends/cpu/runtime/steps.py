"""Linked kernels in order, which one foreign call runs on native threads.

`pool.ll` has the threads' code, and the layout of their memory.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from importlib import resources
from string import Template
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.cpu.codegen.convention import (
    ENTRY,
    FAILED_CHECK,
    FAILED_POSITION,
    SCRATCH,
    SCRATCH_BYTES,
    SIZES,
    ZERO_BYTES,
    ZEROS,
    Launch,
)
from pmlang.backends.cpu.machine import InstructionSet, host
from pmlang.backends.cpu.runtime import jit, memory
from pmlang.backends.planning.backend import Code
from pmlang.ir import Checked, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import is_float
from pmlang.ir.sizes import current_shape

CANCELLED = -1  # in place of a failed check's number, it makes a run skip its remaining tasks
_SPINS = 8192  # a few hundred microseconds, after which an idle worker sleeps
_LINE = 8  # words
# Threads that make their first calls at once may each link the pool's code, and none of it may be unloaded.
_LINKED: list[jit.Library] = []

_BRIEF_RUN = 0.01  # seconds, beside which starting a thread costs something
_PATIENCE = 0.05  # seconds for which a signal may have to wait
_TUNING_SECONDS = 0.05
_FEWEST_ROUNDS = 3
_ZEROS = memory.aligned_copy(np.zeros(ZERO_BYTES, np.uint8))


class Call(ctypes.Structure):
    """What `entry` takes the address of."""

    _fields_ = (
        ("pool", ctypes.c_uint64),
        ("first_step", ctypes.c_uint64),
        ("steps", ctypes.c_uint64),
        ("table", ctypes.c_uint64),
        ("context", ctypes.c_int64 * 5),
    )


def pool_source(isa: InstructionSet) -> str:
    pause = "call void @llvm.x86.sse2.pause()" if isa.is_x86 else ""
    text = resources.files(__package__).joinpath("pool.ll").read_text()
    # An array object's first field, after Python's own header, is the address of its data.
    return Template(text).substitute(
        pause=pause, spins=_SPINS, cancelled=CANCELLED, data_offset=object.__basicsize__
    )


def _python(name: str, result: Any, *parameters: Any) -> Any:
    """Python's own locks and threads work without the interpreter, on every system."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _library() -> jit.Library:
    imports = {
        name: _address(ctypes.pythonapi[name]) for name in ("PyThread_acquire_lock", "PyThread_release_lock")
    }
    if sys.platform == "win32":
        imports["give_way"] = _address(ctypes.windll.kernel32.SwitchToThread)
    else:
        imports["give_way"] = _address(ctypes.CDLL(None).sched_yield)
    library = jit.link(pool_source(host()), ["run", "worker"], imports)
    _LINKED.append(library)
    return library


@cache
def entry() -> Callable[[int], int]:
    """The function that runs a Call, without the interpreter's lock. It gives a failed step's number."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(_library()["run"])


@cache
def pool(threads: int) -> int:
    """The address of a pool, in which the caller is one of the `threads`. It lasts as long as the process."""
    word, pointer = ctypes.c_uint64, ctypes.c_void_p
    size = _LINE * (4 + 2 * threads)
    address = ceil_div(_python("PyMem_RawCalloc", pointer, word, word)(size + 2 * _LINE, 8), 128) * 128
    words = (word * size).from_address(address)
    words[3 * _LINE + 4] = threads
    for thread in range(1, threads):
        first = _LINE * (5 + 2 * thread)
        lock = _python("PyThread_allocate_lock", pointer)()
        _python("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
        words[first + 1 : first + 4] = [lock, address, thread]
        # If a thread can't be started, the others take its share.
        _python("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)(
            _library()["worker"], address + 8 * first
        )
    return address


class _Watchdog:
    """Cancels a run that keeps the main thread from its signals, which it sees only outside foreign code."""

    def __init__(self) -> None:
        self._watched: list[Call] = []  # a new list for each run
        self._is_awake = threading.Event()
        threading.Thread(target=self._watch, name="pmlang-watchdog", daemon=True).start()

    def run(self, call: Call) -> int:
        try:
            self._watched = [call]
            if not self._is_awake.is_set():
                self._is_awake.set()
            return entry()(ctypes.addressof(call))
        finally:
            self._watched = []

    def _watch(self) -> None:
        while self._is_awake.wait():
            seen = self._watched
            time.sleep(_PATIENCE)
            if self._watched is seen and seen:
                seen[0].context[FAILED_CHECK] = CANCELLED
            elif self._watched is seen:
                self._is_awake.clear()
                if self._watched is not seen:
                    self._is_awake.set()


_watchdog = cache(_Watchdog)

if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=pool.cache_clear)
    os.register_at_fork(after_in_child=_watchdog.cache_clear)


class RestartError(Exception):
    """A run that was expected to be brief has been cancelled. The next can be interrupted."""


class Step(NamedTuple):
    source: str
    launch: Launch
    slots: list[int]  # of its arguments, in the table
    jump: int = 0


class Steps:
    """`table` has the `id` of a contiguous array for each slot. Its owner keeps those alive."""

    def __init__(self, steps: Sequence[Step], table: ctypes.Array[ctypes.c_uint64], threads: int) -> None:
        self._threads, self._table, self._run = threads, table, entry()
        self._launches = [step.launch for step in steps]
        self._libraries = {
            source: jit.link(source, [ENTRY], {ZEROS: _ZEROS.ctypes.data})
            for source in dict.fromkeys(step.source for step in steps)
        }
        words: list[int] = []
        self._jumps = [step.jump for step in steps]
        self._starts = starts = [0, *itertools.accumulate(5 + 2 * len(step.slots) for step in steps)]
        for number, (source, _, slots, jump) in enumerate(steps):
            distance = starts[number + jump] - starts[number]
            words += [
                self._libraries[source][ENTRY],
                0,
                len(slots),
                jump,
                distance,
                *slots,
                *slots,
            ]
        self._words = np.array(words, np.int64)
        self._scratch, self._sizes = memory.allocate(0), np.zeros(0, np.int64)
        self._call = Call(0, self._words.ctypes.data, len(steps), ctypes.addressof(table))
        self._address = ctypes.addressof(self._call)
        self._tasks = [launch.tasks for launch in self._launches]
        self._task_words = np.array(starts[:-1], np.int64) + 1
        self._scratch_sizes = list({launch.scratch for launch in self._launches})
        self._was_brief = False
        self.resize(())

    def resize(self, sizes: Sequence[int]) -> None:
        """Follow the call in hand, whose open sizes have these values."""
        self._words[self._task_words], self._sizes = current_shape(self._tasks), np.array(sizes, np.int64)
        scratch, context = max(current_shape(self._scratch_sizes), default=0), self._call.context
        if self._threads * scratch > self._scratch.size:
            self._scratch = memory.allocate(self._threads * scratch)
        context[SCRATCH], context[SCRATCH_BYTES] = self._scratch.ctypes.data, scratch
        context[SIZES] = self._sizes.ctypes.data

    def run(self, may_be_long: bool = False, count: int | None = None) -> None:
        """All the steps, or the first `count`."""
        self._call.pool, self._call.steps = pool(self._threads), len(self._jumps) if count is None else count
        if failed := self._run_interruptibly() if may_be_long else self._run(self._address):
            if self._call.context[FAILED_CHECK] == CANCELLED:
                raise RestartError
            extent, site = self._launches[failed - 1].checks[self._call.context[FAILED_CHECK] - 1]
            raise Checked(affine(0), extent, site).error(self._call.context[FAILED_POSITION])

    def finish(self, first: int, effects: Iterable[object]) -> None:
        """Exhaust an iterator and run the steps from `first`, with no bytecode between to raise Ctrl-C."""
        call = self._call_of(first, len(self._jumps) - first)
        list(itertools.chain(effects, map(self._run, [ctypes.addressof(call)])))

    def _call_of(self, first: int, count: int) -> Call:
        address = self._call.first_step + self._starts[first] * self._words.itemsize
        return Call(pool(self._threads), address, count, self._call.table, self._call.context)

    def _run_interruptibly(self) -> int:
        if threading.current_thread() is not threading.main_thread():
            return self._run(self._address)
        start = time.perf_counter()
        failed = _watchdog().run(self._call) if self._was_brief else self._run_on_another_thread()
        self._was_brief = time.perf_counter() - start < _BRIEF_RUN
        return failed

    def _run_on_another_thread(self) -> int:
        running = Future[int]()

        def call() -> None:
            if running.set_running_or_notify_cancel():
                running.set_result(self._run(self._address))

        try:
            threading.Thread(target=call, name="pmlang-run").start()  # an interrupt may come during this too
            while not wait([running], timeout=_PATIENCE).done:  # on Windows, Ctrl-C doesn't end a wait
                pass
            return running.result()
        finally:
            while not running.done():  # the arrays must outlive the tasks that have begun
                with suppress(KeyboardInterrupt):
                    self._call.context[FAILED_CHECK] = CANCELLED
                    wait([running], timeout=0 if running.cancel() else 0.01)

    def time_each(self) -> list[float]:
        """The seconds of each step, whether or not its checks hold. A loop's all go to its first step."""
        seconds: list[float] = []
        while (number := len(seconds)) < len(self._jumps):
            call = self._call_of(number, max(self._jumps[number], 1))
            start = time.perf_counter()
            self._run(ctypes.addressof(call))
            seconds += [time.perf_counter() - start] + [0] * (call.steps - 1)
        return seconds


def measure(candidates: Sequence[Sequence[Code]], threads: int) -> list[float]:
    """The best time of each rendering of a kernel. Floats are 1; integers, which may be subscripts, are 0."""
    tensors = list(
        dict.fromkeys(tensor for codes in candidates for code in codes for tensor in code.kernel.tensors)
    )
    arrays = [
        memory.aligned_copy(np.full(tensor.size, is_float(tensor.dtype), tensor.dtype)) for tensor in tensors
    ]
    table = (ctypes.c_uint64 * len(arrays))(*map(id, arrays))

    def step(code: Code) -> Step:
        return Step(code.source, code.launch, list(map(tensors.index, code.kernel.tensors)))

    programs = [Steps(list(map(step, codes)), table, threads) for codes in candidates]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _TUNING_SECONDS
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([sum(program.time_each()) for program in programs])
    return [min(times) for times in zip(*rounds)]
