"""Writing a file so that readers see the old one or the new one, never a part."""

from __future__ import annotations

import errno
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

_DRAFT = re.compile(r"\.[0-9a-f]{16}\.partial")
_CROWD = 1000  # files, which take about as long to list as one takes to write
_CROWDED: set[Path] = set()  # folders that this process has tidied, and that are too large to list again


def require_writable(path: PathLike) -> None:
    """Raise the OSError that writing a file at `path` would, as far as that can be told without trying."""
    with suppress(FileNotFoundError):
        os.stat(path)  # which refuses a loop of links, or a name that is too long
    target = Path(path if os.path.exists(path) else os.path.realpath(path))
    nearest = next((place for place in (target, *target.parents) if place.exists()), target)
    if nearest.is_dir() == (nearest == target):
        code = errno.EISDIR if nearest.is_dir() else errno.ENOTDIR
    elif not os.access(nearest, os.W_OK):  # a rename alone would replace a file that is read-only
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), os.fspath(path))


@contextmanager
def replacing(path: PathLike, durable: bool = True, mode: int | None = None) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` when the block ends without an error.

    Unless it is `durable`, a power cut may leave it damaged, which only a cache can afford. Without a
    `mode`, it has the permissions of the file that it replaces.
    """
    require_writable(path)
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device can't be replaced
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned_drafts(target.parent)
        if mode is None and target.exists():
            mode = target.stat().st_mode & 0o777
        with _draft(target.parent, mode) as (draft, stream):
            yield stream
            stream.flush()
            if durable:
                os.fsync(stream.fileno())
            if sys.platform == "win32":  # which can't rename an open file
                stream.close()
            draft.replace(target)
    except OSError as error:
        if error.filename is None or _DRAFT.fullmatch(os.path.basename(str(error.filename))):
            error.filename = os.fspath(path)
        raise


def write_atomically(path: PathLike, contents: bytes | str) -> None:
    with replacing(path) as stream:
        stream.write(contents.encode() if isinstance(contents, str) else contents)


@contextmanager
def _draft(folder: Path, mode: int | None) -> Iterator[tuple[Path, BinaryIO]]:
    """A hidden file that is locked while it is open, unlike one whose writer was killed."""

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, 0o666 if mode is None else mode)

    while True:
        draft = folder / f".{os.urandom(8).hex()}.partial"
        try:
            with open(draft, "xb", opener=create) as stream:
                if sys.platform != "win32":
                    with suppress(OSError):  # on a file system without locks, no draft is ever cleared
                        fcntl.flock(stream, fcntl.LOCK_EX)
                if draft.exists():  # or else another writer cleared it just before it was locked
                    if mode is not None:
                        draft.chmod(mode)
                    yield draft, stream
                    return
        finally:
            with suppress(OSError):
                draft.unlink()


def _clear_abandoned_drafts(folder: Path) -> None:
    names: list[str] = []
    with suppress(OSError):
        names = [] if folder in _CROWDED else os.listdir(folder)
    if len(names) > _CROWD:
        _CROWDED.add(folder)
    for draft in map(folder.joinpath, filter(_DRAFT.fullmatch, names)):
        with suppress(OSError):
            if sys.platform == "win32":
                # An open file can't be deleted there. A fresh one may be closed, and about to be renamed.
                if time.time() - draft.stat().st_mtime > 2:
                    draft.unlink()
            elif draft.is_file():
                with open(draft, "rb") as stream:
                    fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    draft.unlink()
