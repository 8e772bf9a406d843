"""Whole-array transformations and slices."""

from __future__ import annotations

from pmlang.errors import DTypeError
from pmlang.ir import Expr, Site, affine, build
from pmlang.lang.elaboration import Elaboration, is_array
from pmlang.lang.expressions import func_op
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
    element = run.loops.if_running(node, build.load(builder.tensor_of(source), subscripts), run)
    return builder.store(Term(shape, element, (), source.weak))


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
    run.builder.require_dense(source)
    parts = [*(key if isinstance(key, tuple) else (key,)), *[slice(None)] * len(source.shape)]
    chosen = [range(extent)[part] for extent, part in zip(source.shape, parts)]
    shape = tuple(len(each) for each in chosen if isinstance(each, range))
    axes = iter(positions(shape))
    origin = [
        next(axes) * each.step + each.start if isinstance(each, range) else affine(each) for each in chosen
    ]
    return run.builder.store(Term(shape, source.at(origin), (), source.weak))
