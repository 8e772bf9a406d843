"""The statements that subscripts, operators, reductions, writes and transformations stand for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.errors import DTypeError, GraphError, ShapeError
from pmlang.ir import Affine, Const, Expr, Reduce, Site, Write, affine, box, build, ravel, unravel
from pmlang.ir.dtypes import FLOAT64, INT64, OPEN, DType
from pmlang.ir.primitives import PRIMITIVES, SEARCHES, accumulator_dtype
from pmlang.lang.elaboration import Elaboration, is_array
from pmlang.lang.expressions import Operation, func_op, index, index_op, var_index
from pmlang.lang.node import Node, map_nodes, nodes_in
from pmlang.lang.printer import access_text, mention
from pmlang.lang.reductions import GroupNode
from pmlang.lang.sizes import as_axis, broadcast_shape, matmul_shape
from pmlang.lang.terms import Term, align, broadcast, over, positions, whole
from pmlang.lang.transformations import Transformation, gather, pad
from pmlang.lang.variables import state, write

_FOLDS = {"sum": "add", "prod": "mul", "bitreverse": "add"}
_MAX_INDEX_DEPTH = 16


def index_values(node: index, run: Elaboration) -> Term:
    first, last, stride = map(run.size, (node.lbound, node.ubound, node.stride))
    if stride == 0:
        raise GraphError(f"the index '{node.name}' has a stride of 0")
    shape = (max((last - first) // stride + 1, 0),)
    return Term(shape, build.as_value(positions(shape)[0] * stride + first), (node,), weak=True)


def _index_operand(operand: Any, run: Elaboration) -> Term:
    """An operand of index arithmetic. An integer setting, such as a stride, is built in."""
    term = run.term(operand)
    is_setting = isinstance(operand, Node) and not term.shape and operand not in run.data_dependent
    if not is_setting or term.expr.dtype.kind not in "iuO":
        return term
    setting = term.expr.value if isinstance(term.expr, Const) else run.whole_setting(operand)
    return term if setting is None else run.builder.constant(setting)


def _extents(terms: Sequence[Term]) -> dict[Node, int]:
    return {each: extent for term in terms for each, extent in zip(term.domain, term.shape)}


def _is_whole_ratio(operand: Any, run: Elaboration) -> bool:
    """Whether a subscript is a float only through sizes that divide exactly, as in `i + n / 2`."""
    if not isinstance(operand, Node) or operand in run.data_dependent:
        return False
    values = np.asarray(run.python(operand))
    return values.dtype.kind == "f" and bool(np.all(values % 1 == 0))


def _subscripts(
    run: Elaboration, node: Node, array: Any, shape: tuple[int, ...], extents: Mapping[Node, int]
) -> tuple[Affine, ...]:
    """The subscripts of a read or a write over `extents`, each proved in range or checked."""
    written = node.args[1]
    if len(written) != len(shape):
        raise ShapeError(f"{mention(array)} has shape {shape}, but is given {len(written)} subscripts")
    subscripts = []
    for axis, (operand, extent) in enumerate(zip(written, shape)):
        term = _index_operand(operand, run)
        if not term.domain and term.size != 1:
            raise ShapeError(
                f"{mention(operand)} has shape {term.shape}, so it needs a subscript to serve as one"
            )
        if term.expr.dtype.kind == "f" and _is_whole_ratio(operand, run):
            term = run.builder.cast(term, INT64)
        value = over(term, extents).expr
        if value.dtype.kind not in "iuO":
            advice = (
                "" if run.assumed is None else '; declare its array with dtype="int64", or give an example'
            )
            raise DTypeError(
                f"a subscript must be an integer, but {mention(operand)} is {value.dtype}{advice}"
            )
        position = build.as_affine(value)
        if position is None or position.low < 0 or position.high >= extent:
            position = build.subscript(value, extent, Site(access_text(array, written), axis, node.source))
        subscripts.append(position)
    return tuple(subscripts)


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
    extents = _extents([run.term(each) for each in written])
    subscripts = _subscripts(run, node, array, source.shape, extents)
    if any(each.can_fail for each in subscripts):  # substituting would drop a check that no index carries
        element: Expr = build.load(run.builder.tensor_of(source), subscripts)
    else:
        element = source.at(subscripts)
    result = Term(tuple(extents.values()), element, tuple(extents), source.weak)
    return run.builder.store(result, ".value") if result.expr.depth > _MAX_INDEX_DEPTH else result


def _named(term: Term, run: Elaboration) -> Any:
    """An operation's result: a statement, unless it is only a number."""
    if isinstance(term.expr, Const) and term.weak and not term.shape:
        return term.expr.value
    return run.builder.store(term)


