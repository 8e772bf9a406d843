"""Folds and searches over indices."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pmlang.errors import ShapeError
from pmlang.ir import Const, Expr, Reduce, box, build, ravel
from pmlang.ir.dtypes import FLOAT64, INT64, OPEN, DType, is_float
from pmlang.ir.primitives import REDUCTION_NAMES, SEARCHES, accumulator_dtype, identity
from pmlang.ir.traverse import to_affine
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.printer import mention
from pmlang.lang.reductions import GroupNode
from pmlang.lang.terms import Term, extents_of, over, positions

_FOLDS = {name: op for op, name in REDUCTION_NAMES.items()} | {"bitreverse": "add"}


def reduced(node: GroupNode, run: Elaboration) -> Term:
    listed, operand = node.args
    term = run.term(operand)
    if not term.domain and term.size != 1:
        raise ShapeError(
            f"{node.op_name} needs subscripts on {mention(operand)}, which has shape {term.shape}"
        )
    every, removed = extents_of([term, *map(run.term, listed)]), set(listed)
    kept = {index: extent for index, extent in every.items() if index not in removed}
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
        else fold(op, term, len(kept), dtype, run)
    )
    return replace(result, domain=tuple(kept)) if kept else replace(result, shape=(1,))


def fold(op: str, term: Term, rank: int, dtype: DType | None, run: Elaboration) -> Term:
    """Reduce a term over its axes from `rank` on."""
    builder, own = run.builder, term.expr.dtype
    if dtype is not None:
        body = builder.cast(term, dtype).expr
    else:
        body = builder.operand(term, OPEN if builder.is_open else accumulator_dtype(op, own))
    inner, body = box(term.shape)[rank:], builder.bounded(term, body, _identity(op, body.dtype))
    total = Reduce(op, inner, body) if builder.is_open else build.reduce(op, inner, body)
    result = Term(term.shape[:rank], total, term.domain[:rank], term.weak and dtype is None)
    if builder.is_open:
        return _stored_reduction(result, term, run)
    if dtype is None and is_float(own) and total.dtype != own:
        result = builder.cast(builder.store(result, ".wide"), own)
    return builder.store(result)


def _stored_reduction(result: Term, terms: Term, run: Elaboration, note: str = "") -> Term:
    stored = run.builder.store(result, note)
    if stored.tensor is not None and run.builder.inside(terms) is not build.TRUE:
        run.builder.ragged.add(stored.tensor)
    return stored


def _identity(op: str, dtype: DType) -> Const:
    return build.constant(identity(op, FLOAT64 if dtype == OPEN else dtype), dtype)


def _search(op: str, term: Term, searched: Term, run: Elaboration) -> Term:
    if searched.domain[-1] in run.loops.firsts:
        return _search_within_bounds(op, term, searched, run)
    builder, shape = run.builder, term.shape[:-1]
    if searched.size == 0:
        raise ShapeError(f"{op} has no values to choose from: its index is empty")
    found = Term(shape, Reduce(op, box(term.shape)[-1:], builder.operand(term, term.expr.dtype)))
    values = build.as_affine(searched.expr)
    assert values is not None
    stride = values.varying[0][1] if values.varying else 1
    if (values.constant, stride) == (0, 1):
        return builder.store(found)
    scaled = builder.apply("mul", [builder.store(found, ".position"), builder.constant(stride)])
    return builder.store(builder.apply("add", [scaled, run.term(values.constant)]))


def _search_within_bounds(op: str, term: Term, searched: Term, run: Elaboration) -> Term:
    """As `_search`, for an index whose bounds vary. If no value beats the worst, it gives its first."""
    builder, shape, (*domain, searching) = run.builder, term.shape[:-1], term.domain
    body = builder.operand(term, term.expr.dtype)
    body = builder.bounded(term, body, _identity(op.removeprefix("arg"), body.dtype))
    found: Expr = Reduce(op, box(term.shape)[-1:], body) if term.shape[-1] else build.constant(0, INT64)
    position = _stored_reduction(Term(shape, found, tuple(domain)), term, run, ".position")
    values = to_affine(over(searched, extents_of([term])).expr)
    stride = values.coefficient(box(term.shape)[-1])
    start = Term(shape, build.as_value(values - positions(term.shape)[-1] * stride), tuple(domain), weak=True)
    value = builder.apply("add", [builder.apply("mul", [position, builder.constant(stride)]), start])
    first = over(run.loops.firsts[searching], dict(zip(domain, shape)))
    return builder.store(
        builder.apply("max" if run.size(searching.kwargs["stride"]) > 0 else "min", [value, first])
    )


def _place_values(term: Term, rank: int, run: Elaboration) -> Term:
    """Each value's low bit, moved to its place in the number that `bitreverse` makes."""
    builder, inner = run.builder, term.shape[rank:]
    builder.require_dense(term)
    if math.prod(inner) > 63:
        raise ShapeError(f"bitreverse takes at most 63 values, not {math.prod(inner)}")
    place = math.prod(inner) - 1 - ravel(positions(term.shape)[rank:], inner)
    bit = builder.apply("and_", [builder.cast(term, INT64), builder.constant(1)])
    return builder.apply("lshift", [bit, Term(term.shape, build.as_value(place), weak=True)])
