"""Networks over sequences."""

from __future__ import annotations

from pmlang import ops
from pmlang.lang import Node
from pmlang.lang.sizes import checked_size
from pmlang.models.network import Network, WeightsFile, network


def _feed_forward(net: Network, prefix: str, norm: str, x: Node, hidden: int) -> Node:
    y = net.layer(ops.gelu, f"{prefix}gelu", net.linear(f"{prefix}fc1", net.layer_norm(norm, x), hidden))
    return net.layer(ops.elem_add, f"{prefix}add", x, net.linear(f"{prefix}fc2", y, x.dims[-1]))


def whisper_stem(
    batch: int = 1,
    frames: int = 32,
    bands: int = 16,
    width: int = 64,
    seed: int = 0,
    weights: WeightsFile = None,
) -> Node:
    """The two convolutions with which Whisper's encoder starts, and one feed-forward block."""
    with network("whisper_stem", (batch, bands, frames), seed, weights) as (net, x):
        for number in (1, 2):
            x = net.layer(ops.gelu, f"gelu{number}", net.conv(f"conv{number}", x, width, 3, stride=number))
        x = net.layer(ops.tensor_transpose, "transpose", x, perm=(0, 2, 1))
        net.layer_norm("final_ln", _feed_forward(net, "", "ln", x, 2 * width), is_output=True)
    return net.graph


def _self_attention(net: Network, name: str, x: Node, heads: int) -> Node:
    batch, tokens, width = x.dims
    depth = checked_size(width // heads, width % heads == 0, f"{heads} heads don't divide a width of {width}")

    def by_head(part: str, order: tuple[int, ...]) -> Node:
        projected = net.linear(f"{name}.{part}", x, width)
        split = net.layer(
            ops.tensor_reshape, f"{name}.{part}.split", projected, new_shape=(batch, tokens, heads, depth)
        )
        return net.layer(ops.tensor_transpose, f"{name}.{part}.heads", split, perm=order)

    scores = net.layer(
        ops.matmul, f"{name}.scores", by_head("query", (0, 2, 1, 3)), by_head("key", (0, 2, 3, 1))
    )
    shares = net.layer(
        ops.softmax, f"{name}.softmax", net.layer(ops.elem_mul, f"{name}.scale", scores, depth**-0.5), axis=3
    )
    mixed = net.layer(ops.matmul, f"{name}.mix", shares, by_head("value", (0, 2, 1, 3)))
    mixed = net.layer(ops.tensor_transpose, f"{name}.tokens", mixed, perm=(0, 2, 1, 3))
    return net.linear(
        f"{name}.project", net.layer(ops.tensor_reshape, f"{name}.join", mixed, new_shape=x.dims), width
    )


def transformer(
    batch: int = 1,
    tokens: int = 64,
    width: int = 128,
    heads: int = 4,
    layers: int = 2,
    seed: int = 0,
    weights: WeightsFile = None,
) -> Node:
    """An encoder over embedded tokens, which normalizes before each attention and feed-forward block."""
    with network("transformer", (batch, tokens, width), seed, weights) as (net, x):
        for prefix in (f"layers.{number}." for number in range(layers)):
            attended = _self_attention(net, f"{prefix}attention", net.layer_norm(f"{prefix}ln1", x), heads)
            x = _feed_forward(
                net, prefix, f"{prefix}ln2", net.layer(ops.elem_add, f"{prefix}skip", x, attended), 4 * width
            )
        net.layer_norm("final_ln", x, is_output=True)
    return net.graph
