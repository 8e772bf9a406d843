"""A recipe's nest means what its kernel's plain nest means, and the renderer takes nests of any form."""

from dataclasses import replace

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.gpu import backend
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.codegen.render import render
from pmlang.backends.gpu.runtime.loading import load_kernels
from pmlang.backends.gpu.scheduling.direct import Binned, Direct
from pmlang.backends.gpu.scheduling.groups import ByRows
from pmlang.backends.gpu.scheduling.tiled import Tiled
from pmlang.backends.kernel.form import Kernel, Store
from pmlang.backends.kernel.grouping import Group
from pmlang.backends.loops.interpreter import interpret
from pmlang.backends.loops.lowering import lower
from pmlang.backends.loops.nest import Binding, For, If, LoopIndex, Memory, allocate, assign, block, relocated
from pmlang.backends.planning.plan import make_plan
from pmlang.ir import Load, Tensor, affine, build
from pmlang.ir.dtypes import FLOAT32, INT32, INT64
from tests import formulas

SMALL_TILE = Tiled(16, 16, 8, 4, 4)
RECIPES = [
    ((formulas.product, 10, 18, 19), replace(SMALL_TILE, parts=2, copies=2)),
    ((formulas.best_route, 9, 10, 17), SMALL_TILE),
    ((formulas.attention, 1, 19, 17), replace(SMALL_TILE, parts=2)),
    ((formulas.softmax, 3, 37, 1), Direct((1,), team=8, threads=16)),
    ((formulas.forces, 21), Direct((2, 3), team=4, across=True, parts=2, threads=16)),
    ((formulas.stencil, 5, 7), Direct((2, 4), threads=4)),
    ((formulas.histogram, 300, 5), Binned(2)),
    ((formulas.regression_step, 131, 36), ByRows(32, 3)),
]


def stages_of(graph, schedule, monkeypatch):
    """The last kernel that can take such a schedule, and the code of its stages."""
    monkeypatch.setattr(backend, "GROUP_LIMITS", backend.GROUP_LIMITS._replace(far_bytes=1000))
    gpu, kernels = backend.GpuBackend(Capabilities(name=str(np.random.default_rng().random()))), []
    stages = gpu.stages
    monkeypatch.setattr(gpu, "stages", lambda kernel, own: kernels.append(kernel) or stages(kernel, own))
    feeds = graph.feeds
    make_plan(pm.to_program(graph.graph, feeds=feeds).program, gpu)
    return kernels[-1], [stage.render(stage.kernel) for stage in stages(kernels[-1], schedule)]


def with_clamps(nest, arrays):
    """The renderer clamps accesses to arguments, whose buffers are padded."""
    room = {tensor: Tensor(tensor.name, (tensor.size + 4,), tensor.dtype) for tensor in arrays}
    moves = {old: lambda access, new=new: Load(new, access.subscripts) for old, new in room.items()}
    padded = {room[tensor]: np.append(values, values[:1].repeat(4)) for tensor, values in arrays.items()}
    interpret(relocated(nest, moves), padded)
    return {tensor: padded[room[tensor]][:-4] for tensor in arrays}


@pytest.mark.parametrize(
    ("formula", "schedule"),
    [RECIPES[3], *(pytest.param(*row, marks=pytest.mark.slow) for row in RECIPES if row is not RECIPES[3])],
    ids=lambda value: value[0].__name__ if isinstance(value, tuple) else "",
)
def test_a_recipe_keeps_the_values_of_the_plain_nest(formula, schedule, monkeypatch, rng):
    kernel, codes = stages_of(formulas.make(*formula), schedule, monkeypatch)
    plain = [member.kernel for member in kernel.members] if isinstance(kernel, Group) else [kernel]
    tensors = {tensor: None for own in [*plain, *(code.kernel for code in codes)] for tensor in own.tensors}
    found = {tensor: rng.uniform(0, 3, tensor.size).astype(tensor.dtype) for tensor in tensors}
    expected = {tensor: values.copy() for tensor, values in found.items()}
    for own in plain:
        interpret(lower(own).nest, expected)
    for code in codes:
        found = with_clamps(code.nest, found)
    for tensor in kernel.writes:
        np.testing.assert_allclose(found[tensor], expected[tensor], rtol=1e-4, atol=1e-4)


def test_sequential_loops_with_bounds_from_data_are_rendered(gpu, rng):
    x, y = (Tensor(name, (48,), FLOAT32) for name in "xy")
    counts, history = Tensor("counts", (4,), INT32), Tensor("history", (12,), FLOAT32)
    row, t = LoopIndex("row", 4), LoopIndex("t", 12)
    older, newer = (Load(Tensor(name, (), FLOAT32), ()) for name in ("older", "newer"))
    spare, at = Load(Tensor("spare", (), FLOAT32), ()), affine(row) * 12 + affine(t)
    total = build.apply("add", build.apply("add", older, build.load(x, [at])), build.load(y, [at - 1]))
    swap = block(assign(spare, older), assign(older, newer), assign(newer, spare))
    step = block(
        assign(build.load(history, [t]), total),
        assign(build.load(y, [at]), build.load(history, [t])),
        allocate([spare.tensor], Memory.REGISTER, swap),
        If(build.apply("gt", total, build.constant(2, FLOAT32)), assign(newer, total, "add")),
    )
    steps = For(t, step, start=build.constant(1, INT64), stop=build.cast(build.load(counts, [row]), INT64))
    starts = assign(older, build.constant(1, FLOAT32)), assign(newer, build.constant(-1, FLOAT32))
    body = allocate(
        [older.tensor, newer.tensor], Memory.REGISTER, *starts, allocate([history], Memory.SCRATCH, steps)
    )
    nest = For(row, body, True, Binding.THREAD, stop=build.constant(4, INT64))
    arrays = {x: rng.random(48, np.float32), counts: np.int32([5, -3, 99, 12]), y: np.ones(48, np.float32)}
    reading = build.apply("add", build.load(x, [0]), build.cast(build.load(counts, [0]), FLOAT32))
    code = render(nest, Kernel((), (Store(build.load(y, [0]), reading),)), "", gpu.capabilities)
    on_device = [gpu.put(values) for values in arrays.values()]
    (loaded,) = load_kernels(gpu, [(code.source, code.launch)])
    group = loaded.bind([own.buffer for own in on_device])
    (found,) = gpu.using_queue(gpu.run, loaded.dispatches(group), on_device[-1:])
    interpret(nest, arrays)
    np.testing.assert_allclose(found, arrays[y], rtol=1e-6)
