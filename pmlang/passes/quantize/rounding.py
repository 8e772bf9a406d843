"""Turning a Form into fixed-point arithmetic, and finding that arithmetic's numbers."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from pmlang.errors import FeedError, MissingValueError
from pmlang.ir import Const, Expr, Index, Load, Program, Tensor
from pmlang.ir.build import apply, cast, constant, load
from pmlang.ir.dtypes import FLOAT64, Array, DType
from pmlang.ir.traverse import in_order, loads
from pmlang.passes.quantize.calibration import StaticValues
from pmlang.passes.quantize.forms import ZERO, Form, Term, Widths, top_of, type_of
from pmlang.passes.quantize.functions import shifted_product, with_number
from pmlang.passes.quantize.operands import Names


class Rounding:
    """Makes the integer program's weights. Without `statics` they get no values."""

    def __init__(self, program: Program, widths: Widths, statics: StaticValues | None) -> None:
        self.widths, self.statics, self.names = widths, statics, Names(program)
        self.tensors: list[Tensor] = []
        self.values: dict[str, Array] = {}
        self._shared: dict[Hashable, tuple[Load, Load]] = {}
        self.missing: MissingValueError | None = None  # why some numbers are only stand-ins

    def declare(self, stem: str, indices: Iterable[Index], dtype: DType) -> Load:
        axes = list(indices)
        self.tensors.append(self.names.tensor(stem, (index.extent for index in axes), dtype))
        return load(self.tensors[-1], axes)

    def _define(self, tensor: Tensor, values: Array) -> None:
        if self.statics:
            limits = np.iinfo(tensor.dtype)
            rounded = np.clip(np.rint(values), limits.min, limits.max)
            self.values[tensor.name] = rounded.astype(tensor.dtype).reshape(tensor.shape)

    def table(self, expr: Expr, indices: Sequence[Index] = (), may_be_infinite: bool = False) -> Array:
        """A static expression's values, with an axis for each index. Stand-ins have axes of length 1."""
        if isinstance(expr, Const) or not self.statics:
            return np.full([1] * len(indices), expr.value if isinstance(expr, Const) else 1.0)
        try:
            values = self.statics.table(expr, indices)
        except MissingValueError as error:
            self.statics, self.missing = None, error
            return self.table(expr, indices)
        if (np.isnan(values) if may_be_infinite else ~np.isfinite(values)).any():
            name = next((element.tensor.name for element in loads(expr)), "a constant")
            raise FeedError(f"the weights behind '{name}' are infinite or NaN, so no scale fits them")
        return values

    def bound(self, form: Form) -> float:
        """The largest magnitude that a form and its partial sums are expected to reach."""

        def largest(expr: Expr) -> float:
            return float(np.abs(self.table(expr, in_order(expr.indices))).max())

        own = sum(largest(term.factor) * term.peak for term in form.terms) + largest(form.offset)
        return max([own, *(self.bound(bound) for _, bound in form.bounds if bound.terms)])

    def shared_weights(
        self, stem: str, real: Expr, axes: tuple[Index, ...], over: tuple[Index, ...]
    ) -> tuple[Load, Load]:
        """Weights that are rounded once for all their uses, and their scale for each of `axes`."""
        if (real, axes, over) not in self._shared:
            rounded = self.declare(f"{stem}.weights", axes + over, type_of(8))
            scales = self.names.tensor(f"{stem}.scales", (index.extent for index in axes), FLOAT64)
            values = self.table(real, axes + over)
            if self.statics:
                values = np.broadcast_to(values, rounded.tensor.shape).reshape(*scales.shape, -1)
                steps = np.abs(values).max(-1).astype(np.float64) / top_of(self.widths.bits)
                self._define(rounded.tensor, values / np.where(steps, steps, 1)[..., None])
                self.statics.define(scales, np.asarray(steps))
            self._shared[real, axes, over] = rounded, load(scales, axes)
        return self._shared[real, axes, over]

    def _numbers(self, stem: str, values: Array, indices: Sequence[Index]) -> Expr:
        """One number is an immediate, and several are a table."""
        if not indices:
            return constant(round(values.item()), self.widths.accumulator)
        table = self.declare(stem, indices, self.widths.accumulator)
        self._define(table.tensor, np.broadcast_to(values, table.tensor.shape))
        return table

    def fixed(
        self, form: Form, stem: str, unit: float, *, peak_bits: int, base: float = 0, is_shared: bool = False
    ) -> Expr:
        """real / unit + base, which is expected to take `peak_bits` bits.

        With `is_shared` the unit wasn't calibrated for this form, so a term that has it needs no multiplier.
        """
        value = self._sum(form, stem, unit, peak_bits, base, is_shared)
        for op, bound in form.bounds:
            value = apply(op, value, self._sum(bound, stem, unit, peak_bits, base, is_shared))
        return value

    def _sum(self, form: Form, stem: str, unit: float, peak_bits: int, base: float, is_shared: bool) -> Expr:
        plain = [term for term in form.terms if not term.weights]
        spread = form.offset.indices.union(*(term.factor.indices for term in plain if term.zero))
        # The array's bias can carry the offset, which saves an addition.
        carrier = next(
            (term for term in form.terms if term.weights and spread <= set(term.weights.axes)), None
        )
        axes = list(carrier.weights.axes) if carrier and carrier.weights else in_order(spread)
        offset = self.table(form.offset, axes, may_be_infinite=True).astype(np.float64) / unit + base
        for term in plain:
            if term.zero:
                offset = offset - self.table(term.factor, axes) * (term.scale * term.zero / unit)
        limit = self.widths.term_limit if form.terms else self.widths.term_limit / 2
        offset = np.clip(offset, -limit, limit) if is_shared else np.clip(offset, -4 * limit, 4 * limit)
        has_offset = form.offset is not ZERO or base or any(term.zero for term in plain)
        parts: list[tuple[bool, Expr]] = []  # whether each is subtracted
        for term in form.terms:
            if term.weights:
                carried = offset if term is carrier and has_offset else np.zeros(()) if term.zero else None
                parts.append((False, self._with_weights(term, stem, unit, peak_bits, carried)))
            elif is_shared and term.scale == unit and getattr(term.factor, "value", 0) in (1, -1):
                parts.append((self.table(term.factor).item() < 0, cast(term.value, self.widths.accumulator)))
            else:
                parts.append((False, self._scaled(term, stem, unit)))
        if is_shared and not carrier and form.offset.indices and not any(term.zero for term in plain):
            parts.append((False, self._mask(form.offset, unit, base, limit)))
        elif not carrier and (has_offset or all(is_subtracted for is_subtracted, _ in parts)):
            parts.append((False, self._numbers(f"{stem}.offset", offset, axes)))
        # What is broadcast is added up first, on fewer rows.
        (_, value), *others = sorted(
            parts, key=lambda part: (part[0], len(part[1].indices)) if len(parts) > 2 else part[:1]
        )
        for is_subtracted, part in others:
            value = apply("sub" if is_subtracted else "add", value, part)
        return value

    def _mask(self, offset: Expr, unit: float, base: float, limit: float) -> Expr:
        """No calibration enters it, so it stays a formula of the graph's own table, which can then be fed."""
        steps = with_number(
            "add", apply("round", apply("mul", offset, constant(1 / unit, offset.dtype))), base
        )
        return cast(with_number("min", with_number("max", steps, -limit), limit), self.widths.accumulator)

    def _scaled(self, term: Term, stem: str, unit: float) -> Expr:
        axes, lane = in_order(term.factor.indices), self.widths.lane
        gain = self.table(term.factor, axes) * (term.scale / unit)
        shift = min(max(lane - 2 - math.frexp(np.abs(gain).max())[1], 0), 2 * lane - 2)
        numbers = np.clip(gain * 2.0**shift, -top_of(lane), top_of(lane))
        multiplier = self._numbers(f"{stem}.multiplier", numbers, axes)
        return shifted_product(cast(term.value, self.widths.accumulator), multiplier, shift)

    def _with_weights(self, term: Term, stem: str, unit: float, peak_bits: int, offset: Array | None) -> Expr:
        """(sums + bias) * multiplier. The multiplier is chosen first and the weights' scale to suit it."""
        weights, widths = term.weights, self.widths
        assert weights
        value = cast(term.value, widths.accumulator)
        bias = None if offset is None else self.declare(f"{stem}.bias", weights.axes, widths.accumulator)
        offset = np.zeros(()) if offset is None else offset
        multiplier = self.declare(f"{stem}.multiplier", weights.axes, widths.accumulator)
        shift = max(widths.lane - 1 - peak_bits, widths.bits + 1)
        gain = self.table(term.factor, weights.axes) * (term.scale / unit)
        real = self.table(weights.real, weights.axes + weights.over)
        if self.statics:
            real = np.broadcast_to(real, weights.rounded.shape).reshape(*multiplier.tensor.shape, -1)
            top = top_of(widths.bits)
            needed = np.maximum(real.max(-1), -real.min(-1)) * np.abs(gain) / top
            needed = np.maximum(needed, np.abs(offset) / widths.term_limit)
            shift = max(min(shift, widths.lane - 1 - math.frexp(needed.max())[1]), 0)
            whole = np.clip(np.ceil(needed * 2.0**shift), 1, top_of(widths.lane))
            steps = np.asarray(gain * 2.0**shift / whole, np.promote_types(real.dtype, np.float32))
            self._define(weights.rounded, np.clip(real * steps[..., None], -top, top))
            self._define(multiplier.tensor, whole)
            totals = self.values[weights.rounded.name].reshape(real.shape).sum(-1) if term.zero else 0
            if bias:
                self._define(bias.tensor, offset * 2.0**shift / whole - term.zero * totals)
        return shifted_product(apply("add", value, bias) if bias else value, multiplier, shift)
