import threading
import weakref

import numpy as np
import pytest

import pmlang as pm
from pmlang.lang.binding import final_outputs
from pmlang.lang.structure import uncollected
from tests.learners import regression, regression_step


def test_one_graph_serves_any_sizes_and_leaves_its_feeds_alone(rng):
    graph = regression()
    for size in (4, 2, 1, 9):
        feeds = {"x": rng.random(size), "y": 0.5, "w": rng.random(size)}
        before = {name: np.copy(value) for name, value in feeds.items()}
        np.testing.assert_allclose(graph("w", feeds), regression_step(**before))
        np.testing.assert_equal(feeds, before)


def test_a_call_keeps_none_of_its_feeds():
    x = np.ones(3)
    alive = weakref.ref(x)
    with uncollected():
        regression()("w", x=x, w=np.ones(3), y=1)
        del x
        assert alive() is None


def test_each_operator_adds_one_child_and_subscripts_are_shared():
    counter = pm.CountOpTypes()
    counter(regression())
    expected = {"regression": 1, "parameter": 2, "input": 2, "state": 1, "index": 1, "sum": 1, "write": 1}
    assert counter.op_types == expected | {"sub": 2, "var_index": 3, "slice_mul": 3, "slice_sub": 1}
    assert {"x(i,)", "w(i,)", "slope('i',)", "w0"} <= set(regression().nodes)


def test_a_node_joins_the_given_graph_else_the_open_one_else_its_operands():
    outer, other = pm.Node(name="outer"), pm.Node(name="other")
    with outer:
        a = pm.parameter("a", default=2)
        elsewhere = pm.parameter("b", graph=other)
        with pm.Node(name="inner") as inner:
            doubled = (a * 2).set_name("doubled")
    assert (a.graph, elsewhere.graph, doubled.graph, (a + 1).graph) == (outer, other, inner, outer)
    assert pm.parameter("free").graph is None
    assert outer("inner/doubled") == outer(doubled) == 4


def test_threads_each_hold_their_own_graph_open():
    barrier, graphs = threading.Barrier(2), {}

    def build(name):
        with pm.Node(name=name) as graphs[name]:
            barrier.wait()
            pm.parameter(name)
            barrier.wait()

    threads = [threading.Thread(target=build, args=(name,)) for name in "ab"]
    [each.start() for each in threads]
    [each.join() for each in threads]
    assert {name: list(graph.nodes) for name, graph in graphs.items()} == {"a": ["a"], "b": ["b"]}


def test_renaming_keeps_the_position_and_refuses_a_taken_name():
    with pm.Node(name="g") as graph:
        a, _ = pm.parameter("a"), pm.parameter("b")
    a.name = "W:0"
    assert list(graph.nodes) == ["W:0", "b"] and graph["W:0"] is a
    with pytest.raises(ValueError, match="already has a node named 'b'"):
        a.set_name("b")
    assert a.name == "W:0"


@pytest.mark.parametrize("declared_first", [True, False])
def test_a_variable_may_have_the_name_of_a_write(declared_first):
    with pm.Node(name="g") as graph:
        w, i = pm.state("w", shape=2), pm.index(0, 1)
        other = pm.input("w0", shape=2) if declared_first else None
        w[i] = w[i] + 1
        w[i] = w[i] * (other if declared_first else pm.input("w0", shape=2))[i]
    for each in (graph, pm.Lower({})(graph)):
        assert each("w", w=[1, 2], w0=[10, 100]).tolist() == [20, 300]


def test_equality_adds_a_node_only_if_it_is_used():
    with pm.Node(name="g") as graph:
        n, x = pm.parameter("n"), pm.input("x", shape=3)
        i, j = pm.indices(3, 3)
        count = len(graph.nodes)
        assert n == n and n not in [x, i] and j not in [i]
        assert len(graph.nodes) == count
        twos, eye = (x[i] == 2).set_name("twos"), pm.where(i == j, 1, 0)
    assert graph(twos, x=[1, 2, 3]).tolist() == [False, True, False]
    np.testing.assert_array_equal(graph(eye), np.eye(3))


def test_any_node_may_be_fed_and_only_what_is_needed_must_be():
    graph = regression()
    assert graph("guess", x=[1, 2], w=[3, 4]).tolist() == [11]
    assert graph("w", x=[1, 2], w=[3, 4], error=2).tolist() == [1, 0]
    assert graph("guess", terms=[5, 6], m=2).tolist() == [11]


def test_the_same_program_hashes_the_same_and_another_does_not():
    first, second = regression(), regression()
    assert first.func_hash() == second.func_hash() == pm.Pass()(first).func_hash()
    second["mu"].kwargs["default"] = 0.5
    assert first.func_hash() != second.func_hash()


def test_a_long_chain_needs_no_recursion(tmp_path):
    with pm.Node(name="chain") as graph:
        total = x = pm.input("x")
        for _ in range(3000):
            total = total + x
        total.set_name("total")
    lowered = pm.pb_load(pm.pb_store(pm.Lower({})(graph), tmp_path))
    assert graph("total", x=2) == graph("total", x=np.float32(2)) == lowered("total", x=2) == 6002


