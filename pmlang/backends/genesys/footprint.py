"""The rows and the bytes that a tile takes."""

from __future__ import annotations

from typing import Any

from pmlang.backends.genesys.codelet import ArrayPart, Codelet, Operand, Packed, Tile
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.conventions import interleaved_rows
from pmlang.ir.affine import ceil_div


def rows_of(operand: Operand | Packed, tile: Tile, config: Config) -> Any:
    rows = operand.buffer.rows(tile)
    group = interleaved_rows(config)
    return (
        ceil_div(rows, group) * group
        if operand.buffer.memory == "WBUF" and isinstance(operand, Packed)
        else rows
    )


def bytes_of(operand: Operand | Packed, tile: Tile, config: Config) -> Any:
    row = config.banks(operand.buffer.memory) * operand.bits // 8
    return rows_of(operand, tile, config) * row


def bytes_of_sums(array: ArrayPart, tile: Tile, config: Config) -> Any:
    return array.sums.rows(tile) * (config.lanes * config.accumulator_bits // 8)


def occupancy(codelet: Codelet, tile: Tile, config: Config) -> dict[str, Any]:
    """The rows that a tile takes in each scratchpad."""
    rows: dict[str, Any] = {}
    if array := codelet.array:
        rows = {operand.buffer.memory: rows_of(operand, tile, config) for operand in array.operands}
        rows["WBUF"] = rows["WBUF"] + array.first_row
        rows["OBUF"] = array.sums.rows(tile)
    for buffer in codelet.buffers:
        rows[buffer.memory] = rows.get(buffer.memory, 0) + buffer.rows(tile)
    return rows
