"""From an ONNX model to a graph: its inputs, its weights and its outputs."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import FileFormatError, ShapeError, UnknownNameError, UnsupportedError
from pmlang.frontends.onnx.builder import Builder, listed, scalar
from pmlang.frontends.onnx.operators.classical import feature_counts
from pmlang.frontends.onnx.reading import dtype_of, read_model
from pmlang.frontends.onnx.values import Value, ValueNeededError
from pmlang.frontends.onnx.walking import Scope, Walker, all_nodes, opsets_of
from pmlang.lang import Node
from pmlang.lang.feeds import as_size, conform
from pmlang.lang.node import Shape, Size
from pmlang.lang.scope import detached, unlisted
from pmlang.lang.structure import uncollected

FIRST_OPSET = 7
_ANONYMOUS = ("", "?", "None", "-1")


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
    if isinstance(filepath, onnx.ModelProto):
        model, path = filepath, None
    else:
        path = Path(filepath)
        model = read_model(path)
    name = (path.name.partition(".")[0] if path and use_filename else "") or model.graph.name or "model"
    graph = import_model(model, name, path, shapes or {}, constants or {}, load_weights=load_weights)
    if verbose:
        print(f"Imported {len(model.graph.node)} ONNX nodes as '{name}', with {len(graph.nodes)} children")
    if lower:
        from pmlang.passes.granularity import Lower, NormalizeGraph

        return Lower({})(NormalizeGraph({})(graph))
    return graph


def from_onnx_as_needed(path: Path, shapes: Mapping[str, Any]) -> Node:
    """Leave a model's sizes free if it allows that. If not, fix those that it has among `shapes`."""
    model = read_model(path)
    name = path.name.partition(".")[0] or "model"
    try:
        return import_model(model, name, path, {}, {})
    except (ValueNeededError, ShapeError):
        if not (own := _own_shapes(model.graph, shapes)):
            raise
    return import_model(model, name, path, own, {})


def _own_shapes(source: onnx.GraphProto, shapes: Mapping[str, Any]) -> dict[str, Any]:
    dimensions = {
        _dimension_name(info, axis)
        for info in source.input
        for axis in range(len(info.type.tensor_type.shape.dim))
    }
    own = {info.name: shapes[info.name] for info in source.input if info.name in shapes}
    return {name: np.squeeze(size)[()] for name, size in shapes.items() if name in dimensions} | own


def _dimension_name(info: onnx.ValueInfoProto, axis: int) -> str:
    name = info.type.tensor_type.shape.dim[axis].dim_param
    return f"{info.name}_dim{axis}" if name in _ANONYMOUS else name


def import_model(
    model: onnx.ModelProto,
    name: str,
    path: Path | None,
    shapes: Mapping[str, Any],
    constants: Mapping[str, Any],
    load_weights: bool = True,
    verbatim: bool = False,
    writes: Mapping[str, str] | None = None,
) -> Node:
    """With `verbatim`, no input becomes a state and no weight is stored transposed or twice.

    `writes` names, for an initializer, the value that it takes at the end of each call.
    """
    source = model.graph
    _require_known_opset(model)
    with detached(), uncollected():
        graph = Node(name=name, op_name=source.name or name, outputs=[each.name for each in source.output])
        reserved = [each.name for each in source.input] + [each.name for each in source.initializer]
        builder = Builder(graph, path, reserved + [name for node in source.node for name in node.output])
        walker = Walker(builder, model)
        walker.refuse_unsupported()
        updates = {} if verbatim else _updates(source)
        builder.transposable = set() if verbatim else _private_weights(model)
        builder.shares_weights = verbatim
        with graph, unlisted():
            values = _weights(builder, source, load_weights)
            states = {name: _written_state(values[name]) for name in writes or () if name in values}
            values |= _Inputs(builder, shapes, constants).declare(source, values, updates)
            scope = Scope(values, opsets_of(model))
            walker.run(source.node, scope)
            _finish(builder, scope, updates)
            _write_states(builder, scope, states, writes or {})
    return graph


def _require_known_opset(model: onnx.ModelProto) -> None:
    opset, last = opsets_of(model).get(""), onnx.defs.onnx_opset_version()
    own = {node.op_type for node in model.graph.node if node.domain in ("", "ai.onnx")}
    if opset is None or not own:
        return
    # An early opset will do if its operators haven't changed by the first one that we follow.
    known = [kind for kind in own if onnx.defs.has(kind, FIRST_OPSET)] if opset < FIRST_OPSET else []
    if opset > last or any(onnx.defs.get_schema(kind, FIRST_OPSET).since_version > opset for kind in known):
        raise UnsupportedError(
            f"the model has opset {opset}, and pmlang reads opsets {FIRST_OPSET} to {last}"
        )


def _updates(source: onnx.GraphProto) -> dict[str, str]:
    """For each input that a Sub turns into an output, as a training step does, that output."""
    outputs = {each.name for each in source.output}
    subtractions = (node for node in source.node if node.op_type == "Sub" and node.input and node.output)
    return {node.input[0]: node.output[0] for node in subtractions if node.output[0] in outputs}


