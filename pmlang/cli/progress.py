"""Showing that a long step is under way. Only a terminal is shown anything, and nothing is left behind."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Report = Callable[[int, int], None]


def working(description: str) -> AbstractContextManager[Report]:
    """A spinner, and the time so far."""
    return _shown(description, has_bar=False)


def counting(description: str) -> AbstractContextManager[Report]:
    """A bar, which is told how many of how many are done."""
    return _shown(description, has_bar=True)


@contextmanager
def _shown(description: str, has_bar: bool) -> Iterator[Report]:
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    text = bars.TextColumn("{task.description}", markup=False)
    columns: list[bars.ProgressColumn | str] = [bars.SpinnerColumn(), text, bars.TimeElapsedColumn()]
    if has_bar:
        columns += [bars.BarColumn(), bars.MofNCompleteColumn(), "to go:", bars.TimeRemainingColumn()]
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)

        def report(done: int, total: int) -> None:
            # Work that was done before the start mustn't count towards the speed.
            (bar.reset if bar.tasks[0].total is None else bar.update)(task, completed=done, total=total)

        yield report
