import numpy as np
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
