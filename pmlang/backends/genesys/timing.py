"""The timing model: loads, compute and draining overlap from tile to tile, and blocks don't overlap."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pmlang.backends.genesys.blocks import ArrayWork, Block, Transfer
from pmlang.backends.genesys.config import Config
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array

STAGES = ("load", "compute", "store")


@dataclass(frozen=True)
class BlockTiming:
    cycles: int
    array_steps: int
    busy: int  # the cycles in which the array, or without one the SIMD lanes, compute
    read_bytes: int
    written_bytes: int
    transfers: int
    ends: Array  # [tile, stage]
    durations: Array


def array_latency(config: Config) -> int:
    return 2 * (config.lanes - 1)


def simd_latency(config: Config) -> int:
    return 5 + config.lanes - 1


def time_block(block: Block, config: Config) -> BlockTiming:
    tiles = block.tiles
    simd = [step for step in block.simd if isinstance(step, Transfer)]
    counts = [(transfer, tiles) for transfer in simd]
    loading, storing = (
        sum(ceil_div(each.size, config.bus_bytes) for each in simd if each.is_load == is_load)
        for is_load in (True, False)
    )
    computing = sum(
        step.points + step.starts_nest * simd_latency(config)
        for step in block.simd
        if not isinstance(step, Transfer)
    )
    durations = np.empty((tiles, len(STAGES)), np.int64)
    if block.array is None:
        durations[:] = loading, computing, storing
        ends = durations.cumsum().reshape(durations.shape)
    else:
        happens = _when_transfers_happen(block.array)
        counts += [(block.array.transfers[key], int(when.sum())) for key, when in happens.items()]
        port = dict.fromkeys(
            [("LD", "IBUF"), ("LD", "WBUF"), ("LD", "BBUF"), ("LD", "OBUF"), ("ST", "OBUF")], 0
        )
        for key, when in happens.items():
            port[key] = when * ceil_div(block.array.transfers[key].size, config.bus_bytes)
        parameters = port["LD", "WBUF"] + port["LD", "BBUF"]
        durations[:, 0] = np.maximum(np.maximum(port["LD", "IBUF"], parameters), port["LD", "OBUF"])
        durations[:, 1] = block.array.steps + array_latency(config)
        durations[:, 2] = port["ST", "OBUF"] + loading + computing + storing
        ends = _pipeline(durations)
    return BlockTiming(
        cycles=int(ends[-1, -1]),
        array_steps=tiles * block.array.steps if block.array else 0,
        busy=int(durations[:, 1].sum()),
        read_bytes=sum(each.size * count for each, count in counts if each.is_load),
        written_bytes=sum(each.size * count for each, count in counts if not each.is_load),
        transfers=sum(count for _, count in counts),
        ends=ends,
        durations=durations,
    )


def _when_transfers_happen(array: ArrayWork) -> dict[tuple[str, str], Array]:
    happens = {}
    for key, transfer in array.transfers.items():
        if key == ("ST", "OBUF"):
            happens[key] = np.ones(transfer.tiles.points, bool)
        elif key == ("LD", "OBUF"):
            happens[key] = array.resumes.positions().ravel() != 0
        else:
            addresses = transfer.tiles.positions().ravel()
            happens[key] = np.append(True, addresses[1:] != addresses[:-1])
    return happens


def _pipeline(durations: Array) -> Array:
    """When each stage of each tile ends. A stage may run one tile ahead of the next stage."""
    loaded = computed = drained = computed_before = drained_before = 0
    ends = []
    for load, compute, drain in durations.tolist():
        loaded = max(loaded, computed_before) + load
        computed_before, computed = computed, max(loaded, computed, drained_before) + compute
        drained_before, drained = drained, max(computed, drained) + drain
        ends.append((loaded, computed, drained))
    return np.array(ends)
