"""The CPU target: kernels rendered as LLVM IR with explicit vectors, and run by a pool of native threads.

`complex_numbers`, `layouts` and `winograd` rewrite the Program, and `chains` joins its kernels.
`costs` chooses a Schedule for a kernel's loop `nests`. `operands` copies what its tiles reuse, and `tasks`
cuts it up for the caches and the threads. `render` (or `chain_render`), `folds`, `evaluator` and `stores`
write the IR of one task with the `assembler`, and `jit` compiles and links it. `runner` gives each tensor its
`memory`, and `steps` hands the whole plan to the `pool`.
"""

from functools import cache

from pmlang.backends.cpu.device import CpuDevice

__all__ = ["CpuDevice", "default_device"]


@cache
def default_device() -> CpuDevice:
    return CpuDevice()
