import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from tests.templates import build, check, normal, run


@settings(max_examples=40)
@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(0, 2),
    st.integers(1, 2),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)
def test_convolutions_match_pytorch(rank, stride, pad, dilation, groups, symbolic, transposed):
    x, bias = normal(2, 2 * groups, *(5, 6, 7)[:rank]), normal(3 * groups)
    w = normal(*((2 * groups, 3) if transposed else (3 * groups, 2)), *(3, 2, 1)[:rank])
    theirs = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    expected = theirs(
        *map(torch.tensor, (x, w, bias)), stride=stride, padding=pad, dilation=dilation, groups=groups
    )
    ours = pm.conv_transpose_bias if transposed else pm.conv_bias
    check(
        run(ours, x, w, bias, stride=stride, pad=pad, dilation=dilation, groups=groups, symbolic=symbolic),
        expected,
    )


@settings(max_examples=40)
@given(st.integers(2, 4), st.integers(1, 3), st.integers(0, 1), st.booleans(), st.booleans(), st.booleans())
def test_pools_match_pytorch(kernel, stride, pad, ceil_mode, count_pad, symbolic):
    x = normal(2, 2, 5, 8) - 5
    common = {
        "kernel_size": kernel,
        "stride": stride,
        "pad": pad,
        "ceil_mode": ceil_mode,
        "symbolic": symbolic,
    }
    check(
        run(pm.max_pool, x, **common), F.max_pool2d(torch.tensor(x), kernel, stride, pad, ceil_mode=ceil_mode)
    )
    expected = F.avg_pool2d(torch.tensor(x), kernel, stride, pad, ceil_mode, count_pad)
    check(run(pm.avg_pool, x, count_pad=count_pad, **common), expected)


def test_stride_and_pad_may_be_parameters():
    with pm.Node(name="g") as graph:
        n, c, h, w, f, k, stride, pad = map(pm.parameter, ["n", "c", "h", "w", "f", "k", "stride", "pad"])
        data, weight = pm.input("data", shape=(n, c, h, w)), pm.state("weight", shape=(f, c, k, k))
        pm.conv(data, weight, pm.output("out"), stride=stride, pad=pad)
    x, weights = normal(1, 2, 6, 7), normal(3, 2, 3, 3)
    for stride, pad in [(1, 0), (2, 1)]:
        expected = F.conv2d(torch.tensor(x), torch.tensor(weights), None, stride, pad)
        check(graph("out", data=x, weight=weights, stride=stride, pad=pad), expected)


