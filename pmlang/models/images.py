"""Image classifiers. Their weights are named as in torchvision."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from pmlang import ops
from pmlang.lang import Node
from pmlang.models.network import Network, WeightsFile, network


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


def resnet_stages(net: Network, x: Node, depths: Sequence[int], bottleneck: bool) -> list[Node]:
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
    return resnet_stages(net, x, (2, 2, 2, 2), bottleneck=False)[-1]


@_classifier("fc")
def resnet50(net: Network, x: Node) -> Node:
    """ResNet-50, with each stride on a 3 by 3 convolution."""
    return resnet_stages(net, x, (3, 4, 6, 3), bottleneck=True)[-1]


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
