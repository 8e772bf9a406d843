"""The instruction set: one table of its words' fields, and what values mean in memory and in the lanes.

Where the published instruction set is silent, the choice is made here. docs/genesys.md lists them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.genesys.config import Config
from pmlang.errors import LimitError, PmlangError
from pmlang.ir.dtypes import Array, DType


class ProgramError(PmlangError, RuntimeError):
    """Words that the machine can't execute."""


class Field(NamedTuple):
    """Bits `high` to `low` of a word, and the names of their values if they have any."""

    high: int
    low: int
    names: tuple[str, ...] = ()

    @property
    def mask(self) -> int:
        return (1 << self.high - self.low + 1) - 1


class Format(NamedTuple):
    """An instruction is a word whose top byte, under `mask`, is `code`."""

    mnemonic: str
    code: int
    fields: tuple[Field, ...]
    mask: int = 0xFF


BUFFERS = ("WBUF", "IBUF", "OBUF", "BBUF")
# LD_ST can also fill WBUF from ordinary vectors, each the weights of one output lane or of one input lane.
WEIGHT_ORDERS = ("WBUF", "WBUF_COLUMNS", "WBUF_ROWS")
NAMESPACES = ("OBUF", "IBUF", "VMEM1", "VMEM2", "IMM")
REDUCTION_KINDS = ("IC", "KW", "KH")

# The ids of the array's loops. Within a range, a lower id is further out.
TILE_LOOPS, INNER_LOOPS = range(7), range(7, 14)
DMA_LOOPS = {
    ("LD", "IBUF"): range(14, 20),
    ("LD", "WBUF"): range(20, 24),
    ("LD", "OBUF"): range(24, 28),
    ("LD", "BBUF"): range(28, 29),
    ("ST", "OBUF"): range(29, 33),
}
SIMD_LOOPS = 8  # in an instruction's nest, and in each level of a stream
FIRST_ROW = 1  # as the loop id of WBUF's SET_BASE_ADDR: the value is a row, and not an address
FIRST_ARRAY_OPCODE = 9  # those below are the SIMD unit's
MAX_COUNT = 0xFFFF
LINK_WORDS = 4  # those that end a block and name the next

_ARITHMETIC = {
    0x00: "ADD SUB MUL MACC DIV MAX MIN RSHIFT LSHIFT MOVE COND_MOVE_TRUE COND_MOVE_FALSE NOT AND OR",
    0x10: "RELU LEAKY_RELU ABS SIGN SIGMOID TANH EXP LN SQRT INV_SQRT LOG2",
    0x20: "EQUAL NEQ GT GTE LT LTE",
    0x30: "32FXP_16FXP 32FXP_8FXP 32FXP_4FXP 16FXP_32FXP 8FXP_32FXP 4FXP_32FXP "
    "32FP_16FP 16FP_32FP FLOOR CEIL",
}
ARITHMETIC = frozenset(" ".join(_ARITHMETIC.values()).split())

_VALUE, _LOOP, _INDEX = Field(15, 0), Field(21, 16), Field(20, 16)
_HALF, _MEMORY = Field(27, 27, ("LOW", "HIGH")), Field(26, 26, ("BUFFER", "IMEM"))
_TARGET = Field(25, 22, (*BUFFERS, *WEIGHT_ORDERS[1:]))
_OPERANDS = tuple(
    field for top in (23, 15, 7) for field in (Field(top, top - 2, NAMESPACES), Field(top - 3, top - 7))
)


def _numbered(first: int, mnemonics: str, *fields: Field) -> Iterator[Format]:
    return (Format(mnemonic, first + number, fields) for number, mnemonic in enumerate(mnemonics.split()))


def _transfers(first: int, direction: str) -> Iterator[Format]:
    names = "BASE_ADDR BASE_LOOP_ITER BASE_LOOP_STRIDE TILE_LOOP_ITER TILE_LOOP_STRIDE START TILE_ADDR"
    for number, name in enumerate(names.split()):
        half = Field(23, 23, ("LSB", "MSB") if name.endswith(("ADDR", "STRIDE")) else ())
        mnemonic = f"{direction}_START" if name == "START" else f"{direction}_CONFIG_{name}"
        yield Format(mnemonic, first + number, (half, Field(22, 21, NAMESPACES), _INDEX, _VALUE))


