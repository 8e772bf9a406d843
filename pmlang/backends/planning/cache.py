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
from collections.abc import Hashable
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import platformdirs

from pmlang.errors import Source
from pmlang.files import replacing, write_atomically
from pmlang.ir import Checked, Const, Program
from pmlang.ir.dtypes import Array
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
_SUMMARIES: WeakKeyDictionary[Program, _Summary] = WeakKeyDictionary()
_NUMPY_NAMES = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("builtins", "complex"),
    ("ml_dtypes", "bfloat16"),
}


def folder() -> Path:
    return Path(os.environ.get("PMLANG_CACHE_DIR") or platformdirs.user_cache_dir("pmlang"))


@cache
def _compiler_version() -> str:
    """Changes whenever pmlang's own files do."""
    files = sorted(
        (name, (status := os.stat(f"{place}/{name}")).st_size, status.st_mtime_ns)
        for place, _, names in os.walk(Path(__file__).parents[2])
        for name in names
        if name.endswith((".py", ".wgsl", ".ll"))
    )
    return hashlib.sha256(ascii(files).encode()).hexdigest()


def key(*parts: str) -> str:
    return hashlib.sha256(ascii((_compiler_version(), parts)).encode()).hexdigest()


class _Summary(NamedTuple):
    """What an entry is keyed by, and what it takes from the reader's own program."""

    digest: str
    lines: list[Source]  # of the user's, that a failed check may name
    digests: dict[int, bytes]  # of the constants, by `id`


class _DataWriter(pickle.Pickler):
    """Writes a program's lines and constants as their places, so a line may move and no array is stored.

    Open sizes are written in terms of their variables' numbers, and are read into the reader's scope.
    """

    def __init__(self, stream: BinaryIO, program: Program | None) -> None:
        super().__init__(stream, protocol=4)
        self._places = {_identity(shared): place for place, shared in enumerate(_shared(program))}

    def persistent_id(self, value: Any) -> int | StoredSize | str | None:
        if type(value) in (OpenSize, SizeScope):
            return StoredSize.of(value) if type(value) is OpenSize else "scope"
        return self._places.get(_identity(value)) if type(value) in (Source, np.ndarray) else None


def _shared(program: Program | None) -> list[Source | Array]:
    return [*_summary(program).lines, *program.constants.values()] if program else []


def _identity(shared: Source | Array) -> Hashable:
    return shared if isinstance(shared, Source) else id(shared)


class _DataReader(pickle.Unpickler):
    """Builds arrays and pmlang's own records, and nothing else: an entry can't name code to run."""

    def __init__(self, stream: BinaryIO, program: Program | None) -> None:
        super().__init__(stream)
        self._shared, self._scope = _shared(program), program and program.scope

    def persistent_load(self, place: int | StoredSize | str) -> Any:
        if isinstance(place, StoredSize) and self._scope:
            return place.within(self._scope)
        return self._shared[place] if isinstance(place, int) else self._scope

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


def read(name: str, program: Program | None = None) -> Any:
    """What was written under a key, or None. Its guards must hold, and join those of the program's scope."""
    with (
        suppress(OSError, pickle.UnpicklingError, KeyError),
        open(_private_folder() / (name + _SUFFIX), "rb") as stream,
    ):
        if _is_private(os.fstat(stream.fileno())):  # the folder may have been swapped since it was checked
            checksum, payload = stream.read(_CHECKSUM_BYTES), stream.read()
            if checksum == _checksum(name, payload):
                guards = _DataReader(entry := io.BytesIO(payload), program).load()
                if all(current(guard) >= 0 for guard in guards):
                    for guard in guards:
                        guard.scope.require(guard)
                    return _DataReader(entry, program).load()
    return None


def write(name: str, value: Any, program: Program | None = None) -> None:
    with suppress(OSError, RecursionError):
        pickled = io.BytesIO()
        for part in (list(program.scope.guards) if program and program.scope else [], value):
            _DataWriter(pickled, program).dump(part)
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


def digest(program: Program) -> str:
    """Equal for programs that compute the same and report the same errors, wherever their lines stand."""
    return _summary(program).digest


def digest_of(values: Array, program: Program) -> bytes:
    """That of an array's elements. A constant of the program isn't read again."""
    return _summary(program).digests.get(id(values)) or _array_digest(values)


def _array_digest(values: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).digest()


def _summary(program: Program) -> _Summary:
    if program not in _SUMMARIES:
        places: dict[Source, int] = {}
        details: list[Any] = [(size, size.hint) for size in program.scope.variables] if program.scope else []
        for step in walk(program.steps):
            details += [(out.name, out.shape, out.dtype.char) for out in step.results]
            for expr in postorder(*step.expressions):
                if isinstance(expr, Const):
                    details.append(expr.dtype.char)
                elif isinstance(expr, Checked):
                    access, axis, line = expr.site
                    details.append((access, axis, line and places.setdefault(line, len(places)), expr.extent))
        digests = {id(values): _array_digest(values) for values in program.constants.values()}
        # Two constants may be one array, which an entry names by one of its places.
        numbers = {identity: number for number, identity in enumerate(digests)}
        details += [(numbers[id(values)], digests[id(values)]) for values in program.constants.values()]
        text = ascii((format_program(program), details))
        _SUMMARIES[program] = _Summary(hashlib.sha256(text.encode()).hexdigest(), list(places), digests)
    return _SUMMARIES[program]
