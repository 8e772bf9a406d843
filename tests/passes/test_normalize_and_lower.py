import numpy as np
import pytest
from hypothesis import given, settings

import pmlang as pm
from tests.learners import elements, recommender, regression, regression_step
from tests.random_programs import assert_matches, random_programs


def lower(graph, whole=(), **sizes):
    return pm.Lower(whole)(pm.NormalizeGraph(sizes)(graph))


@settings(max_examples=30)
@given(random_programs())
def test_every_granularity_and_its_file_give_the_same_values(tmp_path_factory, case):
    normalized = pm.NormalizeGraph(case.sizes)(case.graph)
    for graph in (case.graph, normalized, pm.Lower({})(normalized), pm.Lower(["sum", "tanh"])(normalized)):
        reloaded = pm.pb_load(pm.pb_store(graph, tmp_path_factory.getbasetemp()))
        assert reloaded.func_hash() == graph.func_hash() and list(reloaded.nodes) == list(graph.nodes)
        for each in (graph, reloaded):
            assert_matches(dict(zip(case.expected, each(list(case.expected), case.feeds))), case.expected)


def test_normalizing_binds_sizes_and_gives_arrays_their_elements():
    original = regression()
    graph = pm.NormalizeGraph({"x": (3,), "unknown": 1})(original)
    assert graph["w"].shape == graph["terms"].shape == (3,) and original["w"].shape == (original["m"],)
    assert not {"i", "last"} & set(graph.nodes)
    assert (
        list(graph["w"].nodes) == ["w(0,)", "w(1,)", "w(2,)"] and graph["terms"]["terms(1,)"].op_name == "mul"
    )
    assert not pm.NormalizeGraph({"m": 3, "populate": False})(original)["w"].nodes


def test_a_size_must_be_given_and_then_holds():
    with pytest.raises(ValueError, match=r"'m' needs a value.*give it with the shapes"):
        pm.Lower({})(regression())
    for graph in (pm.NormalizeGraph({"m": 2})(regression()), lower(regression(), m=2)):
        assert graph("w", x=[1, 2], w=[0, 0], y=1, m=2, mu=0.5).tolist() == [0.5, 1]
        with pytest.raises(ValueError, match="normalized with 2"):
            graph("w", x=[1, 2], w=[0, 0], y=1, m=3)
        for sizes in ({"m": 3}, {"x": (3,)}):
            with pytest.raises(ValueError, match="2"):
                pm.NormalizeGraph(sizes)(graph)


def test_lowered_names_and_order():
    graph = lower(regression(), m=3)
    names = list(graph.nodes)
    assert names[:7] == ["m", "mu", "x/x(0,)", "x/x(1,)", "x/x(2,)", "y", "w/w(0,)"]
    assert names[11:15] == ["terms/terms(2,)", "guess/guess(3,)", "guess/guess(4,)", "error"]
    assert names[-1] == "w0/w(2,)0" and len(names) == len(graph.nodes) == 27
    assert [each.name for each in graph["guess/guess(4,)"].args] == ["terms/terms(2,)", "guess/guess(3,)"]


def test_elements_are_fed_and_fetched_by_name(rng):
    x, w = rng.integers(0, 9, (2, 3))
    feeds = elements("x", x) | elements("w", w) | {"y": 2}
    graph = lower(regression(), m=3)
    results = graph(list(elements("w", w)), feeds)
    assert np.array_equal(results, regression_step(x, 2, w)) and results[0].dtype == np.float64
    assert graph("guess/guess(4,)", feeds).dtype == np.int64
    assert graph("terms/terms(1,)", {"x/x(1,)": 3, "w/w(1,)": 4}) == 12
    assert graph("w/w(0,)", {"slope/slope(0,)": 1, "w/w(0,)": 5}) == 4
    with pytest.raises(ValueError, match=r"'x/x\(1,\)' needs a value"):
        graph("terms/terms(1,)", {"w/w(1,)": 4})
    with pytest.raises(KeyError):
        graph("w/w(3,)", feeds)


