"""A layer: a box of loops, with the operands that it reads and the result that it folds."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from pmlang.backends.kernel.form import is_arithmetic
from pmlang.backends.mapper.hardware import ACTIVATIONS, RESULTS, WEIGHTS
from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Quotient,
    Reduce,
    Remainder,
    Statement,
    Tensor,
    Write,
    affine,
    build,
)
from pmlang.ir.affine import points
from pmlang.ir.counting import count_points
from pmlang.ir.padding import unpadded
from pmlang.ir.primitives import SEARCHES, identity
from pmlang.ir.program import counters_in
from pmlang.ir.traverse import has_loads, in_order, loads, postorder, rewrite, substitute, substitution

MAX_LOOPS, MAX_OPERANDS = 12, 12  # of a layer; the host takes a statement that has more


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

    @property
    def loops(self) -> tuple[int, ...]:
        return self.plain + tuple(loop for window in self.windows for loop in window.loops)


@dataclass(frozen=True, eq=False)
class Layer:
    """target = the `fold` of `body` over the loops that the target lacks: `statement`, or a piece of it."""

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

    @property
    def kept(self) -> list[Index]:
        return [index for index in self.indices if index in self.target.indices]

    @property
    def identity(self) -> Const:
        """What a result starts from."""
        return build.constant(identity(self.fold, self.target.dtype) if self.fold else 0, self.target.dtype)

    @cached_property
    def mask(self) -> Expr:
        """A test of indices, outside which a product has no terms."""
        return _unmasked(self.body)[1]

    def reindexed(self, index: Index, position: Affine, loops: Sequence[Index]) -> Layer:
        """With other loops in place of one. If that leaves only zeros, nothing is left to fold."""
        moved = substitution({index: position})
        body, target = moved(self.body), moved(self.target)
        indices = [*dict.fromkeys(new for old in self.indices for new in (loops if old is index else [old]))]
        if self.fold == "add" and body is build.constant(0, body.dtype):
            indices = [loop for loop in indices if loop in target.indices]
        roles = {moved(load): operand.role for load, operand in zip(self.accesses, self.operands)}
        return _layer(self.statement, indices, target, body, self.fold, roles)

    @cached_property
    def operations(self) -> list[str]:
        """What each point computes from data, before it is folded."""
        return [part.op for part in postorder(self.body) if isinstance(part, Apply) and costs_work(part)]

    @property
    def is_product(self) -> bool:
        """A sum of products, or an outer product."""
        if set(self.operations) != {"mul"} or not multiplies_data(self.body):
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
        given = dict(enumerate(self.statement.label.index_names))
        written = [given.get(index.number) for index in self.indices]
        aliases = [(self.loop_names, alias) for alias in _ALIASES.get(name, ())]
        for names, wanted in [(self.loop_names, name), (written, name), *aliases]:
            if wanted in names:
                return names.index(wanted)
        return None


_ALIASES = {"D": ("B", "OX"), "OX": ("B",), "H": ("G",)}
LOOP_NAMES = ("B", "D", "G", "H", "K", "C", "OX", "OY", "OZ", "FX", "FY", "FZ")


def titles(statement: Statement) -> tuple[str, str]:
    """The name of a statement's layer, and of its operator."""
    if layer := statement.label.layer:
        return layer.name, layer.op_name
    return (statement.label.name or statement.out.name).replace("\0", "."), "formula"


def shown(tensor: Tensor) -> str:
    return tensor.name.replace("\0", ".")


def costs_work(expr: Apply) -> bool:
    return is_arithmetic(expr) or (expr.op == "where" and has_loads(expr.operands[0]))


def _unmasked(expr: Expr) -> tuple[Expr, Expr]:
    """What lies under its conversions and its paddings with 0, and the test outside which it is 0."""
    term, paddings = unpadded(expr, any_cast=True)
    zeros = list(itertools.takewhile(lambda padding: padding.fill.value == 0, paddings))
    mask = build.all_of([test if outcome else build.negate(test) for test, outcome, _ in zeros])
    return term if zeros == paddings else expr, mask


def multiplies_data(expr: Expr) -> bool:
    term, _ = _unmasked(expr)
    return isinstance(term, Apply) and term.op == "mul" and all(map(has_loads, term.operands))


