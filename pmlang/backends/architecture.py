"""An accelerator as a graph of memories, compute units and links, and the table that prices them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import networkx as nx
import numpy as np

from pmlang.backends.settings import Field, read_document
from pmlang.errors import ConfigError, UnknownNameError


@dataclass(frozen=True)
class Storage:
    """A memory. A row is one element of `width` bits from each bank."""

    name: str
    depth: int
    width: int
    banks: int = 1
    on_chip: bool = True
    _: KW_ONLY
    copies: int = 1  # each is of the full size
    is_double_buffered: bool = False  # whether it keeps half of its rows for the next tile
    area: float | None = None  # of one copy, where the energy table isn't to give it
    component: str = ""  # the name in reports, which like parts share, if it isn't their own

    @property
    def size(self) -> int:
        """In bits."""
        return self.depth * self.width * self.banks

    @property
    def size_bytes(self) -> int:
        return self.size // 8


class Circuit(NamedTuple):
    """Arithmetic that the energy table prices. A fractional count is a share of what several elements use."""

    kind: Literal["multiplier", "adder", "register"]
    bits: float
    times: float = 1


@dataclass(frozen=True)
class Compute:
    """A grid of processing elements. Each has the `circuits`, and an event switches those that it lists."""

    name: str
    dimensions: tuple[int, ...]
    _: KW_ONLY
    circuits: tuple[Circuit, ...] = ()
    events: Mapping[str, tuple[Circuit, ...]] = field(default_factory=dict, hash=False)
    area: float | None = None  # of one element, in place of its circuits'
    component: str = ""


class Architecture:
    """A named group of parts, which may be groups too.

    `graph` has a node for each Storage and Compute at any depth, under its name and with the attribute
    `part`. Each edge has a `bandwidth`, in bits a cycle, and a `latency`, in cycles. Compilers, simulators
    and prices all take their facts from that graph.
    """

    def __init__(self, name: str, *parts: Storage | Compute | Architecture) -> None:
        self.name = name
        self.parts = parts
        self.graph: nx.DiGraph[str] = nx.DiGraph(name=name)
        for part in parts:
            if isinstance(part, Architecture):
                self.graph.update(part.graph.edges(data=True), part.graph.nodes(data=True))
            else:
                self.graph.add_node(part.name, part=part)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}: {', '.join(part.name for part in self.parts)})"

    def connect(self, source: str, target: str, bandwidth: int, latency: int = 0, both: bool = False) -> None:
        self.graph.add_edge(source, target, bandwidth=bandwidth, latency=latency)
        if both:
            self.graph.add_edge(target, source, bandwidth=bandwidth, latency=latency)

    @property
    def graph_parts(self) -> list[Storage | Compute]:
        """Those at any depth, as the graph has them now."""
        return [facts["part"] for facts in self.graph.nodes.values()]

    def descendants(self) -> Iterator[Storage | Compute | Architecture]:
        pending = list(reversed(self.parts))
        while pending:
            yield (part := pending.pop())
            if isinstance(part, Architecture):
                pending += reversed(part.parts)

    def get_subgraph_node(self, name: str) -> Any:
        """The part with this name, at any depth."""
        if name in self.graph:
            return self.graph.nodes[name]["part"]
        groups = {part.name: part for part in self.descendants() if isinstance(part, Architecture)}
        if name not in groups:
            known = [*self.graph, *groups]
            raise UnknownNameError.among(name, known, f"the architecture '{self.name}' has no part")
        return groups[name]

    def link(self, source: str, target: str) -> Mapping[str, Any]:
        if not self.graph.has_edge(source, target):
            raise ConfigError(f"the architecture '{self.name}' has lost its link from {source} to {target}")
        return self.graph.edges[source, target]

    def check_edits(self, built: nx.DiGraph[str]) -> None:
        """`built` is the graph that this one's facts make. An edit that it doesn't repeat would be lost."""
        for ours, theirs in ((self.graph.nodes, built.nodes), (self.graph.edges, built.edges)):
            for key in (*ours, *theirs):
                if key not in ours or key not in theirs or not theirs[key].items() <= ours[key].items():
                    what = f"part {key}" if isinstance(key, str) else "link from {} to {}".format(*key)
                    raise ConfigError(
                        f"the architecture '{self.name}' was edited, and its {what} doesn't agree with the "
                        "rest: change the config or the file that it was made from"
                    )

    def route(self, *stops: str) -> list[str]:
        """The shortest way for data to visit some parts in turn."""
        path = list(stops[:1])
        for stop in stops[1:]:
            try:
                path += nx.shortest_path(self.graph, path[-1], stop)[1:]
            except nx.NetworkXNoPath:
                raise ConfigError(f"'{self.name}' has no path from {path[-1]} to {stop}") from None
        return path

    @property
    def on_chip_bytes(self) -> int:
        memories = (part for part in self.graph_parts if isinstance(part, Storage) and part.on_chip)
        return sum(memory.size * memory.copies for memory in memories) // 8


DEFAULT_TABLE = Path(__file__).with_name("energy.yaml")
# What a run on GeneSys or on an architecture of the user's reports, under the same names.
RUN_TOTALS = (
    *("cycles", "host_cycles", "seconds", "lower_bound", "macs", "array_use", "dram_bytes"),
    *("energy_pj", "energy_by_component", "area_mm2", "area_by_component"),
)
_COLUMNS = {"add": 3, "multiply": 3, "sram": 5}
Rows = tuple[tuple[float, ...], ...]


class Price(NamedTuple):
    pj: float
    mm2: float


class MemoryPrice(NamedTuple):
    read_pj: float
    write_pj: float
    mm2: float


@dataclass(frozen=True)
class EnergyTable:
    name: str
    sources: tuple[str, ...]
    add: Rows
    multiply: Rows
    sram: Rows
    dram_pj_per_bit: float
    host_pj_per_operation: float
    register_pj_per_bit: float
    register_um2_per_bit: float
    leakage_mw_per_mm2: float
    genesys_control_mm2: float
    genesys_lane_um2_per_bit: float
    genesys_bus_um2_per_bit: float

    def logic(self, circuits: Iterable[Circuit]) -> Price:
        total = np.zeros(2)
        for kind, bits, times in circuits:
            if kind == "register":
                price = [bits * self.register_pj_per_bit, bits * self.register_um2_per_bit]
            elif kind == "adder":
                price = _interpolated(self.add, bits, (1, 1))
            else:
                price = _interpolated(self.multiply, bits, (2, 2))
            total += np.multiply(price, times)
        return Price(float(total[0]), float(total[1]) / 1e6)

    def multiply_add(self, bits: float, other_bits: float, sum_bits: float) -> Price:
        return self.logic([Circuit("multiplier", (bits * other_bits) ** 0.5), Circuit("adder", sum_bits)])

    def memory(self, bits: float, word_bits: float) -> MemoryPrice:
        """Of a word. Beyond the table, energy grows as the word and the size's root; area as the size."""
        by_word = []
        for word in sorted({row[1] for row in self.sram}):
            rows = [(size, *prices) for size, width, *prices in self.sram if width == word]
            by_word.append((word, *_interpolated(rows, bits / 8192, (0.5, 0.5, 1))))
        return MemoryPrice(*_interpolated(by_word, word_bits, (1, 1, 0)))

    @property
    def dram(self) -> MemoryPrice:
        """For each bit."""
        return MemoryPrice(self.dram_pj_per_bit, self.dram_pj_per_bit, 0)

    def leakage_pj(self, mm2: float, seconds: float) -> float:
        return self.leakage_mw_per_mm2 * mm2 * seconds * 1e9


