import math
import operator
from functools import partial

import numpy as np
import pytest

import pmlang as pm

EVEN, WEIGHTS = {0, 2}, {0: 0.5, 1: 2.0}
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
    (lambda x, n, i, j: 1 if n == 4 else 0, "pm.where"),
    (lambda x, n, i, j: 1 if n != pm.parameter("m") else 0, "pm.where"),
    (lambda x, n, i, j: 1 if n == "relu" else 0, "pm.where"),
    (lambda x, n, i, j: 1 if x == pm.input("z", 4) else 0, "pm.where"),
    (lambda x, n, i, j: 1 if x[i] == x[i] else 0, "pm.where"),
    (lambda x, n, i, j: 1 if n else 0, "is None"),
    (lambda x, n, i, j: 1 if x else 0, "is None"),
    (lambda x, n, i, j: not n, "pm.where"),
    (lambda x, n, i, j: n - 1 or 1, "pm.where"),
    (lambda x, n, i, j: 1 if i % 2 else 0, "pm.where"),
    (lambda x, n, i, j: 1 if pm.sum([i], x[i]) else 0, "pm.where"),
    (lambda x, n, i, j: i in (0, 1), "pm.where"),
    (lambda x, n, i, j: i in {0, 1}, "pm.where"),
    (lambda x, n, i, j: i in EVEN, "pm.where"),
    (lambda x, n, i, j: (n, n + 1) == (4, 5), "pm.where"),
    (lambda x, n, i, j: n in {4, j}, "pm.where"),
    (lambda x, n, i, j: n in set(range(3)), "pm.where"),
    (lambda x, n, i, j: n in {4: 1}.keys(), "pm.where"),  # noqa: SIM118
    (lambda x, n, i, j: i in (n - 1, n), "pm.where"),
    (lambda x, n, i, j: x[i] in (n,), "pm.where"),
    (lambda x, n, i, j: n in (pm.parameter("m"),), "pm.where"),
    (lambda x, n, i, j: n - 1 not in [pm.parameter("m")], "pm.where"),
    (lambda x, n, i, j: [0, 1].count(i), "pm.where"),
    (lambda x, n, i, j: (2, 4).index(n), "pm.where"),
    (lambda x, n, i, j: WEIGHTS.get(i, 1.0), "pm.where"),
    (lambda x, n, i, j: np.array(x[i]).sum(), "pm's functions"),
    (lambda x, n, i, j: sum([i], 1), "pm.sum"),
    (lambda x, n, i, j: i in range(2), "pm.where"),
    (lambda x, n, i, j: n not in [1, 2], "pm.where"),
    (lambda x, n, i, j: x[i] in (0, 1), "pm.where"),
    (lambda x, n, i, j: x[i] in (x[0], x[1]), "pm.where"),
    (lambda x, n, i, j: (i, j) == (0, 0), "pm.where"),
    (lambda x, n, i, j: bool(n == 4), "pm.where"),
    (lambda x, n, i, j: any(x[k] == 0 for k in range(4)), "pm.where"),
    (lambda x, n, i, j: all(x), "pm.where"),
    (lambda x, n, i, j: 3 in x, "pm.max"),
    (lambda x, n, i, j: len(n), "isn't a known number"),
    (lambda x, n, i, j: int(n), "no value"),
    (lambda x, n, i, j: math.trunc(x[i]), "not math's"),
    (lambda x, n, i, j: pow(i, 2, 5), "modulus"),
    (lambda x, n, i, j: operator.delitem(x, 0), "deleted"),
    (lambda x, n, i, j: np.asarray(x).sum(), "pm's functions"),
    (lambda x, n, i, j: sum([i], x[i] * 2), "pm.sum"),
    (lambda x, n, i, j: 2 * sum([i, j], i * j), "pm.sum"),
    (lambda x, n, i, j: (x[j] * x[i + j])[i, j], "pm.temp"),
    (lambda x, n, i, j: pm.sum([pm.index(0, 1)], x[j] * x[i])[i - 1, j], "pm.temp"),
    (lambda x, n, i, j: operator.iadd(pm.state("w", shape=4), x[i]), "give it subscripts"),
    (lambda x, n, i, j: pm.state("w", np.ma.array([1, 2], mask=[0, 1])), "masked"),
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
        assert i in (j, i) and x[i] != None and x[i] in {x[i]: 1} and x not in {i, j}  # noqa: E711
        product = x[i] * x[j]
    assert [each for each in product.args if each == 0] == []  # as a pass might ask


