"""Object code. LLVM makes it on another thread while planning goes on, and the disk cache keeps it."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache

import llvmlite

from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.kernel import cache as disk


@cache
def _compiler() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "pmlang-llvm")


@lru_cache(512)
def compiled(isa: InstructionSet, source: str) -> Future[bytes]:
    return _compiler().submit(_make, isa, source)


def _make(isa: InstructionSet, source: str) -> bytes:
    key = disk.key("object", str(isa), llvmlite.__version__, source)
    image = disk.read(key)
    if not isinstance(image, bytes):
        image = isa.compile(source)
        disk.write(key, image)
    return image


def _finish() -> None:
    """A child would have no thread to complete the work, or to release LLVM's lock."""
    _compiler().shutdown()
    _compiler.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish)
