"""A rule for each primitive that isn't linear: products of data, functions, comparisons and choices."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pmlang.ir import Apply, Const, Expr, Label, Load, Statement, Tensor
from pmlang.ir.build import FALSE, apply, cast, constant, where
from pmlang.ir.dtypes import FLOAT64
from pmlang.ir.padding import uncast
from pmlang.ir.primitives import COMPARISONS
from pmlang.ir.traverse import in_order, loads
from pmlang.passes.quantize import functions
from pmlang.passes.quantize.forms import ZERO, Fixed, Form, Term, top_of
from pmlang.passes.quantize.functions import EXPONENT_UNIT, shifted_product, with_number
from pmlang.passes.quantize.operands import opened
from pmlang.passes.quantize.placement import BOUNDED, function_of
from pmlang.passes.quantize.store import SHORT_FRACTION, SHORT_UNIT, Store, element_of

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
                first, second = (self.factor(operand, out.name) for operand in (operands[0], operands[-1]))
                return Form((self.product(first, second, peak),))
            case "truediv", (dividend, divisor):
                inverse = self._reciprocal(uncast(divisor), statement.label)
                if self.static.covers(dividend):
                    return Form((replace(inverse, factor=cast(dividend, FLOAT64)),))
                return Form((self.product(self.factor(dividend, out.name), inverse, peak),))
            case "exp" | "expm1", (argument,):
                power = self._exponential(
                    statement, self.store.form(argument), (peak or 1) + (function != "exp")
                )
                return power if function == "exp" else power.plus(-1)
            case "pow", (Const(base), argument):
                return self._exponential(
                    statement, self.store.form(argument).times(math.log(base)), peak or 1
                )
            case "pow", (base, Const(power)):
                return self._power(statement, self.factor(base, out.name), power, peak or 1)
            case "sqrt" | "rsqrt", (base,):
                return self._power(statement, self.factor(base, out.name), _ROOTS[function], peak or 1)
        operand = self.store.form(operands[0])
        logarithm = self._logarithm(
            statement, self.factor(operand.plus(1) if function == "log1p" else operand, out.name)
        )
        return logarithm.times(1 / math.log(_LOGARITHM_BASES[function]))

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
            return Term(
                cast(term.value, self.widths.accumulator), term.scale * factor, term.peak * abs(factor)
            )
        peak = self.rounding.bound(form) or 1.0
        return Term(
            self.store.inline(form, stem, peak / self.widths.wide_peak), peak / self.widths.wide_peak, peak
        )

    def product(self, first: Term, second: Term, peak: float | None) -> Term:
        """Shifted so that `peak`, or else the product of theirs, has the usual room in the lanes."""
        peak, scale = peak or first.peak * second.peak, first.scale * second.scale
        shift = min(
            max(math.frexp(peak / abs(scale) / self.widths.wide_peak)[1], 0), 2 * self.widths.lane - 2
        )
        return Term(shifted_product(first.value, second.value, shift), scale * 2**shift, peak)

    def _stored(self, statement: Statement, note: str, value: Expr, scale: float, peak: float) -> Form:
        return Form((Term(self.store.emit(statement.out, note, value, statement.label), scale, peak),))

    def _bounded(self, statement: Statement, function: str, argument: Form) -> Form:
        if function == "sigmoid":
            return self._bounded(statement, "tanh", argument.times(0.5)).times(0.5).plus(0.5)
        unit = functions.REACH.get(function, math.pi) / 2**functions.ARGUMENT_FRACTION
        argument = argument.plus(math.pi / 2) if function == "cos" else argument
        rule = {"erf": functions.erf, "tanh": functions.tanh}.get(function, functions.sine)
        return self._stored(
            statement, function, *rule(self.store.inline(argument, statement.out.name, unit)), 1.0
        )

    def _exponential(self, statement: Statement, argument: Form, peak: float) -> Form:
        """It counts halvings from a ceiling, so chosen that a softmax's terms need no more scaling."""
        out, placement, widths = statement.out, self.placement, self.widths
        is_narrow = out not in placement.precise and out not in self.store.widened
        is_coarse = is_narrow and out in placement.by_array
        is_exp = function_of(statement.body, self.static) == "exp"
        is_gap = is_exp and placement.below_peak(uncast(statement.body).operands[0])
        unit, bits = EXPONENT_UNIT, functions.EXPONENT_FRACTION
        if argument.terms and all(term.scale == SHORT_UNIT for term in argument.terms):
            unit, bits = SHORT_UNIT, SHORT_FRACTION
        _, scale = functions.halved(constant(0, widths.accumulator), bits, is_coarse, is_gap)
        spread = seen.largest.get(out, 1) / seen.least.get(out, 1) if (seen := self.store.seen) else 1
        ceiling = peak * (
            _LEAST_HEADROOM
            if is_gap
            else min(max(_SPARE_RANGE / (spread or 1), _LEAST_HEADROOM), _MOST_HEADROOM)
        )
        if is_final := is_coarse and is_gap and out in placement.signed:
            ceiling = peak / (top_of(widths.bits) * 2**widths.fraction * scale)
        base = round(math.log(ceiling) / unit) or 1
        halvings = self.store.inline(argument.times(-1), out.name, unit, base, is_shared=True)
        value, _ = functions.halved(halvings, bits, is_coarse, is_gap)
        scale *= math.exp(base * unit)
        if is_final:
            self.store.steps[out] = scale * 2**widths.fraction
        return self._stored(statement, "exp", value, scale, peak)

    def _logarithm(self, statement: Statement, argument: Term) -> Form:
        value = argument.value if argument.scale > 0 else apply("neg", argument.value)
        unit = math.log(2) / 2**functions.LOGARITHM_FRACTION
        form = self._stored(statement, "log", functions.log2(value), unit, 31 * math.log(2))
        return form.plus(math.log(abs(argument.scale)) + 30 * math.log(2))

    def _power(self, statement: Statement, base: Term, power: float, peak: float) -> Form:
        if power in (2, 3, 4):
            square = self.product(base, base, peak ** (2 / power))
            return Form(
                (square if power == 2 else self.product(square, base if power == 3 else square, peak),)
            )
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
        return self._stored(
            statement, "chosen", where(condition, *values), unit, unit * self.widths.wide_peak
        )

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
