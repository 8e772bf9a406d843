"""From the source of kernels to their dispatches.

A long kernel runs as several slices, since a system resets a GPU that stays busy for seconds.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pmlang.backends.gpu.codegen.render import MAX_PER_AXIS, Launch
from pmlang.backends.gpu.runtime.native import Dispatch, Origins, Pipeline
from pmlang.errors import LimitError
from pmlang.ir.sizes import current

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice

MAX_SLICES = 1 << 18


class Slice(NamedTuple):
    """A rectangle of a kernel's grid of workgroups."""

    column: int
    row: int
    columns: int
    rows: int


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


class LoadedKernel:
    """A pipeline and the slices of its grid. Its dispatches are valid while it lives, and until `resize`."""

    def __init__(self, device: GpuDevice, pipeline: Pipeline, launch: Launch) -> None:
        self._queue, self._pipeline, self._launch, self.bind = device.queue, pipeline, launch, pipeline.bind
        self._origins: Origins | None = None
        self._rows: list[tuple[int, ...]] = []
        device.using_queue(self.resize)

    def resize(self) -> None:
        """Follow the present values of open sizes."""
        launch = self._launch
        self._slices, self._group_work = slices_of(launch, self._queue.max_work), current(launch.group_work)
        sizes = [current(size) % 2**32 for size in launch.sizes or ()]
        rows = [(part.column, part.row, *sizes) for part in self._slices]
        if rows != self._rows and (launch.sizes is not None or len(rows) > 1):
            if self._origins is None or len(self._origins.bindings) < len(rows):
                self._origins = Origins(self._queue, len(rows), len(rows[0]))
            self._rows = []
            self._origins.write(rows)
            self._rows = rows

    def dispatches(self, group: Any) -> list[Dispatch]:
        """With a group from `bind`."""
        origins: Sequence[Any] = self._origins.bindings if self._origins else [None]
        return [
            Dispatch(self._pipeline.handle, group, columns, rows, columns * rows * self._group_work, origin)
            for (_, _, columns, rows), origin in zip(self._slices, origins)
        ]


def slices_of(launch: Launch, max_work: int) -> list[Slice]:
    columns, rows = launch.grid
    return cut((current(columns), rows), current(launch.group_work), max_work)


def load_kernels(device: GpuDevice, kernels: Sequence[tuple[str, Launch]]) -> list[LoadedKernel]:
    """Each is given as its source and its launch."""
    launches, max_work = [launch for _, launch in kernels], device.queue.max_work
    sources = [
        with_origin(source) if launch.sizes is None and len(slices_of(launch, max_work)) > 1 else source
        for source, launch in kernels
    ]
    pipelines = device.pipelines(dict(zip(sources, launches)))
    return [LoadedKernel(device, pipelines[source], launch) for source, launch in zip(sources, launches)]
