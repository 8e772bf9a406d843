"""Python's `==`, `if` and `in` on nodes: which build a formula, which look for a node, and which are refused.

Such Python can look like a formula and quietly mean something else. Only the caller's bytecode tells.
"""

from __future__ import annotations

import builtins
import dis
import numbers
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

from pmlang.errors import GraphError
from pmlang.ir.primitives import ORDERINGS
from pmlang.lang.expressions import (
    HostObject,
    Operation,
    func_op,
    index,
    index_op,
    operation,
    slice_op,
    tentative,
    var_index,
)
from pmlang.lang.functions import GroupNode, NonLinear
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.scope import (
    SCOPE,
    is_inspecting,
    is_users,
    user_source,
)
from pmlang.lang.template import Template
from pmlang.lang.variables import Writable, input, parameter, write


def _instruction_of(frame: FrameType) -> str:
    """The name of the bytecode instruction that a frame is running."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def _instructions_run(frame: FrameType) -> list[dis.Instruction]:
    """Those of a frame's code, up to the one that it is running."""
    return [instruction for instruction in _instructions(frame.f_code) if instruction.offset <= frame.f_lasti]


def _loaded(frame: FrameType, load: dis.Instruction) -> object:
    """What an instruction loads, if that is a constant or a name. A sequence that it builds is `()`."""
    if "LOAD_FAST" in load.opname or load.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"):
        name = load.argval if isinstance(load.argval, str) else load.argval[-1]  # 3.13 loads two at once
        return frame.f_locals.get(name, frame.f_globals.get(name))
    is_sequence = load.opname in ("BUILD_TUPLE", "BUILD_LIST", "LIST_EXTEND")
    return () if is_sequence or (load.opname, load.argval) == ("LOAD_ATTR", "dims") else load.argval


def _right_operand(frame: FrameType) -> object:
    return _loaded(frame, _instructions_run(frame)[-2])


def _set_made_in_place(frame: FrameType) -> set[object]:
    """The numbers that a right operand such as `{4, p}`, `set(sizes)` or `table.keys()` is made from."""
    *earlier, last, _ = _instructions_run(frame)
    if not last.positions:
        return set()
    steps = [step for step in earlier if step.positions and _starts_within(step.positions, last.positions)]
    loads = [step for step in steps if "LOAD" in step.opname]
    makes_set = "CALL" in last.opname and any(step.argval in ("set", "frozenset", "keys") for step in loads)
    values = [_loaded(frame, step) for step in loads] if makes_set or last.opname == "BUILD_SET" else []
    collections = [value if isinstance(value, tuple | list | dict | range) else [value] for value in values]
    return {member for members in collections for member in members if isinstance(member, numbers.Number)}


def _starts_within(part: dis.Positions, whole: dis.Positions) -> bool:
    return (part.lineno or 0, part.col_offset or 0) >= (whole.lineno or 0, whole.col_offset or 0)


def _callee(frame: FrameType) -> list[dis.Instruction]:
    """The instructions that name what a frame is calling: they start at the call's line and column."""
    *earlier, call = (step for step in _instructions_run(frame) if step.positions)
    start = call.positions and call.positions[::2]
    return [
        step
        for step in earlier
        if "LOAD" in step.opname and (step.positions and step.positions[::2]) == start
    ]


def _compares_sequences(frame: FrameType) -> bool:
    """Whether a comparison that wants a truth value at once is of tuples or lists.

    From Python 3.13 the instruction of a plain `if a == b` wants one too.
    """
    return sys.version_info < (3, 13) or isinstance(_right_operand(frame), tuple | list)


def _compares_with_constants(frame: FrameType) -> bool:
    """Whether a tuple is made just to be compared with numbers, as in `(n, p) == (4, 4)`."""
    left, right = _instructions_run(frame)[-3:-1]
    return (left.opname, right.opname) == ("BUILD_TUPLE", "LOAD_CONST")


def refuse_set_of_constants(frame: FrameType) -> None:
    """`i in {0, 1}` and `table.get(i)` compare only hashes, so they would miss without asking the node."""
    if not is_users(frame):
        return
    instruction, members = _instruction_of(frame), None
    if instruction == "CONTAINS_OP":
        members = _set_made_in_place(frame) or _right_operand(frame)
    elif "CALL" in instruction and "get" in frame.f_code.co_names:
        callee = _callee(frame)
        members = _loaded(frame, callee[0]) if len(callee) == 2 and callee[1].argval == "get" else None
    keys = members if isinstance(members, set | frozenset | dict) else ()
    if keys and all(isinstance(key, numbers.Number) for key in keys):
        raise _decision_error()


def refuse_builtin_sum(total: Any, term: Any, frame: FrameType) -> None:
    """Raise if `total + term` comes from a frame's call of Python's `sum`, as in `sum([i], e)`."""
    if not _is_index_added(total, term):
        return
    if "sum" not in frame.f_code.co_names or "CALL" not in _instruction_of(frame) or not is_users(frame):
        return
    is_named = any(
        step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval == "sum" for step in _callee(frame)
    )
    if is_named and frame.f_globals.get("sum", builtins.sum) is builtins.sum:
        raise GraphError("Python's own sum([i], e) is e + i; write pm.sum([i], e)", user_source())


