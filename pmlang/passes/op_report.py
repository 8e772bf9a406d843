"""`pm.op_report`: what each layer reads, writes and computes, counted from its statements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pmlang.errors import Source, UnsupportedError
from pmlang.ir import Apply, Expr, Index, Layer, Load, Loop, Program, Reduce, Role, Statement, Tensor
from pmlang.ir.build import TRUE
from pmlang.ir.counting import count_points, data_operations, executions
from pmlang.ir.definitions import renamed
from pmlang.ir.dtypes import OPEN
from pmlang.ir.gradient import NOTE
from pmlang.ir.guards import has_data_bounds, split_guard
from pmlang.ir.primitives import PRIMITIVES
from pmlang.ir.program import walk
from pmlang.ir.traverse import has_loads, own_indices
from pmlang.lang import Node, to_program
from pmlang.lang.meaning.terms import MAX_EXTENT
from pmlang.passes.lowering import as_ordinary
from pmlang.progress import working

# Operations that are counted under another's name.
_COUNTED_AS = {"square": "*", "neg": "-", "ne": "=="} | dict.fromkeys(
    ("max", "min", "argmax", "argmin", "lt", "le", "ge"), ">"
)
_FREE = ("where", "logical_not")


@working("Counting operations")
def op_report(graph: Node, shapes: Mapping[str, Any] | None = None) -> dict[str, dict[str, int]]:
    """Counts for each layer, under names such as "L2-conv-0": the third layer, and the first of its kind.

    Counts are of elements, and an operand counts once however often it is read. A layer is an outermost
    template, or one line of formulas. `shapes` gives the sizes that the graph leaves open.
    Operations are counted within their bounds, over every trip that a loop may make.
    """
    ordinary, outputs = as_ordinary(graph)
    binding = to_program(ordinary, outputs, shapes=shapes, assumed=OPEN)
    program, around = _flattened(binding.program)
    parameters = {tensor for tensor, role in program.inputs.items() if role in (Role.WEIGHT, Role.STATE)}
    for statement in program.statements:
        if _is_view(statement) and statement.reads and parameters.issuperset(statement.reads):
            parameters.add(statement.out)
    results = set(program.outputs.values())
    report: dict[str, dict[str, int]] = {}
    seen: Counter[str] = Counter()
    for statements in _layers(program):
        op = _op_name(statements)
        counts = _traffic(statements, program, parameters, results) | _arithmetic(
            statements, program, around, binding.ragged
        )
        report[f"L{len(report)}-{op}-{seen[op]}"] = dict(sorted(counts.items()))
        seen[op] += 1
    return report


def _flattened(program: Program) -> tuple[Program, dict[Tensor, tuple[Loop, ...]]]:
    """The statements as if each Loop made one trip, and the Loops around each one's result."""
    loops = [step for step in walk(program.steps) if isinstance(step, Loop)]
    same = {carry.current: carry.initial for loop in loops for carry in loop.carried}
    same |= {carry.final: carry.updated for loop in loops for carry in loop.carried}
    for tensor in same:
        while same[tensor] in same:
            same[tensor] = same[same[tensor]]
    found = list(executions(program.steps))
    outputs = {name: same.get(tensor, tensor) for name, tensor in program.outputs.items()}
    outputs |= {
        f"{tensor.name} carried": same.get(tensor, tensor) for loop in loops for tensor in loop.trip_results
    }
    flat = replace(program, steps=tuple(renamed(statement, same) for statement, _ in found), outputs=outputs)
    return flat, {statement.out: around for statement, around in found}


def _bounded(statement: Statement, ragged: Collection[Tensor]) -> tuple[Expr, Expr]:
    """The guard that bounds give a statement, and its term under that. Padding counts, so it has none."""
    body = statement.body
    if statement.out in ragged or statement.counters:
        return split_guard(statement)[:2]
    return TRUE, body.body if isinstance(body, Reduce) else body


