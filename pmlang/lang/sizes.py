"""Shape rules for sizes that may be symbolic. What can't be checked now is checked when sizes are bound."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from pmlang import lang
from pmlang.errors import ShapeError
from pmlang.ir.sizes import is_equal
from pmlang.lang.expressions import func_op
from pmlang.lang.node import Node, Shape, Size, as_position
from pmlang.lang.scope import unlisted, user_source


def same_size(a: Size, b: Size, what: str) -> Size:
    """The size that `a` and `b` must both be. `what` names them in the error."""
    if a is b:
        return a
    if isinstance(a, Node) or isinstance(b, Node):
        with unlisted():
            return func_op(same_size, a, b, what)
    if not is_equal(a, b):
        raise ShapeError(f"{what} must be equal, but are {a} and {b}", user_source())
    return a


def checked_size(size: Size, condition: Size, message: str) -> Size:
    """`size`, which is only valid if `condition` holds."""
    if isinstance(condition, Node):
        with unlisted():
            return func_op(checked_size, size, condition, message)
    if not condition:
        raise ShapeError(message, user_source())
    return size


def broadcast_size(a: Size, b: Size) -> Size:
    if a is b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, Node) or isinstance(b, Node):
        with unlisted():
            return func_op(broadcast_size, a, b)
    if is_equal(a, 1) or is_equal(b, 1):  # an open size may be
        return b if is_equal(a, 1) else a
    if not is_equal(a, b):
        raise ShapeError(f"axes of sizes {a} and {b} don't broadcast", user_source())
    return a


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    aligned = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    try:
        return tuple(reduce(broadcast_size, sizes) for sizes in zip(*aligned))
    except ShapeError as error:
        raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} don't broadcast", error.at) from None


def matmul_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ShapeError("a matrix product needs arrays, not scalars", user_source())
    same_size(a[-1], b[-2:][0], "the inner sizes of a matrix product")
    return broadcast_shape(a[:-2], b[:-2]) + a[-2:-1] + b[1:][-1:]


def element_count(shape: Shape) -> Size:
    with unlisted():
        return reduce(lambda count, size: size if count == 1 else count * size, shape, 1)


def as_tuple(setting: Any) -> tuple[Any, ...]:
    """One value, a sequence or an array of them, as a flat tuple."""
    values = np.ravel(setting).tolist() if isinstance(setting, np.ndarray | np.generic) else setting
    return tuple(values) if isinstance(values, tuple | list | range) else (values,)


def as_sizes(setting: Any) -> Shape:
    """One integer or node, or several, as a tuple."""
    sizes = tuple(map(as_position, as_tuple(setting)))
    for size in sizes:
        if not isinstance(size, int | Node):
            raise ShapeError(f"expected whole numbers, not {setting!r}", user_source())
    return sizes


def as_axis(axis: int, rank: int) -> int:
    """An axis counted from either end, as a position from the first."""
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} in an array of {rank} axes", user_source())
    return int(axis) % rank


def without_ellipsis(parts: Sequence[Any], rank: int) -> list[Any]:
    """A key with whole slices for its ellipsis, or at its end, so that it has a part for every axis."""
    gap = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    before, after = parts[:gap], parts[gap + 1 :]
    return [*before, *[slice(None)] * (rank - len(before) - len(after)), *after]


def slice_ends(start: Size, stop: Size, step: int, size: Size) -> tuple[Size, Size]:
    """What `slice.indices` gives, for sizes that needn't be numbers."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (
        default if end is None else _clipped(low, high, end + size * (end < 0))
        for end, default in zip((start, stop), (low, high) if step > 0 else (high, low))
    )
    return first, last


def _clipped(low: Size, high: Size, size: Size) -> Size:
    if any(isinstance(part, Node) for part in (high, size)):
        return lang.functions.clip(low, high, size)
    return min(high, max(low, size))
