"""A dataflow graph cut into trees, wherever a value has more than one reader."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pmlang.backends.tabla.dataflow import ABSENT, Dataflow
from pmlang.ir.dtypes import Array
from pmlang.passes.scalar import chain_ends


@dataclass(frozen=True, eq=False)
class Forest:
    """Each array has an entry for every operation."""

    roots: Array
    positions: Array  # in a depth-first walk of tree after tree, operands first
    stages: Array  # a tree reads only the roots of earlier stages
    anchors: Array  # of the other trees' values that its part of the tree reads, the least shared; or ABSENT
    leanings: Array  # where the results that its tree leads to lie in their arrays, on average; from 0 to 1
    reductions: Array  # the last step of the reduction that it is a step of, or ABSENT
    follows_reduction: Array  # whether it ends a reduction, or its tree has one below it


def grow_forest(flow: Dataflow) -> Forest:
    count, numbers = len(flow), np.arange(len(flow))
    producers, readers = flow.edges
    is_result = np.isin(numbers, flow.result_values)
    uses = np.bincount(producers, minlength=count)
    parents = numbers.copy()
    parents[producers] = readers
    is_root = is_result.copy()
    is_root[producers[parents[producers] != readers]] = True
    parents[is_root] = numbers[is_root]
    roots = chain_ends(parents)
    continues = flow.is_step & flow.is_step[parents] & (flow.opcodes == flow.opcodes[parents]) & (uses == 1)
    reductions = np.where(flow.is_step, chain_ends(np.where(continues, parents, numbers)), ABSENT)

    sizes, depths, anchors, follows = _upwards(flow, is_root, uses, reductions == numbers)
    stops, anchors = _downwards(parents, sizes, anchors)
    # Trees that nothing reads can wait, so they are spread apart from those that can't.
    stages = 2 * np.array(depths, int)[roots] + (uses[roots] == 0)
    return Forest(
        roots=roots,
        positions=np.array(stops, int) - 1,
        stages=stages,
        anchors=np.array(anchors, int),
        leanings=_leanings(flow, roots)[roots],
        reductions=reductions,
        follows_reduction=np.array(follows),
    )


def _leanings(flow: Dataflow, roots: Array) -> Array:
    totals, counts = np.zeros((2, len(flow) + len(flow.sources)))
    for values in flow.results.values():
        totals[values.reshape(-1)] = (np.arange(values.size) + 0.5) / max(values.size, 1)
        counts[values.reshape(-1)] = 1
    producers, readers = flow.edges
    links = np.stack([producers, roots[readers]])[:, roots[producers] == producers]
    sums, numbers = totals.tolist(), counts.tolist()
    for producer, tree in zip(*links[:, np.argsort(-links[1], kind="stable")].tolist()):
        sums[producer] += sums[tree] / numbers[tree]
        numbers[producer] += 1
    return np.array(sums) / np.maximum(numbers, 1)


def _upwards(
    flow: Dataflow, is_root: Array, uses: Array, ends_reduction: Array
) -> tuple[list[int], list[int], list[int], list[bool]]:
    """Each subtree's size, the trees before it, its anchor, and whether it has a whole reduction."""
    sizes, depths, anchors = [1] * len(flow), [0] * len(flow), [ABSENT] * len(flow)
    follows, roots, sharing = ends_reduction.tolist(), is_root.tolist(), [*uses.tolist(), np.inf]
    for operation, (a, b, c) in enumerate(zip(*flow.producers.tolist())):
        depth, anchor = 0, ABSENT
        for operand in (a, b if b != a else ABSENT, c if c != a and c != b else ABSENT):
            if operand == ABSENT:
                continue
            if roots[operand]:
                before, candidate = depths[operand] + 1, operand
            else:
                before, candidate = depths[operand], anchors[operand]
                sizes[operation] += sizes[operand]
                follows[operation] |= follows[operand]
            if before > depth:
                depth = before
            if sharing[candidate] <= sharing[anchor]:
                anchor = candidate
        depths[operation], anchors[operation] = depth, anchor
    return sizes, depths, anchors, follows


def _downwards(parents: Array, sizes: list[int], anchors: list[int]) -> tuple[list[int], list[int]]:
    """Where each subtree's walk stops. One that has no anchor takes its parent's."""
    stops, unfilled, end = [0] * len(sizes), [0] * len(sizes), len(sizes)
    for operation, parent in zip(reversed(range(len(sizes))), parents[::-1].tolist()):
        if parent == operation:
            stop, end = end, end - sizes[operation]
        else:
            stop = unfilled[parent]
            unfilled[parent] -= sizes[operation]
            if anchors[operation] == ABSENT:
                anchors[operation] = anchors[parent]
        stops[operation], unfilled[operation] = stop, stop - 1
    return stops, anchors