IMAGE, MATRIX, CHANNELS = normal(2, 4, 5, 3), normal(3, 3), normal(4)
CLASSES = np.array([2, 0, 2])
LAYERS = [
    (
        pm.depthwise_conv,
        [IMAGE, normal(4, 1, 3, 3)],
        {"pad": (1, 2)},
        lambda x, w: F.conv2d(x, w, None, 1, (1, 2), 1, 4),
    ),
    (
        pm.conv,
        [IMAGE, normal(2, 4, 2, 2)],
        {"pad": (1, 0, 0, 2)},
        lambda x, w: F.conv2d(F.pad(x, (0, 2, 1, 0)), w),
    ),
    (
        pm.conv_transpose,
        [IMAGE, normal(4, 2, 3, 3)],
        {"stride": 2, "out_pad": 1},
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 0, 1),
    ),
    (pm.bias_add, [IMAGE, CHANNELS], {}, lambda x, b: x + b[:, None, None]),
    (pm.avg_pool2d, [IMAGE], {"kh": 2, "kw": 3}, lambda x: F.avg_pool2d(x, (2, 3), 1)),
    (pm.global_avg_pool, [IMAGE], {}, lambda x: x.mean((2, 3), keepdim=True)),
    (
        pm.batch_norm,
        [IMAGE, CHANNELS, CHANNELS + 1, CHANNELS - 1, CHANNELS**2],
        {},
        lambda x, s, b, m, v: F.batch_norm(x, m, v, s, b),
    ),
    (
        pm.layer_norm,
        [IMAGE, normal(5, 3), normal(5, 3)],
        {"axis": 2},
        lambda x, s, b: F.layer_norm(x, (5, 3), s, b),
    ),
    (pm.rms_norm, [IMAGE, normal(3)], {}, lambda x, s: F.rms_norm(x, (3,), s, 1e-5)),
    (pm.group_norm, [IMAGE, CHANNELS, CHANNELS], {"groups": 2}, lambda x, s, b: F.group_norm(x, 2, s, b)),
    (
        pm.lrn,
        [IMAGE],
        {"alpha": 0.5, "beta": 0.75, "bias": 2.0, "nsize": 3},
        lambda x: F.local_response_norm(x, 3, 0.5, 0.75, 2.0),
    ),
    (pm.relu, [IMAGE], {}, F.relu),
    (pm.gelu, [IMAGE], {}, F.gelu),
    (pm.gelu, [IMAGE * 10], {"approximate": "tanh"}, lambda x: F.gelu(x, approximate="tanh")),
    (pm.leaky_relu, [IMAGE], {"alpha": 0.5}, lambda x: F.leaky_relu(x, 0.5)),
    (pm.softplus, [IMAGE * 100], {}, F.softplus),
    (pm.softmax, [IMAGE + 1000], {"axis": 1}, lambda x: x.softmax(1)),
    (pm.log_softmax, [IMAGE], {"axis": (2, 3)}, lambda x: x - x.logsumexp((2, 3), True)),
    (pm.nll_loss, [MATRIX, CLASSES], {"reduction": "none"}, lambda x, y: F.nll_loss(x, y, reduction="none")),
    (pm.cross_entropy_loss, [MATRIX, CLASSES], {}, F.cross_entropy),
    (pm.cross_entropy_loss, [CHANNELS, np.int64(1)], {}, F.cross_entropy),
    (pm.dense_sigmoid, [normal(3), normal(2, 3)], {}, lambda x, w: (w @ x).sigmoid()),
    (pm.matmul, [MATRIX, MATRIX], {}, torch.matmul),
    (pm.matmul, [IMAGE, normal(4, 3, 2)], {}, torch.matmul),
    (pm.gemm, [MATRIX, MATRIX, normal(3)], {}, lambda a, b, c: a @ b + c),
    (
        pm.gemm,
        [MATRIX, MATRIX, normal(3)],
        {"alpha": 2, "beta": 0, "transB": True},
        lambda a, b, c: 2 * a @ b.T,
    ),
    (pm.einsum, [IMAGE, MATRIX], {"equation": "...ij,jk->...ki"}, lambda a, b: (a @ b).mT),
    (pm.elem_max, [IMAGE, normal(4, 1, 3)], {}, torch.maximum),
    (pm.elem_min, [IMAGE, normal(1)], {}, torch.minimum),
    (pm.elem_and, [MATRIX.round(), MATRIX.T.round()], {}, torch.logical_and),
    (pm.elem_clip, [IMAGE], {"minval": -1, "maxval": 0.5}, lambda x: x.clip(-1, 0.5)),
    (pm.elem_pow, [IMAGE], {"exp": 3}, lambda x: x**3),
    (pm.elem_sinh, [np.float32([-89, -1e-6, 0, 3])], {}, lambda x: x.double().sinh().float()),
    (pm.elem_asinh, [np.float32([-1e30, -1e-6, 0, 3])], {}, torch.asinh),
    (pm.reduce_mean, [IMAGE], {"axes": (0, -1), "keepdims": False}, lambda x: x.mean((0, 3))),
    (pm.reduce_sum, [IMAGE], {"axes": None}, lambda x: x.sum().reshape(1, 1, 1, 1)),
    (pm.cumulative_sum, [IMAGE], {"axis": 2, "reverse": True}, lambda x: x.flip(2).cumsum(2).flip(2)),
    (pm.batch_flatten, [IMAGE], {}, torch.flatten),
    (pm.coarse_flatten, [IMAGE], {}, lambda x: x.flatten(1)),
    (pm.tensor_transpose, [IMAGE], {"perm": (1, 3, 0, 2)}, lambda x: x.permute(1, 3, 0, 2)),
    (pm.tensor_pad, [MATRIX], {"pad_start": (1, 0), "pad_end": (0, 2)}, lambda x: F.pad(x, (0, 2, 1, 0))),
    (
        pm.tensor_pad,
        [IMAGE],
        {"pad_start": (0, 0, 2, 1), "mode": "reflect"},
        lambda x: F.pad(x, (1, 1, 2, 2), "reflect"),
    ),
    (
        pm.concat,
        [MATRIX, normal(3, 0), normal(3, 1), MATRIX],
        {"axis": 1},
        lambda *parts: torch.cat(parts, 1),
    ),
    (pm.concat, [normal(k) for k in range(12)], {}, lambda *parts: torch.cat(parts)),
    (pm.lp_norm, [IMAGE], {"p": np.inf}, lambda x: F.normalize(x, np.inf, -1)),
    (pm.lp_pool, [IMAGE], {"kernel_size": 2, "p": 4}, lambda x: F.lp_pool2d(x, 4, 2, 1)),
    (pm.adaptive_avg_pool, [IMAGE], {"sizes": (3, 4)}, lambda x: F.adaptive_avg_pool2d(x, (3, 4))),
    (pm.resize, [IMAGE], {"axis": -1, "size": 6, "source": (1, 0, 2)}, lambda x: x.repeat_interleave(2, -1)),
    (
        pm.reverse_sequences,
        [MATRIX, np.array([3] * 3)],
        {"batch_axis": 0, "time_axis": -1},
        lambda x, _: x.flip(1),
    ),
    (
        pm.tensor_slice,
        [MATRIX],
        dict.fromkeys(["starts", "counts", "steps"], np.ones(2, int)),
        lambda x: x[1:2, 1:2],
    ),
    (pm.tensor_strided, [MATRIX], {"new_shape": 3, "strides": 4}, torch.diagonal),
    (
        pm.tensor_pad,
        [MATRIX],
        {"pad_start": (0, 4), "pad_end": (0, -3), "mode": "edge"},
        lambda x: x[:, :1].expand(3, 4),
    ),
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("template", "arrays", "options", "theirs"), LAYERS, ids=[row[0].__name__ for row in LAYERS]
)
def test_layer_matches_pytorch_and_stays_in_float32(template, arrays, options, theirs, symbolic):
    graph, feeds = build(template, *arrays, symbolic=symbolic, **options)
    check(pickle.loads(pickle.dumps(graph))("out", feeds), theirs(*map(torch.tensor, arrays)))
    statements = pm.to_program(graph, feeds=feeds).program.statements
    assert not [each for each in statements if each.out.shape and each.out.dtype == np.float64]


