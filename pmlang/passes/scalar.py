"""Passes over a lowered graph's table, and its statistics. They work on whole columns, and make no node.

No rewrite changes a value or a type, whatever is fed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pmlang.errors import GraphError, LimitError, UnknownNameError, UnsupportedError
from pmlang.ir.dtypes import Array
from pmlang.ir.scalars import (
    CODES,
    LEAVES,
    OPCODES,
    REDUCTION_STEPS,
    References,
    Scalars,
    Segment,
    as_array,
    compact,
)
from pmlang.lang.node import Node
from pmlang.passes.base import Pass, register_pass
from pmlang.passes.lowering import LoweredGraph
from pmlang.reference.scalars import ScalarRun

GONE = np.iinfo(np.int32).min
_NARROW = 16  # rows a batch, below which a Python loop is quicker than NumPy's calls


class Rewritten(NamedTuple):
    table: Scalars
    kept: Array  # whether each row of the table before is still there
    moved: Array  # the reference that now holds each of those rows' values, or GONE


def is_operation(table: Scalars) -> Array:
    return table.opcodes > CODES["write_as"]


def is_write(table: Scalars) -> Array:
    return (table.opcodes == CODES["write"]) | (table.opcodes == CODES["write_as"])


def value_operands(table: Scalars) -> Array:
    """The operands, less the version that a write replaces, on which its value doesn't depend."""
    operands = table.operands.copy()
    operands[1, is_write(table)] = -1
    return operands


def looked_up(by_row: Array, references: References) -> Array:
    """The entry of each row among some references. Constants stay as they are."""
    found = np.array(as_array(references))
    is_row = found >= 0
    found[is_row] = by_row[found[is_row]]
    return found


def heaviest_paths(table: Scalars, weights: Array) -> Array:
    """For each row, the greatest sum of weights along a chain of operands that ends in it."""
    operands = np.maximum(value_operands(table), -1)
    totals = np.append(weights.astype(np.int32), np.int32(0))  # constants find the last entry
    if len(table.batches) * _NARROW > len(table):
        listed = totals.tolist()
        for row, (a, b, c) in enumerate(zip(*operands.tolist())):
            listed[row] += max(listed[a], listed[b], listed[c])
        return np.array(listed[:-1], np.int32)
    for rows in table.batches:
        totals[rows] += totals.take(operands[:, rows]).max(axis=0)
    return totals[:-1]


def chain_ends(links: Array) -> Array:
    """Where each chain of links ends: at a negative entry, or at one that links to itself."""
    while not np.array_equal(further := looked_up(links, links), links):
        links = further
    return links


def through_writes(table: Scalars) -> Array:
    """For each row, the reference whose value it has. A write that converts nothing has its source's."""
    rows = np.arange(len(table), dtype=np.int32)
    return chain_ends(np.where(table.opcodes == CODES["write"], table.operands[0], rows))


def without_rows(table: Scalars, stand_ins: Array) -> Rewritten:
    """A table of the rows that stand for themselves. The others give a kept row, a constant or GONE."""
    kept = stand_ins == np.arange(len(table))
    if kept.all():
        return Rewritten(table, kept, stand_ins)
    moved = looked_up(np.cumsum(kept, dtype=np.int32) - 1, stand_ins)
    arrays = {name: looked_up(moved, array.references) for name, array in table.arrays.items()}
    smaller = replace(
        table,
        opcodes=table.opcodes[kept],
        operands=np.ascontiguousarray(looked_up(moved, table.operands[:, kept])),
        segments=tuple(_segments(table, kept)),
        variables={
            name: replace(variable, rows=compact(looked_up(moved, variable.rows)))
            for name, variable in table.variables.items()
        },
        arrays={
            name: replace(table.arrays[name], references=compact(references))
            for name, references in arrays.items()
            if GONE not in references
        },
    )
    return Rewritten(smaller, kept, moved)


