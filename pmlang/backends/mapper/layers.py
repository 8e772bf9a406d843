"""A Program as layers: boxes of loops, each with the operands that it reads and the result that it folds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pmlang.backends.kernel.form import is_arithmetic
from pmlang.backends.mapper.hardware import ACTIVATIONS, RESULTS, WEIGHTS
from pmlang.ir import (
    Apply,
    Const,
    Expr,
    Index,
    Load,
    Program,
    Quotient,
    Reduce,
    Remainder,
    Statement,
    Tensor,
    affine,
    build,
)
from pmlang.ir.affine import points
from pmlang.ir.inline import inline, saves_work
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.traverse import has_loads, loads, postorder, substitute

MAX_LOOPS, MAX_OPERANDS = 12, 12  # of a layer; the host takes a statement that has more
_VAST = 8  # an operand that is this many times its sources is computed where it is used, and never stored


class Window(NamedTuple):
    """An axis whose subscript adds two loops, as a convolution's does, so that iterations share elements."""

    axis: int
    loops: tuple[int, int]
    strides: tuple[int, int]
    size: int


class Operand(NamedTuple):
    """How a load, or the result, depends on the loops. These are numbered by their place in the layer."""

    role: str  # I1, I2 or O
    plain: tuple[int, ...]  # the loops in which each iteration has elements of its own
    windows: tuple[Window, ...]
    size: int

    @property
    def loops(self) -> tuple[int, ...]:
        return self.plain + tuple(loop for window in self.windows for loop in window.loops)


@dataclass(frozen=True, eq=False)
class Layer:
    """target = the `fold` of `body` over the loops that the target lacks, which is what `statement` means."""

    statement: Statement
    indices: tuple[Index, ...]
    target: Load
    body: Expr
    fold: str | None
    accesses: tuple[Load, ...]  # the loads, then the target
    operands: tuple[Operand, ...]  # one for each access

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(index.extent for index in self.indices)

    @cached_property
    def operations(self) -> list[str]:
        """What each point computes from data, before it is folded."""
        return [part.op for part in postorder(self.body) if isinstance(part, Apply) and _costs_work(part)]

    @property
    def is_product(self) -> bool:
        """A sum of products, or an outer product."""
        if set(self.operations) != {"mul"} or not _is_product(self.body):
            return False
        reuses = [len(operand.loops) < len(self.indices) for operand in self.operands[:-1]]
        return self.fold == "add" if self.fold else reuses == [True, True]

    @cached_property
    def loop_names(self) -> tuple[str, ...]:
        """ZigZag's names, by how the operands depend on each loop. A repeated name gains a number."""
        *inputs, result = self.operands
        weights = {loop for operand in inputs if operand.role == WEIGHTS for loop in operand.loops}
        data = next((pair for pair in zip(inputs, self.accesses) if pair[0].role == ACTIVATIONS), None)
        axes = data[1].subscripts if data else ()
        place = {
            loop: max((axis for axis, at in enumerate(axes) if index in at.indices), default=-1)
            for loop, index in enumerate(self.indices)
        }
        names: dict[int, str] = {}
        for window, letter in zip(reversed(data[0].windows if data else ()), "XYZ"):
            names |= {loop: ("O" if loop in result.loops else "F") + letter for loop in window.loops}
        rows = [loop for loop in result.loops if loop not in weights and loop not in names]
        if not names and len(rows) > 1:
            names |= zip(sorted(rows, key=place.__getitem__, reverse=True), ("OX", "OY"))
        for loop in place.keys() - names.keys():
            is_shared = loop in weights and place[loop] >= 0
            names[loop] = (
                "C" if loop not in result.loops else "B" if loop in rows else "G" if is_shared else "K"
            )
        seen = Counter[str]()
        for loop in sorted(place, key=lambda loop: -self.extents[loop]):
            seen[name := names[loop]] += 1
            names[loop] += str(seen[name]) if seen[name] > 1 else ""
        return tuple(names[loop] for loop in place)

    def loop_named(self, name: str) -> int | None:
        """By ZigZag's name or the formula's own. The rows of a matrix product answer to B, D and OX."""
        own = dict(enumerate(self.statement.label.index_names))
        written = [own.get(index.number) for index in self.indices]
        aliases = [(self.loop_names, alias) for alias in _ALIASES.get(name, ())]
        for names, wanted in [(self.loop_names, name), (written, name), *aliases]:
            if wanted in names:
                return names.index(wanted)
        return None


_ALIASES = {"D": ("B", "OX"), "OX": ("B",), "H": ("G",)}
LOOP_NAMES = ("B", "D", "G", "H", "K", "C", "OX", "OY", "OZ", "FX", "FY", "FZ")


def _costs_work(expr: Apply) -> bool:
    return is_arithmetic(expr) or (expr.op == "where" and has_loads(expr.operands[0]))


def _is_view(expr: Expr) -> bool:
    """Whether it only picks, pads or converts an element."""
    works = any(isinstance(part, Apply) and _costs_work(part) for part in postorder(expr))
    return not works and len(loads(expr)) <= 1 and not expr.can_fail


