"""Deciding which values are stored, which are computed where they are read, and which kernels share a pass.

Statements are visited last to first, so that every use of a value is known when it is decided.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from pmlang.backends.kernel.contraction import reuses_both_ways
from pmlang.backends.kernel.form import (
    Kernel,
    Store,
    flat,
    flat_load,
    flat_position,
    is_arithmetic,
    is_small,
    stride,
)
from pmlang.backends.kernel.indices import divided_index
from pmlang.backends.kernel.writes import without_hazards
from pmlang.ir import Apply, Expr, Index, Load, Program, Reduce, Statement, Tensor, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.dtypes import BOOL, is_float
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import MAX_DEPTH, inline
from pmlang.ir.sizes import heuristic
from pmlang.ir.traverse import loads, postorder, replace_parts, rewrite, substitute

_MAX_KERNEL_SIZE = 600  # expressions
_BLOCK_REUSE = 4  # a value used by this few points is shared in registers
_MAX_PROLOGUE = 8  # operations that are worth repeating for each tile that loads them
_DISPATCH_WORTH = 1 << 13  # below this many elements, another dispatch costs more than recomputing
_ROW_FITS = 1 << 13  # one team can take a row this long even if it is the only row
_LONGEST_ROW = 1 << 17
_SLACK = 1.25  # counts of elements within this factor are about the same
_VAST = 1 << 26  # elements that are better computed twice than stored
REGISTER_ROW = 32  # the longest inner reduction whose operand stays in one thread's registers
_MAX_PARTS = 400
_CANDIDATES = 3  # of the kernels that touched a tensor, the last few


def fuse(program: Program, colliding: Collection[Tensor], max_buffers: int) -> list[Kernel]:
    """The kernels of a program that `lower_writes` has prepared, in order."""
    max_reads = max_buffers - 2
    program = inline(program, partial(_is_plain_gain, max_reads))
    fusion = _Fusion(program, max_reads)
    for statement in reversed(program.statements):
        fusion.place(statement)
    return [own for draft in reversed(fusion.drafts) if draft.root.points for own in draft.kernels(colliding)]


def _is_view(statement: Statement) -> bool:
    """Whether it only picks, pads or converts elements, or computes with indices alone."""
    if statement.write or isinstance(statement.body, Reduce):
        return False
    for expr in postorder(statement.body):
        is_choice = isinstance(expr, Apply) and expr.op == "where"
        is_quantising = (
            isinstance(expr, Apply) and expr.dtype.itemsize == 1 and is_float(expr.operands[0].dtype)
        )
        if (
            is_arithmetic(expr)
            or (is_quantising and expr.dtype != BOOL)
            or (is_choice and loads(expr.operands[0]))
        ):
            return False
    return True


@heuristic
def _is_plain_gain(max_reads: int, producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
    """The inlining that needs no thought. It shows a reduction's operands, so that its kind can be told."""
    is_base = reader.write and reader.write.base is load.tensor
    if is_base or len(producer.reads) + len(reader.reads) > max_reads or _is_gathered_often(producer, load):
        return False
    if _is_view(producer):
        return uses == 1 or len(producer.loads) <= 1
    visits = points(load.indices)
    if producer.out.size > 16 * max(sum(tensor.size for tensor in producer.reads), _DISPATCH_WORTH):
        uses = 1  # it will never be stored
    is_read_once = uses == 1 and visits <= producer.out.size and visits == reader.points
    return is_read_once and not _is_view(reader)


def _is_gathered_often(producer: Statement, load: Load) -> bool:
    """A gather that reuses rows is fastest from one stored array, so nothing but a reshape joins it."""
    is_plain = isinstance(producer.body, Load) and not producer.body.can_fail
    return load.can_fail and not is_plain and points(load.indices) > _BLOCK_REUSE * producer.out.size


class _Use(NamedTuple):
    """Where a load stands in a kernel."""

    depth: int
    loops: frozenset[Index]  # of the innermost long reduction around it, its own and its free indices
    nesting: int  # how many long reductions it is inside


