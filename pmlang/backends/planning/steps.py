"""From kernels, and repeated runs of them, to the steps of a plan.

A loop whose kernels are all too small to share among threads becomes one kernel. Any other is its kernels'
steps between two that count the trips and jump. But if its trips are independent, threads share those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from pmlang.backends.kernel.form import Aliases, Kernel, Store, flat
from pmlang.backends.kernel.grouping import Group, Member
from pmlang.backends.kernel.sequential import Repeat
from pmlang.backends.kernel.states import Update, written_states
from pmlang.backends.loops.nest import (
    Binding,
    Block,
    For,
    LoopIndex,
    Memory,
    Node,
    allocate,
    assign,
    block,
    for_each,
    relocated,
    walk,
)
from pmlang.backends.loops.nest import Store as NestStore
from pmlang.backends.loops.transforms import ranged, with_expressions
from pmlang.backends.planning.backend import Backend, Code, Stage, choose_schedule
from pmlang.backends.planning.device import KernelInfo
from pmlang.errors import PmlangError
from pmlang.ir import Expr, Index, Load, Program, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.definitions import with_tensors
from pmlang.ir.dtypes import BOOL, INT64
from pmlang.ir.sizes import heuristic, hint, is_open, most
from pmlang.ir.traverse import loads, replace_parts
from pmlang.passes.simplify import few_writes

_LONG_LOOP = 1 << 20  # trips, which may take long enough for Ctrl-C to matter
_REGISTER_ELEMENTS = 16  # of a carried array that is worth copying in and out
_TASK_OPERATIONS = 1 << 14  # a few microseconds, beside which handing out a task costs little
_MOST_TASKS = 256
_UNINTERRUPTED = 10**12  # operations: some seconds, for which Ctrl-C may have to wait
_FEW_TRIPS = 8  # that would leave threads idle, which the body's own tasks keep busy


@dataclass(frozen=True)
class Step:
    """With a `jump`, if it leaves its last argument true, the run goes on so many steps away."""

    info: KernelInfo
    arguments: tuple[Tensor, ...]  # those that it writes come last
    launch: Any
    jump: int = 0
    # Of a loop's first step, whose last argument but one is given the number of trips.
    trips: int | None = None  # if that is known ahead
    exits: bool = False  # whether the loop may end sooner


class Overwrites(NamedTuple):
    """The states whose new values may take the memory of their old ones, if a run ends once it begins."""

    names: tuple[str, ...]
    states: tuple[str, ...]  # those, and the others that the program both reads and writes
    first_step: int  # that overwrites one. From there on no step can fail or take long.


Observer = Callable[[Step, Code], None]


class _Dispatch(NamedTuple):
    name: str
    stage: Stage
    buffers: Mapping[Tensor, Tensor]  # of the stage's own tensors
    is_copy: bool = False  # whether it only fills a table for a later stage of its kernel
    operations: int | None = None  # if it holds a loop, which its kernel doesn't count

    def touched(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return [self.buffers[tensor] for tensor in tensors]


class _Repeated(NamedTuple):
    loop: Repeat
    body: list[_Dispatch | _Repeated]


def _dispatches(items: Sequence[_Dispatch | _Repeated]) -> Iterator[_Dispatch]:
    for item in items:
        yield from _dispatches(item.body) if isinstance(item, _Repeated) else [item]


class Steps:
    """Kernels that differ only in the names of their tensors are scheduled and rendered once.

    `buffers` gives the tensor whose buffer another shares. `live` has the buffers that each step needs kept.
    """

    def __init__(
        self,
        work: Sequence[Kernel | Repeat],
        buffers: Mapping[Tensor, Tensor],
        results: Collection[Tensor],
        backend: Backend,
        tune: bool,
        observe: Observer | None,
    ) -> None:
        self._buffers, self._backend, self._observe = buffers, backend, observe
        self._stages: dict[Kernel, list[Stage]] = {}
        self._codes: dict[tuple[Stage, Aliases], Code] = {}
        self._numbered = 0
        self.steps: list[Step] = []
        self._step_codes: list[Code] = []
        self.live: list[list[Tensor]] = []
        if any(isinstance(item, Repeat) for item in work):
            items = self._scheduled(work, tune)
            self._uses = self._count_uses(items) + Counter(results)
            self._emit(items, 1)
        else:
            for kernel in work:  # one by one, so that a back end's compiler can start at once
                self._emit(self._scheduled([kernel], tune), 1)

    def overwrites(self, program: Program, updates: Sequence[Update]) -> Overwrites | None:
        """None if there are none, or if some state changes its type or shares its result."""
        states, shown = written_states(program), Counter(program.outputs.values())
        if any(
            (old.shape, old.dtype, 1) != (new.shape, new.dtype, shown[new]) for old, new in states.items()
        ):
            return None
        earliest, operations = len(self.steps), 0
        for step, code in zip(reversed(self.steps), reversed(self._step_codes)):
            operations += hint(step.info.operations)
            has_loop = any(
                isinstance(node, For) and node.until for node in (walk(code.nest) if code.nest else ())
            )
            if step.jump or step.launch.checks or has_loop or operations > _UNINTERRUPTED:
                break
            earliest -= 1
        places = [(tensor, place) for place, step in enumerate(self.steps) for tensor in step.arguments]
        first, last, mended = dict(reversed(places)), dict(places), {update.name for update in updates}
        starts = {}
        for state, result in states.items():
            old, new = flat(state), flat(result)
            start, end = first.get(new, -1), last.get(old, -1)
            if few_writes(state) and state.name not in mended and start >= max(earliest, end):
                code = self._step_codes[start]
                formals = dict(zip(self.steps[start].arguments, code.kernel.tensors))
                if end < start or (code.nest and _may_share_memory(code.nest, formals[old], formals[new])):
                    starts[state.name] = start
        names = tuple(state.name for state in states)
        return Overwrites(tuple(starts), names, min(starts.values())) if starts else None

    def _scheduled(self, work: Sequence[Kernel | Repeat], tune: bool) -> list[_Dispatch | _Repeated]:
        items: list[_Dispatch | _Repeated] = []
        for item in work:
            if isinstance(item, Kernel):
                items += self._kernel(item, tune)
                continue
            # Timing a kernel alone would run it at a counter for which it has no meaning.
            item = item._replace(trips=with_tensors(item.trips, self._buffers))
            if joined := self._backend.joined_trips(item, self._buffers):
                same = {tensor: tensor for tensor in joined.stage.kernel.tensors}
                whole = _Dispatch(item.label.name or "loop", joined.stage, same, operations=joined.operations)
                items.append(_Repeated(joined.outer, [whole]) if joined.outer else whole)
                continue
            body = self._scheduled(item.body, tune=False)
            changing = {
                tensor for step in _dispatches(body) for tensor in step.touched(step.stage.kernel.writes)
            }
            changing.add(item.counter.load.tensor)
            is_same = [
                isinstance(step, _Dispatch)
                and step.is_copy
                and changing.isdisjoint(step.touched(step.stage.kernel.reads))
                for step in body
            ]
            items += [step for step, is_hoisted in zip(body, is_same) if is_hoisted]
            if body := [step for step, is_hoisted in zip(body, is_same) if not is_hoisted]:
                items.append(_Repeated(item, body))
        return items

    def _kernel(self, kernel: Kernel, tune: bool) -> list[_Dispatch]:
        backend, neutral = self._backend, kernel.neutral_names()
        canonical = kernel.renamed(neutral)
        with _blaming(kernel):
            for tensor in kernel.tensors:
                backend.bytes_of(tensor)
            if canonical not in self._stages:
                self._stages[canonical] = backend.stages(canonical, choose_schedule(canonical, backend, tune))
        stages, self._numbered = self._stages[canonical], self._numbered + 1
        actual = {new: self._buffers.get(old, old) for old, new in neutral.items()}
        writers = Counter(tensor for stage in stages for tensor in stage.kernel.writes)
        dispatches = []
        for number, stage in enumerate(stages):
            staged = stage.kernel
            buffers = {
                tensor: actual.get(tensor)
                or Tensor(f"\0{self._numbered}{tensor.name}", tensor.shape, tensor.dtype)
                for tensor in staged.tensors
            }
            is_copy = not staged.checks and all(
                tensor not in actual and writers[tensor] == 1 for tensor in staged.writes
            )
            name = kernel.writes[0].name.replace("\0", ".") + (f".{number}" if number else "")
            dispatches.append(_Dispatch(name, stage, buffers, is_copy))
        return dispatches

    def _count_uses(self, items: Sequence[_Dispatch | _Repeated]) -> Counter[Tensor]:
        uses = Counter[Tensor]()
        for item in items:
            if isinstance(item, _Dispatch):
                uses.update(item.buffers.values())
            else:
                uses.update(self._count_uses(item.body))
                uses.update(load.tensor for load in loads(item.loop.trips))
        return uses

    def _emit(self, items: Sequence[_Dispatch | _Repeated], times: int) -> None:
        for item in items:
            if isinstance(item, _Dispatch):
                self._add(item, times)
            elif (tasks := self._tasks_for(item)) > 1 or self._is_serial(item):
                whole = self._joined(item, tasks)
                if whole.stage.kernel.tensors:  # or all that it served is empty
                    self._add(whole._replace(operations=_operations([item])), times)
            else:
                self._jump_around(item, times)

    def _is_serial(self, item: _Dispatch | _Repeated) -> bool:
        if isinstance(item, _Repeated):
            return self._tasks_for(item) == 1 and all(map(self._is_serial, item.body))
        return _can_join(item.stage) and not _has_tasks(item.stage)

    def _tasks_for(self, repeated: _Repeated) -> int:
        """Into how many parts a loop's trips are shared out."""
        dispatches, trips = list(_dispatches(repeated.body)), repeated.loop.counter.extent
        if not repeated.loop.is_independent or not all(_can_join(step.stage) for step in dispatches):
            return 1
        local = self._local_buffers(repeated)
        for dispatch in dispatches:  # a kernel may have been given the whole of an array to write
            for store in dispatch.stage.kernel.stores:
                if not store.base and dispatch.buffers[store.target.tensor] not in local:
                    return 1
        trips = hint(trips)
        if trips < _FEW_TRIPS and any(_has_tasks(step.stage) for step in dispatches):
            return 1
        return max(min(hint(_operations([repeated])) // _TASK_OPERATIONS, trips, _MOST_TASKS), 1)

    def _local_buffers(self, repeated: _Repeated) -> list[Tensor]:
        """Those that only a loop uses, and that it writes."""
        uses = self._count_uses([repeated])
        written = {
            tensor for step in _dispatches(repeated.body) for tensor in step.touched(step.stage.kernel.writes)
        }
        return [tensor for tensor in uses if tensor in written and uses[tensor] == self._uses[tensor]]

    def _add(self, dispatch: _Dispatch, times: int) -> None:
        stage = dispatch.stage
        kernel, buffers = stage.kernel, dispatch.buffers
        written = {buffers[tensor]: tensor for tensor in kernel.writes}
        aliases = tuple(
            (tensor, written[buffers[tensor]]) for tensor in kernel.reads if buffers[tensor] in written
        )
        if (stage, aliases) not in self._codes:
            with _blaming(kernel):
                self._codes[stage, aliases] = stage.render(
                    replace(kernel, aliases=aliases) if aliases else kernel
                )
        code = self._codes[stage, aliases]
        operations = code.kernel.operations if dispatch.operations is None else dispatch.operations
        moved = _bytes_moved(code.kernel, self._backend)
        info = KernelInfo(dispatch.name, code.source, code.schedule, times * operations, times * moved)
        self.steps.append(Step(info, tuple(dispatch.touched(code.kernel.tensors)), code.launch))
        self._step_codes.append(code)
        self.live.append(list(self.steps[-1].arguments))
        if self._observe:
            self._observe(self.steps[-1], code)

    def _jump_around(self, repeated: _Repeated, times: int) -> None:
        loop, counter = repeated.loop, repeated.loop.counter.load
        trips, flag = (
            build.load(Tensor(f"{counter.tensor.name}\0{name}", (1,), dtype), [0])
            for name, dtype in [("trips", INT64), ("jumps", BOOL)]
        )
        zero, following = build.constant(0, INT64), build.apply("add", counter, build.constant(1, INT64))
        stores = (
            Store(counter, zero),
            Store(trips, loop.trips),
            Store(flag, build.apply("le", loop.trips, zero)),
        )
        first = len(self.steps)
        self._emit(self._kernel(Kernel((), stores, loop.label), False), times)
        self._emit(repeated.body, times * loop.counter.extent)
        goes_on = build.all_of(
            [build.apply("lt", following, trips), *map(build.negate, filter(None, [loop.exit]))]
        )
        counted = build.load(Tensor(f"{counter.tensor.name}\0next", (1,), INT64), [0])
        (last,) = self._kernel(
            Kernel((), (Store(counted, following), Store(flag, goes_on)), loop.label), False
        )
        buffers = {
            formal: counter.tensor if actual is counted.tensor else actual
            for formal, actual in last.buffers.items()
        }
        self._add(last._replace(buffers=buffers), times)
        length, count = len(self.steps) - first, build.as_affine(loop.trips)
        known = None if count is None or count.varying else count.constant
        self.steps[first], self.steps[-1] = (
            replace(self.steps[first], jump=length, trips=known, exits=loop.exit is not None),
            replace(self.steps[-1], jump=2 - length),
        )
        # What the body takes from before the loop is needed again on the next trip.
        inside = {tensor for live in self.live[first + 1 :] for tensor in live}
        self.live[-1] += dict.fromkeys(
            tensor for live in self.live[: first + 1] for tensor in live if tensor in inside
        )

    def _joined(self, repeated: _Repeated, tasks: int) -> _Dispatch:
        """Buffers that only the loop uses become its allocations, and small carried arrays are copied in."""
        members: list[Kernel] = []
        trips = self._loop_nest(repeated, members, is_outermost=True)
        share = ceil_div(trips.index.extent, tasks)
        task = LoopIndex("task", ceil_div(trips.index.extent, share))
        nest: Node = ranged(trips, affine(task) * share, affine(task) * share + share)
        counters = {tensor for kernel in members for tensor in kernel.writes if tensor not in nest.writes}
        local = self._local_buffers(repeated)
        carried = [
            tensor
            for tensor in self._count_uses([repeated])
            if tensor in nest.writes
            and tensor not in local
            and not is_open(tensor.size)
            and tensor.size <= _REGISTER_ELEMENTS
            and tasks == 1
        ]
        copies = {tensor: Tensor(f"{tensor.name}\0held", tensor.shape, tensor.dtype) for tensor in carried}
        nest = relocated(nest, {old: partial(_in, new) for old, new in copies.items()})
        steps = [
            *(_copy(old, new) for old, new in copies.items()),
            nest,
            *(_copy(new, old) for old, new in copies.items()),
        ]
        nest = for_each([task], allocate([*local, *copies.values()], Memory.REGISTER, *steps), Binding.TASK)
        whole = Group.of(
            [Member(kernel, (), Index(0, 1)) for kernel in members], dict.fromkeys([*local, *counters])
        )
        stage = self._backend.serial_stage(replace(whole, label=repeated.loop.label), nest)
        return _Dispatch(
            repeated.loop.label.name or "loop", stage, {tensor: tensor for tensor in whole.tensors}
        )

    def _loop_nest(self, repeated: _Repeated, members: list[Kernel], is_outermost: bool = False) -> For:
        """`members` gains kernels that touch what the nest does."""
        loop, nodes = repeated.loop, list[Node]()
        members.append(Kernel((), (Store(loop.counter.load, loop.trips),)))
        for item in repeated.body:
            if isinstance(item, _Repeated):
                nodes.append(self._loop_nest(item, members))
            else:
                assert item.stage.nest is not None
                members.append(item.stage.kernel.renamed(item.buffers))
                nodes.append(
                    relocated(item.stage.nest, {old: partial(_in, new) for old, new in item.buffers.items()})
                )
        index = LoopIndex(loop.counter.load.tensor.name, loop.counter.extent)
        body = with_expressions(
            block(*nodes),
            partial(replace_parts, values=dict.fromkeys([loop.counter, loop.counter.load], affine(index))),
        )
        # A loop that may end early can also be interrupted.
        may_be_long = is_outermost or most(index.extent) > _LONG_LOOP
        until: Expr | None = (
            with_tensors(loop.exit, self._buffers) if loop.exit else build.FALSE if may_be_long else None
        )
        is_whole = build.as_affine(loop.trips) is affine(index.extent)
        return For(index, body, stop=None if is_whole else loop.trips, until=until)


@contextmanager
def _blaming(kernel: Kernel) -> Iterator[None]:
    try:
        yield
    except PmlangError as error:
        error.at = error.at or kernel.label.source
        raise


def _may_share_memory(node: Node, old: Tensor, new: Tensor) -> bool:
    """Whether a nest loads an element of one tensor only just before it assigns that element of the other."""
    steps, assigned = node.children if isinstance(node, Block) else [node], set[Any]()
    for step in reversed(steps):
        if isinstance(step, NestStore) and new in step.writes:
            if step.fold:
                return False
            assigned.update(target.subscripts for target in step.targets if target.tensor is new)
        elif not all(_may_share_memory(child, old, new) for child in step.children):
            return False
        allowed = assigned if isinstance(step, NestStore) else ()
        if any(
            load.tensor is new or (load.tensor is old and load.subscripts not in allowed)
            for load in loads(*step.expressions)
        ):
            return False
    return True


def _can_join(stage: Stage) -> bool:
    return stage.nest is not None and type(stage.kernel) is Kernel


def _has_tasks(stage: Stage) -> bool:
    nodes = walk(stage.nest) if stage.nest else ()
    return any(isinstance(node, For) and node.binding is Binding.TASK for node in nodes)


def _in(tensor: Tensor, access: Load) -> Load:
    return Load(tensor, access.subscripts)


def _copy(source: Tensor, target: Tensor) -> Node:
    index = LoopIndex("element", source.size)
    return for_each(
        [index], assign(build.load(target, [index]), build.load(source, [index])), Binding.UNROLLED
    )


@heuristic
def _operations(items: Sequence[_Dispatch | _Repeated]) -> int:
    """At most, since a loop may make fewer trips than its cap."""
    return sum(
        max(item.stage.kernel.operations, 1)
        if isinstance(item, _Dispatch)
        else item.loop.counter.extent * _operations(item.body)
        for item in items
    )


@heuristic
def _bytes_moved(kernel: Kernel, backend: Backend) -> int:
    visits = dict.fromkeys(kernel.tensors, 0)
    for load in [*kernel.loads, *(store.target for store in kernel.stores)]:
        visits[load.tensor] += points(load.indices)
    return sum(
        backend.bytes_of(tensor)
        if count >= tensor.size
        else count * (backend.bytes_of(tensor) // tensor.size)
        for tensor, count in visits.items()
    )
