"""Every row of the table, with its gradients, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F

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
        *pool["adaptive_max"](x, (2, 3, 1)[-rank:], return_indices=True),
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
    assert {name for rows in CASES for name in rows.split()} | {"true_divide"} == translation.OPERATORS.keys()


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
