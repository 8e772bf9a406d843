"""The GPU's side of planning: which recipe serves a kernel, and with what schedule."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pmlang.backends.gpu.capabilities import Capabilities, stored_bytes
from pmlang.backends.gpu.codegen.render import render
from pmlang.backends.gpu.scheduling.direct import (
    Binned,
    Direct,
    binned_nest,
    binned_schedules,
    direct_nest,
    direct_schedules,
)
from pmlang.backends.gpu.scheduling.groups import (
    GROUP_LIMITS,
    ByRows,
    GroupNest,
    Overlapped,
    group_schedules,
    is_stencil,
    stencil_nest,
    stencil_schedules,
)
from pmlang.backends.gpu.scheduling.nested import nested_nest
from pmlang.backends.gpu.scheduling.small_loops import joined_trips
from pmlang.backends.gpu.scheduling.threads import MAX_TERMS
from pmlang.backends.gpu.scheduling.tiled import Tiled, access, tiled_nest
from pmlang.backends.gpu.scheduling.tiled_schedules import tiled_schedules
from pmlang.backends.kernel.contraction import Contraction, Nested, find_contraction, find_nested
from pmlang.backends.kernel.form import Kernel, position_in, ragged_indices, stride
from pmlang.backends.kernel.fusion import REGISTER_ROW
from pmlang.backends.kernel.grouping import Group, with_groups
from pmlang.backends.kernel.indices import tidy
from pmlang.backends.kernel.layouts import follow_readers
from pmlang.backends.kernel.nesting import with_nested_tables
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.partials import Split, split_reductions
from pmlang.backends.kernel.sequential import Repeat
from pmlang.backends.loops.nest import Node
from pmlang.backends.planning.backend import Code, Stage, Trips
from pmlang.errors import LimitError, UnsupportedError
from pmlang.ir import Expr, Index, Program, Reduce, Tensor
from pmlang.ir.affine import divides, points
from pmlang.ir.definitions import map_stretches
from pmlang.ir.dtypes import FLOAT32
from pmlang.ir.guards import has_data_bounds, split_guard
from pmlang.ir.primitives import FOLDS
from pmlang.ir.sizes import current, heuristic, hint, is_below, is_open
from pmlang.ir.traverse import loads, replace_parts
from pmlang.passes.loops import by_wavefronts
from pmlang.passes.precompute import narrow_parts, with_narrow_weights

Measure = Callable[[Sequence[Sequence[Code]]], list[float]]
Schedule = Direct | Tiled | Binned | ByRows | Overlapped

_MAX_MASKED = 1 << 26  # points of a box, of which a bound from data may choose very few
_LONG_ROW = 512  # terms, which leave each of 32 threads a 16-byte vector of bytes
_HALO_OPERATIONS = 128  # to an element: about what a GPU computes while one is stored and loaded again


class GpuBackend:
    """It needs a device only to `measure`, so code can be generated for any capabilities."""

    def __init__(self, capabilities: Capabilities, measure: Measure | None = None) -> None:
        self.capabilities, self._measure = capabilities, measure
        self.max_buffers, self.widest_float = capabilities.max_buffers, FLOAT32
        self.is_host, self.max_temporary_bytes = False, capabilities.max_binding_bytes
        self.signature = repr((replace(capabilities, features=frozenset()), sorted(capabilities.features)))

    def bytes_of(self, tensor: Tensor) -> int:
        capabilities = self.capabilities
        capabilities.element(tensor.dtype)  # which refuses a type that the device lacks
        size = stored_bytes(tensor)
        if is_below(capabilities.max_binding_bytes, size):
            name = tensor.name.split("\0")[0]
            raise LimitError(
                f"'{name}' takes {current(size):,} bytes, and {capabilities.name} "
                f"can bind at most {capabilities.max_binding_bytes:,} as one array"
            )
        return size

    def prepare(self, program: Program) -> Program:
        return with_narrow_weights(map_stretches(by_wavefronts(program), _laid_out))

    def arrange(self, kernel: Kernel, packer: Packer) -> Kernel:
        found = _worth_tiling(kernel)
        for contraction in found.contractions if isinstance(found, Nested) else filter(None, [found]):
            kernel = _with_packed_weights(kernel, contraction, packer)
        return kernel if found else _in_whole_vectors(kernel)

    def group(self, kernels: list[Kernel], results: Collection[Tensor]) -> list[Kernel]:
        kernels = with_nested_tables(kernels, results, self._can_nest)
        by_rows = GROUP_LIMITS._replace(runs=self._can_run)
        stencils = by_rows._replace(takes=is_stencil, halo_operations=_HALO_OPERATIONS, runs=self._has_halos)
        return with_groups(with_groups(kernels, results, stencils), results, by_rows)

    def _can_nest(self, kernel: Kernel) -> bool:
        """Folds of short contractions need no tiles, since a thread holds its row's operands."""
        if ragged_indices(kernel) or not find_nested(kernel) or not self._can_bind(kernel):
            return False
        return _worth_tiling(kernel) is None or bool(self._tilings(kernel))

    def _has_halos(self, group: Group) -> bool:
        return bool(stencil_schedules(group, self.capabilities)) and self._can_bind(group)

    def _can_run(self, group: Group) -> bool:
        has_schedule = bool(group_schedules(group, self.capabilities))
        return has_schedule and all(map(self._can_bind, _split_group(group, 2)))

    def _can_bind(self, kernel: Kernel) -> bool:
        return len(kernel.tensors) + bool(kernel.checks) <= self.max_buffers

    def schedules(self, kernel: Kernel) -> Sequence[Hashable]:
        capabilities = self.capabilities
        if isinstance(kernel, Group):
            found = stencil_schedules(kernel, capabilities) or group_schedules(kernel, capabilities)
            return found[:1] if kernel.scope else found  # it has no typical form to time
        for reduction in kernel.reductions:
            if (terms := points(reduction.over)) > MAX_TERMS:
                raise LimitError(f"a GPU reduces at most {MAX_TERMS:,} terms at once, not {terms:,}")
        return self._tilings(kernel) or [
            *binned_schedules(kernel, capabilities),
            *direct_schedules(kernel, capabilities, self._may_split(kernel)),
        ]

    def _tilings(self, kernel: Kernel) -> list[Tiled]:
        if (found := _worth_tiling(kernel)) is None:
            return []
        may_split = self._may_split(kernel)
        return [
            schedule
            for schedule in tiled_schedules(kernel, found, self.capabilities)
            if may_split or schedule.parts == 1
        ]

    def _may_split(self, kernel: Kernel) -> bool:
        """Whether both halves of a split could bind their buffers, the parts' results among them."""
        return bool(kernel.reductions) and all(map(self._can_bind, _split(kernel, 2)[1:]))

    def stages(self, kernel: Kernel, schedule: Schedule) -> list[Stage]:
        if isinstance(schedule, Binned):
            return [self._stage(kernel, binned_nest(kernel, schedule), schedule)]
        if isinstance(schedule, Overlapped):
            assert isinstance(kernel, Group)
            return [self._stage(kernel, stencil_nest(kernel, schedule), schedule)]
        if isinstance(schedule, ByRows):
            assert isinstance(kernel, Group)
            group, *finishes = _split_group(kernel, schedule.parts)
            assert isinstance(group, Group)
            return [
                self._stage(group, GroupNest(group, schedule).nest, schedule),
                *map(self._finish, finishes),
            ]
        part, first, *finishes = _split(kernel, schedule.parts) if schedule.parts > 1 else (None, kernel)
        if isinstance(schedule, Direct):
            nest = direct_nest(first, schedule, part)
        elif isinstance(found := _worth_tiling(kernel), Nested):
            nest = nested_nest(first, found, schedule, self.capabilities, part)
        else:
            assert found is not None
            nest = tiled_nest(first, found, schedule, self.capabilities, part)
        return [self._stage(first, nest, schedule), *map(self._finish, finishes)]

    def _finish(self, kernel: Kernel) -> Stage:
        """The kernel that joins the results of parts."""
        (kernel,) = tidy(kernel)
        schedule = direct_schedules(kernel, self.capabilities, may_split=False)[0]
        return self._stage(kernel, direct_nest(kernel, schedule, None), schedule)

    def _stage(self, kernel: Kernel, nest: Node, schedule: Schedule) -> Stage:
        return Stage(kernel, partial(render, nest, schedule=schedule, capabilities=self.capabilities))

    def joined_trips(self, loop: Repeat, buffers: Mapping[Tensor, Tensor]) -> Trips | None:
        return joined_trips(loop, buffers, self.capabilities)

    def serial_stage(self, kernel: Kernel, nest: Node) -> Stage:
        raise AssertionError("no stage offers its nest to be joined")

    def measure(self, candidates: Sequence[Sequence[Code]]) -> list[float]:
        assert self._measure is not None, "there is no device to time them on"
        return self._measure(candidates)


