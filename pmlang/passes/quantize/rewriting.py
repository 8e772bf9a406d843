"""Rewriting a program's floating-point statements as integer ones.

The statements that come out depend on the program's structure, and on what its samples need to be wide.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from pmlang.errors import FeedError
from pmlang.ir import (
    Apply,
    Const,
    Expr,
    Index,
    Label,
    Layer,
    Load,
    Program,
    Reduce,
    Role,
    Statement,
    Tensor,
    affine,
    box,
)
from pmlang.ir.build import FALSE, apply, cast, constant, load, where
from pmlang.ir.dtypes import FLOAT32, FLOAT64
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import inline
from pmlang.ir.primitives import COMPARISONS
from pmlang.ir.ranges import Ranges
from pmlang.ir.traverse import in_order, loads
from pmlang.passes.quantize import functions
from pmlang.passes.quantize.calibration import Observations
from pmlang.passes.quantize.factoring import padded
from pmlang.passes.quantize.forms import ONE, ZERO, Fixed, Form, Term, Weights, chosen_if, top_of, type_of
from pmlang.passes.quantize.functions import EXPONENT_UNIT, saturated, shifted_product, with_number
from pmlang.passes.quantize.operands import (
    has_one_use,
    is_aligned,
    is_view,
    opened,
    product_of_views,
    uncast,
    viewed,
)
from pmlang.passes.quantize.placement import BOUNDED, Placement, function_of
from pmlang.passes.quantize.rounding import Rounding

_MAX_TERMS = 3
_DOUBLE_HEADROOM = 1.25  # of a tensor of twice the array's width, over its largest value in the samples
_POWER_HEADROOM_BITS = 5  # of an exponential or a power, which saturates beyond them
_ROUNDING_FRACTION = 12  # the bits below the point from which a quantised model's `round` starts
# Attention's scores are stored in 16 bits, which reach 88, if they stay within half of that.
_SHORT_FRACTION = 8
_SHORT_UNIT = EXPONENT_UNIT * 2 ** (functions.EXPONENT_FRACTION - _SHORT_FRACTION)
# A mean square should be this many steps, and for that may take this much of the lanes' headroom of 32.
_SQUARE_STEPS, _SQUARE_GAIN = 64, 16
_PASS = 1 << 20  # numbers the index of a pass apart from a statement's own
_LOGARITHM_BASES = {"log": math.e, "log1p": math.e, "log2": 2, "log10": 10}
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}


class Conversion(NamedTuple):
    """The host makes one of `real` and `fixed` from the other. Real values outside `span` saturate."""

    real: Tensor
    fixed: Fixed
    span: tuple[float, float] = (-math.inf, math.inf)


class Rewriting:
    """Without observations the numbers are stand-ins, and `needs_samples` says whether any was used."""

    def __init__(
        self, placement: Placement, rounding: Rounding, seen: Observations | None, widened: Collection[Tensor]
    ) -> None:
        self.placement, self.rounding, self.seen, self.widened = placement, rounding, seen, widened
        self.source, self.static, self.widths = placement.program, placement.static, rounding.widths
        self.needs_samples = False
        self.statements: list[Statement] = []
        self.versions: dict[Tensor, dict[int, Fixed]] = {}  # by their bits
        self.conversions: dict[Tensor, Conversion] = {}  # by the tensor that the host makes
        self._pending: dict[Tensor, Form] = {}
        self._split: dict[Tensor, Tensor] = {}  # double-width tensors, as their high and their low halves
        self._steps: dict[Tensor, float] = {}  # of narrow versions, where they are already decided
        self._reciprocals: dict[Tensor, Fixed] = {}
        self._ranges = Ranges(self.source.statements if placement.is_quantized else ())

    def run(self) -> Program:
        for statement in self.source.statements:
            if statement.out not in self.placement.chosen:
                for tensor in statement.reads:
                    self._restore(tensor)
                self.statements.append(statement)
            elif statement.write:
                self._write_rows(statement)
            elif isinstance(statement.body, Reduce):
                self._reduce(statement, statement.body)
            else:
                self._store_what_cannot_wait(statement)
                if statement.out.dtype.kind == "f":
                    form = self._result(statement)
                    self._pending[statement.out] = replace(form, labels=(*form.labels, statement.label))
                else:
                    self.statements.append(replace(statement, body=self._whole(statement)))
        for tensor in self.source.outputs.values():
            self._restore(tensor)
        inputs = {**self.source.inputs, **dict.fromkeys(self.rounding.tensors, Role.WEIGHT)}
        program = replace(self.source, inputs=inputs, steps=tuple(self.statements))
        return inline(program, lambda producer, reader, element, uses: is_view(producer))

    def _emit(self, like: Tensor, note: str, body: Expr, label: Label) -> Load:
        if isinstance(body, Load) and body.tensor.shape == like.shape and body is _element(body.tensor):
            return body
        out = self.rounding.names.tensor(f"{like.name}.{note}", like.shape, body.dtype)
        self.statements.append(Statement(out, box(like.shape), body, label=label))
        return _element(out)

    def _largest(self, tensor: Tensor) -> float | None:
        """A tensor's largest magnitude in the samples, unless that says nothing."""
        if tensor in self.placement.unscaled:
            return None
        if self.seen is None:
            self.needs_samples = True
            return 1.0
        if not math.isfinite(largest := self.seen.largest.get(tensor, 0)):
            raise FeedError(f"'{tensor.name}' is infinite or NaN on a sample, so no scale fits it")
        return largest or None

    def _inline(self, form: Form, stem: str, unit: float, base: float = 0, is_shared: bool = False) -> Expr:
        """A form at about the lanes' width."""
        peak_bits = self.widths.lane - (6 if not is_shared else 14)
        return self.rounding.fixed(form, stem, unit, peak_bits=peak_bits, base=base, is_shared=is_shared)

    # Reductions

    def _reduce(self, statement: Statement, reduction: Reduce) -> None:
        out, lanes = statement.out, self.widths.accumulator
        if out in self.placement.contractions:
            term = self._contraction(statement, reduction)
        elif reduction.op != "add":
            value, source = self._folded(statement, reduction.body)
            result = self._emit(out, "int", Reduce(reduction.op, reduction.over, value), statement.label)
            self.versions[out] = {source.bits: replace(source, tensor=result.tensor)}
            return
        else:
            part, count = self._summand(statement, reduction.body), statement.points // out.size
            sums = self._emit(
                out, "sums", Reduce("add", reduction.over, cast(part.value, lanes)), statement.label
            )
            term = replace(
                part, value=sums, zero=part.zero * count, peak=self._largest(out) or part.peak * count
            )
        self._pending[out] = Form((replace(term, work=statement.points),))

    def _folded(self, statement: Statement, term: Expr) -> tuple[Expr, Fixed]:
        if viewed(term):
            return self._integer_view(term)
        form, out = self._form(term), statement.out
        is_exponent = out in self.placement.exponents
        peak = 0.0 if is_exponent else self.rounding.bound(form) or 1.0
        unit = EXPONENT_UNIT if is_exponent else peak / self.widths.wide_peak
        return self._inline(form, out.name, unit, is_shared=is_exponent), Fixed(
            out, self.widths.lane, unit, peak
        )

    def _summand(self, statement: Statement, term: Expr) -> Term:
        """A term of a sum, in a unit that the total fits."""
        out, count, term = statement.out, statement.points // statement.out.size, uncast(term)
        total = self._largest(out)
        if function_of(term, self.static):
            first, second = (
                self._factor(operand, out.name) for operand in (term.operands[0], term.operands[-1])
            )
            partial = first.peak * second.peak * (math.sqrt(count) if total else count)
            is_square = term.operands[0] is term.operands[-1]
            if total and is_square:
                # Where rows differ greatly, the lanes' headroom is given up for the small ones' terms.
                least = self.seen.least[out] / count if self.seen else math.inf
                room = min(total, max(least / _SQUARE_STEPS * self.widths.wide_peak, total / _SQUARE_GAIN))
                product = replace(self._product(first, second, room), peak=total)
            else:
                product = self._product(first, second, max(total or 0, partial))
            return replace(
                product, zero=-0.5 * (product.scale != first.scale * second.scale)
            )  # as it rounds down
        form = self._form(term)
        part = form.only_term
        if part and viewed(term) and count << 8 * part.value.dtype.itemsize <= 2**self.widths.lane:
            return part
        peak = self.rounding.bound(form) or 1.0
        unit = max(total or peak * count, peak * math.sqrt(count)) / self.widths.wide_peak
        return Term(self._inline(form, out.name, unit), unit, peak, zero=-0.5)

    def _contraction(self, statement: Statement, reduction: Reduce) -> Term:
        """An operand of twice the array's width takes two passes, which are further axes of the sums."""
        out, widths, lanes = statement.out, self.widths, self.widths.accumulator
        operands = product_of_views(reduction.body)
        assert operands
        factors, passes, weights = list[Expr](), list[Index](), None
        factor: Expr = ONE
        scale, zero, peak = 1.0, 0.0, float(statement.points // out.size)
        for operand in sorted(operands, key=self.static.covers):
            if self.static.covers(operand):
                axes = tuple(index for index in statement.axes if index in operand.indices)
                if out in self.placement.shared:
                    rounded, factor = self.rounding.shared_weights(out.name, operand, axes, reduction.over)
                else:
                    rounded = self.rounding.declare(f"{out.name}.weights", axes + reduction.over, type_of(8))
                    weights = Weights(operand, rounded.tensor, axes, reduction.over)
                factors.append(rounded)
                continue
            view = viewed(operand)
            assert view
            source = self._version(view.element.tensor, self._narrow_bits(view.element.tensor))
            element = Load(source.tensor, view.element.subscripts)
            if source.bits > widths.bits:
                passes.append(Index(_PASS + len(passes), 2))
                element = load(self._halves(view.element.tensor, source), (passes[-1], *element.subscripts))
            factors.append(padded(element, view.paddings, source.zero))
            scale, zero, peak = scale * source.scale, zero + source.zero, peak * source.peak
        product = Reduce("add", reduction.over, apply("mul", *(cast(side, lanes) for side in factors)))
        made, _ = self.rounding.names.tabulate(
            f"{out.name}.sums", product, [*statement.axes, *passes], statement.label
        )
        self.statements.append(made)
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
        peak = (self._largest(out) or peak) / (self.rounding.bound(Form(offset=factor)) or 1)
        return Term(value, scale * 2**dropped, peak, zero, factor, weights)

    def _halves(self, real: Tensor, source: Fixed) -> Tensor:
        """A tensor whose first axis has `high` and `low`, where source = high * 2 ** bits + low."""
        if source.tensor not in self._split:
            bits, axes = self.widths.bits, box((2, *real.shape))
            is_high = apply("lt", affine(axes[0]), affine(1))
            if real in self.placement.chosen:
                value = cast(load(source.tensor, axes[1:]), self.widths.accumulator)
                raised = with_number("min", with_number("add", value, 2 ** (bits - 1)), top_of(2 * bits))
                high = with_number("rshift", raised, bits)
                low = with_number("sub", with_number("and_", raised, 2**bits - 1), 2 ** (bits - 1))
            else:
                value = self._rounded_on_host(
                    load(real, axes[1:]), source.scale, top_of(2 * bits) - 2 ** (bits - 1)
                )
                high = apply(
                    "floor",
                    apply(
                        "add",
                        apply("mul", value, constant(2.0**-bits, value.dtype)),
                        constant(0.5, value.dtype),
                    ),
                )
                low = apply("sub", value, with_number("mul", high, 2**bits))
            out = self.rounding.names.tensor(f"{real.name}.halves", (2, *real.shape), type_of(bits))
            label = _conversion(real, "quantize")
            if real in self.placement.chosen:
                label = replace(label, layer=Layer(_layer_name(self.source.producers[real]), "split"))
            else:
                self.conversions[out] = self.conversions[source.tensor]._replace(
                    fixed=replace(source, tensor=out)
                )
            self.statements.append(
                Statement(out, axes, saturated(where(is_high, high, low), bits), label=label)
            )
            self._split[source.tensor] = out
        return self._split[source.tensor]

    def _integer_view(self, expr: Expr) -> tuple[Expr, Fixed]:
        view = viewed(expr)
        assert view is not None
        source = self._read(view.element.tensor)
        value: Expr = Load(source.tensor, view.element.subscripts)
        if source.bits == self.widths.lane and value.dtype == self.widths.accumulator:
            top = int(self.widths.term_limit) * (1 if source.scale == EXPONENT_UNIT else 16) // 2
            extremes = -top, top - 1
        elif value.dtype.kind == "u" or source.bits == self.widths.lane:
            extremes = np.iinfo(value.dtype).min, np.iinfo(value.dtype).max
        else:
            extremes = -top_of(source.bits) - 1, top_of(source.bits)
        for condition, outcome, fill in reversed(view.paddings):
            number = extremes[fill.value > 0] if fill.value else round(source.zero)
            value = chosen_if(condition, outcome, value, constant(number, value.dtype))
        return value, source

    def _write_rows(self, statement: Statement) -> None:
        """A cache holds integers at one scale, in the form in which the array reads them."""
        out, write, view = statement.out, statement.write, viewed(statement.body)
        assert write and isinstance(write.base, Tensor) and view
        rows, bits = view.element.tensor, self._narrow_bits(out)
        peak = self._largest(out) or 1.0
        state = write.base
        old = self._quantize(state, bits, peak)
        if rows in self.placement.chosen:
            is_private = rows in self._pending and has_one_use(rows, self.source)
            form = self._pending.pop(rows) if is_private else self._form(_element(rows))
            new = self._narrowed(rows, form, bits, old.scale, peak)
        else:
            new = self._quantize(rows, bits, peak)
        axes, element = statement.axes, Load(new.tensor, view.element.subscripts)
        write = replace(write, base=old.tensor)
        if bits > self.widths.bits:
            axes += (half := Index(len(axes), 2),)
            element = load(self._halves(rows, new), (half, *element.subscripts))
            write = replace(
                write,
                base=self._halves(state, old),
                subscripts=(affine(half), *write.subscripts),
            )
        assert isinstance(write.base, Tensor)
        cache = whole = self.rounding.names.tensor(f"{out.name}.int", write.base.shape, write.base.dtype)
        self.statements.append(Statement(cache, axes, padded(element, view.paddings), write, statement.label))
        if bits > self.widths.bits:
            whole = self._emit(
                out, "joined", self._joined_halves(cache, type_of(bits)), statement.label
            ).tensor
            self._split[whole] = cache
        self.versions[out] = {bits: replace(old, tensor=whole)}

    def _joined_halves(self, halves: Tensor, dtype: np.dtype) -> Expr:
        high, low = (cast(load(halves, (half, *box(halves.shape[1:]))), dtype) for half in (0, 1))
        return apply("add", with_number("mul", high, 2**self.widths.bits), low)

    # Linear work

    def _store_what_cannot_wait(self, statement: Statement) -> None:
        """Store each pending operand that this statement can't simply extend."""
        waiting = [element for element in statement.loads if element.tensor in self._pending]
        waiting.sort(
            key=lambda element: (
                -max((term.work for term in self._pending[element.tensor].all_terms), default=0)
            )
        )
        has_sums = has_bounds = False
        for element in waiting:
            if (form := self._pending.get(element.tensor)) is None:
                continue
            sums = any(term.work for term in form.all_terms)
            is_second = (sums and has_sums) or (form.bounds and has_bounds)
            if is_second or not self._extends(statement, element, form):
                self._read(element.tensor)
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

    def _form(self, expr: Expr) -> Form:
        match expr := uncast(expr):
            case _ if self.static.covers(expr):
                return Form(offset=cast(expr, FLOAT64))
            case Load(tensor) if tensor in self._pending and self._is_taken(expr):
                return self._pending.pop(tensor)
            case _ if (view := viewed(expr)) and not any(padding.fill.value for padding in view.paddings):
                return Form((Term.of(*self._integer_view(expr)),))
            case Apply("cast", (whole,)):
                return Form((Term(whole, 1.0, max(map(abs, self._ranges.of(whole)))),))
            case Apply("mul" | "truediv" as op, operands):
                data, factor = sorted(operands, key=self.static.covers)
                return self._form(data).map(lambda part: apply(op, part, cast(factor, FLOAT64)))
            case Apply("where", (condition, chosen, other)):
                first = self._form(chosen).only_if(condition, True)
                return first + self._form(other).only_if(condition, False)
        assert isinstance(expr, Apply)
        forms = [self._form(operand) for operand in expr.operands]
        if expr.op in ("max", "min"):
            forms.sort(key=lambda form: (not form.bounds, not form.terms))
            return forms[0].bounded(expr.op, forms[1])
        if expr.op == "add":
            return forms[0] + forms[1]
        negated = forms[-1].times(-1)
        if expr.op == "abs":
            return forms[0].bounded("max", negated)
        return negated if expr.op == "neg" else forms[0] + negated

    def _is_taken(self, element: Load) -> bool:
        """Whether its one reader is an elementwise statement, which `_store_what_cannot_wait` has vetted."""
        reader, *others = self.source.consumers[element.tensor]
        return (
            not others
            and not reader.write
            and not isinstance(reader.body, Reduce)
            and is_aligned(element, reader)
        )

    # Products, functions and choices

    def _factor(self, expr: Expr | Form, stem: str) -> Term:
        """As scale * value, where the scale may be negative."""
        form = expr if isinstance(expr, Form) else self._form(expr)
        term = form.only_term
        if term and form.offset is ZERO and not term.zero:
            factor = self.rounding.table(term.factor).item() or 1e-30
            return Term(
                cast(term.value, self.widths.accumulator), term.scale * factor, term.peak * abs(factor)
            )
        peak = self.rounding.bound(form) or 1.0
        return Term(
            self._inline(form, stem, peak / self.widths.wide_peak), peak / self.widths.wide_peak, peak
        )

    def _product(self, first: Term, second: Term, peak: float | None) -> Term:
        peak, scale = peak or first.peak * second.peak, first.scale * second.scale
        shift = min(
            max(math.frexp(peak / abs(scale) / self.widths.wide_peak)[1], 0), 2 * self.widths.lane - 2
        )
        return Term(shifted_product(first.value, second.value, shift), scale * 2**shift, peak)

    def _result(self, statement: Statement) -> Form:
        expr, out = uncast(statement.body), statement.out
        function, operands = function_of(expr, self.static), expr.operands
        if function is None:
            return self._form(expr)
        if function == "where":
            return self._choice(statement, *operands)
        if function == "round":
            return self._nearest(statement, self._form(operands[0]))
        if function in ("floor", "ceil"):
            form, bits = self._form(operands[0]), _ROUNDING_FRACTION
            steps = self._inline(form, out.name, 2.0**-bits, (2**bits - 1) * (function == "ceil"))
            return Form((Term(with_number("rshift", steps, bits), 1.0, self.rounding.bound(form) + 1),))
        if function in BOUNDED:
            return self._bounded(statement, function, self._form(operands[0]))
        peak = self._largest(out)
        match function, operands:
            case "mul" | "square", _:
                first, second = (self._factor(operand, out.name) for operand in (operands[0], operands[-1]))
                return Form((self._product(first, second, peak),))
            case "truediv", (dividend, divisor):
                inverse = self._reciprocal(uncast(divisor), statement.label)
                if self.static.covers(dividend):
                    return Form((replace(inverse, factor=cast(dividend, FLOAT64)),))
                return Form((self._product(self._factor(dividend, out.name), inverse, peak),))
            case "exp" | "expm1", (argument,):
                power = self._exponential(statement, self._form(argument), (peak or 1) + (function != "exp"))
                return power if function == "exp" else power.plus(-1)
            case "pow", (Const(base), argument):
                return self._exponential(statement, self._form(argument).times(math.log(base)), peak or 1)
            case "pow", (base, Const(power)):
                return self._power(statement, self._factor(base, out.name), power, peak or 1)
            case "sqrt" | "rsqrt", (base,):
                return self._power(statement, self._factor(base, out.name), _ROOTS[function], peak or 1)
        operand = self._form(operands[0])
        logarithm = self._logarithm(
            statement, self._factor(operand.plus(1) if function == "log1p" else operand, out.name)
        )
        return logarithm.times(1 / math.log(_LOGARITHM_BASES[function]))

    def _stored(self, statement: Statement, note: str, value: Expr, scale: float, peak: float) -> Form:
        return Form((Term(self._emit(statement.out, note, value, statement.label), scale, peak),))

    def _bounded(self, statement: Statement, function: str, argument: Form) -> Form:
        if function == "sigmoid":
            return self._bounded(statement, "tanh", argument.times(0.5)).times(0.5).plus(0.5)
        unit = functions.REACH.get(function, math.pi) / 2**functions.ARGUMENT_FRACTION
        argument = argument.plus(math.pi / 2) if function == "cos" else argument
        rule = {"erf": functions.erf, "tanh": functions.tanh}.get(function, functions.sine)
        return self._stored(statement, function, *rule(self._inline(argument, statement.out.name, unit)), 1.0)

    def _exponential(self, statement: Statement, argument: Form, peak: float) -> Form:
        """It counts halvings from a ceiling, so chosen that a softmax's terms need no more scaling."""
        out, placement, widths = statement.out, self.placement, self.widths
        is_coarse = out in placement.by_array and out not in placement.precise and out not in self.widened
        is_gap = placement.below_peak(statement.body.operands[0]) if statement.body.operands else False
        is_short = bool(argument.terms) and all(term.scale == _SHORT_UNIT for term in argument.terms)
        unit, bits = (
            (_SHORT_UNIT, _SHORT_FRACTION) if is_short else (EXPONENT_UNIT, functions.EXPONENT_FRACTION)
        )
        _, scale = functions.halved(constant(0, widths.accumulator), bits, is_coarse, is_gap)
        is_final = is_coarse and is_gap and out in placement.signed and uncast(statement.body).op == "exp"  # type: ignore[attr-defined]
        ceiling = (
            peak / (top_of(widths.bits) * 2**widths.fraction * scale)
            if is_final
            else peak * 2**_POWER_HEADROOM_BITS
        )
        base = round(math.log(ceiling) / unit) or 1
        halvings = self._inline(argument.times(-1), out.name, unit, base, is_shared=True)
        value, scale = functions.halved(halvings, bits, is_coarse, is_gap)
        form = self._stored(statement, "exp", value, scale * math.exp(base * unit), peak)
        self._steps |= {out: form.terms[0].scale * 2**widths.fraction} if is_final else {}
        return form

    def _logarithm(self, statement: Statement, argument: Term) -> Form:
        value = argument.value if argument.scale > 0 else apply("neg", argument.value)
        unit = math.log(2) / 2**functions.LOGARITHM_FRACTION
        form = self._stored(statement, "log", functions.log2(value), unit, 31 * math.log(2))
        return form.plus(math.log(abs(argument.scale)) + 30 * math.log(2))

    def _power(self, statement: Statement, base: Term, power: float, peak: float) -> Form:
        if power in (2, 3, 4):
            square = self._product(base, base, peak ** (2 / power))
            return Form(
                (square if power == 2 else self._product(square, base if power == 3 else square, peak),)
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
            base: Expr = _element(tensor)
            power, root = -1.0, opened(base, self.source)
            if tensor in self.placement.chosen and isinstance(root, Apply) and root.op == "sqrt":
                base, power = root.operands[0], -0.5
            self._largest(tensor)
            least = self.seen.least.get(tensor, 1.0) if self.seen else 1.0
            peak, like = 1 / least if math.isfinite(least) else 1.0, Statement(tensor, (), base, label=label)
            (term,) = self._power(like, self._factor(base, tensor.name), power, peak).terms
            stored = self._emit(tensor, "reciprocal", term.value, label)
            self._reciprocals[tensor] = Fixed(stored.tensor, self.widths.lane, term.scale, peak)
        inverse = self._reciprocals[tensor]
        return Term.of(Load(inverse.tensor, divisor.subscripts), inverse)

    def _alike(
        self, statement: Statement, operands: tuple[Expr, ...], is_exponent: bool
    ) -> tuple[list[Expr], float]:
        """Values in one unit, and that unit."""
        forms = [self._form(operand) for operand in operands]
        unit = (
            EXPONENT_UNIT
            if is_exponent
            else (max(map(self.rounding.bound, forms)) or 1) / self.widths.wide_peak
        )
        return [self._inline(form, statement.out.name, unit, is_shared=is_exponent) for form in forms], unit

    def _choice(self, statement: Statement, condition: Expr, *branches: Expr) -> Form:
        test = opened(condition, self.source)
        if getattr(test, "op", "") == "isnan" and loads(condition)[0].tensor in self.placement.chosen:
            return self._form(branches[1])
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
        value = self._inline(form, stem, 2.0**-bits, 2 ** (bits - 1))
        if statement.out in self.placement.unscaled and all(
            (gain * 2**bits % 1 == 0).any() for gain in gains
        ):
            value = apply("sub", value, with_number("and_", with_number("rshift", value, bits), 1))
        return Form((Term(with_number("rshift", value, bits), 1.0, self.rounding.bound(form)),))

    def _whole(self, statement: Statement) -> Expr:
        """A comparison of real values, or a quantised model's cast of whole ones."""
        body = statement.body
        assert isinstance(body, Apply)
        if body.op == "isnan":
            return FALSE
        if body.op in COMPARISONS:
            return apply(
                body.op,
                *self._alike(statement, body.operands, self.placement.exponents.issuperset(statement.reads))[
                    0
                ],
            )
        value = self._inline(self._form(body.operands[0]), statement.out.name, 1.0, is_shared=True)
        limits = np.iinfo(body.dtype)
        return cast(with_number("min", with_number("max", value, limits.min), limits.max), body.dtype)

    # Between real numbers and integers

    def _narrow_bits(self, tensor: Tensor) -> int:
        """Twice the array's width costs little where only the SIMD unit reads it, more than once."""
        readers = self.source.consumers.get(tensor, [])
        is_shared = sum(element.tensor is tensor for reader in readers for element in reader.loads) > 1
        is_cheap = is_shared and not any(isinstance(reader.body, Reduce) for reader in readers)
        return self.widths.bits * (2 if tensor in self.widened or is_cheap else 1)

    def _read(self, tensor: Tensor) -> Fixed:
        """The version for the SIMD unit."""
        if tensor in self.placement.chosen and tensor not in self._pending:
            return self.versions[tensor][max(self.versions[tensor])]
        return self._version(
            tensor, self.widths.lane if tensor in self.placement.precise else self._narrow_bits(tensor)
        )

    def _version(self, tensor: Tensor, bits: int) -> Fixed:
        versions, lane = self.versions.setdefault(tensor, {}), self.widths.lane
        if bits in versions and not (versions[bits].zero and bits < lane and tensor in self.placement.signed):
            return versions[bits]
        if tensor not in self.placement.chosen:
            self._restore(tensor)
            versions[bits] = self._quantize(tensor, bits)
            return versions[bits]
        if tensor in self._pending and (bits == lane or tensor not in self.placement.precise):
            form = self._pending.pop(tensor)
        else:
            source = self._read(tensor)
            label = Label(tensor.name, Layer(_layer_name(self.source.producers[tensor]), "requantize"))
            form = Form((Term.of(_element(source.tensor), source),), labels=(label,))
        versions[bits] = self._widened(tensor, form) if bits == lane else self._narrowed(tensor, form, bits)
        return versions[bits]

    def _widened(self, tensor: Tensor, form: Form) -> Fixed:
        widths, term, label = self.widths, form.only_term, self._joined(tensor, form)
        if tensor in self.placement.exponents:
            value = self._inline(form, tensor.name, EXPONENT_UNIT, is_shared=True)
            if self._is_short(tensor):
                value = saturated(
                    with_number("rshift", value, functions.EXPONENT_FRACTION - _SHORT_FRACTION), 16
                )
                return Fixed(
                    self._emit(tensor, "int", value, label).tensor,
                    widths.lane,
                    _SHORT_UNIT,
                    _SHORT_UNIT * 2**15,
                )
            if getattr(self.source.producers[tensor].body, "op", "") == "add":
                value = with_number(
                    "max", value, -widths.term_limit / 2
                )  # a mask absorbs a score, as in floats
            peak = EXPONENT_UNIT * widths.wide_peak
            return Fixed(self._emit(tensor, "int", value, label).tensor, widths.lane, EXPONENT_UNIT, peak)
        bound = self.rounding.bound(form) or 1.0
        peak = self._largest(tensor) or bound
        is_known = tensor in self.placement.unscaled and not form.offset.indices
        if term and (is_known or (isinstance(term.factor, Const) and form.offset is ZERO and not term.zero)):
            scale = term.scale * self.rounding.table(term.factor).item()
            if scale > 0:  # its integers serve as they are
                stored = self._emit(tensor, "int", term.value, label)
                zero = term.zero - self.rounding.table(form.offset).item() / scale
                return Fixed(stored.tensor, widths.lane, scale, peak, zero)
        unit = max(peak / widths.wide_peak, bound / widths.term_limit)
        return Fixed(
            self._emit(tensor, "int", self._inline(form, tensor.name, unit), label).tensor,
            widths.lane,
            unit,
            peak,
        )

    def _is_short(self, scores: Tensor) -> bool:
        """Whether they only become a softmax's terms, and but for masks lie well within 16 bits."""
        readers = self.source.consumers[scores]
        gaps = [reader.out for reader in readers if self.placement.below_peak(_element(reader.out))]
        if (
            len(readers) != 2
            or len(gaps) != 1
            or not all(map(is_in_range, (*readers[0].loads, *readers[1].loads)))
        ):
            return False
        terms, peaks = (self.source.consumers[tensor] for tensor in (gaps[0], readers[0].out))
        is_for_array = len(terms) == len(peaks) == 1 and terms[0].out in self.placement.by_array
        extent = self.seen.unmasked.get(scores, math.inf) if self.seen else 0
        return is_for_array and extent <= _SHORT_UNIT * 2**14

    def _narrowed(self, tensor: Tensor, form: Form, bits: int, step: float = 0, peak: float = 0) -> Fixed:
        """A range that starts at 0 is moved down, so that saturation does the clamping."""
        widths = self.widths
        may_move = bits == widths.bits and not step and tensor not in self.placement.signed
        zero = -top_of(bits) - 1 if may_move and form.ceiling is not None else 0
        is_shared = not step and bits == widths.bits and tensor in self._steps
        if is_shared:
            step, peak = self._steps[tensor], form.terms[0].peak
        elif not step:
            self.needs_samples |= self.seen is None
            bound = self.rounding.bound(form) or 1.0
            peak = (
                self.seen.largest.get(tensor)
                if self.seen and tensor in self.placement.unscaled
                else self._largest(tensor)
            ) or min(bound, form.ceiling or bound)
            step = max(self._step(peak, bits, zero), bound * 2**widths.fraction / widths.term_limit)
        value = self.rounding.fixed(
            replace(form, bounds=()) if zero else form,
            tensor.name,
            step / 2**widths.fraction,
            peak_bits=bits - 1 + widths.fraction,
            base=(zero + 0.5) * 2**widths.fraction,
            is_shared=is_shared,
        )
        body = saturated(with_number("rshift", value, widths.fraction), bits)
        return Fixed(
            self._emit(tensor, "int", body, self._joined(tensor, form)).tensor, bits, step, peak, zero
        )

    def _step(self, peak: float, bits: int, zero: int = 0) -> float:
        if bits == self.widths.lane:
            return peak / self.widths.wide_peak
        return peak * (_DOUBLE_HEADROOM if bits > self.widths.bits else 1) / (top_of(bits) - zero)

    def _joined(self, tensor: Tensor, form: Form) -> Label:
        """One label for the statements in a form, whose layer names them all."""
        layers = list(dict.fromkeys(label.layer for label in form.labels if label.layer))
        label = form.labels[-1] if form.labels else self.source.producers[tensor].label
        if len(layers) < 2:
            return label
        return replace(label, layer=replace(layers[0], op_name="+".join(layer.op_name for layer in layers)))

    def _rounded_on_host(self, element: Load, step: float, top: float) -> Expr:
        real = np.promote_types(element.dtype, FLOAT32 if 1e-30 < step < 1e30 else FLOAT64)
        value = apply("round", apply("mul", cast(element, real), constant(1 / step, real)))
        return with_number("min", with_number("max", value, -top - 1), top)

    def _quantize(self, tensor: Tensor, bits: int, peak: float | None = None) -> Fixed:
        widths, producer = self.widths, self.source.producers.get(tensor)
        top = top_of(bits) if bits < widths.lane else 4 * widths.term_limit
        if tensor in self.placement.exponents:
            step, top = EXPONENT_UNIT, widths.term_limit
            peak, span = step * widths.wide_peak, (-math.inf, step * top)
        else:
            is_bounded = producer and getattr(uncast(producer.body), "op", "") in BOUNDED
            peak = peak or (1.0 if is_bounded else self._largest(tensor))
            step = self._step(peak or 1.0, bits)
            span = (-step * top, step * top) if peak else (0.0, 0.0)
        value = cast(self._rounded_on_host(_element(tensor), step, top), type_of(bits))
        fixed = Fixed(
            self._emit(tensor, "int", value, _conversion(tensor, "quantize")).tensor, bits, step, peak or 1.0
        )
        self.conversions[fixed.tensor] = Conversion(tensor, fixed, span)
        return fixed

    def _restore(self, tensor: Tensor) -> None:
        """Define a rewritten tensor's real value. If no integer statement reads it, it is kept wide."""
        if tensor not in self.placement.chosen or tensor in self.conversions or tensor.dtype.kind != "f":
            return
        readers = self.source.consumers.get(tensor, [])
        if tensor in self._pending and not any(reader.out in self.placement.chosen for reader in readers):
            self._version(tensor, self.widths.lane)
        source = self._read(tensor)
        real = np.promote_types(tensor.dtype, FLOAT32 if 1e-30 < source.scale < 1e30 else FLOAT64)
        value = cast(_element(source.tensor), real)
        if self.source.producers[tensor].write and source.tensor in self._split:
            value = self._joined_halves(self._split[source.tensor], real)
        value = apply("sub", value, constant(source.zero, real)) if source.zero else value
        body = cast(apply("mul", value, constant(source.scale, real)), tensor.dtype)
        self.statements.append(
            Statement(tensor, box(tensor.shape), body, label=_conversion(tensor, "dequantize"))
        )
        self.conversions[tensor] = Conversion(tensor, source)


def _element(tensor: Tensor) -> Load:
    return load(tensor, box(tensor.shape))


def _clamps(expr: Expr) -> bool:
    return getattr(uncast(expr), "op", "") in ("max", "min", "abs")


def _layer_name(statement: Statement) -> str:
    return statement.label.layer.name if statement.label.layer else statement.label.name or statement.out.name


def _conversion(tensor: Tensor, kind: str) -> Label:
    return Label(tensor.name, Layer(tensor.name, kind))
