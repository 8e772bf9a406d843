"""Users' values as arrays, and matching them to a graph's nodes, sizes and types."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmlang.errors import (
    DTypeError,
    FeedError,
    GraphError,
    MissingValueError,
    ShapeError,
    UnknownNameError,
    advice,
)
from pmlang.ir import Program, Tensor
from pmlang.ir.dtypes import Array, DType, convert, dtype_named, is_numeric, kind_of
from pmlang.ir.sizes import OpenSize, current_shape
from pmlang.lang.node import Node
from pmlang.lang.scope import user_source
from pmlang.lang.structure import reachable
from pmlang.lang.variables import Writable, output, placeholder, state


def as_array(value: Any, name: str) -> Array:
    """An array, a nested list or another library's tensor, as an array in the machine's byte order."""
    if type(value) is not np.ndarray:
        _refuse_masked(value, name)
    try:
        array = np.asarray(_from_torch(value))
    except ValueError:
        raise ShapeError(f"the value of '{name}' has rows of different lengths") from None
    except (TypeError, RuntimeError) as error:
        raise FeedError(f"the value of '{name}' can't be read as an array: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def is_foreign_array(value: Any) -> bool:
    """Whether it is a masked array or a tensor of PyTorch's, which NumPy's own functions mustn't be given."""
    kinds = (("numpy.ma", "MaskedArray"), ("torch", "Tensor"))
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, name in kinds)


def _refuse_masked(value: Any, name: str) -> None:
    """NumPy's conversions drop a mask without a word, also from the rows of a list."""
    rows = [value] if "numpy.ma" in sys.modules else []  # importing it takes as long as the language does
    seen: set[int] = set()
    while rows:
        row = rows.pop()
        if isinstance(row, np.ma.MaskedArray):
            message = f"'{name}' is given a masked array, whose mask would be ignored"
            advice = "give array.filled(value), or the mask as an input for pm.where"
            raise FeedError(f"{message}; {advice}", user_source())
        if isinstance(row, list | tuple) and id(row) not in seen:
            seen.add(id(row))
            rows += row if not set(map(type, row)) <= {bool, int, float} else ()


def _from_torch(value: Any) -> Any:
    """Only a tensor's values are taken. float8 becomes float32, which holds them exactly."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.detach().resolve_neg().view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
    is_foreign = value.is_floating_point() and value.dtype not in (torch.half, torch.float, torch.double)
    return (value.float() if is_foreign else value).numpy(force=True)


class ForeignNodeError(GraphError, RuntimeError):
    """A node that belongs to another graph."""


@dataclass(frozen=True)
class ArraySpec:
    """Stands for an array whose values will be fed later."""

    shape: tuple[int, ...]
    dtype: DType


def find(graph: Node, key: object) -> Node:
    """The node that a name, a path such as "layer/t", or a node stands for."""
    if isinstance(key, Node):
        ancestor: Node | None = key
        while ancestor is not None and ancestor is not graph and graph.nodes.name_of(ancestor) is None:
            ancestor = ancestor.graph
        if ancestor is None:
            raise ForeignNodeError(f"the node '{key.name}' doesn't belong to the graph '{graph.name}'")
        return key
    if not isinstance(key, str):
        raise FeedError(f"expected a node or its name, not {key!r}")
    scopes = [(graph, key)]
    while scopes:
        scope, rest = scopes.pop()
        if rest in scope.nodes:
            return scope.nodes[rest]
        cuts = [at for at, letter in enumerate(rest) if letter == "/" and rest[:at] in scope.nodes]
        inner = [(scope.nodes[rest[:at]], rest[at + 1 :]) for at in cuts]
        scopes += [(node, name) for node, name in inner if not node.nodes.is_view]
    for node in reachable(graph):
        if node.name == key and node.graph is None and node is not graph:
            message = f"'{key}' was made outside the graph '{graph.name}'; make it inside the `with` block"
            raise UnknownNameError(message, node.source)
    raise UnknownNameError.among(key, graph.nodes, f"the graph '{graph.name}' has no node")


def find_result(graph: Node, key: object, feeds: Mapping[Node, Any]) -> Node:
    """The last version of a node whose value is asked for."""
    node = find(graph, key)
    if isinstance(node, output) and not node.writes and node not in feeds:
        advice = f"assign to its elements, as in {node.name}[i] = ..., or use {node.name}.write(...)"
        raise GraphError(f"the output '{node.name}' is never written; {advice}", node.source)
    return node.latest


def resolve(graph: Node, *contexts: Mapping[Any, Any]) -> dict[Node, Any]:
    """Values by node. Feeding an output or a temp replaces its last version."""
    feeds: dict[Node, Any] = {}
    for context in contexts:
        for key, value in context.items():
            node = find(graph, key)
            node = node.latest if isinstance(node, Writable) and not isinstance(node, state) else node
            if node in feeds:
                raise FeedError(f"'{node.name}' is given a value twice")
            if isinstance(value, Node) and node.dims:
                raise FeedError(f"'{node.name}' takes numbers, and is given the node '{value.name}'")
            feeds[node] = as_array(value, node.name) if is_foreign_array(value) else value
    return feeds


def shape_of(value: Any, name: str) -> tuple[int, ...]:
    return tuple(value.shape) if hasattr(value, "shape") else as_array(value, name).shape


def conform(value: Any, dtype: DType, name: str) -> Array:
    """A fed value in the type of its variable. Any number converts to a float; to others, only exactly."""
    array = as_array(value, name)
    if array.dtype == dtype:
        return array
    if not is_numeric(array.dtype) or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise DTypeError(f"'{name}' holds {dtype} values, and is given {array.dtype} ones")
    converted = convert(array, dtype)
    if dtype.kind in "biu" and not np.array_equal(converted, array):
        raise DTypeError(f"'{name}' holds {dtype} values, and is given {array[converted != array][0]}")
    return converted


def arrays_for(graph: Node, program: Program, feeds: Mapping[Any, Any]) -> dict[str, Array]:
    """A user's feeds under the names, types and shapes of the inputs of a graph's program."""
    inputs, arrays = {find(graph, tensor.name): tensor for tensor in program.inputs}, {}
    for node, value in resolve(graph, feeds).items():
        if (tensor := inputs.get(node)) is not None:
            array = conform(value, tensor.dtype, tensor.name)
            if array.shape != tensor.shape and not array.size == tensor.size == 1:
                message = f"'{tensor.name}' was compiled with shape {tensor.shape}"
                raise ShapeError(f"{message}, and is given an array of shape {array.shape}")
            arrays[tensor.name] = array.reshape(tensor.shape)
        elif not isinstance(node, placeholder):
            raise FeedError(f"'{node.name}' is computed by the program, so it can't be fed")
    return arrays


def values_of(tensors: Iterable[Tensor], arrays: Mapping[str, Array], how: str = "") -> dict[Tensor, Array]:
    """Each tensor's array, by its name. `how` says where a missing one should be given."""
    wanted = list(tensors)
    if missing := [tensor.name for tensor in wanted if tensor.name not in arrays]:
        others = f", and {len(missing) - 1} more," if len(missing) > 1 else ""
        how = how or advice("in the feeds", "with --input")
        raise MissingValueError(f"'{missing[0]}'{others} has no value: give it {how}")
    return {tensor: arrays[tensor.name] for tensor in wanted}


