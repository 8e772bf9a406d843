"""A model as layers: boxes of loops, each with the operands that it reads and the result that it folds."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from pmlang.backends.kernel.form import is_arithmetic
from pmlang.backends.kernel.masks import with_masked_sums
from pmlang.backends.mapper.hardware import ACTIVATIONS, RESULTS, WEIGHTS, Bits
from pmlang.errors import UnsupportedError
from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Program,
    Quotient,
    Reduce,
    Remainder,
    Role,
    Statement,
    Tensor,
    Write,
    affine,
    build,
)
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.checks import with_needed_checks
from pmlang.ir.counting import count_points, executions
from pmlang.ir.definitions import map_stretches
from pmlang.ir.dtypes import is_float
from pmlang.ir.guards import facts
from pmlang.ir.inline import inline, saves_work
from pmlang.ir.primitives import SEARCHES, identity
from pmlang.ir.program import Loop, counters_in, walk
from pmlang.ir.traverse import has_loads, in_order, loads, postorder, rewrite, substitute, substitution
from pmlang.lang import Node
from pmlang.lang.binding import to_program
from pmlang.lang.meaning.terms import MAX_EXTENT
from pmlang.lang.structure import uncollected
from pmlang.passes.lowering import as_ordinary
from pmlang.passes.precompute import split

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


def _costs_work(expr: Apply) -> bool:
    return is_arithmetic(expr) or (expr.op == "where" and has_loads(expr.operands[0]))


def _is_view(expr: Expr) -> bool:
    """Whether it only picks, pads or converts an element."""
    works = any(isinstance(part, Apply) and _costs_work(part) for part in postorder(expr))
    return not works and len(loads(expr)) <= 1 and not expr.can_fail


def _unmasked(expr: Expr) -> tuple[Expr, Expr]:
    """What lies under its conversions and its tests of indices, and the test outside which it is 0."""
    tests = []
    while True:
        match expr:
            case Apply("cast", (expr,)):
                pass
            case Apply("where", (test, inner, Const(0)) | (test, Const(0), inner)) if not has_loads(test):
                tests.append(test if inner is expr.operands[1] else build.negate(test))
                expr = inner
            case _:
                return expr, build.all_of(tests)


def _is_product(expr: Expr) -> bool:
    term, _ = _unmasked(expr)
    return isinstance(term, Apply) and term.op == "mul" and all(map(has_loads, term.operands))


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
        is_outer = _is_product(producer.body) and all(
            source.size < producer.out.size for source in producer.reads
        )
        is_kept = is_outer and not isinstance(reader.body, Reduce) and not _is_view(reader.body)
        return not is_kept and saves_work(producer, reader, load, uses)

    program = map_stretches(program, with_masked_sums)
    for policy in (is_view, is_term, is_gain):
        program = inline(program, policy)
    return program


def only_renames(statement: Statement) -> bool:
    """Whether it gives a tensor another name or shape, which costs nothing since layouts aren't modelled."""
    body = statement.body
    if not isinstance(body, Load) or body.can_fail or statement.write or statement.counters:
        return False
    return body.tensor.size == statement.out.size == points(body.indices)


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
    if len(reads) == 2 and roles[0] == roles[1] and (fold or _is_product(body)):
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


_MAX_PHASES = 64  # of a layer, each of which takes a search
_STRIPS = (2, 4, 8)  # a triangle in eight strips has an eighth more points than it needs
_SHALLOW = 8  # a bound that cuts no deeper than this into a box is padding


def coverings(layer: Layer) -> Iterator[list[Layer]]:
    """Ever tighter ways to compute a layer, as pieces that between them write each result once."""
    if not layer.is_product:
        yield [layer]
        return
    pieces = [layer]
    for _ in _strided_tests(layer):
        phases = [phase for piece in pieces for phase in _phases(piece)]
        pieces = phases if len(phases) <= _MAX_PHASES else pieces
    yield [part for piece in pieces for part in _trimmed(piece)]
    deep = [margin for margin in _margins(layer) if margin.low < -_SHALLOW and len(margin.terms) > 1]
    rows = [index for index in layer.kept if any(index in margin.indices for margin in deep)]
    if rows and pieces == [layer]:
        values = range((row := max(rows, key=lambda index: index.extent)).extent)
        for size in (ceil_div(row.extent, count) for count in _STRIPS):
            strips = (_part(layer, row, values[start : start + size]) for start in values[::size])
            yield [part for strip in strips for part in _trimmed(strip)]


def _margins(layer: Layer) -> list[Affine]:
    return [margin for margin in facts([(layer.mask, True)]) if margin.is_linear]


def _part(layer: Layer, index: Index, values: range, shift: Index | None = None) -> Layer:
    """With a loop over some of its values, to which another loop may be added."""
    shorter = Index(index.number, len(values))
    position = affine(shorter) * values.step + values.start + affine(shift or 0)
    return layer.reindexed(index, position, [shorter, *filter(None, [shift])])


