"""Building a graph's sizes into it: numbers for symbolic sizes, and a copy of a loop's body for each trip."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from pmlang.errors import LimitError, MissingValueError, ShapeError, UnsupportedError, advice
from pmlang.ir.dtypes import is_python_number
from pmlang.lang.binding import Binding, descendants, shape_feeds, to_program
from pmlang.lang.expressions import OPERATORS, Operation, func_op, index, index_op, slice_op, var_index
from pmlang.lang.feeds import ArraySpec, as_size, resolve
from pmlang.lang.loops import Variation, after_loop, break_if, loop, loop_end, place_of
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.meaning.loops import is_dependent
from pmlang.lang.node import Node, bottom_up, is_concrete, map_nodes, nodes_in
from pmlang.lang.scope import detached
from pmlang.lang.structure import copy_graph, reachable
from pmlang.lang.template import Template
from pmlang.lang.transformations import Transformation
from pmlang.lang.variables import Writable, parameter, placeholder, write

_HOLDS_SETTINGS = (index, loop, Transformation, index_op, var_index, write)


@contextmanager
def needing_sizes() -> Iterator[None]:
    """Say why a value is needed, if one is missing."""
    try:
        yield
    except MissingValueError as error:
        how = advice("the shapes", "--shape NAME=N")
        message = f"{error.message}: a size depends on it, so give it with {how}"
        raise MissingValueError(message, error.at) from None


def bind_sizes(graph: Node, shapes: Mapping[str, Any]) -> None:
    """Replace every size in a graph by its number, in place."""
    given = {name: value for name, value in shapes.items() if isinstance(graph.nodes.get(name), placeholder)}
    given = {name: _as_described(graph.nodes[name], value) for name, value in given.items()}
    feeds = shape_feeds(graph, {name: value for name, value in given.items() if value is not None})
    sizes = Elaboration(graph, feeds)
    nodes = reachable(graph)
    for node, value in feeds.items():
        if isinstance(node, parameter):
            node.kwargs["default"] = value
        elif isinstance(value, ArraySpec) or np.ndim(value):
            node.set_shape(sizes.fed_shape(node, value), override=True)
    with needing_sizes():
        for node in (node for node in nodes if node._shape or isinstance(node, _HOLDS_SETTINGS)):
            for size in _sizes_of(node, sizes):
                sizes.size(size)
            for operand in [*_index_settings(node), *_bound_settings(node, sizes)]:
                sizes.whole_setting(operand)
    known = {node: sizes.actual(value) for node, value in list(sizes.values.items())}
    for node, value in known.items():
        if isinstance(node, placeholder) and not isinstance(node.latest, write):
            node.kwargs["fixed"] = value
    _substitute(nodes, known, _as_numbers(graph, known))


def _as_described(variable: Node, value: Any) -> Any:
    """A value from `shapes` as a number, an array or a shape, or None if it tells nothing."""
    is_sequence = isinstance(value, tuple | list)
    if isinstance(variable, parameter):
        return None if isinstance(value, tuple) and value in ((), (1,)) else value
    if is_sequence and not all(isinstance(item, int | np.integer) for item in value):
        return np.asarray(value)
    is_length = (
        len(variable.dims) == 1 and not is_concrete(variable.dims) and isinstance(value, int | np.integer)
    )
    return (value,) if is_length else value


def _sizes_of(node: Node, run: Elaboration) -> Iterator[Node]:
    settings = node.kwargs if isinstance(node, index | loop | Transformation) else ()
    sizes = nodes_in([settings, node.args if isinstance(node, index) else (), node._shape])
    return (size for size in sizes if not is_dependent(size, run))


def _bound_settings(node: Node, run: Elaboration) -> Iterator[Node]:
    """The scalars that a loop's or a dependent index's bounds are made from."""
    pending = nodes_in(node.args) if isinstance(node, index | loop) else []
    for part in pending:
        if not is_dependent(part, run):
            yield part
        elif isinstance(part, func_op | Operation):
            pending += nodes_in(part.args)


def _index_settings(node: Node) -> list[Node]:
    """The scalars in index arithmetic or among subscripts, such as a stride."""
    if not isinstance(node, index_op | var_index | write):
        return []
    operands = node.args if isinstance(node, index_op) else node.args[1]
    return [node for node in nodes_in(operands) if not node.domain]


def _as_numbers(graph: Node, known: dict[Node, Any]) -> dict[Node, Any]:
    """The sizes that may replace their nodes as operands, and unnamed arithmetic on them.

    Only Python's numbers may, since NumPy's have a type and a shape.
    """
    numbers = {node: value for node, value in known.items() if is_python_number(value)}
    for node in descendants(graph) if numbers else ():
        if isinstance(node, func_op) and node.is_operator and node not in numbers and not node.is_named:
            operands = map_nodes(lambda size: numbers.get(size, size), node.args)
            if nodes_in(node.args) and all(map(is_python_number, operands)):
                with suppress(ArithmeticError, TypeError, ValueError):  # it fails again if it is ever needed
                    numbers[node] = OPERATORS[node.op_name](*operands)
    return numbers


def _substitute(nodes: list[Node], known: dict[Node, Any], numbers: dict[Node, Any]) -> None:
    def number(node: Node) -> Any:
        return numbers.get(node, node)

    def size(node: Node) -> Any:
        return as_size(known[node], node.name) if node in known else node

    for node in nodes:
        if node._shape:
            node._shape = map_nodes(size, node._shape)
            if any(isinstance(extent, int) and extent < 0 for extent in node._shape):
                raise ShapeError(f"the shape of '{node.name}' comes out as {node._shape}", node.source)
        if known:
            node.args = map_nodes(size if isinstance(node, index) else number, node.args)
            node.kwargs = map_nodes(
                size if isinstance(node, index | loop | Transformation) else number, node.kwargs
            )
        if node._children is not None and not node._children.is_view:
            for name, child in list(node.nodes.items()):
                is_size = child in numbers and not isinstance(child, placeholder)
                if is_size or isinstance(child, index | index_op):
                    del node.nodes[name]


# Lowering takes about a millisecond for each.
MAX_UNROLLED_NODES = 200_000


def straight_program(
    graph: Node,
    outputs: Sequence[Any] | None,
    feeds: Mapping[Any, Any] | None,
    shapes: Mapping[str, Any] | None,
) -> Binding:
    """As `to_program`, with any loops unrolled, for a target that takes none."""
    binding = to_program(graph, outputs, feeds, shapes)
    if not binding.program.loops:
        return binding
    named = {
        graph.nodes.name_of(node) or node.name: value for node, value in resolve(graph, feeds or {}).items()
    }
    copy = copy_graph(graph)
    bind_sizes(copy, {**(shapes or {}), **named})
    with needing_sizes():
        unroll(copy, reachable(copy))
    return to_program(copy, binding.outputs, named, shapes)


def unroll(graph: Node, nodes: Sequence[Node]) -> bool:
    """Change a graph whose sizes are bound, and which reaches `nodes`. Returns whether it had a loop.

    After an exit, each write depends on whether it was taken.
    """
    if has_loop := any(isinstance(node, loop) for node in nodes):
        with detached():
            _Unrolling(graph, nodes).run()
    return has_loop


class _Unrolling:
    def __init__(self, graph: Node, nodes: Sequence[Node]) -> None:
        self._nodes, self._variation, self._sizes = nodes, Variation(), Elaboration(graph, {})
        self._copies: dict[Node, dict[Node, Any]] = {}  # for each open loop, its trip's value of each node
        self._writes: dict[Writable, list[write]] = {}
        self._finals: dict[Node, list[Node]] = {}  # of each outermost loop's end
        self._stops: dict[Node, Node | None] = {}  # and the latest exit before that trip
        self._new: list[Node] = []
        self._home: Node | None = None  # the graph that lists the copies

    def run(self) -> None:
        varying = {node for node in self._nodes if self._variation.of(node)}
        ends = [node for node in self._nodes if isinstance(node, loop_end) and node not in varying]
        results = [node for node in self._nodes if isinstance(node, after_loop) and node not in varying]
        gone = {*varying, *ends, *results}
        made: dict[tuple[Node, Writable], list[write]] = {}
        for end in ends:
            self._writes, self._home = {}, end.graph
            self._finals[end] = self._trips(end)
            made |= {(end, variable): writes for variable, writes in self._writes.items()}
        for node in (node for node in (*self._nodes, *self._new) if node not in gone):
            node.args, node.kwargs = map_nodes(self._after_loops, (node.args, node.kwargs))
            if isinstance(node, Writable) and not gone.isdisjoint(node.writes):
                node.writes = _with_copies(node, made, gone)
                node.kwargs["write_count"] = len(node.writes)
                for version in node.writes:
                    version.kwargs["reads_zeros"] = True
            if isinstance(node, Template):
                node.results = [
                    last for last in map(self._after_loops, node.results) if isinstance(last, write)
                ]
            if node._children is not None and not node._children.is_view:
                for name, child in list(node.nodes.items()):
                    if child in gone:
                        del node.nodes[name]

    def _after_loops(self, node: Node) -> Node:
        while isinstance(node, after_loop) and node.args[0] in self._finals:
            node = self._finals[node.args[0]][node.kwargs["position"]]
        return node

    def _trips(self, end: Node) -> list[Node]:
        """The last version of each carried variable."""
        head, starts, lasts, steps = end.args
        first, last, stride = (self._bound(part, head) for part in (*head.args, head.stride))
        if stride == 0:
            raise UnsupportedError(f"the loop '{head.name}' has a stride of 0", head.source)
        counts = range(first, last + (1 if stride > 0 else -1), stride)
        self._require_room(len(counts) * max(len(steps), 1), head)
        versions = [self._copy(start.args[2]) for start in starts]
        stop = self._stop_before(head)
        for count in counts:
            self._require_room(1, head)
            self._copies[head] = {head: count, **dict(zip(starts, versions))}
            self._stops[head] = stop
            for step in steps:
                copy = self._copy(step)
                stop = copy if isinstance(step, break_if) else stop
            versions = [self._copy(version) for version in lasts]
        self._copies.pop(head, None)
        return versions

    def _stop_before(self, node: Node) -> Node | None:
        """The copy of the latest exit that decides whether a node runs on this trip."""
        place = place_of(node)
        return self._copy(place) if isinstance(place, break_if) else place and self._stops[place]

    def _bound(self, bound: Any, head: Node) -> int:
        bound = self._copy(bound)
        refusal = UnsupportedError(
            f"the bounds of the loop '{head.name}' come from data, so it can't be unrolled", head.source
        )
        try:
            value = self._sizes.size(bound)
        except MissingValueError:
            if any(isinstance(node, parameter) and node.default is None for node in reachable(bound)):
                raise
            raise refusal from None
        if any(
            node.op_name in ("input", "state")
            for node in (reachable(bound) if isinstance(bound, Node) else ())
        ):
            raise refusal
        return value

    def _require_room(self, count: int, node: Node) -> None:
        if len(self._new) + count > MAX_UNROLLED_NODES:
            message = f"unrolling the loops takes more than {MAX_UNROLLED_NODES:,} nodes; use fewer trips"
            raise LimitError(message, node.source)

    def _table(self, node: Node) -> dict[Node, Any] | None:
        """Where a node's copy is kept: with the innermost loop that it varies with, if any."""
        if loops := self._variation.of(node):
            for head, table in reversed(self._copies.items()):
                if head in loops:
                    return table
        return None

    def _found(self, node: Node) -> Any:
        table = self._table(node)
        return node if table is None else table.get(node, node)

    def _copy(self, root: Any) -> Any:
        """What stands for a node on the trips that the open loops are at."""
        if not isinstance(root, Node):
            return root
        for node in bottom_up([root], _parts, self._is_ready):
            self._table(node)[node] = self._made(node)  # type: ignore[index]
        return self._found(root)

    def _is_ready(self, node: Node) -> bool:
        return (table := self._table(node)) is None or node in table

    def _made(self, node: Node) -> Any:
        if isinstance(node, loop_end):
            return self._trips(node)
        if isinstance(node, after_loop):
            return self._found(node.args[0])[node.kwargs["position"]]
        if isinstance(node, Template):
            return self._found(node.results[-1])
        args = map_nodes(self._found, node.args)
        if isinstance(node, func_op) and node.is_operator and all(map(is_python_number, args)):
            return _calculated(node, args)
        copy: Any = node._copy(args=args, kwargs=map_nodes(self._found, node.kwargs))
        copy._name, copy.graph, copy._shape = f"{node.name}@", self._home, map_nodes(self._found, node._shape)
        copy.domain = tuple(copy if index is node else self._found(index) for index in node.domain)
        copy.dependencies = [
            self._found(other) for other in node.dependencies if not isinstance(other, loop | break_if)
        ]
        copy.dependencies += filter(None, [self._stop_before(node)])
        if isinstance(copy, var_index):
            copy.kwargs.pop("held", None)
        if isinstance(copy, write):
            copy.kwargs["reads_zeros"] = True
            self._writes.setdefault(copy.variable, []).append(copy)
        if self._home is not None and not isinstance(copy, break_if):
            self._home.nodes.add(copy)
        self._new.append(copy)
        return copy


