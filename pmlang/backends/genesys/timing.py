"""The timing model: loads, compute and draining overlap from tile to tile, and blocks don't overlap."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pmlang.backends.genesys.blocks import ArrayWork, Block, Transfer
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.isa import DMA_LOOPS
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
    counts = [(step, block.tiles) for step in block.simd if isinstance(step, Transfer)]
    durations = np.empty((block.tiles, len(STAGES)), np.int64)
    if (array := block.array) is None:
        durations[:] = _simd_pass(block, config)
        ends = durations.cumsum().reshape(durations.shape)
    else:
        port: dict[tuple[str, str], Array | int] = dict.fromkeys(DMA_LOOPS, 0)
        for key, when in _when_transfers_happen(array).items():
            port[key] = when * ceil_div(array.transfers[key].size, config.bus_bytes)
            counts.append((array.transfers[key], int(when.sum())))
        parameters = port["LD", "WBUF"] + port["LD", "BBUF"]
        durations[:, 0] = np.maximum(np.maximum(port["LD", "IBUF"], parameters), port["LD", "OBUF"])
        durations[:, 1] = array.steps + array_latency(config)
        durations[:, 2] = port["ST", "OBUF"] + sum(_simd_pass(block, config))
        ends = _pipeline(durations)
    return BlockTiming(
        cycles=int(ends[-1, -1]),
        array_steps=block.tiles * array.steps if array else 0,
        busy=int(durations[:, 1].sum()),
        read_bytes=sum(each.size * count for each, count in counts if each.is_load),
        written_bytes=sum(each.size * count for each, count in counts if not each.is_load),
        transfers=sum(count for _, count in counts),
        ends=ends,
        durations=durations,
    )


def _simd_pass(block: Block, config: Config) -> tuple[int, int, int]:
    """The cycles of one tile's loads, instructions and stores."""
    loading = computing = storing = 0
    for step in block.simd:
        if not isinstance(step, Transfer):
            computing += step.points + step.starts_nest * simd_latency(config)
        elif step.is_load:
            loading += ceil_div(step.size, config.bus_bytes)
        else:
            storing += ceil_div(step.size, config.bus_bytes)
    return loading, computing, storing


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
