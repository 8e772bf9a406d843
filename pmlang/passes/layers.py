"""Passes over graphs of layers, which are templates side by side, as an import gives them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import GraphError, UnknownNameError, UnsupportedError
from pmlang.lang import Node, Template
from pmlang.lang.node import Shape, Size, map_nodes
from pmlang.lang.sizes import as_tuple
from pmlang.lang.variables import Writable
from pmlang.ops.defining import LAYOUTS, dims_of
from pmlang.passes.base import Pass
from pmlang.passes.rebuilding import (
    add_again,
    is_defined,
    is_library_layer,
    layers_of,
    loose_nodes,
    operands_of,
    rebuild,
    refuse_loose_uses,
    variables_under,
)

# The ONNX names that changing their case doesn't turn into ours.
_OWN_NAMES = {
    "AveragePool": "avg_pool",
    "BatchNormalization": "batch_norm",
    "Flatten": "coarse_flatten",
    "GlobalAveragePool": "global_avg_pool",
    "LayerNormalization": "layer_norm",
    "MatMul": "matmul",
}


def _op_names(name: str) -> set[str]:
    """The templates that an ONNX operator's name, or one of our own, stands for."""
    stem = _OWN_NAMES.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    names = {stem, f"{stem}_bias", f"{stem}_no_bias", f"elem_{stem}", f"tensor_{stem}"} & ops.TEMPLATES.keys()
    if not names:
        raise UnknownNameError.among(stem, ops.TEMPLATES, "there is no layer")
    return names


class Fused(Template):
    """Layers in a chain. Each step is (op_name, args, kwargs), with a dict for each value between them."""

    def define_graph(
        self, *operands: Any, steps: Sequence[tuple[str, Sequence[Any], Mapping[str, Any]]] = ()
    ) -> None:
        between: dict[str, Node] = {}

        def resolved(item: Any) -> Any:
            if not isinstance(item, dict):
                return item
            if item["between"] not in between:
                between[item["between"]] = pm.temp(
                    item["between"], dtype=item["dtype"], layout=item["layout"]
                )
            return between[item["between"]]

        for op_name, args, settings in steps:
            ops.TEMPLATES[op_name](*map(resolved, args), **settings)


class FuseOps(Pass):
    """Replaces each chain of layers, such as ["Conv", "Relu"], with one named `conv_bias_relu`.

    Longer chains go first. A chain is left alone if anything else needs a value from the middle of it.
    `pad_conv_constraint` changes nothing: no convolution needs its input padded in memory.
    """

    def __init__(self, sequences: Sequence[Sequence[str]], pad_conv_constraint: bool = False) -> None:
        super().__init__()
        if any(isinstance(sequence, str) for sequence in sequences):
            raise GraphError('FuseOps takes a list of chains, such as [["Conv", "Relu"]]')
        self.sequences = sorted(
            ([_op_names(name) for name in names] for names in sequences if len(names) > 1),
            key=len,
            reverse=True,
        )

    def package_pass(self, node: Node, ctx: Any) -> Node:
        following = _sole_readers(node)
        chains: dict[Template, list[Template]] = {}
        for sequence in self.sequences:
            for layer in following:
                chain = [layer]
                while len(chain) < len(sequence) and chain[-1] in following:
                    chain.append(following[chain[-1]])
                fits = len(chain) == len(sequence) and all(
                    type(a).__name__ in b for a, b in zip(chain, sequence)
                )
                if fits and chains.keys().isdisjoint(chain):
                    chains |= dict.fromkeys(chain, chain)
        inner = [layer.outputs[0] for layer, chain in chains.items() if layer is not chain[-1]]
        return rebuild(
            node, chains, lambda layer: _fuse(chains[layer]) if layer is chains[layer][-1] else None, inner
        )


def _sole_readers(graph: Node) -> dict[Template, Template]:
    """For each layer whose result serves only one other, and that may be moved down to it, that other."""
    layers = [layer for layer in layers_of(graph) if is_library_layer(layer)]
    uses = Counter(operand for layer in layers for operand in set(operands_of(layer)))
    uses.update(
        variable for node in loose_nodes(graph, is_library_layer) for variable in variables_under(node)
    )
    uses.update(graph.nodes[name] for name in graph.kwargs.get("outputs", ()))
    reader = {tensor: layer for layer in layers for tensor in layer.inputs}
    return {
        layer: reader[layer.outputs[0]]
        for layer in layers
        if len(layer.outputs) == 1
        and uses[layer.outputs[0]] == 2
        and layer.outputs[0] in reader
        and all(map(_has_one_value, operands_of(layer)))
    }


def _has_one_value(operand: Node) -> bool:
    initial_values = isinstance(operand, pm.state)
    return not isinstance(operand, Writable) or initial_values + len(operand.writes) <= 1


def _fuse(chain: Sequence[Template]) -> None:
    inner = {layer.outputs[0] for layer in chain[:-1]}

    def described(between: Node) -> Any:
        if between not in inner:
            return between
        return {
            "between": between.name,
            "dtype": between.kwargs.get("dtype"),
            "layout": between.kwargs["layout"],
        }

    steps = [(type(layer).__name__, map_nodes(described, layer.args), layer.kwargs) for layer in chain]
    operands = [
        argument
        for layer in chain
        for argument in layer.args
        if isinstance(argument, Node) and argument not in inner
    ]
    settings = {key: value for layer in reversed(chain) for key, value in layer.kwargs.items()}
    settings["steps"] = steps
    fused = Fused(*operands, name=chain[0].name, **settings)
    fused.op_name = "_".join(layer.op_name.removeprefix("elem_") for layer in chain)
    fused.source = chain[0].source


class SplitOps(Pass):
    """Replaces layers by others. `splits` maps an op_name to (new op, position of the output, operands).

    An operand is a position among the old layer's arguments, or such a triple, whose result it is.
    The operands may be paired with a dict from the new op's keywords to the old layer's.
    """

    def __init__(self, splits: Mapping[str, Sequence[Any]]) -> None:
        super().__init__()
        self.splits = splits

    def package_pass(self, node: Node, ctx: Any) -> Node:
        chosen = [layer for layer in layers_of(node) if layer.op_name in self.splits]
        return rebuild(node, chosen, lambda layer: _split(layer, self.splits[layer.op_name], True))


def _split(layer: Template, recipe: Sequence[Any], is_last: bool) -> Any:
    op_name, position, operands = recipe
    operands, keywords = (
        operands if len(operands) == 2 and isinstance(operands[1], Mapping) else (operands, {})
    )
    if op_name not in ops.TEMPLATES:
        raise UnknownNameError.among(op_name, ops.TEMPLATES, "there is no layer")
    if any(
        not 0 <= operand < len(layer.args) for operand in (position, *operands) if isinstance(operand, int)
    ):
        raise GraphError(
            f"the split of '{layer.op_name}' names a position past its {len(layer.args)} arguments"
        )
    if unknown := [setting for setting in keywords.values() if setting not in layer.kwargs]:
        raise UnknownNameError.among(unknown[0], layer.kwargs, f"'{layer.name}' has no setting")
    args = [
        layer.args[operand] if isinstance(operand, int) else _split(layer, operand, False)
        for operand in operands
    ]
    out = layer.args[position] if is_last else pm.temp()
    ops.TEMPLATES[op_name](*args, out, **{new: layer.kwargs[old] for new, old in keywords.items()})
    return out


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
