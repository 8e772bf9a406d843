"""Functions, norms, attention and caches on the chip, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from pmlang.backends import genesys
from pmlang.backends.genesys import DEFAULT_CONFIG, compile_graph
from pmlang.backends.genesys.simulator.blocks import Operation, read_blocks
from tests.backends.genesys.graphs import array_of, compiled, cosine, executed, on_chip

STATES = ("keys", "values", "length")
erf = np.vectorize(math.erf)
FUNCTIONS = {
    "exp": (pm.exp, np.exp),
    "expm1": (pm.expm1, np.expm1),
    "tanh": (pm.tanh, np.tanh),
    "sigmoid": (pm.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "erf": (pm.erf, erf),
    "sin": (lambda x: pm.sin(9 * x), lambda x: np.sin(9 * x)),
    "cos": (pm.cos, np.cos),
    "log": (lambda x: pm.log(x + 4.01), lambda x: np.log(x + 4.01)),
    "log10": (lambda x: pm.log10(x + 5), lambda x: np.log10(x + 5)),
    "sqrt": (lambda x: pm.sqrt(pm.abs(x)), lambda x: np.sqrt(abs(x))),
    "rsqrt": (lambda x: pm.rsqrt(x * x + 1e-2), lambda x: (x * x + 1e-2) ** -0.5),
    "negative divisor": (lambda x: x / (x - 4.5), lambda x: x / (x - 4.5)),
    "cube": (lambda x: x**3.0, lambda x: x**3),
    "fifth power": (lambda x: x**5.0, lambda x: x**5),
    "power of two": (lambda x: 2.0**x, lambda x: 2**x),
    "own sigmoid": (lambda x: 1 / (1 + pm.exp(-x)), lambda x: 1 / (1 + np.exp(-x))),
    "elu": (lambda x: pm.where(x > 0, x, pm.exp(x) - 1), lambda x: np.where(x > 0, x, np.expm1(x))),
    "mish": (lambda x: x * pm.tanh(pm.log1p(pm.exp(x))), lambda x: x * np.tanh(np.log1p(np.exp(x)))),
}


def relative_error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def softmax(scores):
    terms = np.exp(scores - scores.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_of_primitives_runs_on_the_lanes(name):
    formula, expected = FUNCTIONS[name]
    with pm.Node(name="formula") as graph:
        pm.output("y", (400,)).write(formula(pm.input("x", (400,))))
    x = np.linspace(-4, 4, 400, dtype=np.float32)
    run = executed(graph, {"x": x}, array_of(8))
    assert not run.host_steps
    np.testing.assert_allclose(run.outputs["y"], expected(x), atol=1.5e-3 * np.abs(expected(x)).max())


@settings(max_examples=5)
@given(
    st.integers(1, 20),
    st.integers(2, 70),
    st.sampled_from([4, 8, 32]),
    st.sampled_from([0, 1]),
    st.integers(0, 99),
)
def test_softmax_and_norms_of_a_product_along_either_axis(rows, columns, lanes, axis, seed):
    rng = np.random.default_rng(seed)
    x, w = normal(rng, rows + 2 * (axis == 0), 9), normal(rng, 9, columns + 2)
    with pm.Node(name="rows") as graph:
        hidden = pm.input("x", x.shape) @ pm.state("w", w) / 3
        pm.softmax(hidden, pm.output("shares"), axis=axis)
        pm.layer_norm(hidden, None, None, pm.output("normed"), eps=0.01)
        pm.rms_norm(hidden, None, pm.output("scaled"))
    run, hidden = executed(graph, {"x": x}, array_of(lanes)), x @ w / 3
    centred = hidden - hidden.mean(1, keepdims=True)
    expected = {
        "shares": softmax(hidden) if axis else softmax(hidden.T).T,
        "normed": centred / np.sqrt(centred.var(1, keepdims=True) + 0.01),
        "scaled": hidden / np.sqrt(np.mean(hidden**2, 1, keepdims=True)),
    }
    assert not run.host_steps
    assert all(relative_error(run.outputs[name], value) < 0.05 for name, value in expected.items())


def attention_of_projections(rng, tokens, heads, groups, depth, mask=None, **options):
    weights = [normal(rng, count, 12, depth) / 3 for count in (heads, groups, groups)]
    with pm.Node(name="attention") as graph:
        x = pm.input("x", (1, 1, tokens, 12))
        q, k, v = (x @ pm.state(name, value[None]) for name, value in zip("qkv", weights))
        fed = None if mask is None else pm.input("mask", mask.shape, dtype="bool")
        pm.attention(q, k, v, pm.output("y"), mask=fed, **options)
    return graph, weights


@settings(max_examples=5)
@given(
    st.data(),
    st.integers(2, 21),
    st.integers(2, 18),
    st.sampled_from([4, 8, 16]),
    st.booleans(),
    st.booleans(),
)
def test_attention_takes_keys_and_values_as_weights(data, tokens, depth, lanes, causal, is_masked):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    groups, sharing = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3))
    mask = (rng.random((tokens, tokens)) < 0.7) | np.eye(tokens, dtype=bool) if is_masked else None
    graph, weights = attention_of_projections(
        rng, tokens, groups * sharing, groups, depth, mask, causal=causal
    )
    feeds = {"x": normal(rng, 1, 1, tokens, 12)} | ({"mask": mask} if is_masked else {})
    run = executed(graph, feeds, array_of(lanes))
    q, k, v = (np.repeat(feeds["x"] @ w, groups * sharing // len(w), 1) for w in weights)
    is_seen = (np.tri(tokens, dtype=bool) | (not causal)) & (mask if is_masked else True)
    expected = softmax(np.where(is_seen, q @ k.swapaxes(2, 3) / depth**0.5, -np.inf)) @ v
    assert not run.host_steps and relative_error(run.outputs["y"], expected) < 0.06


@pytest.mark.parametrize("huge", [-1e4, -1e9, np.finfo("f").min, -np.inf])
def test_a_mask_that_the_samples_never_used_still_masks(huge, rng):
    with pm.Node(name="masked") as graph:
        x, shares = pm.input("x", (10, 12)), pm.temp("shares")
        pm.softmax(x @ pm.transpose(x) / 8 + pm.input("mask", (10,)), shares, axis=1)
        pm.matmul(shares, x, pm.output("y"))
    x, mask = normal(rng, 10, 12), np.where(np.arange(10) < 6, 0, huge).astype("f")
    run = compile_graph(graph, samples=[{"x": x, "mask": np.zeros(10, "f")}]).simulate(x=x, mask=mask)
    assert not run.host_steps and relative_error(run.outputs["y"], softmax(x @ x.T / 8 + mask) @ x) < 0.03


def decoder(rng, context, tokens=1, heads=4, groups=2, depth=16, interleaved=False):
    with pm.Node(name="decoder") as graph:
        x, length = pm.input("x", (1, 1, tokens, 24)), pm.state("length", np.array(0))
        q, k, v = (
            x @ pm.state(name, normal(rng, 1, count, 24, depth) / 5)
            for name, count in zip("qkv", (heads, groups, groups))
        )
        turned = [pm.temp(name) for name in ("turned_q", "turned_k")]
        for source, out in zip((q, k), turned):
            pm.rotary_embedding(source, out, offset=length, interleaved=interleaved)
        caches = [pm.state(name, np.zeros((1, groups, context, depth), "f")) for name in ("keys", "values")]
        pm.cached_attention(*turned, v, *caches, length, pm.output("y"))
    return graph


@pytest.mark.parametrize(
    ("tokens", "interleaved", "tolerance"), [(1, False, 0.25), (4, True, 0.25), (6, False, 0.008)]
)
def test_decoding_writes_the_cache_in_place(tokens, interleaved, tolerance, rng):
    graph = decoder(rng, 12, tokens, interleaved=interleaved)
    reference, steps, expected = pm.compile(graph, target="reference"), [], []
    for _ in range(12 // tokens):
        steps.append(
            {"x": normal(rng, 1, 1, tokens, 24), **{name: np.array(reference.state[name]) for name in STATES}}
        )
        expected.append(reference(x=steps[-1]["x"])["y"])
    program = compile_graph(graph, array_of(8), samples=steps, tolerance=tolerance)
    states = {}
    for step, wanted in zip(steps, expected):
        run = program.simulate(states, x=step["x"])
        states = {name: run.outputs[name] for name in STATES}
        assert relative_error(run.outputs["y"], wanted) < 0.04
    assert not run.host_steps and bool(run.widened) == (tolerance < 0.1)
    assert relative_error(states["keys"], reference.state["keys"]) < 0.02
    with pytest.raises(pm.SubscriptError):
        program.simulate(states, x=steps[0]["x"])


def test_a_step_takes_about_the_time_to_read_its_cache(rng):
    short, long = (
        compile_graph(decoder(rng, context, heads=3, groups=3, depth=64)).simulate() for context in (32, 4096)
    )
    reading = 2 * 3 * (4096 - 32) * 64 / 64
    assert reading < long.cycles - short.cycles < 1.5 * reading and not long.host_steps
    assert long.written_bytes < 0.1 * long.read_bytes


def test_one_query_against_fed_keys_reads_them_on_the_chip():
    with pm.Node(name="lookup") as graph:
        k, v = (pm.input(name, (1, 9, 512, 64)) for name in "kv")
        pm.attention(pm.input("q", (1, 9, 1, 64)), k, v, pm.output("y"))
    run = compile_graph(graph).simulate()
    assert on_chip(run) > 2 * 9 * 512 * 64 / 64 and not run.host_steps


@pytest.mark.parametrize("activation", [pm.silu, pm.gelu, pm.elem_tanh])
def test_an_activation_hides_behind_the_array(activation):
    def cycles(activate):
        with pm.Node(name="pair") as graph:
            first, second = pm.temp("first"), pm.temp("second")
            w = pm.state("w", shape=(96, 96, 3, 3))
            pm.conv(pm.input("x", (1, 96, 28, 28)), w, first, pad=1)
            activate(first, second)
            pm.conv(second, pm.state("v", shape=w.dims), pm.output("y"), pad=1)
        run = compile_graph(graph).simulate()
        assert len(run.layers) == 2 and not run.host_steps
        return on_chip(run)

    assert cycles(pm.relu) < cycles(activation) < 1.05 * cycles(pm.relu)


def test_a_norm_of_one_token_and_a_log_softmax(rng):
    with pm.Node(name="head") as graph:
        normed, first, (c,) = pm.temp("normed"), pm.temp("first", (1, 40)), pm.indices(40)
        pm.layer_norm(pm.input("x", (9, 40)), None, None, normed)
        first[0, c] = normed[0, c]
        pm.log_softmax(first @ pm.state("w", normal(rng, 40, 20) / 4), pm.output("y"), axis=1)
    feeds = {"x": normal(rng, 9, 40)}
    run = executed(graph, feeds, array_of(8))
    assert relative_error(run.outputs["y"], graph("y", feeds)) < 0.02 and not run.host_steps


@pytest.mark.slow
def test_group_norm_and_an_enlarged_image(rng):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Conv2d(3, 12, 1), torch.nn.GroupNorm(3, 12), torch.nn.Upsample(scale_factor=2)
    module = torch.nn.Sequential(*layers, torch.nn.Conv2d(12, 5, 3, padding=1)).eval()
    x = torch.from_numpy(normal(rng, 1, 3, 10, 10))
    run = executed(pm.from_pytorch(module, x), {"input": x.numpy()}, array_of(8))
    assert relative_error(run.outputs["output"], module(x).detach().numpy()) < 0.03 and not run.host_steps


def test_patches_after_a_class_token(rng):
    with pm.Node(name="patches") as graph:
        maps, flat, patches, tokens = (pm.temp(name) for name in ("maps", "flat", "patches", "tokens"))
        pm.conv(pm.input("x", (1, 3, 12, 12)), pm.state("w", normal(rng, 20, 3, 4, 4)), maps, stride=4)
        pm.tensor_reshape(maps, flat, new_shape=(20, 9))
        pm.tensor_transpose(flat, patches, perm=(1, 0))
        pm.concat(pm.state("first", normal(rng, 1, 20)), patches, tokens, axis=0)
        pm.layer_norm(tokens, None, None, pm.output("y"))
    feeds = {"x": normal(rng, 1, 3, 12, 12)}
    run = executed(graph, feeds, array_of(8))
    assert cosine(run.outputs["y"], graph("y", feeds)) > 0.999 and not run.host_steps


def test_no_instruction_reads_two_rows_of_one_memory():
    for graph in (pm.models.transformer(layers=1), pm.models.mobilenet_v2(size=32)):
        program = compile_graph(graph, DEFAULT_CONFIG)
        steps = (step for block in read_blocks(program.words, program.config) for step in block.simd)
        for operation in (step for step in steps if isinstance(step, Operation)):
            memories = [access.memory for access in operation.reads]
            assert len(memories) == len(set(memories))


def test_a_stored_quantized_transformer_stays_on_the_chip(rng):
    graph = pm.models.transformer(tokens=10, width=16, layers=1)
    feeds = {"input": normal(rng, 1, 10, 16)}
    stored = compile_graph(pm.quantize(graph, [feeds]), array_of(8)).simulate(feeds)
    direct = compile_graph(graph, array_of(8), samples=[feeds]).simulate(feeds)
    np.testing.assert_array_equal(stored.outputs["output"], direct.outputs["output"])
    assert not stored.host_steps and on_chip(stored) < 1.2 * on_chip(direct)
    assert direct.cycles == compile_graph(graph, array_of(8)).simulate().cycles


def attention(rng, tokens, width, heads=2):
    with pm.Node(name="attention") as graph:
        x, depth = pm.input("x", (tokens, width), dtype="float32"), width // heads
        h, i, j, d, k = pm.indices(heads, tokens, tokens, depth, width)
        q, keys, v = (pm.temp(name, shape=(heads, tokens, depth)) for name in "qkv")
        for part in (q, keys, v):
            weights = pm.state(f"w{part.name}", (rng.normal(size=(width, width)) / width**0.5).astype("f"))
            part[h, i, d] = pm.sum([k], x[i, k] * weights[k, h * depth + d])
        scores, shares = pm.temp("scores", shape=(heads, tokens, tokens)), pm.temp("shares")
        scores[h, i, j] = pm.sum([d], q[h, i, d] * keys[h, j, d]) / depth**0.5
        pm.softmax(scores, shares, axis=-1, name="softmax")
        pm.output("y", (heads, tokens, depth))[h, i, d] = pm.sum([j], shares[h, i, j] * v[h, j, d])
    return graph, {"x": rng.normal(size=(tokens, width)).astype("f")}


@pytest.mark.parametrize("tokens", [40, 43])
def test_a_softmax_runs_beside_the_projection_of_the_values(rng, tokens):
    graph, feeds = attention(rng, tokens, 64)
    run = executed(graph, feeds, array_of(4))
    apart = compiled(graph, array_of(4), genesys.pad_operands, genesys.tile, genesys.hoist).simulate()
    assert [layer.beside for layer in run.layers if layer.beside] == ["softmax"]
    assert on_chip(run) < 0.9 * on_chip(apart) and run.macs == apart.macs and run.error < 0.05