def test_shapes_that_hold_nodes_compare_and_a_node_is_true_outside_a_graph():
    with pm.Node(name="g") as graph:
        n, m = pm.parameter("n"), pm.parameter("m")
        x, z = pm.input("x", shape=(n, m)), pm.input("z", shape=(n, m))
        assert graph and x.shape == z.shape == (n, m) and x.shape != (m, n) and x.shape != (2, 2)
        assert x.shape[:1] not in pm.DEFAULT_SHAPES and x.shape[0] == z.shape[0]
        assert n in x.shape and 1 not in x.shape and x.shape.index(m) == 1 and x.shape.count(1) == 0
        if (
            tuple(x.shape) == (m, n)
            or x.dims == pm.input("w", shape=(m, n)).dims
            or x.shape[:1] + z.shape[1:] != z.shape
        ):
            pytest.fail("different shapes compare equal")
        flat = pm.reshape(pm.reshape(x, z.shape), np.prod(x.shape))
    assert n and x and n != m and [n, m].index(m) == 1
    assert graph(flat, x=np.eye(2)).tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        ("y[0] = x[0]; y[k] = y[k - 1] + x[k]", r"y\[1\], which nothing has written"),
        ("y[i] = pm.where(i > 0, y[i - 1], 0) + x[i]", "scan"),
        ("y[0] = x[0]; y[k] += y[k - 1]", "scan"),
        ("y[0] = 1; y[k] = pm.sum([i], pm.where(i < k, y[i], 0))", "scan"),
        ("y[ids[i]] = y[ids[i]] + 1", r"use \+="),
        ("y.write(y + x)", r"use \+="),
        ("y[ids[i]] /= x[i]", "can land on one element"),
        ("y[i // 2] %= x[i]", "can land on one element"),
        ("whole = pm.temp(shape=4, dtype='int32'); whole[ids[i]] += x[i]; y.write(whole)", "pm.cast"),
    ],
)
def test_a_write_that_would_lose_values_is_refused_with_its_line(program, advice):
    with pm.Node(name="g") as graph:
        x, ids, y = pm.input("x", shape=4), pm.input("ids", shape=4), pm.output("y", shape=4)
        names = {"pm": pm, "x": x, "ids": ids, "y": y, "i": pm.index(0, 3), "k": pm.index(1, 3)}
        exec(compile(program, "program.py", "exec"), names)
    for run in (partial(graph, "y"), pm.compile(graph, target="reference")):
        with pytest.raises(pm.PmlangError, match=advice) as refused:
            run(x=np.ones(4), ids=np.arange(4))
        assert refused.value.at == ("program.py", 1)


def test_division_gives_one_result_for_an_integer_and_an_equal_float():
    with pm.Node(name="g") as graph:
        x, h, i = pm.input("x", shape=4), pm.parameter("h"), pm.index(0, 3)
        pm.output("y")[i] = x[(i / h) * h] + i / h
    for run in (partial(graph, "y"), lambda **feeds: pm.compile(graph, target="reference")(feeds)["y"]):
        assert run(x=[1, 2, 3, 4], h=2).tolist() == run(x=[1, 2, 3, 4], h=2.0).tolist() == [1, 1.5, 4, 4.5]


def ways_to_feed():
    with pm.Node(name="g") as graph:
        pm.output("y").write(pm.input("x", shape=2) + pm.state("w", shape=2))
    compiled, lowered = pm.compile(graph, target="reference"), pm.Lower({})(graph)
    return partial(graph, "y"), partial(lowered, "y"), lambda **feeds: compiled(feeds)["y"]


@pytest.mark.parametrize("name", ["x", "w"])
@pytest.mark.parametrize("masked", [np.ma.array([1.0, 2], mask=[0, 1]), [1.0, np.ma.masked]])
def test_a_masked_array_is_refused(name, masked):
    for run in ways_to_feed():
        with pytest.raises(pm.FeedError, match="masked array"):
            run(**{"x": np.ones(2), "w": np.ones(2), name: masked})


def test_a_masked_constant_is_neither_used_nor_stored(tmp_path):
    with pm.Node(name="g") as graph:
        pm.output("y").write(pm.input("x", shape=2) * np.ma.array([1.0, 2], mask=[0, 1]))
    for use in (partial(graph, "y", x=np.ones(2)), partial(pm.pb_store, graph, tmp_path)):
        with pytest.raises(pm.FeedError, match="masked array"):
            use()


def test_tensors_that_numpy_cannot_read_give_their_values_or_a_cause():
    torch = pytest.importorskip("torch")
    x, w = torch.tensor([1.5, 256], dtype=torch.bfloat16), torch.ones(2, requires_grad=True)
    for run in ways_to_feed():
        assert run(x=x, w=w).tolist() == run(x=w, w=x).tolist() == [2.5, 257]
        for unreadable in (torch.ones(2, device="meta"), torch.ones(2).to_sparse(), list(w)):
            with pytest.raises(pm.FeedError, match="can't be read"):
                run(x=unreadable, w=w)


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
