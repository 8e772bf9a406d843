"""Importing PyTorch modules, through PyTorch's ONNX exporter."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx.model import import_model
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.lang import Node

_OWN_DOMAIN = "pmlang"


def from_pytorch(
    module: Any, example: Any, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Node:
    """Import a module as it computes on `example`, the arguments of its `forward`.

    Inputs are named as in `forward`, and states as in `state_dict()`. The results are "output",
    "output_1" and so on. `dynamic_shapes` is that of `torch.export.export`.
    """
    model = _export(
        module, tuple(example) if isinstance(example, tuple | list) else (example,), kwargs, dynamic_shapes
    )
    for node in model.graph.node:
        # The exporter writes every batch norm in inference form, and notes what it came from.
        source = next((each.value for each in node.metadata_props if each.key.endswith(".fx_node")), "")
        if node.op_type == "BatchNormalization" and "aten._native_batch_norm_legit_functional" in source:
            node.domain = _OWN_DOMAIN
    return import_model(model, type(module).__name__, None, {}, {}, verbatim=True)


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
) -> onnx.ModelProto:
    try:
        import onnxscript  # noqa: F401
        import torch
    except ImportError as error:
        raise UnsupportedError(f"from_pytorch needs {error.name}: pip install 'pmlang[torch]'") from None
    if not isinstance(module, torch.nn.Module):
        raise UnsupportedError(f"from_pytorch takes a torch.nn.Module, not a {type(module).__name__}")
    try:
        with _quiet():  # optimising would fold parameters together, and lose their names
            program = torch.onnx.export(
                module,
                example,
                kwargs=dict(kwargs or {}),
                dynamic_shapes=dynamic_shapes,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UnsupportedError(f"PyTorch can't export {type(module).__name__}: {reason}") from error
    for position, result in enumerate(program.model.graph.outputs):
        result.name = f"output_{position}" if position else "output"
    return program.model_proto


@translates(f"{_OWN_DOMAIN}.BatchNormalization")
def _training_batch_norm(op: Operator) -> Value:
    """As in PyTorch, each call moves the running statistics, and the variance's estimate is unbiased."""
    settings = {"eps": op.get("epsilon", 1e-5), "momentum": op.get("momentum", 0.9), "unbiased": True}
    return op.emit(
        ops.batch_norm_training,
        op.widened(),
        *op.operands[1:],
        to_type=op[0].dtype,
        new_mean=op[3],
        new_var=op[4],
        **settings,
    )
