"""Turning the arrays that a loop goes through by columns or diagonals, so that those lie along rows.

An array that is gone through both ways, and written seldom, is kept both ways.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pmlang.ir import Affine, Expr, Index, Load, Loop, Statement, Tensor, Write, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.program import Step
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import loads, own_indices, replace_parts
from pmlang.passes.loops.arrays import Arrays, boxed, guard_of, mapped, target_of, written

_TURNING = 2  # strided accesses that it is worth to turn one element, since that reads and writes it
_MOST_GROWTH = 4  # of a skewed array
_SHORTEST = 8  # values of an index that may run along a vector
# A tile that folds down the columns of a large matrix reads strips, which nothing fetches ahead.
_FAR, _IN_STRIPS = 1 << 14, 0.125  # elements, and what one counts for beside a strided one


class _Layout(NamedTuple):
    """[..., i, j] lies at [..., j - slope * i, i], so that a line of that slope is a row."""

    slope: int
    is_second: bool  # whether the array is also kept as it was

    def shape(self, array: Tensor) -> tuple[int, ...]:
        *outer, rows, columns = array.shape
        return *outer, columns + abs(self.slope) * (rows - 1), rows

    def subscripts(self, load: Load) -> tuple[Affine, ...]:
        *outer, row, column = load.subscripts
        return *outer, column - row * self.slope + max(self.slope, 0) * (load.tensor.shape[-2] - 1), row


Layouts = Mapping[Tensor, _Layout]


def turned(loop: Loop, known: Sequence[Affine], arrays: Arrays) -> list[Step] | None:
    visits = list(_visits([loop], 1))
    layouts: dict[Tensor, _Layout] = {}
    options = list(dict.fromkeys(option for statement, _ in visits for option in _options(statement)))
    own = set(written(loop)).difference(loop.results)
    own |= {  # a second write would go by what the first had changed
        statement.out
        for statement, _ in visits
        if any(
            load.tensor is statement.out
            for load in loads(guard_of(statement), *target_of(statement).subscripts)
        )
    }
    options = [option for option in options if option[0] not in own]

    @heuristic
    def cost(layouts: Layouts) -> float:
        turning = sum(
            _TURNING * hint(array.size) * (1 + (array in loop.results and not layout.is_second))
            for array, layout in layouts.items()
        )
        return turning + sum(hint(times) * _best_lanes(statement, layouts)[0] for statement, times in visits)

    while options and cost(best := min((layouts | dict([option]) for option in options), key=cost)) < cost(
        layouts
    ):
        layouts = best
    if not layouts:
        return None
    copies = {array: arrays.like(array, layout.shape(array)) for array, layout in layouts.items()}

    def in_copy(load: Load) -> Load:
        return Load(copies[load.tensor], layouts[load.tensor].subscripts(load))

    def redirected(statement: Statement) -> Iterator[Statement]:
        lanes, target = _best_lanes(statement, layouts)[1], target_of(statement)
        moved: dict[Expr, Expr] = {
            load: in_copy(load)
            for load in statement.loads
            if load.tensor in layouts
            and not (layouts[load.tensor].is_second and _is_along(load.subscripts, lanes))
        }
        new = statement.map(lambda expr: replace_parts(expr, moved, again=True))
        write = new.write or Write(target.subscripts, statement.out)
        along = replace(new, axes=tuple(sorted(new.axes, key=lambda axis: axis is lanes)), write=write)
        if statement.out not in layouts or layouts[statement.out].is_second:
            yield new
            along, write = replace(along, body=target), replace(write, combine=None)
        if statement.out in layouts:
            copy = in_copy(Load(statement.out, write.subscripts))
            write = replace(write, subscripts=copy.subscripts, base=copy.tensor)
            yield boxed(replace(along, out=copy.tensor, write=write))

    before = [_turning(array, copies[array], layout, loop) for array, layout in layouts.items()]
    after = [
        Statement(array, box(array.shape), in_copy(build.load(array, box(array.shape))), None, loop.label)
        for array, layout in layouts.items()
        if array in loop.results and not layout.is_second
    ]
    return [*before, *mapped(loop, redirected), *after]


def _turning(array: Tensor, copy: Tensor, layout: _Layout, loop: Loop) -> Statement:
    *outer, line, row = map(affine, axes := box(copy.shape))
    column = line + row * layout.slope - max(layout.slope, 0) * (array.shape[-2] - 1)
    element = build.load(array, (*outer, row, column))
    body = build.where(build.within(column, array.shape[-1]), element, build.constant(0, array.dtype))
    return Statement(copy, axes, body, None, replace(loop.label, index_names=()))


def _visits(steps: Sequence[Step], times: int) -> Iterator[tuple[Statement, int]]:
    for step in steps:
        yield from (
            _visits(step.body, times * step.counter.extent) if isinstance(step, Loop) else [(step, times)]
        )


def _options(statement: Statement) -> Iterator[tuple[Tensor, _Layout]]:
    for load in (target_of(statement), *statement.loads):
        for index in statement.loops if len(load.subscripts) > 1 and not load.can_fail else ():
            down, across = (at.coefficient(index) for at in load.subscripts[-2:])
            layout = _Layout(across * down, False)
            if abs(down) == 1 and layout.shape(load.tensor)[-2] <= _MOST_GROWTH * load.tensor.shape[-1]:
                yield from ((load.tensor, layout), (load.tensor, layout._replace(is_second=True)))


def _is_along(subscripts: Sequence[Affine], lanes: Index | None) -> bool:
    """Whether the lanes of a vector reach one element, or neighbours."""
    return not any(lanes in at.indices for at in subscripts[:-1])


@heuristic
def _best_lanes(statement: Statement, layouts: Layouts) -> tuple[float, Index | None]:
    """The fewest strided accesses that it can make, and the index along whose vectors it makes them."""
    target, over = target_of(statement), statement.loops[len(statement.axes) :]

    def strided(lanes: Index) -> float:
        count = 0.0
        for load, writes in [(target, True), *((load, False) for load in statement.loads)]:
            layout, visits = layouts.get(load.tensor), points(own_indices(load))
            forms = [load.subscripts] if not layout or layout.is_second else []
            forms += [layout.subscripts(load)] if layout else []
            is_across = lanes in load.indices.intersection(statement.axes)
            is_strip = is_across and visits > _FAR and not load.indices.isdisjoint(over)
            misses = [_IN_STRIPS * is_strip if _is_along(form, lanes) else 1 for form in forms]
            count += (sum(misses) if writes else min(misses)) * (visits if over else statement.points)
        return count

    options = [(strided(index), index) for index in statement.loops if index.extent >= _SHORTEST]
    return min(options, key=lambda option: option[0], default=(0, None))
