"""The plain passes, in one sweep: they are always worth running, and take time linear in the program."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from pmlang.ir import Const, Expr, Load, Program, Statement, Tensor, box, build
from pmlang.ir.checks import drop_proved_checks, with_needed_checks
from pmlang.ir.definitions import by_stretches
from pmlang.ir.dtypes import Array
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import is_elementwise, value_at
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import loads, rewrite
from pmlang.passes.simplify.exact_identities import exact_identity
from pmlang.passes.simplify.invert_writes import invert_writes
from pmlang.reference import run_statements

# Larger work on constants is left for `precompute`, which can run it on a device.
_MAX_FOLDED_POINTS = 1 << 16


@by_stretches
def simplify(program: Program) -> Program:
    """Merge copies and identical statements, fold constants, apply exact identities and invert writes.

    The result takes the same inputs, and has outputs of the same names.
    """
    program = with_needed_checks(program)
    if any(statement.write for statement in program.statements):
        program = invert_writes(program)
    sweep = _Sweep(program)
    for statement in program.statements:
        sweep.add(statement)
    outputs = {name: sweep.aliases.get(tensor, tensor) for name, tensor in program.outputs.items()}
    statements = tuple(sweep.kept.values())
    return without_dead_code(replace(program, steps=statements, outputs=outputs, constants=sweep.constants))


def without_dead_code(program: Program) -> Program:
    """Pruned, but with every input, so that it takes the same feeds."""
    return replace(program.pruned(), inputs=program.inputs)


class _Sweep:
    def __init__(self, program: Program) -> None:
        self.constants = dict(program.constants)
        self._in_loop = program.in_loop  # there a read must stay ahead of the write that replaces its array
        self.aliases: dict[Tensor, Tensor] = {}
        self.kept: dict[Tensor, Statement] = {}
        self._fallible: set[Tensor] = set()  # those that depend on a checked subscript
        self._computed: dict[Hashable, Tensor] = {}

    def add(self, statement: Statement) -> None:
        statement = statement.map(lambda expr: drop_proved_checks(rewrite(expr, self._rule)))
        out, write = statement.out, statement.write
        if write and isinstance(write.base, Tensor):
            statement = replace(statement, write=replace(write, base=self._base(write.base)))
        elif not write and isinstance(statement.body, Load) and not self._in_loop:
            statement = self._through_view(statement, statement.body)
        body = statement.body
        key = (out.shape, statement.axes, body, statement.write)
        if not write and isinstance(body, Load) and _is_copy(body, out):
            self.aliases[out] = body.tensor
        elif key in self._computed:
            self.aliases[out] = self._computed[key]
        else:
            self._computed[key] = out
            if self._is_foldable(statement):
                self.constants[out] = self._folded(statement)
            else:
                self.kept[out] = statement
                if any(expr.can_fail for expr in statement.expressions) or self._fallible & {
                    *statement.reads
                }:
                    self._fallible.add(out)

    def _may_fail(self, expr: Expr) -> bool:
        return expr.can_fail or any(load.tensor in self._fallible for load in loads(expr))

    def _folded(self, statement: Statement) -> Array:
        sources = {tensor: self.constants[tensor] for tensor in statement.reads}
        return run_statements(Program("", {}, (statement,), {"value": statement.out}, sources), {})["value"]

    def _base(self, tensor: Tensor) -> Tensor | Const:
        tensor = self.aliases.get(tensor, tensor)
        producer = self.kept.get(tensor)
        return (
            producer.body if producer and not producer.write and isinstance(producer.body, Const) else tensor
        )

    def _rule(self, expr: Expr) -> Expr | None:
        if not isinstance(expr, Load):
            return exact_identity(expr, self._peek, self._may_fail)
        load = Load(self.aliases[expr.tensor], expr.subscripts) if expr.tensor in self.aliases else expr
        if load.can_fail:
            return load
        if load.tensor in self.constants and not load.indices and is_in_range(load):
            element = self.constants[load.tensor][tuple(subscript.offset for subscript in load.subscripts)]
            return Const(element.item(), load.dtype)
        producer = self.kept.get(load.tensor)
        if producer and not producer.write and isinstance(body := producer.body, Const | Load):
            is_kept = body.indices or body.can_fail or (self._in_loop and isinstance(body, Load))
            return load if is_kept else body  # one number, broadcast
        return load

    def _peek(self, expr: Expr) -> Expr:
        if isinstance(expr, Load) and not expr.can_fail:
            producer = self.kept.get(expr.tensor)
            if producer and is_elementwise(producer) and not producer.body.can_fail:
                return value_at(producer, expr)
        return expr

    def _through_view(self, statement: Statement, load: Load) -> Statement:
        """A view of a view reads the first one's source, if that needs no division."""
        source = self._peek(load)
        if source is not load and isinstance(source, Load) and all(s.is_linear for s in source.subscripts):
            return replace(statement, body=source)
        return statement

    def _is_foldable(self, statement: Statement) -> bool:
        reads = statement.reads
        return (
            bool(reads)
            and not statement.counters
            and all(tensor in self.constants for tensor in reads)
            and statement.points <= _MAX_FOLDED_POINTS
            and hint(statement.out.size) <= sum(hint(tensor.size) for tensor in reads)
            and not any(expr.can_fail for expr in statement.expressions)
        )


def _is_copy(load: Load, out: Tensor) -> bool:
    return load.tensor.shape == out.shape and load is build.load(load.tensor, box(out.shape))
