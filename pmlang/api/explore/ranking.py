"""Which of a sweep's rows are on the Pareto front."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pmlang.api.explore.accelerators import Figures
from pmlang.backends.documents import Field
from pmlang.errors import ConfigError
from pmlang.ir.dtypes import Array

Row = dict[str, Any]

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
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
            if (found := {known.upper(): known for known in columns}.get(name.strip().upper())) is None:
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
        keys = (
            [key for key in rows[0] if key not in ("model", "pareto", "reason", *Figures._fields)]
            if rows
            else []
        )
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
