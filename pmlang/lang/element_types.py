"""Nodes that follow an operand's element type, which isn't known until the graph is bound.

Where types are left to the data, as in lowering, only the declared type of a variable is known.
"""

from __future__ import annotations

from typing import Any

from pmlang.ir import build
from pmlang.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, OPEN, DType, ValueType, promote
from pmlang.ir.primitives import identity
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import var_index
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


def _type_of(operand: Any, run: Elaboration) -> ValueType | None:
    if not run.builder.is_open:
        return run.term(operand).type
    array = operand.args[0] if isinstance(operand, var_index) else operand
    variable = array.variable if isinstance(array, write) else array
    declared = variable.dtype if isinstance(variable, placeholder) else None
    return None if declared is None else ValueType(declared)


def _converted(term: Term, dtype: DType, run: Elaboration) -> Term:
    if term.weak or dtype.kind != "f" or run.builder.storage(dtype) == term.expr.dtype != OPEN:
        return term
    return run.builder.store(run.builder.cast(term, dtype))


@compute.register
def _(node: widened, run: Elaboration) -> Term:
    term, own = run.term(node.args[0]), _type_of(node.args[0], run)
    if own is None or (own.dtype.kind not in "biu" and own.dtype != FLOAT16):
        return term
    return _converted(term, FLOAT32 if own.dtype == FLOAT16 else FLOAT64, run)


@compute.register
def _(node: cast_like, run: Elaboration) -> Term:
    term, types = run.term(node.args[0]), [_type_of(each, run) for each in as_tuple(node.args[1])]
    known = [each for each in types if each is not None]
    if not types or known != types:
        return term
    dtype, weak = promote(known)
    is_idle = weak or (run.builder.is_open and dtype != FLOAT16)  # only float16 was widened from a real type
    return term if is_idle else _converted(term, dtype, run)


@compute.register
def _(node: lowest_of, run: Elaboration) -> Term:
    (array,) = node.args
    if run.builder.is_open:
        declared = _type_of(array, run)
        return run.builder.constant(identity("max", declared.dtype if declared else FLOAT32))
    term = run.term(array)
    return Term((), build.constant(identity("max", term.expr.dtype), term.expr.dtype), (), term.weak)
