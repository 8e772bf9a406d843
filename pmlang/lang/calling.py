"""Calling a graph."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from pmlang.errors import FeedError
from pmlang.ir.build import TRUE
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.expressions import index_op
from pmlang.lang.feeds import find_result, resolve
from pmlang.lang.node import Node
from pmlang.lang.reductions import GroupNode
from pmlang.lang.structure import uncollected
from pmlang.lang.terms import Term
from pmlang.lang.variables import write

Callback = Callable[[Node, Mapping[Node, Any]], AbstractContextManager[Any]]


class Profiler:
    """A callback that adds up the seconds spent on each node.

    Elementwise work is fused into the reduction or write that uses it, and is timed there.
    """

    def __init__(self) -> None:
        self.times: dict[Node, float] = {}

    @contextmanager
    def __call__(self, node: Node, context: Mapping[Node, Any]) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.times[node] = self.times.get(node, 0.0) + time.perf_counter() - start

    def get_slow_operations(self, num_operations: int | None = None) -> dict[Node, float]:
        return dict(sorted(self.times.items(), key=lambda entry: -entry[1])[:num_operations])

    def __str__(self) -> str:
        return "\n".join(
            f"{node.name}: {seconds:.6f} s" for node, seconds in self.get_slow_operations(10).items()
        )


class _Context(Mapping[Node, Any]):
    """The values of the nodes evaluated so far, as a callback sees them."""

    def __init__(self, elaboration: Elaboration) -> None:
        self._elaboration = elaboration

    def __getitem__(self, node: Node) -> Any:
        return self._elaboration.actual(self._elaboration.values[node])

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self._elaboration.values))

    def __len__(self) -> int:
        return len(self._elaboration.values)


@contextmanager
def _watch(elaboration: Elaboration, callback: Callback, node: Node) -> Iterator[None]:
    with callback(node, _Context(elaboration)):
        yield
        value, builder = elaboration.values[node], elaboration.builder
        is_work = isinstance(node, write | GroupNode) and not elaboration.varies(node)
        if is_work and isinstance(value, Term) and builder.inside(value) is TRUE:
            elaboration.settle(value)  # now, so that the callback times the work


def as_request(fetches: Any, context: Any) -> tuple[list[Any], bool]:
    """The fetches of a call as a list, and whether one was given bare."""
    if context is not None and not isinstance(context, Mapping):
        raise FeedError(f"the context must be a mapping from nodes or names to values, not {context!r}")
    if isinstance(fetches, str | Node):
        return [fetches], True
    if not isinstance(fetches, Sequence):
        message = f"fetches must be a node, a name or a sequence of them, not a {type(fetches).__name__}"
        raise FeedError(f'{message}; write graph("y", feeds)')
    return list(fetches), False


@uncollected()
def run(
    graph: Node,
    fetches: Any,
    context: Mapping[Any, Any] | None,
    callback: Callback | None,
    named: Mapping[str, Any],
) -> Any:
    keys, is_bare = as_request(fetches, context)
    feeds = resolve(graph, context or {}, named)
    nodes = [find_result(graph, key, feeds) for key in keys]
    elaboration = Elaboration(graph, feeds)
    if callback is not None:
        elaboration.watcher = partial(_watch, elaboration, callback)
    results = [elaboration.value(node) for node in nodes]
    terms = {position: result for position, result in enumerate(results) if isinstance(result, Term)}
    arrays = elaboration.evaluate([elaboration.fetched(nodes[position]) for position in terms])
    for position, array in zip(terms, arrays):
        results[position] = array.reshape(-1) if isinstance(nodes[position], index_op) else array[()]
    return results[0] if is_bare else tuple(results)
