"""Reading a vector from memory, without touching anything before its first element or after its last."""

from __future__ import annotations

from pmlang.backends.cpu.assembler import BYTE, Value
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.tiles import whole_lanes
from pmlang.ir.dtypes import BOOL, DType

LONGEST_SHUFFLE = 4  # a stride up to this is moved as whole vectors, whose lanes are then picked


def stored_type(dtype: DType) -> DType:
    return BYTE if dtype == BOOL else dtype


def read_strided(pointer: Value, dtype: DType, step: int, lanes: int, isa: InstructionSet) -> Value:
    if lanes == 1 or step == 1:
        return read_contiguous(pointer, dtype, lanes, isa)
    if abs(step) > LONGEST_SHUFFLE or lanes != whole_lanes(lanes):
        return pointer.code.vector_of(
            [pointer.offset(lane * step, dtype).read(dtype) for lane in range(lanes)]
        )
    # Whole vectors, of which the last is moved back so that it ends with the last element.
    span, lowest = abs(step) * (lanes - 1) + 1, min(step * (lanes - 1), 0)
    wanted = [lane * step - lowest for lane in range(lanes)]
    result = pointer.code.constant(0, dtype).spread(lanes)
    for first in (min(each, span - lanes) for each in range(0, span, lanes)):
        order = [
            lanes + at - first if first <= at < first + lanes else lane for lane, at in enumerate(wanted)
        ]
        result = result.shuffled(order, pointer.offset(lowest + first, dtype).read(dtype, lanes))
    return result


def read_contiguous(pointer: Value, dtype: DType, lanes: int, isa: InstructionSet) -> Value:
    whole = whole_lanes(lanes)
    if whole == lanes or dtype.itemsize < 4 or not isa.has_masks:
        return pointer.read(dtype, lanes)
    mask = pointer.code.vector([lane < lanes for lane in range(whole)], BOOL)
    return read_masked(pointer, dtype, mask).shuffled(range(lanes))


def read_masked(pointer: Value, dtype: DType, mask: Value) -> Value:
    zeros = pointer.code.constant(0, dtype).spread(mask.lanes)
    return pointer.code.call(f"llvm.masked.load.{zeros.suffix}.p0", dtype, mask.lanes, pointer, mask, zeros)
