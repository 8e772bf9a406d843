"""Every row of the table, with its gradients, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import pmlang as pm
from pmlang.frontends.aten import translation

aten = torch.ops.aten
PICKS = torch.tensor([[3, 0], [-1, 3]])
ROWS = torch.tensor([2, 0, 2])


def each(names, *operands):
    return [getattr(torch, name)(*operands) for name in names.split()]


def integers(x):
    return (x * 5).long()


def places(x):
    """Positions on axis 1, some of them repeated."""
    return integers(x[:, :3].abs()) % 4


def written(a, b):
    c = a * 2
    c[:, 1::2, -1] += b[:, :2, 0]
    c[0] = b[1]
    c[c > 1] = 0.5
    c[:, b[0] > 1] = -1
    c[:, PICKS[0], :, PICKS[0]] = b[0, 0, :, 0]
    return c


def pools(rank, x):
    pool = {
        name: getattr(F, f"{name}_pool{rank}d") for name in ("max", "avg", "adaptive_max", "adaptive_avg")
    }
    return [
        *pool["max"](x, 3, 2, 1, ceil_mode=True, return_indices=True),
        pool["avg"](x, 3, 2, 1, count_include_pad=False),
        pool["avg"](x, 3, 2, 1, ceil_mode=True, divisor_override=5),
        *pool["adaptive_max"](x, (2, 3, 1)[-rank:], return_indices=True),
        *pool["adaptive_max"](x, (3, 4, 7)[-rank:], return_indices=True),
        pool["adaptive_avg"](x, (2, 3, 1)[-rank:]),
        pool["adaptive_avg"](x, (3, 4, 7)[-rank:]),
    ]


def pool_rows(rank):
    names = ("max_pool{}d_with_indices", "avg_pool{}d", "adaptive_max_pool{}d", "_adaptive_avg_pool{}d")
    return " ".join(name.format(rank) + suffix for name in names for suffix in ("", "_backward"))


ANYWHERE = "abs asinh atan ceil cos cosh erf exp exp2 expm1 floor neg reciprocal round sigmoid sign sin sinh"
BELOW_ONE = "acos asin atanh log log10 log1p log2 rsqrt sqrt tan tanh"
COMPARISONS = "eq ge gt le lt ne logical_and logical_or logical_xor"

# The rows that each function must reach. Both operands have the shape (2, 4, 6, 5).
CASES = {
    ANYWHERE: lambda a, b: each(ANYWHERE, a),
    BELOW_ONE: lambda a, b: each(BELOW_ONE, a.sigmoid()),
    "acosh trunc pow": lambda a, b: [(a * a + 1.5).acosh(), (a * 3).trunc(), a.abs() ** b, 2**a, a**3],
    "add sub mul div atan2": lambda a, b: [
        *each("add sub mul div atan2", a, b[0]),
        a.add(b, alpha=2) + a.sub(3, alpha=0.5),
        integers(a) / 3,
        *(x.div(-2, rounding_mode=mode) for mode in ("floor", "trunc") for x in (a * 9, integers(a))),
    ],
    "fmod remainder maximum minimum": lambda a, b: each("fmod remainder maximum minimum", a, b),
    COMPARISONS: lambda a, b: each(COMPARISONS, a.round(), integers(b) % 2),
    "bitwise_and bitwise_or bitwise_xor bitwise_not": lambda a, b: [
        *each("bitwise_and bitwise_or bitwise_xor", integers(a), integers(b)),
        ~integers(a),
        ~(a > 0),
    ],
    "bitwise_left_shift bitwise_right_shift": lambda a, b: each(
        "bitwise_left_shift bitwise_right_shift", integers(a), integers(b) % 4
    ),
    "__lshift__ __rshift__": lambda a, b: [integers(a) << 2, integers(a) >> integers(b) % 4],
    "where isnan isinf logical_not": lambda a, b: [
        torch.where(a > 0, integers(a), b),
        *each("isnan isinf logical_not", a.detach().round() / b.detach().round()),
    ],
    "clamp hardtanh relu leaky_relu gelu": lambda a, b: [
        *(a.clamp(max=0.5), a.clamp(b, b + 1), F.relu6(a * 5), F.relu(a), F.leaky_relu(a, 0.2)),
        *(F.gelu(a), F.gelu(a, approximate="tanh")),
    ],
    "sum prod mean amax amin any": lambda a, b: [
        *(a.sum(), a.sum((0, -1), keepdim=True), (a > 0).sum(1), a.prod(1), a.mean((1, 2))),
        *(a.amax((0, -1)), a.amin(), (a > 1).any(1), (a > 1).any(dim=()), (a > 9).any()),
    ],
    "max min argmax argmin": lambda a, b: [*a.max(1), *a.min(-1, True), a.max(), a.argmax(), a.argmin(2)],
    "var var_mean": lambda a, b: [a.var(), a.var(2, correction=2), *torch.var_mean(a, (0, 3), keepdim=True)],
    "cumsum cumprod": lambda a, b: [a.cumsum(1), (a > 0).cumsum(-1), a.detach().cumprod(2)],
    "topk sort": lambda a, b: [*a.topk(2), *a.topk(3, 2, False), *a.sort(1), *a.round().sort(stable=True)],
    "mm bmm addmm": lambda a, b: [a[0] @ b[0].mT, torch.addmm(b[0, 0, 0], a[0, 0], b[0, 0, :5], beta=2)],
    "convolution convolution_backward": lambda a, b: [
        F.conv2d(a, b[:, :2, :3, :2], b[:, 0, 0, 0], (2, 1), (1, 0), (1, 2), groups=2),
        F.conv_transpose2d(a, b[0, :, None, :3, :3], None, 2, 1, 1),
        F.conv_transpose1d(a[:, :, 0], b[0, :, :2], b[0, 0, 0, :2]),
    ],
    pool_rows(2): lambda a, b: [*pools(2, a), F.max_pool2d(a[0], 2)],
    pool_rows(3): lambda a, b: pools(3, a),
    "grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward": lambda a, b: [
        F.grid_sample(a, b[..., :2], "bicubic", "reflection", False),
        F.grid_sample(a, b[..., :2], "nearest", "border", True),
        F.grid_sample(a[:, None], b[:, None, ..., :3], align_corners=False),
    ],
    "_weight_norm_interface_backward": lambda a, b: [
        torch._weight_norm(a, b[:, :1, :1, :1].contiguous(), 0),
        torch._weight_norm(a, b[:1, :1, :1].contiguous(), 3),
    ],
    "_softmax _log_softmax": lambda a, b: [a.softmax(1), a.log_softmax(-1), a.sum().softmax(0)],
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward": (
        lambda a, b: [
            F.scaled_dot_product_attention(a, b, b, is_causal=True),
            F.scaled_dot_product_attention(a, b, a, torch.eye(6, dtype=bool).flip(0) | True, scale=0.3),
        ]
    ),
    "alias clone lift_fresh_copy _to_copy": lambda a, b: [
        aten.alias(a).clone() * b.detach() * torch.tensor([1.0, 2, 3, 4, 5]),
        *(a.to(dtype) for dtype in (torch.float32, torch.int8, torch.bool)),
    ],
    "convert_element_type": lambda a, b: torch.ops.prims.convert_element_type(a.detach(), torch.float32),
    "full full_like scalar_tensor arange": lambda a, b: [
        *(torch.full((2, 0, 3), 7), torch.full_like(a, 2.5), torch.where(a > 0, a, 0.1)),
        *(torch.arange(5), torch.arange(2, -3, -0.3, dtype=a.dtype)),
    ],
    "empty empty_permuted empty_strided new_empty_strided copy": lambda a, b: [
        torch.empty(3, 5).copy_(a[0, 0, 0]),
        torch.empty_permuted((6, 5), (1, 0)).copy_(a[0, 0]),
        torch.empty_strided((6, 5), (1, 6)).copy_(a[0, 0]),
        a.new_empty_strided((6, 5), (1, 6)).copy_(a[0, 0]),
    ],
    "_efficientzerotensor": lambda a, b: a.sgn(),
    "view permute expand squeeze unsqueeze flip repeat cat": lambda a, b: [
        a.permute(2, -1, 0, 1).reshape(-1, 8)[:, None, :1].squeeze((0, 2)).expand(3, -1, 2) + 1,
        torch.cat([a.flip(0, -1), a.new_zeros(0), integers(b)], 1),
        a[0].repeat(2, 1, 3, 1),
    ],
    "slice select split_with_sizes": lambda a, b: [x + 1 for x in (a[:, -3::2, -1], *b.split([1, 0, 3], 1))],
    "slice_scatter index_put": written,
    "as_strided as_strided_scatter unfold diagonal diagonal_scatter": lambda a, b: [
        (a.mT * 2).as_strided((3, 4), (7, 2), 5) + 1,
        torch.as_strided_scatter(a.detach().mT, b[0, 0].detach(), (6, 5), (11, 2)),
        (a * 2)[1, 1:, ::2].as_strided((3, 4), (7, 2)) + b[1, 2:].as_strided((3, 4), (5, 1), 3),
        torch.as_strided_scatter((a.detach() * 2)[1], b[0, 0].detach(), (6, 5), (11, 2)),
        a.unfold(2, 3, 2) + 1,
        *(a.diagonal(offset, -1, 1) + 1 for offset in (-2, 0, 1, 9)),
    ],
    "constant_pad_nd replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward": (
        lambda a, b: [
            F.pad(a, (1, -2, 0, 1), value=2),
            *(F.pad(x, (2, 1) * rank, "replicate") for rank, x in ((1, a[0]), (2, a), (3, a))),
        ]
    ),
    "embedding index_select gather index": lambda a, b: [
        *(F.embedding(ROWS, a[0, 0], padding_idx=0), a.index_select(2, ROWS), a.gather(1, places(b))),
        *(a[:, PICKS, :, PICKS], a[:, PICKS, ROWS[:2]], a.sum().gather(0, ROWS[1:2])),
    ],
    "scatter scatter_add scatter_reduce": lambda a, b: [
        *(a.scatter(1, places(b), 2.5), a.scatter(1, places(b)[:, :1], b[:, :1])),
        a.scatter_add(1, places(b), b[:, :3]),
        a.scatter_reduce(1, places(b), b[:, :3], "sum"),
        a.scatter_reduce(1, places(b), b[:, :3], "mean"),
        a.scatter_reduce(1, places(b), b[:, :3], "amax", include_self=False),
    ],
}

# What PyTorch writes in terms of the rows above.
DECOMPOSED = {
    "group norm": lambda a, b: F.group_norm(a, 2, b[0, :, 0, 0], b[1, :, 0, 0]),
    "layer norms": lambda a, b: [F.layer_norm(a, (6, 5), b[0, 0], b[1, 0]), F.rms_norm(a, (5,), b[0, 0, 0])],
    "norms": lambda a, b: [F.normalize(a), a.norm(1), F.cosine_similarity(a, b), a.dist(b)],
    "activations": lambda a, b: [F.elu(a), F.silu(a), F.hardswish(a), F.softplus(a), a.lerp(b, 0.3)],
    "resizing": lambda a, b: [F.interpolate(a, (4, 7), mode=mode) for mode in ("nearest", "bilinear")],
    "reflection": lambda a, b: [F.pad(a, (1, 2, 2, 0), "reflect"), F.pad(a[0], (2, 1), "reflect")],
    "losses": lambda a, b: [F.cross_entropy(a, b.argmax(1)), F.mse_loss(a, b)],
    "a vector product": lambda a, b: torch.addmv(b[0, 0, :, 0], a[0, 0], b[0, 0, 0]),
}


def resized(x, modes, **settings):
    rank = x.ndim - 2
    sizes = {"size": (82, 3, 1)[:rank]}, {"scale_factor": (1.7, 0.4, 2)[:rank]}
    return [F.interpolate(x, mode=mode, **size, **settings) for mode in modes.split() for size in sizes]


def quantized(a, b):
    import torch.ao.quantization.fx._decomposed

    own, scales, zeros = torch.ops.quantized_decomposed, b[0, :, 0, 0].abs() / 50, ROWS[[0, 1, 1, 2]]
    whole, by_channel = (0.02, 3, 0, 255, torch.uint8), (scales, zeros, 1, -127, 127, torch.int8)
    return [
        own.dequantize_per_tensor(own.quantize_per_tensor(a, *whole), *whole),
        own.dequantize_per_channel(own.quantize_per_channel(a, *by_channel), *by_channel),
        torch.fake_quantize_per_tensor_affine(a, 0.125, 3, -8, 7),
        torch.fake_quantize_per_tensor_affine(a, scales[0], zeros[0].int(), 0, 255),
        torch.fake_quantize_per_channel_affine(a, scales, zeros.int(), 1, -128, 127),
    ]


def rotated(a, b):
    turned = torch.view_as_complex(a.reshape(2, -1, 2)) * torch.polar(
        b.flatten()[:60].abs(), b.flatten()[-60:]
    )
    return [torch.view_as_real(turned), turned.conj().imag, turned.abs(), turned.angle()]


def batch_norms(a, b):
    mean, variance = b[0, :, 0, 0].clone(), b[1, :, 0, 0].exp()
    fixed = F.batch_norm(a, mean, variance, variance)
    return [
        fixed,
        F.instance_norm(a, bias=mean),
        F.batch_norm(a, None, None, training=True),
        F.batch_norm(a, mean, variance, None, mean * 2, True, 0.3),
        mean,
        variance,
    ]


def named(pattern, ranks=(1, 2, 3)):
    return " ".join(pattern.format(rank) for rank in ranks)


# The rows that only `from_pytorch` reaches, and what else it alone imports.
IMPORTED = {
    "linear matmul einsum _linalg_det": lambda a, b: [
        *(F.linear(a, b[0, 0], b[0, 0, :, 0]), F.linear(a[0, 0, 0], b[0, 0]), F.linear(a, b[0, 0, 0])),
        *(a @ b[0].mT, torch.einsum("bcij,cik->bkj", a, b[0]), a[..., :3, :3].det()),
        F.bilinear(a, b, b[0, :, :5], a[0, :, 0, 0]),
    ],
    "layer_norm rms_norm group_norm": lambda a, b: [
        *(F.layer_norm(a, (6, 5), b[0, 0]), F.rms_norm(a, (5,)), F.group_norm(a, 2, bias=b[0, :, 0, 0])),
    ],
    " ".join(f"_native_batch_norm_legit{kind}" for kind in ("", "_functional", "_no_training")): batch_norms,
    "scaled_dot_product_attention": lambda a, b: [
        F.scaled_dot_product_attention(a, b[:, :2], b[:, 2:], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(a[0], b[0, :1], b[1], b[0, 0, :, :1] > 0, scale=0.3),
        F.scaled_dot_product_attention(a[0, 0], b[0, 0, :5], b[1, 0, :5], a[1, 0]),
        F.scaled_dot_product_attention(a.view(2, 2, 2, 6, 5), b[0, :2, :5], b[1, :2, :5], a[:, None, :1]),
    ],
    "recurrent": lambda a, b: torch.rnn_relu(
        a[0], b[:1, 0, :, :3], [b[0, 0, :3], b[1, 0, :3, :3]], False, 1, 0, False, False, False
    ),
    named("max_pool{0}d reflection_pad{0}d replication_pad{0}d") + " avg_pool1d": lambda a, b: [
        F.avg_pool1d(a[0], 3, 2, 1),
        *(getattr(F, f"max_pool{rank}d")(x, 3, 2, 1) for rank, x in ((1, a[0]), (2, a), (3, a))),
        *(
            F.pad(x, (2, 1) * rank, mode)
            for rank, x in ((1, a[0]), (2, a), (3, a))
            for mode in ("reflect", "replicate")
        ),
    ],
    named("upsample_nearest{0}d _upsample_nearest_exact{0}d"): lambda a, b: [
        resized(x, "nearest nearest-exact") for x in (a.flatten(2)[..., :14], a, a[None])
    ],
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d": lambda a, b: [
        resized(x, modes, align_corners=aligns)
        for x, modes in ((a[0], "linear"), (a, "bilinear bicubic"), (a[None], "trilinear"))
        for aligns in (False, True)
    ],
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa": lambda a, b: resized(
        a, "bilinear bicubic", antialias=True
    ),
    "silu softplus _prelu_kernel logsumexp triu tril": lambda a, b: [
        *(F.silu(a), F.softplus(a), F.softplus(a, 2, 1), F.prelu(a, b[0, :, 0, 0]), a.logsumexp((1, 3))),
        *(a.triu(1), (a > 0).tril(), a.roll((1, -7), (1, 2)), a.roll(3), (a * 50).logcumsumexp(2)),
    ],
    named("{0}quantize_per_tensor {0}quantize_per_channel", ("", "de"))
    + named(" fake_quantize_per_{}_affine_cachemask", ("tensor", "channel"))
    + " _fake_quantize_per_tensor_affine_cachemask_tensor_qparams": quantized,
    "view_as_real view_as_complex": rotated,
    "nonzero": lambda a, b: [
        *((a > 1).nonzero(), a[a > 0].sin(), a[:, b[0, :, 0, 0] > 0].sum(0), a.masked_select(b[0] > 0)),
        *(a.masked_scatter(b[0] > 0, b), a.flatten()[: (b > 0).sum().item()], a * b.max().item()),
        torch.cond(a.sum() > 0, torch.sin, torch.cos, (b,)),
    ],
    "cumsum": lambda a, b: [
        *(a.histc(7), a.histc(4, -1, 2), torch.bucketize(a, b[0, 0, 0].sort()[0]), torch.tril_indices(4, 3)),
        a.repeat_interleave((b[0, :, 0, 0].abs() * 2).long(), 1),
    ],
    "scatter_reduce": lambda a, b: [
        F.embedding_bag(PICKS.abs().flatten(), a[0, 0], ROWS[[1, 0, 2]], mode=mode, padding_idx=0)
        for mode in ("sum", "mean", "max")
    ],
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


@pytest.mark.slow
@pytest.mark.parametrize("rows", IMPORTED, ids=lambda rows: rows.split()[0])
def test_imported_rows(rows, reached):
    torch.manual_seed(0)
    a, b = torch.randn(2, 2, 4, 6, 5)
    results = pm.compile(pm.from_pytorch(Calling(IMPORTED[rows]), (a, b)))(a=a.numpy(), b=b.numpy())
    expected = tree_leaves(IMPORTED[rows](a, b))
    torch.testing.assert_close([*map(torch.from_numpy, results.values())], expected, rtol=1e-5, atol=1e-5)
    assert set(rows.split()) - reached == set()


@pytest.mark.slow
@pytest.mark.parametrize("rows", CASES, ids=lambda rows: rows.split()[0])
def test_rows_with_every_size_symbolic(rows):
    torch.manual_seed(0)
    torch.compiler.reset()
    compiled = torch.compile(CASES[rows], backend="pmlang", dynamic=True, options={"target": "reference"})
    operands = torch.randn(2, 2, 4, 6, 5, dtype=torch.float64)
    torch.testing.assert_close(outcome(compiled, operands), outcome(CASES[rows], operands))


def test_bits_may_be_viewed_as_another_type():
    def views(a, b):
        bits = a.detach().view(torch.int32)
        pieces = (bits >> 3).view(torch.int8) + 1
        return [
            (bits & 0x7FFF0000).view(torch.float32) * 2,
            pieces,
            pieces[..., :16].contiguous().view(torch.int64) - 1,
        ]

    check(views, torch.float32, "cpu", rtol=0, atol=0)


def outcome(function, operands):
    """The results, and the operands' gradients."""
    operands = [x.clone().requires_grad_() for x in operands]
    results = function(*operands)
    results = results if isinstance(results, list) else [results]
    if losses := [x.sin().sum() for x in results if x.requires_grad]:
        sum(losses).backward()
    return results, [torch.zeros_like(x) if x.grad is None else x.grad for x in operands]


