"""One step of a fold in registers, and the joining of what a team of threads has folded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from pmlang.backends.gpu.codegen.emitter import Emitter, Point
from pmlang.backends.gpu.codegen.shader import Value, type_name
from pmlang.backends.loops.nest import IN_ORDER, OF_NUMBERS, in_any_order
from pmlang.ir import Apply, Expr, Reduce
from pmlang.ir.dtypes import BOOL, FLOAT16, FLOAT32, DType, is_float, is_half
from pmlang.ir.primitives import SEARCHES, identity

# A fold's total, or a search's extreme and its position.
State = tuple[Value, ...]
# A fold, the type of its terms, and its state.
Folding = tuple[str, DType, State]

WORD: DType = np.dtype("uint32")
_RADIX = 16  # how many threads' results one thread reads from workgroup memory
_SLOTS = 4  # how many words each thread puts there at a time


def step(emitter: Emitter, fold: str, state: State, values: Sequence[Expr], point: Point) -> State:
    """Take in one more term."""
    math, body, (total, *_) = emitter.math, values[0], state
    op, dtype = in_any_order(fold), body.dtype
    is_first = op not in SEARCHES and total.const is not None and total.const.value == identity(op, dtype)
    product = body.operands[0] if isinstance(body, Apply) and body.op == "cast" else body
    is_product = isinstance(product, Apply) and product.op in ("mul", "square")
    if is_product and op == "add" and is_float(dtype) and not is_first:
        a, b = emitter.unchecked(product.operands[0], point), emitter.unchecked(product.operands[-1], point)
        if a.const is None and b.const is None:
            if (product.dtype, dtype) == (FLOAT16, FLOAT32) and "shader-f16" in emitter.capabilities.features:
                return (math.fold("add", dtype, total, math.half_product(a, b)),)
            if product is body and not is_half(dtype):
                return (math.multiply_add(a, b, total),)
    with math.assuming_numbers(fold in OF_NUMBERS):
        term = tuple(math.wide(emitter.unchecked(value, point)) for value in values)
    return (math.first_term(term[0]),) if is_first else _join(emitter, fold, dtype, state, term)


def choose(emitter: Emitter, condition: Value | None, chosen: State, other: State) -> State:
    if condition is None:
        return chosen
    return tuple(emitter.math.wide(emitter.math.select(condition, *pair)) for pair in zip(chosen, other))


def _beats(emitter: Emitter, search: str, dtype: DType, term: Value, best: Value) -> Value:
    math, op = emitter.math, "gt" if search == "argmax" else "lt"
    if not is_float(dtype):
        return math.apply(op, dtype, term, best)
    # Nothing need be hidden here, since NaN is tested for apart.
    beats = emitter.shader.let(math.spell(op, term.register).format(term, best), "bool", (term, best))
    is_first_nan = math.apply("gt", BOOL, math.apply("isnan", dtype, term), math.apply("isnan", dtype, best))
    return math.apply("or_", BOOL, beats, is_first_nan)


def _join(emitter: Emitter, fold: str, dtype: DType, mine: State, other: State) -> State:
    math, op = emitter.math, in_any_order(fold)
    if op not in SEARCHES:
        with math.assuming_numbers(fold in OF_NUMBERS):
            return (math.wide(math.fold(op, dtype, mine[0], other[0])),)
    wins = _beats(emitter, op, dtype, other[0], mine[0])
    if fold not in IN_ORDER:
        is_earlier = emitter.shader.let(f"{other[1]} < {mine[1]}", "bool", (other[1], mine[1]))
        wins_tie = math.apply("gt", BOOL, is_earlier, _beats(emitter, op, dtype, mine[0], other[0]))
        wins = math.apply("or_", BOOL, wins, wins_tie)
    return choose(emitter, wins, other, mine)


def join_team(
    emitter: Emitter, size: int, stride: int, threads: int, started: Sequence[Folding]
) -> list[State]:
    """The results of the whole team, by shuffles as far as a subgroup reaches and then through memory."""
    foldings, end = list(started), stride * size
    if all(value.register in ("f32", "i32", "u32") for _, _, state in started for value in state):
        while stride < min(end, emitter.capabilities.subgroup):
            for number, (fold, dtype, state) in enumerate(foldings):
                other = tuple(
                    _read(emitter, value, f"subgroupShuffleXor({value}, {stride}u)") for value in state
                )
                foldings[number] = fold, dtype, _join(emitter, fold, dtype, state, other)
            stride *= 2
    count = _SLOTS // max(sum(map(_words, state)) for _, _, state in started)
    while stride < end:
        radix = min(end // stride, _RADIX)
        for first in range(0, len(started), count):
            batch = slice(first, first + count)
            foldings[batch] = _join_in_memory(emitter, radix, stride, threads, foldings[batch])
        stride *= radix
    return [state for _, _, state in foldings]


def exchange_bytes(reductions: Collection[Reduce], threads: int) -> int:
    """The most workgroup memory that `join_team` takes. Each type has arrays of its own."""
    types = {reduction.body.dtype for reduction in reductions}
    has_positions = any(reduction.op in SEARCHES for reduction in reductions)
    return 4 * _SLOTS * threads * (len(types) + has_positions)


def _words(value: Value) -> int:
    return 2 if value.register == "pair" or value.register.endswith("64") else 1


def _read(emitter: Emitter, like: Value, text: str) -> Value:
    """Another thread's counterpart of a value."""
    return emitter.shader.fresh(text, like.register)


def _join_in_memory(
    emitter: Emitter, size: int, stride: int, threads: int, foldings: Sequence[Folding]
) -> list[Folding]:
    shader, counts, arrays = emitter.shader, Counter[str](), list[list[str]]()
    for _, _, state in foldings:
        arrays.append([])
        for value in state:
            counts[value.register] += 1
            name = f"{value.register}_exchange{counts[value.register]}"
            emitter.declarations[name] = (
                f"var<workgroup> {name}: array<{type_name(value.register)}, {threads}>;"
            )
            shader.line(f"{name}[thread] = {value};")
            arrays[-1].append(name)
    shader.barrier()
    thread = emitter.variable(Value("thread", "u32"), threads)
    first = emitter.variable(emitter.word(thread - thread // stride % size * stride), threads)
    places = [emitter.word(first + lane * stride) for lane in range(size)]
    joined = []
    for (fold, dtype, state), names in zip(foldings, arrays):
        parts = [
            tuple(_read(emitter, value, f"{name}[{at}]") for value, name in zip(state, names))
            for at in places
        ]
        while len(parts) > 1:
            others = [(total._replace(origin=None), *rest) for total, *rest in parts[1::2]]  # not terms
            parts = [_join(emitter, fold, dtype, a, b) for a, b in zip(parts[::2], others)]
        joined.append((fold, dtype, parts[0]))
    shader.barrier()
    return joined
