"""A compiled program, and the cycles, energy and area of simulating it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pmlang.backends.architecture import EnergyTable, Prices, load_energy_table
from pmlang.backends.tabla.code import MNEMONICS, NOWHERE, RECEIVE, SEND, Code, as_json, as_text
from pmlang.backends.tabla.hardware import IS_NONLINEAR, MEMORIES, Medium, Memory, Tabla
from pmlang.backends.tabla.simulator import Execution, execute
from pmlang.errors import UnknownNameError
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array
from pmlang.lang.node import Node
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.calling import require_one_meaning
from pmlang.progress import working

_CLOCK_HZ = 1e9  # as GeneSys has by default, so that the two compare
_FORMS = {"json": as_json, "text": as_text}

_SLOW = ("truediv", "floordiv", "mod", "pow")


@dataclass(frozen=True, eq=False)
class TablaProgram:
    code: Code
    critical_path: int
    source: LoweredGraph | None = None  # it knows which values form one array, as the code doesn't

    def __repr__(self) -> str:
        return f"TablaProgram({self.code.name!r}, {self.operations:,} operations)"

    @property
    def operations(self) -> int:
        return int(np.count_nonzero(self.code.codes < SEND))

    @property
    def lower_bound(self) -> int:
        """In cycles: the greater of the critical path and the operations per element."""
        return max(self.critical_path, ceil_div(self.operations, self.code.config.elements))

    @working("Listing the TABLA program")
    def emit(self, kind: str = "json") -> str:
        """Every element's program, as "json" or "text"."""
        if kind not in _FORMS:
            raise UnknownNameError(f"a TABLA program is emitted as 'json' or 'text', not {kind!r}")
        return _FORMS[kind](self.code)

    @working("Simulating TABLA")
    def simulate(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> Simulation:
        """Execute the program. Without feeds there are no outputs, only the timing."""
        if feeds is None and not named:
            return Simulation(self, {}, self._execution.cycles)
        given = {key.name if isinstance(key, Node) else key: value for key, value in (feeds or {}).items()}
        outputs = self._execution.outputs(given | named)
        if self.source is not None:
            require_one_meaning(self.source, list(outputs), given | named)
        return Simulation(self, outputs, self._execution.cycles)

    @cached_property
    def _execution(self) -> Execution:
        return execute(self.code, self.architecture)

    @cached_property
    def architecture(self) -> Tabla:
        return Tabla(self.code.config)


@dataclass(frozen=True, eq=False)
class Simulation:
    program: TablaProgram
    outputs: dict[str, Array]
    compute_cycles: int
    energy_table: EnergyTable = field(default_factory=load_energy_table)
    host_cycles = 0

    @property
    def load_cycles(self) -> int:
        """The global bus brings the values in, one a cycle, before the schedule starts."""
        loaded = len(np.unique(self.program.code.loads[2]))
        return loaded and loaded + self.program.code.config.global_bus_latency

    @property
    def cycles(self) -> int:
        return self.load_cycles + self.compute_cycles

    @property
    def seconds(self) -> float:
        return self.cycles / _CLOCK_HZ

    @property
    def dram_bytes(self) -> int:
        code = self.program.code
        moved = len(np.unique(code.loads[2])) + sum(places[0].size for places in code.results.values())
        return ceil_div(moved * code.config.data_width, 8)

    @cached_property
    def _prices(self) -> Prices:
        return Prices(self.program.architecture.graph_parts, self.energy_table)

    @property
    def area_by_component(self) -> dict[str, float]:
        return self._prices.areas

    @property
    def area_mm2(self) -> float:
        return sum(self.area_by_component.values())

    @cached_property
    def energy_by_component(self) -> dict[str, float]:
        leakage = self.energy_table.leakage_pj(self.area_mm2, self.seconds)
        dynamic = energies(self.program.code, self.program.architecture, self.dram_bytes, self._prices)
        return dynamic | {"leakage": leakage}

    @property
    def energy_pj(self) -> float:
        return sum(self.energy_by_component.values())

    def priced(self, energy_table: Any) -> Simulation:
        """The same run, with energy and area from another table: a YAML file, or a dict."""
        return replace(self, energy_table=load_energy_table(energy_table))

    def __repr__(self) -> str:
        return f"Simulation({self.cycles:,} cycles, lower bound {self.program.lower_bound:,})"

    def report(self) -> dict[str, Any]:
        """The figures of the run, ready for JSON."""
        code, config, cycles = self.program.code, self.program.code.config, max(self.cycles, 1)
        loaded = len(np.unique(code.loads[2]))
        busy = np.bincount(code.elements[code.codes < SEND], minlength=config.elements)
        sends = {medium.name.lower(): int(np.count_nonzero(code.codes == SEND + medium)) for medium in Medium}
        channels = zip(sends, config.channel_counts)
        totals = {
            "cycles": self.cycles,
            "host_cycles": self.host_cycles,
            "seconds": self.seconds,
            "lower_bound": self.program.lower_bound,
            "operations": self.program.operations,
            "utilisation": self.program.operations / (cycles * config.elements),
            "dram_bytes": self.dram_bytes,
            "macs": int(np.count_nonzero(code.codes == MNEMONICS.index("mul"))),
        }
        dynamic_pj = self.energy_pj - self.energy_by_component["leakage"]
        return totals | {
            "energy_pj": self.energy_pj,
            "area_mm2": self.area_mm2,
            "energy_by_component": self.energy_by_component,
            "area_by_component": self.area_by_component,
            "energy_table": self.energy_table.name,
            "counts": count_events(code),
            "load_cycles": self.load_cycles,
            "compute_cycles": self.compute_cycles,
            "critical_path": self.program.critical_path,
            "element_utilisation": (busy / cycles).tolist(),
            "transfers": sends,
            "bus_utilisation": {name: sends[name] / (cycles * count) for name, count in channels},
            "loaded_values": loaded,
            "loaded_copies": code.loads.shape[1],
            "memory_words": code.memory_words,
            "on_chip_bytes": self.program.architecture.on_chip_bytes,
            "layers": [{"name": code.name, "energy_pj": dynamic_pj} | totals],
        }


def count_events(code: Code) -> dict[str, dict[str, int]]:
    """By part and event. Reads and writes are in words, and include the loading."""
    ran = np.bincount(code.codes, minlength=len(MNEMONICS))
    is_slow = IS_NONLINEAR | np.isin(MNEMONICS[:SEND], _SLOW)
    multiplies, slow = int(ran[MNEMONICS.index("mul")]), int(ran[:SEND][is_slow].sum())
    counts = {"alu": {"add": int(ran[:SEND].sum()) - multiplies - slow, "multiply": multiplies, "slow": slow}}
    results = [places[1].ravel() for places in code.results.values()]
    addresses = {
        "read": np.concatenate([code.reads.ravel(), *results]),
        "write": np.append(code.writes, code.loads[1]),
    }
    for memory in Memory:
        counts[memory.name.lower()] = {
            event: int(np.count_nonzero((used != NOWHERE) & (used % len(Memory) == memory)))
            for event, used in addresses.items()
        }
    return counts | {
        "instructions": {"read": len(code.codes)},
        "buses": {"send": int(ran[SEND:RECEIVE].sum())},
    }


def energies(code: Code, machine: Tabla, dram_bytes: int, prices: Prices) -> dict[str, float]:
    word_bits = {name: machine.get_subgraph_node(f"pe0.{name}").width for name in MEMORIES}
    counts = {
        (part, event): count * word_bits.get(part, 1)
        for part, events in count_events(code).items()
        for event, count in events.items()
    }
    return prices.energies(counts | {("DRAM", "read"): 8 * dram_bytes})
