import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmlang as pm


class TwoResults(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 7, 2, 3, bias=False), nn.Conv2d(8, 8, 3, 1, 1, bias=False)
        self.bn1, self.bn2, self.fc = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.Linear(8, 8)
        for norm in (self.bn1, self.bn2):
            for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(vector, 0.5, 1.5)

    def forward(self, image, offset):
        skip = F.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        features = (self.bn2(self.conv2(skip)) + skip).relu().mean((2, 3))
        return offset - self.fc(features), features


@pytest.mark.parametrize("training", [False, True])
def test_names_values_and_running_statistics_follow_the_module(training):
    torch.manual_seed(0)
    module, image, offset = TwoResults().train(training), torch.randn(2, 3, 16, 16), torch.randn(2, 8)
    graph = pm.from_pytorch(module, (image, offset))
    assert graph["offset"].op_name == "input"
    executable = pm.compile(graph, target="reference")
    for _ in range(2):
        results = executable(image=image.numpy(), offset=offset.numpy())
        for name, expected in zip(["output", "output_1"], module(image, offset)):
            np.testing.assert_allclose(results[name], expected.detach(), atol=1e-5)
    for name, expected in module.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            np.testing.assert_allclose(executable.state[name], expected, atol=1e-5)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        for name, first in [
            ("average", torch.ones(4)),
            ("before", torch.zeros(4)),
            ("calls", torch.tensor(0)),
        ]:
            self.register_buffer(name, first)

    def forward(self, given):
        x = given + self.before
        self.before.copy_(self.average)
        self.average.mul_(0.5).add_(x.mean(0))
        self.calls += 1
        y = self.norm(self.norm(x) * 2 + 1) + self.norm.running_mean + self.before * self.calls
        return y, y, given, self.norm.weight


@pytest.mark.slow
def test_buffers_change_as_in_the_module_and_any_value_may_be_a_result():
    torch.manual_seed(0)
    module = Remembering()
    theirs = copy.deepcopy(module)
    executable = pm.compile(pm.from_pytorch(module, torch.randn(3, 4)), target="cpu")
    assert module.calls == 0 and not module._forward_hooks
    for x in torch.randn(3, 3, 4):
        for got, expected in zip(executable(given=x.numpy()).values(), theirs(x), strict=True):
            np.testing.assert_allclose(got, expected.detach(), atol=1e-5)
    for name in ("average", "before", "calls", "norm.running_mean", "norm.running_var"):
        np.testing.assert_allclose(executable.state[name], theirs.get_buffer(name), atol=1e-5)


@pytest.mark.slow
def test_a_transformer_layer_with_dynamic_sizes():
    torch.manual_seed(0)
    module = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True).eval()
    graph = pm.from_pytorch(module, torch.randn(2, 5, 32), dynamic_shapes=({0: "batch", 1: "tokens"},))
    for shape in [(2, 5, 32), (1, 9, 32)]:
        x = torch.randn(shape)
        np.testing.assert_allclose(graph("output", src=x.numpy()), module(x).detach(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(4, 6, 2, bidirectional=True), (5, 2, 4)),
        (lambda: nn.GRU(4, 6, batch_first=True), (2, 5, 4)),
        (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), (1, 2, 6, 4)),
        (
            lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.PixelShuffle(2), nn.Hardswish()),
            (1, 4, 3, 3),
        ),
        (lambda: nn.BatchNorm1d(4, track_running_stats=False), (6, 4)),
        (
            lambda: nn.Sequential(
                nn.ReflectionPad2d(2), nn.InstanceNorm2d(2), nn.PReLU(2), nn.AdaptiveAvgPool2d(2)
            ),
            (1, 2, 4, 4),
        ),
    ],
)
def test_common_modules(make, shape):
    torch.manual_seed(0)
    module, x = make(), torch.randn(shape)
    expected = module(x)
    expected = expected[0] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(
        pm.from_pytorch(module, x)("output", input=x.numpy()), expected.detach(), atol=1e-5
    )


@pytest.mark.slow
def test_attention_with_a_learned_position_bias():
    import transformers

    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2)
    module, ids = transformers.T5EncoderModel(config).eval(), torch.randint(50, (2, 6))
    got = pm.from_pytorch(module, ids)("output", input_ids=ids.numpy())
    np.testing.assert_allclose(got, module(ids)[0].detach(), atol=1e-5)


@pytest.mark.skipif(torch.__version__.startswith("2.9."), reason="its exporter refuses a mask after a slice")
def test_a_number_may_be_assigned_through_a_mask():
    class Masking(nn.Module):
        def forward(self, x):
            y = x * 2
            y[y > 1] = 0.5
            y[:, x[0, :, 0] > 0] = -1
            y[torch.tensor([1]), 2] = x[0, 0]
            return y

    torch.manual_seed(0)
    x = torch.randn(2, 5, 3)
    np.testing.assert_array_equal(pm.from_pytorch(Masking(), x)("output", x=x.numpy()), Masking()(x))


def test_what_cannot_be_exported_is_named():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(pm.UnsupportedError, match="can't export Branching"):
        pm.from_pytorch(Branching(), (torch.ones(2),))
    with pytest.raises(pm.UnsupportedError, match=r"torch\.nn\.Module"):
        pm.from_pytorch(abs, (torch.ones(2),))


def assert_trains_alike(module):
    x, labels = torch.randn(6, 3), torch.randint(4, (6,))
    step = pm.create_training_graph(pm.from_pytorch(module, x), "cross_entropy", "sgd", lr=0.1)
    executable, optimiser = pm.compile(step, target="cpu"), torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):
        executable(input=x.numpy(), target=labels.int().numpy())
        optimiser.zero_grad()
        F.cross_entropy(module(x), labels).backward()
        optimiser.step()
    for name, expected in module.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            np.testing.assert_allclose(executable.state[name], expected, atol=1e-5)


@pytest.mark.slow
def test_a_step_of_training_moves_weights_and_running_statistics_as_in_pytorch():
    torch.manual_seed(0)
    assert_trains_alike(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))


class PartlyFrozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 4)
        self.temperature = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("offset", torch.randn(3))

    def forward(self, input):
        return self.head(self.frozen(input + self.offset)) * torch.tensor([1.0, 2, 3, 4]) / self.temperature


def test_only_what_pytorch_would_train_is_trained():
    torch.manual_seed(0)
    assert_trains_alike(PartlyFrozen())
