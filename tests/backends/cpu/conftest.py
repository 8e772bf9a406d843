import ctypes
import mmap
import random
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pmlang.backends.cpu import CpuDevice, device
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.machine import InstructionSet, host
from pmlang.backends.cpu.runtime import memory
from pmlang.backends.cpu.scheduling import groups, recipe, rewrites, search, softmax, tasks
from pmlang.backends.kernel.grouping import Group, Limits
from pmlang.backends.loops.verify import verify_nest


def fence(values, at_end=True):
    """A copy that touches a page which may not be read."""
    pages = -(-values.nbytes // mmap.PAGESIZE) + 2
    room = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(room.ctypes.data + page * mmap.PAGESIZE)
        size = ctypes.c_size_t(mmap.PAGESIZE)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(address, size, 1, ctypes.byref(ctypes.c_ulong()))
        else:
            assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
    start = (pages - 1) * mmap.PAGESIZE - values.nbytes if at_end else mmap.PAGESIZE
    copy = room[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def poisoned(size):
    """Memory that shows as NaN if it is read before it is written, and that faults just past its end."""
    return fence(np.full(size, 0xFF, np.uint8))


@pytest.fixture(scope="session")
def fenced():
    return lambda feeds, at_end=True: {name: fence(np.asarray(each), at_end) for name, each in feeds.items()}


# So that small programs meet what large ones do.
LOW_THRESHOLDS = {
    groups: {
        "LIMITS": Limits(far_bytes=1, row_bytes=1 << 16, fewest_rows=3, halo_operations=10**6),
        "_BLOCK_BYTES": 512,
        "_SHARING_ROWS": 6,
        "_FOLDED_ROWS": 12,
        "_ROWS_PER_HALO_ROW": 1,
        "_WORTH_SHARING": 2,
        "_POINTS_PER_RESULT": 1,
        "_MOST_TURNS": 3,
    },
    search: {"_HOPELESS": 1e9},
    recipe: {"_LONG_SUM": 8, "_RUN": 4, "_WORTH_AN_INTERIOR": 1, "_CACHED_BYTES": 0, "_FAR_BYTES": 64},
    softmax: {"_WORTH_A_PASS": 0, "_WORTH_SKIPPING": 2},
    rewrites: {"_REUSE_TO_TEST": 1},
    device: {"_WORTH_COMPILING": 1},
    memory: {"_LARGE": 0, "allocate": poisoned},
    tasks: {"_TASK_CYCLES": 3, "_CACHE_BYTES": 256},
}


@dataclass(frozen=True)
class Wayward(CpuBackend):
    """Takes any schedule, and splits any reduction that it may."""

    seed: int = 0

    @property
    def signature(self):
        return f"{super().signature} {self.seed}"

    def group(self, kernels, results):
        return super().group(kernels, results) if self.seed % 2 else kernels

    def _render(self, nest, schedule, kernel):
        verify_nest(nest, kernel.tensors)
        return super()._render(nest, schedule, kernel)

    def schedules(self, kernel):
        if isinstance(kernel, Group):
            return super().schedules(kernel)
        chance = random.Random(f"{self.seed}{kernel}")
        schedule = replace(chance.choice(search.ranked(kernel, self.isa)), cycles=chance.choice([0, 9, 999]))
        return [replace(schedule, parts=tasks.parts_for(kernel, schedule))]


@dataclass(frozen=True)
class Widened(InstructionSet):
    """The host, with schedules for another width of vector. LLVM splits or pads them."""

    vector_bytes: int = 16
    registers: int = 32


@pytest.fixture(scope="session")
def wayward_device():
    @contextmanager
    def make(seed, vector_bytes):
        made = CpuDevice(threads=3)
        isa = Widened(host().triple, host().cpu, host().features, vector_bytes)
        made.backend = Wayward(isa, None, seed=seed)
        with pytest.MonkeyPatch.context() as patch:
            for module, settings in LOW_THRESHOLDS.items():
                for name, value in settings.items():
                    patch.setattr(module, name, value)
            yield made

    return make
