"""What values mean in memory and in the SIMD lanes.

Where the published instruction set is silent, the choice is made here. docs/genesys.md lists them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pmlang.backends.genesys.architecture.config import Config
from pmlang.ir.dtypes import Array, DType


def element_type(bits: int) -> DType:
    """The narrowest type that holds an element."""
    return np.dtype(f"<i{max(bits // 8, 1)}")


def to_bytes(values: Array, bits: int) -> Array:
    """The low bits of each value, as DRAM holds them. Of two 4-bit elements, the first is the low half."""
    data = np.ascontiguousarray(values, element_type(bits)).reshape(-1).view(np.uint8)
    return data[::2] & 15 | data[1::2] << 4 if bits == 4 else data


def from_bytes(data: Array, bits: int) -> Array:
    if bits == 4:
        return np.stack([data << 4, data], -1).view(np.int8).reshape(-1) >> 4
    return data.view(element_type(bits))


def request_unit(elements: int, bits: int) -> int:
    """The bytes that a request's size counts in: one for each bank, or half of one for 4-bit elements."""
    return elements * min(bits, 8) // 8


def limits(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


def interleaved_rows(config: Config) -> int:
    """How many rows of WBUF share a bus word. On an array wider than the bus, none are interleaved."""
    return max(8 * config.bus_bytes // (config.lanes * config.data_bits), 1)


def pack_weights(rows: Array, config: Config) -> Array:
    """WBUF's rows, as [row, input lane, output lane], in the order in which DRAM holds them."""
    groups = rows.reshape(-1, interleaved_rows(config), config.lanes, config.lanes)
    return groups[..., ::-1].transpose(0, 3, 2, 1).reshape(-1)


def unpack_weights(packed: Array, config: Config) -> Array:
    groups = packed.reshape(-1, config.lanes, config.lanes, interleaved_rows(config))
    return groups.transpose(0, 3, 2, 1)[..., ::-1].reshape(-1, config.lanes, config.lanes)


def weights_of_vectors(elements: Array, order: str, per_request: int, lanes: int) -> Array:
    """WBUF's rows. A request fills one line of `per_request` rows, and the next request the next line."""
    rows = elements.reshape(-1, lanes, per_request, lanes).swapaxes(1, 2).reshape(-1, lanes, lanes)
    return rows.swapaxes(1, 2) if order == "WBUF_COLUMNS" else rows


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

    def cast_shift(self, source: int, target: int) -> int:
        return (source - self.first) - (target - self.destination)


def _shift(values: Array, right: int) -> Array:
    return values >> right if right >= 0 else np.clip(values, *limits(33)) << -right


def _wrap(values: Array, bits: int) -> Array:
    return values << 64 - bits >> 64 - bits


# The sigmoid is a line between each pair of edges: x shifted right, plus an offset.
SIGMOID_EDGES = (1, 2.375, 5)
SIGMOID_LINES = ((5, 0.15625), (3, 0.375), (2, 0.5), (3, 0.625), (5, 0.84375))


def _sigmoid(x: Array, fraction: int) -> Array:
    def fixed(value: float) -> int:
        return int(value * (1 << fraction))

    below = [x < fixed(edge) for edge in (*(-edge for edge in SIGMOID_EDGES[::-1]), *SIGMOID_EDGES)]
    lines = ((x >> shift) + fixed(offset) for shift, offset in SIGMOID_LINES)
    return np.select(below, [0 * x, *lines], fixed(1))


# (first source, second source, the destination's old value, formats) -> the result before saturation
Meaning = Callable[[Array, Array, Array, Formats], Array]


def _cast(source: int, target: int) -> Meaning:
    return lambda a, b, old, f: np.clip(_shift(a, f.cast_shift(source, target)), *limits(target))


def _test(compare: np.ufunc) -> Meaning:
    return lambda a, b, old, f: compare(a, b).astype(np.int64)


NARROWING_CASTS = {f"32FXP_{bits}FXP": bits for bits in (16, 8, 4)}
CASTS = {  # the bits of the source and of the result
    **{mnemonic: (32, bits) for mnemonic, bits in NARROWING_CASTS.items()},
    **{f"{bits}FXP_32FXP": (bits, 32) for bits in (16, 8, 4)},
}
MAX_LEFT_SHIFT = 30  # of a product or a cast
USES_FRACTION = ("TANH", "SIGMOID", "FLOOR", "CEIL")
UNARY: dict[str, Meaning] = {
    "MOVE": lambda a, b, old, f: a,
    "NOT": lambda a, b, old, f: ~a,
    "RELU": lambda a, b, old, f: np.maximum(a, 0),
    "ABS": lambda a, b, old, f: np.abs(a),
    "TANH": lambda a, b, old, f: np.clip(a, -(1 << f.fraction), 1 << f.fraction),
    "SIGMOID": lambda a, b, old, f: _sigmoid(a, f.fraction),
    "FLOOR": lambda a, b, old, f: a >> f.fraction << f.fraction,
    "CEIL": lambda a, b, old, f: -(-a >> f.fraction << f.fraction),
    **{mnemonic: _cast(*widths) for mnemonic, widths in CASTS.items()},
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
