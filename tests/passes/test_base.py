import numpy as np
import pytest

import pmlang as pm
from tests.learners import regression

FEEDS = {"x": np.array([1.0, 2]), "w": np.array([3.0, 4]), "y": 1}


def granularities():
    normalized = pm.NormalizeGraph({"m": 2})(regression())
    return regression(), normalized, pm.Lower({})(normalized)


class Ascend(pm.Pass):
    """Turns each subtraction between elements into an addition."""

    def apply_pass(self, node, ctx):
        if node.op_name.endswith("sub") and node.name not in ("last", "error"):
            node.op_name = node.op_name.replace("sub", "add")


def test_hooks_run_in_order_on_a_copy():
    class Record(pm.Pass):
        def initialize_pass(self, node, ctx):
            ctx.append("start")
            return node

        def apply_pass(self, node, ctx):
            ctx.append(node.name)
            if node.name == "a":
                del node.graph.nodes["b"]

        def finalize_pass(self, node, ctx):
            ctx.append(node.name.upper())

        def package_pass(self, node, ctx):
            return len(node.nodes)

    with pm.Node(name="g") as graph:
        pm.parameter("a"), pm.parameter("b")
        with pm.Node(name="inner"):
            pm.parameter("c")
    record = Record([])
    assert record(graph) == 2 and "b" in graph.nodes
    assert record.ctx == ["start", "g", "a", "inner", "c", "G", "A", "INNER", "C"]


@pytest.mark.parametrize("level", range(3))
def test_a_users_pass_edits_any_granularity(level, tmp_path):
    graph = granularities()[level]
    edited = Ascend()(graph)
    assert graph("w", FEEDS).tolist() == [-7, -16]
    for each in (edited, pm.pb_load(pm.pb_store(edited, tmp_path))):
        assert each("w", FEEDS).tolist() == pm.compile(each, ["w"], target="reference")(FEEDS)["w"].tolist()
        assert each("w", FEEDS).tolist() == [13, 24]


@pytest.mark.parametrize("level", range(3))
def test_a_pass_that_changes_nothing_keeps_the_hash(level):
    graph, seen = granularities()[level], []
    assert pm.register_pass(lambda node, ctx: seen.append(node))(graph).func_hash() == graph.func_hash()
    counter = pm.CountNodes()
    counter(graph)
    assert counter.ctx["count"] == len(seen) and counter.ctx["global"] == 1
    assert counter.ctx["regression"] == len(graph.nodes)


def test_a_pass_adds_removes_and_annotates_scalar_nodes(tmp_path):
    @pm.register_pass(name="halve")
    def halve(node, ctx):
        node.kwargs["colour"] = "red"
        if node.name == "error":
            node.args = ((node.args[0] / 2).set_name("half"), node.args[1])
        if node.name == "m":
            del node.graph.nodes["m"]

    edited = pm.pb_load(pm.pb_store(halve(granularities()[2]), tmp_path))
    names = list(edited.nodes)
    assert pm.pass_registry["halve"] is halve and names.index("half") < names.index("error")
    assert "m" not in edited.nodes and edited["error"].kwargs["colour"] == "red"
    assert edited("w", FEEDS).tolist() == [-1.5, -5] and edited("guess", FEEDS).tolist() == [11]


def test_an_edit_outside_a_pass_takes_effect_too():
    lowered = granularities()[2]
    lowered["error"].args = (1, 0)
    assert lowered("w", FEEDS).tolist() == [2, 2]


@pytest.mark.parametrize("formula", [lambda x: pm.func_op(np.sort, x), lambda x: x * 1j])
def test_passes_take_a_normalized_graph_that_has_no_scalar_form(formula):
    with pm.Node(name="g") as graph:
        pm.output("y").write(formula(pm.input("x", shape=2)))
    normalized, counter = pm.NormalizeGraph({})(graph), pm.CountNodes()
    visited = pm.register_pass(lambda node, ctx: None)(counter(normalized))
    assert counter.ctx["count"] == len(normalized.nodes) + 1
    np.testing.assert_array_equal(visited("y", x=[2, 1]), graph("y", x=[2, 1]))
    with pytest.raises(pm.UnsupportedError):
        pm.Lower({})(normalized)


def activation():
    with pm.Node(name="g") as graph:
        hidden = pm.temp("hidden")
        pm.leaky_relu(pm.input("x", shape=(1, 2)), hidden, alpha=0.5, name="act")
        pm.output("y").write(hidden * 2)
    return graph


def editing(**attributes):
    """A pass that sets attributes of the node "act"."""
    return pm.register_pass(lambda node, ctx: node.name == "act" and vars(node).update(attributes))


@pytest.mark.parametrize("prepare", [lambda graph: graph, pm.NormalizeGraph({})])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"kwargs": {"alpha": 0.25}}, [-4, 2]),
        ({"op_name": "elem_tanh"}, 2 * np.tanh([-8, 1])),
        ({"op_name": "my_label", "kwargs": {"alpha": 0.5, "colour": "red"}}, [-8, 2]),
    ],
)
def test_an_edited_template_runs_again(prepare, edit, expected, tmp_path):
    edited = editing(**edit)(prepare(activation()))
    assert edited["act"].op_name == edit.get("op_name", "leaky_relu")
    for each in (edited, pm.pb_load(pm.pb_store(edited, tmp_path)), pm.Lower({})(edited)):
        np.testing.assert_allclose(each("y", x=[[-8.0, 1]]), [expected])


def test_a_template_that_cannot_run_again_refuses_an_edit():
    with pm.Node(name="outer") as nested:
        activation()
    with pytest.raises(pm.UnsupportedError, match="nodes in its body"):
        editing(kwargs={"alpha": 0.25})(nested)
    with pytest.raises(pm.UnsupportedError, match="before lowering"):
        editing(kwargs={"alpha": 0.25})(pm.Lower(["leaky_relu"])(activation()))


def test_slips_in_writing_a_pass_are_named():
    class Misnamed(pm.Pass):
        def apply(self, node, ctx):
            pass

    with pytest.raises(pm.GraphError, match="'apply', and none of the hooks"):
        Misnamed()(activation())
    with pytest.raises(TypeError, match=r"Ascend\(\)\(graph\)"):
        Ascend(activation())


@pytest.mark.parametrize("granularity", range(3))
def test_asking_questions_of_nodes_changes_nothing(granularity):
    with pm.Node(name="g") as graph:
        x = pm.input("x", shape=pm.parameter("n"))
        (i,) = pm.indices(x.shape[0])
        pm.output("y")[i] = x[i] * 2
    for step in [pm.NormalizeGraph({"n": 2}), pm.Lower({})][:granularity]:
        graph = step(graph)

    class Curious(pm.Pass):
        def apply_pass(self, node, ctx):
            assert not hasattr(node, "my_tag") and node != node.graph and node != 0
            siblings = list(node.graph.nodes.values()) if node.graph else [node]
            assert [each for each in siblings if each != node] == [
                each for each in siblings if each is not node
            ]
            assert all(each != node for each in node.args)

    asked = Curious()(graph)
    assert list(asked.nodes) == list(graph.nodes)
    assert asked("y", x=[1, 2]).tolist() == [2, 4]
