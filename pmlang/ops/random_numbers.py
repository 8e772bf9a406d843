"""Seeded random numbers. Each is a function of the seed, the stream and its position, on every target."""

from __future__ import annotations

import math
from typing import Any

from pmlang import lang as pm
from pmlang.lang.sizes import as_sizes
from pmlang.ops.defining import Operand, extents_of, result_indices, template
from pmlang.ops.symbolic import raveled

# Threefry-2x32 with 20 rounds (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_FRACTION_BITS = 24  # all that a float32 holds


def threefry(key: tuple[Operand, Operand], counter: tuple[Operand, Operand]) -> tuple[Operand, Operand]:
    """Two random words from two pairs of uint32 words."""
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def _fractions(seed: Operand, stream: Operand, out: Operand, shape: Any) -> tuple[Any, Operand, Operand]:
    """The result's indices, and two independent numbers from 0 up to 1 for each element."""
    at = result_indices(out, out.dims if shape is None else as_sizes(shape))
    position = raveled(at, extents_of(at))
    words = [pm.cast("uint32", part) for part in (seed, stream, position, position >> 32)]
    first, second = (
        pm.cast("float32", word >> (32 - _FRACTION_BITS)) * 2.0**-_FRACTION_BITS
        for word in threefry((words[0], words[1]), (words[2], words[3]))
    )
    return at, first, second


@template
def random_uniform(seed: Operand, out: Operand, shape: Any = None, stream: Operand = 0) -> None:
    """float32 numbers from 0 up to 1, in `shape` or the result's own.

    The low 32 bits of the integers `seed` and `stream` choose them. In a loop, make the counter the stream.
    """
    at, fraction, _ = _fractions(seed, stream, out, shape)
    out[at] = fraction


@template
def random_normal(seed: Operand, out: Operand, shape: Any = None, stream: Operand = 0) -> None:
    """As `random_uniform`, with a mean of 0 and a variance of 1, by the Box-Muller transform."""
    at, radial, angular = _fractions(seed, stream, out, shape)
    out[at] = pm.sqrt(-2 * pm.log(1 - radial)) * pm.cos(2 * math.pi * (angular - 0.5))
