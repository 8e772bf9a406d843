"""Program and Scalars: the forms that passes transform and back ends read."""

from pmlang.ir.affine import Affine, affine, box, ravel, unravel
from pmlang.ir.expr import (
    Apply,
    Checked,
    Const,
    Counter,
    Expr,
    Index,
    Load,
    Quotient,
    Reduce,
    Remainder,
    Site,
    Tensor,
)
from pmlang.ir.program import Carry, Label, Layer, Loop, Program, Role, Statement, Write

__all__ = [
    "Affine",
    "Apply",
    "Carry",
    "Checked",
    "Const",
    "Counter",
    "Expr",
    "Index",
    "Label",
    "Layer",
    "Load",
    "Loop",
    "Program",
    "Quotient",
    "Reduce",
    "Remainder",
    "Role",
    "Site",
    "Statement",
    "Tensor",
    "Write",
    "affine",
    "box",
    "ravel",
    "unravel",
]
