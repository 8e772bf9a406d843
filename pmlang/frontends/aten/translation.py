"""From a traced graph to one in the language, for given sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from pmlang import lang as pm
from pmlang.errors import UnsupportedError
from pmlang.frontends.aten import arithmetic, layers, shapes
from pmlang.frontends.aten.calls import Operator
from pmlang.frontends.aten.tensors import Layout, as_traced, numpy_dtype, to_numpy
from pmlang.ir.dtypes import FLOAT16, FLOAT32, DType, convert
from pmlang.lang.node import map_nodes
from pmlang.lang.scope import detached

OPERATORS: dict[str, Operator] = arithmetic.OPERATORS | layers.OPERATORS | shapes.OPERATORS
# PyTorch draws these, so that its seed governs them. A tensor among their arguments lends only its shape.
RANDOM = {"rand", "rand_like", "randn", "randn_like", "randint", "randperm"}
RANDOM |= {"bernoulli", "normal_functional", "uniform"}
SIZES: dict[str, Callable[..., int]] = {
    "sym_size": lambda x, axis: x.dims[axis],
    "sym_numel": lambda x: math.prod(x.dims),
}
# Overloads whose meaning is not that of the others of their name.
_REFUSED = "bernoulli.default bernoulli.Tensor round.decimals scatter.reduce scatter.value_reduce view.dtype"


def operator_name(node: fx.Node) -> str | None:
    """The operator that a node calls, without its overload. None for Python's own functions."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else None


def refuse_unsupported(module: fx.GraphModule) -> None:
    """Raise one error that lists every operator of the graph that has no translation."""
    if missing := sorted({str(node.target) for node in module.graph.nodes if not _is_supported(node)}):
        advice = "torch.compiler.disable keeps a part of a model in PyTorch"
        raise UnsupportedError(f"pmlang can't compile {', '.join(missing)}; {advice}")


def _is_supported(node: fx.Node) -> bool:
    if (name := operator_name(node)) is None:
        return node.op != "call_function" or node.target is operator.getitem or not _holds_tensors(node)
    is_known = name in OPERATORS or name in RANDOM or name in SIZES
    return (
        is_known
        and node.target.namespace in ("aten", "prims")
        and node.target.__name__ not in _REFUSED.split()
    )


