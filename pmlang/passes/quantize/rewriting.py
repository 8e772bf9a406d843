"""Rewriting a program's floating-point statements as integer ones.

The statements that come out depend on the program's structure, and on what its samples need to be wide.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from functools import reduce

import numpy as np

from pmlang.ir import Expr, Index, Load, Program, Reduce, Role, Statement, Tensor, affine
from pmlang.ir.build import apply, cast, constant, load
from pmlang.ir.dtypes import is_float
from pmlang.ir.inline import inline
from pmlang.ir.padding import padded, summed_factors, uncast, viewed
from pmlang.ir.traverse import loads
from pmlang.passes.quantize.forms import ONE, Fixed, Form, Term, Weights, type_of
from pmlang.passes.quantize.functions import EXPONENT_UNIT, with_number
from pmlang.passes.quantize.loops import Entry, Return, crosses, is_stacking, results_of
from pmlang.passes.quantize.operands import has_one_use, is_aligned, is_view
from pmlang.passes.quantize.placement import function_of
from pmlang.passes.quantize.rules import Rules
from pmlang.passes.quantize.store import Store, broadcast, element_of

_MAX_TERMS = 3
# A mean square should be this many steps, and for that may take this much of the lanes' headroom of 32.
_SQUARE_STEPS, _SQUARE_GAIN = 64, 16
_PASS = 1 << 20  # numbers the index of a pass apart from a statement's own


class Rewriting:
    """Takes the statements in order. Linear ones extend their operands' Forms, and emit nothing yet."""

    def __init__(self, store: Store, balanced: Collection[Tensor] = ()) -> None:
        self.balanced = balanced  # the activations that get a scale for each channel
        self.store, self.placement, self.rounding = store, store.placement, store.rounding
        self.source, self.static, self.widths = store.source, store.static, store.widths
        self.rules = Rules(store)
        self._returned: dict[Tensor, Tensor] = {}  # the integers that a trip hands to the next

    def run(self) -> Program:
        for statement in self.source.statements:
            if statement.out not in self.placement.chosen:
                for tensor in statement.reads:
                    self.store.restore(tensor)
                self.store.statements.append(statement)
            elif crosses(statement):
                self._cross(statement)
            elif statement.write:
                self._write_rows(statement)
            elif isinstance(statement.body, Reduce):
                self._reduce(statement, statement.body)
            else:
                self._store_what_cannot_wait(statement)
                if is_float(statement.out.dtype):
                    form = self.rules.result(statement)
                    self.store.pending[statement.out] = replace(form, labels=(*form.labels, statement.label))
                else:
                    self.store.statements.append(replace(statement, body=self.rules.whole(statement)))
        for tensor in results_of(self.source).values():
            self.store.restore(tensor)
        inputs = {**self.source.inputs, **dict.fromkeys(self.rounding.tensors, Role.WEIGHT)}
        outputs = {name: self._returned.get(tensor, tensor) for name, tensor in self.source.outputs.items()}
        program = replace(self.source, inputs=inputs, steps=tuple(self.store.statements), outputs=outputs)
        return inline(program, lambda producer, reader, element, uses: is_view(producer))

    def _reduce(self, statement: Statement, reduction: Reduce) -> None:
        out, lanes = statement.out, self.widths.accumulator
        if out in self.placement.contractions:
            term = self._contraction(statement, reduction)
        elif reduction.op != "add":
            value, source = self._folded(statement, reduction.body)
            result = self.store.emit(out, "int", Reduce(reduction.op, reduction.over, value), statement.label)
            self.store.versions[out] = {source.bits: replace(source, tensor=result.tensor)}
            return
        else:
            part, count = self._summand(statement, reduction.body), statement.points // out.size
            sums = self.store.emit(
                out, "sums", Reduce("add", reduction.over, cast(part.value, lanes)), statement.label
            )
            term = replace(
                part, value=sums, zero=part.zero * count, peak=self.store.largest(out) or part.peak * count
            )
        self.store.pending[out] = Form((replace(term, work=statement.points),))

    def _folded(self, statement: Statement, term: Expr) -> tuple[Expr, Fixed]:
        if viewed(term):
            return self.store.integer_view(term)
        out = statement.out
        form = (
            Form((self.rules.product(*self._factors(term, out.name), None),))
            if function_of(term, self.static)
            else self.store.form(term)
        )
        is_exponent = out in self.placement.exponents
        peak = 0.0 if is_exponent else self.rounding.bound(form) or 1.0
        unit = EXPONENT_UNIT if is_exponent else peak / self.widths.wide_peak
        return self.store.inline(form, out.name, unit, is_shared=is_exponent), Fixed(
            out, self.widths.lane, unit, peak
        )

    def _factors(self, product: Expr, stem: str) -> tuple[Term, Term]:
        operands = uncast(product).operands
        return self.rules.factor(operands[0], stem), self.rules.factor(operands[-1], stem)

    def _summand(self, statement: Statement, term: Expr) -> Term:
        """A term of a sum, in a unit that the total fits."""
        out, count, term = statement.out, statement.points // statement.out.size, uncast(term)
        total = self.store.largest(out)
        if function_of(term, self.static):
            first, second = self._factors(term, out.name)
            partial = first.peak * second.peak * (math.sqrt(count) if total else count)
            is_square = term.operands[0] is term.operands[-1]
            if total and is_square:
                # Where rows differ greatly, the lanes' headroom is given up for the small ones' terms.
                least = self.store.seen.least[out] / count if self.store.seen else math.inf
                room = min(total, max(least / _SQUARE_STEPS * self.widths.wide_peak, total / _SQUARE_GAIN))
                product = replace(self.rules.product(first, second, room), peak=total)
            else:
                product = self.rules.product(first, second, max(total or 0, partial))
            return replace(
                product, zero=-0.5 * (product.scale != first.scale * second.scale)
            )  # as it rounds down
        form = self.store.form(term)
        part = form.only_term
        if part and viewed(term) and count << 8 * part.value.dtype.itemsize <= 2**self.widths.lane:
            return part
        peak = self.rounding.bound(form) or 1.0
        unit = max(total or peak * count, peak * math.sqrt(count)) / self.widths.wide_peak
        return Term(self.store.inline(form, out.name, unit), unit, peak, zero=-0.5)

    def _contraction(self, statement: Statement, reduction: Reduce) -> Term:
        """An operand of twice the array's width takes two passes, which are further axes of the sums."""
        out, widths, lanes = statement.out, self.widths, self.widths.accumulator
        operands = summed_factors(reduction)
        assert operands
        factors, passes, weights = list[Expr](), list[Index](), None
        factor: Expr = ONE
        gains: Expr | None = None
        scale, zero, peak = 1.0, 0.0, float(statement.points // out.size)
        for operand in sorted(operands, key=self.static.covers):
            if self.static.covers(operand):
                axes = tuple(index for index in statement.axes if index in operand.indices)
                if out in self.placement.shared:
                    rounded, factor = self.rounding.shared_weights(out.name, operand, axes, reduction.over)
                else:
                    rounded = self.rounding.declare(f"{out.name}.weights", axes + reduction.over, type_of(8))
                    real = apply("mul", operand, cast(gains, operand.dtype)) if gains else operand
                    weights = Weights(real, rounded.tensor, axes, reduction.over)
                factors.append(rounded)
                continue
            view = viewed(operand)
            assert view
            if (tensor := view.element.tensor) in self.balanced:
                source = self.store.balanced(tensor)
            else:
                source = self.store.version(tensor, self.store.narrow_bits(tensor))
            gains = broadcast(source.gains, view.element.subscripts) if source.gains else None
            element = Load(source.tensor, view.element.subscripts)
            if source.bits > widths.bits:
                passes.append(Index(_PASS + len(passes), 2))
                element = load(
                    self.store.halves(view.element.tensor, source), (passes[-1], *element.subscripts)
                )
            factors.append(padded(element, view.paddings, source.zero))
            scale, zero, peak = scale * source.scale, zero + source.zero, peak * source.peak
        product = Reduce("add", reduction.over, apply("mul", *(cast(side, lanes) for side in factors)))
        made, _ = self.rounding.names.tabulate(
            f"{out.name}.sums", product, [*statement.axes, *passes], statement.label
        )
        self.store.statements.append(made)
        # The passes' sums are joined with half a byte to spare above the high ones.
        dropped = max(len(passes) * widths.bits - widths.bits // 2, 0)
        parts = []
        for halves in np.ndindex(*[2] * len(passes)):
            places = halves.count(0) * widths.bits - dropped
            part: Expr = load(made.out, (*statement.axes, *halves))
            if places:
                part = (
                    with_number("mul", part, 2**places)
                    if places > 0
                    else with_number("rshift", part, -places)
                )
            parts.append(part)
        value = reduce(lambda total, part: apply("add", part, total), reversed(parts))
        peak = (self.store.largest(out) or peak) / (self.rounding.bound(Form(offset=factor)) or 1)
        return Term(value, scale * 2**dropped, peak, zero, factor, weights)

    def _cross(self, statement: Statement) -> None:
        """A carried array has one scale for all trips. What leaves a loop keeps the scale that it has."""
        store, out, write = self.store, statement.out, statement.write
        assert write
        if isinstance(write, Return):
            carried = store.carried[out]
            new = store.held(statement.reads[0], carried.bits, carried.peak).tensor
            write = replace(write, base=new, current=carried.tensor)
            made = replace(statement, out=self._returned[out], body=constant(0, new.dtype), write=write)
            store.statements.append(made)
            return
        if isinstance(write, Entry):
            (updated,) = self.source.producers[write.again].reads
            bits = self.widths.lane if out in self.placement.precise else store.narrow_bits(out)
            peak = max(store.largest(out) or 0, store.largest(updated) or 0) or 1.0
            source = store.held(statement.reads[0], bits, peak)
        else:
            value, source = store.integer_view(
                statement.body if is_stacking(statement) else element_of(statement.reads[0])
            )
        tensor = self.rounding.names.tensor(f"{out.name}.int", out.shape, source.tensor.dtype)
        store.versions[out] = {source.bits: (fixed := replace(source, tensor=tensor))}
        zero = constant(0, tensor.dtype)
        if isinstance(write, Entry):
            store.carried[updated] = store.carried[write.again] = fixed
            self._returned[write.again] = self.rounding.names.tensor(
                f"{tensor.name}.again", out.shape, tensor.dtype
            )
            write = replace(write, again=self._returned[write.again])
        write = replace(write, base=zero if is_stacking(statement) else source.tensor)
        store.statements.append(
            replace(statement, out=tensor, body=value if is_stacking(statement) else zero, write=write)
        )

    def _write_rows(self, statement: Statement) -> None:
        """A cache holds integers at one scale, in the form in which the array reads them."""
        out, write, view = statement.out, statement.write, viewed(statement.body)
        assert write and isinstance(write.base, Tensor) and view
        rows, bits = view.element.tensor, self.store.narrow_bits(out)
        peak = self.store.largest(out) or 1.0
        state = write.base
        old = self.store.quantize(state, bits, peak)
        new = self.store.held(rows, bits, peak)
        axes, element = statement.axes, Load(new.tensor, view.element.subscripts)
        write = replace(write, base=old.tensor)
        if bits > self.widths.bits:
            axes += (half := Index(len(axes), 2),)
            element = load(self.store.halves(rows, new), (half, *element.subscripts))
            write = replace(
                write, base=self.store.halves(state, old), subscripts=(affine(half), *write.subscripts)
            )
        assert isinstance(write.base, Tensor)
        cache = whole = self.rounding.names.tensor(f"{out.name}.int", write.base.shape, write.base.dtype)
        self.store.statements.append(
            Statement(cache, axes, padded(element, view.paddings), write, statement.label)
        )
        if bits > self.widths.bits:
            whole = self.store.emit(
                out, "joined", self.store.joined_halves(cache, type_of(bits)), statement.label
            ).tensor
            self.store.split[whole] = cache
        self.store.versions[out] = {bits: replace(old, tensor=whole)}

    def _store_what_cannot_wait(self, statement: Statement) -> None:
        """Store each pending operand that this statement can't simply extend."""
        waiting = [element for element in statement.loads if element.tensor in self.store.pending]
        waiting.sort(
            key=lambda element: (
                -max((term.work for term in self.store.pending[element.tensor].all_terms), default=0)
            )
        )
        has_sums = has_bounds = False
        for element in waiting:
            if (form := self.store.pending.get(element.tensor)) is None:
                continue
            sums = any(term.work for term in form.all_terms)
            is_second = (sums and has_sums) or (form.bounds and has_bounds)
            if is_second or not self._extends(statement, element, form):
                self.store.read(element.tensor)
            else:
                has_sums, has_bounds = has_sums or sums, has_bounds or bool(form.bounds)

    def _extends(self, statement: Statement, element: Load, form: Form) -> bool:
        """Whether each operation between the load and the statement's result keeps the form a Form."""
        is_private = has_one_use(element.tensor, self.source) and is_aligned(element, statement)
        if not is_private or len(form.all_terms) + len(form.bounds) > _MAX_TERMS:
            return False
        expr = outermost = uncast(statement.body)
        if self.placement.below_peak(element) and getattr(expr, "op", "") == "exp":
            return True
        if element.tensor in self.placement.exponents and getattr(expr, "op", "") not in (
            "add",
            "mul",
            "truediv",
        ):
            return False
        if function_of(expr, self.static) in ("round", "cast"):
            return expr.operands[0] is element
        channels = [set(term.weights.axes) for term in form.terms if term.weights]
        while expr is not element:
            inner = [operand for operand in expr.operands if element in loads(operand)]
            others = [operand for operand in expr.operands if operand not in inner]
            op, is_static = getattr(expr, "op", ""), all(map(self.static.covers, others))
            if op in ("max", "min"):
                is_kept = is_static or (expr is outermost and not _clamps(others[0]))
            elif op in ("mul", "truediv"):
                is_linear = is_static and bool(others) and not function_of(expr, self.static)
                is_kept = is_linear and all(other.indices <= axes for other in others for axes in channels)
            else:
                is_kept = op in ("add", "sub", "neg")
            if len(inner) > 1 or not is_kept or (form.bounds and op not in ("max", "min")):
                return False
            expr = uncast(inner[0])
        return True


def _clamps(expr: Expr) -> bool:
    return getattr(uncast(expr), "op", "") in ("max", "min", "abs")
