"""General Python operations. They run on the host, and have no meaning on an accelerator."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pmlang.errors import GraphError
from pmlang.lang import sizes
from pmlang.lang.expressions import HostObject, func_op, operation
from pmlang.lang.node import Node
from pmlang.lang.scope import user_source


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
