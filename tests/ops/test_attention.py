import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pmlang as pm


def check(template, reference, values, **settings):
    """A layer's values and gradients, in float64 and in mid-graph, against PyTorch's."""
    feeds = dict(zip("abc", values))
    with pm.Node(name="layer") as graph:
        out = pm.output("out")
        template(*(pm.input(name, each.shape) for name, each in feeds.items()), out, **settings)
        at = pm.indices(*out.dims)
        pm.output("loss").write(pm.sum(at, pm.sin(out[at])))
    tensors = [torch.tensor(each, requires_grad=True) for each in values]
    expected = reference(*tensors)
    expected.sin().sum().backward()
    found = pm.grad(graph, "loss", list(feeds))(["out", *(f"{name}_grad" for name in feeds)], feeds)
    for ours, theirs in zip(found, [expected.detach(), *(each.grad for each in tensors)], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert graph("out", {name: each.astype(np.float32) for name, each in feeds.items()}).dtype == np.float32


DISTANCE = np.arange(5)[:, None] - np.arange(7)
MASK = np.random.default_rng(1).random((5, 7)) < [[0.5], [0.5], [0], [1], [0.5]]


@pytest.mark.parametrize("heads", [4, 2, 1])
@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({}, DISTANCE < 99),
        ({"causal": True}, DISTANCE >= 0),
        ({"causal": True, "offset": 2, "window": 3}, (DISTANCE >= -2) & (DISTANCE < 1)),
        ({"causal": True, "offset": -2}, DISTANCE >= 2),
        ({"window": 2}, abs(DISTANCE) < 2),
        ({"mask": MASK}, MASK),
    ],
)
def test_attention(settings, allowed, heads, rng):
    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.tensor(allowed), enable_gqa=True)

    shapes = (2, 4, 5, 6), (2, heads, 7, 6), (2, heads, 7, 3)
    check(pm.attention, reference, [rng.normal(size=shape) for shape in shapes], **settings)


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotary_embedding_multiplies_by_a_complex_phase(interleaved, offset, rng):
    def reference(x):
        pairs = torch.complex(x[..., ::2], x[..., 1::2]) if interleaved else torch.complex(*x.chunk(2, -1))
        angle = torch.tensor((np.arange(5)[:, None] + offset) * 100.0 ** (-np.arange(4) / 4))
        turned = torch.view_as_real(pairs * torch.exp(1j * angle))
        return (turned if interleaved else turned.transpose(-1, -2)).flatten(-2)

    settings = {"base": 100.0, "offset": offset, "interleaved": interleaved}
    check(pm.rotary_embedding, reference, [rng.normal(size=(2, 3, 5, 8))], **settings)


def test_gated_activations(rng):
    check(pm.swiglu, lambda gate, up: F.silu(gate) * up, list(rng.normal(size=(2, 3, 4))))
    check(pm.silu, F.silu, [rng.normal(size=(3, 4))])


def test_decoding_with_a_cache_equals_attending_to_the_whole_sequence(rng):
    with pm.Node(name="decoder") as graph:
        t = pm.parameter("t")
        q, k, v = (pm.input(name, (2, heads, t, 4)) for name, heads in zip("qkv", (4, 2, 2)))
        caches = [pm.state(name, np.zeros((2, 2, 6, 4), np.float32)) for name in ("keys", "values")]
        pm.cached_attention(q, k, v, *caches, pm.state("length", np.int32(0)), pm.output("out"))
    exe = pm.compile(graph, target="reference")
    whole = {
        name: rng.normal(size=(2, heads, 6, 4)).astype(np.float32) for name, heads in zip("qkv", (4, 2, 2))
    }
    pieces = [slice(0, 3), slice(3, 4), slice(4, 5), slice(5, 6)]
    outputs = [exe({name: each[:, :, piece] for name, each in whole.items()})["out"] for piece in pieces]
    tensors = map(torch.tensor, whole.values())
    expected = F.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(np.concatenate(outputs, axis=2), expected, atol=1e-5)
    assert exe.state["length"].dtype == np.int32
    with pytest.raises(pm.SubscriptError):
        exe({name: each[:, :, :1] for name, each in whole.items()})
