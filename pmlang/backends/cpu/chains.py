"""Running several kernels a block of rows at a time, so that what they hand on never leaves the cache.

Attention is a chain of a product, the two passes of a softmax, and another product. The last kernel of
a chain may also fold over the rows, as a gradient does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pmlang.backends.cpu.nests import is_heavy, is_inside, nests_of
from pmlang.backends.cpu.tiles import substitution
from pmlang.backends.kernel.form import Kernel, Store, position_in, table_over
from pmlang.backends.kernel.partials import can_split
from pmlang.ir import Affine, Apply, Expr, Index, Load, Tensor, affine, box
from pmlang.ir.affine import points
from pmlang.ir.build import TRUE
from pmlang.ir.primitives import FOLDS
from pmlang.ir.traverse import postorder

_UNCACHED_BYTES = 1 << 20
_LONGEST_ROW = 1 << 16  # bytes
_FEWEST_ROWS = 48
_WORTH_SHARING = 1 << 14  # points
_CYCLES_PER_BYTE = 4  # with more work than this, the wait for memory is slight

Rows = tuple[Index, ...]


class Link(NamedTuple):
    kernel: Kernel
    rows: Rows  # some of its axes, or the box of its reductions

    @property
    def folds_rows(self) -> bool:
        return self.rows[-1] not in self.kernel.axes

    def steps(self) -> dict[Tensor, tuple[int, ...]] | None:
        """How far each tensor's accesses move on with each row index; None if that varies or is back."""
        kernel, rows = self.kernel, frozenset(self.rows)
        accesses = [*kernel.loads, *(each.target for each in kernel.stores)]
        operands = [
            each for part in kernel.parts if not isinstance(part, Load | Apply) for each in part.operands
        ]
        values = [part for each in kernel.stores for part in (each.value, each.guard)]
        if any(
            isinstance(each, Affine) and not rows.isdisjoint(dict(each.terms)) for each in operands + values
        ):
            return None
        found: dict[Tensor, tuple[int, ...]] = {}
        for each in accesses:
            own = tuple(map(each.subscripts[0].coefficient, self.rows))
            if found.setdefault(each.tensor, own) != own or (
                any(own) and (min(own) < 0 or not is_inside(each))
            ):
                return None
        return found


@dataclass(frozen=True)
class Chain(Kernel):
    """Each link but the last stores one tensor, row by row, that only the next one reads."""

    links: tuple[Link, ...] = ()

    @property
    def handed(self) -> list[Tensor]:
        return [each.kernel.writes[0] for each in self.links[:-1]]

    @cached_property
    def parts(self) -> list[Expr]:
        return [part for each in self.links for part in each.kernel.parts]

    @cached_property
    def loads(self) -> list[Load]:
        handed = self.handed
        return [load for each in self.links for load in each.kernel.loads if load.tensor not in handed]

    def __str__(self) -> str:
        return "\n".join(str(each.kernel) for each in self.links)

    def renamed(self, tensors: Mapping[Tensor, Tensor]) -> Chain:
        own = {each: Tensor(f"\0handed{k}", each.shape, each.dtype) for k, each in enumerate(self.handed)}
        return chain([Link(each.kernel.renamed({**tensors, **own}), each.rows) for each in self.links])


def chain(links: Sequence[Link]) -> Chain:
    last = links[-1].kernel
    return Chain(last.axes, last.stores, last.label, tuple(links))


def with_chains(
    kernels: Sequence[Kernel], results: Collection[Tensor], cycles: Callable[[Kernel], float]
) -> list[Kernel]:
    """A chain takes the place of its last kernel."""
    readers = Counter(tensor for each in kernels for tensor in each.reads)
    kept = {*results, *(store.base for each in kernels for store in each.stores)}
    runs: list[list[Link]] = []
    open_ends: dict[Tensor, list[Link]] = {}
    for kernel in kernels:
        run = _passes(kernel)
        for before in (open_ends[each] for each in run[0].kernel.reads if each in open_ends):
            producer = before[-1].kernel
            is_private = all(producer.writes[0] not in each.kernel.reads for each in run[1:])
            if is_private and _pays(producer, run[0].kernel, cycles) and (both := _joined(before, run)):
                run = both
                before.clear()
                break
        runs.append(run)
        open_ends = {tensor: each for tensor, each in open_ends.items() if tensor not in kernel.reads}
        if len(kernel.stores) == 1 and readers[kernel.writes[0]] == 1 and kernel.writes[0] not in kept:
            open_ends[kernel.writes[0]] = run
    return [chain(_aligned(run)) if len(run) > 1 else run[0].kernel for run in runs if run]


