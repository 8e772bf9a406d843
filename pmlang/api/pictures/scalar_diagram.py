"""The diagram of a lowered graph."""

from __future__ import annotations

from collections import Counter

import numpy as np

from pmlang.api.pictures.diagram import (
    MAX_BOXES,
    VARIABLE_KINDS,
    Box,
    Diagram,
    tally,
    variable_kind,
    without_unread,
)
from pmlang.api.pictures.wording import counted
from pmlang.ir.dtypes import Array
from pmlang.ir.primitives import PRIMITIVES
from pmlang.ir.scalars import ARITIES, LEAVES, OPCODES, Scalars, array_of
from pmlang.passes.lowering import LoweredGraph


def scalar_diagram(graph: LoweredGraph) -> Diagram:
    """A box for each scalar or, where there are too many, for each array."""
    table = graph.table
    title = f"{graph.name}: {counted(table.operation_count, 'operation')}"
    if len(table) <= MAX_BOXES and not graph.wholes:
        leaves = set(np.flatnonzero(table.opcodes < len(LEAVES)).tolist())
        diagram = Diagram(title, without_unread(_row_boxes(graph), leaves))
        if diagram.is_drawable():
            return diagram
    return Diagram(title, _array_boxes(graph), "Too large to draw in full: each box stands for an array.")


def _row_boxes(graph: LoweredGraph) -> list[Box]:
    table, boxes = graph.table, []
    for name, code, operands in zip(graph.row_names, table.opcodes.tolist(), table.operands.T.tolist()):
        opcode, arity, op = OPCODES[code]
        stem, bracket, rest = name.rpartition("(")
        title = (array_of(stem) or stem) + bracket + rest.replace(",)", ")")
        references = operands[: 1 if op in ("write", "cast") else arity]
        reads = [reference for reference in references if reference >= 0]
        if opcode in LEAVES:
            boxes.append(Box(variable_kind(opcode), title))
            continue
        texts = ["·" if reference >= 0 else f"{table.constant(reference):.6g}" for reference in references]
        if op == "write":
            boxes.append(Box("output", title, [] if reads else [f"= {texts[0]}"], reads))
            continue
        symbol = PRIMITIVES[op].symbol if op in PRIMITIVES and arity == 2 else ""
        spelled = f" {symbol} ".join(texts) if symbol else f"{op}({', '.join(texts)})"
        boxes.append(Box("operation", spelled if len(reads) < len(texts) else symbol or op, [title], reads))
    return boxes


def _array_boxes(graph: LoweredGraph) -> list[Box]:
    table = graph.table
    places: dict[tuple[str, bool], int] = {}
    owners = [
        places.setdefault((array_of(segment.stem) or segment.stem, segment.suffix != ""), len(places))
        for segment in table.segments
    ]
    owner = np.repeat(np.array(owners, np.int32), [len(segment) for segment in table.segments])
    counts: list[Counter[str]] = [Counter() for _ in places]
    for (at, code), count in _pairs(owner, table.opcodes).items():
        counts[at][OPCODES[code].op_name] += count
    boxes = []
    for (name, _), opcodes, reads in zip(places, counts, _array_reads(table, owner, len(places))):
        first = next(iter(opcodes), "write")
        if len(opcodes) == 1 and first in LEAVES:
            boxes.append(Box(variable_kind(first), name, [counted(opcodes.total(), "value")]))
        else:
            boxes.append(Box("summary", name, [tally(opcodes)], reads, name.partition("/")[0], opcodes))
    for whole in graph.whole_nodes:
        read = [
            int(owner[operand[0]])
            for *_, operand in whole.operands
            if operand is not None and len(operand) and operand[0] >= 0
        ]
        for *_, rows in whole.results:
            for row in rows[:1]:
                boxes[owner[row]].reads = [*boxes[owner[row]].reads, len(boxes)]
        boxes.append(Box("layer", whole.node.op_name, [f"{whole.name}, kept whole"], read))
    return without_unread(boxes, {at for at, box in enumerate(boxes) if box.kind in VARIABLE_KINDS})


def _array_reads(table: Scalars, owner: Array, count: int) -> list[list[int]]:
    reads: list[set[int]] = [set() for _ in range(count)]
    # A write's second operand is the version that it replaces.
    arities = np.where([opcode.op_name == "write" for opcode in OPCODES], np.minimum(ARITIES, 1), ARITIES)
    for position, operands in enumerate(table.operands):
        is_read = (operands >= 0) & (arities[table.opcodes] > position)
        for reader, source in _pairs(owner[is_read], owner[operands[is_read]]):
            reads[reader].add(source)
    return [sorted(sources - {at}) for at, sources in enumerate(reads)]


def _pairs(first: Array, second: Array) -> Counter[tuple[int, int]]:
    """How often each pair occurs. Neighbours are mostly equal, so runs are counted before any sorting."""
    if not len(first):
        return Counter()
    starts = np.flatnonzero(np.append(True, (first[1:] != first[:-1]) | (second[1:] != second[:-1])))
    keys, groups = np.unique(first[starts].astype(np.int64) << 32 | second[starts], return_inverse=True)
    counts = np.bincount(groups, np.diff(starts, append=len(first))).astype(np.int64)
    return Counter({divmod(key, 1 << 32): count for key, count in zip(keys.tolist(), counts.tolist())})
