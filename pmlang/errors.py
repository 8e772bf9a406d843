"""The errors that a user's program, data or machine can cause.

Each also derives from the built-in error that Python code would expect in its place.
"""

from __future__ import annotations

import difflib
import itertools
import linecache
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

__all__ = [
    "AccuracyError",
    "ConfigError",
    "DTypeError",
    "DeviceError",
    "EvaluationError",
    "FeedError",
    "FileFormatError",
    "GraphError",
    "LimitError",
    "MissingValueError",
    "PmlangError",
    "ShapeError",
    "SubscriptError",
    "UnknownNameError",
    "UnsupportedError",
]


_for_command_line = False


@contextmanager
def advising(for_command_line: bool) -> Iterator[None]:
    """Say whom the messages that are made in this block are for."""
    global _for_command_line
    before, _for_command_line = _for_command_line, for_command_line
    try:
        yield
    finally:
        _for_command_line = before


def advice(python: str, command_line: str) -> str:
    """A part of a message that names an argument in Python, and an option on the command line."""
    return command_line if _for_command_line else python


class Source(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        place = f"{self.file}, line {self.line}"
        text = linecache.getline(self.file, self.line).strip()
        return f"{place}: {text}" if text else place


class PmlangError(Exception):
    """A fault in what pmlang was given. The command line prints these without a traceback."""

    def __init__(self, message: str, at: Source | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.at = at

    def __str__(self) -> str:
        return f"{self.message}\n  at {self.at}" if self.at else self.message


class GraphError(PmlangError, ValueError):
    """A graph that is built or used against the language's rules."""


class UnknownNameError(PmlangError, KeyError):
    """A name that the graph doesn't have."""

    @classmethod
    def among(cls, name: str, known: Iterable[str], lead: str) -> UnknownNameError:
        """The error for `name`, suggesting the nearest of the known names."""
        nearest = difflib.get_close_matches(str(name), list(itertools.islice(known, 2000)), n=1)
        return cls(f"{lead} named '{name}'" + (f"; did you mean '{nearest[0]}'?" if nearest else ""))


class ShapeError(PmlangError, ValueError):
    """Sizes that don't fit together."""

    operator: str | None = None  # the innermost template in which it arose

    def name_operator(self, op_name: str) -> None:
        if self.operator is None:
            self.operator, self.message = op_name, f"{op_name}: {self.message}"


class SubscriptError(ShapeError, IndexError):
    """A subscript outside its axis."""


class DTypeError(PmlangError, TypeError):
    """A value of a type that an operation doesn't take."""


class FeedError(PmlangError, ValueError):
    """A value that a call lacks, gives twice, or gives in the wrong form."""


class MissingValueError(FeedError):
    """A variable that is needed, and is neither fed nor has a default."""


class AccuracyError(PmlangError, ValueError):
    """A graph whose integer form is too far from it on its own samples."""


class UnsupportedError(PmlangError, NotImplementedError):
    """A valid request that pmlang, or the chosen target, can't carry out."""


class LimitError(PmlangError, ValueError):
    """A job past one of the stated limits of size or nesting."""


class FileFormatError(PmlangError, ValueError):
    """A file that is damaged, or isn't what it was opened as."""


class ConfigError(PmlangError, ValueError):
    """An accelerator configuration that breaks a hardware rule."""


class DeviceError(PmlangError, RuntimeError):
    """A device that is missing, out of memory or lost."""


class EvaluationError(PmlangError, RuntimeError):
    """Names the node at which Python code raised. It is the `__cause__` of what was raised."""
