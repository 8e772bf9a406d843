"""Passes that change the shapes of a network's variables."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError, UnsupportedError
from pmlang.lang import Node, Template
from pmlang.lang.node import Shape, Size
from pmlang.lang.sizes import as_tuple
from pmlang.ops.defining import LAYOUTS
from pmlang.passes.base import Pass
from pmlang.passes.rebuilding import (
    add_again,
    is_defined,
    is_library_layer,
    layers_of,
    operands_of,
    rebuild,
    refuse_loose_uses,
)

# Where a shape stands among the arguments of the layers that take one.
_SHAPE_POSITIONS = {"tensor_reshape": 2, "tensor_expand": 2, "tensor_slice": 3}


def _can_run_again(node: Node) -> bool:
    return is_defined(type(node))


def _batched_operands(layer: Template) -> list[Node]:
    """The first operand, and those that go with it sample by sample."""
    if not layer.inputs or not layer.inputs[0].dims:
        return []
    first, *others = layer.inputs
    if layer.op_name.endswith("_loss"):
        return [first, *others]
    is_symmetric = layer.op_name.startswith(("elem_", "concat")) or (
        layer.op_name == "matmul" and len(first.dims) > 2
    )
    alike = [
        other for other in others if len(other.dims) == len(first.dims) and other.dims[0] == first.dims[0]
    ]
    return [first, *alike] if is_symmetric else [first]


class UpdateBatchSize(Pass):
    """Sets axis 0 of each layer's activations, and not of its weights. `graph_name` isn't needed."""

    def __init__(self, batch_size: int, graph_name: str | None = None) -> None:
        super().__init__()
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise GraphError(f"a batch size is a whole number from 1 up, not {batch_size!r}")
        self.batch_size, self.graph_name = int(batch_size), graph_name

    def package_pass(self, node: Node, ctx: Any) -> Node:
        layers = layers_of(node)
        fed = dict.fromkeys(
            operand
            for layer in layers
            for operand in _batched_operands(layer)
            if isinstance(operand, pm.input)
        )
        if not fed:
            raise GraphError(f"the graph '{node.name}' has no layer that reads an input with a batch axis")
        before = next(iter(fed)).dims[0]
        old: dict[Node, Shape] = {tensor: tensor.dims for tensor in fed if tensor.dims[0] == before}
        inputs, remade = list(old), []
        for layer in layers:
            if _can_run_again(layer) and any(operand in old for operand in operands_of(layer)):
                remade.append(layer)
                old |= {
                    out: out.dims for out in layer.outputs if not isinstance(out, pm.state) and out not in old
                }
        if isinstance(before, pm.parameter):
            before.kwargs["fixed"] = self.batch_size
        else:
            refuse_loose_uses(node, set(old), _can_run_again, "batch size")
        for variable in old:
            variable._shape = (self.batch_size, *variable.dims[1:]) if variable in inputs else None
        return rebuild(node, remade, lambda layer: self._remake(layer, before, old))

    def _remake(self, layer: Template, before: Size, old: dict[Node, Shape]) -> None:
        """Some layers hold a shape among their settings, with the batch built into its first size."""
        args, position = list(layer.args), _SHAPE_POSITIONS.get(layer.op_name)
        if position is not None and args[0] in old and (sizes := as_tuple(args[position])):
            args[position] = (self._first_size(layer, sizes, before, old[args[0]]), *sizes[1:])
        add_again(layer, args)

    def _first_size(self, layer: Template, sizes: tuple[Any, ...], before: Size, old_shape: Shape) -> Size:
        """`old_shape` is that of the layer's operand, which has its new one by now."""
        first = sizes[0]
        if isinstance(before, Node):
            return self.batch_size if first is before else first
        if first == -1 or (layer.op_name == "tensor_expand" and (len(sizes) < len(old_shape) or first == 1)):
            return first
        leads = old_shape and layer.args[0].dims[0] * before == old_shape[0] * self.batch_size
        keeps_rows = layer.op_name == "tensor_reshape" or (first,) == old_shape[:1]
        if not (leads and keeps_rows) or first * self.batch_size % before:
            message = f"the batch size is built into '{layer.name}', but not as its first axis"
            raise UnsupportedError(message, layer.source)
        return first * self.batch_size // before


class UpdateLayout(Pass):
    """Holds 4-D activations as (N, H, W, C) and convolutions' filters as (KH, KW, O, I)."""

    def __init__(self, current_layout: str = "nchw", new_layout: str = "nhwc") -> None:
        super().__init__()
        if (current_layout.lower(), new_layout.lower()) != ("nchw", "nhwc"):
            raise UnsupportedError(
                f"a layout changes only from nchw to nhwc, not from {current_layout} to {new_layout}"
            )

    def package_pass(self, node: Node, ctx: Any) -> Node:
        layers = [layer for layer in layers_of(node) if is_library_layer(layer)]
        filters = {
            layer.args[1]: "hwio" if "transpose" in layer.op_name else "hwoi"
            for layer in layers
            if "conv" in layer.op_name
        }
        variables = [
            child
            for child in node.nodes.values()
            if isinstance(child, pm.placeholder) and len(child.dims) == 4
        ]
        changed = {variable for variable in variables if variable.kwargs.get("layout") not in LAYOUTS}
        refuse_loose_uses(node, set(changed), is_library_layer, "layout")
        for variable in changed:
            layout = variable.kwargs["layout"] = filters.get(variable, "nhwc")
            variable.set_shape([variable.dims[axis] for axis in LAYOUTS[layout]], override=True)
            for key in ("init_value", "default"):
                if variable.kwargs.get(key) is not None:
                    variable.kwargs[key] = np.transpose(variable.kwargs[key], LAYOUTS[layout]).copy()
        return rebuild(
            node, [layer for layer in layers if not changed.isdisjoint(operands_of(layer))], add_again
        )
