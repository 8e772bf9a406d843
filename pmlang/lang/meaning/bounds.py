"""The values that an index takes.

One whose bounds vary has a box that holds all of them, and a condition that says which points count.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

from pmlang.errors import DTypeError, GraphError, ShapeError
from pmlang.ir import Affine, Expr, Site, affine, build
from pmlang.ir.dtypes import INT64
from pmlang.ir.guards import bounds
from pmlang.ir.sizes import as_extent
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import Operation, func_op, index, var_index
from pmlang.lang.loops import break_if, loop_of
from pmlang.lang.meaning.subscripts import index_operand
from pmlang.lang.node import Node
from pmlang.lang.printer import mention
from pmlang.lang.structure import reachable
from pmlang.lang.terms import MAX_EXTENT, Term, extents_of, over, positions
from pmlang.lang.variables import write

# A range that reaches past this is taken to be that of a type, which says nothing of the data.
_TELLING = 2**14


def is_dependent(bound: Any, run: Elaboration) -> bool:
    return isinstance(bound, Node) and bool(bound.domain or run.variation.of(bound))


def stride_of(node: Node, run: Elaboration) -> int:
    if run.variation.of(node.kwargs["stride"]):
        raise GraphError(f"the stride of '{node.name}' can't change with the trips of a loop")
    if (stride := int(run.size(node.kwargs["stride"]))) == 0:
        raise GraphError(f"the {node.op_name} '{node.name}' has a stride of 0")
    return stride


def index_values(node: index, run: Elaboration) -> Term:
    stride = stride_of(node, run)
    if not any(is_dependent(bound, run) for bound in node.args):
        first, last = map(run.size, node.args)
        shape = (as_extent(max((last - first) // stride + 1, 0)),)
        return Term(shape, build.as_value(positions(shape)[0] * stride + first), (node,), weak=True)
    run.data_dependent.add(node)
    return _Range(node, stride, run).term()


def limits(bound: Any, op: str, extents: Mapping[Node, int], run: Elaboration, is_open: bool) -> list[Expr]:
    """Integers whose `op`, "min" or "max", is a bound. Unless it `is_open`, it is a size and is built in."""
    if not is_open:
        return [affine(run.size(bound))]
    own = bound.op if isinstance(bound, Operation | func_op) and bound not in run.feeds else ""
    parts = [partial(limits, part, op, extents, run, _is_open(part, run)) for part in bound.args if own]
    if own == op:
        return [*parts[0](), *parts[1]()]
    if own in ("add", "sub") and not _is_open(bound.args[1], run) and _is_integer(bound, run):
        return [build.apply(own, limit, *parts[1]()) for limit in parts[0]()]  # in 64 bits, so none wraps
    term = index_operand(bound, run)
    if not _is_integer(bound, run):
        advice = "" if run.assumed is None else '; declare its array with dtype="int64", or give an example'
        raise DTypeError(f"a bound must be an integer, but {mention(bound)} is {term.expr.dtype}{advice}")
    if not term.domain and term.size != 1:
        raise ShapeError(f"{mention(bound)} has shape {term.shape}, so it needs a subscript to be a bound")
    return [build.cast(over(term, extents).expr, INT64)]


def _is_open(part: Any, run: Elaboration) -> bool:
    return is_dependent(part, run) or (isinstance(part, Node) and part in run.data_dependent)


def _is_integer(bound: Node, run: Elaboration) -> bool:
    return run.term(bound).expr.dtype.kind in "iuO"


def extreme(op: str, values: Sequence[Expr]) -> Expr:
    return build.as_value(reduce(partial(build.apply, op), values))


def range_of(limit: Expr, known: Sequence[Affine], run: Elaboration) -> tuple[int, int]:
    position = build.as_affine(limit)
    return run.builder.integers.range_of(limit) if position is None else bounds(position, known)


def longest_axis(node: Node, run: Elaboration) -> int | None:
    """The longest of the axes on which an index or a counter is the subscript, less any number added to it.

    A loop with an exit has none, since its bounds needn't be reached.
    """
    if run.loops.axes is None:
        run.loops.axes, nodes = {}, reachable(run.graph)
        for access in (access for access in nodes if isinstance(access, var_index | write)):
            array = access.variable if isinstance(access, write) else access.args[0]
            sizes = array.dims if isinstance(array, Node) and not array.domain else ()
            for subscript, size in zip(access.args[1], sizes):
                shifted, offset = _as_shift(subscript)
                run.loops.axes.setdefault(shifted, []).append((size, offset))
        for stop in (stop for stop in nodes if isinstance(stop, break_if)):
            run.loops.axes.pop(loop_of(stop), None)
    return max((run.size(size) - offset for size, offset in run.loops.axes.get(node, ())), default=None)


def _as_shift(subscript: Any) -> tuple[Any, int]:
    if isinstance(subscript, Operation | func_op) and subscript.op in ("add", "sub"):
        shifted, offset = subscript.args
        if isinstance(offset, int):
            return shifted, offset if subscript.op == "add" else -offset
    return subscript, 0


class _Range:
    """A dependent index. It has its own value at each point of its box, so that guards compare it plainly."""

    def __init__(self, node: index, stride: int, run: Elaboration) -> None:
        self._node, self._stride, self._run = node, stride, run
        self._extents = extents_of([run.term(parent) for parent in node.domain[:-1]])
        self._parents = Term(tuple(self._extents.values()), build.TRUE, tuple(self._extents))
        self._within_parents = run.builder.inside(self._parents)
        self._lower, self._upper = (
            limits(bound, op, self._extents, run, is_dependent(bound, run))
            for bound, op in zip(node.args if stride > 0 else node.args[::-1], ("max", "min"))
        )

    def term(self) -> Term:
        node, stride, run = self._node, self._stride, self._run
        starts = self._lower if stride > 0 else self._upper
        first = extreme("max" if stride > 0 else "min", starts)
        run.loops.firsts[node] = Term(self._parents.shape, first, self._parents.domain, weak=True)
        run.builder.bounds.pop(node, None)
        start, ends = build.as_affine(first), [build.as_affine(end) for end in (*self._lower, *self._upper)]
        if start is not None and len(ends) == 2 and ends[0] and ends[1] and not (ends[1] - ends[0]).varying:
            return self._over(
                start, (ends[1] - ends[0]).constant // abs(stride) + 1, stride
            )  # a sliding window
        if not self._parents.size:
            return self._over(affine(0), 0, stride)
        low, high = self._box()
        lower, upper = self._as_affine(low, high)
        if start is not None and not start.varying:
            count = ((high if stride > 0 else low) - start.constant) // stride + 1
            values, tests = self._over(start, count, stride), []
        else:
            values = self._over(affine(low if stride > 0 else high), high - low + 1, 1 if stride > 0 else -1)
            origin = first if all(map(build.as_affine, starts)) else (lower if stride > 0 else upper)[0]
            phase = build.apply("mod", build.apply("sub", values.expr, origin), affine(abs(stride)))
            tests = [build.apply("eq", phase, affine(0))] if abs(stride) > 1 else []
        tests += [build.apply("ge", values.expr, limit) for limit in lower]
        tests += [build.apply("le", values.expr, limit) for limit in upper]
        if (inside := build.all_of(tests)) is not build.TRUE:
            run.builder.bounds[node] = Term(values.shape, inside, node.domain)
        return values

    def _over(self, start: Affine, count: int, stride: int) -> Term:
        shape = (*self._parents.shape, as_extent(max(count, 0)))
        return Term(
            shape, build.as_value(positions(shape)[-1] * stride + start), self._node.domain, weak=True
        )

    def _box(self) -> tuple[int, int]:
        """The least and the greatest value. Where the data decides, those of the axes that it goes over."""
        run, every = self._run, (*self._lower, *self._upper)
        known = run.builder.facts(self._within_parents, *every)
        low = max(range_of(limit, known, run)[0] for limit in self._lower)
        high = min(range_of(limit, known, run)[1] for limit in self._upper)
        if low < -_TELLING and not any(map(build.as_affine, self._lower)):
            low = 0
        if high > _TELLING and not any(map(build.as_affine, self._upper)):
            longest = longest_axis(self._node, run)
            high = min(high, low + MAX_EXTENT - 1 if longest is None else longest - 1)
        return low, max(high, low - 1)

    def _as_affine(self, low: int, high: int) -> tuple[list[Affine], list[Affine]]:
        """The limits of each side. If one isn't affine, the whole bound is checked, and comes first."""
        node, count = self._node, high - low + 1
        least, greatest = extreme("max", self._lower), extreme("min", self._upper)
        has_points = build.apply("le", least, greatest)
        sides = []
        for sign, given, bound in ((1, self._lower, least), (-1, self._upper, greatest)):
            side = [limit for limit in map(build.as_affine, given) if limit is not None]
            if len(side) < len(given):
                written = node.args[sign * self._stride < 0]
                message = f"the bound {mention(written)} of the index '{node.name}' is out of range"
                site = Site(f"{message}: the index must stay from {low} to {high}", None, node.source)
                empty = build.count(count if sign > 0 else 0, INT64)
                offset = build.apply("sub", bound, affine(low - (sign < 0)))
                offset = build.where(self._within_parents, build.where(has_points, offset, empty), empty)
                side.insert(0, build.subscript(offset, count + 1, site) + (low - (sign < 0)))
            sides.append(side)
        return sides[0], sides[1]
