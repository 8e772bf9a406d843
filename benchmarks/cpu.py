"""The CPU target beside its peers, on the same cores, with every result checked.

    python -m benchmarks.cpu [kernels] [variants] [networks] [product] [latency] [options]

Leave OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE unset, since they slow NumPy.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import openvino
import torch

import pmlang as pm
from benchmarks import cpu_peers, halide_peer, networks
from benchmarks.harness import Table, check, geometric_mean, median_seconds, milliseconds
from benchmarks.kernels import KERNELS
from benchmarks.variants import VARIANTS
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
    "histogram": (8388617, cpu_peers.BINS),
    "embedding_bag": (100003, 127, 16381, 31),
    "depthwise_filter": (31, 509, 5),
}
NETWORKS = ["resnet18", "resnet50", "mobilenet_v2", "minilm", "whisper_tiny_encoder"]
ROUNDS = 3

FIRST_RESULT = {  # what is imported beforehand, and what is timed
    "pmlang": ("onnx, pmlang as pm", "pm.compile(pm.from_onnx(sys.argv[1]), target='cpu')(x=x)"),
    "ONNX Runtime": ("onnxruntime", "onnxruntime.InferenceSession(sys.argv[1]).run(None, {'x': x})"),
}
TIMED_SCRIPT = """
import sys, time, numpy, {}
x = numpy.zeros((1, 3, 224, 224), "float32")
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
HOPELESS = 5  # times the best so far, past which a peer isn't timed again


def processor_seconds(run, seconds):
    """The least processor time of some calls. With one thread, it hardly depends on what else is running."""
    samples = []
    while len(samples) < 3 or sum(samples) < seconds:
        start = time.process_time()
        run()
        samples.append(time.process_time() - start)
    return min(samples)


def race(name, runs, options):
    """Each one's best time of some rounds. Its array, or arrays, must agree with the last one's."""
    results = {who: run() for who, run in runs.items()}
    results = {who: own if isinstance(own, tuple | list) else [own] for who, own in results.items()}
    for who, own in results.items():
        for result, expected in zip(own, [*results.values()][-1], strict=True):
            tolerance = 1e-2 if np.asarray(expected).dtype == np.float16 else 2e-4
            check(f"{name} by {who}", np.reshape(result, np.shape(expected)), expected, tolerance)
    del results
    seconds = dict.fromkeys(runs, float("inf"))
    for _ in range(ROUNDS):
        for who, run in runs.items():
            if seconds[who] < HOPELESS * min(seconds.values()) or seconds[who] == float("inf"):
                time.sleep(0.15)  # until the threads of the one before have stopped spinning
                seconds[who] = min(seconds[who], options.timer(run, seconds=0.15))
    return seconds


def ours(graph, feeds, tune):
    executable = pm.compile(graph, target="cpu", tune=tune)
    return lambda: list(executable(feeds).values())


def formula_runs(graph, feeds, in_torch, in_jax, tune):
    torch.compiler.reset()  # or it would stop compiling after a few formulas
    tensors, compiled = list(map(torch.from_numpy, feeds.values())), torch.compile(in_torch)
    arrays, jitted = list(map(jax.numpy.asarray, feeds.values())), jax.jit(in_jax)
    runs = {"pmlang": ours(graph, feeds, tune)}
    for autoscheduler in halide_peer.AUTOSCHEDULERS:
        with suppress(halide_peer.hl.HalideError):  # it has no schedule for this pipeline
            runs[autoscheduler] = halide_peer.compiled(graph, feeds, autoscheduler, default_device().threads)
    return runs | {
        "JAX": lambda: jax.block_until_ready(jitted(*arrays)),
        "torch.compile": lambda: compiled(*tensors),
        "PyTorch": lambda: in_torch(*tensors),
    }


def kernel_runs(name, tune):
    graph, feeds, in_torch = KERNELS[name](*SIZES[name])
    runs, arrays = formula_runs(graph, feeds, in_torch, cpu_peers.JAX[name], tune), feeds.values()
    return runs | {
        "Numba": lambda: cpu_peers.NUMBA[name](*arrays),
        "NumPy": lambda: cpu_peers.NUMPY[name](*arrays),
    }


def variant_runs(name, tune):
    graph, feeds, peer = VARIANTS[name]()
    return formula_runs(graph, feeds, partial(peer, torch), partial(peer, jax.numpy), tune)


def formulas(title, names, make_runs, peers, options):
    peers = [*halide_peer.AUTOSCHEDULERS, "JAX", "torch.compile", "PyTorch", *peers]
    table, ratios = Table(f"{title}, ms", "Formula", "pmlang", *peers, "Speed-up"), []
    for name in (name for name in names if not options.only or name in options.only):
        seconds = race(name, make_runs(name, options.tune), options)
        own = seconds.pop("pmlang")
        ratios.append(min(seconds.values()) / own)
        table.row(name, *map(milliseconds, (own, *map(seconds.get, peers))), f"{ratios[-1]:.2f}")
    if ratios:
        table.note(f"\nGeometric mean: {geometric_mean(ratios):.2f}\n")


def network_runs(name, folder, tune):
    module, x = networks.load(name)
    path, feeds = networks.export(module, x, Path(folder, f"{name}.onnx")), {"x": x.numpy()}
    settings, own = onnxruntime.SessionOptions(), ours(pm.from_onnx(path), feeds, tune)
    settings.intra_op_num_threads = default_device().threads
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", hints).create_infer_request()
    return {
        "pmlang": own,
        "OpenVINO": lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0],
        "ONNX Runtime": lambda: session.run(None, feeds)[0],
    }


def whole_networks(options):
    table = Table("Networks at batch 1, ms", "Network", "pmlang", "OpenVINO", "ONNX Runtime", "Speed-up")
    for name in (name for name in NETWORKS if not options.only or name in options.only):
        with tempfile.TemporaryDirectory() as folder:
            own, *peers = race(name, network_runs(name, folder, options.tune), options).values()
        table.row(name, *map(milliseconds, (own, *peers)), f"{min(peers) / own:.2f}")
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
    table = Table(
        "From file to first result in a new process, s", "Network", "Empty cache", "Cached", "ONNX Runtime"
    )
    for name in ("resnet18", "resnet50"):
        with tempfile.TemporaryDirectory() as folder:
            path, times = networks.export(*networks.load(name), Path(folder, f"{name}.onnx")), []
            for who in ("pmlang", "pmlang", "ONNX Runtime"):
                command = [sys.executable, "-c", TIMED_SCRIPT.format(*FIRST_RESULT[who]), path]
                times.append(
                    float(subprocess.check_output(command, env=os.environ | {"PMLANG_CACHE_DIR": folder}))
                )
        table.row(name, *(f"{seconds:.2f}" for seconds in times))


PARTS = {
    "kernels": partial(formulas, "Kernels", SIZES, kernel_runs, ["Numba", "NumPy"]),
    "variants": partial(formulas, "Variants", VARIANTS, variant_runs, []),
    "networks": whole_networks,
    "product": product,
    "latency": latency,
}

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
