"""A layer as one loop nest, and the changes of loops that make its addresses linear."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pmlang.backends.genesys.fusion import Group
from pmlang.backends.genesys.selection import start_of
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
from pmlang.ir.affine import ceil_div
from pmlang.ir.build import apply, cast, constant, load, negate, where
from pmlang.ir.guards import bounds, facts, tests_of
from pmlang.ir.traverse import postorder, replace_parts, rewrite, substitute, to_affine
from pmlang.passes.quantize.operands import Names, Padding, Static, viewed


@dataclass(frozen=True)
class Nest:
    """out[subscripts] = result, in which `total` stands for the fold of `term` over `reduced`."""

    out: Tensor
    subscripts: tuple[Affine, ...]
    axes: tuple[Index, ...]
    result: Expr
    total: Load
    term: Expr
    op: str = ""
    reduced: tuple[Index, ...] = ()

    @classmethod
    def of(cls, group: Group) -> Nest:
        last, source = group.last, group.statements[0]
        total = Load(Tensor("", (), source.out.dtype), ())
        nest = cls(last.out, tuple(map(affine, last.axes)), last.axes, last.body, total, total)
        if not isinstance(source.body, Reduce):
            return nest
        sums = load(source.out, source.axes)
        result = replace_parts(last.body, {sums: total}) if group.reduction else total
        return replace(
            nest, result=result, term=source.body.body, op=source.body.op, reduced=source.body.over
        )

    def fresh(self, *extents: int) -> tuple[Index, ...]:
        return box(extents, 1 + max((index.number for index in self.axes + self.reduced), default=0))

    def _replacing(self, values: dict[Index, Affine], new: Sequence[Index]) -> Nest:
        """With the `new` loops in place of those in `values`, where the first of them was."""
        stand_ins: dict[Index, Sequence[Index]] = {**dict.fromkeys(values, ()), next(iter(values)): new}

        def changed(loops: tuple[Index, ...]) -> tuple[Index, ...]:
            return tuple(each for loop in loops for each in stand_ins.get(loop, [loop]))

        return replace(
            self,
            subscripts=tuple(to_affine(substitute(each, values)) for each in self.subscripts),
            axes=changed(self.axes),
            reduced=changed(self.reduced),
            result=substitute(self.result, values),
            term=substitute(self.term, values),
        )

    def split(self, index: Index, inner: int) -> Nest:
        high, low = self.fresh(index.extent // inner, inner)
        return self._replacing({index: affine(high) * inner + affine(low)}, (high, low))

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
                    if view and view.paddings and all(_can_mask(each, table) for each in view.paddings):
                        for condition, outcome, _ in view.paddings:
                            table = where(
                                condition if outcome else negate(condition), table, constant(0, dtype)
                            )
                        return apply("mul", cast(view.element, dtype), table)
            return None

        return replace(self, result=rewrite(self.result, masked))

    def axis_of(self, lane: Index) -> int | None:
        """The result's axis along which this loop takes single steps."""
        return next((axis for axis, each in enumerate(self.subscripts) if each.coefficient(lane) == 1), None)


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


def padded_load(expr: Expr) -> tuple[Load, int | None] | None:
    """If `expr` is a load that gives one value outside its tensor and no other: the load and that value."""
    if (view := viewed(expr)) is None:
        return None
    element, guards = view
    if not guards:
        return element, None
    tests = [test for condition, outcome, _ in guards for test in tests_of([(condition, outcome)])]
    if len({fill.value for _, _, fill in guards}) > 1 or any(len(facts([test])) != 1 for test in tests):
        return None
    if any(isinstance(test, Apply) and test.op in ("eq", "ne") for test, _ in tests):
        return None
    margins, subscripts, shape = facts(tests), list(element.subscripts), element.tensor.shape
    for margin in margins:
        inside = [each for at, size in zip(subscripts, shape) for each in (at, size - 1 - at)]
        if bounds(margin, inside)[0] < 0:
            # On an axis of one element the subscript is 0, and only the guard says what it was.
            spare = [axis for axis, size in enumerate(shape) if size == 1 and not subscripts[axis].terms]
            if not spare or not (margin.high == 0 or -margin in margins):
                return None
            subscripts[spare[-1]] = margin
    return Load(element.tensor, tuple(subscripts)), int(guards[0][2].value)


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
    outer, axes = loops[: cut + 1], source.axes + loops[: cut + 1]
    partial = names.tensor(f"{source.out.name}.partial", (index.extent for index in axes), reduction.dtype)
    first = Statement(partial, axes, Reduce(reduction.op, loops[cut + 1 :], term), label=source.label)
    second = replace(source, body=Reduce(reduction.op, outer, load(partial, axes)))
    rest = replace(group, reduction=second) if group.reduction else replace(group, last=second)
    return Group(first, None, (source.label,)), rest
