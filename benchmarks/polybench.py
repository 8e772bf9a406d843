"""PolyBench on the CPU beside Numba, with every result checked.

    python -m benchmarks.polybench [--size medium|large] [NAME ...]

Both sides start each run from fresh copies of the arrays that they change, and that is in their times.
"""

import argparse
import time

import numpy as np

import pmlang as pm
from benchmarks.harness import Table, check, geometric_mean, milliseconds
from benchmarks.polybench_formulas import SIZES, feeds, graph_of
from benchmarks.polybench_peers import PEERS


def best_seconds(run, budget=0.3):
    samples = []
    time.sleep(0.05)  # until the other side's threads have stopped spinning
    while sum(samples) < budget:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return min(samples)


def race(name, sizes):
    """The seconds of our first call, of a warm one, and of Numba's."""
    graph, given = graph_of(name), feeds(name, sizes)
    changed = {node.name for node in graph.nodes.values() if node.op_name == "state"}

    def peer():
        return PEERS[name](*(np.array(value) if key in changed else value for key, value in given.items()))

    expected, start = peer(), time.perf_counter()
    executable = pm.compile(graph, list(expected), target="cpu")
    results, first = executable(given), time.perf_counter() - start
    for key, values in expected.items():
        check(f"{key} of {name}", results[key], values, 1e-4 if values.dtype == np.float32 else 1e-8)
    return first, best_seconds(lambda: executable(given)), best_seconds(peer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--size", choices=["medium", "large"], default="large")
    options, ratios = parser.parse_args(), []
    table = Table(f"PolyBench, {options.size}, ms", "Kernel", "Compiling", "pmlang", "Numba", "Speed-up")
    for name in options.names or SIZES:
        first, own, peer = race(name, SIZES[name][options.size])
        ratios.append(peer / own)
        table.row(name, *map(milliseconds, (max(first - own, 0), own, peer)), f"{ratios[-1]:.2f}")
    table.note(f"\nGeometric mean: {geometric_mean(ratios):.2f}")
