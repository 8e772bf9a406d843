"""The CPU target beside its peers, on the same cores, with every result checked.

    python -m benchmarks.cpu [kernels] [networks] [product] [latency] [options]

Leave OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE unset, since they slow NumPy.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import pmlang as pm
from benchmarks import cpu_peers, networks
from benchmarks.harness import Table, check, geometric_mean, median_seconds, milliseconds
from benchmarks.kernels import KERNELS
from pmlang.backends.cpu import default_device

SIZES = {
    "logistic_step": (30011, 787),
    "nearest_centre": (100003, 61, 31),
    "n_body": (4099,),
    "min_plus": (701,),
    "stencil": (4099,),
    "gaussian_sum": (8191,),
    "softmax": (4099, 2053),
    "attention": (6, 1021, 61),
    "manhattan_distances": (1531, 61),
    "histogram": (8388617, 1021),
    "embedding_bag": (100003, 127, 16381, 31),
    "depthwise_filter": (31, 509, 5),
}
NETWORKS = ["resnet18", "resnet50", "mobilenet_v2", "minilm", "whisper_tiny_encoder"]
ROUNDS = 3

FIRST_RESULT = """
import sys, time, numpy, onnx, pmlang as pm
x = numpy.zeros((1, 3, 224, 224), "float32")
start, used = time.perf_counter(), time.process_time()
pm.compile(pm.from_onnx(sys.argv[1]), target="cpu")(x=x)
print(time.perf_counter() - start, time.process_time() - used)
"""


def processor_seconds(run, seconds):
    """The least processor time of some calls. With one thread, it hardly depends on what else is running."""
    samples = []
    while len(samples) < 3 or sum(samples) < seconds:
        start = time.process_time()
        run()
        samples.append(time.process_time() - start)
    return min(samples)


def race(name, runs, options):
    """Each one's best time of some rounds. The results must agree with the last's."""
    results = {who: np.asarray(run()) for who, run in runs.items()}
    for who, result in results.items():
        check(f"{name} by {who}", result, list(results.values())[-1])
    del results
    seconds = dict.fromkeys(runs, float("inf"))
    for _ in range(ROUNDS):
        for who, run in runs.items():
            if seconds[who] < 5 * min(seconds.values()) or seconds[who] == float("inf"):
                time.sleep(0.15)  # until the threads of the one before have stopped spinning
                seconds[who] = min(seconds[who], options.timer(run, seconds=0.15))
    return seconds


def ours(graph, feeds, tune):
    executable = pm.compile(graph, target="cpu", tune=tune)
    return lambda: executable(feeds)["y"]


def kernel_runs(name, tune):
    graph, feeds, in_torch = KERNELS[name](*SIZES[name])
    arrays, compiled = list(feeds.values()), torch.compile(in_torch)
    tensors = list(map(torch.from_numpy, arrays))
    return {
        "pmlang": ours(graph, feeds, tune),
        "Numba": lambda: cpu_peers.NUMBA[name](*arrays),
        "torch.compile": lambda: compiled(*tensors),
        "NumPy": lambda: cpu_peers.NUMPY[name](*arrays),
    }


def kernels(options):
    table = Table("Kernels, ms", "Kernel", "Sizes", "pmlang", "Numba", "torch.compile", "NumPy", "Speed-up")
    ratios = []
    for name in (name for name in SIZES if not options.only or name in options.only):
        own, *peers = race(name, kernel_runs(name, options.tune), options).values()
        ratios.append(min(peers) / own)
        sizes = "×".join(map(str, SIZES[name]))
        table.row(name, sizes, *map(milliseconds, (own, *peers)), f"{ratios[-1]:.2f}")
    if ratios:
        table.note(f"\nGeometric mean: {geometric_mean(ratios):.2f}\n")


def network_runs(name, folder, tune):
    module, x = networks.load(name)
    path, feeds = networks.export(module, x, Path(folder, f"{name}.onnx")), {"x": x.numpy()}
    settings, own = onnxruntime.SessionOptions(), ours(pm.from_onnx(path), feeds, tune)
    settings.intra_op_num_threads = default_device().threads
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    return {"pmlang": own, "ONNX Runtime": lambda: session.run(None, feeds)[0]}


def whole_networks(options):
    table = Table("Networks at batch 1, ms", "Network", "pmlang", "ONNX Runtime", "Speed-up")
    for name in (name for name in NETWORKS if not options.only or name in options.only):
        with tempfile.TemporaryDirectory() as folder:
            own, peer = race(name, network_runs(name, folder, options.tune), options).values()
        table.row(name, milliseconds(own), milliseconds(peer), f"{peer / own:.2f}")
    table.note("")


def product(options):
    table = Table("Matrix products, GFLOP/s", "Size", "pmlang", "OpenBLAS", "Ratio")
    for size in (1024, 1021, 251):
        graph, feeds, _ = KERNELS["product"](size, size, size)
        runs = {"pmlang": ours(graph, feeds, options.tune), "NumPy": lambda f=feeds: f["a"] @ f["b"]}
        own, peer = (2e-9 * size**3 / each for each in race("product", runs, options).values())
        table.row(f"{size}³", f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.2f}")
    table.note("")


def latency(options):
    table = Table("Latency", "What", "Time")
    graph, feeds, _ = KERNELS["product"](4, 4, 4)
    executable, (a, b) = pm.compile(graph, target="cpu"), feeds.values()
    check("a tiny product", executable(a=a, b=b)["y"], a @ b)
    seconds = options.timer(lambda: [executable(a=a, b=b) for _ in range(100)], seconds=0.3) / 100
    table.row("A warm call of a 4×4 product", f"{seconds * 1e6:.1f} µs")
    with tempfile.TemporaryDirectory() as folder:
        path = networks.export(*networks.load("resnet18"), Path(folder, "resnet18.onnx"))
        for state in ("cold", "cached"):
            command, settings = [sys.executable, "-c", FIRST_RESULT, path], {"PMLANG_CACHE_DIR": folder}
            seconds, used = map(float, subprocess.check_output(command, env=os.environ | settings).split())
            table.row(
                f"ResNet-18, file to first result, {state}",
                f"{seconds:.2f} s ({used:.2f} s of processor time)",
            )


PARTS = {"kernels": kernels, "networks": whole_networks, "product": product, "latency": latency}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="some of the kernels or networks")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument(
        "--processor-time",
        dest="timer",
        action="store_const",
        const=processor_seconds,
        default=median_seconds,
        help="for a busy machine, with every library set to one thread",
    )
    arguments = parser.parse_args()
    print(f"{default_device().name}\n")
    for part in arguments.parts or PARTS:
        PARTS[part](arguments)
