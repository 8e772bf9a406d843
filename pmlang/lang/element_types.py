"""Nodes that follow an operand's element type, which isn't known until the graph is bound."""

from __future__ import annotations

from typing import Any

from pmlang.lang.elaboration import Elaboration
from pmlang.lang.meaning import compute
from pmlang.lang.node import Node
from pmlang.lang.sizes import as_tuple
from pmlang.lang.terms import Term


class Conversion(Node):
    """Its first operand, in a type that it chooses."""

    def __init__(self, value: Any, *others: Any) -> None:
        super().__init__(value, *others, op_name=type(self).__name__)
        self.domain = value.domain if isinstance(value, Node) else ()
        self._shape = value.dims if isinstance(value, Node) and not value.domain else None


class widened(Conversion):
    """`widened(x)`: as a real number of 32 bits or more, whose squares and sums neither overflow nor wrap."""


class widened_if_real(Conversion):
    """`widened_if_real(x)`: a 16-bit float as float32, and any other type as it is."""


class cast_like(Conversion):
    """`cast_like(x, *models)`: in the type in which the models meet, if that is floating-point.

    A model that is None is left out.
    """

    def __init__(self, value: Any, *models: Any) -> None:
        super().__init__(value, [model for model in models if model is not None])


class lowest_of(Node):
    """The least value of an array's type."""

    def __init__(self, array: Any) -> None:
        super().__init__(array, op_name="lowest_of")
        self._shape = ()


@compute.register
def _(node: widened, run: Elaboration) -> Term:
    return run.builder.widened(run.term(node.args[0]))


@compute.register
def _(node: widened_if_real, run: Elaboration) -> Term:
    return run.builder.widened(run.term(node.args[0]), only_real=True)


@compute.register
def _(node: cast_like, run: Elaboration) -> Term:
    return run.builder.cast_like(run.term(node.args[0]), list(map(run.term, as_tuple(node.args[1]))))


@compute.register
def _(node: lowest_of, run: Elaboration) -> Term:
    return run.builder.lowest_of(run.term(node.args[0]))
