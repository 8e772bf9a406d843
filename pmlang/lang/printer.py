"""Graphs as text: one line a node, close to the way it was written."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmlang.ir.primitives import PRIMITIVES
from pmlang.lang.expressions import Operation, func_op, index, index_op, var_index
from pmlang.lang.functions import GroupNode
from pmlang.lang.loops import after_loop, break_if, loop, loop_end, trip_start
from pmlang.lang.node import Node, show_shape
from pmlang.lang.template import Template
from pmlang.lang.variables import placeholder, write

_MAX_INLINE_DEPTH = 6
_LINES_IN_REPR = 60


def mention(operand: Any) -> str:
    """An operand as an error message names it."""
    return f"'{_text(operand)}'" if isinstance(operand, Node) else _text(operand)


def access_text(array: Any, subscripts: Sequence[Any], depth: int = 0) -> str:
    return f"{_operand(array, depth)}[{', '.join(_text(subscript, depth + 1) for subscript in subscripts)}]"


def describe(node: Node) -> str:
    """A graph's listing, cut short if it is long, or one line for any other node."""
    if "_name" not in vars(node):
        return f"<{type(node).__name__} under construction>"
    if is_graph(node) and not (isinstance(node, Template) and node.graph is not None):
        return format_graph(node, _LINES_IN_REPR)
    return f"<{node.op_name} '{node.name}' {show_shape(node.shape)}>"


def format_graph(graph: Node, limit: int | None = None) -> str:
    """A graph's variables, templates, writes and named operations. `limit` bounds the lines."""
    shown = (node for node in graph.nodes.values() if has_line(node, graph))
    lines, depth = [], 1
    for node in itertools.islice(shown, limit):
        depth -= isinstance(node, loop_end)
        lines.append("  " * depth + format_line(node))
        depth += isinstance(node, loop)
    more = ["  ..."] if next(shown, None) is not None else []
    return "\n".join([f"graph {graph.name} ({len(graph.nodes)} nodes)", *lines, *more])


def is_graph(node: Node) -> bool:
    return type(node) is Node or isinstance(node, Template)


def _is_spelled_in_place(node: Node) -> bool:
    """Subscripts, index arithmetic and size arithmetic are written where they are used."""
    is_scalar_operator = isinstance(node, func_op) and not node.dims
    return not node.is_named and (isinstance(node, var_index | index_op) or is_scalar_operator)


def has_line(node: Node, graph: Node) -> bool:
    if isinstance(node, write):
        return node.graph is graph and not isinstance(node, trip_start | after_loop)
    return not isinstance(node, var_index | index_op) or node.is_named


def format_line(node: Node) -> str:
    if isinstance(node, placeholder):
        dtype = "" if node.dtype is None else f" {node.dtype}"
        shape = f"[{', '.join(map(_text, node.dims))}]" if node.dims else ""
        default = "" if node.default is None else f" = {_text(node.default)}"
        return f"{node.op_name} {node.name}{shape}{dtype}{default}"
    if isinstance(node, write):
        source, subscripts, _ = node.args
        target = access_text(node.variable, subscripts) if subscripts else node.variable.name
        fold = node.kwargs.get("combine") and node.kwargs.get("augmented", node.kwargs["combine"])
        symbol = PRIMITIVES[fold].symbol or fold if fold else ""
        return f"{target} {symbol}= {_text(source)}"
    if isinstance(node, loop):
        stride = "" if node.stride == 1 else f" by {_text(node.stride)}"
        return f"loop {node.name} from {_text(node.args[0])} to {_text(node.args[1])}{stride}"
    if isinstance(node, loop_end | break_if):
        return f"{'end' if isinstance(node, loop_end) else 'break if'} {_text(node.args[0])}"
    if type(node) is Node:
        return f"graph {node.name} ({len(node.nodes)} nodes)"
    return f"{node.name} = {_definition(node, 0)}"


def _definition(node: Node, depth: int) -> str:
    if isinstance(node, var_index):
        return access_text(node.args[0], node.args[1], depth)
    op = node.op if isinstance(node, Operation) else node.op_name
    is_operator = isinstance(node, Operation) or (isinstance(node, func_op) and node.is_operator)
    if is_operator and op in PRIMITIVES and (symbol := PRIMITIVES[op].symbol):
        operands = [_operand(argument, depth + 1) for argument in node.args]
        return f" {symbol} ".join(operands) if len(operands) > 1 else symbol + "".join(operands)
    shown = {} if isinstance(node, index) and node.stride == 1 else node.kwargs
    settings = [f"{key}={_text(value, depth + 1)}" for key, value in shown.items() if value is not None]
    name = node.op_name if isinstance(node, GroupNode | Template) else node.op_name.removeprefix("slice_")
    return f"{name}({', '.join([*(_text(argument, depth + 1) for argument in node.args), *settings])})"


def _operand(value: Any, depth: int) -> str:
    text = _text(value, depth)
    is_compound = isinstance(value, index_op | func_op) and " " in text and text != value.name
    return f"({text})" if is_compound else text


def _text(value: Any, depth: int = 0) -> str:
    if isinstance(value, write):
        return value.variable.name
    if isinstance(value, Node):
        return (
            _definition(value, depth)
            if _is_spelled_in_place(value) and depth < _MAX_INLINE_DEPTH
            else value.name
        )
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 4 else f"<{value.dtype} array of shape {value.shape}>"
    if isinstance(value, list | tuple):
        inner = ", ".join([_text(item, depth + 1) for item in value[:8]] + ["..."] * (len(value) > 8))
        return f"[{inner}]" if isinstance(value, list) else f"({inner})"
    return str(value) if isinstance(value, np.generic) else repr(value)