def _segments(table: Scalars, kept: Array) -> Iterator[Segment]:
    """The names of the rows that are kept, which don't change."""
    start = 0
    for segment in table.segments:
        own, start = kept[start : start + len(segment)], start + len(segment)
        if own.all():
            yield segment
        elif own.any():
            runs, firsts = own.reshape(-1, segment.run), as_array(segment.firsts)
            if (runs == runs[:, :1]).all():
                yield replace(segment, firsts=compact(firsts[runs[:, 0]]))
            else:
                yield replace(
                    segment, firsts=compact((firsts[:, None] + np.arange(segment.run))[runs]), run=1
                )


# Not min and max, whose operands' order decides the sign of a zero.
_COMMUTATIVE = [CODES[name] for name in ("add", "mul", *REDUCTION_STEPS, "and_", "or_", "xor", "eq", "ne")]


def fold_constants(table: Scalars) -> Rewritten:
    """Operations that no feed reaches become constants. A check that would fail stays."""
    rows = np.arange(len(table), dtype=np.int32)
    is_fed = (table.opcodes <= CODES["state"]) | (table.opcodes == CODES["result"])
    is_known = heaviest_paths(table, is_fed) == 0
    if not (is_known & is_operation(table)).any():
        return without_rows(table, rows)
    bare = replace(table, operands=value_operands(table), variables={}, arrays={})
    known = without_rows(bare, np.where(is_known, rows, GONE))
    run = ScalarRun(known.table)
    run.advance(len(known.table))
    # A failed check is left, with all that follows it, to fail if its value is ever needed.
    checks = known.moved[is_known & (table.opcodes == CODES["check"])]
    failing = np.zeros(len(known.table), bool)
    if run.cause(checks) is not None:
        failing[[row for row in checks.tolist() if run.cause(np.array([row])) is not None]] = True
    folded = np.flatnonzero(is_operation(known.table) & (heaviest_paths(known.table, failing) == 0))
    distinct, positions = np.unique(np.stack(run.stored(folded)), axis=1, return_inverse=True)
    rows[np.flatnonzero(is_known)[folded]] = ~(len(table.constant_types) + positions.reshape(-1))
    types = np.append(table.constant_types, distinct[0].astype(np.uint8))
    words = np.append(table.constant_words, distinct[1])
    return without_rows(replace(table, constant_types=types, constant_words=words), rows)


def first_equal(columns: Array) -> Array:
    """For each column, the position of the first that equals it."""
    order = np.lexsort(columns)
    ordered = columns[:, order]
    is_new = np.append(True, (ordered[:, 1:] != ordered[:, :-1]).any(axis=0))
    firsts = np.empty_like(order)
    firsts[order] = order[is_new][np.cumsum(is_new) - 1]
    return firsts


def share_subexpressions(table: Scalars) -> Rewritten:
    """Of the operations with one opcode and equal operands, the first stands for all."""
    constants = ~first_equal(np.stack([table.constant_types, table.constant_words]))
    # Constants go last and backwards, where their negative references find them.
    same = np.append(np.arange(len(table)), constants[::-1]).astype(np.int32)
    operands = looked_up(through_writes(table), table.operands)
    commutes = np.isin(table.opcodes, _COMMUTATIVE)
    # Equal operations are equally deep, and their operands are less so.
    levels = heaviest_paths(table, is_operation(table))
    candidates = np.flatnonzero(is_operation(table))
    candidates = candidates[np.bincount(levels[candidates])[levels[candidates]] > 1]
    candidates = candidates[np.argsort(levels[candidates], kind="stable")]
    for rows in (
        np.split(candidates, np.flatnonzero(np.diff(levels[candidates])) + 1) if len(candidates) else ()
    ):
        a, b, c = same[operands[:, rows]].astype(np.int64)
        swapped = commutes[rows] & (a > b)
        pair = (np.where(swapped, b, a) << 32) + np.where(swapped, a, b)
        same[rows] = rows[first_equal(np.stack([pair, (c << 8) + table.opcodes[rows]]))]
    return without_rows(table, same[: len(table)])


