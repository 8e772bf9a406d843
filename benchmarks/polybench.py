"""PolyBench on the CPU beside Numba, with every result checked.

    python -m benchmarks.polybench [--size medium|large] [NAME ...]

Both sides start each run from fresh copies of the arrays that they change, and that is in their times.
"""

import argparse
from functools import partial

import numpy as np

from benchmarks.polybench_formulas import SIZES, feeds, graph_of
from benchmarks.polybench_peers import PEERS
from benchmarks.races import Job, print_races


def job(name, size):
    graph, given = graph_of(name), feeds(name, SIZES[name][size])
    changed = {node.name for node in graph.nodes.values() if node.op_name == "state"}

    def peer(given):
        return PEERS[name](*(np.array(value) if key in changed else value for key, value in given.items()))

    outputs = list(peer(feeds(name, [8] * len(SIZES[name][size]))))  # which has Numba compile it
    return Job(graph, given, outputs, partial(peer, given))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--size", choices=["medium", "large"], default="large")
    options = parser.parse_args()
    jobs = {name: partial(job, name, options.size) for name in options.names or SIZES}
    print_races(f"PolyBench, {options.size}", "Numba", jobs)
