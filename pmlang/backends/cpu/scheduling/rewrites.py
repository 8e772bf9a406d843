"""Rewrites of one kernel that fit it to its schedule. Each leaves its values as they were."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from pmlang.backends.cpu.codegen.vectors import side_by_side
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.scheduling.schedule import Schedule
from pmlang.backends.cpu.scheduling.spaces import TINY, is_inside, is_long, spaces_of
from pmlang.backends.kernel.contraction import reuses_both_ways
from pmlang.backends.kernel.form import Kernel, Store, padding_test, position_in, stride
from pmlang.backends.kernel.indices import tidy
from pmlang.backends.kernel.packing import Packer
from pmlang.ir import (
    Affine,
    Apply,
    Const,
    Expr,
    Index,
    Load,
    Quotient,
    Reduce,
    Tensor,
    affine,
    box,
    build,
    unravel,
)
from pmlang.ir.affine import ceil_div, divides, points
from pmlang.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, holds, is_float, is_half
from pmlang.ir.guards import facts
from pmlang.ir.ranges import Ranges
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import in_order, loads, postorder, substitute, substitution

_WORTH_CUTTING = 1 << 15  # points
_FEW_RANGES = 6  # of an axis, among which each vector may as well choose
_SHORTEST_RANGE = 8  # on average
_REUSE_TO_TEST = 256  # of each weight, which then costs little to look at once more


def with_idle_axes_folded(kernel: Kernel) -> Kernel:
    """out[ids[i]] += x[i, k] -> out[ids[i]] += sum(k, x[i, k]), which stays in registers."""
    store = kernel.stores[0]
    idle = tuple(axis for axis in kernel.axes if axis not in store.position.indices | store.guard.indices)
    has_folds = bool(kernel.all_reductions)
    if len(kernel.stores) > 1 or not store.combine or not idle or has_folds:
        return kernel
    is_safe = not store.value.can_fail and all(map(is_inside, loads(store.value)))
    if store.guard is not build.TRUE and not is_safe:  # a reduction is evaluated whatever the guard
        return kernel
    folded = replace(store, value=Reduce(store.combine, idle, store.value))
    return Kernel(tuple(axis for axis in kernel.axes if axis not in idle), (folded,), kernel.label)


def with_phases(kernel: Kernel) -> Kernel:
    """An axis i that is read at (i + 1) // 2 becomes 2 * q + p, so that vectors can run along q."""
    for part in kernel.parts:
        match part:
            case Quotient(Affine(((Index() as axis, 1),)), period) if axis in kernel.axes:
                if hint(period) <= TINY < hint(axis.extent) and divides(period, axis.extent):
                    pair = box((axis.extent // period, period), kernel.unused_number())
                    return with_phases(kernel.reindexed({axis: position_in(pair)}, {axis: pair}))
    return kernel


def in_pieces(kernel: Kernel) -> list[Kernel]:
    """A choice among many ranges of an axis, as in a concatenation, becomes a store for each range.

    Ranges of one length share a kernel. There are none if it isn't worth cutting.
    """
    is_plain = not kernel.all_reductions and not any(store.base for store in kernel.stores)
    if not is_plain or hint(points(kernel.axes)) < _WORTH_CUTTING:
        return []
    tests = [part.operands[0] for part in kernel.parts if isinstance(part, Apply) and part.op == "where"]
    cuts: dict[Index, set[int]] = {}
    for margin in facts([(test, True) for test in tests]):
        match margin:
            case Affine(((Index() as index, 1 | -1 as sign),), offset) if not margin.scope:
                if margin.low < 0 <= margin.high:
                    cuts.setdefault(index, {0, index.extent}).add(-offset if sign > 0 else offset + 1)
    axis = max(cuts, key=lambda axis: len(cuts[axis]), default=None)
    if axis is None or len(cuts[axis]) <= _FEW_RANGES or axis.extent < _SHORTEST_RANGE * len(cuts[axis]):
        return []
    pieces: dict[tuple[Index, ...], list[Store]] = {}
    for first, end in itertools.pairwise(sorted(cuts[axis])):
        short = Index(axis.number, end - first)
        piece = kernel.reindexed({axis: affine(short) + first}, {axis: [short] if end - first > 1 else []})
        pieces.setdefault(piece.axes, []).extend(piece.stores)
    return [Kernel(axes, tuple(stores), kernel.label) for axes, stores in pieces.items()]


def with_wide_products(kernel: Kernel) -> Kernel:
    """float32(a * b) -> float32(a) * float32(b) in a long sum, which fuses a float16 product into it."""
    wide: dict[Expr, Expr] = {}
    for reduction in filter(is_long, kernel.all_reductions):
        match reduction:
            case Reduce("add", over, Apply("cast", (Apply("mul", factors) as product,), dtype)) if is_half(
                product.dtype
            ):
                wide[reduction] = Reduce(
                    "add", over, build.apply("mul", *(build.cast(own, dtype) for own in factors))
                )
    return kernel.replaced(wide) if wide else kernel


def with_joined_axes(kernel: Kernel, schedule: Schedule) -> Kernel:
    run = [axis for axis in kernel.axes if axis.number in schedule.joined]
    if not run:
        return kernel
    joined = Index(run[-1].number, points(run))
    values = dict(zip(run, unravel(affine(joined), [axis.extent for axis in run])))
    return kernel.reindexed(values, {axis: [joined] if axis is run[-1] else [] for axis in run})


@heuristic
def with_absent_rows_skipped(kernel: Kernel) -> tuple[list[Kernel], Kernel]:
    """where(c, x[ids], 0) * w -> where(c, ..., 0), so that a tile without rows can skip its products.

    That holds only if every w is finite, which a first kernel finds out.
    """
    space = spaces_of(kernel)[0]
    match space.reduction:
        case Reduce("add", over, Apply("mul", factors) as product) as fold if len(over) > 1:
            pass
        case _:
            return [], kernel
    for rows, weight in (factors, factors[::-1]):
        test = padding_test(rows)
        if not test or not rows.can_fail or over[-1] in test.indices or not isinstance(weight, Load):
            continue
        if weight.can_fail or weight.tensor.size * _REUSE_TO_TEST > points(space.loops):
            continue
        zero = build.constant(0, weight.dtype)
        flag = build.load(Tensor("\0spoiled", (1,), BOOL), [0])
        gated = Reduce("add", over, build.where(build.apply("or_", test, flag), product, zero))
        return [Kernel((), (Store(flag, is_spoiled(weight.tensor)),))], kernel.replaced({fold: gated})
    return [], kernel


def is_spoiled(tensor: Tensor) -> Expr:
    """Whether a product of one of its elements and 0 is NaN."""
    every = Index(0, tensor.size)
    zeros = build.apply("mul", build.load(tensor, [every]), build.constant(0, tensor.dtype))
    return build.apply("isnan", Reduce("add", (every,), zeros))


# Each takes its extremes, and any NaN, where its operands are at their own extremes or nearest to 0.
_PIECEWISE_MONOTONE = ("add", "sub", "mul", "min", "max", "abs", "neg", "square")
_REUSE_TO_SCAN = 48


@heuristic
def nan_test(kernel: Kernel) -> tuple[list[Kernel], Expr | None]:
    """For a minimum or maximum, the kernels that find its operands' extremes, and whether a term may be NaN.

    Watching for a NaN term by term takes as long as the fold itself.
    """
    space, scans = spaces_of(kernel)[0], list[Kernel]()
    fold, extremes = space.reduction, dict[Expr, list[Expr]]()
    if not fold or fold.op not in ("min", "max") or fold.dtype not in (FLOAT32, FLOAT64) or fold.can_fail:
        return [], None
    for part in reversed(postorder(fold.body)):
        if part in space.operands and space.reuse(part) >= _REUSE_TO_SCAN and is_float(part.dtype):
            ends = [build.load(Tensor(f"\0{op}{len(scans)}", (1,), part.dtype), [0]) for op in ("min", "max")]
            folds = [Reduce(op, tuple(in_order(part.indices)), part) for op in ("min", "max")]
            scans += tidy(Kernel((), tuple(map(Store, ends, folds)), kernel.label))
            extremes[part] = [*ends]

    def telling_values(expr: Expr) -> list[Expr]:
        """Its least and greatest, and the nearest to 0. They are NaN if it may be. None are known: []."""
        ends: list[Expr] = [expr] * 2 if isinstance(expr, Const) else extremes.get(expr, [])
        if not ends and isinstance(expr, Apply) and expr.op in _PIECEWISE_MONOTONE:
            values = [
                build.apply(expr.op, *at) for at in itertools.product(*map(telling_values, expr.operands))
            ]
            ends = [reduce(partial(build.apply, op), values) for op in ("min", "max") if values]
            extremes[expr] = ends
        zero = build.constant(0, expr.dtype)
        return ends and [*ends, build.apply("min", build.apply("max", ends[0], zero), ends[1])]

    values = telling_values(fold.body) if len(kernel.all_reductions) == 1 else []
    return (scans, build.apply("isnan", values[-1])) if values else ([], None)


# The largest number up to which each type has every whole one.
_EXACT = {FLOAT32: 2**24, FLOAT64: 2**53, INT32: 2**31 - 1}
_SHORTEST_RUN = 64  # terms
_INT8, _UINT8, _INT16 = np.dtype("int8"), np.dtype("uint8"), np.dtype("int16")
_SIGN_BITS = 0x80808080 - 2**32  # of four bytes, as an int32
_REUSE_OF_WIDE_PAIRS = 128  # past which widening a weight in each tile costs more than its bytes do


def with_narrow_sums(kernel: Kernel, packer: Packer, isa: InstructionSet) -> Kernel:
    narrowed: dict[Expr, Expr] = {}
    for fold in (own for own in kernel.all_reductions if is_long(own) and own.op == "add"):
        total = _as_dot_products(fold, kernel.unused_number(), packer, isa) if isa.pair_lanes else None
        if total or fold.dtype.kind in "iu":
            narrowed[fold] = build.cast(total or _narrowed(fold, kernel.unused_number()), fold.dtype)
    return kernel.replaced(narrowed) if narrowed else kernel


def _uncast(value: Expr, ranges: Ranges) -> Expr:
    """Without the conversions that change none of its values."""
    while isinstance(value, Apply) and value.op == "cast" and value.operands[0].dtype.kind in "iu":
        if value.dtype.kind not in "iu" or ranges.may_wrap(value):
            break
        (value,) = value.operands
    return value


def _as_short(value: Expr, ranges: Ranges) -> Expr | None:
    """The same number as an int32, if it is whole and always fits 16 bits."""
    whole: Expr | None = None
    match value:
        case _ if value.dtype.kind in "iu":
            whole = build.cast(_uncast(value, ranges), INT32) if holds(_INT16, *ranges.of(value)) else None
        case _ if value.dtype not in (FLOAT32, FLOAT64):
            return None
        case Const(number) if abs(number) < 2**15 and number % 1 == 0:
            whole = build.constant(number, INT32)
        case Apply("cast", (source,)):
            whole = _as_short(source, ranges)
        case Apply("add" | "sub" | "where" as op, (*condition, a, b)):
            first, second = _as_short(a, ranges), _as_short(b, ranges)
            if first and second:
                whole = (
                    build.where(condition[0], first, second) if condition else build.apply(op, first, second)
                )
    return whole if whole and holds(_INT16, *ranges.of(whole)) else None


def _as_dot_products(fold: Reduce, unused: int, packer: Packer, isa: InstructionSet) -> Expr | None:
    """A contraction of small integers, of which one instruction takes two or four neighbouring terms."""
    ranges = Ranges()
    term = _uncast(fold.body, ranges)
    if not isinstance(term, Apply) or term.op not in ("mul", "square") or term.can_fail:
        return None
    a, b = (_as_short(factor, ranges) for factor in (term.operands[0], term.operands[-1]))
    if not a or not b or (term.dtype.kind in "iu" and ranges.may_wrap(term)):
        return None
    if packer.can_pack(a) and points(a.indices) >= points(b.indices) * packer.can_pack(b):
        a, b = b, a
    both = [index for index in fold.over if index in a.indices & b.indices]
    if not both or not (
        reuses_both_ways(fold) or (packer.can_pack(b) and points(b.indices - a.indices) > TINY)
    ):
        return None
    along = max(reversed(both), key=lambda index: sum(stride(load, index) == 1 for load in loads(a)))
    (low, high), is_byte = ranges.of(a), holds(_INT8, *ranges.of(b))
    # The instruction for bytes takes unsigned ones, so `a` is raised by `lift`, which is then taken back.
    lift = 0 if holds(_UINT8, low, high) else int(-low)
    can_lift = lift == 0 or (packer.can_pack(b) and b.indices.issuperset(fold.over))
    if isa.byte_lanes and is_byte and high - low < 2**8 and can_lift:
        count, products = 4, build.apply("dot_bytes", _word(a, along, 4, 8, lift), _word(b, along, 4, 8))
    else:
        is_narrow = is_byte and hint(points(a.indices - b.indices)) <= _REUSE_OF_WIDE_PAIRS
        weights = build.cast(_word(b, along, 2, 8), _INT16) if is_narrow else _word(b, along, 2, 16)
        count, lift, products = 2, 0, build.apply("dot_pairs", _word(a, along, 2, 16), weights)
    largest = count * max(1, -low, high, high + lift) * max(1, *map(abs, ranges.of(b)))
    over = tuple(_words_along(along, count) if index is along else index for index in fold.over)
    whole = INT32 if points(over) * largest <= _EXACT[INT32] else INT64
    total = _in_runs(Reduce("add", over, products), _EXACT[INT32] // largest, whole, unused)
    if not total or not lift:
        return total
    excess = build.apply("mul", build.cast(b, whole), build.constant(lift, whole))
    return build.apply("sub", total, packer.tabulate(Reduce("add", fold.over, excess)))


def _words_along(index: Index, count: int) -> Index:
    return Index(index.number, ceil_div(index.extent, count))


def _word(value: Expr, along: Index, count: int, bits: int, lift: int = 0) -> Expr:
    """`count` neighbouring values side by side, each raised by `lift`. Past the end of `along` they are 0."""
    is_whole = divides(count, along.extent)
    match value:  # what is the same for all of them is done to the whole word
        case Apply("add" | "sub" as op, (inner, Const(number))):
            return _word(inner, along, count, bits, lift + (number if op == "add" else -number))
        case Apply("where", (condition, *branches)) if along not in condition.indices:
            return build.where(condition, *(_word(own, along, count, bits, lift) for own in branches))
    if is_whole and bits == 8 and lift % 256 == 128:
        return build.apply("xor", _word(value, along, count, bits), build.constant(_SIGN_BITS, INT32))
    raised = build.apply("add", value, build.constant(lift, INT32)) if lift else value
    places = [affine(_words_along(along, count)) * count + place for place in range(count)]
    zero = build.constant(0, INT32)
    fields = [
        build.where(build.within(at, along.extent), substitute(raised, {along: at}), zero) for at in places
    ]
    return side_by_side(fields, bits)


def _narrowed(fold: Reduce, unused: int) -> Expr:
    """A contraction goes to floats, for which one instruction both multiplies and adds."""
    ranges = Ranges()
    term = _uncast(fold.body, ranges)
    largest = max(1, *map(abs, ranges.of(term)))
    total = largest * points(fold.over)
    whole = INT32 if total <= _EXACT[INT32] else INT64
    is_product = isinstance(term, Apply) and term.op in ("mul", "square") and not ranges.may_wrap(term)
    if is_product and total <= _EXACT[FLOAT64] and reuses_both_ways(fold):
        in_runs = _in_runs(
            Reduce("add", fold.over, _product(term, FLOAT32)), _EXACT[FLOAT32] // largest, whole, unused
        )
        return in_runs or build.cast(Reduce("add", fold.over, _product(term, FLOAT64)), whole)
    return Reduce("add", fold.over, build.cast(term, whole)) if whole.itemsize < fold.dtype.itemsize else fold


def _product(term: Expr, dtype: DType) -> Expr:
    return build.apply("mul", build.cast(term.operands[0], dtype), build.cast(term.operands[-1], dtype))


def _in_runs(fold: Reduce, longest: int, whole: DType, unused: int) -> Expr | None:
    """The sum as a whole number, from runs of its terms. None if it doesn't divide into long enough ones."""
    if points(fold.over) <= longest:
        return build.cast(fold, whole)
    if longest < _SHORTEST_RUN:
        return None
    place = next(k for k in range(len(fold.over)) if points(fold.over[k + 1 :]) <= longest)
    outer, cut, inner = fold.over[:place], fold.over[place], fold.over[place + 1 :]
    size = next(length for length in range(longest // points(inner), 0, -1) if cut.extent % length == 0)
    if size * points(inner) < _SHORTEST_RUN:
        return None
    run, within = box((cut.extent // size, size), unused)
    term = substitution({cut: position_in((run, within))})(fold.body)
    each_run = Reduce("add", (within, *inner) if size > 1 else inner, term)
    return Reduce("add", (*outer, run), build.cast(each_run, whole))
