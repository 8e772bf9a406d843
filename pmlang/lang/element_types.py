"""Nodes that follow an operand's element type, which isn't known until the graph is bound.

Where types are left to the data, as in lowering, the two conversions do nothing.
"""

from __future__ import annotations

from typing import Any

from pmlang.ir import build
from pmlang.ir.dtypes import FLOAT16, FLOAT32, DType
from pmlang.ir.primitives import identity
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.meaning import compute
from pmlang.lang.node import Node
from pmlang.lang.sizes import as_tuple
from pmlang.lang.terms import Term
from pmlang.lang.variables import placeholder, write


class Conversion(Node):
    """Its first operand, in a type that it chooses."""

    def __init__(self, value: Any, *others: Any) -> None:
        super().__init__(value, *others, op_name=type(self).__name__)
        self.domain = value.domain if isinstance(value, Node) else ()
        self._shape = value.dims if isinstance(value, Node) and not value.domain else None


class widened(Conversion):
    """`widened(x)`: as a real number of 32 bits or more, whose squares and sums neither overflow nor wrap."""


class cast_like(Conversion):
    """`cast_like(x, *models)`: in the type in which the models meet, if that is floating-point.

    A model that is None is left out.
    """

    def __init__(self, value: Any, *models: Any) -> None:
        super().__init__(value, [each for each in models if each is not None])


class lowest_of(Node):
    """The least value of an array's type."""

    def __init__(self, array: Any) -> None:
        super().__init__(array, op_name="lowest_of")
        self._shape = ()


def _converted(term: Term, dtype: DType, run: Elaboration) -> Term:
    builder = run.builder
    if builder.is_open or term.weak or dtype.kind != "f" or builder.storage(dtype) == term.expr.dtype:
        return term
    return builder.store(builder.cast(term, dtype))


@compute.register
def _(node: widened, run: Elaboration) -> Term:
    term = run.term(node.args[0])
    real = run.builder.common_type([term], "exp").dtype
    return _converted(term, FLOAT32 if real == FLOAT16 else real, run)


@compute.register
def _(node: cast_like, run: Elaboration) -> Term:
    term, *models = map(run.term, [node.args[0], *as_tuple(node.args[1])])
    dtype, weak = run.builder.common_type(models or [term])
    return term if weak else _converted(term, dtype, run)


@compute.register
def _(node: lowest_of, run: Elaboration) -> Term:
    (array,) = node.args
    if run.builder.is_open:
        variable = array.variable if isinstance(array, write) else array
        declared = variable.dtype if isinstance(variable, placeholder) else None
        return run.builder.constant(identity("max", declared or FLOAT32))
    term = run.term(array)
    return Term((), build.constant(identity("max", term.expr.dtype), term.expr.dtype), (), term.weak)
