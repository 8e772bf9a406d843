"""From the source of kernels to their dispatches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pmlang.backends.gpu.codegen.render import Launch
from pmlang.backends.gpu.runtime.native import Buffer, Dispatch, Origins, Pipeline
from pmlang.backends.gpu.runtime.slices import Slice, cut, with_origin

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice


class LoadedKernel:
    """A pipeline and the slices of its grid. Its dispatches are valid while it lives."""

    def __init__(
        self, device: GpuDevice, pipeline: Pipeline, slices: Sequence[Slice], group_work: int
    ) -> None:
        self._pipeline, self.slices, self._group_work = pipeline, slices, group_work
        corners = [(part.column, part.row) for part in slices]
        self._origins = device.using_queue(Origins, device.queue, corners) if len(slices) > 1 else None

    def dispatches(self, buffers: Sequence[Buffer]) -> list[Dispatch]:
        handle, group = self._pipeline.handle, self._pipeline.bind(buffers)
        origins: Sequence[Any] = self._origins.bindings if self._origins else [None]
        return [
            Dispatch(handle, group, columns, rows, columns * rows * self._group_work, origin)
            for (_, _, columns, rows), origin in zip(self.slices, origins)
        ]


def load_kernels(device: GpuDevice, kernels: Sequence[tuple[str, Launch]]) -> list[LoadedKernel]:
    """Each is given as its source and its launch."""
    launches = [launch for _, launch in kernels]
    cuts = [cut(launch.grid, launch.group_work, device.queue.max_work) for launch in launches]
    sources = [
        with_origin(source) if len(slices) > 1 else source for (source, _), slices in zip(kernels, cuts)
    ]
    pipelines = device.pipelines(dict(zip(sources, launches)))
    return [
        LoadedKernel(device, pipelines[source], slices, launch.group_work)
        for source, slices, launch in zip(sources, cuts, launches)
    ]
