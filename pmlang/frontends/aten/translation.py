"""From a traced graph to one in the language."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import PmlangError, Source, UnsupportedError
from pmlang.frontends.aten import arithmetic, layers, shapes
from pmlang.frontends.aten.calls import (
    Operator,
    Sizes,
    Symbolic,
    call,
    cast,
    dense_order,
    expanded,
    expression,
    map_tensors,
    numpy_dtype,
    reshaped,
    to_numpy,
    transposed,
)
from pmlang.ir.dtypes import FLOAT32, DType, convert, is_half
from pmlang.lang.scope import detached, listed, unlisted
from pmlang.lang.structure import uncollected
from pmlang.ops.symbolic import greatest

OPERATORS: dict[str, Operator] = arithmetic.OPERATORS | layers.OPERATORS | shapes.OPERATORS
RANDOM = {"rand", "rand_like", "randn", "randn_like", "randint", "randperm"}
RANDOM |= {"bernoulli", "normal_functional", "uniform"}
_SHAPED = shapes.SHAPED.keys() | layers.SHAPED.keys()
# Overloads whose meaning is not that of the others of their name.
_REFUSED = "bernoulli.default bernoulli.Tensor scatter.reduce scatter.value_reduce"
# What goes around a layer's own operation.
_BOOKKEEPING = ("reshape", "transpose", "cast", "expand", "concat", "slice", "copy")


def operator_name(node: fx.Node) -> str | None:
    """The operator that a node calls, without its overload. None for Python's own functions."""
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else None


