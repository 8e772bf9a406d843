"""What the machine is given: each element's instructions and initial memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pmlang.backends.tabla.config import Config, Medium, Memory
from pmlang.backends.tabla.dataflow import Sources
from pmlang.ir.dtypes import Array, DType
from pmlang.ir.scalars import OPCODES

# An instruction's code is a scalar opcode, or one of these plus a Medium.
SEND, RECEIVE = len(OPCODES), len(OPCODES) + len(Medium)
MNEMONICS = (
    *(opcode.name for opcode in OPCODES),
    *(f"{verb}.{medium.name.lower()}" for verb in ("send", "receive") for medium in Medium),
)
NOWHERE = -1


def address(memory: Array | int, word: Array) -> Array:
    return word * len(Memory) + memory


def address_name(place: int) -> str:
    word, memory = divmod(place, len(Memory))
    return f"{Memory(memory).name[0]}{word}"


def phases(codes: Array) -> Array:
    """Within a cycle, operations come first, then sends, then receives."""
    return (codes >= SEND).astype(int) + (codes >= RECEIVE)


@dataclass(frozen=True, eq=False)
class Code:
    """Columns with an entry for each instruction, and then the values that go in and come out."""

    name: str
    config: Config
    cycles: Array
    elements: Array
    codes: Array
    reads: Array  # addresses or NOWHERE, of shape (3, instructions)
    frees: Array  # whether each read is its value's last, and empties the word
    writes: Array  # an address or NOWHERE
    sources: Sources
    loads: Array  # an element, an address and a source's number, of shape (3, words)
    results: Mapping[str, Array]  # an element and an address, of shape (2, *the result's shape)
    result_types: Mapping[str, DType]

    @property
    def memory_words(self) -> dict[str, int]:
        """The most that any element needs of each memory, in the order of `Config.depths`."""
        words, memories = np.divmod(np.append(self.writes, self.loads[1]), len(Memory))
        needs = {memory.name.lower(): int(words[memories == memory].max(initial=-1)) + 1 for memory in Memory}
        return needs | {"instructions": int(np.bincount(self.elements).max(initial=0))}

    def by_element(self, elements: Array) -> list[Array]:
        """For each element, the positions at which a column names it."""
        stops = np.cumsum(np.bincount(elements, minlength=self.config.elements))
        return np.split(np.argsort(elements, kind="stable"), stops[:-1])
