import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

import pmlang as pm
from pmlang.ir import Reduce
from pmlang.ir.derivatives import DERIVATIVES
from pmlang.ir.verify import verify
from pmlang.passes.optimise import optimise
from pmlang.reference import evaluate
from tests.random_programs import random_programs


def total(array):
    at = pm.indices(*array.dims)
    return pm.sum(at, array[at])


def gradients_of(formula, **feeds):
    """The gradient of a formula's sum for each floating-point feed."""
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    with pm.Node(name="formula") as graph:
        value = formula(**{name: pm.input(name, shape=each.shape) for name, each in feeds.items()})
        pm.output("loss").write(pm.sum(value.domain, value) if value.domain else total(value))
    names = [name for name, each in feeds.items() if each.dtype.kind == "f"]
    derived, wanted = pm.grad(graph, "loss", names), [f"{name}_grad" for name in names]
    verify(pm.to_program(derived, wanted, feeds).program)
    return derived(wanted, feeds)


def with_loss(case):
    """A random program with a loss, its variables, and a random direction for them."""
    with case.graph as graph:
        pm.output("loss").write(sum(total(pm.sin(graph.nodes[name])) for name in case.expected))
    rng = np.random.default_rng(0)
    arrays = {name: each for name, each in case.feeds.items() if np.asarray(each).dtype.kind == "f"}
    return graph, {name: rng.normal(size=each.shape) for name, each in arrays.items()}


def slope(graph, loss, feeds, direction, step=1e-6):
    moved = [
        feeds | {name: feeds[name] + by * each for name, each in direction.items()} for by in (step, -step)
    ]
    return (graph(loss, moved[0]) - graph(loss, moved[1])) / (2 * step)


def along(graph, direction, name):
    with graph:
        pm.output(name).write(sum(total(graph.nodes[f"{k}_grad"] * each) for k, each in direction.items()))


@settings(max_examples=15)
@given(random_programs(np.float64))
def test_first_and_second_derivatives_agree_with_finite_differences(case):
    graph, direction = with_loss(case)
    first = pm.grad(graph, "loss", list(direction))
    along(first, direction, "slope")
    expected = slope(graph, "loss", case.feeds, direction)
    np.testing.assert_allclose(first("slope", case.feeds), expected, rtol=1e-5, atol=1e-6)
    program, _ = optimise(verify(pm.to_program(first, ["slope"], case.feeds).program))
    np.testing.assert_allclose(evaluate(program, case.feeds)["slope"], expected, rtol=1e-5, atol=1e-6)
    for name in direction:
        first.nodes[f"{name}_grad"].set_name(f"{name}_first")
    second = pm.grad(first, "slope", list(direction))
    along(second, direction, "curvature")
    expected = slope(first, "slope", case.feeds, direction)
    np.testing.assert_allclose(second("curvature", case.feeds), expected, rtol=1e-4, atol=1e-5)


@settings(max_examples=15)
@given(case=random_programs(np.float64, max_extent=3))
def test_a_gradient_graph_is_stored_and_lowered_like_any_other(case, tmp_path_factory):
    graph, direction = with_loss(case)
    derived, names = pm.grad(graph, "loss", list(direction)), [f"{name}_grad" for name in direction]
    folder = tmp_path_factory.mktemp("stored")
    pm.pb_store(derived, folder)
    loaded = pm.pb_load(folder / "random.srdfg")
    lowered = pm.Lower({})(pm.NormalizeGraph(case.sizes)(loaded))
    arrays = {name: each for name, each in case.feeds.items() if name not in case.sizes}
    for ours, theirs, expected in zip(
        loaded(names, case.feeds), lowered(names, arrays), derived(names, case.feeds)
    ):
        np.testing.assert_array_equal(ours, expected)
        np.testing.assert_allclose(theirs, expected, atol=1e-12)


SPELLINGS = {"min": "minimum", "max": "maximum", "truediv": "div", "mod": "remainder"}