def _decision_error(advice: str = "") -> GraphError:
    """Were a node true, `max(x[i], 0)` and `a if x[i] > 0 else b` would drop one side unseen."""
    return GraphError(
        "a node has no value until the graph is called, so it can't decide Python's if, and, or, not, in,"
        f" max or min; use pm.where (with &, | and ~ in its condition), pm.maximum or pm.minimum{advice}",
        user_source(),
    )


class _Equality(slice_op):
    """`a == b`, where that compares values."""


def _is_index_added(total: Any, term: Any) -> bool:
    """Whether `total + term` could be what Python's `sum([term], total)` does, and not a sum from 0."""
    if not isinstance(term, index):
        return False
    while isinstance(total, Operation) and total.op == "add":
        total = total.args[0]
    return isinstance(total, Node) or (isinstance(total, numbers.Number) and total != 0)


def compared(op: str, node: Node, other: object, caller: FrameType) -> Node | bool:
    """`node == other` or `node != other`: a formula, unless they are no values that could be compared."""
    if is_inspecting() or not _are_comparable(op, node, other, caller):
        return (node is other) == (op == "eq")
    if op == "eq" and (_is_element(node) or _is_element(other) or isinstance(other, numbers.Number)):
        comparison = tentative(_Equality, op, node, other)
    else:
        comparison = tentative(operation, op, (node, other))
    if node is other:
        comparison._compares_itself = True
    SCOPE.last_comparison = id(comparison), id(caller), caller.f_lasti
    return comparison


def _are_comparable(op: str, node: Node, other: object, caller: FrameType) -> bool:
    if _is_graph(node) or _is_graph(other):
        return False
    if isinstance(other, Node):  # pmlang's own code looks for sizes and variables in lists
        return op == "ne" or _is_element(node) or _is_element(other) or is_users(caller)
    if isinstance(other, numbers.Number | np.ndarray | np.bool_):
        return True
    if isinstance(other, list | tuple) and node.dims and not node.domain:
        return not nodes_in(other) and is_users(caller)
    return isinstance(node, HostObject) and node.holds_any_object and is_users(caller)


def _is_graph(operand: object) -> bool:
    return isinstance(operand, Node) and (
        type(operand) is Node or isinstance(operand, Template) or not operand._holds_python
    )


def truth(node: Node, caller: FrameType) -> bool:
    """A node as Python's condition, which is refused while the user builds a graph.

    Elsewhere a node is true, and `==` and `!=` go by identity.
    """
    is_building = bool(SCOPE.graphs) and is_users(caller) and not _is_graph(node)
    op = node.op if isinstance(node, Operation | func_op) else ""
    if op in ("eq", "ne") and not isinstance(node, NonLinear):
        if is_building and not _asks_for_identity(node, caller):
            raise _decision_error("; to compare nodes themselves, use `is`")
        return node._compares_itself == (op == "eq")
    if op in ORDERINGS and any(map(_is_element, node.args)):
        raise _decision_error()
    if is_building:
        raise _decision_error("" if op or _is_element(node) else "; for an optional node, test `is None`")
    return True


def _asks_for_identity(comparison: Node, caller: FrameType) -> bool:
    """Whether the truth of `==` or `!=` is wanted to find a node or to compare shapes, and not for values."""
    a, b = comparison.args
    if b is None or (comparison._compares_itself and not _is_datum(a)):
        return True
    if SCOPE.last_comparison != (id(comparison), id(caller), caller.f_lasti):
        return False  # the comparison was written out, and not made by a list or a tuple
    instruction = _instruction_of(caller)
    if instruction == "COMPARE_OP" and not _compares_sequences(caller):
        return False
    if isinstance(b, Node):
        if instruction == "CONTAINS_OP" and _is_setting(a) and _is_setting(b):
            return False
        return "CALL" in instruction or not (_is_sought_by_value(a, b) or _is_sought_by_value(b, a))
    if instruction == "CONTAINS_OP" or "CALL" in instruction:  # as in `[0, 1].count(i)`
        return False
    return instruction != "COMPARE_OP" or not (
        _is_datum(a) or _is_element(a) or _compares_with_constants(caller)
    )


def _is_setting(node: Node) -> bool:
    """Whether it is a parameter, or scalar arithmetic such as `n - 1`."""
    is_arithmetic = isinstance(node, func_op) and node.is_operator
    return (is_arithmetic or isinstance(node, parameter)) and not node.dims


def _is_sought_by_value(node: Node, other: Node) -> bool:
    """Whether `node in [other]` reads as a test of values, as `x[i] in (p, q)` and `i in (n - 1, n)` do."""
    if isinstance(other, index):
        return isinstance(node, index_op) or (isinstance(node, func_op) and node.is_operator)
    return _is_datum(node) and _is_element(node) and (_is_element(other) or not other.dims)


def _is_datum(operand: Any) -> bool:
    """Whether it evidently comes from arrays, unlike an index or a setting such as a size."""
    if isinstance(operand, input | Writable | write):
        return True
    return _is_element(operand) and not isinstance(operand, index | index_op)


def _is_element(operand: Any) -> bool:
    is_indexed = isinstance(operand, Node) and bool(operand.domain)
    return is_indexed or isinstance(operand, var_index | GroupNode)
