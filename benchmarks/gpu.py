"""Indexed kernels and networks on the GPU, beside the peers that run on this machine. Results are checked.

python benchmarks/gpu.py [--only NAME ...] [--tune] [-o TABLES.md]

PyTorch runs on CUDA if it can, with TF32 off, and otherwise on the CPU. ONNX Runtime uses WebGPU if there
is a hardware GPU and the package onnxruntime-ep-webgpu is installed, and otherwise the CPU. On a software
adapter the sizes are small, and the times say nothing about a GPU. A row or a peer that fails is reported
at the end, and the rest still run. "Cold" means without pmlang's cache; a driver may keep one of its own.
"""

import argparse
import functools
import gc
import importlib.util
import os
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import kernels
import networks
import onnxruntime
import torch
from harness import Table, check, geometric_mean, median_seconds, milliseconds

import pmlang as pm
from pmlang.backends.gpu import default_device
from pmlang.backends.gpu.timing import warm_up
from pmlang.files import write_atomically

NETWORKS = [
    ("mlp", 32),
    ("resnet18", 1),
    ("resnet18", 32),
    ("resnet50", 1),
    ("whisper_tiny_encoder", 1),
    ("minilm", 1),
]
SMALL_NETWORKS = [("mlp", 32), ("resnet18", 1)]
TORCH = "cuda" if torch.cuda.is_available() else "cpu"
HAS_WEBGPU_PEER = bool(importlib.util.find_spec("onnxruntime_ep_webgpu")) and default_device().is_automatic
ONNX_PEER = f"ONNX Runtime {'webgpu' if HAS_WEBGPU_PEER else 'cpu'}"
FAILURES = []


@contextmanager
def reporting_failure(what):
    try:
        yield
    except Exception as error:  # a peer may run out of memory, or lack a compiler
        FAILURES.append(f"- {what}: {traceback.format_exception_only(error)[0].splitlines()[0]}")
        traceback.print_exc()


def timed(run, wait=lambda: None, batched=False):
    """Everyone is compiled first, and then gets the same warm clock."""
    run()
    wait()
    warm_up(default_device())
    return median_seconds(run, wait, batched=batched)


def torch_wait():
    if TORCH == "cuda":
        torch.cuda.synchronize()


def time_peer(name, peer, result, run, **timing):
    """Its seconds, or None if it fails or gives another result than ours."""
    with reporting_failure(f"{name} beside {peer}"):
        expected = run()
        check(name, result, expected.cpu() if torch.is_tensor(expected) else expected)
        return timed(run, **timing)
    return None


def speed_up(ours, *peers):
    """Over the faster of the peers that ran, which are those that checked our result."""
    return min(filter(None, peers)) / ours if any(peers) else None


def cell(ratio):
    return "–" if ratio is None else f"{ratio:.2f}"


def summary(what, ratios):
    ratios = list(filter(None, ratios))
    return f"\n{what} ({len(ratios)}): geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}"


def time_kernel(name, sizes, tune):
    """Our seconds and kernels, then the seconds of eager PyTorch and, on CUDA, of torch.compile."""
    graph, feeds, in_torch = kernels.KERNELS[name](*sizes)
    exe = pm.compile(graph, target="gpu", tune=tune)
    on_device = {key: exe.put(values) for key, values in feeds.items()}
    result, ours = exe(on_device)["y"], timed(lambda: exe.launch(on_device), exe.wait, batched=True)
    tensors = [torch.from_numpy(values).to(TORCH) for values in feeds.values()]

    def beside(peer, function):
        run = functools.partial(function, *tensors)
        seconds = time_peer(name, peer, result, run, wait=torch_wait, batched=True)
        torch.cuda.empty_cache()  # eager PyTorch stores the whole loop nest, and would keep that memory
        return seconds

    eager = beside("PyTorch", in_torch)
    compiled = beside("torch.compile", torch.compile(in_torch)) if TORCH == "cuda" else None
    return ours, exe.kernels, (eager, compiled)


