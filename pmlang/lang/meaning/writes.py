"""Writes, each of which makes a new version of its variable.

`y[k] = y[k - 1] + x[k]` looks like a loop, but every point of a write sees the values from before it. So a
write that reads elements of its own output which nothing has written is refused.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pmlang.errors import DTypeError, GraphError, MissingValueError, ShapeError
from pmlang.ir import Affine, Const, Write, affine, box, build, ravel, unravel
from pmlang.ir.affine import positions
from pmlang.ir.build import whole
from pmlang.ir.dtypes import FLOAT32, Array, DType, ValueType, is_half, kind_of
from pmlang.ir.primitives import PRIMITIVES
from pmlang.ir.program import counters_in
from pmlang.ir.sizes import current_shape
from pmlang.ir.traverse import has_loads, varying_terms
from pmlang.lang.expressions import domain_of, index, same_subscripts, var_index
from pmlang.lang.functions import where
from pmlang.lang.loops import break_if, place_of
from pmlang.lang.meaning.builder import ProgramBuilder
from pmlang.lang.meaning.elaboration import Elaboration
from pmlang.lang.meaning.subscripts import subscripts_of
from pmlang.lang.meaning.terms import Term, broadcast, extents_of, over
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.printer import access_text
from pmlang.lang.sizes import broadcast_shape
from pmlang.lang.transformations import gather
from pmlang.lang.variables import AUGMENTED_FOLDS, output, placeholder, state, write
from pmlang.reference.block import Block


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
    if isinstance(place_of(node), break_if):
        return False
    if "combine" in node.kwargs or not written:
        return "combine" not in node.kwargs
    terms, shape = [run.term(subscript) for subscript in written], _target_shape(node, run)
    if any(run.builder.inside(term) is not build.TRUE for term in terms):
        return False
    spanned = [term.domain[0] for term, extent in zip(terms, shape) if extent != 1 and len(term.domain) == 1]
    return len(spanned) == len(set(spanned)) and all(
        build.as_affine(term.expr) is positions((extent,))[0] and (term.shape or (1,)) == (extent,)
        for term, extent in zip(terms, shape)
    )


def _keeps_type(node: write, run: Elaboration) -> bool:
    """Whether it writes a Python number to a state whose value is given."""
    variable = node.variable
    is_given = isinstance(variable, state) and (variable in run.feeds or variable.default is not None)
    return is_given and run.term(node.args[0]).weak and not run.builder.is_open


def keeps_old_values(run: Elaboration, node: write) -> bool:
    """Whether a write needs the version before it: for its elements, or for its type."""
    return not _covers(node, run) or _keeps_type(node, run)


def written(node: write, run: Elaboration) -> Term:
    operand, subscripts, previous = node.args
    builder, variable, combine = run.builder, node.variable, node.kwargs.get("combine")
    source, shape = run.term(operand), _target_shape(node, run)
    covers = _covers(node, run)
    old = run.term(previous) if not covers or _keeps_type(node, run) else None
    if subscripts or combine:
        extents = extents_of([*map(run.term, subscripts), *([source] if combine else [])])
        is_array = not source.domain and source.size != 1
        source = _over_subscripts(source, extents, node)
        if is_array:
            builder.require_dense(source)
        places = subscripts_of(run, node, variable, shape, extents) if shape else ()
        if node.kwargs.get("augmented", "add") not in AUGMENTED_FOLDS:  # those fold where they could collide
            _refuse_collisions(node, places, source.shape, shape)
    else:
        builder.require_dense(source)
        source, places = _as_whole(source, shape, node), positions(shape)
    _refuse_unwritten_reads(node, run)
    if variable.dtype is not None:
        if combine and "augmented" in node.kwargs:
            _refuse_fractions(node, source, variable.dtype)
        dtype, weak = builder.storage(variable.dtype), False
        if combine and builder.is_open:  # a row converts only the total
            source = builder.converted(source, ValueType(variable.dtype))
        body = builder.cast(source, variable.dtype).expr
    else:
        is_unwritten = run.loops.is_blank(previous) and not combine
        if builder.is_open and old is not None and not is_unwritten:
            source, old = _in_one_type(source, old, combine, builder)
        dtype, weak = builder.common_type([source] if old is None or is_unwritten else [source, old], combine)
        dtype = dtype if weak else builder.storage(dtype, variable)
        body = builder.operand(source, dtype)
    if combine and node.kwargs.get("augmented") == "sub":
        body = build.apply("neg", body)
    if covers:
        axes = dict(zip(places, positions(shape)))
        loops = [axes.get(position, position) for position in positions(source.shape)]
        run.name_indices(
            dict.fromkeys(subscripts, 0) if all(isinstance(s, index) for s in subscripts) else {}
        )
        out = builder.tabulate(shape, Term(source.shape, body).at(loops))
    else:
        assert old is not None
        wide = FLOAT32 if is_half(dtype) and combine in ("add", "mul") else dtype  # as in any sum
        start = Term(shape, builder.operand(old, wide))
        base = start.expr if isinstance(start.expr, Const) else builder.tensor_of(start)
        run.name_indices(dict.fromkeys(source.domain, 0))
        body = body if wide == dtype else build.cast(body, wide)
        inside = builder.inside(source)
        body = body if inside is build.TRUE else builder.under(inside, body)
        guard = build.all_of([run.loops.is_running(node, places, run), inside])
        out = builder.define(shape, box(source.shape), body, Write(places, base, combine, guard))
        builder.ragged.update([] if inside is build.TRUE else [out])
        out = out if wide == dtype else builder.tabulate(shape, build.cast(whole(out), dtype))
    return Term(shape, whole(out), (), weak)


def _in_one_type(source: Term, old: Term, combine: str | None, builder: ProgramBuilder) -> tuple[Term, Term]:
    """Each row of a lowered graph has a type of its own, so the new and the old don't meet by themselves."""
    if builder.type_of(source) is None or builder.type_of(old) is None:
        return builder.promoted(source, old) if combine and not old.weak else source, old
    return (
        source if source.weak and not combine else builder.promoted(source, old),
        old if old.weak else builder.promoted(old, source),
    )


