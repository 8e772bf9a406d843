"""Measuring an integer program against the real one, and widening it until it is good enough."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from pmlang.errors import AccuracyError, FeedError, MissingValueError, PmlangError, advice
from pmlang.ir import Program, Role, Tensor
from pmlang.ir.dtypes import Array, is_float
from pmlang.passes.quantize.calibration import MASKED, Arrays, Observations, StaticValues, sketch, traced
from pmlang.passes.quantize.forms import Widths, top_of
from pmlang.passes.quantize.loops import results_of
from pmlang.passes.quantize.placement import Placement, function_of
from pmlang.passes.quantize.rewriting import Rewriting
from pmlang.passes.quantize.rounding import Rounding
from pmlang.passes.quantize.store import Conversion, Store

# Errors are relative: the norm of the difference over the norm of the real values.
TOLERANCE = 0.25  # a cosine of 0.97
_WORTH_WIDENING, _GOOD_ENOUGH = 0.15, 0.04
# Each round widens the tensors whose rounding noise is at least this share of their mean magnitude.
_NOISE_LEVELS = (0.2, 0.06, 0.02, 0.0)
_MIN_GAIN = 0.9  # a round must leave at most this share of the error, or it isn't worth its cycles


@dataclass
class Quantized:
    """An integer program. Its errors are against the real one, on the samples."""

    program: Program
    conversions: dict[Tensor, Conversion]
    widened: frozenset[Tensor]
    _weights: dict[str, Array]
    _lack: PmlangError | None  # why it has no values
    errors: dict[str, float] = field(default_factory=dict)  # of the outputs
    tensor_errors: dict[Tensor, float] = field(default_factory=dict)  # of the integer tensors

    @property
    def has_values(self) -> bool:
        return self._lack is None

    @property
    def weights(self) -> dict[str, Array]:
        if self._lack:
            raise self._lack
        return self._weights

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)


class _Distance:
    def __init__(self) -> None:
        self.off = self.size = 0.0

    def add(self, got: Array, real: Array) -> None:
        known = np.isfinite(real)
        real = real[known].astype(np.float64)
        self.off += float(np.square(got[known] - real).sum())
        self.size += float(np.square(real).sum())

    @property
    def relative(self) -> float:
        ratio = math.sqrt(self.off / self.size) if self.size else math.inf if self.off else 0.0
        return math.inf if math.isnan(ratio) else ratio


class Quantizer:
    def __init__(self, program: Program, bits: int, weights: Arrays, seen: Observations | None) -> None:
        self.source, self.widths, self.weights, self.seen = program, Widths(bits), weights, seen
        self.statics, self.results = StaticValues(program, weights), results_of(program)

    def _placement(self, on_host: Collection[Tensor] = ()) -> Placement:
        return Placement(self.source, self.widths.lane == 32, on_host)

    def best(self, tolerance: float) -> Quantized:
        placement = self._placement()
        if on_host := self._not_finite(placement):
            placement = self._placement(on_host)
        best, store, real_errors = self._attempt(placement, frozenset())
        if best.error <= min(_WORTH_WIDENING, tolerance) or tolerance == math.inf:
            return best
        noise, widened = self._noise(store), best.widened
        for level in _NOISE_LEVELS:
            wider = frozenset(tensor for tensor, share in noise.items() if share >= level)
            if wider != widened and best.error > min(_GOOD_ENOUGH, tolerance):
                trial, _, real_errors = self._attempt(placement, widened := wider)
                best = (
                    trial
                    if trial.error < _MIN_GAIN * best.error or trial.error <= tolerance < best.error
                    else best
                )
        faults = self._faults(real_errors)
        for moved in self._retreats(placement, faults) if best.error > tolerance else ():
            trial, _, real_errors = self._attempt(self._placement(on_host | moved), widened)
            if trial.error <= tolerance:
                return trial
            best, faults = (
                min(best, trial, key=lambda attempt: attempt.error),
                self._faults(real_errors) or faults,
            )
        if best.error > tolerance:
            raise self._refusal(best, faults, tolerance)
        return best

    def _not_finite(self, placement: Placement) -> set[Tensor]:
        """The statements that give or read an infinity or a NaN, which only the host can."""
        largest = self.seen.largest if self.seen else {}
        found = {
            tensor for tensor, value in largest.items() if not math.isfinite(value)
        } - placement.exponents
        readers = {reader.out for tensor in found for reader in self.source.consumers.get(tensor, ())}
        return (found | readers) - placement.contractions

    def _attempt(
        self, placement: Placement, widened: frozenset[Tensor]
    ) -> tuple[Quantized, Store, dict[Tensor, float]]:
        rounding = Rounding(
            self.source, self.widths, self.statics if self.seen or placement.is_quantized else None
        )
        store = Store(placement, rounding, self.seen, widened)
        program = Rewriting(store).run()
        lack: PmlangError | None = rounding.missing
        if store.needs_samples or (placement.chosen and not rounding.statics and not lack):
            lack = FeedError(
                f"'{program.name}' computes in floating point, so its values need int8 scales: supply "
                f"calibration samples with {advice('samples=[{input: array}]', '--calibrate FILE')}. "
                "Timing needs none"
            )
        if self.seen and isinstance(lack, MissingValueError):
            raise lack
        made = {*program.producers}
        conversions = {
            tensor: conversion for tensor, conversion in store.conversions.items() if tensor in made
        }
        result = Quantized(program, conversions, widened, {**self.weights, **rounding.values}, lack)
        return result, store, self._measure(result, store) if self.seen and placement.chosen else {}

    def _measure(self, result: Quantized, store: Store) -> dict[Tensor, float]:
        """Fill in its errors, and return the least of each real tensor's versions."""
        assert self.seen
        stand_for = {
            fixed.tensor: (real, fixed)
            for real, versions in store.versions.items()
            for fixed in versions.values()
        }
        states = {tensor.name for tensor, role in self.source.inputs.items() if role is Role.STATE}
        distances = {tensor: _Distance() for tensor in stand_for}
        outputs = {name: _Distance() for name, tensor in self.results.items() if is_float(tensor.dtype)}
        for sample, sketches, results in zip(self.seen.checked, self.seen.sketches, self.seen.results):
            got, final = {}, {}
            for tensor, value in traced(result.program, {**sample, **result.weights}):
                if tensor in stand_for and stand_for[tensor][0] in sketches:
                    got[tensor] = sketch(value)
                if tensor in results:
                    final[tensor] = value
            for tensor, steps in got.items():
                real, fixed = stand_for[tensor]
                floor = max(MASKED, -fixed.peak / 2) if real in store.placement.exponents else -math.inf
                value = (steps - fixed.zero) * fixed.scale
                distances[tensor].add(np.maximum(value, floor), np.maximum(sketches[real], floor))
            for name, distance in outputs.items():
                if (tensor := self.results[name]) in final:
                    is_update = name in states and tensor not in store.placement.chosen
                    before = sample[name] if is_update else 0  # what matters of a weight is its change
                    distance.add(final[tensor] - before, results[tensor] - before)
        result.tensor_errors = {
            tensor: distance.relative for tensor, distance in distances.items() if distance.size
        }
        result.errors = {name: distance.relative for name, distance in outputs.items()}
        # A class or a position has no distance, so the values that the host chooses it from stand for it.
        restored = [
            conversion.fixed.tensor
            for tensor, conversion in result.conversions.items()
            if tensor is conversion.real
        ]
        for name in self.results.keys() - outputs.keys() if restored and not outputs else ():
            result.errors[name] = max(result.tensor_errors.get(tensor, 0.0) for tensor in restored)
        real_errors: dict[Tensor, float] = {}
        for tensor, error in result.tensor_errors.items():
            real_errors[stand_for[tensor][0]] = min(error, real_errors.get(stand_for[tensor][0], math.inf))
        return real_errors

    def _noise(self, store: Store) -> dict[Tensor, float]:
        """For each narrow tensor, the error of rounding it, over its mean magnitude."""
        assert self.seen
        noise, bits = {}, self.widths.bits
        for real, versions in store.versions.items():
            if bits in versions and real in self.seen.sketches[0]:
                values = np.concatenate([sketches[real] for sketches in self.seen.sketches])
                step = self.seen.largest[real] / (top_of(bits) - versions[bits].zero) or 1.0
                error = math.sqrt(np.mean(np.square(values - np.rint(values / step) * step)))
                noise[real] = error / (float(np.abs(values).mean()) or 1.0)
        return noise

    def _faults(self, errors: dict[Tensor, float]) -> list[Tensor]:
        """The tensors whose error is well above that of what they are made from, the greatest rise first."""
        inherited, rises = dict(errors), {}
        for statement in self.source.statements:
            before = max((inherited.get(tensor, 0.0) for tensor in statement.reads), default=0.0)
            own = inherited.setdefault(statement.out, before)
            if own > max(2 * before, _GOOD_ENOUGH):
                rises[statement.out] = own - before
        return sorted(rises, key=lambda tensor: -rises[tensor])

    def _retreats(self, placement: Placement, faults: list[Tensor]) -> Iterator[set[Tensor]]:
        """Ever more work for the host: what is at fault, then all functions, then all but the products."""
        movable = placement.chosen - placement.contractions
        producers = self.source.producers
        near = {*faults, *(operand for fault in faults for operand in producers[fault].reads)}
        near |= {reader.out for fault in faults for reader in self.source.consumers.get(fault, ())}
        curved = {tensor for tensor in movable if function_of(producers[tensor].body, placement.static)}
        tried: set[Tensor] = set()
        for more in (near & movable, curved, movable):
            if not more <= tried:
                yield (tried := tried | more)

    def _refusal(self, best: Quantized, faults: list[Tensor], tolerance: float) -> AccuracyError:
        worst = max(best.errors, key=best.errors.__getitem__)
        labels = [self.source.producers[tensor].label for tensor in faults or [self.source.outputs[worst]]]
        names = list(
            dict.fromkeys(f"'{label.layer.name if label.layer else label.name}'" for label in labels)
        )
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        return AccuracyError(
            f"'{worst}' is off by {best.error:.0%} on the samples, even with {2 * self.widths.bits}-bit "
            f"activations, and the tolerance is {tolerance:.0%}. The error arises in {listed}. "
            f"To go on regardless, raise {advice('tolerance=', '--tolerance')}",
            labels[0].source,
        )
