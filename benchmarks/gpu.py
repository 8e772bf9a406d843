"""Indexed kernels and networks on the GPU, beside the peers that run on this machine. Results are checked.

python benchmarks/gpu.py [--only NAME ...] [--tune] [-o TABLES.md]

PyTorch runs on CUDA if it can, with TF32 off, and otherwise on the CPU. ONNX Runtime uses WebGPU if the
package onnxruntime-ep-webgpu is installed, and otherwise the CPU. On a software adapter the sizes are
small, and the times say nothing about a GPU.
"""

import argparse
import functools
import importlib.util
import os
import tempfile
import time
from pathlib import Path

import kernels
import networks
import numpy as np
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
HAS_WEBGPU_PEER = importlib.util.find_spec("onnxruntime_ep_webgpu") is not None


def timed(run, wait=lambda: None, batched=False):
    """Everyone is compiled first, and then gets the same warm clock."""
    run()
    wait()
    warm_up(default_device())
    return median_seconds(run, wait, batched=batched)


def torch_wait():
    if TORCH == "cuda":
        torch.cuda.synchronize()


def time_kernel(name, sizes, tune):
    """Our seconds and executable, then the seconds of eager PyTorch and, on CUDA, of torch.compile."""
    graph, feeds, in_torch = kernels.KERNELS[name](*sizes)
    exe = pm.compile(graph, target="gpu", tune=tune)
    on_device = {key: exe.put(values) for key, values in feeds.items()}
    tensors = [torch.from_numpy(values).to(TORCH) for values in feeds.values()]
    result, peers = exe(on_device)["y"], [None, None]
    for number, peer in enumerate([in_torch, torch.compile(in_torch)] if TORCH == "cuda" else [in_torch]):
        try:
            check(name, result, peer(*tensors).cpu())
            peers[number] = timed(functools.partial(peer, *tensors), torch_wait, batched=True)
        except torch.OutOfMemoryError:  # eager PyTorch stores the whole loop nest
            torch.cuda.empty_cache()
    torch.cuda.empty_cache()  # its cache would leave no room for our buffers
    return timed(lambda: exe.launch(on_device), exe.wait, batched=True), exe, peers


def kernel_table(names, sizes, tune):
    columns = [
        "Kernel",
        "Sizes",
        "Dispatches",
        "MB moved",
        "TFLOP/s",
        "pmlang",
        f"PyTorch {TORCH}",
        "torch.compile",
    ]
    table, ratios = Table("Kernels, in ms with the data on the device", *columns, "Speed-up"), []
    for name in names:
        ours, exe, peers = time_kernel(name, sizes[name], tune)
        ratio = min(filter(None, peers)) / ours
        ratios += [ratio] * (name in kernels.TWELVE)
        moved, operations = (
            sum(getattr(each, what) for each in exe.kernels) for what in ("bytes_moved", "operations")
        )
        counts = [len(exe.kernels), f"{moved / 1e6:.1f}", f"{operations / ours / 1e12:.3g}"]
        table.row(
            name, "×".join(map(str, sizes[name])), *counts, *map(milliseconds, [ours, *peers]), f"{ratio:.2f}"
        )
    if ratios:
        table.note(
            f"\nOf {len(ratios)}: geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
        )
    return table


@functools.cache
def webgpu_devices():
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()][:1]


def onnx_session(path):
    options = onnxruntime.SessionOptions()
    if HAS_WEBGPU_PEER and webgpu_devices():
        options.add_provider_for_devices(webgpu_devices(), {})
    return onnxruntime.InferenceSession(path, options)


def time_network(name, batch, tune, folder):
    module, x = networks.load(name, batch)
    path, feeds = networks.export(module, x, str(folder / f"{name}.onnx")), {"x": x.numpy()}
    firsts = []
    for _ in ("cold", "cached"):
        exe = None  # the second must make its own pipelines
        start = time.perf_counter()
        exe = pm.compile(pm.from_onnx(path), target="gpu", tune=tune)
        result = exe(feeds)["y"]
        firsts.append(time.perf_counter() - start)
    module, session = module.to(TORCH), onnx_session(path)
    peers = [lambda: module(x.to(TORCH)).cpu(), lambda: session.run(None, feeds)[0]]
    for peer in peers:
        check(name, result, np.asarray(peer()))
    ours, *others = map(timed, [lambda: exe(feeds), *peers])
    times = [*map(milliseconds, [ours, *others]), *(f"{each / ours:.2f}" for each in others)]
    return [
        name,
        batch,
        len(exe.kernels),
        *(f"{each:.2f}" for each in firsts),
        *times,
    ], session.get_providers()[0]


def network_table(chosen, tune, folder):
    columns = [
        "Network",
        "Batch",
        "Dispatches",
        "Cold s",
        "Cached s",
        "pmlang",
        f"PyTorch {TORCH}",
        "ONNX Runtime",
    ]
    table = Table(
        "Networks, in ms from host to host", *columns, "× PyTorch", "× ONNX Runtime", "Its provider"
    )
    for name, batch in chosen:
        cells, provider = time_network(name, batch, tune, folder)
        table.row(*cells, provider)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[*kernels.KERNELS, *dict(NETWORKS)], metavar="NAME")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("-o", "--output", type=Path)
    options, device = parser.parse_args(), default_device()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    heading = f"# pmlang on {device.name}{'' if device.is_automatic else ', a software adapter'}\n"
    print(heading)
    sizes, chosen = (
        (kernels.GPU_SIZES, NETWORKS) if device.is_automatic else (kernels.SMALL_SIZES, SMALL_NETWORKS)
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PMLANG_CACHE_DIR"] = folder
        names = [name for name in kernels.KERNELS if name in (options.only or [name])]
        tables = [kernel_table(names, sizes, options.tune)]
        print()
        chosen = [each for each in chosen if each[0] in (options.only or each)]
        tables.append(network_table(chosen, options.tune, Path(folder)))
    if options.output:
        write_atomically(options.output, "\n".join([heading, *map(str, tables)]))


if __name__ == "__main__":
    main()
