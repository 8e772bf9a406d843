"""Sequences whose length is known at import, as exporters use them to split and join tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from pmlang.frontends.onnx.limits import MAX_LENGTH, require_at_most
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value, object_array
from pmlang.ir.dtypes import FLOAT32, INT64
from pmlang.lang.sizes import as_axis, element_count, same_size


def _sequence(op: Operator, items: Sequence[Value]) -> Value:
    require_at_most(len(items), MAX_LENGTH, "the length of the sequence")
    return Value(op.results[0], items[0].dtype if items else FLOAT32, (), items=tuple(items))


def _items(op: Operator) -> tuple[Value, ...]:
    if op[0].items is None:
        raise TypeError("its first input isn't a sequence")
    if (rows := op[0].rows) is None:
        return op[0].items
    count = op.length(rows.dims[0], "the length of the sequence")
    require_at_most(count, MAX_LENGTH, "the length of the sequence")
    return (*op[0].items, *(op.pick(rows, 0, position) for position in range(count)))


@translates("SequenceConstruct", "SequenceEmpty")
def _construct(op: Operator) -> Value:
    return _sequence(op, op.inputs())


@translates("SplitToSequence")
def _split(op: Operator) -> Value:
    x, axis = op[0], op.axis(0)
    counts = op.sizes(1, "split", [1])
    if op.optional(1) is None or not op[1].dims:
        size, width = (op.length(size, "the number of parts") for size in (x.dims[axis], counts[0]))
        require_at_most(len(range(0, size, width)), MAX_LENGTH, "the length of the sequence")
        counts = [min(width, size - start) for start in range(0, size, width)]
    op.builder.expanded.spend(len(counts))
    same_size(sum(counts), x.dims[axis], "the sum of the parts and the size of the axis")
    if op.optional(1) is None and not op.get("keepdims", 1):
        return _sequence(op, [op.pick(x, axis, position) for position in range(len(counts))])
    return _sequence(
        op, [op.slice(x, {axis: (start, count, 1)}) for start, count in zip(accumulate([0, *counts]), counts)]
    )


@translates("SequenceInsert")
def _insert(op: Operator) -> Value:
    items = _items(op)
    (position,) = op.numbers(2, "position", [len(items)])
    return _sequence(op, [*items[:position], op[1], *items[position:]])


@translates("SequenceErase")
def _erase(op: Operator) -> Value:
    items = list(_items(op))
    del items[op.numbers(1, "position", [-1])[0]]
    return _sequence(op, items)


@translates("SequenceAt")
def _at(op: Operator) -> Value:
    return _items(op)[op.numbers(1, "position")[0]]


@translates("SequenceLength")
def _length(op: Operator) -> Value:
    rows = op[0].rows
    count = len(_items(op)) if rows is None else rows.dims[0] + len(op[0].items or ())
    return op.constant(object_array(count), INT64, 0)


@translates("ConcatFromSequence")
def _join(op: Operator) -> Value:
    rows, is_stack = op[0].rows, op.get("new_axis", 0)
    items = _items(op) if rows is None else op[0].items or ()
    op.builder.expanded.spend(len(items))
    axis = as_axis(op.get("axis"), (items[0].rank if rows is None else rows.rank - 1) + is_stack)
    if rows is None:
        return (op.stack if is_stack else op.concat)(items, axis, 0)
    rest = op.transpose(rows, (*range(1, axis + 1), 0, *range(axis + 1, rows.rank)))
    if not is_stack:
        rest = op.reshape(
            rest, (*rest.dims[:axis], element_count(rest.dims[axis:][:2]), *rest.dims[axis + 2 :])
        )
    return op.concat([*([op.stack(items, axis)] if is_stack and items else items), rest], axis, 0)
