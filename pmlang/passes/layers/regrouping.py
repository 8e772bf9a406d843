"""Passes that join layers into one, or divide one into several."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import GraphError, UnknownNameError
from pmlang.lang import Node, Template
from pmlang.lang.node import map_nodes
from pmlang.lang.variables import Writable
from pmlang.passes.base import Pass
from pmlang.passes.rebuilding import (
    is_library_layer,
    layers_of,
    loose_nodes,
    operands_of,
    rebuild,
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
