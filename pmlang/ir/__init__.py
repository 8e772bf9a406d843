"""Program and Scalars: the forms that passes transform and back ends read."""

from pmlang.ir.affine import Affine, affine, box, ravel, unravel
from pmlang.ir.expr import Apply, Checked, Const, Expr, Index, Load, Quotient, Reduce, Remainder, Site, Tensor
from pmlang.ir.program import Label, Layer, Program, Role, Statement, Write

__all__ = [
    "Affine",
    "Apply",
    "Checked",
    "Const",
    "Expr",
    "Index",
    "Label",
    "Layer",
    "Load",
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
