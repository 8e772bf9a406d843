"""Rendering expressions, loads and stores, once every index stands for a counter or for the lanes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from pmlang.backends.cpu import elementary, operations
from pmlang.backends.cpu.assembler import BYTE, POINTER, Function, Value, type_name
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.nests import is_inside, padding_test
from pmlang.backends.cpu.tasks import Stream
from pmlang.backends.cpu.tiles import FIRST_COUNTER, lane_step, lanes_of
from pmlang.backends.kernel.form import Kernel, Store
from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Quotient,
    Reduce,
    Remainder,
    Site,
    affine,
)
from pmlang.ir.build import TRUE, as_affine
from pmlang.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT64, DType, holds
from pmlang.ir.guards import Guard, operand_guards

ENTRY = "kernel"
# The tensors' addresses, the task, the context and the thread. The context is four words: the number from 1
# of the first check that failed, its position, the address of scratch memory, and each thread's bytes of it.
PARAMETERS = (POINTER, INT64, POINTER, INT64)
ZERO_BYTES = 1 << 16  # of the array that stands in for padding
_LONGEST_SHUFFLE = 4  # a stride up to this is loaded whole and then thinned
_CACHED_BYTES = 1 << 20
_CACHE_LINE = 64
_LOOK_AHEAD = 16
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

Guards = tuple[Guard, ...]
Checks = list[tuple[int, Site]]  # the extent and the place of each


class Evaluator:
    """Both branches of a `where` are computed, so every load is kept inside its tensor."""

    def __init__(self, name: str, kernel: Kernel, isa: InstructionSet, checks: Checks) -> None:
        self.code = Function(name, PARAMETERS)
        self.isa = isa
        self.checks = checks
        self.is_summing = False  # a term of a long sum needn't round alike in every lane
        self.stream: tuple[Stream, Value] | None = None  # with the turn of the tile in hand
        self.counters: dict[Index, Value] = {}
        arguments, self.task, self._fault, _ = self.code.parameters
        self._places = {each.name: place for place, each in enumerate(kernel.tensors)}
        self._arguments = arguments
        self._numbers = itertools.count(FIRST_COUNTER)
        # Elementwise kernels round each product, as NumPy does.
        self._fuses = any(isinstance(each, Reduce) for each in kernel.parts)

    def counter(self, value: Value, extent: int) -> Index:
        """A new index that stands for a value from 0 to `extent - 1`."""
        index = Index(next(self._numbers), extent)
        self.counters[index] = value
        return index

    def value(self, expr: Expr, guards: Guards = ()) -> Value:
        key = (expr, guards) if expr.can_fail and not isinstance(expr, Reduce) else expr
        found = self.code.known.get(key)
        return self.code.remember(key, self._compute(expr, guards)) if found is None else found

    def _compute(self, expr: Expr, guards: Guards) -> Value:
        match expr:
            case Const(number, dtype):
                return self.code.constant(number, dtype)
            case Load():
                return self._load(expr, guards)
            case Apply():
                return self._apply(expr, guards)
            case Affine():
                return self.integer(expr, guards).to(INT64)
            case Checked():
                return self._check(expr, guards)
            case Index():
                return self.counters[expr]
        assert isinstance(expr, Quotient | Remainder), expr
        lift = max(0, -(expr.dividend.low // expr.divisor))  # unsigned division rounds down
        dividend = self.integer(expr.dividend + lift * expr.divisor, guards)
        dividend = dividend if holds(dividend.dtype, 0, expr.divisor) else dividend.to(INT64)
        unsigned = dividend.to(np.dtype(f"u{dividend.dtype.itemsize}"))
        result = unsigned % expr.divisor if isinstance(expr, Remainder) else unsigned / expr.divisor - lift
        return result.to(dividend.dtype)

    def integer(self, position: Affine, guards: Guards = ()) -> Value:
        """In 32 bits if it is a vector and fits. Terms are added from the outermost loop in."""
        dtype = INT32 if lanes_of(position) and holds(INT32, position.low, position.high) else INT64
        total = self.code.constant(position.offset, dtype)
        for term in self._terms(position, guards, dtype):
            total = term if total.text == "0" else total + term
        return total

    def _terms(self, position: Affine, guards: Guards, dtype: DType = INT64) -> list[Value]:
        terms = []
        for atom, by in position.terms:
            if atom is lanes_of(atom):
                terms.append(self.code.vector([lane * by for lane in range(atom.high + 1)], dtype))
            else:
                value = self.value(atom, guards).to(dtype)
                terms.append(value if by == 1 else value * by)
        return sorted(terms, key=lambda term: (term.lanes, term.depth))

    def _apply(self, expr: Apply, guards: Guards) -> Value:
        op, operands, is_real = expr.op, expr.operands, expr.dtype.kind == "f" and expr.dtype != FLOAT16
        first, last = as_affine(operands[0]), as_affine(operands[-1])
        if op == "cast":
            source = self.value(operands[0], guards) if first is None else self.integer(first, guards)
            return operations.cast(source, expr.dtype)
        if op in _COMPARISONS and first is not None and last is not None:
            difference = first - last
            if holds(INT64, difference.low, difference.high):
                return self.integer(difference, guards).binary(op, 0)
        if op == "where" and (padded := self._padded_load(expr, guards)) is not None:
            return padded
        if op == "add" and self._fuses:
            return self.added(self.value(operands[0], guards), operands[1], guards)
        if (
            self.is_summing
            and expr.dtype == FLOAT32
            and (quick := self._inverse_root(expr, guards)) is not None
        ):
            return quick
        values = list(map(self.value, operands, operand_guards(expr, guards)))
        match op, operands[-1]:
            case "where", _:
                return values[0].select(*values[1:])
            case "pow", Const(exponent) if is_real and elementary.is_simple_exponent(exponent):
                return elementary.simple_power(values[0], exponent)
        return operations.apply(op, *values)

    def _inverse_root(self, expr: Apply, guards: Guards) -> Value | None:
        """A root and a division would keep the divider busier than all the rest of a sum of forces."""
        match expr:
            case Apply("pow", (base, Const(-0.5 | -1.5 as exponent))):
                factor = None
            case Apply("rsqrt", (base,)):
                factor, exponent = None, -0.5
            case Apply("truediv", (factor, Apply("sqrt", (base,)))):
                exponent = -0.5
            case _:
                return None
        if _least(base) < (np.finfo(FLOAT32).smallest_normal if exponent == -0.5 else 0):
            return None
        lane = lanes_of(base)
        if (
            not self.isa.has("avx")
            or not lane
            or lane.extent < elementary.AVX_LANES
            or lane.extent.bit_count() > 1
        ):
            return None
        power = elementary.inverse_root(self.value(base, guards), exponent)
        return power if factor is None else self.value(factor, guards) * power

    def added(self, total: Value, term: Expr, guards: Guards = ()) -> Value:
        """A product is added without being rounded first."""
        is_product = isinstance(term, Apply) and term.op in ("mul", "square")
        if is_product and term.dtype.kind == "f" and term.dtype != FLOAT16:
            return self.value(term.operands[0], guards).muladd(self.value(term.operands[-1], guards), total)
        return operations.apply("add", total, operations.cast(self.value(term, guards), total.dtype))

    def _check(self, check: Checked, guards: Guards) -> Value:
        code = self.code
        position = self.value(check.value, guards)
        if position.dtype != INT32 or not holds(INT32, 0, check.extent):
            position = position.to(INT64)
        is_outside = position.to(np.dtype(f"u{position.dtype.itemsize}")) >= check.extent
        fails = is_outside
        for depth, (condition, outcome) in enumerate(guards):
            holds_here = self.value(condition, guards[:depth])
            fails = fails & (holds_here if outcome else ~holds_here)
        if (check.extent, check.site) not in self.checks:
            self.checks.append((check.extent, check.site))
        number = self.checks.index((check.extent, check.site)) + 1
        with code.at(fails.depth), code.when(fails.any(), is_rare=True):
            worst = code.pinned(fails).select(position.to(INT64), -(2**63))
            if worst.lanes > 1:
                worst = code.call(f"llvm.vector.reduce.smax.{worst.suffix}", INT64, 1, worst)
            swap = code.here(f"cmpxchg {self._fault}, i64 0, i64 {number} monotonic monotonic", INT64)
            with code.when(code.here(f"extractvalue {{i64, i1}} {swap.text}, 1", BOOL)):
                code.do(f"store {worst}, {self._fault.offset(1, INT64)}")
        return is_outside.select(0, position)

    def _base(self, load: Load) -> Value:
        return self._arguments.offset(self._places[load.tensor.name], POINTER).read(POINTER)

    def address(self, load: Load, position: Affine, guards: Guards = ()) -> Value:
        pointer = self._base(load)
        for term in self._terms(position, guards):
            pointer = pointer.offset(term, load.dtype)
        return pointer.offset(position.offset, load.dtype)

    def _load(self, load: Load, guards: Guards) -> Value:
        (position,), size = load.subscripts, load.tensor.size
        if size == 0:
            self.integer(position, guards)
            return self.code.constant(0, load.dtype)
        stored = _stored(load.dtype)
        start, step, lanes = lane_step(position)
        is_safe = is_inside(load)
        whole = 1 << (lanes - 1).bit_length()
        if step == 1 and is_safe and lanes < whole and start.high + whole <= size:
            value = self.address(load, start, guards).read(stored, whole).shuffled(range(lanes))
        elif step is not None and is_safe:
            value = self._strided(self.address(load, start, guards), stored, step, lanes)
            if step == 1 and load.can_fail and size * stored.itemsize > _CACHED_BYTES:
                self._prefetch_rows(load, start, lanes)
            if step == 1 and self.stream and load.tensor is self.stream[0].tensor:
                self._prefetch_stream(load, start, lanes, *self.stream)
        elif step == 1:
            mask = self._in_range(position, size, guards)
            value = self._masked(self.address(load, start, guards), stored, mask)
        else:
            at = self.integer(position, guards)
            at = at if is_safe else self._in_range(position, size, guards).select(at, 0)
            places = [self._base(load).offset(at.lane(lane).to(INT64), stored) for lane in range(lanes)]
            value = self.code.gathered([each.read(stored) for each in places])
        return value.differs(0) if load.dtype == BOOL else value

    def _prefetch_stream(self, load: Load, start: Affine, lanes: int, stream: Stream, turn: Value) -> None:
        """As the innermost loop walks a run of the operand, walk one turn's part of the next task's."""
        counter = next(reversed(self.counters), None)
        if stream.turns == 1:
            self._prefetch_lines(self.address(load, start + stream.distance), load, start, lanes)
        elif counter and (by := start.coefficient(counter)) > 0 and start.offset % by == 0:
            pace = -(-by * load.dtype.itemsize // stream.turns)
            run = self.address(load, start - affine(counter) * by + stream.distance)
            first = run.offset(turn * (by * load.dtype.itemsize * counter.extent // stream.turns), BYTE)
            self.code.prefetch(first.offset(self.counters[counter] * pace, BYTE))

    def _prefetch_rows(self, load: Load, start: Affine, lanes: int) -> None:
        """Ask early for the rows that a gather will read, since the hardware can't guess them."""
        counter = next(reversed(self.counters), None)
        checks = [(atom, by) for atom, by in start.terms if atom.can_fail]
        match checks:
            case [(Checked(Load(ids, (at,))) as check, by)] if (
                counter and at.is_linear and at.coefficient(counter)
            ):
                # From a short loop, the same place in its next run.
                steps = counter.extent if _LOOK_AHEAD <= counter.extent <= 4 * _LOOK_AHEAD else _LOOK_AHEAD
                row = self.value(Load(ids, (at + steps * at.coefficient(counter),))).to(INT64)
                pointer = self.address(load, start - affine(check) * by).offset(row * by, load.dtype)
                self._prefetch_lines(pointer, load, start, lanes)

    def _prefetch_lines(self, pointer: Value, load: Load, start: Affine, lanes: int) -> None:
        size = load.dtype.itemsize
        for offset in range(-start.offset * size % _CACHE_LINE, lanes * size, _CACHE_LINE):
            self.code.prefetch(pointer.offset(offset, BYTE))

    def _in_range(self, position: Affine, size: int, guards: Guards) -> Value:
        at = self.integer(position, guards)
        return (at >= 0) & (at <= min(size - 1, position.high)) if at.lanes > 1 else at.to(UINT64) < size

    def _strided(self, pointer: Value, dtype: DType, step: int, lanes: int) -> Value:
        if lanes == 1 or step == 1:
            return self._contiguous(pointer, dtype, lanes)
        if abs(step) > _LONGEST_SHUFFLE or lanes & (lanes - 1):
            return self.code.gathered(
                [pointer.offset(lane * step, dtype).read(dtype) for lane in range(lanes)]
            )
        # Whole vectors, of which the last is moved back so that it ends with the last element.
        span, lowest = abs(step) * (lanes - 1) + 1, min(step * (lanes - 1), 0)
        wanted = [lane * step - lowest for lane in range(lanes)]
        result = self.code.constant(0, dtype).spread(lanes)
        for first in (min(each, span - lanes) for each in range(0, span, lanes)):
            order = [
                lanes + at - first if first <= at < first + lanes else lane for lane, at in enumerate(wanted)
            ]
            result = result.shuffled(order, pointer.offset(lowest + first, dtype).read(dtype, lanes))
        return result

    def _contiguous(self, pointer: Value, dtype: DType, lanes: int) -> Value:
        whole = 1 << (lanes - 1).bit_length()
        if whole == lanes or dtype.itemsize < 4 or not self.isa.has_masks:
            return pointer.read(dtype, lanes)
        mask = self.code.vector([lane < lanes for lane in range(whole)], BOOL)
        return self._masked(pointer, dtype, mask).shuffled(range(lanes))

    def _masked(self, pointer: Value, dtype: DType, mask: Value) -> Value:
        zeros = self.code.constant(0, dtype).spread(mask.lanes)
        return self.code.call(f"llvm.masked.load.{zeros.suffix}.p0", dtype, mask.lanes, pointer, mask, zeros)

    def _padded_load(self, choice: Apply, guards: Guards) -> Value | None:
        """where(c, x[p], 0) as a load from x or from zeros, through a pointer chosen outside the loop."""
        condition, load = padding_test(choice), choice.operands[1]
        if not condition or not isinstance(load, Load) or load.dtype == BOOL or lanes_of(condition):
            return None
        start, step, lanes = lane_step(load.subscripts[0])
        # Under another guard, the load may be out of range although this condition holds.
        if (guards and not is_inside(load)) or step not in (0, 1) or load.tensor.size == 0:
            return None
        chosen, inner = self.value(condition, guards), (*guards, (condition, True))
        outside = max(chosen.depth, self.code.depth - 1)
        late = Affine(tuple(term for term in start.terms if self.value(term[0], inner).depth > outside), 0)
        if late.low < 0 or (late.high + lanes) * load.dtype.itemsize > ZERO_BYTES:
            return None
        self.code.declarations["zeros"] = "@zeros = external global i8"
        pointer = chosen.select(self.address(load, start - late, inner), Value(self.code, "@zeros", POINTER))
        for term in self._terms(late, inner):
            pointer = pointer.offset(term, load.dtype)
        return self._contiguous(pointer, load.dtype, lanes)

    def store(self, stores: Sequence[tuple[Store, int]]) -> None:
        """Each store comes with the number of points that it serves."""
        for each, lanes in self._without_interleaved(stores):
            guards: Guards = () if each.guard is TRUE else ((each.guard, True),)
            value = self.value(each.value, guards)
            if each.target.tensor.size == 0:
                self.integer(each.position, guards)
                continue
            is_wanted = self.value(each.guard) if guards else None
            start, step, _ = lane_step(each.position)
            if step == 1 and (is_wanted is None or is_wanted.lanes == 1):
                self._write(each, self.address(each.target, start, guards), value.spread(lanes), is_wanted)
                continue
            for lane in range(lanes):
                if step is None:
                    at = self.integer(each.position, guards).lane(lane).to(INT64)
                    pointer = self._base(each.target).offset(at, value.dtype)
                else:
                    pointer = self.address(each.target, start + lane * step, guards)
                self._write(each, pointer, value.lane(lane), is_wanted and is_wanted.lane(lane))

    def _without_interleaved(self, stores: Sequence[tuple[Store, int]]) -> list[tuple[Store, int]]:
        """Stores that fill each other's gaps are made as one vector. The others are returned."""
        left = dict(enumerate(stores))
        plain = {each.target: k for k, (each, _) in left.items() if each.guard is TRUE and not each.combine}
        for target in plain:
            start, step, lanes = lane_step(target.subscripts[0])
            if not step or not 1 < step <= _LONGEST_SHUFFLE:
                continue
            run = [plain.get(Load(target.tensor, (target.subscripts[0] + k,)), -1) for k in range(step)]
            if all(k in left for k in run):
                members = [left.pop(k)[0] for k in run]
                values = [self.value(each.value).spread(lanes) for each in members]
                a, b, c, d = (values * 2)[:4]
                order = [side * lanes + lane for lane in range(lanes) for side in range(step)]
                woven = a.shuffled(range(2 * lanes), b).shuffled(order, c.shuffled(range(2 * lanes), d))
                self._write(members[0], self.address(target, start), woven, None)
        return list(left.values())

    def _write(self, store: Store, pointer: Value, value: Value, is_wanted: Value | None) -> None:
        if is_wanted is not None:
            with self.code.when(is_wanted):
                return self._write(store, pointer, value, None)
        stored = _stored(value.dtype)
        if store.combine:
            old = self.code.here(
                f"load {type_name(stored, value.lanes)}, {pointer}, align 1", stored, value.lanes
            )
            value = operations.apply(store.combine, operations.cast(old, value.dtype), value)
        self.code.do(f"store {value.to(stored)}, {pointer}, align 1")
        return None


def _least(expr: Expr) -> float:
    """A lower bound on a float that is a sum of squares and positive constants; else minus infinity."""
    match expr:
        case Const(value) if value > 0:
            return value
        case Apply("square" | "mul", factors) if factors[0] is factors[-1]:
            return 0
        case Apply("add", terms):
            return sum(map(_least, terms))
        case Reduce("add", _, body):
            return _least(body)
    return -math.inf


def _stored(dtype: DType) -> DType:
    return BYTE if dtype == BOOL else dtype
