import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmlang as pm


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(model, target="reference"):
    return torch.compile(model, backend="pmlang", fullgraph=True, options={"target": target})


def assert_trains_alike(model, loss, *inputs, target="reference", tolerance=1e-5):
    """Outputs, the loss, every gradient and every buffer, against eager PyTorch."""
    twin, found = copy.deepcopy(model), []
    for owner, run in ((model, model), (twin, compiled(twin, target))):
        given = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
        output = run(*given)
        (value := loss(output)).backward()
        is_module = isinstance(owner, nn.Module)
        leaves = [*given, *(owner.parameters() if is_module else ())]
        found.append(
            [output, value, *(each.grad for each in leaves), *(owner.buffers() if is_module else ())]
        )
    torch.testing.assert_close(found[1], found[0], rtol=tolerance, atol=tolerance)


def every_label_one(logs):
    return F.nll_loss(logs, torch.ones(len(logs), dtype=torch.long))


def wavy(output):
    return output.sin().mean()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


TARGETS = ["cpu", pytest.param("gpu", marks=pytest.mark.slow)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_perceptron(target):
    layers = [
        nn.Linear(784, 50),
        nn.ReLU(),
        nn.Linear(50, 50),
        nn.ReLU(),
        nn.Linear(50, 10),
        nn.LogSoftmax(1),
    ]
    assert_trains_alike(
        nn.Sequential(nn.Flatten(), *layers), every_label_one, torch.randn(64, 1, 28, 28), target=target
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_convolutional_classifier(target):
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(576, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 8), nn.LogSoftmax(1)),
    )
    assert_trains_alike(model, every_label_one, torch.randn(8, 1, 30, 30), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_residual_block_in_training_mode(target):
    convolutions = nn.Conv2d(16, 8, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 16, 1)
    model = Residual(
        *(layer for c in convolutions for layer in (nn.BatchNorm2d(c.in_channels), nn.ReLU(), c))
    )
    assert_trains_alike(model, wavy, torch.randn(2, 16, 12, 12), target=target)


def test_a_batch_norm_of_constant_channels_gives_exactly_its_bias():
    x = torch.rand(1, 8, 1, 1).expand(1, 8, 128, 128).contiguous()
    assert not compiled(nn.BatchNorm2d(8), "cpu")(x).any()


def test_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, activation="gelu", batch_first=True)
    assert_trains_alike(nn.Sequential(nn.Embedding(9, 16), layer), wavy, torch.randint(9, (2, 5)))


def views(a, b):
    first, second = a + b, a.flatten(1) * b.flatten(1)
    return first.view(2, 4, 3, 2, 5) + second.view(2, 4, 3, 2, 5)


def in_place(a, b):
    c = a * 2
    c[:, 1::2, -1] += b[:, :2, 0]
    c[c > 1] = 0.5
    return c.transpose(1, 3)


PICKS = torch.tensor([[3, 0], [-1, 3]])
FUNCTIONS = [
    views,
    in_place,
    lambda a, b: a * b.detach() / (b.abs() + 1) ** 1.5 - torch.arange(5) + a.amax((0, -1), keepdim=True),
    lambda a, b: torch.cat([a.flip(2), *b.split([1, 3], 1)], 1).cumsum(1).var(2) + a.max(1).values.mean(),
    lambda a, b: (
        F.avg_pool2d(F.pad(a, (1, 2, 0, 1), value=2), 3, 2, 1) + F.adaptive_avg_pool2d(b, (2, 1)).sum()
    ),
    lambda a, b: F.conv_transpose2d(F.group_norm(a, 2), b[0, :, None, :3, :3], None, 2, 1, 1),
    lambda a, b: a[:, PICKS, :, PICKS].sum(-1) + F.interpolate(F.silu(b), scale_factor=2)[0, 0, :2, :2],
    lambda a, b: F.cross_entropy(a, b.argmax(1)) + F.scaled_dot_product_attention(a, b, b, is_causal=True),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_operators(function):
    assert_trains_alike(function, wavy, *torch.randn(2, 2, 4, 6, 5, dtype=torch.float64), tolerance=1e-9)


def test_sizes_may_change_and_dropout_follows_the_seed():
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 300), nn.Dropout(0.25))
    run = compiled(model)
    for batch in (2, 3, 5):
        x = torch.randn(batch, 2, 3)
        torch.manual_seed(batch)
        y = run(x)
        y.sum().backward()
        assert 0.15 < (y == 0).float().mean() < 0.35
        torch.testing.assert_close(y, model[:2](x) / 0.75 * (y != 0))
        torch.manual_seed(batch)
        assert torch.equal(run(x), y)


def test_what_cannot_be_compiled_is_named():
    with pytest.raises(Exception, match=r"pmlang can't compile aten\.digamma"):
        compiled(torch.digamma)(torch.rand(3))


@pytest.mark.parametrize("target", TARGETS)
def test_a_formula_as_a_layer(target):
    with pm.Node(name="distances") as graph:
        n, m, d = (pm.parameter(name) for name in "nmd")
        x, centres, width = (
            pm.input("x", (n, d)),
            pm.state("centres", shape=(m, d)),
            pm.parameter("width", 2.0),
        )
        i, j, k = pm.indices(n, m, d)
        distance = pm.sum([k], pm.square(x[i, k] - centres[j, k]))
        pm.output("similarity")[i, j] = pm.exp(-distance / width)
        pm.output("nearest")[i] = pm.argmin(j, distance)
    layer = pm.to_pytorch(graph, target=target)
    x, centres = (torch.randn(rows, 3, dtype=torch.float64, requires_grad=True) for rows in (4, 2))
    similarity, nearest = layer(x, centres, width=3.0)
    torch.testing.assert_close(similarity, torch.exp(-(torch.cdist(x, centres) ** 2) / 3))
    assert torch.equal(nearest, similarity.argmax(1))
    assert torch.autograd.gradcheck(lambda a, b: layer(a, b)[0], (x, centres))
    assert torch.autograd.gradcheck(lambda b: layer(np.ones((5, 3)), centres=b)[0], (centres,))
    with torch.no_grad():
        x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        similarity.sum().backward()
