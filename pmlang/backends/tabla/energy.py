"""Counts of a TABLA program's operations and accesses, and their prices."""

from __future__ import annotations

import numpy as np

from pmlang.backends.energy import EnergyTable, memory_price
from pmlang.backends.tabla.code import MNEMONICS, NOWHERE, RECEIVE, SEND, Code
from pmlang.backends.tabla.config import IS_NONLINEAR, Config, Memory

_INSTRUCTION_BITS = 64
_MEMORIES = (*(memory.name.lower() for memory in Memory), "instructions")
# An estimate: a quotient or an elementary function is a short polynomial, or a few Newton steps.
_SLOW_MULTIPLY_ADDS = 4
_SLOW = ("truediv", "floordiv", "mod", "pow")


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
            event: int(np.count_nonzero((own != NOWHERE) & (own % len(Memory) == memory)))
            for event, own in addresses.items()
        }
    return counts | {
        "instructions": {"read": len(code.codes)},
        "buses": {"send": int(ran[SEND:RECEIVE].sum())},
    }


def _memory_prices(config: Config, table: EnergyTable) -> dict[str, tuple[float, float, float]]:
    """To read a word, to write one, and the area of one element's."""
    prices = {}
    for name, depth in zip(_MEMORIES, config.depths):
        word = _INSTRUCTION_BITS if name == "instructions" else config.data_width
        read, write, mm2 = memory_price(table, depth * word, word)
        prices[name] = read * word, write * word, mm2
    return prices


def areas(config: Config, table: EnergyTable) -> dict[str, float]:
    """The first element of each unit has a second multiply-adder, for elementary functions."""
    alu = table.multiply_add(*[config.data_width] * 3).mm2 * (config.elements + config.num_pus)
    return {"alu": alu} | {
        name: own[2] * config.elements for name, own in _memory_prices(config, table).items()
    }


def energies(code: Code, dram_bytes: int, table: EnergyTable) -> dict[str, float]:
    width = code.config.data_width
    prices = {
        "alu": {
            "add": table.adder(width).pj,
            "multiply": table.multiplier(width, width).pj,
            "slow": _SLOW_MULTIPLY_ADDS * table.multiply_add(width, width, width).pj,
        },
        "buses": {"send": table.register(width).pj},
        **{
            name: {"read": own[0], "write": own[1]}
            for name, own in _memory_prices(code.config, table).items()
        },
    }
    found = {
        part: sum(count * prices[part][event] for event, count in events.items())
        for part, events in count_events(code).items()
    }
    return found | {"DRAM": 8 * dram_bytes * table.dram_pj_per_bit}