@pytest.mark.parametrize(
    ("shape", "axes", "answers"),
    [
        ((2,), [0], [2]),
        ((9,), [0], [16]),
        ((2, 3), [1], [4, 9]),
        ((2, 3), [0], [2, 5, 8]),
        ((2, 3), [1, 0], [10]),
        ((2, 2, 3), [2], [4, 9, 14, 19]),
    ],
)
def test_a_reduction_numbers_its_operands_and_its_nodes(rng, shape, axes, answers):
    with pm.Node(name="g") as graph:
        at = pm.indices(*shape)
        pm.sum([at[axis] for axis in axes], pm.input("x", shape=shape)[at], name="h")
    x = rng.random(shape)
    results = lower(graph)([f"h/h({number},)" for number in answers], x=x)
    np.testing.assert_allclose(results, x.sum(tuple(axes)).reshape(-1))


def test_a_repeated_operand_is_numbered_once():
    with pm.Node(name="g") as graph:
        i, j = pm.indices(2, 2)
        pm.sum([i, j], pm.input("x", shape=3)[i + j], name="h")
    assert list(lower(graph).nodes)[3:] == ["h/h(3,)", "h/h(4,)", "h/h(5,)"]


def test_a_recommender_step(rng):
    x, rated, y, w = rng.random(2), rng.integers(0, 2, 3), rng.random(3), rng.random((3, 2))
    expected = w - 0.5 * np.outer(w @ x * rated - y, x)
    np.testing.assert_allclose(lower(recommender(), m=3, k=2)("w", x=x, rated=rated, y=y, w=w), expected)


def test_an_initial_value_serves_at_every_granularity():
    with pm.Node(name="g") as graph:
        s, i = pm.state("s", init_value=np.array([1, 2], np.float32)), pm.index(0, 1)
        s[i] = s[i] * 2
    assert graph("s").tolist() == lower(graph)("s").tolist() == [2, 4]
    assert lower(graph)(["s/s(0,)", "s/s(1,)"], {"s/s(1,)": 5}) == (2, 10)


@pytest.mark.parametrize(("declared", "casts"), [("float32", 0), ("float64", 2), (None, 2)])
def test_a_write_converts_only_what_may_have_another_type(declared, casts):
    with pm.Node(name="g") as graph:
        x, i = pm.input("x", shape=2, dtype=declared), pm.index(0, 1)
        pm.output("y", shape=2, dtype="float32")[i] = pm.tanh(x[i] * 0.5) + pm.sum([i], x[i])
    lowered = lower(graph)
    assert sum("dtype" in node.kwargs for node in lowered.nodes.values() if node.op_name == "write") == casts
    assert lowered("y", x=[1.0, 2.0]).dtype == np.float32


def test_a_variable_that_a_pass_unlisted_still_lowers():
    graph = regression()
    del graph.nodes["mu"]
    assert lower(graph, m=2)("w", x=[1, 2], w=[0, 0], y=1).tolist() == [1, 2]


def network():
    with pm.Node(name="g") as graph:
        x, w = pm.input("x", shape=(1, 2, 5, 5)), pm.state("w", shape=(3, 2, 3, 3))
        doubled, wide, y = pm.temp("doubled"), pm.output("wide"), pm.output("y")
        pm.elem_add(x, x, doubled)
        pm.conv(doubled, w, wide, pad=1, name="layer")
        pm.relu(wide, y)
    return graph


@pytest.mark.parametrize("whole", [["conv"], ["elem_add", "relu"], ["conv", "elem_add", "relu"]])
def test_supported_templates_stay_whole(rng, tmp_path, whole):
    feeds = {"x": rng.normal(size=(1, 2, 5, 5)), "w": rng.normal(size=(3, 2, 3, 3))}
    lowered = lower(network(), whole)
    kept = [node for node in lowered.nodes.values() if isinstance(node, pm.Template)]
    assert sorted(node.op_name for node in kept) == whole and not any(node.nodes for node in kept)
    for graph in (lowered, pm.pb_load(pm.pb_store(lowered, tmp_path))):
        np.testing.assert_allclose(graph(["y", "wide"], feeds), network()(["y", "wide"], feeds))


def test_a_lowering_past_the_limit_is_refused_with_its_count():
    with pm.Node(name="g") as graph:
        pm.matmul(pm.input("a", shape=(2000, 2000)), pm.input("b", shape=(2000, 2000)), pm.output("c"))
    with pytest.raises(pm.LimitError, match=r"about 16,0\d\d,000,000 operations.*Lower\(\['matmul'\]\)"):
        lower(graph)


