"""Which of an executable's sizes are open, and which calls a program with open sizes serves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmlang.api.state import content_of, type_of
from pmlang.backends.planning.device import DeviceArray
from pmlang.errors import GraphError
from pmlang.ir import Role
from pmlang.ir.sizes import OpenSize, SizeScope, current_shape, is_at_most, least, most
from pmlang.lang.binding import Binding
from pmlang.lang.feeds import find, infer_sizes
from pmlang.lang.meaning.elaboration import SizeSource
from pmlang.lang.node import Node
from pmlang.lang.variables import input, parameter, placeholder, state

# Schedules are chosen for this size, which most tiles divide, times a power of `_RUNG`. They serve any size
# up to `_REACH` times that.
_LEAST_HINT = 192
_RUNG, _REACH = 6, 3
# The rows of a sparse tensor differ widely from level to level and from call to call.
_ROWS_HINT, _MOST_ROWS = 1536, 1 << 24
_FEWEST = 2  # axes of sizes 0 and 1 compile to simpler kernels

Sizes = dict[SizeSource, int]
Sources = dict[SizeSource, OpenSize]


class SizeHistory:
    """A size is open once it has had two values, or if it is `dynamic`."""

    def __init__(self, graph: Node, dynamic: Collection[Any]) -> None:
        self._settings: set[Node] = set()  # the parameters that have been built in as sizes
        self._first: Sizes = {}
        self._hints: Sizes = {}
        self._open: set[SizeSource] = set()
        self._fixed: set[SizeSource] = set()  # those whose value a back end has needed
        self.built_in: dict[SizeSource, None] = {}  # those too, and any whose value the graph has needed
        self._row_counts: set[SizeSource] = set()
        for key in dynamic:
            if not isinstance(node := find(graph, key), placeholder) or isinstance(node, input | state):
                raise GraphError(f"dynamic names sizes, which are parameters, and '{node.name}' isn't one")
            self._open.add(node)
            self._settings.add(node)

    def add_row_counts(self, counts: Iterable[Node]) -> None:
        for count in counts:
            self._settings.add(count)
            self._open.add(count)
            self._row_counts.add(count)

    def sizes_in(self, feeds: Mapping[Node, Any]) -> Sizes:
        sizes: Sizes = {**infer_sizes(feeds)}  # type: ignore[dict-item]
        for node, value in feeds.items():
            if node in self._settings and type(value) is int:
                sizes[node] = value
            elif isinstance(value, np.ndarray | DeviceArray) and not node.has_shape:
                sizes |= {(node, axis): size for axis, size in enumerate(value.shape)}
        return sizes

    def note_settings(self, feeds: Mapping[Node, Any], static: Collection[Node]) -> None:
        for node in static:
            if isinstance(node, parameter) and node.dtype is None and type(feeds.get(node)) is int:
                self._settings.add(node)
                self._first.setdefault(node, feeds[node])

    def to_open(self, sizes: Sizes) -> list[SizeSource]:
        self._open.update(
            source for source, size in sizes.items() if self._first.setdefault(source, size) != size
        )
        return [
            source for source, size in sizes.items() if source in self._open - self._fixed and size >= _FEWEST
        ]

    def bind(self, sizes: Sizes, bind: Callable[[Sources], Binding]) -> tuple[Binding, Sources] | None:
        """With as few open sizes as the graph allows: it may need one's value, or two to be equal."""
        groups = [[source] for source in self.to_open(sizes)]
        while groups:
            scope = SizeScope()
            variables = [self._variable(scope, group, sizes[group[0]]) for group in groups]
            sources = {source: size for group, size in zip(groups, variables) for source in group}
            binding = bind(sources)
            for tensor, role in binding.program.inputs.items():
                if role is Role.WEIGHT and tensor.name in binding.defaults:
                    tuple(map(int, tensor.shape))  # it is packed ahead
            joined: dict[OpenSize, list[SizeSource]] = {}
            for group, size in zip(groups, variables):
                if least(size) == most(size):
                    self.built_in |= dict.fromkeys(group)
                else:
                    equal = (other for other in joined if is_at_most(size, other) and is_at_most(other, size))
                    joined.setdefault(next(equal, size), []).extend(group)
            if len(joined) == len(groups):
                return binding, sources
            groups = list(joined.values())
        return None

    def _variable(self, scope: SizeScope, group: list[SizeSource], value: int) -> OpenSize:
        """Hints only grow, so sizes that wander settle on one program."""
        source = group[0]
        hint = self._hints.get(source, _LEAST_HINT)
        while value > _REACH * hint:
            hint *= _RUNG
        self._hints[source] = hint
        name = source.name if isinstance(source, Node) else f"{source[0].name}.shape[{source[1]}]"
        if not self._row_counts.isdisjoint(group):
            return scope.variable(name, value, max(hint, _ROWS_HINT), _FEWEST, max(_REACH * hint, _MOST_ROWS))
        return scope.variable(name, value, hint, _FEWEST, _REACH * hint)

    def give_up(self, sources: Collection[SizeSource]) -> None:
        self._fixed.update(sources)
        self.built_in |= dict.fromkeys(sources)


@dataclass
class OpenCalls:
    """The calls that differ from one only in its open sizes."""

    sources: Sources
    static: Collection[Node]
    shapes: Mapping[Node, tuple[int, ...]]  # of the arrays that are fed
    form: Hashable = None

    @staticmethod
    def like(
        feeds: Mapping[Node, Any], sizes: Sizes, sources: Sources, binding: Binding, graph: Node
    ) -> OpenCalls:
        inputs = (tensor for tensor in binding.program.inputs if tensor.name not in binding.sizes)
        shapes = {
            node: tensor.shape
            for tensor in inputs
            if (node := find(graph, tensor.name)) in feeds and tensor.size != 1
        }
        calls = OpenCalls(sources, {find(graph, name) for name in binding.static}, shapes)
        calls.form = calls._form_of(feeds, sizes)
        return calls

    @property
    def scope(self) -> SizeScope:
        return next(iter(self.sources.values())).scope

    def _form_of(self, feeds: Mapping[Node, Any], sizes: Sizes) -> Hashable:
        def form(node: Node, value: Any) -> Hashable:
            is_array = isinstance(value, np.ndarray | DeviceArray)
            is_sized = is_array and (not node.has_shape or any(isinstance(size, Node) for size in node.dims))
            is_fixed = node in self.static and node not in self.sources
            return (value.ndim, value.dtype) if is_sized else type_of(value), is_fixed and content_of(value)

        closed = frozenset(item for item in sizes.items() if item[0] not in self.sources)
        return frozenset((node, form(node, value)) for node, value in feeds.items()), closed

    def values_for(self, feeds: Mapping[Node, Any], sizes: Sizes) -> tuple[int, ...] | None:
        """Those of the scope's variables, if this is such a call and the guards hold."""
        if not sizes.keys() >= self.sources.keys() or self._form_of(feeds, sizes) != self.form:
            return None
        values = {size: sizes[source] for source, size in self.sources.items()}
        ordered = tuple(values[size] for size in self.scope.variables)
        fits = (
            all(values[size] == sizes[source] for source, size in self.sources.items())
            and self.scope.admits(ordered)
            and all(np.shape(feeds[node]) == current_shape(shape) for node, shape in self.shapes.items())
        )
        return ordered if fits else None
