"""Measuring an integer program against the real one, and widening it until it is good enough."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from pmlang.errors import AccuracyError, FeedError, MissingValueError, PmlangError, advice
from pmlang.ir import Apply, Program, Role, Tensor
from pmlang.ir.dtypes import Array, is_float
from pmlang.passes.quantize.calibration import MASKED, Arrays, Observations, StaticValues, sketch, traced
from pmlang.passes.quantize.fixed_point import Rounding, Widths, top_of
from pmlang.passes.quantize.loops import results_of
from pmlang.passes.quantize.placement import Placement, function_of
from pmlang.passes.quantize.rewriting import Rewriting
from pmlang.passes.quantize.store import Conversion, Store

# Errors are relative: the norm of the difference over the norm of the real values.
TOLERANCE = 0.25  # a cosine of 0.97
_GOOD_ENOUGH, _NEGLIGIBLE = 0.15, 0.04  # the first leaves room for inputs that weren't samples
# The share of a classifier's rows whose top choice changes, if there are enough rows to tell.
_WORTH_MENDING_CHOICES, _GOOD_ENOUGH_CHOICES, _LEAST_ROWS = 0.1, 0.05, 100
_WORTH_BALANCING = 1.5  # the factor by which a scale for each channel must lower a tensor's rounding noise
# Each round widens the operands of up to this share of the multiplies, the noisiest for their cost first.
_WIDENED_SHARES = (0.06, 0.12, 0.25, 0.4, 0.6, 1.0)
# The multiplies that a 32 × 32 array does while the lanes split a wide element, or join a sum's two passes.
_SPLITTING, _JOINING = 500, 100
_UNFILTERED = 3  # noise counts for more where no later layer damps it; found on SmolLM2
_MIN_GAIN = 0.9  # a round must leave at most this share of the error, or it isn't worth its cycles


@dataclass
class Quantized:
    """An integer program. Its errors are against the real one, on the samples."""

    program: Program
    conversions: dict[Tensor, Conversion]
    widened: frozenset[Tensor]
    balanced: Collection[Tensor]  # those with a scale for each channel
    _weights: dict[str, Array]
    _lack: PmlangError | None  # why it has no values
    errors: dict[str, float] = field(default_factory=dict)  # of the outputs
    tensor_errors: dict[Tensor, float] = field(default_factory=dict)  # of the integer tensors
    changed_choices: float = 0.0  # the share of rows of scores with another top choice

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

    def excess(self, error: float, choices: float) -> float:
        """How many times further from floating point it is than these limits allow."""
        return max(self.error / error, self.changed_choices / choices)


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
        best, store, real_errors = self._attempt(placement, widened := frozenset[Tensor]())
        if best.excess(min(_GOOD_ENOUGH, tolerance), _WORTH_MENDING_CHOICES) <= 1 or tolerance == math.inf:
            return best
        goal = min(_GOOD_ENOUGH, tolerance), _GOOD_ENOUGH_CHOICES
        for widened, balanced in self._remedies(store):
            trial, _, real_errors = self._attempt(placement, widened, balanced)
            if trial.excess(*goal) <= 1:
                return trial
            if trial.excess(*goal) < _MIN_GAIN * best.excess(*goal) or trial.error <= tolerance < best.error:
                best = trial
        faults = self._faults(real_errors)
        for moved in self._retreats(placement, faults) if best.error > tolerance else ():
            trial, _, real_errors = self._attempt(self._placement(on_host | moved), widened)
            if trial.error <= tolerance:
                return trial
            best = min(best, trial, key=lambda attempt: attempt.error)
            faults = self._faults(real_errors) or faults
        if best.error > tolerance:
            raise self._refusal(best, faults, tolerance)
        return best

    def _not_finite(self, placement: Placement) -> set[Tensor]:
        """The statements that give or read an infinity or a NaN, which only the host can."""
        largest = self.seen.largest if self.seen else {}
        found = {tensor for tensor, value in largest.items() if not math.isfinite(value)}
        found -= placement.exponents
        readers = {reader.out for tensor in found for reader in self.source.consumers.get(tensor, ())}
        return (found | readers) - placement.contractions

    def _attempt(
        self, placement: Placement, widened: frozenset[Tensor], balanced: Collection[Tensor] = ()
    ) -> tuple[Quantized, Store, dict[Tensor, float]]:
        statics = self.statics if self.seen or placement.is_quantized else None
        rounding = Rounding(self.source, self.widths, statics)
        store = Store(placement.keeping_wide(balanced), rounding, self.seen, widened)
        program = Rewriting(store, balanced).run()
        lack: PmlangError | None = rounding.missing
        if store.needs_samples or (placement.chosen and not rounding.statics and not lack):
            lack = FeedError(
                f"'{program.name}' computes in floating point, so its values need int8 scales: supply "
                f"calibration samples with {advice('samples=[{input: array}]', '--calibrate FILE')}. "
                "Timing needs none"
            )
        if self.seen and isinstance(lack, MissingValueError):
            raise lack
        conversions = {out: made for out, made in store.conversions.items() if out in program.producers}
        result = Quantized(program, conversions, widened, balanced, {**self.weights, **rounding.values}, lack)
        return result, store, self._measure(result, store) if self.seen and placement.chosen else {}

    def _measure(self, result: Quantized, store: Store) -> dict[Tensor, float]:
        """Fill in its errors, and return the least of each real tensor's versions."""
        assert self.seen
        stand_for = {
            fixed.tensor: (real, fixed)
            for real, versions in store.versions.items()
            for fixed in versions.values()
        } | {fixed.tensor: (real, fixed) for real, fixed in store.by_channel.items()}
        choices = []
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
                value = (steps - fixed.zero) * fixed.scale * (self._gains(real) if fixed.gains else 1)
                distances[tensor].add(np.maximum(value, floor), np.maximum(sketches[real], floor))
            for name, distance in outputs.items():
                if (tensor := self.results[name]) in final:
                    is_update = name in states and tensor not in store.placement.chosen
                    before = sample[name] if is_update else 0  # what matters of a weight is its change
                    distance.add(final[tensor] - before, results[tensor] - before)
                    if store.placement.classifier_of(tensor):
                        choices.append((final[tensor].argmax(-1) != results[tensor].argmax(-1)).ravel())
        if sum(map(len, choices)) >= _LEAST_ROWS:
            result.changed_choices = float(np.concatenate(choices).mean())
        result.tensor_errors = {
            tensor: distance.relative for tensor, distance in distances.items() if distance.size
        }
        result.errors = {name: distance.relative for name, distance in outputs.items()}
        # A class or a position has no distance, so the values that the host chooses it from stand for it.
        restored = [made.fixed.tensor for out, made in result.conversions.items() if out is made.real]
        if restored and not outputs:
            worst = max(result.tensor_errors.get(tensor, 0.0) for tensor in restored)
            result.errors = dict.fromkeys(self.results, worst)
        real_errors: dict[Tensor, float] = {}
        for tensor, error in result.tensor_errors.items():
            real_errors[stand_for[tensor][0]] = min(error, real_errors.get(stand_for[tensor][0], math.inf))
        return real_errors

    def _gains(self, tensor: Tensor) -> Array:
        """At the elements of its sketch."""
        assert self.seen
        return sketch(np.broadcast_to(self.seen.channel_gains(tensor), tensor.shape))

    def _noise(self, tensor: Tensor, step: float | Array) -> float:
        """The error of rounding a tensor, over its mean magnitude."""
        assert self.seen
        values = np.stack([sketches[tensor] for sketches in self.seen.sketches])
        error = math.sqrt(np.mean(np.square(values - np.rint(values / step) * step)))
        return error / (float(np.abs(values).mean()) or 1.0)

    def _influence(self, placement: Placement) -> dict[Tensor, float]:
        """Roughly how much of each tensor's relative error reaches an output.

        A branch's is diluted where it joins a larger value, such as a residual stream, whose own persists.
        """
        assert self.seen
        sizes = {
            tensor: np.abs(values).mean() for tensor, values in self.seen.sketches[0].items() if values.size
        }
        shares = dict.fromkeys(self.source.outputs.values(), 1.0)
        for statement in reversed(self.source.statements):
            is_sum = isinstance(statement.body, Apply) and statement.body.op == "add"
            whole = max((sizes.get(tensor, 0) for tensor in statement.reads), default=0) if is_sum else 0
            for tensor in statement.reads:
                part = sizes.get(tensor, 0) / whole if 0 < whole < -MASKED else 1
                shares[tensor] = max(shares.get(tensor, 0), shares.get(statement.out, 0) * part)
        for classifier in filter(None, map(placement.classifier_of, self.results.values())):
            shares |= dict.fromkeys(classifier.reads, _UNFILTERED)
        return shares

    def _remedies(self, store: Store) -> Iterator[tuple[frozenset[Tensor], set[Tensor]]]:
        """The tensors to widen and those to balance, at ever more cost. Balancing is nearly free."""
        assert self.seen
        placement, bits = store.placement, self.widths.bits
        noise, costs, balanced = {}, {}, set()
        for real, versions in store.versions.items():
            if bits in versions and real in self.seen.sketches[0]:
                largest, readers = self.seen.largest[real], self.source.consumers.get(real, ())
                noise[real] = self._noise(real, largest / (top_of(bits) - versions[bits].zero) or 1.0)
                products = [reader for reader in readers if reader.out in placement.contractions]
                second_passes = sum(product.points + _JOINING * product.out.size for product in products)
                costs[real] = _SPLITTING * real.size + second_passes
                has_channels = real in placement.channels and real in self.seen.channel_peaks
                if largest and has_channels and not self.source.producers[real].write:
                    lower = self._noise(real, largest / top_of(bits) * self._gains(real))
                    if lower * _WORTH_BALANCING < noise[real]:
                        noise[real] = lower
                        balanced.add(real)
        influence = self._influence(placement)
        ranked = sorted(noise, key=lambda real: -((noise[real] * influence.get(real, 0)) ** 2) / costs[real])
        spent = np.cumsum([costs[real] for real in ranked]) / max(sum(costs.values()), 1)
        counts = dict.fromkeys(int(np.count_nonzero(spent <= share)) for share in (0, *_WIDENED_SHARES))
        for count in (count for count in counts if count or balanced):
            yield frozenset(ranked[:count]), balanced.difference(ranked[:count])

    def _faults(self, errors: dict[Tensor, float]) -> list[Tensor]:
        """The tensors whose error is well above that of what they are made from, the greatest rise first."""
        inherited, rises = dict(errors), {}
        for statement in self.source.statements:
            before = max((inherited.get(tensor, 0.0) for tensor in statement.reads), default=0.0)
            after = inherited.setdefault(statement.out, before)
            if after > max(2 * before, _NEGLIGIBLE):
                rises[statement.out] = after - before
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