@pytest.mark.parametrize("op", DERIVATIVES)
def test_each_primitive_agrees_with_pytorch(op, rng):
    ours = pm.lang.expressions.OPERATORS.get(op) or getattr(pm, SPELLINGS.get(op, op))
    values = rng.uniform(0.2, 2, (pm.ir.primitives.PRIMITIVES[op].arity, 7))
    tensors = [torch.tensor(each, requires_grad=True) for each in values]
    getattr(torch, SPELLINGS.get(op, op))(*tensors).sin().sum().backward()
    found = gradients_of(lambda **xs: pm.sin(ours(*xs.values())), **dict(zip("ab", values)))
    np.testing.assert_allclose(found, [each.grad for each in tensors], rtol=1e-9)


def library(template, **settings):
    def formula(**operands):
        out = pm.temp()
        template(*operands.values(), out, **settings)
        return pm.sin(out)

    return formula


IMAGE, FILTERS = (2, 4, 9, 8), (6, 4, 3, 3)
LAYERS = [
    (library(pm.conv, stride=2, pad=1), lambda x, w: F.conv2d(x, w, None, 2, 1), [IMAGE, FILTERS]),
    (
        library(pm.conv, stride=3, pad=2, dilation=2),
        lambda x, w: F.conv2d(x, w, None, 3, 2, 2),
        [IMAGE, FILTERS],
    ),
    (library(pm.conv, stride=2), lambda x, w: F.conv2d(x, w, None, 2), [IMAGE, (6, 4, 1, 1)]),
    (
        library(pm.conv, stride=2, pad=1, groups=2),
        lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 2),
        [IMAGE, (6, 2, 3, 3)],
    ),
    (library(pm.depthwise_conv, pad=1), lambda x, w: F.conv2d(x, w, None, 1, 1, 1, 4), [IMAGE, (4, 1, 3, 3)]),
    (
        library(pm.conv_transpose, stride=2, pad=1),
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1),
        [IMAGE, (4, 3, 3, 3)],
    ),
    (library(pm.max_pool, kernel_size=3, stride=2, pad=1), lambda x: F.max_pool2d(x, 3, 2, 1), [IMAGE]),
    (library(pm.avg_pool, kernel_size=3, stride=2, pad=1), lambda x: F.avg_pool2d(x, 3, 2, 1), [IMAGE]),
    (library(pm.softmax, axis=1), lambda x: F.softmax(x, 1), [IMAGE]),
    (library(pm.layer_norm), lambda x, g, b: F.layer_norm(x, (8,), g, b), [IMAGE, (8,), (8,)]),
    (library(pm.group_norm, groups=2), lambda x, g, b: F.group_norm(x, 2, g, b), [IMAGE, (4,), (4,)]),
    (library(pm.gelu), F.gelu, [IMAGE]),
    (library(pm.relu), F.relu, [IMAGE]),
    (library(pm.matmul), torch.matmul, [IMAGE, (4, 8, 3)]),
]


@pytest.mark.parametrize(("ours", "theirs", "shapes"), LAYERS)
def test_layers_in_mid_graph_agree_with_pytorch_even_at_ties(ours, theirs, shapes, rng):
    values = [rng.integers(-2, 3, shape) / 2 for shape in shapes]
    tensors = [torch.tensor(each, requires_grad=True) for each in values]
    theirs(*tensors).sin().sum().backward()
    for found, tensor in zip(gradients_of(ours, **dict(zip("abc", values))), tensors, strict=True):
        np.testing.assert_allclose(found, tensor.grad, atol=1e-9)


def test_both_gradients_of_a_strided_convolution_are_contractions():
    with pm.Node(name="convolution") as graph:
        x, w, y = pm.input("x", (2, 8, 32, 32)), pm.input("w", (8, 8, 3, 3)), pm.temp()
        pm.conv(x, w, y, stride=2, pad=1)
        pm.output("loss").write(total(pm.square(y)))
    program = pm.to_program(pm.grad(graph, "loss", ["x", "w"])).program
    backward = [each for each in program.statements if ".grad" in each.out.name]
    assert not any(each.write for each in backward)
    assert max(each.out.size for each in backward) <= 9 / 4 * math.prod(x.dims)
    sums = [each for each in backward if isinstance(each.body, Reduce) and each.body.body.op == "mul"]
    assert [each.points for each in sums] == [math.prod(y.dims) * 8 * 9] * 2


