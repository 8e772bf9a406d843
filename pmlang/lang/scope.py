"""What a thread has open while it builds a graph, and which line of the user's is building it."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from pmlang.errors import DTypeError, Source

if TYPE_CHECKING:
    from pmlang.lang.loops import OpenLoop
    from pmlang.lang.node import Node

# Where our own frames are. Many entry points are wrapped in a context manager, which adds one more.
_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


class _Scope(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Node] = []
        self.dependencies: list[Node] = []
        self.loops: list[OpenLoop] = []
        self.listing = True
        self.has_source = True
        self.inspecting = False
        self.last_comparison: tuple[int, int, int] | None = None  # its id, and the frame and instruction


SCOPE = _Scope()


class _setting:
    """Sets an attribute of SCOPE for a block. A generator would be slower, and every node meets one."""

    __slots__ = ("_attribute", "_before", "_value")

    def __init__(self, attribute: str, value: object) -> None:
        self._attribute, self._value = attribute, value

    def __enter__(self) -> None:
        self._before = getattr(SCOPE, self._attribute)
        setattr(SCOPE, self._attribute, self._value)

    def __exit__(self, *exception: object) -> None:
        setattr(SCOPE, self._attribute, self._before)


def control_dependencies(nodes: Iterable[Node]) -> AbstractContextManager[None]:
    """Nodes made in the block are evaluated after `nodes`."""
    return _setting("dependencies", [*SCOPE.dependencies, *nodes])


def place_in_loop() -> list[Node]:
    """The innermost open loop or its latest exit, if there is one, which decides whether a node runs."""
    return [SCOPE.loops[-1].place] if SCOPE.loops else []


def unlisted() -> AbstractContextManager[None]:
    """Nodes made in the block work as operands, but aren't among any graph's children."""
    return _setting("listing", False)


def listed() -> AbstractContextManager[None]:
    """Undoes an enclosing `unlisted`."""
    return _setting("listing", True)


def without_source() -> AbstractContextManager[None]:
    return _setting("has_source", False)


@contextmanager
def detached() -> Iterator[None]:
    """For building a graph on the user's behalf: it joins nothing that they have open, and has no line."""
    with _setting("graphs", []), _setting("dependencies", []), _setting("loops", []), without_source():
        yield


@contextmanager
def inspecting() -> Iterator[None]:
    """For code that examines nodes. Until it opens a graph, `==`, `!=` and `getattr` build no nodes."""
    with _setting("graphs", []), _setting("inspecting", True):
        yield


def is_inspecting() -> bool:
    return SCOPE.inspecting and not SCOPE.graphs


def is_users(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_OURS)


def is_users_call() -> bool:
    """Whether the function that asks was called by code that isn't pmlang's."""
    return is_users(sys._getframe(2))


def user_source() -> Source | None:
    """The innermost line on the stack that isn't pmlang's."""
    frame: FrameType | None = sys._getframe(1) if SCOPE.has_source else None
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return None if frame is None else Source(frame.f_code.co_filename, frame.f_lineno)


# What NumPy, PyTorch and ONNX call some of our parameters.
_SYNONYMS = {
    "dim": "axis",
    "epsilon": "eps",
    "init": "init_value",
    "initial": "init_value",
    "kernel_shape": "kernel_size",
    "learning_rate": "lr",
    "negative_slope": "alpha",
    "output_padding": "out_pad",
    "padding": "pad",
    "size": "shape",
    "step": "stride",
}


def refuse_misspelt(taker: str, unknown: Iterable[str], unset: Collection[str]) -> None:
    """Unknown keywords are kept as attributes, unless one was evidently meant for a parameter."""
    for key in unknown if SCOPE.has_source else ():
        if meant := difflib.get_close_matches(_SYNONYMS.get(key, key), unset, n=1, cutoff=0.75):
            raise DTypeError(f"{taker} has no parameter '{key}'; did you mean '{meant[0]}'?", user_source())
