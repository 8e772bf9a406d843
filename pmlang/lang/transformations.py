"""Whole-array transformations, with NumPy's meanings.

Each gives its shape, for sizes that may be symbolic, and where each element comes from once they are bound.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang.errors import ShapeError
from pmlang.ir import Affine, ravel, unravel
from pmlang.ir.sizes import is_equal
from pmlang.lang.expressions import rounded_down
from pmlang.lang.node import Node, Shape, is_concrete, show_shape
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_axis, as_sizes, checked_size, element_count, same_size

Position = tuple[Affine, ...]


class Transformation(Node):
    """Its args are arrays, and its kwargs are the keywords of `result_shape` and `origin`."""

    def __init__(
        self, *arrays: Any, name: str | None = None, graph: Node | None = None, **settings: Any
    ) -> None:
        shape, arrays = None, (*arrays[:1], *map(rounded_down, arrays[1:]))  # the rest are subscripts
        if all(array.has_shape for array in arrays if isinstance(array, Node)):
            with unlisted():
                shapes = [array.dims if isinstance(array, Node) else np.shape(array) for array in arrays]
                shape = self.result_shape(*shapes, **settings)
        super().__init__(*arrays, name=name, graph=graph, op_name=type(self).__name__, **settings)
        self._shape = shape

    def result_shape(self, *shapes: Any, **settings: Any) -> Shape:
        raise NotImplementedError

    def origin(self, at: Position, result: Shape, source: Shape, *unused: Any, **settings: Any) -> Position:
        """The subscripts in the source of the result's element `at`. By default, order is kept."""
        return unravel(ravel(at, result), source)