def elementwise(node: Operation, run: Elaboration) -> Any:
    if isinstance(node, index_op):
        return _index_arithmetic(node, run)
    operands = [each for each in node.args if each is not None]
    terms = _aligned(operands, [run.term(each) for each in operands])
    return _named(_function(node, node.op, terms, run), run)


def _aligned(operands: Sequence[Any], terms: Sequence[Term]) -> list[Term]:
    return align(terms, lambda position: mention(operands[position]))


def _index_arithmetic(node: index_op, run: Elaboration) -> Term:
    terms = _aligned(node.args, [_index_operand(each, run) for each in node.args])
    is_integral = all(term.expr.dtype.kind in "biu" for term in terms)
    result = _function(node, "floordiv" if node.op == "truediv" and is_integral else node.op, terms, run)
    is_plain = result.weak and result.expr.depth <= _MAX_INDEX_DEPTH
    return result if is_plain else run.builder.store(result)


def _exponent(node: Node, base: Term, exponent: Term, run: Elaboration) -> Term:
    """A Python integer that can be negative counts as a float, so that `2 ** -i` is a fraction."""
    if not exponent.weak or exponent.expr.dtype.kind != "i" or base.expr.dtype.kind in "fc":
        return exponent
    known = build.as_affine(exponent.expr)
    if known is not None:
        least = known.low
    elif node.args[1] in run.data_dependent:
        return exponent
    else:
        least = int(np.min(run.python(node.args[1]), initial=0))
    return replace(exponent, expr=build.cast(exponent.expr, FLOAT64)) if least < 0 else exponent


def _function(node: Node, op: str, terms: list[Term], run: Elaboration) -> Term:
    builder = run.builder
    match op:
        case "pos":
            return terms[0]
        case "pow" if len(terms) == 2:
            terms = [terms[0], _exponent(node, terms[0], terms[1], run)]
        case "where":
            return builder.where(*terms)
        case "cast":
            return builder.cast(terms[0], np.dtype(node.kwargs["dtype"]))
        case "clip":
            result, limits = terms[0], iter(terms[1:])
            for limit, fold in zip(node.args[1:], ("max", "min")):
                result = result if limit is None else builder.apply(fold, [result, next(limits)])
            return result
    if op not in PRIMITIVES or PRIMITIVES[op].arity != len(terms):
        raise GraphError(
            f"'{node.name}' applies '{op}' to {len(terms)} operands, and there is no such operation"
        )
    return builder.apply(op, terms)


def operator_on_arrays(node: func_op, run: Elaboration) -> Any:
    terms = [run.term(each) for each in node.args]
    if node.op_name == "matmul":
        return _matrix_product(terms[0], terms[1], run)
    return _named(_function(node, node.op_name, _aligned(node.args, terms), run), run)


def _matrix_product(a: Term, b: Term, run: Elaboration) -> Term:
    shape = matmul_shape(a.shape, b.shape)
    loops = (*shape, a.shape[-1])
    *outer, inner = positions(loops)
    batch = outer[: len(shape) - (len(a.shape) > 1) - (len(b.shape) > 1)]
    row, column = outer[len(batch) :][: len(a.shape) > 1], outer[len(batch) :][len(a.shape) > 1 :]
    factors = [
        Term(loops, term.at(subscripts[-len(term.shape) :]), (), term.weak)
        for term, subscripts in ((a, [*batch, *row, inner]), (b, [*batch, inner, *column]))
    ]
    product = run.builder.apply("mul", factors)
    is_narrow_integer = product.expr.dtype.kind in "iu"
    return _fold("add", product, len(shape), product.expr.dtype if is_narrow_integer else None, run)