def kernel_table(names, sizes, tune):
    counts, times = ["Dispatches", "MB moved", "TFLOP/s"], ["pmlang", f"PyTorch {TORCH}", "torch.compile"]
    columns = ["Kernel", "Sizes", *counts, *times, "Speed-up"]
    table, ratios = Table("Kernels, in ms with the data on the device", *columns), {}
    for name in names:
        with reporting_failure(name):
            ours, steps, peers = time_kernel(name, sizes[name], tune)
            ratios[name] = speed_up(ours, *peers)
            moved = sum(each.bytes_moved for each in steps)
            operations = sum(each.operations for each in steps)
            counts = [len(steps), f"{moved / 1e6:.1f}", f"{operations / ours / 1e12:.3g}"]
            times = map(milliseconds, [ours, *peers])
            table.row(name, "×".join(map(str, sizes[name])), *counts, *times, cell(ratios[name]))
    if any(twelve := [ratios.get(name) for name in kernels.TWELVE]):
        table.note(summary("The indexed kernels", twelve))
    return table


@functools.cache
def webgpu_devices():
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()][:1]


def onnx_session(path):
    options = onnxruntime.SessionOptions()
    if HAS_WEBGPU_PEER:
        if not webgpu_devices():
            raise RuntimeError("its WebGPU provider finds no device")
        options.add_provider_for_devices(webgpu_devices(), {})
    return onnxruntime.InferenceSession(path, options)


def first_result(path, feeds, tune):
    """The seconds from the file to a result, and the executable."""
    gc.collect()  # an earlier executable would lend it its pipelines
    start = time.perf_counter()
    exe = pm.compile(pm.from_onnx(path), target="gpu", tune=tune)
    exe(feeds)
    return time.perf_counter() - start, exe


def time_network(name, batch, tune, folder):
    """The cells of its row after the name and the batch, and its speed-ups over the two peers."""
    module, x = networks.load(name, batch)
    path, feeds = networks.export(module, x, str(folder / f"{name}.onnx")), {"x": x.numpy()}
    cold = first_result(path, feeds, tune)[0]
    cached, exe = first_result(path, feeds, tune)
    result, ours = exe(feeds)["y"], timed(lambda: exe(feeds))
    module, in_onnx, provider = module.to(TORCH), None, "–"
    in_torch = time_peer(name, "PyTorch", result, lambda: module(x.to(TORCH)).cpu())
    with reporting_failure(f"{name} in ONNX Runtime"):
        session = onnx_session(path)
        in_onnx = time_peer(name, "ONNX Runtime", result, lambda: session.run(None, feeds)[0])
        provider = session.get_providers()[0]
    ratios = speed_up(ours, in_torch), speed_up(ours, in_onnx)
    times = map(milliseconds, [ours, in_torch, in_onnx])
    return [len(exe.kernels), f"{cold:.2f}", f"{cached:.2f}", *times, *map(cell, ratios), provider], ratios


def network_table(chosen, tune, folder):
    start, times = ["Dispatches", "Cold s", "Cached s"], ["pmlang", f"PyTorch {TORCH}", ONNX_PEER]
    columns = ["Network", "Batch", *start, *times, "× PyTorch", "× ONNX Runtime", "Its provider"]
    table, over_torch, over_onnx = Table("Networks, in ms from host to host", *columns), [], []
    for name, batch in chosen:
        with reporting_failure(f"{name} at batch {batch}"):
            cells, ratios = time_network(name, batch, tune, folder)
            table.row(name, batch, *cells)
            over_torch += [ratios[0]] if batch == 1 else []
            over_onnx.append(ratios[1])
    for what, ratios in [(f"Over {times[1]}, at batch 1", over_torch), (f"Over {times[2]}", over_onnx)]:
        if any(ratios):
            table.note(summary(what, ratios))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*kernels.KERNELS, *dict(NETWORKS)]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("-o", "--output", type=Path)
    options, device = parser.parse_args(), default_device()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    heading = f"# pmlang on {device.name}{'' if device.is_automatic else ', a software adapter'}\n"
    print(heading)
    sizes = kernels.GPU_SIZES if device.is_automatic else kernels.SMALL_SIZES
    chosen = NETWORKS if device.is_automatic else SMALL_NETWORKS
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PMLANG_CACHE_DIR"] = folder
        tables = [kernel_table([name for name in sizes if name in options.only], sizes, options.tune)]
        print()
        chosen = [(name, batch) for name, batch in chosen if name in options.only]
        tables.append(network_table(chosen, options.tune, Path(folder)))
    failures = "\n".join(["## Failures", "", *FAILURES, ""]) if FAILURES else ""
    if options.output:
        write_atomically(options.output, "\n".join([heading, *map(str, tables), failures]))
    sys.exit(failures or None)


if __name__ == "__main__":
    main()
