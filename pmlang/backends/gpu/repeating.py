"""Running a kernel once for each block of rows: the block is the second axis of the dispatch."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.device import GpuDevice
from pmlang.backends.gpu.grid import Launch
from pmlang.backends.gpu.runner import GpuRunner
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.plan import Plan
from pmlang.errors import LimitError

_USUAL_BLOCKS = 32  # schedules are chosen for this share of the device's cores
_DECLARATION = re.compile(r"@binding\((\d+)\) (var<storage, \w+> (\w+): (.*);)")
_COUNT = "@group(0) @binding(0) var<storage, read> blocks: array<u32>;\n"


class Repeater:
    clamps_to_last = False

    def __init__(self, device: GpuDevice) -> None:
        own, self._device = device.capabilities, device
        cores = max(own.cores // _USUAL_BLOCKS, 1)
        self.backend = GpuBackend(replace(own, max_buffers=own.max_buffers - 1, cores=cores))

    def render(self, code: Code, strides: Sequence[int], collides: bool) -> tuple[Code, int]:
        """Colliding writes are atomic already."""
        if code.launch.grid[1] != 1:
            raise LimitError("one block of rows needs too many workgroups")
        head, body = code.source.split("fn main(")
        for (_, _, name, kind), stride, tensor in zip(
            _DECLARATION.findall(head), strides, code.kernel.tensors
        ):
            is_halved = kind == "array<atomic<u32>>" and tensor.dtype.itemsize == 8
            step = stride // 4 if "vec4" in kind else stride * 2 if is_halved else stride
            if step:
                body = re.sub(rf"\b{name}\[([^]]+)\]", rf"{name}[group.y * {step}u + (\1)]", body)
        head = _DECLARATION.sub(lambda found: f"@binding({int(found[1]) + 1}) {found[2]}", head)
        head = head.replace("@group(0)", _COUNT + "@group(0)", 1)
        body = body.replace("{\n", "{\n  if (group.y >= blocks[0]) { return; }\n", 1)
        launch = code.launch._replace(reads=code.launch.reads + 1)
        return code._replace(source=f"{head}fn main({body}", launch=launch), 0

    def launch(self, launch: Launch, blocks: int, collides: bool) -> Launch:
        return launch._replace(grid=(launch.grid[0], blocks))

    def load(self, plan: Plan) -> GpuRunner:
        self._device.require_own_process()
        return GpuRunner(self._device, plan)
