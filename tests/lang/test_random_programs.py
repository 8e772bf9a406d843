import pickle

import numpy as np
from hypothesis import given, settings

import pmlang as pm
from pmlang.ir.verify import verify
from pmlang.reference import evaluate, run_statements
from tests.random_programs import assert_matches, random_programs


def call(graph, case):
    feeds = {name: value for name, value in case.feeds.items() if name in graph.nodes}
    return dict(zip(case.expected, graph(list(case.expected), feeds)))


@settings(max_examples=45)
@given(random_programs())
def test_a_graph_its_program_and_the_way_back_agree_with_numpy(case):
    results = call(case.graph, case)
    assert_matches(results, case.expected)
    assert {each.dtype for each in results.values()} == {np.dtype("float32")}
    program = verify(pm.to_program(case.graph, list(case.expected), case.feeds).program)
    assert_matches(run_statements(program, case.feeds), case.expected)
    assert_matches(evaluate(program, case.feeds), case.expected)
    assert_matches(call(pm.to_graph(program), case), case.expected)


@settings(max_examples=15)
@given(random_programs(np.float64))
def test_pickling_keeps_values_and_hash(case):
    copy = pickle.loads(pickle.dumps(case.graph))
    assert copy.func_hash() == case.graph.func_hash()
    assert_matches(call(copy, case), case.expected, 1e-12)
