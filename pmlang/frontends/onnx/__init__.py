"""From an ONNX model to a graph: its inputs, its weights and its outputs."""

from __future__ import annotations

import math
import os
import warnings
from collections import Counter
from collections.abc import Collection, Container, Mapping
from typing import Any

import numpy as np
import onnx

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import FileFormatError, ShapeError, UnknownNameError, UnsupportedError, advice
from pmlang.frontends.onnx.builder import SIZES, Builder, with_known_rank
from pmlang.frontends.onnx.operators.classical import feature_counts
from pmlang.frontends.onnx.reading import Model, dtype_of, open_model
from pmlang.frontends.onnx.values import Value, ValueNeededError
from pmlang.frontends.onnx.walking import Scope, Walker, all_nodes, domain_of, opsets_of
from pmlang.lang import Node
from pmlang.lang.feeds import as_size, conform
from pmlang.lang.node import Shape, Size, is_concrete
from pmlang.lang.scope import detached, listed, unlisted
from pmlang.lang.structure import uncollected
from pmlang.progress import working


def from_onnx(
    filepath: str | os.PathLike[str] | onnx.ModelProto,
    infer_shapes: bool = True,
    use_filename: bool = True,
    lower: bool = False,
    verbose: bool = False,
    rename_nodes: bool = True,
    *,
    shapes: Mapping[str, Any] | None = None,
    constants: Mapping[str, Any] | None = None,
    load_weights: bool = True,
) -> Node:
    """Import a model from its file, or from memory. Inputs, weights and outputs keep their names.

    `shapes` gives a number for a named dimension, or a shape for an input. `constants` builds in the values
    of inputs. Without `load_weights`, external data stays unread. Shapes are always inferred and names
    always kept, so `infer_shapes` and `rename_nodes` change nothing.
    """
    model = open_model(filepath)
    source, name = model.proto.graph, model.stem if use_filename else ""
    name = name or source.name or "model"
    graph = import_model(model, name, shapes or {}, constants or {}, load_weights=load_weights)
    if verbose:
        print(f"Imported {len(source.node)} ONNX nodes as '{name}', with {len(graph.nodes)} children")
    if lower:
        from pmlang.passes import Lower, NormalizeGraph

        return Lower({})(NormalizeGraph({})(graph))
    return graph


def from_onnx_as_needed(
    model: Model, shapes: Mapping[str, Any], feeds: Mapping[str, Any]
) -> tuple[Node, set[str]]:
    """A graph, and the names of the feeds that had to be built into it.

    Sizes stay free if the model allows that. If not, they are those that it has among `shapes` and `feeds`.
    """
    name, source = model.stem or "model", model.proto.graph
    fed = {info.name: np.shape(feeds[info.name]) for info in source.input if info.name in feeds}
    at_hand = shapes_of(source, fed | dict(shapes))
    fixed: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    offered = {key for key in fed if np.size(feeds[key]) == 1 and np.asarray(feeds[key]).dtype.kind in "biu"}
    while True:
        try:
            ready = offered | ({SIZES} if at_hand and not fixed else set())
            return import_model(model, name, fixed, constants, offered=ready), set(constants)
        except (ValueNeededError, ShapeError) as error:
            needed = error.feeds if isinstance(error, ValueNeededError) else ()
            if fresh := {key: feeds[key] for key in needed if key in feeds and key not in constants}:
                constants |= fresh
            elif at_hand and not fixed:
                fixed = at_hand
            else:
                raise


