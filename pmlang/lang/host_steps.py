"""Host steps: named functions from a fixed table, which turn actual values into arrays and sizes.

They do the work that no formula can, such as building a table of neighbours. A node holds only the
function's name and plain data, so it can be stored. No gradient passes through one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pmlang.errors import GraphError, PmlangError, UnknownNameError
from pmlang.ir import build
from pmlang.ir.primitives import identity
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import domain_of
from pmlang.lang.meaning import compute
from pmlang.lang.node import Node
from pmlang.lang.terms import Term, align, extents_of, over

Function = TypeVar("Function", bound=Callable[..., Any])

STEPS: dict[str, Callable[..., Any]] = {}


def step(function: Function) -> Function:
    """Enter a function in the table. It must be pure, and its name becomes part of the file format."""
    STEPS[function.__name__] = function
    return function


class host_step(Node):
    """The result of a function of the table: an array of the given shape, or an object for other steps.

    An array that serves as subscripts holds only valid ones, or -1 under a guard.
    """

    def __init__(self, function: Callable[..., Any], /, *operands: Any, **kwargs: Any) -> None:
        if STEPS.get(function.__name__) is not function:
            raise GraphError(f"'{function.__name__}' isn't in the table of host steps")
        super().__init__(*operands, op_name=function.__name__, **kwargs)

    def apply(self, operands: Sequence[Any]) -> Any:
        """The result for some actual values. Any thread may ask."""
        try:
            if self.op_name not in STEPS:
                raise UnknownNameError.among(self.op_name, STEPS, "there is no host step")
            return STEPS[self.op_name](*operands)
        except PmlangError as error:
            error.at = error.at or self.source
            raise
        except (TypeError, ValueError, LookupError, AttributeError) as error:  # as from a damaged file
            raise GraphError(
                f"the host step '{self.name}' can't take its operands: {error}", self.source
            ) from error


class host_size(host_step):
    """A step that counts rows. Compiled code takes them in blocks, unless their number `is_small`."""

    def __init__(self, function: Callable[..., Any], /, *operands: Any, is_small: bool = False) -> None:
        super().__init__(function, *operands, is_small=is_small)
        self._shape = ()


class real_rows(Node):
    """`value` where a condition holds, and elsewhere the number that the reduction `fold` ignores."""

    def __init__(self, condition: Node, value: Any, fold: str) -> None:
        super().__init__(value, condition, op_name="real_rows", fold=fold)
        self.domain = domain_of(self.args)


@compute.register
def _(node: host_step, run: Elaboration) -> Any:
    if run.compiling:
        run.data_dependent.discard(node)  # the feeds that it comes from are now built in
        return run.python(node)
    return node.apply(run.python(node.args))


@compute.register
def _(node: real_rows, run: Elaboration) -> Term:
    value, condition = align([run.term(argument) for argument in node.args], lambda _: f"'{node.name}'")
    dtype = value.expr.dtype
    neutral = Term((), build.constant(identity(node.kwargs["fold"], dtype), dtype), (), value.weak)
    return run.builder.store(run.builder.where(condition, value, over(neutral, extents_of([value]))))
