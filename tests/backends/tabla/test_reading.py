import json

import numpy as np
import pytest
import scipy.special

import pmlang as pm
from pmlang.backends import tabla
from tests.learners import recommender

ERRORS = {
    "linear": lambda h, y: h - y,
    "logistic": lambda h, y: scipy.special.expit(h) - y,
    "svm": lambda h, y: -y * (y * h > 1),
}


@pytest.mark.parametrize("name", ["linear_3", "linear_55", "logistic_3", "logistic_54", "svm_3", "svm_54"])
def test_published_regressions(shared_data, rng, name):
    kind, size = name.split("_")
    x, w = rng.uniform(1, 2, (2, int(size)))
    program = tabla.compile_graph(shared_data / "polymath" / "tabla" / f"{name}.json")
    outputs = program.simulate({"x": x, "w": w, "y": 2, "mu": 0.1}).outputs
    assert list(outputs) == ["w"]
    np.testing.assert_allclose(outputs["w"], w - 0.1 * ERRORS[kind](x @ w, 2) * x)


def test_published_recommender(shared_data, rng):
    shapes = {"x": 2, "r": 3, "y": 3, "w": (3, 2)}
    given = {name + side: rng.normal(size=shape) for name, shape in shapes.items() for side in "12"}
    program = tabla.compile_graph(shared_data / "polymath" / "tabla" / "reco_2.json")
    outputs = program.simulate(given | {"mu": 0.1}).outputs
    for own, other in ("12", "21"):
        w, x = given["w" + own], given["x" + other]
        after = w - 0.1 * np.outer(w @ x * given["r" + own] - given["y" + own], x)
        np.testing.assert_allclose(outputs["w" + own], after)


def through_file(graph, sizes, feeds, folder):
    pm.generate_tabla(graph, sizes, folder / "graph.json")
    return tabla.compile_graph(folder / "graph.json").simulate(feeds).outputs


def test_generated_files_come_back(tmp_path, rng):
    feeds = {
        name: rng.normal(size=shape) for name, shape in {"x": 2, "rated": 3, "y": 3, "w": (3, 2)}.items()
    }
    outputs = through_file(recommender(), {"m": 3, "k": 2}, feeds | {"mu": 0.5}, tmp_path)
    np.testing.assert_allclose(outputs["w"], recommender()("w", feeds))


def test_a_result_whose_variable_the_file_hides_is_not_guessed(tmp_path):
    with pm.Node(name="g") as graph:
        s, i = pm.state("s", shape=3), pm.index(0, 2)
        s[i] = s[2 - i] + pm.cast("int8", s[i] * 0.5)
    outputs = through_file(graph, {}, {"s": np.array([1.0, 3, 5])}, tmp_path)
    assert {name: each.tolist() for name, each in outputs.items()} == {"output": [5, 4, 3]}


def node(number, operation, *parents, **fields):
    return {"id": number, "operation": operation, "parents": parents, **fields}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node(3, "+", 2, 9)], "parent 9, which isn't there"),
        ([node(3, "+", 2, 3)], "depends on itself"),
        ([node(3, "+", 2)], "add takes 2"),
        ([node(3, "frobnicate", 2)], "unknown operation"),
        ([node(3, "+", 2, 0)], "reads the source"),
        ([node(3, "cast", 2, to="object")], "needs a type"),
        ([node(3, "neg", 2), node(3, "neg", 2)], "two nodes have the id 3"),
        ([node(3, "w[999999999]", 0, dataType="model")], "only 1 of its elements"),
        ([node(3, "x[0]", 0, dataType="input")], "one rank"),
        ([{"id": 3}], "lacks"),
    ],
)
def test_damaged_files(tmp_path, nodes, message):
    nodes = [node(0, "source"), node(1, "sink", 3), node(2, "x", 0, dataType="input"), *nodes]
    (tmp_path / "graph.json").write_text(json.dumps(nodes))
    with pytest.raises(pm.FileFormatError, match=message):
        tabla.read_graph(tmp_path / "graph.json")
