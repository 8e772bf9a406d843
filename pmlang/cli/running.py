"""The commands that compile a model for a GPU or a CPU."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pmlang as pm
from pmlang.cli.data import check_results_path, report_results
from pmlang.cli.models import open_model
from pmlang.cli.options import ModelOptions
from pmlang.files import write_atomically
from pmlang.ir import Role
from pmlang.lang.node import Node
from pmlang.passes.lowering import as_ordinary
from pmlang.progress import working

_SECONDS_TO_TIME = 1.0


def run(
    model: ModelOptions, fetches: Sequence[str] | None, target: str, dtype: str | None, path: Path | None
) -> None:
    check_results_path(path)
    with working(f"Running {model.name}"):
        graph, shapes, feeds, _ = open_model(model)
        results = pm.compile(graph, fetches or None, target, shapes, dtype)(feeds)
    print(report_results(results, path))


def write_kernels(model: ModelOptions, target: str, path: Path) -> None:
    with working(f"Compiling {model.name}"):
        graph, shapes, feeds, _ = open_model(model)
        executable = pm.compile(graph, target=target, shapes=shapes)
        if feeds:
            executable(feeds | random_feeds(graph, feeds, shapes))
        # The slices of a long kernel are one object, and have one source.
        kernels = {id(kernel): kernel for kernel in executable.kernels}.values()
    comment = ";" if target == "cpu" else "//"
    sources = [
        f"{comment} {json.dumps(kernel.name)}: {kernel.schedule}\n{kernel.source}\n" for kernel in kernels
    ]
    write_atomically(path, "\n".join(sources))
    print(f"Wrote {path}: {len(kernels)} kernels")


def bench(model: ModelOptions, target: str, dtype: str | None, tune: bool, trace: Path | None) -> None:
    with working(f"Timing {model.name}"):
        graph, shapes, feeds, _ = open_model(model)
        feeds |= random_feeds(graph, feeds, shapes)
        start = time.perf_counter()
        executable = pm.compile(graph, target=target, shapes=shapes, dtype=dtype, tune=tune)
        executable(feeds)
        first = time.perf_counter() - start
        feeds = {name: value for name, value in feeds.items() if name not in executable.state}
        warm: list[float] = []
        while len(warm) < 3 or sum(warm) < _SECONDS_TO_TIME:
            start = time.perf_counter()
            executable(feeds)
            warm.append(time.perf_counter() - start)
        profile = executable.profile(feeds)
    print(profile)
    median = f"{statistics.median(warm) * 1e3:.3f} ms, the median of {len(warm)}"
    print(f"First call: {first:.3f} s. Warm call: {median}.")
    if trace is not None:
        write_atomically(trace, json.dumps(profile.trace()))
        print(f"Wrote {trace}")


def random_feeds(graph: Node, given: Mapping[str, Any], shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Values for what isn't given. Integers are 0, which is a valid subscript of anything."""
    ordinary, outputs = as_ordinary(graph)
    binding, rng = pm.to_program(ordinary, outputs, given, shapes), np.random.default_rng(0)
    return {
        tensor.name: 0.5 if role is Role.SCALAR else rng.random(tensor.shape).astype(tensor.dtype)
        for tensor, role in binding.program.inputs.items()
        if tensor.name not in given and tensor.name not in binding.defaults
    }
