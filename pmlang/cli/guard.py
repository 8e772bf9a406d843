"""The one check that keeps every command from harming a file.

Each option that is a path says whether it is `Read` or `Written`, or its command can't be defined. The files
that options name are compared before the command starts. Those that a model refers to, such as its weights or
whatever a script opens, are compared as they are opened, which is before anything is compiled or written.
"""

import functools
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, get_args, get_type_hints

import typer

from pmlang.errors import FeedError
from pmlang.files import require_writable


class Read(NamedTuple):
    """Annotates an option that names input. `files` gives those that one value of it may stand for."""

    files: Callable[[Any], Iterable[Path]] = lambda path: [path]


class Written(NamedTuple):
    """Annotates an option that names output. `files` gives all that one value of it writes, or may replace.

    `default` gives its value from the other options, if it is left out. A file that `is_resumed` is read too.
    """

    files: Callable[[Path], Iterable[Path]] = lambda path: [path]
    default: Callable[[Mapping[str, Any]], Path] | None = None
    is_resumed: bool = False


class GuardedTyper(typer.Typer):
    """An application all of whose commands are checked."""

    def command(self, *arguments: Any, **settings: Any) -> Any:
        register = super().command(*arguments, **settings)
        return lambda function: register(_guarded(function))


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    roles: dict[str, Read | Written] = {}
    for name, hint in get_type_hints(command, include_extras=True).items():
        parts = list(_parts(hint))
        if role := next((part for part in parts if isinstance(part, Read | Written)), None):
            roles[name] = role
        elif Path in parts:
            raise TypeError(f"annotate the option '{name}' of {command.__name__} with Read() or Written()")

    @functools.wraps(command)
    def run(**options: Any) -> None:
        options = {
            name: Path(os.path.expanduser(value)) if isinstance(value, Path) else value
            for name, value in options.items()
        }
        inputs, outputs, watched = [], [], []
        for name, role in roles.items():
            if options[name] is None and isinstance(role, Written) and role.default:
                options[name] = role.default(options)
            values = options[name] if isinstance(options[name], list | tuple) else [options[name]]
            paths = [path for value in values if value is not None for path in role.files(value)]
            if isinstance(role, Read):
                inputs += paths
            else:
                outputs += paths
                watched += [] if role.is_resumed else paths
        _check(inputs, outputs)
        with _watching(watched):
            command(**options)

    return run


def _parts(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in get_args(hint):
        yield from _parts(argument)


def _identity(path: Any) -> tuple[int, int] | None:
    """What all the paths to one regular file have in common. A pipe or a device has none."""
    try:
        status = os.stat(os.path.realpath(path))
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _place(path: Path) -> Path:
    """The same for two paths that would make one file. The disks of macOS and Windows ignore case."""
    real = os.path.realpath(path)
    return Path(real if sys.platform == "linux" else real.casefold())


def _read_and_written(read: Any, written: Path) -> FeedError:
    alias = "" if os.path.abspath(read) == os.path.abspath(written) else f", as {os.fsdecode(read)}"
    return FeedError(f"{written} is read by this command{alias}, so it can't be written too")


def _check(inputs: Sequence[Path], outputs: Sequence[Path]) -> None:
    read = {_identity(path): path for path in inputs}
    files = [path for path in outputs if path.is_file() or not path.exists()]
    for position, path in enumerate(files):
        if (identity := _identity(path)) and identity in read:
            raise _read_and_written(read[identity], path)
        for other in files[:position]:
            if _place(path) == _place(other) or (identity and identity == _identity(other)):
                names = f"{path}" if path == other else f"one file, as {other} and as {path}"
                raise FeedError(f"two of this command's outputs would be written to {names}")
            if _place(other) in _place(path).parents or _place(path) in _place(other).parents:
                raise FeedError(f"{other} and {path} can't both be written: one would be the other's folder")
    for path in outputs:
        require_writable(path)


class _Stopped(BaseException):
    """Passes through the handlers of whichever reader, or user's script, opened the file."""


_at_risk: dict[tuple[int, int] | None, Path] = {}  # the running command's outputs that already exist
_clashes: list[FeedError] = []


@contextmanager
def _watching(outputs: Sequence[Path]) -> Iterator[None]:
    _at_risk.update({identity: path for path in outputs if (identity := _identity(path))})
    if _at_risk:
        _listen()
    try:
        yield
    except _Stopped:
        raise _clashes[0] from None
    finally:
        _at_risk.clear()
        _clashes.clear()


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        if not arguments[2] & os.O_WRONLY:
            note_read(arguments[0])
        elif _clashes:  # a script caught the first stop, and went on
            raise _Stopped
    elif event == "exec" and isinstance(arguments[0], CodeType):  # a module's source is opened only once
        note_read(arguments[0].co_filename)


def note_read(path: Any) -> None:
    """Stop the command if this file is one of its outputs. Whatever Python itself opens is noted already."""
    if _at_risk and (identity := _identity(path)) in _at_risk and identity == _identity(_at_risk[identity]):
        _clashes.append(_read_and_written(os.fsdecode(path), _at_risk[identity]))
        raise _Stopped


def is_watching() -> bool:
    return bool(_at_risk)
