"""Refusing a write that reads elements of its own output which nothing has written.

`y[k] = y[k - 1] + x[k]` looks like a loop, but every point of a write sees the values from before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pmlang.errors import GraphError, MissingValueError
from pmlang.ir.dtypes import Array
from pmlang.ir.sizes import current_shape
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import domain_of, same_subscripts, var_index
from pmlang.lang.functions import where
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.printer import access_text
from pmlang.lang.transformations import gather
from pmlang.lang.variables import output, placeholder, write

# The conditions of the `where`s around a read, each with the value that chooses it. None is unknown.
Guards = tuple[tuple[Any, bool], ...]
# Symbolic sizes are chained through these across a whole network, which each write would search again.
_SIZE_CHECKS = ("same_size", "checked_size", "broadcast_size")
_NEVER = np.iinfo(np.int32).max


@dataclass
class Progress:
    """How far an output's writes have got. Versions are numbered by how many writes they have seen."""

    numbers: dict[Node, int]
    searched: set[tuple[Node, Node | None]] = field(default_factory=set)  # with the innermost `where`
    first_versions: Array | None = None  # in which each element has a value
    recorded: int = 0


def refuse_unwritten_reads(node: write, run: Elaboration) -> None:
    variable = node.variable
    if not isinstance(variable, output) or node.kwargs.get("reads_zeros"):
        return
    if variable not in run.progress:
        versions = [variable, *variable.writes]
        run.progress[variable] = Progress({version: number for number, version in enumerate(versions)})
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
    roots: Sequence[Node], progress: Progress, run: Elaboration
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
        known = _values(earlier.args[1], run) if is_partial else None
        if known is None:
            np.minimum(firsts, number, out=firsts)
        else:
            at, inside = _within(known, firsts.shape)
            at = tuple(position[inside] for position in at)
            firsts[at] = np.minimum(firsts[at], number)
        progress.recorded = number
    return firsts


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
        own = [axes[index] for index in domain_of([operand])]
        if not own and value.size != 1:
            return None
        value = value.transpose(np.argsort(own)) if own else value.reshape(())
        aligned.append(np.expand_dims(value, [axis for axis in axes.values() if axis not in own]))
    return list(np.broadcast_arrays(*map(np.atleast_1d, aligned)))


def _within(subscripts: Sequence[Array], shape: Sequence[int]) -> tuple[tuple[Array, ...], Array]:
    """The subscripts as integers, and where they are all in range."""
    at = tuple(position.astype(np.int64) for position in subscripts)
    return at, np.all([(position >= 0) & (position < size) for position, size in zip(at, shape)], axis=0)
