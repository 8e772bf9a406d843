"""Sizes that change from call to call, on the CPU, with every result checked.

    python -m benchmarks.sizes [kernels|minilm]

`kernels` times one compilation with open sizes beside one for each size. `minilm` gives 50 sentences of 25
lengths to pmlang and to ONNX Runtime, each in a process of its own.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks.harness import Table, check, geometric_mean, median_seconds, milliseconds

SIZES = (67, 128, 301, 1000)
NAMES = (
    "dense",
    "product",
    "softmax",
    "attention",
    "causal_attention",
    "logistic_step",
    "nearest",
    "stencil",
)
ROUNDS = 3


def kernels():
    import pmlang as pm
    from tests.changing_sizes import FORMULAS

    table, ratios = Table("Open sizes, in time over that of the specialised kernels", "Formula", *SIZES), []
    for name in NAMES:
        case = FORMULAS[name]()
        shared, row = pm.compile(case.graph, target="cpu", dynamic=case.sizes), []
        for size in SIZES:
            feeds = case.feeds(*[size] * len(case.sizes))
            calls = partial(shared, feeds), partial(pm.compile(case.graph, target="cpu"), feeds)
            check(name, calls[0]()["y"], calls[1]()["y"])
            rounds = [[median_seconds(call, seconds=0.05) for call in calls] for _ in range(ROUNDS)]
            open_time, own_time = np.min(rounds, axis=0)
            row.append(open_time / own_time)
        table.row(name, *(f"{ratio:.2f}" for ratio in row))
        ratios += row
    table.note(f"\nGeometric mean: {geometric_mean(ratios):.2f}")


def sentences():
    rng = np.random.default_rng(0)
    for length in rng.permutation(np.repeat(np.arange(8, 108, 4), 2)):
        ids = rng.integers(1000, 30000, (1, length))
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def encoded(path, is_ours):
    """The results, the seconds from the file to the last, those of a warm pass, and the peak memory."""
    start = time.perf_counter()
    if is_ours:
        import pmlang as pm

        model = pm.compile(pm.from_onnx(path), target="cpu")
    else:
        import onnxruntime

        model = onnxruntime.InferenceSession(path)

    def each_sentence():
        run = (lambda feeds: [*model(feeds).values()]) if is_ours else partial(model.run, None)
        return [run(feeds)[0] for feeds in sentences()]

    results, first = each_sentence(), time.perf_counter() - start
    warm, mebibytes = median_seconds(each_sentence), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return results, (f"{first:.2f}", milliseconds(warm), mebibytes, model.compilations if is_ours else "–")


def minilm():
    from huggingface_hub import hf_hub_download

    path, results = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), []
    table = Table("MiniLM", "", "From the file, s", "Again, ms", "Peak MiB", "Compilations")
    for name, is_ours in [("pmlang", True), ("ONNX Runtime", False)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            encodings, figures = process.submit(encoded, path, is_ours).result()
        results.append(encodings)
        table.row(name, *figures)
    for found, expected in zip(*results):
        check("MiniLM", found, expected)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["kernels", "minilm"])
    part = parser.parse_args().part
    for measure in (minilm, kernels):
        if part in (None, measure.__name__):
            measure()
