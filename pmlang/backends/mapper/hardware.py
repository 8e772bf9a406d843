"""An accelerator that the user describes, and limits on its mappings, in ZigZag's two file formats."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pmlang.backends.architecture import (
    Architecture,
    Compute,
    EnergyTable,
    Storage,
    load_energy_table,
    memory_price,
)
from pmlang.backends.settings import Field, read_document
from pmlang.errors import ConfigError, advice
from pmlang.ir.primitives import PRIMITIVES

OPERANDS = ACTIVATIONS, WEIGHTS, RESULTS = ("I1", "I2", "O")
# Written from further out, read inwards, written from further in, and read outwards.
DIRECTIONS = FROM_HIGH, TO_LOW, FROM_LOW, TO_HIGH = ("fh", "tl", "fl", "th")
ARRAY, VECTOR_UNIT, HOST = "operational_array", "vector_unit", "host"
MAX_MEMORIES, MAX_AXES, MAX_AXIS = 32, 8, 1 << 20

_IN_MEMORY_KEYS = ("is_imc", "imc_type", "adc_resolution", "bit_serial_precision")
_ARRAY_KEYS = ("dimensions", "sizes", "unit_energy", "unit_area", "systolic_dimensions", "operations")
_COST_KEYS = ("r_cost", "w_cost", "area")
_MEMORY_KEYS = ("size", "operands", "ports", "bandwidth", "served_dimensions", "latency", *_COST_KEYS)
_MEMORY_OPTIONS = ("mem_type", "auto_cost_extraction", "force_double_buffering")
_PORT_KEYS = ("name", "type", "bandwidth_min", "bandwidth_max", "allocation")
_ORDER = "memories are listed from the multipliers outwards"
_PORT_DIRECTIONS = {"read": (TO_LOW, TO_HIGH), "write": (FROM_HIGH, FROM_LOW), "read_write": DIRECTIONS}


class Port(NamedTuple):
    """Bandwidths are in bits a cycle. Each of its flows is an operand and a direction."""

    name: str
    bandwidth_min: int
    bandwidth_max: int
    flows: tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class Memory(Storage):
    """One level of the hierarchy. It has a copy for each position on the axes that it doesn't serve."""

    operands: tuple[str, ...]
    ports: tuple[Port, ...]
    served: tuple[str, ...]
    read_pj: float  # for an access of a port's `bandwidth_max`
    write_pj: float
    latency: int

    def price(self, direction: str) -> float:
        return self.read_pj if direction in (TO_LOW, TO_HIGH) else self.write_pj

    def port(self, operand: str, direction: str) -> Port:
        return next(port for port in self.ports if (operand, direction) in port.flows)


@dataclass(frozen=True, kw_only=True)
class Unit(Compute):
    """The array, or the vector unit. Costs that are None come from the energy table."""

    axes: tuple[str, ...]
    energy_pj: float | None
    systolic: tuple[str, ...] = ()
    operations: tuple[str, ...] = ()  # those that the array has besides a multiply-add


class Host(NamedTuple):
    ops_per_cycle: float
    latency: int
    energy_pj: float


class Design(Architecture):
    """Memories, listed from the multipliers outwards, around an array and perhaps a vector unit.

    The mapper reads every fact from `graph`: the parts from its nodes, and each operand's memories by
    following the links that list it under `operands`.
    """

    def __init__(self, name: str, units: list[Unit], memories: list[Memory], **facts: Any) -> None:
        super().__init__(name, *units, *memories)
        self.graph.graph.update(facts)
        self._links = self._derived_links()
        self.graph.add_edges_from((*ends, dict(link)) for ends, link in self._links.items())

    def _derived_links(self) -> dict[tuple[str, str], dict[str, Any]]:
        links: dict[tuple[str, str], dict[str, Any]] = {}
        for unit, operand in itertools.product(self.units, OPERANDS):
            reached = [
                memory
                for memory in self.memories
                if operand in memory.operands and (unit.name == ARRAY or memory.copies == 1)
            ]
            for inner, outer in zip([unit.name, *(memory.name for memory in reached)], reached):
                ends = [((outer.name, inner), TO_LOW), ((inner, outer.name), FROM_LOW)]
                for pair, direction in ends[: 1 + (operand == RESULTS)]:
                    bandwidth = outer.port(operand, direction).bandwidth_max
                    link = links.setdefault(pair, {"bandwidth": 0, "latency": outer.latency, "operands": ()})
                    link["bandwidth"] = max(link["bandwidth"], bandwidth)
                    link["operands"] = tuple(dict.fromkeys([*link["operands"], operand]))
        return links

    def check_links(self) -> None:
        if {(source, target): link for source, target, link in self.graph.edges(data=True)} != self._links:
            raise ConfigError(
                f"a link of '{self.name}' was edited, but links follow from the memories' ports: change those"
            )

    @property
    def memories(self) -> list[Memory]:
        return [part for part in self.graph_parts if isinstance(part, Memory)]

    @property
    def units(self) -> list[Unit]:
        return [part for part in self.graph_parts if isinstance(part, Unit)]

    @property
    def host(self) -> Host:
        return self.graph.graph["host"]

    @property
    def clock_mhz(self) -> float:
        return self.graph.graph["clock_mhz"]

    @property
    def dataflow(self) -> SpatialLimits:
        return self.graph.graph["dataflow"]

    @property
    def energy_table(self) -> EnergyTable:
        return self.graph.graph["energy_table"]

    def hierarchy(self, unit: Unit, operand: str) -> list[Memory]:
        """The memories through which an operand reaches a unit, innermost first."""
        found, inner = [], unit.name
        for memory in self.memories:
            if operand in self.graph.get_edge_data(memory.name, inner, {}).get("operands", ()):
                found.append(memory)
                inner = memory.name
        return found