@working("Importing")
def import_model(
    opened: Model,
    name: str,
    shapes: Mapping[str, Any],
    constants: Mapping[str, Any],
    load_weights: bool = True,
    verbatim: bool = False,
    offered: Collection[str] = (),
) -> Node:
    """With `verbatim`, no input becomes a state and no weight is stored transposed or twice.

    `offered` has the inputs that the caller would rather build in than leave to decide a branch.
    """
    model, path, source = opened.proto, opened.path, opened.proto.graph
    _require_known_opset(model)
    with detached(), uncollected():
        graph = Node(
            name=name, op_name=source.name or name, outputs=[declared.name for declared in source.output]
        )
        reserved = [declared.name for declared in source.input] + [
            initializer.name for initializer in source.initializer
        ]
        builder = Builder(graph, path, reserved + [name for node in source.node for name in node.output])
        walker = Walker(builder, model)
        walker.refuse_unsupported()
        updates = {} if verbatim else _updated_inputs(source)
        builder.transposable = set() if verbatim else _private_weights(model)
        builder.declared = {
            info.name: info.type.tensor_type.shape for info in (*source.value_info, *source.output)
        }
        builder.shares_weights, builder.offered = verbatim, frozenset(offered)
        with graph, unlisted():
            values = _weights(builder, opened, load_weights)
            values |= Inputs(builder, shapes, constants).declare(source, values, updates)
            scope = Scope(values, opsets_of(model))
            walker.run(source.node, scope)
            _name_outputs(builder, scope, updates)
            builder.count_call()
    return graph


def _require_known_opset(model: onnx.ModelProto) -> None:
    opset, last = opsets_of(model).get("", 0), onnx.defs.onnx_opset_version()
    if opset > last and not all(map(domain_of, model.graph.node)):
        raise UnsupportedError(f"the model has opset {opset}, and pmlang reads opsets up to {last}")


def _updated_inputs(source: onnx.GraphProto) -> dict[str, str]:
    """For each input that a Sub turns into an output, as a training step does, that output."""
    outputs = {declared.name for declared in source.output}
    subtractions = (node for node in source.node if node.op_type == "Sub" and node.input and node.output)
    return {node.input[0]: node.output[0] for node in subtractions if node.output[0] in outputs}


def _private_weights(model: onnx.ModelProto) -> set[str]:
    """The initializers that have one reader, and that the model doesn't offer as inputs or outputs."""
    source = model.graph
    reads = Counter(name for node in all_nodes(source.node) for name in node.input)
    reads.update(
        declared.name for declared in (*source.output, *(source.input if model.ir_version >= 4 else ()))
    )
    direct = {node.input[1] for node in source.node if node.op_type == "Gemm" and len(node.input) > 1}
    return {name for name in direct if reads[name] == 1}


def _weights(builder: Builder, model: Model, load: bool) -> dict[str, Value | None]:
    source = model.proto.graph
    if source.sparse_initializer:
        raise UnsupportedError(f"the initializer '{source.sparse_initializer[0].values.name}' is sparse")
    weights = [
        builder.initializer(
            initializer,
            initializer.name,
            load or not initializer.external_data or initializer.data_type == initializer.INT64,
            model.contents.get(position),
        )
        for position, initializer in enumerate(source.initializer)
    ]
    if load and (missing := [weight.unavailable for weight in weights if weight.unavailable]):
        warnings.warn(f"{missing[0]}: the graph has the shapes of its weights, but can't run", stacklevel=5)
    return {weight.name: weight for weight in weights}


def _name_outputs(builder: Builder, scope: Scope, updates: Mapping[str, str]) -> None:
    """Give each of the model's outputs a variable of its name, and write the states."""
    results = {}
    for name in builder.graph.kwargs["outputs"]:
        if (value := scope[name]) is None:
            raise FileFormatError("one of the model's outputs has no name")
        if value.name == name and value.node is None and not value.is_initializer and value.known is not None:
            value.name = builder.fresh(f"{name}.value")
        if value.name != name and name not in results:
            (value,) = builder.call(ops.tensor_copy, [value], [(name, value.dtype)], {})
        results[name] = builder.node(value)
    for name, result in updates.items():
        target = builder.graph.nodes.get(name)
        if isinstance(target, pm.state) and target.init_value is None and target.dims == results[result].dims:
            with listed():
                target.write(results[result])


_ANONYMOUS = ("", "?", "None", "-1")
_MAX_SETTING = 16  # elements, as in the pads of an image with eight axes


def _dimension_name(info: onnx.ValueInfoProto, axis: int) -> str:
    name = info.type.tensor_type.shape.dim[axis].dim_param
    return f"{info.name}_dim{axis}" if name in _ANONYMOUS else name