def _refuse_collisions(
    node: write, places: Sequence[Affine], loops: tuple[int, ...], shape: tuple[int, ...]
) -> None:
    """An update such as `/=` has no fold, so each of its values must land on an element of its own."""
    if math.prod(loops) < 2 or set(positions(loops)) <= {*places, affine(0)}:
        return
    position = varying_terms(ravel(places, shape))
    if not has_loads(position) and not counters_in(position) and math.prod(loops) <= math.prod(shape):
        landed = np.broadcast_to(Block(list(map(range, loops)), {}).value(position), loops)
        if len(np.unique(landed)) == landed.size:
            return
    target, symbol = access_text(node.variable, node.args[1]), PRIMITIVES[node.kwargs["augmented"]].symbol
    raise GraphError(
        f"several values of {target} {symbol}= ... can land on one element, and only +=, -= and *= combine"
        f" them; if they never do, write {target} = {target} {symbol} ..."
    )


def _refuse_fractions(node: write, source: Term, dtype: DType) -> None:
    """The result would depend on whether each value is truncated or their total."""
    if dtype.kind in "biu" and kind_of(source.expr.dtype) in "fc":
        message = f"'{node.variable.name}' holds {dtype} values, and can't accumulate {source.expr.dtype}"
        raise DTypeError(f"{message}; convert with pm.cast")


def _over_subscripts(source: Term, extents: Mapping[Node, int], node: write) -> Term:
    shape = tuple(extents.values())
    if node.kwargs.get("sliced") and not source.domain:
        source = broadcast(source, shape) if _broadcasts_to(source, shape) else source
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
    if not _broadcasts_to(source, shape):
        raise ShapeError(
            f"'{node.variable.name}' has shape {shape}, and is given a value of shape {source.shape}"
        )
    return broadcast(source, shape)


def _broadcasts_to(source: Term, shape: tuple[int, ...]) -> bool:
    with suppress(ShapeError):
        return broadcast_shape(source.shape, shape) == shape
    return False


# The conditions of the `where`s around a read, each with the value that chooses it. None is unknown.
Guards = tuple[tuple[Any, bool], ...]
# Symbolic sizes are chained through these across a whole network, which each write would search again.
_SIZE_CHECKS = ("same_size", "checked_size", "broadcast_size")
_NEVER = np.iinfo(np.int32).max


@dataclass
class WriteProgress:
    """How far an output's writes have got. Versions are numbered by how many writes they have seen."""

    numbers: dict[Node, int]
    searched: set[tuple[Node, Node | None]] = field(default_factory=set)  # with the innermost `where`
    first_versions: Array | None = None  # in which each element has a value
    recorded: int = 0


def _refuse_unwritten_reads(node: write, run: Elaboration) -> None:
    variable = node.variable
    if not isinstance(variable, output) or node.kwargs.get("reads_zeros"):
        return
    if variable not in run.progress:
        versions = [variable, *variable.writes]
        run.progress[variable] = WriteProgress({version: number for number, version in enumerate(versions)})
    progress = run.progress[variable]
    source, subscripts, _ = node.args
    is_update = "augmented" in node.kwargs and "combine" not in node.kwargs and isinstance(source, Node)
    roots = [source.args[1:] if is_update else source, subscripts]  # `+=` starts from zero
    for version, read_at, guards in _reads(nodes_in(roots), progress, run):
        if (element := _unwritten_element(variable, version, read_at, guards, run)) is not None:
            raise GraphError(
                f"this write reads {access_text(variable, element) if element else variable.name}, which"
                " nothing has written: a write isn't a loop, and sees only the values from before it."
                " For a recurrence use pm.loop, or a scan such as pm.cumulative_sum;"
                " to start from zeros, use +="
            )