def reduced(node: GroupNode, run: Elaboration) -> Term:
    listed, operand = node.args
    term = run.term(operand)
    if not term.domain and term.size != 1:
        raise ShapeError(
            f"{node.op_name} needs subscripts on {mention(operand)}, which has shape {term.shape}"
        )
    every, removed = _extents([term, *map(run.term, listed)]), set(listed)
    kept = {each: extent for each, extent in every.items() if each not in removed}
    loops = kept | every
    run.name_indices(loops)
    term = over(term, loops)
    if node.op_name == "bitreverse":
        term = _place_values(term, len(kept), run)
    dtype = np.dtype(node.kwargs["dtype"]) if "dtype" in node.kwargs else None
    op = _FOLDS.get(node.op_name, node.op_name)
    result = (
        _search(op, term, run.term(listed[0]), run)
        if op in SEARCHES
        else _fold(op, term, len(kept), dtype, run)
    )
    return replace(result, domain=tuple(kept)) if kept else replace(result, shape=(1,))


def _fold(op: str, term: Term, rank: int, dtype: DType | None, run: Elaboration) -> Term:
    """Reduce a term over its axes from `rank` on."""
    builder, own = run.builder, term.expr.dtype
    if dtype is not None:
        body = builder.cast(term, dtype).expr
    else:
        body = builder.operand(term, OPEN if builder.is_open else accumulator_dtype(op, own))
    inner = box(term.shape)[rank:]
    total = Reduce(op, inner, body) if builder.is_open else build.reduce(op, inner, body)
    result = Term(term.shape[:rank], total, (), term.weak and dtype is None)
    if dtype is None and own.kind == "f" and total.dtype != own and not builder.is_open:
        result = builder.cast(builder.store(result, ".wide"), own)
    return builder.store(result)


def _search(op: str, term: Term, searched: Term, run: Elaboration) -> Term:
    builder, shape = run.builder, term.shape[:-1]
    if searched.size == 0:
        raise ShapeError(f"{op} has no values to choose from: its index is empty")
    found = Term(shape, Reduce(op, box(term.shape)[-1:], builder.operand(term, term.expr.dtype)))
    values = build.as_affine(searched.expr)
    assert values is not None
    stride = values.terms[0][1] if values.terms else 1
    if (values.offset, stride) == (0, 1):
        return builder.store(found)
    scaled = builder.apply("mul", [builder.store(found, ".position"), builder.constant(stride)])
    return builder.store(builder.apply("add", [scaled, builder.constant(values.offset)]))


def _place_values(term: Term, rank: int, run: Elaboration) -> Term:
    """Each value's low bit, moved to its place in the number that `bitreverse` makes."""
    builder, inner = run.builder, term.shape[rank:]
    if math.prod(inner) > 63:
        raise ShapeError(f"bitreverse takes at most 63 values, not {math.prod(inner)}")
    place = math.prod(inner) - 1 - ravel(positions(term.shape)[rank:], inner)
    bit = builder.apply("and_", [builder.cast(term, INT64), builder.constant(1)])
    return builder.apply("lshift", [bit, Term(term.shape, build.as_value(place), weak=True)])


def _target_shape(node: write, run: Elaboration) -> tuple[int, ...]:
    variable = node.variable
    if variable.has_shape:
        return run.shape(variable)
    return (
        run.term(node.args[2]).shape
        if node.args[1] or "combine" in node.kwargs
        else run.term(node.args[0]).shape
    )


def _covers(node: write, run: Elaboration) -> bool:
    """Whether a write replaces each element exactly once."""
    written = node.args[1]
    if "combine" in node.kwargs or not written:
        return "combine" not in node.kwargs
    terms, shape = [run.term(each) for each in written], _target_shape(node, run)
    spanned = [term.domain[0] for term, extent in zip(terms, shape) if extent != 1 and len(term.domain) == 1]
    return len(spanned) == len(set(spanned)) and all(
        build.as_affine(term.expr) is positions((extent,))[0] and (term.shape or (1,)) == (extent,)
        for term, extent in zip(terms, shape)
    )


def keeps_old_values(run: Elaboration, node: write) -> bool:
    """Whether a write needs the version before it: for its elements, or for a Python number's type."""
    variable = node.variable
    is_given = isinstance(variable, state) and (variable in run.feeds or variable.default is not None)
    return not _covers(node, run) or (is_given and run.term(node.args[0]).weak and not run.builder.is_open)


