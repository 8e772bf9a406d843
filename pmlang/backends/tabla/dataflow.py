"""What is scheduled: the operations that a graph's results need.

They are cut into a forest of trees, wherever a value has more than one reader.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmlang.errors import GraphError, LimitError
from pmlang.ir.dtypes import INT64, Array, DType, ValueType
from pmlang.ir.primitives import FOLDS
from pmlang.ir.scalars import (
    ARITIES,
    CODES,
    REDUCTION_STEPS,
    Elements,
    Scalars,
    Variable,
    as_array,
    type_code,
)
from pmlang.lang.node import Node
from pmlang.passes import scalar
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.scalar import (
    chain_ends,
    is_operation,
    looked_up,
    references_of,
    require_scalars,
    result_names,
)

MAX_OPERATIONS = 3_000_000
ABSENT = -1
_FED = ("placeholder", "parameter", "input", "state")


@dataclass(frozen=True, eq=False)
class Sources:
    """What is known before the run. Each variable's elements are numbered in turn, and then the constants."""

    variables: Mapping[str, Variable]  # their `rows` are those numbers
    constant_types: Array
    constant_words: Array

    @cached_property
    def first_constant(self) -> int:
        return sum(len(variable.rows) for variable in self.variables.values())

    def __len__(self) -> int:
        return self.first_constant + len(self.constant_types)


@dataclass(frozen=True, eq=False)
class Dataflow:
    """Operations in an order of dependency. Values are numbered: first the operations', then the sources."""

    opcodes: Array
    operands: Array  # values or ABSENT, of shape (3, operations)
    is_step: Array  # whether each is a step of a reduction, whose terms may be combined in any order
    results: Mapping[str, Array]  # values, in the result's shape
    result_types: Mapping[str, DType]  # the declared ones, to which results convert as they are read out
    sources: Sources

    def __len__(self) -> int:
        return len(self.opcodes)

    @cached_property
    def producers(self) -> Array:
        """The operands that are computed, and ABSENT for the rest."""
        return np.where(self.operands < len(self), self.operands, ABSENT)

    @cached_property
    def edges(self) -> tuple[Array, Array]:
        """Producers and their readers."""
        positions, readers = np.nonzero(self.producers >= 0)
        return self.producers[positions, readers], readers

    @property
    def result_values(self) -> Array:
        return np.concatenate([result.reshape(-1) for result in self.results.values()])

    @cached_property
    def critical_path(self) -> int:
        levels = [0] * (len(self) + 1)
        for operation, (a, b, c) in enumerate(zip(*self.producers.tolist())):
            levels[operation] = 1 + max(levels[a], levels[b], levels[c])
        return max(levels)

    def reordered(self, order: Array) -> Dataflow:
        numbers = np.arange(len(self) + len(self.sources))
        numbers[order] = np.arange(len(self))
        return replace(
            self,
            opcodes=self.opcodes[order],
            operands=looked_up(numbers, self.operands[:, order]),
            is_step=self.is_step[order],
            results={name: looked_up(numbers, values) for name, values in self.results.items()},
        )


def extract(graph: LoweredGraph, outputs: Sequence[str | Node] | None) -> Dataflow:
    table, names = require_scalars(graph, "TABLA").table, result_names(graph, outputs)
    if not names:
        raise GraphError(f"the graph '{graph.name}' computes nothing: it has no output and writes no state")
    _check_size(graph.name, table.operation_count, 4 * MAX_OPERATIONS)  # before time goes into cleaning it
    variables = {name: table.variables[name] for name in names if name in table.variables}
    types = {name: variable.dtype for name, variable in variables.items() if variable.dtype is not None}
    sources = np.where(table.opcodes == CODES["write_as"], table.operands[0], np.arange(len(table)))
    arrays = {}
    for name in names:
        references = references_of(graph, name)
        flat = references.reshape(-1)
        arrays[name] = Elements(references.shape, looked_up(sources, flat) if name in types else flat)
    table, is_step = _cleaned(replace(table, arrays=arrays))
    _check_size(graph.name, table.operation_count, MAX_OPERATIONS)
    return _numbered(table, is_step, types)


def _check_size(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise LimitError(f"'{name}' has {count:,} operations, and TABLA's limit is {MAX_OPERATIONS:,}")


def _reduction_steps(table: Scalars) -> Array:
    """Sums and products have opcodes of their own. Other folds are lowered as runs, one for each result."""
    is_in_run = np.repeat(
        [segment.run > 1 for segment in table.segments], [len(segment) for segment in table.segments]
    )
    is_fold = np.isin(table.opcodes, [CODES[name] for name in FOLDS])
    return np.isin(table.opcodes, [CODES[name] for name in REDUCTION_STEPS]) | (
        is_fold & is_in_run.astype(bool)
    )


def _cleaned(table: Scalars) -> tuple[Scalars, Array]:
    """The table after the scalar passes, and which of its rows are steps of reductions."""
    is_step = _reduction_steps(table)

    def remove_dead(table: Scalars) -> scalar.Rewritten:
        needed = [as_array(array.references) for array in table.arrays.values()]
        return scalar.remove_dead(table, np.concatenate(needed))

    for rewrite in (
        scalar.bypass_writes,
        scalar.fuse_single_products,
        remove_dead,
        scalar.fold_constants,
        scalar.share_subexpressions,
    ):
        table, kept, _ = rewrite(table)
        is_step = is_step[kept]
    return table, is_step


def _numbered(table: Scalars, is_step: Array, types: Mapping[str, DType]) -> Dataflow:
    rows = np.flatnonzero(is_operation(table))
    # An output that nothing has written reads as this zero.
    constant_types = np.append(table.constant_types, np.uint8(type_code(ValueType(INT64, weak=True))))
    constant_words = np.append(table.constant_words, 0)
    numbers = np.full(len(table) + len(table.constant_types), ABSENT)
    numbers[rows] = np.arange(len(rows))
    variables, start = {}, 0
    for name, variable in table.variables.items():
        if variable.kind in _FED:
            renumbered, leaves = range(start, start + math.prod(variable.shape)), as_array(variable.rows)
            numbers[leaves[leaves >= 0]] = len(rows) + start + np.flatnonzero(leaves >= 0)
            variables[name], start = replace(variable, rows=renumbered), renumbered.stop
    distinct = len(rows) + start + scalar.first_equal(np.stack([constant_types, constant_words]))
    numbers[len(table) :] = distinct[-2::-1]
    numbers[numbers == ABSENT] = distinct[-1]
    opcodes = table.opcodes[rows]
    operands = np.where(np.arange(3)[:, None] < ARITIES[opcodes], numbers[table.operands[:, rows]], ABSENT)
    results = {
        name: numbers[as_array(array.references)].reshape(array.shape) for name, array in table.arrays.items()
    }
    sources = Sources(variables, constant_types, constant_words)
    return Dataflow(opcodes, operands, is_step[rows], results, types, sources)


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
