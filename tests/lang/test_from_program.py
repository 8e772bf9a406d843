import numpy as np
import pytest

import pmlang as pm
from pmlang.ir import Checked, Program, Role, Site, Statement, Tensor, Write, affine, box, build
from pmlang.ir.dtypes import FLOAT64, INT64

IDS, VALUES = np.array([2, -1, 0, 2, 9]), np.array([1.0, 2.0, 3.0, 4.0, 5.0])


def guarded_scatter(combine, shape):
    """out[ids[i]] = values[i] where ids[i] is a position of out, onto a base of 2."""
    ids, values = Tensor("ids", (5,), INT64), Tensor("values", (5,), FLOAT64)
    axes = box((5,))
    position = build.load(ids, axes)
    guard = build.all_of([build.apply("ge", position, affine(0)), build.apply("lt", position, affine(3))])
    subscripts = tuple(affine(Checked(position, extent, Site("out", 0))) for extent in shape)
    out = Tensor("out", shape, FLOAT64)
    write = Write(subscripts, build.constant(2, FLOAT64), combine, guard)
    statement = Statement(out, axes, build.load(values, axes), write)
    return Program("scatter", dict.fromkeys([ids, values], Role.DATA), (statement,), {"out": out})


@pytest.mark.parametrize(
    ("combine", "array", "scalar"),
    [("add", [5, 2, 7], 10), ("mul", [6, 2, 8], 24), ("min", [2, 2, 1], 1), (None, [3, 2, 4], 4)],
)
def test_a_guarded_write_leaves_out_the_refused_points(combine, array, scalar):
    for expected in (array, scalar):
        graph = pm.to_graph(guarded_scatter(combine, np.shape(expected)))
        np.testing.assert_array_equal(graph("out", ids=IDS, values=VALUES), expected)


def test_the_gradient_of_a_padded_lookup_survives_the_round_trip():
    with pm.Node(name="lookup") as graph:
        table, ids = pm.input("table", shape=(3,)), pm.input("ids", shape=(5,), dtype="int64")
        (i,) = pm.indices(5)
        is_real = (ids[i] >= 0) & (ids[i] < 3)
        pm.output("loss").write(pm.sum([i], pm.where(is_real, table[ids[i]], 0.0) * (i + 1)))
    program = pm.to_program(pm.grad(graph, "loss", ["table"])).program
    gradient = pm.to_graph(program)("table_grad", table=np.ones(3), ids=IDS)
    np.testing.assert_array_equal(gradient, [3, 0, 5])


def test_a_write_over_an_empty_range_keeps_its_base():
    with pm.Node(name="empty") as graph:
        x, y = pm.input("x", shape=(2,)), pm.output("y", shape=(2,))
        i = pm.index(5, 4)
        y.write(x)
        y[i] = x[i] + 1
    assert pm.to_graph(pm.to_program(graph).program)("y", x=[1, 2]).tolist() == [1, 2]


def test_a_gradient_keeps_a_guard_that_depends_on_the_data():
    with pm.Node(name="next") as graph:
        x, (i,) = pm.input("x", shape=3), pm.indices(3)
        pm.output("loss").write(pm.sum([i], pm.where((i < 2) & (x[i] > 0), x[i + 1], 0)))
    derived, x = pm.grad(graph, "loss", ["x"]), np.float32([1, -1, 1])
    for each in (derived, pm.to_graph(pm.to_program(derived).program), pm.Lower({})(derived)):
        assert each("x_grad", x=x).tolist() == [0, 1, 0]
    for target in ("cpu", "gpu"):
        assert pm.compile(derived, ["x_grad"], target)(x=x)["x_grad"].tolist() == [0, 1, 0]
