"""Building the design with Verilator, and running programs on it."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache as once
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.genesys.blocks import Block
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.isa import ProgramError
from pmlang.backends.genesys.machine import Machine
from pmlang.backends.genesys.memories import Memory
from pmlang.backends.genesys.rtl.design import packaged, verilog_files
from pmlang.backends.genesys.rtl.sizes import Sizes, read_window, reset_cycles, sizes_of
from pmlang.backends.genesys.timing import STAGES, BlockTiming, time_block
from pmlang.backends.kernel import cache
from pmlang.errors import ConfigError, DeviceError
from pmlang.files import PathLike, replacing
from pmlang.progress import working

_BENCH_FILES = ("dram.sv", "system.sv", "harness.cpp")
_SLICE_CYCLES = 20_000  # between two reports of progress, and two chances to interrupt
_STALL_STEPS = 256  # dram.sv compares a random byte


@dataclass(frozen=True)
class Rtl:
    """How to run on the hardware. `stalls` is the share of cycles in which each AXI channel stalls."""

    waveform: PathLike | None = None
    stalls: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.stalls <= 0.99:
            raise ConfigError(f"stalls is a share of the cycles, from 0 to 0.99, not {self.stalls!r}")


def cycle_limit(expected: int) -> int:
    """Without stalls, hardware that runs longer than this has hung."""
    return 4 * expected + _SLICE_CYCLES


def _tool(*command: str, folder: str | None = None) -> str:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise DeviceError(f"{command[0]} couldn't build the hardware:\n{done.stderr[-2000:]}")
    return done.stdout


def toolchain() -> str:
    for name in ("verilator", "make"):
        if shutil.which(name) is None:
            raise DeviceError(
                f"running the hardware needs Verilator 5, make and a C++ compiler, and {name} isn't on the "
                "PATH. Install them: apt install verilator make g++, or brew install verilator"
            )
    version = _tool("verilator", "--version").strip()
    if version.split()[1] < "5":
        raise DeviceError(f"running the hardware needs Verilator 5, and this is {version}")
    return version


def _key(*parts: Any) -> str:
    """The design follows from these files alone, so other changes to pmlang keep a build."""
    here = Path(__file__).parent
    files = [
        *here.glob("*.*"),
        *here.glob("bench/*.*"),
        *(here.parent / f"{name}.py" for name in ("isa", "conventions")),
    ]
    sources = [path.read_bytes() for path in sorted(files)]
    return hashlib.sha256(ascii((parts, sources, os.uname().machine)).encode()).hexdigest()


def _build(sizes: Sizes, traces: bool, version: str, folder: str) -> bytes:
    files = verilog_files(sizes) | {name: packaged(f"bench/{name}") for name in _BENCH_FILES}
    for name, text in files.items():
        Path(folder, name).write_text(text)
    options = f"""--cc --exe --top-module system -GWIDTH={8 * sizes.bus_bytes} -DHOST_MEMORY -O3
        --x-assign fast -Wno-fatal -Wno-lint -Wno-style --unroll-count 1 --Mdir . -o design.so
        -LDFLAGS -shared -CFLAGS -fPIC -CFLAGS -fvisibility=hidden -CFLAGS -DBUS_BYTES={sizes.bus_bytes}
        {"--trace" * traces}"""
    _tool("verilator", *options.split(), *files, folder=folder)
    # Verilator's own library takes as long to compile as a small design, and is the same for all.
    runtime_key = hashlib.sha256(ascii((version, traces, os.uname().machine)).encode()).hexdigest()
    for name, code in (runtime := cache.read(runtime_key) or {}).items():
        Path(folder, name).write_bytes(code)
    jobs = f"-j{os.environ.get('PMLANG_BUILD_JOBS') or min(os.cpu_count() or 1, 8)}"
    _tool("make", "-f", "Vsystem.mk", jobs, "OPT_FAST=-O1", "OPT_GLOBAL=-O1", folder=folder)
    if not runtime:
        cache.write(runtime_key, {path.name: path.read_bytes() for path in Path(folder).glob("verilated*.o")})
    return Path(folder, "design.so").read_bytes()


@once
def _library(sizes: Sizes, traces: bool) -> ctypes.CDLL:
    version = toolchain()
    key = _key(sizes, traces, version)
    with tempfile.TemporaryDirectory() as folder:
        if (code := cache.read(key)) is None:
            with working(f"Building the {sizes.lanes} x {sizes.lanes} design with Verilator"):
                cache.write(key, code := _build(sizes, traces, version, folder))
        (path := Path(folder, f"{key}.so")).write_bytes(code)
        library = ctypes.CDLL(str(path))
    pointer, count = ctypes.c_void_p, ctypes.c_uint64
    library.create.argtypes, library.create.restype = (
        [pointer, pointer, count, pointer, ctypes.c_char_p],
        pointer,
    )
    library.changes.argtypes, library.changes.restype = [pointer, ctypes.c_int, pointer], count
    library.run.argtypes, library.destroy.argtypes = [pointer, count, pointer], [pointer]
    return library


def build(config: Config, options: Rtl) -> ctypes.CDLL:
    """The design for a config, from the cache if it is there."""
    return _library(sizes_of(config), options.waveform is not None)


class _Status(NamedTuple):
    done: int = 1
    fault: int = 0
    overflow: int = 0
    cycles: int = 0
    words_read: int = 0
    words_written: int = 0


class HardwareMachine(Machine):
    """Runs each block on the Verilated design, which pauses after it, and keeps what the hardware counted.

    Use it in a `with` block, whose end completes the waveform even if the run fails.
    """

    def __init__(self, config: Config, memory: Memory, address: int, words: int, options: Rtl) -> None:
        super().__init__(config, memory, address, words)
        self.options, self.timings = options, list[BlockTiming]()
        self.on_progress = lambda cycles: None
        self._library, self._status, self._resources = build(config, options), _Status(), ExitStack()
        stall, dram = round(options.stalls * _STALL_STEPS), (config.dram_bits, config.dram_latency)
        inputs = [
            address,
            words,
            read_window(config),
            *dram,
            stall,
            options.seed % 2**32,
            reset_cycles(config),
        ]
        settings, draft = np.array(inputs, np.uint32), b""
        if options.waveform is not None:
            draft = f"/dev/fd/{self._resources.enter_context(replacing(options.waveform)).fileno()}".encode()
        pointers = memory.bytes.ctypes.data, memory.written.ctypes.data
        self._bench = self._library.create(*pointers, memory.bytes.size, settings.ctypes.data, draft)
        self._resources.callback(self._library.destroy, self._bench)

    def __enter__(self) -> HardwareMachine:
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    def _execute(self, block: Block) -> bool:
        before, model, values = (
            self._status,
            time_block(block, self.config),
            np.zeros(len(_Status._fields), np.uint64),
        )
        limit = cycle_limit(model.cycles) / (1 - self.options.stalls)
        while True:
            self._library.run(self._bench, _SLICE_CYCLES, values.ctypes.data)
            status = self._status = _Status(*values.tolist())
            cycles = status.cycles - before.cycles
            self.on_progress(status.cycles)
            if status.fault:
                raise ProgramError(
                    f"faults in cycle {cycles:,}: it overruns DRAM, or uses an undefined instruction"
                )
            if status.done:
                break
            if cycles > limit:
                raise ProgramError(
                    f"hangs the hardware: it has run {cycles:,} cycles, and should take {model.cycles:,}"
                )
        spans = self._spans(before.cycles, cycles)
        durations, bus = spans[..., 1] - spans[..., 0], self.config.bus_bytes
        self.timings.append(
            BlockTiming(
                cycles=cycles,
                array_steps=model.array_steps,
                busy=int(durations[:, STAGES.index("compute")].sum()),
                read_bytes=(status.words_read - before.words_read) * bus,
                written_bytes=(status.words_written - before.words_written) * bus,
                transfers=model.transfers,
                ends=spans[..., 1],
                durations=durations,
            )
        )
        return bool(status.overflow)

    def _spans(self, start: int, cycles: int) -> Any:
        """By span and stage, its start and its end. Stages with fewer spans are filled with empty ones."""
        counts = [self._library.changes(self._bench, stage, None) for stage in range(len(STAGES))]
        changes = np.full((len(STAGES), max(counts) // 2 * 2 + 2), start + cycles, np.int64)
        for stage, row in enumerate(changes):
            self._library.changes(self._bench, stage, row.ctypes.data)
        return (changes - start).reshape(len(STAGES), -1, 2).swapaxes(0, 1)
