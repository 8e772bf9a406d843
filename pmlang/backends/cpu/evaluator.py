"""Rendering expressions, once every index stands for a counter or for the lanes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import lru_cache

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
from pmlang.ir.build import as_affine
from pmlang.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT64, DType, holds
from pmlang.ir.guards import Guard, operand_guards
from pmlang.ir.traverse import postorder

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

Guards = tuple[Guard, ...]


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
        self._moves: dict[Tensor, Value] = {}
        self._numbers = itertools.count(FIRST_COUNTER)
        # Elementwise kernels round each product, as NumPy does.
        self._fuses = any(isinstance(each, Reduce) for each in kernel.parts)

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

    def value(self, expr: Expr, guards: Guards = ()) -> Value:
        known = self.code.known
        if not expr.can_fail or isinstance(expr, Reduce):
            return known.get(expr) or self.code.remember(expr, self._compute(expr, guards))
        for depth in range(len(guards) + 1):  # what was checked under fewer guards needs no second check
            if found := known.get((expr, guards[:depth])):
                return found
        return self.code.remember((expr, guards), self._compute(expr, guards))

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
        if self.is_summing and (quick := self._inverse_root(expr, guards)) is not None:
            return quick
        if op == "where" and expr.can_fail:  # what both branches check is rendered once
            both = _always_checked(operands[1]) & _always_checked(operands[2])
            for part in postorder(operands[1]):
                if part in both and isinstance(part, Apply | Load):
                    self.value(part, guards)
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
        lanes = lane.extent if (lane := lanes_of(base)) else 1
        is_whole = lanes >= elementary.AVX_LANES and lanes.bit_count() == 1
        if expr.dtype != FLOAT32 or not self.isa.has("avx") or not is_whole:
            return None
        if _least(base) < (np.finfo(FLOAT32).smallest_normal if exponent == -0.5 else 0):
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
        position = self.value(check.value, guards)
        if position.dtype != INT32 or not holds(INT32, 0, check.extent):
            position = position.to(INT64)
        is_outside = position.to(np.dtype(f"u{position.dtype.itemsize}")) >= check.extent
        fails = is_outside
        for depth, (condition, outcome) in enumerate(guards):
            holds_here = self.value(condition, guards[:depth])
            fails = fails & (holds_here if outcome else ~holds_here)
        self._report(Check(check.extent, check.site), fails, position)
        return is_outside.select(0, position)

    def _report(self, check: Check, fails: Value, position: Value) -> None:
        """The first failure of a run leaves its check's number and its position in the context."""
        code = self.code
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

    def address(self, load: Load, position: Affine, guards: Guards = ()) -> Value:
        pointer = self.base(load.tensor)
        for term in self._terms(position, guards):
            pointer = pointer.offset(term, load.dtype)
        return pointer.offset(position.offset, load.dtype)

    def _load(self, load: Load, guards: Guards) -> Value:
        (position,), size = load.subscripts, load.tensor.size
        if size == 0:
            self.integer(position, guards)
            return self.code.constant(0, load.dtype)
        stored = stored_type(load.dtype)
        start, step, lanes = lane_step(position)
        is_safe = is_inside(load)
        whole = whole_lanes(lanes)
        if step == 1 and is_safe and lanes < whole and start.high + whole <= size:
            value = self.address(load, start, guards).read(stored, whole).shuffled(range(lanes))
        elif step is not None and is_safe:
            value = read_strided(self.address(load, start, guards), stored, step, lanes, self.isa)
            if step == 1:
                self.prefetcher.look_ahead(load, start, lanes)
        elif step == 1:
            mask = self._in_range(position, size, guards)
            value = read_masked(self.address(load, start, guards), stored, mask)
        else:
            at = self.integer(position, guards)
            at = at if is_safe else self._in_range(position, size, guards).select(at, 0)
            places = [self.base(load.tensor).offset(at.lane(lane).to(INT64), stored) for lane in range(lanes)]
            value = self.code.vector_of([each.read(stored) for each in places])
        return value.differs(0) if load.dtype == BOOL else value

    def _in_range(self, position: Affine, size: int, guards: Guards) -> Value:
        at = self.integer(position, guards)
        return (at >= 0) & (at <= min(size - 1, position.high)) if at.lanes > 1 else at.to(UINT64) < size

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
        self.code.declarations[ZEROS] = f"@{ZEROS} = external global i8"
        pointer = chosen.select(
            self.address(load, start - late, inner), Value(self.code, f"@{ZEROS}", POINTER)
        )
        for term in self._terms(late, inner):
            pointer = pointer.offset(term, load.dtype)
        return read_contiguous(pointer, load.dtype, lanes, self.isa)


@lru_cache(1024)
def _always_checked(expr: Expr) -> frozenset[Expr]:
    """The parts that can fail, and that are evaluated whichever branches are chosen."""
    if not expr.can_fail or isinstance(expr, Reduce):
        return frozenset()
    found = list(map(_always_checked, expr.operands))
    if isinstance(expr, Apply) and expr.op == "where":
        found[1:] = [found[1] & found[2]]
    return frozenset([expr]).union(*found)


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
