"""Checks of operands' shapes and of settings.

A check of symbolic sizes is made only if the size that it returns is used.
"""

from __future__ import annotations

from collections.abc import Collection

from pmlang.errors import GraphError, ShapeError, UnsupportedError
from pmlang.lang.node import Node, Shape, Size, show_shape
from pmlang.lang.printer import mention
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import checked_size, same_size
from pmlang.ops.defining import Operand, dims_of
from pmlang.ops.symbolic import is_number


class SizeNeededError(UnsupportedError):
    """A symbolic size where only a number will do."""


def known_size(size: Size, what: str) -> int:
    """A size that decides how many statements there are, and so can't wait until the graph is called."""
    if isinstance(size, Node):
        raise SizeNeededError(f"{what} must be a number, but is the size '{size.name}'", user_source())
    return size


def one_of(value: str, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise GraphError(f"{what} must be one of {', '.join(choices)}, not {value!r}", user_source())
    return value


def at_least(size: Size, minimum: int, what: str) -> Size:
    with unlisted():
        return checked_size(size, size >= minimum, f"{what} must be at least {minimum}")


def per_group(count: Size, groups: Size, what: str, groups_are: str = "groups") -> Size:
    """`count / groups`, which must be whole."""
    if is_number(groups, 1):
        return count
    groups = at_least(groups, 1, groups_are)
    with unlisted():
        return checked_size(
            count // groups, count % groups < 1, f"{groups_are} must divide the number of {what}"
        )


def require_rank(operand: Operand, fewest: int, most: int | None, layout: str) -> Shape:
    """The operand's sizes, which must be as many as `layout` describes."""
    dims = dims_of(operand)
    if len(dims) < fewest or (most is not None and len(dims) > most):
        message = f"{mention(operand)} must have the axes {layout}, but has shape {show_shape(dims)}"
        raise ShapeError(message, user_source())
    return dims


def same_shape(operand: Operand, shape: Shape, what: str) -> Shape:
    """The operand's sizes, which must be `shape`. `what` says whose shape that is."""
    dims = dims_of(operand)
    if len(dims) != len(shape):
        message = f"{mention(operand)} has shape {show_shape(dims)}, but {what} has {show_shape(shape)}"
        raise ShapeError(message, user_source())
    sizes = f"the sizes of {what} and {mention(operand)} on axis"
    return tuple(same_size(a, b, f"{sizes} {axis}") for axis, (a, b) in enumerate(zip(shape, dims)))


def per_channel(vector: Operand | None, channels: Size) -> Size:
    """The number of channels, for each of which `vector` must hold one value unless it is None."""
    if vector is None:
        return channels
    is_scalar = isinstance(vector, Node) and not vector.dims
    (length,) = (1,) if is_scalar else require_rank(vector, 1, 1, "(channels,)")
    return same_size(channels, length, f"the number of channels and the length of '{vector.name}'")


def axis_sizes(*layouts: tuple[Operand | None, str]) -> list[Size]:
    """The size of each axis, in order of appearance. A layout such as "rows columns" names an operand's.

    Axes of one name must agree. An operand that is None is left out.
    """
    sizes: dict[str, Size] = {}
    owners: dict[str, str] = {}
    for operand, layout in layouts:
        if operand is None:
            continue
        axes = layout.split()
        for axis, size in zip(axes, require_rank(operand, len(axes), len(axes), f"({', '.join(axes)})")):
            what = f"the {axis} of '{owners.setdefault(axis, operand.name)}' and of '{operand.name}'"
            sizes[axis] = same_size(sizes.get(axis, size), size, what)
    return list(sizes.values())