def _parts(node: Node) -> list[Node]:
    """What must be copied before a node. An inner loop copies what it needs for itself."""
    if isinstance(node, loop_end):
        return []
    if isinstance(node, after_loop | Template):
        return list(node.results[-1:] if isinstance(node, Template) else node.args[:1])
    others = [other for other in node.dependencies if not isinstance(other, loop | break_if)]
    return [*nodes_in([node.args, node.kwargs, node._shape]), *others]


def _calculated(node: func_op, numbers: Sequence[Any]) -> Any:
    """Arithmetic on a counter, which gives what arrays do where Python would raise."""
    try:
        if node.op_name != "invert" and not isinstance(value := OPERATORS[node.op_name](*numbers), complex):
            return value
    except (ArithmeticError, ValueError):
        pass
    return slice_op(node.op_name, *numbers)


def _with_copies(
    variable: Writable, made: dict[tuple[Node, Writable], list[write]], gone: set[Node]
) -> list[write]:
    """A variable's writes, with those of each loop's trips in the place of the loop's own."""
    writes: list[write] = []
    for version in variable.writes:
        writes += made.pop((version.args[0], variable), []) if isinstance(version, after_loop) else []
        writes += [] if version in gone else [version]
    return writes or [copy for (_, written), copies in made.items() if written is variable for copy in copies]
