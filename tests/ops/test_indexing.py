import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pmlang as pm

VALUES = st.sampled_from([0.0, 1.0, -2.0, 3.5, np.inf, -np.inf, np.nan])


@settings(max_examples=25)
@given(st.lists(VALUES, min_size=1, max_size=11), st.booleans())
def test_top_k_is_a_stable_sort_in_which_nan_is_largest(values, largest):
    x = np.float32(values)
    with pm.Node(name="g") as graph:
        pm.top_k(pm.input("x", shape=x.shape), pm.output("v"), pm.output("p"), len(x), largest=largest)
    rank = np.nan_to_num(x, nan=1e9, posinf=1e8, neginf=-1e8)
    order = np.argsort(-rank if largest else rank, kind="stable")
    found, positions = graph(["v", "p"], x=x)
    np.testing.assert_array_equal(positions, order)
    np.testing.assert_array_equal(found, x[order])


@pytest.mark.parametrize("template", [pm.tensor_gather, pm.tensor_gather_elements])
def test_positions_count_from_either_end_and_no_further(template):
    with pm.Node(name="g") as graph:
        template(pm.input("x", shape=3), pm.input("p", shape=2), pm.output("y"))
    assert graph("y", x=np.array([5, 6, 7]), p=np.array([-3, 2])).tolist() == [5, 7]
    for outside in (-4, 3):
        with pytest.raises(pm.SubscriptError):
            graph("y", x=np.array([5, 6, 7]), p=np.array([0, outside]))