def _trimmed(layer: Layer) -> list[Layer]:
    """With each loop over only what the mask's bounds allow. The results beyond them are pieces of zeros."""
    zeros = []
    for index in layer.indices:
        first, last = 0, index.extent - 1
        for margin in _margins(layer):
            if by := margin.coefficient(index):
                most = (margin - affine(index) * by).high
                first, last = (max(first, -(most // by)), last) if by > 0 else (first, min(last, most // -by))
        if index in layer.indices and 0 < last + 1 - first < index.extent:
            outside = filter(None, [range(first), range(last + 1, index.extent)] * (index in layer.kept))
            zeros += [_part(layer, index, values) for values in outside]
            layer = _part(layer, index, range(first, last + 1))
    return [layer, *zeros]


def _strided_tests(layer: Layer) -> list[Remainder]:
    """Those of one of the result's loops, and perhaps of one that is summed over."""
    return [
        test
        for test in postorder(layer.mask)
        if isinstance(test, Remainder) and test.dividend.is_linear and test.divisor <= _MAX_PHASES
        if len(test.indices.intersection(layer.kept)) == 1 and len(test.indices) <= 2
    ]


def _phases(layer: Layer) -> list[Layer]:
    """Where (y - k) % s must be 0, each y % s has taps k of its own, as in a transposed convolution.

    Neighbouring phases whose taps are neighbours too stay one piece, so that they share their inputs.
    """
    if not (tests := _strided_tests(layer)) or len(layer.indices) == MAX_LOOPS:
        return [layer]
    stride, used = tests[0].divisor, [index for index in layer.indices if index in tests[0].indices]
    place, *taps = sorted(used, key=lambda index: index not in layer.kept)
    tap = taps[0] if taps else None

    def piece(phase: int, first_tap: int | None, shift: Index | None = None) -> Layer:
        part = _part(layer, place, range(phase, place.extent, stride), shift)
        if tap is None or first_tap is None or tap not in part.indices:
            return part
        return _part(part, tap, range(first_tap, tap.extent, stride), shift)

    def form(phase: int) -> tuple[Hashable, int | None]:
        """What phases that stay together have in common, and how far their first taps are ahead of them."""
        count, starts = len(range(phase, place.extent, stride)), range(tap.extent if tap else 0)
        live = [start for start in starts[:stride] if piece(phase, start).is_product]
        if len(live) == 1:
            return (count, len(starts[live[0] :: stride])), live[0] - phase
        return ((count, "zeros"), -phase) if tap and not live else (phase, None)

    pieces, number = [], max(index.number for index in layer.indices) + 1
    for (_, lead), run in itertools.groupby(range(min(stride, place.extent)), form):
        first, *others = run
        pieces.append(piece(first, None if lead is None else first + lead, Index(number, 1 + len(others))))
    return pieces


class Workload:
    """The part of mapping that doesn't depend on the design, so that a sweep can share it."""

    @uncollected()
    def __init__(
        self, graph: Node, shapes: Mapping[str, Any] | None = None, examples: Mapping[Any, Any] | None = None
    ) -> None:
        self.graph, outputs = as_ordinary(graph)
        self.binding = to_program(self.graph, outputs, examples, shapes)
        program = with_needed_checks(self.binding.program)
        self.ahead, program = split(program, _with_role(program, Role.WEIGHT))
        self.program = fused(program)
        self.weights = {*_with_role(program, Role.WEIGHT), *program.constants}
        self.has_reals = any(is_float(tensor.dtype) for tensor in program.inputs)
        self.loops = dict(executions(self.program.steps))  # those around each statement
        for loop in (step for step in walk(self.program.steps) if isinstance(step, Loop)):
            if loop.counter.extent >= MAX_EXTENT:
                message = "this loop's bounds come from data, so it has no cost: limit them with pm.minimum"
                raise UnsupportedError(message, loop.label.source)
        self.trips = {loops: count_points(loops) for loops in set(self.loops.values())}
        self.layers = {
            statement: as_layer(statement, self.weights, self.is_in_place(statement))
            for statement, loops in self.loops.items()
            if statement.out.size and self.trips[loops] and not only_renames(statement)
        }
        self.coverings = {layer: list(coverings(layer)) for layer in self.layers.values() if layer}

    def width(self, tensor: Tensor, bits: Bits) -> int:
        """Positions and the like keep their own width."""
        if tensor.dtype.kind in "iu" and tensor.dtype.itemsize == 8 and self.has_reals:
            return 64
        return bits.weights if tensor in self.weights else bits.activations

    def is_in_place(self, statement: Statement) -> bool:
        """Whether it updates a state, or an array of a loop, and so moves only what it writes."""
        base = statement.write and statement.write.base
        return isinstance(base, Tensor) and (
            bool(self.loops[statement]) or self.program.inputs.get(base) is Role.STATE
        )


def _with_role(program: Program, role: Role) -> list[Tensor]:
    return [tensor for tensor, given in program.inputs.items() if given is role]
