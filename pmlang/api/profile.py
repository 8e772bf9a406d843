"""How long each kernel of an executable takes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from pmlang.backends.planning.device import KernelInfo


class Timing(NamedTuple):
    kernel: KernelInfo
    seconds: float

    @property
    def name(self) -> str:
        return self.kernel.name


@dataclass(frozen=True)
class Profile:
    """A Timing for each kernel, in the order that they run."""

    device: str
    timings: tuple[Timing, ...]

    @property
    def seconds(self) -> float:
        return sum(timing.seconds for timing in self.timings)

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.timings)

    def __len__(self) -> int:
        return len(self.timings)

    def __getitem__(self, position: int) -> Timing:
        return self.timings[position]

    def __str__(self) -> str:
        width = max((len(timing.name) for timing in self.timings), default=0)
        lines = [f"{'kernel':{width}} {'µs':>10} {'GFLOP/s':>9} {'GB/s':>8}  schedule"]
        for kernel, seconds in self.timings:
            nanoseconds = max(seconds * 1e9, 1)
            rates = f"{kernel.operations / nanoseconds:9.1f} {kernel.bytes_moved / nanoseconds:8.1f}"
            lines.append(f"{kernel.name:{width}} {seconds * 1e6:10.1f} {rates}  {kernel.schedule}")
        return "\n".join([*lines, f"{len(self)} kernels, {self.seconds * 1e3:.3f} ms on {self.device}"])

    def trace(self) -> dict[str, Any]:
        """The kernels end to end, in the JSON trace format that Perfetto opens."""
        events: list[dict[str, Any]] = [
            {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": self.device}}
        ]
        start = 0.0
        for kernel, seconds in self.timings:
            facts = {
                "schedule": str(kernel.schedule),
                "operations": kernel.operations,
                "bytes": kernel.bytes_moved,
            }
            place = {"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": seconds * 1e6}
            events.append({"name": kernel.name, "args": facts} | place)
            start += seconds * 1e6
        return {"traceEvents": events, "displayTimeUnit": "ns"}
