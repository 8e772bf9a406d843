import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmlang as pm
from pmlang.api import torch_backend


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


PADDING, LATER = torch.tensor([[0, 0, 0, 1, 1], [0] * 5]).bool(), torch.ones(5, 5).triu(1).bool()


@pytest.mark.parametrize(
    ("norm_first", "activation", "masks"),
    [(False, "relu", ()), (True, "gelu", (LATER, PADDING)), (False, "gelu", (None, PADDING))],
)
def test_the_fused_transformer_layer_of_inference(norm_first, activation, masks):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.1, activation, batch_first=True, norm_first=norm_first)
    for each in layer.parameters():
        nn.init.normal_(each, 0, 0.5)
    with torch.no_grad():
        x = torch.randn(2, 5, 8)
        torch.testing.assert_close(compiled(layer.eval())(x, *masks), layer(x, *masks))


def views(a, b):
    first, second = a + b, a.flatten(1) * b.flatten(1)
    return first.view(2, 4, 3, 2, 5) + second.view(2, 4, 3, 2, 5)


def test_views_of_sums():
    assert_trains_alike(views, wavy, *torch.randn(2, 2, 4, 6, 5))


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_the_strides_and_share_the_memory_that_they_would_in_pytorch(dynamic):
    def function(x):
        y = x.t() * 2
        return y, y.t().view(-1), y[1], *y.split(2), x.diagonal()

    x = torch.randn(4, 6, requires_grad=True)
    got = torch.compile(function, backend="pmlang", dynamic=dynamic, options={"target": "cpu"})(x)
    torch.testing.assert_close(got, function(x), check_stride=True)
    assert got[0].data_ptr() == got[1].data_ptr() and got[-1].data_ptr() == x.data_ptr()


def test_channels_last_images():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Flatten())
    x = torch.randn(2, 3, 8, 6).to(memory_format=torch.channels_last)
    assert_trains_alike(model.to(memory_format=torch.channels_last), wavy, x, target="cpu")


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


@pytest.mark.slow
def test_changing_sizes_compile_once_for_each_direction(monkeypatch):
    executables = []

    def recording(*args, **named):
        executables.append(pm.compile(*args, **named))
        return executables[-1]

    monkeypatch.setattr(torch_backend, "compile", recording)
    model = nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Softmax(1))
    run = torch.compile(model, backend="pmlang", dynamic=True, options={"target": "cpu"})
    for shape in [(3, 5, 6), (2, 9, 6), (7, 2, 6), (20, 31, 6)]:
        x = torch.randn(shape, requires_grad=True)
        got, expected = (torch.autograd.grad(wavy(f(x) * 9), [x, *model.parameters()]) for f in (run, model))
        torch.testing.assert_close(got, expected)
    assert [executable.compilations for executable in executables] == [1, 1]


def test_a_model_in_bfloat16():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()).bfloat16()
    assert_trains_alike(model, wavy, torch.randn(3, 8).bfloat16(), target="cpu", tolerance=2**-6)


def test_as_strided_reaches_around_an_input_that_is_a_slice():
    def function(x):
        return x.as_strided((3, 2), (1, 5)) * 2

    whole = torch.randn(6, 5)
    for x in (whole[1:4, 1:3], whole[2:5, 2:4]):
        torch.testing.assert_close(compiled(function)(x), function(x))


def test_what_cannot_be_compiled_is_named():
    with pytest.raises(Exception, match=r"pmlang can't compile aten\.digamma"):
        compiled(torch.digamma)(torch.rand(3))


@pytest.mark.parametrize(
    ("x", "number"),
    [
        (torch.tensor([0, 44, 255], dtype=torch.uint8), -1),
        (torch.tensor([-128, 44, 127], dtype=torch.int8), 300),
        (torch.tensor([0.1, 7, 2048], dtype=torch.float16), 0.1),
    ],
)
def test_a_python_number_takes_a_tensor_s_type_as_in_eager_mode(x, number):
    def mixed(x):
        return x == number, x > number, number - x, x % number, x * number, (x - torch.inf).float() ** 0.5

    torch.testing.assert_close(compiled(mixed)(x), mixed(x), rtol=0, atol=0, equal_nan=True)


def test_pytorch_s_modes_are_taken_and_others_named():
    assert torch.compile(torch.neg, backend="pmlang", mode="reduce-overhead")(torch.ones(1)) == -1
    with pytest.raises(Exception, match="has no mode named 'quick'"):
        torch.compile(lambda x: x + 1, backend="pmlang", mode="quick")(torch.ones(1))


def test_numbers_that_a_type_cannot_hold_act_as_in_eager_mode():
    def mixed(x, halves, flags):
        return x**16777217, 1e5 // halves, 2049 // halves, torch.add(flags, flags.flip(0), alpha=-1)

    given = torch.tensor([-1.0, 1]), torch.tensor([3.0, 7]).half(), torch.tensor([True, False, True, True])
    torch.testing.assert_close(compiled(mixed)(*given), mixed(*given), rtol=0, atol=0, equal_nan=True)
