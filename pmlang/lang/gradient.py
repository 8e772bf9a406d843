"""Nodes that stand for derivatives. They are worked out once sizes and types are bound."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pmlang.errors import DTypeError, ShapeError, UnsupportedError
from pmlang.ir import Tensor, build
from pmlang.ir.build import whole
from pmlang.ir.dtypes import kind_of
from pmlang.ir.gradient import gradients
from pmlang.ir.tapes import UncappedLoopError
from pmlang.lang.functions import NonLinear
from pmlang.lang.meaning import compute
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.meaning.terms import Term
from pmlang.lang.meaning.types import NeedsIntegers
from pmlang.lang.node import Node, Shape
from pmlang.lang.printer import mention
from pmlang.lang.variables import state


class stop_gradient(NonLinear):
    """`x`, counted as a constant by `grad`."""

    @property
    def op(self) -> str:
        return "pos"


class backward(Node):
    """One sweep from a scalar loss back to some variables. A state is taken as it enters the call."""

    _reads_operands = False

    def __init__(self, loss: Node, variables: Sequence[Node], name: str | None = None) -> None:
        versions = [variable if isinstance(variable, state) else variable.latest for variable in variables]
        super().__init__(loss.latest, *versions, name=name, op_name="backward")


class gradient(Node):
    """The derivative of a sweep's loss with respect to the variable at `position`."""

    def __init__(self, sweep: backward, position: int, name: str | None = None) -> None:
        super().__init__(sweep, name=name, op_name="gradient", position=position)

    @property
    def variable(self) -> Node:
        return self.args[0].args[1 + self.kwargs["position"]]

    @property
    def dims(self) -> Shape:
        return self.variable.dims

    @property
    def has_shape(self) -> bool:
        return self.variable.has_shape


@compute.register
def _(node: stop_gradient, run: Elaboration) -> Term:
    term = run.term(node.args[0])
    body = run.builder.bounded(term, run.builder.operand(term, term.expr.dtype))
    out = run.builder.tabulate(term.shape, body)  # not `store`: no `where` may take it in
    return Term(term.shape, whole(out), term.domain, term.weak)


@compute.register
def _(node: gradient, run: Elaboration) -> Term:
    return run.value(node.args[0])[node.kwargs["position"]]


@compute.register
def _(node: backward, run: Elaboration) -> tuple[Term, ...]:
    run = run if run.compiling else _symbolic(run)
    builder, (loss, *variables) = run.builder, node.args
    result = run.term(loss)
    if result.size != 1:
        raise ShapeError(f"a loss must be one number, but {mention(loss)} has shape {result.shape}")
    tensors = [_differentiable(variable, run) for variable in variables]
    totals: Sequence[Tensor | None] = [None] * len(tensors)
    if kind_of(result.expr.dtype) in "fcO":
        root = builder.tensor_of(result)
        program = builder.program("", {member.name: member for member in (root, *tensors)})
        stops = [value.tensor for known, value in run.values.items() if isinstance(known, stop_gradient)]
        try:
            totals = gradients(program, root, tensors, set(stops), builder)
        except UncappedLoopError:
            if run.builds_in_integers:
                raise
            raise NeedsIntegers from None  # the trips are then built in too
    return tuple(
        Term(tensor.shape, build.constant(0, tensor.dtype) if total is None else whole(total))
        for tensor, total in zip(tensors, totals)
    )


def _symbolic(run: Elaboration) -> Elaboration:
    """A second walk that adds to the same Program, in which fed floats are inputs and not constants."""
    twin = Elaboration(run.graph, run.feeds, compiling=True, builds_in_integers=True)
    twin.builder, twin.arrays, twin.origins = run.builder, run.arrays, run.origins
    return twin


def _differentiable(variable: Node, run: Elaboration) -> Tensor:
    value: Any = run.value(variable)
    if isinstance(value, int):
        raise DTypeError(
            f"a gradient needs real floating-point values, but {mention(variable)} is an integer"
        )
    tensor = value.tensor if isinstance(value, Term) else None
    if tensor is None or tensor in run.builder.guarded:
        raise UnsupportedError(
            f"{mention(variable)} has no array of its own here, so nothing can be differentiated by it"
        )
    if kind_of(tensor.dtype) not in "fO":
        raise DTypeError(
            f"a gradient needs real floating-point values, but {mention(variable)} is {tensor.dtype}"
        )
    if variable in run.caller.values:
        raise UnsupportedError(f"{mention(variable)} goes through Python code, which can't be differentiated")
    return tensor
