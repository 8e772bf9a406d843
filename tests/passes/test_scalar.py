import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings

import pmlang as pm
from pmlang.passes import scalar
from pmlang.passes.lowering import as_ordinary
from pmlang.passes.scalar import FoldConstants, RemoveDeadOperations, ShareSubexpressions, scalar_statistics
from tests.learners import regression
from tests.random_programs import assert_matches, random_programs


def lowered(graph, sizes=None, whole=()):
    return pm.Lower(whole)(pm.NormalizeGraph(sizes)(graph))


def cleaned(graph):
    return RemoveDeadOperations()(ShareSubexpressions()(FoldConstants()(graph)))


@settings(max_examples=40)
@given(random_programs())
def test_passes_change_no_value_and_no_type(case):
    before = lowered(case.graph, case.sizes)
    after = cleaned(before)
    feeds = {name: value for name, value in case.feeds.items() if name in before.table.variables}
    results = dict(zip(case.expected, after(list(case.expected), feeds)))
    assert_matches(results, case.expected)
    for name, value in results.items():
        np.testing.assert_array_equal(value, before(name, feeds), strict=True)
    assert set(after.nodes) <= set(before.nodes) and len(cleaned(after).nodes) == len(after.nodes)


def test_constants_fold_through_writes_and_keep_their_type():
    with pm.Node(name="g") as graph:
        x, t, i = pm.input("x", shape=3), pm.temp("t", shape=3), pm.index(0, 2)
        t[i] = i + 0.5
        pm.output("y")[i] = x[i] * pm.sum([i], pm.sqrt(t[i]), name="total")
    before = lowered(graph)
    after, x = FoldConstants()(before), np.ones(3, np.float32)
    assert scalar_statistics(before).counts == {"sqrt": 3, "mul": 3, "add": 2}
    assert scalar_statistics(after).counts == {"mul": 3}
    np.testing.assert_array_equal(after("y", x=x), before("y", x=x), strict=True)
    assert after("total") == pytest.approx(np.sqrt([0.5, 1.5, 2.5]).sum())


def test_a_check_that_fails_is_not_folded_away():
    with pm.Node(name="g") as graph:
        ids, i = pm.temp("ids", shape=2), pm.index(0, 1)
        ids[i] = 5 * i
        pm.output("y")[i] = pm.input("x", shape=3)[ids[i]]
    after = cleaned(lowered(graph))
    assert after("y/y(0,)", x=np.arange(3) + 7) == 7
    with pytest.raises(pm.SubscriptError, match="position 5"):
        after("y", x=np.arange(3))


def test_equal_work_is_shared_and_unequal_work_is_not():
    with pm.Node(name="g") as graph:
        a, b = pm.input("a"), pm.input("b")
        first, second = pm.exp(a * b + 1), pm.exp(b * a + 1, name="second")
        pm.output("y").write(first + second + (a - b) * (b - a) + (a + 1) * (a + 1.0))
    after = ShareSubexpressions()(lowered(graph))
    assert scalar_statistics(after).counts == {"add": 6, "mul": 3, "sub": 2, "exp": 1}
    assert "second" not in after.nodes and after("second", a=1, b=2) == np.exp(3)


def test_dead_operations_go_and_the_rest_is_stored_and_walked(tmp_path):
    with pm.Node(name="g") as graph:
        x, i, j = pm.input("x", shape=(3, 4)), pm.index(0, 2), pm.index(0, 3)
        sums = pm.sum([j], x[i, j] * 2, name="sums")
        pm.output("y").write(sums[1] + 1)
        pm.output("z")[i] = pm.exp(sums)
    before, x = lowered(graph), np.arange(12.0).reshape(3, 4)
    after = RemoveDeadOperations(["y"])(before)
    assert scalar_statistics(after).counts == {"mul": 4, "add": 4}
    assert [name for name in after.nodes if name.startswith("sums")] == [
        f"sums/sums({k},)" for k in (11, 12, 13)
    ]
    assert pm.pb_load(pm.pb_store(after, tmp_path))("y", x=x) == 45
    assert pm.register_pass(lambda node, ctx: None)(after)("y", x=x) == 45
    ordinary, outputs = as_ordinary(after)
    assert outputs == ["y"] and ordinary("y", x=x) == 45
    assert scalar_statistics(before).counts["exp"] == 3


def test_nodes_that_were_kept_whole_still_run(rng):
    with pm.Node(name="g") as graph:
        x, i = pm.input("x", shape=3), pm.index(0, 2)
        pm.exp(x[i])
        total = pm.sum([i], (x[i] + 1) * (x[i] + 1))
        pm.output("y")[i] = x[i] * total
    after, x = cleaned(lowered(graph, whole=["sum"])), rng.normal(size=3)
    assert after.table.operation_count == 9
    np.testing.assert_allclose(after("y", x=x), x * ((x + 1) ** 2).sum())


@pytest.mark.parametrize("m", [4, 512])
def test_statistics_agree_with_networkx(m):
    graph = lowered(regression(), {"m": m})
    statistics, exported = scalar_statistics(graph), scalar.to_networkx(graph)
    halvings = [m >> k for k in range(m.bit_length())]
    assert statistics.widths == (*halvings, 1, m, m, m) and statistics.operations == 5 * m
    assert nx.dag_longest_path_length(exported) == statistics.depth + 1  # the write
    assert list(exported) == list(graph.nodes) and exported.has_edge("y", "error", 1)


def test_refusals(monkeypatch):
    with pytest.raises(pm.GraphError, match="apply NormalizeGraph and Lower"):
        FoldConstants()(regression())
    with pytest.raises(pm.UnknownNameError, match="'error'"):
        RemoveDeadOperations(["eror"])(lowered(regression(), {"m": 2}))
    monkeypatch.setattr(scalar, "MAX_NETWORKX_NODES", 10)
    with pytest.raises(pm.LimitError, match="to_networkx takes 10"):
        scalar.to_networkx(lowered(regression(), {"m": 4}))
