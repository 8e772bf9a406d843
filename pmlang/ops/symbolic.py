"""Arithmetic on values that may be numbers or nodes, which adds a node only where it must."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Any

from pmlang import lang
from pmlang.lang import Node
from pmlang.lang.node import Size
from pmlang.lang.scope import unlisted


def all_of(conditions: Iterable[Any]) -> Any:
    """The conjunction, or None if there is no condition."""
    listed = list(conditions)
    return reduce(operator.and_, listed) if listed else None


def guarded(condition: Any, value: Any, otherwise: Any) -> Any:
    """`where`, for a condition that is None if it always holds."""
    return value if condition is None else lang.where(condition, value, otherwise)


def is_number(value: Any, number: float) -> bool:
    """Whether a value is known now to be this number."""
    return not isinstance(value, Node) and value == number


def scaled(value: Any, factor: Any) -> Any:
    return value if is_number(factor, 1) else value * factor


def shifted(value: Any, offset: Any) -> Any:
    return value if is_number(offset, 0) else value + offset


def raveled(subscripts: Iterable[Any], sizes: Iterable[Size], outer: Any = 0) -> Any:
    """An element's position in row-major order, where `outer` counts the whole arrays before its own."""
    for subscript, size in zip(subscripts, sizes):
        outer = outer * size + subscript
    return outer


def choose(condition: Size, a: Size, b: Size) -> Size:
    """`a if condition else b`, for sizes that may be symbolic."""
    if not isinstance(condition, Node):
        return a if condition else b
    with unlisted():
        return lang.where(condition, a, b)


def is_equal(a: Size, b: Size) -> Size:
    with unlisted():
        return a is b or (lang.equal(a, b) if isinstance(a, Node) or isinstance(b, Node) else a == b)


def greatest(a: Size, b: Size) -> Size:
    with unlisted():
        return lang.maximum(a, b) if isinstance(a, Node) or isinstance(b, Node) else max(a, b)


def least(a: Size, b: Size) -> Size:
    with unlisted():
        return lang.minimum(a, b) if isinstance(a, Node) or isinstance(b, Node) else min(a, b)