_FORMATS = (
    *(row for first, mnemonics in _ARITHMETIC.items() for row in _numbered(first, mnemonics, *_OPERANDS)),
    Format("NOP", 0x0F, tuple(Field(high, low) for high, low, _ in _OPERANDS)),
    Format(
        "DTYPE_CFG",
        0x40,
        (Field(27, 24, ("32FXP", "16FXP", "8FXP", "32FP", "16FP")), Field(23, 16), Field(15, 8), Field(7, 0)),
        0xF0,
    ),
    *_transfers(0x50, "LD"),
    *_transfers(0x58, "ST"),
    *_numbered(
        0x60,
        "BASE_SIGN_EXT BASE_LOW BASE_HIGH BASE_ZEROFILL STRIDE_SIGN_EXT STRIDE_LOW STRIDE_HIGH "
        "STRIDE_ZEROFILL SET_IMM_LOW SET_IMM_HIGH IMM_SIGN_EXT",
        *_OPERANDS[:2],
        _VALUE,
    ),
    Format("SET_INDEX", 0x70, _OPERANDS),
    *_numbered(0x71, "SET_ITER SET_INST", Field(23, 21), _INDEX, _VALUE),
    *_numbered(
        0x80,
        "PERM_SET_BASE_ADDR PERM_SET_LOOP_ITER PERM_SET_LOOP_STRIDE",
        Field(23, 21, ("RD", "WR")),
        _INDEX,
        _VALUE,
    ),
    Format("PERM_START", 0x83, (*_OPERANDS[:3], Field(12, 0))),
    Format("TRANSPOSE", 0x84, _OPERANDS),
    Format("SA_LOOP_CFG", 0x90, (Field(27, 22), _LOOP, _VALUE), 0xF8),
    Format(
        "SA_REDUCTION_LOOP",
        0x98,
        (Field(27, 22), _LOOP, Field(2, 2, ("INNER", "OUTER")), Field(1, 0, REDUCTION_KINDS)),
        0xF8,
    ),
    Format(
        "SYNC_INST",
        0xA0,
        (
            Field(27, 27, ("SYSTOLIC_ARRAY", "SIMD")),
            Field(26, 26, ("START", "END")),
            Field(25, 25, ("EXEC", "BUF")),
            Field(24, 22),
            _LOOP,
            _VALUE,
        ),
        0xF0,
    ),
    Format("BLOCK_END", 0xB0, (_VALUE,), 0xF0),
    Format(
        "SET_LOOP_STRIDE",
        0xC0,
        (_HALF, Field(26, 24, ("LD", "ST", "RD", "WR")), Field(23, 22, BUFFERS), _LOOP, _VALUE),
        0xF0,
    ),
    Format("SET_BASE_ADDR", 0xD0, (_HALF, _MEMORY, Field(25, 22, BUFFERS), _LOOP, _VALUE), 0xF0),
    Format("LD_ST", 0xE0, (Field(27, 27, ("LD", "ST")), _MEMORY, _TARGET, _LOOP, _VALUE), 0xF0),
)
FORMATS = {row.mnemonic: row for row in _FORMATS}
_BY_TOP_BYTE = {byte: row for row in _FORMATS for byte in range(256) if byte & row.mask == row.code}


@lru_cache(maxsize=1 << 16)
def encode(mnemonic: str, *values: int | str) -> int:
    row = FORMATS[mnemonic]
    word = row.code << 24
    for field, value in zip(row.fields, values, strict=True):
        number = field.names.index(value) if isinstance(value, str) else value
        if not 0 <= number <= field.mask:
            raise LimitError(f"{number} doesn't fit bits {field.high} to {field.low} of {mnemonic}")
        word |= number << field.low
    return word


@lru_cache(maxsize=1 << 16)
def decode(word: int) -> tuple[Any, ...]:
    """The mnemonic, then the fields from the high bits to the low."""
    if (row := _BY_TOP_BYTE.get(word >> 24)) is None:
        raise ProgramError(f"{word:#010x} is not an instruction")
    values: list[int | str] = [row.mnemonic]
    for field in row.fields:
        number = word >> field.low & field.mask
        if field.names and number >= len(field.names):
            raise ProgramError(
                f"{word:#010x}: bits {field.high} to {field.low} of {row.mnemonic} mean nothing"
            )
        values.append(field.names[number] if field.names else number)
    return tuple(values)


def listing(words: Iterable[int]) -> str:
    return "".join(f"{name} {', '.join(map(str, fields))}\n" for name, *fields in map(decode, words))


def halves(value: int) -> tuple[int, int]:
    """The low and the high 16 bits, in two's complement."""
    return value & 0xFFFF, value >> 16 & 0xFFFF


def signed(value: int, bits: int = 32) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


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
