"""What each of the optimiser's rules saves, and how long the optimiser takes.

python benchmarks/optimiser.py [--target cpu|gpu] [--only rules|time]
"""

import argparse
import os
import time
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import pmlang as pm
from pmlang.ir import Program, Role
from pmlang.passes.optimise import Report, optimise
from pmlang.passes.simplify import simplify

RNG = np.random.default_rng(0)


def weight(*shape):
    return pm.state(init_value=RNG.uniform(0.5, 1.5, shape).astype(np.float32))


def chain(n=1024):
    pm.output("y").write(pm.input("a", (n, n)) @ pm.input("b", (n, n)) @ pm.input("x", (n, 4)))


def factor_in_a_product(n=384):
    i, j, k = pm.indices(n, n, n)
    a, b, scale = pm.input("a", (n, n)), pm.input("b", (n, n)), pm.input("scale", (n, n))
    pm.output("y")[i, j] = pm.sum([k], a[i, k] * b[k, j] / scale[i, j])


def constant_in_a_product(n=384):
    i, j, k = pm.indices(n, n, n)
    pm.output("y")[i, j] = pm.sum([k], pm.input("a", (n, n))[i, k] * pm.input("b", (n, n))[k, j] / 3)


def separable_sum(n=512):
    i, j, k = pm.indices(n, n, n)
    pm.output("y")[i] = pm.sum([j, k], pm.input("a", (n, n))[i, k] * pm.input("b", (n, n))[k, j])


def normalised(x, channels):
    convolved, out = pm.temp(), pm.temp()
    pm.conv_bias(x, weight(channels, x.dims[1], 1, 1), weight(channels), convolved)
    pm.batch_norm(convolved, *(weight(channels) for _ in range(4)), out)
    return out


def batch_norm():
    pm.output("y").write(normalised(pm.input("x", (4, 4, 128, 128)), 32))


def scaled_input(n=2048):
    i, j, k = pm.indices(n, 8, 512)
    x = pm.input("x", (n, 512))[i, k] / weight(512)[k]
    pm.output("y")[i, j] = pm.sum([k], x * weight(512, 8)[k, j])


def two_linear_layers(n=512):
    pm.output("y").write(pm.input("x", (n, n)) @ weight(n, 4 * n) @ weight(4 * n, n))


def residual_network(statements=2000):
    x = pm.input("x", (1, 8, 16, 16))
    for layer in range(statements * 2 // 25):
        x = pm.maximum(normalised(x, 8 + layer) if layer % 2 else x + normalised(x, x.dims[1]), 0)
    pm.output("y").write(x)


def product_chain(statements=2000):
    sizes = RNG.integers(8, 400, statements + 2).tolist()
    x = pm.input("x", sizes[:2])
    for k in range(1, statements + 1):
        x = x @ pm.input(f"m{k}", sizes[k : k + 2])
    pm.output("y").write(x)


def small_formula():
    i, j = pm.indices(16, 16)
    pm.output("y")[i] = pm.sigmoid(pm.sum([j], weight(16, 16)[i, j] * pm.input("x", (16,))[j]) + 1)


def graph_of(build, *arguments):
    with pm.Node(name=build.__name__) as graph:
        build(*arguments)
    return graph


def best_time(run, repeats=5, clock=time.perf_counter):
    times = []
    for _ in range(repeats):
        start = clock()
        result = run()
        times.append(clock() - start)
    return min(times), result


def per_call(graph, feeds, target, rewrite, fast_math=False):
    """The time of a warm call, its result and its rules, when the planner uses `rewrite` as its optimiser."""
    with TemporaryDirectory() as cache, patch.dict(os.environ, PMLANG_CACHE_DIR=cache):
        with patch("pmlang.backends.planning.plan.optimise", rewrite):
            exe = pm.compile(graph, target=target, fast_math=fast_math)
            resident = {name: exe.put(values) for name, values in feeds.items()}
            exe(resident)
        rules = ", ".join(sorted({rule for rewrite in exe.report.rewrites for rule in rewrite.rules}))
        return *best_time(lambda: exe(resident)["y"], 15), rules


def only_simplify(program):
    return simplify(program), Report(0, 0, (), 0, 0, 0.0, Program("", {}, (), {}))


def time_rules(target):
    print(
        "| Formula | Plain, ms | Default, ms | Rules | `fast_math`, ms | Rules |\n|---|---|---|---|---|---|"
    )
    formulas = (constant_in_a_product, scaled_input, batch_norm)
    for build in (*formulas, factor_in_a_product, separable_sum, chain, two_linear_layers):
        graph = graph_of(build)
        data = [tensor for tensor, role in pm.to_program(graph).program.inputs.items() if role is Role.DATA]
        feeds = {tensor.name: RNG.uniform(0.5, 1.5, tensor.shape).astype(tensor.dtype) for tensor in data}
        seconds, expected, _ = per_call(graph, feeds, target, only_simplify)
        cells = [build.__name__, f"{seconds * 1e3:.2f}"]
        for fast_math in (False, True):
            seconds, actual, rules = per_call(graph, feeds, target, optimise, fast_math)
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
            cells += [f"{seconds * 1e3:.2f}", rules]
        print(f"| {' | '.join(cells)} |")


def time_optimiser():
    print("| Program | Statements | Regions rewritten | CPU time, ms |\n|---|---|---|---|")
    cases = [(small_formula,), (residual_network,), (residual_network, 20000), (product_chain,)]
    for build, *arguments in cases:
        program = pm.to_program(graph_of(build, *arguments)).program
        run = partial(optimise, program, fast_math=build is product_chain)
        seconds, (_, report) = best_time(run, 3, time.process_time)
        print(
            f"| {build.__name__} | {len(program.statements)} | {len(report.rewrites)} | {seconds * 1e3:.1f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rules", "time"])
    parser.add_argument("--target", choices=["cpu", "gpu"], default="cpu")
    options = parser.parse_args()
    if options.only != "time":
        time_rules(options.target)
    if options.only != "rules":
        time_optimiser()
