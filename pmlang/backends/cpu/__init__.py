"""The CPU target: kernels rendered as LLVM IR with explicit vectors, and run by a pool of native threads.

- `complex_numbers` and `layouts` rewrite the Program, and `rewrites` and `integer_sums` restate a kernel.
- `search` chooses a Schedule for a kernel's iteration `spaces`, by their `costs`. `operands` copies what its
  tiles reuse, and `tasks` cuts it up for the caches and the threads.
- `recipe` turns those choices into transforms of a loop nest. `groups` and `winograd` join several nests.
- `render`, with `evaluator`, `registers` and `stores`, writes a nest's IR through the `assembler`.
- `jit` compiles and links that, `runner` finds the arrays, and `steps` hands the whole plan to the `pool`.
"""

from functools import cache

from pmlang.backends.cpu.device import CpuDevice

__all__ = ["CpuDevice", "default_device"]


@cache
def default_device() -> CpuDevice:
    return CpuDevice()
