"""A folder for a hardware engineer: the design, and a test bench that checks it without pmlang."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pmlang.backends.genesys.architecture.config import Config
from pmlang.backends.genesys.architecture.hardware import Design, define_genesys
from pmlang.backends.genesys.rtl.design import packaged, verilog_files
from pmlang.backends.genesys.rtl.sizes import read_window, reset_cycles, sizes_of
from pmlang.backends.genesys.rtl.verilator import cycle_limit
from pmlang.backends.genesys.simulator.blocks import Block
from pmlang.backends.genesys.simulator.machine import Machine
from pmlang.backends.genesys.simulator.run import Run
from pmlang.backends.genesys.simulator.timing import time_block
from pmlang.errors import UnsupportedError
from pmlang.files import PathLike, write_atomically
from pmlang.ir.dtypes import Array
from pmlang.progress import working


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
