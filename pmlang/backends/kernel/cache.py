"""Naming a Program by its content."""

from __future__ import annotations

import hashlib

import numpy as np

from pmlang.ir import Checked, Const, Program
from pmlang.ir.printer import format_program
from pmlang.ir.traverse import postorder


def digest(program: Program) -> str:
    """Equal for programs that compute the same and report the same errors."""
    summary = hashlib.sha256(format_program(program).encode(errors="backslashreplace"))
    for statement in program.statements:
        details = [
            (expr.site, expr.extent) if isinstance(expr, Checked) else expr.dtype
            for expr in postorder(*statement.expressions)
            if isinstance(expr, Checked | Const)
        ]
        summary.update(ascii((statement.out, statement.label.source, details)).encode())
    for values in program.constants.values():
        summary.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return summary.hexdigest()
