"""Compiling a graph that has host steps: they run first, and the rest takes their results as feeds."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.api.executable import MAX_SPECIALISATIONS, Executable
from pmlang.api.feed_values import as_feed, merged
from pmlang.api.kept_steps import KeptSteps
from pmlang.api.profile import Profile
from pmlang.api.reference_target import default_device
from pmlang.api.row_padding import RowPadding
from pmlang.api.specialisation import Loaded
from pmlang.backends.kernel.cache import digest
from pmlang.backends.kernel.device import Device, DeviceArray, Feed, HostArray
from pmlang.backends.kernel.row_blocks import BLOCK, BlockPlan, Repeater, block_count, is_unmarked, primes
from pmlang.errors import LimitError, SubscriptError, UnsupportedError
from pmlang.ir import Program
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array
from pmlang.lang.binding import default_outputs, descendants, shape_feeds
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.feeds import ArraySpec, find, resolve
from pmlang.lang.host_steps import host_size
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.structure import copy_graph
from pmlang.lang.variables import parameter, state
from pmlang.passes.grad import name_in

_REPEATERS = ("pmlang.backends.cpu.repeating", "pmlang.backends.gpu.repeating")
_SMALL_GRAIN = 16
_CHEAP_ROWS = 1 << 16  # room for this many costs a smaller cloud next to nothing

Shape = tuple[int, ...]


class _Capacities:
    """Chooses the padded row counts of a call, each a multiple of its grain, among earlier ones if it can."""

    def __init__(self, grains: Sequence[int], least_blocks: int) -> None:
        self.grains, self._least = grains, [each * (least_blocks if each == BLOCK else 1) for each in grains]
        self.need_kernels = True  # whether new ones mean new kernels
        self._known: list[Shape] = []

    def choose(self, counts: Sequence[int]) -> Shape:
        fitting = [each for each in self._known if all(map(_holds, each, counts))]
        if not self.need_kernels:
            fitting = [each for each in fitting if sum(each) <= 4 * sum(counts) + _CHEAP_ROWS]
        if not fitting:
            spare = 1.5 if self._known else 1.03125
            wanted = [n and max(n * spare, least) for n, least in zip(counts, self._least)]
            fitting = [tuple(map(_rounded, wanted, self.grains))]
            self._known = [*self._known, *fitting][-MAX_SPECIALISATIONS:]
        return min(fitting, key=sum)


def _rounded(rows: float, grain: int) -> int:
    """The next of some capacities that are at most an eighth apart, so that processes share kernels."""
    step = grain << max((int(rows) // grain).bit_length() - 4, 0)
    return ceil_div(int(rows), step) * step


def _holds(capacity: int, count: int) -> bool:
    """With no real row, there is none to repeat."""
    return count <= capacity and (count > 0 or capacity == 0)


def _padded(values: Array, shape: Shape) -> Array:
    """An array whose last entries along each axis are repeated up to `shape`."""
    if values.shape == shape or not values.size:
        return values.reshape(shape)
    return np.pad(values, [(0, new - old) for old, new in zip(values.shape, shape)], mode="edge")


def _corner(values: Array, shape: Shape) -> Array:
    return np.ascontiguousarray(values[tuple(map(slice, shape))])


class _RealRows(DeviceArray):
    """The real part of a padded result. Whatever it is fed to reads it through the host."""

    __slots__ = ("_padded",)

    def __init__(self, padded: DeviceArray, shape: Shape) -> None:
        super().__init__(default_device(), shape, padded.dtype)
        self._padded = padded

    def numpy(self) -> Array:
        return _corner(self._padded.numpy(), self.shape)


class SteppedExecutable(Executable):
    """Keeps each step's result while its operands stay the same, and pads row counts to capacities.

    `needs_exact_rows` is the node, if there is one, for whose sake each number of rows compiles anew.
    """

    def __init__(self, graph: Node, outputs: Sequence[str | Node] | None, *settings: Any) -> None:
        self._original, graph = graph, copy_graph(graph)
        names = default_outputs(graph) if outputs is None else list(map(self._name, outputs))
        self._results = {name: find(graph, name).latest for name in names}
        written = [each.latest for each in descendants(graph) if isinstance(each, state) and each.writes]
        self._roots = [*self._results.values(), *written]
        self._padding = RowPadding(graph, self._roots)
        super().__init__(graph, names, *settings)  # after which the graph must not change
        self.needs_exact_rows = self._padding.obstacle
        runs_spare_blocks = self._tune or _repeater(self._devices[0]) is None
        self._capacities = _Capacities(
            list(map(_grain, self._padding.groups)), 1 if runs_spare_blocks else 12
        )
        self._read = set(self._padding.compiled)
        self._steps = KeptSteps([*self._roots, *self._padding.true_values.values()])
        self._primes = primes(len(self._padding.groups))
        self._plans: dict[Hashable, BlockPlan | None] = {}
        self._works_in_place: dict[str, bool] = {}  # whether a device needs no copy of a table
        self._counts: Sequence[int] = ()  # of each group in the latest call
        self._room: Sequence[int] = ()
        self._fed: Mapping[Node, Any] = {}

    def __call__(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        with self._lock:
            padded, shapes = self._with_steps(feeds, named)
            results = super().__call__(padded)
        return results | {name: _corner(results[name], shape) for name, shape in shapes.items()}

    def launch(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, DeviceArray]:
        with self._lock:
            padded, shapes = self._with_steps(feeds, named)
            results = super().launch(padded)
        return results | {name: _RealRows(results[name], shape) for name, shape in shapes.items()}

    def profile(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> Profile:
        with self._lock:
            return super().profile(self._with_steps(feeds, named)[0])

    def _name(self, key: Any) -> Any:
        """A node of the user's graph is known in the copy by its name."""
        return name_in(self._original, key) if isinstance(key, Node) else key

    def _with_steps(
        self, feeds: Mapping[Any, Any] | None, named: dict[str, Any]
    ) -> tuple[dict[Node, Any], dict[str, Shape]]:
        """The feeds of the compiled part, and the true shapes of the results that will be padded."""
        fed = named if feeds is None else merged(feeds, named)
        given = resolve(self.graph, *({self._name(key): as_feed(value, key)} for key, value in fed.items()))
        declared = shape_feeds(self.graph, self._shapes or {})
        settings = {node: value for node, value in declared.items() if not isinstance(value, ArraySpec)}
        run = Elaboration(self.graph, settings | resolve(self.graph, self.state.held) | given)
        steps = self._steps.evaluate(run, given, getattr(self._devices[0], "threads", None))
        sizes = self._padded_sizes(run, given)
        self._check_tables(run, given)

        def grown(node: Node) -> Shape:
            return tuple(sizes.get(size) or run.size(size) for size in node.dims)

        padded = dict(given)
        for node, value in given.items():
            if not sizes.keys().isdisjoint(nodes_in(node.dims)):
                padded[node] = _padded(np.asarray(value).reshape(run.fed_shape(node, value)), grown(node))
        for step in (each for each in steps if each in self._read):
            padded[step] = self._on_device(step, grown(step)) if step.dims else self._steps.kept[step].result
        padded |= {size: room for size, room in sizes.items() if isinstance(size, host_size | parameter)}
        padded |= {node: run.python(size) for node, size in self._padding.true_values.items()}
        for size, mask in self._padding.masks.items():
            padded[mask] = np.arange(grown(mask)[0]) < run.size(size)
        self._fed = {node: value for node, value in padded.items() if not isinstance(node, state)}
        ragged = {name: node for name, node in self._results.items() if sizes.keys() & nodes_in(node.dims)}
        return padded, {name: run.shape(node) for name, node in ragged.items()}

    def _padded_sizes(self, run: Elaboration, given: Mapping[Node, Any]) -> dict[Node, int]:
        """The capacity of each row count; nothing if this call must have the true ones."""
        groups = self._padding.groups
        counts = [set(map(run.size, group)) for group in groups]
        has_free_shape = any(not node.has_shape and np.size(value) > 1 for node, value in given.items())
        if has_free_shape or any(len(each) > 1 for each in counts):
            self._counts = self._room = ()
        else:
            self._counts = [each.pop() for each in counts]
            self._room = self._capacities.choose(self._counts)
        return {size: capacity for group, capacity in zip(groups, self._room) for size in group}

    def _check_tables(self, run: Elaboration, given: Mapping[Node, Any]) -> None:
        """Kernels know only the room for rows, so a table's rows are compared with the true count here."""
        for (table, size), reader in self._padding.lookups.items():
            if table in given or table in run.values:
                last = (
                    np.max(given[table], initial=-1) if table in given else self._steps.kept[table].greatest
                )
                if last >= run.size(size):
                    message = f"'{table.name}' names row {last} of an array with {run.size(size)} rows"
                    raise SubscriptError(message, reader.source)

    def _in_blocks(self, rows: Sequence[int]) -> dict[int, int]:
        """The blocks that some rows of each group take, by its prime."""
        marked = zip(self._primes, rows, self._capacities.grains)
        return {prime: ceil_div(count, BLOCK) for prime, count, grain in marked if count and grain == BLOCK}

    def _values(self, chosen: Any, given: Mapping[Any, Any]) -> dict[str, Feed]:
        blocks = self._in_blocks(self._counts).items()
        return super()._values(chosen, given) | {
            block_count(p).name: np.array([n], np.int32) for p, n in blocks
        }

    def _load(self, program: Program) -> Loaded:
        """Kernels for one block of rows if the program allows, which then serve every capacity."""
        blocks = self._in_blocks(self._room)
        if blocks and not self._tune and is_unmarked(program, blocks):
            for device in self._devices:
                with suppress(UnsupportedError, LimitError):
                    if plan := self._block_plan(program, blocks, device):
                        self._capacities.need_kernels = False
                        return Loaded(digest(program) + " in blocks", device, plan.runner(blocks))
        return super()._load(program)

    def _block_plan(self, program: Program, marks: Collection[int], device: Device) -> BlockPlan | None:
        if (repeater := _repeater(device)) is None:
            return None
        marked = self._marked(program, marks, self._primes)
        if (key := (digest(marked), device.name)) not in self._plans:
            self._plans[key] = None  # if it is refused
            twin = self._marked(program, marks, primes(2 * len(self._primes))[len(self._primes) :])
            self._plans[key] = BlockPlan(marked, twin, list(marks), repeater)
        return self._plans[key]

    def _marked(self, program: Program, marks: Collection[int], blocks: Sequence[int]) -> Program:
        """The program of the latest call again, with so many blocks for each group that is in `marks`."""
        groups = zip(self._primes, blocks, self._padding.groups)
        sizes = {size: count * BLOCK for prime, count, group in groups if prime in marks for size in group}
        feeds = {node: sizes.get(node, value) for node, value in self._fed.items()}
        for node, value in self._fed.items():
            if sizes.keys() & nodes_in(node.dims):
                feeds[node] = ArraySpec(tuple(map(sizes.get, node.dims, value.shape)), value.dtype)
        marked = self._bind(feeds, None).program
        roles = {tensor.name: role for tensor, role in program.inputs.items()}
        return replace(marked, inputs={tensor: roles[tensor.name] for tensor in marked.inputs})

    def _on_device(self, step: Node, shape: Shape) -> DeviceArray:
        kept = self._steps.kept[step]
        if kept.on_device is None or kept.on_device.shape != shape:
            values, device = _padded(kept.result, shape), self.device
            if device.name not in self._works_in_place:
                self._works_in_place[device.name] = isinstance(device.put(np.zeros(1, np.int32)), HostArray)
            is_ours = values.dtype.kind == "i" and self._works_in_place[device.name]
            kept.on_device = HostArray(device, values) if is_ours else self.put(values)
        return kept.on_device


def _grain(group: Sequence[Node]) -> int:
    return _SMALL_GRAIN if any(each.kwargs.get("is_small") for each in group) else BLOCK


def _repeater(device: Device) -> Repeater | None:
    """A target that can repeat its kernels has a module `repeating` beside its device."""
    name = f"{type(device).__module__.rpartition('.')[0]}.repeating"
    return importlib.import_module(name).Repeater(device) if name in _REPEATERS else None
