"""What runs on the host: general Python operations, and host steps.

A host step is a named function from a fixed table, which does work that no formula can, such as listing the
positions of a mask. Its node holds only that name and plain data, so it can be stored. It has no gradient.
"""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pmlang.errors import GraphError, PmlangError, ShapeError, UnknownNameError
from pmlang.ir.dtypes import BOOL, INT32, INT64, Array
from pmlang.ir.primitives import PRIMITIVES, Typing
from pmlang.lang import sizes
from pmlang.lang.expressions import HostObject, Operation, func_op, indices, operation, var_index
from pmlang.lang.node import Node, show_shape
from pmlang.lang.printer import mention
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.lang.variables import placeholder, temp, write


def nodeop(target: Callable[..., Any] | None = None, **settings: Any) -> Callable[..., Any]:
    """Decorate a function so that calling it makes a node, which calls it when the graph runs."""
    if target is None:
        return functools.partial(nodeop, **settings)

    @functools.wraps(target)
    def deferred(*args: Any, **kwargs: Any) -> func_op:
        return func_op(target, *args, **settings, **kwargs)

    return deferred


def _deferred_operator(op: str) -> Callable[..., Node]:
    def deferred(a: Any, b: Any, name: str | None = None, **kwargs: Any) -> Node:
        return operation(op, (a, b), name=name, **kwargs)

    return deferred


def _identity(value: Any) -> Any:
    return value


def _assert(condition: Any, message: str | None, args: tuple[Any, ...], value: Any) -> Any:
    if not condition:
        raise AssertionError(*([] if message is None else [message % args if args else message]))
    return value


_identity.__name__, _assert.__name__ = "identity", "assert_"

# The functions that a file may name. None of them reaches code or attributes.
BUILT_IN: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        _identity,
        _assert,
        int,
        operator.contains,
        operator.getitem,
        sizes.same_size,
        sizes.checked_size,
        sizes.broadcast_size,
    )
}

add, sub, mul, pow_ = map(_deferred_operator, ("add", "sub", "mul", "pow"))
identity = nodeop(_identity)
int_ = nodeop(int)
contains = nodeop(operator.contains)
str_format = nodeop(str.format)
import_ = nodeop(importlib.import_module)
call = nodeop(operator.call)


def assert_(condition: Any, message: str | None = None, *args: Any, val: Any = None, **kwargs: Any) -> Node:
    """Gives `val`, or raises `AssertionError(message % args)`."""
    return func_op(_assert, condition, message, args, val, **kwargs)


class predicate(HostObject):
    """Evaluates the condition, and then only `x` or only `y`."""

    def __init__(self, condition: Any, x: Any, y: Any = None, **kwargs: Any) -> None:
        super().__init__(condition, x, y, op_name="predicate", **kwargs)


class try_(HostObject):
    """Gives `node`'s value, or the fallback for the exception that it raises. `finally_` always runs."""

    def __init__(
        self,
        node: Node,
        except_: Sequence[tuple[type[BaseException], Any]] | None = None,
        finally_: Node | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(node, list(except_ or ()), finally_, op_name="try_", **kwargs)


class lazy_constant(HostObject):
    """Calls a function on first use, and keeps the result across calls."""

    def __init__(self, function: Callable[[], Any], **kwargs: Any) -> None:
        if not callable(function):
            raise GraphError(f"lazy_constant needs a function, not {function!r}", user_source())
        super().__init__(op_name="lazy_constant", **kwargs)
        self.function = function
        self.results: list[Any] = []

    def result(self) -> Any:
        if not self.results:
            self.results.append(self.function())
        return self.results[0]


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


Columns = tuple[Array, ...]  # vectors of integers


@step
def column_length(columns: Columns, *checked_sizes: int) -> int:
    return len(columns[0])


@step
def column_of(columns: Columns, position: int) -> Array:
    return columns[position].astype(INT32 if columns[position].max(initial=0) < 2**31 else INT64)


def found(function: Callable[..., Columns], count: int, *operands: Any, checks: Any = ()) -> list[host_step]:
    """The first `count` columns that a step gives, which have one length. `checks` are sizes to work out."""
    columns = host_step(function, *operands)
    length = host_size(column_length, columns, *checks)
    return [host_step(column_of, columns, position, shape=(length,)) for position in range(count)]


@step
def nonzero_places(data: Any) -> Columns:
    return np.nonzero(np.atleast_1d(data))


def is_mask(key: Any) -> bool:
    """Whether it is a whole array that is evidently boolean: declared so, or made by a test."""
    if not isinstance(key, Node) or key.domain or not key.dims:
        return False
    while True:
        if isinstance(key, write):
            key = key.variable if key.variable.dtype else key.args[0]
        elif isinstance(key, placeholder):
            return key.dtype == BOOL
        elif not isinstance(key, Operation | func_op) or key.op not in PRIMITIVES:
            return False
        elif PRIMITIVES[key.op].typing is Typing.BITS:
            key = key.args[0]
        else:
            return PRIMITIVES[key.op].typing is Typing.TEST


def masked(array: Node, mask: Node) -> Node:
    """NumPy's array[mask], for a mask that has the shape of the leading axes."""
    rank = len(mask.dims)
    if not 0 < rank <= len(array.dims):
        message = f"a mask of shape {show_shape(mask.dims)} doesn't fit {mention(array)}"
        raise ShapeError(f"{message}, of shape {show_shape(array.dims)}", user_source())
    what = f"the sizes of {mention(array)} and of its mask"
    checks = [same_size(*sizes, what) for sizes in zip(array.dims, mask.dims)]
    places = found(nonzero_places, rank, mask, checks=checks)
    result = temp(shape=(*places[0].dims, *array.dims[rank:]))
    k, *rest = indices(*result.dims)
    result[k, rest] = var_index(array, [*(place[k] for place in places), *rest])
    return result.latest
