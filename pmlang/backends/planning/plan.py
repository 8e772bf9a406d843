"""From a Program to a Plan: the code of each kernel, in order, and the buffers that they use."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from textwrap import indent

import numpy as np

from pmlang.backends.kernel.form import Kernel, flat
from pmlang.backends.kernel.fusion import fuse, merge
from pmlang.backends.kernel.indices import tidy
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.sequential import Repeat, kernels_in, sequenced
from pmlang.backends.kernel.states import Update, with_late_overwrites, without_state_copies
from pmlang.backends.kernel.writes import lower_writes, with_defined_outputs
from pmlang.backends.loops.printer import format_nest
from pmlang.backends.planning import cache
from pmlang.backends.planning.backend import Backend, Code
from pmlang.backends.planning.device import KernelInfo
from pmlang.backends.planning.steps import Observer, Overwrites, Step, Steps
from pmlang.ir import Label, Load, Program, Role, Statement, Tensor, affine, box, unravel
from pmlang.ir.checks import with_needed_checks
from pmlang.ir.definitions import renamed
from pmlang.ir.dtypes import Array
from pmlang.ir.inline import inline
from pmlang.ir.sizes import SizeScope, current, hint
from pmlang.lang.structure import uncollected
from pmlang.passes.loops import parallelised
from pmlang.passes.loops.slicing import in_slices
from pmlang.passes.optimise import Report, optimise
from pmlang.passes.precompute import split

# A buffer serves a tensor this many times smaller than itself, at most.
_MAX_WASTE = 4
# Buffers of more bytes than this give way to one, if that takes less than this share of their memory.
_WORTH_AN_ARENA, _ARENA_SHARE = 1 << 24, 0.9
_ALIGNMENT = 64  # bytes of a cache line


@dataclass(frozen=True)
class Plan:
    """Each argument of a step is held, fed, a result or a temporary. All are flat but `outputs`."""

    from_weights: Program  # to be run without inlining; some of its inputs are `constants`
    from_numbers: Program
    constants: Mapping[str, Array]  # which may be the user's own arrays
    digests: Mapping[str, bytes]  # of the constants that are held, or that `from_weights` reads
    held: tuple[Tensor, ...]  # they change only with the weights
    fed: tuple[Tensor, ...]
    outputs: Mapping[str, Tensor]  # a step writes `flat` of each, unless it is empty; two names may share one
    steps: tuple[Step, ...]
    places: Mapping[Tensor, int]  # the buffer of each temporary
    buffers: tuple[tuple[int, ...], ...]  # the sizes that each serves
    offsets: Mapping[Tensor, int]  # in bytes, if the temporaries all lie in one buffer
    report: Report  # the optimiser's
    has_loops: bool = False
    updates: tuple[Update, ...] = ()
    overwrites: Overwrites | None = None
    scope: SizeScope | None = None  # of its open sizes, whose values are those of the call in hand

    @cached_property
    def _kernels(self) -> list[KernelInfo]:
        return [step.info for step in self.steps]

    @property
    def kernels(self) -> list[KernelInfo]:
        """With their counts for the call in hand."""
        return [kernel.for_call() for kernel in self._kernels] if self.scope else self._kernels

    @property
    def buffer_sizes(self) -> list[int]:
        """For each buffer, the size that is greatest in the call in hand."""
        return [max(sizes, key=current) for sizes in self.buffers]

    @property
    def results(self) -> list[Tensor]:
        """The distinct tensors of `outputs`."""
        return list(dict.fromkeys(self.outputs.values()))


@uncollected()
def make_plan(program: Program, backend: Backend, tune: bool = False) -> Plan:
    key = cache.key("plan", backend.signature, cache.digest(program))
    found = cache.read(key, program)
    if isinstance(found, tuple) and (found[0] or not tune):
        return found[1]
    plan = replace(_plan(program, backend, tune), scope=program.scope)
    cache.write(key, (tune, plan), program)
    return plan


def format_nests(program: Program, backend: Backend) -> str:
    """The scheduled loops of each kernel, under its name, its schedule and its arguments."""
    listings: list[str] = []

    def note(step: Step, code: Code) -> None:
        names = ", ".join(
            f"{formal.name} = {actual.name}" for formal, actual in zip(code.kernel.tensors, step.arguments)
        )
        loops = format_nest(code.nest) if code.nest else str(code.kernel)
        listings.append(f"kernel {step.info.name}: {code.schedule}\n  with {names}\n{indent(loops, '  ')}")

    _plan(program, backend, False, note)
    return "\n\n".join(listings).replace("\0", ".")


def _plan(written: Program, backend: Backend, tune: bool, observe: Observer | None = None) -> Plan:
    program, report = optimise(parallelised(written, keeps_tiny_triangles=backend.is_host))
    program = backend.prepare(program)
    from_weights, program = split(program, _inputs(program, Role.WEIGHT))
    from_numbers, program = split(program, _inputs(program, Role.SCALAR))
    fixed = [*_inputs(program, Role.WEIGHT), *program.constants]
    packer, updates = Packer(fixed), list[Update]()

    def kernels_of(stretch: Program, dead: Collection[Tensor]) -> list[Kernel]:
        stretch, colliding = lower_writes(stretch, backend.max_buffers, backend.widest_float, dead)
        results = set(map(flat, stretch.outputs.values()))
        kernels = fuse(stretch, colliding, backend.max_buffers)
        if backend.is_host and not program.loops:
            kernels, updates[:] = without_state_copies(kernels, program)
            results |= {tensor for update in updates for tensor in update.tensors}
        kernels = merge(kernels, results, backend.max_buffers)
        kernels = with_late_overwrites(kernels, program) if backend.is_host else kernels
        return backend.group(
            [backend.arrange(part, packer) for kernel in kernels for part in tidy(kernel)], results
        )

    program = with_defined_outputs(program)
    work, shared, in_loops = sequenced(program, kernels_of, backend.is_host)
    while sliced := in_slices(program, _written(work), backend.max_temporary_bytes):
        program = sliced
        work, shared, in_loops = sequenced(program, kernels_of, backend.is_host)
    updates += in_loops
    journals = [flat(tensor) for update in updates for tensor in update.tensors]
    kernels, results = list(kernels_in(work)), [*map(flat, program.outputs.values()), *journals]
    shared += [
        (store.base, store.target.tensor) for kernel in kernels for store in kernel.stores if store.base
    ]
    made = Steps(work, representatives(shared, results), results, backend, tune, observe)
    steps, packing = made.steps, packer.program(kernels)

    used = {tensor for step in steps for tensor in step.arguments}
    held = [tensor for tensor in map(flat, [*fixed, *packing.outputs.values()]) if tensor in used]
    fed = [
        flat(tensor)
        for tensor, role in program.inputs.items()
        if role is not Role.WEIGHT and flat(tensor) in used
    ]
    outside = {*held, *fed, *results}
    places, buffers = assign_buffers(made.live, outside, backend.bytes_of)
    offsets: dict[Tensor, int] = {}
    if backend.is_host and not program.scope and (total := sum(map(max, buffers))) > _WORTH_AN_ARENA:
        packed, end = assign_offsets(made.live, outside, backend.bytes_of)
        if end < _ARENA_SHARE * total:
            offsets, places, buffers = packed, dict.fromkeys(packed, 0), ((end,),)
    from_weights = _joined(from_weights, packing, {tensor.name for tensor in held})
    constants = {tensor.name: values for tensor, values in program.constants.items()}
    sources = (*from_weights.inputs, *held)
    read = {tensor.name: constants[tensor.name] for tensor in sources if tensor.name in constants}
    read |= {tensor.name: values for tensor, values in from_weights.constants.items()}
    return Plan(
        _unlabelled(from_weights),
        _unlabelled(from_numbers),
        constants,
        {name: cache.digest_of(values, written) for name, values in read.items()},
        tuple(held),
        tuple(fed),
        dict(program.outputs),
        tuple(steps),
        places,
        buffers,
        offsets,
        report,
        bool(program.loops),
        tuple(updates),
        made.overwrites(program, updates) if backend.is_host else None,
    )


def _written(work: Sequence[Kernel | Repeat]) -> list[Tensor]:
    return [tensor for kernel in kernels_in(work) for tensor in kernel.writes]


def _joined(folding: Program, packing: Program, held: Collection[str]) -> Program:
    """Both stages as one, so that a folded weight lasts only until it is packed."""
    folding = inline(with_needed_checks(folding))
    shaped = {tensor.name: tensor for tensor in folding.tensors}
    inputs, copies, steps = dict(folding.inputs), dict[Tensor, Tensor](), list(folding.steps)
    for tensor, role in packing.inputs.items():
        if (source := shaped.get(tensor.name)) is None:
            inputs[tensor] = role
        elif source is not tensor:
            copies[tensor], axes = (
                Tensor(f"{tensor.name}\0flat", tensor.shape, tensor.dtype),
                box(tensor.shape),
            )
            element = Load(source, unravel(affine(axes[0]), source.shape))
            steps.append(Statement(copies[tensor], axes, element))
    steps += (renamed(statement, copies) for statement in packing.statements)
    outputs = {
        name: tensor for name, tensor in {**folding.outputs, **packing.outputs}.items() if name in held
    }
    return Program(
        folding.name, inputs, tuple(steps), outputs, {**folding.constants, **packing.constants}
    ).pruned()


def _inputs(program: Program, role: Role) -> list[Tensor]:
    return [tensor for tensor, given in program.inputs.items() if given is role]


def _unlabelled(program: Program) -> Program:
    """Labels may hold any object of the user's, which has no place in the cache."""
    return program.with_statements(replace(statement, label=Label()) for statement in program.statements)


