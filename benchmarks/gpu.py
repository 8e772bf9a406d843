"""Indexed kernels and networks on the GPU, beside the peers that run on this machine. Results are checked.

python benchmarks/gpu.py [--only NAME ...] [--tune] [-o TABLES.md]

Only peers that run on a GPU are timed: PyTorch on its accelerator, with TF32 off, and ONNX Runtime if the
package onnxruntime-ep-webgpu is installed. PyTorch gets cudnn.benchmark, its own operator where it has one,
and the faster of plain calls and a CUDA graph. --tune tunes both sides, by torch.compile's max-autotune.
Our results are checked against PyTorch's in any case.

On a software adapter the sizes are small, no peer is timed, and the times say nothing about a GPU. A row or a
peer that fails is reported at the end, and the rest still run. "Cold" means without pmlang's cache; a driver
may keep one of its own.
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
from torch.nn import functional

import pmlang as pm
from pmlang.backends.gpu import default_device
from pmlang.backends.gpu.runtime.timing import warm_up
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
IS_HARDWARE = default_device().is_hardware
ACCELERATOR = torch.accelerator.current_accelerator(check_available=True) if IS_HARDWARE else None
HAS_WEBGPU_PEER = IS_HARDWARE and bool(importlib.util.find_spec("onnxruntime_ep_webgpu"))
# What a PyTorch user would call in place of the formula.
OPERATORS = {
    "nearest_centre": lambda x, centre: torch.cdist(x, centre).argmin(1),
    "gaussian_sum": lambda x, source, w: torch.exp(-torch.cdist(x, source).square()) @ w,
    "attention": lambda q, k, v: functional.scaled_dot_product_attention(q[None], k[None], v[None])[0],
    "manhattan_distances": lambda a, b: torch.cdist(a, b, p=1),
    "embedding_bag": lambda table, ids: functional.embedding_bag(ids, table, mode="sum"),
}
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


def as_cuda_graph(run):
    """A function that replays the kernels of `run`, and returns the tensor that they write."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # libraries choose their algorithms in the first calls
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = run()

    def replay():
        graph.replay()
        return result

    return replay


def time_torch(name, peer, result, run, around=lambda run: run(), batched=False):
    """The lesser of its seconds as plain calls and as a CUDA graph. `around` adds any copies to a run."""
    timing = {"wait": torch.accelerator.synchronize, "batched": batched}
    seconds = [time_peer(name, peer, result, functools.partial(around, run), **timing)]
    if ACCELERATOR.type == "cuda" and seconds[0]:
        with reporting_failure(f"{name} in {peer} as a CUDA graph"):
            torch.cuda.empty_cache()  # a graph has a pool of its own
            replay = functools.partial(around, as_cuda_graph(run))
            seconds.append(time_peer(name, f"{peer} as a CUDA graph", result, replay, **timing))
            del replay
    torch.cuda.empty_cache()  # eager PyTorch stores the whole loop nest, and would keep that memory
    return min(filter(None, seconds), default=None)


def time_peer(name, peer, result, run, **timing):
    """Its seconds, or None if it fails or gives another result than ours."""
    with reporting_failure(f"{name} beside {peer}"):
        expected = run()
        check(name, result, expected.cpu() if torch.is_tensor(expected) else expected)
        return timed(run, **timing)
    return None


def speed_up(ours, *peers):
    """Over the fastest of the peers that ran."""
    return min(filter(None, peers)) / ours if any(peers) else None


def cell(ratio):
    return "–" if ratio is None else f"{ratio:.2f}"


def summary(what, ratios):
    ratios = list(filter(None, ratios))
    return f"\n{what} ({len(ratios)}): geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}"


def time_kernel(name, sizes, tune):
    """Our seconds and kernels, then the seconds of eager PyTorch, its own operator and torch.compile."""
    graph, feeds, in_torch = kernels.KERNELS[name](*sizes)
    exe = pm.compile(graph, target="gpu", tune=tune)
    on_device = {key: exe.put(values) for key, values in feeds.items()}
    result, ours = exe(on_device)["y"], timed(lambda: exe.launch(on_device), exe.wait, batched=True)
    tensors = [torch.from_numpy(values).to(ACCELERATOR or "cpu") for values in feeds.values()]
    if ACCELERATOR is None:
        check(name, result, OPERATORS.get(name, in_torch)(*tensors))
        return ours, exe.kernels, (None, None, None)
    peers = {
        "PyTorch": in_torch,
        "PyTorch's operator": OPERATORS.get(name),
        "torch.compile": torch.compile(in_torch, mode="max-autotune-no-cudagraphs" if tune else None),
    }
    seconds = [
        function and time_torch(name, peer, result, functools.partial(function, *tensors), batched=True)
        for peer, function in peers.items()
    ]
    return ours, exe.kernels, seconds


def kernel_table(names, sizes, tune):
    counts, times = (
        ["Dispatches", "MB moved", "TFLOP/s"],
        ["pmlang", "PyTorch", "Its operator", "torch.compile"],
    )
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
    if not webgpu_devices():
        raise RuntimeError("its WebGPU provider finds no device")
    options.add_provider_for_devices(webgpu_devices(), {})
    session = onnxruntime.InferenceSession(path, options)
    if session.get_providers()[0] == "CPUExecutionProvider":
        raise RuntimeError("it fell back to the CPU")
    session.disable_fallback()
    return session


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
    in_torch = in_onnx = None
    if ACCELERATOR is None:
        check(name, result, module(x))
    else:
        module, inbox = module.to(ACCELERATOR), x.to(ACCELERATOR)

        def host_to_host(run):
            inbox.copy_(x)
            return run().cpu()

        in_torch = time_torch(name, "PyTorch", result, lambda: module(inbox), host_to_host)
    if HAS_WEBGPU_PEER:
        with reporting_failure(f"{name} in ONNX Runtime"):
            session = onnx_session(path)
            in_onnx = time_peer(name, "ONNX Runtime", result, lambda: session.run(None, feeds)[0])
    ratios = speed_up(ours, in_torch), speed_up(ours, in_onnx)
    times = map(milliseconds, [ours, in_torch, in_onnx])
    return [len(exe.kernels), f"{cold:.2f}", f"{cached:.2f}", *times, *map(cell, ratios)], ratios


def network_table(chosen, tune, folder):
    start, times = ["Dispatches", "Cold s", "Cached s"], ["pmlang", "PyTorch", "ONNX Runtime WebGPU"]
    columns = ["Network", "Batch", *start, *times, "× PyTorch", "× ONNX Runtime"]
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
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    heading = f"# pmlang on {device.name}{'' if IS_HARDWARE else ', a software adapter'}\n"
    if ACCELERATOR is not None:
        is_cuda = ACCELERATOR.type == "cuda"
        heading += f"\nPyTorch is on {torch.cuda.get_device_name() if is_cuda else ACCELERATOR}.\n"
    print(heading)
    sizes = kernels.GPU_SIZES if IS_HARDWARE else kernels.SMALL_SIZES
    chosen = NETWORKS if IS_HARDWARE else SMALL_NETWORKS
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
