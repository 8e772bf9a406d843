"""What the array computes for one tile."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pmlang.backends.genesys.simulator.blocks import ArrayWork
from pmlang.backends.genesys.simulator.memories import Scratchpad, Walk
from pmlang.ir.dtypes import Array

Wrap = Callable[[Array], Array]  # to the accumulators' width


def multiplier_for(array: ArrayWork) -> MatrixProducts | StepByStep:
    """If each row of OBUF sums over the marked loops alone, the order of the steps can't matter."""
    write = array.rows["WR", "OBUF"]
    kept = [at for at in range(len(write.counts)) if at not in array.reduced]
    stays = all(
        write.counts[at] == 1 or write.strides[at] == 0 for at in range(len(write.counts)) if at not in kept
    )
    is_plain = array.rows["RD", "OBUF"] == write and stays and write.along(kept).is_one_to_one()
    return MatrixProducts(array) if is_plain else StepByStep(array)


class MatrixProducts:
    """A tile's steps as one batch of matrix products. Doubles hold the sums exactly."""

    def __init__(self, array: ArrayWork) -> None:
        data, weight = array.rows["RD", "IBUF"], array.rows["RD", "WBUF"]
        kept = [at for at in range(len(data.counts)) if at not in array.reduced]
        summed = [at for at in range(len(data.counts)) if at in array.reduced]
        batch = [at for at in kept if data.strides[at] and weight.strides[at]]
        rows = [at for at in kept if not weight.strides[at]]
        columns = [at for at in kept if at not in batch + rows]

        def table(walk: Walk, *groups: list[int]) -> Array:
            part = walk.along([at for group in groups for at in group])
            return part.positions().reshape([math.prod(walk.counts[at] for at in group) for group in groups])

        self.data_rows = table(data, batch, rows, summed)
        self.weight_rows = table(weight, batch, summed, columns)
        self.bias_rows = table(array.rows["RD", "BBUF"], batch, rows, columns)
        self.sum_rows = table(array.rows["WR", "OBUF"], batch, rows, columns)

    def inputs(self, rows: Array) -> Array:
        return rows[self.data_rows].reshape(*self.data_rows.shape[:2], -1).astype(np.float64)

    def weights(self, rows: Array) -> Array:
        blocks = rows[self.weight_rows].transpose(0, 1, 3, 2, 4).astype(np.float64, order="C")
        return blocks.reshape(len(blocks), blocks.shape[1] * blocks.shape[2], -1)

    def accumulate(
        self, inputs: Array, weights: Array, bias: Array | None, sums: Scratchpad, wrap: Wrap
    ) -> None:
        start = sums[self.sum_rows] if bias is None else bias[self.bias_rows]
        sums[self.sum_rows] = wrap(start + (inputs @ weights).astype(np.int64).reshape(start.shape))


class StepByStep:
    """A tile's steps one at a time, for any strides at all."""

    def __init__(self, array: ArrayWork) -> None:
        keys = [("RD", "IBUF"), ("RD", "WBUF"), ("RD", "BBUF"), ("RD", "OBUF"), ("WR", "OBUF")]
        counts = array.rows["WR", "OBUF"].counts
        marks = Walk(0, counts, tuple(int(at in array.reduced) for at in range(len(counts))))
        walks = [*(array.rows[key] for key in keys), marks]
        self.steps = np.stack([walk.positions().ravel() for walk in walks], 1)

    def inputs(self, rows: Array) -> Array:
        return rows.astype(np.int64)

    weights = inputs

    def accumulate(
        self, inputs: Array, weights: Array, bias: Array | None, sums: Scratchpad, wrap: Wrap
    ) -> None:
        for data, weight, bias_row, read, write, continues in self.steps.tolist():
            start = sums[read : read + 1] if continues or bias is None else bias[bias_row]
            sums[write : write + 1] = wrap(start + inputs[data] @ weights[weight])