@dataclass(eq=False)
class _Draft:
    """A kernel in the making: a statement, and the values that stand for some of its loads."""

    root: Statement
    values: dict[Expr, Expr] = field(default_factory=dict)
    pending: dict[Tensor, dict[Load, _Use]] = field(default_factory=dict)
    reductions: list[Reduce] = field(default_factory=list)  # the long ones that depend only on the axes
    is_tiled: bool = False
    has_passes: bool = False  # whether one of those reductions needs another's result
    size: int = 0

    @property
    def axes(self) -> frozenset[Index]:
        return frozenset(index for index in self.root.axes if index.extent != 1)

    def reuses(self, tensor: Tensor) -> bool:
        """Whether a long reduction has the tensor as an operand that many points share."""
        return any(
            not load.indices <= self.axes and points(use.loops - load.indices) > _BLOCK_REUSE
            for load, use in self.pending[tensor].items()
        )

    def kernels(self, colliding: Collection[Tensor]) -> list[Kernel]:
        root, write = self.root, self.root.write
        if write is None:
            store = Store(build.load(root.out, root.axes), root.body)
        else:
            assert isinstance(write.base, Tensor)
            target, collides = Load(root.out, write.subscripts), root.out in colliding
            store = Store(target, root.body, write.guard, write.combine, collides, flat(write.base))
        store = store.map(partial(replace_parts, values=self.values, again=True))
        base = write.base if write and isinstance(write.base, Tensor) else None
        steps = without_hazards(store, root.axes, base) if base else [(root.axes, store)]
        kernels = [Kernel(axes, (own,), root.label) for axes, own in steps]
        return [kernel.map(partial(rewrite, rule=flat_load)) for kernel in kernels]