def _interpolated(rows: Sequence[Sequence[float]], at: float, exponents: Sequence[float]) -> list[float]:
    """The other columns where the first is `at`: straight on logarithmic axes, and outside by `exponents`."""
    known, *columns = np.log(sorted(map(tuple, rows))).T
    beyond = np.log(at) - np.clip(np.log(at), known[0], known[-1])
    return [
        float(np.exp(np.interp(np.log(at), known, column) + beyond * exponent))
        for column, exponent in zip(columns, exponents, strict=True)
    ]


def load_energy_table(source: Any = None) -> EnergyTable:
    """From a YAML file or a dict with all the keys of the shipped table, which is the default."""
    if isinstance(source, EnergyTable):
        return source
    return _shipped() if source is None else _read(read_document(source, "the energy table"))


@cache
def _shipped() -> EnergyTable:
    return load_energy_table(DEFAULT_TABLE)


def _read(document: Field) -> EnergyTable:
    keys = list(EnergyTable.__annotations__)
    constants = [key for key in keys if key not in ("name", "sources", *_COLUMNS)]
    fields = document.entries(keys, keys)
    values: dict[str, Any] = {key: fields[key].real() for key in constants}
    for key, count in _COLUMNS.items():
        for row in fields[key].items() or [fields[key]]:
            if len(row.items()) != count:
                raise row.fault(f"{key} needs rows of {count} numbers")
        values[key] = tuple(tuple(cell.real(True) for cell in row.items()) for row in fields[key].items())
    sources = tuple(source.text() for source in fields["sources"].items())
    return EnergyTable(fields["name"].text(), sources, **values)


@lru_cache(256)
def memory_price(table: EnergyTable, bits: int, row_bits: int) -> MemoryPrice:
    """For each bit that is accessed. A row that is wider than any word of the table spans several SRAMs."""
    count = math.ceil(row_bits / max(row[1] for row in table.sram))
    read, write, mm2 = table.memory(bits / count, row_bits / count)
    return MemoryPrice(read * count / row_bits, write * count / row_bits, mm2 * count)


class Prices:
    """The area of each component of an architecture, and the energy of each of its events, by one table."""

    def __init__(self, parts: Iterable[Storage | Compute], table: EnergyTable) -> None:
        self.table, self.areas = table, dict[str, float]()
        self._pj = {("host", "operation"): table.host_pj_per_operation}
        logic = cache(table.logic)
        for part in parts:
            if isinstance(part, Compute):
                events = {event: logic(circuits).pj for event, circuits in part.events.items()}
                mm2, count = logic(part.circuits).mm2, math.prod(part.dimensions)
            else:
                price = (
                    memory_price(table, part.size, part.width * part.banks) if part.on_chip else table.dram
                )
                events, mm2, count = {"read": price.read_pj, "write": price.write_pj}, price.mm2, part.copies
            component = part.component or part.name
            self._pj |= {(component, event): pj for event, pj in events.items()}
            if mm2 := mm2 if part.area is None else part.area:
                self.areas[component] = self.areas.get(component, 0) + mm2 * count

    def energies(self, counts: Mapping[tuple[str, str], float]) -> dict[str, float]:
        """In pJ by component, from counts by component and event. Reads and writes are in bits."""
        return summed({key[0]: count * self._pj[key]} for key, count in counts.items())

    def of_host(self, operations: int, dram_bytes: int) -> dict[str, float]:
        return self.energies({("host", "operation"): operations, ("DRAM", "read"): 8 * dram_bytes})


def summed(breakdowns: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for breakdown in breakdowns:
        for component, value in breakdown.items():
            total[component] = total.get(component, 0) + value
    return total