def _is_product(expr: Expr) -> bool:
    """It may be converted, or masked by a test of indices."""
    match expr:
        case Apply("cast", (inner,)):
            return _is_product(inner)
        case Apply("where", (test, inner, Const(0)) | (test, Const(0), inner)) if not has_loads(test):
            return _is_product(inner)
    return isinstance(expr, Apply) and expr.op == "mul" and all(map(has_loads, expr.operands))


def fused(program: Program) -> Program:
    """Views join their readers, and elementwise work joins what follows, unless that spoils a product."""

    def is_view(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        return _is_view(producer.body)

    def is_term(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        is_sum = isinstance(reader.body, Reduce) and _is_view(reader.body.body)
        return is_sum and _is_product(producer.body) and saves_work(producer, reader, load, uses)

    def is_gain(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        if len(producer.loads) + len(reader.loads) > MAX_OPERANDS:
            return False
        if isinstance(reader.body, Reduce) and reader.body.op == "add" and _is_product(reader.body.body):
            return producer.out.size > _VAST * sum(tensor.size for tensor in producer.reads)
        is_outer = _is_product(producer.body) and all(own.size < producer.out.size for own in producer.reads)
        is_kept = is_outer and not isinstance(reader.body, Reduce) and not _is_view(reader.body)
        return not is_kept and saves_work(producer, reader, load, uses)

    for policy in (is_view, is_term, is_gain):
        program = inline(program, policy)
    return program


def only_renames(statement: Statement) -> bool:
    """Whether it gives a tensor another name or shape, which costs nothing since layouts aren't modelled."""
    body = statement.body
    is_plain = isinstance(body, Load) and not statement.write and not body.can_fail
    return is_plain and statement.reads[0].size == statement.out.size == points(body.indices)


def as_layer(statement: Statement, weights: Collection[Tensor]) -> Layer | None:
    """None for what only the host can do: a gather, a scatter or a search."""
    body, fold = statement.body, None
    if isinstance(body, Reduce):
        fold, body = body.op, body.body
    if statement.write or body.can_fail or fold in SEARCHES or not statement.points:
        return None
    indices = [index for index in statement.loops if index.extent > 1] or [Index(0, 1)]
    target: Expr = build.load(statement.out, statement.axes)
    number = len(statement.loops)
    while division := _division(body):  # a loop over groups, and one within each, show what is reused
        index, divisor = division
        parts = [Index(number, index.extent // divisor), Index(number + 1, divisor)]
        indices[indices.index(index) : indices.index(index) + 1], number = parts, number + 2
        value = {index: affine(parts[0]) * divisor + affine(parts[1])}
        body, target = substitute(body, value), substitute(target, value)
    assert isinstance(target, Load)
    reads = loads(body)
    if len(indices) > MAX_LOOPS or len(reads) > MAX_OPERANDS or not all(load.tensor.size for load in reads):
        return None
    inputs = [_operand(WEIGHTS if load.tensor in weights else ACTIVATIONS, load, indices) for load in reads]
    result = Operand(RESULTS, _operand(RESULTS, target, indices).loops, (), statement.out.size)
    if len(inputs) == 2 and inputs[0].role == inputs[1].role and (fold or _is_product(body)):
        roles = (WEIGHTS, ACTIVATIONS) if inputs[1].windows else (ACTIVATIONS, WEIGHTS)
        inputs = [operand._replace(role=role) for operand, role in zip(inputs, roles)]
    return Layer(statement, tuple(indices), target, body, fold, (*reads, target), (*inputs, result))


def _division(body: Expr) -> tuple[Index, int] | None:
    for part in postorder(*loads(body)):
        if isinstance(part, Quotient | Remainder) and len(part.dividend.terms) == 1:
            ((index, by),) = part.dividend.terms
            is_plain = isinstance(index, Index) and by == 1 and part.dividend.offset == 0
            if is_plain and isinstance(index, Index) and index.extent % part.divisor == 0:
                return (index, part.divisor) if index.extent > part.divisor else None
    return None


def _operand(role: str, load: Load, indices: list[Index]) -> Operand:
    uses = Counter(index for at in load.subscripts for index in at.indices)
    windows = []
    for axis, at in enumerate(load.subscripts):
        if at.is_linear and len(at.terms) == 2 and all(uses[index] == 1 for index in at.indices):
            first, second = sorted(indices.index(index) for index in at.indices)
            strides = abs(at.coefficient(indices[first])), abs(at.coefficient(indices[second]))
            common = math.gcd(*strides)
            if indices[second].extent * common > strides[0] and indices[first].extent * common > strides[1]:
                windows.append(Window(axis, (first, second), strides, load.tensor.shape[axis]))
    windowed = {loop for window in windows for loop in window.loops}
    plain = tuple(loop for loop, index in enumerate(indices) if index in uses and loop not in windowed)
    return Operand(role, plain, tuple(windows), load.tensor.size)