def _passes(kernel: Kernel) -> list[Link]:
    """If a slow formula is both summed along a row and used at each of its points, a first pass stores it."""
    whole = [Link(kernel, ())]
    if points(kernel.axes) < _WORTH_SHARING or len(kernel.axes) < 2:
        return whole
    along, parts = kernel.axes[-1], set(kernel.parts)
    folds = [each for each in kernel.reductions if [index.extent for index in each.over] == [along.extent]]
    for fold in folds:
        moved = substitution({fold.over[0]: affine(along)})
        for term in reversed(postorder(fold.body)):
            if term.indices != {*kernel.axes[:-1], *fold.over} or term.can_fail or moved(term) not in parts:
                continue
            if any(map(is_heavy, postorder(term))) and all(map(is_inside, kernel.loads)):
                stored = table_over(kernel.axes, f"{kernel.writes[0].name}\0terms", term.dtype)
                first = Kernel(kernel.axes, (Store(stored, moved(term)),), kernel.label)
                summed = Load(stored.tensor, (position_in((*kernel.axes[:-1], *fold.over)),))
                second = kernel.replaced({moved(term): stored, term: summed})
                return _joined([Link(first, ())], [Link(second, ())]) or whole
    return whole


def _pays(producer: Kernel, reader: Kernel, cycles: Callable[[Kernel], float]) -> bool:
    shared = [each for each in producer.tensors if each in reader.reads]
    saved = sum(each.size * each.dtype.itemsize for each in shared)
    return saved >= _UNCACHED_BYTES and cycles(producer) + cycles(reader) <= _CYCLES_PER_BYTE * saved


def _joined(before: list[Link], after: list[Link]) -> list[Link] | None:
    """Both runs as one, if what the first hands on is stored and read by the same rows."""
    (producer, own_rows), (reader, next_rows) = before[-1], after[0]
    (store,) = producer.stores
    if store.position is not position_in(producer.axes) or store.target.tensor.size != points(producer.axes):
        return None
    for rows in [own_rows] if own_rows else [producer.axes[:k] for k in range(len(producer.axes), 0, -1)]:
        length = points(producer.axes[len(rows) :])
        if rows != producer.axes[: len(rows)] or length * store.value.dtype.itemsize > _LONGEST_ROW:
            continue
        found = _rows_read(reader, store.target.tensor, length)
        if found and found == (next_rows or found) and points(found) == points(rows):
            links = [*before[:-1], Link(producer, rows), Link(reader, found), *after[1:]]
            if _have_common_rows(links) and all(map(_can_run_in_blocks, links)):
                return links
    return None


def _have_common_rows(links: Sequence[Link]) -> bool:
    """Whether `_aligned` can give them one shape of rows, with enough along its last axis."""
    shapes = {tuple(index.extent for index in each.rows) for each in links}
    if sum(len(each) > 1 for each in shapes) > 1 or (links[-1].folds_rows and len(shapes) > 1):
        return False
    return min(each[-1] for each in shapes) >= _FEWEST_ROWS


def _rows_read(reader: Kernel, tensor: Tensor, length: int) -> Rows | None:
    """The indices that pick a row of the tensor, if they pick the same in every load."""
    found = set()
    for load in (each for each in reader.loads if each.tensor is tensor):
        row = load.subscripts[0] // length
        rows = tuple(sorted(row.indices, key=lambda index: -row.coefficient(index)))
        within = load.subscripts[0] - row * length
        found.add(rows if row is position_in(rows) and within.indices.isdisjoint(rows) else None)
    return found.pop() if len(found) == 1 else None


def _can_run_in_blocks(link: Link) -> bool:
    kernel, rows = link
    if link.steps() is None or any(each.base or each.guard is not TRUE for each in kernel.stores):
        return False
    if not link.folds_rows:
        is_whole = all(rows[-1] in each.indices for each in kernel.reductions)
        return is_whole and set(rows) <= set(kernel.axes) and not _is_contiguous_only_across_rows(link)
    if (
        len(rows) > 1
        or not can_split(kernel)
        or any(each.over != rows or each.op not in FOLDS for each in kernel.reductions)
    ):
        return False
    # Each block leaves its own results, which must be few beside what it reads.
    return points(kernel.reductions[0].indices) * rows[0].extent <= max(each.size for each in kernel.reads)


def _is_contiguous_only_across_rows(link: Link) -> bool:
    """Whether a block would read a short piece from each row of a matrix."""
    row = link.rows[-1]
    return any(
        abs(each.subscripts[0].coefficient(row)) == 1 and len(each.indices) > len(link.rows)
        for each in nests_of(link.kernel)[0].loads
    ) or (link.kernel.axes[-1] is row and not link.kernel.reductions)


def _aligned(links: list[Link]) -> list[Link]:
    """With the same shape of rows in each."""
    shape = max(([index.extent for index in each.rows] for each in links), key=len)
    aligned = []
    for kernel, rows in links:
        if len(rows) < len(shape):
            split = box(shape, kernel.unused_number())
            kernel, rows = kernel.reindexed({rows[0]: position_in(split)}, {rows[0]: split}), split
        aligned.append(Link(kernel, rows))
    return aligned
