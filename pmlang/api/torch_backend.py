"""`torch.compile(model, backend="pmlang")`.

PyTorch traces a forward and a backward graph of core operators. Each becomes a graph in the language
for the sizes that it is called with.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from pmlang import lang as pm
from pmlang.api.executable import MAX_SPECIALISATIONS, compile
from pmlang.errors import UnknownNameError
from pmlang.frontends.aten.decompositions import decompositions
from pmlang.frontends.aten.tensors import Layout, to_numpy
from pmlang.frontends.aten.translation import Translation, inverse, refuse_unsupported

_OPTIONS = ("target", "tune", "fast_math")
# PyTorch's modes. Those that only ask for CUDA graphs change nothing here.
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {},
    "max-autotune": {"tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str = "default",
) -> Any:
    """The entry point. `options` may give `target`, `tune` and `fast_math`, as for `pm.compile`."""
    if mode not in _MODES:
        raise UnknownNameError.among(mode, _MODES, "the pmlang backend has no mode")
    options = _MODES[mode] | dict(options or {})
    for key in options.keys() - _OPTIONS:
        raise UnknownNameError.among(key, _OPTIONS, "the pmlang backend has no option")
    compiler = partial(_TracedFunction, options)
    trace = aot_autograd(fw_compiler=compiler, bw_compiler=compiler, decompositions=decompositions())
    return trace(module, example_inputs)


class _TracedFunction:
    """One traced graph, as a function from a list of tensors and sizes to another."""

    def __init__(self, options: Mapping[str, Any], module: fx.GraphModule, examples: Sequence[Any]) -> None:
        refuse_unsupported(module)
        self._boxed_call = True  # tells PyTorch to pass the arguments as one list
        self._specialised = lru_cache(MAX_SPECIALISATIONS)(partial(_Specialised, module, options))

    def __call__(self, args: list[Any]) -> list[Any]:
        layouts = tuple(
            Layout.of(argument) if isinstance(argument, torch.Tensor) else argument for argument in args
        )
        return self._specialised(layouts).run(args)


class _Specialised:
    """A traced graph, compiled for one set of layouts and sizes.

    Its results have the strides that PyTorch expects, and those that are views are views: PyTorch relies on
    both when it rebuilds the results that share memory.
    """

    def __init__(self, module: fx.GraphModule, options: Mapping[str, Any], layouts: Sequence[Any]) -> None:
        self._translation = translation = Translation(module, layouts)
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._fed = {node: x.order for node, x in zip(self._placeholders, layouts) if isinstance(x, Layout)}
        self._returned = module.graph.output_node().args[0]
        self._views, bases = _views_and_bases(module.graph)
        self._computed: dict[fx.Node, tuple[str, list[int]]] = {}  # an output's name, and how to permute it
        for node in bases:
            if node.op != "placeholder" and isinstance(translation.values[node], pm.Node):
                order = Layout.of(node.meta["val"]).order
                self._computed[node] = translation.add_output(node, order), inverse(order)
        self._executable = compile(
            translation.graph, [name for name, _ in self._computed.values()], **options
        )

    def run(self, args: list[Any]) -> list[Any]:
        found = dict(zip(self._placeholders, args))
        if self._computed:
            results = self._executable(self._feeds(found))
            for node, (name, order) in self._computed.items():
                found[node] = torch.from_numpy(results[name].transpose(order)).to(node.meta["val"].device)

        def value_of(node: fx.Node) -> Any:
            return found[node] if node in found else self._translation.values[node]

        for node in self._views:
            found[node] = node.target(*fx.map_arg(node.args, value_of), **node.kwargs)
        return list(fx.map_arg(self._returned, value_of))

    def _feeds(self, given: Mapping[fx.Node, Any]) -> dict[str, Any]:
        feeds = {node.name: to_numpy(given[node]).transpose(order) for node, order in self._fed.items()}
        return feeds | {name: to_numpy(draw()) for name, draw in self._translation.draws.items()}


def _views_and_bases(graph: fx.Graph) -> tuple[list[fx.Node], list[fx.Node]]:
    """The views that a graph's results end in, and the other nodes that it returns or that they look at."""
    needed = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in needed and _is_view(node):
            needed.add(node.args[0])
    ordered = [node for node in graph.nodes if node in needed]
    return [node for node in ordered if _is_view(node)], [node for node in ordered if not _is_view(node)]


def _is_view(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)
