"""Refusing the Python that looks like a formula, and would quietly mean something else."""

from __future__ import annotations

import builtins
import difflib
import dis
import numbers
import sys
from collections.abc import Collection, Iterable
from functools import lru_cache
from types import CodeType, FrameType

from pmlang.errors import DTypeError, GraphError
from pmlang.lang.scope import SCOPE, is_users, user_source

# What NumPy, PyTorch and ONNX call some of our parameters.
_SYNONYMS = {
    "dim": "axis",
    "epsilon": "eps",
    "init": "init_value",
    "initial": "init_value",
    "kernel_shape": "kernel_size",
    "learning_rate": "lr",
    "negative_slope": "alpha",
    "output_padding": "out_pad",
    "padding": "pad",
    "size": "shape",
    "step": "stride",
}


def refuse_misspelt(taker: str, unknown: Iterable[str], unset: Collection[str]) -> None:
    """Unknown keywords are kept as attributes, unless one was evidently meant for a parameter."""
    for key in unknown if SCOPE.has_source else ():
        if meant := difflib.get_close_matches(_SYNONYMS.get(key, key), unset, n=1, cutoff=0.75):
            raise DTypeError(f"{taker} has no parameter '{key}'; did you mean '{meant[0]}'?", user_source())


def instruction_of(frame: FrameType) -> str:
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


def compares_sequences(frame: FrameType) -> bool:
    """Whether a comparison that wants a truth value at once is of tuples or lists.

    From Python 3.13 the instruction of a plain `if a == b` wants one too.
    """
    return sys.version_info < (3, 13) or isinstance(_right_operand(frame), tuple | list)


def compares_with_constants(frame: FrameType) -> bool:
    """Whether a tuple is made just to be compared with numbers, as in `(n, p) == (4, 4)`."""
    left, right = _instructions_run(frame)[-3:-1]
    return (left.opname, right.opname) == ("BUILD_TUPLE", "LOAD_CONST")


def refuse_set_of_constants(frame: FrameType) -> None:
    """`i in {0, 1}` and `table.get(i)` compare only hashes, so they would miss without asking the node."""
    if not is_users(frame):
        return
    instruction, members = instruction_of(frame), None
    if instruction == "CONTAINS_OP":
        members = _set_made_in_place(frame) or _right_operand(frame)
    elif "CALL" in instruction and "get" in frame.f_code.co_names:
        callee = _callee(frame)
        members = _loaded(frame, callee[0]) if len(callee) == 2 and callee[1].argval == "get" else None
    keys = members if isinstance(members, set | frozenset | dict) else ()
    if keys and all(isinstance(key, numbers.Number) for key in keys):
        raise decision_error()


def refuse_builtin_sum(frame: FrameType) -> None:
    """Raise if a frame is calling Python's `sum`, for which `sum([i], e)` is `e + i`."""
    if "sum" not in frame.f_code.co_names or "CALL" not in instruction_of(frame) or not is_users(frame):
        return
    is_named = any(
        step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval == "sum" for step in _callee(frame)
    )
    if is_named and frame.f_globals.get("sum", builtins.sum) is builtins.sum:
        raise GraphError("Python's own sum([i], e) is e + i; write pm.sum([i], e)", user_source())


def decision_error(advice: str = "") -> GraphError:
    """Were a node true, `max(x[i], 0)` and `a if x[i] > 0 else b` would drop one side unseen."""
    return GraphError(
        "a node has no value until the graph is called, so it can't decide Python's if, and, or, not, in,"
        f" max or min; use pm.where (with &, | and ~ in its condition), pm.maximum or pm.minimum{advice}",
        user_source(),
    )
