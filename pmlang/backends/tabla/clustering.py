"""An order of a forest's trees in which those that later meet lie side by side.

Stages are gathered into a phase for as long as it falls apart into pieces that each fit a unit. Values
then cross between units only from one phase to the next: for an FFT, in one transposition.
"""

from __future__ import annotations

import numpy as np

from pmlang.backends.tabla.dataflow import Dataflow
from pmlang.backends.tabla.forest import Forest
from pmlang.ir.dtypes import Array
from pmlang.passes.scalar import chain_ends

_SLACK = 1.1  # times an even share


def cluster_ranks(flow: Dataflow, forest: Forest, units: int) -> Array:
    """For each operation, its tree's place in the line of its phase."""
    roots, trees, sizes = np.unique(forest.roots, return_inverse=True, return_counts=True)
    stages, (producers, readers) = forest.stages[roots], trees[np.stack(flow.edges)]
    apart = np.arange(len(roots))
    ranks, pieces, line = np.zeros(len(roots), int), apart, apart[:0]

    def fit(pieces: Array, members: Array) -> bool:
        return np.bincount(pieces[members], sizes[members]).max() * units <= _SLACK * sizes[members].sum()

    for stage in np.unique(stages):
        in_stage, is_read = np.flatnonzero(stages == stage), stages[readers] == stage
        pairs = producers[is_read], readers[is_read]
        pieces, line = _joined(pieces, *pairs), np.append(line, in_stage)
        if not fit(pieces, line) or not fit(pieces, in_stage):
            # A new phase, in which trees that read one value still stay together if they can.
            pieces, line = _joined(apart, *pairs), in_stage
            pieces = pieces if fit(pieces, in_stage) else apart
        line = line[np.argsort(pieces[line], kind="stable")]
        ranks[line] = np.arange(len(line))
    return ranks[trees]


def _joined(pieces: Array, first: Array, second: Array) -> Array:
    """With the pieces of each pair made one. A piece goes by its lowest member."""
    while (pieces[first] != pieces[second]).any():
        low, high = np.sort([pieces[first], pieces[second]], axis=0)
        np.minimum.at(pieces := pieces.copy(), high, low)
        pieces = chain_ends(pieces)
    return pieces