class reshape(Transformation):
    def __init__(self, x: Any, new_shape: Any, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(x, name=name, new_shape=as_sizes(new_shape), **kwargs)

    def result_shape(self, shape: Shape, new_shape: Shape) -> Shape:
        count = element_count(shape)
        known = element_count(tuple(1 if size == -1 else size for size in new_shape))
        problem = f"an array of shape {show_shape(shape)} can't be reshaped to {show_shape(new_shape)}"
        free = [size for size in new_shape if isinstance(size, int) and size < 0]
        if free not in ([], [-1]) or (free and known == 0):
            raise ShapeError(problem, user_source())
        if is_concrete(shape + new_shape):
            checked_size(count, is_equal(count % known, 0) if free else is_equal(count, known), problem)
        return tuple(count // known if size == -1 else size for size in new_shape)


class flatten(Transformation):
    """Two axes: those before `axis`, and the rest."""

    def __init__(self, x: Any, axis: int = 1, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(x, name=name, axis=int(axis), **kwargs)

    def result_shape(self, shape: Shape, axis: int) -> Shape:
        cut = axis if axis == len(shape) else as_axis(axis, len(shape))
        return element_count(shape[:cut]), element_count(shape[cut:])


class unsqueeze(Transformation):
    def __init__(self, x: Any, axis: int | Sequence[int] = 0, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(x, name=name, axis=as_sizes(axis), **kwargs)

    def result_shape(self, shape: Shape, axis: Sequence[int]) -> Shape:
        rank = len(shape) + len(axis)
        added, sizes = _distinct_axes(axis, rank), iter(shape)
        return tuple(1 if position in added else next(sizes) for position in range(rank))


class squeeze(Transformation):
    def __init__(
        self, x: Any, axis: int | Sequence[int] | None = None, name: str | None = None, **kwargs: Any
    ):
        super().__init__(x, name=name, axis=None if axis is None else as_sizes(axis), **kwargs)

    def result_shape(self, shape: Shape, axis: Sequence[int] | None) -> Shape:
        if axis is None:
            return tuple(size for size in shape if isinstance(size, Node) or size != 1)
        removed = _distinct_axes(axis, len(shape))
        for position in removed:
            same_size(shape[position], 1, "the size of a squeezed axis and 1")
        return tuple(size for position, size in enumerate(shape) if position not in removed)


class transpose(Transformation):
    """Axis k of the result is axis `axis[k]` of `x`. By default the axes are reversed."""

    def __init__(
        self, x: Any, axis: Sequence[int] | None = None, name: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(x, name=name, axis=None if axis is None else as_sizes(axis), **kwargs)

    def result_shape(self, shape: Shape, axis: Sequence[int] | None) -> Shape:
        return tuple(shape[source] for source in _permutation(axis, len(shape)))

    def origin(self, at: Position, result: Shape, source: Shape, axis: Sequence[int] | None) -> Position:
        order = _permutation(axis, len(source))
        return tuple(at[order.index(position)] for position in range(len(source)))


class flip(Transformation):
    def __init__(self, x: Any, axis: int | Sequence[int], name: str | None = None, **kwargs: Any) -> None:
        super().__init__(x, name=name, axis=as_sizes(axis), **kwargs)

    def result_shape(self, shape: Shape, axis: Sequence[int]) -> Shape:
        _distinct_axes(axis, len(shape))
        return shape

    def origin(self, at: Position, result: Shape, source: Shape, axis: Sequence[int]) -> Position:
        flipped = _distinct_axes(axis, len(source))
        return tuple(source[k] - 1 - position if k in flipped else position for k, position in enumerate(at))


class pad(Transformation):
    """Zeros before and after each axis. `pad_end` defaults to `pad_start`."""

    def __init__(
        self, x: Any, pad_start: Any, pad_end: Any = None, name: str | None = None, **kwargs: Any
    ) -> None:
        start = as_sizes(pad_start)
        super().__init__(
            x, name=name, pad_start=start, pad_end=start if pad_end is None else as_sizes(pad_end), **kwargs
        )

    def result_shape(self, shape: Shape, pad_start: Shape, pad_end: Shape) -> Shape:
        for counts in (pad_start, pad_end):
            same_size(len(counts), len(shape), "the number of pad counts and the number of axes")
        sizes = [before + size + after for before, size, after in zip(pad_start, shape, pad_end)]
        return tuple(
            checked_size(size, size >= 0, "negative padding removes more than a whole axis") for size in sizes
        )

    def origin(
        self, at: Position, result: Shape, source: Shape, pad_start: Shape, pad_end: Shape
    ) -> Position:
        return tuple(position - before for position, before in zip(at, pad_start))


class gather(Transformation):
    """`np.take`: the axis is replaced by the axes of `indices`, which may count from the end."""

    _follows_loops = True

    def __init__(self, x: Any, indices: Any, axis: int = 1, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(x, indices, name=name, axis=int(axis), **kwargs)

    def result_shape(self, shape: Shape, positions: Shape, axis: int) -> Shape:
        axis = as_axis(axis, len(shape))
        return shape[:axis] + positions + shape[axis + 1 :]

    def split(self, at: Position, source: Shape, positions: Shape, axis: int) -> tuple[Position, Position]:
        """The subscripts of the source but for the gathered axis, and the subscripts of `indices`."""
        end = axis + len(positions)
        return at[:axis] + at[end:], at[axis:end]


class gather_elements(gather):
    """`np.take_along_axis`."""

    def result_shape(self, shape: Shape, positions: Shape, axis: int) -> Shape:
        same_size(
            len(shape), len(positions), "the numbers of axes of an array and its gather_elements indices"
        )
        axis = as_axis(axis, len(shape))
        return tuple(shape[k] if size == 1 and k != axis else size for k, size in enumerate(positions))

    def split(self, at: Position, source: Shape, positions: Shape, axis: int) -> tuple[Position, Position]:
        kept = [position * int(size != 1) for position, size in zip(at, source)]
        return tuple(kept[:axis] + kept[axis + 1 :]), tuple(
            k * int(size != 1) for k, size in zip(at, positions)
        )


def _distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    positions = [as_axis(axis, rank) for axis in axes]
    if len(set(positions)) != len(positions):
        raise ShapeError(f"the axes {tuple(axes)} name one axis twice", user_source())
    return positions


def _permutation(axes: Sequence[int] | None, rank: int) -> list[int]:
    order = list(reversed(range(rank))) if axes is None else _distinct_axes(axes, rank)
    same_size(len(order), rank, "the length of a permutation and the number of axes")
    return order
