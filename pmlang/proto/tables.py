"""A lowered graph's table as a message, and back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang.errors import FileFormatError
from pmlang.ir.dtypes import Array
from pmlang.ir.scalars import (
    ARITIES,
    CODES,
    LEAVES,
    NOTHING,
    OPCODES,
    TYPES,
    Elements,
    References,
    Scalars,
    Segment,
    Variable,
)
from pmlang.lang.node import MAX_RANK
from pmlang.proto import srdfg_pb2 as pb
from pmlang.proto.container import ValueReader, ValueWriter, is_possible_shape, stored_dtype

_TYPE_NAMES = [f"python {name}" if weak else name for name, weak in TYPES]


def write_table(message: pb.Lowering, table: Scalars, values: ValueWriter) -> None:
    def numbers(references: References) -> dict[str, int]:
        if isinstance(references, range):
            return {"start": references.start, "step": references.step, "count": len(references)}
        return {"array": values.array(references.astype(np.int32, copy=False))}

    arities = ARITIES[table.opcodes]
    message.opcode_names.extend(opcode.name for opcode in OPCODES)
    message.opcodes = values.array(table.opcodes)
    message.operands.extend(values.array(column[arities > k]) for k, column in enumerate(table.operands))
    message.type_names.extend(_TYPE_NAMES)
    message.constant_types = values.array(table.constant_types)
    message.constant_words = values.array(table.constant_words)
    for segment in table.segments:
        message.segments.add(
            stem=segment.stem,
            shape=segment.shape,
            firsts=numbers(segment.firsts),
            run=segment.run,
            suffix=segment.suffix,
        )
    for name, variable in table.variables.items():
        entry = message.variables.add(
            name=name, kind=variable.kind, shape=variable.shape, rows=numbers(variable.rows)
        )
        entry.dtype = "" if variable.dtype is None else variable.dtype.name
        entry.is_written = variable.is_written
        values.write(entry.default, variable.default)
        values.write(entry.fixed, variable.fixed)
    for name, array in table.arrays.items():
        references = numbers(array.references)
        message.arrays.add(
            name=name, shape=array.shape, references=references, has_coordinates=array.has_coordinates
        )


def read_table(message: pb.Lowering, values: ValueReader) -> Scalars:
    opcodes = _recoded(values.array(message.opcodes, "uint8"), message.opcode_names, list(CODES), "operation")
    types = _recoded(values.array(message.constant_types, "uint8"), message.type_names, _TYPE_NAMES, "type")
    words = values.array(message.constant_words, "int64")
    _require(len(words) == len(types) > 0 and len(message.operands) == 3, "its columns don't match")
    operands = np.full((3, len(opcodes)), NOTHING, np.int32)
    arities = ARITIES[opcodes]
    for k, position in enumerate(message.operands):
        column, present = values.array(position, "int32"), arities > k
        _require(len(column) == np.count_nonzero(present), "its columns don't match")
        operands[k][present] = column
    _require(operands.min(initial=0) >= -len(words), "an operand is a constant that isn't there")
    is_ordered = (operands.max(axis=0, initial=NOTHING) < np.arange(len(opcodes), dtype=np.int32)).all()
    _require(is_ordered, "an operation reads itself or a later one")
    for opcode, k in (("cast", 1), ("write_as", 2)):
        _require((operands[k][opcodes == CODES[opcode]] < 0).all(), "a cast has no type")

    def numbers(stored: pb.Numbers) -> References:
        if stored.HasField("array"):
            return values.array(stored.array, "int32")
        start, step = stored.start, stored.step
        _require(step > 0, "a range has no step")
        return range(start, start + step * stored.count, step)

    def references(stored: pb.Numbers, shape: Sequence[int], may_be_empty: bool = False) -> References:
        found = numbers(stored)
        _require(is_possible_shape(shape), "a shape is too large")
        fits = len(found) == math.prod(shape) or (may_be_empty and not len(found))
        _require(fits, "an array doesn't fit its shape")
        require_references(found, len(opcodes), len(words))
        return found

    segments = tuple(_segment(segment, numbers(segment.firsts)) for segment in message.segments)
    _require(sum(map(len, segments)) == len(opcodes), "its names don't match its rows")
    variables = {}
    for variable in message.variables:
        _require(variable.kind in LEAVES[:-1], "a variable is of no known kind")
        rows = references(variable.rows, variable.shape, may_be_empty=True)
        dtype = stored_dtype(variable.dtype) if variable.dtype else None
        default, fixed = values.read(variable.default), values.read(variable.fixed)
        variables[variable.name] = Variable(
            variable.kind, tuple(variable.shape), rows, dtype, default, fixed, variable.is_written
        )
    arrays = {}
    for array in message.arrays:
        shape = tuple(array.shape[:])
        arrays[array.name] = Elements(shape, references(array.references, shape), array.has_coordinates)
    return Scalars(opcodes, operands, types, words, segments, variables, arrays)


def require_references(references: Any, rows: int, constants: int) -> None:
    if isinstance(references, range):
        ends = (references[0], references[-1]) if references else (NOTHING,)
    else:
        is_column = isinstance(references, np.ndarray) and (references.dtype, references.ndim) == (
            np.int32,
            1,
        )
        _require(is_column, "some references are not numbers")
        ends = references.min(initial=NOTHING), references.max(initial=NOTHING)
    _require(-constants <= min(ends) and max(ends) < rows, "it refers to a row that isn't there")


def _segment(message: pb.Segment, firsts: References) -> Segment:
    segment = Segment(message.stem, tuple(message.shape[:]), firsts, message.run, message.suffix)
    _require(len(segment) > 0 and len(segment.shape) <= MAX_RANK, "a name is for no rows")
    gaps = (
        firsts.step
        if isinstance(firsts, range)
        else np.diff(firsts.astype(np.int64)).min(initial=segment.run)
    )
    is_ordered = firsts[0] >= 0 and (len(firsts) == 1 or gaps >= segment.run)
    _require(
        is_ordered and int(firsts[-1]) + segment.run <= math.prod(segment.shape),
        "some names don't fit their shape",
    )
    return segment


def _recoded(column: Array, stored_names: Sequence[str], names: list[str], what: str) -> Array:
    """Positions in a file's list of names, as positions in ours."""
    used = np.flatnonzero(np.bincount(column)).tolist()
    _require(all(code < len(stored_names) for code in used), f"it has an {what} without a name")
    codes = np.zeros(256, np.uint8)
    for code in used:
        _require(stored_names[code] in names, f"it has the unknown {what} {stored_names[code][:40]!r}")
        codes[code] = names.index(stored_names[code])
    return codes[column]


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise FileFormatError(problem)
