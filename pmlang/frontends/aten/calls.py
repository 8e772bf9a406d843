"""What the tables of operators share.

An operator takes PyTorch's own arguments, with nodes for tensors. No gradient is written by hand: those
that PyTorch doesn't decompose are derived from the forward formula.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pmlang import lang as pm
from pmlang import ops
from pmlang.lang.gradient import backward, gradient
from pmlang.lang.node import map_nodes
from pmlang.ops.defining import Operand
from pmlang.passes.grad import weighted_sum

Operator = Callable[..., Any]


def call(template: type[pm.Template], /, *operands: Operand, **settings: Any) -> Operand:
    """A library template's result."""
    template(*operands, out := pm.temp(), **settings)
    return out


def call_for_two(template: type[pm.Template], /, *operands: Operand, **settings: Any) -> list[Operand]:
    template(*operands, *(outs := [pm.temp(), pm.temp()]), **settings)
    return outs


def along_axes(function: Operator) -> Operator:
    """An operator that takes axes. In PyTorch, a scalar has an axis 0 too."""

    def on_vectors(*args: Any, **named: Any) -> Any:
        return function(*map_nodes(lambda x: x if x.dims else pm.reshape(x, (1,)), args), **named)

    return on_vectors


def derived(function: Operator, incoming: Operand, *operands: Operand) -> list[Operand]:
    """The gradient of each operand of a function, given that of its result."""
    copies = [call(ops.tensor_copy, operand) for operand in operands]  # one tensor may be given twice
    sweep = backward(weighted_sum(function(*copies), incoming), copies)
    return [gradient(sweep, position) for position in range(len(operands))]


def backward_of(function: Operator, unused: int = 0) -> Operator:
    """The operator that takes a gradient and then a function's own arguments, with a few more at the end."""
    return lambda g, x, *rest: derived(lambda x: function(x, *rest[: len(rest) - unused]), g, x)[0]
