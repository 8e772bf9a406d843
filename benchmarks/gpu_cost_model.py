"""The default schedules of float32 products against a table of timings. It needs no GPU.

python benchmarks/gpu_cost_model.py SWEEP.csv [--fit]

The table has a row for each timed shape and schedule, with the columns M, N, K, tile_m, tile_n, tile_k,
thread_m, thread_n, split_k and microseconds. --fit fits the constants of the cost model to it, prints
them, and judges each shape by a fit that was made without it.
"""

import argparse
import csv
import math
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np

import pmlang as pm
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.gpu.scheduling import tiled_schedules as cost
from pmlang.backends.gpu.scheduling.tiled import Tiled
from pmlang.backends.planning.plan import make_plan

H100 = Capabilities("an H100", frozenset({"subgroup"}), 24, 2**31, 48 << 10, 32, writes_components=True)


def default_schedule(rows, columns, terms):
    with pm.Node(name="product") as graph:
        a, b = pm.input("a", shape=(rows, terms)), pm.input("b", shape=(terms, columns))
        i, j, k = pm.indices(rows, columns, terms)
        pm.output("y")[i, j] = pm.sum([k], a[i, k] * b[k, j])
    backend = GpuBackend(replace(H100, name=repr(cost.FITTED)))  # plans are cached by the device's name
    return make_plan(pm.to_program(graph).program, backend).steps[0].info.schedule


def without_empty_parts(schedule, terms):
    tiles = math.ceil(terms / schedule.depth)
    return replace(schedule, parts=math.ceil(tiles / math.ceil(tiles / schedule.parts)), copies=1)


def read_timings(path):
    """The microseconds of each schedule, by shape."""
    timings, columns = defaultdict(dict), ("tile_m", "tile_n", "tile_k", "thread_m", "thread_n", "split_k")
    with open(path, newline="") as stream:
        for row in csv.DictReader(stream):
            shape, schedule = (
                tuple(int(row[name]) for name in "MNK"),
                Tiled(*(int(row[name]) for name in columns)),
            )
            timings[shape].setdefault(without_empty_parts(schedule, shape[2]), float(row["microseconds"]))
    return timings


def fit(timings):
    """The constants with the least squared error in the logarithms of the times, from round first guesses."""
    from scipy.optimize import least_squares

    def errors(logarithms):
        with mock.patch.object(cost, "FITTED", cost.Constants(*np.exp(logarithms).tolist())):
            return [
                math.log(cost.microseconds(cost.Problem(1, *shape), schedule, H100.cores) / time)
                for shape, timed in timings.items()
                for schedule, time in timed.items()
            ]

    guess = np.log(cost.Constants(1, 1, 1, 1e-6, 1e-5, 1e-4, 1e-4, 1e-6, 0.01, 100, 2, 0.1))
    found = least_squares(errors, guess, bounds=(guess - math.log(9), guess + math.log(9)))
    return cost.Constants(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def compare(path, refits=False):
    """For each shape: the default schedule, its time (infinite if it wasn't timed) and the best time."""
    timings = read_timings(path)
    for shape, timed in timings.items():
        others = {other: rows for other, rows in timings.items() if other != shape}
        with mock.patch.object(cost, "FITTED", fit(others) if refits else cost.FITTED):
            ours = default_schedule(*shape)
        yield shape, ours, timed.get(without_empty_parts(ours, shape[2]), math.inf), min(timed.values())


def main():
    from harness import Table, geometric_mean

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep")
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    if options.fit:
        print(fit(read_timings(options.sweep)), end="\n\n")
    table, ratios = Table("Default schedules", "M×N×K", "Schedule", "µs", "Best µs", "Ratio"), []
    for shape, schedule, time, best in compare(options.sweep, options.fit):
        ratios.append(time / best)
        table.row("×".join(map(str, shape)), schedule, time, best, f"{ratios[-1]:.2f}")
    table.note(f"\nWorst {max(ratios):.2f}, geometric mean {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
