"""Sparse tensors as a graph holds them: a support, which host steps work out, and a matrix of features."""

from __future__ import annotations

import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError, ShapeError
from pmlang.lang.host import host_size, host_step
from pmlang.lang.node import Node, Shape, Size, map_nodes, nodes_in
from pmlang.lang.printer import mention
from pmlang.lang.scope import SCOPE, user_source
from pmlang.lang.sizes import as_tuple, same_size
from pmlang.lang.structure import canonical_text
from pmlang.lang.variables import placeholder
from pmlang.ops.defining import Operand, as_node, assign, require_rank, result_indices
from pmlang.ops.sparse import coordinates
from pmlang.ops.sparse.coordinates import Geometry, Triple, as_triple

Function = TypeVar("Function", bound=Callable[..., Any])

_ATTRIBUTE = "sparse_calls"


class Call(NamedTuple):
    """A call of a sparse operator, for formats that hold operators. It is copied and stored with its graph.

    A formula doesn't tell which operator made it: a pointwise `conv3d` and `subm_conv3d` give the same one.
    """

    operator: str
    arguments: dict[str, Any]  # a sparse tensor or a packed weight is its `description`
    results: list[Any]
    digest: str

    @property
    def is_edited(self) -> bool:
        return self.digest != _digest(self.arguments, self.results)


def calls_of(graph: Node) -> list[Call]:
    return [Call(*entry) for entry in graph.kwargs.get(_ATTRIBUTE, ())]


def recorded(operator: Function) -> Function:
    """List each call of a function in the outermost open graph, in place of the calls that it makes."""
    signature = inspect.signature(operator)
    operands = [name for name, parameter in signature.parameters.items() if parameter.annotation == "Operand"]

    @functools.wraps(operator)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not SCOPE.graphs or SCOPE.loops or type(graph := SCOPE.graphs[0]) is not Node:
            return operator(*args, **kwargs)
        bound, calls = signature.bind(*args, **kwargs), graph.kwargs.setdefault(_ATTRIBUTE, [])
        bound.apply_defaults()
        bound.arguments.update((name, _with_nodes(bound.arguments[name])) for name in operands)
        first, result = len(calls), operator(*bound.args, **bound.kwargs)
        arguments = {name: _described(value) for name, value in bound.arguments.items()}
        results = list(map(_described, result if isinstance(result, tuple) else [result]))
        calls[first:] = [(operator.__name__, arguments, results, _digest(arguments, results))]
        return result

    return call  # type: ignore[return-value]


def _with_nodes(operand: Any) -> Any:
    """With each array as the constant that the operator would make of it."""
    if is_dataclass(operand) and not isinstance(operand, type):
        names = [field.name for field in fields(operand) if field.type == "Operand"]
        return replace(operand, **{name: _with_nodes(getattr(operand, name)) for name in names})
    is_array = isinstance(operand, Node | list | tuple) or np.ndim(operand) > 0
    return as_node(operand) if is_array else operand


def _described(value: Any) -> Any:
    if isinstance(value, Node) or nodes_in(value):
        return value
    return value.description if is_dataclass(value) else np.asarray(value).tolist()  # type: ignore[union-attr]


def _digest(arguments: dict[str, Any], results: list[Any]) -> str:
    """Of the nodes that lead from a call's arguments to its results."""
    numbers = {node: number for number, node in enumerate(dict.fromkeys(nodes_in(arguments)))}
    pending: list[Node] = []

    def refer(node: Node) -> str:
        if node not in numbers:
            numbers[node] = len(numbers)
            pending.append(node)
        return f"node {numbers[node]}"

    described = [map_nodes(refer, results)]
    for node in pending:
        settings = {} if isinstance(node, placeholder) else node.kwargs
        kept = [(key, settings[key]) for key in sorted(settings) if key != "alias"]
        described.append([node.op_name, map_nodes(refer, [node.args, kept])])
    return hashlib.sha256(canonical_text(described).encode(errors="surrogatepass")).hexdigest()[:16]


