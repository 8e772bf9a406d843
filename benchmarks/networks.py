"""Well-known networks as PyTorch modules with random weights, and as the ONNX files that PyTorch exports.

`load(name, batch)` gives a module and its input, and `export` writes the file, whose input is "x".
"""

import warnings

import torch
from torch import nn

from pmlang.models.images import MOBILENET_BLOCKS


def _convolution(inputs, outputs, window, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class _Residual(nn.Module):
    def __init__(self, body, shortcut, activation):
        super().__init__()
        self.body, self.shortcut, self.activation = body, shortcut, activation

    def forward(self, x):
        return self.activation(self.body(x) + self.shortcut(x))


def _classifier(width):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


def _resnet(depths, expansion):
    layers, inputs = [_convolution(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            outputs = width * expansion
            if expansion == 1:
                body = [
                    _convolution(inputs, width, 3, stride),
                    _convolution(width, width, 3, activation=nn.Identity),
                ]
            else:
                body = [_convolution(inputs, width, 1), _convolution(width, width, 3, stride)]
                body.append(_convolution(width, outputs, 1, activation=nn.Identity))
            is_same = stride == 1 and inputs == outputs
            shortcut = (
                nn.Identity() if is_same else _convolution(inputs, outputs, 1, stride, activation=nn.Identity)
            )
            layers.append(_Residual(nn.Sequential(*body), shortcut, nn.ReLU()))
            inputs = outputs
    return nn.Sequential(*layers, *_classifier(inputs))


def _mobilenet_v2():
    layers, inputs = [_convolution(3, 32, 3, 2, activation=nn.ReLU6)], 32
    for expansion, outputs, stride in MOBILENET_BLOCKS:
        width = inputs * expansion
        body = nn.Sequential(
            *[_convolution(inputs, width, 1, activation=nn.ReLU6)] * (expansion > 1),
            _convolution(width, width, 3, stride, width, nn.ReLU6),
            _convolution(width, outputs, 1, activation=nn.Identity),
        )
        is_same = stride == 1 and inputs == outputs
        layers.append(_Residual(body, nn.Identity(), nn.Identity()) if is_same else body)
        inputs = outputs
    return nn.Sequential(*layers, _convolution(inputs, 1280, 1, activation=nn.ReLU6), *_classifier(1280))


class _Encoder(nn.Module):
    """A transformer layer, with its norms before each half or after."""

    def __init__(self, width, heads, norm_first):
        super().__init__()
        self.heads, self.norm_first = heads, norm_first
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def attend(self, x):
        q, k, v = (
            layer(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x):
        for half, norm in zip((self.attend, self.feed), self.norms):
            x = x + half(norm(x)) if self.norm_first else norm(x + half(x))
        return x


class _Positions(nn.Module):
    def __init__(self, length, width, transposes):
        super().__init__()
        self.table, self.transposes = nn.Parameter(torch.randn(length, width) * 0.1), transposes

    def forward(self, x):
        return (x.transpose(1, 2) if self.transposes else x) + self.table


def _whisper_encoder():
    stem = [nn.Conv1d(80, 384, 3, 1, 1), nn.GELU(), nn.Conv1d(384, 384, 3, 2, 1), nn.GELU()]
    layers = [_Encoder(384, 6, norm_first=True) for _ in range(4)]
    return nn.Sequential(*stem, _Positions(1500, 384, True), *layers, nn.LayerNorm(384))


def _minilm():
    embedding = [nn.Embedding(30522, 384), _Positions(128, 384, False), nn.LayerNorm(384)]
    return nn.Sequential(*embedding, *(_Encoder(384, 12, norm_first=False) for _ in range(6)))


NETWORKS = {  # how to make it, and the shape of one sample
    "mlp": (lambda: nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)), (784,)),
    "resnet18": (lambda: _resnet([2, 2, 2, 2], 1), (3, 224, 224)),
    "resnet50": (lambda: _resnet([3, 4, 6, 3], 4), (3, 224, 224)),
    "mobilenet_v2": (_mobilenet_v2, (3, 224, 224)),
    "whisper_tiny_encoder": (_whisper_encoder, (80, 3000)),
    "minilm": (_minilm, (128,)),
}


def load(name, batch=1):
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    module = make().eval().requires_grad_(False)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):  # so that the input still matters at the last layer
            nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, nn.BatchNorm2d):
            for values, low in [
                (layer.weight, 0.5),
                (layer.running_var, 1),
                (layer.bias, -0.2),
                (layer.running_mean, -0.2),
            ]:
                values.uniform_(low, low + 0.4)
    return module, torch.randint(30522, (batch, *shape)) if name == "minilm" else torch.randn(batch, *shape)


def export(module, x, path):
    with warnings.catch_warnings(action="ignore"):  # the older exporter is many times quicker
        torch.onnx.export(
            module, (x,), path, input_names=["x"], output_names=["y"], opset_version=17, dynamo=False
        )
    return path
