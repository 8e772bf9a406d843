"""PolyBench on the CPU beside Numba, with every result checked.

    python -m benchmarks.polybench [--size medium|large] [--one-thread] [NAME ...]

Both sides start each run from fresh copies of the arrays that they change, and that is in their times.
"""

import argparse
from functools import partial

import numpy as np

from benchmarks.polybench_formulas import SIZES, feeds, graph_of
from benchmarks.polybench_peers import PEERS
from benchmarks.races import Job, parse, print_races


def job(name, size):
    graph, given = graph_of(name), feeds(name, SIZES[name][size])
    changed = {node.name for node in graph.nodes.values() if node.op_name == "state"}

    def peer():
        return PEERS[name](*(np.array(value) if key in changed else value for key, value in given.items()))

    outputs = [node.name for node in graph.nodes.values() if node.op_name in ("state", "output")]
    return Job(graph, given, outputs, peer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=["medium", "large"], default="large")
    options = parse(parser)
    jobs = {name: partial(job, name, options.size) for name in options.names or SIZES}
    print_races(f"PolyBench, {options.size}", "Numba", jobs)
