"""Reductions over indices."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from pmlang import lang
from pmlang.errors import GraphError
from pmlang.lang.expressions import domain_of, index
from pmlang.lang.mistakes import refuse_misspelt
from pmlang.lang.node import Node
from pmlang.lang.scope import user_source
from pmlang.lang.variables import as_dtype


class GroupNode(Node):
    """Combines an expression's values over some indices. The rest of its domain remains, in order.

    `dtype` names the accumulator's type. Without it, sums and products widen as NumPy's do.
    """

    takes_one_index: ClassVar[bool] = False

    def __init__(
        self,
        indices: index | Sequence[index],
        expr: Any = None,
        name: str | None = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        op_name = type(self).__name__
        is_listed = isinstance(indices, Iterable) and not isinstance(indices, Node)
        over: list[Any] = list(indices) if is_listed else [indices]
        usage = f"write pm.{op_name}([i], x[i])"
        if op_name in ("max", "min"):
            usage += f", or for two values pm.{op_name}imum(a, b)"
        for candidate in over:
            if not isinstance(candidate, index):
                message = f"{op_name} reduces over indices, and {lang.printer.mention(candidate)} isn't one"
                raise GraphError(f"{message}; {usage}", user_source())
        is_pair = op_name in ("max", "min") and not is_listed and over[0] not in set(domain_of([expr]))
        if expr is None or is_pair:
            raise GraphError(f"{op_name} needs an expression of its indices; {usage}", user_source())
        if len(set(over)) != len(over):
            raise GraphError(f"{op_name} is given the same index twice", user_source())
        if self.takes_one_index and len(over) != 1:
            raise GraphError(f"{op_name} takes one index, not {len(over)}", user_source())
        refuse_misspelt(op_name, kwargs, ("dtype", "name"))
        if dtype is not None:
            kwargs["dtype"] = as_dtype(dtype).name
        super().__init__(over, expr, name=name, op_name=op_name, **kwargs)
        reduced = set(over)
        self.domain = tuple(index for index in domain_of([expr, *over]) if index not in reduced)
        for kept in self.domain:
            if parent := next((other for other in kept.domain if other in reduced), None):
                message = f"the bounds of '{kept.name}' depend on '{parent.name}'"
                raise GraphError(f"{message}, so {op_name} must go over both or neither", user_source())
        self._shape = None if self.domain else ()


class sum(GroupNode):
    """The sum; 0 over an empty range."""


class prod(GroupNode):
    """The product; 1 over an empty range."""


class max(GroupNode):
    """The greatest value, or NaN if there is one."""


class min(GroupNode):
    """The least value, or NaN if there is one."""


class argmax(GroupNode):
    """The index's value at the first greatest element."""

    takes_one_index = True


class argmin(GroupNode):
    """The index's value at the first least element."""

    takes_one_index = True


class bitreverse(GroupNode):
    """The integer whose bits, from the highest, are the low bits of the values."""


def mean(indices: index | Sequence[index], expr: Any = None, name: str | None = None) -> Node:
    """The sum over some indices, divided by how many values it has; NaN over an empty range."""
    total = sum(indices, None if expr is None else lang.element_types.widened(expr))
    result = lang.element_types.cast_like(total / sum(total.args[0], 1), expr)
    return result if name is None else result.set_name(name)
