"""The default schedules of float32 products against a table of timings. It needs no GPU.

python benchmarks/gpu_cost_model.py SWEEP.csv

The table has a row for each timed shape and schedule, with the columns M, N, K, tile_m, tile_n, tile_k,
thread_m, thread_n, split_k and microseconds.
"""

import csv
import math
import sys
from collections import defaultdict

import pmlang as pm
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.kernel.plan import make_plan

H100 = Capabilities("an H100", frozenset({"subgroup"}), 24, 2**31, 48 << 10, 32, writes_components=True)


def default_schedule(rows, columns, terms):
    with pm.Node(name="product") as graph:
        a, b = pm.input("a", shape=(rows, terms)), pm.input("b", shape=(terms, columns))
        i, j, k = pm.indices(rows, columns, terms)
        pm.output("y")[i, j] = pm.sum([k], a[i, k] * b[k, j])
    return make_plan(pm.to_program(graph).program, GpuBackend(H100)).steps[0].info.schedule


def compare(path):
    """For each shape: the default schedule, its time (infinite if it wasn't timed) and the best time."""
    timings = defaultdict(dict)

    def key(terms, *schedule):
        """Splits that give each part as many tiles differ only in parts that have nothing to do."""
        return *schedule[:5], math.ceil(math.ceil(terms / schedule[2]) / schedule[5])

    with open(path, newline="") as stream:
        for row in csv.DictReader(stream):
            shape = tuple(int(row[name]) for name in "MNK")
            schedule = [
                int(row[name]) for name in ("tile_m", "tile_n", "tile_k", "thread_m", "thread_n", "split_k")
            ]
            timings[shape].setdefault(key(shape[2], *schedule), float(row["microseconds"]))
    for shape, timed in timings.items():
        ours = default_schedule(*shape)
        own = key(
            shape[2], ours.rows, ours.columns, ours.depth, ours.thread_rows, ours.thread_columns, ours.parts
        )
        yield shape, ours, timed.get(own, math.inf), min(timed.values())


def main():
    from harness import Table, geometric_mean

    table, ratios = Table("Default schedules", "M×N×K", "Schedule", "µs", "Best µs", "Ratio"), []
    for shape, schedule, time, best in compare(sys.argv[1]):
        ratios.append(time / best)
        table.row("×".join(map(str, shape)), schedule, time, best, f"{ratios[-1]:.2f}")
    table.note(f"\nWorst {max(ratios):.2f}, geometric mean {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