def representatives(
    pairs: Iterable[tuple[Tensor, Tensor]], results: Collection[Tensor]
) -> dict[Tensor, Tensor]:
    """For tensors that belong together, pair by pair, the one that stands for them: a result, if any."""
    families: dict[Tensor, list[Tensor]] = {}
    for pair in pairs:
        smaller, larger = sorted((families.setdefault(tensor, [tensor]) for tensor in pair), key=len)
        if smaller is not larger:
            larger += smaller
            families |= dict.fromkeys(smaller, larger)
    heads = {id(families[tensor]): tensor for tensor in results if tensor in families}
    return {tensor: heads.get(id(family), family[0]) for tensor, family in families.items()}


def assign_buffers(
    arguments: Sequence[Sequence[Tensor]], outside: Collection[Tensor], size_of: Callable[[Tensor], int]
) -> tuple[dict[Tensor, int], tuple[tuple[int, ...], ...]]:
    """The buffer of each tensor that isn't `outside`, and the sizes that each buffer serves."""
    last_use = {tensor: step for step, tensors in enumerate(arguments) for tensor in tensors}
    places: dict[Tensor, int] = {}
    served: list[dict[int, None]] = []
    free: dict[int, int] = {}  # with the typical size of each
    for step, tensors in enumerate(arguments):
        for tensor in (tensor for tensor in tensors if tensor not in outside and tensor not in places):
            size = size_of(tensor)
            if (place := _take(free, hint(size))) is None:
                place = len(served)
                served.append({})
            places[tensor], served[place][size] = place, None
        ended = (places[tensor] for tensor in tensors if tensor in places and last_use[tensor] == step)
        free |= {place: max(map(hint, served[place])) for place in ended}
    return places, tuple(map(tuple, served))


