"""Gradients at zeros, at ties and on the points where a formula changes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pmlang as pm
from tests.templates import build, normal

KINKS = np.float32([0, 1, -1, 0.5, 30, -30])
SOME_ZEROS = np.float32([[[0, 0, 0, 3, 4]]])
ON_ELEMENTS = np.float32([[[[0, 0], [0.5, -0.5]]]])

CASES = [
    (pm.relu, [KINKS], {}, F.relu),
    (pm.leaky_relu, [KINKS], {}, F.leaky_relu),
    (pm.softplus, [KINKS], {}, F.softplus),
    (pm.elem_asinh, [KINKS], {}, torch.asinh),
    (pm.elem_sinh, [KINKS], {}, torch.sinh),
    (pm.elem_acosh, [np.float32([2, 3, 1e6])], {}, torch.acosh),
    (pm.log_softmax, [np.float32([2, 2, -np.inf, -90])], {}, lambda x: x.log_softmax(0)),
    (pm.lp_pool, [SOME_ZEROS], {"kernel_size": 2}, lambda x: x.unfold(2, 2, 1).norm(2, -1)),
    (pm.lp_pool, [SOME_ZEROS], {"kernel_size": 2, "p": 3}, lambda x: x.unfold(2, 2, 1).norm(3, -1)),
    (pm.max_pool, [SOME_ZEROS], {"kernel_size": 3, "pad": 1}, lambda x: F.max_pool1d(x, 3, 1, 1)),
    (
        pm.grid_sample,
        [normal(1, 2, 5, 5), ON_ELEMENTS],
        {"align_corners": True},
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
    ),
]


@pytest.mark.parametrize(
    ("template", "arrays", "options", "theirs"), CASES, ids=[row[0].__name__ for row in CASES]
)
def test_the_gradient_is_pytorchs(template, arrays, options, theirs):
    graph, feeds = build(template, *arrays, **options)
    with graph:
        at = pm.indices(*graph["out"].dims)
        pm.output("loss").write(pm.sum(at, graph["out"][at]))
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    expected = torch.autograd.grad(theirs(*tensors).sum(), tensors)
    found = pm.grad(graph, "loss", list(feeds))([f"{name}_grad" for name in feeds], feeds)
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-4, atol=1e-6)
