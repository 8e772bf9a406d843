"""Rendering expressions, once every index stands for a counter or for the lanes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from pmlang.backends.cpu import elementary, operations
from pmlang.backends.cpu.assembler import POINTER, Function, Value
from pmlang.backends.cpu.convention import FAILED_CHECK, FAILED_POSITION, PARAMETERS, ZERO_BYTES, ZEROS, Check
from pmlang.backends.cpu.machine import InstructionSet
from pmlang.backends.cpu.nests import is_inside, padding_test
from pmlang.backends.cpu.prefetch import Prefetcher
from pmlang.backends.cpu.reads import read_contiguous, read_masked, read_strided, stored_type
from pmlang.backends.cpu.tiles import FIRST_COUNTER, lane_step, lanes_of, whole_lanes
from pmlang.backends.kernel.form import Kernel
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
    Tensor,
)
from pmlang.ir.build import TRUE, as_affine
from pmlang.ir.checks import reached_checks
from pmlang.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT64, DType, holds
from pmlang.ir.primitives import COMPARISONS
from pmlang.ir.traverse import postorder


class Evaluator:
    """Both branches of a `where` are computed, so every load is kept inside its tensor."""

    def __init__(self, name: str, kernel: Kernel, isa: InstructionSet, checks: list[Check]) -> None:
        self.code = Function(name, PARAMETERS)
        self.isa = isa
        self.checks = checks
        self.is_summing = False  # a term of a long sum needn't round alike in every lane
        self.counters: dict[Index, Value] = {}
        self.prefetcher = Prefetcher(self)
        self._arguments, self.task, self._context, _ = self.code.parameters
        self._places = {each.name: place for place, each in enumerate(kernel.tensors)}
        self._is_guarded = False  # whether what is being rendered may be in a branch that isn't chosen
        self._moves: dict[Tensor, Value] = {}
        self._numbers = itertools.count(FIRST_COUNTER)
        # Elementwise kernels round each product, as NumPy does.
        self._fuses = bool(kernel.all_reductions)

    @property
    def innermost(self) -> Index | None:
        """The counter that was made last."""
        return next(reversed(self.counters), None)

    def move_tensors(self, block: Value, strides: Mapping[Tensor, int]) -> None:
        """From here on, some tensors start at a block of their rows."""
        self._moves = {tensor: block * stride for tensor, stride in strides.items()}

    def counter(self, value: Value, extent: int) -> Index:
        """A new index that stands for a value from 0 to `extent - 1`."""
        index = Index(next(self._numbers), extent)
        self.counters[index] = value
        return index

    @contextmanager
    def checking(self, guard: Expr, *roots: Expr) -> Iterator[None]:
        """Around the rendering of expressions that are needed where `guard` holds. It adds their checks."""
        with self._under_guard():
            for root in (each for each in roots if each.can_fail):
                for check, condition in reversed([*reached_checks(root, guard).items()]):  # inner ones first
                    self._report(check, condition)
        with self._under_guard(guard is not TRUE):
            yield

    @contextmanager
    def _under_guard(self, is_guarded: bool = True) -> Iterator[None]:
        before, self._is_guarded = self._is_guarded, self._is_guarded or is_guarded
        yield
        self._is_guarded = before

    def value(self, expr: Expr) -> Value:
        """A checked subscript that is out of range counts as 0."""
        return self.code.known.get(expr) or self.code.remember(expr, self._compute(expr))

    def _compute(self, expr: Expr) -> Value:
        match expr:
            case Const(number, dtype):
                return self.code.constant(number, dtype)
            case Load():
                return self._load(expr)
            case Apply():
                return self._apply(expr)
            case Affine():
                return self.integer(expr).to(INT64)
            case Checked():
                position, is_outside = self._tested(expr)
                return is_outside.select(0, position)
            case Index():
                return self.counters[expr]
        assert isinstance(expr, Quotient | Remainder), expr
        lift = max(0, -(expr.dividend.low // expr.divisor))  # unsigned division rounds down
        dividend = self.integer(expr.dividend + lift * expr.divisor)
        dividend = dividend if holds(dividend.dtype, 0, expr.divisor) else dividend.to(INT64)
        unsigned = dividend.to(np.dtype(f"u{dividend.dtype.itemsize}"))
        result = unsigned % expr.divisor if isinstance(expr, Remainder) else unsigned / expr.divisor - lift
        return result.to(dividend.dtype)

    def integer(self, position: Affine) -> Value:
        """In 32 bits if it is a vector and fits. Terms are added from the outermost loop in."""
        dtype = INT32 if lanes_of(position) and holds(INT32, position.low, position.high) else INT64
        total = self.code.constant(position.offset, dtype)
        for term in self._terms(position, dtype):
            total = term if total.text == "0" else total + term
        return total

    def _terms(self, position: Affine, dtype: DType = INT64) -> list[Value]:
        terms = []
        for atom, by in position.terms:
            if atom is lanes_of(atom):
                terms.append(self.code.vector([lane * by for lane in range(atom.high + 1)], dtype))
            else:
                value = self.value(atom).to(dtype)
                terms.append(value if by == 1 else value * by)
        return sorted(terms, key=lambda term: (term.lanes, term.depth))

    def _apply(self, expr: Apply) -> Value:
        op, operands, is_real = expr.op, expr.operands, expr.dtype.kind == "f" and expr.dtype != FLOAT16
        first, last = as_affine(operands[0]), as_affine(operands[-1])
        if op == "cast":
            source = self.value(operands[0]) if first is None else self.integer(first)
            return operations.cast(source, expr.dtype)
        if op in COMPARISONS and first is not None and last is not None:
            difference = first - last
            if holds(INT64, difference.low, difference.high):
                return self.integer(difference).binary(op, 0)
        if op == "where" and (padded := self._padded_load(expr)) is not None:
            return padded
        if op == "add" and self._fuses:
            return self.added(self.value(operands[0]), operands[1])
        if self.is_summing and (quick := self._inverse_root(expr)) is not None:
            return quick
        values = [self.value(operands[0])]
        with self._under_guard(op == "where"):
            values += map(self.value, operands[1:])
        match op, operands[-1]:
            case "where", _:
                return values[0].select(*values[1:])
            case "pow", Const(exponent) if is_real and elementary.is_simple_exponent(exponent):
                return elementary.simple_power(values[0], exponent)
        return operations.apply(op, *values)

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
        lanes = lane.extent if (lane := lanes_of(base)) else 1
        is_whole = lanes >= elementary.AVX_LANES and lanes.bit_count() == 1
        if expr.dtype != FLOAT32 or not self.isa.has("avx") or not is_whole:
            return None
        if _least(base) < (np.finfo(FLOAT32).smallest_normal if exponent == -0.5 else 0):
            return None
        power = elementary.inverse_root(self.value(base), exponent)
        return power if factor is None else self.value(factor) * power

    def added(self, total: Value, term: Expr) -> Value:
        """A product is added without being rounded first."""
        is_product = isinstance(term, Apply) and term.op in ("mul", "square")
        if is_product and term.dtype.kind == "f" and term.dtype != FLOAT16:
            return self.value(term.operands[0]).muladd(self.value(term.operands[-1]), total)
        return operations.apply("add", total, operations.cast(self.value(term), total.dtype))

    def _tested(self, check: Checked) -> tuple[Value, Value]:
        """The position, and whether it is out of range."""
        position = self.value(check.value)
        if position.dtype != INT32 or not holds(INT32, 0, check.extent):
            position = position.to(INT64)
        return position, position.to(np.dtype(f"u{position.dtype.itemsize}")) >= check.extent

    def _report(self, checked: Checked, condition: Expr) -> None:
        """The first failure of a run leaves its check's number and its position in the context."""
        code, check = self.code, Check(checked.extent, checked.site)
        if (checked, condition) in code.known:
            return
        position, is_outside = self._tested(checked)
        fails = code.remember(
            (checked, condition), is_outside if condition is TRUE else is_outside & self.value(condition)
        )
        if check not in self.checks:
            self.checks.append(check)
        failed, number = self._context.offset(FAILED_CHECK, INT64), self.checks.index(check) + 1
        with code.at(fails.depth), code.when(fails.any(), is_rare=True):
            worst = code.pinned(fails).select(position.to(INT64), -(2**63))
            if worst.lanes > 1:
                worst = code.call(f"llvm.vector.reduce.smax.{worst.suffix}", INT64, 1, worst)
            swap = code.here(f"cmpxchg {failed}, i64 0, i64 {number} monotonic monotonic", INT64)
            with code.when(code.here(f"extractvalue {{i64, i1}} {swap.text}, 1", BOOL)):
                code.do(f"store {worst}, {self._context.offset(FAILED_POSITION, INT64)}")

    def base(self, tensor: Tensor) -> Value:
        start = self._arguments.offset(self._places[tensor.name], POINTER).read(POINTER)
        return start.offset(self._moves.get(tensor, 0), tensor.dtype)

    def address(self, load: Load, position: Affine) -> Value:
        pointer = self.base(load.tensor)
        for term in self._terms(position):
            pointer = pointer.offset(term, load.dtype)
        return pointer.offset(position.offset, load.dtype)

    def _load(self, load: Load) -> Value:
        (position,), size = load.subscripts, load.tensor.size
        if size == 0:
            return self.code.constant(0, load.dtype)
        stored = stored_type(load.dtype)
        start, step, lanes = lane_step(position)
        is_safe = is_inside(load)
        whole = whole_lanes(lanes)
        if step == 1 and is_safe and lanes < whole and start.high + whole <= size:
            value = self.address(load, start).read(stored, whole).shuffled(range(lanes))
        elif step is not None and is_safe:
            value = read_strided(self.address(load, start), stored, step, lanes, self.isa)
            if step == 1:
                self.prefetcher.look_ahead(load, start, lanes)
        elif step == 1:
            mask = self._in_range(position, size)
            value = read_masked(self.address(load, start), stored, mask)
        else:
            at = self.integer(position)
            at = at if is_safe else self._in_range(position, size).select(at, 0)
            places = [self.base(load.tensor).offset(at.lane(lane).to(INT64), stored) for lane in range(lanes)]
            value = self.code.vector_of([each.read(stored) for each in places])
        return value.differs(0) if load.dtype == BOOL else value

    def _in_range(self, position: Affine, size: int) -> Value:
        at = self.integer(position)
        return (at >= 0) & (at <= min(size - 1, position.high)) if at.lanes > 1 else at.to(UINT64) < size

    def _padded_load(self, choice: Apply) -> Value | None:
        """where(c, x[p], 0) as a load from x or from zeros, through a pointer chosen outside the loop."""
        condition, load = padding_test(choice), choice.operands[1]
        if not condition or not isinstance(load, Load) or load.dtype == BOOL or lanes_of(condition):
            return None
        start, step, lanes = lane_step(load.subscripts[0])
        # Under another guard, the load may be out of range although this condition holds.
        if (self._is_guarded and not is_inside(load)) or step not in (0, 1) or load.tensor.size == 0:
            return None
        chosen = self.value(condition)
        outside = max(chosen.depth, self.code.depth - 1)
        with self._under_guard():
            late = Affine(tuple(term for term in start.terms if self.value(term[0]).depth > outside), 0)
        if late.low < 0 or (late.high + lanes) * load.dtype.itemsize > ZERO_BYTES:
            return None
        self.code.declarations[ZEROS] = f"@{ZEROS} = external global i8"
        pointer = chosen.select(self.address(load, start - late), Value(self.code, f"@{ZEROS}", POINTER))
        for term in self._terms(late):
            pointer = pointer.offset(term, load.dtype)
        return read_contiguous(pointer, load.dtype, lanes, self.isa)


def _least(root: Expr) -> float:
    """A lower bound on a float that is a sum of squares and positive constants; else minus infinity."""
    least: dict[Expr, float] = {}
    for expr in postorder(root):
        match expr:
            case Const(value) if value > 0:
                least[expr] = value
            case Apply("square" | "mul", factors) if factors[0] is factors[-1]:
                least[expr] = 0
            case Apply("add") | Reduce("add"):
                least[expr] = sum(least[each] for each in expr.operands)
            case _:
                least[expr] = -math.inf
    return least[root]