def remove_dead(table: Scalars, needed: Array) -> Rewritten:
    """Keep the variables' elements, the references `needed`, and whatever those read."""
    reads = np.concatenate([table.operands.reshape(-1), needed, np.flatnonzero(table.opcodes < len(LEAVES))])
    uses = np.bincount(reads[reads >= 0], minlength=len(table))
    dead = np.flatnonzero(uses == 0)
    while len(dead):
        operands = table.operands[:, dead]
        read, counts = np.unique(operands[operands >= 0], return_counts=True)
        uses[read] -= counts
        dead = read[uses[read] == 0]
    return without_rows(table, np.where(uses > 0, np.arange(len(table), dtype=np.int32), GONE))


def bypass_writes(table: Scalars) -> Rewritten:
    """Pure dataflow: a write that converts becomes a cast, and the readers of any other read its source."""
    converts = table.opcodes == CODES["write_as"]
    operands = table.operands.copy()
    operands[1:, converts] = operands[2, converts], np.full(converts.sum(), -1)
    opcodes = np.where(converts, CODES["cast"], table.opcodes).astype(np.uint8)
    return without_rows(replace(table, opcodes=opcodes, operands=operands), through_writes(table))


def fuse_single_products(table: Scalars) -> Rewritten:
    """A sum of one product becomes one operation."""
    sums = np.flatnonzero((table.opcodes == CODES["accumulated"]) & (table.operands[0] >= 0))
    sums = sums[table.opcodes[table.operands[0, sums]] == CODES["mul"]]
    opcodes, operands = table.opcodes.copy(), table.operands.copy()
    opcodes[sums], operands[:, sums] = CODES["mul_accumulated"], table.operands[:, table.operands[0, sums]]
    return without_rows(
        replace(table, opcodes=opcodes, operands=operands), np.arange(len(table), dtype=np.int32)
    )


if TYPE_CHECKING:
    import networkx as nx

MAX_NETWORKX_NODES = 200_000


def require_lowered(graph: Node, user: str) -> LoweredGraph:
    if not isinstance(graph, LoweredGraph):
        raise GraphError(
            f"{user} takes a lowered graph: apply NormalizeGraph and Lower to '{graph.name}' first"
        )
    return graph


def require_scalars(graph: Node, user: str) -> LoweredGraph:
    lowered = require_lowered(graph, user)
    if lowered.wholes:
        raise UnsupportedError(
            f"{user} takes scalars only, and Lower kept '{lowered.whole_nodes[0].name}' whole"
        )
    return lowered


@dataclass(frozen=True)
class ScalarStatistics:
    """Variables and writes aren't operations, and take no level."""

    counts: dict[str, int]  # by op_name
    widths: tuple[int, ...]  # the operations at each level, if each runs as early as it can

    @property
    def operations(self) -> int:
        return sum(self.widths)

    @property
    def depth(self) -> int:
        return len(self.widths)


def scalar_statistics(graph: Node) -> ScalarStatistics:
    table = require_scalars(graph, "scalar_statistics").table
    computes = is_operation(table)
    counts: Counter[str] = Counter()
    for opcode, count in zip(OPCODES, np.bincount(table.opcodes[computes]).tolist()):
        counts[opcode.op_name] += count
    widths = np.bincount(heaviest_paths(table, computes)[computes])[1:]
    return ScalarStatistics(dict((+counts).most_common()), tuple(widths.tolist()))


