"""The list of its calls of sparse operators that a graph keeps, for formats that hold operators.

A formula doesn't tell which operator made it: a pointwise `conv3d` and `subm_conv3d` give the same one.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pmlang.lang.node import Node, map_nodes, nodes_in
from pmlang.lang.scope import SCOPE
from pmlang.lang.structure import canonical_text
from pmlang.lang.variables import placeholder
from pmlang.ops.defining import as_node

Function = TypeVar("Function", bound=Callable[..., Any])

_ATTRIBUTE = "sparse_calls"


class Call(NamedTuple):
    """Plain data and nodes, so that it is copied and stored with its graph."""

    operator: str
    arguments: dict[str, Any]  # a sparse tensor or a packed weight is its `description`
    results: list[Any]
    digest: str

    @property
    def is_edited(self) -> bool:
        return self.digest != _digest(self.arguments, self.results)


def calls_of(graph: Node) -> list[Call]:
    return [Call(*entry) for entry in graph.kwargs.get(_ATTRIBUTE, ())]


def recorded(operator: Function) -> Function:
    """List each call of a function in the outermost open graph, in place of the calls that it makes."""
    signature = inspect.signature(operator)
    operands = [name for name, parameter in signature.parameters.items() if parameter.annotation == "Operand"]

    @functools.wraps(operator)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not SCOPE.graphs or SCOPE.loops or type(graph := SCOPE.graphs[0]) is not Node:
            return operator(*args, **kwargs)
        bound, calls = signature.bind(*args, **kwargs), graph.kwargs.setdefault(_ATTRIBUTE, [])
        bound.apply_defaults()
        bound.arguments.update((name, _with_nodes(bound.arguments[name])) for name in operands)
        first, result = len(calls), operator(*bound.args, **bound.kwargs)
        arguments = {name: _described(value) for name, value in bound.arguments.items()}
        results = list(map(_described, result if isinstance(result, tuple) else [result]))
        calls[first:] = [(operator.__name__, arguments, results, _digest(arguments, results))]
        return result

    return call  # type: ignore[return-value]


def _with_nodes(operand: Any) -> Any:
    """With each array as the constant that the operator would make of it."""
    if is_dataclass(operand) and not isinstance(operand, type):
        names = [field.name for field in fields(operand) if field.type == "Operand"]
        return replace(operand, **{name: _with_nodes(getattr(operand, name)) for name in names})
    is_array = isinstance(operand, Node | list | tuple) or np.ndim(operand) > 0
    return as_node(operand) if is_array else operand


def _described(value: Any) -> Any:
    if isinstance(value, Node) or nodes_in(value):
        return value
    return value.description if is_dataclass(value) else np.asarray(value).tolist()  # type: ignore[union-attr]


def _digest(arguments: dict[str, Any], results: list[Any]) -> str:
    """Of the nodes that lead from a call's arguments to its results."""
    numbers = {node: number for number, node in enumerate(dict.fromkeys(nodes_in(arguments)))}
    pending: list[Node] = []

    def refer(node: Node) -> str:
        if node not in numbers:
            numbers[node] = len(numbers)
            pending.append(node)
        return f"node {numbers[node]}"

    described = [map_nodes(refer, results)]
    for node in pending:
        settings = {} if isinstance(node, placeholder) else node.kwargs
        kept = [(key, settings[key]) for key in sorted(settings) if key != "alias"]
        described.append([node.op_name, map_nodes(refer, [node.args, kept])])
    return hashlib.sha256(canonical_text(described).encode(errors="surrogatepass")).hexdigest()[:16]
