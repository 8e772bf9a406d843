"""A Program as text, close to the way it would be written in the language."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pmlang.ir import expr as ir
from pmlang.ir.affine import Affine
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import OPEN
from pmlang.ir.expr import (
    Apply,
    Atom,
    Checked,
    Clamped,
    Const,
    Expr,
    Index,
    Load,
    Quotient,
    Reduce,
    Remainder,
    SizeTerm,
    Symbol,
    Tensor,
)
from pmlang.ir.primitives import PRIMITIVES, REDUCTION_NAMES
from pmlang.ir.program import Loop, Program, Statement, Step
from pmlang.ir.sizes import bracketed
from pmlang.ir.traverse import postorder


def format_program(program: Program) -> str:
    lines = [
        f"program {program.name}"
        + " with fast_math" * program.fast_math
        + " with a fallback" * program.has_fallback
    ]
    lines += [f"  {role.name.lower()} {_declaration(tensor)}" for tensor, role in program.inputs.items()]
    lines += [f"  constant {_declaration(tensor)}" for tensor in program.constants]
    lines += ["  " + format_step(step).replace("\n", "\n  ") for step in program.steps]
    lines += [f"  output {name} = {_declaration(tensor)}" for name, tensor in program.outputs.items()]
    return "\n".join(lines)


def format_step(step: Step) -> str:
    if not isinstance(step, Loop):
        return format_statement(step)
    printer = ExpressionPrinter([step.trips], ())
    head = f"loop {printer.index_name(step.counter)} < {printer.text[step.trips]}"
    lines = [head if isinstance(step.trips, Const) else f"{head}  at most {step.counter.extent}"]
    lines += printer.definitions
    lines += [
        f"carry {_declaration(current)}  from {initial.name}  then {updated.name}  to {final.name}"
        for initial, current, updated, final in step.carried
    ]
    lines += [*map(format_step, step.body), *([f"exit if {step.exit.name}"] if step.exit else [])]
    return "\n".join(lines).replace("\n", "\n  ")


def format_statement(statement: Statement) -> str:
    printer = ExpressionPrinter(statement.expressions, statement.label.index_names)
    write = statement.write
    target = ", ".join(printer.text[subscript] for subscript in write.subscripts) if write else None
    if target is None:
        target = ", ".join(map(printer.index_name, statement.axes))
    assignment = f"{write.combine}=" if write and write.combine else "="
    line = f"{statement.out.name}[{target}] {assignment} {printer.text[statement.body]}"
    if statement.axes:
        line += f"  for {printer.ranges(statement.axes)}"
    if write:
        line += "" if write.guard is TRUE else f"  if {printer.text[write.guard]}"
        line += f"  else {write.base.name if isinstance(write.base, Tensor) else write.base.value}"
    return "\n    ".join([line, *printer.definitions])


def _declaration(tensor: Tensor) -> str:
    return f"{tensor.name}: {'' if tensor.dtype == OPEN else tensor.dtype}{list(tensor.shape)}"


class ExpressionPrinter:
    """The text of every part of some expressions. A shared operation is named, and written once."""

    def __init__(self, roots: Sequence[Expr], index_names: Sequence[str]) -> None:
        self.index_names = index_names if len(set(index_names)) == len(index_names) else ()
        self.text: dict[Expr, str] = {}
        self.definitions: list[str] = []
        self.compound: set[Expr] = set()
        parts = list(postorder(*roots))
        uses = Counter(operand for expr in parts for operand in expr.operands)
        for expr in parts:
            self.text[expr] = self._spell(expr)
            if uses[expr] > 1 and isinstance(expr, Apply | Reduce):
                name = f"${len(self.definitions)}"
                self.definitions.append(f"with {name} = {self.text[expr]}")
                self.text[expr] = name
                self.compound.discard(expr)

    def index_name(self, index: Index) -> str:
        if isinstance(index, ir.Counter):
            return f"t{~index.number}"
        named = 0 <= index.number < len(self.index_names) and self.index_names[index.number]
        return named or f"i{index.number}"

    def ranges(self, indices: Sequence[Index]) -> str:
        return ", ".join(f"{self.index_name(index)} < {index.extent}" for index in indices)

    def _operand(self, expr: Expr) -> str:
        return f"({self.text[expr]})" if expr in self.compound else self.text[expr]

    def _term(self, atom: Atom, by: int) -> str:
        return f"{'-' if by < 0 else '+'} " + (
            self.text[atom] if abs(by) == 1 else f"{bracketed(abs(by))}*{self.text[atom]}"
        )

    def _spell(self, expr: Expr) -> str:
        listed = ", ".join(self.text[operand] for operand in expr.operands)
        match expr:
            case Const(value):
                return repr(value)
            case Index():
                return self.index_name(expr)
            case Quotient(dividend, divisor) | Remainder(dividend, divisor):
                symbol = "//" if isinstance(expr, Quotient) else "%"
                return f"({self._operand(dividend)} {symbol} {bracketed(divisor)})"
            case SizeTerm(size):
                return str(size)
            case Clamped(_, limit):
                return f"min({listed}, {limit})"
            case Symbol():
                return listed
            case Checked():
                return f"checked({listed})"
            case Affine(terms, offset):
                parts = [self._term(*term) for term in terms]
                parts += [f"{'-' if offset < 0 else '+'} {abs(offset)}"] if offset or not terms else []
                if len(parts) > 1 or any(by != 1 for _, by in terms):
                    self.compound.add(expr)
                text = " ".join(parts)
                return text[2:] if text[0] == "+" else "-" + text[2:]
            case Load(tensor, subscripts):
                return f"{tensor.name}[{listed}]" if subscripts else tensor.name
            case Reduce(op, over):
                return f"{REDUCTION_NAMES.get(op, op)}([{self.ranges(over)}], {listed})"
            case Apply(op, operands) if op in PRIMITIVES and (symbol := PRIMITIVES[op].symbol):
                self.compound.add(expr)
                spelled = [self._operand(operand) for operand in operands]
                return f" {symbol} ".join(spelled) if len(spelled) == 2 else symbol + spelled[0]
        assert isinstance(expr, Apply)
        return f"{expr.dtype if expr.op == 'cast' else expr.op}({listed})"
