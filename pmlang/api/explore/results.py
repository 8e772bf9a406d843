"""A sweep's rows, their Pareto front, and the CSV file that holds them."""

from __future__ import annotations

import codecs
import csv
import hashlib
import io
import operator
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from pmlang.api.explore.accelerators import Figures
from pmlang.api.explore.workers import Outcome
from pmlang.api.pictures.charts import pareto_plot
from pmlang.backends.settings import Field
from pmlang.errors import ConfigError, FileFormatError
from pmlang.files import PathLike, require_writable, write_atomically
from pmlang.ir.dtypes import Array

Row = dict[str, Any]

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_WITHOUT_UNITS = {"energy": "energy_pj", "area": "area_mm2"}
_OF_THE_DESIGN = ("elements", "on_chip_bytes", "area_mm2")  # the same for every model, so not summed
# A design with a longer latency, or with dearer accesses, is the easier one to build.
_MORE_IS_BETTER = re.compile(r"utilisation|.*(latency|_cost|unit_energy)", re.IGNORECASE)


class Ranking(NamedTuple):
    objectives: tuple[str, ...]
    constraints: tuple[tuple[str, str, float], ...]  # a column, a comparison and a bound
    is_joint: bool

    @classmethod
    def of(
        cls, names: Sequence[str], constraints: Sequence[str], is_joint: bool, columns: Sequence[str]
    ) -> Ranking:
        def column(name: str, use: str) -> str:
            by_case = {known.lower(): known for known in columns} | _WITHOUT_UNITS
            if (found := by_case.get(name.strip().lower())) is None:
                raise ConfigError(f"{use} '{name}'; the columns are {', '.join(columns)}")
            return found

        listed = names.split(",") if isinstance(names, str) else names
        objectives = dict.fromkeys(column(name, "the Pareto front can't be taken over") for name in listed)
        if len(objectives) < 2:
            raise ConfigError("a Pareto front needs two columns or more, such as cycles and area_mm2")
        bounds = []
        for text in [constraints] if isinstance(constraints, str) else constraints:
            if not (parts := re.fullmatch(r"([^<>]+)([<>]=?)(.+)", str(text))):
                raise ConfigError(f"a constraint reads like 'area_mm2<=10', not '{text}'")
            bound = Field(parts[3], f"the bound in '{text}'").real()
            bounds.append((column(parts[1], "there can be no constraint on"), parts[2], bound))
        return cls(tuple(objectives), tuple(bounds), is_joint)

    def mark(self, rows: Sequence[Row], model_count: int) -> list[Row]:
        """Sets each row's `pareto`. For a joint front, gives the totals of each design that is measured."""
        groups: dict[Any, list[Row]] = {}
        keys = [key for row in rows[:1] for key in row if key not in ("model", "pareto", *_OUTCOME_COLUMNS)]
        for row in rows:
            groups.setdefault(tuple(map(row.get, keys)) if self.is_joint else row["model"], []).append(row)
        if not self.is_joint:
            for rivals in groups.values():
                self._mark_front(rivals)
            return []
        designs = [group for group in groups.values() if len(group) == model_count]
        self._mark_front(totals := [_total(group) for group in designs])
        for total, group in zip(totals, designs):
            for row in group:
                row.update({key: total[key] for key in ("pareto", "meets_constraints") if key in total})
        return totals

    def _mark_front(self, rows: Sequence[Row]) -> None:
        rivals = [row for row in rows if row["cycles"] is not None]
        for row in rivals if self.constraints else ():
            row["meets_constraints"] = all(
                _COMPARISONS[how](row[name], bound) for name, how, bound in self.constraints
            )
        if rivals := [row for row in rivals if row.get("meets_constraints", True)]:
            signs = {name: -1 if _MORE_IS_BETTER.fullmatch(name) else 1 for name in self.objectives}
            costs = np.array([[sign * row[name] for name, sign in signs.items()] for row in rivals])
            for row, is_best in zip(rivals, is_on_front(costs).tolist()):
                row["pareto"] = is_best


