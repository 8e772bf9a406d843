"""What the tables of operators share.

An operator takes PyTorch's own arguments, with variables for tensors, and gives the results of templates.
A size may be a number or a node. No gradient is written by hand: those that PyTorch doesn't decompose are
derived from the forward formula.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pmlang import lang as pm
from pmlang import ops
from pmlang.ir.dtypes import DType
from pmlang.lang.gradient import backward, gradient
from pmlang.lang.node import Size, map_nodes
from pmlang.lang.scope import listed
from pmlang.ops.defining import Operand, assign
from pmlang.passes.grad import weighted_sum

Operator = Callable[..., Any]


def call_for(
    count: int, template: type[pm.Template], /, *operands: Operand, **settings: Any
) -> list[Operand]:
    """A template's results. They and it join the graph, unlike the size arithmetic around them."""
    with listed():
        template(*operands, *(outs := [pm.output() for _ in range(count)]), **settings)
    return outs


def call(template: type[pm.Template], /, *operands: Operand, **settings: Any) -> Operand:
    return call_for(1, template, *operands, **settings)[0]


def formula(name: str, function: Operator) -> Operator:
    """A function of whole arrays that the library has no template for, as a layer of its own."""

    def define_graph(self: pm.Template, *operands: Operand) -> None:
        assign(operands[-1], function(*operands[:-1]))

    return partial(call, type(name, (pm.Template,), {"define_graph": define_graph}))


def map_tensors(change: Operator, arguments: Any) -> Any:
    """Sizes among the arguments may be nodes too, and stay."""
    return map_nodes(lambda x: change(x) if is_tensor(x) else x, arguments)


def is_tensor(value: Any) -> bool:
    return isinstance(value, pm.input | pm.state | pm.output)


def reshaped(x: Operand, shape: Sequence[Size]) -> Operand:
    return x if x.dims == tuple(shape) else call(ops.tensor_reshape, x, new_shape=tuple(shape))


def expanded(x: Operand, shape: Sequence[Size]) -> Operand:
    """A tensor or a number, broadcast to a shape."""
    is_full = is_tensor(x) and x.dims == tuple(shape)
    return x if is_full else call(ops.tensor_expand, x, new_shape=tuple(shape))


def transposed(x: Operand, order: Sequence[int]) -> Operand:
    return x if list(order) == list(range(len(order))) else call(ops.tensor_transpose, x, perm=tuple(order))


def cast(dtype: DType, x: Operand) -> Operand:
    """With a declared type, which the operators that read it may ask for."""
    if x.dtype is not None and x.dtype == dtype:
        return x
    converted = call(ops.elem_cast, x, to=dtype.name)
    converted.kwargs["dtype"] = dtype.name
    return converted


def along_axes(function: Operator) -> Operator:
    """An operator that takes axes. In PyTorch, a scalar has an axis 0 too."""

    def on_vectors(*args: Any, **named: Any) -> Any:
        return function(*map_tensors(lambda x: reshaped(x, x.dims or (1,)), args), **named)

    return on_vectors


def derived(function: Operator, incoming: Operand, *operands: Operand) -> list[Operand]:
    """The gradient of each operand of a function, given that of its result."""
    copies = [call(ops.tensor_copy, operand) for operand in operands]  # one tensor may be given twice
    sweep = backward(weighted_sum(function(*copies), incoming), copies)
    return [call(ops.tensor_copy, gradient(sweep, position)) for position in range(len(operands))]


def backward_of(function: Operator, unused: int = 0) -> Operator:
    """The operator that takes a gradient and then a function's own arguments, with a few more at the end."""
    return lambda g, x, *rest: derived(lambda x: function(x, *rest[: len(rest) - unused]), g, x)[0]
