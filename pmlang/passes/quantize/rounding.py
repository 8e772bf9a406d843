"""Turning one Form into fixed-point arithmetic, and finding that arithmetic's numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pmlang.ir import Expr, Index, Load, Program, Statement, Tensor
from pmlang.ir.build import apply, cast, constant, load
from pmlang.ir.dtypes import INT64, Array, DType
from pmlang.ir.program import Label
from pmlang.ir.traverse import in_order
from pmlang.passes.quantize.forms import Calibration, Form, Term, Widths
from pmlang.passes.quantize.operands import Names


class Parameters:
    """The weights of the integer program, and how their values will be found."""

    def __init__(self, program: Program) -> None:
        self.names = Names(program)
        self.tensors: list[Tensor] = []
        self.probes: list[Statement] = []  # tables of static real values
        self.watched: list[Tensor] = []  # the tensors whose ranges matter
        self.recipes: list[Callable[[Calibration], None]] = []

    def declare(self, stem: str, indices: Iterable[Index], dtype: DType) -> Load:
        axes = list(indices)
        self.tensors.append(self.names.tensor(stem, (index.extent for index in axes), dtype))
        return load(self.tensors[-1], axes)

    def probe(self, stem: str, expr: Expr, indices: Iterable[Index]) -> Tensor:
        self.probes.append(self.names.tabulate(stem, expr, list(indices), Label())[0])
        return self.probes[-1].out


@dataclass
class _Scaled:
    term: Term
    axes: list[Index]
    factor: Tensor
    multiplier: Tensor
    bias: Tensor | None


class FixedSum:
    """The terms and the offset of a form, in units of 2 ** -fraction of the result's step."""

    def __init__(self, form: Form, stem: str, rank: int, widths: Widths, parameters: Parameters) -> None:
        self.rank, self.widths, self.parts = rank, widths, []
        products = []
        for term in form.terms:
            axes = list(term.weights.axes) if term.weights else in_order(term.factor.indices)
            value, bias = cast(term.value, widths.accumulator), None
            if term.weights:
                bias = parameters.declare(f"{stem}.bias", axes, widths.accumulator)
                value = apply("add", value, bias)
            multiplier = parameters.declare(f"{stem}.multiplier", axes, widths.accumulator)
            product = apply("mul", cast(value, INT64), cast(multiplier, INT64))
            shifted = apply("rshift", product, constant(widths.product_shift, INT64))
            products.append(cast(shifted, widths.accumulator))
            factor = parameters.probe(f"{stem}.factor", term.factor, axes)
            self.parts.append(_Scaled(term, axes, factor, multiplier.tensor, bias.tensor if bias else None))
        spread = form.offset.indices.union(*(term.factor.indices for term in form.terms if not term.weights))
        # A bias can carry the offset, which saves an addition.
        self.carrier = next((part for part in self.parts if part.bias and spread <= set(part.axes)), None)
        self.axes = self.carrier.axes if self.carrier else in_order(spread)
        self.real_offset = parameters.probe(f"{stem}.shift", form.offset, self.axes)
        self.offset = (
            None if self.carrier else parameters.declare(f"{stem}.offset", self.axes, widths.accumulator)
        )
        self.expr = reduce(lambda a, b: apply("add", a, b), products + ([self.offset] if self.offset else []))

    def _spread(self, values: Array, axes: list[Index]) -> Array:
        extents = {index.number: index.extent for index in axes}
        return values.reshape([extents.get(number, 1) for number in range(self.rank)])

    def least_step(self, known: Calibration) -> float:
        """The finest step at which the multipliers and the offset still fit."""
        widths = self.widths
        needs = [np.abs(known.tables[self.real_offset]).max()] if self.parts else [0.0]
        for part in self.parts:
            if not part.term.weights:
                reach = np.abs(known.tables[part.factor]).max() * known.scale_of(part.term)
                needs.append(reach * 2**widths.product_shift / 4)
        return float(max(needs)) * 2**widths.fraction / widths.headroom

    def calibrate(self, known: Calibration, step: float, base: float) -> None:
        """Find the numbers for a result of real / step * 2 ** fraction + base."""
        widths = self.widths
        unit, shift = 2**widths.fraction / step, 2.0**widths.product_shift
        offset = self._spread(known.tables[self.real_offset], self.axes) * unit + base
        for part in self.parts:
            if not part.term.weights:
                multiplier = np.rint(known.tables[part.factor] * known.scale_of(part.term) * unit * shift)
                known.define(part.multiplier, multiplier)
                offset = offset - self._spread(multiplier, part.axes) * part.term.zero / shift
        for part in self.parts:
            if part.term.weights:
                carried = offset.reshape(part.factor.shape) if part is self.carrier else np.zeros(())
                self._round_weights(part, known, unit * shift, carried * shift)
        if self.offset:
            known.define(self.offset.tensor, np.clip(offset, -2 * widths.headroom, 2 * widths.headroom))

    def _round_weights(self, part: _Scaled, known: Calibration, unit: float, offset: Array) -> None:
        """Choose a whole multiplier first and the weights' scale to suit it, so that it is exact."""
        weights, widths = part.term.weights, self.widths
        assert weights and part.bias
        real = known.tables[weights.real].reshape(*part.factor.shape, -1)
        gain = known.tables[part.factor] * known.scale_of(part.term) * unit
        needed = np.maximum(
            np.abs(real).max(-1) * np.abs(gain) / widths.top, np.abs(offset) / widths.headroom
        )
        multiplier = np.clip(np.ceil(needed), 1, 4 * widths.headroom - 1)
        scaled = real * np.asarray(gain / multiplier, np.promote_types(real.dtype, np.float32))[..., None]
        known.define(weights.rounded, np.clip(scaled, -widths.top, widths.top))
        totals = known.parameters[weights.rounded.name].reshape(real.shape).sum(-1)
        known.define(part.multiplier, multiplier)
        known.define(part.bias, offset / multiplier - part.term.zero * totals)