def _total(rows: Sequence[Row]) -> Row:
    """Of running each model once."""
    name = {"model": " + ".join(row["model"] for row in rows)}
    if infeasible := [row for row in rows if row["cycles"] is None]:
        return infeasible[0] | name
    sums = {key: sum(row[key] for row in rows) for key in Figures._fields if key not in _OF_THE_DESIGN}
    sums["utilisation"] = round(
        sum(row["utilisation"] * row["cycles"] for row in rows) / max(sums["cycles"], 1), 4
    )
    return rows[0] | name | sums


def is_on_front(costs: Array) -> Array:
    """For each row of costs, whether no other is as low in every column and lower in one."""
    distinct, places = np.unique(costs, axis=0, return_inverse=True)
    kept, remaining = np.zeros(len(distinct), bool), np.arange(len(distinct))
    while len(remaining):  # in sorted order, nothing beats the first
        kept[remaining[0]] = True
        remaining = remaining[(distinct[remaining] < distinct[remaining[0]]).any(axis=1)]
    return kept[places.ravel()]


_SIGNATURE = {"model", "cycles", "fingerprint"}  # columns that every sweep's header has
_DELIMITERS = ",;\t"
_ENCODINGS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16"}


def check_sweep_file(path: PathLike) -> None:
    """Refuse a path that a sweep can't write, or where it would replace something else."""
    require_writable(path)
    Sheet(path)


class Sheet:
    """The lines of cells below a header. It is saved in the encoding and the dialect that it was found in."""

    def __init__(self, path: PathLike) -> None:
        real = Path(os.path.realpath(path))
        contents = real.read_bytes() if real.is_file() else b""
        self._path, self._delimiter = path, ","
        self._encoding = next(
            (name for mark, name in _ENCODINGS.items() if contents.startswith(mark)), "utf-8"
        )
        self._titles: list[list[str]] = []
        self._header: list[str] = []
        self.lines: list[list[str]] = []
        self._ending = "\n" if b"\n" in contents and b"\r" not in contents else "\r\n"
        with suppress(UnicodeError):
            text = contents.decode(self._encoding, "surrogateescape")  # other encodings pass through as bytes
            if not text.strip() or any(self._parse(text, delimiter) for delimiter in _DELIMITERS):
                return
        raise FileFormatError(
            f"{path} exists and isn't a sweep's file, which has the columns {', '.join(sorted(_SIGNATURE))};"
            " give the sweep another name"
        )

    def _parse(self, text: str, delimiter: str) -> bool:
        with suppress(csv.Error):
            lines = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
            for number, line in enumerate(lines):
                if _SIGNATURE.issubset(line):
                    self._titles, self._header, self.lines = lines[:number], line, lines[number + 1 :]
                    self._delimiter = delimiter
                    return True
        return False

    def add_columns(self, names: Sequence[str]) -> None:
        """Each that is missing goes after the one that precedes it in `names`."""
        position = 0
        for name in names:
            if name not in self._header:
                self._header.insert(position, name)
                for line in self.lines:
                    line[position:position] = [""] * (len(line) >= position)
            position = self._header.index(name) + 1

    def cells(self, line: Sequence[str]) -> dict[str, str]:
        """By column. Of two columns with one name, the first counts."""
        return dict(reversed(list(zip_longest(self._header, line, fillvalue=""))))

    def updated(self, line: Sequence[str], cells: Mapping[str, str]) -> list[str]:
        changed = [*line, *[""] * (len(self._header) - len(line))]
        for name, cell in cells.items():
            changed[self._header.index(name)] = cell
        return changed

    def save(self) -> None:
        writer = csv.writer(text := io.StringIO(), delimiter=self._delimiter, lineterminator=self._ending)
        writer.writerows([*self._titles, self._header, *self.lines])
        write_atomically(self._path, text.getvalue().encode(self._encoding, "surrogateescape"))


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
