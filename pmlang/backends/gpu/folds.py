"""One step of a reduction, and the joining of what several threads have reduced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pmlang.backends.gpu.emitter import Emitter, Point
from pmlang.backends.gpu.shader import Value, type_name
from pmlang.ir import Affine, Apply, Expr, Reduce, affine
from pmlang.ir.dtypes import BOOL, FLOAT16, FLOAT64, INT64
from pmlang.ir.primitives import SEARCHES, identity

# A fold's total, or a search's extreme and its position.
State = tuple[Value, ...]

_RADIX = 16  # how many threads' results one thread reads from workgroup memory
_SLOTS = 4  # how many words each thread puts there at a time


class Team(NamedTuple):
    """The threads of a workgroup that share a reduction: `size` of them, `stride` apart."""

    size: int
    stride: int
    threads: int  # in the workgroup
    thread: Affine

    @property
    def lane(self) -> Affine:
        return self.thread // self.stride % self.size


def start(emitter: Emitter, reduction: Reduce) -> State:
    dtype, math = reduction.body.dtype, emitter.math
    total = math.wide(math.constant(identity(SEARCHES.get(reduction.op, reduction.op), dtype), dtype))
    if reduction.op not in SEARCHES:
        return (total,)
    return total, math.constant(0, INT64)._replace(const=None, span=(0, 2**31 - 1))


def step(
    emitter: Emitter, reduction: Reduce, state: State, body: Expr, point: Point, position: Affine
) -> State:
    """Take in one more term. A thread meets its terms in order of position."""
    math, dtype = emitter.math, body.dtype
    product = body.operands[0] if isinstance(body, Apply) and body.op == "cast" else body
    is_product = isinstance(product, Apply) and product.op in ("mul", "square")
    if is_product and reduction.op == "add" and dtype.kind == "f":
        a, b = emitter.value(product.operands[0], point), emitter.value(product.operands[-1], point)
        if a.const is None and b.const is None:
            if product.dtype == FLOAT16 and dtype != FLOAT64:
                return (math.fold("add", dtype, state[0], math.half_product(a, b)),)
            if product is body:
                return (math.multiply_add(a, b, state[0]),)
    term = emitter.value(body, point)
    if reduction.op not in SEARCHES:
        return (math.wide(math.fold(reduction.op, dtype, state[0], term)),)
    return choose(
        emitter, _beats(emitter, reduction, term, state[0]), (term, emitter.integer(position)), state
    )


def give(emitter: Emitter, reduction: Reduce, point: Point, state: State) -> None:
    """Make a final state the reduction's value. A search has found the extreme too."""
    emitter.give(reduction, point, state[-1])
    if reduction.op in SEARCHES:
        emitter.give(Reduce(SEARCHES[reduction.op], reduction.over, reduction.body), point, state[0])


def choose(emitter: Emitter, condition: Value | None, chosen: State, other: State) -> State:
    if condition is None:
        return chosen
    math = emitter.math
    return math.select(condition, math.wide(chosen[0]), other[0]), *(
        math.select(condition, a, b) for a, b in zip(chosen[1:], other[1:])
    )


def _beats(emitter: Emitter, search: Reduce, term: Value, best: Value) -> Value:
    math, dtype = emitter.math, search.body.dtype
    op = "gt" if search.op == "argmax" else "lt"
    if dtype.kind != "f":
        return math.apply(op, dtype, term, best)
    # Nothing need be hidden here, since NaN is tested for apart.
    beats = emitter.shader.let(math.spell(op, term.register).format(term, best), "bool", (term, best))
    is_first_nan = math.apply("gt", BOOL, math.apply("isnan", dtype, term), math.apply("isnan", dtype, best))
    return math.apply("or_", BOOL, beats, is_first_nan)


def _join(emitter: Emitter, reduction: Reduce, own: State, other: State) -> State:
    math = emitter.math
    if reduction.op not in SEARCHES:
        return (math.fold(reduction.op, reduction.body.dtype, own[0], other[0]._replace(origin=None)),)
    wins, loses = _beats(emitter, reduction, other[0], own[0]), _beats(emitter, reduction, own[0], other[0])
    wins_tie = math.apply("gt", BOOL, math.apply("lt", INT64, other[1], own[1]), loses)
    return choose(emitter, math.apply("or_", BOOL, wins, wins_tie), other, own)


def join_team(
    emitter: Emitter, team: Team, reductions: Sequence[Reduce], states: Sequence[State]
) -> list[State]:
    """The whole team's result of each reduction, in every one of its threads. All threads must come here."""
    states, stride, end = list(states), team.stride, team.stride * team.size
    if all(value.register in ("f32", "i32", "u32") for state in states for value in state):
        while stride < min(end, emitter.capabilities.subgroup):
            for number, (reduction, state) in enumerate(zip(reductions, states)):
                other = tuple(
                    _read(emitter, each, f"subgroupShuffleXor({each}, {stride}u)") for each in state
                )
                states[number] = _join(emitter, reduction, state, other)
            stride *= 2
    while stride < end:
        radix = min(end // stride, _RADIX)
        words = max(sum(map(_words, state)) for state in states)
        for first in range(0, len(states), _SLOTS // words):
            batch = slice(first, first + _SLOTS // words)
            states[batch] = _join_in_memory(
                emitter, team._replace(size=radix, stride=stride), reductions[batch], states[batch]
            )
        stride *= radix
    return states


def exchange_bytes(reductions: Sequence[Reduce], threads: int) -> int:
    """The most workgroup memory that `join_team` takes. Each type has arrays of its own."""
    types = {each.body.dtype for each in reductions}
    has_positions = any(each.op in SEARCHES for each in reductions)
    return 4 * _SLOTS * threads * (len(types) + has_positions)


def _words(value: Value) -> int:
    return 2 if value.register == "pair" or value.register.endswith("64") else 1


def _read(emitter: Emitter, like: Value, text: str) -> Value:
    """Another thread's counterpart of a value."""
    return emitter.shader.fresh(text, like.register)._replace(span=like.span and (0, 2**31 - 1))


def _join_in_memory(
    emitter: Emitter, team: Team, reductions: Sequence[Reduce], states: Sequence[State]
) -> list[State]:
    shader = emitter.shader
    arrays: list[list[str]] = []
    counts: dict[str, int] = {}
    for state in states:
        arrays.append([])
        for value in state:
            counts[value.register] = counts.get(value.register, 0) + 1
            name = f"{value.register}_exchange{counts[value.register]}"
            emitter.workgroup_memory[name] = f"array<{type_name(value.register)}, {team.threads}>"
            shader.line(f"{name}[thread] = {value};")
            arrays[-1].append(name)
    shader.barrier()
    first = emitter.variable(emitter.word(team.thread - team.lane * team.stride), team.threads)
    places = [emitter.word(first + affine(lane * team.stride)) for lane in range(team.size)]
    joined = []
    for reduction, state, names in zip(reductions, states, arrays):
        parts = [
            tuple(_read(emitter, each, f"{name}[{at}]") for each, name in zip(state, names)) for at in places
        ]
        while len(parts) > 1:
            parts = [_join(emitter, reduction, a, b) for a, b in zip(parts[::2], parts[1::2])]
        joined.append(parts[0])
    shader.barrier()
    return joined
