"""Splitting off what can be computed before the data arrives."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain

from pmlang.ir import Apply, Const, Expr, Load, Loop, Program, Role, Statement, Tensor, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import FLOAT64
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import is_elementwise, value_at
from pmlang.ir.primitives import PRIMITIVES, Typing
from pmlang.ir.program import Step, counters_in
from pmlang.ir.sizes import heuristic, hint
from pmlang.ir.traverse import has_loads, in_order, loads, postorder, rewrite, substitute

# A stored result may be this many times larger than its sources.
MAX_GROWTH = 4
# The elements of a table that is worth storing however small its sources, if it is hard to compute.
_MAX_TABLE = 1 << 22
# Weights with more elements are widened in registers, if these operations do it, and no more than so many.
CACHED_WEIGHTS = 1 << 14
_WIDENING = frozenset({"cast", "add", "sub", "mul", "and_", "lshift", "rshift"})
_MOST_WIDENING = 12


def split(program: Program, known: Collection[Tensor]) -> tuple[Program, Program]:
    """(ahead, rest): `ahead` reads only `known` inputs and constants, and `rest` takes its outputs by name.

    In `rest` they are weights if they come from weights and constants alone, and otherwise data.
    Each program has only the inputs that it reads, and `ahead` may have no outputs.
    """
    program = _with_narrowing_apart(program, known)
    stored = _worth_storing(program, static_tensors(program, known))
    rest = program.with_statements(step for step in program.steps if step.results[0] not in stored).pruned()
    reads = [tensor for step in rest.steps for tensor in step.reads]
    handed = [tensor for tensor in dict.fromkeys([*reads, *rest.outputs.values()]) if tensor in stored]
    fixed = static_tensors(program, [tensor for tensor in known if program.inputs.get(tensor) is Role.WEIGHT])
    roles = {tensor: Role.WEIGHT if tensor in fixed else Role.DATA for tensor in handed}
    results = {tensor.name: tensor for tensor in handed}
    ahead = replace(program, name=f"{program.name}.ahead", outputs=results)
    return ahead.pruned(), replace(rest, inputs={**rest.inputs, **roles})


def static_tensors(program: Program, known: Iterable[Tensor]) -> set[Tensor]:
    """The tensors that depend only on `known` inputs and constants, through no Loop."""
    static = {*known, *program.constants}
    for statement in _outside_loops(program):
        if static.issuperset(statement.reads) and not (program.scope and statement.scope):
            static.add(statement.out)
    return static


def _outside_loops(program: Program) -> list[Statement]:
    return [step for step in program.steps if isinstance(step, Statement)]


def from_weights(program: Program) -> set[Tensor]:
    """The tensors that depend only on weights and constants."""
    return static_tensors(program, (tensor for tensor, role in program.inputs.items() if role is Role.WEIGHT))


@heuristic
def narrow_parts(value: Expr) -> list[Expr]:
    """What to store of a value that is made of weights: itself, unless it cheaply widens smaller parts."""
    if (
        not isinstance(value, Apply)
        or value.op not in _WIDENING
        or hint(points(value.indices)) <= CACHED_WEIGHTS
    ):
        return [value]
    parts = dict.fromkeys(part for own in value.operands if has_loads(own) for part in narrow_parts(own))
    return list(parts) if parts and 4 * sum(map(_bytes_of, parts)) <= 3 * _bytes_of(value) else [value]


def _bytes_of(part: Expr) -> int:
    count = points(part.indices)
    return (min(count, part.tensor.size) if isinstance(part, Load) else count) * part.dtype.itemsize


def _is_centred(value: Expr) -> bool:
    """Whether it is bytes in a wider type, perhaps less a zero point, as an integer product takes them."""
    match value:
        case Apply("cast", (Load() as source,)) if not source.can_fail:
            return source.dtype.name in ("int8", "uint8")
        case Apply("add" | "sub", (Apply("cast") as steps, zero)) if _is_centred(steps):
            return isinstance(zero, Const) or _is_centred(zero)
    return False


def with_narrow_weights(program: Program) -> Program:
    """Whatever reads a cast or dequantised weight computes it in place, so that `split` won't store it."""
    static = from_weights(program)
    widened: dict[Tensor, Statement] = {}

    def expand(expr: Expr) -> Expr | None:
        if not isinstance(expr, Load) or expr.tensor not in widened:
            return None
        return value_at(widened[expr.tensor], expr)

    def expanded(step: Step) -> Step:
        if isinstance(step, Loop):
            return replace(step, body=tuple(map(expanded, step.body)))
        return step if widened.keys().isdisjoint(step.reads) else step.map(partial(rewrite, rule=expand))

    for statement in filter(is_elementwise, _outside_loops(program)):
        own = statement.map(partial(rewrite, rule=expand)) if widened else statement
        if _is_centred(own.body) and points(own.body.indices) == own.out.size:
            widened[own.out] = own
        elif statement.out in static and statement.out.size > CACHED_WEIGHTS:
            body, parts = own.body, narrow_parts(own.body)
            is_cheap = sum(isinstance(part, Apply) for part in postorder(body)) <= _MOST_WIDENING
            is_plain = is_cheap and not body.can_fail and points(body.indices) == own.out.size
            # A view counts too, since it may pick bytes for a later statement to take apart.
            is_narrow = parts != [body] and any(part.dtype.itemsize < body.dtype.itemsize for part in parts)
            if is_plain and (is_narrow or isinstance(body, Load)):
                widened[own.out] = own
    if all(isinstance(statement.body, Load) for statement in widened.values()):
        return program
    steps = (step if step.results[0] in static else expanded(step) for step in program.steps)
    return program.with_statements(steps).pruned()


