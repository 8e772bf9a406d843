"""The CPU target: kernels rendered as LLVM IR with explicit vectors, and run by a pool of native threads.

- `complex_numbers`, `layouts` and `winograd` rewrite the Program, and `chains` joins its kernels.
- `search` chooses a Schedule for a kernel's loop `nests`, by their `costs`.
- `column_folds`, `integer_sums`, `rewrites` and `scatters` restate a kernel.
- `operands` copies what its tiles reuse, and `tasks` cuts it up for the caches and the threads.
- `render` or `chain_render`, then `folds`, `evaluator` and `stores`, write a task's IR with the `assembler`.
- `jit` compiles and links that, `runner` finds the arrays, and `steps` hands the whole plan to the `pool`.
"""

from functools import cache

from pmlang.backends.cpu.device import CpuDevice

__all__ = ["CpuDevice", "default_device"]


@cache
def default_device() -> CpuDevice:
    return CpuDevice()
