import numpy as np
import pytest
import torch

import pmlang as pm
from pmlang.ops.sparse.coordinates import Sites

sp = pm.sparse
TARGETS = ["reference", "cpu", "gpu"]


def cloud(rng, rows, channels=2):
    side = int((3 * rows) ** (1 / 3)) + 2
    places = np.unravel_index(rng.permutation(2 * side**3)[:rows], (2, side, side, side))
    return {
        "x.coords": np.int32(places).T,
        "x.features": rng.uniform(0.5, 1.5, (rows, channels)).astype(np.float32),
    }


def model(formula=lambda y: y.features):
    """A formula of the user's, on the result of two convolutions."""
    rng = np.random.default_rng(1)
    with pm.Node(name="model") as graph:
        w, v = (
            pm.state(name, np.float32(rng.random((2, k, k, k, 2)) / 8)) for name, k in (("w", 3), ("v", 2))
        )
        pm.output("y").write(formula(sp.conv3d(sp.subm_conv3d(sp.input("x", 2), w), v, stride=2)))
    return graph


@pytest.fixture
def searches(monkeypatch):
    """One entry for each table of neighbours that is built."""
    calls, search = [], Sites.windows
    monkeypatch.setattr(Sites, "windows", lambda *given: calls.append(1) or search(*given))
    return calls


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_other_numbers_of_points_run_the_same_program(target, rng):
    graph = model()
    compiled = pm.compile(graph, target=target)
    for rows in (3000, 20, 700, 3050, 2999):
        given = cloud(rng, rows)
        np.testing.assert_allclose(compiled(given)["y"], graph("y", given), rtol=1e-5, strict=True)
    assert compiled.compilations == 1


def test_growing_clouds_compile_a_few_times(rng):
    compiled = pm.compile(model(), target="cpu")
    for rows in np.geomspace(1, 4000, 40).astype(int):
        compiled(cloud(rng, rows))
    assert compiled.compilations <= 4


def test_tables_are_kept_while_the_coordinates_stay_the_same(searches, rng):
    graph, given = model(), cloud(rng, 50)
    compiled = pm.compile(graph, target="reference")
    first = compiled(given)["y"]
    doubled = compiled({"x.coords": given["x.coords"].copy(), "x.features": 2 * given["x.features"]})["y"]
    np.testing.assert_allclose(doubled, 2 * first, rtol=1e-6)
    assert len(searches) == 2
    given["x.coords"][:, 1] += 1  # in place
    moved = compiled(given)["y"]
    assert len(searches) == 4
    np.testing.assert_allclose(moved, graph("y", given), rtol=1e-5)


def test_a_refused_cloud_leaves_nothing_stale(rng):
    compiled, given = pm.compile(model(), target="reference"), cloud(rng, 20)
    wanted = compiled(given)["y"]
    for _ in range(2):
        with pytest.raises(pm.FeedError, match="duplicate"):
            compiled(given | {"x.coords": 0 * given["x.coords"]})
    with pytest.raises(pm.ShapeError, match="size 19"):
        compiled(given | {"x.features": given["x.features"][1:]})
    with pytest.raises(pm.FeedError, match=r"'x\.coords' needs a value"):
        compiled({"x.features": given["x.features"]})
    np.testing.assert_array_equal(compiled(given)["y"], wanted)


def test_large_clouds_have_their_steps_run_side_by_side(searches, rng):
    graph, given = model(), cloud(rng, 17_000)
    compiled, wanted = pm.compile(graph, target="cpu"), graph("y", given)
    with pytest.raises(pm.FeedError, match="duplicate") as caught:
        compiled(given | {"x.coords": 0 * given["x.coords"]})
    assert caught.value.at.file == __file__
    for _ in range(2):
        np.testing.assert_allclose(compiled(given)["y"], wanted, rtol=1e-5)
    assert len(searches) == 4


def indexed(formula):
    return lambda y: formula(y.features, *pm.indices(*y.features.dims), y.rows)


def through(template, *extra, **settings):
    def formula(y):
        template(y.features, *extra, out := pm.temp(), **settings)
        return out

    return formula


def scattered(x, r, c, n):
    total = pm.temp(shape=(3, 2))
    pm.scatter_add(total, [pm.cast("int32", x[r, 0] * 50) % 3, c], x[r, c])
    return total


def picked(x, r, c, n):
    return x[pm.argmax(r, x[r, c]), c]


def normalized(y):
    vectors = [np.float32([1, 2])] * 4
    pm.batch_norm_training(y.features, *vectors, out := pm.temp(), pm.temp(), pm.temp())
    return out


