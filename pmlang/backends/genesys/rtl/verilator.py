"""Building the design with Verilator, and running programs on it."""

from __future__ import annotations

import hashlib
import mmap
import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from pmlang.backends.genesys import conventions
from pmlang.backends.genesys.architecture import isa
from pmlang.backends.genesys.architecture.config import Config
from pmlang.backends.genesys.architecture.isa import ProgramError
from pmlang.backends.genesys.rtl.design import packaged, verilog_files
from pmlang.backends.genesys.rtl.sizes import Sizes, read_window, reset_cycles, sizes_of
from pmlang.backends.genesys.simulator.blocks import Block
from pmlang.backends.genesys.simulator.machine import Machine
from pmlang.backends.genesys.simulator.memories import Memory
from pmlang.backends.genesys.simulator.timing import STAGES, BlockTiming, time_block
from pmlang.backends.planning import cache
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
        *(Path(module.__file__ or "") for module in (isa, conventions)),
    ]
    sources = [path.read_bytes() for path in sorted(files)]
    return hashlib.sha256(ascii((parts, sources, platform.machine())).encode()).hexdigest()


def _build(sizes: Sizes, traces: bool, version: str, folder: str) -> bytes:
    files = verilog_files(sizes) | {name: packaged(f"bench/{name}") for name in _BENCH_FILES}
    for name, text in files.items():
        Path(folder, name).write_text(text)
    options = f"""--cc --exe --top-module system -GWIDTH={8 * sizes.bus_bytes} -DHOST_MEMORY -O3
        --x-assign fast -Wno-fatal -Wno-lint -Wno-style --unroll-count 1 --Mdir . -o design
        -CFLAGS -DBUS_BYTES={sizes.bus_bytes} {"--trace" * traces}"""
    _tool("verilator", *options.split(), *files, folder=folder)
    # Verilator's own library takes as long to compile as a small design, and is the same for all.
    runtime_key = hashlib.sha256(
        ascii(("Verilator's library", version, traces, platform.machine())).encode()
    ).hexdigest()
    for name, code in (runtime := cache.read(runtime_key) or {}).items():
        Path(folder, name).write_bytes(code)
    jobs = f"-j{os.environ.get('PMLANG_BUILD_JOBS') or min(os.cpu_count() or 1, 8)}"
    _tool("make", "-f", "Vsystem.mk", jobs, "OPT_FAST=-O1", "OPT_GLOBAL=-O1", folder=folder)
    if not runtime:
        cache.write(runtime_key, {path.name: path.read_bytes() for path in Path(folder).glob("verilated*.o")})
    return Path(folder, "design").read_bytes()


def build(config: Config, options: Rtl) -> bytes:
    """The program that simulates a config's design, from the cache if it is there."""
    return _program(sizes_of(config), options.waveform is not None)


@lru_cache(maxsize=4)
def _program(sizes: Sizes, traces: bool) -> bytes:
    version = toolchain()
    key = _key(sizes, traces, version)
    if (code := cache.read(key)) is None:
        with (
            tempfile.TemporaryDirectory() as folder,
            working(f"Building the {sizes.lanes} x {sizes.lanes} design with Verilator"),
        ):
            cache.write(key, code := _build(sizes, traces, version, folder))
    return code


class _Status(NamedTuple):
    done: int = 1
    fault: int = 0
    overflow: int = 0
    cycles: int = 0
    words_read: int = 0
    words_written: int = 0


class HardwareMachine(Machine):
    """Runs each block on the Verilated design, which pauses after it, and keeps what the hardware counted.

    Use it in a `with` block, whose end completes the waveform even if the run fails. The design has a process
    of its own, since its compiler's C++ library may not be the one that Python has loaded.
    """

    def __init__(self, config: Config, memory: Memory, address: int, words: int, options: Rtl) -> None:
        super().__init__(config, memory, address, words)
        self.options, self.timings = options, list[BlockTiming]()
        self.on_progress = lambda cycles: None
        self._status = _Status()
        code, stall = build(config, options), round(options.stalls * _STALL_STEPS)
        inputs = [address, words, read_window(config), config.dram_bits, config.dram_latency, stall]
        with ExitStack() as resources:
            program = Path(resources.enter_context(tempfile.TemporaryDirectory()), "design")
            program.write_bytes(code)
            program.chmod(0o700)
            shared = [self._share_memory(resources.enter_context(tempfile.TemporaryFile()))]
            command = [
                program,
                *shared,
                memory.bytes.size,
                *inputs,
                options.seed % 2**32,
                reset_cycles(config),
            ]
            if options.waveform is not None:
                shared.append(resources.enter_context(replacing(options.waveform)).fileno())
                command.append(f"/dev/fd/{shared[-1]}")
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                list(map(str, command)), stdin=pipe, stdout=pipe, text=True, pass_fds=shared
            )
            self._process, self._resources = resources.enter_context(process), resources.pop_all()

    def _share_memory(self, file: IO[bytes]) -> int:
        memory = self.memory
        file.writelines([memory.bytes.data, memory.written.data])
        file.flush()
        contents, flags = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(2, -1)
        memory.bytes, memory.written = contents, flags.view(bool)
        return file.fileno()

    def _answer(self) -> list[int]:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise DeviceError(f"the hardware's simulation stopped, with status {self._process.wait()}")
        return [int(number) for number in line.split()]

    def __enter__(self) -> HardwareMachine:
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    def _execute(self, block: Block) -> bool:
        before, model = self._status, time_block(block, self.config)
        limit = cycle_limit(model.cycles) / (1 - self.options.stalls)
        while True:
            print(_SLICE_CYCLES, file=self._process.stdin, flush=True)
            status = self._status = _Status(*self._answer())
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
        counted = [self._answer() for _ in STAGES]
        changes = np.full((len(STAGES), max(map(len, counted)) // 2 * 2 + 2), start + cycles, np.int64)
        for row, times in zip(changes, counted):
            row[: len(times)] = times
        return (changes - start).reshape(len(STAGES), -1, 2).swapaxes(0, 1)
