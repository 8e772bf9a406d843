"""The generated GeneSys hardware: its cycles beside the timing model's, and its size in a cell library.

python benchmarks/rtl.py networks [MODEL ...] [--config FILE ...]
python benchmarks/rtl.py layers [--designs 4] [--layers 30] [--seed 1]
python benchmarks/rtl.py published FOLDER
python benchmarks/rtl.py synthesis LIBERTY [--lanes 8 16] [--bus 512] [--data 8]

Each run on the hardware is checked against the simulator's values. FOLDER holds the GeneSys project's
`vectors` and rtl_2022_cycles.csv. LIBERTY is a .lib file, which may be gzipped; synthesis needs Yosys.
"""

import argparse
import csv
import gzip
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from genesys_models import TRAINED
from harness import Table

import pmlang as pm
from pmlang.backends import genesys
from pmlang.backends.genesys import isa
from pmlang.backends.genesys.rtl import verilator
from pmlang.backends.genesys.simulator.blocks import block_length

LONG_LAYER = 10_000  # cycles
DESIGNS = [genesys.DEFAULT_CONFIG, {**genesys.DEFAULT_CONFIG, "DRAM_BW": 200, "DRAM_LATENCY": 37}]
# Maps for delay, then buffers and sizes the gates. RAMs are black boxes, so paths end at their ports.
SYNTHESIS = """read_verilog -lib genesys_ram.v; read_verilog {files}; hierarchy -top genesys_top
synth -top genesys_top -noabc; flatten; opt_clean; opt -fast
check -assert; select -assert-none t:$_DLATCH* t:$_SR_*
dfflibmap -liberty cells.lib; abc -liberty cells.lib -script map.abc; opt_clean; stat -liberty cells.lib
"""
MAPPING = "strash; &get -n; &st; &b; &nf; &put; topo; buffer -p; upsize; dnsize; stime -p"


def seconds():
    """Of processor time, with that of the compilers."""
    return sum(os.times()[:4])


def array_of(lanes, **changes):
    return {**genesys.DEFAULT_CONFIG, "ARRAY_N": lanes, "ARRAY_M": lanes, **changes}


def with_noise(graph, rng):
    """The graph, its samples and its feeds."""
    inputs = (node for node in graph.nodes.values() if isinstance(node, pm.input))
    feeds = {node.name: rng.normal(size=node.shape).astype("f") for node in inputs}
    return graph, [feeds], [feeds]


def compared(case, design):
    """Each layer's cycles by the model and on the hardware, and the seconds of the build and of the run."""
    graph, samples, (feeds, *_) = case
    program = genesys.compile_graph(graph, design, samples=samples)
    model, start = program.simulate(feeds), seconds()
    verilator.build(program.config, genesys.Rtl())
    built = seconds()
    hardware = program.simulate(feeds, rtl=True)
    for name, expected in model.outputs.items():
        np.testing.assert_array_equal(hardware.outputs[name], expected)
    cycles = np.array([[layer.cycles for layer in run.layers] for run in (model, hardware)])
    return cycles, built - start, seconds() - built


def errors(cycles):
    predicted, counted = cycles
    long = (predicted / counted - 1)[counted > LONG_LAYER]
    worst = f"{long[np.abs(long).argmax()]:+.2%}" if long.size else "–"
    return (
        f"{predicted.sum():,}",
        f"{counted.sum():,}",
        f"{predicted.sum() / counted.sum() - 1:+.2%}",
        long.size,
        worst,
    )


def describe(design):
    config = genesys.define_genesys(design).config
    return (
        f"{config.lanes} × {config.lanes}",
        f"{8 * config.bus_bytes}, {config.dram_bits}, {config.dram_latency}",
    )


COLUMNS = ("Array", "Bus, DRAM_BW, latency", "Model", "RTL", "Error", "Long layers", "Worst of them")


def networks(options):
    table = Table("The model and the hardware", "Network", *COLUMNS, "Build s", "Run s")
    for name in options.models:
        case = (
            TRAINED[name]()
            if name in TRAINED
            else with_noise(pm.models.BUILT_IN[name](), np.random.default_rng(0))
        )
        for design in options.config or DESIGNS:
            cycles, *times = compared(case, design)
            table.row(name, *describe(design), *errors(cycles), *(f"{time:.0f}" for time in times))