def to_networkx(graph: Node) -> nx.MultiDiGraph[str]:
    """A node for each row, with `op_name`, `level` and `constants`. An edge's key says which operand."""
    import networkx as nx

    lowered = require_scalars(graph, "to_networkx")
    table = lowered.table
    if len(table) > MAX_NETWORKX_NODES:
        raise LimitError(
            f"'{graph.name}' has {len(table):,} scalar nodes, and to_networkx takes {MAX_NETWORKX_NODES:,};"
            " use smaller sizes, or scalar_statistics"
        )
    exported: nx.MultiDiGraph[str] = nx.MultiDiGraph(name=graph.name)
    names, levels = list(lowered.row_names), heaviest_paths(table, is_operation(table)).tolist()
    for name, level, code, operands in zip(names, levels, table.opcodes.tolist(), table.operands.T.tolist()):
        used = list(enumerate(operands[: OPCODES[code].arity]))
        constants = {position: table.constant(operand) for position, operand in used if operand < 0}
        exported.add_node(name, op_name=OPCODES[code].op_name, level=level, constants=constants)
        for position, each in used:
            if each >= 0:
                exported.add_edge(names[each], name, position)
    return exported


def result_names(graph: LoweredGraph, outputs: Iterable[str | Node] | None = None) -> list[str]:
    """The outputs, by default the graph's own, and then the states that are written."""
    listed = [outputs] if isinstance(outputs, str | Node) else outputs
    names = [graph.name_of(key) for key in (graph.kwargs["outputs"] if listed is None else listed)]
    states = [
        name
        for name, variable in graph.table.variables.items()
        if variable.kind == "state" and variable.is_written
    ]
    return list(dict.fromkeys(names + states))


def references_of(graph: LoweredGraph, name: str) -> Array:
    """What fetching an array, an element or a row reads, in its shape."""
    table = graph.table
    if name in table.arrays:
        return as_array(table.arrays[name].references).reshape(table.arrays[name].shape)
    if (element := graph.element_of(name)) is not None:
        return np.array(table.arrays[element[0]].references[element[1]], np.int32)
    if (row := graph.row_names.row(name)) is None:
        raise UnknownNameError.among(name, table.arrays, f"the graph '{graph.name}' has no node")
    return np.array(row, np.int32)


class _TablePass(Pass):
    def __call__(self, graph: Node, ctx: Any = None) -> LoweredGraph:
        lowered = require_lowered(graph, type(self).__name__)
        table, kept, moved = self.rewrite(lowered)
        result = LoweredGraph(table, lowered.name, lowered.op_name, lowered.kwargs)
        result.origin = lowered.origin
        result.annotations = {
            int(moved[row]): annotation for row, annotation in lowered.annotations.items() if kept[row]
        }
        result.whole_nodes = [
            node.moved(int(kept[: node.position].sum()), lambda rows, _: compact(looked_up(moved, rows)))
            for node in lowered.whole_nodes
        ]
        return result

    def rewrite(self, graph: LoweredGraph) -> Rewritten:
        raise NotImplementedError


@register_pass
class FoldConstants(_TablePass):
    """Replaces the operations that no input, parameter or state reaches by their values."""

    def rewrite(self, graph: LoweredGraph) -> Rewritten:
        return fold_constants(graph.table)


@register_pass
class ShareSubexpressions(_TablePass):
    """Computes each value once. The arrays that held a copy can still be fetched."""

    def rewrite(self, graph: LoweredGraph) -> Rewritten:
        return share_subexpressions(graph.table)


@register_pass
class RemoveDeadOperations(_TablePass):
    """Drops what neither a written state nor `outputs`, by default the graph's own, needs."""

    def __init__(self, outputs: Sequence[str | Node] | None = None, debug: bool = False) -> None:
        super().__init__(debug=debug)
        self.outputs = outputs

    def __call__(self, graph: Node, ctx: Any = None) -> LoweredGraph:
        result = super().__call__(graph)
        if self.outputs is not None:
            result.kwargs["outputs"] = result_names(require_lowered(graph, type(self).__name__), self.outputs)
        return result

    def rewrite(self, graph: LoweredGraph) -> Rewritten:
        table, wholes = graph.table, graph.whole_nodes
        names = [name for name in result_names(graph, self.outputs) if name in table.arrays or not wholes]
        needed = [references_of(graph, name).reshape(-1) for name in names]
        needed += [as_array(rows) for whole in wholes for *_, rows in whole.operands if rows is not None]
        return remove_dead(table, np.concatenate([np.zeros(0, np.int32), *needed]))
