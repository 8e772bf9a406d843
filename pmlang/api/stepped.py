"""Compiling a graph that has host steps, such as a sparse network.

A call runs the steps whose operands have changed, large ones side by side, and feeds their results to the
compiled part. The numbers of rows that they take and give are open sizes from the first call.

Where steps take a network's results, as a detector's choice of boxes does, the graph is compiled in stages.
Each gives the next steps their operands, and later stages the arrays that they share with it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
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
from pmlang.lang.gradient import backward
from pmlang.lang.host import host_size, host_step, predicate, try_
from pmlang.lang.loops import Variation
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.node import Node, map_nodes, nodes_in
from pmlang.lang.template import operands_of
from pmlang.lang.variables import output, parameter, placeholder, state, write
from pmlang.passes.lowering import LoweredGraph

# On the way to steps' operands, either takes NumPy long enough to be worth compiling.
_MANY_REDUCTIONS, _MANY_WRITES = 4, 32
_MOST_REPEATS = 3  # stages that each repeat the work before them, which NumPy does once for all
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
            needed = nodes_in([node.dims, node.dependencies]) if node in cut else operands_of(node)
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


def _computed_operands(step: host_step, fed: Collection[Node]) -> list[Node]:
    arrays = (node for node in nodes_in(step.args) if node.dims or isinstance(node, write))
    return [node for node in arrays if node not in fed and not isinstance(node, host_step | placeholder)]


def _levels(order: Sequence[Node], fed: Collection[Node]) -> dict[Node, int]:
    """For each node, how many times a step on the way to it must wait for a computed array."""
    levels: dict[Node, int] = {}
    for node in order:
        levels[node] = max((levels.get(operand, 0) for operand in operands_of(node)), default=0)
        if isinstance(node, host_step) and node not in fed:
            levels[node] = max([levels[node], *(levels[x] + 1 for x in _computed_operands(node, fed))])
    return levels


def _is_reduction(node: Node) -> bool:
    return isinstance(node, GroupNode) or node.op_name == "matmul"


def _worth_passing_on(order: Sequence[Node]) -> set[Node]:
    """The finished variables that took a reduction to compute, and that a feed can stand for."""
    if any(isinstance(node, backward | predicate | try_) for node in order):
        return set()  # a gradient would stop at a feed, and a branch that isn't taken may be invalid
    costly, variation = set[Node](), Variation()
    for node in order:
        if _is_reduction(node) or not costly.isdisjoint(operands_of(node)):
            costly.add(node)
    arrays = (node for node in costly if isinstance(node, write) and node.dims and not variation.of(node))
    return {node for node in arrays if isinstance(node.variable, output) and node.variable.latest is node}


class _Stage(NamedTuple):
    """Some steps, and then a program."""

    steps: Needs
    reads: list[Node]  # the results of steps and of earlier stages that the program is fed
    results: list[Node]


def _stages(roots: Sequence[Node], fed: frozenset[Node]) -> list[_Stage]:
    """The last one gives the roots. NumPy computes the operands of steps that no stage gives."""
    order = _in_order(roots, fed)
    levels, passed_on = _levels(order, fed), _worth_passing_on(order) - fed
    waiting = [node for node in order if isinstance(node, host_step) and node not in fed]
    operands = list(dict.fromkeys(node for step in waiting for node in _computed_operands(step, fed)))
    cut, stages = {*fed, *waiting}, list[_Stage]()

    def add_stage(steps: list[host_step], needed: Sequence[Node], results: list[Node]) -> None:
        ours: dict[Node, host_step] = {step: step for step in steps}
        needs = {step: [ours[x] for x in _in_order(nodes_in(step.args), cut) if x in ours] for step in steps}
        stages.append(_Stage(needs, [node for node in needed if node in cut and node not in fed], results))

    for level in sorted({levels[node] for node in operands}):
        wanted = [node for node in operands if levels[node] == level]
        needed = _in_order(wanted, cut)
        writes = sum(isinstance(node, write) for node in needed)
        if sum(map(_is_reduction, needed)) < _MANY_REDUCTIONS and writes < _MANY_WRITES:
            continue
        offered = passed_on.intersection(needed) - cut
        later = [*roots, *(node for node in operands if levels[node] > level)]
        shared = [node for node in _in_order(later, cut | offered) if node in offered]
        results = list(dict.fromkeys(wanted + shared))
        add_stage([step for step in waiting if levels[step] <= level], needed, results)
        waiting = [step for step in waiting if levels[step] > level]
        cut.update(shared)
    if len(stages) > _MOST_REPEATS and not passed_on:
        waiting = [*(step for stage in stages for step in stage.steps), *waiting]
        stages.clear()
    add_stage(waiting, _in_order(roots, cut), list(roots))
    return stages


class StepCache:
    """The latest result of each step."""

    def __init__(self) -> None:
        self._kept: dict[Node, StepResult] = {}

    def __getitem__(self, step: Node) -> StepResult:
        return self._kept[step]

    def evaluate(self, run: Elaboration, needs: Needs, threads: int | None) -> None:
        """Give each step its value in `run`."""
        if threads != 1:
            self._in_threads(run, needs, threads)
            return
        for step in needs:
            if (operands := self._changed_operands(step, run)) is not None:
                self._kept[step] = StepResult(operands, step.apply(_arguments(step, operands)))
            run.values[step] = self._kept[step].result

    def _changed_operands(self, step: host_step, run: Elaboration) -> list[Any] | None:
        operands, kept = run.python(nodes_in(step.args)), self._kept.get(step)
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


class SteppedExecutable(Executable):
    def __init__(self, programs: Specialisations, lowered: LoweredGraph | None) -> None:
        super().__init__(programs, lowered)
        nodes = list(descendants(self.graph))
        roots = [find(self.graph, name).latest for name in programs.settings.outputs]
        roots += [node.latest for node in nodes if isinstance(node, state) and node.writes]
        steps = [node for node in (*_in_order(roots), *nodes) if isinstance(node, host_step)]
        self._roots, self._steps = roots, StepCache()
        self._stages: dict[frozenset[Node], list[_Stage]] = {}  # by the nodes that a call feeds
        self._executables: dict[tuple[Node, ...], Executable] = {}  # by a stage's results
        self._sources = set(_in_order(steps))  # the nodes on whose values the steps may depend
        # Of the last call: its feeds' shapes, the values of those that are sources, and what it computed.
        self._shapes: list[Any] | None = None
        self._source_values: list[Any] = []
        self._computed: dict[Node, Any] = {}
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
        if (fed := frozenset(feeds)) not in self._stages:
            self._stages[fed] = _stages(self._roots, fed)
        stages = self._stages[fed]
        if shapes != self._shapes or not all(map(_is_same, sources, self._source_values)):
            self._shapes = None
            self._run_stages(stages, values, feeds)
            self._source_values = list(map(_remembered, sources))
            self._shapes = shapes
        return super()._prepare(feeds | self._feeds_for(stages[-1]))

    def _run_stages(
        self, stages: Sequence[_Stage], values: Mapping[Node, Any], feeds: Mapping[Node, Any]
    ) -> None:
        """Run every step, and every program but the last."""
        settings = self._programs.settings
        declared = shape_feeds(self.graph, settings.shapes).items()
        known = {**{node: value for node, value in declared if not isinstance(value, ArraySpec)}, **values}
        run = Elaboration(self.graph, known)
        is_large = any(np.size(feed) >= _WORTH_THREADS for feed in feeds.values())
        threads = getattr(settings.devices[0], "threads", None) if is_large else 1
        for stage in stages[:-1]:
            self._steps.evaluate(run, stage.steps, threads)
            if (key := tuple(stage.results)) not in self._executables:
                programs = Specialisations(replace(settings, outputs=key), self.state, self._programs.history)
                self._executables[key] = Executable(programs)
            call, arrays = self._executables[key]._prepare({**feeds, **self._feeds_for(stage)})
            results, _ = call.runner.run(arrays, call.outputs, ())
            for node in stage.results:
                known[node] = self._computed[node] = results[run.path(node)]
        self._steps.evaluate(run, stages[-1].steps, threads)

    def _feeds_for(self, stage: _Stage) -> dict[Node, Any]:
        return {node: self._as_feed(node) for node in stage.reads}

    def _as_feed(self, node: Node) -> Any:
        if not isinstance(node, host_step):
            return self._computed[node]
        result = self._steps[node].result
        return int(result) if isinstance(node, host_size) else self._on_device(node) if node.dims else result

    def _on_device(self, step: Node) -> DeviceArray:
        kept, device = self._steps[step], self.device
        if kept.on_device is None:
            needs_no_copy = kept.result.dtype.kind == "i" and device.is_host
            values = np.ascontiguousarray(kept.result)
            kept.on_device = HostArray(device, values) if needs_no_copy else self.put(values)
        return kept.on_device
