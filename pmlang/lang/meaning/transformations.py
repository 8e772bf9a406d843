"""Whole-array transformations and slices."""

from __future__ import annotations

import operator
from typing import Any

from pmlang.errors import DTypeError, ShapeError
from pmlang.ir import Const, Expr, Site, affine, build
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import INT64
from pmlang.ir.guards import proved
from pmlang.ir.sizes import OpenSize, as_extent
from pmlang.lang.elaboration import Elaboration, is_array
from pmlang.lang.expressions import func_op
from pmlang.lang.meaning.subscripts import index_operand
from pmlang.lang.node import map_nodes, nodes_in
from pmlang.lang.printer import mention
from pmlang.lang.sizes import as_axis
from pmlang.lang.terms import Term, positions
from pmlang.lang.transformations import Transformation, gather, pad


def transformed(node: Transformation, run: Elaboration) -> Term:
    source, *others = map(run.term, node.args)
    for term in (source, *others):
        run.builder.require_dense(term)
    settings = map_nodes(lambda size: as_extent(run.size(size)), node.kwargs)
    shapes = [term.shape for term in (source, *others)]
    shape = tuple(map(as_extent, node.result_shape(*shapes, **settings)))
    if isinstance(node, gather):
        return _gathered(node, source, others[0], shape, run)
    origin = node.origin(positions(shape), shape, source.shape, **settings)
    result = Term(shape, source.at(origin), (), source.weak)
    if isinstance(node, pad):
        inside = build.all_of([build.within(start, extent) for start, extent in zip(origin, source.shape)])
        result = run.builder.where(Term(shape, inside), result, run.builder.constant(False))
    return run.builder.store(result)


def _gathered(node: gather, source: Term, picks: Term, shape: tuple[int, ...], run: Elaboration) -> Term:
    builder, axis = run.builder, as_axis(node.kwargs["axis"], len(source.shape))
    if picks.expr.dtype.kind not in "iuO":
        raise DTypeError(f"the indices of {node.op_name} must be integers, not {picks.expr.dtype}")
    kept, at = node.split(positions(shape), source.shape, picks.shape, axis)
    extent, pick = source.shape[axis], Term(shape, picks.at(at), (), picks.weak)
    if pick.expr.dtype.kind != "u":
        from_end = builder.apply("lt", [pick, builder.constant(0)])
        pick = builder.where(from_end, builder.apply("add", [pick, run.term(extent)]), pick)
    access = f"{node.op_name} from {mention(node.args[0])}"
    values: list[Expr] = [*kept[:axis], pick.expr, *kept[axis:]]
    subscripts = [
        build.subscript(value, size, Site(access, k, node.source))
        for k, (value, size) in enumerate(zip(values, source.shape))
    ]
    element = run.loops.if_running(node, build.load(builder.tensor_of(source), subscripts), run)
    return builder.store(Term(shape, element, (), source.weak))


def is_array_slice(node: func_op, run: Elaboration) -> bool:
    """Whether `array[key]` varies with a loop, or takes only integers and slices that no data decides."""
    array, key = node.args
    value = run.value(array)
    if any(map(run.varies, nodes_in(key))):
        return isinstance(value, Term) or is_array(value)
    if not (isinstance(value, Term) or is_array(value)) or any(
        node in run.data_dependent for node in nodes_in(key)
    ):
        return False
    parts = run.setting(_parts_of(key, len(value.shape)))
    return len(parts) <= len(value.shape) and all(type(part) in (int, OpenSize, slice) for part in parts)


def _parts_of(key: Any, rank: int) -> tuple[Any, ...]:
    """With whole slices in place of an ellipsis."""
    parts = key if isinstance(key, tuple) else (key,)
    gap = next((place for place, part in enumerate(parts) if part is Ellipsis), None)
    return (
        parts if gap is None else (*parts[:gap], *[slice(None)] * (rank + 1 - len(parts)), *parts[gap + 1 :])
    )


def sliced(node: func_op, run: Elaboration) -> Term:
    array, key = node.args
    source = run.term(array)
    parts = _parts_of(key, len(source.shape))
    run.builder.require_dense(source)
    if len(parts) > len(source.shape):
        raise ShapeError(f"{mention(array)} has shape {source.shape}, but is given {len(parts)} subscripts")
    parts += (slice(None),) * (len(source.shape) - len(parts))
    spans = [_span(part, extent, run) for part, extent in zip(parts, source.shape)]
    shape = tuple(as_extent(max(steps[0], 0)) for _, steps in spans if steps is not None)
    axes, origin = iter(positions(shape)), []
    for axis, ((first, steps), extent) in enumerate(zip(spans, source.shape)):
        value = first if steps is None else build.apply("add", first, next(axes) * steps[1])
        site = Site(f"a slice of {mention(array)}", axis, node.source)
        origin.append(
            proved(value, extent, run.builder.nesting.facts(value)) or build.subscript(value, extent, site)
        )
    if 0 in shape or not any(subscript.can_fail for subscript in origin):
        element = source.at([affine(0) if subscript.can_fail else subscript for subscript in origin])
    else:
        element = run.loops.if_running(node, build.load(run.builder.tensor_of(source), origin), run)
    return run.builder.store(Term(shape, element, (), source.weak))


def _span(part: Any, extent: int, run: Elaboration) -> tuple[Expr, tuple[int, int] | None]:
    """The first position that part of a key takes, and for a slice, its length and its step."""
    if not any(map(run.varies, nodes_in(part))):
        return _fixed_span(run.setting(part), extent)
    if type(part) is not slice:
        return _integer(part, run), None
    step = 1 if part.step is None else int(run.size(part.step))
    ends = [_integer(end, run) for end in (part.start, part.stop) if end is not None]
    length = build.apply("sub", *ends[::-1]) if len(ends) == 2 else None
    if not isinstance(length, Const):
        raise ShapeError("the length of a slice can't change from trip to trip; use an index for this")
    return ends[0], (len(range(0, length.value, step)), step)


def _fixed_span(part: int | slice, extent: int) -> tuple[Expr, tuple[int, int] | None]:
    """Python's own rules, which `range` would apply only to numbers."""
    if not isinstance(part, slice):
        if not -extent <= part < extent:
            raise IndexError(f"the subscript {part} is out of range for an axis of size {extent}")
        return affine(part + extent * (part < 0)), None
    step = range(1)[:: part.step].step
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def placed(end: Any, default: int) -> int:
        end = end if end is None or isinstance(end, OpenSize) else operator.index(end)
        return default if end is None else min(high, max(low, end + extent * (end < 0)))

    start, stop = map(placed, (part.start, part.stop), (low, high) if step > 0 else (high, low))
    return affine(start), (ceil_div(stop - start, step), step)


def _integer(operand: Any, run: Elaboration) -> Expr:
    term = index_operand(operand, run)
    if term.size != 1 or term.expr.dtype.kind not in "iuO":
        raise DTypeError(f"a subscript beside a slice must be one integer, and {mention(operand)} isn't")
    return build.cast(term.expr, INT64)
