"""The message for an optional package that isn't installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from pmlang.errors import UnsupportedError


@contextmanager
def importing_torch(function: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"{function} needs {error.name}: pip install torch") from None
