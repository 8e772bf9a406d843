"""What schedules and rendering need to know of a processor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class InstructionSet:
    triple: str
    cpu: str
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def has_masks(self) -> bool:
        """Whether one instruction loads some lanes of a vector."""
        return self.has("avx")

    @property
    def pair_lanes(self) -> int:
        """The sums of two 16-bit products that one instruction gives; 0 if there is no such instruction."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4 * self.is_x86

    @property
    def byte_lanes(self) -> int:
        """The same for sums of four 8-bit products, which VNNI has."""
        return 16 if self.has("avx512vnni") else 8 * self.has("avxvnni")

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or self.has("f16c")

    @property
    def attributes(self) -> str:
        """Those of a kernel: whole vectors, which never straddle a cache line when they go to the stack."""
        return f'alignstack({self.vector_bytes}) "min-legal-vector-width"="{8 * self.vector_bytes}"'


def core_count() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    import loky

    return loky.cpu_count()


@cache
def host() -> InstructionSet:
    return InstructionSet(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )
