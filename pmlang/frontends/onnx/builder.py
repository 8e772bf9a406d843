"""The graph that an import is building: its names, its variables and its constants."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.frontends.onnx.limits import MAX_EVALUATED, MAX_LENGTH, MAX_NODES, Budget, require_at_most
from pmlang.frontends.onnx.reading import MissingDataError, read_tensor, stored_dtype
from pmlang.frontends.onnx.values import Origin, Value, ValueNeededError
from pmlang.ir.dtypes import FLOAT32, FLOAT64, Array, DType
from pmlang.lang import Node, Template
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.node import Size, is_concrete, map_nodes, nodes_in
from pmlang.lang.scope import detached, listed

_CHILDREN_PER_NODE = 16  # in the template of an ordinary operator; one that unrolls counts as several
_STATEMENT_COST = 1024  # operations that take about as long as starting a statement


def with_known_rank(variable: Node) -> Node:
    """Marks a variable without axes as a scalar, and not as one whose shape is unknown."""
    variable.set_shape(variable.dims)
    return variable


class Builder:
    """Translators run unlisted, so that their size arithmetic isn't among the graph's children."""

    def __init__(self, graph: Node, path: Path | None, reserved: Iterable[str]) -> None:
        self.graph, self.path = graph, path
        self.size_feeds: frozenset[str] = frozenset()  # the inputs whose values decide a size
        self.free_dimensions: dict[Node, str] = {}  # each parameter, and its name in the model
        self.transposable: set[str] = set()  # weights that one Gemm may store its own way
        self.shares_weights = False  # whether an Identity of a weight is that weight's own state
        self.expanded = Budget(MAX_NODES, "functions, loops and recurrent layers expand the model's nodes")
        self._evaluated = Budget(MAX_EVALUATED, "computing settings at import takes the number of operations")
        self._reserved = set(reserved)
        self._uses: dict[str, int] = {}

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

    def initializer(self, tensor: Any, name: str, is_wanted: bool = True) -> Value:
        value = Value(name, stored_dtype(tensor), tuple(tensor.dims), stored_type=tensor.data_type)
        if not is_wanted:
            value.unavailable = "the model was imported with load_weights=False"
            return value
        try:
            value.known = read_tensor(tensor, self.path)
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
            with listed():
                value.node = self._variable(value)
        return value.node

    def _variable(self, value: Value) -> Node:
        if value.items is not None:
            raise UnsupportedError(f"'{value.name}' is a sequence, and a graph holds only tensors")
        name, known = self._available(value.name), value.known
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
        with listed():
            # A fed size is an int64 array element, which would widen the floats that it divides.
            outs = [
                pm.output(self._available(result), dtype=dtype if self.size_feeds else _declared(dtype, read))
                for result, dtype in results
            ]
            added = template(*operands, *outs, name=self.fresh(name) if name else None, **settings)
        self.expanded.spend(len(added.nodes) // _CHILDREN_PER_NODE)
        is_sized = uses_sizes or any(load.is_sized for load in read)
        feeds = frozenset().union(*(load.feeds for load in read), self.size_feeds if uses_sizes else ())
        return [
            Value(out.name, dtype, out.dims, out, origin, feeds=feeds, is_sized=is_sized)
            for out, (_, dtype) in zip(outs, results)
        ]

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
        with detached():  # to start from the graph itself would take a look at each of its nodes
            run = Elaboration(Node(name="settings"), {})
        tensor = run.builder.tensor_of(run.term(self.node(value).latest))
        statements = run.builder.program(self.graph.name, {value.name: tensor}).statements
        self._evaluated.spend(sum(statement.points + _STATEMENT_COST for statement in statements))
        return np.asarray(run.evaluate([tensor])[0], value.dtype).reshape(value.dims)

    def sizes(self, value: Value, what: str) -> list[Size]:
        """The elements of a scalar or a vector, as numbers or as nodes that give them once fed."""
        _require_short(value, what)
        if value.known is not None or value.is_constant:
            return (self.array(value, what) if value.known is None else value.known).ravel().tolist()
        if value.rank > 1 or not is_concrete(value.dims):
            raise self.needed_error(f"the length of {what}", self.size_feeds, value.dims)
        self.size_feeds |= value.feeds
        node = self.node(value)
        return [pm.var_index(node, [k]) for k in range(value.dims[0])] if value.dims else [node.latest]


def _require_short(value: Value, what: str) -> None:
    if is_concrete(value.dims):
        require_at_most(math.prod(value.dims), MAX_LENGTH, f"the length of {what}")


def _declared(dtype: DType, operands: Sequence[Value]) -> DType | None:
    """A result's declared type. Where formulas keep the operands' type anyway, it needs no cast."""
    follows = dtype in (FLOAT32, FLOAT64) and operands and all(operand.dtype == dtype for operand in operands)
    return None if follows else dtype
