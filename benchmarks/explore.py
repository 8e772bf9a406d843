"""The time that a sweep takes through the command line, and that each command takes from start to exit.

python benchmarks/explore.py [--model resnet18] [--only sweep|commands]
"""

import argparse
import csv
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pmlang as pm
from pmlang.backends import genesys

GRID = {
    "ARRAY_N": "8,16,32,64,128",
    "IBUF_DEPTH": "256,512,1024,2048,4096",
    "WBUF_DEPTH": "64,128,512,1024",
    "PARAM_BUF_CHANNEL_BW": "128,512",
}
COMMANDS = [
    "--help",
    "show lenet",
    "show resnet50 -o graph.svg",
    "show resnet50 --level scalar -o scalars.svg",
    "convert resnet18 -o resnet18.srdfg",
    "run lenet --input image.npy --target cpu",
    "compile resnet18 --target genesys -o program.json",
    "simulate lenet --html page.html",
    "simulate resnet50 --html page.html",
]


def timed(line, folder):
    """Seconds on the clock, and of processor time in the command and its workers."""

    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, before = time.perf_counter(), used()
    subprocess.run(
        [sys.executable, "-m", "pmlang", *line.split()], cwd=folder, check=True, capture_output=True
    )
    return time.perf_counter() - start, used() - before


def report(name, seconds):
    print(f"{name:52} {seconds[0]:7.2f} s {seconds[1]:7.2f} CPU-s", flush=True)


def sweep(model, folder):
    line = f"explore {model} -o rows.csv " + " ".join(
        f"--vary {key}={values}" for key, values in GRID.items()
    )
    seconds = timed(line, folder)
    with open(Path(folder, "rows.csv"), newline="") as stream:
        feasible = [row for row in csv.DictReader(stream) if row["cycles"]]
    report(f"explore {model}: {len(feasible)} feasible designs", seconds)
    report("the same again, resumed", timed(line, folder))
    graph = pm.models.BUILT_IN[model]()
    for row in random.Random(0).sample(feasible, 3):
        config = (
            genesys.DEFAULT_CONFIG | {key: int(row[key]) for key in GRID} | {"ARRAY_M": int(row["ARRAY_N"])}
        )
        assert genesys.compile_graph(graph, config).simulate().cycles == int(row["cycles"]), row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18", choices=pm.models.BUILT_IN)
    parser.add_argument("--only", choices=["sweep", "commands"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "image.npy"), np.random.default_rng(0).random((1, 1, 32, 32), np.float32))
        if options.only != "sweep":
            for line in COMMANDS:
                report(line, min(timed(line, folder) for _ in range(3)))
        if options.only != "commands":
            sweep(options.model, folder)


if __name__ == "__main__":
    main()