def _private_weights(model: onnx.ModelProto) -> set[str]:
    """The initializers that have one reader, and that the model doesn't offer as inputs or outputs."""
    source = model.graph
    reads = Counter(name for node in all_nodes(source.node) for name in node.input)
    reads.update(each.name for each in (*source.output, *(source.input if model.ir_version >= 4 else ())))
    direct = {node.input[1] for node in source.node if node.op_type == "Gemm" and len(node.input) > 1}
    return {name for name in direct if reads[name] == 1}


def _weights(builder: Builder, source: onnx.GraphProto, load: bool) -> dict[str, Value | None]:
    if source.sparse_initializer:
        raise UnsupportedError(f"the initializer '{source.sparse_initializer[0].values.name}' is sparse")
    weights = [
        builder.initializer(each, each.name, load or not each.external_data or each.data_type == each.INT64)
        for each in source.initializer
    ]
    if load and (missing := [each.unavailable for each in weights if each.unavailable]):
        warnings.warn(f"{missing[0]}: the graph has the shapes of its weights, but can't run", stacklevel=4)
    return {each.name: each for each in weights}


def _written_state(value: Any) -> pm.state:
    """Make an initializer a state whose first value nothing may build in."""
    with listed():
        state = pm.state(value.name, init_value=value.known, shape=value.dims, dtype=value.dtype)
    value.node, value.known, value.feeds = scalar(state), None, frozenset([value.name])
    return state


def _write_states(
    builder: Builder, scope: Scope, states: Mapping[str, pm.state], writes: Mapping[str, str]
) -> None:
    """Every new value is read before any state changes, as one state's may be another's old one."""
    new_values = {}
    for name in states:
        if value := scope[writes[name]]:
            if value.is_initializer:
                (value,) = builder.call(ops.tensor_copy, [value], [(f"{name}.new", value.dtype)], {})
            new_values[name] = builder.node(value)
    with listed():
        for name, node in new_values.items():
            states[name].write(node)


class _Inputs:
    def __init__(self, builder: Builder, shapes: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        self._builder, self._constants = builder, constants
        self._shapes = {**shapes, **{name: np.shape(value) for name, value in constants.items()}}
        self._dimensions: dict[str, Size] = {}

    def declare(
        self, source: onnx.GraphProto, weights: Mapping[str, Any], updates: Mapping[str, str]
    ) -> dict[str, Value]:
        inputs = [each for each in source.input if each.name not in weights or each.name in self._constants]
        widths, values = feature_counts(source), {}
        for info in sorted(inputs, key=lambda each: each.name not in self._shapes):
            if not info.type.HasField("tensor_type"):
                kind = str(info.type.WhichOneof("value")).removesuffix("_type")
                raise UnsupportedError(f"the input '{info.name}' is a {kind}, and pmlang takes only tensors")
            dims = self._dims(info)
            if info.name in widths and dims and isinstance(dims[-1], int) and dims[-1] != widths[info.name]:
                message = f"'{info.name}' is declared with {dims[-1]} features, but the model has weights for"
                warnings.warn(f"{message} {widths[info.name]}, so it takes that many", stacklevel=4)
                dims = (*dims[:-1], widths[info.name])
            values[info.name] = Value(
                info.name, dtype_of(info.type.tensor_type.elem_type, f"the input '{info.name}'"), dims
            )
        for key in sorted(self._shapes.keys() - values.keys() - self._dimensions.keys()):
            raise UnknownNameError.among(
                key, [*values, *self._dimensions], "the model has no input or dimension"
            )
        for value in (values[info.name] for info in inputs):
            if value.name in self._constants:
                value.known = conform(self._constants[value.name], value.dtype, value.name)
                continue
            with listed():
                value.node = (pm.state if value.name in updates else pm.input)(
                    value.name, shape=value.dims, dtype=value.dtype
                )
            value.node, value.feeds = scalar(value.node), frozenset([value.name])
        return values

    def _dims(self, info: onnx.ValueInfoProto) -> Shape:
        declared, given = info.type.tensor_type, self._shapes.get(info.name)
        given = getattr(given, "shape", given)
        if given is not None:
            given = tuple(as_size(size, info.name) for size in np.ravel(given))
        if not declared.HasField("shape"):
            if given is None:
                raise ShapeError(
                    f"the input '{info.name}' has no shape; give one with shapes={{'{info.name}': (...)}}"
                    f" or --shape {info.name}=2x3"
                )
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
            fixed = self._shapes.get(name)
            fixed = as_size(fixed, name) if fixed is not None and not np.ndim(fixed) else given
            advice = f"it is a dimension, so feed an array that has it, or set it with shapes={{'{name}': N}}"
            with listed():
                described: dict[str, Any] = (
                    {"unavailable": f"{advice} or --shape {name}=N"} if fixed is None else {"fixed": fixed}
                )
                parameter = pm.parameter(self._builder.fresh(name), **described)
            if fixed is None:
                self._builder.free_dimensions[parameter] = name
            self._dimensions[name] = parameter if fixed is None else fixed
        return self._dimensions[name]


def _finish(builder: Builder, scope: Scope, updates: Mapping[str, str]) -> None:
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