def as_layer(statement: Statement, weights: Collection[Tensor], is_in_place: bool) -> Layer | None:
    """None for what only the host can do: a gather, a scatter or a search."""
    body, fold, write = statement.body, None, statement.write
    if isinstance(body, Reduce):
        fold, body = body.op, body.body
    if body.can_fail:
        body = rewrite(body, partial(_without_check, _unmasked(body)[1]))
    if body.can_fail or fold in SEARCHES or not statement.points:
        return None
    if write and (fold or not is_in_place or not _is_slice(write, statement.axes)):
        return None
    indices = list(statement.loops)
    target: Expr = build.load(statement.out, write.subscripts if write else statement.axes)
    number = len(indices)
    while division := _division(body):  # a loop over groups, and one within each, show what is reused
        index, divisor = division
        parts = [Index(number, index.extent // divisor), Index(number + 1, divisor)]
        indices[indices.index(index) : indices.index(index) + 1], number = parts, number + 2
        value = {index: affine(parts[0]) * divisor + affine(parts[1])}
        body, target = substitute(body, value), substitute(target, value)
    reads = loads(body)
    if sum(index.extent > 1 for index in indices) > MAX_LOOPS or len(reads) > MAX_OPERANDS:
        return None
    if not all(load.tensor.size for load in reads):
        return None
    roles = [WEIGHTS if load.tensor in weights else ACTIVATIONS for load in reads]
    if len(reads) == 2 and roles[0] == roles[1] and (fold or multiplies_data(body)):
        slides = _operand(roles[1], reads[1], indices).windows
        roles = [WEIGHTS, ACTIVATIONS] if slides else [ACTIVATIONS, WEIGHTS]
    return _layer(statement, indices, target, body, fold, dict(zip(reads, roles)))


def _layer(
    statement: Statement,
    indices: list[Index],
    target: Expr,
    body: Expr,
    fold: str | None,
    roles: Mapping[Expr, str],
) -> Layer:
    assert isinstance(target, Load)
    indices, reads = [index for index in indices if index.extent > 1] or [Index(0, 1)], loads(body)
    inputs = (_operand(roles[load], load, indices) for load in reads)
    result = Operand(RESULTS, _operand(RESULTS, target, indices).loops, ())
    return Layer(statement, tuple(indices), target, body, fold, (*reads, target), (*inputs, result))


def _without_check(mask: Expr, expr: Expr) -> Affine | None:
    """A checked subscript as a plain one, if no point within a mask takes it out of range."""
    if not isinstance(expr, Checked) or (at := build.as_affine(expr.value)) is None or at.can_fail:
        return None
    indices = in_order(at.indices | mask.indices)
    inside = build.all_of([mask, build.within(at, expr.extent)])
    if inside is build.FALSE:
        return None
    return at if count_points((), indices, inside) == count_points((), indices, mask) else None


def _is_slice(write: Write, axes: Sequence[Index]) -> bool:
    """Whether each of its axes runs along a subscript of its own."""
    moving = [at.indices.intersection(axes) for at in write.subscripts if at.is_linear and not at.can_fail]
    is_plain = write.guard is build.TRUE and not write.combine and len(moving) == len(write.subscripts)
    used = [index for indices in moving for index in indices]
    return is_plain and all(len(indices) <= 1 for indices in moving) and points(set(used)) == points(axes)


def _division(body: Expr) -> tuple[Index, int] | None:
    for part in postorder(*loads(body)):
        if isinstance(part, Quotient | Remainder) and len(part.dividend.terms) == 1:
            ((index, by),) = part.dividend.terms
            is_plain = not counters_in(part) and by == 1 and part.dividend.offset == 0
            if is_plain and isinstance(index, Index) and index.extent % part.divisor == 0:
                return (index, part.divisor) if index.extent > part.divisor else None
    return None


def _operand(role: str, load: Load, indices: list[Index]) -> Operand:
    uses = Counter(index for at in load.subscripts for index in at.indices)
    windows = []
    for axis, at in enumerate(load.subscripts):
        moving = [loop for loop, index in enumerate(indices) if index in at.indices]
        if at.is_linear and len(moving) == 2 and all(uses[indices[loop]] == 1 for loop in moving):
            first, second = moving
            strides = abs(at.coefficient(indices[first])), abs(at.coefficient(indices[second]))
            common = math.gcd(*strides)
            if indices[second].extent * common > strides[0] and indices[first].extent * common > strides[1]:
                windows.append(Window(axis, (first, second), strides, load.tensor.shape[axis]))
    windowed = {loop for window in windows for loop in window.loops}
    plain = tuple(loop for loop, index in enumerate(indices) if index in uses and loop not in windowed)
    return Operand(role, plain, tuple(windows))
