"""From an ONNX model to a graph: its inputs, its weights and its outputs."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import FileFormatError, ShapeError, UnsupportedError
from pmlang.frontends.onnx.builder import SIZES, Builder
from pmlang.frontends.onnx.inputs import Inputs, own_shapes
from pmlang.frontends.onnx.reading import open_model
from pmlang.frontends.onnx.schemas import all_nodes, domain_of, opsets_of
from pmlang.frontends.onnx.values import Value, ValueNeededError
from pmlang.frontends.onnx.walking import Scope, Walker
from pmlang.lang import Node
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
    model, path = open_model(filepath)
    name = (path.name.partition(".")[0] if path and use_filename else "") or model.graph.name or "model"
    graph = import_model(model, name, path, shapes or {}, constants or {}, load_weights=load_weights)
    if verbose:
        print(f"Imported {len(model.graph.node)} ONNX nodes as '{name}', with {len(graph.nodes)} children")
    if lower:
        from pmlang.passes import Lower, NormalizeGraph

        return Lower({})(NormalizeGraph({})(graph))
    return graph


def from_onnx_as_needed(
    model: onnx.ModelProto, path: Path, shapes: Mapping[str, Any], feeds: Mapping[str, Any]
) -> tuple[Node, set[str]]:
    """A graph, and the names of the feeds that had to be built into it.

    Sizes stay free if the model allows that. If not, they are those that it has among `shapes` and `feeds`.
    """
    name = path.name.partition(".")[0] or "model"
    fed = {info.name: np.shape(feeds[info.name]) for info in model.graph.input if info.name in feeds}
    own = own_shapes(model.graph, fed | dict(shapes))
    fixed: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    offered = {key for key in fed if np.size(feeds[key]) == 1 and np.asarray(feeds[key]).dtype.kind in "biu"}
    while True:
        try:
            ready = offered | ({SIZES} if own and not fixed else set())
            return import_model(model, name, path, fixed, constants, offered=ready), set(constants)
        except (ValueNeededError, ShapeError) as error:
            needed = error.feeds if isinstance(error, ValueNeededError) else ()
            if fresh := {key: feeds[key] for key in needed if key in feeds and key not in constants}:
                constants |= fresh
            elif own and not fixed:
                fixed = own
            else:
                raise


@working("Importing")
def import_model(
    model: onnx.ModelProto,
    name: str,
    path: Path | None,
    shapes: Mapping[str, Any],
    constants: Mapping[str, Any],
    load_weights: bool = True,
    verbatim: bool = False,
    offered: Collection[str] = (),
) -> Node:
    """With `verbatim`, no input becomes a state and no weight is stored transposed or twice.

    `offered` has the inputs that the caller would rather build in than leave to decide a branch.
    """
    _require_known_opset(model)
    source = model.graph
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
            values = _weights(builder, source, load_weights)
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


def _weights(builder: Builder, source: onnx.GraphProto, load: bool) -> dict[str, Value | None]:
    if source.sparse_initializer:
        raise UnsupportedError(f"the initializer '{source.sparse_initializer[0].values.name}' is sparse")
    weights = [
        builder.initializer(
            initializer,
            initializer.name,
            load or not initializer.external_data or initializer.data_type == initializer.INT64,
        )
        for initializer in source.initializer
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
