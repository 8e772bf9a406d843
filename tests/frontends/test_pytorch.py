import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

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


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_a_recurrent_layer_is_one_loop_for_any_length():
    torch.manual_seed(0)
    module = nn.LSTM(4, 6, batch_first=True)
    graph = pm.from_pytorch(module, torch.randn(2, 3, 4), dynamic_shapes=({0: "batch", 1: "steps"},))
    run = pm.compile(graph, target="reference")
    for x in (torch.randn(1, 1, 4), torch.randn(3, 40, 4)):
        y, states = module(x)
        for got, expected in zip(run(input=x.numpy()).values(), (y, *states), strict=True):
            np.testing.assert_allclose(got, expected.detach(), atol=1e-5)
    assert len(run.program.loops) == 1


def test_sizes_are_expressions_of_the_named_ones(tmp_path):
    def function(x):
        batch, length = x.shape
        pairs = x[:, -4:].sum() + x.repeat(1, 2).view(batch, length, 2)[:, 1::2]
        return F.pad(pairs.flatten(), (0, length % 3)) / length**0.5 + x.sort().values[-1, -1]

    graph = pm.from_pytorch(Calling(function), torch.randn(2, 6), dynamic_shapes={"x": ("rows", Dim("n"))})
    assert [name for name, node in graph.nodes.items() if isinstance(node, pm.parameter)] == ["rows", "n"]
    pm.pb_store(graph, str(tmp_path))
    run = pm.compile(pm.pb_load(str(tmp_path / "Calling.srdfg")), target="reference")
    for x in (torch.randn(1, 5), torch.randn(3, 13)):
        np.testing.assert_allclose(run(x=x.numpy())["output"], function(x), atol=1e-5)


@pytest.mark.parametrize(("least", "refused"), [(4, 3), (1, 1)])
def test_a_size_for_which_the_module_would_branch_otherwise_is_refused(least, refused):
    module = Calling(lambda x: x + 1 if x.shape[0] > least else x - 1)
    graph = pm.from_pytorch(module, torch.zeros(6), dynamic_shapes=({0: "n"},))
    run = pm.compile(graph, target="reference")
    assert run(x=np.zeros(9, "f"))["output"].tolist() == [1] * 9
    with pytest.raises(pm.ShapeError, match=f"imported for sizes where n > {least}"):
        run(x=np.zeros(refused, "f"))


def test_arguments_may_be_containers_or_one_tensor_twice():
    class Adding(nn.Module):
        def forward(self, A, pair, *, factor, **extras):
            return {"sum": A + factor * pair[0] - pair[1]["b"], "none": None, "more": [extras["c"] * 2]}

    x = torch.ones(2)
    graph = pm.from_pytorch(Adding(), (x, [x, {"b": x}]), {"factor": 3, "c": x})
    feeds = dict(zip(["A", "pair_0", "pair_1_b", "c"], np.float32([[1, 1], [2, 2], [3, 3], [4, 4]])))
    results = pm.compile(graph, target="reference")(feeds)
    assert {name: x.tolist() for name, x in results.items()} == {"output": [4, 4], "output_1": [8, 8]}


def causal_model(kind):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.5, sliding_window=8 if kind == "mistral" else None, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_masked"), [("mixtral", False), ("gpt2", True), ("mistral", True)])
def test_a_causal_model_runs_with_a_growing_cache(kind, is_masked):
    torch.manual_seed(0)
    model, ids, mask = causal_model(kind), torch.randint(50, (2, 14)), torch.ones(2, 14, dtype=torch.long)
    mask[0, 1] = not is_masked
    example = {"input_ids": ids[:, :3], "past_key_values": model(ids[:, :2]).past_key_values}
    free = {"input_ids": {1: "tokens"}, "past_key_values": {2: "past"}}
    if is_masked:
        example["attention_mask"], free["attention_mask"] = mask[:, :5], {1: "total"}
    graph = pm.from_pytorch(model, (), example, free)
    assert example["past_key_values"].get_seq_length() == 2
    run, expected = pm.compile(graph, target="cpu"), model(ids, attention_mask=mask).logits.detach()
    names = [f"past_key_values_{layer}_{part}" for layer in (0, 1) for part in ("keys", "values")]
    cache = [np.zeros((*graph[name].shape[:2], 0, 4), "f") for name in names]
    for start, end in pairwise([0, 1, 5, 6, 7, 13, 14]):
        feeds = {"input_ids": ids[:, start:end].numpy(), **dict(zip(names, cache))}
        logits, *cache = run(
            feeds | ({"attention_mask": mask[:, :end].numpy()} if is_masked else {})
        ).values()
        np.testing.assert_allclose(logits, expected[:, start:end], atol=1e-4)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this PyTorch has no grouped_mm")
def test_groups_of_rows_each_take_their_matrix():
    class Experts(nn.Module):
        def forward(self, x, weights, ends):
            return F.grouped_mm(x, weights.mT, offs=ends)

    feeds = {
        "x": torch.randn(7, 8),
        "weights": torch.randn(4, 4, 8),
        "ends": torch.tensor([0, 3, 3, 7]).int(),
    }
    got = pm.compile(pm.from_pytorch(Experts(), kwargs=feeds), target="reference")(feeds)["output"]
    np.testing.assert_allclose(got, Experts()(**feeds), atol=1e-5)


def test_a_module_in_bfloat16_keeps_its_type():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()).bfloat16()
    x = torch.randn(3, 8).bfloat16()
    graph = pm.from_pytorch(module, x)
    got = pm.compile(graph, target="cpu")(input=x)["output"]
    assert got.dtype == graph["0.weight"].init_value.dtype == "bfloat16"
    torch.testing.assert_close(torch.from_numpy(got.astype("f")).bfloat16(), module(x))


def test_what_cannot_be_exported_is_named():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(pm.UnsupportedError, match="can't export Branching"):
        pm.from_pytorch(Branching(), (torch.ones(2),))
    with pytest.raises(pm.UnsupportedError, match=r"(?s)can't import aten\.digamma.*test_pytorch\.py"):
        pm.from_pytorch(Calling(torch.digamma), torch.ones(2))
    with pytest.raises(pm.UnsupportedError, match="needs the value of the size 'n'"):
        pm.from_pytorch(Calling(sum), torch.ones(2), dynamic_shapes=({0: "n"},))
    with pytest.raises(pm.UnsupportedError, match=r"call eval\(\)"):
        pm.from_pytorch(nn.Dropout(), torch.ones(2))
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


@pytest.mark.parametrize("free", [None, {"input": {2: "rows"}}])
@pytest.mark.parametrize("scale", [(1.013, 2.13), (2.013, 1.13)])
def test_a_nearest_resize_whose_scale_keeps_or_just_doubles_a_size(scale, free):
    module, graph = nn.Upsample(scale_factor=scale), None
    for rows in (7, 60, 70, 125):
        x = torch.arange(rows * 7.0).reshape(1, 1, rows, 7)
        if graph is None or not free:
            graph = pm.from_pytorch(module, x, dynamic_shapes=free)
        np.testing.assert_array_equal(graph("output", input=x.numpy()), module(x))
