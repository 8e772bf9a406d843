"""Networks for images: classifiers, whose weights are named as in torchvision, and Mask R-CNN."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import ShapeError
from pmlang.ir.dtypes import FLOAT32, Array
from pmlang.lang import Node, Template
from pmlang.models.network import Network, WeightsFile, network
from pmlang.ops.defining import result_indices


def lenet(
    batch: int = 1, size: int = 32, classes: int = 10, seed: int = 0, weights: WeightsFile = None
) -> Node:
    """LeNet-5, for grey images of at least 32 by 32."""
    with network("lenet", (batch, 1, size, size), seed, weights) as (net, x):
        for number, filters in enumerate((6, 16, 120), 1):
            x = net.layer(ops.elem_tanh, f"tanh{number}", net.conv(f"conv{number}", x, filters, 5, pad=0))
            if number < 3:
                x = net.layer(ops.avg_pool, f"pool{number}", x, kernel_size=(2, 2), stride=(2, 2))
        x = net.linear("fc1", net.layer(ops.coarse_flatten, "flatten", x), 84)
        net.linear("fc2", net.layer(ops.elem_tanh, "tanh4", x), classes, is_output=True)
    return net.graph


def _residual_block(net: Network, name: str, x: Node, width: int, stride: int, bottleneck: bool) -> Node:
    layers = (
        [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        if bottleneck
        else [(width, 3, stride), (width, 3, 1)]
    )
    y = x
    for number, layer in enumerate(layers, 1):
        is_last = number == len(layers)  # a small last gain keeps seeded activations from growing with depth
        y = net.conv(
            f"{name}.conv{number}", y, *layer, norm=f"{name}.bn{number}", gain=0.25 if is_last else 1
        )
        y = y if is_last else net.layer(ops.relu, f"{name}.relu{number}", y)
    if stride > 1 or x.dims[1] != y.dims[1]:
        x = net.conv(f"{name}.downsample.0", x, y.dims[1], 1, stride, norm=f"{name}.downsample.1", gain=0.8)
    return net.layer(ops.relu, f"{name}.relu", net.layer(ops.elem_add, f"{name}.add", y, x))


def _resnet_stages(net: Network, x: Node, depths: Sequence[int], bottleneck: bool) -> list[Node]:
    """A ResNet without its classifier: the result of each stage."""
    x = net.layer(ops.relu, "relu", net.conv("conv1", x, 64, 7, 2, norm="bn1", gain=0.5))
    x = net.layer(ops.max_pool, "maxpool", x, kernel_size=(3, 3), stride=(2, 2), pad=(1, 1, 1, 1))
    results = []
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            x = _residual_block(net, f"layer{stage + 1}.{block}", x, 64 << stage, stride, bottleneck)
        results.append(x)
    return results


def _classifier(head: str) -> Callable[[Callable[[Network, Node], Node]], Callable[..., Node]]:
    """Makes a model of a function from colour images to features, which the linear layer `head` scores."""

    def with_settings(features: Callable[[Network, Node], Node]) -> Callable[..., Node]:
        def model(
            batch: int = 1,
            size: int = 224,
            classes: int = 1000,
            seed: int = 0,
            weights: WeightsFile = None,
            fold_batch_norm: bool = True,
        ) -> Node:
            with network(model.__name__, (batch, 3, size, size), seed, weights, fold_batch_norm) as (net, x):
                pooled = net.layer(ops.global_avg_pool, "avgpool", features(net, x))
                net.linear(head, net.layer(ops.coarse_flatten, "flatten", pooled), classes, is_output=True)
            return net.graph

        model.__name__ = model.__qualname__ = features.__name__
        model.__doc__ = features.__doc__
        return model

    return with_settings


@_classifier("fc")
def resnet18(net: Network, x: Node) -> Node:
    """ResNet-18. Each batch norm is folded into its convolution, unless `fold_batch_norm` is false."""
    return _resnet_stages(net, x, (2, 2, 2, 2), bottleneck=False)[-1]


@_classifier("fc")
def resnet50(net: Network, x: Node) -> Node:
    """ResNet-50, with each stride on a 3 by 3 convolution."""
    return _resnet_stages(net, x, (3, 4, 6, 3), bottleneck=True)[-1]


def _clipped_conv(net: Network, name: str, x: Node, filters: int, width: int, **settings: Any) -> Node:
    y = net.conv(f"{name}.0", x, filters, width, norm=f"{name}.1", **settings)
    return net.layer(ops.elem_clip, f"{name}.2", y, minval=0.0, maxval=6.0)


def _inverted_block(net: Network, name: str, x: Node, expansion: int, filters: int, stride: int) -> Node:
    hidden, parts = x.dims[1] * expansion, (f"{name}.conv.{number}" for number in itertools.count())
    y = _clipped_conv(net, next(parts), x, hidden, 1) if expansion > 1 else x
    y = _clipped_conv(net, next(parts), y, hidden, 3, stride=stride, depthwise=True)
    is_residual = stride == 1 and filters == x.dims[1]
    y = net.conv(next(parts), y, filters, 1, norm=next(parts), gain=0.25 if is_residual else 0.7)
    return net.layer(ops.elem_add, f"{name}.add", x, y) if is_residual else y


# The expansion, the filters, the number of blocks and the first one's stride.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
# The expansion, the filters and the stride of each block.
MOBILENET_BLOCKS = [
    (expansion, filters, 1 if block else stride)
    for expansion, filters, count, stride in _MOBILENET_STAGES
    for block in range(count)
]


@_classifier("classifier.1")
def mobilenet_v2(net: Network, x: Node) -> Node:
    """MobileNetV2, at full width."""
    x = _clipped_conv(net, "features.0", x, 32, 3, stride=2)
    for number, block in enumerate(MOBILENET_BLOCKS, 1):
        x = _inverted_block(net, f"features.{number}", x, *block)
    return _clipped_conv(net, "features.18", x, 1280, 1)


_WIDTH = 256
_ASPECTS = (0.5, 1.0, 2.0)
_MAX_OVERLAP = 0.7


class upsample_add(Template):
    """`fine`, plus `coarse` at twice its size."""

    def define_graph(self, fine: Node, coarse: Node, out: Node) -> None:
        n, c, y, x = result_indices(out, fine.dims, "ncyx")
        out[n, c, y, x] = fine[n, c, y, x] + coarse[n, c, y // 2, x // 2]


class upsample_conv(Template):
    """A transposed convolution of size and stride 2, in which each result has one source pixel."""

    def define_graph(self, data: Node, w: Node, bias: Node, out: Node) -> None:
        regions, channels, height, width = data.dims
        n, o, y, x = result_indices(out, (regions, w.dims[1], 2 * height, 2 * width), "noyx")
        (c,) = pm.indices(channels, names="c")
        out[n, o, y, x] = pm.sum(c, data[n, c, y // 2, x // 2] * w[c, o, y % 2, x % 2]) + bias[o]


def _anchors(side: int, size: int) -> Array:
    """(centre x, centre y, width, height) for each aspect, row and column of a level."""
    stride = size / side
    aspect, y, x = np.meshgrid(np.sqrt(_ASPECTS), *[(np.arange(side) + 0.5) * stride] * 2, indexing="ij")
    return np.stack([x, y, 8 * stride / aspect, 8 * stride * aspect], -1).reshape(-1, 4).astype(FLOAT32)


def _largest(scores: Node, count: int) -> tuple[Node, Node]:
    values, positions = pm.temp(), pm.temp()
    ops.top_k(scores, values, positions, count)
    return values, positions


def _boxes(anchors: Node, offsets: Node, chosen: Node, size: int) -> Node:
    """The edges of the chosen anchors, once moved and scaled by their offsets."""
    i, edge = pm.indices(chosen.dims[0], 4)
    anchor, axis, boxes = chosen[i], edge % 2, pm.temp(shape=(chosen.dims[0], 4))
    centre = anchors[anchor, axis] + offsets[anchor, axis] * anchors[anchor, axis + 2]
    half = 0.5 * anchors[anchor, axis + 2] * pm.exp(pm.minimum(offsets[anchor, axis + 2], 4))
    boxes[i, edge] = pm.clip(0, size, pm.where(edge < 2, centre - half, centre + half))
    return boxes


def _standing(boxes: Node) -> Node:
    """Scores that keep the boxes in order, except that one which overlaps an earlier one goes to the back."""
    count = boxes.dims[0]
    i, j = pm.indices(count, count)

    def overlap(a: Node, b: Node, axis: int) -> Node:
        low, high = (
            pm.maximum(boxes[a, axis], boxes[b, axis]),
            pm.minimum(boxes[a, axis + 2], boxes[b, axis + 2]),
        )
        return pm.maximum(high - low, 0)

    shared, area, other = (overlap(a, b, 0) * overlap(a, b, 1) for a, b in ((i, j), (i, i), (j, j)))
    is_hidden = (j < i) & (shared > _MAX_OVERLAP * (area + other - shared))
    scores = pm.temp(shape=(count,))
    scores[i] = -(i + count * pm.max(j, pm.where(is_hidden, 1, 0)))
    return scores


class select_regions(Template):
    """The best boxes, as (left, top, right, bottom), from each level's scores and then its offsets.

    Of 8 candidates for each region, those that overlap a better candidate go to the back.
    """

    def define_graph(self, *operands: Node, size: int = 0, regions: int = 0) -> None:
        *maps, out = operands
        levels = len(maps) // 2
        scores, offsets = pm.temp(), pm.temp()
        ops.concat(*(pm.reshape(features, (-1,)) for features in maps[:levels]), scores)
        by_anchor = (
            pm.transpose(pm.reshape(features, (len(_ASPECTS), 4, -1)), (0, 2, 1))
            for features in maps[levels:]
        )
        ops.concat(*(pm.reshape(level, (-1, 4)) for level in by_anchor), offsets)
        anchors = pm.variable(
            np.concatenate([_anchors(features.dims[-1], size) for features in maps[:levels]])
        )
        _, best = _largest(scores, min(8 * regions, scores.dims[0]))
        boxes = _boxes(anchors, offsets, best, size)
        _, kept = _largest(_standing(boxes), regions)
        region, edge = result_indices(out, (regions, 4))
        out[region, edge] = boxes[kept[region], edge]


class align_regions(Template):
    """Each box as `side` by `side` bilinear samples of the pyramid's level that suits its area."""

    def define_graph(self, boxes: Node, *operands: Node, size: int = 0, side: int = 0) -> None:
        *levels, out = operands
        regions = boxes.dims[0]
        r, point, axis = pm.indices(regions, side * side, 2)
        grid = pm.temp(shape=(1, regions, side * side, 2))
        share = (pm.cast(FLOAT32, pm.where(axis < 1, point % side, point // side)) + 0.5) / side
        grid[0, r, point, axis] = (boxes[r, axis] + share * (boxes[r, axis + 2] - boxes[r, axis])) * (
            2 / size
        ) - 1
        r, c, y, x = result_indices(out, (regions, levels[0].dims[1], side, side), "rcyx")
        area = (boxes[r, 2] - boxes[r, 0]) * (boxes[r, 3] - boxes[r, 1])
        value = None
        for number, level in enumerate(levels):
            ops.grid_sample(level, grid, sampled := pm.temp(), padding="border")
            sample = sampled[0, c, r, y * side + x]
            value = sample if value is None else pm.where(area >= (56 << number) ** 2, sample, value)
        out[r, c, y, x] = value


def _pyramid(net: Network, stages: list[Node]) -> list[Node]:
    levels: list[Node] = []
    above = None
    for number, stage in reversed(list(enumerate(stages))):
        merged = net.conv(f"fpn.inner{number}", stage, _WIDTH, 1)
        above = merged if above is None else net.layer(upsample_add, f"fpn.merge{number}", merged, above)
        levels.insert(0, net.conv(f"fpn.layer{number}", above, _WIDTH, 3))
    return [*levels, net.layer(ops.max_pool, "fpn.pool", levels[-1], kernel_size=1, stride=2)]


def _proposals(net: Network, levels: list[Node]) -> list[Node]:
    """Each level's scores, then each level's offsets. The levels share their weights."""
    shapes = {"conv": (_WIDTH, 3), "scores": (len(_ASPECTS), 1), "offsets": (4 * len(_ASPECTS), 1)}
    weights = {
        part: (
            net.weight(f"rpn.{part}.weight", (filters, _WIDTH, width, width), spread=0.01),
            net.weight(f"rpn.{part}.bias", (filters,)),
        )
        for part, (filters, width) in shapes.items()
    }

    def conv(part: str, number: int, x: Node) -> Node:
        return net.layer(ops.conv_bias, f"rpn.{part}{number}", x, *weights[part], pad=shapes[part][1] // 2)

    hidden = [net.layer(ops.relu, f"rpn.relu{k}", conv("conv", k, level)) for k, level in enumerate(levels)]
    return [conv(part, k, x) for part in ("scores", "offsets") for k, x in enumerate(hidden)]


def _box_head(net: Network, boxes: Node, levels: list[Node], size: int, classes: int) -> dict[str, Node]:
    x = net.layer(align_regions, "box_head.align", boxes, *levels, size=size, side=7)
    x = net.layer(ops.coarse_flatten, "box_head.flatten", x)
    for name in ("box_head.fc6", "box_head.fc7"):
        x = net.layer(ops.relu, f"{name}.relu", net.linear(name, x, 1024))
    scores = net.linear("box_head.scores", x, classes)
    return {"scores": scores, "boxes": boxes, "offsets": net.linear("box_head.offsets", x, 4 * classes)}


def _mask_head(net: Network, boxes: Node, levels: list[Node], size: int, classes: int) -> Node:
    x = net.layer(align_regions, "mask_head.align", boxes, *levels, size=size, side=14)
    for name in (f"mask_head.conv{number}" for number in range(4)):
        x = net.layer(ops.relu, f"{name}.relu", net.conv(name, x, _WIDTH, 3))
    w = net.weight("mask_head.up.weight", (_WIDTH, _WIDTH, 2, 2), spread=math.sqrt(2 / _WIDTH))
    x = net.layer(upsample_conv, "mask_head.up", x, w, net.weight("mask_head.up.bias", (_WIDTH,)))
    return net.conv("mask_head.logits", net.layer(ops.relu, "mask_head.relu", x), classes, 1)


def maskrcnn(
    size: int = 256, regions: int = 32, classes: int = 91, seed: int = 0, weights: WeightsFile = None
) -> Node:
    """Mask R-CNN for one image and a fixed number of regions: ResNet-50, a feature pyramid and three heads.

    Gives "output", the logits of each region's masks, with its "boxes", class "scores" and "offsets".
    """
    if size < 64 or size % 32:
        raise ShapeError(f"maskrcnn's size must be a multiple of 32 from 64 up, not {size}")
    with network("maskrcnn", (1, 3, size, size), seed, weights) as (net, x):
        levels = _pyramid(net, _resnet_stages(net, x, (3, 4, 6, 3), bottleneck=True))
        boxes = net.layer(select_regions, "select", *_proposals(net, levels), size=size, regions=regions)
        results = _box_head(net, boxes, levels[:4], size, classes)
        results["output"] = _mask_head(net, boxes, levels[:4], size, classes)
        for name, value in results.items():
            pm.output(name, shape=value.dims).write(value)
    net.graph.kwargs["outputs"] = ["output", "boxes", "scores", "offsets"]
    return net.graph
