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
_BRANCHES = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")


def refuse_misspelt(taker: str, unknown: Iterable[str], unset: Collection[str]) -> None:
    """Unknown keywords are kept as attributes, unless one was evidently meant for a parameter."""
    for key in unknown if SCOPE.has_source else ():
        if meant := difflib.get_close_matches(_SYNONYMS.get(key, key), unset, n=1, cutoff=0.75):
            raise DTypeError(f"{taker} has no parameter '{key}'; did you mean '{meant[0]}'?", user_source())


def is_formula_test(may_be_a_search: bool = False) -> bool:
    """Whether the `__bool__` that asks was called by a user's code, as it builds a graph.

    `in` and `list.index` test equalities too. With `may_be_a_search`, only a branch on the result counts.
    """
    frame = sys._getframe(2)
    if not SCOPE.graphs or not is_users(frame):
        return False
    return not may_be_a_search or dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_BRANCHES)


def decision_error() -> GraphError:
    """A node is true, so `max(x[i], 0)` and `a if x[i] > 0 else b` would drop one side unseen."""
    return GraphError(
        "a comparison has no value until the graph is called, so it can't decide Python's if, and, or, not,"
        " max or min; use pm.where, &, |, ~, pm.maximum or pm.minimum",
        user_source(),
    )
