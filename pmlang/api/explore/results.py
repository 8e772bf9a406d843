"""A sweep's rows, their Pareto front, and the CSV file that holds them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

from pmlang.api.explore.accelerators import Figures
from pmlang.api.explore.ranking import Ranking, Row
from pmlang.api.explore.sheet import Sheet
from pmlang.api.explore.workers import Outcome
from pmlang.api.pictures.pareto import pareto_plot
from pmlang.errors import FileFormatError
from pmlang.files import PathLike, write_atomically

_OUTCOME_COLUMNS = (*Figures._fields, "reason")
_FIGURE_TYPES = get_type_hints(Figures)
_IDENTITY_DIGITS = 12  # that start a fingerprint
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True, repr=False)
class Exploration:
    """A row for each model and point. An infeasible one has a `reason`, and None for its figures."""

    rows: list[Row]
    keys: tuple[str, ...]  # the varied ones
    objectives: tuple[str, ...]
    resumed: int  # the rows that an earlier run had measured
    kept: int = 0  # the file's other rows, which were left as they were
    totals: list[Row] = field(default_factory=list)  # for a joint front, each design's over all the models

    def __repr__(self) -> str:
        infeasible = sum(row["cycles"] is None for row in self.rows)
        counts = f"{len(self.rows):,} rows, {infeasible:,} infeasible, {len(self.front):,} on the front"
        return f"Exploration({counts})"

    @property
    def front(self) -> list[Row]:
        """The rows that no other of the same model beats, or for a joint front, such totals."""
        return [row for row in self.totals or self.rows if row["pareto"]]

    def plot(self, path: PathLike) -> None:
        """Draw each model's points and front, by the first two objectives."""
        check_plot_path(path)
        write_atomically(path, self._repr_svg_())

    def _repr_svg_(self) -> str:
        return pareto_plot(self.totals or self.rows, self.keys, self.objectives)


def check_plot_path(path: PathLike) -> None:
    if Path(path).suffix.lower() != ".svg":
        raise FileFormatError(f"the plot is an .svg file, and {path} isn't named as one")


class Table:
    """The rows of a sweep under way.

    Each has an identity: a digest of its model, its whole config and the compiler. In the file, a row's
    fingerprint covers that and its outcome, so a row from another sweep, or an edited one, is never taken.
    """

    def __init__(self, points: Sequence[Row], identities: Sequence[str], ranking: Ranking) -> None:
        self._points, self._identities, self._ranking = points, identities, ranking
        self.outcomes: dict[int, Outcome] = {}

    def ranked(self) -> tuple[list[Row], list[Row]]:
        """The rows that are measured, in the grid's order, and for a joint front each design's totals."""
        rows: list[Row] = []
        for number, outcome in sorted(self.outcomes.items()):
            figures = dict.fromkeys(Figures._fields) if isinstance(outcome, str) else outcome._asdict()
            reason = outcome if isinstance(outcome, str) else ""
            rows.append(self._points[number] | figures | {"pareto": False, "reason": reason})
        return rows, self._ranking.mark(rows, len({point["model"] for point in self._points}))

    def save(self, path: PathLike) -> None:
        """Merge the rows into the file as it is now: someone may have edited it since the last save."""
        sheet = Sheet(path)
        sheet.add_columns([*self._points[0], *Figures._fields, "pareto", "reason", "fingerprint"])
        sheet.add_columns(["pareto", "meets_constraints"] if self._ranking.constraints else [])
        found_at, lines = self._own_lines(sheet), []
        for number, row in zip(sorted(self.outcomes), self.ranked()[0]):
            cells = {name: _cell(value) for name, value in row.items()}
            cells["fingerprint"] = _fingerprint(self._identities[number], cells)
            lines.append(sheet.updated(sheet.lines[found_at[number]] if number in found_at else [], cells))
        places = sorted(found_at[number] for number in self.outcomes if number in found_at)
        for place, line in zip(places, lines):
            sheet.lines[place] = line
        sheet.lines += lines[len(places) :]
        sheet.save()

    def resume(self, path: PathLike) -> int:
        """Take the outcomes that a file has for these very rows, and count the other rows that it has."""
        sheet = Sheet(path)
        found_at = self._own_lines(sheet)
        for number, place in found_at.items():
            cells = sheet.cells(sheet.lines[place])
            if cells["fingerprint"] == _fingerprint(self._identities[number], cells):
                self.outcomes[number] = _outcome(cells)
        return sum(map(any, sheet.lines)) - len(found_at)

    def _own_lines(self, sheet: Sheet) -> dict[int, int]:
        """For each row that the file has, its line. Of a row's copies, that is the least edited."""
        copies: dict[str, dict[int, dict[str, str]]] = {}
        for place, cells in enumerate(map(sheet.cells, sheet.lines)):
            copies.setdefault(cells["fingerprint"][:_IDENTITY_DIGITS], {})[place] = cells
        found_at = {}
        for number, identity in enumerate(self._identities):
            if found := copies.get(identity[:_IDENTITY_DIGITS]):
                point = self._points[number].items()
                edits = {
                    place: sum(cells.get(key) != _cell(value) for key, value in point)
                    + (len(found) > 1 and cells["fingerprint"] != _fingerprint(identity, cells))
                    for place, cells in found.items()
                }
                found_at[number] = min(edits, key=edits.__getitem__)
                del found[found_at[number]]
        return found_at


def _cell(value: Any) -> str:
    if isinstance(value, str):  # a spreadsheet would run text that starts like a formula
        text = value.encode(errors="replace").decode()
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _outcome(cells: Mapping[str, str]) -> Outcome:
    if not cells["cycles"]:
        return cells["reason"]
    return Figures(*(kind(cells[name]) for name, kind in _FIGURE_TYPES.items()))


def _fingerprint(identity: str, cells: Mapping[str, str]) -> str:
    outcome = ascii([identity, *map(cells.get, _OUTCOME_COLUMNS)])
    return f"{identity[:_IDENTITY_DIGITS]}-{hashlib.sha256(outcome.encode()).hexdigest()[:8]}"
