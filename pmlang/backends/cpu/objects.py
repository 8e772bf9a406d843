"""Object code. LLVM makes it on another thread while planning goes on, and the disk cache keeps it."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial

import llvmlite

from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.kernel import cache as disk


@cache
def _compiler() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "pmlang-llvm")


@lru_cache(512)
def compiled(isa: InstructionSet, source: str) -> Future[bytes]:
    return _submit(partial(_make, isa, source))


def _submit(work: Callable[[], bytes]) -> Future[bytes]:
    try:
        return _compiler().submit(work)
    except RuntimeError:  # the main thread has ended, while others go on
        done: Future[bytes] = Future()
        done.set_result(work())
        return done


def _make(isa: InstructionSet, source: str) -> bytes:
    key = disk.key("object", str(isa), llvmlite.__version__, source)
    image = disk.read(key)
    if not isinstance(image, bytes):
        image = isa.compile(source)
        disk.write(key, image)
    return image


def _finish() -> None:
    if _compiler.cache_info().currsize:
        _submit(bytes).result()


def _forget() -> None:
    _compiler.cache_clear()
    compiled.cache_clear()


if hasattr(os, "register_at_fork"):  # a child has no thread to complete the work, or to release LLVM's lock
    os.register_at_fork(before=_finish, after_in_child=_forget)
