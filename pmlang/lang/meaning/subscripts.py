"""Subscripts, and reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pmlang.errors import DTypeError, ShapeError
from pmlang.ir import Affine, Const, Expr, Site, affine, build
from pmlang.ir.dtypes import INT64, is_float
from pmlang.ir.guards import proved
from pmlang.ir.sizes import OpenSize
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import var_index
from pmlang.lang.node import Node
from pmlang.lang.printer import access_text, mention
from pmlang.lang.terms import Term, extents_of, over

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
            advice = (
                "" if run.assumed is None else '; declare its array with dtype="int64", or give an example'
            )
            raise DTypeError(
                f"a subscript must be an integer, but {mention(operand)} is {value.dtype}{advice}"
            )
        values.append(value)
    inside = run.builder.inside(Term(tuple(extents.values()), build.TRUE, tuple(extents)))
    known = run.builder.facts(inside, *values)
    message = array.kwargs.get("out_of_range") if isinstance(array, Node) else None
    access = str(message or access_text(array, written))
    return tuple(
        proved(value, extent, known)
        or build.subscript(value, extent, Site(access, None if message else axis, node.source))
        for axis, (value, extent) in enumerate(zip(values, shape))
    )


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
    subscripts = subscripts_of(run, node, array, source.shape, extents)
    if any(
        subscript.can_fail for subscript in subscripts
    ):  # substituting would drop a check that no index carries
        element: Expr = run.loops.if_running(node, build.load(run.builder.tensor_of(source), subscripts), run)
    else:
        element = source.at(subscripts)
    result = Term(tuple(extents.values()), element, tuple(extents), source.weak)
    if node.kwargs.get("held") and run.builder.nesting.counters_of(element):
        return run.builder.store(result, is_forced=result.size <= source.size)
    return run.builder.store(result, ".value") if result.expr.depth > MAX_INDEX_DEPTH else result
