"""`torch.compile(model, backend="pmlang")`.

PyTorch traces a forward and a backward graph of core operators. Each becomes a graph in the language
for the sizes that it is called with.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd

from pmlang import lang as pm
from pmlang.api.executable import compile
from pmlang.api.torch_function import numpy_dtype, to_numpy
from pmlang.api.torch_operators import COMPARING, OPERATORS, PROMOTING
from pmlang.errors import UnknownNameError, UnsupportedError
from pmlang.lang.node import map_nodes
from pmlang.lang.scope import detached

aten = torch.ops.aten

_ALSO_DECOMPOSED = [
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten.native_batch_norm,
    aten.native_batch_norm_backward,
    aten.native_dropout,
    aten.native_group_norm,
    aten.native_layer_norm,
    aten.elu,
    aten.upsample_nearest2d,
    aten.upsample_bilinear2d,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
]
# Results that end in these are returned as views, as PyTorch expects, and cost no copy.
_VIEWS = ("alias", "detach", "expand", "permute", "select", "slice", "squeeze", "unsqueeze", "view")
# Random numbers come from PyTorch's generator, so that its seed governs them.
_RANDOM = {"rand": torch.rand, "rand_like": torch.rand, "randn": torch.randn, "randn_like": torch.randn}
_SIZES: dict[str, Callable[..., int]] = {
    "sym_size": lambda x, axis: x.dims[axis],
    "sym_numel": lambda x: reduce(operator.mul, x.dims, 1),
}
# Overloads whose meaning is not that of the others of their name.
_REFUSED = (
    "view.dtype",
    "scatter.reduce",
    "scatter.value_reduce",
    "round.decimals",
    "max.other",
    "min.other",
)


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Any:
    """The entry point. `options` may give `target` and `tune`, as for `pm.compile`."""
    for key in (options or {}).keys() - {"target", "tune"}:
        raise UnknownNameError.among(key, ["target", "tune"], "the pmlang backend has no option")
    table = {**core_aten_decompositions(), **get_decompositions(_ALSO_DECOMPOSED)}
    table.pop(aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    compiler = partial(_Compiled, dict(options or {}))
    return aot_autograd(fw_compiler=compiler, bw_compiler=compiler, decompositions=table)(
        module, example_inputs
    )


def _name(node: fx.Node) -> str | None:
    """The operator that a node calls, without its overload. None for Python's own functions."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else None


def _is_supported(node: fx.Node) -> bool:
    if _name(node) is None:
        return node.op != "call_function" or node.target is operator.getitem or not _holds_tensors(node)
    return node.target.__name__ not in _REFUSED and any(
        _name(node) in each for each in (OPERATORS, _RANDOM, _SIZES)
    )


