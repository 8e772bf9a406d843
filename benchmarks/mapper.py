"""The mapper beside ZigZag, on ZigZag's ResNet-18.

    python benchmarks/mapper.py FOLDER [--zigzag PYTHON] [--sweep COUNT]

FOLDER has `resnet18.onnx`, `hardware_NAME.yaml`, `mapping_NAME.yaml`, and ZigZag's results as
`zigzag_resnet18_NAME_latency.json`. With `--zigzag`, an interpreter that has zigzag-dse also runs it on
`tpu_like`. Times are CPU seconds.
"""

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import pmlang as pm
from pmlang.backends import mapper
from pmlang.backends.mapper.search import search

ZIGZAG = """
import logging, sys, time
from zigzag.api import get_hardware_performance_zigzag as run
logging.disable(logging.CRITICAL)
start = time.process_time()
energy, cycles, _ = run(*sys.argv[1:], opt="latency", loma_show_progress_bar=False)
print(time.process_time() - start, energy, cycles)
"""


def zigzag_mappings(layers):
    """Each layer's mapping as an entry of a mapping file."""
    return [
        {
            "name": layer["name"],
            "spatial_mapping": {
                axis.strip("{ "): [loop.replace(":", ",")]
                for axis, loop in (part.split(": {") for part in layer["spatial"].rstrip("}").split("},"))
            },
            "temporal_ordering": [loop for level in layer["temporal"]["O"] for loop in level],
        }
        for layer in layers
    ]


def products(model, hardware, **options):
    """The rows that ZigZag has too, and the time from the model's file to them."""
    search.cache_clear()
    start = time.process_time()
    run = mapper.compile_graph(pm.from_onnx(model), hardware, **options).simulate()
    return {layer.name: layer for layer in run.layers if layer.macs}, time.process_time() - start


def ratios(rows, layers, ours, theirs):
    found = [getattr(rows[layer["name"]], ours) / layer[theirs] for layer in layers]
    total = sum(getattr(row, ours) for row in rows.values()) / sum(layer[theirs] for layer in layers)
    return f"{ours} {min(found):.4f} to {max(found):.4f} by layer, {total:.4f} in all"


def compare(folder):
    for path in sorted(folder.glob("zigzag_resnet18_*_latency.json")):
        theirs = json.loads(path.read_text())
        hardware, layers = folder / f"hardware_{theirs['hardware']}.yaml", theirs["layers"]
        searches = {
            "its mappings": zigzag_mappings(layers),
            "our search": folder / f"mapping_{theirs['mapping']}.yaml",
        }
        for title, mapping in searches.items():
            rows, seconds = products(folder / "resnet18.onnx", hardware, mapping=mapping)
            assert [row.macs for row in rows.values()] and all(
                rows[own["name"]].macs == own["macs"] for own in layers
            )
            print(f"{theirs['hardware']}, {title}, {seconds:.2f} s; over ZigZag's:")
            print(*(f"  {ratios(rows, layers, name, name)}" for name in ("energy_pj", "cycles")), sep="\n")


def race(folder, python):
    files = [folder / name for name in ("resnet18.onnx", "hardware_tpu_like.yaml", "mapping_tpu_like.yaml")]
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [python, "-c", ZIGZAG, *files], cwd=scratch, capture_output=True, text=True, check=True
        )
    theirs, energy, cycles = map(float, done.stdout.split()[-3:])
    rows, ours = products(files[0], files[1], mapping=files[2])
    print(f"ZigZag: {theirs:.1f} s, {cycles:,.0f} cycles, {energy / 1e9:.3f} mJ")
    cycles, energy = sum(row.cycles for row in rows.values()), sum(row.energy_pj for row in rows.values())
    print(
        f"pmlang: {ours:.2f} s, {cycles:,} cycles, {energy / 1e9:.3f} mJ; {theirs / ours:.0f} times as fast"
    )


def sweep(folder, count):
    sides = [8, 12, 16, 20, 24, 32, 40, 48, 56, 64][: round(count ** (1 / 3))]
    vary = {"D1": sides, "D2": sides, "sram_2MB.size": [side << 19 for side in sides]}
    graph, start = pm.from_onnx(folder / "resnet18.onnx"), time.process_time()
    found = pm.explore(graph, vary, architecture=folder / "hardware_tpu_like.yaml", jobs=1)
    assert all(row["cycles"] >= row["lower_bound"] for row in found.rows)
    print(f"{len(found.rows):,} architectures, any loop on any axis: {time.process_time() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--zigzag", metavar="PYTHON")
    parser.add_argument("--sweep", type=int, metavar="COUNT")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "the external data file")
    compare(options.folder.resolve())
    if options.zigzag:
        race(options.folder.resolve(), options.zigzag)
    if options.sweep:
        sweep(options.folder, options.sweep)
