"""Writing a file so that readers see the old one or the new one, never a part."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike, durable: bool = True) -> Iterator[BinaryIO]:
    """A stream whose contents take the place of `path` when the block ends without an error.

    Unless it is `durable`, a power cut may leave it damaged, which only a cache can afford.
    """
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device can't be replaced
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb") as stream:
            if target.exists():
                draft.chmod(target.stat().st_mode & 0o777)
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        error.filename = os.fspath(path) if error.filename in (None, str(draft)) else error.filename
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomically(path: PathLike, contents: bytes | str, durable: bool = True) -> None:
    with replacing(path, durable) as stream:
        stream.write(contents.encode() if isinstance(contents, str) else contents)
