"""Importing PyTorch modules, through PyTorch's ONNX exporter."""

from __future__ import annotations

import ast
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import onnx

from pmlang.errors import UnsupportedError
from pmlang.frontends.extras import importing_torch
from pmlang.frontends.onnx.model import import_model
from pmlang.frontends.onnx.operators.layers import training_batch_norm
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.frontends.onnx.walking import all_nodes
from pmlang.lang import Node, state
from pmlang.progress import working

_OWN_DOMAIN = "pmlang"
# What the exporter puts around a layer's own operation.
_BOOKKEEPING = (
    "Constant",
    "Transpose",
    "Reshape",
    "Cast",
    "CastLike",
    "Shape",
    "Expand",
    "Concat",
    "Identity",
)


@working("Importing")
def from_pytorch(
    module: Any, example: Any, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Node:
    """Import a module as it computes on `example`, the arguments of its `forward`.

    Inputs are named as in `forward`, and states as in `state_dict()`. The results are "output",
    "output_1" and so on. `dynamic_shapes` is that of `torch.export.export`.
    """
    _require_module(module)
    example = tuple(example) if isinstance(example, tuple | list) else (example,)
    model, writes = _export_with_writes(module, lambda: _export(module, example, kwargs, dynamic_shapes))
    _restore_training_norms(model.graph)
    _name_results(model.graph, writes)
    _name_layers(model.graph)
    trained = {name: x for name, x in module.named_parameters(remove_duplicate=False) if x.requires_grad}
    scalars = [name for name, x in trained.items() if not x.ndim]  # or they would be taken for settings
    states = dict.fromkeys(scalars) | writes
    graph = import_model(model, type(module).__name__, None, {}, {}, verbatim=True, states=states)
    for name, node in graph.nodes.items():
        if isinstance(node, state) and name not in trained:
            node.kwargs["trainable"] = False
    return graph


def _export_with_writes(module: Any, export: Callable[[], Any]) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The model, and the name of the value that `forward` leaves in each buffer that it writes."""
    # The exporter drops writes to buffers unless they are results. A right guess saves a second export.
    statistics = [
        name for name, _ in module.named_buffers() if name.endswith(("running_mean", "running_var"))
    ]
    buffers = statistics if module.training else []
    while True:
        with _also_returning(module, buffers):
            program = export()
        mutated = program.exported_program.graph_signature.buffers_to_mutate.values()
        written = [name for name in mutated if not name.endswith("num_batches_tracked")]
        if set(written) <= set(buffers):
            break
        buffers = list(dict.fromkeys(buffers + written))
    model = program.model_proto
    new_values = {name: model.graph.output.pop().name for name in reversed(buffers)}
    return model, {name: new_values[name] for name in written}


def _require_module(module: Any) -> None:
    with importing_torch("from_pytorch"):
        import onnxscript  # noqa: F401
        import torch
    if not isinstance(module, torch.nn.Module):
        raise UnsupportedError(f"from_pytorch takes a torch.nn.Module, not a {type(module).__name__}")


@contextmanager
def _also_returning(module: Any, buffers: Sequence[str]) -> Iterator[None]:
    def with_buffers(module: Any, _: Any, results: Any) -> Any:
        return results, [module.get_buffer(name).clone() for name in buffers]

    with module.register_forward_hook(with_buffers) if buffers else nullcontext():
        yield


def _restore_training_norms(graph: onnx.GraphProto) -> None:
    """The exporter writes every batch norm in inference form, with copies for its new statistics."""
    norms: dict[str, onnx.NodeProto] = {}
    copies = []
    for position, node in enumerate(graph.node):
        source = next((entry.value for entry in node.metadata_props if entry.key.endswith(".fx_node")), "")
        if node.op_type == "BatchNormalization" and "aten._native_batch_norm_legit_functional" in source:
            node.domain, norms[source] = _OWN_DOMAIN, node
            node.output.extend(["", ""])
        elif node.op_type == "Identity" and source in norms and node.input[0] in norms[source].input[3:]:
            norms[source].output[1 + norms[source].input[3:].index(node.input[0])] = node.output[0]
            copies.append(position)
    for position in reversed(copies):
        del graph.node[position]


def _name_results(graph: onnx.GraphProto, writes: dict[str, str]) -> None:
    """Rename each result's value. One that is an input, a weight or an earlier result gets a copy."""
    computed = {name for node in graph.node for name in node.output}
    renamed: dict[str, str] = {}
    for position, result in enumerate(graph.output):
        name = f"output_{position}" if position else "output"
        if result.name in computed and result.name not in renamed:
            renamed[result.name] = name
        else:
            graph.node.append(onnx.helper.make_node("Identity", [result.name], [name]))
        result.name = name
    for node in all_nodes(graph.node):
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    writes |= {buffer: renamed.get(value, value) for buffer, value in writes.items()}


def _name_layers(graph: onnx.GraphProto) -> None:
    """Name each operation for its module: "blocks.0.fc", or of several, "blocks.0.attention.softmax"."""
    by_module: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        scopes = next(
            (entry.value for entry in node.metadata_props if entry.key.endswith(".name_scopes")), "[]"
        )
        *modules, _ = ast.literal_eval(scopes) or [""]
        if modules and modules[-1]:
            by_module.setdefault(modules[-1], []).append(node)
    for module, nodes in by_module.items():
        work = [node for node in nodes if node.op_type not in _BOOKKEEPING] or nodes
        is_layer = len(work) == 1 or [node.op_type for node in work] == ["MatMul", "Add"]
        counts: Counter[str] = Counter()
        for node in nodes:
            kind = node.op_type.lower()
            numbered = f"{kind}_{counts[kind]}" if counts[kind] else kind
            node.name = module if is_layer and node is work[0] else f"{module}.{numbered}"
            counts[kind] += 1


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's remarks are about ONNX files and about packages that we don't need."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _export(
    module: Any, example: tuple[Any, ...], kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> Any:
    import torch

    try:
        # Left to choose, PyTorch may trace one attention kernel and decompose another, of other strides.
        with _quiet(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.onnx.export(
                module,
                example,
                kwargs=dict(kwargs or {}),
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                custom_translation_table={torch.ops.aten.index_put.default: _index_put},
                optimize=False,  # it would fold parameters together, and lose their names
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch can't export {type(module).__name__}: {reason}") from error


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """`x[mask] = number` as a `Where`. The exporter would list the mask's positions, whose count is data."""
    from onnxscript import opset18
    from onnxscript.function_libs.torch_lib.ops.core import aten_index_put

    *kept, mask = indices
    is_masked = mask.dtype == onnx.TensorProto.BOOL and all(subscript is None for subscript in kept)
    if accumulate or len(values.shape) or not is_masked:
        return aten_index_put(x, indices, values, accumulate)
    later_axes: Any = list(range(len(mask.shape), len(x.shape) - len(kept)))
    return opset18.Where(opset18.Unsqueeze(mask, later_axes) if later_axes else mask, values, x)


@translates(f"{_OWN_DOMAIN}.BatchNormalization")
def _training_batch_norm(op: Operator) -> list[Value]:
    """As in PyTorch, the running variance moves towards the unbiased estimate."""
    return training_batch_norm(op, unbiased=True)
