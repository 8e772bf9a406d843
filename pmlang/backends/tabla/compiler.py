"""From a graph to a program: a few schedules are tried, and the shortest that fits is kept."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.backends.tabla.assembly import assemble
from pmlang.backends.tabla.dataflow import Dataflow, extract
from pmlang.backends.tabla.forest import grow_forest
from pmlang.backends.tabla.hardware import Config, Design, as_config
from pmlang.backends.tabla.list_scheduler import place_by_list
from pmlang.backends.tabla.placement import Policy, place_by_stages
from pmlang.backends.tabla.program import TablaProgram
from pmlang.backends.tabla.reading import read_graph
from pmlang.backends.tabla.timetable import Placement, Timetable, make_timetable
from pmlang.errors import ConfigError, ShapeError, UnknownNameError
from pmlang.files import PathLike
from pmlang.lang.feeds import require_fixed, resolve
from pmlang.lang.node import Node
from pmlang.lang.structure import uncollected
from pmlang.passes import Lower, NormalizeGraph
from pmlang.passes.lowering import LoweredGraph

SCHEDULERS = ("staged", "list")
_CLOSE_ENOUGH = 1.08  # times the lower bound
_POLICIES = [Policy(weight, evens_out) for evens_out in (False, True) for weight in (1.0, 3.0, 0.4)]
_SPARE_STAGES = 1800  # over all the policies; and one more for each 100 operations, which take as long
_EFFORT = 300_000  # operations, times the policies or the sweeps that are tried on them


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
    machine, lowered = as_config(config), _lowered(graph, shapes or {})
    listed = [outputs] if isinstance(outputs, str | Node) else outputs
    flow = extract(lowered, listed and [each if isinstance(each, str) else each.name for each in listed])
    if not reorder_reductions:
        flow = replace(flow, is_step=np.zeros(len(flow), bool))
    if scheduler == "list":
        timetables = [make_timetable(place_by_list(flow, machine), machine)]
    else:
        timetables = sorted(_search(flow, machine), key=lambda each: each.cycles)
    failures = []
    for timetable in timetables:
        try:
            code = assemble(lowered.name, timetable, machine)
        except ConfigError as error:
            failures.append(error)
        else:
            return TablaProgram(code, min(flow.critical_path, timetable.flow.critical_path))
    raise failures[0]


def _lowered(graph: Node | PathLike, shapes: Mapping[str, Any]) -> LoweredGraph:
    if isinstance(graph, str | os.PathLike):
        graph = read_graph(graph)
    if not isinstance(graph, LoweredGraph):
        resolve(graph, shapes)  # NormalizeGraph would pass over a misspelt name
        return Lower()(NormalizeGraph({**shapes, "populate": False})(graph))
    for name, size in shapes.items():
        variable = graph.table.variables.get(name)
        if variable is not None and variable.fixed is not None:
            require_fixed(name, size, variable.fixed)
        elif variable is None or variable.shape != (
            tuple(size) if isinstance(size, tuple | list) else np.shape(size)
        ):
            raise ShapeError(f"'{graph.name}' is lowered already, so the size '{name}' can't be set")
    return graph


def _search(flow: Dataflow, config: Config) -> list[Timetable]:
    """Timetables, until one is close to the bound. All are kept, since a slower one may need less memory."""
    goal = _CLOSE_ENOUGH * max(flow.critical_path, len(flow) / config.elements)
    tries = max(_EFFORT // max(len(flow), 1), 1)
    found: list[Timetable] = []
    for placement in _placements(flow, config, tries):
        found.append(timetable := make_timetable(placement, config))
        for _ in range(tries):
            best = min(each.cycles for each in found)
            if best <= max(goal, 1.02 * timetable.busiest):
                break
            if (tighter := timetable.tightened()).cycles == timetable.cycles:
                break
            found.append(timetable := tighter)
        if timetable.cycles <= goal:
            break
    return found


def _placements(flow: Dataflow, config: Config, tries: int) -> Iterator[Placement]:
    forest = grow_forest(flow)
    stages = len(np.unique(forest.stages))
    seen = set()
    affordable = (_SPARE_STAGES + len(flow) // 100) // stages if stages else 0
    for policy in _POLICIES[: min(tries, affordable)]:
        placement = place_by_stages(flow, forest, config, policy)
        if (key := placement.elements.tobytes()) not in seen:
            seen.add(key)
            yield placement
    # The list scheduler wins only where waiting matters more than the buses do.
    if not seen or tries > len(_POLICIES) or 4 * flow.critical_path * config.elements > len(flow):
        yield place_by_list(flow, config)
