"""A kernel's size, stride, padding and dilation."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from pmlang.errors import GraphError, LimitError
from pmlang.ir.affine import ceil_div
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import as_tuple

MAX_TAPS = 32**3
_MAX_SETTING = 2**24

Triple = tuple[int, ...]


def as_triple(value: Any, what: str, least: int = 1) -> Triple:
    """One whole number for each of x, y and z."""
    values = as_tuple(value)
    is_valid = all(isinstance(value, int | np.integer) and least <= value <= _MAX_SETTING for value in values)
    if len(values) not in (1, 3) or not is_valid:
        message = f"the {what} must be one or three whole numbers from {least} to {_MAX_SETTING}"
        raise GraphError(f"{message}, not {value!r}", user_source())
    return tuple(map(int, values)) * (3 // len(values))


class Geometry(NamedTuple):
    """Tap `t` links the coarse site `c` with the fine site `c * stride + t * dilation - padding`."""

    size: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @classmethod
    def of(cls, size: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Geometry:
        made = cls(
            as_triple(size, "kernel size"),
            as_triple(stride, "stride"),
            as_triple(padding, "padding", 0),
            as_triple(dilation, "dilation"),
        )
        if made.taps > MAX_TAPS:
            raise LimitError(f"a kernel of size {made.size} has more than {MAX_TAPS} taps", user_source())
        return made

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def is_identity(self) -> bool:
        return self == POINTWISE

    @property
    def axes(self) -> list[tuple[int, int, int, int]]:
        """The size, stride, padding and dilation along each of x, y and z."""
        return list(zip(self.size, self.stride, self.padding, self.dilation))

    @property
    def periods(self) -> Triple:
        """How far apart, along each axis, the taps are that can reach one fine site."""
        return tuple(s // math.gcd(s, d) for _, s, _, d in self.axes)

    @property
    def overlap(self) -> Triple:
        """How many taps, along each axis, can reach one fine site."""
        return tuple(ceil_div(k, period) for k, period in zip(self.size, self.periods))


POINTWISE = Geometry.of(1)
