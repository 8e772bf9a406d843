"""Formulas whose steps don't fit in their operands' type, though their results do."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pmlang as pm
from tests.templates import build, check, run

LARGE = np.random.default_rng(0).uniform(200, 255, (1, 4, 20, 20))
ONES = np.ones(4)

LAYERS = [
    (pm.global_avg_pool, [LARGE], {}, lambda x: x.mean((2, 3), True)),
    (pm.reduce_mean, [LARGE], {"axes": None}, lambda x: x.mean((0, 1, 2, 3), True)),
    (pm.reduce_log_sum_exp, [LARGE], {"axes": 3}, lambda x: x.logsumexp(3, True)),
    (pm.avg_pool, [LARGE], {"kernel_size": 20}, lambda x: F.avg_pool2d(x, 20)),
    (
        pm.avg_pool,
        [LARGE],
        {"kernel_size": 3, "pad": 1, "count_pad": False},
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    ),
    (pm.lp_pool, [LARGE], {"kernel_size": 2}, lambda x: F.lp_pool2d(x, 2, 2, 1)),
    (pm.softmax, [LARGE], {"axis": 1}, lambda x: x.softmax(1)),
    (pm.log_softmax, [np.ones(70_000)], {}, lambda x: x.log_softmax(0)),
    (pm.layer_norm, [LARGE, None, None], {"axis": 2}, lambda x: F.layer_norm(x, (20, 20))),
    (pm.rms_norm, [LARGE, None], {}, lambda x: F.rms_norm(x, (20,))),
    (pm.group_norm, [LARGE, ONES, ONES], {"groups": 2}, lambda x, s, b: F.group_norm(x, 2, s, b)),
    (pm.lp_norm, [LARGE], {}, lambda x: F.normalize(x, dim=-1)),
    (
        pm.lrn,
        [LARGE],
        {"alpha": 1e-4, "beta": 0.75, "bias": 1, "nsize": 3},
        lambda x: F.local_response_norm(x, 3),
    ),
    (
        pm.svm_kernel,
        [LARGE[0, 0], LARGE[0, 1]],
        {"gamma": 1e-4},
        lambda a, b: (-1e-4 * torch.cdist(a, b) ** 2).exp(),
    ),
    (pm.l1_loss, [LARGE - 200, LARGE], {}, F.l1_loss),
    (pm.attention, [LARGE] * 3, {}, F.scaled_dot_product_attention),
]


@pytest.mark.parametrize(
    ("dtype", "result"), [("float16", "float16"), ("bfloat16", "bfloat16"), ("uint8", "float64")]
)
@pytest.mark.parametrize(
    ("template", "arrays", "options", "theirs"), LAYERS, ids=[row[0].__name__ for row in LAYERS]
)
def test_sums_and_squares_neither_overflow_nor_wrap(template, arrays, options, theirs, dtype, result):
    arrays = [None if each is None else each.astype(dtype) for each in arrays]
    expected = theirs(*(torch.tensor(each.astype(float)) for each in arrays if each is not None))
    check(run(template, *arrays, **options), expected.numpy().astype(result), 1e-2)


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_stored_graph_follows_the_type_of_each_call(target, tmp_path):
    graph, _ = build(pm.rms_norm, LARGE, None)
    compiled = pm.compile(pm.pb_load(pm.pb_store(graph, tmp_path)), target=target)
    for dtype in ("float16", "float32", "float64"):
        expected = F.rms_norm(torch.tensor(LARGE), (20,)).numpy().astype(dtype)
        check(compiled(x0=LARGE.astype(dtype))["out"], expected, 1e-2)


@pytest.mark.parametrize(
    "values", [np.int8([-128, -9]), np.int64([2**60 + 1, 2**60 + 3]), np.array([False, True])]
)
def test_padding_keeps_the_type(values):
    np.testing.assert_array_equal(
        run(pm.max_pool, [[values]], kernel_size=2, pad=(1, 0))[0, 0], values, strict=True
    )
    graph, feeds = build(pm.max_pool, [[values]], kernel_size=2, pad=(1, 0))
    np.testing.assert_array_equal(pm.Lower({})(graph)("out", feeds)[0, 0], values, strict=True)
    np.testing.assert_array_equal(run(pm.tensor_pad, values, pad_start=1), np.pad(values, 1), strict=True)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("values", [np.int8([100, 100, 100]), np.array([True])])
def test_running_sums_widen_as_numpy_does(values, symbolic):
    np.testing.assert_array_equal(
        run(pm.cumulative_sum, values, symbolic=symbolic), values.cumsum(), strict=True
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("float64", 1e-12)])
def test_resizing_has_the_precision_of_its_data(dtype, tolerance):
    expected = F.interpolate(torch.tensor(LARGE[0]), 7, mode="linear").numpy().astype(dtype)
    settings = {"axis": 2, "size": 7, "source": (40, 13, 14), "mode": "linear"}
    check(run(pm.resize, LARGE[0].astype(dtype), **settings), expected, tolerance)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
@pytest.mark.parametrize(
    ("template", "arrays", "options"), [row[:3] for row in LAYERS], ids=[row[0].__name__ for row in LAYERS]
)
def test_a_lowered_graph_widens_what_is_fed_narrow(template, arrays, options, dtype):
    arrays = [None if array is None else array.astype(dtype) for array in arrays]
    graph, feeds = build(template, *arrays, **options)
    check(pm.Lower({})(graph)("out", feeds), graph("out", feeds), 2e-3)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_a_lowered_graph_widens_what_is_declared_narrow(dtype):
    values = LARGE[0, 0].astype(dtype)
    with pm.Node(name="norm") as graph:
        pm.rms_norm(pm.input("x", shape=values.shape, dtype=dtype), None, pm.output("y"))
    expected = F.rms_norm(torch.tensor(values).double(), (20,)).numpy()
    check(pm.Lower({})(graph)("y", x=values), expected.astype(graph("y", x=values).dtype), 1e-2)
