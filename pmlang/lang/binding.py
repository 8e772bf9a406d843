"""Binding a graph to feeds: calling it, or making its Program."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pmlang.errors import DTypeError, FeedError, GraphError, advice
from pmlang.ir import Program, Tensor
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import FLOAT32, Array, DType, is_float
from pmlang.ir.sizes import OpenSize
from pmlang.lang.expressions import index, index_op, var_index
from pmlang.lang.feeds import ArraySpec, find_result, on_host, resolve
from pmlang.lang.functions import GroupNode
from pmlang.lang.meaning.elaboration import Elaboration, SizeSource
from pmlang.lang.meaning.terms import Term
from pmlang.lang.meaning.types import IntegerGuards, NeedsIntegers
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.printer import is_graph
from pmlang.lang.structure import reachable, uncollected
from pmlang.lang.template import Template
from pmlang.lang.variables import as_dtype, output, placeholder, state, write


@dataclass(frozen=True)
class Binding:
    """A graph's Program for one set of shapes and types.

    The Program's outputs are `outputs` and `states`: the new value of each written state, by its name.
    """

    program: Program
    outputs: tuple[str, ...]
    states: tuple[str, ...]
    defaults: Mapping[str, Array]  # for the inputs that have an init_value or a default
    static: tuple[str, ...]  # the feeds whose values are built in: with others, bind again
    guards: IntegerGuards = field(default_factory=IntegerGuards)  # where they fail, too
    ragged: frozenset[Tensor] = frozenset()  # the results of the statements whose guards are dependent bounds
    sizes: Mapping[str, OpenSize] = field(default_factory=dict)  # for the inputs that are open sizes


def descendants(graph: Node) -> Iterator[Node]:
    """The nodes of a graph and of the graphs in it, once each, in the order they were made."""
    seen, stack = {id(graph)}, [iter(graph.nodes.values())]
    while stack:
        for node in stack[-1]:
            if id(node) not in seen:
                seen.add(id(node))
                yield node
                if node._children is not None and is_graph(node):
                    stack.append(iter(node.nodes.values()))
                    break
        else:
            stack.pop()


def default_outputs(graph: Node) -> list[str]:
    """Those that an imported model declares, else the outputs, the written states, or what nothing reads."""
    if "outputs" in graph.kwargs:
        return list(graph.kwargs["outputs"])
    for kind in (output, state):
        if names := [name for name, node in graph.nodes.items() if isinstance(node, kind) and node.writes]:
            return names
    read = set(map(id, nodes_in([(node.args, node.kwargs, node._shape) for node in descendants(graph)])))
    plumbing = placeholder | index | index_op | var_index | write | Template
    return [
        name for name, node in graph.nodes.items() if id(node) not in read and not isinstance(node, plumbing)
    ]


def final_outputs(graph: Node) -> list[str]:
    """The default outputs, less those that only pass a value from one layer to the next."""
    names = default_outputs(graph)
    if "outputs" in graph.kwargs:
        return names
    users = [node for node in reachable(graph) if not isinstance(node, Template)]
    read = {operand for node in users for operand in nodes_in(node.args)}
    return [name for name in names if graph[name].latest not in read] or names


def shape_feeds(graph: Node, shapes: Mapping[str, Any], dtype: DType = FLOAT32) -> dict[Node, Any]:
    """Feeds that stand for `shapes`: a number for a size, and a shape or an array for a variable."""
    feeds = resolve(graph, shapes)
    return {
        node: ArraySpec(tuple(map(int, value)), dtype) if isinstance(value, tuple | list) else value
        for node, value in feeds.items()
    }


@uncollected()
def to_program(
    graph: Node,
    outputs: Sequence[str | Node] | None = None,
    feeds: Mapping[Any, Any] | None = None,
    shapes: Mapping[str, Any] | None = None,
    dtype: Any = None,
    assumed: DType | None = FLOAT32,
    open_sizes: Mapping[SizeSource, OpenSize] | None = None,
) -> Binding:
    """Bind a graph's sizes and types, and give one statement for each of its expressions.

    Of a feed, only the shape and the type are read, unless its value decides a size. `dtype` is the
    type of every floating-point array. An array that is neither fed nor declared has type `assumed`;
    if that is None, any missing value is an error. `open_sizes` stay symbolic.
    """
    real = None if dtype is None else as_dtype(dtype)
    if real is not None and not is_float(real):
        name = advice("dtype", "--dtype")
        raise DTypeError(f"{name} is the type of the floating-point arrays, so it can't be {real}")
    given = shape_feeds(graph, shapes or {}) | resolve(graph, feeds or {})
    keys = default_outputs(graph) if outputs is None else outputs
    if not keys:
        raise GraphError(f"the graph '{graph.name}' computes nothing: it has no output and writes no state")
    elaboration = partial(Elaboration, graph, given, True, assumed, real, open_sizes=open_sizes)
    with suppress(NeedsIntegers):
        return _bind(elaboration(), keys)
    return _bind(elaboration(builds_in_integers=True), keys)


def _bind(run: Elaboration, keys: Sequence[str | Node]) -> Binding:
    graph, given = run.graph, run.feeds
    wanted = {key if isinstance(key, str) else run.path(key): find_result(graph, key, given) for key in keys}
    updated = {run.path(node): node for node in descendants(graph) if isinstance(node, state) and node.writes}
    results = {name: _result(node.latest, run) for name, node in (wanted | updated).items()}
    program = run.builder.program(graph.name, results)
    static = tuple(run.path(node) for node in given if node in run.caller.values)
    guards = run.builder.integers.guards
    defaults, ragged = _defaults(program, run), frozenset(run.builder.ragged)
    sizes = {run.builder.tensor_of(term).name: size for size, term in run.size_terms.items()}
    return Binding(program, tuple(wanted), tuple(updated), defaults, static, guards, ragged, sizes)


def _result(node: Node, run: Elaboration) -> Tensor:
    term = run.term(node)
    stored = run.builder.storage(term.expr.dtype, node.variable if isinstance(node, write) else node)
    is_wide = not term.weak and not run.builder.is_open and stored != term.expr.dtype
    tensor = run.fetched(node)
    return run.builder.tensor_of(run.builder.cast(term, term.expr.dtype)) if is_wide else tensor


def _defaults(program: Program, run: Elaboration) -> dict[str, Array]:
    """A default is left out if what is fed in its place has another size, or a type that can't hold it."""
    defaults = {}
    for tensor in program.inputs:
        origin = run.origins.get(tensor)
        default = origin.default if isinstance(origin, placeholder) else None
        if default is not None and np.size(default) == int(tensor.size):
            with suppress(DTypeError) if origin in run.feeds else nullcontext():
                defaults[tensor.name] = on_host(default, tensor)
    return defaults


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
