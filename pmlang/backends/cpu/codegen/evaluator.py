"""Rendering expressions as LLVM values, at one point of the loops that are written out."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache

import numpy as np

from pmlang.backends.cpu.codegen import elementary, operations
from pmlang.backends.cpu.codegen.assembler import POINTER, Fence, Function, Value
from pmlang.backends.cpu.codegen.convention import FAILED_CHECK, FAILED_POSITION, ZERO_BYTES, ZEROS, Check
from pmlang.backends.cpu.codegen.registers import Registers
from pmlang.backends.cpu.codegen.vectors import (
    SQUARE,
    can_transpose,
    first_byte,
    is_lane,
    lane_step,
    read_across,
    read_contiguous,
    read_masked,
    read_strided,
    stored_type,
    whole_lanes,
)
from pmlang.backends.kernel.form import flat_position, padding_test
from pmlang.backends.loops.nest import Node, Store, stores
from pmlang.ir import Affine, Apply, Checked, Const, Expr, Index, Load, Quotient, Remainder, Tensor
from pmlang.ir.build import TRUE, as_affine
from pmlang.ir.checks import reached_checks
from pmlang.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT64, DType, holds, is_float, is_half
from pmlang.ir.expr import Clamped, SizeTerm, Symbol
from pmlang.ir.guards import bounds
from pmlang.ir.primitives import COMPARISONS, DOT_PRODUCTS
from pmlang.ir.sizes import is_at_most, is_open, least, most
from pmlang.ir.traverse import loads, replace_parts, substitute, to_affine

_flat_position = lru_cache(4096)(flat_position)


class Evaluator:
    """The renderer keeps its attributes true of the place in the nest.

    Both branches of a `where` are computed, so a load under one is kept inside its tensor.
    """

    def __init__(self, code: Function, nest: Node) -> None:
        self.code, self.registers = code, Registers(code, nest)
        self.checks: list[Check] = []
        self.bases: dict[Tensor, Value] = {}
        self.counters: dict[Index, Value] = {}
        self.point: dict[Index, Affine] = {}  # of the loops that are written out: a number, or the lanes
        self.facts: list[Affine] = []  # at least 0, by the ranges of the open loops
        self.reached_depth = 0  # of the innermost scope that may not be entered
        self.is_summing = False  # a term of a long sum needn't round alike in every lane
        self.may_contract = False
        self._stores = stores(nest)
        self._fences = {tensor: Fence(0, 0) for store in self._stores for tensor in store.writes}
        self._versions = 0
        self._is_guarded = False  # whether what is being rendered may be in a branch that isn't chosen
        self._loaded = cache(self._tensors_loaded)

    def changed(self, tensors: Collection[Tensor]) -> None:
        """From here on, loads of these tensors are not those from before."""
        self._versions += 1
        self._fences |= dict.fromkeys(tensors, Fence(self._versions, self.code.depth))

    def _tensors_loaded(self, expr: Expr) -> tuple[Tensor, ...] | None:
        """Those that the nest writes; None if it loads nothing at all."""
        tensors = [load.tensor for load in loads(expr)]
        return tuple({tensor for tensor in tensors if tensor in self._fences}) if tensors else None

    def _key(self, expr: Expr) -> Hashable:
        written = self._loaded(expr) or ()
        return expr, *map(self.point.get, expr.indices), *map(self._fences.__getitem__, written)

    def placed(self, position: Affine) -> Affine:
        """At the current point, so that only counters and lanes are left in it."""
        terms, lanes, offset = [], [], position.offset
        for atom, by in position.terms:
            if (value := self.point.get(atom)) is not None:  # type: ignore[call-overload]
                offset += by * value.offset
                lanes += [(lane, by) for lane, _ in value.terms]
            elif atom.operands and not atom.indices.isdisjoint(self.point):
                return to_affine(substitute(position, self.point))
            else:
                terms.append((atom, by))
        return Affine((*terms, *lanes), 0) + offset if is_open(offset) else Affine((*terms, *lanes), offset)

    def position(self, access: Load) -> Affine:
        return self.placed(_flat_position(access))

    @contextmanager
    def checking(self, guard: Expr, *roots: Expr) -> Iterator[None]:
        """Around the rendering of expressions that are needed where `guard` holds. It adds their checks."""
        for root in (root for root in roots if root.can_fail):
            with self.under_guard():
                for check, condition in reversed([*reached_checks(root, guard).items()]):  # inner ones first
                    self._report(check, condition)
        with self.under_guard(guard is not TRUE):
            yield

    @contextmanager
    def under_guard(self, is_guarded: bool = True) -> Iterator[None]:
        before, self._is_guarded = self._is_guarded, self._is_guarded or is_guarded
        yield
        self._is_guarded = before

    def value(self, expr: Expr) -> Value:
        """A checked subscript that is out of range counts as 0."""
        key = self._key(expr)
        return self.code.known.get(key) or self.code.remember(key, self._compute(expr))

    def remember(self, load: Load, value: Value) -> None:
        """Say what a load gives here, until its tensor next changes or the scope ends."""
        self.code.remember(
            self._key(load), Value(self.code, value.text, value.dtype, value.lanes, self.code.depth)
        )

    def _compute(self, expr: Expr) -> Value:
        match expr:
            case Const(number, dtype):
                return self.code.constant(number, dtype)
            case Load(tensor, subscripts) if tensor in self.registers:
                return self.registers.load(tensor, [self.placed(at) for at in subscripts])
            case Load():
                return self._load(expr)
            case Apply() if self._loaded(expr) is None and not expr.indices.isdisjoint(self.point):
                return self.value(substitute(expr, self.point))  # which settles tests
            case Apply():
                return self._apply(expr)
            case Affine():
                return self.integer(self.placed(expr)).to(INT64)
            case Checked():
                position, is_outside = self._tested(expr)
                return is_outside.select(0, position)
            case Symbol(load):
                return self.value(load)
            case SizeTerm(size):
                return self.code.constant(size, INT64)
            case Clamped(position, limit):
                free = self.integer(position)
                return elementary.at_most(free if holds(free.dtype, 0, limit) else free.to(INT64), limit)
            case Index():
                return self.counters[expr]
        assert isinstance(expr, Quotient | Remainder), expr
        if (
            isinstance(expr, Remainder)
            and is_open(expr.divisor)
            and expr.dividend.is_within(2 * expr.divisor)
        ):
            dividend = self.integer(expr.dividend)  # it wraps at most once, which needs no division
            return (dividend >= expr.divisor).select(dividend - expr.divisor, dividend)
        lift = max(0, -least(expr.dividend.low // expr.divisor))  # unsigned division rounds down
        dividend = self.integer(expr.dividend + lift * expr.divisor)
        dividend = dividend if holds(dividend.dtype, 0, expr.divisor) else dividend.to(INT64)
        unsigned = dividend.to(np.dtype(f"u{dividend.dtype.itemsize}"))
        result = unsigned % expr.divisor if isinstance(expr, Remainder) else unsigned / expr.divisor - lift
        return result.to(dividend.dtype)

    def integer(self, position: Affine) -> Value:
        """A placed position, in 32 bits if it is a vector and fits. Outer loops' terms are added first."""
        is_vector = any(map(is_lane, position.indices))
        dtype = INT32 if is_vector and holds(INT32, position.low, position.high) else INT64
        total = self.code.constant(position.offset, dtype)
        for term in self._terms(position, dtype):
            total = term if total.text == "0" else total + term
        return total

    def _terms(self, position: Affine, dtype: DType = INT64) -> list[Value]:
        terms = []
        for atom, by in position.terms:
            if is_lane(atom):
                lanes = self.code.vector(
                    [lane * (1 if is_open(by) else by) for lane in range(atom.high + 1)], dtype
                )
                terms.append(lanes * by if is_open(by) else lanes)
            else:
                value = self.value(atom).to(dtype)
                terms.append(value if by == 1 else value * by)
        return sorted(terms, key=lambda term: (term.lanes, term.depth))

    def _apply(self, expr: Apply) -> Value:
        op, operands, is_real = expr.op, expr.operands, is_float(expr.dtype) and not is_half(expr.dtype)
        first, last = as_affine(operands[0]), as_affine(operands[-1])
        match expr:
            case Apply("cast", (Apply("cast", (real,), whole),)) if is_real and real.dtype == expr.dtype:
                if whole.kind in "iu" and whole.itemsize < INT32.itemsize:  # quantised, and at once restored
                    return operations.clamped(self.value(real), whole).to(INT32).to(expr.dtype)
        if op == "cast":
            source = self.value(operands[0]) if first is None else self.integer(self.placed(first))
            return operations.cast(source, expr.dtype)
        if op in COMPARISONS and first is not None and last is not None:
            difference = self.placed(first - last)
            if holds(INT64, difference.low, difference.high):
                return self.integer(difference).binary(op, 0)
        if op == "where":
            return self._choice(expr)
        if op in DOT_PRODUCTS:
            return self.folded("add", self.code.constant(0, INT32), expr)
        if op == "or_" and (first_load := first_byte(expr)) and (words := self._words(first_load)):
            return words
        if op == "add" and self.may_contract:
            return self.folded(op, self.value(operands[0]), operands[1])
        if self.is_summing and (quick := self._inverse_root(expr)) is not None:
            return quick
        match op, operands[-1]:
            case "pow", Const(exponent) if is_real and elementary.is_simple_exponent(exponent):
                return elementary.simple_power(self.value(operands[0]), exponent)
        return operations.apply(op, *map(self.value, operands))

    def _words(self, first: Load) -> Value | None:
        """Four bytes from each lane's place, as one load."""
        tensor, position = first.tensor, self.position(first)
        start, step, lanes = lane_step(position)
        if step not in (0, 4) or tensor in self.registers:
            return None
        pointer = self.address(tensor, start)
        if not self._is_in_range(tensor, position, length=4):  # a word that is partly outside isn't chosen
            is_inside = self._in_range(position, tensor.size - 3)
            return read_masked(pointer, INT32, is_inside) if lanes > 1 else None
        return read_contiguous(pointer, INT32, lanes)

    def _choice(self, choice: Apply) -> Value:
        condition, branches = self.value(choice.operands[0]), choice.operands[1:]
        if condition.text in ("0", "1"):
            return self.value(branches[condition.text == "0"])
        if condition.lanes == 1 and (padded := self._padded_load(choice, condition)) is not None:
            return padded
        with self.under_guard():
            return condition.select(*map(self.value, branches))

    def _inverse_root(self, expr: Apply) -> Value | None:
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
        if expr.dtype != FLOAT32 or not elementary.can_guess_root(self.value(base)):
            return None
        if _least(base, self._stores) < (np.finfo(FLOAT32).smallest_normal if exponent == -0.5 else 0):
            return None
        power = elementary.inverse_root(self.value(base), exponent)
        return power if factor is None else self.value(factor) * power

    def folded(self, fold: str, total: Value, term: Expr) -> Value:
        """A product is added without being rounded first."""
        if fold == "add" and isinstance(term, Apply) and term.op in DOT_PRODUCTS:
            return operations.dot_product(term.op, total, *map(self.value, term.operands))
        is_product = fold == "add" and isinstance(term, Apply) and term.op in ("mul", "square")
        if is_product and is_float(term.dtype) and not is_half(term.dtype):
            return self.value(term.operands[0]).muladd(self.value(term.operands[-1]), total)
        return operations.apply(fold, *self.code.alike(total, self.value(term)))

    def _tested(self, check: Checked) -> tuple[Value, Value]:
        """The position, and whether it is out of range."""
        position = self.value(check.value)
        if position.dtype != INT32 or not holds(INT32, 0, check.extent):
            position = position.to(INT64)
        return position, position.to(np.dtype(f"u{position.dtype.itemsize}")) >= check.extent

    def _report(self, checked: Checked, condition: Expr) -> None:
        """A failure ends the task. A run's first leaves its check's number and position in the context."""
        code, check = self.code, Check(checked.extent, checked.site)
        if (key := (self._key(checked), self._key(condition))) in code.known:
            return
        position, is_outside = self._tested(checked)
        fails = is_outside if condition is TRUE else is_outside & self.value(condition)
        if check not in self.checks:
            self.checks.append(check)
        context, number = code.parameters[2], self.checks.index(check) + 1
        with code.at(max(fails.depth, self.reached_depth)):
            fails = code.remember(key, code.pinned(fails))
            with code.when(fails.any(), is_rare=True):
                worst = code.pinned(fails).select(position.to(INT64), -(2**63))
                if worst.lanes > 1:
                    worst = code.call(f"llvm.vector.reduce.smax.{worst.suffix}", INT64, 1, worst)
                failed = context.offset(FAILED_CHECK, INT64)
                swap = code.here(f"cmpxchg {failed}, i64 0, i64 {number} monotonic monotonic", INT64)
                with code.when(code.here(f"extractvalue {{i64, i1}} {swap.text}, 1", BOOL)):
                    code.do(f"store {worst}, {context.offset(FAILED_POSITION, INT64)}")
                code.do("ret void", f"{code.label()}:")

    def address(self, tensor: Tensor, position: Affine) -> Value:
        """Of a placed position without lanes."""
        key = tensor, position.terms
        is_fixed = all(isinstance(atom, Index) for atom, _ in position.varying)
        if not is_fixed or (pointer := self.code.known.get(key)) is None:
            pointer = self.bases[tensor]
            for term in self._terms(position):
                pointer = pointer.offset(term, tensor.dtype)
            self.code.remember(key, pointer)
        return pointer.offset(position.offset, tensor.dtype)

    def _is_in_range(self, tensor: Tensor, position: Affine, length: int = 1) -> bool:
        """Whether it is so here. The loads that follow are then kept from where it might not be."""
        fence = self._fences.get(tensor, Fence(0, 0))
        if position.is_within(tensor.size - length + 1):
            self.code.fence = fence
            return True
        self.code.fence = fence._replace(depth=max(fence.depth, self.reached_depth))
        low, high = bounds(position, self.facts) if self._is_guarded else (0, 0)
        return least(low) >= 0 and is_at_most(high + length, tensor.size)

    def _load(self, load: Load) -> Value:
        tensor, position, stored = load.tensor, self.position(load), stored_type(load.dtype)
        if tensor.size == 0:
            return self.code.constant(0, load.dtype)
        start, step, lanes = lane_step(position)
        if step is None and (overhanging := self._overhanging_load(load, position)) is not None:
            return overhanging
        whole, at = whole_lanes(lanes), self.integer(position) if step is None else None
        pointer = None if step is None else self.address(tensor, start)
        is_safe = self._is_in_range(tensor, position)
        if pointer and step == 1 and lanes < whole and start.is_within(tensor.size - whole + 1):
            value = pointer.read(stored, whole).shuffled(range(lanes))
        elif pointer and step and can_transpose(step, lanes) and (place := self._place_in_square(load)) >= 0:
            value = read_across(self.address(tensor, start - place), stored, step, lanes)[place]
        elif pointer and step is not None and is_safe:
            value = read_strided(pointer, stored, step, lanes)
        elif pointer and step == 1:
            value = read_masked(pointer, stored, self._in_range(position, tensor.size))
        else:
            at = at or self.integer(position)
            at = at if is_safe else self._in_range(position, tensor.size).select(at, 0)
            places = [self.bases[tensor].offset(at.lane(lane).to(INT64), stored) for lane in range(lanes)]
            value = self.code.vector_of([place.read(stored) for place in places])
        return value.differs(0) if load.dtype == BOOL else value

    def _place_in_square(self, load: Load) -> int:
        """Among four neighbours that a loop which is written out loads in turn; -1 if there are none."""
        for index, by in _flat_position(load).terms:
            at = self.point.get(index)  # type: ignore[call-overload]
            if by == 1 and at is not None and not at.terms and index.high >= SQUARE - 1:
                place = at.offset - min(at.offset - at.offset % SQUARE, index.high + 1 - SQUARE)
                if (self.position(load) - place).is_within(load.tensor.size - SQUARE + 1):
                    return place
        return -1

    def _overhanging_load(self, load: Load, position: Affine) -> Value | None:
        """Neighbouring elements, in a vector that may pass the end of its loop. Lanes past it get 0."""
        clamps = [atom for atom, by in position.terms if isinstance(atom, Clamped) and by == 1]
        clamps = [clamp for clamp in clamps if any(map(is_lane, clamp.indices))]
        if len(clamps) != 1 or load.dtype == BOOL:
            return None
        (clamp,), tensor = clamps, load.tensor
        free = to_affine(replace_parts(position, {clamp: clamp.position}))
        start, step, _ = lane_step(free)
        if step != 1:
            return None
        pointer, mask = self.address(tensor, start), self._in_range(clamp.position, clamp.limit + 1)
        mask = mask if self._is_in_range(tensor, position) else mask & self._in_range(free, tensor.size)
        return read_masked(pointer, stored_type(load.dtype), mask)

    def _in_range(self, position: Affine, size: int) -> Value:
        at = self.integer(position)
        last = size - 1 if holds(at.dtype, 0, size) else most(position.high) if not is_open(size) else None
        if at.lanes == 1 or last is None:
            return at.to(INT64).to(UINT64) < size
        return (at >= 0) & (at <= (last if is_open(size) else min(last, size - 1)))

    def _padded_load(self, choice: Apply, condition: Value) -> Value | None:
        """where(c, x[p], 0) as a load from x or from zeros, through a pointer chosen outside the loop."""
        load = choice.operands[1]
        if not padding_test(choice) or not isinstance(load, Load) or load.tensor in self.registers:
            return None
        tensor, position = load.tensor, self.position(load)
        start, step, lanes = lane_step(position)
        if step not in (0, 1) or tensor.size == 0 or load.dtype == BOOL:
            return None
        outside = max(condition.depth, self.code.depth - 1)
        with self.under_guard():
            late = Affine(tuple([term for term in start.terms if self.value(term[0]).depth > outside]), 0)
        if not late.is_within(ZERO_BYTES // load.dtype.itemsize - lanes + 1):
            return None
        # Under another guard, the load may be out of range although this condition holds.
        if not self._is_in_range(tensor, position):
            return None
        self.code.declarations[ZEROS] = f"@{ZEROS} = external global i8"
        pointer = condition.select(self.address(tensor, start - late), Value(self.code, f"@{ZEROS}", POINTER))
        for term in self._terms(late):
            pointer = pointer.offset(term, load.dtype)
        return read_contiguous(pointer, load.dtype, lanes)


def _least(expr: Expr, writers: Sequence[Store]) -> float:
    """A lower bound on a float that is a sum of squares and positive constants; else minus infinity."""

    @cache
    def least(expr: Expr) -> float:
        match expr:
            case Const(value) if value >= 0:
                return value
            case Apply("square" | "mul", factors) if factors[0] is factors[-1]:
                return 0
            case Apply("add", terms):
                return sum(map(least, terms))
            case Load(tensor) if own := [store for store in writers if tensor in store.writes]:
                is_sum = all(store.fold in (None, "add") and tensor not in store.reads for store in own)
                return min(0, *(least(store.values[0]) for store in own)) if is_sum else -math.inf
        return -math.inf

    return least(expr)
