"""Control flow, and the sequences that exporters use to split and join tensors.

Control flow stays in the graph if it can, and otherwise a branch is chosen or a loop is unrolled.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import onnx

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import LimitError, PmlangError, ShapeError, UnsupportedError
from pmlang.frontends.onnx import size_algebra
from pmlang.frontends.onnx.builder import SIZES, with_known_rank
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import (
    MAX_LENGTH,
    MAX_UNROLLED_BYTES,
    Value,
    ValueNeededError,
    derived,
    object_array,
    require_at_most,
)
from pmlang.frontends.onnx.walking import all_nodes
from pmlang.ir.dtypes import BOOL, FLOAT32, INT64
from pmlang.lang.meaning.terms import MAX_EXTENT
from pmlang.lang.node import Shape, Size, show_shape
from pmlang.lang.scope import listed
from pmlang.lang.sizes import as_axis, element_count, same_size
from pmlang.ops.symbolic import greatest, is_equal, least

Values = list[Value]


def _first_possible(
    op: Operator, in_graph: Sequence[Callable[[], Values]], at_import: Callable[[], Values]
) -> Values:
    """The results of the first translation that suits the subgraphs. Those that don't leave no trace."""
    obstacle = None
    for translation in in_graph:
        try:
            with op.builder.tentatively():
                return translation()
        except LimitError:
            raise
        except PmlangError as error:
            obstacle = error.message.partition(", but depends on")[0]
    try:
        return at_import()
    except ValueNeededError as error:
        if obstacle and obstacle not in error.message:
            error.message = f"{obstacle}, so {error.message}"
        raise


def _require_one_kind(*values: Value) -> None:
    """What one variable holds in turn must be tensors of one type and rank."""
    if any(value.items is not None for value in values):
        raise UnsupportedError("a graph's variable can't hold a sequence")
    if len({(value.dtype, value.rank) for value in values}) > 1:
        raise _mismatch(*values)


def _mismatch(*values: Value) -> ShapeError:
    names = " and ".join(f"'{value.name}'" for value in values)
    return ShapeError(f"{names} are {' and '.join(f'{x.dtype}{show_shape(x.dims)}' for x in values)}")


def _common_shape(one: Value, other: Value) -> Shape:
    _require_one_kind(one, other)
    if not all(map(size_algebra.are_alike, one.dims, other.dims)):
        raise _mismatch(one, other)
    what = f"the sizes of '{one.name}' and '{other.name}'"
    return tuple(same_size(*sizes, what) for sizes in zip(one.dims, other.dims))


def _temp(op: Operator, stem: str, **settings: Any) -> pm.temp:
    with listed():
        return pm.temp(op.builder.fresh(f"{next(filter(None, op.results), op.kind)}.{stem}"), **settings)


def _write(op: Operator, variable: pm.temp, value: Value) -> None:
    node = op.builder.node(value)
    with listed():
        variable.write(node)


def _flag(op: Operator, condition: Value, negated: bool = False) -> pm.Node:
    condition = op.reshape(condition, ()) if condition.dims else condition
    return op.builder.node(op.step(ops.elem_not, condition) if negated else condition)


def _is_true(op: Operator, condition: Value) -> bool:
    return condition.is_constant and bool(op.builder.array(condition, "its condition").all())


def _results(op: Operator, values: Sequence[Value]) -> Values:
    return [op.emit(ops.tensor_copy, value, result=position) for position, value in enumerate(values)]


def _branch(op: Operator, is_then: bool) -> Values:
    return op.run_subgraph(op.attributes["then_branch" if is_then else "else_branch"], [])


def _break_if(flag: pm.Node) -> None:
    with listed():
        pm.break_if(flag)


def _selected(op: Operator) -> Values:
    """Both branches, each in a loop of one trip whose exit keeps a branch that isn't taken from failing."""
    held, branches = [_temp(op, "chosen") for _ in op.results], []
    for is_then in (False, True):
        is_skipped = _flag(op, op[0], negated=is_then)
        with op.builder.looping(0):
            _break_if(is_skipped)
            branches.append(_branch(op, is_then))
            for variable, first, value in zip(held, branches[0], branches[-1]):
                variable.set_shape(_common_shape(first, value), override=True)
                _write(op, variable, value)
    chosen = [derived(variable, pair[0].dtype, [op[0], *pair]) for variable, *pair in zip(held, *branches)]
    return _results(op, chosen)


def _chosen_when_bound(op: Operator) -> Values:
    """Only the branch that is taken is compiled, so the two may differ in their sizes."""
    (is_then,), chosen = op.builder.sizes(op[0], "its condition", is_counted=True), []
    for one, other in zip(_branch(op, True), _branch(op, False)):
        _require_one_kind(one, other)
        node = pm.predicate(is_then, op.builder.node(one), op.builder.node(other))
        sizes = zip(one.dims, other.dims)
        node.set_shape([a if is_equal(a, b) is True else pm.predicate(is_then, a, b) for a, b in sizes])
        chosen.append(replace(derived(node, one.dtype, [op[0], one, other]), is_sized=True))
    return _results(op, chosen)


