"""Checking that operands' axes agree."""

from __future__ import annotations

from collections.abc import Sequence

from pmlang import lang as pm
from pmlang.errors import UnsupportedError
from pmlang.lang.node import Size
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.ops.defining import Operand, require_rank


def axis_sizes(*layouts: tuple[Operand, str]) -> Sequence[Size]:
    """The size of each axis, in order of appearance. A layout such as "rows columns" names an operand's."""
    sizes: dict[str, tuple[Size, str]] = {}
    for operand, layout in layouts:
        axes = layout.split()
        for axis, size in zip(axes, require_rank(operand, len(axes), len(axes), f"({', '.join(axes)})")):
            known, witness = sizes.get(axis, (size, operand.name))
            sizes[axis] = (
                same_size(known, size, f"the {axis} of '{witness}' and of '{operand.name}'"),
                witness,
            )
    return [size for size, _ in sizes.values()]


def unrolled(size: Size, what: str) -> int:
    """A size that decides how many statements there are."""
    if isinstance(size, pm.Node):
        raise UnsupportedError(
            f"{what} must be a number when the graph is built, not a parameter", user_source()
        )
    return size
