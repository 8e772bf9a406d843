"""Mapping files, in ZigZag's format: limits on what the search may choose for a layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pmlang.backends.documents import Field, read_document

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
