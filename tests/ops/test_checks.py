import numpy as np
import pytest

import pmlang as pm
from tests.templates import build, normal, run


def positions(*shape):
    return np.zeros(shape, int)


def as_array(shape):
    return normal(*shape) if isinstance(shape, tuple) else shape


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("template", "shapes", "options", "message"),
    [
        (pm.conv, [(1, 3, 5, 5), (2, 4, 3, 3)], {}, "channels per group"),
        (pm.conv, [(1, 3, 2, 2), (2, 3, 3, 3)], {}, "larger than the padded image"),
        (pm.conv, [(5, 5), (2, 3, 3, 3)], {}, "must have the axes"),
        (pm.conv, [(1, 3, 5, 5), (2, 3, 3, 3)], {"stride": 0}, "stride must be at least 1"),
        (pm.conv_bias, [(1, 3, 5, 5), (2, 3, 3, 3), (3,)], {}, "length of 'x2'"),
        (pm.gemm_no_bias, [(2, 3), (4, 5)], {}, "inner sizes"),
        (pm.gemm, [(2, 3), (3, 5), (7,)], {}, "broadcast"),
        (pm.elem_add, [(2, 3), (4,)], {}, "broadcast"),
        (pm.concat, [(2, 3), (2, 4)], {}, "sizes on axis 1"),
        (pm.conv, [(1, 3, 5, 5), (2, 3, 3, 3)], {"stride": 1.5}, "stride must hold whole numbers"),
        (pm.max_pool, [(1, 1, 4, 4, 4)], {"kernel_size": (2, 2)}, "has 2 values, but the image has 3"),
        (pm.group_norm, [(1, 4, 2), (4,), (4,)], {"groups": 0}, "groups must be at least 1"),
        (pm.softmax, [(2, 3)], {"axis": 1.5}, "whole numbers"),
        (pm.attention, [(1, 4, 2, 2), (1, 3, 2, 2), (1, 3, 2, 2)], {}, "key heads must divide"),
        (pm.mse_loss, [(2, 3), (2, 1)], {}, "on axis 1 must be equal"),
        (pm.grid_sample, [(1, 1, 3, 3), (1, 2, 2, 3)], {}, "on axis 3 must be equal"),
        (pm.quantize_linear, [(2, 4), (2, 7), ()], {"block": 2}, "on axis 1 must be equal"),
        (pm.quantize_linear, [(2, 4), (5,), ()], {}, "on axis 0 must be equal"),
        (pm.tensor_scatter_elements, [(3,), positions(2), (1,)], {}, "on axis 0 must be equal"),
        (pm.cache_update, [(2, 3, 4), (2, 1, 2), positions(2)], {}, "on axis 2 must be equal"),
        (pm.reverse_sequences, [(2, 3), positions(5)], {}, "the batch and 'x1'"),
    ],
)
def test_mismatched_shapes_are_named(template, shapes, options, message, symbolic):
    with pytest.raises(pm.ShapeError, match=f"^{template.__name__}: .*{message}"):
        run(template, *map(as_array, shapes), symbolic=symbolic, **options)


@pytest.mark.parametrize(
    ("template", "shapes", "options", "error", "message"),
    [
        (pm.tensor_scatter_nd, [(3, 2), positions(2, 1), (5, 7)], {}, pm.ShapeError, "are 2 and 5"),
        (pm.tensor_gather_nd, [(3, 2), positions(2, 1)], {"batch_axes": 1}, pm.ShapeError, "batch sizes"),
        (
            pm.tensor_scatter_elements,
            [(3,), positions(2), (2,)],
            {"combine": "sum"},
            pm.GraphError,
            "add, mul",
        ),
        (pm.conv, [(1, 2, 5, 5), None], {}, pm.DTypeError, "conv needs a value for 'w'"),
        (pm.lp_norm, [(3,)], {"p": 0}, pm.GraphError, "must be positive"),
        (pm.concat, [], {}, pm.GraphError, "at least one array"),
    ],
)
def test_other_mistakes_are_named(template, shapes, options, error, message):
    with pytest.raises(error, match=message):
        build(template, *map(as_array, shapes), **options)


@pytest.mark.parametrize(
    ("position", "shape", "message"),
    [
        (1, (9, 4), "the rows of 'x1'"),
        (3, (11,), "biases"),
        (4, (4, 5), "the samples of"),
        (4, (3, 6), "the units of"),
    ],
)
def test_a_recurrent_layer_refuses_operands_that_are_too_large(position, shape, message):
    shapes = [(2, 3, 4), (5, 4), (5, 5), (10,), (3, 5)]
    shapes[position] = shape
    with pytest.raises(pm.ShapeError, match=f"^rnn: .*{message}"):
        build(pm.rnn, *map(as_array, shapes), results=["y", "h"])
