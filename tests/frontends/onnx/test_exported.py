"""Small networks of the usual kinds, as PyTorch's two exporters write them."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmlang as pm


class MiniResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.block_conv1, self.block_conv2 = (nn.Conv2d(64, 64, 3, 1, 1, bias=False) for _ in range(2))
        self.bn1, self.block_bn1, self.block_bn2 = norms = [nn.BatchNorm2d(64) for _ in range(3)]
        self.fc = nn.Linear(64, 10)
        for norm in norms:
            for vector in (norm.weight, norm.running_var):
                nn.init.uniform_(vector, 0.5, 1.5)
            for vector in (norm.bias, norm.running_mean):
                nn.init.normal_(vector, 0, 0.5)

    def forward(self, x):
        skip = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.block_bn1(self.block_conv1(skip)).relu()
        return self.fc((self.block_bn2(self.block_conv2(x)) + skip).relu().mean((2, 3)))


class WhisperStem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv1d(16, 64, 3, 1, 1), nn.Conv1d(64, 64, 3, 2, 1)
        self.fc1, self.fc2 = nn.Linear(64, 128), nn.Linear(128, 64)
        self.ln, self.final_ln = nn.LayerNorm(64), nn.LayerNorm(64)
        for vector in (*self.ln.parameters(), *self.final_ln.parameters()):
            nn.init.uniform_(vector, 0.5, 1.5)

    def forward(self, x):
        skip = F.gelu(self.conv2(F.gelu(self.conv1(x)))).transpose(1, 2)
        return self.final_ln(self.fc2(F.gelu(self.fc1(self.ln(skip)))) + skip)


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 5)
        self.token, self.places = nn.Parameter(torch.randn(1, 1, 16)), nn.Parameter(torch.randn(1, 17, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.places
        return self.head(self.layer(x)[:, 0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.bottom = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.middle, self.norm = nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8)
        self.up, self.head = nn.ConvTranspose2d(16, 4, 2, 2), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        top = self.top(x).relu()
        middle = F.silu(self.norm(self.middle(F.max_pool2d(top, 2))))
        x = self.bottom(F.avg_pool2d(middle, 2))
        x = F.interpolate(x, middle.shape[2:], mode="bilinear", align_corners=True)
        x = self.up(torch.cat([x, middle], 1))
        x = F.pad(x, [0, top.shape[3] - x.shape[3], 0, top.shape[2] - x.shape[2]])
        return F.interpolate(self.head(torch.cat([x, top], 1)), scale_factor=2, mode="bilinear").softmax(1)


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 6), nn.Linear(10, 3)
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        steps, (last, _) = self.lstm(self.words(x))
        return self.head(steps[:, -1] + torch.cat([last[-2], last[-1]], 1)).log_softmax(-1)


class DetectorHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 14, 3, 2, 1)
        self.register_buffer("anchors", torch.tensor([[2.0, 3], [4, 1]]).view(1, 2, 1, 1, 2))

    def forward(self, x):
        x = self.conv(x)
        batch, _, height, width = x.shape
        boxes = x.view(batch, 2, 7, height, width).permute(0, 1, 3, 4, 2).contiguous().sigmoid()
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        boxes[..., :2] = boxes[..., :2] * 2 - 0.5 + torch.stack((columns, rows), 2)
        boxes[..., 2:4] = (boxes[..., 2:4] * 2) ** 2 * self.anchors
        boxes = boxes.view(batch, -1, 7)
        return boxes.gather(1, boxes[..., 4].topk(5, 1).indices[..., None].expand(-1, -1, 7))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16), nn.Embedding(32, 16)
        self.norm, self.project, self.head = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 20)
        self.head.weight = self.words.weight

    def forward(self, x):
        batch, tokens = x.shape
        x = self.words(x) + self.places(torch.arange(tokens))
        parts = [
            each.view(batch, tokens, 2, 8).transpose(1, 2) for each in self.project(self.norm(x)).split(16, 2)
        ]
        mixed = F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2)
        return self.head(x + F.gelu(mixed.reshape(batch, tokens, 16), approximate="tanh"))


def export(module, x, path, opset, dynamo, axes):
    free = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (x,),
            path,
            input_names=["x"],
            output_names=["y"],
            opset_version=opset,
            dynamo=dynamo,
            **free,
        )


def check(executable, module, x):
    np.testing.assert_allclose(executable(x=x.numpy())["y"], module(x).detach().numpy(), 0, 1e-4, strict=True)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("make", "shape", "parameters"),
    [(MiniResNet, (1, 3, 64, 64), 84_170), (WhisperStem, (1, 16, 32), 32_320)],
)
def test_every_target_agrees_with_pytorch(make, shape, parameters, dynamo, tmp_path):
    torch.manual_seed(42)
    module, x = make().eval(), torch.randn(shape)
    assert sum(each.numel() for each in module.parameters()) == parameters
    export(module, x, tmp_path / "m.onnx", 18, dynamo, {})
    graph = pm.from_onnx(tmp_path / "m.onnx")
    for target in ("reference", "cpu", "gpu"):
        check(pm.compile(graph, target=target), module, x)


@pytest.mark.slow
@pytest.mark.parametrize(("opset", "dynamo"), [(14, False), (23, True)])
@pytest.mark.parametrize(
    ("make", "shapes", "axes"),
    [
        (VisionTransformer, [(2, 3, 16, 16), (1, 3, 16, 16)], {0: "batch"}),
        (UNet, [(2, 3, 16, 20), (1, 3, 13, 18)], {0: "batch", 2: "height", 3: "width"}),
        (TextClassifier, [(2, 5), (3, 5)], {0: "batch"}),
        (DetectorHead, [(2, 3, 8, 12), (1, 3, 8, 12)], {0: "batch"}),
        (Gpt, [(2, 5), (3, 9)], {0: "batch", 1: "tokens"}),
    ],
)
def test_it_runs_at_other_sizes_once_stored(make, shapes, axes, opset, dynamo, tmp_path):
    torch.manual_seed(0)
    module = make().eval()
    example, other = (torch.randint(20, shape) if len(shape) == 2 else torch.randn(shape) for shape in shapes)
    export(module, example, tmp_path / "m.onnx", opset, dynamo, axes)
    graph = pm.from_onnx(tmp_path / "m.onnx")
    check(pm.compile(graph, target="cpu"), module, example)
    pm.pb_store(graph, tmp_path)
    check(pm.compile(pm.pb_load(tmp_path / "m.srdfg"), target="cpu"), module, other)
