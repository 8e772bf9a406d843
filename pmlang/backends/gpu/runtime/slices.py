"""Running a long kernel as several dispatches, since a system resets a GPU that stays busy for seconds."""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from pmlang.backends.kernel.form import Kernel
from pmlang.errors import LimitError
from pmlang.ir import Apply, Expr, Load, Reduce
from pmlang.ir.affine import points
from pmlang.ir.dtypes import FLOAT64
from pmlang.ir.primitives import FUNCTIONS

MAX_SLICES, MAX_PER_AXIS = 1 << 18, 65535
# Rough costs, in float32 operations, that lean to the high side: consumer GPUs run float64 at about 1/32
# of the rate, and a load may miss every cache.
_FUNCTION, _DOUBLE, _LOAD, _STORE, _ATOMIC = 16, 32, 32, 32, 256
_DIVISIONS = {"truediv", "floordiv", "truncdiv", "mod", "fmod"}


class Slice(NamedTuple):
    """A rectangle of a kernel's grid of workgroups."""

    column: int
    row: int
    columns: int
    rows: int


def work(kernel: Kernel) -> int:
    """About how long a kernel takes, in float32 operations."""
    stores = sum(_ATOMIC if store.collides else _STORE for store in kernel.stores)
    return points(kernel.axes) * stores + sum(points(part.indices) * _cost(part) for part in kernel.parts)


def _cost(part: Expr) -> int:
    if isinstance(part, Load):
        return _LOAD
    if not isinstance(part, Apply | Reduce):
        return 0
    rate = _DOUBLE if part.operands[0].dtype == FLOAT64 else 1
    if isinstance(part, Reduce):
        return rate * points(part.over)
    return rate * (_FUNCTION if part.op in FUNCTIONS or part.op in _DIVISIONS else 1)


def cut(grid: tuple[int, int], group_work: int, max_work: int) -> list[Slice]:
    """Slices of at most `max_work`, or else of one workgroup."""
    (columns, rows), groups = grid, max(max_work // max(group_work, 1), 1)
    if columns * rows <= groups and columns <= MAX_PER_AXIS:
        return [Slice(0, 0, columns, rows)]
    if columns * rows > MAX_SLICES * groups:
        raise LimitError(
            f"a kernel takes about {columns * rows * group_work:.1e} operations, "
            f"and this GPU is given at most {MAX_SLICES * max_work:.1e}"
        )
    return [
        Slice(column, row, width, height)
        for row, height in _even_runs(rows, max(groups // columns, 1))
        for column, width in _even_runs(columns, min(groups, MAX_PER_AXIS))
    ]


def _even_runs(total: int, longest: int) -> list[tuple[int, int]]:
    """The start and the length of each."""
    count = -(-total // longest)
    starts = [total * number // count for number in range(count + 1)]
    return [(start, stop - start) for start, stop in itertools.pairwise(starts)]


def with_origin(source: str) -> str:
    """A shader that counts its workgroups from a slice's corner, which is the uniform of bind group 1."""
    entry = r"@builtin(workgroup_id) in_slice: vec3u) {\n  let \1 = in_slice + vec3u(origin, 0u);"
    source = re.sub(r"@builtin\(workgroup_id\) (\w+): vec3u\) \{", entry, source)
    return f"{source}\n@group(1) @binding(0) var<uniform> origin: vec2u;\n"