def load_architecture(source: Any, energy_table: Any = None) -> Design:
    """From a ZigZag hardware file, or from a dict with the same keys."""
    if isinstance(source, Design):
        if energy_table is not None:
            raise ConfigError("give the energy table to load_architecture, which prices the memories")
        return source
    document = source if isinstance(source, Field) else read_document(source, "the architecture")
    table = load_energy_table(energy_table)
    if "ARRAY_N" in document.entries():
        raise document.fault(f"this is a GeneSys config, which goes to {advice('genesys', '--config')}")
    keys = ("name", ARRAY, "memories", "dataflows", VECTOR_UNIT, HOST, "clock_mhz")
    fields = document.entries(keys, (ARRAY, "memories"))
    array = _array(fields[ARRAY])
    units = [array, _vector_unit(fields[VECTOR_UNIT])] if VECTOR_UNIT in fields else [array]
    host = fields[HOST].entries(("ops_per_cycle", "latency", "unit_energy")) if HOST in fields else {}
    return Design(
        fields["name"].text() if "name" in fields else "accelerator",
        units,
        _memories(fields["memories"], array, table),
        host=Host(
            _optional(host, "ops_per_cycle", 8).real(True),
            _optional(host, "latency", 1000).whole(0),
            _optional(host, "unit_energy", table.host_pj_per_operation).real(),
        ),
        clock_mhz=_optional(fields, "clock_mhz", 1000).real(True),
        dataflow=read_spatial_limits(fields["dataflows"], array.axes) if "dataflows" in fields else {},
        energy_table=table,
    )


def _optional(fields: Mapping[str, Field], key: str, default: Any) -> Field:
    return fields.get(key, Field(default, key))


def _names(fields: Mapping[str, Field], key: str, choices: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item.text(choices) for item in _optional(fields, key, []).items()))


def _unit_costs(fields: Mapping[str, Field]) -> dict[str, Any]:
    keys = {"energy_pj": "unit_energy", "area": "unit_area"}
    return {name: fields[key].real() if key in fields else None for name, key in keys.items()}


def _array(field: Field) -> Unit:
    fields = field.entries((*_ARRAY_KEYS, *_IN_MEMORY_KEYS, "input_precision"), ("sizes",))
    for key in _IN_MEMORY_KEYS:
        if key in fields and str(fields[key].value).lower() not in ("false", "no", "0"):
            raise fields[key].fault(f"{key} describes compute in memory, which pmlang doesn't model")
    sizes = tuple(size.whole(1, MAX_AXIS) for size in fields["sizes"].items())
    axes = tuple(f"D{number + 1}" for number in range(len(sizes)))
    if "dimensions" in fields:
        axes = tuple(axis.text() for axis in fields["dimensions"].items())
    if not 0 < len(sizes) == len(axes) == len(set(axes)) <= MAX_AXES:
        raise fields["sizes"].fault(
            f"the array needs 1 to {MAX_AXES} distinct dimensions, and a size for each"
        )
    return Unit(
        ARRAY,
        sizes,
        axes=axes,
        systolic=_names(fields, "systolic_dimensions", axes),
        operations=_names(fields, "operations", (*PRIMITIVES, "where")),
        **_unit_costs(fields),
    )


