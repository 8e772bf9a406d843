"""The disk cache of plans and of the tuner's winners. Whatever goes wrong with it counts as a miss."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import os
import pickle
import sys
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import platformdirs

from pmlang.files import write_atomically
from pmlang.ir import Checked, Const, Program
from pmlang.ir.expr import Interned
from pmlang.ir.printer import format_program
from pmlang.ir.traverse import postorder

MAX_ENTRY_BYTES = 1 << 26
MAX_TOTAL_BYTES = 1 << 30
_SUFFIX = ".entry"
_CHECKSUM_BYTES = 32
_DIGESTS: WeakKeyDictionary[Program, str] = WeakKeyDictionary()
_NUMPY_NAMES = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("builtins", "complex"),
}


def folder() -> Path:
    return Path(os.environ.get("PMLANG_CACHE_DIR") or platformdirs.user_cache_dir("pmlang"))


@cache
def _compiler_version() -> str:
    """Changes whenever pmlang's own files do."""
    root = Path(__file__).parents[2]
    files = sorted(path for pattern in ("*.py", "*.wgsl", "*.ll") for path in root.rglob(pattern))
    return ascii([(path.name, (status := path.stat()).st_size, status.st_mtime_ns) for path in files])


def key(*parts: str) -> str:
    return hashlib.sha256(ascii((_compiler_version(), parts)).encode()).hexdigest()


class _DataReader(pickle.Unpickler):
    """Builds arrays and pmlang's own records, and nothing else: an entry can't name code to run."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _NUMPY_NAMES:
            return super().find_class(module, name)
        found = vars(sys.modules[module]).get(name) if module.startswith("pmlang.") else None
        if isinstance(found, type) and found.__module__ == module:
            is_record = dataclasses.is_dataclass(found) or issubclass(found, Interned | Enum | tuple)
            if is_record:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in the cache")


def read(name: str) -> Any:
    """What was written under a key, or None."""
    path = folder() / (name + _SUFFIX)
    with suppress(OSError, pickle.UnpicklingError, KeyError):
        contents = path.read_bytes()
        checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(name.encode() + payload).digest():
            return _DataReader(io.BytesIO(payload)).load()
    return None


def write(name: str, value: Any) -> None:
    with suppress(OSError, RecursionError):
        payload = pickle.dumps(value, protocol=4)
        if len(payload) <= MAX_ENTRY_BYTES:
            checksum = hashlib.sha256(name.encode() + payload).digest()
            write_atomically(folder() / (name + _SUFFIX), checksum + payload, durable=False)
            if name.startswith("0"):  # one write in sixteen
                _evict()


def _evict() -> None:
    """Delete the oldest entries beyond the size limit."""
    entries = [(path.stat(), path) for path in folder().glob("?" * 64 + _SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_TOTAL_BYTES:
            path.unlink(missing_ok=True)


def digest(program: Program) -> str:
    """Equal for programs that compute the same and report the same errors."""
    if program not in _DIGESTS:
        _DIGESTS[program] = _digest(program)
    return _DIGESTS[program]


def _digest(program: Program) -> str:
    summary = hashlib.sha256(format_program(program).encode(errors="backslashreplace"))
    for statement in program.statements:
        details = [
            (expr.site, expr.extent) if isinstance(expr, Checked) else expr.dtype
            for expr in postorder(*statement.expressions)
            if isinstance(expr, Checked | Const)
        ]
        summary.update(ascii((statement.out, statement.label.source, details)).encode())
    for values in program.constants.values():
        summary.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return summary.hexdigest()
