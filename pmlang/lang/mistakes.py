"""Refusing the Python that looks like a formula, and would quietly mean something else."""

from __future__ import annotations

import difflib
import dis
import sys
from collections.abc import Collection, Iterable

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
# The instructions that test a value for a branch. From Python 3.13, a comparison tests its own result.
_BRANCHES = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT", *["COMPARE_OP"] * (sys.version_info >= (3, 13)))


def refuse_misspelt(taker: str, unknown: Iterable[str], unset: Collection[str]) -> None:
    """Unknown keywords are kept as attributes, unless one was evidently meant for a parameter."""
    for key in unknown if SCOPE.has_source else ():
        if meant := difflib.get_close_matches(_SYNONYMS.get(key, key), unset, n=1, cutoff=0.75):
            raise DTypeError(f"{taker} has no parameter '{key}'; did you mean '{meant[0]}'?", user_source())


def refuse_as_condition(branches_only: bool) -> None:
    """Raise if a user's code, as it builds a graph, called the `__bool__` that calls this.

    `branches_only` spares the tests that `in`, `list.index` and `filter` make.
    """
    frame = sys._getframe(2)
    if SCOPE.graphs and is_users(frame):
        if not branches_only:
            raise decision_error()
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_BRANCHES):
            raise decision_error("; to compare nodes themselves, use `is`")


def decision_error(advice: str = "") -> GraphError:
    """A node is true, so `max(x[i], 0)` and `a if x[i] > 0 else b` would drop one side unseen."""
    return GraphError(
        "a condition has no value until the graph is called, so it can't decide Python's if, and, or, not,"
        f" max or min; use pm.where (with &, | and ~ in its condition), pm.maximum or pm.minimum{advice}",
        user_source(),
    )
