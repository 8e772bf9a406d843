"""Time and memory to import ONNX files, beside ONNX Runtime; then a run on the reference target.

    python benchmarks/importing.py [MODEL.onnx ...]

Without arguments it exports two ResNets and downloads MiniLM, which needs torch and huggingface_hub.
Each measurement has a process of its own. Times are CPU time on one thread, so that other work disturbs
them less.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def memory(field):
    """Bytes, from Linux's account of this process: VmRSS now, or VmHWM at its peak."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def feeds_for(session):
    rng, feeds = np.random.default_rng(0), {}
    for feed in session.get_inputs():
        shape = [size if isinstance(size, int) else 64 if axis else 1 for axis, size in enumerate(feed.shape)]
        feeds[feed.name] = (
            rng.integers(0, 2, shape) if "int64" in feed.type else rng.random(shape, np.float32)
        )
    return feeds


def measure(who, path):
    import onnxruntime

    import pmlang as pm

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    load = pm.from_onnx if who == "pmlang" else lambda path: onnxruntime.InferenceSession(path, options)
    before, start = memory("VmRSS"), time.process_time()
    loaded = load(path)
    result = {"load": time.process_time() - start, "peak": (memory("VmHWM") - before) / os.path.getsize(path)}
    if who == "pmlang":
        session = onnxruntime.InferenceSession(path, options)
        feeds, run = feeds_for(session), pm.compile(loaded, target="reference")
        for call in ("first", "warm"):
            start = time.process_time()
            outputs = run(feeds)
            result[call] = time.process_time() - start
        for got, expected in zip(outputs.values(), session.run(None, feeds)):
            np.testing.assert_allclose(got, expected, atol=1e-4 * max(1, abs(expected).max()))
    return result


def in_own_process(who, path):
    command = [sys.executable, __file__, "--measure", who, str(path)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}))


def default_models(folder):
    import networks
    from huggingface_hub import hf_hub_download

    for name in ("resnet18", "resnet50"):
        networks.export(*networks.load(name), folder / f"{name}.onnx")
        yield name, folder / f"{name}.onnx"
    yield "MiniLM", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def main(paths):
    with tempfile.TemporaryDirectory() as folder:
        models = [(Path(path).stem, path) for path in paths] or list(default_models(Path(folder)))
        print("| Model | File | Import | Peak memory | ONNX Runtime opens it | Reference: first, warm |")
        print("|---|---|---|---|---|---|")
        for name, path in models:
            ours, theirs = (in_own_process(who, path) for who in ("pmlang", "onnxruntime"))
            print(
                f"| {name} | {os.path.getsize(path) / 1e6:.0f} MB | {ours['load']:.2f} s "
                f"| {ours['peak']:.1f}× | {theirs['load']:.2f} s, {theirs['peak']:.1f}× "
                f"| {ours['first']:.2f} s, {ours['warm']:.2f} s |"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(sys.argv[1:])