FORMULAS = {
    "mean": indexed(lambda x, r, c, n: pm.sum(r, x[r, c]) / n),
    "unbiased": indexed(lambda x, r, c, n: pm.sum(r, pm.square(x[r, c])) / (n - 1)),
    "count": indexed(lambda x, r, c, n: pm.sum(r, x[r, c] > 0) * pm.sum(r, x[r, c])),
    "product": indexed(lambda x, r, c, n: pm.prod(r, 1 + x[r, c] / 8)),
    "least": indexed(lambda x, r, c, n: pm.min(r, x[r, c]) * pm.argmin(r, x[r, c])),
    "logarithm": indexed(lambda x, r, c, n: pm.sum(r, pm.log(x[r, c]) / x[r, c])),
    "softmax over rows": through(pm.softmax, axis=0),
    "histogram": indexed(scattered),
    "batch norm": normalized,
    "product with a matrix": lambda y: y.features @ np.float32([[1, 2, 3], [4, 5, 6]]) + 1,
    "reversed": indexed(lambda x, r, c, n: x[n - 1 - r, c]),
    "differences": lambda y: y.features[(r := pm.index(1, y.rows - 1)), 0] - y.features[r - 1, 0],
    "row numbers": indexed(lambda x, r, c, n: x[r, c] * (r + 1) / n),
    "flattened": lambda y: pm.reshape(y.features, (y.rows * 2,)),
    "gram": lambda y: pm.transpose(y.features) @ y.features,
    "gather": indexed(picked),
}


VARIANTS = {"unbiased", "count", "logarithm"}  # of the mean and the product


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in VARIANTS else name for name in FORMULAS]
)
def test_formulas_over_rows_and_their_gradients_compile_once(name, rng):
    graph = model(FORMULAS[name])
    with graph:
        y = graph["y"]
        at = pm.indices(*y.dims)
        pm.output("loss").write(pm.sum(at, pm.sqrt(1 + y[at] * y[at])))
    graph = pm.grad(graph, "loss", ["w", "x.features"])
    compiled = pm.compile(graph, target="cpu")
    for rows in (12, 31):
        given = cloud(rng, rows)
        got = compiled(given)
        for found, wanted in zip(got.values(), graph(list(got), given)):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)
    assert compiled.compilations == 1 and compiled.needs_exact_rows is None


def test_a_step_may_read_a_formula_over_rows(rng):
    with pm.Node(name="centred") as graph:
        n = pm.parameter("n")
        points, centred = pm.input("points", (n, 3)), pm.temp(shape=(n, 3))
        r, c = pm.indices(n, 3)
        centred[r, c] = points[r, c] - pm.sum(r, points[r, c]) / n
        pm.output("y").write(sp.voxelize(centred, centred, voxel_size=100, reduction="sum").features)
    compiled = pm.compile(graph, target="reference")
    for rows in (5, 30):
        points = rng.normal(50, 1, (rows, 3))
        offsets = points - points.mean(0)
        octants, homes = np.unique(offsets >= 0, axis=0, return_inverse=True)
        wanted = [offsets[homes == k].sum(0) for k in range(len(octants))]
        np.testing.assert_allclose(compiled(points=points)["y"], wanted)


def test_a_model_that_never_reads_its_coordinates_is_compiled_once(rng):
    with pm.Node(name="pointwise") as graph:
        pm.output("y").write(sp.linear(sp.input("x", 2), np.float32([[1, 2]])).features)
    compiled = pm.compile(graph, target="cpu")
    for rows in (30, 7):
        given = cloud(rng, rows)
        np.testing.assert_allclose(compiled(given)["y"][:, 0], given["x.features"] @ [1, 2], rtol=1e-6)
    assert compiled.compilations == 1


@pytest.mark.parametrize("target", TARGETS)
def test_launching_profiling_and_feeding_by_node(target, rng):
    graph, given = model(), cloud(rng, 40)
    compiled, wanted = pm.compile(graph, graph["y"], target), graph("y", given)
    result = compiled.launch({graph[name]: compiled.put(value) for name, value in given.items()})["y"]
    assert result.shape == wanted.shape
    np.testing.assert_allclose(result, wanted, rtol=1e-5)
    with pm.Node(name="double") as double:
        pm.output("z").write(pm.input("y", wanted.shape) * 2)
    np.testing.assert_allclose(pm.compile(double, target=target)(y=result)["z"], 2 * wanted, rtol=1e-5)
    np.testing.assert_allclose(compiled(given, v=2 * graph["v"].init_value)["y"], 2 * wanted, rtol=1e-5)
    assert compiled.profile(given).timings


def test_a_stored_step_must_be_in_the_table(tmp_path, rng):
    graph = model()
    graph["coarser_sites"].op_name = "site_count"
    with pytest.raises(pm.GraphError, match="can't take its operands"):
        pm.pb_load(pm.pb_store(graph, tmp_path))("y", cloud(rng, 5))
    graph["coarser_sites"].op_name = "system"
    with pytest.raises(pm.PmlangError, match="no host step named 'system'"):
        pm.pb_load(pm.pb_store(graph, tmp_path))("y", cloud(rng, 5))


