"""Timing a graph's first and warm calls on the CPU beside a peer's, for the benchmarks of loops."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

import pmlang as pm
from benchmarks.harness import Table, check, geometric_mean, milliseconds

_BUDGET = 0.25  # seconds of calls, of which the best counts
_clock = time.perf_counter


class Job(NamedTuple):
    graph: pm.Node
    feeds: dict
    outputs: list
    peer: Callable  # it takes nothing, and returns the outputs by name


def parse(parser: argparse.ArgumentParser):
    """The command line's options, with those that all these benchmarks have."""
    global _clock
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--one-thread", action="store_true", help="on both sides, timed by processor time")
    options = parser.parse_args()
    if options.one_thread:
        os.environ["PMLANG_THREADS"], _clock = "1", time.process_time
        numba.set_num_threads(1)
    return options


def timed(run):
    start = _clock()
    return run(), _clock() - start


def best_seconds(run):
    samples = []
    time.sleep(0.05)  # until the other side's threads have stopped spinning
    while sum(samples) < _BUDGET:
        samples.append(timed(run)[1])
    return min(samples)


def race(name, job):
    """The seconds of compiling with an empty cache, of a warm call, and of the peer's."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PMLANG_CACHE_DIR"] = cache
        with pm.Node(name="start") as graph:  # what a process loads once isn't any job's compiling
            pm.output("y").write(pm.input("x") + 1)
        pm.compile(graph, target="cpu")(x=np.zeros(2))
        executable, preparing = timed(lambda: pm.compile(job.graph, job.outputs, target="cpu"))
        results, first = timed(lambda: executable(job.feeds))
    expected = job.peer()
    for key, values in expected.items():
        check(f"{key} of {name}", results[key], values, 1e-4 if values.dtype == np.float32 else 1e-8)
    del results, expected
    own = best_seconds(lambda: executable(job.feeds))
    return max(preparing + first - own, 0), own, best_seconds(job.peer)


def print_races(title, peer, jobs):
    """`jobs` gives a function that makes each Job, by name."""
    table, ratios = Table(f"{title}, ms", "Kernel", "Compiling", "pmlang", peer, "Speed-up"), []
    for name, make in jobs.items():
        times = race(name, make())
        ratios.append(times[2] / times[1])
        table.row(name, *map(milliseconds, times), f"{ratios[-1]:.2f}")
    table.note(f"\nGeometric mean: {geometric_mean(ratios):.2f}\n")