def _vector_unit(field: Field) -> Unit:
    fields = field.entries(("lanes", "unit_energy", "unit_area"), ("lanes",))
    return Unit(VECTOR_UNIT, (fields["lanes"].whole(1, MAX_AXIS),), axes=("lanes",), **_unit_costs(fields))


def _memories(field: Field, array: Unit, table: EnergyTable) -> list[Memory]:
    entries = field.entries()
    if not 0 < len(entries) <= MAX_MEMORIES:
        raise field.fault(f"an architecture has 1 to {MAX_MEMORIES} memories, not {len(entries)}")
    memories: list[Memory] = []
    for name, entry in entries.items():
        if name in (ARRAY, VECTOR_UNIT, HOST, "leakage"):
            raise entry.fault(f"'{name}' can't be the name of a memory")
        is_last = len(memories) == len(entries) - 1 > 0
        memory = _memory(replace(entry, key=name), array, table, is_last)
        # What one instance of an inner memory serves can't be divided among several of an outer one.
        inner = [other for other in memories if not set(other.operands).isdisjoint(memory.operands)]
        served = [axis for axis in array.axes if any(axis in other.served for other in [*inner, memory])]
        copies = math.prod(size for axis, size in zip(array.axes, array.dimensions) if axis not in served)
        memories.append(replace(memory, served=tuple(served), copies=copies))
    homes = {operand: _checked_home(memories, operand, array, field) for operand in OPERANDS}
    if homes[ACTIVATIONS] is not homes[RESULTS]:
        raise field.fault(
            f"results end in {homes[RESULTS].name}, but the next layer reads them from "
            f"{homes[ACTIVATIONS].name}: I1 and O need the same outermost memory"
        )
    return memories


def _checked_home(memories: list[Memory], operand: str, array: Unit, field: Field) -> Memory:
    """An operand's outermost memory, if there are ports to take it all the way from there."""
    if not (holders := [memory for memory in memories if operand in memory.operands]):
        raise field.fault(f"no memory holds the operand {operand}")
    for inner, outer in itertools.pairwise(holders):
        if outer.on_chip and not inner.on_chip:
            raise field.value[outer.name].fault(
                f"{outer.name} is on the chip, but comes after {inner.name}, which isn't; {_ORDER}"
            )
    if (home := holders[-1]).served != array.axes:
        raise field.value[home.name].fault(
            f"{home.name} is the outermost memory of {operand}, so it must serve every dimension; {_ORDER}"
        )
    directions = DIRECTIONS if operand == RESULTS else (FROM_HIGH, TO_LOW)
    for memory, direction in itertools.product(holders, directions):
        is_needed = memory is not home or direction in (TO_LOW, FROM_LOW)
        if is_needed and not any((operand, direction) in port.flows for port in memory.ports):
            raise field.value[memory.name].fault(
                f"no port of {memory.name} has the allocation '{operand}, {direction}'"
            )
    return home


def _memory(field: Field, array: Unit, table: EnergyTable, is_last: bool) -> Memory:
    fields = field.entries((*_MEMORY_KEYS, *_MEMORY_OPTIONS), ("size", "operands"))
    size = replace(fields["size"], key="size, in bits,").whole()
    operands = _names(fields, "operands", OPERANDS)
    if ("ports" in fields) == ("bandwidth" in fields):
        raise field.fault(f"{field.key} needs either 'ports' or 'bandwidth'")
    # An empty value would count as absent, which means every axis: the opposite of what it suggests.
    if "served_dimensions" in field.value.keys() - fields.keys():
        raise field.value["served_dimensions"].fault("served_dimensions is empty; for no axis, write []")
    usual = "dram" if is_last and len(operands) == len(OPERANDS) else "sram"
    is_dram = "dram" in (field.key.lower(), _optional(fields, "mem_type", usual).text().lower())
    if "ports" in fields:
        ports = tuple(_port(port) for port in fields["ports"].items() or [fields["ports"]])
    else:
        bandwidth = fields["bandwidth"].whole()
        ports = tuple(
            Port(kind, bandwidth, bandwidth, tuple(itertools.product(operands, _PORT_DIRECTIONS[kind])))
            for kind in (["read_write"] if is_dram else ["read", "write"])
        )
    word = max(port.bandwidth_max for port in ports)
    price = table.dram if is_dram else memory_price(table, size, word)
    priced = price.read_pj * word, price.write_pj * word, price.mm2
    given = {} if _optional(fields, "auto_cost_extraction", False).flag() else fields
    read_pj, write_pj, area = (_optional(given, key, cost).real() for key, cost in zip(_COST_KEYS, priced))
    served = _optional(fields, "served_dimensions", None).value
    return Memory(
        field.key,
        size,
        1,
        on_chip=not is_dram,
        operands=operands,
        ports=ports,
        served=array.axes if served is None else _names(fields, "served_dimensions", array.axes),
        read_pj=read_pj,
        write_pj=write_pj,
        area=area,
        latency=_optional(fields, "latency", 1).whole(0),
        is_double_buffered=_optional(fields, "force_double_buffering", False).flag(),
    )