def _take(free: dict[int, int], needed: int) -> int | None:
    """The free buffer nearest in size, if any is near."""
    near = [place for place, size in free.items() if needed <= _MAX_WASTE * size <= _MAX_WASTE**2 * needed]
    if near:
        del free[chosen := min(near, key=lambda place: (free[place] < needed, abs(free[place] - needed)))]
    return chosen if near else None


def assign_offsets(
    arguments: Sequence[Sequence[Tensor]], outside: Collection[Tensor], size_of: Callable[[Tensor], int]
) -> tuple[dict[Tensor, int], int]:
    """Where each starts in one buffer, and its size. The largest go first, each into the lowest gap."""
    uses = [
        (tensor, step)
        for step, tensors in enumerate(arguments)
        for tensor in tensors
        if tensor not in outside
    ]
    first, last = dict(reversed(uses)), dict(uses)
    tensors = sorted(last, key=size_of, reverse=True)
    births, deaths = (np.array([steps[tensor] for tensor in tensors]) for steps in (first, last))
    starts, ends = np.zeros((2, len(tensors)), np.int64)
    for place, tensor in enumerate(tensors):
        size = size_of(tensor) + -size_of(tensor) % _ALIGNMENT
        (alive,) = np.nonzero((births[:place] <= last[tensor]) & (deaths[:place] >= first[tensor]))
        alive = alive[np.argsort(starts[alive], kind="stable")]
        gaps = np.maximum.accumulate(np.append(0, ends[alive]))
        starts[place] = gaps[np.argmax(np.append(gaps[:-1] + size <= starts[alive], True))]
        ends[place] = starts[place] + size
    return dict(zip(tensors, starts.tolist())), int(ends.max())
