"""Host steps: named functions from a fixed table, which turn actual values into arrays and sizes.

They do the work that no formula can, such as building a table of neighbours. A node holds only the
function's name and plain data, so it can be stored. No gradient passes through one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pmlang.errors import GraphError, PmlangError, UnknownNameError
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.meaning import compute
from pmlang.lang.node import Node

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
    """A step that counts rows."""

    def __init__(self, function: Callable[..., Any], /, *operands: Any) -> None:
        super().__init__(function, *operands)
        self._shape = ()


@compute.register
def _(node: host_step, run: Elaboration) -> Any:
    if run.compiling:
        run.data_dependent.discard(node)  # the feeds that it comes from are now built in
        return run.python(node)
    return node.apply(run.python(node.args))
