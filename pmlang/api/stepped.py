"""Compiling a graph that has host steps, such as a sparse network.

A call runs the steps whose operands have changed, large ones side by side, and feeds their results to the
compiled part. The numbers of rows that they take and give are open sizes from the first call.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from pmlang.api.executable import Executable
from pmlang.api.specialisation import PreparedCall, Specialisations
from pmlang.api.state import as_feed
from pmlang.backends.planning.device import DeviceArray, Feed, HostArray
from pmlang.lang.binding import descendants, shape_feeds
from pmlang.lang.feeds import ArraySpec, find, resolve
from pmlang.lang.functions import GroupNode
from pmlang.lang.host import host_size, host_step
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.node import Node, map_nodes, nodes_in
from pmlang.lang.template import operands_of
from pmlang.lang.variables import parameter, state
from pmlang.passes.lowering import LoweredGraph

_WORTH_COMPILING = 4  # reductions on the way to a step's operands
_MOST_STAGES = 3  # each repeats the work before it, which NumPy does once for all
_WORTH_THREADS = 1 << 16  # elements in a feed

# For each step, those that it needs.
Needs = dict[host_step, list[host_step]]


@dataclass
class StepResult:
    """A step's last result, what it was made from, and its copy on the device."""

    operands: list[Any]
    result: Any
    on_device: DeviceArray | None = None


def _in_order(roots: Iterable[Node], cut: Collection[Node] = ()) -> list[Node]:
    """The nodes that some need, each after its operands. Of those in `cut`, only the shapes count."""
    done: dict[Node, None] = {}
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done[node] = None
        elif node not in seen:
            seen.add(node)
            needed = nodes_in(node.dims) if node in cut else operands_of(node)
            stack += [(node, True), *((node, False) for node in reversed(needed))]
    return list(done)


def _is_same(a: Any, b: Any) -> bool:
    if a is b or not isinstance(a, np.ndarray | np.generic | int | float):
        return a is b
    return np.asarray(a).dtype == np.asarray(b).dtype and np.array_equal(a, b)


