"""Trying, as a GPU is opened, what kernels rely on and WGSL doesn't promise."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pmlang.backends.gpu.runtime.native import Buffer, Dispatch, Pipeline, Queue, checked
from pmlang.ir import Expr, Program, Role, Statement, Tensor, box, build
from pmlang.ir.dtypes import FLOAT16, FLOAT32
from pmlang.reference import evaluate

if TYPE_CHECKING:
    from pmlang.backends.gpu.device import GpuDevice

_SHUFFLES = """
@group(0) @binding(0) var<storage, read_write> strays: atomic<u32>;
@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {
  var is_right = size >= SPANu;
  for (var mask = 1u; mask < min(size, SPANu); mask *= 2u) {
    is_right &= subgroupShuffleXor(thread, mask) == (thread ^ mask);
  }
  if (!is_right) { atomicAdd(&strays, 1u); }
}
"""
_VALUES = [0, 0.1, -1.3, 1 + 3 * 2.0**-12, 95, 70000, -1e8, np.inf, -np.inf, np.nan]


def shuffles_span(queue: Queue, threads: int) -> bool:
    """Whether each run of so many threads is in one subgroup, in order."""
    pipeline = Pipeline(queue.device, _SHUFFLES.replace("SPAN", str(threads)), reads=0, writes=1)
    strays, staging = Buffer(queue.device, 4), Buffer(queue.device, 16, "readback")
    dispatch = Dispatch(pipeline.handle, pipeline.bind([strays]), 1, 1)
    return checked(queue.fetch, [dispatch], [(strays, 0, 4)], staging, 8, lambda mapped: not any(mapped[:4]))


def arithmetic_flaws(device: GpuDevice) -> list[str]:
    """What the device gets wrong, in the code that kernels really use. Fast-math is always on under Metal."""
    x, y = (Tensor(name, (len(_VALUES) ** 2,), FLOAT32) for name in "xy")
    axes = box(x.shape)
    bodies = _trials(build.load(x, axes), build.load(y, axes))
    statements = tuple(Statement(Tensor(name, x.shape, FLOAT32), axes, body) for name, body in bodies.items())
    outputs = {statement.out.name: statement.out for statement in statements}
    program = Program("probe", {x: Role.DATA, y: Role.DATA}, statements, outputs)
    feeds = {name: grid.ravel() for name, grid in zip("xy", np.meshgrid(*[np.array(_VALUES, FLOAT32)] * 2))}
    found, _ = device.compile(program, tune=False).run(feeds, list(outputs), ())
    return [
        name
        for name, expected in evaluate(program, feeds).items()
        if not np.allclose(found[name], expected, rtol=2e-5, atol=1e-30, equal_nan=True)
    ]


def _trials(a: Expr, b: Expr) -> dict[str, Expr]:
    apply, lowest = build.apply, build.constant(-np.inf, FLOAT32)
    is_less = apply("lt", a, b)
    return {
        "masks": apply("exp", build.where(is_less, lowest, apply("neg", apply("abs", a)))),
        "infinities": apply("add", apply("mul", a, b), apply("max", build.where(is_less, lowest, a), b)),
        "tests for NaN": build.where(apply("isnan", apply("sub", a, b)), lowest, apply("min", a, b)),
        "comparisons": build.where(is_less, a, build.where(apply("eq", a, b), lowest, b)),
        "the order of operations": apply("sub", b, apply("sub", apply("add", a, b), a)),
        "float16 rounding": build.cast(build.cast(a, FLOAT16), FLOAT32),
    }