def shapes(rng, count):
    """Lines and sheets of random sizes and directions, one to a batch, and which each is."""
    labels, parts = rng.integers(0, 2, count), []
    for batch, label in enumerate(labels):
        sides = rng.permutation([rng.integers(4, 9), rng.integers(3, 6) if label else 1, 1])
        places = np.argwhere(np.ones(sides)) + rng.integers(0, 20, 3)
        parts.append(np.column_stack([np.full(len(places), batch), places]))
    coords = np.vstack(parts)
    return {"x.coords": coords, "x.features": np.ones((len(coords), 1), np.float32), "target": labels}


@pytest.mark.parametrize("target", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_a_classifier_trains_on_new_clouds_without_recompiling(target, rng):
    with pm.Node(name="classifier") as graph:
        layers = {"w": (8, 3, 3, 3, 1), "v": (8, 2, 2, 2, 8), "head": (2, 8), "bias": (2,)}
        w, v, head, bias = (
            pm.state(name, np.float32(rng.normal(0, 0.2, size))) for name, size in layers.items()
        )
        x = sp.activation(sp.subm_conv3d(sp.input("x", 1), w), "relu")
        x = sp.activation(sp.conv3d(x, v, stride=2), "tanh")
        pm.output("logits").write(sp.linear(sp.global_pool(x, "avg", 16), head, bias))
    trainer = pm.Trainer(pm.create_training_graph(graph, learning_rate=0.3), target)
    trainer.step(shapes(rng, 16))
    for _ in range(80):
        trainer.step(shapes(rng, 16))
    assert trainer.executable.compilations == 1
    assert np.mean(trainer.history[-5:]) < trainer.history[0] / 4
    unseen = shapes(rng, 16)
    labels = unseen.pop("target")
    np.testing.assert_array_equal(trainer.trained(graph)("logits", unseen).argmax(1), labels)


def test_a_network_before_a_step_is_compiled_and_sees_the_state(rng):
    with pm.Node(name="detector") as graph:
        n = pm.parameter("n")
        x, level, scores = pm.input("x", (n, 3)), pm.state("level", np.float32(0)), pm.temp(shape=(n,))
        i, c, d = pm.indices(n, 3, 3)
        hidden = x[i, c]
        for layer in range(4):
            (following := pm.temp())[i, d] = pm.tanh(
                pm.sum([c], hidden * pm.state(f"w{layer}", np.float32(rng.normal(size=(3, 3))))[c, d])
            )
            hidden = following[i, c]
        scores[i] = pm.sum([c], hidden)
        pm.output("y").write(scores[scores > level])
        level.write(level + np.float32(0.25))
    compiled = pm.compile(graph, ["y"], "cpu")
    for call, rows in enumerate((30, 50, 41)):
        given = {"x": rng.normal(size=(rows, 3)).astype(np.float32)}
        wanted = graph("y", {**given, "level": np.float32(call / 4)})
        np.testing.assert_allclose(compiled(given)["y"], wanted, atol=1e-5, strict=True)
    assert len(compiled._executables) == 1


@pytest.mark.parametrize("has_gradient", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_stages_between_steps_pass_on_what_they_share(rng, has_gradient):
    with pm.Node(name="cascade") as graph:
        x, totals = pm.input("x", (pm.parameter("n"), 3)), []
        for stage in range(2):
            for layer in range(4):
                w = pm.state(f"w{stage}{layer}", np.float32(rng.normal(size=(3, 3))))
                pm.matmul(x, w, product := pm.output())
                pm.elem_sin(product, x := pm.output())
            pm.reduce_sum(x, score := pm.output(), axes=1, keepdims=False)
            pm.reduce_sum(x, total := pm.output(), axes=None, keepdims=False)
            pm.masked_select(x, score > -0.5, x := pm.output())
            totals.append(total)
        pm.output("y").write(totals[0] + totals[1] + pm.sum(at := pm.indices(*x.dims), x[at]))
    name = "w00_grad" if has_gradient else "y"
    graph = pm.grad(graph, "y", ["w00"]) if has_gradient else graph
    compiled = pm.compile(graph, [name], "cpu", dynamic="n")
    for rows in (30, 50, 41):
        x, y = torch.tensor(given := rng.normal(size=(rows, 3)).astype(np.float32)), 0
        weights = [torch.tensor(graph[f"w{k // 4}{k % 4}"].init_value, requires_grad=True) for k in range(8)]
        for k, w in enumerate(weights):
            x = torch.sin(x @ w)
            y, x = (y + x.sum(), x[x.sum(1) > -0.5]) if k % 4 == 3 else (y, x)
        (y := y + x.sum()).backward()
        expected = weights[0].grad if has_gradient else y.detach()
        np.testing.assert_allclose(compiled(x=given)[name], expected, 1e-3)
    assert [stage.compilations for stage in compiled._executables.values()] == [1, 1]
    assert ("w00" in {tensor.name for tensor in compiled.program.inputs}) == has_gradient