@translates("If")
def _if(op: Operator) -> Values:
    def decided() -> Values:
        return _branch(op, op.numbers(0, "cond")[0])

    is_offered = not op[0].varies and (op[0].feeds or {SIZES}) <= op.builder.offered
    if op[0].is_constant or is_offered:
        return decided()
    ways = [_selected, _chosen_when_bound] if op.builder.is_data(op[0]) else [_chosen_when_bound]
    return _first_possible(op, [partial(way, op) for way in ways], decided)


# From a trip's number, the condition and the carried values, to a new condition, new values and rows.
Trip = Callable[[Value, Value, Values], Values]


def _within_limit(op: Operator, goes_on: Value, number: Value) -> Value:
    """A trip's condition, which is an error if it still holds after the most trips that a loop can make."""
    flag, label = _flag(op, goes_on), op.name or next(filter(None, op.results), "")
    message = (
        f"the Loop '{label}' hasn't ended after {MAX_EXTENT:,} trips, which is the most that it can make"
    )
    outcomes = pm.variable(np.array([False, True]))
    outcomes.kwargs["out_of_range"] = message
    position = pm.where(flag, pm.where(op.builder.node(number) < MAX_EXTENT - 1, 1, 2), 0)
    return derived(outcomes[position], BOOL, [goes_on])


def _looped(
    op: Operator, trip: Trip, count: Size, condition: Value | None, first: Values, rows: int
) -> tuple[Values, Value]:
    """The carried values and then the stacked rows, and the number of trips that were made."""
    builder, has_exit = op.builder, condition is not None
    if condition is not None and not _is_true(op, condition):
        count = pm.where(_flag(op, condition), count, 0)
    first = [op.constant(0, INT64), *first]  # the trips that have been made
    held = [with_known_rank(_temp(op, "carried", shape=value.dims, dtype=value.dtype)) for value in first]
    stacks = [_temp(op, "rows") for _ in range(rows)]
    for variable, value in zip(held, first):
        _write(op, variable, value)
    with builder.looping(count - 1) as number:
        starts = [derived(variable, value.dtype, [value]) for variable, value in zip(held, first)][1:]
        current = [op.step(ops.tensor_copy, value) for value in starts]
        goes_on, *results = trip(number, op.constant(True, BOOL), current)
        lasts = [op.step(ops.elem_add, number, 1), *results]
        for variable, before, after in zip(held, first, lasts):
            _write(op, variable, op.step(ops.tensor_expand, after, new_shape=_common_shape(before, after)))
        for variable, value in zip(stacks, lasts[len(held) :]):
            variable.set_shape((count, *value.dims))
            row, at = builder.node(value), pm.indices(*value.dims)
            with listed():
                variable[number.node, at] = row[at]
        if has_exit:
            _break_if(_flag(op, _within_limit(op, goes_on, number), negated=True))
    if isinstance(count, int):
        require_at_most(count, MAX_EXTENT, "its number of trips")
    sources = [*filter(None, op.operands), goes_on, *results]
    trips, *finals = [derived(variable, last.dtype, sources) for variable, last in zip(held + stacks, lasts)]
    # What an exit ends can't be computed at import within a known time.
    return [replace(value, is_sized=value.is_sized or has_exit) for value in finals], trips


def _unrolled(
    op: Operator, trip: Trip, limit: int | None, condition: Value | None, carried: Values
) -> Values:
    """For a body that needs its trip's number at import, or changes the shapes of what it carries."""
    budget, body_bytes = op.builder.expanded, op.attributes["body"].ByteSize()
    rows, least_cost, true = [], 0, op.constant(True, BOOL)
    for number in itertools.count() if limit is None else range(limit):
        if condition is not None and not op.builder.array(condition, "its condition").all():
            break
        total = number + 1 if condition is not None else MAX_EXTENT if limit is None else limit
        require_at_most(total * body_bytes, MAX_UNROLLED_BYTES, "the bytes of its unrolled body")
        if number > 1:  # a first trip is often unlike the rest
            budget.foresee((total - number) * least_cost)
        before = budget.spent
        goes_on, *results = trip(op.constant(number, INT64), true, carried)
        least_cost = min(least_cost or budget.spent - before, budget.spent - before)
        rows.append(results[len(carried) :])
        carried = results[: len(carried)]
        if condition is not None:
            condition, carried = None if goes_on is true else goes_on, list(map(op.builder.settled, carried))
    if len(op.results) > len(carried) and not rows:
        raise UnsupportedError("it makes no trip, so the shapes of its outputs are unknown")
    return [*carried, *(op.stack(column, 0) for column in zip(*rows))]


def _is_only_appended_to(body: onnx.GraphProto, position: int) -> bool:
    """Whether all that a trip does with a carried sequence is to add one tensor at its end."""
    old, new = body.input[position + 2].name, body.output[position + 1].name
    users = [node for node in all_nodes(body.node) if old in node.input or new in node.input]
    return [(node.op_type, len(node.input), *node.output) for node in users] == [("SequenceInsert", 2, new)]


