"""From the source of kernels to their dispatches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pmlang.backends.gpu.codegen.render import Launch
from pmlang.backends.gpu.runtime.native import Dispatch, Origins, Pipeline
from pmlang.backends.gpu.runtime.slices import Slice, cut, with_origin
from pmlang.ir.sizes import current

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice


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