def _laid_out(stretch: Program) -> Program:
    for statement in stretch.statements:
        over = statement.body.over if isinstance(statement.body, Reduce) else ()
        is_narrowed, visited = len(over) == 1 and not statement.write, points((*statement.axes, *over))
        if has_data_bounds(split_guard(statement)[0]) and not is_narrowed and visited > _MAX_MASKED:
            raise UnsupportedError(
                f"for this bound from data a GPU would visit {visited:,} points, and the limit is "
                f"{_MAX_MASKED:,}; use the target 'cpu'",
                statement.label.source,
            )
    return follow_readers(stretch)


def _split(kernel: Kernel, parts: int) -> Split:
    return split_reductions(kernel, parts, nested=find_nested(kernel))


def _split_group(group: Group, parts: int) -> list[Kernel]:
    """The group with its folds over the rows left in parts, and then the kernels that join those."""
    members, finishes = [], list[Kernel]()
    for member in group.members:
        if member.folds_rows:
            _, first, finish = split_reductions(member.kernel, parts, f"\0part{len(finishes)}.")
            member, finishes = member._replace(kernel=first), [*finishes, finish]
        members.append(member)
    return [Group.of(members, dict(group.private)), *finishes]


def _worth_tiling(kernel: Kernel) -> Contraction | Nested | None:
    if ragged_indices(kernel):
        return None
    nested = find_nested(kernel)
    if nested and (nested.weighted or nested.peak or hint(nested.sizes[3]) > REGISTER_ROW):
        return nested
    return find_contraction(kernel)