def written(node: write, run: Elaboration) -> Term:
    operand, subscripts, previous = node.args
    builder, variable, combine = run.builder, node.variable, node.kwargs.get("combine")
    source, shape = run.term(operand), _target_shape(node, run)
    old = run.term(previous) if keeps_old_values(run, node) else None
    if subscripts or combine:
        extents = _extents([*map(run.term, subscripts), *([source] if combine else [])])
        source = _over_subscripts(source, extents, node)
        places = _subscripts(run, node, variable, shape, extents) if shape else ()
    else:
        source, places = _as_whole(source, shape, node), positions(shape)
    if variable.dtype is not None:
        dtype, weak = builder.storage(variable.dtype), False
        body = builder.cast(source, variable.dtype).expr
    else:
        is_unwritten = previous is variable and not isinstance(variable, state) and not combine
        dtype, weak = builder.common_type([source] if old is None or is_unwritten else [source, old], combine)
        body = builder.operand(source, dtype)
    if _covers(node, run):
        axes = dict(zip(places, positions(shape)))
        loops = [axes.get(each, each) for each in positions(source.shape)]
        run.name_indices(
            dict.fromkeys(subscripts, 0) if all(isinstance(s, index) for s in subscripts) else {}
        )
        out = builder.define(shape, box(shape), Term(source.shape, body).at(loops))
    else:
        assert old is not None
        start = Term(shape, builder.operand(old, dtype))
        base = start.expr if isinstance(start.expr, Const) else builder.tensor_of(start)
        run.name_indices(dict.fromkeys(source.domain, 0))
        out = builder.define(shape, box(source.shape), body, Write(places, base, combine))
    return Term(shape, whole(out), (), weak)


def _over_subscripts(source: Term, extents: Mapping[Node, int], node: write) -> Term:
    shape = tuple(extents.values())
    if not source.domain and source.shape == shape:
        return replace(source, domain=tuple(extents))
    if (not source.domain and source.size != 1) or not extents.keys() >= set(source.domain):
        target = access_text(node.variable, node.args[1])
        raise ShapeError(f"{target} has shape {shape}, and is given a value of shape {source.shape}")
    return over(source, extents)


def _as_whole(source: Term, shape: tuple[int, ...], node: write) -> Term:
    if source.size == 1:
        return Term(shape, source.expr, (), source.weak)
    if [size for size in source.shape if size != 1] == [size for size in shape if size != 1]:
        return Term(shape, source.at(unravel(ravel(positions(shape), shape), source.shape)), (), source.weak)
    try:
        fits = broadcast_shape(source.shape, shape) == shape
    except ShapeError:
        fits = False
    if not fits:
        raise ShapeError(
            f"'{node.variable.name}' has shape {shape}, and is given a value of shape {source.shape}"
        )
    return broadcast(source, shape)


def transformed(node: Transformation, run: Elaboration) -> Term:
    source, *others = map(run.term, node.args)
    settings = map_nodes(run.size, node.kwargs)
    shape = node.result_shape(source.shape, *(each.shape for each in others), **settings)
    if isinstance(node, gather):
        return _gathered(node, source, others[0], shape, run)
    origin = node.origin(positions(shape), shape, source.shape, **settings)
    result = Term(shape, source.at(origin), (), source.weak)
    if isinstance(node, pad):
        inside = build.all_of([build.within(each, extent) for each, extent in zip(origin, source.shape)])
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
    return builder.store(Term(shape, build.load(builder.tensor_of(source), subscripts), (), source.weak))


def is_array_slice(node: func_op, run: Elaboration) -> bool:
    """Whether `array[key]` takes only integers and slices that don't depend on the data."""
    array, key = node.args
    value = run.value(array)
    if not (isinstance(value, Term) or is_array(value)) or any(
        each in run.data_dependent for each in nodes_in(key)
    ):
        return False
    parts = run.python(key if isinstance(key, tuple) else (key,))
    return len(parts) <= len(value.shape) and all(type(each) in (int, slice) for each in parts)


def sliced(node: func_op, run: Elaboration) -> Term:
    source, key = run.term(node.args[0]), run.python(node.args[1])
    parts = [*(key if isinstance(key, tuple) else (key,)), *[slice(None)] * len(source.shape)]
    chosen = [range(extent)[part] for extent, part in zip(source.shape, parts)]
    shape = tuple(len(each) for each in chosen if isinstance(each, range))
    axes = iter(positions(shape))
    origin = [
        next(axes) * each.step + each.start if isinstance(each, range) else affine(each) for each in chosen
    ]
    return run.builder.store(Term(shape, source.at(origin), (), source.weak))
