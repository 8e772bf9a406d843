import numpy as np
from hypothesis import given, settings

import pmlang as pm
from tests.random_programs import assert_matches, random_programs


def call(graph, case):
    return dict(zip(case.expected, graph(list(case.expected), case.feeds)))


@settings(max_examples=150)
@given(random_programs())
def test_every_granularity_gives_the_same_values(case):
    normalized = pm.NormalizeGraph(case.sizes)(case.graph)
    lowered = pm.Lower({})(normalized)
    for graph in (normalized, lowered, pm.Lower(["sum", "tanh"])(normalized)):
        assert_matches(call(graph, case), case.expected)
