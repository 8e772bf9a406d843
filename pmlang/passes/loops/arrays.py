"""A Loop as C would have it: statements that overwrite arrays.

In this imperative form a statement's `out` is an array that others may write too, and is its own base. A
loop's `results` are the arrays that outlive a trip. So steps can be moved, split and copied freely.
`Arrays.functional` gives each version of an array a tensor again.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pmlang.ir import (
    Affine,
    Carry,
    Const,
    Counter,
    Expr,
    Index,
    Load,
    Loop,
    Program,
    Reduce,
    Statement,
    Tensor,
    Write,
    affine,
    box,
    build,
)
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import TRUE
from pmlang.ir.definitions import Definitions, copy_of, renamed, with_tensors
from pmlang.ir.guards import conjuncts, is_in_range, paths_to
from pmlang.ir.program import Step, walk
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import has_loads, loads, own_indices, replace_parts, substitute, to_affine

_FEWEST_BLOCKS = 4  # for which blocking is worth its code


def statements_in(steps: Iterable[Step]) -> list[Statement]:
    return [step for step in walk(steps) if isinstance(step, Statement)]


def written(*steps: Step) -> list[Tensor]:
    return list(dict.fromkeys(statement.out for statement in statements_in(steps)))


def target_of(statement: Statement) -> Load:
    return build.load(statement.out, statement.write.subscripts if statement.write else statement.axes)


def guard_of(statement: Statement) -> Expr:
    return statement.write.guard if statement.write else build.TRUE


def both(first: Expr, second: Expr) -> Expr:
    """Their conjunction, in which the second is safe to evaluate only if the first holds."""
    if first is not build.TRUE and (second.can_fail or has_loads(second)):
        return build.where(first, second, build.FALSE)
    return build.all_of(list(dict.fromkeys([*conjuncts(first), *conjuncts(second)])))


def guarded(guard: Expr, value: Expr, other: Const) -> Expr:
    """where(guard, value, other), as one `where` if the value is such a one already."""
    if value.operands[2:] == (other,) and getattr(value, "op", None) == "where":
        guard, value = both(guard, value.operands[0]), value.operands[1]
    return build.where(guard, value, other)


def all_hold(margins: Iterable[Affine]) -> Expr:
    """Whether they are all at least 0."""
    return build.all_of([build.apply("ge", margin, affine(0)) for margin in margins])


def only_where(guard: Expr, statement: Statement) -> Statement:
    """Elsewhere its array stays as it is."""
    write = statement.write or Write(target_of(statement).subscripts, statement.out)
    return replace(statement, write=replace(write, guard=both(guard, write.guard)))


def boxed(statement: Statement, values: Mapping[Index, Affine] | None = None) -> Statement:
    """With `values` for some indices, and its loops, which may be any indices, numbered in order."""
    loops, body = box([index.extent for index in statement.loops]), statement.body
    numbered = dict(zip(statement.loops, map(affine, loops)))
    numbered |= {index: to_affine(substitute(value, numbered)) for index, value in (values or {}).items()}
    term = body.body if isinstance(body, Reduce) else body
    moved = replace(statement, body=term).map(partial(substitute, values=numbered))
    axes, over = loops[: len(statement.axes)], loops[len(statement.axes) :]
    body = Reduce(body.op, over, moved.body) if isinstance(body, Reduce) else moved.body
    return Statement(statement.out, axes, body, moved.write, replace(statement.label, index_names=()))


def assignment(
    like: Statement, target: Load, axes: Sequence[Index], value: Expr, guard: Expr = build.TRUE
) -> Statement:
    """target = value where the guard holds, with another statement's label. It is yet to be `boxed`."""
    write = Write(target.subscripts, target.tensor, None, guard)
    return Statement(target.tensor, tuple(axes), build.as_value(value), write, like.label)


