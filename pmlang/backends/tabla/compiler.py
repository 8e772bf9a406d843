"""From a graph to a program: a few schedules are tried, and the shortest that fits is kept."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.backends.tabla.assembly import assemble
from pmlang.backends.tabla.code import SEND, Code
from pmlang.backends.tabla.config import Config, Medium
from pmlang.backends.tabla.dataflow import MAX_OPERATIONS, Dataflow, extract
from pmlang.backends.tabla.forest import grow_forest
from pmlang.backends.tabla.hardware import Design, as_config
from pmlang.backends.tabla.list_scheduler import place_by_list
from pmlang.backends.tabla.placement import Policy, place_by_stages
from pmlang.backends.tabla.program import TablaProgram
from pmlang.backends.tabla.reading import read_graph
from pmlang.backends.tabla.timetable import Placement, Timetable, make_timetable
from pmlang.errors import ConfigError, LimitError, UnknownNameError
from pmlang.files import PathLike
from pmlang.lang.feeds import resolve
from pmlang.lang.node import Node
from pmlang.lang.structure import uncollected
from pmlang.passes import Lower, NormalizeGraph
from pmlang.passes.lowering import LoweredGraph
from pmlang.progress import working

SCHEDULERS = ("staged", "list")
_CLOSE_ENOUGH = 1.08  # times the lower bound
_POLICIES = [Policy(weight, evens_out) for evens_out in (False, True) for weight in (1.0, 3.0, 0.4)]
_CLUSTERING = Policy(1.0, evens_out=False, clusters=True)
_MAX_CLUSTERED_STAGES = 128  # each takes a sweep over the whole graph
_SPARE_STAGES = 1800  # over all the policies; and one more for each 100 operations, which take as long
_EFFORT = 300_000  # operations, times the policies or the sweeps that are tried on them


@working("Scheduling for TABLA")
@uncollected()
def compile_graph(
    graph: Node | PathLike,
    config: Design = None,
    shapes: Mapping[str, Any] | None = None,
    outputs: Sequence[str | Node] | None = None,
    scheduler: str = "staged",
    reorder_reductions: bool = True,
) -> TablaProgram:
    """Schedule a graph of any granularity, or a JSON file of one, onto the machine that `config` describes.

    The program's results are `outputs`, by default the graph's own, and the states that it writes.
    Without `reorder_reductions` they equal the lowered graph's to the bit.
    """
    if scheduler not in SCHEDULERS:
        raise UnknownNameError(
            f"TABLA's schedulers are {' and '.join(map(repr, SCHEDULERS))}, not {scheduler!r}"
        )
    machine, lowered = as_config(config), lowered_graph(graph, shapes or {})
    listed = [outputs] if isinstance(outputs, str | Node) else outputs
    flow = extract(lowered, listed and [key if isinstance(key, str) else key.name for key in listed])
    if not reorder_reductions:
        flow = replace(flow, is_step=np.zeros(len(flow), bool))
    search = _Search(lowered.name, flow, machine)
    if scheduler == "list":
        search.offer(make_timetable(place_by_list(flow, machine), machine))
    else:
        search.run()
    return replace(search.result(), source=lowered)


def lowered_graph(graph: Node | PathLike, shapes: Mapping[str, Any]) -> LoweredGraph:
    """What is scheduled. Make it once to compile one graph for many configs."""
    if isinstance(graph, str | os.PathLike):
        graph = read_graph(graph)
    if isinstance(graph, LoweredGraph):
        return NormalizeGraph(shapes)(graph) if shapes else graph  # which checks that the sizes are its own
    resolve(graph, shapes)  # NormalizeGraph would pass over a misspelt name
    normalized = NormalizeGraph({**shapes, "populate": False})(graph)
    try:
        return Lower()(normalized)
    except LimitError as error:  # whose advice, to keep templates whole, is no use here
        message = (
            f"'{graph.name}' is far past TABLA's limit of {MAX_OPERATIONS:,} operations; use smaller sizes"
        )
        raise LimitError(message) from error


class _Search:
    """Keeps the shortest timetable that fits the memories."""

    def __init__(self, name: str, flow: Dataflow, config: Config) -> None:
        self._name, self._flow, self._config = name, flow, config
        self._goal = _CLOSE_ENOUGH * max(flow.critical_path, len(flow) / config.elements)
        self._tries = max(_EFFORT // max(len(flow), 1), 1)
        self._cycles = math.inf
        self._best: tuple[Code, Dataflow] | None = None
        self._failures: list[ConfigError] = []

    def run(self) -> None:
        flow, config = self._flow, self._config
        for placement in self._staged_placements():
            self._try(placement)
            if self._cycles <= self._goal:
                return
        # In a large graph, the list scheduler wins only where waiting matters more than the buses do.
        is_deep = 4 * flow.critical_path * config.elements > len(flow)
        if self._best is None or is_deep or self._tries > len(_POLICIES):
            self._try(place_by_list(flow, config))

    def offer(self, timetable: Timetable) -> None:
        if timetable.cycles < self._cycles:
            try:
                self._best = assemble(self._name, timetable, self._config), timetable.flow
                self._cycles = timetable.cycles
            except ConfigError as error:
                self._failures.append(error)

    def result(self) -> TablaProgram:
        if self._best is None:
            raise self._failures[0]
        code, regrouped = self._best
        return TablaProgram(code, min(self._flow.critical_path, regrouped.critical_path))

    def _staged_placements(self) -> Iterator[Placement]:
        forest, seen = grow_forest(self._flow), set()
        for policy in self._policies(len(np.unique(forest.stages))):
            placement = place_by_stages(self._flow, forest, self._config, policy)
            if (key := placement.elements.tobytes()) not in seen:
                seen.add(key)
                yield placement

    def _policies(self, stages: int) -> Iterator[Policy]:
        affordable = (_SPARE_STAGES + len(self._flow) // 100) // stages if stages else 0
        for number, policy in enumerate(_POLICIES[: min(self._tries, affordable)]):
            yield policy
            if number == 0 and stages <= _MAX_CLUSTERED_STAGES and self._waits_for_global_bus():
                yield _CLUSTERING

    def _waits_for_global_bus(self) -> bool:
        sends = np.count_nonzero(self._best[0].codes == SEND + Medium.GLOBAL_BUS) if self._best else 0
        return bool(sends > 1.5 * self._goal)

    def _try(self, placement: Placement) -> None:
        first = timetable = make_timetable(placement, self._config)
        for _ in range(self._tries):
            if min(self._cycles, timetable.cycles) <= max(self._goal, 1.02 * timetable.busiest):
                break
            if (tighter := timetable.tightened()).cycles == timetable.cycles:
                break
            timetable = tighter
        self.offer(timetable)
        if first is not timetable:  # it finishes one tree before the next, so it may need less memory
            self.offer(first)
