"""The table that prices operations and memory accesses, in pJ and mm²."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.architecture import Circuit, Compute, Storage
from pmlang.backends.documents import Field, read_document

DEFAULT_TABLE = Path(__file__).with_suffix(".yaml")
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
            rows = [(size, *prices) for size, own, *prices in self.sram if own == word]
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
