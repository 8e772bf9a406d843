"""What the machine is given, each element's instructions and initial memory, and that as JSON and text."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pmlang.backends.tabla.dataflow import Sources
from pmlang.backends.tabla.hardware import Config, Medium, Memory
from pmlang.ir.dtypes import Array, DType
from pmlang.ir.scalars import OPCODES, Variable, coded_type, from_words

# An instruction's code is a scalar opcode, or one of these plus a Medium.
SEND, RECEIVE = len(OPCODES), len(OPCODES) + len(Medium)
NOWHERE = -1


MNEMONICS = (
    *(opcode.name for opcode in OPCODES),
    *(f"{verb}.{medium.name.lower()}" for verb in ("send", "receive") for medium in Medium),
)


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


def _number(value: Any) -> Any:
    """JSON has no infinity and no NaN, so those are spelled out."""
    return value if math.isfinite(value) else str(value)


def _sources(sources: Sources) -> list[dict[str, Any]]:
    described: list[dict[str, Any]] = [
        {"variable": name, "index": list(index)}
        for name, variable in sources.variables.items()
        for index in np.ndindex(variable.shape)
    ]
    for number, code in enumerate(sources.constant_types.tolist()):
        dtype, weak = coded_type(code)
        value = from_words(sources.constant_words[number : number + 1], dtype).item()
        described.append({"constant": _number(value), "dtype": None if weak else dtype.name})
    return described


def _variable(variable: Variable) -> dict[str, Any]:
    default = variable.default if variable.fixed is None else variable.fixed
    is_number = isinstance(default, int | float | np.ndarray | np.generic)
    return {
        "kind": variable.kind,
        "shape": list(variable.shape),
        "dtype": None if variable.dtype is None else variable.dtype.name,
        "default": [_number(number) for number in np.ravel(default).tolist()] if is_number else None,
    }


def _elements(code: Code) -> Iterator[dict[str, Any]]:
    """What each element is given. A read that empties its word ends in "!"."""
    sources, name = _sources(code.sources), cache(address_name)
    columns = np.vstack([code.cycles, code.codes, code.writes, code.reads, code.frees])
    for number, (positions, loaded) in enumerate(
        zip(code.by_element(code.elements), code.by_element(code.loads[0]))
    ):
        yield {
            "element": number,
            "unit": number // code.config.pes_per_pu,
            "loads": [
                {"to": name(place)} | sources[source] for place, source in code.loads[1:, loaded].T.tolist()
            ],
            "instructions": [
                {
                    "cycle": cycle,
                    "op": MNEMONICS[op],
                    "to": None if target == NOWHERE else name(target),
                    "from": [name(a) + "!" * frees for a, frees in zip(rest[:3], rest[3:]) if a != NOWHERE],
                }
                for cycle, op, target, *rest in columns[:, positions].T.tolist()
            ],
        }


def _results(code: Code) -> dict[str, Any]:
    return {
        name: {
            "shape": list(places.shape[1:]),
            "dtype": code.result_types[name].name if name in code.result_types else None,
            "places": [[element, address_name(place)] for element, place in places.reshape(2, -1).T.tolist()],
        }
        for name, places in code.results.items()
    }


def as_json(code: Code) -> str:
    head = {
        "name": code.name,
        "config": code.config.settings,
        "variables": {name: _variable(variable) for name, variable in code.sources.variables.items()},
        "results": _results(code),
    }
    fields = "".join(f'"{key}": {json.dumps(value)},\n' for key, value in head.items())
    return "{\n" + fields + '"elements": [\n' + ",\n".join(map(json.dumps, _elements(code))) + "\n]\n}\n"


def as_text(code: Code) -> str:
    quoted = cache(lambda name: name if name.isprintable() else repr(name))
    lines = [f"program {quoted(code.name)}"]
    for element in _elements(code):
        if element["loads"] or element["instructions"]:
            lines.append(f"\nelement {element['element']} (unit {element['unit']})")
        for load in element["loads"]:
            source = (
                f"{quoted(load['variable'])}{load['index'] or ''}" if "index" in load else load["constant"]
            )
            lines.append(f"   load  {load['to']} = {source}")
        for instruction in element["instructions"]:
            target = f"{instruction['to']} = " if instruction["to"] else ""
            sources = ", ".join(instruction["from"])
            lines.append(f"{instruction['cycle']:7}  {target}{instruction['op']} {sources}".rstrip())
    lines.append("\nresults")
    for name, result in _results(code).items():
        for index, (holder, place) in zip(np.ndindex(*result["shape"]), result["places"]):
            lines.append(f"         {quoted(name)}{list(index) or ''} = {place} of element {holder}")
    return "\n".join(lines) + "\n"