def _holds_tensors(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


class _Compiled:
    """One traced graph, as a function from a list of tensors and sizes to another."""

    def __init__(
        self, options: Mapping[str, Any], module: fx.GraphModule, example_inputs: Sequence[Any]
    ) -> None:
        if missing := sorted({str(node.target) for node in module.graph.nodes if not _is_supported(node)}):
            advice = "torch.compiler.disable keeps a part of a model in PyTorch"
            raise UnsupportedError(f"pmlang can't compile {', '.join(missing)}; {advice}")
        self._boxed_call = True  # tells PyTorch to pass the arguments as one list
        self._module, self._options = module, options
        self._translations: dict[Hashable, _Translation] = {}

    def __call__(self, args: list[Any]) -> list[Any]:
        key = tuple(each.shape if isinstance(each, torch.Tensor) else each for each in args)
        if key not in self._translations:
            self._translations[key] = _Translation(self._module, args, self._options)
        return self._translations[key].run(args)


class _Translation:
    def __init__(self, module: fx.GraphModule, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._values: dict[fx.Node, Any] = {}
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._random: dict[str, Callable[[], torch.Tensor]] = {}
        self._returned = module.graph.output_node().args[0]
        with detached(), pm.Node(name="torch") as graph:
            for node, value in zip(self._placeholders, args):
                is_tensor = isinstance(value, torch.Tensor)
                self._values[node] = (
                    _declare(pm.input, node.name, value.shape, value.dtype) if is_tensor else value
                )
            for node in module.graph.nodes:
                if node.op == "get_attr":
                    constant = operator.attrgetter(node.target)(module)
                    self._values[node] = _declare(pm.temp, node.name, constant.shape, constant.dtype)
                    self._values[node].write(pm.variable(to_numpy(constant).copy()))
                elif node.op == "call_function":
                    self._values[node] = self._translate(node)
        self._views: list[fx.Node] = []
        self._computed: list[fx.Node] = []
        for node in self._returned:
            self._plan_result(node)
        self._fed = [node for node in self._placeholders if isinstance(self._values[node], pm.Node)]
        self._executable = compile(graph, [self._values[node].name for node in self._computed], **options)

    def _translate(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        args, name, example = (
            [list(a) if isinstance(a, list) else a for a in args],
            _name(node),
            node.meta.get("val"),
        )
        if name is None:
            return node.target(*args, **kwargs)
        if name in _SIZES:
            return _SIZES[name](*args)
        if name in _RANDOM:
            shape = args[0].dims if name.endswith("_like") else args[0]
            self._random[node.name] = partial(_RANDOM[name], shape, dtype=example.dtype)
            return _declare(pm.input, node.name, shape, example.dtype)
        if name in PROMOTING:
            args = _converted(args, example.dtype)
        elif name in COMPARING:
            examples = fx.map_arg(
                node.args, lambda each: each.meta["val"] if _holds_tensors(each) else self._values[each]
            )
            args = _converted(args, torch.result_type(*examples))
        result = OPERATORS[name](*args, **kwargs)
        if isinstance(example, torch.Tensor):
            return _typed(result, node.name, example)
        return [
            _typed(value, f"{node.name}:{k}", each) for k, (value, each) in enumerate(zip(result, example))
        ]

    def _plan_result(self, node: Any) -> None:
        chain = []
        while isinstance(node, fx.Node) and _name(node) in _VIEWS and node not in self._views:
            chain.append(node)
            node = node.args[0]
        self._views += reversed(chain)
        is_array = isinstance(node, fx.Node) and isinstance(self._values[node], pm.Node)
        if is_array and node.op != "placeholder" and node not in self._views and node not in self._computed:
            self._computed.append(node)

    def run(self, args: list[Any]) -> list[Any]:
        found = dict(zip(self._placeholders, args))
        if self._computed:
            feeds = {node.name: to_numpy(found[node]) for node in self._fed}
            results = self._executable(feeds | {name: draw().numpy() for name, draw in self._random.items()})
            for node in self._computed:
                value = self._values[node]
                found[node] = torch.from_numpy(results[value.name]).to(node.meta["val"].device)

        def value_of(node: fx.Node) -> Any:
            return found[node] if node in found else self._values[node]

        for node in self._views:  # our results are contiguous, which PyTorch's own might not have been
            function = aten.reshape if _name(node) == "view" else node.target
            found[node] = function(*fx.map_arg(node.args, value_of), **node.kwargs)
        return list(fx.map_arg(self._returned, value_of))


def _declare(kind: Any, name: str, shape: Sequence[int], dtype: torch.dtype) -> Any:
    variable = kind(name, dtype=numpy_dtype(dtype))
    variable.set_shape(tuple(shape))
    return variable


def _typed(value: pm.Node, name: str, example: torch.Tensor | None) -> pm.Node | None:
    """A result under its own name, in the type and the rank that PyTorch gives it."""
    if example is None:
        return None
    variable = _declare(pm.temp, f"{name}:", value.dims if example.ndim else (), example.dtype)
    variable.write(value)
    return variable


def _converted(args: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    wanted = numpy_dtype(dtype)
    return map_nodes(lambda each: each if each.dtype == wanted else pm.cast(wanted, each), list(args))
