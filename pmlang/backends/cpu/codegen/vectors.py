"""The lanes of a vector, and reading one without touching memory on either side of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial, reduce

from pmlang.backends.cpu.codegen.assembler import BYTE, Value, joined
from pmlang.backends.kernel.form import unclamped
from pmlang.backends.loops.nest import LoopIndex
from pmlang.ir import Affine, Apply, Expr, Index, Load, affine, build
from pmlang.ir.dtypes import BOOL, INT32, DType
from pmlang.ir.sizes import hint, is_open
from pmlang.ir.traverse import loads, substitute, to_affine

LONGEST_SHUFFLE = 4  # a stride up to this is moved as whole vectors, whose lanes are then picked
SQUARE = 4  # with a longer stride, so many vectors that lie side by side are moved together


_LANE = "~lane"


def lane_positions(first: int, lanes: int) -> Affine:
    """The values of an index in the lanes of one vector."""
    return affine(LoopIndex(_LANE, lanes)) + first


def is_lane(atom: object) -> bool:
    return isinstance(atom, LoopIndex) and atom.name == _LANE


def whole_lanes(lanes: int) -> int:
    """The shortest vector with room for them, which is a power of two."""
    return 1 << (lanes - 1).bit_length()


def lane_step(position: Affine) -> tuple[Affine, int | None, int]:
    """The first lane's position, the step from lane to lane unless it varies, and the number of lanes."""
    lane = next(filter(is_lane, position.indices), None)
    if lane is None:
        return position, 0, 1
    start = Affine(tuple([term for term in position.terms if term[0] is not lane]), position.offset)
    return start, None if lane in start.indices else position.coefficient(lane), lane.extent


@lru_cache(4096)
def step_along(position: Affine, index: Index, width: int) -> int | None:
    """The step from lane to lane, if `index` were cut into vectors."""
    position = unclamped(position) or position  # as it is in the interior
    if position.is_linear:
        return position.coefficient(index)
    vector = affine(LoopIndex("vector", max(hint(index.extent) // width, 1))) * width
    at = vector + lane_positions(0, min(width, hint(index.extent)))
    return lane_step(to_affine(substitute(position, {index: at})))[1]


def side_by_side(fields: Sequence[Expr], bits: int) -> Expr:
    """An int32 that holds the low `bits` of each of some others, the first lowest."""
    mask = build.constant(2**bits - 1, INT32)
    placed = [
        build.apply("mul", build.apply("and_", field, mask), build.constant(1 << bits * place, INT32))
        for place, field in enumerate(fields)
    ]
    return reduce(partial(build.apply, "or_"), placed)


@lru_cache(1024)
def first_byte(word: Apply) -> Load | None:
    """If it only puts together four bytes that lie side by side in memory, the first of them."""
    read = loads(word)
    if len(read) != 4 or any(load.dtype.name not in ("int8", "uint8") or load.can_fail for load in read):
        return None
    first = min(read, key=lambda load: hint(load.subscripts[-1].offset))
    *outer, last = first.subscripts
    fields = [build.cast(Load(first.tensor, (*outer, last + place)), INT32) for place in range(4)]
    return first if word is side_by_side(fields, 8) else None


def stored_type(dtype: DType) -> DType:
    return BYTE if dtype == BOOL else dtype


def read_strided(pointer: Value, dtype: DType, step: int, lanes: int) -> Value:
    if lanes == 1 or step == 1:
        return read_contiguous(pointer, dtype, lanes)
    if is_open(step) or abs(step) > LONGEST_SHUFFLE or lanes != whole_lanes(lanes):
        return pointer.code.vector_of(
            [pointer.offset(lane * step, dtype).read(dtype) for lane in range(lanes)]
        )
    # Whole vectors, of which the last is moved back so that it ends with the last element.
    span, lowest = abs(step) * (lanes - 1) + 1, min(step * (lanes - 1), 0)
    wanted = [lane * step - lowest for lane in range(lanes)]
    result = pointer.code.constant(0, dtype).spread(lanes)
    for first in (min(first, span - lanes) for first in range(0, span, lanes)):
        order = [
            lanes + at - first if first <= at < first + lanes else lane for lane, at in enumerate(wanted)
        ]
        result = result.shuffled(order, pointer.offset(lowest + first, dtype).read(dtype, lanes))
    return result


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Of four vectors, the first four lanes are transposed as a square, and so are each four after them."""

    def woven(pair: Sequence[Value], picks: Sequence[int]) -> Value:
        a, b = pair
        return a.shuffled(
            [at + pick % 4 + pick // 4 * a.lanes for at in range(0, a.lanes, 4) for pick in picks], b
        )

    lows, highs = (
        [woven(vectors[at : at + 2], picks) for at in (0, 2)] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    )
    return [woven(pair, picks) for pair in (lows, highs) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def can_transpose(step: int | None, lanes: int) -> bool:
    is_far = step is not None and (is_open(step) or abs(step) > LONGEST_SHUFFLE)
    return is_far and lanes >= SQUARE and lanes == whole_lanes(lanes)


def read_across(pointer: Value, dtype: DType, step: int, lanes: int) -> list[Value]:
    """The strided vectors from a place and from the three after it, by reading each lane's four at once."""
    rows = [pointer.offset(lane * step, dtype).read(dtype, SQUARE) for lane in range(lanes)]
    return transposed([joined(rows[first::SQUARE]) for first in range(SQUARE)])


def write_across(pointer: Value, vectors: Sequence[Value], step: int) -> None:
    """The reverse of `read_across`."""
    rows = transposed(vectors)
    for lane in range(rows[0].lanes):
        first = lane - lane % SQUARE
        row = rows[lane % SQUARE].shuffled(range(first, first + SQUARE))
        pointer.offset(lane * step, row.dtype).write(row)


def read_contiguous(pointer: Value, dtype: DType, lanes: int) -> Value:
    whole = whole_lanes(lanes)
    if whole == lanes or dtype.itemsize < 4 or not pointer.code.isa.has_masks:
        return pointer.read(dtype, lanes)
    mask = pointer.code.vector([lane < lanes for lane in range(whole)], BOOL)
    return read_masked(pointer, dtype, mask).shuffled(range(lanes))


def read_masked(pointer: Value, dtype: DType, mask: Value) -> Value:
    zeros = pointer.code.constant(0, dtype).spread(mask.lanes)
    call = pointer.code.callee(f"llvm.masked.load.{zeros.suffix}.p0", zeros.type, [pointer, mask, zeros])
    return pointer.code.load(call, dtype, mask.lanes, pointer, mask)
