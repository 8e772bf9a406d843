"""What values mean in memory and in the SIMD lanes.

Where the published instruction set is silent, the choice is made here. docs/genesys.md lists them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pmlang.backends.genesys.config import Config
from pmlang.ir.dtypes import Array, DType


def element_type(bits: int) -> DType:
    """How an element lies in DRAM. Four bits take a byte; loads extend the sign, and stores truncate."""
    return np.dtype(f"<i{max(bits // 8, 1)}")


def limits(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def interleaved_rows(config: Config) -> int:
    """How many rows of WBUF share a bus word. On an array wider than the bus, none are interleaved."""
    return max(config.bus_bytes // config.lanes, 1)


def pack_weights(rows: Array, config: Config) -> Array:
    """WBUF's rows, as [row, input lane, output lane], in the order in which DRAM holds them."""
    groups = rows.reshape(-1, interleaved_rows(config), config.lanes, config.lanes)
    return groups[..., ::-1].transpose(0, 3, 2, 1).reshape(-1)


def unpack_weights(packed: Array, config: Config) -> Array:
    groups = packed.reshape(-1, config.lanes, config.lanes, interleaved_rows(config))
    return groups.transpose(0, 3, 2, 1)[..., ::-1].reshape(-1, config.lanes, config.lanes)


class Formats(NamedTuple):
    """The width of a lane, and the integer bits that DTYPE_CFG gave the destination and the sources."""

    width: int
    destination: int
    first: int
    second: int

    @property
    def fraction(self) -> int:
        return self.width - self.first

    @property
    def product_shift(self) -> int:
        return self.width - self.first - self.second + self.destination


def _shift(values: Array, right: int) -> Array:
    return values >> right if right >= 0 else np.clip(values, *limits(33)) << min(-right, 30)


def _wrap(values: Array, bits: int) -> Array:
    return values << 64 - bits >> 64 - bits


def _sigmoid(x: Array, fraction: int) -> Array:
    def fixed(value: float) -> int:
        return int(value * (1 << fraction))

    below = [x < fixed(edge) for edge in (-5, -2.375, -1, 1, 2.375, 5)]
    lines = [(5, 0.15625), (3, 0.375), (2, 0.5), (3, 0.625), (5, 0.84375)]
    return np.select(below, [0 * x, *((x >> shift) + fixed(offset) for shift, offset in lines)], fixed(1))


# (first source, second source, the destination's old value, formats) -> the result before saturation
Meaning = Callable[[Array, Array, Array, Formats], Array]


def _cast(source: int, target: int) -> Meaning:
    return lambda a, b, old, f: np.clip(
        _shift(a, (source - f.first) - (target - f.destination)), *limits(target)
    )


def _test(compare: np.ufunc) -> Meaning:
    return lambda a, b, old, f: compare(a, b).astype(np.int64)


NARROWING_CASTS = {f"32FXP_{bits}FXP": bits for bits in (16, 8, 4)}
UNARY: dict[str, Meaning] = {
    "MOVE": lambda a, b, old, f: a,
    "NOT": lambda a, b, old, f: ~a,
    "RELU": lambda a, b, old, f: np.maximum(a, 0),
    "ABS": lambda a, b, old, f: np.abs(a),
    "TANH": lambda a, b, old, f: np.clip(a, -(1 << f.fraction), 1 << f.fraction),
    "SIGMOID": lambda a, b, old, f: _sigmoid(a, f.fraction),
    "FLOOR": lambda a, b, old, f: a >> f.fraction << f.fraction,
    "CEIL": lambda a, b, old, f: -(-a >> f.fraction << f.fraction),
    **{mnemonic: _cast(32, bits) for mnemonic, bits in NARROWING_CASTS.items()},
    **{f"{bits}FXP_32FXP": _cast(bits, 32) for bits in (16, 8, 4)},
}
# The instructions that are missing have no dependable definition: they are timed, but give no values.
MEANINGS: dict[str, Meaning] = UNARY | {
    "ADD": lambda a, b, old, f: a + b,
    "SUB": lambda a, b, old, f: a - b,
    "MUL": lambda a, b, old, f: _shift(a * b, f.product_shift),
    "MACC": lambda a, b, old, f: old + _shift(a * b, f.product_shift),
    "MAX": lambda a, b, old, f: np.maximum(a, b),
    "MIN": lambda a, b, old, f: np.minimum(a, b),
    "RSHIFT": lambda a, b, old, f: a >> (b & 31),
    "LSHIFT": lambda a, b, old, f: _wrap(a << (b & 31), f.width),
    "AND": lambda a, b, old, f: a & b,
    "OR": lambda a, b, old, f: a | b,
    "COND_MOVE_TRUE": lambda a, b, old, f: np.where(b != 0, a, old),
    "COND_MOVE_FALSE": lambda a, b, old, f: np.where(b == 0, a, old),
    "EQUAL": _test(np.equal),
    "NEQ": _test(np.not_equal),
    "GT": _test(np.greater),
    "GTE": _test(np.greater_equal),
    "LT": _test(np.less),
    "LTE": _test(np.less_equal),
}
READS_DESTINATION = ("MACC", "COND_MOVE_TRUE", "COND_MOVE_FALSE")
# A slow instruction is followed by a loop of this many NOPs.
SETTLING_CYCLES = {"MACC": 2}