def _with_packed_weights(kernel: Kernel, contraction: Contraction, packer: Packer) -> Kernel:
    """Lay out each operand that is made of weights as [term][row or column], which needs no transposing.

    Of one that is widened, the narrow parts are packed. But if they can be read as they lie they are left so,
    and then one copy also serves gathers, and the programs for single rows.
    """
    reduction = contraction.reduction
    sides = dict.fromkeys(contraction.row_operands, contraction.rows)
    sides |= dict.fromkeys(contraction.column_operands, contraction.columns)
    weights = {
        operand: parts
        for operand, side in sides.items()
        if all(map(packer.can_pack, parts := narrow_parts(operand))) and side[-1] in operand.indices
        if parts == [operand] or access(operand, side, reduction.over).width == 1
    }
    if not weights:
        return kernel
    over = _term_order(reduction, [operand for operand in sides if operand not in weights])
    packed: dict[Expr, Expr] = {
        part: packer.pack(part, (*contraction.batch, *over, *side), 4 if len(side) == 1 else 1)
        for operand, parts in weights.items()
        for part in parts
        if (side := sides[operand])[-1] in part.indices
    }
    return kernel.replaced({reduction: Reduce(reduction.op, over, replace_parts(contraction.body, packed))})


@heuristic
def _in_whole_vectors(kernel: Kernel) -> Kernel:
    """A reduction along rows of narrow values gets an inner index, whose run of terms is one 16-byte load."""
    if len(kernel.all_reductions) != 1 or not kernel.reductions or ragged_indices(kernel):
        return kernel
    (reduction,), number = kernel.reductions, kernel.unused_number()
    last, main = (
        reduction.over[-1],
        max(loads(reduction), key=lambda load: points(load.indices), default=None),
    )
    if main is None or main.dtype.itemsize >= 4 or stride(main, last) != 1 or is_open(last.extent):
        return kernel
    length = 16 // main.dtype.itemsize
    if last.extent % length or last.extent == length or points(reduction.over) < _LONG_ROW:
        return kernel
    pair = Index(number, last.extent // length), Index(number + 1, length)
    return kernel.reindexed({last: position_in(pair)}, {last: pair})


@heuristic
def _term_order(reduction: Reduce, operands: Sequence[Expr]) -> tuple[Index, ...]:
    """Innermost, an index that whole tiles stay within, so that padding is tested once a tile."""

    def merit(index: Index) -> tuple[bool, bool, int]:
        steps = [stride(load, index) for load in loads(*operands)]
        unit = next(unit for unit in (32, 16, 8, 4, 2, 1) if divides(unit, index.extent))
        return unit >= 8, index.extent >= 8 and 1 in steps, unit

    best = max(reversed(reduction.over), key=merit)
    if reduction.op not in FOLDS or not divides(8, best.extent):
        return reduction.over
    return *(index for index in reduction.over if index is not best), best