def holds_tensors(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


def is_translated(node: fx.Node) -> bool:
    """Arithmetic on sizes needs no translation, since PyTorch has the expression of each result."""
    if node.op != "call_function" or node.target is operator.getitem or not holds_tensors(node):
        return True
    return (
        operator_name(node) in OPERATORS
        and node.target.namespace in ("aten", "prims", "pmlang", "quantized_decomposed")
        and node.target.__name__ not in _REFUSED.split()
    )


def source_of(node: fx.Node) -> Source | None:
    """The innermost line behind a node that isn't PyTorch's or ours."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [
        Source(path, int(line))
        for path, line in frames
        if path[0] != "<" and not is_library(path, "torch", "pmlang")
    ]
    return lines[-1] if lines else None


def is_library(path: str, *packages: str) -> bool:
    folders = [folder for name in packages for folder in getattr(sys.modules.get(name), "__path__", ())]
    return any(Path(path).is_relative_to(folder) for folder in folders)


def unsupported_error(nodes: Sequence[fx.Node], verb: str, advice: str = "") -> UnsupportedError:
    names = ", ".join(sorted({str(node.target) for node in nodes}))
    return UnsupportedError(f"pmlang can't {verb} {names}{advice and '; '}{advice}", source_of(nodes[0]))


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory a node shows, if it is a view."""
    source = node.args[0] if node.target is operator.getitem else node
    return node.args[0] if getattr(source.target, "is_view", False) else None


def owner_of(node: fx.Node) -> fx.Node:
    while (shown := viewed(node)) is not None:
        node = shown
    return node


class Translation:
    """A graph in the making. Give `values` the variables of the traced graph's inputs, and then `run` it."""

    def __init__(self, name: str) -> None:
        with detached():
            self.graph = pm.Node(name=name)
        self.sizes = Sizes()
        self.values: dict[fx.Node, Any] = {}
        self._child_counts: dict[fx.Node, tuple[int, int]] = {}  # of the graph, before and after each node

    @contextmanager
    def building(self) -> Iterator[None]:
        with detached(), uncollected(), self.graph, unlisted():
            yield

    def variable(
        self,
        kind: type[pm.placeholder],
        name: str,
        example: torch.Tensor,
        order: Sequence[int] = (),
        **settings: Any,
    ) -> pm.placeholder:
        shape = [self.sizes.of(example.shape[axis]) for axis in order or range(example.ndim)]
        with listed():
            variable = kind(name, shape=shape, dtype=numpy_dtype(example.dtype), **settings)
        variable.set_shape(shape)  # which makes one without axes a scalar
        return variable

    def value(self, node: fx.Node) -> Any:
        return self.values[node] if node in self.values else self.sizes.of(node.meta.get("val"))

    def run(self, module: fx.GraphModule) -> None:
        for node in module.graph.nodes:
            if node.op == "get_attr":
                constant = operator.attrgetter(node.target)(module)
                copied = call(ops.tensor_copy, pm.variable(to_numpy(constant).copy()))
                self.values[node] = self.typed(copied, constant)
            elif operator_name(node) == "_local_scalar_dense":
                number, example = reshaped(self.values[node.args[0]], ()), node.meta["val"]
                is_size = isinstance(example, torch.SymInt)
                self.sizes.nodes[expression(example)] = number.latest if is_size else number
            elif node.op == "call_function" and holds_tensors(node) and node not in self.values:
                before = len(self.graph.nodes)
                try:
                    self.values[node] = self._translate(node)
                except PmlangError as error:
                    error.at = error.at or source_of(node)
                    raise
                self._child_counts[node] = before, len(self.graph.nodes)

    def add_output(self, value: Any, name: str) -> pm.Node:
        """Name a tensor. One that is an input, a weight or an earlier result gets a copy."""
        if not isinstance(value, pm.output) or value.is_named:
            value = call(ops.tensor_copy, value)
        return value.set_name(name)

    def name_nodes(self, module_of: Callable[[fx.Node], str] = lambda node: "") -> None:
        """Name values for their traced nodes, and layers for their modules: "fc", or "attention.softmax"."""
        children = list(self.graph.nodes.values())
        by_module: dict[str, list[pm.Template]] = {}
        for node, (start, end) in self._child_counts.items():
            added = children[start:end]
            by_module.setdefault(module_of(node), []).extend(x for x in added if isinstance(x, pm.Template))
            for position, value in enumerate(x for x in added if isinstance(x, pm.output)):
                if not value.is_named:
                    value.set_name(f"{node.name}:{position}")
                for version, write in enumerate(value.writes):
                    write.set_name(f"{value.name}:{version}")
        by_module.pop("", None)
        for module, templates in by_module.items():
            kinds = {layer: re.sub("^(elem|tensor)_", "", layer.op_name) for layer in templates}
            work = [layer for layer, kind in kinds.items() if kind not in _BOOKKEEPING] or templates
            for layer, kind in kinds.items():
                self._name(layer, module if len(work) == 1 and layer is work[0] else f"{module}.{kind}")

    def _name(self, layer: pm.Template, stem: str) -> None:
        names = (f"{stem}_{number}" if number else stem for number in count())
        layer.set_name(
            next(name for name in names if not getattr(self.graph.nodes.get(name), "is_named", False))
        )

    def _translate(self, node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.value)
        args = [list(argument) if isinstance(argument, list) else argument for argument in args]
        if (name := operator_name(node)) is None:
            if (chosen := node.target(*args)) is None:
                raise UnsupportedError(f"pmlang doesn't compute result {args[1]} of {node.args[0].target}")
            return chosen
        example = node.meta["val"]
        if name == "add" and "alpha" in kwargs and example.dtype == torch.bool:
            kwargs = {"alpha": bool(kwargs["alpha"])}
        function = partial(self._by_address, node) if name.startswith("as_strided") else OPERATORS[name]
        shape = [self.sizes.shape(example)] if name in _SHAPED else []
        result = function(*shape, *self._converted(node, args), **kwargs)
        if isinstance(example, torch.Tensor):
            return self.typed(result, example)
        return [
            None if x is None or sample is None else self.typed(x, sample)
            for x, sample in zip(result, example)
        ]

    def _converted(self, node: fx.Node, args: list[Any]) -> list[Any]:
        """The operands in the types that PyTorch computes in. For float16 that is float32, but to compare."""
        name = operator_name(node)
        if name in arithmetic.COMPARING:
            examples = fx.map_arg(node.args, lambda x: _stand_in(x.meta["val"]))
            dtype = numpy_dtype(torch.result_type(*examples))
            return map_tensors(partial(cast, dtype), [_fitted(dtype, arg) for arg in args])
        if name in arithmetic.PROMOTING:
            dtype = numpy_dtype(node.meta["val"].dtype)
            if name in arithmetic.FITS_NUMBERS or (name == "div" and dtype.kind in "iu"):
                args = [_fitted(dtype, arg) for arg in args]
            elif name == "div":  # only a divisor keeps its digits
                args = [_fitted(dtype, args[0]), *args[1:]]
            return map_tensors(partial(cast, _widened(dtype)), args)
        if name in shapes.OPERATORS:
            return args
        widened = partial(map_tensors, lambda x: cast(_widened(x.dtype), x))
        kept = layers.WEIGHT_PLACES.get(str(name))
        return [arg if place == kept else widened(arg) for place, arg in enumerate(args)]

    def typed(self, value: Any, example: torch.Tensor) -> Any:
        """A result in the type and the shape that PyTorch gives it."""
        value = reshaped(value, value.dims[len(value.dims) - example.ndim :])  # `along_axes` may lend an axis
        dtype = numpy_dtype(example.dtype)
        if value.dtype is not None:  # it is an operand
            return cast(dtype, value)
        value.kwargs["dtype"] = dtype.name
        sizes = list(zip(value.dims, example.shape))
        self.sizes.nodes |= {expression(size): ours for ours, size in sizes if not self.sizes.are_known(size)}
        value.set_shape([ours if isinstance(ours, int) else self.sizes.of(size) for ours, size in sizes])
        return value

    def _by_address(self, node: fx.Node, x: Any, *rest: Any, **named: Any) -> Any:
        """`as_strided` or its scatter. They address the memory that their first operand shows part of."""
        is_scatter = operator_name(node) == "as_strided_scatter"
        example, owner = node.args[0].meta["val"], owner_of(node.args[0])
        shape, strides, start = (*rest[is_scatter:], named.get("storage_offset"))[:3]
        place = self._place(example)
        address: Any = shape, strides, place[2] if start is None else start
        whole = owner.meta["val"]
        if (order := dense_order(whole)) is not None and whole.dtype == example.dtype:
            memory, first = transposed(self.values[owner], order), self._place(whole)[2]
        elif is_scatter:  # only what `x` shows is read back
            blank = cast(x.dtype, expanded(0, (greatest(_end(*place), _end(*address)),)))
            memory, first = shapes.scatter_into(shapes.strided, blank, x, *place), 0
        else:
            raise UnsupportedError("pmlang has as_strided only for views of a tensor that fills its memory")
        if is_scatter:
            memory = OPERATORS["as_strided_scatter"](memory, rest[0], shape, strides, address[2] - first)
            address = place
        return OPERATORS["as_strided"](memory, *address[:2], address[2] - first)

    def _place(self, tensor: torch.Tensor) -> tuple[Any, Any, Any]:
        strides = tuple(map(self.sizes.of, tensor.stride()))
        return self.sizes.shape(tensor), strides, self.sizes.of(tensor.storage_offset())


def _end(shape: Sequence[Any], strides: Sequence[Any], start: Any) -> Any:
    """The address after a view's last element."""
    return sum(((size - 1) * stride for size, stride in zip(shape, strides)), start + 1)


def _stand_in(example: Any) -> Any:
    """A number of a symbol's type."""
    return example.node.pytype(0) if isinstance(example, Symbolic) else example


def _widened(dtype: DType) -> DType:
    return FLOAT32 if is_half(dtype) else dtype


def _fitted(dtype: DType, operand: Any) -> Any:
    """A Python number as PyTorch converts it to a tensor's type: an integer wraps, and float16 rounds."""
    if type(operand) is int and dtype.kind in "iu":
        return np.asarray(operand).astype(dtype).item()
    if type(operand) in (int, float) and is_half(dtype):
        return convert(np.asarray(operand, float), dtype)[()]
    return operand
