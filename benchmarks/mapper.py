"""The mapper beside ZigZag, on ZigZag's ResNet-18.

    python benchmarks/mapper.py FOLDER [--zigzag PYTHON [--design NAME]] [--sweep COUNT]

FOLDER has `resnet18.onnx`, `hardware_NAME.yaml`, `mapping_NAME.yaml`, and any stored results of ZigZag as
`zigzag_resnet18_NAME_latency.json`. With `--zigzag`, an interpreter that has zigzag-dse runs it on one
design instead, and the times are compared too. They are CPU seconds, without imports.
"""

import argparse
import json
import math
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import yaml

import pmlang as pm
from pmlang.backends import mapper
from pmlang.backends.mapper.search import search

ZIGZAG = """
import json, logging, sys, time
from zigzag.api import get_hardware_performance_zigzag as run
logging.disable(logging.CRITICAL)
start = time.process_time()
*_, found = run(*sys.argv[1:], opt="latency", loma_show_progress_bar=False)
seconds = time.process_time() - start
layers = [
    {
        "name": cost.layer.name,
        "macs": cost.layer.total_mac_count,
        "energy_pj": cost.energy_total,
        "cycles": cost.latency_total2,
        "spatial": str(cost.layer.spatial_mapping),
        "temporal": {str(key): own for key, own in cost.temporal_mapping.mapping_dic_stationary.items()},
    }
    for cost, _ in found[0][1]
]
print(json.dumps({"cpu_s": seconds, "layers": layers}, default=str))
"""


def zigzag_mappings(layers):
    """Each layer's mapping as an entry of a mapping file."""
    return [
        {
            "name": layer["name"],
            "spatial_mapping": {
                axis: [f"{loop}, {math.ceil(count)}" for loop, count in loops.items()]
                for axis, loops in yaml.safe_load(layer["spatial"]).items()
            },
            "temporal_ordering": [loop for level in layer["temporal"]["O"] for loop in level],
        }
        for layer in layers
    ]


def products(model, hardware, **options):
    """The rows that ZigZag has too, their waits for ports, and the time from the model's file to them."""
    search.cache_clear()
    start = time.process_time()
    run = mapper.compile_graph(pm.from_onnx(model), hardware, **options).simulate()
    waits = sum(layer.cycles for layer in run.layers if layer.unit == "memory")
    return {layer.name: layer for layer in run.layers if layer.macs}, waits, time.process_time() - start


def ratios(rows, layers, figure):
    found = sorted(getattr(rows[layer["name"]], figure) / layer[figure] for layer in layers)
    total = sum(getattr(row, figure) for row in rows.values()) / sum(layer[figure] for layer in layers)
    return f"{figure} {found[0]:.3f} to {found[-1]:.3f} by layer (then {found[-2]:.3f}), {total:.3f} in all"


def compare(model, hardware, limits, layers):
    """Gives the time of our search."""
    for title, mapping in {"its mappings": zigzag_mappings(layers), "our search": limits}.items():
        rows, waits, seconds = products(model, hardware, mapping=mapping)
        assert [rows[layer["name"]].macs for layer in layers] == [layer["macs"] for layer in layers]
        waiting = (sum(row.cycles for row in rows.values()) + waits) / sum(
            layer["cycles"] for layer in layers
        )
        print(f"{hardware.stem}, {title}, {seconds:.2f} s; over ZigZag's:")
        print(f"  {ratios(rows, layers, 'energy_pj')}")
        print(f"  {ratios(rows, layers, 'cycles')}, {waiting:.3f} with the waits for ports")
    return seconds


def files_of(folder, hardware, mapping):
    return folder / "resnet18.onnx", folder / f"hardware_{hardware}.yaml", folder / f"mapping_{mapping}.yaml"


def race(files, python, path):
    with tempfile.TemporaryDirectory() as scratch:
        command = [python, "-c", ZIGZAG, *files]
        printed = subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE, text=True, check=True).stdout
    if path:
        path.write_text(printed)
    theirs = json.loads(printed.splitlines()[-1])
    ours = compare(*files, theirs["layers"])
    print(f"ZigZag took {theirs['cpu_s']:.1f} s, which is {theirs['cpu_s'] / ours:.0f} times as long")


def sweep(folder, count):
    sides = [8, 12, 16, 20, 24, 32, 40, 48, 56, 64][: round(count ** (1 / 3))]
    vary = {"D1": sides, "D2": sides, "sram_2MB.size": [side << 19 for side in sides]}
    graph, start = pm.from_onnx(folder / "resnet18.onnx"), time.process_time()

    def progress(done, total):
        if done % 10 == 0:
            print(f"{done:,} of {total:,}: {time.process_time() - start:.0f} s", flush=True)

    found = pm.explore(graph, vary, architecture=folder / "hardware_tpu_like.yaml", jobs=1, progress=progress)
    assert all(row["cycles"] >= row["lower_bound"] for row in found.rows)
    print(f"{len(found.rows):,} architectures, any loop on any axis: {time.process_time() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--zigzag", metavar="PYTHON")
    parser.add_argument("--design", default="tpu_like", metavar="NAME")
    parser.add_argument("--save", type=Path, help="a file for ZigZag's results")
    parser.add_argument("--sweep", type=int, metavar="COUNT")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "the external data file|the mapping's entry")
    data = options.folder.resolve()
    if options.zigzag:
        race(files_of(data, options.design, options.design), options.zigzag, options.save)
    elif options.sweep:
        sweep(data, options.sweep)
    else:
        for stored in (json.loads(path.read_text()) for path in sorted(data.glob("zigzag_resnet18_*.json"))):
            compare(*files_of(data, stored["hardware"], stored["mapping"]), stored["layers"])
