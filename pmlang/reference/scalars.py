"""The meaning of Scalars."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pmlang.errors import DTypeError
from pmlang.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    ValueType,
    convert,
    is_float,
    is_half,
    promote,
    type_for_misfit,
    type_like,
    widened_type,
)
from pmlang.ir.primitives import COMPARISONS, PRIMITIVES, accumulator_dtype, identity
from pmlang.ir.scalars import (
    ARITIES,
    CODES,
    CONVERSIONS,
    LEAVES,
    OPCODES,
    REDUCTION_STEPS,
    TYPES,
    Scalars,
    as_array,
    coded_type,
    from_words,
    to_words,
    type_code,
)

_ROWS_AT_ONCE = 1 << 15
_GROWING = ("add", "sub", "mul", "pow", "lshift", "neg", "abs")


class Values(NamedTuple):
    """Numbers of one type."""

    array: Array
    weak: bool = False

    @property
    def type(self) -> ValueType:
        return ValueType(self.array.dtype, self.weak)

    @property
    def type_code(self) -> int:
        return type_code(self.type)


def compute(opcode: str, operands: Sequence[Values]) -> Values:
    """One operation on whole columns. A step of a sum of float16 gives float32."""
    first = operands[0]
    if opcode in ("write", "check"):
        return first
    if opcode in ("write_as", "cast"):
        return Values(convert(first.array, operands[-1].array.dtype))
    if opcode == "mul_accumulated":
        return compute("accumulated", [compute("mul", operands)])
    if opcode == "lowest_of":
        dtype, weak = first.type if operands[1].weak else operands[1].type
        return Values(np.full(first.array.shape, identity("max", dtype), dtype), weak)
    dtype, weak = _operand_type(opcode, operands)
    if dtype.kind in "iu" and np.any(_misfits(opcode, operands, dtype)):
        integer = next(operand.array.dtype for operand in operands[::-1] if operand.weak)
        is_fraction = opcode == "pow" and np.any(_negative_exponents(operands))
        dtype = FLOAT64 if is_fraction else type_for_misfit(dtype, integer, opcode in COMPARISONS)
    if opcode in CONVERSIONS:
        return Values(convert(first.array, dtype), weak)
    if opcode == "where":
        return Values(np.where(first.array, *(branch.array.astype(dtype) for branch in operands[1:])), weak)
    primitive = PRIMITIVES[OPCODES[CODES[opcode]].op_name]
    if opcode in REDUCTION_STEPS and (opcode != "dot" or is_half(dtype)):
        dtype = accumulator_dtype(primitive.name, dtype)
    if weak and dtype == INT64 and opcode in _GROWING:
        _refuse_overflow(opcode, operands)
    arrays = (operand.array.astype(dtype, copy=False) for operand in operands)
    return Values(np.asarray(primitive.compute(*arrays)), weak)


def _refuse_overflow(opcode: str, operands: Sequence[Values]) -> None:
    """Python's integers never wrap, and a row has only 64 bits."""
    a, *others = (operand.array.astype(FLOAT64) for operand in operands)
    with np.errstate(all="ignore"):
        estimate = a * np.exp2(*others) if opcode == "lshift" else PRIMITIVES[opcode].compute(a, *others)
    if (too_large := (estimate >= 2.0**63) | (estimate < -(2.0**63))).any():
        raise DTypeError(f"the integer {np.extract(too_large, estimate)[0]:.6g} doesn't fit in 64 bits")


def _operand_type(opcode: str, operands: Sequence[Values]) -> ValueType:
    types = [operand.type for operand in operands]
    match opcode:
        case "widened" | "widened_if_real":
            return widened_type(types[0], only_real=opcode != "widened")
        case "accumulated" if not is_float(types[0].dtype):
            return ValueType(accumulator_dtype("add", types[0].dtype), types[0].weak)
        case "accumulated":
            return types[0]
        case "cast_like":
            return type_like(*types)
        case "where" | "promoted":
            return promote(types[-2:])
    return PRIMITIVES[OPCODES[CODES[opcode]].op_name].operand_type(types)


