"""From a Program to a Plan: the code of each kernel, in order, and the buffers that they use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any

from pmlang.backends.kernel import cache
from pmlang.backends.kernel.backend import Backend, Code, render
from pmlang.backends.kernel.device import KernelInfo
from pmlang.backends.kernel.form import Kernel, flat
from pmlang.backends.kernel.fusion import fuse
from pmlang.backends.kernel.loops import tidy
from pmlang.backends.kernel.memory import assign_buffers, updated_in_place
from pmlang.backends.kernel.merging import merge
from pmlang.backends.kernel.packing import Packer
from pmlang.backends.kernel.tuner import choose_schedule
from pmlang.backends.kernel.writes import lower_writes
from pmlang.backends.loops.printer import format_nest
from pmlang.errors import PmlangError, UnsupportedError
from pmlang.ir import Checked, Label, Program, Role, Tensor
from pmlang.ir.affine import points
from pmlang.ir.dtypes import Array
from pmlang.ir.guards import has_data_bounds, split_guard
from pmlang.lang.structure import uncollected
from pmlang.passes.optimise import Report, optimise
from pmlang.passes.precompute import split


@dataclass(frozen=True)
class Step:
    info: KernelInfo
    arguments: tuple[Tensor, ...]  # those that it writes come last
    launch: Any


@dataclass(frozen=True)
class Plan:
    """Each argument of a step is held, fed, a result or a temporary. All are flat but `outputs`."""

    from_weights: tuple[Program, ...]
    from_numbers: Program
    constants: Mapping[str, Array]
    held: tuple[Tensor, ...]  # they change only with the weights
    fed: tuple[Tensor, ...]
    outputs: Mapping[str, Tensor]  # a step writes `flat` of each, unless it is empty; two names may share one
    steps: tuple[Step, ...]
    places: Mapping[Tensor, int]  # the buffer of each temporary
    buffer_sizes: tuple[int, ...]
    checks: tuple[Checked, ...]
    report: Report  # the optimiser's

    @property
    def results(self) -> list[Tensor]:
        """The distinct tensors of `outputs`."""
        return list(dict.fromkeys(self.outputs.values()))


@uncollected()
def make_plan(program: Program, backend: Backend, tune: bool = False) -> Plan:
    key = cache.key("plan", backend.signature, cache.digest(program))
    found = cache.read(key)
    if isinstance(found, tuple) and (found[0] or not tune):
        return found[1]
    plan = _plan(program, backend, tune)
    cache.write(key, (tune, plan))
    return plan


def format_nests(program: Program, backend: Backend) -> str:
    """The scheduled loops of each kernel, under its name, its schedule and its arguments."""
    listings: list[str] = []

    def note(step: Step, code: Code) -> None:
        names = ", ".join(
            f"{own.name} = {actual.name}" for own, actual in zip(code.kernel.tensors, step.arguments)
        )
        loops = format_nest(code.nest) if code.nest else str(code.kernel)
        listings.append(f"kernel {step.info.name}: {code.schedule}\n  with {names}\n{indent(loops, '  ')}")

    _plan(program, backend, False, note)
    return "\n\n".join(listings).replace("\0", ".")


Observer = Callable[[Step, Code], None]


def _plan(program: Program, backend: Backend, tune: bool, observe: Observer | None = None) -> Plan:
    for statement in program.statements:  # kernels would visit the whole box
        if has_data_bounds(split_guard(statement)[0]):
            raise UnsupportedError("this target can't take a bound from data", statement.label.source)
    program, report = optimise(program)
    program = backend.prepare(program)
    from_weights, program = split(program, _inputs(program, Role.WEIGHT))
    from_numbers, program = split(program, _inputs(program, Role.SCALAR))
    program, colliding = lower_writes(program, backend.max_buffers, backend.widest_float)
    results = set(map(flat, program.outputs.values()))
    kernels = merge(fuse(program, colliding, backend.max_buffers), results, backend.max_buffers)

    fixed = [*_inputs(program, Role.WEIGHT), *program.constants]
    packer = Packer(fixed)
    kernels = [backend.arrange(each, packer) for kernel in kernels for each in tidy(kernel)]
    kernels = backend.group(kernels, results)
    packing = packer.program(kernels)
    steps, checks = _steps(kernels, backend, tune, observe)

    used = {tensor for step in steps for tensor in step.arguments}
    held = [each for each in map(flat, [*fixed, *packing.outputs.values()]) if each in used]
    fed = [
        flat(each) for each, role in program.inputs.items() if role is not Role.WEIGHT and flat(each) in used
    ]
    outside = {*held, *fed, *map(flat, program.outputs.values())}
    places, sizes = assign_buffers([step.arguments for step in steps], outside, backend.bytes_of)
    return Plan(
        (_unlabelled(from_weights), packing),
        _unlabelled(from_numbers),
        {each.name: values for each, values in program.constants.items()},
        tuple(held),
        tuple(fed),
        dict(program.outputs),
        tuple(steps),
        places,
        tuple(sizes),
        checks,
        report,
    )


def _inputs(program: Program, role: Role) -> list[Tensor]:
    return [tensor for tensor, own in program.inputs.items() if own is role]


def _unlabelled(program: Program) -> Program:
    """Labels may hold any object of the user's, which has no place in the cache."""
    return program.with_statements(replace(each, label=Label()) for each in program.statements)


def _steps(
    kernels: Sequence[Kernel], backend: Backend, tune: bool, observe: Observer | None
) -> tuple[list[Step], tuple[Checked, ...]]:
    """Kernels that differ only in the names of their tensors are scheduled and rendered once."""
    bases = {store.target.tensor: store.base for each in kernels for store in each.stores if store.base}
    final = updated_in_place(bases)
    rendered: dict[Kernel, list[Code]] = {}
    steps = []
    for number, kernel in enumerate(kernels):
        neutral = kernel.neutral_names()
        canonical = kernel.renamed(neutral)
        try:
            for tensor in kernel.tensors:
                backend.bytes_of(tensor)
            if canonical not in rendered:
                rendered[canonical] = render(backend, canonical, choose_schedule(canonical, backend, tune))
        except PmlangError as error:
            error.at = error.at or kernel.label.source
            raise
        actual = {new: final.get(old, old) for old, new in neutral.items()}
        for stage, code in enumerate(rendered[canonical]):
            arguments = [
                actual.get(each) or Tensor(f"\0{number}{each.name}", each.shape, each.dtype)
                for each in code.kernel.tensors
            ]
            name = _name(kernel) + (f".{stage}" if stage else "")
            moved = _bytes_moved(code.kernel, backend)
            info = KernelInfo(name, code.source, code.schedule, code.kernel.operations, moved)
            steps.append(Step(info, tuple(arguments), code.launch))
            if observe:
                observe(steps[-1], code)
    checks = [check for codes in rendered.values() for code in codes for check in code.kernel.checks]
    return steps, tuple(dict.fromkeys(checks))


def _name(kernel: Kernel) -> str:
    return kernel.writes[0].name.replace("\0", ".")


def _bytes_moved(kernel: Kernel, backend: Backend) -> int:
    visits = dict.fromkeys(kernel.tensors, 0)
    for load in [*kernel.loads, *(each.target for each in kernel.stores)]:
        visits[load.tensor] += points(load.indices)
    return sum(
        backend.bytes_of(each) * min(count, each.size) // max(each.size, 1) for each, count in visits.items()
    )
