import pytest
from hypothesis import given, settings

import pmlang as pm
from tests.random_programs import assert_matches, random_programs


def check(case, device):
    feeds = {name: value for name, value in case.feeds.items() if name in case.graph.nodes}
    assert_matches(pm.compile(case.graph, list(case.expected), target=device)(feeds), case.expected)


@settings(max_examples=14)
@given(random_programs(max_extent=12))
def test_random_programs(gpu, case):
    check(case, gpu)


@settings(max_examples=6)
@given(random_programs(max_extent=24))
def test_random_programs_with_default_limits(minimal_gpu, case):
    check(case, minimal_gpu)


@pytest.mark.slow
@settings(max_examples=150)
@given(random_programs(max_extent=40))
def test_many_larger_random_programs(gpu, case):
    check(case, gpu)
