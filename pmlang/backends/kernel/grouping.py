"""Finding kernels that can be computed together, a block of rows at a time, while their data is near.

A group's kernels share some batch indices, and each has an index along the rows. What one hands to another
is read by the same rows, or by rows within a halo of them. A kernel may also fold over the rows. Attention
and its gradient, a norm with its weights' gradients and an image pipeline are all such groups.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from pmlang.backends.kernel.contraction import reuses_both_ways
from pmlang.backends.kernel.form import Kernel, Store, position_in, unclamped
from pmlang.backends.kernel.partials import can_split
from pmlang.ir import Affine, Apply, Checked, Expr, Index, Load, Reduce, Tensor, affine, box
from pmlang.ir.affine import divides, points
from pmlang.ir.guards import bounds, facts, operand_guards
from pmlang.ir.primitives import FOLDS
from pmlang.ir.ranges import Ranges
from pmlang.ir.sizes import heuristic, hint, is_at_most, is_open, rank
from pmlang.ir.traverse import loads

_MOST_MEMBERS = 24
_MOST_HALO = 32  # rows
_MOST_PASSES = 4
_VAST_BYTES, _VAST_GROWTH = 1 << 28, 16  # of a table, and over its sources
_MOST_PATHS = 2000  # through a kernel's conditions, past which their facts aren't followed


class Limits(NamedTuple):
    """What a target gains from a group."""

    far_bytes: int  # a smaller tensor stays near without one
    row_bytes: int  # the most that one row of a tensor may take
    fewest_rows: int
    halo_operations: int  # for each element of a kernel whose halo is computed twice
    many_rows: float = math.inf  # from which rows may be of any length, since whole tensors would be vast
    takes: Callable[[Member], bool] = lambda member: True  # whether the target could run it in a group
    runs: Callable[[Group], bool] = lambda group: True  # whether it has a schedule for a whole one


class Rows(NamedTuple):
    """How a tensor lies: position = batch strides · batch + plane * period + row * stride + column."""

    batch: tuple[int, ...]
    stride: int
    extent: int
    planes: int

    @property
    def period(self) -> int:
        return self.stride * self.extent

    def split(self, position: Affine, batch: Sequence[Affine]) -> tuple[Affine, Affine]:
        """The plane, and the position in it."""
        position -= sum(at * stride for at, stride in zip(batch, self.batch))
        if self.planes == 1:
            return affine(0), position
        terms = tuple((atom, by // self.period) for atom, by in position.varying if divides(self.period, by))
        plane = Affine(terms, round(hint(position.constant) / hint(self.period)))
        return plane, position - plane * self.period


class Member(NamedTuple):
    """A block of n rows takes its rows from n * scale * block + low, to that of the next block + high."""

    kernel: Kernel
    batch: tuple[Index, ...]
    row: Index  # an axis, or an index of all its reductions
    scale: Fraction = Fraction(1)
    low: int = 0
    high: int = 0

    @property
    def folds_rows(self) -> bool:
        """If so, its results are ready only after the group."""
        return self.row not in self.kernel.axes or any(store.collides for store in self.kernel.stores)

    def rows_of(self, store: Store) -> Rows | None:
        """How the tensor lies, if the store fills each of its rows from that row's own points."""
        position, size = store.position, store.target.tensor.size
        stride, batch = position.coefficient(self.row), tuple(map(position.coefficient, self.batch))
        is_dense = not store.base and size == points(self.kernel.axes)
        if not is_dense or not position.is_linear or stride <= 0 or self.folds_rows:
            return None
        rows = Rows(
            batch, stride, self.row.extent, min([size, *batch], key=rank) // (stride * self.row.extent)
        )
        return rows if rows.planes > 0 and self.window(store.target, rows, ()) == (1, 0, 0) else None

    def window(self, access: Load, rows: Rows, known: Sequence[Affine]) -> tuple[int, int, int] | None:
        """(step, low, high), if row r touches only rows from step * r + low to step * r + high."""
        plane, position = rows.split(access.subscripts[0], [*map(affine, self.batch)])
        first, last = bounds(position, known)
        is_inside = rows.period == access.tensor.size or (
            is_at_most(0, first) and is_at_most(last + 1, rows.period)
        )
        if not is_inside or not plane.is_within(rows.planes):
            return None
        step, low, high, rest = 0, 0, 0, position
        for atom, by in position.terms:
            if self.row in atom.indices:
                if by <= 0 or not divides(rows.stride, by) or (drift := _drift(atom, self.row)) is None:
                    return None
                step, low, high = (total + by * own for total, own in zip((step, low, high), drift))
                rest -= affine(atom) * by
        first, last = bounds(rest, known)
        window = step // rows.stride, (low + first) // rows.stride, (high + last) // rows.stride
        return window if step != 0 and not is_open(*window) else None


