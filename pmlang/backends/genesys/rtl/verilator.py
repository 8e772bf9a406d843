"""The design as Verilog: runs of it under Verilator, and a test bench that checks it without pmlang."""

from __future__ import annotations

import hashlib
import importlib.util
import mmap
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from importlib import resources
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.codegen import Compiled
from pmlang.backends.genesys.config import Config, Design, define_genesys
from pmlang.backends.genesys.isa import ProgramError
from pmlang.backends.genesys.rtl.sizes import Sizes, read_window, reset_cycles, sizes_of
from pmlang.backends.genesys.simulator.blocks import Block, block_length
from pmlang.backends.genesys.simulator.machine import Machine
from pmlang.backends.genesys.simulator.memories import Memory
from pmlang.backends.genesys.simulator.report import Simulation
from pmlang.backends.genesys.simulator.run import Run, memory_with_words
from pmlang.backends.genesys.simulator.timing import STAGES, BlockTiming, time_block
from pmlang.backends.planning import cache
from pmlang.errors import ConfigError, DeviceError, UnsupportedError
from pmlang.files import PathLike, replacing, write_atomically
from pmlang.ir.dtypes import Array
from pmlang.progress import counting, working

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
    files = [*here.glob("*.*"), *here.glob("bench/*.*"), Path(isa.__file__)]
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
        inputs += [options.seed % 2**32, reset_cycles(config)]
        with ExitStack() as resources:
            program = Path(resources.enter_context(tempfile.TemporaryDirectory()), "design")
            program.write_bytes(code)
            program.chmod(0o700)
            shared = [self._share_memory(resources.enter_context(tempfile.TemporaryFile()))]
            command = [program, *shared, memory.bytes.size, *inputs]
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


def packaged(name: str) -> str:
    """One of the files that are written by hand, and not generated."""
    return resources.files(__package__).joinpath(name).read_text()


def verilog_files(sizes: Sizes) -> dict[str, str]:
    """A file for each module, by name. The top one is genesys_top."""
    if importlib.util.find_spec("amaranth") is None:
        raise DeviceError("generating hardware needs Amaranth: install pmlang with its extra, as '.[rtl]'")
    from pmlang.backends.genesys.rtl.top import Top
    from pmlang.backends.genesys.rtl.units import Library

    modules = Library(Top(sizes)).verilog() | {"genesys_ram": packaged("genesys_ram.v")}
    return {f"{name}.v": text for name, text in sorted(modules.items())}


def simulate_on_rtl(compiled: Compiled, run: Run | None, options: Rtl) -> Simulation:
    """No cycle depends on a value, so without a run's data the words run on a memory of zeros."""
    if not compiled.words:
        raise UnsupportedError(
            "nothing in the model runs on GeneSys, so there is nothing to run on its hardware"
        )
    expected = sum(layer.cycles for layer in Simulation(compiled, None).layers)
    memory = run.memory if run else memory_with_words(compiled)
    machine = HardwareMachine(compiled.config, memory, compiled.entry, block_length(compiled.words), options)
    with machine, counting("Running the hardware's cycles") as report:
        machine.on_progress = lambda cycles: report(cycles, max(cycles, expected))
        if run:
            run.machine = machine
            return Simulation(compiled, run.finish(), machine.timings)
        while machine.link:
            machine.run_block()
        return Simulation(compiled, None, machine.timings)


class _Recorder(Machine):
    """The simulator, noting the bus words that change before each block, and those that change in it."""

    def __init__(self, machine: Machine) -> None:
        assert machine.link
        super().__init__(machine.config, machine.memory, *machine.link)
        self.known, self.cycles, self.lists = self._words(), 0, list[str]()

    def _words(self) -> Array:
        bus, data = self.config.bus_bytes, self.memory.bytes
        return np.pad(data, (0, -data.size % bus)).reshape(-1, bus)

    def _note_changes(self) -> None:
        known, self.known = self.known, self._words()
        changed = np.flatnonzero((known.view("<u4") != self.known.view("<u4")).any(1))
        lines = (
            f"{index:x} {value}\n"
            for index, value in zip(changed.tolist(), _hex(self.known[changed]).split())
        )
        self.lists.append(f"{changed.size:x}\n{''.join(lines)}")

    def _execute(self, block: Block) -> bool:
        self._note_changes()
        overflowed = super()._execute(block)
        self._note_changes()
        self.cycles += time_block(block, self.config).cycles
        return overflowed


def _hex(words: Array) -> str:
    """A word a line, with its last byte first."""
    return words[:, ::-1].tobytes().hex("\n", words.shape[1]) + "\n"


def bench_files(run: Run) -> dict[str, str]:
    """For a run whose inputs are in its memory, and that hasn't started."""
    config, entry = run.machine.config, run.machine.link
    if not entry or not entry.words:
        raise UnsupportedError(
            "nothing in the model runs on GeneSys, so a test bench would have nothing to check"
        )
    run.machine = recorder = _Recorder(run.machine)
    image = _hex(recorder.known)
    run.finish()
    settings = {
        "WIDTH": 8 * config.bus_bytes,
        "WORDS": len(recorder.known),
        "BLOCKS": recorder.blocks_run,
        "ENTRY_ADDRESS": f"32'd{entry.address}",
        "ENTRY_WORDS": entry.words,
        "DRAM_BW": config.dram_bits,
        "DRAM_LATENCY": config.dram_latency,
        "READ_WINDOW": read_window(config),
        "RESET_CYCLES": reset_cycles(config),
        "CYCLE_LIMIT": f"64'd{cycle_limit(recorder.cycles)}",
    }
    return {name: packaged(f"bench/{name}") for name in ("bench.sv", "system.sv", "dram.sv", "run.sh")} | {
        "settings.svh": "".join(f"localparam {name} = {value};\n" for name, value in settings.items()),
        "image.hex": image,
        "blocks.txt": "".join(recorder.lists),
    }


def save_design(folder: PathLike, config: Config, bench: Mapping[str, str]) -> list[Path]:
    files = verilog_files(sizes_of(config)) | {f"bench/{name}": text for name, text in bench.items()}
    for name, text in files.items():
        write_atomically(Path(folder, name), text)
    return [Path(folder, name) for name in files]


@working("Generating the hardware")
def save_rtl(folder: PathLike, config: Design = None) -> list[Path]:
    """Write the Verilog of a design into a folder, a file for each module, and give the files' paths."""
    return save_design(folder, define_genesys(config).config, {})
