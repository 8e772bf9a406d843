import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from benchmarks.variants import VARIANTS, traffic
from pmlang.backends.cpu import default_device
from pmlang.backends.planning.plan import make_plan
from tests import formulas
from tests.formulas import assert_right, make


@pytest.mark.parametrize("sizes", [(formulas.attention, 2, 509, 37), (formulas.regression_step, 2003, 301)])
def test_large_passes_over_the_same_rows_become_one_kernel_that_stays_inside_its_inputs(sizes, fenced):
    case = make(*sizes)
    executable = pm.compile(case.graph, target="cpu")
    assert_right(executable(fenced(case.feeds)), case.expected)
    assert any("rows through" in str(each.schedule) for each in executable.kernels)


@pytest.mark.parametrize("name", ["attention_backward", "layer_norm_backward", "blur_and_edges"])
def test_formulas_with_several_results_move_few_bytes(name):
    graph, feeds, _ = VARIANTS[name]()
    assert traffic(graph, feeds, default_device().backend)[1] <= 2.5


MASKS = {
    "causal": lambda i, j: j <= i,
    "band": lambda i, j: (j <= i + 3) & (j > i - 40),
    "outside_a_band": lambda i, j: (j > i + 3) | (j <= i - 40),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("also", ["nothing", "transposed", "unmasked"])
def test_a_sum_is_skipped_only_where_no_reader_needs_it(mask, also, fenced):
    with pm.Node(name="masked") as graph:
        a, b = pm.input("a", shape=(70, 40)), pm.input("b", shape=(70, 40))
        i, j, k = pm.indices(70, 70, 40)
        product = pm.temp("product", shape=(70, 70))
        product[i, j] = pm.sum([k], a[i, k] * b[j, k])
        other = {"nothing": 1, "transposed": product[j, i], "unmasked": product[i, j]}[also]
        seen = pm.where(mask(i, j), product[i, j] * other + 1, -1)
        pm.output("y")[i, j] = seen + product[i, j] if also == "unmasked" else seen
    a, b = np.random.default_rng(0).random((2, 70, 40), np.float32)
    product = a @ b.T
    other = {"nothing": 1, "transposed": product.T, "unmasked": product}[also]
    expected = np.where(mask(*np.indices((70, 70))), product * other + 1, -1) + product * (also == "unmasked")
    assert_right(pm.compile(graph, target="cpu")(fenced({"a": a, "b": b})), {"y": expected})


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_agrees_with_pytorch_and_moves_few_bytes(name):
    graph, feeds, peer = VARIANTS[name]()
    assert traffic(graph, feeds, default_device().backend)[1] <= 2.5
    expected = peer(torch, *(torch.from_numpy(values).double() for values in feeds.values()))
    for result, own in zip(pm.compile(graph, target="cpu")(feeds).values(), expected, strict=True):
        tolerance = 1e-2 if result.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(result, own, atol=tolerance * own.abs().max())


def random_stage(draw, image):
    """Two taps of an image, in any of the ways that a stage of a pipeline may read its rows."""
    planes, height, width = image.shape
    edge, step = draw(st.sampled_from(["valid", "zero", "clamp", "wrap"])), draw(st.sampled_from([1, 1, 2]))
    margin = 2 * (edge == "valid")
    c, i, j = pm.indices(planes, max((height - margin - 1) // step + 1, 1), max(width - margin, 1))

    def tap():
        down, across = (draw(st.integers(0, 2)) - (edge != "valid") for _ in range(2))
        y, x, plane = step * i + down, j + across, draw(st.sampled_from([c, c, 0]))
        if edge == "zero" or min(height, width) <= margin:
            return pm.where((y >= 0) & (y < height) & (x >= 0) & (x < width), image[plane, y, x], 0)
        if edge == "clamp":
            return image[plane, pm.clip(0, height - 1, y), pm.clip(0, width - 1, x)]
        return image[plane, y % height, x % width] if edge == "wrap" else image[plane, y, x]

    value = pm.tanh(tap() - 0.5 * tap()) + 0 * (c + i + j)
    if draw(st.booleans()):
        value = value - pm.max([j], value)
    result = pm.temp(shape=tuple(index.ubound + 1 for index in (c, i, j)))
    result[c, i, j] = pm.cast("float32", value)
    return result, (c, i, j)


@st.composite
def pipelines(draw):
    shape = draw(st.integers(1, 3)), draw(st.integers(9, 50)), draw(st.integers(5, 21))
    with pm.Node(name="pipeline") as graph:
        image, count = pm.input("x", shape=shape), draw(st.integers(2, 4))
        for number in range(count):
            image, (c, i, j) = random_stage(draw, image)
            use = (
                draw(st.sampled_from(["none", "none", "whole", "columns"])) if number < count - 1 else "whole"
            )
            if use == "whole":
                pm.output(f"y{number}").write(image)
            elif use == "columns":
                pm.output(f"y{number}")[c, j] = pm.sum([i], image[c, i, j])
    return graph, {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def check_pipeline(wayward_device, fenced, pipeline, seed):
    graph, feeds = pipeline
    with wayward_device(2 * seed + 1, 32) as device:
        results = pm.compile(graph, target=device)(fenced(feeds))
    assert_right(results, pm.compile(graph, target="reference")(feeds))


@settings(max_examples=7)
@given(pipeline=pipelines(), seed=st.integers(0, 99))
def test_pipelines_keep_their_values_in_blocks_with_halos(wayward_device, fenced, pipeline, seed):
    check_pipeline(wayward_device, fenced, pipeline, seed)


@pytest.mark.slow
@settings(max_examples=250)
@given(pipeline=pipelines(), seed=st.integers(0, 99))
def test_many_more_pipelines(wayward_device, fenced, pipeline, seed):
    check_pipeline(wayward_device, fenced, pipeline, seed)


@pytest.mark.parametrize("rows, dynamic", [(400, []), (170, ["n"])])
@pytest.mark.parametrize("lowest, highest", [(0, 10**6), (1, 10**6), (0, 40)])
def test_masked_attention_skips_only_terms_that_are_zero(rows, dynamic, lowest, highest, rng):
    with pm.Node(name="masked") as graph:
        n = pm.parameter("n")
        q, k, v = (pm.input(name, shape=(2, n, 24)) for name in "qkv")
        h, i, j, c, d = pm.indices(2, n, n, 24, 24)
        scores = pm.sum([c], q[h, i, c] * k[h, j, c])
        scores = pm.where((i - j >= lowest) & (i - j <= highest), scores, -np.inf)
        raised = pm.exp(scores - pm.max([j], scores))
        pm.output("y")[h, i, d] = pm.sum([j], raised / pm.sum([j], raised) * v[h, j, d])
    executable = pm.compile(graph, target="cpu", dynamic=dynamic)
    for name, odd in [("v", 1), ("v", np.inf), ("v", np.nan), ("k", np.nan), ("q", np.nan), ("v", 1)]:
        feeds = {name: rng.standard_normal((2, rows, 24), np.float32) for name in "qkv"}
        feeds[name][1, 150, 3] = odd
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(executable(feeds)["y"], graph("y", feeds), atol=1e-4)


@pytest.mark.parametrize("settings", [{"causal": True}, {"window": 9}, {"causal": True, "offset": 20}])
def test_the_attention_operator_skips_what_is_masked(settings, rng):
    feeds = {name: rng.standard_normal((1, 2, 170, 24), np.float32) for name in "qkv"}
    with pm.Node(name="masked") as graph:
        pm.attention(*(pm.input(name, shape=(1, 2, 170, 24)) for name in "qkv"), pm.output("y"), **settings)
    executable = pm.compile(graph, target="cpu")
    for odd in (1, np.inf):
        feeds["v"][0, 1, 150, 3] = odd
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(executable(feeds)["y"], graph("y", feeds), atol=1e-4)
    assert any("reach" in kernel.name for kernel in executable.kernels)


def test_attention_to_very_many_keys_keeps_only_a_block_of_scores():
    with pm.Node(name="long") as graph:
        pm.attention(*(pm.input(name, shape=(1, 1, 50_000, 32)) for name in "qkv"), pm.output("y"))
    plan = make_plan(pm.to_program(graph).program, default_device().backend)
    assert sum(plan.buffer_sizes) < 3 * 50_000 * 32 * 4


@pytest.mark.parametrize("width, dynamic", [(16, []), (24, ["n"])])
def test_a_vast_table_that_is_folded_both_ways_is_computed_twice(width, dynamic, rng, monkeypatch):
    monkeypatch.setattr("pmlang.backends.kernel.grouping._VAST_BYTES", 1 << 16)
    monkeypatch.setattr("pmlang.backends.kernel.grouping._VAST_GROWTH", 4)
    with pm.Node(name="both_ways") as graph:
        n = pm.parameter("n")
        a, b = (pm.input(name, shape=(n, width), dtype="float32") for name in "ab")
        i, j, c, d = pm.indices(n, n, width, width)
        score = pm.sum([c], a[i, c] * b[j, c])
        by_row, by_column = (pm.exp(score - pm.max([k], score)) for k in (j, i))
        pm.output("totals")[i] = pm.sum([j], by_row)
        pm.output("y")[i, d] = pm.sum([j], by_column / pm.sum([i], by_column) * b[j, d])
    feeds = {name: rng.standard_normal((1001, width), np.float32) for name in "ab"}
    executable = pm.compile(graph, target="cpu", dynamic=dynamic)
    for name, result in executable(feeds).items():
        np.testing.assert_allclose(result, graph(name, feeds), rtol=1e-3, atol=1e-4)
    assert sum(kernel.bytes_moved for kernel in executable.kernels) < 4 * 1001**2
