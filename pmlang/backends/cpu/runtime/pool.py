"""The native threads that share a kernel's tasks. `pool.ll` has their code and its memory's layout."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import resources
from string import Template
from typing import Any

from pmlang.backends.cpu.machine import InstructionSet, host
from pmlang.backends.cpu.runtime import jit
from pmlang.ir.affine import ceil_div

CANCELLED = -1  # in place of a failed check's number, it makes a run skip its remaining tasks
_SPINS = 8192  # a few hundred microseconds, after which an idle worker sleeps
_LINE = 8  # words
# Threads that make their first calls at once may each link the pool's code, and none of it may be unloaded.
_LINKED: list[jit.Library] = []


class Call(ctypes.Structure):
    """What `entry` takes the address of."""

    _fields_ = (
        ("pool", ctypes.c_uint64),
        ("first_step", ctypes.c_uint64),
        ("steps", ctypes.c_uint64),
        ("table", ctypes.c_uint64),
        ("context", ctypes.c_int64 * 5),
    )


def source(isa: InstructionSet) -> str:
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
    library = jit.link(source(host()), ["run", "worker"], imports)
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
        own = _LINE * (5 + 2 * thread)
        lock = _python("PyThread_allocate_lock", pointer)()
        _python("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
        words[own + 1 : own + 4] = [lock, address, thread]
        # If a thread can't be started, the others take its share.
        _python("PyThread_start_new_thread", ctypes.c_ulong, pointer, pointer)(
            _library()["worker"], address + 8 * own
        )
    return address


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=pool.cache_clear)
