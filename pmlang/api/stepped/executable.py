"""An executable whose calls run the host steps first, and pad the rows that they feed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pmlang.api.executable import Executable
from pmlang.api.feed_values import as_feed, merged
from pmlang.api.profile import Profile
from pmlang.api.specialisation import Loaded, Specialisation
from pmlang.api.stepped.blocks import BlockCompiler
from pmlang.api.stepped.capacities import Capacities, CroppedArray, Shape, cropped, padded
from pmlang.api.stepped.padding import RowPadding
from pmlang.api.stepped.step_cache import StepCache
from pmlang.backends.planning.device import DeviceArray, Feed, HostArray
from pmlang.backends.planning.dynamic_rows import BlockDevice
from pmlang.errors import SubscriptError
from pmlang.ir import Program
from pmlang.ir.dtypes import Array
from pmlang.lang.binding import default_outputs, descendants, shape_feeds
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.feeds import ArraySpec, find, resolve
from pmlang.lang.host_steps import host_size
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.structure import copy_graph
from pmlang.lang.variables import parameter, state
from pmlang.passes.grad import name_in


class _Call(NamedTuple):
    """What the host has worked out for one call. If it isn't padded, it has no `counts` and no `room`."""

    feeds: dict[Node, Any]  # of the compiled part
    counts: Sequence[int]  # of each group's real rows
    room: Sequence[int]
    true_shapes: dict[str, Shape]  # of the results that come out padded


class SteppedExecutable(Executable):
    """Keeps each step's result while its operands stay the same, and pads row counts to capacities.

    `needs_exact_rows` is the node, if there is one, for whose sake each number of rows compiles anew.
    """

    def __init__(self, graph: Node, outputs: Sequence[str | Node] | None, *settings: Any) -> None:
        self._original, graph = graph, copy_graph(graph)
        names = default_outputs(graph) if outputs is None else list(map(self._name, outputs))
        self._results = {name: find(graph, name).latest for name in names}
        written = [node.latest for node in descendants(graph) if isinstance(node, state) and node.writes]
        roots = [*self._results.values(), *written]
        self._padding = padding = RowPadding(graph, roots)
        super().__init__(graph, names, *settings)  # after which the graph must not change
        self.needs_exact_rows = padding.obstacle
        self._compiled = set(padding.compiled)
        self._steps = StepCache([*roots, *padding.true_values])
        self._capacities = Capacities(
            padding.groups, not self._tune and isinstance(self._devices[0], BlockDevice)
        )
        self._blocks = BlockCompiler(padding.groups, self._capacities.grains)
        self._shares_memory: dict[str, bool] = {}  # whether a device needs no copy of a table
        self._call = _Call({}, (), (), {})

    def __call__(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        with self.state.lock:
            call = self._begin(feeds, named)
            results = super().__call__(call.feeds)
        return results | {name: cropped(results[name], shape) for name, shape in call.true_shapes.items()}

    def launch(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, DeviceArray]:
        with self.state.lock:
            call = self._begin(feeds, named)
            results = super().launch(call.feeds)
        return results | {
            name: CroppedArray(results[name], shape) for name, shape in call.true_shapes.items()
        }

    def profile(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> Profile:
        with self.state.lock:
            return super().profile(self._begin(feeds, named).feeds)

    def _name(self, key: Any) -> Any:
        """A node of the user's graph is known in the copy by its name."""
        return name_in(self._original, key) if isinstance(key, Node) else key

    def _begin(self, feeds: Mapping[Any, Any] | None, named: dict[str, Any]) -> _Call:
        """Run the steps on the real rows, and choose the room for those."""
        fed = named if feeds is None else merged(feeds, named)
        given = resolve(self.graph, *({self._name(key): as_feed(value, key)} for key, value in fed.items()))
        declared = shape_feeds(self.graph, self._shapes)
        settings = {node: value for node, value in declared.items() if not isinstance(value, ArraySpec)}
        run = Elaboration(self.graph, settings | resolve(self.graph, self.state.held) | given)
        steps = self._steps.evaluate(run, given, getattr(self._devices[0], "threads", None))
        self._check_tables(run, given)
        counts = self._row_counts(run, given)
        room = self._capacities.choose(counts) if counts else ()
        sizes = {size: capacity for group, capacity in zip(self._padding.groups, room) for size in group}
        ragged = {
            name: run.shape(node)
            for name, node in self._results.items()
            if sizes.keys() & nodes_in(node.dims)
        }
        self._call = _Call(self._padded_feeds(run, given, steps, sizes), counts, room, ragged)
        return self._call

    def _row_counts(self, run: Elaboration, given: Mapping[Node, Any]) -> list[int]:
        """The real rows of each group; nothing if this call can't be padded."""
        counts = [set(map(run.size, group)) for group in self._padding.groups]
        has_free_shape = any(not node.has_shape and np.size(value) > 1 for node, value in given.items())
        return [] if has_free_shape or any(len(count) > 1 for count in counts) else [n for (n,) in counts]

    def _padded_feeds(
        self, run: Elaboration, given: Mapping[Node, Any], steps: Sequence[Node], sizes: Mapping[Node, int]
    ) -> dict[Node, Any]:
        def grown(node: Node) -> Shape:
            return tuple(sizes.get(size) or run.size(size) for size in node.dims)

        feeds = dict(given)
        for node, value in given.items():
            if sizes.keys() & nodes_in(node.dims):
                feeds[node] = padded(np.asarray(value).reshape(run.fed_shape(node, value)), grown(node))
        for step in filter(self._compiled.__contains__, steps):
            feeds[step] = self._on_device(step, grown(step)) if step.dims else self._steps[step].result
        feeds |= {size: room for size, room in sizes.items() if isinstance(size, host_size | parameter)}
        feeds |= {node: run.python(node) for node in self._padding.true_values}
        for size, mask in self._padding.masks.items():
            feeds[mask] = np.arange(grown(mask)[0]) < run.size(size)
        return feeds

    def _check_tables(self, run: Elaboration, given: Mapping[Node, Any]) -> None:
        """A padded program knows only the room for rows, so tables are compared with the true counts here."""
        for (table, size), reader in self._padding.lookups.items():
            if table in given or table in run.values:
                last = np.max(given[table], initial=-1) if table in given else self._steps[table].greatest
                if last >= run.size(size):
                    message = f"'{table.name}' names row {last} of an array with {run.size(size)} rows"
                    raise SubscriptError(message, reader.source)

    def _on_device(self, step: Node, shape: Shape) -> DeviceArray:
        kept = self._steps[step]
        if kept.on_device is None or kept.on_device.shape != shape:
            values, device = padded(kept.result, shape), self.device
            if device.name not in self._shares_memory:
                self._shares_memory[device.name] = isinstance(device.put(np.zeros(1, np.int32)), HostArray)
            needs_no_copy = values.dtype.kind == "i" and self._shares_memory[device.name]
            kept.on_device = HostArray(device, values) if needs_no_copy else self.put(values)
        return kept.on_device

    def _values(self, chosen: Specialisation, given: Mapping[Any, Any]) -> dict[str, Feed]:
        return {**super()._values(chosen, given), **self._blocks.count_feeds(self._call.counts)}

    def _load(self, program: Program) -> Loaded:
        if not self._tune:
            feeds = {node: value for node, value in self._call.feeds.items() if not isinstance(node, state)}
            if loaded := self._blocks.load(program, feeds, self._call.room, self._program_for, self._devices):
                self._capacities.need_kernels = False
                return loaded
        return super()._load(program)

    def _program_for(self, feeds: Mapping[Node, Any]) -> Program:
        return self._bind(feeds, None).program
