"""A layer as one loop nest, and the changes of loops that make its addresses linear."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pmlang.backends.genesys.isa import limits
from pmlang.backends.genesys.mapping.fusion import Group
from pmlang.backends.genesys.mapping.simd import start_of
from pmlang.ir import (
    Affine,
    Apply,
    Expr,
    Index,
    Load,
    Quotient,
    Reduce,
    Remainder,
    Statement,
    Tensor,
    affine,
    box,
    unravel,
)
from pmlang.ir.affine import ceil_div, linear
from pmlang.ir.build import apply, cast, constant, load, where, within
from pmlang.ir.dtypes import range_of_type
from pmlang.ir.guards import is_in_range, multiples
from pmlang.ir.padding import Padding, chosen_if, product_of_views, uncast, unpadded, viewed
from pmlang.ir.traverse import loads, postorder, replace_parts, rewrite, substitute, to_affine
from pmlang.passes.quantize.operands import Names, Static, is_linear, on_axes
from pmlang.reference.block import Block

_MAX_ROTATED = 1 << 16  # the longest loop whose subscripts are listed to find a rotation


@dataclass(frozen=True)
class Nest:
    """out[subscripts] = result, in which `total` holds the fold of `term` over `reduced`, for each pass."""

    out: Tensor
    subscripts: tuple[Affine, ...]
    axes: tuple[Index, ...]
    result: Expr
    total: Tensor
    term: Expr
    op: str = ""
    reduced: tuple[Index, ...] = ()
    passes: tuple[Index, ...] = ()

    @classmethod
    def of(cls, group: Group) -> Nest:
        last, source = group.last, group.statements[0]
        passes = source.axes[len(last.axes) :]
        total = Tensor("", tuple(index.extent for index in passes), source.out.dtype)
        subscripts = tuple(map(affine, last.axes))
        if last.write:  # the host adds a position that is data
            subscripts = tuple(
                linear((index, 1) for index in position.indices) if position.can_fail else position
                for position in last.write.subscripts
            )
        nest = cls(last.out, subscripts, last.axes, last.body, total, constant(0, total.dtype))
        if not isinstance(source.body, Reduce):
            return nest
        sums: dict[Expr, Expr] = {
            element: Load(total, element.subscripts[len(last.axes) :])
            for element in last.loads
            if element.tensor is source.out
        }
        result = replace_parts(last.body, sums) if group.reduction else Load(total, ())
        reduction = source.body
        return replace(
            nest, result=result, term=reduction.body, op=reduction.op, reduced=reduction.over, passes=passes
        )

    @property
    def loops(self) -> tuple[Index, ...]:
        return self.axes + self.passes + self.reduced

    def fresh(self, *extents: int) -> tuple[Index, ...]:
        return box(extents, 1 + max((index.number for index in self.loops), default=0))

    def map(self, rule: Callable[[Load], Expr | None]) -> Nest:
        """With a rule applied to each load whose subscripts aren't linear."""
        curved = (element for element in loads(self.result, self.term) if not is_linear(element.subscripts))
        changed: dict[Expr, Expr] = {element: new for element in curved if (new := rule(element))}
        if not changed:
            return self
        return replace(
            self, result=replace_parts(self.result, changed), term=replace_parts(self.term, changed)
        )

    def _replacing(self, values: dict[Index, Affine], new: Sequence[Index]) -> Nest:
        """With the `new` loops in place of those in `values`, where the first of them was."""
        stand_ins: dict[Index, Sequence[Index]] = {**dict.fromkeys(values, ()), next(iter(values)): new}

        def changed(loops: tuple[Index, ...]) -> tuple[Index, ...]:
            return tuple(part for loop in loops for part in stand_ins.get(loop, [loop]))

        return replace(
            self,
            subscripts=tuple(to_affine(substitute(subscript, values)) for subscript in self.subscripts),
            axes=changed(self.axes),
            reduced=changed(self.reduced),
            result=substitute(self.result, values),
            term=substitute(self.term, values),
        )

    def split(self, index: Index, inner: int) -> Nest:
        high, low = self.fresh(index.extent // inner, inner)
        return self._replacing({index: affine(high) * inner + affine(low)}, (high, low))

    def with_phases(self) -> tuple[Nest, int]:
        """A transposed convolution, with only the taps that meet an element, and the factor saved.

        Where y - k + p must be a multiple of s, y = s * a + b and k = s * m + b + q reach element a - m.
        """
        nest, saving = self, 1
        while (found := nest._phase()) is not None:
            place, tap, stride, offset = found
            first = offset - ceil_div(offset + stride - 1, stride) * stride
            taps = (tap.extent - 1 - first) // stride + 1
            skipped = int(first + stride <= 0)  # a first tap that no phase has
            first, taps = first + skipped * stride, taps - skipped
            high, low, step = nest.fresh(ceil_div(place.extent, stride), stride, taps)
            position = affine(step) * stride + affine(low) + first
            data, weights = sorted(nest.term.operands, key=lambda factor: place not in factor.indices)
            weights = substitute(weights, {tap: position})
            weights = where(within(position, tap.extent), weights, constant(0, weights.dtype))
            term = Apply("mul", (substitute(data, {tap: position}), weights), nest.term.dtype)
            reduced = (step, *(loop for loop in nest.reduced if loop is not tap))
            nest = replace(nest, term=term, reduced=reduced)
            nest = nest._replacing({place: affine(high) * stride + affine(low)}, (high, low))
            saving *= stride
        return nest, saving

    def _phase(self) -> tuple[Index, Index, int, int] | None:
        """y, k, s and p."""
        factors = product_of_views(self.term) if self.op == "add" and uncast(self.term) is self.term else None
        for data, weights in (factors, factors[::-1]) if factors else ():
            _, paddings = unpadded(data)
            if any(padding.fill.value for padding in paddings):
                continue
            for multiple in multiples([(padding.condition, padding.outcome) for padding in paddings]):
                match sorted(multiple.dividend.terms, key=lambda term: term[1]):
                    case [(Index() as tap, -1), (Index() as place, 1)]:
                        if place in self.axes and tap in self.reduced and place not in weights.indices:
                            return place, tap, multiple.divisor, multiple.dividend.offset
        return None

    def with_rotations_as_choices(self, tensors: Container[Tensor]) -> Nest:
        """x[(i + 4) % 8] -> where(i < 4, x[i + 4], x[i - 4]), wherever i moves by one of two amounts."""

        def chosen(element: Load) -> Expr | None:
            if element.tensor not in tensors or element not in loads(self.result):
                return None
            for axis, position in enumerate(element.subscripts):
                curved = frozenset().union(
                    *(atom.indices for atom, _ in position.terms if not isinstance(atom, Index))
                )
                if len(curved) != 1 or max(loop.extent for loop in curved) > _MAX_ROTATED:
                    continue
                (loop,) = curved
                moved = linear((term for term in position.terms if loop in term[0].indices), 0) - affine(loop)
                block = Block([range(1)] * loop.number + [range(loop.extent)], {})
                if len(amounts := np.unique(block.value(moved)).tolist()) == 2:
                    before, after = element.subscripts[:axis], element.subscripts[axis + 1 :]
                    sides = (Load(element.tensor, (*before, position - moved + by, *after)) for by in amounts)
                    return where(apply("eq", moved, affine(amounts[0])), *sides)
            return None

        return self.map(chosen)

    def with_one_reduced_loop(self) -> Nest:
        extents = [index.extent for index in self.reduced]
        (merged,) = self.fresh(math.prod(extents))
        return self._replacing(dict(zip(self.reduced, unravel(affine(merged), extents))), (merged,))

    def with_spare_lane(self) -> tuple[Nest, Index]:
        """With a loop of one point, to run across the lanes when no other can."""
        (lane,) = self.fresh(1)
        return replace(self, axes=(*self.axes, lane)), lane

    def with_masked_factors(self, static: Static) -> Nest:
        """where(c, x, 0) * w -> x * where(c, w, 0), if `w` is a static table that varies with `c` already.

        That spares the lanes a selection, and a load that then leaves its tensor reads only a margin.
        """

        def masked(expr: Expr) -> Expr | None:
            match expr:
                case Apply("mul", (data, table), dtype) if static.covers(table) and not static.covers(data):
                    view = viewed(data)
                    if view and view.paddings and all(_can_mask(padding, table) for padding in view.paddings):
                        for condition, outcome, _ in view.paddings:
                            table = chosen_if(condition, outcome, table, constant(0, dtype))
                        return apply("mul", cast(view.element, dtype), table)
            return None

        is_in_bounds = all(map(is_in_range, loads(self.result)))
        return self if is_in_bounds else replace(self, result=rewrite(self.result, masked))

    def axis_of(self, lane: Index) -> int | None:
        """The result's axis along which this loop takes single steps."""
        return next(
            (axis for axis, subscript in enumerate(self.subscripts) if subscript.coefficient(lane) == 1), None
        )


def _can_mask(padding: Padding, table: Expr) -> bool:
    condition, _, fill = padding
    return fill.value == 0 and condition.indices <= table.indices


def useful_splits(subscripts: Sequence[Affine]) -> Iterator[tuple[Index, int]]:
    """Loops, with inner lengths, whose splitting would take a division out of the subscripts."""
    for part in postorder(*subscripts):
        if isinstance(part, Quotient | Remainder):
            for atom, by in part.dividend.terms:
                inner = part.divisor // math.gcd(part.divisor, by)
                if isinstance(atom, Index) and 1 < inner < atom.extent and atom.extent % inner == 0:
                    yield atom, inner


def in_two_stages(group: Group, limit: int, width: int, names: Names) -> tuple[Group, Group]:
    """A reduction too long for the scratchpad, as folds of at most `limit` terms and a fold of those."""
    source = group.statements[0]
    reduction, rank = source.body, len(source.axes)
    assert isinstance(reduction, Reduce)
    extents, term = [index.extent for index in reduction.over], reduction.body
    cut = next(at for at in reversed(range(len(extents))) if math.prod(extents[at:]) > limit)
    room, long = limit // math.prod(extents[cut + 1 :]), extents[cut]
    inner = next((size for size in range(room, max(room // 4, 1), -1) if long % size == 0), room)
    loops = box([*extents[:cut], ceil_div(long, inner), inner, *extents[cut + 1 :]], rank)
    position = affine(loops[cut]) * inner + affine(loops[cut + 1])
    values = [*map(affine, loops[:cut]), position, *map(affine, loops[cut + 2 :])]
    term = substitute(term, dict(zip(reduction.over, values)))
    term = where(apply("lt", position, affine(long)), term, constant(start_of(reduction, width), term.dtype))
    return _staged(group, loops[: cut + 1], Reduce(reduction.op, loops[cut + 1 :], term), names)


def across_rows_first(group: Group, loop: Index, lanes: int, width: int, names: Names) -> tuple[Group, Group]:
    """A reduction along the lanes, as a fold that leaves one value in each lane, and a fold of those."""
    source = group.statements[0]
    reduction, rank = source.body, len(source.axes)
    assert isinstance(reduction, Reduce)
    extents = [ceil_div(index.extent, lanes) if index is loop else index.extent for index in reduction.over]
    lane, *rows = box([lanes, *extents], rank)
    values = dict(zip(reduction.over, map(affine, rows)))
    values[loop] = position = values[loop] * lanes + affine(lane)
    term = substitute(reduction.body, values)
    if loop.extent % lanes:  # one instruction with a table makes the last row's unused lanes harmless
        start = start_of(reduction, width)
        least, most = limits(width)
        op, passing = {"add": ("and_", -1), "max": ("min", most), "min": ("max", least)}[reduction.op]
        low, high = range_of_type(term.dtype)
        passing = min(max(passing, low), high) if reduction.op != "add" else passing if low else high
        is_used = apply("lt", position, affine(loop.extent))
        mask = where(is_used, constant(passing, term.dtype), constant(start, term.dtype))
        term = apply(op, term, mask)
    first, rest = _staged(group, (lane,), Reduce(reduction.op, tuple(rows), term), names)
    return replace(first, lane_axis=rank), rest


def totals_first(group: Group, names: Names) -> tuple[Group, Group]:
    """A reduction, and the work that follows it."""
    source = group.statements[0]
    rank = len(source.axes)
    reduction = on_axes(source.body, {}, rank + 1)
    assert isinstance(reduction, Reduce)
    return _staged(group, box([1], rank), reduction, names)


def _staged(group: Group, outer: tuple[Index, ...], inner: Reduce, names: Names) -> tuple[Group, Group]:
    source = group.statements[0]
    axes = source.axes + outer
    partial = names.tensor(f"{source.out.name}.partial", (index.extent for index in axes), inner.dtype)
    first = Statement(partial, axes, inner, label=source.label)
    return Group(first, None, (source.label,)), group.with_fold(Reduce(inner.op, outer, load(partial, axes)))