def _remembered(value: Any) -> Any:
    """What `_is_same` can compare a later feed with. The caller may change an array, or any other object."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value if isinstance(value, DeviceArray | np.generic | int | float) else None


def _arguments(step: host_step, operands: Sequence[Any]) -> Any:
    return map_nodes(dict(zip(nodes_in(step.args), operands)).__getitem__, step.args)


def _steps_for(nodes: Sequence[Node], cut: Collection[Node], fed: Collection[Node]) -> list[host_step]:
    """The unfed steps that some nodes need, looking no further than `cut`."""
    return [node for node in _in_order(nodes, cut) if isinstance(node, host_step) and node not in fed]


class StepCache:
    """The steps that some nodes need, with their latest results. NumPy gives the operands not `computed`."""

    def __init__(
        self, roots: Sequence[Node], computed: Callable[[host_step, Elaboration], Mapping[Node, Any]]
    ) -> None:
        self._kept: dict[Node, StepResult] = {}
        self._roots, self._computed = roots, computed
        self._needs: dict[frozenset[Node], Needs] = {}

    def __getitem__(self, step: Node) -> StepResult:
        return self._kept[step]

    def _needs_given(self, fed: frozenset[Node]) -> Needs:
        if fed not in self._needs:
            steps = _steps_for(self._roots, fed, fed)
            cut = fed | set(steps)
            self._needs[fed] = {step: _steps_for(nodes_in(step.args), cut, fed) for step in steps}
        return self._needs[fed]

    def evaluate(self, run: Elaboration, given: Mapping[Node, Any], threads: int | None) -> Sequence[Node]:
        """Give each step its value in `run`, and return the steps."""
        needs = self._needs_given(frozenset(given))
        if threads != 1 and any(np.size(feed) >= _WORTH_THREADS for feed in given.values()):
            self._in_threads(run, needs, threads)
            return list(needs)
        for step in needs:
            if (operands := self._changed_operands(step, run)) is not None:
                self._kept[step] = StepResult(operands, step.apply(_arguments(step, operands)))
            run.values[step] = self._kept[step].result
        return list(needs)

    def _changed_operands(self, step: host_step, run: Elaboration) -> list[Any] | None:
        computed, kept = self._computed(step, run), self._kept.get(step)
        operands = [computed[node] if node in computed else run.python(node) for node in nodes_in(step.args)]
        if kept is not None and all(map(_is_same, operands, kept.operands)):
            return None
        self._kept.pop(step, None)
        return operands

    def _in_threads(self, run: Elaboration, needs: Needs, threads: int | None) -> None:
        order = TopologicalSorter(needs)
        order.prepare()
        started: dict[Future[Any], tuple[host_step, list[Any]]] = {}

        def finish(step: host_step) -> None:
            run.values[step] = self._kept[step].result
            order.done(step)

        with ThreadPoolExecutor(threads) as pool:
            while order.is_active():
                for step in (ready := order.get_ready()):
                    if (operands := self._changed_operands(step, run)) is None:
                        finish(step)
                    else:
                        started[pool.submit(step.apply, _arguments(step, operands))] = step, operands
                for future in () if ready else wait(started, return_when=FIRST_COMPLETED).done:
                    step, operands = started.pop(future)
                    self._kept[step] = StepResult(operands, future.result())
                    finish(step)


class _Stage(NamedTuple):
    executable: Executable
    operands: list[Node]
    earlier: list[host_step]  # the steps that it is fed


class SteppedExecutable(Executable):
    def __init__(self, programs: Specialisations, lowered: LoweredGraph | None) -> None:
        super().__init__(programs, lowered)
        nodes = list(descendants(self.graph))
        roots = [find(self.graph, name).latest for name in programs.settings.outputs]
        roots += [node.latest for node in nodes if isinstance(node, state) and node.writes]
        steps = [node for node in (*_in_order(roots), *nodes) if isinstance(node, host_step)]
        self._steps = StepCache(roots, self._computed)
        self._compiled = set(_in_order(roots, set(steps)))
        self._stages = self._stages_for(set(steps))
        self._sources = set(_in_order(steps))  # the nodes on whose values the steps may depend
        # Of the last call: its feeds' shapes, the values of those that are sources, and its steps.
        self._shapes: list[Any] | None = None
        self._source_values: list[Any] = []
        self._needed: Sequence[Node] = ()
        self._given: Mapping[Node, Any] = {}
        self._shares_memory: dict[str, bool] = {}  # whether a device needs no copy of a table
        sizes = (
            size for step in steps for size in (step, *(x.dims[0] for x in nodes_in(step.args) if x.dims))
        )
        self._programs.history.add_row_counts(
            size for size in sizes if isinstance(size, host_size | parameter)
        )

    @property
    def needs_exact_rows(self) -> Node | None:
        """A count whose value a call has had to build in, so that each number of rows compiles anew."""
        return next((count for count in self._programs.history.built_in if isinstance(count, Node)), None)

    def _prepare(self, given: Mapping[Any, Any]) -> tuple[PreparedCall, dict[str, Feed]]:
        feeds = resolve(self.graph, *({key: as_feed(value, key)} for key, value in given.items()))
        values = resolve(self.graph, self.state.held) | feeds
        shapes = [(id(node), getattr(value, "shape", None)) for node, value in values.items()]
        sources = [values[node] for node in values if node in self._sources]
        if shapes != self._shapes or not all(map(_is_same, sources, self._source_values)):
            self._shapes = None
            self._needed = self._run_steps(values, feeds)
            self._source_values = list(map(_remembered, sources))
            self._shapes = shapes
        return super()._prepare(
            feeds | {step: self._as_feed(step) for step in self._needed if step in self._compiled}
        )

    def _run_steps(self, values: Mapping[Node, Any], given: Mapping[Node, Any]) -> Sequence[Node]:
        settings = self._programs.settings
        declared = shape_feeds(self.graph, settings.shapes).items()
        sizes = {node: value for node, value in declared if not isinstance(value, ArraySpec)}
        self._given = given
        try:
            run = Elaboration(self.graph, {**sizes, **values})
            return self._steps.evaluate(run, given, getattr(settings.devices[0], "threads", None))
        finally:
            self._given = {}

    def _stages_for(self, steps: Collection[host_step]) -> dict[host_step, _Stage]:
        """Operands that take a network's work, as a detector's scores do, have a program of their own."""
        stages = {}
        for step in steps:
            arrays = [node for node in nodes_in(step.args) if node.dims and not isinstance(node, host_step)]
            needed = _in_order(arrays, steps)
            if sum(isinstance(node, GroupNode) for node in needed) >= _WORTH_COMPILING:
                earlier = [node for node in needed if isinstance(node, host_step)]
                settings = replace(self._programs.settings, outputs=arrays)
                programs = Specialisations(settings, self.state, self._programs.history)
                stages[step] = _Stage(Executable(programs), arrays, earlier)
            if len(stages) > _MOST_STAGES:
                return {}
        return stages

    def _computed(self, step: host_step, run: Elaboration) -> Mapping[Node, Any]:
        if (stage := self._stages.get(step)) is None:
            return {}
        tables = {table: self._as_feed(table) for table in stage.earlier if table not in self._given}
        call, values = stage.executable._prepare({**self._given, **tables})
        results, _ = call.runner.run(values, call.outputs, ())
        return {node: results[run.path(node)] for node in stage.operands}

    def _as_feed(self, step: Node) -> Any:
        result = self._steps[step].result
        return int(result) if isinstance(step, host_size) else self._on_device(step) if step.dims else result

    def _on_device(self, step: Node) -> DeviceArray:
        kept, device = self._steps[step], self.device
        if kept.on_device is None:
            if device.name not in self._shares_memory:
                self._shares_memory[device.name] = isinstance(device.put(np.zeros(1, np.int32)), HostArray)
            needs_no_copy = kept.result.dtype.kind == "i" and self._shares_memory[device.name]
            values = np.ascontiguousarray(kept.result)
            kept.on_device = HostArray(device, values) if needs_no_copy else self.put(values)
        return kept.on_device
