"""What a user is shown beside results: a long step's progress in a terminal, and pictures in a notebook."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from rich.progress import Progress

SECONDS_BEFORE_SHOWING = 1.0
# Each gives a node's pictures by MIME type, so that the language needn't know how they are drawn.
PAINTERS: list[Callable[[Any], dict[str, str]]] = []

# Held by the step that has the terminal. The steps within it, and those of other threads, show nothing.
_TERMINAL = threading.Lock()


class Report(Protocol):
    def __call__(self, done: int, total: int, description: str | None = None) -> None: ...


@contextmanager
def working(description: str) -> Iterator[None]:
    """A spinner, if the step is still going after a moment. It also serves as a decorator."""
    with _terminal() as is_ours:
        if not is_ours:
            yield
            return
        ended = threading.Event()
        spinner = threading.Thread(target=_spin, args=(description, ended), daemon=True)
        spinner.start()
        try:
            yield
        finally:
            ended.set()
            spinner.join()


@contextmanager
def counting(description: str) -> Iterator[Report]:
    """A bar, which is told how many of how many are done."""
    with _terminal() as is_ours:
        if not is_ours:
            yield lambda done, total, description=None: None
            return
        with _display(description, has_bar=True) as bar:
            (task,) = bar.tasks

            def report(done: int, total: int, description: str | None = None) -> None:
                # Work that was done before the start mustn't count towards the speed.
                change = bar.reset if task.total is None else bar.update
                change(task.id, completed=done, total=total, description=description)

            yield report


@contextmanager
def _terminal() -> Iterator[bool]:
    is_ours = (
        sys.stderr is not None
        and sys.stderr.isatty()
        and not _is_worker()
        and _TERMINAL.acquire(blocking=False)
    )
    try:
        yield is_ours
    finally:
        if is_ours:
            _TERMINAL.release()


def _is_worker() -> bool:
    """A worker process shares its parent's terminal, and would draw over the parent's bar."""
    processes = sys.modules.get("multiprocessing")
    return processes is not None and processes.parent_process() is not None


def _spin(description: str, ended: threading.Event) -> None:
    if not ended.wait(SECONDS_BEFORE_SHOWING):
        with _display(description, has_bar=False):
            ended.wait()


def _display(description: str, has_bar: bool) -> Progress:
    from rich import progress as bars
    from rich.console import Console

    columns = [bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False)]
    counts = [bars.BarColumn(12), bars.MofNCompleteColumn(), "to go:", bars.TimeRemainingColumn()]
    display = bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        *(counts if has_bar else ()),
        console=Console(file=sys.stderr),
        transient=True,
        # Prints go above a bar, unless they are meant for a file. A spinner's thread leaves them alone.
        redirect_stdout=has_bar and sys.stdout.isatty(),
        redirect_stderr=has_bar,
    )
    display.add_task(description, total=None)
    return display