def _drift(atom: Expr, row: Index) -> tuple[int, int, int] | None:
    """(step, low, high) such that atom - step * row lies between the two, if it moves so but for clamps."""
    if atom is row:
        return 1, 0, 0
    free = unclamped(atom)
    if (
        not isinstance(atom, Checked)
        or free is None
        or not free.is_linear
        or (step := free.coefficient(row)) <= 0
    ):
        return None
    (first, last), offset = Ranges().of(atom.value), free - affine(row) * step
    if first < 0 or last >= atom.extent:  # it may fail
        return None
    return step, min(offset.low, last - step * row.high), max(offset.high, first)


@dataclass(frozen=True)
class Group(Kernel):
    """It stands for its members among a plan's kernels. `private` tensors exist only a block at a time."""

    members: tuple[Member, ...] = ()
    private: tuple[tuple[Tensor, Rows | None], ...] = ()

    @staticmethod
    def of(members: Sequence[Member], private: Mapping[Tensor, Rows | None]) -> Group:
        stores = [store for member in members for store in member.kernel.stores]
        kept = tuple(store for store in stores if store.target.tensor not in private)
        return Group((), kept, members[-1].kernel.label, tuple(members), tuple(private.items()))

    @cached_property
    def parts(self) -> list[Expr]:
        return [part for member in self.members for part in member.kernel.parts]

    @cached_property
    def loads(self) -> list[Load]:
        own = {tensor for member in self.members for tensor in member.kernel.writes}
        return [load for member in self.members for load in member.kernel.loads if load.tensor not in own]

    def __str__(self) -> str:
        return "\n".join(str(member.kernel) for member in self.members)

    def renamed(self, tensors: Mapping[Tensor, Tensor]) -> Group:
        own = {old: Tensor(f"\0block{k}", old.shape, old.dtype) for k, (old, _) in enumerate(self.private)}
        members = [
            member._replace(kernel=member.kernel.renamed({**tensors, **own})) for member in self.members
        ]
        return Group.of(members, {own[tensor]: rows for tensor, rows in self.private})


def _bytes(tensor: Tensor) -> int:
    return hint(tensor.size) * tensor.dtype.itemsize


def with_groups(kernels: Sequence[Kernel], results: Collection[Tensor], limits: Limits) -> list[Kernel]:
    """Groups grow from the largest tensors that several kernels touch."""
    grouping = _Grouping(kernels, results, limits)
    shared = [tensor for tensor, users in grouping.users.items() if len(users) > 1]
    for tensor in sorted(shared, key=_bytes, reverse=True):
        if _bytes(tensor) >= limits.far_bytes:
            grouping.grow_from(tensor)
    return grouping.kernels


