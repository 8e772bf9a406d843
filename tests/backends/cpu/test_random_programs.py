import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm
from tests.random_programs import assert_matches, random_programs

ANY_SCHEDULE = {
    "case": random_programs(max_extent=41),
    "seed": st.integers(0, 1000),
    "vector_bytes": st.sampled_from([16, 32, 64]),
}


def check(case, target="cpu", tolerance=1e-4, placed=dict):
    executable = pm.compile(case.graph, list(case.expected), target=target)
    assert_matches(executable(placed(case.feeds)), case.expected, tolerance)


@settings(max_examples=16)
@given(random_programs(max_extent=21))
def test_programs_agree_with_numpy(case):
    check(case)


@settings(max_examples=6)
@given(random_programs(np.float64, max_extent=11))
def test_float64_keeps_its_precision(case):
    check(case, tolerance=1e-12)


@settings(max_examples=9)
@given(**ANY_SCHEDULE)
def test_every_schedule_gives_the_same_values(wayward_device, fenced, case, seed, vector_bytes):
    with wayward_device(seed, vector_bytes) as device:
        check(case, device, placed=fenced)


@pytest.mark.slow
@settings(max_examples=400)
@given(**ANY_SCHEDULE)
def test_many_more_schedules(wayward_device, fenced, case, seed, vector_bytes):
    with wayward_device(seed, vector_bytes) as device:
        check(case, device, placed=fenced)
