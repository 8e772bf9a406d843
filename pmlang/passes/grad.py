"""`pm.grad`."""

from __future__ import annotations

from collections.abc import Sequence

from pmlang.errors import GraphError
from pmlang.lang import Node, indices, output, reductions
from pmlang.lang.binding import default_outputs
from pmlang.lang.feeds import find
from pmlang.lang.gradient import backward, gradient
from pmlang.lang.printer import mention
from pmlang.lang.scope import detached, user_source
from pmlang.lang.structure import copy_graph
from pmlang.passes.lowering import as_ordinary


def grad(graph: Node, loss: str | Node, variables: str | Node | Sequence[str | Node]) -> Node:
    """A copy of the graph that also has an output NAME_grad for each variable: the derivative of `loss`.

    Sizes and types may be unbound. The loss must come out as one number.
    """
    loss_name, names = name_in(graph, loss), names_in(graph, variables)
    if not names:
        raise GraphError("grad needs at least one variable to differentiate by", user_source())
    copy = editable_copy(graph, [loss_name])
    declared = default_outputs(copy)
    added = add_gradients(copy, find(copy, loss_name), names)
    declare_outputs(copy, [*declared, *(gradient.name for gradient in added)])
    return copy


def add_gradients(graph: Node, loss: Node, names: Sequence[str]) -> list[output]:
    """Give a graph the output NAME_grad for each of some variables."""
    for name in names:
        if f"{name}_grad" in graph.nodes:
            raise GraphError(
                f"the graph already has a node named '{name}_grad'; rename it first", user_source()
            )
    source = user_source()
    with detached(), graph:
        sweep = backward(loss, [find(graph, name) for name in names])
        sweep.source = source
        results = [output(f"{name}_grad") for name in names]
        for position, result in enumerate(results):
            result.write(gradient(sweep, position))
    return results


def weighted_sum(value: Node, weights: Node) -> Node:
    """The loss whose gradient with respect to `value` is `weights`."""
    at = indices(*value.dims)
    return reductions.sum(at, value[at] * weights[at]) if at else value * weights


def editable_copy(graph: Node, wanted: Sequence[str] | None = None) -> Node:
    """A copy of a graph of any granularity, to which formulas can be added."""
    ordinary, _ = as_ordinary(graph, wanted)
    return copy_graph(ordinary)


def declare_outputs(graph: Node, names: Sequence[str]) -> None:
    """Make these the results that a compiled graph gives by default."""
    if default_outputs(graph) != list(names):
        graph.kwargs["outputs"] = list(names)


def names_in(graph: Node, keys: str | Node | Sequence[str | Node]) -> list[str]:
    """The distinct paths of one node or of several."""
    listed = [keys] if isinstance(keys, str | Node) else keys
    return list(dict.fromkeys(name_in(graph, key) for key in listed))


def name_in(graph: Node, key: str | Node) -> str:
    """The path by which a node is found in the graph, and so in its copies."""
    if isinstance(key, str):
        return key
    parts, node = [], find(graph, key)
    while (listed := graph.nodes.name_of(node)) is None:
        if node.graph is None or (own := node.graph.nodes.name_of(node)) is None:
            raise GraphError(f"{mention(key)} has no name in the graph '{graph.name}'", user_source())
        parts.append(own)
        node = node.graph
    return "/".join([listed, *reversed(parts)])
