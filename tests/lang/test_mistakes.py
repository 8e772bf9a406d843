import operator

import numpy as np
import pytest

import pmlang as pm

MISTAKES = [
    (lambda x, n, i, j: x[i] / max(n, 1e-6), "pm.maximum"),
    (lambda x, n, i, j: min(x), "pm.minimum"),
    (lambda x, n, i, j: 1 if n > 10 else x[i], "pm.where"),
    (lambda x, n, i, j: 1 if x[i] == 3 else 0, "pm.where"),
    (lambda x, n, i, j: 1 if x[i] != 3 else 0, "pm.where"),
    (lambda x, n, i, j: 1 if x[0] != 3 else 0, "pm.where"),
    (lambda x, n, i, j: 1 if i == 0 else x[i], "pm.where"),
    (lambda x, n, i, j: 1 if i == j else 0, "pm.where"),
    (lambda x, n, i, j: x[i] == 1 or x[i] == 3, "pm.where"),
    (lambda x, n, i, j: x[i] if (x[i] > 0) & (x[i] < 5) else 0, "pm.where"),
    (lambda x, n, i, j: x[i] if ~(x[i] == 0) else 0, "pm.where"),
    (lambda x, n, i, j: 0 if pm.isnan(x[i]) else x[i], "pm.where"),
    (lambda x, n, i, j: 0 if pm.equal(x[i], 9) else x[i], "pm.where"),
    (lambda x, n, i, j: 0 if pm.input("y") == 0 else x[i], "pm.where"),
    (lambda x, n, i, j: 1 if x[i] else 0, "pm.where"),
    (lambda x, n, i, j: pm.Lower({})([x]), "takes a graph"),
    (lambda x, n, i, j: np.exp(x[i]), "use pm.exp"),
    (lambda x, n, i, j: np.maximum(0, x[i]), "use pm.maximum"),
    (lambda x, n, i, j: [1, 2, 3, 4][i], "pm.variable"),
    (lambda x, n, i, j: np.arange(4)[i + 1], "pm.variable"),
    (lambda x, n, i, j: x[i] * None, "lack a return"),
    (lambda x, n, i, j: x[i] * pm.indices(4), "unpack"),
    (lambda x, n, i, j: pm.index(4), "pm.indices"),
    (lambda x, n, i, j: pm.index(0, 3, step=2), "did you mean 'stride'"),
    (lambda x, n, i, j: pm.input("y", 4, dtpye="float32"), "did you mean 'dtype'"),
    (lambda x, n, i, j: pm.state("w", shape=4, init=np.ones(4)), "did you mean 'init_value'"),
    (lambda x, n, i, j: pm.sum([i], x[i], type="float64"), "did you mean 'dtype'"),
    (lambda x, n, i, j: pm.state("w", (4,)), "write shape="),
    (lambda x, n, i, j: pm.state("w", 4), "write shape="),
    (lambda x, n, i, j: pm.state("w", n), "write shape="),
]


@pytest.mark.parametrize(("mistake", "advice"), MISTAKES)
def test_python_that_would_mean_something_else_is_refused_with_its_line(mistake, advice):
    with pm.Node(name="g"), pytest.raises(pm.PmlangError, match=advice) as refused:
        mistake(pm.input("x", shape=4), pm.parameter("n"), *pm.indices(4, 4))
    assert refused.value.at == (__file__, mistake.__code__.co_firstlineno)


def test_nodes_are_still_found_by_identity():
    with pm.Node(name="g"):
        x = pm.input("x", shape=4)
        i, j = pm.indices(4, 4)
        assert [i, j].index(j) == 1 and i not in (j, x[j])
        assert i in (0, j, i) and 0 not in (i, j) and x[i] != None  # noqa: E711
        product = x[i] * x[j]
    assert [each for each in product.args if each == 0] == []  # as a pass might ask


def test_other_keywords_and_tuples_of_values_are_kept():
    with pm.Node(name="g") as graph:
        w = pm.state("w", init_value=(1, 2), unit="metres")
    assert graph(w).tolist() == [1, 2] and w.kwargs["unit"] == "metres"


OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne"


@pytest.mark.parametrize("apply", [getattr(operator, name) for name in OPERATORS.split()])
@pytest.mark.parametrize("left", [np.int8(3), np.array(3, np.int8), np.int8([3, 2, 1])])
def test_numpy_values_may_stand_left_of_a_node(apply, left):
    values = np.int8([1, 2, 3])
    with pm.Node(name="g") as graph:
        result = apply(left, pm.input("x", shape=3))
    np.testing.assert_array_equal(graph(result, x=values), apply(left, values))


def test_a_variable_from_outside_the_graph_is_pointed_out():
    x = pm.input("x", shape=4)
    with pm.Node(name="g") as graph:
        pm.output("y").write(x + 1)
    with pytest.raises(KeyError, match="made outside the graph"):
        graph("y", x=np.ones(4))


def test_a_file_s_own_path_may_be_given_to_store_a_graph(tmp_path):
    with pm.Node(name="g") as graph:
        pm.output("y").write(round(pm.input("x")))
    assert pm.pb_store(graph, tmp_path / "model.srdfg") == tmp_path / "model.srdfg"
    assert pm.pb_load(tmp_path / "model.srdfg")("y", x=2.5) == 2


def test_a_template_that_returns_its_result_is_told_to_write_it():
    class twice(pm.Template):
        def define_graph(self, x):
            return x * 2

    with pm.Node(name="g") as graph:
        pm.output("y").write(twice(pm.input("x", shape=2)))
    with pytest.raises(pm.GraphError, match="leave through writes"):
        graph("y", x=np.ones(2))