def shapes_of(source: onnx.GraphProto, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `shapes` that name one of the graph's inputs or dimensions."""
    dimensions = {
        _dimension_name(info, axis)
        for info in source.input
        for axis in range(len(info.type.tensor_type.shape.dim))
    }
    of_inputs = {info.name: shapes[info.name] for info in source.input if info.name in shapes}
    return {name: np.squeeze(size)[()] for name, size in shapes.items() if name in dimensions} | of_inputs


class Inputs:
    def __init__(self, builder: Builder, shapes: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        self._builder, self._constants = builder, constants
        self._shapes = {**shapes, **{name: np.shape(value) for name, value in constants.items()}}
        self._dimensions: dict[str, Size] = {}

    def declare(
        self, source: onnx.GraphProto, weights: Container[str], states: Container[str]
    ) -> dict[str, Value]:
        inputs = [
            declared
            for declared in source.input
            if declared.name not in weights or declared.name in self._constants
        ]
        features, values = feature_counts(source), {}
        # A given shape fixes dimensions that other inputs may share, so those inputs come first.
        for info in sorted(inputs, key=lambda declared: declared.name not in self._shapes):
            values[info.name] = self._value(info, features.get(info.name))
        known = [*values, *self._dimensions]
        for key in sorted(self._shapes.keys() - known):
            raise UnknownNameError.among(key, known, "the model has no input or dimension")
        for value in (values[info.name] for info in inputs):
            if value.name in self._constants:
                value.known = conform(self._constants[value.name], value.dtype, value.name)
                continue
            kind = pm.state if value.name in states else pm.input
            with listed():
                value.node = with_known_rank(kind(value.name, shape=value.dims, dtype=value.dtype))
            value.feeds = value.data = frozenset([value.name])
            if is_concrete(value.dims) and math.prod(value.dims) <= _MAX_SETTING:
                self._builder.settings.add(value.name)
        return values

    def _value(self, info: onnx.ValueInfoProto, features: int | None) -> Value:
        """`features` is the length of the last axis that a classical model has weights for."""
        if not info.type.HasField("tensor_type"):
            kind = str(info.type.WhichOneof("value")).removesuffix("_type")
            raise UnsupportedError(f"the input '{info.name}' is a {kind}, and pmlang takes only tensors")
        dims = self._dims(info)
        if features is not None and dims and isinstance(dims[-1], int) and dims[-1] != features:
            message = f"'{info.name}' is declared with {dims[-1]} features, but the model has weights for"
            warnings.warn(f"{message} {features}, so it takes that many", stacklevel=6)
            dims = (*dims[:-1], features)
        return Value(info.name, dtype_of(info.type.tensor_type.elem_type, f"the input '{info.name}'"), dims)

    def _dims(self, info: onnx.ValueInfoProto) -> Shape:
        declared, given = info.type.tensor_type, self._shapes.get(info.name)
        given = getattr(given, "shape", given)
        if given is not None:
            given = tuple(as_size(size, info.name) for size in np.ravel(given))
        if not declared.HasField("shape"):
            if given is None:
                how = advice(f"shapes={{'{info.name}': (...)}}", f"--shape {info.name}=2x3")
                raise ShapeError(f"the input '{info.name}' has no shape; give one with {how}")
            return given
        dims = tuple(
            self._size(dim, _dimension_name(info, axis), given[axis] if given and axis < len(given) else None)
            for axis, dim in enumerate(declared.shape.dim)
        )
        if given is not None and given != dims:
            raise ShapeError(
                f"the input '{info.name}' is given the shape {given}, but the model needs {dims}"
            )
        return dims

    def _size(self, dim: Any, name: str, given: int | None) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if name not in self._dimensions:
            named = self._shapes.get(name)
            fixed = as_size(named, name) if named is not None and not np.ndim(named) else given
            self._dimensions[name] = self._dimension(name, fixed)
        return self._dimensions[name]

    def _dimension(self, name: str, fixed: int | None) -> Size:
        """A fixed dimension is a number, though it too leaves a parameter of its name in the graph."""
        with listed():
            if fixed is not None:
                pm.parameter(self._builder.fresh(name), fixed=fixed)
                return fixed
            parameter = pm.parameter(self._builder.fresh(name), unavailable="it is a dimension")
        self._builder.free_dimensions[parameter] = name
        return parameter