def _negative_exponents(operands: Sequence[Values]) -> Array | bool:
    return operands[1].weak and operands[1].array < 0


def _misfits(opcode: str, operands: Sequence[Values], dtype: DType) -> Array | bool:
    """Where the value of a Python integer makes an operation on integers take another type.

    One that doesn't fit makes it 64 bits wide, and as in Python, 10 ** -3 is a fraction.
    """
    if dtype.kind not in "iu" or opcode == "cast_like":
        return False
    found = opcode == "pow" and _negative_exponents(operands)
    for array, weak in operands[-2:]:
        if weak and array.dtype.kind in "iu" and array.dtype != dtype:
            found = found | (array < np.iinfo(dtype).min) | (array > np.iinfo(dtype).max)
    return found


class ScalarRun:
    """The values of a table's rows, worked out batch by batch.

    A leaf without a value, or a failed check, taints whatever needs it. That is an error only if a
    tainted row is read, so inputs that aren't needed may be missing, and `where` guards its branches.
    `widenings` is what another run's `mixed_parts` gave: those values are converted as they are made.
    """

    def __init__(self, table: Scalars, widenings: Array | None = None) -> None:
        self._table, self._widenings = table, widenings
        # Constants go last and backwards, where their negative references find them.
        self._words = np.concatenate([np.zeros(len(table), np.int64), table.constant_words[::-1]])
        self._types = np.concatenate([np.zeros(len(table), np.uint8), table.constant_types[::-1]])
        self._causes = np.zeros(len(self._words), np.int32)  # 1 + the row that tainted each, or 0
        self._given = np.zeros(len(table), bool)
        self._pending = table.batches[::-1]
        self._has_cuts = self._is_tainted = False
        self._checked = 0  # rows before this have been looked at for a taint
        needy = np.flatnonzero((table.opcodes <= CODES["state"]) | (table.opcodes == CODES["result"]))
        self._causes[needy] = needy + 1
        self._types[: len(table)] = type_code(ValueType(INT64, weak=True))
        self._widen(slice(len(table), len(self._words)))

    @cached_property
    def _scaled_products(self) -> tuple[Array, Array]:
        """The significand and the exponent of each step of a product. Other rows have a significand of 0."""
        return np.zeros(len(self._words)), np.zeros(len(self._words), np.int64)

    def mixed_parts(self) -> Array | None:
        """By reference, the code of the type that a part of an array lacks, where that can matter, or 0.

        The graph gives a whole array one type. Here its parts keep theirs, and a narrow one can wrap.
        """
        widenings = None
        for array in self._table.arrays.values():
            references = array.references
            if isinstance(references, range):
                codes = self._types[references.start : references.stop : references.step]
            else:
                codes = self._types[references]
            if len(codes) < 2 or codes.min() == codes.max():
                continue
            references, present = as_array(references), np.unique(codes)
            common = promote([coded_type(code) for code in present])
            for code in (code for code in present if _can_differ(coded_type(code), common)):
                widenings = np.zeros_like(self._types) if widenings is None else widenings
                widenings[references[codes == code]] = type_code(common)
            if _is_narrow(common) and self.read(references).type != common:  # a Python integer doesn't fit
                widenings = np.zeros_like(self._types) if widenings is None else widenings
                widenings[references[codes == type_code(common)]] = type_code(ValueType(INT64))
        return widenings

    def _widen(self, rows: slice | Array) -> None:
        if self._widenings is None or not self._widenings[rows].any():
            return
        rows = _numbers(rows)[self._widenings[rows] > 0]
        pairs = np.stack([self._types[rows], self._widenings[rows]], axis=1)
        for own, wanted in np.unique(pairs, axis=0):
            chosen = rows[(pairs == (own, wanted)).all(axis=1)]
            model = Values(np.zeros(1, coded_type(wanted).dtype))
            result = compute("promoted", [self.read(chosen), model])
            self._words[chosen], self._types[chosen] = to_words(result.array), result.type_code

    def give(self, rows: Array, values: Values) -> None:
        """Set the values of some rows, which are then not computed."""
        self._types[rows], self._words[rows] = values.type_code, to_words(values.array)
        self._causes[rows], self._given[rows] = 0, True
        self._has_cuts = self._has_cuts or bool((self._table.opcodes[rows] >= len(LEAVES)).any())

    def advance(self, stop: int) -> None:
        """Compute every row before `stop`."""
        self._is_tainted = self._is_tainted or bool(self._causes[self._checked : stop].any())
        self._checked = max(self._checked, stop)
        with np.errstate(all="ignore"):
            while self._pending and _first_row(self._pending[-1]) < stop:
                rows = self._pending.pop()
                if isinstance(rows, slice) and rows.stop > stop:  # later leaves may not be given yet
                    self._pending.append(slice(stop, rows.stop))
                    rows = slice(rows.start, stop)
                self._compute_in_cache(rows)
                self._widen(rows)

    def cause(self, references: Array) -> int | None:
        """The missing leaf or failed check that one of these rows needs."""
        causes = self._causes[references]
        return int(causes[causes > 0][0]) - 1 if causes.any() else None

    def read(self, references: Array) -> Values:
        """The values of some rows, in the type to which they promote."""
        codes, words = self._types[references], self._words[references]
        present = np.flatnonzero(np.bincount(codes.reshape(-1)))
        if len(present) <= 1:
            dtype, weak = coded_type(present[0]) if len(present) else ValueType(FLOAT64)
            return Values(from_words(words, dtype), weak)
        dtype, weak = promote([coded_type(code) for code in present])
        parts = [
            Values(from_words(words[codes == code], coded_type(code).dtype), coded_type(code).weak)
            for code in present
        ]
        if any(np.any(_misfits("promoted", [part], dtype)) for part in parts):
            dtype = INT64
        array = np.empty(words.shape, dtype)
        for code, part in zip(present, parts):
            array[codes == code] = part.array
        return Values(array, weak)

    def stored(self, references: Array) -> tuple[Array, Array]:
        """The type codes and the words of some rows, as a table holds its constants."""
        return self._types[references], self._words[references]

    def read_each(self, references: Array) -> list[np.generic]:
        """The values of some rows, each in its own type."""
        codes, values = self._types[references], np.empty(len(references), object)
        for code in np.flatnonzero(np.bincount(codes)):
            values[codes == code] = list(
                from_words(self._words[references[codes == code]], coded_type(code).dtype)
            )
        return list(values)

    def _compute_in_cache(self, rows: slice | Array) -> None:
        if isinstance(rows, slice):
            for start in range(rows.start, rows.stop, _ROWS_AT_ONCE):
                self._compute(slice(start, min(start + _ROWS_AT_ONCE, rows.stop)))
        else:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                self._compute(rows[start : start + _ROWS_AT_ONCE].astype(np.intp))

    def _compute(self, rows: slice | Array) -> None:
        opcodes = self._table.opcodes[rows]
        if (highest := opcodes.max()) < len(LEAVES):
            return
        columns = self._table.operands[: ARITIES[highest] if opcodes.min() == highest else 3]
        operands = [column[rows].astype(np.intp) for column in columns]
        types = [self._types.take(column) for column in operands]
        if not self._has_cuts and (
            len(opcodes) == 1 or all(column.min() == column.max() for column in (opcodes, *types))
        ):
            self._compute_group(int(highest), [dtype[0] for dtype in types], rows, operands)
            return
        keys = opcodes.astype(np.int32)
        for column in types:
            keys = keys * len(TYPES) + column
        keys[self._given[rows]] = 0
        numbers = _numbers(rows)
        for key in np.unique(keys[np.append(True, keys[1:] != keys[:-1])]):
            chosen = np.flatnonzero(keys == key)
            code, codes = int(opcodes[chosen[0]]) if key else 0, [dtype[chosen[0]] for dtype in types]
            self._compute_group(code, codes, numbers[chosen], [column[chosen] for column in operands])

    def _compute_group(self, code: int, types: list[int], rows: slice | Array, operands: list[Array]) -> None:
        """Rows with one opcode and the same operand types."""
        name, arity, _ = OPCODES[code]
        if not arity:
            return
        values = [
            Values(from_words(self._words.take(column), coded_type(dtype).dtype), coded_type(dtype).weak)
            for column, dtype in zip(operands, types[: 1 if name == "write" else arity])
        ]
        if (widening := _only_some_widen(name, values)) is not None:  # rows of different formulas
            for part in (widening, ~widening):
                self._compute_group(code, types, _numbers(rows)[part], [column[part] for column in operands])
            return
        if name == "prod" and is_float((own := _operand_type(name, values)).dtype):
            self._multiply_scaled(rows, operands, values)
            self._types[rows] = type_code(own)
        elif name in REDUCTION_STEPS and is_half((own := _operand_type(name, values)).dtype):
            # Its word keeps the precision of float32 for the next step. Any other reader rounds it.
            wide = [Values(from_words(self._words.take(column), FLOAT32)) for column in operands[:2]]
            self._words[rows], self._types[rows] = to_words(compute(name, wide).array), type_code(own)
        else:
            result = compute(name, values)
            self._words[rows], self._types[rows] = to_words(result.array), result.type_code
        if not self._is_tainted and name != "check":
            return
        causes = self._causes.take(operands[0])
        if name == "where":
            branch = np.where(values[0].array, operands[1], operands[2])
            causes = np.where(causes, causes, self._causes.take(branch))
        elif name == "check":
            outside = (values[0].array < 0) | (values[0].array >= values[1].array)
            causes = np.where(outside & (causes == 0), _numbers(rows) + 1, causes)
            self._is_tainted = self._is_tainted or bool(outside.any())
        elif arity == 2 and name != "write" and name not in CONVERSIONS:
            causes = np.maximum(causes, self._causes.take(operands[1]))
        self._causes[rows] = causes

    def _multiply_scaled(self, rows: slice | Array, operands: list[Array], values: list[Values]) -> None:
        """Steps of a product carry exponents apart, so that a part of it can't overflow and then meet a 0."""
        significands, exponents = self._scaled_products
        factors, total = [], np.zeros(len(operands[0]), np.int64)
        for column, value in zip(operands, values):
            significand, exponent = np.frexp(value.array.astype(FLOAT64))
            is_step = significands[column] != 0
            factors.append(np.where(is_step, significands[column], significand))
            total += np.where(is_step, exponents[column], exponent)
        dtype = accumulator_dtype("mul", _operand_type("prod", values).dtype)
        significand, exponent = np.frexp((factors[0] * factors[1]).astype(dtype))
        significands[rows], exponents[rows] = significand, total + exponent
        self._words[rows] = to_words(np.ldexp(significand, total + exponent))


def _is_narrow(own: ValueType) -> bool:
    return not own.weak and (is_half(own.dtype) or (not is_float(own.dtype) and own.dtype != INT64))


def _can_differ(part: ValueType, whole: ValueType) -> bool:
    """Whether arithmetic on a part of an array can give more than a rounding apart in the array's type."""
    return part != whole and (
        _is_narrow(part) or (part.weak and _is_narrow(whole) and not is_float(whole.dtype))
    )


def _only_some_widen(opcode: str, operands: Sequence[Values]) -> Array | None:
    """The rows that take a wider type than the rest, if there are both."""
    if len(operands[0].array) < 2 or opcode in ("write", "write_as", "cast", "check", "lowest_of"):
        return None
    widening = _misfits(opcode, operands, _operand_type(opcode, operands).dtype)
    if opcode == "pow" and np.all(widening):
        widening = _negative_exponents(operands)
    return np.asarray(widening) if np.any(widening) and not np.all(widening) else None


def _numbers(rows: slice | Array) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def _first_row(rows: slice | Array) -> int:
    return rows.start if isinstance(rows, slice) else int(rows[0])
