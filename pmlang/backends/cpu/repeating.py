"""Running a kernel once for each block of rows, through an entry that moves its arguments on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.convention import ENTRY, Launch
from pmlang.backends.cpu.device import CpuDevice
from pmlang.backends.cpu.jit import start_compiling as compiled
from pmlang.backends.cpu.runner import CpuRunner
from pmlang.backends.kernel.backend import Code
from pmlang.backends.kernel.plan import Plan

# Blocks are tasks of their own unless they collide. Then each task takes its part of every block in turn.
_ENTRY = """
define void @{entry}(ptr %arguments, i64 %number, ptr %context, i64 %thread) nounwind {{
start:
  %moved = alloca [{count} x ptr]
  %blocks.slot = getelementptr ptr, ptr %arguments, i64 {count}
  %blocks.at = load ptr, ptr %blocks.slot
  %blocks.narrow = load i32, ptr %blocks.at
  %blocks = sext i32 %blocks.narrow to i64
  %first = udiv i64 %number, {tasks}
  %task = urem i64 %number, {tasks}
  %exists = icmp slt i64 %first, %blocks
  br i1 %exists, label %run, label %done
run:
  %block = phi i64 [%first, %start], [%next, %run]
{moves}
  call void @one_block(ptr %moved, i64 %task, ptr %context, i64 %thread)
  %next = add i64 %block, 1
  %left = icmp slt i64 %next, %blocks
  %again = and i1 %left, {collides}
  br i1 %again, label %run, label %done
done:
  ret void
}}
"""
_MOVE = """\
  %from{k} = getelementptr ptr, ptr %arguments, i64 {k}
  %to{k} = getelementptr ptr, ptr %moved, i64 {k}
  %whole{k} = load ptr, ptr %from{k}
  %own{k} = getelementptr [{stride} x i8], ptr %whole{k}, i64 %block
  store ptr %own{k}, ptr %to{k}"""


class _Deferring(CpuBackend):
    """Compiles nothing, since each kernel is yet to be given its entry."""

    def _start_compiling(self, source: str) -> None:
        pass


class Repeater:
    clamps_to_last = False

    def __init__(self, device: CpuDevice) -> None:
        self._device, self.backend = device, _Deferring(device.backend.isa, device.backend.measure)

    def render(self, code: Code, strides: Sequence[int], collides: bool) -> tuple[Code, int]:
        sizes = [stride * each.dtype.itemsize for stride, each in zip(strides, code.kernel.tensors)]
        moves = "\n".join(_MOVE.format(k=k, stride=size) for k, size in enumerate(sizes))
        source = code.source.replace(f"@{ENTRY}(", "@one_block(") + _ENTRY.format(
            entry=ENTRY, count=len(sizes), tasks=code.launch.tasks, moves=moves, collides=int(collides)
        )
        compiled(self.backend.isa, source)
        return code._replace(source=source), len(sizes)

    def launch(self, launch: Launch, blocks: int, collides: bool) -> Launch:
        return launch if collides else replace(launch, tasks=launch.tasks * blocks)

    def load(self, plan: Plan) -> CpuRunner:
        return CpuRunner(self._device, plan, self._device.threads)
