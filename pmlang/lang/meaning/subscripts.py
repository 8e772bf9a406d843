"""Reads: at subscripts, by slices, and through whole-array transformations."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pmlang.errors import DTypeError, ShapeError
from pmlang.ir import Affine, Const, Expr, Site, affine, build
from pmlang.ir.affine import ceil_div, positions
from pmlang.ir.dtypes import INT64, DType, is_float
from pmlang.ir.guards import proved
from pmlang.ir.sizes import OpenSize, as_extent
from pmlang.lang.expressions import func_op, var_index
from pmlang.lang.meaning.elaboration import Elaboration, is_array
from pmlang.lang.meaning.terms import Term, extents_of, over
from pmlang.lang.node import Node, map_nodes, nodes_in
from pmlang.lang.printer import access_text, mention
from pmlang.lang.sizes import as_axis, slice_ends, without_ellipsis
from pmlang.lang.transformations import Transformation, gather, pad

MAX_INDEX_DEPTH = 16


def index_operand(operand: Any, run: Elaboration) -> Term:
    """An operand of index arithmetic. An integer setting, such as a stride, is built in."""
    term = run.term(operand)
    is_setting = isinstance(operand, Node) and not term.shape and operand not in run.data_dependent
    if not is_setting or term.expr.dtype.kind not in "iuO":
        return term
    setting = term.expr.value if isinstance(term.expr, Const) else run.whole_setting(operand)
    if isinstance(setting, OpenSize):
        return Term((), affine(setting), (), weak=True)
    return term if setting is None else run.builder.constant(setting)


def _element_at(node: Node, source: Term, subscripts: Sequence[Affine], run: Elaboration) -> Expr:
    """An array's element, for a read that fails only if it is reached."""
    if not any(subscript.can_fail for subscript in subscripts):
        return source.at(subscripts)
    # Substituting would drop a check that no index carries.
    load = build.load(run.builder.tensor_of(source), subscripts)
    return build.where(run.loops.is_running(node, [load], run), load, build.constant(0, load.dtype))


def integer_error(role: str, operand: Any, dtype: DType, run: Elaboration) -> DTypeError:
    advice = "" if run.assumed is None else '; declare its array with dtype="int64", or give an example'
    return DTypeError(f"{role} must be an integer, but {mention(operand)} is {dtype}{advice}")


def _is_whole_ratio(operand: Any, run: Elaboration) -> bool:
    """Whether a subscript is a float only through sizes that divide exactly, as in `i + n / 2`."""
    if not isinstance(operand, Node) or operand in run.data_dependent:
        return False
    values = np.asarray(run.python(operand))
    return is_float(values.dtype) and bool(np.all(values % 1 == 0))


def subscripts_of(
    run: Elaboration, node: Node, array: Any, shape: tuple[int, ...], extents: Mapping[Node, int]
) -> tuple[Affine, ...]:
    """The subscripts of a read or a write over `extents`, each proved in range or checked."""
    written = node.args[1]
    if len(written) != len(shape):
        raise ShapeError(f"{mention(array)} has shape {shape}, but is given {len(written)} subscripts")
    values = []
    for operand in written:
        term = index_operand(operand, run)
        if not term.domain and term.size != 1:
            raise ShapeError(
                f"{mention(operand)} has shape {term.shape}, so it needs a subscript to serve as one"
            )
        if is_float(term.expr.dtype) and _is_whole_ratio(operand, run):
            term = run.builder.cast(term, INT64)
        value = over(term, extents).expr
        if value.dtype.kind not in "iuO":
            raise integer_error("a subscript", operand, value.dtype, run)
        values.append(value)
    inside = run.builder.inside(Term(tuple(extents.values()), build.TRUE, tuple(extents)))
    known = run.builder.facts(inside, *values)

    def checked(axis: int) -> Affine:
        message = array.kwargs.get("out_of_range") if isinstance(array, Node) else None
        site = Site(str(message or access_text(array, written)), None if message else axis, node.source)
        return build.subscript(values[axis], shape[axis], site)

    return tuple([proved(values[axis], shape[axis], known) or checked(axis) for axis in range(len(shape))])


def read(node: var_index, run: Elaboration) -> Any:
    array, written = node.args
    source = run.term(array)
    if node.kwargs.get("ignored"):
        if source.size != 1:
            raise ShapeError(f"{mention(array)} has no declared shape, so it is a scalar, not {source.shape}")
        return Term((), source.expr, (), source.weak)
    if (
        source.domain
        and len(written) == len(source.domain)
        and all(a is b for a, b in zip(written, source.domain))
    ):
        return source
    run.builder.require_dense(source)
    extents = extents_of([run.term(subscript) for subscript in written])
    element = _element_at(node, source, subscripts_of(run, node, array, source.shape, extents), run)
    result = Term(tuple(extents.values()), element, tuple(extents), source.weak)
    if node.kwargs.get("held") and run.builder.nesting.counters_of(element):
        return run.builder.store(result, is_forced=result.size <= source.size)
    return run.builder.store(result, ".value") if result.expr.depth > MAX_INDEX_DEPTH else result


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
    return builder.store(Term(shape, _element_at(node, source, subscripts, run), (), source.weak))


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


def _parts_of(key: Any, rank: int) -> list[Any]:
    return without_ellipsis(key if isinstance(key, tuple) else (key,), rank)


def sliced(node: func_op, run: Elaboration) -> Term:
    array, key = node.args
    source = run.term(array)
    parts = _parts_of(key, len(source.shape))
    run.builder.require_dense(source)
    if len(parts) > len(source.shape):
        raise ShapeError(f"{mention(array)} has shape {source.shape}, but is given {len(parts)} subscripts")
    spans = [_span(part, extent, run) for part, extent in zip(parts, source.shape)]
    shape = tuple(as_extent(max(steps[0], 0)) for _, steps in spans if steps is not None)
    axes, origin = iter(positions(shape)), []
    for axis, ((first, steps), extent) in enumerate(zip(spans, source.shape)):
        value = first if steps is None else build.apply("add", first, next(axes) * steps[1])
        site = Site(f"a slice of {mention(array)}", axis, node.source)
        origin.append(
            proved(value, extent, run.builder.nesting.facts(value)) or build.subscript(value, extent, site)
        )
    origin = [
        affine(0) if at.can_fail and 0 in shape else at for at in origin
    ]  # an empty slice reads nothing
    return run.builder.store(Term(shape, _element_at(node, source, origin, run), (), source.weak))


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
    start, stop = (
        end if end is None or isinstance(end, OpenSize) else operator.index(end)
        for end in (part.start, part.stop)
    )
    start, stop = slice_ends(start, stop, step, extent)
    return affine(start), (ceil_div(stop - start, step), step)


def _integer(operand: Any, run: Elaboration) -> Expr:
    term = index_operand(operand, run)
    if term.size != 1 or term.expr.dtype.kind not in "iuO":
        raise DTypeError(f"a subscript beside a slice must be one integer, and {mention(operand)} isn't")
    return build.cast(term.expr, INT64)
