"""Random transforms of random programs' nests keep the reference's values, interpreted and compiled."""

import ctypes
import random
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.backends.cpu import machine
from pmlang.backends.cpu.codegen.render import render
from pmlang.backends.cpu.runtime import memory
from pmlang.backends.cpu.runtime.steps import Step, Steps
from pmlang.backends.kernel.form import flat
from pmlang.backends.kernel.fusion import fuse
from pmlang.backends.kernel.indices import tidy
from pmlang.backends.kernel.writes import lower_writes
from pmlang.backends.loops import guards, recurrences, transforms
from pmlang.backends.loops.interpreter import interpret
from pmlang.backends.loops.lowering import lower
from pmlang.backends.loops.nest import (
    Allocate,
    Barrier,
    Binding,
    For,
    LoopIndex,
    Memory,
    assign,
    block,
    for_each,
    walk,
)
from pmlang.backends.loops.printer import format_nest
from pmlang.backends.loops.transforms import ScheduleError
from pmlang.backends.loops.verify import verify_nest
from pmlang.ir import Tensor, affine, build
from pmlang.ir.dtypes import FLOAT64, INT64
from pmlang.ir.expr import Symbol
from pmlang.ir.traverse import loads
from tests import formulas
from tests.random_programs import assert_matches, random_programs

SMALL_FORMULAS = [
    (formulas.product, 5, 9, 7),
    (formulas.convolution, 1, 2, 1, 7, 1, 3),
    (formulas.best_route, 3, 5, 19),
    (formulas.gathered_product, 9, 3, 4, 5),
    (formulas.nearest, 4, 18, 3),
    (formulas.softmax, 2, 19, 3),
    (formulas.extremes, 21, 3),
    (formulas.stencil, 9, 11),
    (formulas.histogram, 37, 5),
]


def random_step(nest, chance, fresh):
    loop = chance.choice([node for node in walk(nest) if isinstance(node, For)])
    name, size = loop.index.name, chance.randint(2, 5)
    inner = chance.choice([node for node in walk(loop) if isinstance(node, For)]).index.name
    operands = [load for node in walk(loop) for load in loads(*node.expressions)]

    def tile(binding):
        tiles = transforms.bind(
            transforms.split(nest, name, size, fresh), fresh, binding, chance.choice([2, 4])
        )
        return transforms.reorder(tiles, fresh)

    steps = [
        lambda: transforms.split(nest, name, size, fresh),
        lambda: transforms.strip_mine(nest, name, size, fresh),
        lambda: transforms.distribute(nest, name, size, fresh, Binding.TASK),
        lambda: transforms.reorder(nest, name, chance.choice([None, inner])),
        lambda: transforms.rfactor(nest, name, fresh, chance.choice([None, inner]), size),
        lambda: (
            transforms.stage(nest, name, chance.choice(operands), fresh, Memory.SCRATCH) if operands else nest
        ),
        lambda: guards.peel(nest, name),
        lambda: guards.narrow(nest),
        lambda: recurrences.shorten_recurrences(nest),
        lambda: guards.unswitch(nest, name),
        lambda: tile(Binding.UNROLLED),
        lambda: tile(Binding.VECTOR),
    ]
    return chance.choice(steps)()


def transformed(nest, arguments, chance):
    for number in range(chance.randint(0, 6)):
        if any(isinstance(node, For) for node in walk(nest)):
            with suppress(ScheduleError):
                nest = random_step(nest, chance, f"n{number}")
        verify_nest(nest, arguments)
    return nest


def compiled(nest, arrays):
    source, launch = render(nest, list(arrays), machine.host())
    given = list(arrays.values())
    table = (ctypes.c_uint64 * len(given))(*map(id, given))
    Steps([Step(source, launch, list(range(len(given))))], table, threads=2).run()


