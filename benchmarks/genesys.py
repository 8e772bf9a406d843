"""Cycles, DRAM traffic, and the time to compile and to execute, for the built-in networks on GeneSys.

python benchmarks/genesys.py [MODEL ...] [--lanes 16 32 64] [--beside FOLDER]

Each execution is checked against the reference evaluator's run of the quantised graph. `--beside` times
other programs by the same model: FOLDER/MODEL_fused_NxN/decimal.txt, with one word on each line.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from harness import Table

import pmlang as pm
from pmlang import models
from pmlang.backends import genesys

# The depths of IBUF, WBUF, OBUF and BBUF in the GeneSys project's benchmark designs.
DEPTHS = {16: (8192, 4096, 2048, 1024), 32: (4096, 1024, 1024, 512), 64: (2048, 256, 512, 256)}


def design(lanes):
    depths = dict(zip(("IBUF_DEPTH", "WBUF_DEPTH", "OBUF_DEPTH", "BBUF_DEPTH"), DEPTHS[lanes]))
    return {**genesys.DEFAULT_CONFIG, "ARRAY_N": lanes, "ARRAY_M": lanes, **depths}


def timed(work, *arguments, **options):
    start = time.process_time()
    return work(*arguments, **options), f"{time.process_time() - start:.2f}"


def other_program(folder, name, lanes):
    path = folder and folder / f"{name}_fused_{lanes}x{lanes}" / "decimal.txt"
    if not path or not path.exists():
        return "–", "–"
    blocks = genesys.run_words(map(int, path.read_text().split()), design(lanes))
    traffic = sum(block.read_bytes + block.written_bytes for block in blocks)
    return f"{sum(block.cycles for block in blocks):,}", f"{traffic / 1e6:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "mobilenet_v2"])
    parser.add_argument("--lanes", type=int, nargs="+", choices=DEPTHS, default=list(DEPTHS))
    parser.add_argument("--beside", type=Path)
    options = parser.parse_args()
    columns = ["Network", "Array", "Cycles", "Bound", "DRAM MB", "Compile s", "Execute s"]
    table = Table("GeneSys", *columns, "Other's cycles", "Other's MB")
    for name in options.models:
        graph = models.BUILT_IN[name]()
        feeds = {"input": np.random.default_rng(0).normal(size=graph.nodes["input"].shape).astype("f")}
        expected = pm.quantize(graph, [feeds])("output", feeds)
        for lanes in options.lanes:
            program, compiling = timed(genesys.compile_graph, graph, design(lanes), samples=[feeds])
            run, executing = timed(program.simulate, feeds)
            np.testing.assert_array_equal(run.outputs["output"], expected)
            figures = f"{run.cycles:,}", f"{run.lower_bound:,}", f"{run.dram_bytes / 1e6:.1f}"
            other = other_program(options.beside, name, lanes)
            table.row(name, f"{lanes}×{lanes}", *figures, compiling, executing, *other)


if __name__ == "__main__":
    main()
