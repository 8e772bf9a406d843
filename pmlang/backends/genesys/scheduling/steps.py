"""The compilation steps. Each is called as `step(program, node, codelet)`, and returns the codelet."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from pmlang.backends.genesys.architecture.config import GENESYS_DTYPES, Config, type_bits
from pmlang.backends.genesys.mapping.codelet import Codelet, Operand
from pmlang.backends.genesys.scheduling.tiling import (
    best_order,
    best_tile,
    check_tile,
    storage_order,
    structure,
)
from pmlang.errors import ConfigError
from pmlang.lang import Node

if TYPE_CHECKING:
    from pmlang.backends.genesys.program import GenesysProgram

T = TypeVar("T")


def _once(program: GenesysProgram, question: Callable[[Codelet, Config], T], cdlt: Codelet) -> T:
    key = (
        question,
        structure(cdlt),
        *((loop, repr(length)) for loop, length in cdlt.tile.items()),
        *cdlt.order,
    )
    if key not in program.answers:
        program.answers[key] = question(cdlt, program.config)
    return cast(T, program.answers[key])


def update_operand_dtypes(
    program: GenesysProgram, node: Node, cdlt: Codelet, dtype_map: Mapping[str, Any] | None = None
) -> Codelet:
    """Store a SIMD layer's operands in the `SIMD` format, but for those that the array reads."""
    formats, config = GENESYS_DTYPES if dtype_map is None else dtype_map, program.config
    wanted = {"inp_weight": config.data_bits, "bias_out": config.accumulator_bits} if cdlt.array else {}
    for key, bits in wanted.items():
        if type_bits(name := formats["SYSTOLIC_ARRAY"][key]) != bits:
            raise ConfigError(f"{key} is {name}, but the array was defined with {bits} bits for it")
    if not cdlt.array:
        bits = type_bits(formats["SIMD"])
        for layout in (
            access.layout for access in (*cdlt.loads, cdlt.result) if not access.layout.feeds_array
        ):
            if not layout.bits <= bits <= config.accumulator_bits:
                raise ConfigError(
                    f"SIMD is {formats['SIMD']}, but '{layout.tensor.name}' needs {layout.bits} bits "
                    f"and the lanes were defined with {config.accumulator_bits}"
                )
            layout.bits = bits
    return cdlt


def pad_operands(program: GenesysProgram, node: Node, cdlt: Codelet, shaped_nodes: Any = None) -> Codelet:
    """Round the loops across the lanes up to whole rows, and give each operand the margins that it reads.

    `shaped_nodes` collects the names of the tensors that have been padded.
    """
    cdlt.extents = cdlt.in_rows(program.config.lanes)
    for operand in (operand for operand in cdlt.operands if isinstance(operand, Operand)):
        operand.layout.make_room(operand.reach)
        if isinstance(shaped_nodes, list) and operand.layout.tensor.name not in shaped_nodes:
            shaped_nodes.append(operand.layout.tensor.name)
    return cdlt


def tile(program: GenesysProgram, node: Node, cdlt: Codelet) -> Codelet:
    """Cut the loops into the tiles that run fastest, and visit those in the order the result is stored."""
    if not cdlt.extents:
        pad_operands(program, node, cdlt)
    cdlt.tile, cdlt.order = dict(_once(program, best_tile, cdlt)), storage_order(cdlt)
    return cdlt


def finish(program: GenesysProgram, node: Node, cdlt: Codelet) -> None:
    """Supply what no step has decided, and check what users' steps have. A loop left out isn't cut."""
    if not cdlt.extents:
        pad_operands(program, node, cdlt)
    if not cdlt.tile:
        tile(program, node, cdlt)
    cdlt.tile, cdlt.order = cdlt.extents | cdlt.tile, cdlt.order or storage_order(cdlt)
    _once(program, check_tile, cdlt)


def hoist(program: GenesysProgram, node: Node, cdlt: Codelet) -> Codelet:
    """Order the loops over tiles so that the costlier load can leave the inner ones, and move loads out."""
    finish(program, node, cdlt)
    cdlt.order, cdlt.is_hoisted = _once(program, best_order, cdlt), True
    return cdlt
