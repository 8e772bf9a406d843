import numpy as np
import pytest

import pmlang as pm
from pmlang.ir import Reduce
from pmlang.ir.verify import verify
from pmlang.passes.quantize import Network


def weight(name, rng, *shape):
    return pm.state(name, init_value=rng.normal(size=shape).astype(np.float32), shape=shape)


def dense(x, rng, rows, columns, name="w"):
    i, k, j = pm.indices(x.dims[0], rows, columns)
    out = pm.temp(f"{name}_out", shape=(x.dims[0], columns))
    out[i, j] = (
        pm.sum([k], x[i, k] * weight(name, rng, rows, columns)[k, j]) + weight(f"{name}_b", rng, columns)[j]
    )
    return out


ENDINGS = {
    "plain": lambda h, x, rng: h,
    "relu": lambda h, x, rng: pm.maximum(h, 0),
    "relu6 between layers": lambda h, x, rng: dense(pm.clip(0, 6, h), rng, 12, 12, "v"),
    "clamp between layers": lambda h, x, rng: dense(pm.clip(-2, 5, h), rng, 12, 12, "v"),
    "scaled after relu": lambda h, x, rng: 3 - pm.maximum(h, 0) / 2,
    "negative scales": lambda h, x, rng: h * weight("g", rng, 12) - 40,
    "scale for each element": lambda h, x, rng: h * weight("g", rng, 16, 12),
    "residual": lambda h, x, rng: pm.maximum(h + x, 0),
    "two products": lambda h, x, rng: h - dense(x, rng, 12, 12, "v"),
    "larger of two": lambda h, x, rng: pm.maximum(h, 0.1 * h),
    "leaky": lambda h, x, rng: pm.where(h < 0, h * 0.2, h),
    "steep": lambda h, x, rng: pm.where(h > 0, h, 2 * h),
    "relu by where": lambda h, x, rng: pm.where(h > 0, h, 0),
    "two clamps": lambda h, x, rng: pm.maximum(pm.minimum(h, 1), pm.minimum(x * 4, 3)),
    "magnitude": lambda h, x, rng: pm.abs(h) + 1,
    "gate": lambda h, x, rng: pm.maximum(h, 0) * x,
    "product of data": lambda h, x, rng: pm.maximum(h, 0) @ pm.transpose(x),
    "tanh between layers": lambda h, x, rng: dense(pm.tanh(h / 8), rng, 12, 12, "v"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_integer_graph_is_close_to_the_real_one(name, rng):
    with pm.Node(name="layers") as graph:
        x = pm.input("x", (16, 12))
        value = ENDINGS[name](dense(x, rng, 12, 12), x, rng)
        pm.output("y", shape=value.dims).write(value)
    sample = {"x": rng.normal(size=(16, 12)).astype(np.float32)}

    quantized = pm.quantize(graph, [sample])

    got, expected = quantized("y", sample), graph("y", sample)
    assert got.dtype == np.float32
    assert np.abs(got - expected).max() < 0.025 * np.abs(expected).max()
    program = verify(pm.to_program(quantized).program)
    assert not any(getattr(each.body, "op", "") == "where" for each in program.statements)
    assert {each.out.dtype.name for each in program.statements if isinstance(each.body, Reduce)} == {"int32"}


@pytest.mark.parametrize("shape", [(16, 16), (16,)])
@pytest.mark.parametrize("kind", ["fed", "stored"])
def test_a_mask_before_a_softmax_does_not_swamp_the_scores(kind, shape, rng):
    mask = np.where(rng.random(shape) < 0.3, -1e9, 0).astype(np.float32)
    with pm.Node(name="masked") as graph:
        added = pm.input("mask", shape) if kind == "fed" else pm.state("mask", mask, shape)
        x = pm.input("x", (16, 12))
        pm.softmax(x @ pm.transpose(x) / 3 + added, pm.output("y"), axis=1)
    sample = {"x": rng.normal(size=(16, 12)).astype(np.float32), "mask": mask}
    np.testing.assert_allclose(pm.quantize(graph, [sample])("y", sample), graph("y", sample), atol=0.02)


@pytest.mark.parametrize("scaled", [lambda a, i: a[i], lambda a, i: a[i] * a[i], lambda a, i: 2 * a[i] + 1])
def test_each_branch_of_a_concatenation_reads_within_its_array(scaled, rng):
    with pm.Node(name="joined") as graph:
        a, b, (i,) = pm.input("a", (3,)), pm.input("b", (3,)), pm.indices(6)
        pm.output("y", (6,))[i] = pm.where(i < 3, scaled(a, i), scaled(b, i - 3))
    sample = dict(zip("ab", rng.uniform(-1, 1, (2, 3)).astype(np.float32)))
    np.testing.assert_allclose(pm.quantize(graph, [sample])("y", sample), graph("y", sample), atol=0.03)


@pytest.mark.parametrize("terms", [1 << 16, 200_000])
def test_a_long_sum_does_not_overflow(terms):
    with pm.Node(name="long") as graph:
        w = pm.state("w", np.ones((terms, 2), np.float32))
        pm.output("y").write(pm.maximum(pm.input("x", (1, terms)) * 2, 0) @ w)
    sample = {"x": np.ones((1, terms), np.float32)}
    np.testing.assert_allclose(pm.quantize(graph, [sample])("y", sample), 2 * terms, rtol=0.01)


def test_the_largest_of_products_of_data(rng):
    with pm.Node(name="largest") as graph:
        i, j = pm.indices(5, 9)
        pm.output("y", (5,))[i] = pm.max([j], pm.input("a", (5, 9))[i, j] * pm.input("b", (9,))[j])
    sample = {"a": rng.normal(size=(5, 9)).astype("f"), "b": rng.normal(size=9).astype("f")}
    np.testing.assert_allclose(pm.quantize(graph, [sample])("y", sample), graph("y", sample), atol=1e-4)


@pytest.fixture
def layer(rng):
    with pm.Node(name="layer") as graph:
        pm.output("y", shape=(4, 3)).write(dense(pm.input("x", (4, 5)), rng, 5, 3))
    return graph


def test_every_sample_counts(layer, rng):
    small, large = (scale * rng.normal(size=(4, 5)).astype(np.float32) for scale in (0.01, 50))
    quantized = pm.quantize(layer, [{"x": small}, {"x": large}, {"x": small}])
    np.testing.assert_allclose(quantized("y", x=large), layer("y", x=large), atol=3)


@pytest.mark.parametrize("stack", [np.concatenate, np.stack])
def test_a_stack_of_samples_is_taken_apart(layer, rng, stack):
    arrays = [rng.normal(size=(4, 5)).astype("f") * scale for scale in (1, 30, 2)]
    apart, stacked = (
        pm.quantize(layer, [{"x": x} for x in arrays]),
        pm.quantize(layer, [{"x": stack(arrays)}]),
    )
    np.testing.assert_array_equal(stacked("y", x=arrays[1]), apart("y", x=arrays[1]))


@pytest.mark.parametrize("shapes", [{"x": (2, 5)}, {"n": 2}])
def test_the_given_sizes_hold_whatever_the_samples_are(rng, shapes):
    with pm.Node(name="open") as graph:
        x = pm.input("x", shape=(pm.parameter("n"), 5))
        pm.output("y").write(x @ weight("w", rng, 5, 3))
    network = Network(graph, shapes, [{"x": np.ones((6, 5), "f")}])
    assert [sample["x"].shape for sample in network.samples] == [(2, 5)] * 3
    with pytest.raises(pm.ShapeError, match=r"sample of 'x' has shape \(3, 5\).*compiled for \(2, 5\)"):
        Network(graph, shapes, [{"x": np.ones((3, 5), "f")}])


def test_a_channel_without_weights_keeps_its_bias(layer, rng):
    layer.nodes["w"].init_value[:, 1] = 0
    x = rng.normal(size=(4, 5)).astype(np.float32)
    np.testing.assert_allclose(
        pm.quantize(layer, [{"x": x}])("y", x=x)[:, 1], layer.nodes["w_b"].init_value[1], atol=1e-3
    )


def test_statements_do_not_depend_on_the_samples(layer, rng):
    plain, calibrated = (
        Network(layer, samples=samples).quantized(8).program
        for samples in (None, [{"x": np.ones((4, 5), "f")}])
    )
    assert list(plain.producers) == list(calibrated.producers)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "at least one sample"),
        ([np.ones((4, 5))], "must be a dict"),
        ([{}], "'x' has no value"),
        ([{"x": np.full((4, 5), np.nan)}], "'x' is infinite or NaN"),
        ([{"x": np.ones((4, 5))}, {"x": np.ones((2, 5))}], r"shape \(2, 5\)"),
    ],
)
def test_bad_samples(layer, samples, message):
    with pytest.raises(pm.PmlangError, match=message):
        pm.quantize(layer, samples)
