"""How a rendered kernel is called."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from pmlang.backends.cpu.codegen.assembler import POINTER
from pmlang.ir import Site
from pmlang.ir.dtypes import INT64

ENTRY = "kernel"
OPTIMISE = "; optimise\n"  # the first line of a source that LLVM's optimiser should see
# The tensors' addresses, the task, the context and the thread.
PARAMETERS = (POINTER, INT64, POINTER, INT64)
# The context's words: the number from 1 of the first check that failed, its position, the address of
# scratch memory, each thread's bytes of that, and the address of the open sizes' values.
FAILED_CHECK, FAILED_POSITION, SCRATCH, SCRATCH_BYTES, SIZES = range(5)
# The array that stands in for padding.
ZEROS, ZERO_BYTES = "zeros", 1 << 16
CACHE_LINE = 64


class Check(NamedTuple):
    """A subscript that is tested at run time."""

    extent: int
    site: Site


@dataclass(frozen=True)
class Launch:
    tasks: int
    checks: tuple[Check, ...]  # by their numbers
    scratch: int = 0  # bytes for each thread