def check(function, dtype=torch.float64, target="reference", **tolerances):
    torch.manual_seed(0)
    torch.compiler.reset()
    operands = torch.randn(2, 2, 4, 6, 5, dtype=dtype)
    compiled = torch.compile(function, backend="pmlang", fullgraph=True, options={"target": target})
    torch.testing.assert_close(outcome(compiled, operands), outcome(function, operands), **tolerances)


def test_every_row_has_a_case():
    listed = {name for rows in (*CASES, *IMPORTED) for name in rows.split()}
    assert listed | {"true_divide"} == translation.OPERATORS.keys()


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", CASES, ids=lambda rows: rows.split()[0])
def test_rows(rows, target, reached):
    check(CASES[rows], target=target)
    assert set(rows.split()) - reached == set()


def test_a_python_number_that_changes_is_an_input(reached):
    torch.compiler.reset()
    divide = torch.compile(lambda x, by: x * (3 / by), backend="pmlang", options={"target": "reference"})
    for by in (2.0, 4.0, 0.5):
        assert divide(torch.ones(1), by).tolist() == [3 / by]
    assert "true_divide" in reached or torch.__version__.startswith("2.9.")  # which divides in Python


@pytest.fixture
def reached(monkeypatch):
    """The names of the rows that are used."""
    reached = set()

    class Recording(dict):
        def __getitem__(self, name):
            reached.add(name)
            return super().__getitem__(name)

    monkeypatch.setattr(translation, "OPERATORS", Recording(translation.OPERATORS))
    return reached


@pytest.mark.parametrize("name", DECOMPOSED)
def test_decomposed_operators(name):
    check(DECOMPOSED[name])


def test_float16_is_computed_in_float32_and_rounded_once():
    def function(a, b):
        return [(a * 300).var(), (a * 200).add(b * 200, alpha=0.1), a.abs().flatten().cumsum(0), a == 0.1]

    check(lambda a, b: function(a.detach() / 2, b.detach()), torch.float16, rtol=2e-3, atol=0.1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand(x.shape) + torch.randn(3) + torch.rand_like(x) * torch.randn_like(x),
        lambda x: x[torch.randperm(4)] + torch.randint(2, 9, (3,)),
        lambda x: x * x.new_empty(4, 1).bernoulli_(0.5) + torch.empty(3).uniform_(2, 3),
        lambda x: x + torch.empty_like(x).normal_(1, 2),
    ],
)
def test_random_numbers_are_pytorchs(draw):
    x, found = torch.ones(4, 3), []
    torch.compiler.reset()
    for function in (draw, torch.compile(draw, backend="pmlang", options={"target": "reference"})):
        torch.manual_seed(0)
        found.append([function(x), function(x)])
    torch.testing.assert_close(*found)