def test_matmul_takes_the_transpose_when_only_that_fits():
    check(run(pm.matmul, normal(2, 3), normal(4, 3)), normal(2, 3) @ normal(4, 3).T)


def test_shapes_that_do_not_broadcast_are_matched_by_size():
    a, b = normal(8, 2), normal(2, 16)
    with pm.Node(name="g") as graph:
        pm.elem_mul(
            pm.input("a", shape=a.shape), pm.input("b", shape=b.shape), pm.output("out", shape=(8, 2, 16))
        )
    check(graph("out", a=a, b=b), a[:, :, None] * b)


def test_training_batch_norm_of_a_constant_channel_is_exactly_its_bias():
    with pm.Node(name="g") as graph:
        vectors = [pm.state(name, init_value=np.float32([1.5])) for name in "sbmv"]
        pm.batch_norm_training(pm.input("x", shape=(1, 1, 127, 129)), *vectors, *map(pm.output, "yMV"))
    np.testing.assert_array_equal(graph("y", x=np.full((1, 1, 127, 129), 0.7, np.float32)), 1.5)


def test_arrays_lists_and_numbers_serve_as_operands(tmp_path):
    weight = normal(1024, 4, 5, 3)
    with pm.Node(name="g") as graph:
        x = pm.input("x", IMAGE.shape)
        pm.conv(x, weight, pm.output("convolved"))
        pm.fir_filter(x, [0, 1], pm.output("delayed"))
        pm.layer_norm(x, 2.0, 1.0, pm.output("normal"))
    path = pm.pb_store(graph, tmp_path)
    assert Path(path).stat().st_size < 2 * weight.nbytes
    convolved, delayed, scaled = pm.pb_load(path)(["convolved", "delayed", "normal"], x=IMAGE)
    check(convolved, F.conv2d(torch.tensor(IMAGE), torch.tensor(weight)))
    np.testing.assert_array_equal(delayed[..., 1:], IMAGE[..., :-1])
    check(scaled, F.layer_norm(torch.tensor(IMAGE), (3,)) * 2 + 1)
