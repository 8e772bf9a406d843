"""The operators of `pm.sparse`, with the same signatures, computed on dense PyTorch grids in float64."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

BATCHES = 3


@dataclass
class Cloud:
    coords: np.ndarray
    features: torch.Tensor
    made_from: "Cloud | None" = None

    def with_features(self, features):
        return replace(self, features=features)


def tensor(coords, features, stride=1):
    return Cloud(np.asarray(coords, np.int64), features)


def _triple(value):
    return np.broadcast_to(value, 3).astype(int)


def _bounds(*clouds):
    places = np.concatenate([np.zeros((1, 3), int), *(each.coords[:, 1:] for each in clouds)])
    return places.min(0), places.max(0)


def _places(coords, low, size):
    places = coords[:, 1:] - low
    inside = ((places >= 0) & (places < size)).all(1)
    return torch.tensor(inside), tuple(torch.tensor(each) for each in (coords[inside, 0], *places[inside].T))


def _grid(x, low, high, features=None, fill=0.0):
    features = x.features if features is None else features
    inside, at = _places(x.coords, low, high - low + 1)
    grid = torch.full((BATCHES, *(high - low + 1), features.shape[1]), fill, dtype=torch.float64)
    return grid.index_put(at, features[inside]).permute(0, 4, 1, 2, 3)


def _ones(x, channels=1):
    return torch.ones(len(x.coords), channels, dtype=torch.float64)


def _read(grid, low, coords):
    inside, at = _places(coords, low, grid.shape[2:])
    values = torch.zeros(len(coords), grid.shape[1], dtype=torch.float64)
    return values.index_put((inside,), grid.permute(0, 2, 3, 4, 1)[at])


def _nonzero(mask, low):
    return np.argwhere(mask[:, 0].numpy() > 0) + np.append(0, low)


class _Forward:
    def __init__(self, x, target, size, stride, padding, dilation):
        self.x, self.size = x, tuple(_triple(size).tolist())
        s, p, d = map(_triple, (stride, padding, dilation))
        self.settings = {"stride": s.tolist(), "dilation": d.tolist()}
        self.low, high = _bounds(target) if target else (np.zeros(3, int), (_bounds(x)[1] + p) // s)
        self.box = self.low * s - p, high * s - p + d * (_triple(size) - 1)
        self.keeps = self.size == (1, 1, 1) and (s == 1).all() and (d == 1).all() and not p.any()
        self.result = target or Cloud(_nonzero(self.dense(_ones(x), self.ones()), self.low), None, x)

    def ones(self, channels=1):
        return torch.eye(channels, dtype=torch.float64)[:, None, None, None].expand(-1, *self.size, -1)

    def dense(self, features, weight):
        return F.conv3d(_grid(self.x, *self.box, features), weight.permute(0, 4, 1, 2, 3), **self.settings)

    def at_sites(self, features, weight):
        return _read(self.dense(features, weight), self.low, self.result.coords)

    def convolved(self, weight, bias, normalized, eps):
        values = self.at_sites(self.x.features, weight)
        if normalized and self.size != (1, 1, 1):
            values = values / torch.sqrt(self.at_sites(_ones(self.x, weight.shape[4]), weight**2) + eps)
        return self.result.with_features(values if bias is None else values + bias)

    def averaged(self, shares=None):
        shares = torch.ones(self.size) if shares is None else shares
        total, count = (
            self.at_sites(each, self.ones(each.shape[1]) * shares[None, ..., None])
            for each in (self.x.features, _ones(self.x))
        )
        return self.result.with_features(total / torch.where(count > 0, count, 1))


class _Transposed(_Forward):
    def __init__(self, x, target, size, stride, padding, dilation):
        self.x, self.size, self.box = x, tuple(_triple(size).tolist()), _bounds(x)
        self.settings = {"stride": _triple(stride).tolist(), "dilation": _triple(dilation).tolist()}
        self.low = self.box[0] * _triple(stride) - _triple(padding)
        self.result = target or Cloud(_nonzero(self.dense(_ones(x), self.ones()), self.low), None)

    def dense(self, features, weight):
        grid = _grid(self.x, *self.box, features)
        return F.conv_transpose3d(grid, weight.permute(4, 0, 1, 2, 3), **self.settings)


def _forward(x, target, *geometry):
    relation = _Forward(x, target, *geometry)
    return _Forward(x, x, *geometry) if relation.keeps and not target else relation


def conv3d(x, weight, bias=None, *, stride=1, padding=0, dilation=1, target=None, normalized=False, eps=1e-8):
    return _forward(x, target, weight.shape[1:4], stride, padding, dilation).convolved(
        weight, bias, normalized, eps
    )


def subm_conv3d(x, weight, bias=None, *, dilation=1, **settings):
    padding = _triple(dilation) * (_triple(weight.shape[1:4]) // 2)
    return conv3d(x, weight, bias, padding=padding, dilation=dilation, target=x, **settings)


def conv_transpose3d(
    x, weight, bias=None, *, stride=1, padding=0, dilation=1, target=None, normalized=False, eps=1e-8
):
    relation = _Transposed(x, target or x.made_from or x, weight.shape[1:4], stride, padding, dilation)
    return relation.convolved(weight, bias, normalized, eps)


def generative_conv_transpose3d(x, weight, bias=None, *, stride=1, normalized=False, eps=1e-8):
    return _Transposed(x, None, weight.shape[1:4], stride, 0, 1).convolved(weight, bias, normalized, eps)


def pool3d(x, mode, *, kernel_size, stride, padding, dilation):
    relation = _forward(x, None, kernel_size, stride, padding, dilation)
    if mode == "avg":
        return relation.averaged()
    if mode == "sum":
        return relation.convolved(relation.ones(x.features.shape[1]), None, False, 0)
    peaks = F.max_pool3d(_grid(x, *relation.box, fill=-np.inf), relation.size, **relation.settings)
    return relation.result.with_features(_read(peaks, relation.low, relation.result.coords))


def pool_transpose3d(x, target=None, *, kernel_size, stride, padding, dilation):
    return _Transposed(x, target, kernel_size, stride, padding, dilation).averaged()


def trilinear_upsample3d(x, target=None, *, stride):
    s = _triple(stride)
    ramps = [1 - (torch.arange(2 * each - 1, dtype=torch.float64) - (each - 1)).abs() / each for each in s]
    return _Transposed(x, target, 2 * s - 1, s, s - 1, 1).averaged(torch.einsum("x,y,z->xyz", *ramps))


def global_pool(x, mode, batch_size=None):
    grid, mask = (_grid(x, *_bounds(x), each) for each in (x.features, _ones(x)))
    if mode == "max":
        pooled = torch.where(mask > 0, grid, -np.inf).amax((2, 3, 4))
    else:
        pooled = grid.sum((2, 3, 4)) / (mask.sum((2, 3, 4)).clamp(min=1) if mode == "avg" else 1)
    return pooled[: batch_size or x.coords[:, 0].max(initial=-1) + 1]


def _join(a, b, join, combine, fills=(0.0, 0.0)):
    low, high = _bounds(a, b)
    left, right = (_grid(each, low, high, _ones(each)) for each in (a, b))
    coords = _nonzero({"inner": left * right, "outer": left + right, "left": left, "right": right}[join], low)
    sides = [_read(_grid(each, low, high, fill=fill), low, coords) for each, fill in zip((a, b), fills)]
    return Cloud(coords, combine(*sides))


def binary(a, b, op, join, lhs_fill=0.0, rhs_fill=0.0):
    return _join(a, b, join, getattr(torch, op), (lhs_fill, rhs_fill))


def cat(a, b, join="inner"):
    return _join(a, b, join, lambda left, right: torch.cat([left, right], 1))


def reindex(x, target, fill=0.0):
    return _join(x, target, "right", lambda left, _: left, (fill, 0.0))


def _positions(points, voxel_size, origin):
    return (np.float32(points) - np.float32(origin)) / np.float32(voxel_size)


def voxelize(points, features, batch_indices, *, voxel_size, origin, reduction):
    cells = np.column_stack([batch_indices, np.floor(_positions(points, voxel_size, origin))]).astype(int)
    coords = np.unique(cells, axis=0)
    members = torch.tensor((coords[:, None] == cells).all(2), dtype=torch.float64)
    return Cloud(coords, members @ features / (members.sum(1, keepdim=True) if reduction == "mean" else 1))


def devoxelize(points, voxels, batch_indices, *, voxel_size, origin, interpolation):
    positions, (low, high) = _positions(points, voxel_size, origin), _bounds(voxels)
    grid = _grid(voxels, low, high + 1)
    if interpolation == "nearest":
        return _read(grid, low, np.column_stack([batch_indices, np.floor(positions + 0.5)]).astype(int))
    scaled = torch.tensor(((positions - low) / (high + 1 - low) * 2 - 1)[:, ::-1].copy())
    sampled = F.grid_sample(grid, scaled.expand(BATCHES, 1, 1, -1, -1), align_corners=True)
    return sampled[torch.tensor(batch_indices).long(), :, 0, 0, torch.arange(len(points))]


def _on_features(function):
    def apply(x, *args, **kwargs):
        if isinstance(x, Cloud):
            return x.with_features(function(x.features, *args, **kwargs))
        return function(x, *args, **kwargs)

    return apply


@_on_features
def activation(x, kind, approximate="none", alpha=0.01, beta=1.0, threshold=20.0):
    if kind == "gelu" and approximate == "fast":
        return x * torch.sigmoid(1.702 * x)
    settings = {"gelu": {"approximate": approximate.replace("precise", "none")}}
    settings |= {"leaky_relu": {"negative_slope": alpha}, "softplus": {"beta": beta, "threshold": threshold}}
    return (getattr(F, kind, None) or getattr(torch, kind))(x, **settings.get(kind, {}))


linear = _on_features(F.linear)
softmax = _on_features(lambda x: F.softmax(x, -1))
layer_norm = _on_features(lambda x, scale, bias: F.layer_norm(x, x.shape[1:], scale, bias, 1e-5))
rms_norm = _on_features(lambda x, scale: F.rms_norm(x, x.shape[1:], scale, 1e-6))
batch_norm = _on_features(
    lambda x, scale, bias, mean, var: (x - mean) / torch.sqrt(var + 1e-5) * scale + bias
)


def pack(weight, bits, group_size=32, scale_dtype="float16"):
    """What a weight decodes to, group by group."""
    decoded, top = np.empty(weight.shape), 2**bits - 1
    for vector, start in itertools.product(
        np.ndindex(weight.shape[:-1]), range(0, weight.shape[-1], group_size)
    ):
        values = weight[vector][start : start + group_size]
        group = np.append(values, np.zeros(group_size - len(values), np.float32))
        offset, scale = group.max(), (group.min() - group.max()) / np.float32(top)
        codes = np.round((values - offset) / scale).clip(0, top) if scale else 0 * values
        scale, offset = (np.float32(each.astype(scale_dtype)) for each in (scale, offset))
        decoded[vector][start : start + group_size] = codes * scale + offset
    return torch.tensor(decoded)
