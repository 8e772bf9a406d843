import pytest

import pmlang as pm
from tests import formulas
from tests.formulas import assert_right, make


@pytest.mark.parametrize("sizes", [(formulas.attention, 2, 509, 37), (formulas.regression_step, 2003, 301)])
def test_large_passes_over_the_same_rows_become_one_kernel_that_stays_inside_its_inputs(sizes, fenced):
    case = make(*sizes)
    executable = pm.compile(case.graph, target="cpu")
    assert_right(executable(fenced(case.feeds)), case.expected)
    assert any("rows through" in str(each.schedule) for each in executable.kernels)