def with_groups_in_passes(
    kernels: Sequence[Kernel], results: Collection[Tensor], limits: Limits
) -> list[Kernel]:
    """A vast table that is read after its group is computed again there, if it then needs no memory."""
    once = grouped = with_groups(kernels, results, limits)
    if any(store.base for kernel in kernels for store in kernel.stores):  # its sources may be overwritten
        return once
    for number in range(_MOST_PASSES):
        tables = _vast_tables(kernels, results)
        first = next((kernel for kernel in grouped if not tables.isdisjoint(kernel.writes)), None)
        if first is None:
            return grouped
        members = [member.kernel for member in first.members] if isinstance(first, Group) else []
        if not members or not all(member in kernels for member in members):
            break
        rest = _with_own_tables(kernels, members, tables, f"\0pass{number}")
        handed_on = {*results, *(tensor for kernel in rest for tensor in kernel.reads)}
        # The members are grouped by themselves, or they would take in the next pass's first kernel.
        kernels = in_order_of_need([*with_groups(members, handed_on, limits), *rest])
        grouped = with_groups(kernels, results, limits)
    return once


def _vast_tables(kernels: Sequence[Kernel], results: Collection[Tensor]) -> set[Tensor]:
    """Those that are far larger than what they are made from, other tables aside."""
    tables: set[Tensor] = set()
    for kernel in (kernel for kernel in kernels if type(kernel) is Kernel):
        sources = sum(_bytes(source) for source in kernel.reads if source not in tables)
        least = max(_VAST_BYTES, _VAST_GROWTH * sources)
        tables.update(tensor for tensor in kernel.writes if tensor not in results and _bytes(tensor) >= least)
    return tables


def _with_own_tables(
    kernels: Sequence[Kernel], members: Sequence[Kernel], tables: Collection[Tensor], suffix: str
) -> list[Kernel]:
    """The kernels that aren't members, and what computes those of the members' tables that they read."""
    written = (tensor for member in members for tensor in member.writes if tensor in tables)
    copies = {table: Tensor(table.name + suffix, table.shape, table.dtype) for table in written}
    read, rest = set[Tensor](), list[Kernel]()
    for kernel in reversed(kernels):
        if kernel in members:
            wanted = read.intersection(copies)
            kernel = replace(kernel, stores=tuple(s for s in kernel.stores if s.target.tensor in wanted))
        if kernel.stores:
            read.update(kernel.reads)
            names = {tensor: copies.get(tensor, tensor) for tensor in kernel.tensors}
            rest.append(kernel if copies.keys().isdisjoint(names) else kernel.renamed(names))
    return rest[::-1]


