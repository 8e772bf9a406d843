"""Covering a masked product with smaller boxes, which leave out terms that its mask always removes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator

from pmlang.backends.mapper.layers import MAX_LOOPS, Layer
from pmlang.ir import Affine, Index, Remainder, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.guards import facts
from pmlang.ir.traverse import postorder

_MAX_PHASES = 64  # of a layer, each of which takes a search
_STRIPS = (2, 4, 8)  # a triangle in eight strips has an eighth more points than it needs
_SHALLOW = 8  # a bound that cuts no deeper than this into a box is padding


def coverings(layer: Layer) -> Iterator[list[Layer]]:
    """Ever tighter ways to compute a layer, as pieces that between them write each result once."""
    if not layer.is_product:
        yield [layer]
        return
    pieces = [layer]
    for _ in _strided_tests(layer):
        phases = [phase for piece in pieces for phase in _phases(piece)]
        pieces = phases if len(phases) <= _MAX_PHASES else pieces
    yield [part for piece in pieces for part in _trimmed(piece)]
    deep = [margin for margin in _margins(layer) if margin.low < -_SHALLOW and len(margin.terms) > 1]
    rows = [index for index in layer.kept if any(index in margin.indices for margin in deep)]
    if rows and pieces == [layer]:
        values = range((row := max(rows, key=lambda index: index.extent)).extent)
        for size in (ceil_div(row.extent, count) for count in _STRIPS):
            strips = (_part(layer, row, values[start : start + size]) for start in values[::size])
            yield [part for strip in strips for part in _trimmed(strip)]


def _margins(layer: Layer) -> list[Affine]:
    return [margin for margin in facts([(layer.mask, True)]) if margin.is_linear]


def _part(layer: Layer, index: Index, values: range, shift: Index | None = None) -> Layer:
    """With a loop over some of its values, to which another loop may be added."""
    shorter = Index(index.number, len(values))
    position = affine(shorter) * values.step + values.start + affine(shift or 0)
    return layer.reindexed(index, position, [shorter, *filter(None, [shift])])


def _trimmed(layer: Layer) -> list[Layer]:
    """With each loop over only what the mask's bounds allow. The results beyond them are pieces of zeros."""
    zeros = []
    for index in layer.indices:
        first, last = 0, index.extent - 1
        for margin in _margins(layer):
            if by := margin.coefficient(index):
                most = (margin - affine(index) * by).high
                first, last = (max(first, -(most // by)), last) if by > 0 else (first, min(last, most // -by))
        if index in layer.indices and 0 < last + 1 - first < index.extent:
            outside = filter(None, [range(first), range(last + 1, index.extent)] * (index in layer.kept))
            zeros += [_part(layer, index, values) for values in outside]
            layer = _part(layer, index, range(first, last + 1))
    return [layer, *zeros]


def _strided_tests(layer: Layer) -> list[Remainder]:
    """Those of one of the result's loops, and perhaps of one that is summed over."""
    return [
        test
        for test in postorder(layer.mask)
        if isinstance(test, Remainder) and test.dividend.is_linear and test.divisor <= _MAX_PHASES
        if len(test.indices.intersection(layer.kept)) == 1 and len(test.indices) <= 2
    ]


def _phases(layer: Layer) -> list[Layer]:
    """Where (y - k) % s must be 0, each y % s has taps k of its own, as in a transposed convolution.

    Neighbouring phases whose taps are neighbours too stay one piece, so that they share their inputs.
    """
    if not (tests := _strided_tests(layer)) or len(layer.indices) == MAX_LOOPS:
        return [layer]
    stride, used = tests[0].divisor, [index for index in layer.indices if index in tests[0].indices]
    place, *taps = sorted(used, key=lambda index: index not in layer.kept)
    tap = taps[0] if taps else None

    def piece(phase: int, first_tap: int | None, shift: Index | None = None) -> Layer:
        part = _part(layer, place, range(phase, place.extent, stride), shift)
        if tap is None or first_tap is None or tap not in part.indices:
            return part
        return _part(part, tap, range(first_tap, tap.extent, stride), shift)

    def form(phase: int) -> tuple[Hashable, int | None]:
        """What phases that stay together have in common, and how far their first taps are ahead of them."""
        count, starts = len(range(phase, place.extent, stride)), range(tap.extent if tap else 0)
        live = [start for start in starts[:stride] if piece(phase, start).is_product]
        if len(live) == 1:
            return (count, len(starts[live[0] :: stride])), live[0] - phase
        return ((count, "zeros"), -phase) if tap and not live else (phase, None)

    pieces, number = [], max(index.number for index in layer.indices) + 1
    for (_, lead), run in itertools.groupby(range(min(stride, place.extent)), form):
        first, *others = run
        pieces.append(piece(first, None if lead is None else first + lead, Index(number, 1 + len(others))))
    return pieces
