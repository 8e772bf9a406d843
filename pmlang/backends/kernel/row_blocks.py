"""Kernels that serve any number of rows: each is generated for one block of rows, and repeated.

The Program is bound with each row count at BLOCK times a prime of its own, which divides nothing else. So
that prime marks every loop and tensor that grows. Real buffers have room for some number of blocks, and a
fed number says how many of those to run. The rows of the last block must all be valid, and so must the
rows that gathers name: nothing checks those against the real buffers.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from pmlang.backends.kernel.backend import Backend, Code
from pmlang.backends.kernel.device import Runner
from pmlang.backends.kernel.form import Kernel, flat
from pmlang.backends.kernel.memory import assign_buffers
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.plan import Plan, Step, make_plan
from pmlang.errors import LimitError, UnsupportedError
from pmlang.ir import (
    Affine,
    Checked,
    Const,
    Expr,
    Index,
    Load,
    Program,
    Reduce,
    Statement,
    Tensor,
    Write,
    affine,
    box,
    build,
)
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import INT32
from pmlang.ir.primitives import FOLDS, identity
from pmlang.ir.traverse import postorder, rewrite, substitute
from pmlang.passes.emitter import Emitter
from pmlang.passes.optimise import optimise

BLOCK = 384  # tiles of 3 rows, and of any power of two up to 128, come out whole
_FEWEST_BLOCKS = 1 << 15  # that a prime stands for
_SCRATCH_GRAIN = 16  # elements, so that each block's scratch is aligned


class Repeater(Protocol):
    """What a device adds to its back end so that kernels can be repeated."""

    clamps_to_last: bool  # whether a gather whose row is -1 reads the last row, and not the first

    @property
    def backend(self) -> Backend: ...

    def render(self, code: Code, strides: Sequence[int], collides: bool) -> tuple[Code, int]:
        """Code that runs for each block, with each argument moved on by its stride, in elements.

        It has one more argument, the number of blocks, whose position is returned. If it `collides`,
        several blocks write to one element.
        """

    def launch(self, launch: Any, blocks: int, collides: bool) -> Any:
        """The launch of such code for up to so many blocks."""

    def load(self, plan: Plan) -> Runner: ...


def primes(count: int) -> list[int]:
    """The first few that can mark row counts."""
    numbers = range(_FEWEST_BLOCKS, 2 * _FEWEST_BLOCKS)
    return list(itertools.islice((n for n in numbers if all(n % by for by in range(2, 256))), count))


def is_unmarked(program: Program, marks: Collection[int]) -> bool:
    """Whether none of some primes divides an extent of a program."""
    extents = {
        size for each in (*program.inputs, *program.constants, *program.producers) for size in each.shape
    }
    extents |= {index.extent for each in program.statements for index in each.loops}
    return all(size % prime for size in extents - {0} for prime in marks)


def block_count(prime: int) -> Tensor:
    """The input that says how many blocks to run."""
    return Tensor(f"\0blocks{prime}", (1,), INT32)


def _refuse(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} can't be computed a block of rows at a time")


class _Cut(NamedTuple):
    """A kernel for one block. Its tensors are views of the original's."""

    kernel: Kernel
    prime: int | None
    origins: dict[Tensor, Tensor]
    streamed: set[Tensor]  # the views of one block; the others are of whole tensors


@dataclass(frozen=True)
class _Repeated:
    """A launch, before the number of blocks is known."""

    inner: Any
    order: tuple[int | None, ...]  # each argument's place among the step's; None for the number of blocks
    prime: int | None
    collides: bool
    checks: tuple[Checked, ...]