def test_repeated_lookups_add_up():
    (i,) = pm.indices(3)
    assert gradients_of(lambda x, ids: x[ids[i]], x=[1.0, 2, 3], ids=[1, 1, 0])[0].tolist() == [1, 2, 0]


def test_only_the_last_of_colliding_writes_has_a_gradient():
    def overwritten(base, x, ids):
        (i,), y = pm.indices(3), pm.temp(shape=(4,))
        y.write(base)
        y[ids[i]] = x[i]
        return y * np.arange(1.0, 5)

    base, x = gradients_of(overwritten, base=np.ones(4), x=np.ones(3), ids=[2, 0, 2])
    assert (base.tolist(), x.tolist()) == ([0, 2, 0, 4], [0, 1, 3])


@pytest.mark.parametrize(
    ("ours", "theirs"), [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")]
)
def test_scatters_that_combine(ours, theirs):
    base, ids, x = [1.5, 5, 2, 3], [0, 0, 1, 1, 3, 3], [3.0, 2, 0, 4, 0, 0 if ours == "mul" else 1]
    found = gradients_of(library(pm.tensor_scatter_elements, combine=ours), base=base, ids=ids, x=x)
    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (base, x)]
    tensors[0].scatter_reduce(0, torch.tensor(ids), tensors[1], theirs).sin().sum().backward()
    for each, tensor in zip(found, tensors, strict=True):
        np.testing.assert_allclose(each, tensor.grad)


@pytest.mark.parametrize("x", [[2.0, 3, 4], [2.0, 0, 4], [0.0, 3, 0]])
def test_a_product_with_zeros(x):
    (i,) = pm.indices(3)
    (found,) = gradients_of(lambda x: pm.prod([i], x[i]) + 0 * x[i], x=x)
    np.testing.assert_allclose(found / 3, [x[1] * x[2], x[0] * x[2], x[0] * x[1]])


def test_the_branch_that_is_not_chosen_passes_on_no_nan():
    def shared_root(x):
        root = pm.sqrt(x)
        return pm.where(x > 0, root, 0) + pm.where(x > 1, root, 0)

    assert gradients_of(lambda x: pm.where(x > 0, pm.sqrt(x), 0), x=[-1.0, 0, 4])[0].tolist() == [0, 0, 0.25]
    assert gradients_of(shared_root, x=[-1.0, 0, 4])[0].tolist() == [0, 0, 0.5]

    def pair_potential(x):
        i, j, k = pm.indices(2, 2, 2)
        distance = pm.sqrt(pm.sum([k], pm.square(x[i, k] - x[j, k])))
        return pm.where(i != j, 1 / distance, 0)

    np.testing.assert_allclose(gradients_of(pair_potential, x=[[0.0, 0], [0, 2]])[0], [[0, 0.5], [0, -0.5]])


def test_rows_that_a_mask_leaves_out_may_hold_nan():
    def masked(x, w, valid):
        i, j, k = pm.indices(3, 2, 2)
        return pm.where(valid[i], pm.tanh(pm.sum([k], x[i, k] * w[k, j])), 0)

    x, w = gradients_of(
        masked, x=[[1, 2], [np.nan, np.inf], [3, 4]], w=np.zeros((2, 2)), valid=[True, False, True]
    )
    assert (x.tolist(), w.tolist()) == ([[0, 0]] * 3, [[4, 4], [6, 6]])


def test_a_guarded_lookup_may_be_out_of_range():
    (i,) = pm.indices(3)
    (found,) = gradients_of(lambda x, ids: pm.where(ids[i] >= 0, x[ids[i]], 0), x=[1.0, 2], ids=[1, -100, 1])
    assert found.tolist() == [0, 2]


def test_stop_gradient_counts_as_a_constant():
    assert gradients_of(lambda x: x * pm.stop_gradient(x), x=[2.0, 3])[0].tolist() == [2, 3]


