import numpy as np
import pytest

import pmlang as pm


@pytest.mark.parametrize("template", [pm.tensor_gather, pm.tensor_gather_elements])
def test_positions_count_from_either_end_and_no_further(template):
    with pm.Node(name="g") as graph:
        template(pm.input("x", shape=3), pm.input("p", shape=2), pm.output("y"))
    assert graph("y", x=np.array([5, 6, 7]), p=np.array([-3, 2])).tolist() == [5, 7]
    for outside in (-4, 3):
        with pytest.raises(pm.SubscriptError):
            graph("y", x=np.array([5, 6, 7]), p=np.array([0, outside]))


ROWS, COLUMNS = np.array([[0], [-1]]), np.array([1, 2, 3])


@pytest.mark.parametrize("keys", [[ROWS, None, COLUMNS], [None, ROWS, COLUMNS], [None, np.array(-1)]])
def test_keys_address_what_numpys_do(keys, rng):
    x, key = rng.normal(size=(3, 4, 5)), tuple(slice(None) if each is None else each for each in keys)
    with pm.Node(name="g") as graph:
        data = pm.input("x", x.shape)
        pm.tensor_index(data, keys, pm.output("read"))
        pm.tensor_index_put(data, keys, 7.0, pm.output("written"))
    read, written = graph(["read", "written"], x=x)
    np.testing.assert_array_equal(read, x[key])
    x[key] = 7
    np.testing.assert_array_equal(written, x)


def test_running_sums_of_an_open_length_share_a_few_programs():
    with pm.Node(name="scan") as graph:
        pm.cumulative_sum(pm.input("x", shape=pm.parameter("n")), pm.output("y"))
    compiled = pm.compile(graph, target="cpu", dynamic="n")
    for length in range(2, 513):
        x = np.arange(length, dtype=np.int32) % 7
        np.testing.assert_array_equal(compiled(x=x)["y"], x.cumsum())
    assert compiled.compilations == 2