def _holds_tensors(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


class Translation:
    """`args` has a layout for each tensor that the graph takes, and a number for each size.

    Tensors come and go with their axes in the order that they have in PyTorch's memory, so none is copied.
    """

    def __init__(self, module: fx.GraphModule, args: Sequence[Any]) -> None:
        self.values: dict[fx.Node, Any] = {}  # variables for tensors, and numbers for sizes
        self.draws: dict[str, Callable[[], torch.Tensor]] = {}  # for the inputs that are random
        with detached(), pm.Node(name="torch") as self.graph:
            for node, given in zip(module.graph.find_nodes(op="placeholder"), args):
                self.values[node] = _input(node.name, given) if isinstance(given, Layout) else given
            for node in module.graph.nodes:
                if node.op == "get_attr":
                    constant = operator.attrgetter(node.target)(module)
                    self.values[node] = _typed(pm.variable(to_numpy(constant).copy()), node.name, constant)
                elif node.op == "call_function":
                    self.values[node] = self._translate(node)

    def add_output(self, node: fx.Node, order: Sequence[int]) -> str:
        """Give the graph an output for a node's tensor, with its axes permuted, and return its name."""
        value = self.values[node]
        with detached(), self.graph:
            moved = pm.transpose(value, order) if order else value
            return _holding(moved, f"{node.name}:out", moved.dims, value.dtype).name

    def _translate(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        args = [list(argument) if isinstance(argument, list) else argument for argument in args]
        if (name := operator_name(node)) is None:
            return node.target(*args, **kwargs)
        if name in SIZES:
            return SIZES[name](*args)
        if name in RANDOM:
            return self._drawn(node, args, kwargs)
        if name == "add" and "alpha" in kwargs and node.meta["val"].dtype == torch.bool:
            kwargs = {"alpha": bool(kwargs["alpha"])}
        function = _by_address(node) if name.startswith("as_strided") else OPERATORS[name]
        result, example = function(*self._converted(node, args), **kwargs), node.meta["val"]
        if isinstance(example, torch.Tensor):
            return _typed(result, node.name, example)
        return [
            None if sample is None else _typed(value, f"{node.name}:{k}", sample)
            for k, (value, sample) in enumerate(zip(result, example))
        ]

    def _converted(self, node: fx.Node, args: list[Any]) -> list[Any]:
        """The operands in the types that PyTorch computes in. For float16 that is float32, but to compare."""
        name = operator_name(node)
        if name in arithmetic.COMPARING:
            examples = fx.map_arg(node.args, lambda x: x.meta["val"] if _holds_tensors(x) else self.values[x])
            dtype = numpy_dtype(torch.result_type(*examples))
            return map_nodes(partial(_cast, dtype), [_fitted(dtype, arg) for arg in args])
        if name in arithmetic.PROMOTING:
            dtype = numpy_dtype(node.meta["val"].dtype)
            if name in arithmetic.FITS_NUMBERS or (name == "div" and dtype.kind in "iu"):
                args = [_fitted(dtype, arg) for arg in args]
            elif name == "div":  # only a divisor keeps its digits
                args = [_fitted(dtype, args[0]), *args[1:]]
            return map_nodes(partial(_cast, _widened(dtype)), args)
        return args if name in shapes.OPERATORS else map_nodes(lambda x: _cast(_widened(x.dtype), x), args)

    def _drawn(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> pm.Node:
        dtype = node.meta["val"].dtype
        blanks = map_nodes(lambda x: torch.empty(x.dims, dtype=dtype), args)
        self.draws[node.name] = partial(node.target, *blanks, **kwargs)
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):  # leaves the generator alone
            layout = Layout.of(self.draws[node.name]())
        return _input(node.name, layout)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _input(name: str, layout: Layout) -> pm.Node:
    dtype, order = numpy_dtype(layout.dtype), layout.order
    variable = pm.input(name, dtype=dtype)
    variable.set_shape([layout.shape[axis] for axis in order])
    if order == sorted(order):
        return variable
    return _holding(pm.transpose(variable, inverse(order)), f"{name}:", layout.shape, dtype)


def _holding(value: pm.Node, name: str, shape: Sequence[int], dtype: DType | None) -> pm.temp:
    variable = pm.temp(name, dtype=dtype)
    variable.set_shape(tuple(shape))
    variable.write(value)
    return variable


def _typed(value: pm.Node, name: str, example: torch.Tensor) -> pm.temp:
    """A result under its own name, in the type and the rank that PyTorch gives it."""
    if (surplus := len(value.dims) - example.ndim) > 0:  # the axes that `along_axes` lent to a scalar
        value = pm.reshape(value, value.dims[surplus:])
    return _holding(value, f"{name}:", value.dims, numpy_dtype(example.dtype))


def _by_address(node: fx.Node) -> Operator:
    """`as_strided` or its scatter. They address the first operand as it lies in PyTorch's memory."""
    example, name = node.args[0].meta["val"], str(operator_name(node))
    order = Layout.of(example).dense_order
    if order is None or as_traced(example.storage_offset()):
        raise UnsupportedError(f"pmlang has {name} only for a tensor that fills its memory")

    def function(x: pm.Node, *rest: Any) -> pm.Node:
        result = OPERATORS[name](pm.transpose(x, order), *rest)
        return result if name == "as_strided" else pm.transpose(result, inverse(order))

    return function


def _widened(dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT16 else dtype


def _fitted(dtype: DType, operand: Any) -> Any:
    """A Python number as PyTorch converts it to a tensor's type: an integer wraps, and float16 rounds."""
    if type(operand) is int and dtype.kind in "iu":
        return np.asarray(operand).astype(dtype).item()
    if type(operand) in (int, float) and dtype == FLOAT16:
        return convert(np.asarray(operand, float), FLOAT16)[()]
    return operand


def _cast(dtype: DType, x: Any) -> pm.Node:
    return x if x.dtype == dtype else pm.cast(dtype, x)