def _loop_in_graph(op: Operator, condition: Value | None) -> Values:
    builder, body, given = op.builder, op.attributes["body"], op.inputs(2)
    is_counted = condition is None
    lists = [k for k, value in enumerate(given) if value.items is not None and _is_only_appended_to(body, k)]
    carried = [k for k in range(len(given)) if k not in lists]
    stacked = [*lists, *range(len(given), len(op.results))]

    def trip(number: Value, goes_on: Value, current: Values) -> Values:
        values = {k: replace(given[k], items=(), rows=None) for k in lists} | dict(zip(carried, current))
        goes_on, *results = op.run_subgraph(body, [number, goes_on, *(values[k] for k in sorted(values))])
        if is_counted and op.optional(1) is not None and not _is_true(op, goes_on):
            raise UnsupportedError("its body may end it")
        return [
            goes_on,
            *((results[k].items or ())[0] if k in lists else results[k] for k in (*carried, *stacked)),
        ]

    def run(count: Size, condition: Value | None, rows: int) -> tuple[Values, Value]:
        return _looped(op, trip, count, condition, [given[k] for k in carried], rows)

    limit = op.optional(0)
    if limit is None and condition is None:
        raise UnsupportedError("it has neither a number of trips nor a condition, so it never ends")
    if limit is None:
        count: Size = MAX_EXTENT
    elif limit.known is not None or limit.is_constant or (stacked and condition is None):
        count = op.sizes(0, "M")[0]
    else:
        count = builder.node(op.reshape(limit, ()))
    count = count if size_algebra.is_length(count) else greatest(count, 0)
    if condition is not None:
        count = least(count, MAX_EXTENT)  # exporters write 2 ** 63 - 1 for no limit
    if stacked and condition is not None:  # a first run counts the rows, with the same random draws
        draws, trips = builder.draws, run(count, condition, 0)[1]
        (count,) = builder.sizes(replace(trips, is_sized=True), "its number of trips", is_counted=True)
        builder.draws, condition = draws, None
    finals = dict(zip([*carried, *stacked], run(count, condition, len(stacked))[0]))
    results = _results(op, [finals[k] for k in sorted(finals)])
    return [given[k].followed_by(value) if k in lists else value for k, value in enumerate(results)]


@translates("Loop")
def _loop(op: Operator) -> Values:
    body, condition = op.attributes["body"], op.optional(1)
    # A `for` loop is often written with a condition that stays true, which shows once its body is translated.
    conditions = [None, condition] if condition is not None and _is_true(op, condition) else [condition]

    def trip(number: Value, goes_on: Value, carried: Values) -> Values:
        return op.run_subgraph(body, [number, goes_on, *carried])

    def unrolled() -> Values:
        return _unrolled(op, trip, op.numbers(0, "M", [None])[0], condition, op.inputs(2))

    return _first_possible(op, [partial(_loop_in_graph, op, test) for test in conditions], unrolled)


def _scanned(op: Operator, operands: Values) -> Values:
    count = op.attributes["num_scan_inputs"]
    first, scanned = operands[:-count], operands[-count:]
    axes = [as_axis(axis, x.rank) for axis, x in zip(op.get("scan_input_axes", [0] * count), scanned)]
    backwards = op.get("scan_input_directions") or op.get("directions", [0] * count)
    steps, rows = scanned[0].dims[axes[0]], len(op.results) - len(first)
    for x, axis in zip(scanned, axes):
        steps = same_size(steps, x.dims[axis], "the lengths of the scanned inputs")
    scanned = [
        op.step(ops.tensor_flip, x, axis=axis) if is_back else x
        for x, axis, is_back in zip(scanned, axes, backwards)
    ]

    def trip(number: Value, goes_on: Value, carried: Values) -> Values:
        position = number if number.known is None else number.known.item()
        slices = [op.step(ops.tensor_gather, x, position, axis=axis) for x, axis in zip(scanned, axes)]
        return [goes_on, *op.run_subgraph(op.attributes["body"], [*carried, *slices])]

    results = _first_possible(
        op,
        [lambda: _looped(op, trip, steps, None, first, rows)[0]],
        lambda: _unrolled(op, trip, op.length(steps, "its number of steps"), None, first),
    )
    places = (op.get(f"scan_output_{name}", [0] * rows) for name in ("axes", "directions"))
    for k, (axis, is_back) in enumerate(zip(*places), len(first)):
        x = op.step(ops.tensor_flip, results[k], axis=0) if is_back else results[k]
        order = list(range(1, x.rank))
        order.insert(as_axis(axis, x.rank), 0)
        results[k] = op.transpose(x, order) if order[0] else x
    return results


@translates("Scan")
def _scan(op: Operator) -> Values:
    if op.opset >= 9:
        return _results(op, _scanned(op, op.inputs()))
    if op.optional(0) is not None:
        raise UnsupportedError("pmlang has no Scan with the sequence lengths of opset 8")
    samples = range(op.length(op[1].dims[0], "the size of its batch"))
    results = [_scanned(op, [op.pick(x, 0, sample) for x in op.inputs(1)]) for sample in samples]
    return [op.stack(column, 0, position) for position, column in enumerate(zip(*results))]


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
def _split_to_sequence(op: Operator) -> Value:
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
