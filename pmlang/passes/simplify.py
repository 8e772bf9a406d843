"""The plain passes, in one sweep: they are always worth running, and take time linear in the program."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from pmlang.ir import Apply, Const, Expr, Load, Program, Reduce, Statement, Tensor, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.checks import drop_proved_checks, with_needed_checks
from pmlang.ir.definitions import Definitions, by_stretches
from pmlang.ir.dense_write import dense_body
from pmlang.ir.dtypes import BOOL, Array, float_limits, is_float, kind_of
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import is_elementwise, value_at
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import loads, rewrite, substitute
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
        if load.tensor in self.constants and not (load.indices or load.scope) and is_in_range(load):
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
            and not (statement.counters or statement.scope)
            and all(tensor in self.constants for tensor in reads)
            and statement.points <= _MAX_FOLDED_POINTS
            and statement.out.size <= sum(tensor.size for tensor in reads)
            and not any(expr.can_fail for expr in statement.expressions)
        )


def _is_copy(load: Load, out: Tensor) -> bool:
    return load.tensor.shape == out.shape and load is build.load(load.tensor, box(out.shape))


# The expression that an operand stands for, which may be in another statement.
Peek = Callable[[Expr], Expr]

_IDEMPOTENT = ("abs", "floor", "ceil", "round", "sign")
_COMMUTATIVE = ("add", "mul", "max", "min", "or_", "xor")


def exact_identity(expr: Expr, peek: Peek, may_fail: Callable[[Expr], bool]) -> Expr | None:
    """An operand that `may_fail` a range check is never dropped."""
    match expr:
        case Reduce(op, over, body) if op in SEARCHES and may_fail(expr):
            first = build.constant(0, expr.dtype)  # a lone term is still read, for its subscripts' sake
            return build.where(build.cast(body, BOOL), first, first) if points(over) == 1 else None
        case Reduce():
            return _without_single_points(expr)
        case Apply("mul", (Const(0), x) | (x, Const(0))) if may_fail(x):
            return None
        case Apply("where", (condition, chosen, other)):
            return chosen if chosen is other and not may_fail(condition) else None
        case Apply(op, (operand,)):
            return _unary(expr, op, operand, peek)
        case Apply(op, (a, Const() as b)) if kind_of(expr.dtype) in "iuf":
            return _with_constant(op, a, b, peek)
        case Apply(op, (Const() as a, b)) if op in _COMMUTATIVE and kind_of(expr.dtype) in "iuf":
            return _with_constant(op, b, a, peek)
        case Apply("max" | "min", (a, b)) if a is b:
            return a
    return None


def _without_single_points(reduction: Reduce) -> Expr | None:
    kept = [index for index in reduction.over if index.extent != 1]
    if not kept and reduction.op in SEARCHES:
        return build.constant(0, reduction.dtype)
    if not kept:
        return reduction.body
    if len(kept) == len(reduction.over):
        return None
    over = box([index.extent for index in kept], reduction.over[0].number)
    return build.reduce(reduction.op, over, substitute(reduction.body, dict(zip(kept, map(affine, over)))))


def _unary(expr: Expr, op: str, operand: Expr, peek: Peek) -> Expr | None:
    if op in ("floor", "ceil", "round") and operand.dtype.kind in "biu":
        return operand
    if op not in ("neg", "invert", "cast", *_IDEMPOTENT):
        return None
    match peek(operand):
        case Apply("cast", (source,)) if op == "cast" and source.dtype == expr.dtype:
            # NumPy calls int64 to float64 safe, though it rounds.
            widens = operand.dtype.itemsize > source.dtype.itemsize
            return source if widens and np.can_cast(source.dtype, operand.dtype) else None
        case Apply(inner, (source,)) if inner == op != "cast":
            return operand if op in _IDEMPOTENT else source
    return None


def _with_constant(op: str, x: Expr, constant: Const, peek: Peek) -> Expr | None:
    is_integer = not is_float(x.dtype)
    match op, constant.value:
        case "mul" | "truediv" | "pow", 1:
            return x
        case "floordiv" | "truncdiv", 1 if is_integer:
            return x
        case "add" | "sub", 0 if is_integer or (math.copysign(1, constant.value) < 0) == (op == "add"):
            return x
        case "or_" | "xor" | "lshift" | "rshift", 0:
            return x
        case "mul", 0 if is_integer:
            return constant
        case "pow", 2:
            return build.apply("square", x)
        case "truediv", divisor if abs(math.frexp(divisor)[0]) == 0.5:
            inverse = build.constant(1 / divisor, x.dtype)
            is_normal = float_limits(x.dtype).tiny <= abs(inverse.value) < math.inf
            return build.apply("mul", x, inverse) if is_normal else None
        case "max" | "min", _:
            inner = peek(x)
            return x if isinstance(inner, Apply) and inner.op == op and constant in inner.operands else None
    return None


_LARGE = 1 << 17  # bytes, below which a copy is as quick as noting what changed
_FEW = 16  # elements of an array for each that is written


def few_writes(array: Tensor) -> int:
    """How many elements may be written, for that to cost less than copying the array."""
    return hint(array.size) // _FEW if hint(array.size) * array.dtype.itemsize >= _LARGE else 0


def small_updates(program: Program) -> dict[Tensor, list[Statement]]:
    """The outputs that are large inputs with a little written, each with those writes, the last first."""
    found = {}
    for result in program.outputs.values():
        chain, last = [], result
        while (
            (writer := program.producers.get(last)) and writer.write and isinstance(writer.write.base, Tensor)
        ):
            chain.append(writer)
            last = writer.write.base
        if last in program.inputs and 0 < sum(hint(points(write.axes)) for write in chain) <= few_writes(
            result
        ):
            found[result] = chain
    return found


def invert_writes(program: Program) -> Program:
    """y[2*i + 1] = x[i] -> y[j] = where(j % 2 == 1, x[j // 2], base[j]); y[i + k] += ... -> a sum over k.

    A Write stays if a subscript is loaded, if it collides without combining, or if gathering would
    take many times the work. In a Loop, or on a little of a large input, it stays too, to be made in place,
    unless it has no points.
    """
    definitions = Definitions.rewriting(program)
    small = [statement for chain in small_updates(program).values() for statement in chain]
    for statement in program.statements:
        definitions.serve(statement)
        out, write = statement.out, statement.write
        body = None
        if write and not ((program.in_loop or statement in small) and statement.points):
            body = dense_body(out.shape, statement.axes, statement.body, write, definitions)
        if body is not None:
            label = replace(statement.label, index_names=())
            statement = Statement(out, box(out.shape), build.as_value(body), None, label)
        definitions.add(statement)
    return program.with_statements(definitions)