def _is_hard(expr: Expr) -> bool:
    """Whether it is a slow function, or leaves the 64-bit floats that a device may lack."""
    if not isinstance(expr, Apply):
        return False
    is_slow = expr.op in PRIMITIVES and PRIMITIVES[expr.op].typing is Typing.REAL and expr.op != "truediv"
    return is_slow or (expr.dtype != FLOAT64 and expr.operands[0].dtype == FLOAT64)


def _worth_storing(program: Program, static: set[Tensor]) -> set[Tensor]:
    stored: set[Tensor] = set()
    hard: set[Tensor] = set()  # those that would be hard to recompute from the stored ones
    sources: dict[Tensor, int] = {}  # how many stored elements each one that isn't stored is made from
    for statement in (step for step in _outside_loops(program) if step.out in static):
        out, body = statement.out, statement.body
        available = sum(sources.get(tensor, tensor.size) for tensor in statement.reads)
        is_hard = (
            not is_elementwise(statement)
            or not hard.isdisjoint(statement.reads)
            or any(map(_is_hard, postorder(body)))
        )
        is_view = not isinstance(body, Apply) and not body.can_fail and not is_hard
        if not is_view and (out.size <= MAX_GROWTH * available or (is_hard and out.size <= _MAX_TABLE)):
            stored.add(out)
        else:
            sources[out] = min(available, out.size)
            hard.update([out] if is_hard else [])
    return stored


def _with_narrowing_apart(program: Program, known: Collection[Tensor]) -> Program:
    """Give a statement of its own to each known value that is narrowed inside a larger expression."""
    static, definitions = static_tensors(program, known), Definitions.rewriting(program)
    made: dict[Expr, Expr] = {}

    def set_apart(statement: Statement, expr: Expr) -> Expr | None:
        if not isinstance(expr, Apply) or expr.dtype.itemsize >= 8 or expr.op == "where":
            return None
        source = expr.operands[0]
        is_number = isinstance(source, Load) and program.inputs.get(source.tensor) is Role.SCALAR
        if not is_number and source.dtype != FLOAT64:
            return None
        indices = in_order(expr.indices)
        if counters_in(expr) or expr.scope:
            return None
        shape = tuple(index.extent for index in indices)
        if math.prod(shape) > _MAX_TABLE or (expr is statement.body and shape == statement.out.shape):
            return None
        if not all(load.tensor in static and is_in_range(load) for load in loads(expr)):
            return None
        if expr not in made:
            body = substitute(expr, dict(zip(indices, map(affine, box(shape)))))
            table = definitions.tabulate(shape, body, f".{expr.dtype}")
            static.add(table)
            made[expr] = build.load(table, indices)
        return made[expr]

    def with_tables_before(step: Step) -> list[Step]:
        definitions.statements.clear()
        changed = narrowed(step)
        return [*definitions, changed]

    def narrowed(step: Step) -> Step:
        if isinstance(step, Loop):
            return replace(step, body=tuple(map(narrowed, step.body)))
        definitions.serve(step)
        return step.map(partial(rewrite, rule=partial(set_apart, step)))

    return program.with_statements(chain.from_iterable(map(with_tables_before, program.steps)))
