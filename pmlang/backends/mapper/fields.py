"""Naming and replacing the numbers of an architecture, so that a sweep can vary them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pmlang.backends.documents import Field
from pmlang.backends.mapper.hardware import ARRAY, HOST, VECTOR_UNIT, load_architecture

Path = tuple[str | int, ...]


def field_paths(document: Field) -> dict[str, list[Path]]:
    """By the name of each field that can be varied, its places in the document."""
    design = load_architecture(document)
    paths: dict[str, list[Path]] = {
        axis: [(ARRAY, "sizes", number)] for number, axis in enumerate(design.units[0].axes)
    }
    parts = {ARRAY: ("unit_energy", "unit_area"), VECTOR_UNIT: ("lanes", "unit_energy", "unit_area")}
    parts[HOST] = ("ops_per_cycle", "latency", "unit_energy")
    paths |= {f"{part}.{key}": [(part, key)] for part, keys in parts.items() for key in keys}
    for memory in design.memories:
        place = ("memories", memory.name)
        for key in ("size", "r_cost", "w_cost", "area", "latency", "bandwidth"):
            paths[f"{memory.name}.{key}"] = [(*place, key)]
        if "ports" in document.value["memories"].value[memory.name].entries():
            ports = [(*place, "ports", number) for number in range(len(memory.ports))]
            paths[f"{memory.name}.bandwidth"] = [(*port, "bandwidth_max") for port in ports]
            for port, path in zip(memory.ports, ports):
                for key in ("bandwidth_min", "bandwidth_max"):
                    paths[f"{memory.name}.{port.name}.{key}"] = [(*path, key)]
    return paths | {"clock_mhz": [("clock_mhz",)]}


def with_fields(document: Field, values: Mapping[str, float]) -> Field:
    paths = field_paths(document)
    for name, value in values.items():
        for path in paths[name]:
            document = _replaced(document, path, Field(value, name))
    return document


def _replaced(field: Field, path: Path, new: Field) -> Field:
    if not path:
        return new
    key, rest = path[0], path[1:]
    if isinstance(key, int):
        items = [
            _replaced(item, rest, new) if place == key else item for place, item in enumerate(field.items())
        ]
        return replace(field, value=items)
    entries = dict(field.value or {})
    entries[key] = _replaced(entries.get(key, Field({}, key)), rest, new)
    if key == "bandwidth_max" and entries["bandwidth_min"].real() > new.value:
        entries["bandwidth_min"] = new  # a narrower port has no wider word
    return replace(field, value=entries)