def test_half_precision_gradients_are_summed_wide():
    i, _ = pm.indices(5000, 1)
    (found,) = gradients_of(lambda x, w: x[i] * w[0], x=np.ones(5000, np.int8), w=np.ones(2, np.float16))
    assert found.dtype == np.float16 and found.tolist() == [5000, 0]


def test_python_numbers_symbolic_sizes_and_unused_variables():
    with pm.Node(name="scalars") as graph:
        n, rate = pm.parameter("n"), pm.parameter("rate")
        x, i = pm.input("x", (n,)), pm.index(0, n - 1)
        pm.input("unused", (2,))
        pm.output("loss").write(pm.sum([i], x[i]) * (rate * rate))
    derived = pm.grad(graph, "loss", [x, "rate", "unused"])
    assert "x_grad" not in graph.nodes
    for size in (2, 5):
        feeds = {"x": np.ones(size), "rate": 3.0, "unused": np.ones(2)}
        compiled = pm.compile(derived, target="reference")(feeds)
        for results in (dict(zip(compiled, derived(list(compiled), feeds))), compiled):
            assert {name: each.tolist() for name, each in results.items()} == {
                "loss": [9 * size],
                "x_grad": [9] * size,
                "rate_grad": 6 * size,
                "unused_grad": [0, 0],
            }


def test_what_has_no_gradient_is_refused():
    with pm.Node(name="refused") as graph:
        x, p = pm.input("x", (2,)), pm.parameter("p")
        pm.output("y").write(x * 2)
        pm.output("loss").write(total(x) * pm.call(math.sin, p))
    feeds = {"x": np.ones(2), "p": 1.0}
    with pytest.raises(pm.ShapeError, match="one number"):
        pm.grad(graph, "y", "x")("x_grad", feeds)
    with pytest.raises(pm.DTypeError, match="int64"):
        pm.grad(graph, "loss", "x")("x_grad", feeds | {"x": np.arange(2)})
    with pytest.raises(pm.UnsupportedError, match="Python code"):
        pm.grad(graph, "loss", "p")("p_grad", feeds)
    with pytest.raises(pm.UnknownNameError):
        pm.grad(graph, "loss", "z")


def _share(raised, j):
    return raised / pm.sum([j], raised)


@pytest.mark.parametrize(
    ("formula", "cancels"),
    [
        (lambda s, top, i, j: _share(pm.exp(s - top), j), True),
        (lambda s, top, i, j: top + pm.log(pm.sum([j], pm.exp(s - top) * s)), True),
        (lambda s, top, i, j: _share(pm.where(j <= i, pm.exp(s - top), 0.0), j), True),
        (lambda s, top, i, j: s - top - pm.log(pm.sum([j], pm.exp(s - top))), True),
        (lambda s, top, i, j: pm.log(pm.sum([j], pm.exp(s - top))), False),
        (lambda s, top, i, j: _share(pm.exp(s - top), i), False),
        (lambda s, top, i, j: _share(pm.exp(s - top) + 1, j), False),
        (lambda s, top, i, j: _share(pm.where(j <= i, pm.exp(s - top), 1.0), j), False),
        (lambda s, top, i, j: _share(pm.exp((s - top) * s), j), False),
    ],
)
def test_a_maximum_that_cancels_is_not_searched_for(formula, cancels):
    with pm.Node(name="stabilised") as graph:
        x, (i, j) = pm.input("x", shape=(4, 4)), pm.indices(4, 4)
        value = pm.sin(formula(x[i, j], pm.max([j], x[i, j]), i, j))
        pm.output("loss").write(pm.sum(value.domain, value))
    derived, rng = pm.grad(graph, "loss", ["x"]), np.random.default_rng(0)
    feeds, direction = {"x": rng.uniform(1, 2, (4, 4))}, rng.normal(size=(4, 4))
    found = (derived("x_grad", feeds) * direction).sum()
    assert found == pytest.approx(slope(graph, "loss", feeds, {"x": direction}), rel=1e-5)
    folds = [step.body for step in pm.to_program(derived, ["x_grad"], feeds).program.steps]
    assert any(isinstance(fold, Reduce) and fold.op == "argmax" for fold in folds) != cancels
