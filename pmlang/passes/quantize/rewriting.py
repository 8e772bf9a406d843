"""Rewriting a program's floating-point statements as integer ones.

The statements that come out depend on the program's structure, and on what its samples need to be wide.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from functools import reduce

import numpy as np

from pmlang.ir import Apply, Const, Expr, Index, Label, Load, Program, Reduce, Role, Statement, Tensor, affine
from pmlang.ir.build import FALSE, apply, cast, constant, load, where
from pmlang.ir.dtypes import FLOAT64, is_float
from pmlang.ir.inline import inline
from pmlang.ir.padding import padded, summed_factors, uncast, viewed
from pmlang.ir.primitives import COMPARISONS
from pmlang.ir.traverse import in_order, loads
from pmlang.passes.quantize import fixed_point
from pmlang.passes.quantize.fixed_point import (
    EXPONENT_UNIT,
    ONE,
    ZERO,
    Fixed,
    Form,
    Term,
    Weights,
    shifted_product,
    top_of,
    type_of,
    with_number,
)
from pmlang.passes.quantize.loops import Entry, Return, crosses, is_stacking, results_of
from pmlang.passes.quantize.operands import element_of, has_one_use, is_aligned, is_view, opened
from pmlang.passes.quantize.placement import BOUNDED, function_of
from pmlang.passes.quantize.store import SHORT_FRACTION, SHORT_UNIT, Store, broadcast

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
            total = Reduce("add", reduction.over, cast(part.value, lanes))
            sums = self.store.emit(out, "sums", total, statement.label)
            peak = self.store.largest(out) or part.peak * count
            term = replace(part, value=sums, zero=part.zero * count, peak=peak)
        self.store.pending[out] = Form((replace(term, work=statement.points),))

    def _folded(self, statement: Statement, term: Expr) -> tuple[Expr, Fixed]:
        if viewed(term):
            return self.store.integer_view(term)
        out = statement.out
        if function_of(term, self.static):
            form = Form((self.rules.product(*self.rules.factors(term, out.name), None),))
        else:
            form = self.store.form(term)
        is_exponent = out in self.placement.exponents
        peak = 0.0 if is_exponent else self.rounding.bound(form) or 1.0
        unit = EXPONENT_UNIT if is_exponent else peak / self.widths.wide_peak
        value = self.store.inline(form, out.name, unit, is_shared=is_exponent)
        return value, Fixed(out, self.widths.lane, unit, peak)

    def _summand(self, statement: Statement, term: Expr) -> Term:
        """A term of a sum, in a unit that the total fits."""
        out, count, term = statement.out, statement.points // statement.out.size, uncast(term)
        total = self.store.largest(out)
        if function_of(term, self.static):
            first, second = self.rules.factors(term, out.name)
            partial = first.peak * second.peak * (math.sqrt(count) if total else count)
            is_square = term.operands[0] is term.operands[-1]
            if total and is_square:
                # Where rows differ greatly, the lanes' headroom is given up for the small ones' terms.
                least = self.store.seen.least[out] / count if self.store.seen else math.inf
                room = min(total, max(least / _SQUARE_STEPS * self.widths.wide_peak, total / _SQUARE_GAIN))
                product = replace(self.rules.product(first, second, room), peak=total)
            else:
                product = self.rules.product(first, second, max(total or 0, partial))
            is_shifted = product.scale != first.scale * second.scale  # which rounds down
            return replace(product, zero=-0.5 * is_shifted)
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
                element = load(self.store.halves(tensor, source), (passes[-1], *element.subscripts))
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
            if places > 0:
                part = with_number("mul", part, 2**places)
            elif places < 0:
                part = with_number("rshift", part, -places)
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
            peak = max(store.largest(out) or 0, store.largest(updated) or 0) or 1.0
            source = store.held(statement.reads[0], store.simd_bits(out), peak)
        else:
            leaving = statement.body if is_stacking(statement) else element_of(statement.reads[0])
            value, source = store.integer_view(leaving)
        tensor = self.rounding.names.tensor(f"{out.name}.int", out.shape, source.tensor.dtype)
        store.versions[out] = {source.bits: (fixed := replace(source, tensor=tensor))}
        zero = constant(0, tensor.dtype)
        if isinstance(write, Entry):
            store.carried[updated] = store.carried[write.again] = fixed
            again = self.rounding.names.tensor(f"{tensor.name}.again", out.shape, tensor.dtype)
            self._returned[write.again], write = again, replace(write, again=again)
        body, base = (value, zero) if is_stacking(statement) else (zero, source.tensor)
        store.statements.append(replace(statement, out=tensor, body=body, write=replace(write, base=base)))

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
        waiting.sort(key=lambda element: -self.store.pending[element.tensor].work)
        has_sums = has_bounds = False
        for element in waiting:
            if (form := self.store.pending.get(element.tensor)) is None:
                continue
            sums = form.work > 0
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
        op = getattr(expr, "op", "")
        if self.placement.below_peak(element) and op == "exp":
            return True
        if element.tensor in self.placement.exponents and op not in ("add", "mul", "truediv"):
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


# An exponential or a power saturates at so many times its largest value in the samples: the most that
# leaves its least value 13 of the 28 bits, within these bounds.
_LEAST_HEADROOM, _MOST_HEADROOM, _SPARE_RANGE = 2**5, 2**12, 2**15
_ROUNDING_FRACTION = 12  # the bits below the point from which `round` starts
_LOGARITHM_BASES = {"log": math.e, "log1p": math.e, "log2": 2, "log10": 10}
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}


class Rules:
    """Each gives its result as a Form, so that the scaling which follows can join it."""

    def __init__(self, store: Store) -> None:
        self.store, self.placement, self.rounding = store, store.placement, store.rounding
        self.source, self.static, self.widths = store.source, store.static, store.widths
        self._reciprocals: dict[Tensor, Fixed] = {}

    def result(self, statement: Statement) -> Form:
        """The value of an elementwise statement of real numbers."""
        expr, out = uncast(statement.body), statement.out
        function, operands = function_of(expr, self.static), expr.operands
        if function is None:
            return self.store.form(expr)
        if function == "where":
            return self._choice(statement, *operands)
        if function == "round":
            return self._nearest(statement, self.store.form(operands[0]))
        if function in ("floor", "ceil"):
            form, bits = self.store.form(operands[0]), _ROUNDING_FRACTION
            steps = self.store.inline(form, out.name, 2.0**-bits, (2**bits - 1) * (function == "ceil"))
            return Form((Term(with_number("rshift", steps, bits), 1.0, self.rounding.bound(form) + 1),))
        if function in BOUNDED:
            return self._bounded(statement, function, self.store.form(operands[0]))
        peak = self.store.largest(out)
        match function, operands:
            case "mul" | "square", _:
                return Form((self.product(*self.factors(expr, out.name), peak),))
            case "truediv", (dividend, divisor):
                inverse = self._reciprocal(uncast(divisor), statement.label)
                if self.static.covers(dividend):
                    return Form((replace(inverse, factor=cast(dividend, FLOAT64)),))
                return Form((self.product(self.factor(dividend, out.name), inverse, peak),))
            case "exp", (argument,):
                return self._exponential(statement, self.store.form(argument), peak or 1)
            case "expm1", (argument,):
                return self._exponential(statement, self.store.form(argument), (peak or 1) + 1).plus(-1)
            case "pow", (Const(base), argument):
                exponent = self.store.form(argument).times(math.log(base))
                return self._exponential(statement, exponent, peak or 1)
            case "pow", (base, Const(power)):
                return self._power(statement, self.factor(base, out.name), power, peak or 1)
            case "sqrt" | "rsqrt", (base,):
                return self._power(statement, self.factor(base, out.name), _ROOTS[function], peak or 1)
        operand = self.store.form(operands[0])
        term = self.factor(operand.plus(1) if function == "log1p" else operand, out.name)
        return self._logarithm(statement, term).times(1 / math.log(_LOGARITHM_BASES[function]))

    def whole(self, statement: Statement) -> Expr:
        """A comparison of real values, or a quantised model's cast of whole ones."""
        body = statement.body
        assert isinstance(body, Apply)
        if body.op == "isnan":
            return FALSE
        if body.op in COMPARISONS:
            is_exponent = self.placement.exponents.issuperset(statement.reads)
            sides, _ = self._alike(statement, body.operands, is_exponent)
            return apply(body.op, *sides)
        value = self.store.inline(self.store.form(body.operands[0]), statement.out.name, 1.0, is_shared=True)
        limits = np.iinfo(body.dtype)
        return cast(with_number("min", with_number("max", value, limits.min), limits.max), body.dtype)

    def factor(self, expr: Expr | Form, stem: str) -> Term:
        """As scale * value, where the scale may be negative."""
        form = expr if isinstance(expr, Form) else self.store.form(expr)
        term = form.only_term
        if term and form.offset is ZERO and not term.zero:
            factor = self.rounding.table(term.factor).item() or 1e-30
            value = cast(term.value, self.widths.accumulator)
            return Term(value, term.scale * factor, term.peak * abs(factor))
        peak = self.rounding.bound(form) or 1.0
        unit = peak / self.widths.wide_peak
        return Term(self.store.inline(form, stem, unit), unit, peak)

    def factors(self, product: Expr, stem: str) -> tuple[Term, Term]:
        """Of a product or a square."""
        operands = uncast(product).operands
        return self.factor(operands[0], stem), self.factor(operands[-1], stem)

    def product(self, first: Term, second: Term, peak: float | None) -> Term:
        """Shifted so that `peak`, or else the product of theirs, has the usual room in the lanes."""
        peak, scale = peak or first.peak * second.peak, first.scale * second.scale
        excess_bits = math.frexp(peak / abs(scale) / self.widths.wide_peak)[1]
        shift = min(max(excess_bits, 0), 2 * self.widths.lane - 2)
        return Term(shifted_product(first.value, second.value, shift), scale * 2**shift, peak)

    def _stored(self, statement: Statement, note: str, value: Expr, scale: float, peak: float) -> Form:
        return Form((Term(self.store.emit(statement.out, note, value, statement.label), scale, peak),))

    def _bounded(self, statement: Statement, function: str, argument: Form) -> Form:
        if function == "sigmoid":
            return self._bounded(statement, "tanh", argument.times(0.5)).times(0.5).plus(0.5)
        unit = fixed_point.REACH.get(function, math.pi) / 2**fixed_point.ARGUMENT_FRACTION
        argument = argument.plus(math.pi / 2) if function == "cos" else argument
        rule = {"erf": fixed_point.erf, "tanh": fixed_point.tanh}.get(function, fixed_point.sine)
        value, scale = rule(self.store.inline(argument, statement.out.name, unit))
        return self._stored(statement, function, value, scale, 1.0)

    def _exponential(self, statement: Statement, argument: Form, peak: float) -> Form:
        """It counts halvings from a ceiling, so chosen that a softmax's terms need no more scaling."""
        out, placement, widths = statement.out, self.placement, self.widths
        is_narrow = out not in placement.precise and out not in self.store.widened
        is_coarse = is_narrow and out in placement.by_array
        is_exp = function_of(statement.body, self.static) == "exp"
        is_gap = is_exp and placement.below_peak(uncast(statement.body).operands[0])
        unit, bits = EXPONENT_UNIT, fixed_point.EXPONENT_FRACTION
        if argument.terms and all(term.scale == SHORT_UNIT for term in argument.terms):
            unit, bits = SHORT_UNIT, SHORT_FRACTION
        _, scale = fixed_point.halved(constant(0, widths.accumulator), bits, is_coarse, is_gap)
        spread = seen.largest.get(out, 1) / seen.least.get(out, 1) if (seen := self.store.seen) else 1
        headroom = min(max(_SPARE_RANGE / (spread or 1), _LEAST_HEADROOM), _MOST_HEADROOM)
        ceiling = peak * (_LEAST_HEADROOM if is_gap else headroom)
        if is_final := is_coarse and is_gap and out in placement.signed:
            ceiling = peak / (top_of(widths.bits) * 2**widths.fraction * scale)
        base = round(math.log(ceiling) / unit) or 1
        halvings = self.store.inline(argument.times(-1), out.name, unit, base, is_shared=True)
        value, _ = fixed_point.halved(halvings, bits, is_coarse, is_gap)
        scale *= math.exp(base * unit)
        if is_final:
            self.store.steps[out] = scale * 2**widths.fraction
        return self._stored(statement, "exp", value, scale, peak)

    def _logarithm(self, statement: Statement, argument: Term) -> Form:
        value = argument.value if argument.scale > 0 else apply("neg", argument.value)
        unit = math.log(2) / 2**fixed_point.LOGARITHM_FRACTION
        form = self._stored(statement, "log", fixed_point.log2(value), unit, 31 * math.log(2))
        return form.plus(math.log(abs(argument.scale)) + 30 * math.log(2))

    def _power(self, statement: Statement, base: Term, power: float, peak: float) -> Form:
        if power in (2, 3, 4):
            square = self.product(base, base, peak ** (2 / power))
            other = base if power == 3 else square
            return Form((square if power == 2 else self.product(square, other, peak),))
        magnitude = base if power % 1 else Term(apply("abs", base.value), abs(base.scale), base.peak)
        form = self._exponential(statement, self._logarithm(statement, magnitude).times(power), peak)
        if power % 2 != 1:
            return form
        (term,) = form.terms
        is_negative = with_number("lt" if base.scale > 0 else "gt", base.value, 0)
        return Form((replace(term, value=where(is_negative, apply("neg", term.value), term.value)),))

    def _reciprocal(self, divisor: Expr, label: Label) -> Term:
        """It is taken once for each element of the divisor, and of a square root from what is under it."""
        assert isinstance(divisor, Load)
        tensor = divisor.tensor
        if tensor not in self._reciprocals:
            base: Expr = element_of(tensor)
            power, root = -1.0, opened(base, self.source)
            if tensor in self.placement.chosen and isinstance(root, Apply) and root.op == "sqrt":
                base, power = root.operands[0], -0.5
            least = self.store.seen.least.get(tensor, 1.0) if self.store.seen else 1.0
            peak, like = 1 / least if math.isfinite(least) else 1.0, Statement(tensor, (), base, label=label)
            (term,) = self._power(like, self.factor(base, tensor.name), power, peak).terms
            stored = self.store.emit(tensor, "reciprocal", term.value, label)
            self._reciprocals[tensor] = Fixed(stored.tensor, self.widths.lane, term.scale, peak)
        inverse = self._reciprocals[tensor]
        return Term.of(Load(inverse.tensor, divisor.subscripts), inverse)

    def _alike(
        self, statement: Statement, operands: tuple[Expr, ...], is_exponent: bool
    ) -> tuple[list[Expr], float]:
        """Values in one unit, and that unit."""
        forms = [self.store.form(operand) for operand in operands]
        unit, stem = EXPONENT_UNIT, statement.out.name
        if not is_exponent:
            unit = (max(map(self.rounding.bound, forms)) or 1) / self.widths.wide_peak
        return [self.store.inline(form, stem, unit, is_shared=is_exponent) for form in forms], unit

    def _choice(self, statement: Statement, condition: Expr, *branches: Expr) -> Form:
        test = opened(condition, self.source)
        if getattr(test, "op", "") == "isnan" and loads(condition)[0].tensor in self.placement.chosen:
            return self.store.form(branches[1])
        values, unit = self._alike(statement, branches, statement.out in self.placement.exponents)
        peak = unit * self.widths.wide_peak
        return self._stored(statement, "chosen", where(condition, *values), unit, peak)

    def _nearest(self, statement: Statement, form: Form) -> Form:
        """Ties go to the even number, at a cost, only where the multipliers are such that ties can occur."""
        bits, stem = _ROUNDING_FRACTION, statement.out.name
        gains = [
            self.rounding.table(term.factor, in_order(term.factor.indices)) * term.scale
            for term in form.terms
        ]
        value = self.store.inline(form, stem, 2.0**-bits, 2 ** (bits - 1))
        if statement.out in self.placement.unscaled and all(
            (gain * 2**bits % 1 == 0).any() for gain in gains
        ):
            value = apply("sub", value, with_number("and_", with_number("rshift", value, bits), 1))
        return Form((Term(with_number("rshift", value, bits), 1.0, self.rounding.bound(form)),))
