"""Cycles, DRAM traffic, accuracy and compile time on GeneSys.

python benchmarks/genesys.py [MODEL ...] [--lanes 16 32 64] [--beside FOLDER]
python benchmarks/genesys.py --sized
python benchmarks/genesys.py --trained [MODEL ...]

The built-in networks' executions are checked against the reference evaluator's run of the quantised graph.
`--beside` times other programs by the same model: FOLDER/MODEL_fused_NxN/decimal.txt, one word a line.
`--sized` times a BERT layer, a decode step and an LSTM. `--trained` executes trained transformers, and
compares them with floating point on inputs that weren't samples. Both need the extra `slow`.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from genesys_models import TRAINED, bert_layer, decode_step, lstm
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


def timed_words(words, config):
    """Cycles and megabytes from the words alone, so that any two compilers are timed alike."""
    blocks = genesys.run_words(words, config)
    traffic = sum(block.read_bytes + block.written_bytes for block in blocks)
    return f"{sum(block.cycles for block in blocks):,}", f"{traffic / 1e6:.1f}"


def built_in(names, sizes, folder):
    columns = ["Network", "Array", "Cycles", "DRAM MB", "Bound", "Host cycles", "Compile s", "Execute s"]
    table = Table("Built-in networks", *columns, "Other's cycles", "Other's MB")
    for name in names:
        graph = models.BUILT_IN[name]()
        feeds = {"input": np.random.default_rng(0).normal(size=graph.nodes["input"].shape).astype("f")}
        expected = pm.quantize(graph, [feeds])("output", feeds)
        network = genesys.Network(graph, samples=[feeds])
        for lanes in sizes:
            _, compiling = timed(genesys.compile_graph, graph, design(lanes))
            program = genesys.compile_graph(network, design(lanes))
            run, executing = timed(program.simulate, feeds)
            np.testing.assert_array_equal(run.outputs["output"], expected)
            path = folder and folder / f"{name}_fused_{lanes}x{lanes}" / "decimal.txt"
            other = (
                timed_words(map(int, path.read_text().split()), design(lanes))
                if path and path.exists()
                else "––"
            )
            figures = (
                *timed_words(program.words, design(lanes)),
                f"{run.lower_bound:,}",
                f"{run.host_cycles:,}",
            )
            table.row(name, f"{lanes}×{lanes}", *figures, compiling, executing, *other)


def sized():
    table = Table(
        "From sizes alone", "Work", "Cycles", "Bound", "Ratio", "Host cycles", "Host steps", "Compile s"
    )
    for build in (bert_layer, decode_step, lstm):
        program, compiling = timed(genesys.compile_graph, build())
        run = program.simulate()
        cycles = run.cycles - run.host_cycles
        figures = (
            f"{cycles:,}",
            f"{run.lower_bound:,}",
            f"{cycles / run.lower_bound:.3f}",
            f"{run.host_cycles:,}",
        )
        table.row(build.__name__, *figures, len(run.host_steps), compiling)


def trained(names):
    columns = ["Model", "Cosine", "Same top", "Widened", "Cycles", "Unwidened", "Bound", "Host cycles"]
    table = Table("Trained models", *columns, "Later host steps", "Compile s", "With samples s")
    for name in names:
        graph, samples, tests = TRAINED[name]()
        plain, compiling = timed(genesys.compile_graph, graph)
        program, calibrating = timed(genesys.compile_graph, graph, samples=samples)
        runs = [program.simulate(feeds) for feeds in tests]
        pairs = [(run.outputs["output"], graph("output", feeds)) for run, feeds in zip(runs, tests)]
        cosine = min(np.vdot(got, real) / np.linalg.norm(got) / np.linalg.norm(real) for got, real in pairs)
        same = np.concatenate([(got.argmax(-1) == real.argmax(-1)).ravel() for got, real in pairs])
        is_choice = name in ("distilbert", "vit", "smollm2")
        run, narrow = runs[0], plain.simulate()
        later = sum(step.start > run.layers[0].start for step in run.host_steps)
        cycles = (
            run.cycles - run.host_cycles,
            narrow.cycles - narrow.host_cycles,
            run.lower_bound,
            run.host_cycles,
        )
        accuracy = f"{cosine:.4f}", f"{same.sum()} of {same.size}" if is_choice else "–", len(run.widened)
        table.row(name, *accuracy, *(f"{count:,}" for count in cycles), later, compiling, calibrating)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--lanes", type=int, nargs="+", choices=DEPTHS, default=list(DEPTHS))
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--sized", action="store_true")
    parser.add_argument("--trained", action="store_true")
    options = parser.parse_args()
    del sys.path[0]  # or transformers would take kernels.py, beside this file, for the package of that name
    if options.sized:
        sized()
    elif options.trained:
        trained(options.models or TRAINED)
    else:
        built_in(options.models or ["resnet18", "resnet50", "mobilenet_v2"], options.lanes, options.beside)


if __name__ == "__main__":
    main()