@dataclass(eq=False)
class Support:
    """A set of sites in some order. What is derived from it is made once, and shared by its users."""

    sites: Node
    rows: Size
    stride: Triple
    extent: tuple[int, ...] | None = None  # the declared (batches, X, Y, Z)
    made_from: tuple[Support, Geometry] | None = None
    is_sorted: bool = True
    _derived: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, sites: Node, *settings: Any) -> Support:
        return cls(sites, host_size(coordinates.site_count, sites), *settings)

    def derived(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    @cached_property
    def coords(self) -> Node:
        return host_step(coordinates.site_coordinates, self.sites, shape=(self.rows, 4))

    @cached_property
    def sorted(self) -> tuple[Support, Node]:
        """The same sites in order, and the row here of each."""
        support = Support(
            host_step(coordinates.sorted_sites, self.sites), self.rows, self.stride, self.extent
        )
        return support, host_step(coordinates.sorted_rows, self.sites, shape=(self.rows,))

    def coarser_stride(self, geometry: Geometry) -> Triple:
        return tuple(cell * by for cell, by in zip(self.stride, geometry.stride))

    def finer_stride(self, geometry: Geometry) -> Triple:
        if any(cell % by for cell, by in zip(self.stride, geometry.stride)):
            message = f"a transposed stride of {geometry.stride} doesn't divide the tensor's, {self.stride}"
            raise ShapeError(message, user_source())
        return tuple(cell // by for cell, by in zip(self.stride, geometry.stride))

    def _resized(self, geometry: Geometry, rule: Callable[..., int]) -> tuple[int, ...] | None:
        if self.extent is None:
            return None
        return self.extent[0], *(max(rule(n, *axis), 0) for n, axis in zip(self.extent[1:], geometry.axes))

    def coarser(self, geometry: Geometry) -> Support:
        def make() -> Support:
            extent = self._resized(geometry, lambda n, k, s, p, d: (n + 2 * p - d * (k - 1) - 1) // s + 1)
            sites = host_step(coordinates.coarser_sites, self.sites, tuple(geometry), extent and extent[1:])
            return Support.of(sites, self.coarser_stride(geometry), extent, (self, geometry))

        return self if geometry.is_identity else self.derived(("coarser", geometry), make)

    def finer(self, geometry: Geometry) -> Support:
        def make() -> Support:
            extent = self._resized(geometry, lambda n, k, s, p, d: (n - 1) * s + d * (k - 1) - p + 1)
            sites = host_step(coordinates.finer_sites, self.sites, tuple(geometry))
            return Support.of(sites, self.finer_stride(geometry), extent)

        return self if geometry.is_identity else self.derived(("finer", geometry), make)

    def windows(self, coarse: Support, geometry: Geometry) -> Node:
        """table[c, t]: the row here that tap `t` links with row `c` of `coarse`, or -1."""
        operands, shape = (self.sites, coarse.sites, tuple(geometry)), (coarse.rows, geometry.taps)
        return self.derived(
            ("windows", coarse, geometry), lambda: host_step(coordinates.window_table, *operands, shape=shape)
        )

    def grouped_windows(self, coarse: Support, geometry: Geometry) -> tuple[Node, ...]:
        """The table of `windows` in an order that suits tiles, and where each row of `coarse` is in it."""

        def make() -> tuple[Node, ...]:
            both = host_step(coordinates.grouped_windows, self.sites, coarse.sites, tuple(geometry))
            return parts_of(both, (coarse.rows, geometry.taps), (coarse.rows,))

        return self.derived(("grouped", coarse, geometry), make)

    def spread(self, coarse: Support, geometry: Geometry) -> tuple[Node, ...]:
        """rows[f, m] and taps[f, m]: a row of `coarse` and the tap that links it with row `f`, or -1."""

        def make() -> tuple[Node, ...]:
            both = host_step(
                coordinates.spread_tables, self.windows(coarse, geometry), self.sites, tuple(geometry)
            )
            return parts_of(both, *[(self.rows, math.prod(geometry.overlap))] * 2)

        return self.derived(("spread", coarse, geometry), make)


def parts_of(tables: Node, *shapes: Shape) -> tuple[Node, ...]:
    """The arrays of a step that yields several."""
    return tuple(host_step(coordinates.part_of, tables, k, shape=shape) for k, shape in enumerate(shapes))


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """`features[r]` belongs to the site `coords[r]`, which is (batch, x, y, z). Every row is a real one."""

    support: Support
    features: Node

    def __repr__(self) -> str:
        return f"<sparse tensor of stride {self.stride}, whose .features is {mention(self.features)}>"

    @property
    def coords(self) -> Node:
        return self.support.coords

    @property
    def rows(self) -> Size:
        return self.support.rows

    @property
    def channels(self) -> Size:
        return self.features.dims[1]

    @property
    def stride(self) -> Triple:
        return self.support.stride

    @property
    def description(self) -> dict[str, Any]:
        return {"sites": self.support.sites, "extent": self.support.extent, "features": self.features}

    @recorded
    def with_features(self, features: Operand) -> SparseTensor:
        """Other features on the same support: a matrix, or an expression over (row, channel)."""
        features = as_matrix(features)
        if features.domain and features.dims[1] is self.rows and features.dims[0] is not self.rows:
            raise ShapeError("the row's index must come first in an expression for features", user_source())
        rows = same_size(self.rows, features.dims[0], "the numbers of sites and of rows of features")
        if rows is not self.rows or features.domain:
            out = pm.temp(shape=(self.rows, features.dims[1]))
            r, c = pm.indices(rows, features.dims[1], names="rc")
            out[r, c] = features[r, c]
            features = out.latest
        return SparseTensor(self.support, features)


def as_dense(operand: Operand) -> Node:
    if isinstance(operand, SparseTensor):
        raise GraphError("expected an array, not a sparse tensor: take its .features", user_source())
    return as_node(operand)


def as_matrix(operand: Operand) -> Node:
    node = as_dense(operand)
    require_rank(node, 2, 2, "(rows, channels)")
    return node


def support_of(x: SparseTensor, stride: Triple | None = None) -> Support:
    """A tensor's support, which must have `stride` if that is given."""
    if not isinstance(x, SparseTensor):
        message = f"expected a sparse tensor, from pm.sparse.tensor or pm.sparse.input, not {x!r}"
        raise GraphError(message, user_source())
    if stride is not None and x.stride != stride:
        raise ShapeError(f"expected a sparse tensor of stride {stride}, not {x.stride}", user_source())
    return x.support


def result_of(layer: Callable[..., Any], *operands: Any, **settings: Any) -> Node:
    """What a template writes to its last operand."""
    out = pm.temp()
    layer(*operands, out, **settings)
    return out.latest


def present(row: Node, value: Operand, otherwise: Operand = 0) -> Node:
    """`value`, which may be read at `row`, unless a table has -1 there."""
    return pm.where(row >= 0, value, otherwise)


@recorded
def tensor(
    coords: Operand, features: Operand, active: Operand = None, stride: Any = 1, spatial_range: Any = None
) -> SparseTensor:
    """A sparse tensor from integer coordinates (rows, 4) and features (rows, channels).

    With `active`, only that many rows are real. `spatial_range` declares (batches, X, Y, Z).
    """
    coords, features = as_dense(coords), as_matrix(features)
    rows, _ = require_rank(coords, 2, 2, "(rows, 4)")
    rows = same_size(rows, features.dims[0], f"the rows of '{coords.name}' and of '{features.name}'")
    extent = None if spatial_range is None else as_tuple(spatial_range)
    if extent is not None:
        if len(extent) != 4 or not all(isinstance(n, int | np.integer) and n >= 0 for n in extent):
            message = f"the spatial range must be four whole numbers, (batches, X, Y, Z), not {extent}"
            raise GraphError(message, user_source())
        extent = tuple(map(int, extent))
    sites = host_step(coordinates.given_sites, coords, active, rows, extent, coords.name)
    count = rows if active is None else host_size(coordinates.site_count, sites)
    support = Support(sites, count, as_triple(stride, "stride"), extent, is_sorted=False)
    if active is None:
        return SparseTensor(support, features).with_features(features)
    return first_rows(support, features)


def gathered(features: Node, rows: Node) -> Node:
    """The rows that an array lists."""
    out = pm.temp()
    *places, c = result_indices(out, (*rows.dims, features.dims[1]))
    out[places, c] = features[rows[places], c]
    return out.latest


def first_rows(support: Support, features: Node) -> SparseTensor:
    """As many rows as there are sites. They are gathered, so padding never exposes any other row."""
    rows = host_step(coordinates.site_rows, support.sites, shape=(support.rows,))
    return SparseTensor(support, gathered(features, rows))


def input(
    name: str,
    channels: Size,
    stride: Any = 1,
    spatial_range: Any = None,
    dtype: Any = None,
    spare_rows: bool = False,
) -> SparseTensor:
    """Declare the inputs NAME.coords and NAME.features and, with `spare_rows`, NAME.active."""
    rows = pm.parameter(f"{name}.rows")
    coords = pm.input(f"{name}.coords", (rows, 4), dtype="int32")
    features = pm.input(f"{name}.features", (rows, channels), dtype=dtype)
    active = pm.input(f"{name}.active", (1,), dtype="int32") if spare_rows else None
    return tensor(coords, features, active, stride, spatial_range)


@recorded
def output(name: str, x: SparseTensor) -> tuple[Node, ...]:
    """Declare the outputs NAME.coords, NAME.features and NAME.active."""
    assign(coords := pm.output(f"{name}.coords", dtype="int32"), support_of(x).coords)
    assign(features := pm.output(f"{name}.features"), x.features)
    (active := pm.output(f"{name}.active", (1,), dtype="int32")).write(x.rows)
    return coords.latest, features.latest, active.latest
