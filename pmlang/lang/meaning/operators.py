"""Operators and functions, on elements and on whole arrays, and folds and searches over indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pmlang.errors import GraphError, ShapeError
from pmlang.ir import Const, Expr, Reduce, box, build, ravel
from pmlang.ir.affine import positions
from pmlang.ir.dtypes import FLOAT64, INT64, OPEN, DType, dtype_named, is_float, kind_of
from pmlang.ir.primitives import PRIMITIVES, REDUCTION_NAMES, SEARCHES, accumulator_dtype, identity
from pmlang.ir.traverse import has_loads, to_affine
from pmlang.lang.expressions import OPERATORS, Operation, func_op, index_op
from pmlang.lang.functions import GroupNode
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.meaning.subscripts import MAX_INDEX_DEPTH, index_operand
from pmlang.lang.meaning.terms import Term, align, extents_of, over
from pmlang.lang.meaning.types import ANY_INTEGER
from pmlang.lang.node import Node
from pmlang.lang.printer import mention
from pmlang.lang.sizes import matmul_shape


def _named(node: Node, term: Term, run: Elaboration) -> Any:
    """An operation's result: a statement, unless it is only a number."""
    if isinstance(term.expr, Const) and term.weak and not term.shape:
        return term if run.varies(node) else term.expr.value
    return term if _is_counter_arithmetic(term) else run.builder.store(term)


def _is_counter_arithmetic(term: Term) -> bool:
    """Whether it is a scalar that counters alone give. It stays an expression, which can prove subscripts."""
    expr = term.expr
    return not term.shape and bool(expr.indices) and expr.depth <= MAX_INDEX_DEPTH and not has_loads(expr)


def elementwise(node: Operation, run: Elaboration) -> Any:
    if isinstance(node, index_op):
        return _index_arithmetic(node, run)
    operands = [argument for argument in node.args if argument is not None]
    terms = _aligned(operands, [run.term(operand) for operand in operands])
    return _named(node, _function(node, node.op, terms, run), run)


def _aligned(operands: Sequence[Any], terms: Sequence[Term]) -> list[Term]:
    return align(terms, lambda position: mention(operands[position]))


def _index_arithmetic(node: index_op, run: Elaboration) -> Term:
    terms = _aligned(node.args, [index_operand(argument, run) for argument in node.args])
    rounds_down = node.kwargs.get("rounds_down") and all(term.expr.dtype.kind in "biu" for term in terms)
    result = _function(node, "floordiv" if rounds_down and node.op == "truediv" else node.op, terms, run)
    is_plain = result.weak and result.expr.depth <= MAX_INDEX_DEPTH
    return result if is_plain else run.builder.store(result)


def _exponent(node: Node, base: Term, exponent: Term, run: Elaboration) -> Term:
    """A Python integer that can be negative counts as a float, so that `2 ** -i` is a fraction."""
    if not exponent.weak or exponent.expr.dtype.kind != "i" or kind_of(base.expr.dtype) in "fc":
        return exponent
    known = build.as_affine(exponent.expr)
    if known is not None:
        least = known.low
    elif node.args[1] in run.data_dependent:
        least = 0 if run.builder.integers.stays_within(exponent.expr, (0, ANY_INTEGER[1])) else -1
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
            source, dtype = terms[0], dtype_named(node.kwargs["dtype"])
            is_count = source.weak or not is_float(source.expr.dtype)  # which must keep its digits
            return builder.cast(source, dtype, is_working=is_count)
        case "widened" | "widened_if_real":  # the conversions of a lowered graph, as nodes
            return builder.widened(terms[0], only_real=op != "widened")
        case "accumulated":
            return fold("add", terms[0], len(terms[0].shape), None, run)
        case "cast_like":
            return builder.cast_like(terms[0], terms[1:])
        case "lowest_of":
            return builder.lowest_of(terms[1])
        case "promoted":
            return builder.promoted(*terms)
        case "add" | "mul" if node.kwargs.get("widens") is True:  # a step of its reductions
            terms = [
                builder.cast(term, accumulator_dtype(op, builder.common_type(terms).dtype)) for term in terms
            ]
        case "clip":
            result, limits = terms[0], iter(terms[1:])
            for limit, bound in zip(node.args[1:], ("max", "min")):
                result = result if limit is None else builder.apply(bound, [result, next(limits)])
            return result
    if op not in PRIMITIVES or PRIMITIVES[op].arity != len(terms):
        raise GraphError(
            f"'{node.name}' applies '{op}' to {len(terms)} operands, and there is no such operation"
        )
    return builder.apply(op, terms)


def operator_on_arrays(node: func_op, run: Elaboration) -> Any:
    terms = list(map(run.term, node.args))
    if any(map(_is_counter_arithmetic, terms)):
        terms = [index_operand(operand, run) for operand in node.args]
    if node.op_name == "matmul":
        return _matrix_product(terms[0], terms[1], run)
    result = _named(node, _function(node, node.op_name, _aligned(node.args, terms), run), run)
    if (
        isinstance(result, Term)
        and result.weak
        and result.expr.dtype == INT64
        and not result.shape
        and result.tensor
    ):
        operands = [term.tensor or run.value(operand) for term, operand in zip(terms, node.args)]
        run.builder.integers.note_result(result.tensor, OPERATORS[node.op_name], operands)
    return result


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
    is_integer = product.expr.dtype.kind in "iu"  # as in NumPy, these don't widen
    total = fold("add", product, len(shape), product.expr.dtype if is_integer else None, run)
    if run.builder.is_open:
        out = run.builder.tensor_of(total)
        run.builder.opcodes[out], run.builder.known_types[out] = "dot", run.builder.type_of(product)
    return total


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
    dtype = dtype_named(node.kwargs["dtype"]) if "dtype" in node.kwargs else None
    op = _FOLDS.get(node.op_name, node.op_name)
    result = (
        _search(op, term, run.term(listed[0]), run)
        if op in SEARCHES
        else fold(op, term, len(kept), dtype, run)
    )
    return replace(result, domain=tuple(kept)) if kept else replace(result, shape=(1,))


def fold(op: str, term: Term, rank: int, dtype: DType | None, run: Elaboration) -> Term:
    """Reduce a term over its axes from `rank` on."""
    builder, given = run.builder, term.expr.dtype
    if dtype is not None:
        body = builder.cast(term, dtype).expr
    else:
        body = builder.operand(term, OPEN if builder.is_open else accumulator_dtype(op, given))
    inner, body = box(term.shape)[rank:], builder.bounded(term, body, _identity(op, body.dtype))
    total = Reduce(op, inner, body) if builder.is_open else build.reduce(op, inner, body)
    result = Term(term.shape[:rank], total, term.domain[:rank], term.weak and dtype is None)
    if builder.is_open:
        return _stored_reduction(result, term, run)
    if dtype is None and is_float(given) and total.dtype != given:
        result = builder.cast(builder.store(result, ".wide"), given)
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
