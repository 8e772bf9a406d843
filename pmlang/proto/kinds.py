"""The fixed table of the kinds of node that a file may hold, and the form that each must have."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

from pmlang import lang, ops
from pmlang.errors import UnsupportedError
from pmlang.ir.primitives import PRIMITIVES
from pmlang.lang import element_types, expressions, gradient, host, loops, variables
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.reductions import GroupNode
from pmlang.lang.template import Template
from pmlang.lang.transformations import Transformation
from pmlang.passes.lowering import LoweredGraph
from pmlang.proto.container import DTYPE_NAMES

LIBRARY_TEMPLATE = "library"


def _subclasses(base: type[Node]) -> Iterator[type[Node]]:
    yield base
    for subclass in base.__subclasses__():
        yield from _subclasses(subclass)


@cache
def node_kinds() -> dict[str, type[Node]]:
    """The language's own classes. Their names are part of the file format."""
    own = [
        kind
        for kind in _subclasses(Node)
        if kind.__module__.startswith(lang.__name__) and kind.__name__[0] != "_"
    ]
    runs_python = (host.try_, host.lazy_constant)
    return {subclass.__name__: subclass for subclass in [*own, LoweredGraph] if subclass not in runs_python}


def kind_name(kind: type[Node]) -> str:
    """A user's subclass is stored as the class that it extends."""
    if issubclass(kind, Template) and ops.TEMPLATES.get(kind.__name__) is kind:
        return LIBRARY_TEMPLATE
    if issubclass(kind, host.try_ | host.lazy_constant):
        raise UnsupportedError("Python code")
    return next(base.__name__ for base in kind.__mro__ if node_kinds().get(base.__name__) is base)


def kind_named(name: str, op_name: str) -> type[Node] | None:
    name = "slice_op" if name == "_Equality" else name  # as version 1 stored `a[i] == b[i]`
    return ops.TEMPLATES.get(op_name, Template) if name == LIBRARY_TEMPLATE else node_kinds().get(name)


def is_well_formed(node: Node) -> bool:
    """Whether a node that was read has the operands and attributes that its kind relies on."""
    args, kwargs = node.args, node.kwargs
    if not isinstance(node, Template) and not _is_dtype(kwargs.get("dtype", "bool")):
        return False
    if not _all(node.domain, expressions.index) or not _all(node._shape or (), int | Node):
        return False
    if not _all(kwargs.get("outputs", []) if type(node) in (Node, LoweredGraph) else [], str):
        return False
    match node:
        case expressions.index():
            return len(args) == 2 and _all([*args, kwargs.get("stride")], int | Node)
        case loops.loop():
            return len(args) == 2 and _all([*args, kwargs.get("stride")], int | Node)
        case loops.break_if():
            return len(args) == 1
        case loops.loop_end():
            return _is_whole_loop(args)
        case loops.trip_start() if not (args and isinstance(args[0], loops.loop)):
            return False
        case loops.after_loop() if not (
            args
            and isinstance(args[0], loops.loop_end)
            and _is_whole_loop(args[0].args)
            and kwargs.get("position") in range(len(args[0].args[1]))
        ):
            return False
        case expressions.var_index():
            return len(args) == 2 and _all(args[1], int | Node)
        case variables.write():
            is_version = len(args) == 3 and isinstance(args[2], variables.Writable | variables.write)
            is_bound = isinstance(vars(node).get("variable"), variables.Writable)
            return (
                is_version
                and is_bound
                and _all(args[1], int | Node)
                and kwargs.get("combine", "add") in PRIMITIVES
                and kwargs.get("augmented", "add") in expressions.OPERATORS
            )
        case variables.placeholder():
            has_writes = _all(vars(node).get("writes", ()), variables.write)
            return has_writes and not args and isinstance(kwargs.get("type_modifier"), str)
        case GroupNode():
            is_known = node.op_name == type(node).__name__
            return is_known and len(args) == 2 and _all(args[0], expressions.index)
        case expressions.func_op():
            return node.op_name in expressions.OPERATORS or node.op_name in host.BUILT_IN
        case expressions.Operation():
            arity = PRIMITIVES[node.op].arity if node.op in PRIMITIVES else _OTHER_ARITIES.get(node.op)
            return len(args) == arity and (node.op != "cast" or "dtype" in kwargs)
        case Transformation():
            return type(node) is not Transformation and len(args) in (1, 2)
        case variables.variable():
            return len(args) == 1 and not nodes_in(kwargs)
        case gradient.backward():
            return len(args) > 1 and _all(args, Node)
        case gradient.gradient():
            is_bound = len(args) == 1 and isinstance(args[0], gradient.backward)
            return is_bound and kwargs.get("position") in range(len(args[0].args) - 1)
        case element_types.widened() | element_types.widened_if_real() | element_types.lowest_of():
            return len(args) == 1
        case element_types.Conversion():
            return (
                type(node) is element_types.cast_like and len(args) == 2 and isinstance(args[1], list | tuple)
            )
        case host.predicate():
            return len(args) == 3
        case Template():
            return _all(node.results, variables.write)
    return True


_OTHER_ARITIES = {"pos": 1, "cast": 1, "where": 3, "clip": 3, "check": 2}


def _is_whole_loop(args: tuple[Any, ...]) -> bool:
    match args:
        case (loops.loop() as head, list(starts), list(lasts), list(steps)) if len(starts) == len(lasts):
            are_own = _all(starts, loops.trip_start) and all(
                start.args[:1] and start.args[0] is head for start in starts
            )
            return are_own and _all(lasts, variables.write) and _all(steps, Node)
    return False


def _is_dtype(name: Any) -> bool:
    return isinstance(name, str) and name in DTYPE_NAMES


def _all(values: Any, kind: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)