class _Grouping:
    """Kernels go by their places in `kernels`, which is always in an order that can be run."""

    def __init__(self, kernels: Sequence[Kernel], results: Collection[Tensor], limits: Limits) -> None:
        self.limits = limits
        self.kept = {*results, *(store.base for kernel in kernels for store in kernel.stores)}
        self._set(list(kernels))

    def _set(self, kernels: list[Kernel]) -> None:
        self.kernels, self.users = kernels, dict[Tensor, list[int]]()
        self.writer = {tensor: place for place, kernel in enumerate(kernels) for tensor in kernel.writes}
        for place, kernel in enumerate(kernels):
            for tensor in kernel.tensors:
                self.users.setdefault(tensor, []).append(place)

    def _needs(self, place: int) -> list[Tensor]:
        kernel = self.kernels[place]
        return [*kernel.reads, *(store.base for store in kernel.stores if store.base)]

    def grow_from(self, tensor: Tensor) -> None:
        places = [place for place in self.users.get(tensor, ()) if type(self.kernels[place]) is Kernel]
        seeds = [(place, seed) for place in places[:3] for seed in self._seeds(place, tensor)]
        found = [self._runnable(self._grown(*seed)) for seed in seeds] if len(places) > 1 else []
        best = max(found, key=self._merit, default={})
        if self._merit(best)[0] >= self.limits.far_bytes:
            self._replace(best)

    def _seeds(self, place: int, tensor: Tensor) -> Iterator[Member]:
        """Each index that steps through the tensor may be the row's, with or without those outside it."""
        kernel = self.kernels[place]
        terms = sorted(_position(kernel, tensor).terms, key=lambda term: -rank(term[1]))
        indices = [atom for atom, _ in terms if isinstance(atom, Index)]
        for count, row in enumerate(indices):
            for batch in dict.fromkeys([tuple(indices[:count]), ()]):
                if self._is_fit(member := Member(kernel, batch, row)):
                    yield member

    @heuristic
    def _is_fit(self, member: Member) -> bool:
        """Whether a block of its rows is work that can be done well by itself."""
        kernel, row = member.kernel, member.row
        if row.extent < self.limits.fewest_rows or not set(member.batch) <= set(kernel.axes):
            return False
        if any(store.base for store in kernel.stores) or not self.limits.takes(member):
            return False
        if row in kernel.axes:
            is_whole = all(
                reduction.indices.issuperset([row, *member.batch]) for reduction in kernel.reductions
            )
        else:
            is_whole = can_split(kernel) and all(
                own.op in FOLDS and row in own.over for own in kernel.reductions
            )
            is_whole &= all(own in kernel.reductions for own in kernel.all_reductions if row in own.over)
        is_tiled = any(map(reuses_both_ways, kernel.reductions))
        for load in loads(*kernel.reductions):  # a weight that the batch shares would be loaded for each
            is_whole &= row not in load.indices or load.indices.issuperset(member.batch) or not is_tiled
        moving = shared = 0
        rows = hint(points([row, *member.batch]))
        row_bytes = math.inf if rows >= self.limits.many_rows else self.limits.row_bytes
        for access in [*kernel.loads, *(store.target for store in kernel.stores)]:
            size = min(points(access.indices), access.tensor.size) * access.dtype.itemsize
            if row not in access.indices:
                shared += size
                continue
            moving += size
            others = points(access.indices.difference([row, *member.batch]))
            is_in_strips = access.subscripts[0].coefficient(row) == 1 and others >= self.limits.fewest_rows
            length = hint(min(others, access.tensor.size // row.extent))
            is_whole &= not is_in_strips and length * access.dtype.itemsize <= row_bytes
        return is_whole and 2 * shared <= moving  # each block reads all that the rows share

    def _grown(self, first: int, seed: Member) -> dict[int, Member]:
        """The kernels that can follow the seed's rows, by way of the tensors that they have in common."""
        members, pending = {first: seed}, [first]
        for place in pending:
            member = members[place]
            for tensor in member.kernel.tensors:
                for other in self.users[tensor]:
                    is_related = (
                        self.writer.get(tensor) in (place, other) or _bytes(tensor) >= self.limits.far_bytes
                    )
                    if other in members or len(members) >= _MOST_MEMBERS or not is_related:
                        continue
                    if (found := _following(member, tensor, self.kernels[other])) and self._is_fit(found):
                        members[other] = found
                        pending.append(other)
        return members

    def _runnable(self, members: dict[int, Member]) -> dict[int, Member]:
        """Those that needn't wait for the whole group to end, with their halos, in order."""
        kept: dict[int, Member] = {}
        late: set[int] = set()  # the kernels that must come after it
        for place in range(min(members), max(members) + 1):
            sources = {self.writer.get(tensor) for tensor in self._needs(place)}
            if (
                place in members
                and late.isdisjoint(sources)
                and self._windows(members[place], kept) is not None
            ):
                kept[place] = members[place]
            elif not sources.isdisjoint([*kept, *late]):
                late.add(place)
        for place in reversed(kept):
            reader = kept[place]
            for source, step, low, high in self._windows(reader, kept) or ():
                low, high = step * reader.low + low, step * reader.high + high - step + 1
                kept[source] = kept[source]._replace(
                    low=min(kept[source].low, low), high=max(kept[source].high, high)
                )
        too_wide = [place for place, member in kept.items() if member.high - member.low > _MOST_HALO]
        too_dear = [
            place for place, member in kept.items() if member.high > member.low and not self._is_cheap(member)
        ]
        if dropped := {*too_wide[-1:], *too_dear[-1:]}:
            return self._runnable({place: members[place] for place in kept if place not in dropped})
        return kept

    @heuristic
    def _is_cheap(self, member: Member) -> bool:
        """Whether its halo may be computed twice, which only what is handed on whole may be."""
        kernel = member.kernel
        is_handed_on = all(member.rows_of(store) for store in kernel.stores)
        return is_handed_on and kernel.operations <= self.limits.halo_operations * points(kernel.axes)

    def _windows(
        self, reader: Member, members: Mapping[int, Member]
    ) -> list[tuple[int, int, int, int]] | None:
        """For each of its loads from a member, that member and the window; None if one has no window."""
        found = []
        for load, known in guarded_loads(reader.kernel):
            if (source := self.writer.get(load.tensor, -1)) in members:
                writer = members[source]
                if writer.folds_rows and reader.folds_rows and load not in loads(*reader.kernel.reductions):
                    continue  # both are finished after the group, in order
                rows = writer.rows_of(writer.kernel.stores[writer.kernel.writes.index(load.tensor)])
                window = rows and reader.window(load, rows, known)
                if (
                    not window
                    or window[0] * reader.scale != writer.scale
                    or window[2] - window[1] > _MOST_HALO
                ):
                    return None
                found.append((source, *window))
        return found

    def _is_private(self, tensor: Tensor, members: Collection[int]) -> bool:
        users = self.users[tensor]
        return tensor not in self.kept and len(users) > 1 and all(place in members for place in users)

    def _merit(self, members: Mapping[int, Member]) -> tuple[int, int, int]:
        """The bytes that needn't be moved; then small halos, and many batch indices."""
        saved = 0
        for tensor in {tensor for member in members.values() for tensor in member.kernel.tensors}:
            visits = sum(
                members[place].row in _position(members[place].kernel, tensor).indices
                for place in self.users[tensor]
                if place in members
            )
            is_private = self.writer.get(tensor) in members and self._is_private(tensor, members)
            saved += _bytes(tensor) * (max(visits - 1, 0) + is_private)
        halos = sum(member.high - member.low for member in members.values())
        return saved, -halos, sum(len(member.batch) for member in members.values())

    def _replace(self, members: Mapping[int, Member]) -> None:
        unit = math.lcm(*(member.scale.denominator for member in members.values()))
        ordered: list[Member] = []
        private: dict[Tensor, Rows] = {}
        copies: dict[Tensor, Tensor] = {}
        for member in members.values():
            member, copying = member._replace(scale=member.scale * unit), []
            for store in member.kernel.stores:
                tensor, rows = store.target.tensor, member.rows_of(store)
                if rows and self._is_private(tensor, members):
                    private[tensor] = rows
                elif rows and member.high > member.low:  # blocks overlap, so each copies out its own rows
                    copies[tensor] = Tensor(f"{tensor.name}\0halo", tensor.shape, tensor.dtype)
                    private[copies[tensor]] = rows
                    out = Store(store.target, Load(copies[tensor], store.target.subscripts))
                    copying.append(
                        member._replace(kernel=replace(member.kernel, stores=(out,)), low=0, high=0)
                    )
            if not copies.keys().isdisjoint(member.kernel.tensors):
                names = {tensor: copies.get(tensor, tensor) for tensor in member.kernel.tensors}
                member = member._replace(kernel=member.kernel.renamed(names))
            ordered += [member, *copying]
        others = [kernel for place, kernel in enumerate(self.kernels) if place not in members]
        if self.limits.runs(group := Group.of(ordered, private)):
            others.insert(min(members), group)
            self._set(in_order_of_need(others))


def in_order_of_need(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Each after those that it needs, and otherwise as they were."""
    writer = {tensor: place for place, kernel in enumerate(kernels) for tensor in kernel.writes}
    waiting: list[set[int]] = []
    readers: dict[int, list[int]] = {}
    for place, kernel in enumerate(kernels):
        needs = [*kernel.reads, *(store.base for store in kernel.stores)]
        waiting.append({writer[tensor] for tensor in needs if tensor in writer})
        for source in waiting[-1]:
            readers.setdefault(source, []).append(place)
    ready, ordered = [place for place, own in enumerate(waiting) if not own], []
    while ready:
        ordered.append(kernels[place := heapq.heappop(ready)])
        for reader in readers.get(place, ()):
            waiting[reader].remove(place)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    assert len(ordered) == len(kernels)
    return ordered


def _position(kernel: Kernel, tensor: Tensor) -> Affine:
    """That of its widest access to a tensor, away from the edges."""
    accesses = [
        own for own in [*(store.target for store in kernel.stores), *kernel.loads] if own.tensor is tensor
    ]
    (position,) = max(accesses, key=lambda access: len(access.indices)).subscripts
    return unclamped(position) or position


@heuristic
def _following(member: Member, tensor: Tensor, kernel: Kernel) -> Member | None:
    """The kernel as a member whose batch and rows go through a tensor as another's do."""
    if type(kernel) is not Kernel:  # it has a recipe of its own
        return None
    position = _position(member.kernel, tensor)
    stride = position.coefficient(member.row)
    if stride <= 0:
        return None
    for boundary in sorted({by for _, by in position.varying if by >= stride}, key=rank):
        kernel = _split_at(kernel, tensor, boundary)
    own = _position(kernel, tensor)
    batch = []
    for index in member.batch:
        alike = [
            atom for atom, by in own.terms if by == position.coefficient(index) and atom.high == index.high
        ]
        if not alike or not isinstance(alike[0], Index):
            return None
        batch.append(alike[0])
    # The rows are those of the index that covers about as much of the tensor.
    span = stride * member.row.extent
    rows = [
        (index, by)
        for atom, by in own.terms
        for index in atom.indices
        if by > 0 and index not in batch and 3 * span <= 4 * by * index.extent <= 5 * span
    ]
    row, by = min(rows, key=lambda pair: (abs(pair[1] - stride), pair[0].number), default=(None, 0))
    if row is None or max(by, stride) not in [min(by, stride) * step for step in (1, 2, 3, 4)]:
        return None
    return Member(kernel, tuple(batch), row, member.scale * Fraction(hint(stride), hint(by)))


def _split_at(kernel: Kernel, tensor: Tensor, boundary: int) -> Kernel:
    """With the index that runs across a stride of the tensor cut in two there."""
    for index, by in _position(kernel, tensor).terms:
        if not isinstance(index, Index) or not 0 < by < boundary < by * index.extent:
            continue
        if divides(by, boundary) and divides(inner := boundary // by, index.extent) and inner > 4:
            pair = box((index.extent // inner, inner), kernel.unused_number())
            return kernel.reindexed({index: position_in(pair)}, {index: pair})
    return kernel


def guarded_loads(kernel: Kernel) -> list[tuple[Load, tuple[Affine, ...]]]:
    """Each load, with what the conditions around it say of the indices."""
    if not any(isinstance(part, Apply) and part.op == "where" for part in kernel.parts):
        return [(load, ()) for load in kernel.loads]
    pending: list[tuple[Expr, tuple[Affine, ...]]] = [(root, ()) for root in kernel.expressions]
    seen = dict.fromkeys(pending)
    while pending:
        if len(seen) > _MOST_PATHS:
            return [(load, ()) for load in kernel.loads]
        expr, known = pending.pop()
        known = () if isinstance(expr, Reduce) else known  # it is evaluated whatever stands around it
        for operand, guards in zip(expr.operands, operand_guards(expr, ())):
            if (path := (operand, tuple(dict.fromkeys([*known, *facts(guards)])))) not in seen:
                seen[path] = None
                pending.append(path)
    return [(expr, known) for expr, known in seen if isinstance(expr, Load)]
