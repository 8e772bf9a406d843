"""The disk cache of plans and of the tuner's winners. Whatever goes wrong with it counts as a miss."""

from __future__ import annotations

import dataclasses
import hashlib
import hmac
import io
import os
import pickle
import stat
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import numpy as np
import platformdirs

from pmlang.errors import Source
from pmlang.files import replacing, write_atomically
from pmlang.ir import Checked, Const, Program
from pmlang.ir.expr import Interned
from pmlang.ir.printer import format_program
from pmlang.ir.program import walk
from pmlang.ir.sizes import OpenSize, SizeScope, StoredSize, current
from pmlang.ir.traverse import postorder

MAX_ENTRY_BYTES = 1 << 26
MAX_TOTAL_BYTES = 1 << 30
_SUFFIX = ".entry"
_CHECKSUM_BYTES = 32
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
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


class _DataWriter(pickle.Pickler):
    """Writes a line of the user's program as its place among `lines`, so that it may move.

    Open sizes are written in terms of their variables' numbers, and are read into the reader's scope.
    """

    def __init__(self, stream: BinaryIO, lines: Sequence[Source]) -> None:
        super().__init__(stream, protocol=4)
        self._places = {line: place for place, line in enumerate(lines)}

    def persistent_id(self, value: Any) -> int | StoredSize | str | None:
        if type(value) in (OpenSize, SizeScope):
            return StoredSize.of(value) if type(value) is OpenSize else "scope"
        return self._places.get(value) if type(value) is Source else None


class _DataReader(pickle.Unpickler):
    """Builds arrays and pmlang's own records, and nothing else: an entry can't name code to run."""

    def __init__(self, stream: BinaryIO, lines: Sequence[Source], scope: SizeScope | None) -> None:
        super().__init__(stream)
        self._lines, self._scope = lines, scope

    def persistent_load(self, place: int | StoredSize | str) -> Any:
        if isinstance(place, StoredSize) and self._scope:
            return place.within(self._scope)
        return self._lines[place] if isinstance(place, int) else self._scope

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _NUMPY_NAMES:
            return super().find_class(module, name)
        found = vars(sys.modules[module]).get(name) if module.startswith("pmlang.") else None
        if isinstance(found, type) and found.__module__ == module:
            is_record = dataclasses.is_dataclass(found) or issubclass(found, Interned | Enum | tuple)
            if is_record:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in the cache")


def _is_private(status: os.stat_result) -> bool:
    """Whether this user alone can change a file. Windows doesn't say, so there `_secret` keeps others out."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & _OTHERS_WRITE)


def _private_folder() -> Path:
    """Entries hold machine code, so whoever could write them could run code as this user."""
    (path := folder()).mkdir(0o700, parents=True, exist_ok=True)
    if _is_private(path.stat()):
        return path
    if (
        not os.environ.get("PMLANG_CACHE_DIR")
        and sys.platform != "win32"
        and path.stat().st_uid == os.geteuid()
    ):
        path.chmod(0o700)  # it is pmlang's own folder, made under a generous umask
        _evict(0)
        return path
    _warn_of(path)
    raise PermissionError(path)


@cache
def _warn_of(path: Path) -> None:
    problem = f"nothing is cached, as another user owns or can write {path}"
    warnings.warn(f"{problem}; set PMLANG_CACHE_DIR to a folder that is yours alone", stacklevel=1)


@cache
def _secret() -> bytes:
    """On Windows, the key of the checksums. It lies in the user's profile, which others can't read."""
    if sys.platform != "win32":
        return b""
    path = platformdirs.user_data_path("pmlang") / "cache.key"
    if not path.exists():
        write_atomically(path, os.urandom(_CHECKSUM_BYTES))
    return path.read_bytes()


def _checksum(name: str, payload: bytes) -> bytes:
    return hmac.digest(_secret(), name.encode() + payload, "sha256")


def read(name: str, lines: Sequence[Source] = (), scope: SizeScope | None = None) -> Any:
    """What was written under a key, or None. Its guards must hold, and join those of the scope."""
    with (
        suppress(OSError, pickle.UnpicklingError, KeyError),
        open(_private_folder() / (name + _SUFFIX), "rb") as stream,
    ):
        if _is_private(os.fstat(stream.fileno())):  # the folder may have been swapped since it was checked
            checksum, payload = stream.read(_CHECKSUM_BYTES), stream.read()
            if checksum == _checksum(name, payload):
                guards = _DataReader(entry := io.BytesIO(payload), lines, scope).load()
                if all(current(guard) >= 0 for guard in guards):
                    for guard in guards:
                        guard.scope.require(guard)
                    return _DataReader(entry, lines, scope).load()
    return None


def write(name: str, value: Any, lines: Sequence[Source] = (), scope: SizeScope | None = None) -> None:
    with suppress(OSError, RecursionError):
        pickled = io.BytesIO()
        for part in (list(scope.guards) if scope else [], value):
            _DataWriter(pickled, lines).dump(part)
        path, payload = _private_folder() / (name + _SUFFIX), pickled.getvalue()
        if len(payload) <= MAX_ENTRY_BYTES:
            with replacing(path, durable=False, mode=0o600) as stream:
                stream.write(_checksum(name, payload) + payload)
            if name.startswith("0"):  # one write in sixteen
                _evict(MAX_TOTAL_BYTES)


def _evict(room: int) -> None:
    """Delete the oldest entries beyond so many bytes."""
    entries = [(path.stat(), path) for path in folder().glob("?" * 64 + _SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > room:
            path.unlink(missing_ok=True)


def checked_lines(program: Program) -> list[Source]:
    """The user's lines that a failed check may name, in order."""
    parts = (
        part
        for step in walk(program.steps)
        for root in step.expressions
        if root.can_fail
        for part in postorder(root)
    )
    return list(
        dict.fromkeys(part.site.source for part in parts if isinstance(part, Checked) and part.site.source)
    )


def digest(program: Program) -> str:
    """Equal for programs that compute the same and report the same errors, wherever their lines stand."""
    if program not in _DIGESTS:
        _DIGESTS[program] = _digest(program)
    return _DIGESTS[program]


def _digest(program: Program) -> str:
    summary = hashlib.sha256(format_program(program).encode(errors="backslashreplace"))
    summary.update(
        ascii([(size, size.hint) for size in program.scope.variables] if program.scope else ()).encode()
    )
    places = {line: place for place, line in enumerate(checked_lines(program))}
    for step in walk(program.steps):
        details = [
            (*expr.site[:2], expr.site.source and places[expr.site.source], expr.extent)
            if isinstance(expr, Checked)
            else expr.dtype
            for expr in postorder(*step.expressions)
            if isinstance(expr, Checked | Const)
        ]
        summary.update(ascii((step.results, details)).encode())
    for values in program.constants.values():
        summary.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return summary.hexdigest()