@pytest.mark.parametrize(
    "shapes",
    [
        lambda graph: {graph["m"]: 3},
        lambda graph: {"x": 3},
        lambda graph: {"x": [0.5, 1, 2]},
        lambda graph: {"x": (3,), "y": (1,), "mu": (1,)},
    ],
)
def test_sizes_are_described_in_any_natural_way(shapes, rng):
    graph, feeds = regression(), {"x": rng.random(3), "y": 0.5, "w": rng.random(3)}
    lowered = pm.Lower({})(pm.NormalizeGraph(shapes(graph))(graph))
    np.testing.assert_allclose(lowered("w", feeds), regression_step(**feeds))


def test_a_negative_power_of_a_fed_integer_is_a_fraction():
    with pm.Node(name="g") as graph:
        (10 ** -pm.parameter("digits")).set_name("step")
    compiled = pm.compile(graph, ["step"], target="cpu")
    for value in (graph("step", digits=3), lower(graph)("step", digits=3), compiled(digits=3)["step"]):
        assert value == pytest.approx(1e-3)


@pytest.mark.parametrize("sizes", [(3, 4, 2), (1, 1, 1), (3, 1, 2)])
def test_a_backpropagation_step_at_any_size(rng, sizes):
    with pm.Node(name="backprop") as graph:
        a, b, c = map(pm.parameter, "abc")
        x, y = pm.input("x", shape=a), pm.input("y", shape=c)
        first, second = pm.state("first", shape=(b, a)), pm.state("second", shape=(c, b))
        i, j, k = pm.indices(a, b, c)
        hidden = pm.tanh(pm.sum([i], first[j, i] * x[i]))
        error = pm.sum([j], second[k, j] * hidden[j]) - y[k]
        first[j, i] = first[j, i] - pm.sum([k], second[k, j] * error[k]) * (1 - hidden[j] ** 2) * x[i]
    a, b, c = sizes
    x, y, first, second = (rng.random(shape) for shape in (a, c, (b, a), (c, b)))
    hidden = np.tanh(first @ x)
    expected = first - np.outer(second.T @ (second @ hidden - y) * (1 - hidden**2), x)
    for each in (graph, lower(graph, a=a, b=b, c=c)):
        np.testing.assert_allclose(each("first", x=x, y=y, first=first, second=second), expected)


@pytest.mark.parametrize(("combine", "fold"), [("max", np.maximum), ("min", np.minimum)])
def test_a_scatter_of_extremes_keeps_its_integers(combine, fold):
    x, ids = 2**60 + np.array([3, 1, 2]), np.array([1, 0, 0])
    with pm.Node(name="g") as graph:
        values = pm.input("x", shape=3)
        pm.tensor_scatter_elements(values, pm.input("ids", shape=3), values, pm.output("y"), combine=combine)
    expected = x.copy()
    fold.at(expected, ids, x)
    np.testing.assert_array_equal(lower(graph)("y", x=x, ids=ids), expected, strict=True)


def test_the_gradient_of_a_padded_window_under_a_guard_on_data():
    with pm.Node(name="g") as graph:
        x, (i, k) = pm.input("x", shape=3), pm.indices(3, 2)
        window = pm.where(i + k < 3, pm.where(x[i] > 0, x[i + k], 0), 0)
        pm.output("loss").write(pm.sum([i, k], window))
    assert lower(pm.grad(graph, "loss", "x"))("x_grad", x=[1.0, -1, 1]).tolist() == [1, 1, 1]


def test_padding_has_the_declared_type_of_what_it_pads():
    with pm.Node(name="g") as graph:
        a, b, (i,) = pm.input("a", 2, dtype="int32"), pm.input("b", 3, dtype="uint8"), pm.indices(3)
        pm.output("y", 3)[i] = -(pm.where(i < 2, a[i], 0) + b[i])
    assert pm.Lower({})(graph)("y", a=[1, 1], b=[5, 5, 5]).tolist() == [-6, -6, -5]


def test_many_writes_of_one_element_take_linear_room(monkeypatch, rng):
    monkeypatch.setattr("pmlang.passes.lowering.lower.MAX_VERSION_ELEMENTS", 100)
    with pm.Node(name="running") as graph:
        x, y = pm.input("x", shape=60), pm.state("y", np.zeros(60))
        for k in range(60):
            y[k] = y[k // 2] + x[k]
            if k == 30:
                y.latest.set_name("halfway")
    lowered, feeds = pm.Lower({})(graph), {"x": rng.random(60)}
    assert sum(len(array.references) for array in lowered.table.arrays.values()) < 10 * 60
    np.testing.assert_equal(lowered(["y", "halfway"], feeds), graph(["y", "halfway"], feeds))