class _BlockBackend:
    """Passes each kernel of a Program on to a device's back end, cut to one block."""

    def __init__(self, repeater: Repeater, primes: Collection[int]) -> None:
        self._repeater, self._inner, self._primes = repeater, repeater.backend, primes
        self.signature = f"{self._inner.signature} in blocks {sorted(primes)}"
        self.max_buffers = self._inner.max_buffers

    def prime_of(self, extent: int) -> int | None:
        found = [prime for prime in self._primes if extent and extent % prime == 0]
        if len(found) > 1 or (found and extent // found[0] % found[0] == 0):
            raise _refuse("an array with two axes of rows")
        return found[0] if found else None

    def bytes_of(self, tensor: Tensor) -> int:
        return tensor.size * tensor.dtype.itemsize

    def prepare(self, program: Program) -> Program:
        for tensor in (*program.inputs, *program.outputs.values()):
            if any(map(self.prime_of, tensor.shape[1:])):
                raise _refuse("an array whose rows aren't its first axis")
        if any(each.dtype.kind == "c" for each in (*program.inputs, *program.constants, *program.producers)):
            raise _refuse("complex numbers")
        emitter = Emitter(program)
        for statement in program.statements:
            emitter.serving = statement
            emitter.statements.append(self._with_folds_by_block(statement, emitter))
        return program.with_statements(emitter.statements)

    def _with_folds_by_block(self, statement: Statement, emitter: Emitter) -> Statement:
        """A fold over rows becomes a fold over each block's, which is scattered into the result."""
        fold, axes = statement.body, statement.axes
        if not isinstance(fold, Reduce) or not (rows := [k for k in fold.over if self.prime_of(k.extent)]):
            return statement
        if fold.op not in FOLDS or (statement.write and statement.write.guard is not build.TRUE):
            raise _refuse(f"'{statement.out.name}'")
        extents = [BLOCK if k is rows[0] else k.extent for k in statement.loops]
        block, *loops = box([rows[0].extent // BLOCK, *extents])
        moved = {old: affine(new) for old, new in zip(statement.loops, loops)}
        moved[rows[0]] += affine(block) * BLOCK
        kept, over = tuple(loops[: len(axes)]), tuple(loops[len(axes) :])
        start = build.constant(identity(fold.op, fold.dtype), fold.dtype)
        total = emitter.define(
            tuple(extents[: len(axes)]),
            (block, *kept),
            Reduce(fold.op, over, build.as_value(substitute(fold.body, moved))),
            Write(tuple(map(affine, kept)), start, fold.op),
            ".blocks",
        )
        return replace(statement, body=build.load(total, axes))

    def arrange(self, kernel: Kernel, packer: Packer) -> Kernel:
        if any(self.prime_of(each.size) for each in kernel.reads if each in packer.fixed):
            raise _refuse("a constant for each row")
        return self._inner.arrange(kernel, packer)

    def group(self, kernels: list[Kernel], results: Collection[Tensor]) -> list[Kernel]:
        return kernels

    def schedules(self, kernel: Kernel) -> Sequence[Hashable]:
        return self._inner.schedules(self._cut(kernel).kernel)[:1]

    def measure(self, candidates: Sequence[Sequence[Code]]) -> list[float]:
        raise AssertionError("there is one schedule for each kernel")

    def most_rows(self, tensor: Tensor) -> int:
        """How many rows of a tensor the device can address."""
        prime = self.prime_of(tensor.size)
        assert prime is not None
        rows = prime * BLOCK
        width = ceil_div(tensor.size, rows)
        while rows > BLOCK:
            with suppress(LimitError):
                if (
                    self._inner.bytes_of(Tensor(tensor.name, (rows * width,), tensor.dtype))
                    and rows * width < 2**31
                ):
                    break
            rows = rows * 15 // 16
        return rows

    def _cut(self, kernel: Kernel) -> _Cut:
        folded = [index for each in kernel.parts if isinstance(each, Reduce) for index in each.over]
        growing = [index for index in (*kernel.axes, *folded) if self.prime_of(index.extent)]
        if len(growing) > 1 or (growing and growing[0] not in kernel.axes):
            raise _refuse("a loop over pairs of rows")
        axis = growing[0] if growing else None
        values = [each.value for each in kernel.stores]
        values += [each for part in kernel.parts if not isinstance(part, Load) for each in part.operands]
        if any(axis in each.operands for each in values):  # within a block, it only serves to find the row
            raise _refuse("a row's number")
        cut = _Cut(kernel, self.prime_of(axis.extent) if axis else None, {}, set())
        kernel = kernel.map(partial(rewrite, rule=partial(self._viewed, cut, axis)))
        stores = tuple(replace(each, base=each.base and each.target.tensor) for each in kernel.stores)
        kernel = Kernel(kernel.axes, stores, kernel.label)
        if axis and cut.prime:
            own = Index(axis.number, axis.extent // cut.prime)
            kernel = kernel.reindexed({axis: affine(own)}, {axis: [own] * (own.extent > 1)})
        return cut._replace(kernel=kernel)

    def _viewed(self, cut: _Cut, axis: Index | None, load: Expr) -> Expr | None:
        """A load from one block of a tensor that grows, or a gather from all of it."""
        if not isinstance(load, Load):
            return None
        tensor, (position,) = load.tensor, load.subscripts
        prime, step = self.prime_of(tensor.size), position.coefficient(axis) if axis else 0
        if prime is None and not step:
            cut.origins[tensor] = tensor
            return None
        if axis and prime and step * axis.extent == tensor.size:
            view = Tensor(f"{tensor.name}.block", (tensor.size // prime,), tensor.dtype)
            cut.streamed.add(view)
        else:
            rows = [(atom, by) for atom, by in position.terms if (atom.high + 1) * by == tensor.size]
            if step or not prime or len(rows) != 1 or rows[0][0].high + 1 != prime * BLOCK:
                raise _refuse("an array whose rows aren't its first axis")
            ((row, width),), most = rows, self.most_rows(tensor)
            if not isinstance(row, Checked):
                raise _refuse("a row's number")
            within = position - affine(row) * width
            # A load that no guard lets through must still not pass the last real row.
            within = within if within.low >= 0 and within.high < width else within % width
            is_high = self._repeater.clamps_to_last  # then one more row stands for the first, which is real
            position = affine(Checked(row.value, most + is_high, row.site)) % most * width + within
            view = Tensor(f"{tensor.name}.whole", (most * width,), tensor.dtype)
        cut.origins[view] = tensor
        return Load(view, (position,))

    def stages(self, kernel: Kernel, schedule: Any) -> list[Any]:
        from pmlang.backends.kernel.backend import Stage

        return [Stage(c.kernel, lambda _, c=c: c) for c in self.render(kernel, schedule)]  # type: ignore[misc]

    def render(self, kernel: Kernel, schedule: Any) -> list[Code]:
        cut = self._cut(kernel)
        codes, origins = self._inner.render(cut.kernel, schedule), dict(cut.origins)
        strides = {each: each.size for each in cut.streamed}
        shared = {each for each in cut.kernel.writes if each not in strides}

        def is_repeated(code: Code) -> bool:
            is_own = any(each in strides for each in code.kernel.tensors)
            return cut.prime is not None and (is_own or not shared.isdisjoint(code.kernel.writes))

        for code in filter(is_repeated, [*codes, *codes]):  # what one clears, a later one may fill
            for scratch in (each for each in code.kernel.writes if each not in origins):
                strides[scratch] = ceil_div(scratch.size, _SCRATCH_GRAIN) * _SCRATCH_GRAIN
                origins[scratch] = Tensor(scratch.name, (strides[scratch] * (cut.prime or 1),), scratch.dtype)
        rendered = []
        for code in codes:
            views, prime = code.kernel.tensors, cut.prime if is_repeated(code) else None
            nominal = code.kernel.renamed({each: origins.get(each, each) for each in views})
            order: list[int | None] = [nominal.tensors.index(origins.get(each, each)) for each in views]
            collides = not shared.isdisjoint(code.kernel.writes)
            if prime:
                code, place = self._repeater.render(code, [strides.get(each, 0) for each in views], collides)
                order.insert(place, None)
            launch = _Repeated(code.launch, tuple(order), prime, collides, tuple(code.kernel.checks))
            rendered.append(Code(nominal, code.schedule, code.source, launch))
        return rendered


def _numbers(program: Program) -> set[Hashable]:
    """The constants and offsets that kernels would be made from."""
    program, _ = optimise(program)
    parts = postorder(*(part for each in program.statements for part in each.expressions))
    bases = [each.write.base for each in program.statements if each.write]
    found: set[Hashable] = {values.tobytes() for values in program.constants.values()}
    for part in (*parts, *bases):
        found.add(part if isinstance(part, Const) else part.offset if isinstance(part, Affine) else None)
    return found


class BlockPlan:
    """The kernels of a Program whose row counts are marked by `primes`.

    `twin` is the same program with other marks. Raises UnsupportedError if the two differ in a number, which
    means that a count has become a value, or if some statement doesn't fit the pattern.
    """

    def __init__(self, program: Program, twin: Program, primes: Collection[int], repeater: Repeater) -> None:
        if _numbers(program) != _numbers(twin):
            raise _refuse("a formula in which the number of rows is a constant")
        self._repeater, self._backend = repeater, _BlockBackend(repeater, primes)
        self._plan = make_plan(program, self._backend)
        computed_ahead = [*self._plan.held, *self._plan.from_numbers.outputs.values()]
        if any(self._backend.prime_of(each.size) for each in computed_ahead):
            raise _refuse("a constant for each row")

    def runner(self, blocks: Mapping[int, int]) -> Runner:
        """With room for so many blocks for each prime. Its feeds include each `block_count`."""
        plan, backend = self._plan, self._backend

        def resized(tensor: Tensor) -> Tensor:
            if (prime := backend.prime_of(tensor.size)) is None:
                return tensor
            if blocks[prime] > min(prime, backend.most_rows(tensor) // BLOCK):
                raise LimitError(f"'{tensor.name}' has too many rows to be computed in blocks")
            return Tensor(
                tensor.name, (tensor.shape[0] // prime * blocks[prime], *tensor.shape[1:]), tensor.dtype
            )

        steps = []
        for step in plan.steps:
            launch, info, prime = step.launch.inner, step.info, step.launch.prime
            if prime:
                count = blocks[prime]
                launch = self._repeater.launch(launch, count, step.launch.collides)
                info = replace(info, operations=info.operations * count, bytes_moved=info.bytes_moved * count)
            arguments = [
                block_count(prime) if k is None else resized(step.arguments[k]) for k in step.launch.order
            ]
            steps.append(Step(info, tuple(arguments), launch))
        fed = (*map(resized, plan.fed), *map(block_count, blocks))
        outputs = {name: resized(each) for name, each in plan.outputs.items()}
        outside = {*plan.held, *fed, *map(flat, outputs.values())}
        places, sizes = assign_buffers(
            [each.arguments for each in steps], outside, self._repeater.backend.bytes_of
        )
        checks = tuple(dict.fromkeys(check for step in plan.steps for check in step.launch.checks))
        changes: dict[str, Any] = {"places": places, "buffer_sizes": tuple(sizes), "checks": checks}
        return self._repeater.load(replace(plan, fed=fed, outputs=outputs, steps=tuple(steps), **changes))