def run_transformed(case, seed, execute):
    chance, binding = random.Random(seed), pm.to_program(case.graph, list(case.expected), case.feeds)
    program, colliding = lower_writes(binding.program, 64)
    arrays = {flat(tensor): np.array(given).reshape(-1) for tensor, given in program.constants.items()}
    for tensor in program.inputs:
        arrays[flat(tensor)] = np.array(
            {**binding.defaults, **case.feeds}[tensor.name], tensor.dtype
        ).reshape(-1)
    for kernel in (part for whole in fuse(program, colliding, 64) for part in tidy(whole)):
        for store in kernel.stores:
            tensor = store.target.tensor
            arrays[tensor] = (
                arrays[store.base].copy()
                if store.base
                else memory.aligned_copy(np.zeros(tensor.size, tensor.dtype))
            )
        nest = transformed(lower(kernel).nest, kernel.tensors, chance)
        execute(nest, {tensor: arrays[tensor] for tensor in kernel.tensors})
    results = {
        name: arrays[flat(tensor)].reshape(case.expected[name].shape)
        for name, tensor in program.outputs.items()
    }
    assert_matches(results, case.expected)


@pytest.mark.parametrize("execute", [interpret, compiled])
@settings(max_examples=20)
@given(case=random_programs(max_extent=6), seed=st.integers(0, 10**6))
def test_random_programs(execute, case, seed):
    run_transformed(case, seed, execute)


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 120), marks=pytest.mark.slow)])
@pytest.mark.parametrize("execute", [interpret, compiled])
@pytest.mark.parametrize("formula", SMALL_FORMULAS, ids=lambda formula: formula[0].__name__)
def test_each_kind_of_formula(formula, execute, seeds):
    case = formulas.make(*formula)
    for seed in seeds:
        run_transformed(case, seed, execute)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 600), marks=pytest.mark.slow)])
@pytest.mark.parametrize("execute", [interpret, compiled])
def test_sequential_loops_with_sizes_and_dependent_bounds(execute, seeds, rng):
    """LU factorisation of the first n rows and columns, in place."""
    count = Tensor("n", (1,), INT64)
    n, (k, i, j) = Symbol(build.load(count, [0]), 10), (LoopIndex(name, 9) for name in "kij")
    a = Tensor("a", (9, 9), FLOAT64)

    def at(*indices):
        return build.load(a, indices)

    update = build.apply("sub", at(i, j), build.apply("mul", at(i, k), at(k, j)))
    below = {"is_independent": True, "start": affine(k) + 1, "stop": affine(n)}
    row = block(
        assign(at(i, k), build.apply("truediv", at(i, k), at(k, k))),
        For(j, assign(at(i, j), update), **below),
    )
    nest = For(k, For(i, row, **below), stop=affine(n))
    for seed in seeds:
        size, matrix = seed % 10, rng.random((9, 9)) + 9 * np.eye(9)
        factors = matrix.copy()
        execute(transformed(nest, [a, count], random.Random(seed)), {a: factors, count: np.array([size])})
        corner = factors[:size, :size]
        np.testing.assert_allclose(
            (np.tril(corner, -1) + np.eye(size)) @ np.triu(corner), matrix[:size, :size]
        )
        np.testing.assert_array_equal(factors[size:], matrix[size:])


def test_a_recurrence_is_never_given_to_vectors_or_tasks():
    t, y = LoopIndex("t", 8), Tensor("y", (9,), FLOAT64)
    nest = For(t, assign(build.load(y, [affine(t) + 1]), build.apply("square", build.load(y, [t]))))
    for binding in (Binding.VECTOR, Binding.TASK):
        with pytest.raises(ScheduleError, match="depend on each other"):
            transforms.bind(nest, "t", binding, 4)


def test_threads_meet_at_a_barrier_and_the_nest_prints():
    thread, (x, y, shared) = (
        LoopIndex("thread", 4),
        (Tensor(name, (4,), FLOAT64) for name in ("x", "y", "shared")),
    )
    steps = block(
        assign(build.load(shared, [thread]), build.load(x, [thread])),
        Barrier(),
        assign(build.load(y, [thread]), build.load(shared, [3 - affine(thread)])),
    )
    nest = Allocate(shared, Memory.WORKGROUP, for_each([thread], steps, Binding.THREAD))
    verify_nest(nest, [x, y])
    arrays = {x: np.arange(4.0), y: np.zeros(4)}
    interpret(nest, arrays)
    assert arrays[y].tolist() == [3, 2, 1, 0]
    assert format_nest(nest).splitlines() == [
        "workgroup shared: float64[4]",
        "thread for thread in [0, 4)",
        "  shared[thread] = x[thread]",
        "  barrier",
        "  y[thread] = shared[-thread + 3]",
    ]
    with pytest.raises(AssertionError, match="doesn't exist here"):
        verify_nest(nest, [x])