def _count(statement: Statement, loops: Sequence[Loop], guard: Expr, indices: Sequence[Index]) -> int:
    if has_data_bounds(guard) or any(loop.counter.extent == MAX_EXTENT for loop in loops):
        raise UnsupportedError(
            "this can't be counted, since its bounds come from data", statement.label.source
        )
    return count_points(loops, indices, guard)


def _is_backward(statement: Statement) -> bool:
    layer, name = statement.label.layer, statement.out.name
    return layer.op_name.endswith("_backward") if layer else NOTE in name


def _layers(program: Program) -> Iterator[list[Statement]]:
    """Each layer's statements, in the order in which the layers do their main work."""
    groups: dict[Layer | tuple[Source | None, bool], list[Statement]] = {}
    for statement in program.statements:
        key = statement.label.layer or (statement.label.source, _is_backward(statement))
        groups.setdefault(key, []).append(statement)
    ranks = {statement: (statement.points, position) for position, statement in enumerate(program.statements)}
    for key, statements in sorted(groups.items(), key=lambda group: max(map(ranks.__getitem__, group[1]))[1]):
        if isinstance(key, Layer) or not all(_is_view(statement) for statement in statements):
            yield statements


def _op_name(statements: Sequence[Statement]) -> str:
    layer = statements[0].label.layer
    return layer.op_name if layer else "formula_backward" if _is_backward(statements[0]) else "formula"


def _is_view(statement: Statement) -> bool:
    """Whether it only rearranges or repeats values."""
    body, write = statement.body, statement.write
    if write or isinstance(body, Reduce) or body.can_fail:
        return False
    return isinstance(body, Load) or not statement.reads


def _traffic(
    statements: Sequence[Statement], program: Program, parameters: set[Tensor], results: set[Tensor]
) -> dict[str, int]:
    if all(map(_is_view, statements)):
        return {"reads": 0, "writes": 0}
    defined = {statement.out for statement in statements}
    sources = {tensor for statement in statements for tensor in statement.reads} - defined
    leaving = [
        t
        for t in defined
        if t in results or any(reader.out not in defined for reader in program.consumers[t])
    ]
    reads, writes = (sum(tensor.size for tensor in group) for group in (sources, leaving))
    weights = sum(tensor.size for tensor in sources & parameters)
    optional = {"activation_in": reads - weights, "parameters_in": weights}
    optional["grad" if _is_backward(statements[0]) else "activation_out"] = writes
    return {"reads": reads, "writes": writes} | {key: count for key, count in optional.items() if count}


def _arithmetic(
    statements: Sequence[Statement],
    program: Program,
    around: Mapping[Tensor, Sequence[Loop]],
    ragged: Collection[Tensor],
) -> dict[str, int]:
    counts: Counter[str] = Counter()
    products = {statement.out for statement in statements if _is_private_product(statement, program)}
    fused: set[Tensor] = set()  # the products that are counted with the sum that reads them
    for statement in reversed(statements):
        body, write = statement.body, statement.write
        fold = body.op if isinstance(body, Reduce) else write.combine if write else None
        guard, term = _bounded(statement, ragged)
        count = partial(_count, statement, around[statement.out], guard)
        is_product = fold == "add" and _is_product(term)
        if fold == "add" and isinstance(term, Load) and term.tensor in products:
            counts["MAC"] += count(statement.loops)
            fused.add(term.tensor)
        elif is_product:
            counts["MAC"] += count(statement.loops)
        elif fold:
            first_terms = 0 if write else min(count(statement.axes), count(statement.loops))
            counts[_symbol(fold)] += count(statement.loops) - first_terms
        counted = term if is_product or statement.out in fused else None
        for part in data_operations(term):
            if part is not counted and part.op not in _FREE:
                counts[_symbol(part.op)] += count(own_indices(part))
    return {f"ops:{symbol}": count for symbol, count in counts.items() if count}


def _is_product(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op == "mul" and has_loads(expr)


def _is_private_product(statement: Statement, program: Program) -> bool:
    is_product = not statement.write and _is_product(statement.body)
    return is_product and len(program.consumers.get(statement.out, ())) == 1


def _symbol(op: str) -> str:
    return _COUNTED_AS.get(op) or PRIMITIVES[op].symbol or op
