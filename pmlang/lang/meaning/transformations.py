"""Whole-array transformations and slices."""

from __future__ import annotations

from typing import Any

from pmlang.errors import DTypeError, ShapeError
from pmlang.ir import Const, Expr, Site, affine, build
from pmlang.ir.dtypes import INT64
from pmlang.ir.guards import proved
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
    settings = map_nodes(run.size, node.kwargs)
    shape = node.result_shape(source.shape, *(other.shape for other in others), **settings)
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
        pick = builder.where(from_end, builder.apply("add", [pick, builder.constant(extent)]), pick)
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
    parts = run.python(key if isinstance(key, tuple) else (key,))
    return len(parts) <= len(value.shape) and all(type(part) in (int, slice) for part in parts)


def sliced(node: func_op, run: Elaboration) -> Term:
    array, key = node.args
    source, parts = run.term(array), key if isinstance(key, tuple) else (key,)
    run.builder.require_dense(source)
    if len(parts) > len(source.shape):
        raise ShapeError(f"{mention(array)} has shape {source.shape}, but is given {len(parts)} subscripts")
    parts += (slice(None),) * (len(source.shape) - len(parts))
    spans = [_span(part, extent, run) for part, extent in zip(parts, source.shape)]
    shape = tuple(len(steps) for _, steps in spans if steps is not None)
    axes, origin = iter(positions(shape)), []
    for axis, ((first, steps), extent) in enumerate(zip(spans, source.shape)):
        value = first if steps is None else build.apply("add", first, next(axes) * steps.step)
        site = Site(f"a slice of {mention(array)}", axis, node.source)
        origin.append(
            proved(value, extent, run.builder.nesting.facts(value)) or build.subscript(value, extent, site)
        )
    if 0 in shape or not any(subscript.can_fail for subscript in origin):
        element = source.at([affine(0) if subscript.can_fail else subscript for subscript in origin])
    else:
        element = run.loops.if_running(node, build.load(run.builder.tensor_of(source), origin), run)
    return run.builder.store(Term(shape, element, (), source.weak))


def _span(part: Any, extent: int, run: Elaboration) -> tuple[Expr, range | None]:
    """The first position that part of a key takes, and for a slice, a range of its length and step."""
    if not any(map(run.varies, nodes_in(part))):
        chosen = range(extent)[run.python(part)]
        return (affine(chosen.start), chosen) if isinstance(chosen, range) else (affine(chosen), None)
    if type(part) is not slice:
        return _integer(part, run), None
    step = 1 if part.step is None else run.size(part.step)
    ends = [_integer(end, run) for end in (part.start, part.stop) if end is not None]
    length = build.apply("sub", *ends[::-1]) if len(ends) == 2 else None
    if not isinstance(length, Const):
        raise ShapeError("the length of a slice can't change from trip to trip; use an index for this")
    return ends[0], range(0, length.value, step)


def _integer(operand: Any, run: Elaboration) -> Expr:
    term = index_operand(operand, run)
    if term.size != 1 or term.expr.dtype.kind not in "iuO":
        raise DTypeError(f"a subscript beside a slice must be one integer, and {mention(operand)} isn't")
    return build.cast(term.expr, INT64)
