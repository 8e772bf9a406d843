"""Passes that describe layers for other tools."""

from __future__ import annotations

from collections import Counter
from typing import Any

from pmlang.lang import Node, Template
from pmlang.lang.node import Shape
from pmlang.ops.defining import dims_of
from pmlang.passes.base import Pass
from pmlang.passes.rebuilding import layers_of

_USUAL_RANKS = {"matmul": 2} | dict.fromkeys(
    ["gelu", "leaky_relu", "log_softmax", "reciprocal", "relu", "sgd", "softmax", "tensor_transpose"], 4
)


def _layers(graph: Node) -> list[Template]:
    return [graph] if isinstance(graph, Template) else layers_of(graph)


class CollectDNNShapes(Pass):
    """`shape_tracker` maps "relu0", "relu1"... to that layer's input shapes, then its output shapes."""

    def __init__(self, ctx: Any = None, debug: bool = False) -> None:
        super().__init__(ctx, debug)
        self.shape_tracker: dict[str, list[Shape]] = {}

    def package_pass(self, node: Node, ctx: Any) -> Node:
        self.shape_tracker = {}
        counts: Counter[str] = Counter()
        for layer in _layers(node):
            self.shape_tracker[f"{layer.op_name}{counts[layer.op_name]}"] = [
                variable.shape for variable in (*layer.inputs, *layer.outputs)
            ]
            counts[layer.op_name] += 1
        return node


class RenameMultiDimOps(Pass):
    """Marks layers whose operands don't have the usual rank: relu2d, elem_add3d1d, elem_mul_const."""

    def package_pass(self, node: Node, ctx: Any) -> Node:
        for layer in _layers(node):
            name = layer.op_name
            usual = _USUAL_RANKS.get(name, 4 if name.startswith(("elem_", "reduce_")) else None)
            if usual is None or name != type(layer).__name__:
                continue
            arrays = layer.args[:1] if name == "sgd" else layer.args[: layer.args.index(layer.outputs[0])]
            shapes = [dims_of(array) for array in arrays]
            if len(shapes) > 1 and any(shape in ((), (1,)) for shape in shapes):
                layer.op_name = f"{name}_const"
            elif any(len(shape) != usual for shape in shapes):
                layer.op_name = name + "".join(f"{len(shape) or 1}d" for shape in shapes)
        return node