def _reads(
    roots: Sequence[Node], progress: WriteProgress, run: Elaboration
) -> Iterator[tuple[Node, Sequence[Any] | None, Guards]]:
    """Each read of the output that no earlier write has answered for. A whole one has no subscripts."""
    pending: list[tuple[Node, Node | None, Guards]] = [(root, None, ()) for root in roots]
    while pending:
        node, branch, guards = pending.pop()
        if (node, branch) in progress.searched or node in run.feeds or node not in run.values:
            continue
        progress.searched.add((node, branch))
        operands = nodes_in(node.args)
        if node in progress.numbers:
            yield node, None, guards
        elif isinstance(node, var_index) and operands[:1] and operands[0] in progress.numbers:
            yield operands[0], None if node.kwargs.get("ignored") else node.args[1], guards
        elif isinstance(node, where):
            condition, *branches = node.args
            pending += [(test, branch, guards) for test in nodes_in(condition)]
            for value, outcome in zip(branches, (True, False)):
                pending += [(read, node, (*guards, (condition, outcome))) for read in nodes_in(value)]
        elif _picks_elements(node):
            pending += [(operand, node, (*guards, (None, True))) for operand in operands]
        elif not isinstance(node, write | placeholder) and node.op_name not in _SIZE_CHECKS:
            pending += [(operand, branch, guards) for operand in operands]


def _picks_elements(node: Node) -> bool:
    """Whether it may use only some of what its operand computes, as a slice does."""
    if isinstance(node, var_index):
        array, subscripts = node.args
        is_computed = isinstance(array, Node) and not isinstance(array, write | placeholder)
        return is_computed and not same_subscripts(array.domain, subscripts) and bool(array.dims)
    return isinstance(node, gather) or node.op_name == "getitem"


def _unwritten_element(
    variable: output, version: Node, read_at: Sequence[Any] | None, guards: Guards, run: Elaboration
) -> list[int] | None:
    """The first that a read is sure to reach. What the data decides gets the benefit of the doubt."""
    first_versions, number = _first_versions(variable, version, run), run.progress[variable].numbers[version]
    if read_at is None:
        is_unwritten = first_versions > number
        found = np.argwhere(is_unwritten if not guards or is_unwritten.all() else np.zeros(0))
        return found[0].tolist() if len(found) else None
    if not guards and _is_place(read_at, first_versions.shape):
        return list(read_at) if first_versions[tuple(read_at)] > number else None
    known = _values([*read_at, *(condition for condition, _ in guards)], run)
    if known is None:
        return [0] * first_versions.ndim if number == 0 and first_versions.size else None
    at, reached = _within(known[: len(read_at)], first_versions.shape)
    for condition, (_, outcome) in zip(known[len(read_at) :], guards):
        reached = reached & (condition.astype(bool) == outcome)
    at = tuple(position[reached] for position in at)
    missing = np.flatnonzero(first_versions[at] > number)
    return [int(position[missing[0]]) for position in at] if len(missing) else None


def _first_versions(variable: output, version: Node, run: Elaboration) -> Array:
    progress = run.progress[variable]
    if progress.first_versions is None:
        progress.first_versions = np.full(current_shape(run.term(version).shape), _NEVER, np.int32)
    firsts = progress.first_versions
    for number in range(progress.recorded + 1, progress.numbers[version] + 1):
        earlier = variable.writes[number - 1]
        is_partial = earlier.args[1] and earlier not in run.feeds and len(earlier.args[1]) == firsts.ndim
        if is_partial and _is_place(earlier.args[1], firsts.shape):
            firsts[tuple(earlier.args[1])] = min(firsts[tuple(earlier.args[1])], number)
        elif not is_partial or (known := _values(earlier.args[1], run)) is None:
            np.minimum(firsts, number, out=firsts)
        else:
            at, inside = _within(known, firsts.shape)
            at = tuple(position[inside] for position in at)
            firsts[at] = np.minimum(firsts[at], number)
        progress.recorded = number
    return firsts


def _is_place(subscripts: Sequence[Any], shape: Sequence[int]) -> bool:
    """Whether they are numbers in range, as a Python loop over elements gives, which need no arrays."""
    return all(type(at) is int and 0 <= at < size for at, size in zip(subscripts, shape))


def _values(operands: Sequence[Any], run: Elaboration) -> list[Array] | None:
    """Subscripts and conditions over one box, unless the data decides one of them."""
    try:
        if any(
            operand is None or (isinstance(operand, Node) and operand in run.data_dependent)
            for operand in operands
        ):
            return None
        values = [np.asarray(run.probe.python(operand)) for operand in operands]
    except MissingValueError:
        return None
    axes = {index: axis for axis, index in enumerate(domain_of(operands))}
    aligned = []
    for operand, value in zip(operands, values):
        used = [axes[index] for index in domain_of([operand])]
        if not used and value.size != 1:
            return None
        value = value.transpose(np.argsort(used)) if used else value.reshape(())
        aligned.append(np.expand_dims(value, [axis for axis in axes.values() if axis not in used]))
    return list(np.broadcast_arrays(*map(np.atleast_1d, aligned)))


def _within(subscripts: Sequence[Array], shape: Sequence[int]) -> tuple[tuple[Array, ...], Array]:
    """The subscripts as integers, and where they are all in range."""
    at = tuple(position.astype(np.int64) for position in subscripts)
    return at, np.all([(position >= 0) & (position < size) for position, size in zip(at, shape)], axis=0)