def mapped(step: Step, change: Callable[[Statement], Iterable[Step]]) -> list[Step]:
    """With some steps in the place of each statement."""
    if isinstance(step, Statement):
        return list(change(step))
    return [replace(step, body=tuple(new for inner in step.body for new in mapped(inner, change)))]


def carrying(loop: Loop, arrays: Iterable[Tensor]) -> Loop:
    """With more arrays that outlive a trip."""
    return replace(loop, carried=(*loop.carried, *(Carry(*[array] * 4) for array in arrays)))


def at_counters(steps: Iterable[Step], values: Mapping[Index, Affine]) -> tuple[Step, ...]:
    return tuple(renamed(step, {}, values) for step in steps)


class Arrays:
    """Converts the Loops of one Program to and fro, and names what is added to it."""

    def __init__(self, program: Program) -> None:
        self._names = Definitions.rewriting(program)
        self._forms: dict[Loop, Loop] = {}
        self._counters = -min(step.counter.number for step in walk(program.steps) if isinstance(step, Loop))

    def counter(self, extent: int) -> Counter:
        self._counters += 1
        return Counter(-self._counters, extent)

    def like(self, array: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        name = self._names.unused_name(array.name.split(".")[0])
        return Tensor(name, array.shape if shape is None else tuple(shape), array.dtype)

    def table(self, like: Statement, axes: Sequence[Index], value: Expr) -> tuple[Statement, Load]:
        """A statement that gives a new array a value at each point of some axes, and a point's element."""
        name = self._names.unused_name(like.out.name.split(".")[0])
        array = Tensor(name, tuple(axis.extent for axis in axes), value.dtype)
        statement = Statement(array, tuple(axes), build.as_value(value), None, like.label)
        return boxed(statement), build.load(array, axes)

    def zeros(self, array: Tensor, like: Step) -> Statement:
        return Statement(array, box(array.shape), build.constant(0, array.dtype), None, like.label)

    def imperative(self, loop: Loop) -> Loop:
        """The arrays that it carries are its `current` tensors."""
        if loop not in self._forms:
            self._forms[loop] = self._imperative(
                loop, {carry.current: carry.current for carry in loop.carried}
            )
        return self._forms[loop]

    def _imperative(self, loop: Loop, arrays: dict[Tensor, Tensor]) -> Loop:
        """`arrays` gives the array that holds each tensor, if that isn't the tensor itself."""
        loop = self._with_snapshots(loop)
        last_use = {tensor: place for place, step in enumerate(loop.body) for tensor in step.reads}
        last_use |= dict.fromkeys(loop.trip_results, len(loop.body))
        following = {
            base: out
            for place, step in enumerate(loop.body)
            for base, out in (successors(step) or _like_operands(step)).items()
            if last_use[base] == place
        }
        owned = set[Tensor]()  # the tensors that it may overwrite
        replacing: dict[Tensor, Tensor] = {}  # the carried tensor that a new value can take the place of
        for carry in loop.carried:
            chain = [carry.current]
            while chain[-1] in following:
                chain.append(following[chain[-1]])
            if chain[-1] is carry.updated:
                owned.add(carry.current)
                arrays |= dict.fromkeys(chain, arrays[carry.current])
            else:
                replacing[carry.updated] = carry.current

        body: list[Step] = []

        def continued(base: Tensor, out: Tensor) -> Tensor:
            if base in owned and following.get(base) is out:
                arrays[out] = arrays.get(base, base)
            else:
                body.append(copy_of(arrays.get(base, base), out, step.label))
            return arrays.get(out, out)

        for place, step in enumerate(loop.body):
            if isinstance(step, Loop):
                arrays |= {carry.current: continued(carry.initial, carry.final) for carry in step.carried}
                body.append(self._imperative(step, arrays))
            elif step.write and isinstance(step.write.base, Tensor):
                array = continued(step.write.base, step.out)
                body.append(renamed(replace(step, write=replace(step.write, base=array)), arrays))
            elif step.write and isinstance(step.write.base, Const):
                body.append(Statement(step.out, box(step.out.shape), step.write.base, None, step.label))
                body.append(renamed(replace(step, write=replace(step.write, base=step.out)), arrays))
            else:
                if step.out in replacing and last_use.get(replacing[step.out], 0) <= place:
                    arrays[step.out] = arrays[replacing.pop(step.out)]
                body.append(renamed(step, arrays))
            owned.update(step.results)
        body += [copy_of(arrays.get(new, new), arrays[old], loop.label) for new, old in replacing.items()]
        done = loop.exit and arrays.get(loop.exit, loop.exit)
        carried = tuple(Carry(*[arrays[carry.current]] * 4) for carry in loop.carried)
        return Loop(loop.counter, with_tensors(loop.trips, arrays), carried, tuple(body), done, loop.label)

    def _with_snapshots(self, loop: Loop) -> Loop:
        """No step reads a carried array's version after the next has been made."""
        body, later, versions = list[Step](), list(loop.body), {carry.current for carry in loop.carried}
        while later:
            step, *later = later
            for base, out in successors(step).items():
                if base in versions:
                    copies, later = spared(base, step, later, self._names)
                    body += copies
                    versions.add(out)
            body.append(step)
        return replace(loop, body=tuple(body))

    def functional(self, steps: Sequence[Step], loop: Loop) -> list[Step]:
        """Steps that can stand for a Loop, given some that can stand for its imperative form."""
        versions = {carry.current: carry.initial for carry in loop.carried}
        made = self._functional(steps, versions, {})
        lasts = self._own_versions([carry.current for carry in loop.carried], versions, made, loop)
        finals = dict(zip(lasts, loop.results))
        return [renamed(step, finals) for step in made]

    def _own_versions(
        self, arrays: Sequence[Tensor], versions: Mapping[Tensor, Tensor], steps: list[Step], loop: Loop
    ) -> list[Tensor]:
        """The arrays' latest versions, as distinct tensors that the steps define, by copies if need be."""
        unclaimed, lasts = {tensor for step in steps for tensor in step.results}, []
        for last in (versions[array] for array in arrays):
            if last not in unclaimed:
                steps.append(copy_of(last, last := self.like(last), loop.label))
            unclaimed.discard(last)
            lasts.append(last)
        return lasts

    def _functional(
        self, steps: Sequence[Step], versions: dict[Tensor, Tensor], counters: Mapping[Index, Affine]
    ) -> list[Step]:
        made: list[Step] = []
        for step in steps:
            if isinstance(step, Loop):
                made.append(self._loop(step, versions, counters))
                continue
            step = _dense_if_whole(step)
            statement = renamed(step, versions, counters)
            sources = [
                tensor for tensor in statement.reads if tensor.shape == step.out.shape and not step.write
            ]
            if sources and statement.body is build.load(sources[0], step.axes):
                versions[step.out] = sources[0]
            else:
                versions[step.out] = self.like(step.out)
                made.append(replace(statement, out=versions[step.out]))
        return made

    def _loop(self, loop: Loop, versions: dict[Tensor, Tensor], counters: Mapping[Index, Affine]) -> Loop:
        arrays = [array for array in written(loop) if array in versions]
        counter, currents = self.counter(loop.counter.extent), list(map(self.like, arrays))
        inside = versions | dict(zip(arrays, currents))
        body = self._functional(loop.body, inside, {**counters, loop.counter: affine(counter)})
        lasts = self._own_versions([*arrays, *filter(None, [loop.exit])], inside, body, loop)
        carried = tuple(
            Carry(versions[array], current, last, self.like(array))
            for array, current, last in zip(arrays, currents, lasts)
        )
        trips = build.as_value(with_tensors(loop.trips, versions, counters))
        versions |= {array: carry.final for array, carry in zip(arrays, carried)}
        return Loop(counter, trips, carried, tuple(body), loop.exit and lasts[-1], loop.label)


def _like_operands(step: Step) -> dict[Tensor, Tensor]:
    """A dense statement's result, by each tensor of its form that it reads."""
    if isinstance(step, Loop) or step.write:
        return {}
    return {
        read: step.out for read in step.reads if (read.shape, read.dtype) == (step.out.shape, step.out.dtype)
    }


def _dense_if_whole(statement: Statement) -> Statement:
    """A write of every element, which reads none, starts its array afresh. So a workspace isn't carried."""
    write, out = statement.write, statement.out
    if not write or write.combine or write.guard is not build.TRUE:
        return statement
    axes = {affine(axis): axis for axis in statement.axes}
    order = tuple(axes.get(position) for position in write.subscripts)
    is_whole = tuple(axis and axis.extent for axis in order) == out.shape
    if not is_whole or not len(set(order)) == len(order) == len(statement.axes):
        return statement
    if out.size > 1 and any(load.tensor is out for load in statement.loads):
        return statement
    return boxed(replace(statement, axes=order, write=None))  # type: ignore[arg-type]


# What may stand for an imperative Loop, given expressions that are at least 0 wherever it is reached.
Transform = Callable[[Loop, Sequence[Affine], Arrays], Sequence[Step] | None]


def limits(loop: Loop) -> list[Affine | None]:
    """The expressions of which its trips are the least; None for one that isn't linear."""
    pending, found = [loop.trips], []
    for trips in pending:
        if getattr(trips, "op", None) == "min":
            pending += trips.operands
        else:
            limit = build.as_affine(trips)
            found.append(limit if limit is not None and not limit.can_fail else None)
    return found


def margins(loop: Loop) -> list[Affine]:
    """Expressions that are at least 0 on each of its trips."""
    return [limit - affine(loop.counter) - 1 for limit in limits(loop) if limit is not None]


def is_regular(loop: Loop) -> bool:
    """Whether its trips depend on no data."""
    return loop.exit is None and None not in limits(loop)


class Blocks(NamedTuple):
    """A loop as one over blocks, which is yet to be given its body, and one within a block."""

    outer: Loop
    inner: Loop
    first: Affine  # the trip with which the block starts
    rest: list[Step]  # the trips that no block makes


def in_blocks(loop: Loop, size: int, arrays: Arrays, are_whole: bool = False) -> Blocks | None:
    """Unless they `are_whole`, the last block may be short."""
    trips = limits(loop)[0]
    if (
        trips is None
        or loop.exit
        or len(limits(loop)) > 1
        or hint(loop.counter.extent) < _FEWEST_BLOCKS * size
    ):
        return None
    block, within = arrays.counter(ceil_div(loop.counter.extent, size)), arrays.counter(size)
    first, count = affine(block) * size, (trips if are_whole else trips + size - 1) // size
    body = at_counters(loop.body, {loop.counter: first + affine(within)})
    outer = replace(loop, counter=block, trips=build.as_value(count))
    if not are_whole:
        length = build.apply("min", trips - first, affine(size))
        return Blocks(outer, replace(loop, counter=within, trips=length, body=body), first, [])
    last, left = arrays.counter(size - 1), build.apply("min", trips, trips - count * size)
    rest = replace(
        loop,
        counter=last,
        trips=left,
        body=at_counters(loop.body, {loop.counter: count * size + affine(last)}),
    )
    inner = replace(loop, counter=within, trips=affine(size), body=body)
    return Blocks(outer, inner, first, [] if left is build.as_value(affine(0)) else [rest])


def work_of(steps: Sequence[Step]) -> int:
    """The most points that they may visit."""
    return sum(
        step.counter.extent * work_of(step.body) if isinstance(step, Loop) else step.points for step in steps
    )


def depth_of(steps: Sequence[Step]) -> int:
    return max((1 + depth_of(step.body) for step in steps if isinstance(step, Loop)), default=0)


def transformed(program: Program, transforms: Sequence[Transform], depth: int) -> Program:
    """With each transform in turn made of the Loops inside `depth` others. The same object if none is."""

    def visit(
        transform: Transform, steps: tuple[Step, ...], known: list[Affine], remaining: int
    ) -> tuple[Step, ...]:
        made: list[Step] = []
        for step in steps:
            if isinstance(step, Statement):
                made.append(step)
            elif remaining:
                body = visit(transform, step.body, known + margins(step), remaining - 1)
                made.append(step if body == step.body else replace(step, body=body))
            else:
                new = transform(arrays.imperative(step), known, arrays)
                made += [step] if new is None else arrays.functional(new, step)
        return tuple(made)

    if depth >= depth_of(program.steps):
        return program
    arrays = Arrays(program)
    for transform in transforms:
        if (steps := visit(transform, program.steps, [], depth)) != program.steps:
            program = replace(program.with_statements(steps).pruned(), inputs=program.inputs)
    return program


def successors(step: Step) -> dict[Tensor, Tensor]:
    """What each tensor that a step could overwrite would become."""
    if isinstance(step, Statement):
        return {step.write.base: step.out} if step.write and isinstance(step.write.base, Tensor) else {}
    return {carry.initial: carry.final for carry in reversed(step.carried) if carry.initial not in step.free}


def spared(
    tensor: Tensor, writer: Step, later: Sequence[Step], names: Definitions
) -> tuple[list[Statement], list[Step]]:
    """Copies, to go before a tensor's writer, of what later steps need of it; and those reading them."""
    unready = {result for step in (writer, *later) for result in step.results}
    steps: list[Step] = []
    whole: Tensor | None = None
    names.statements.clear()
    for step in later:
        if tensor in step.reads:
            sliced = None
            if isinstance(step, Statement) and not (step.write and step.write.base is tensor):
                names.serve(step)
                sliced = _with_snapshot(step, tensor, unready, names)
            if sliced is None and whole is None:
                whole = Tensor(names.unused_name(f"{tensor.name}.old"), tensor.shape, tensor.dtype)
                names.add(copy_of(tensor, whole, step.label))
            step = sliced or renamed(step, {tensor: whole or tensor})
        steps.append(step)
    return list(names), steps


def _with_snapshot(
    statement: Statement, tensor: Tensor, unready: Collection[Tensor], definitions: Definitions
) -> Statement | None:
    """The statement reading copies of just the elements that it needs of a tensor, which are defined now.

    None if they can't be told without some `unready` tensors, or are as many as the whole.
    """
    guard = statement.write.guard if statement.write else TRUE
    conditions: dict[Load, Expr] = {}
    for load, guards in paths_to(
        tensor, [statement.body, *(statement.write.subscripts if statement.write else ())], guard
    ):
        if guards is None:
            return None
        reached: Expr = TRUE
        for test, outcome in () if is_in_range(load) else reversed(guards):
            passes = test if outcome else build.negate(test)
            reached = passes if reached is TRUE else build.where(passes, reached, build.FALSE)
        conditions[load] = build.apply("or_", conditions.get(load, build.FALSE), reached)
    values = {
        load: build.where(reached, load, build.constant(0, load.dtype))
        for load, reached in conditions.items()
    }
    is_ready = not any(load.tensor in unready for load in loads(*values.values()))
    if not is_ready or sum(points(own_indices(value)) for value in values.values()) >= tensor.size:
        return None
    copies: dict[Expr, Expr] = {}
    for load, value in values.items():
        indices = own_indices(value)
        shape = tuple(index.extent for index in indices)
        body = substitute(value, dict(zip(indices, map(affine, box(shape)))))
        copies[load] = build.load(definitions.tabulate(shape, body, ".old"), indices)
    return statement.map(partial(replace_parts, values=copies))