def test_a_graph_prints_as_its_formulas():
    text = repr(regression())
    assert "terms = x[i] * w[i]" in text and "guess = sum([i], terms)" in text and "state w[m]" in text


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda g: g("gues"), KeyError, "did you mean 'guess'"),
        (lambda g: g("w", z=1), KeyError, "no node named 'z'"),
        (lambda g: g(regression()["w"]), RuntimeError, "doesn't belong"),
        (lambda g: g(3), ValueError, "fetches must be"),
        (lambda g: g([3]), ValueError, "a node or its name"),
        (lambda g: g("w", [1]), ValueError, "must be a mapping"),
        (lambda g: g("w", {3: 1}), ValueError, "a node or its name"),
        (lambda g: g("w", {"y": 1, g["y"]: 1}), ValueError, "twice"),
        (lambda g: g("w", {"y": 1}, y=1), ValueError, "twice"),
        (lambda g: g("w", x=[1], w=[1]), ValueError, "'y' needs a value"),
        (lambda g: g("w", x=[1, 2], w=[1], y=1), ValueError, "'m' is 2 in 'x'"),
        (lambda g: g("w", x=[1, 2], w=[1, 2], y=1, m=3), ValueError, "'m' is 3 as given"),
        (lambda g: g("w", x=[[1, 2]], w=[1, 2], y=1), ValueError, r"given an array of shape \(1, 2\)"),
        (lambda g: g("w", x=["a"], w=[1], y=1), ValueError, "takes numbers"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(regression())


class gain(pm.Template):
    def define_graph(self, source, result, factor=2):
        k = pm.index(0, source.shape[0] - 1, name="k")
        result[k] = (source[k] * factor).set_name("scaled")


def test_a_template_is_one_child_followed_by_its_last_write():
    with pm.Node(name="g") as graph:
        u, y = pm.input("u", shape=pm.parameter("n")), pm.output("y")
        template = gain(u, y, factor=3, name="amp")
    assert list(graph.nodes) == ["n", "u", "y", "amp", "y0"]
    assert (template.op_name, template.args, template.kwargs) == ("gain", (u, y), {"factor": 3})
    assert {"n", "u", "y", "scaled", "y0"} <= set(template.nodes)
    assert (template.inputs, template.outputs, template.signature) == ((u,), (y,), ("gain", (1,), (1,)))
    assert graph("y", u=[1, 2]).tolist() == [3, 6]
    lowered = pm.Lower({})(pm.NormalizeGraph({"n": 2})(graph))
    assert list(lowered.nodes)[-3:] == ["amp/scaled/scaled(1,)", "y0/y(0,)0", "y0/y(1,)0"]


def test_a_template_on_free_variables_is_a_graph():
    template = gain(pm.input("k", shape=pm.parameter("n")), pm.output("y"))
    assert template.graph is None
    template = gain(pm.input("u", shape=pm.parameter("n")), pm.output("y"))
    lowered = pm.Lower({})(pm.NormalizeGraph({"n": 2})(template))
    assert template("y", u=[1, 2]).tolist() == lowered("y", u=[1, 2]).tolist() == [2, 4]


def test_runaway_nesting_is_refused():
    class forever(pm.Template):
        def define_graph(self, x):
            forever(x)

    with pytest.raises(pm.LimitError, match="nest more than"):
        forever(pm.input("x"))


@pytest.mark.parametrize("lowered", [False, True])
def test_fetches_and_context_may_be_keywords(lowered):
    graph = pm.Lower({})(pm.NormalizeGraph({"m": 2})(regression())) if lowered else regression()
    feeds = {"x": np.array([1.0, 2]), "y": 0.5, "w": np.array([3.0, 4])}
    for call in (graph, graph.run):
        np.testing.assert_allclose(call(fetches="w", context=feeds), regression_step(**feeds))
    with pytest.raises(pm.FeedError, match="what to fetch"):
        graph(**feeds)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda graph: graph("w", x=graph["w"]), "given the node 'w'"),
        (lambda graph: graph["x"].set_name(3), "must be a string"),
        (list, r"children are in \.nodes"),
        (pm.Lower, r"Lower\(\{\}\)\(graph\)"),
        (pm.NormalizeGraph, "make the pass first"),
        (lambda graph: pm.CountNodes()(graph.name), "takes a graph, not a str"),
        (lambda graph: pm.pb_store(".", graph), "takes a graph, not a str"),
        (lambda graph: pm.FuseOps(["Conv", "Relu"]), "list of chains"),
    ],
)
def test_a_misused_graph_is_explained(misuse, words):
    with pytest.raises(pm.PmlangError, match=words):
        misuse(regression())


def test_final_outputs_leave_out_those_between_layers():
    with pm.Node(name="g") as graph:
        hidden, result = pm.output("hidden"), pm.output("result")
        pm.relu(pm.input("x", shape=3), hidden)
        pm.softmax(hidden, result)
    assert final_outputs(graph) == ["result"]
