"""The graph that an import is building: its names, its variables and its constants."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import FileFormatError, PmlangError, UnsupportedError
from pmlang.frontends.onnx.reading import MissingDataError, lacks_data, read_tensor, stored_dtype
from pmlang.frontends.onnx.values import (
    MAX_EVALUATED,
    MAX_LENGTH,
    MAX_NODES,
    Budget,
    Origin,
    Value,
    ValueNeededError,
    derived,
    require_at_most,
)
from pmlang.ir.counting import executions
from pmlang.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, DType
from pmlang.lang import Node, Template
from pmlang.lang.host import host_size
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.node import Size, is_concrete, map_nodes, nodes_in
from pmlang.lang.scope import SCOPE, detached, listed, unlisted
from pmlang.ops.indexing import as_count

_CHILDREN_PER_NODE = 16  # in the template of an ordinary operator; one that unrolls counts as several
Variable = TypeVar("Variable", bound=Node)

SIZES = ""  # among the names of inputs, it stands for their dimensions
UINT32 = np.dtype("uint32")
_GOLDEN = 0x9E3779B1  # a prime near 2 ** 32 over the golden ratio, which spreads nearby keys apart
_STATEMENT_COST = 1024  # operations that take about as long as starting a statement


def with_known_rank(variable: Variable) -> Variable:
    """Marks a variable without axes as a scalar, and not as one whose shape is unknown."""
    variable.set_shape(variable.dims)
    return variable


class Builder:
    """Translators run unlisted, so that their size arithmetic isn't among the graph's children."""

    def __init__(self, graph: Node, path: Path | None, reserved: Iterable[str]) -> None:
        self.graph, self.path = graph, path
        self.size_feeds: frozenset[str] = frozenset()  # the inputs whose values decide a size
        self.settings: set[str] = set()  # the inputs that are short enough to compile for each value
        self.offered: frozenset[str] = frozenset()  # those to build in if they decide a branch
        self.declared: dict[str, Any] = {}  # the shapes that the file gives for its values
        self.draws = 0  # the random operators so far
        self.free_dimensions: dict[Node, str] = {}  # each parameter, and its name in the model
        self.transposable: set[str] = set()  # weights that one Gemm may store its own way
        self.shares_weights = False  # whether an Identity of a weight is that weight's own state
        self.expanded = Budget(MAX_NODES, "functions, loops and recurrent layers expand the model's nodes")
        self._evaluated = Budget(MAX_EVALUATED, "computing settings at import takes the number of operations")
        self._reserved = set(reserved)
        self._uses: dict[str, int] = {}
        self._placed: list[Value] = []  # those that were given a variable when it was asked for
        self._counters: list[Node] = []  # of the open loops
        self._calls = Value(self.fresh("random_calls"), UINT32, ())

    def fresh(self, name: str) -> str:
        """A name that no value of the model has, or will have."""
        stem = name
        while name in self._reserved or name in self.graph.nodes:
            self._uses[stem] = self._uses.get(stem, 0) + 1
            name = f"{stem}_{self._uses[stem]}"
        self._reserved.add(name)
        return name

    def _available(self, name: str) -> str:
        holder = self.graph.nodes.get(name)
        return self.fresh(name) if holder is not None and holder.is_named else name

    def initializer(self, tensor: Any, name: str, is_wanted: bool = True, data: Array | None = None) -> Value:
        value = Value(name, stored_dtype(tensor), tuple(tensor.dims), stored_type=tensor.data_type)
        if not is_wanted:
            value.unavailable = "the model was imported with load_weights=False"
            return value
        if data is None and lacks_data(tensor):
            value.unavailable = f"the file has no data for '{name}'"
            return value
        try:
            value.known = read_tensor(tensor, self.path, data)
        except MissingDataError as error:
            value.unavailable = error.message
        return value

    def constant(self, name: str, elements: Any, dtype: DType | None = None) -> Value:
        """A value of known elements: numbers, or symbolic sizes too."""
        array = np.asarray(elements)
        dtype = dtype or array.dtype
        if array.dtype == object and any(isinstance(element, Node) for element in array.flat):
            return Value(name, dtype, array.shape, known=array, feeds=self.size_feeds, is_sized=True)
        return Value(name, dtype, array.shape, known=array.astype(dtype, copy=False))

    def node(self, value: Value) -> Node:
        """The variable that holds a value, made when it is first asked for."""
        if value.node is None:
            with self._outside_loops(), listed():
                value.node = self._variable(value)
            self._placed.append(value)
        return value.node

    @contextmanager
    def _outside_loops(self) -> Iterator[None]:
        with detached(), self.graph:
            yield

    @contextmanager
    def looping(self, last: Size) -> Iterator[Value]:
        """A loop of the graph, and the number of its trip."""
        with listed(), pm.loop(0, last) as counter, unlisted():
            self._counters.append(counter)
            try:
                yield derived(counter, INT64, [])
            finally:
                self._counters.pop()

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """If the block raises an error, the graph is left as it was."""
        children, placed, size_feeds = len(self.graph.nodes), len(self._placed), self.size_feeds
        try:
            yield
        except PmlangError:
            for name in list(self.graph.nodes)[children:]:
                del self.graph.nodes[name]
            for value in self._placed[placed:]:
                value.node = None
            self.size_feeds = size_feeds
            raise

    def is_data(self, value: Value) -> bool:
        """Whether it takes too many values to compile for each."""
        return value.varies or not value.data <= self.settings

    def random_key(self, seed: float | None) -> tuple[Value, Value]:
        """A seed and a stream that differ for each operator, trip and call."""
        self.draws += 1
        key: Any = zlib.crc32(repr((seed, self.draws)).encode())
        for counter in self._counters:
            key = pm.cast(UINT32, key) * _GOLDEN + pm.cast(UINT32, counter)
        self._calls.feeds = self._calls.data = frozenset([self._calls.name])
        mixed = derived(key, UINT32, []) if self._counters else self.constant(self.fresh("seed"), key, UINT32)
        return mixed, self._calls

    def count_call(self) -> None:
        if isinstance(calls := self._calls.node, pm.state):
            with listed():
                calls.write(calls + 1)

    def _variable(self, value: Value) -> Node:
        if value.items is not None:
            raise UnsupportedError(f"'{value.name}' is a sequence, and a graph holds only tensors")
        name, known = self._available(value.name), value.known
        if value is self._calls:
            return with_known_rank(pm.state(name, init_value=np.uint32(0), dtype=UINT32))
        if known is None:
            return pm.state(name, shape=value.dims, dtype=value.dtype, unavailable=value.unavailable)
        if value.is_initializer and value.dims:
            return pm.state(name, init_value=known, dtype=value.dtype)
        if value.is_initializer:
            return with_known_rank(pm.parameter(name, default=known[()], dtype=value.dtype))
        if known.dtype != object:
            return pm.variable(known, name)
        out = pm.output(name, dtype=value.dtype)
        if known.ndim < 2:
            ops.tensor_of(out, tuple(known) if known.ndim else known[()])
        else:
            flat = pm.output(self.fresh(name), dtype=value.dtype)
            ops.tensor_of(flat, tuple(known.flat))
            ops.tensor_reshape(flat, out, known.shape)
        return out

    def call(
        self,
        template: type[Template],
        operands: Sequence[Any],
        results: Sequence[tuple[str, DType]],
        settings: dict[str, Any],
        name: str = "",
    ) -> list[Value]:
        """Add a template, with a new output for each (name, type) in `results`."""
        read: list[Value] = []

        def as_node(value: Value) -> Node:
            read.append(value)
            return self.node(value)

        origin = Origin(template, operands, settings)
        uses_sizes = bool(nodes_in([operands, settings]))
        operands, settings = map_nodes(as_node, (operands, settings), Value)
        is_outside = self._counters and not any(operand.data or operand.varies for operand in read)
        with self._outside_loops() if is_outside else nullcontext(), listed():
            kind = pm.temp if SCOPE.loops else pm.output  # an output would be carried from trip to trip
            # A fed size is an int64 array element, which would widen the floats that it divides.
            outs = [
                kind(self._available(result), dtype=dtype if self.size_feeds else _declared(dtype, read))
                for result, dtype in results
            ]
            added = template(*operands, *outs, name=self.fresh(name) if name else None, **settings)
            values = [derived(out, dtype, read) for out, (_, dtype) in zip(outs, results)]
        self.expanded.spend(len(added.nodes) // _CHILDREN_PER_NODE)
        for value in values:
            value.origin, value.is_sized = origin, value.is_sized or uses_sizes
            value.feeds |= self.size_feeds if uses_sizes else frozenset()
        return values

    def count_rows(self, value: Value) -> None:
        """Take note of a result of host steps, whose sizes are numbers only if it is constant."""
        if value.varies:
            raise self.needed_error("the size of its result", value.feeds, [])
        if value.is_constant:
            value.dims = self._settings_run().shape(self.node(value))
            self.node(value).set_shape(value.dims)
        self.size_feeds |= value.feeds

    def _settings_run(self) -> Elaboration:
        with detached():  # to start from the graph itself would take a look at each of its nodes
            return Elaboration(Node(name="settings"), {})

    def needed_error(self, what: str, feeds: Iterable[str], sizes: Any) -> ValueNeededError:
        """The error that names the dimensions behind `sizes`, or every free one if none shows there."""
        pending, seen = list(nodes_in(sizes)), set()
        while pending:
            if (size := pending.pop()) not in seen:
                seen.add(size)
                pending += nodes_in(size.args)
        names = [name for parameter, name in self.free_dimensions.items() if parameter in seen]
        return ValueNeededError(what, feeds, names or list(self.free_dimensions.values()))

    def array(self, value: Value, what: str) -> Array:
        """The elements of a value that can't wait until the graph is called."""
        if not value.is_constant:
            raise self.needed_error(what, value.feeds, [] if value.known is None else list(value.known.flat))
        if value.unavailable:
            raise FileFormatError(f"{what} is the tensor '{value.name}', but {value.unavailable}")
        _require_short(value, what)
        if value.known is not None:
            return value.known
        run = self._settings_run()
        tensor = run.builder.tensor_of(run.term(self.node(value).latest))
        for statement, loops in executions(run.builder.program(self.graph.name, {value.name: tensor}).steps):
            trips = math.prod(loop.counter.extent for loop in loops)
            self._evaluated.spend(trips * (statement.points + _STATEMENT_COST))
        return np.asarray(run.evaluate([tensor])[0], value.dtype).reshape(value.dims)

    def settled(self, value: Value) -> Value:
        """A short constant as its elements, so that what follows from it isn't computed from the start."""
        is_short = value.items is None and is_concrete(value.dims) and math.prod(value.dims) <= MAX_LENGTH
        if value.known is not None or value.unavailable or not (value.is_constant and is_short):
            return value
        return self.constant(self.fresh(value.name), self.array(value, "a carried value"))

    def sizes(self, value: Value, what: str, is_counted: bool = False) -> list[Size]:
        """The elements of a scalar or a vector, as numbers or as nodes that give them once fed.

        The graph is compiled for each value of the inputs behind them, unless a host step counts them. One
        does if they come from data, or if they come from any input and `is_counted`.
        """
        _require_short(value, what)
        if value.known is not None or value.is_constant:
            return (self.array(value, what) if value.known is None else value.known).ravel().tolist()
        if value.varies:
            raise self.needed_error(what, value.feeds, [])
        if not is_concrete(value.dims) or (value.rank > 1 and math.prod(value.dims) != 1):
            raise self.needed_error(f"the length of {what}", self.size_feeds, value.dims)
        self.size_feeds |= value.feeds
        node, places = self.node(value), list(np.ndindex(*value.dims))
        if value.dtype.kind in "biu" and (self.is_data(value) or (is_counted and value.data)):
            with listed():
                return [host_size(as_count, node, position) for position in range(len(places))]
        return [pm.var_index(node, list(place)) if place else node.latest for place in places]


def _require_short(value: Value, what: str) -> None:
    if is_concrete(value.dims):
        require_at_most(math.prod(value.dims), MAX_LENGTH, f"the length of {what}")


def _declared(dtype: DType, operands: Sequence[Value]) -> DType | None:
    """A result's declared type. Where formulas keep the operands' type anyway, it needs no cast."""
    follows = dtype in (FLOAT32, FLOAT64) and operands and all(operand.dtype == dtype for operand in operands)
    return None if follows else dtype
