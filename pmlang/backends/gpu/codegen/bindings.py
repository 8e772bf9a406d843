"""A kernel's buffers: how each is declared depends on how the code comes to use it."""

from __future__ import annotations

import re
import zlib
from collections import defaultdict

from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.kernel.form import Kernel
from pmlang.ir import Checked, Tensor

FAULT = "fault"


def fault_code(check: Checked) -> int:
    """What a kernel leaves in the error word when this check fails."""
    return zlib.crc32(ascii((check.site, check.extent)).encode()) | 1


class Bindings:
    """The reads, then the writes, then the error word if the kernel has checks.

    WebGPU lets a writable buffer have one binding, so what is updated in place is read through that.
    """

    def __init__(self, kernel: Kernel, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._aliases = dict(kernel.aliases)
        reads = [tensor for tensor in kernel.reads if tensor not in self._aliases]
        self._names = {tensor: f"in{number}" for number, tensor in enumerate(reads)}
        self._names |= {tensor: f"out{number}" for number, tensor in enumerate(kernel.writes)}
        self._uses: dict[Tensor, set[str]] = defaultdict(set)
        self._atomics: dict[Tensor, str] = {}

    def element(self, tensor: Tensor, position: object) -> str:
        tensor = self._aliases.get(tensor, tensor)
        self._uses[tensor].add("element")
        return f"{self._names[tensor]}[{position}]"

    def vector(self, tensor: Tensor, position: object) -> str:
        tensor = self._aliases.get(tensor, tensor)
        self._uses[tensor].add("vector")
        return f"{self._names[tensor]}x4[{position}]"

    def atomics(self, tensor: Tensor, word: str) -> str:
        self._atomics[tensor] = word
        return self._names[tensor]

    def declare(self, body: str, has_checks: bool) -> tuple[list[str], str]:
        """The declarations, and the body with single elements of vector buffers spelled out."""
        lines = []
        for tensor, name in self._names.items():
            element = self._capabilities.element(tensor.dtype)
            access = "read" if name.startswith("in") else "read_write"
            if "vector" in self._uses[tensor]:
                if "element" in self._uses[tensor]:
                    body = re.sub(rf"\b{name}\[([^]]+)\]", rf"{name}x4[\1 >> 2u][\1 & 3u]", body)
                name, element = f"{name}x4", f"vec4<{element}>"
            elif tensor in self._atomics:
                element = f"atomic<{self._atomics[tensor]}>"
            lines.append(f"var<storage, {access}> {name}: array<{element}>;")
        if has_checks:
            lines.append(f"var<storage, read_write> {FAULT}: atomic<u32>;")
        return [f"@group(0) @binding({number}) {line}" for number, line in enumerate(lines)], body