class _Fusion:
    def __init__(self, program: Program, max_reads: int) -> None:
        self.max_reads = max_reads
        self.drafts: list[_Draft] = []
        self.readers: dict[Tensor, dict[_Draft, None]] = {}
        bases = [statement.write.base for statement in program.statements if statement.write]
        self.stored = {*program.outputs.values(), *bases}
        self.footprints: dict[Tensor, int] = {}  # how many stored elements a value is made from
        self.follows_reduction: set[Tensor] = set()  # those that can be stored as a reduction's epilogue
        self.replaces_reduction: set[Tensor] = set()  # of those, the ones that are then its only use
        for statement in program.statements:
            self._survey(statement, program)

    def _sources(self, statement: Statement) -> int:
        return sum(self.footprints.get(tensor, tensor.size) for tensor in statement.reads)

    @heuristic
    def _survey(self, statement: Statement, program: Program) -> None:
        out = statement.out
        if statement.write:
            return
        if isinstance(statement.body, Reduce):
            self.follows_reduction.add(out)
            self.replaces_reduction.add(out)
        for load in statement.loads:
            if load.tensor in self.follows_reduction and not load.can_fail:
                if points(load.indices) <= load.tensor.size:
                    self.follows_reduction.add(out)
                is_only_use = load.tensor.size == out.size and len(program.consumers[load.tensor]) == 1
                if is_only_use and load.tensor in self.replaces_reduction:
                    self.replaces_reduction.add(out)
        if not _is_long(statement.body):
            self.footprints[out] = min(out.size, self._sources(statement))

    @heuristic
    def place(self, statement: Statement) -> None:
        readers = list(self.readers.pop(statement.out, ()))
        if statement.out not in self.stored and not readers:
            return
        values = None if statement.out in self.stored else self._values_for(statement, readers)
        if values is None:
            self._start(statement)
            return
        for draft, own in zip(readers, values):
            for load, use in draft.pending.pop(statement.out).items():
                draft.values[load] = own[load]
                self._note(draft, own[load], use)

    def _start(self, statement: Statement) -> None:
        draft = _Draft(statement)
        self.drafts.append(draft)
        for expr in statement.expressions:
            self._note(draft, expr, _Use(0, frozenset(), 0))

    def _note(self, draft: _Draft, expr: Expr, use: _Use) -> None:
        """Record the loads of an expression that has joined a kernel."""
        use = use._replace(depth=use.depth + expr.depth)
        if isinstance(expr, Reduce) and _is_long(expr):
            is_outer = expr.indices <= draft.axes
            if is_outer:
                draft.reductions.append(expr)
                draft.has_passes |= use.nesting > 0 or expr.indices != draft.axes
            draft.is_tiled |= reuses_both_ways(expr) and (is_outer or points(expr.over) > REGISTER_ROW)
            use = _Use(use.depth, expr.indices.union(expr.over), 1 if is_outer else use.nesting + 1)
        for part in postorder(expr):
            draft.size += 1
            if isinstance(part, Load):
                uses = draft.pending.setdefault(part.tensor, {})
                before = uses.get(part, use)
                wider = max(use, before, key=lambda use: (points(use.loops), use.nesting))
                uses[part] = wider._replace(depth=max(use.depth, before.depth))
                self.readers.setdefault(part.tensor, {})[draft] = None

    def _values_for(self, producer: Statement, readers: list[_Draft]) -> list[dict[Load, Expr]] | None:
        """For each kernel that reads a value, what would stand for each load; None if it is to be stored."""
        if producer.write or not producer.points:
            return None
        if not all(self._has_room(reader, producer) for reader in readers):
            return None
        if _is_long(producer.body):
            fits = partial(self._takes_reduction, producer=producer, is_shared=len(readers) > 1)
            if len(readers) > 2 or not all(map(fits, readers)):
                return None
        elif not self._is_worth_recomputing(producer, readers):
            return None
        return [
            {load: _value_at(producer, load, reader) for load in reader.pending[producer.out]}
            for reader in readers
        ]

    def _has_room(self, draft: _Draft, producer: Statement) -> bool:
        uses, body = draft.pending[producer.out], producer.body
        if len(draft.pending.keys() | set(producer.reads)) - 1 > self.max_reads:
            return False
        if max(use.depth for use in uses.values()) + body.depth > MAX_DEPTH:
            return False
        if draft.size + len(uses) * len(postorder(body)) > _MAX_KERNEL_SIZE:
            return False
        if isinstance(body, Reduce):  # it will be evaluated whatever guards stand around it
            return all(is_in_range(load) and not load.can_fail for load in uses)
        # A gather from a broadcast value would lose its range check.
        return all(
            axis in body.indices
            for load in uses
            for axis, at in zip(producer.axes, load.subscripts)
            if at.can_fail
        )

    def _is_worth_recomputing(self, producer: Statement, readers: list[_Draft]) -> bool:
        out, body = producer.out, producer.body
        if any(_is_gathered_often(producer, load) for reader in readers for load in reader.pending[out]):
            return False
        if _is_view(producer) or out.size > 4 * max(self._sources(producer), _DISPATCH_WORTH // 2):
            return True
        is_cheap = _is_cheap(body)
        saves_no_bytes = out in self.replaces_reduction or self._sources(producer) > _SLACK * out.size
        if len(readers) > 1 and (saves_no_bytes or not is_cheap):
            return False
        may_be_operand = is_cheap and out not in self.follows_reduction
        return all(
            (may_be_operand or not reader.reuses(out)) and self._has_few_visits(producer, reader)
            for reader in readers
        )

    def _has_few_visits(self, producer: Statement, draft: _Draft) -> bool:
        """Whether a kernel would compute each element about once, or little all told."""
        out = producer.out
        visits = [points(load.indices) for load in draft.pending[out]]
        is_row_pass = draft.has_passes and len(visits) <= 4 and max(visits) <= out.size
        work = sum(visits) * _terms(producer.body)
        is_slight = work <= _DISPATCH_WORTH and out not in self.replaces_reduction
        return sum(visits) <= _SLACK * out.size or is_row_pass or is_slight

    def _takes_reduction(self, draft: _Draft, producer: Statement, is_shared: bool) -> bool:
        reduction, uses = producer.body, draft.pending[producer.out]
        assert isinstance(reduction, Reduce)
        load, use = next(iter(uses.items()))
        if len(uses) > 1 or points(load.indices) > producer.out.size or draft.is_tiled:
            return False
        if not load.indices <= draft.axes:
            return self._nests(draft, producer, load, use)
        if is_shared or (draft.reductions and draft.reductions[0].indices != load.indices):
            return False
        is_epilogue = load.indices == draft.axes and use.nesting == 0
        if reuses_both_ways(reduction):
            is_regular = all(
                isinstance(atom, Index) or divided_index(atom)
                for at in load.subscripts
                for atom, _ in at.terms
            )
            return is_epilogue and is_regular and not draft.reductions
        if is_epilogue and not draft.has_passes:
            return True
        is_vast = self._sources(producer) > max(_VAST, 8 * draft.root.out.size)
        if is_vast and not self.follows_reduction.isdisjoint(producer.reads):
            return False  # each pass has a kernel of its own, and recomputes what it reduces
        lengths = [points(fold.over) for fold in (reduction, *draft.reductions)]
        return _suits_teams(producer, points(load.indices), max(*lengths, points(draft.axes - load.indices)))

    def _nests(self, draft: _Draft, producer: Statement, load: Load, use: _Use) -> bool:
        """Whether a long reduction belongs inside another: only if it is larger than its operands."""
        assert isinstance(producer.body, Reduce)
        terms = points(producer.body.over)
        if use.nesting != 1 or points(use.loops - load.indices) > _BLOCK_REUSE or terms > _ROW_FITS:
            return False
        if terms > REGISTER_ROW and (draft.has_passes or not reuses_both_ways(producer.body)):
            return False
        return producer.out.size > max(self._sources(producer), _DISPATCH_WORTH)


def _is_long(expr: Expr) -> bool:
    return isinstance(expr, Reduce) and not is_small(expr)


def _terms(body: Expr) -> int:
    return points(body.over) if isinstance(body, Reduce) else 1


def _is_cheap(body: Expr) -> bool:
    arithmetic = list(filter(is_arithmetic, postorder(body)))
    operations = _terms(body) * (len(arithmetic) + 1) - 1
    return operations <= _MAX_PROLOGUE and not any(operation.can_fail for operation in arithmetic)


def _suits_teams(producer: Statement, rows: int, length: int) -> bool:
    """Whether there are rows enough to fill a device when each is left to a single team of threads."""
    assert isinstance(producer.body, Reduce)
    widest = max(producer.loads, key=lambda load: points(load.indices), default=None)
    position = affine(0) if widest is None else flat_position(widest)
    if any(abs(position.coefficient(index)) == 1 for index in producer.body.over):
        return length <= max(_ROW_FITS, min(64 * rows, _LONGEST_ROW))
    return length <= _ROW_FITS and (rows >= 32 * length or rows * length <= 8 * _ROW_FITS)


def _value_at(producer: Statement, load: Load, draft: _Draft) -> Expr:
    body, moved = producer.body, dict(zip(producer.axes, load.subscripts))
    if not isinstance(body, Reduce):
        return build.as_value(substitute(body, moved))
    # The lowest numbers that are free, so that passes over the same row load the same expressions.
    first = 1 + max((index.number for index in (*draft.root.axes, *load.indices)), default=-1)
    over = box([index.extent for index in body.over], first)
    return build.reduce(body.op, over, substitute(body.body, moved | dict(zip(body.over, map(affine, over)))))


@heuristic
def merge(kernels: Sequence[Kernel], results: Collection[Tensor], max_buffers: int) -> list[Kernel]:
    """Each kernel joins an earlier one that touches the same data, if all it needs is ready by then."""
    merged: list[Kernel] = []
    written_at: dict[Tensor, int] = {}
    touched_at: dict[Tensor, list[int]] = {}
    for kernel in kernels:
        ready = max((written_at.get(tensor, -1) for tensor in kernel.reads), default=-1)
        large = [tensor for tensor in kernel.reads if 2 * tensor.size >= points(kernel.axes)]
        nearby = {place for tensor in large for place in touched_at.get(tensor, [])[-_CANDIDATES:]}
        for place in sorted(neighbour for neighbour in nearby if neighbour >= ready):
            joined = _joined(merged[place], kernel)
            if joined is not None and len(joined.tensors) < max_buffers and len(joined.parts) <= _MAX_PARTS:
                merged[place] = joined
                break
        else:
            place = len(merged)
            merged.append(kernel)
        written_at |= dict.fromkeys(kernel.writes, place)
        for tensor in kernel.tensors:
            touched_at.setdefault(tensor, []).append(place)
    needed = {*results, *(tensor for kernel in merged for tensor in kernel.reads)}
    needed.update(store.base for kernel in merged for store in kernel.stores if store.base)
    live = [tuple(store for store in kernel.stores if store.target.tensor in needed) for kernel in merged]
    return [
        kernel if own == kernel.stores else replace(kernel, stores=own)
        for kernel, own in zip(merged, live)
        if own
    ]


def _joined(first: Kernel, second: Kernel) -> Kernel | None:
    if first.axes != second.axes or any(store.base for store in (*first.stores, *second.stores)):
        return None
    shared = [load for load in second.loads if load.tensor in first.writes]
    values: dict[Expr, Expr] = {store.target: store.value for store in first.stores}
    if any(load not in values for load in shared) or (shared and second.reductions):
        return None
    if second.reductions and (_passes(first) != _passes(second) or _reads_crosswise(first, second)):
        return None
    if any(map(reuses_both_ways, second.reductions)):
        return None
    if not second.reductions and first.reductions and not shared:
        return None
    stores = second.replaced(values).stores if shared else second.stores
    if any(store.value.depth > MAX_DEPTH for store in stores):
        return None
    return Kernel(first.axes, first.stores + stores, first.label)


def _reads_crosswise(first: Kernel, second: Kernel) -> bool:
    """Whether one folds along rows and the other along columns, so that no vector would suit both."""

    def folds_along_rows(kernel: Kernel) -> set[bool]:
        return {
            stride(load, fold.over[-1]) == 1
            for fold in kernel.reductions
            for load in loads(fold.body)
            if fold.over[-1] in load.indices and load.indices >= fold.indices
        }

    along, across = map(folds_along_rows, (first, second))
    return bool(along and across) and along.isdisjoint(across)


def _passes(kernel: Kernel) -> set[object]:
    return {
        (reduction.indices, reduction.over, reuses_both_ways(reduction)) for reduction in kernel.reductions
    }
