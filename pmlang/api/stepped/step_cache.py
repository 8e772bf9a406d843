"""Running a graph's host steps: only those whose operands have changed, and large ones side by side."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from pmlang.api.stepped.dependencies import in_order
from pmlang.backends.planning.device import DeviceArray
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.host_steps import host_step
from pmlang.lang.node import Node, nodes_in

_WORTH_THREADS = 1 << 16  # elements in a feed

# For each step, those that it needs.
Needs = dict[host_step, list[host_step]]


@dataclass
class StepResult:
    """A step's last result, what it was made from, and its padded copy on the device."""

    operands: list[Any]
    result: Any
    on_device: DeviceArray | None = None

    @cached_property
    def greatest(self) -> int:
        return int(np.max(self.result, initial=-1))


def _is_same(a: Any, b: Any) -> bool:
    if a is b or not isinstance(a, np.ndarray | np.generic | int | float):
        return a is b
    return np.asarray(a).dtype == np.asarray(b).dtype and np.array_equal(a, b)


def _steps_for(nodes: Sequence[Node], cut: Collection[Node], fed: Collection[Node]) -> list[host_step]:
    """The unfed steps that some nodes need, looking no further than `cut`."""
    return [index for index in in_order(nodes, cut) if isinstance(index, host_step) and index not in fed]


class StepCache:
    """The steps that some nodes need, with their latest results."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self._kept: dict[Node, StepResult] = {}
        self._roots = roots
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
                self._kept[step] = StepResult(operands, step.apply(run.python(step.args)))
            run.values[step] = self._kept[step].result
        return list(needs)

    def _changed_operands(self, step: Node, run: Elaboration) -> list[Any] | None:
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
                        started[pool.submit(step.apply, run.python(step.args))] = step, operands
                for future in () if ready else wait(started, return_when=FIRST_COMPLETED).done:
                    step, operands = started.pop(future)
                    self._kept[step] = StepResult(operands, future.result())
                    finish(step)
