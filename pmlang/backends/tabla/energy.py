"""Counts of a TABLA program's operations and accesses, and their prices."""

from __future__ import annotations

import numpy as np

from pmlang.backends.architecture import Prices
from pmlang.backends.tabla.code import MNEMONICS, NOWHERE, RECEIVE, SEND, Code
from pmlang.backends.tabla.config import IS_NONLINEAR, Memory
from pmlang.backends.tabla.hardware import MEMORIES, Tabla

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