def _port(field: Field) -> Port:
    fields = field.entries(_PORT_KEYS, _PORT_KEYS)
    kind, most = fields["type"].text(tuple(_PORT_DIRECTIONS)), fields["bandwidth_max"].whole()
    flows = []
    for allocation in fields["allocation"].items():
        operand, direction = allocation.pair("I1, tl")
        if direction.text(DIRECTIONS) not in _PORT_DIRECTIONS[kind]:
            raise allocation.fault(f"a {kind} port can't serve the direction '{direction.value}'")
        flows.append((operand.text(OPERANDS), direction.text()))
    return Port(fields["name"].text(), fields["bandwidth_min"].whole(1, most), most, tuple(flows))


# For some axes of the array, the loops that each may take, and how many iterations of each at most.
SpatialLimits = dict[str, tuple[tuple[str, int], ...]]

_KEYS = ("name", "spatial_mapping", "spatial_mapping_hint", "temporal_ordering", "memory_operand_links")
_UNLIMITED = 2**40


class Constraint(NamedTuple):
    spatial: SpatialLimits
    ordering: tuple[tuple[str, int], ...] = ()  # the innermost loops and their counts, innermost first
    swaps_operands: bool = False  # whether activations use the memories of I2, and weights those of I1
    entry: Field | None = None

    @property
    def loop_names(self) -> list[str]:
        return [name for pairs in (*self.spatial.values(), self.ordering) for name, _ in pairs]


def read_spatial_limits(field: Field, axes: Sequence[str]) -> SpatialLimits:
    limits = {}
    for axis, entry in field.entries(axes).items():
        items = entry.items()
        is_one_pair = len(items) == 2 and str(items[1].value).isdigit()  # as `[K, 32]` reads
        pairs = [item.pair("K, 32") for item in ([entry] if is_one_pair else items)]
        limits[axis] = tuple((loop.text(), count.whole()) for loop, count in pairs)
    return limits


def load_constraints(source: Any, axes: Sequence[str]) -> dict[str, Constraint]:
    """By the name of a layer, of an operator, or `default`. The source is a file or a list of dicts."""
    constraints: dict[str, Constraint] = {}
    document = source if isinstance(source, Field) else read_document(source, "the mapping")
    for entry in document.items():
        fields = entry.entries(_KEYS, ("name",))
        if (name := fields["name"].text()) in constraints:
            raise entry.fault(f"the mapping has two entries named '{name}'")
        spatial: SpatialLimits = {}
        if "spatial_mapping_hint" in fields:
            for axis, loops in fields["spatial_mapping_hint"].entries().items():
                if axis in axes:  # ZigZag's own files have hints for axes that their arrays lack
                    spatial[axis] = tuple((loop.text(), _UNLIMITED) for loop in loops.items())
        if "spatial_mapping" in fields:
            spatial |= read_spatial_limits(fields["spatial_mapping"], axes)
        ordered = fields["temporal_ordering"].items() if "temporal_ordering" in fields else []
        ordering = tuple(
            (loop.text(), _UNLIMITED if count.value == "*" else count.whole())
            for loop, count in (item.pair("OX, 7") for item in ordered)
        )
        links = fields.get("memory_operand_links")
        constraints[name] = Constraint(spatial, ordering, links is not None and _is_swapped(links), entry)
    return constraints


def _is_swapped(field: Field) -> bool:
    links = {"I": "I1", "W": "I2", "O": "O"}
    links |= {key: link.text() for key, link in field.entries(tuple(links)).items()}
    if links["O"] != "O" or {links["I"], links["W"]} != {"I1", "I2"}:
        raise field.fault("memory_operand_links must tie O to O, and I and W to I1 and I2 in either order")
    return links["I"] == "I2"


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


class Bits(NamedTuple):
    """The widths of elements. A finished result is as wide as an activation."""

    activations: int = 8
    weights: int = 8
    partial_sums: int = 16