def on_host(value: Any, tensor: Tensor) -> Array:
    """A value as a NumPy array of a tensor's shape and type."""
    return conform(value, tensor.dtype, tensor.name).reshape(current_shape(tensor.shape))


def infer_sizes(feeds: Mapping[Node, Any], weights: Iterable[state] = ()) -> dict[Node, int]:
    """The size parameters that the shapes of fed arrays, or else of initial values, decide."""
    sizes: dict[Node, int] = {}
    witness: dict[Node, str] = {}
    for node, value in [
        *feeds.items(),
        *((weight, weight.init_value) for weight in weights if weight not in feeds),
    ]:
        symbols = [
            (axis, size) for axis, size in enumerate(node._shape or ()) if isinstance(size, placeholder)
        ]
        shape = shape_of(value, node.name) if symbols and isinstance(node, placeholder) else ()
        for axis, size in symbols if len(shape) == len(node.dims) else ():
            if size in feeds and size not in sizes:
                sizes[size], witness[size] = as_size(feeds[size], size.name), "as given"
            if sizes.setdefault(size, shape[axis]) != shape[axis]:
                message = f"'{node.name}' has size {shape[axis]} on axis {axis}, which is '{size.name}'"
                raise ShapeError(
                    f"{message}, but '{size.name}' is {sizes[size]} {witness[size]}", node.source
                )
            witness.setdefault(size, f"in '{node.name}'")
    for node, value in feeds.items():
        if isinstance(node, placeholder) and node.fixed is not None:
            require_fixed(node.name, value, node.fixed)
    return {size: value for size, value in sizes.items() if size not in feeds}


def require_fixed(name: str, value: Any, fixed: Any) -> None:
    if not np.array_equal(np.ravel(value), np.ravel(fixed)):
        raise ShapeError(f"'{name}' is given as {value}, but the graph was normalized with {fixed}")


def as_size(value: Any, name: str) -> int:
    if isinstance(value, OpenSize):
        return value
    array = np.asarray(value)
    number = array.item() if array.size == 1 and kind_of(array.dtype) in "biuf" else None
    if number is None or not float(number).is_integer():
        raise ShapeError(
            f"'{name}' is used as a size or a bound, so it must be a whole number, not {value!r}"
        )
    return int(number)
