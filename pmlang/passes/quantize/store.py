"""The integer tensors that stand for real ones: one for each width that a reader needs, made on demand."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pmlang.errors import FeedError
from pmlang.ir import (
    Affine,
    Apply,
    Const,
    Expr,
    Index,
    Label,
    Layer,
    Load,
    Reduce,
    Statement,
    Tensor,
    affine,
    box,
)
from pmlang.ir.build import apply, cast, constant, load, where
from pmlang.ir.dtypes import FLOAT32, FLOAT64, is_float
from pmlang.ir.guards import is_in_range
from pmlang.ir.padding import chosen_if, uncast, viewed
from pmlang.ir.ranges import Ranges
from pmlang.passes.quantize.calibration import Observations
from pmlang.passes.quantize.fixed_point import (
    EXPONENT_FRACTION,
    EXPONENT_UNIT,
    ONE,
    ZERO,
    Fixed,
    Form,
    Rounding,
    Term,
    saturated,
    top_of,
    type_of,
    with_number,
)
from pmlang.passes.quantize.loops import Entry
from pmlang.passes.quantize.operands import element_of, has_one_use, is_aligned
from pmlang.passes.quantize.placement import BOUNDED, Placement

_DOUBLE_HEADROOM = 1.25  # of a tensor of twice the array's width, over its largest value in the samples
# Attention's scores are stored in 16 bits, which reach 88, if they stay within half of that.
SHORT_FRACTION = 8
SHORT_UNIT = EXPONENT_UNIT * 2 ** (EXPONENT_FRACTION - SHORT_FRACTION)


class Conversion(NamedTuple):
    """The host makes one of `real` and `fixed` from the other. Real values outside `span` saturate."""

    real: Tensor
    fixed: Fixed
    span: tuple[float, float] = (-math.inf, math.inf)


class Store:
    """Without observations the numbers are stand-ins, and `needs_samples` says whether any was used."""

    def __init__(
        self, placement: Placement, rounding: Rounding, seen: Observations | None, widened: Collection[Tensor]
    ) -> None:
        self.placement, self.rounding, self.seen, self.widened = placement, rounding, seen, widened
        self.source, self.static, self.widths = placement.program, placement.static, rounding.widths
        self.needs_samples = False
        self.statements: list[Statement] = []
        self.pending: dict[Tensor, Form] = {}  # not rounded yet, since a reader may extend them
        self.versions: dict[Tensor, dict[int, Fixed]] = {}  # by their bits
        self.conversions: dict[Tensor, Conversion] = {}  # by the tensor that the host makes
        self.split: dict[Tensor, Tensor] = {}  # double-width tensors, as their high and their low halves
        self.steps: dict[Tensor, float] = {}  # of narrow versions, where they are already decided
        self.by_channel: dict[Tensor, Fixed] = {}  # for the array alone, with a scale for each channel
        self.carried: dict[Tensor, Fixed] = {}  # how a loop's next trip will read them
        self._ranges = Ranges(self.source.statements if placement.is_quantized else ())

    def emit(self, like: Tensor, note: str, body: Expr, label: Label) -> Load:
        if isinstance(body, Load) and body.tensor.shape == like.shape and body is element_of(body.tensor):
            return body
        out = self.rounding.names.tensor(f"{like.name}.{note}", like.shape, body.dtype)
        self.statements.append(Statement(out, box(like.shape), body, label=label))
        return element_of(out)

    def largest(self, tensor: Tensor) -> float | None:
        """A tensor's largest magnitude in the samples, unless that says nothing."""
        if tensor in self.placement.unscaled:
            return None
        if self.seen is None:
            self.needs_samples = True
            return 1.0
        if not math.isfinite(largest := self.seen.largest.get(tensor, 0)):
            raise FeedError(f"'{tensor.name}' is infinite or NaN on a sample, so no scale fits it")
        return largest or None

    def inline(self, form: Form, stem: str, unit: float, base: float = 0, is_shared: bool = False) -> Expr:
        """A form at about the lanes' width."""
        peak_bits = self.widths.lane - (6 if not is_shared else 14)
        return self.rounding.fixed(form, stem, unit, peak_bits=peak_bits, base=base, is_shared=is_shared)

    def form(self, expr: Expr) -> Form:
        match expr := uncast(expr):
            case _ if self.static.covers(expr):
                return Form(offset=cast(expr, FLOAT64))
            case Load(tensor) if tensor in self.pending and self._is_taken(expr):
                return self.pending.pop(tensor)
            case _ if (view := viewed(expr)) and not any(padding.fill.value for padding in view.paddings):
                return Form((Term.of(*self.integer_view(expr)),))
            case Apply("cast", (whole,)):
                return Form((Term(whole, 1.0, max(map(abs, self._ranges.of(whole)))),))
            case Apply("mul" | "truediv" as op, operands):
                data, factor = sorted(operands, key=self.static.covers)
                return self.form(data).map(lambda part: apply(op, part, cast(factor, FLOAT64)))
            case Apply("where", (condition, chosen, other)):
                first = self.form(chosen).only_if(condition, True)
                return first + self.form(other).only_if(condition, False)
        assert isinstance(expr, Apply)
        forms = [self.form(operand) for operand in expr.operands]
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
        return not others and not isinstance(reader.body, Reduce) and is_aligned(element, reader)

    def integer_view(self, expr: Expr) -> tuple[Expr, Fixed]:
        view = viewed(expr)
        assert view is not None
        source = self.read(view.element.tensor)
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

    def narrow_bits(self, tensor: Tensor) -> int:
        """Twice the array's width costs little where only the SIMD unit reads it, more than once."""
        readers = self.source.consumers.get(tensor, [])
        is_shared = sum(element.tensor is tensor for reader in readers for element in reader.loads) > 1
        is_cheap = is_shared and not any(isinstance(reader.body, Reduce) for reader in readers)
        return self.widths.bits * (2 if tensor in self.widened or is_cheap else 1)

    def simd_bits(self, tensor: Tensor) -> int:
        return self.widths.lane if tensor in self.placement.precise else self.narrow_bits(tensor)

    def read(self, tensor: Tensor) -> Fixed:
        """The version for the SIMD unit."""
        if tensor in self.placement.chosen and tensor not in self.pending:
            return self.versions[tensor][max(self.versions[tensor])]
        return self.version(tensor, self.simd_bits(tensor))

    def version(self, tensor: Tensor, bits: int) -> Fixed:
        versions, lane = self.versions.setdefault(tensor, {}), self.widths.lane
        if bits in versions and not (versions[bits].zero and bits < lane and tensor in self.placement.signed):
            return versions[bits]
        if tensor not in self.placement.chosen:
            self.restore(tensor)
            versions[bits] = self.quantize(tensor, bits)
            return versions[bits]
        if tensor in self.pending and (bits == lane or tensor not in self.placement.precise):
            form = self.pending.pop(tensor)
        else:
            label = Label(tensor.name, Layer(_layer_name(self.source.producers[tensor]), "requantize"))
            form = Form((self.read(tensor).term,), labels=(label,))
        if (carried := self.carried.get(tensor)) and carried.bits == bits:
            versions[bits] = self._in_steps(tensor, form, bits, carried.peak)
        elif bits == lane:
            versions[bits] = self._widened(tensor, form)
        else:
            versions[bits] = self.narrowed(tensor, form, bits)
        return versions[bits]

    def balanced(self, tensor: Tensor) -> Fixed:
        """Narrow, with small channels scaled up. The weights that they meet are scaled down as much."""
        if tensor not in self.by_channel:
            assert self.seen and self.rounding.statics
            values, source = self.seen.channel_gains(tensor), self.version(tensor, self.widths.lane)
            gains = self.rounding.names.tensor(f"{tensor.name}.gains", values.shape, FLOAT64)
            self.rounding.statics.define(gains, values)
            factor = apply("truediv", ONE, broadcast(gains, box(tensor.shape)))
            form = Form((replace(source.term, factor=factor),))
            step = self._step(peak := self.seen.largest[tensor], self.widths.bits)
            narrow = self.narrowed(tensor, form, self.widths.bits, step, peak)
            self.by_channel[tensor] = replace(narrow, gains=gains)
        return self.by_channel[tensor]

    def held(self, tensor: Tensor, bits: int, peak: float) -> Fixed:
        """A version for a cache or a carried array, whose scale follows from `peak` alone."""
        if tensor not in self.placement.chosen:
            return self.quantize(tensor, bits, peak)
        if tensor in self.pending and has_one_use(tensor, self.source):
            return self._in_steps(tensor, self.pending.pop(tensor), bits, peak)
        is_carried = tensor in self.carried and self.carried[tensor].bits == bits
        is_entry = isinstance(self.source.producers[tensor].write, Entry)  # which a layer must copy
        source = self.version(tensor, bits) if is_carried else self.read(tensor)
        if (source.bits, source.scale, source.zero) == (bits, self._step(peak, bits), 0) and not is_entry:
            return source
        return self._in_steps(tensor, Form((source.term,)), bits, peak)

    def _in_steps(self, tensor: Tensor, form: Form, bits: int, peak: float) -> Fixed:
        step = self._step(peak, bits)
        if bits < self.widths.lane:
            return self.narrowed(tensor, form, bits, step, peak)
        return Fixed(self._stored(tensor, form, self.inline(form, tensor.name, step)), bits, step, peak)

    def _stored(self, tensor: Tensor, form: Form, value: Expr) -> Tensor:
        """Integers for a tensor, under one label for the statements in its form."""
        layers = list(dict.fromkeys(label.layer for label in form.labels if label.layer))
        label = form.labels[-1] if form.labels else self.source.producers[tensor].label
        if len(layers) > 1:
            joined = "+".join(layer.op_name for layer in layers)
            label = replace(label, layer=replace(layers[0], op_name=joined))
        return self.emit(tensor, "int", value, label).tensor

    def _widened(self, tensor: Tensor, form: Form) -> Fixed:
        widths, term = self.widths, form.only_term
        if tensor in self.placement.exponents:
            value = self.inline(form, tensor.name, EXPONENT_UNIT, is_shared=True)
            if self._is_short(tensor):
                value = saturated(with_number("rshift", value, EXPONENT_FRACTION - SHORT_FRACTION), 16)
                return Fixed(self._stored(tensor, form, value), widths.lane, SHORT_UNIT, SHORT_UNIT * 2**15)
            if getattr(self.source.producers[tensor].body, "op", "") == "add":
                # A mask absorbs a score, as in floats.
                value = with_number("max", value, -widths.term_limit / 2)
            peak = EXPONENT_UNIT * widths.wide_peak
            return Fixed(self._stored(tensor, form, value), widths.lane, EXPONENT_UNIT, peak)
        bound = self.rounding.bound(form) or 1.0
        peak = self.largest(tensor) or bound
        is_known = tensor in self.placement.unscaled and not form.offset.indices
        if term and (is_known or (isinstance(term.factor, Const) and form.offset is ZERO and not term.zero)):
            scale = term.scale * self.rounding.table(term.factor).item()
            if scale > 0:  # its integers serve as they are
                zero = term.zero - self.rounding.table(form.offset).item() / scale
                return Fixed(self._stored(tensor, form, term.value), widths.lane, scale, peak, zero)
        unit = max(peak / widths.wide_peak, bound / widths.term_limit)
        value = self.inline(form, tensor.name, unit)
        return Fixed(self._stored(tensor, form, value), widths.lane, unit, peak)

    def _is_short(self, scores: Tensor) -> bool:
        """Whether they only become a softmax's terms, and but for masks lie well within 16 bits."""
        readers = self.source.consumers[scores]
        gaps = [reader.out for reader in readers if self.placement.below_peak(element_of(reader.out))]
        is_unguarded = all(is_in_range(element) for reader in readers for element in reader.loads)
        if len(readers) != 2 or len(gaps) != 1 or not is_unguarded:
            return False
        terms, peaks = (self.source.consumers[tensor] for tensor in (gaps[0], readers[0].out))
        is_for_array = len(terms) == len(peaks) == 1 and terms[0].out in self.placement.by_array
        extent = self.seen.unmasked.get(scores, math.inf) if self.seen else 0
        return is_for_array and extent <= SHORT_UNIT * 2**14

    def narrowed(self, tensor: Tensor, form: Form, bits: int, step: float = 0, peak: float = 0) -> Fixed:
        """A range that starts at 0 is moved down, so that saturation does the clamping."""
        widths = self.widths
        may_move = bits == widths.bits and not step and tensor not in self.placement.signed
        zero = -top_of(bits) - 1 if may_move and form.ceiling is not None else 0
        is_shared = not step and bits == widths.bits and tensor in self.steps
        if is_shared:
            step, peak = self.steps[tensor], form.terms[0].peak
        elif not step:
            self.needs_samples |= self.seen is None
            bound = self.rounding.bound(form) or 1.0
            seen = self.seen if tensor in self.placement.unscaled else None
            largest = seen.largest.get(tensor) if seen else self.largest(tensor)
            peak = largest or min(bound, form.ceiling or bound)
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
        return Fixed(self._stored(tensor, form, body), bits, step, peak, zero)

    def _step(self, peak: float, bits: int, zero: int = 0) -> float:
        if bits == self.widths.lane:
            return peak / self.widths.wide_peak
        return peak * (_DOUBLE_HEADROOM if bits > self.widths.bits else 1) / (top_of(bits) - zero)

    def halves(self, real: Tensor, source: Fixed) -> Tensor:
        """A tensor whose first axis has `high` and `low`, where source = high * 2 ** bits + low."""
        if source.tensor not in self.split:
            bits, axes = self.widths.bits, box((2, *real.shape))
            out = self.rounding.names.tensor(f"{real.name}.halves", (2, *real.shape), type_of(bits))
            if real in self.placement.chosen:
                label = Label(real.name, Layer(_layer_name(self.source.producers[real]), "split"))
                value = cast(load(source.tensor, axes[1:]), self.widths.accumulator)
                raised = with_number("min", with_number("add", value, 2 ** (bits - 1)), top_of(2 * bits))
                high = with_number("rshift", raised, bits)
                low = with_number("sub", with_number("and_", raised, 2**bits - 1), 2 ** (bits - 1))
            else:
                label, top = _conversion(real, "quantize"), top_of(2 * bits) - 2 ** (bits - 1)
                value = self._rounded_on_host(load(real, axes[1:]), source.scale, top)
                shifted = apply("mul", value, constant(2.0**-bits, value.dtype))
                high = apply("floor", apply("add", shifted, constant(0.5, value.dtype)))
                low = apply("sub", value, with_number("mul", high, 2**bits))
                whole = self.conversions[source.tensor]
                self.conversions[out] = whole._replace(fixed=replace(source, tensor=out))
            half = where(apply("lt", affine(axes[0]), affine(1)), high, low)
            self.statements.append(Statement(out, axes, saturated(half, bits), label=label))
            self.split[source.tensor] = out
        return self.split[source.tensor]

    def joined_halves(self, halves: Tensor, dtype: np.dtype) -> Expr:
        high, low = (cast(load(halves, (half, *box(halves.shape[1:]))), dtype) for half in (0, 1))
        return apply("add", with_number("mul", high, 2**self.widths.bits), low)

    def _rounded_on_host(self, element: Load, step: float, top: float) -> Expr:
        real = _scaling_type(element.dtype, step)
        value = apply("round", apply("mul", cast(element, real), constant(1 / step, real)))
        return with_number("min", with_number("max", value, -top - 1), top)

    def quantize(self, tensor: Tensor, bits: int, peak: float | None = None) -> Fixed:
        widths, producer = self.widths, self.source.producers.get(tensor)
        top = top_of(bits) if bits < widths.lane else 4 * widths.term_limit
        if tensor in self.placement.exponents:
            step, top = EXPONENT_UNIT, widths.term_limit
            peak, span = step * widths.wide_peak, (-math.inf, step * top)
        else:
            is_bounded = producer and getattr(uncast(producer.body), "op", "") in BOUNDED
            peak = peak or (1.0 if is_bounded else self.largest(tensor))
            step = self._step(peak or 1.0, bits)
            span = (-step * top, step * top) if peak else (0.0, 0.0)
        value = cast(self._rounded_on_host(element_of(tensor), step, top), type_of(bits))
        stored = self.emit(tensor, "int", value, _conversion(tensor, "quantize"))
        fixed = Fixed(stored.tensor, bits, step, peak or 1.0)
        self.conversions[fixed.tensor] = Conversion(tensor, fixed, span)
        return fixed

    def restore(self, tensor: Tensor) -> None:
        """Define a rewritten tensor's real value. If no integer statement reads it, it is kept wide."""
        if tensor not in self.placement.chosen or tensor in self.conversions or not is_float(tensor.dtype):
            return
        readers = self.source.consumers.get(tensor, [])
        if tensor in self.pending and not any(reader.out in self.placement.chosen for reader in readers):
            self.version(tensor, self.widths.lane)
        source = self.read(tensor)
        real = _scaling_type(tensor.dtype, source.scale)
        value = cast(element_of(source.tensor), real)
        if self.source.producers[tensor].write and source.tensor in self.split:
            value = self.joined_halves(self.split[source.tensor], real)
        value = apply("sub", value, constant(source.zero, real)) if source.zero else value
        body = cast(apply("mul", value, constant(source.scale, real)), tensor.dtype)
        label = _conversion(tensor, "dequantize")
        self.statements.append(Statement(tensor, box(tensor.shape), body, label=label))
        self.conversions[tensor] = Conversion(tensor, source)


def broadcast(table: Tensor, subscripts: Sequence[Affine | Index]) -> Load:
    return load(table, [position if size > 1 else 0 for position, size in zip(subscripts, table.shape)])


def _scaling_type(dtype: np.dtype, step: float) -> np.dtype:
    """A float that holds both the values and their step."""
    return np.promote_types(dtype, FLOAT32 if 1e-30 < step < 1e30 else FLOAT64)


def _layer_name(statement: Statement) -> str:
    return statement.label.layer.name if statement.label.layer else statement.label.name or statement.out.name


def _conversion(tensor: Tensor, kind: str) -> Label:
    return Label(tensor.name, Layer(tensor.name, kind))
