"""`torch.compile(model, backend="pmlang")`.

PyTorch traces a forward and a backward graph of core operators. Each becomes one graph in the language,
whose parameters are the sizes that PyTorch leaves free.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from pmlang import lang as pm
from pmlang.api.executable import compile
from pmlang.errors import UnknownNameError
from pmlang.frontends.aten.calls import Symbolic, dense_order, expression, from_numpy, to_numpy, transposed
from pmlang.frontends.aten.decompositions import decompositions
from pmlang.frontends.aten.translation import (
    RANDOM,
    Translation,
    holds_tensors,
    is_translated,
    operator_name,
    owner_of,
    unsupported_error,
    viewed,
)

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
        if missing := [node for node in module.graph.nodes if not _is_supported(node)]:
            raise unsupported_error(
                missing, "compile", "torch.compiler.disable keeps a part of a model in PyTorch"
            )
        self._boxed_call = True  # tells PyTorch to pass the arguments as one list
        self._compiled = cache(partial(_Compiled, module, options))  # not now, while tensors are fakes

    def __call__(self, args: list[Any]) -> list[Any]:
        return self._compiled().run(args)


def _is_supported(node: fx.Node) -> bool:
    """Sizes that depend on data aren't."""
    return operator_name(node) in RANDOM or (is_translated(node) and not node.meta.get("unbacked_bindings"))


class _Compiled:
    """A traced graph, as one executable for all of its sizes.

    Tensors come and go with their axes in the order that they have in PyTorch's memory, so none is copied.
    Results that are views are views. PyTorch relies on both when it rebuilds the results that share memory.
    """

    def __init__(self, module: fx.GraphModule, options: Mapping[str, Any]) -> None:
        graph, translation = module.graph, Translation("torch")
        self._placeholders = graph.find_nodes(op="placeholder")
        self._returned = graph.output_node().args[0]
        # PyTorch draws random numbers, so that its seed governs them. Only it sees around an input.
        self._draws = [node for node in graph.nodes if operator_name(node) in RANDOM]
        strided = [node for node in graph.nodes if operator_name(node) == "as_strided"]
        strided = [node for node in strided if owner_of(node).op == "placeholder"]
        self._views_before, _ = _views_and_owners(graph, strided)
        self._views_after, owners = _views_and_owners(graph, graph.output_node().all_input_nodes)
        tensors = [node for node in (*self._placeholders, *strided, *self._draws) if holds_tensors(node)]
        self._fed = {node: _order(node) for node in tensors}
        self._computed = {
            node: _order(node) for node in owners if holds_tensors(node) and node not in self._fed
        }
        with translation.building():
            self._add_inputs(translation)
            translation.run(module)
            for node, order in self._computed.items():
                translation.add_output(transposed(translation.values[node], order), f"{node.name}:out")
            translation.name_nodes()
        sizes = [node.name for expr, node in translation.sizes.parameters.items() if expr.is_integer]
        outputs = [f"{node.name}:out" for node in self._computed]
        self._executable = compile(translation.graph, outputs, dynamic=sizes, **options)

    def _add_inputs(self, translation: Translation) -> None:
        axes = [(size, node, axis) for node in self._fed for axis, size in enumerate(_example(node).shape)]
        numbers = [(_example(node), node, None) for node in self._placeholders if not holds_tensors(node)]
        # Where a call has each expression: as the length of a tensor's axis, or as a number.
        self._sources = {
            expression(size): (node, axis)
            for size, node, axis in reversed(axes + numbers)
            if isinstance(size, Symbolic) and node.op == "placeholder"
        }
        translation.sizes.declare((expr, f"{expr}:") for expr in sorted(self._sources, key=str))
        parameters = translation.sizes.parameters.items()
        self._numbers = {
            node.name: self._sources[expr][0] for expr, node in parameters if self._sources[expr][1] is None
        }
        for node, order in self._fed.items():
            variable = translation.variable(pm.input, f"{node.name}:in", _example(node), order)
            translation.values[node] = translation.typed(
                transposed(variable, _inverse(order)), _example(node)
            )

    def run(self, args: list[Any]) -> list[Any]:
        found = dict(zip(self._placeholders, args))

        def number_of(size: Any) -> Any:
            if not isinstance(size, Symbolic):
                return size
            sizes = {
                expr: sympy.sympify(found[node] if axis is None else found[node].shape[axis])
                for expr, (node, axis) in self._sources.items()
            }
            return size.node.pytype(expression(size).xreplace(sizes))

        def value_of(node: fx.Node) -> Any:
            return found[node] if node in found else number_of(_example(node))

        def blank(node: fx.Node) -> Any:
            """A tensor lends a draw only its shape."""
            if not holds_tensors(node):
                return value_of(node)
            return torch.empty([*map(number_of, _example(node).shape)], dtype=_example(node).dtype)

        def call(nodes: Sequence[fx.Node], operand: Callable[[fx.Node], Any]) -> None:
            for node in nodes:
                found[node] = node.target(*fx.map_arg(node.args, operand), **fx.map_arg(node.kwargs, operand))

        call(self._draws, blank)
        call(self._views_before, value_of)
        if self._computed:
            feeds = {
                f"{node.name}:in": to_numpy(found[node]).transpose(order) for node, order in self._fed.items()
            }
            results = self._executable(feeds | {name: found[node] for name, node in self._numbers.items()})
            for node, order in self._computed.items():
                result = from_numpy(results[f"{node.name}:out"].transpose(_inverse(order)))
                found[node] = result.to(_example(node).device)
        call(self._views_after, value_of)
        return list(fx.map_arg(self._returned, value_of))


def _example(node: fx.Node) -> Any:
    return node.meta.get("val")


def _order(node: fx.Node) -> list[int]:
    """The order of the axes in the array that stands for a tensor."""
    return dense_order(_example(node)) or list(range(_example(node).ndim))


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _views_and_owners(graph: fx.Graph, wanted: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The views that lead to some nodes, and the others among those nodes or that they look at."""
    needed = set(wanted)
    for node in reversed(graph.nodes):
        if node in needed and (shown := viewed(node)):
            needed.add(shown)
    ordered = [node for node in graph.nodes if node in needed]
    return [node for node in ordered if viewed(node)], [node for node in ordered if not viewed(node)]