def random_layer(rng, lanes):
    def size(most):
        return int(rng.integers(1, most + 1))

    channels, kernel, kind = size(8 * lanes), size(3), rng.choice(["product", "dense", "depthwise"])
    with pm.Node(name="layer") as graph:
        if kind == "product":
            weights = pm.state("w", rng.normal(size=(4 * channels, size(32 * lanes))).astype("f"))
            pm.matmul(pm.input("x", (size(64), 4 * channels)), weights, pm.output("y"))
            return graph
        groups, sums = channels if kind == "depthwise" else 1, pm.temp("sums")
        shape = (channels if groups > 1 else size(8 * lanes), channels // groups, kernel, kernel)
        image, weights = pm.input("x", (1, channels, 3 + size(40), 3 + size(40))), rng.normal(size=shape)
        pm.conv(
            image, pm.state("w", weights.astype("f")), sums, stride=size(2), pad=kernel // 2, groups=groups
        )
        pm.relu(sums, pm.output("y"))
    return graph


def layers(options):
    table, rng = Table("Random layers on random designs", *COLUMNS), np.random.default_rng(options.seed)
    for lanes in np.resize([4, 8, 12, 16, 24, 32], options.designs).tolist():
        bus = int(rng.choice([64, 128, 256, 512, 1024]))
        dram = {
            "DRAM_BW": int(rng.choice([bus, rng.integers(bus // 4, bus)])),
            "DRAM_LATENCY": int(rng.integers(300)),
        }
        depths = {
            f"{name}_DEPTH": int(rng.integers(256, 2048)) for name in ("IBUF", "WBUF", "OBUF", "BBUF", "VMEM")
        }
        design = array_of(lanes, PARAM_BUF_CHANNEL_BW=bus, **dram, **depths)
        cycles = [
            compared(with_noise(random_layer(rng, lanes), rng), design)[0] for _ in range(options.layers)
        ]
        table.row(*describe(design), *errors(np.concatenate(cycles, 1)))


def published(options):
    """No cycle depends on a value, and the tests check these programs' values."""
    table = Table(
        "Beside the GeneSys project's RTL", "Program", "Latency", "Their RTL", "Ours", "Model", "Four ports"
    )
    with open(options.folder / "rtl_2022_cycles.csv", newline="") as stream:
        rows = list(csv.reader(stream))[1:]
    for name, latency, theirs, *_ in rows:
        text = (options.folder / "vectors" / name / "decimal.txt").read_text()
        words = [int(word) for word in re.findall(r"^\s*(\d+)\s*$", text, re.MULTILINE)]
        words, memory, entry = words[: block_length(words)], genesys.Memory(1 << 24), 1 << 23
        design = array_of(8, IBUF_DEPTH=16384, WBUF_DEPTH=16384, OBUF_DEPTH=8192, DRAM_LATENCY=int(latency))
        memory.write(entry, np.array(words, "<u4"))
        # Their results overlap their weights, which only a memory for each port allows.
        apart = isa.encode("SET_BASE_ADDR", "HIGH", "BUFFER", "OBUF", 0, 0)
        memory.write(entry + 4 * words.index(apart), np.array([apart + 0xC0], "<u4"))
        config = genesys.define_genesys(design).config
        with verilator.HardwareMachine(config, memory, entry, len(words), genesys.Rtl()) as machine:
            machine.run_block()
        models = (genesys.run_words(words, design | extra)[0] for extra in ({}, {"DRAM_BW": 4 * 512}))
        table.row(
            name, latency, f"{int(theirs):,}", *(f"{run.cycles:,}" for run in (*machine.timings, *models))
        )


def synthesis(options):
    table = Table("Synthesis", "Array", "Cells", "Logic mm²", "Longest path, ns", "Yosys s")
    library = options.liberty.read_bytes()
    for lanes in options.lanes:
        design = array_of(lanes, PARAM_BUF_CHANNEL_BW=options.bus, DATA_WIDTH=options.data)
        with tempfile.TemporaryDirectory() as folder:
            files = [path.name for path in genesys.save_rtl(folder, design)]
            subprocess.run(
                ["verilator", "--lint-only", "--top-module", "genesys_top", *files], cwd=folder, check=True
            )
            Path(folder, "cells.lib").write_bytes(
                gzip.decompress(library) if library[:2] == b"\x1f\x8b" else library
            )
            Path(folder, "map.abc").write_text(MAPPING)
            Path(folder, "run.ys").write_text(
                SYNTHESIS.format(files=" ".join(set(files) - {"genesys_ram.v"}))
            )
            start = seconds()
            log = subprocess.run(
                ["yosys", "run.ys"], cwd=folder, check=True, capture_output=True, text=True
            ).stdout
        if options.log:
            options.log.write_text(log)
        cells, area, delay = (
            float(re.findall(pattern, log)[-1])
            for pattern in (
                r"Number of cells: +(\d+)",
                r"Chip area for .*: ([\d.]+)",
                r"Delay *= *([\d.]+) ps",
            )
        )
        table.row(
            f"{lanes} × {lanes}",
            f"{cells:,.0f}",
            f"{area / 1e6:.2f}",
            f"{delay / 1e3:.1f}",
            f"{seconds() - start:.0f}",
        )


def main():
    del sys.path[0]  # or transformers would take kernels.py, beside this file, for the package of that name
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parts = {work: commands.add_parser(work.__name__) for work in (networks, layers, published, synthesis)}
    for work, part in parts.items():
        part.set_defaults(work=work)
    parts[networks].add_argument(
        "models", nargs="*", default=["lenet", "transformer", "resnet18", "mobilenet_v2", "distilbert"]
    )
    parts[networks].add_argument("--config", type=Path, nargs="+")
    for name, default in (("--designs", 4), ("--layers", 30), ("--seed", 1)):
        parts[layers].add_argument(name, type=int, default=default)
    parts[published].add_argument("folder", type=Path)
    parts[synthesis].add_argument("liberty", type=Path)
    parts[synthesis].add_argument("--lanes", type=int, nargs="+", default=[8, 16])
    parts[synthesis].add_argument("--bus", type=int, default=512, help="bits")
    parts[synthesis].add_argument("--data", type=int, default=8, help="bits")
    parts[synthesis].add_argument("--log", type=Path, help="keep Yosys's log of the last design")
    options = parser.parse_args()
    options.work(options)


if __name__ == "__main__":
    main()
