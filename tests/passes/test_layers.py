import numpy as np
import pytest

import pmlang as pm
from pmlang.passes.layers import (
    CollectDNNShapes,
    FuseOps,
    RenameMultiDimOps,
    SplitOps,
    UpdateBatchSize,
    UpdateLayout,
)


def op_names(graph):
    return [node.op_name for node in graph.nodes.values() if isinstance(node, pm.Template)]


def block(batch=1):
    rng = np.random.default_rng(0)
    with pm.Node(name="block", outputs=["y"]) as graph:
        x = pm.input("x", shape=(batch, 3, 4, 6))
        w, b = pm.state("w", rng.normal(size=(3, 3, 3, 1))), pm.state("b", rng.normal(size=3))
        c, r, a, p, y = map(pm.output, "crapy")
        pm.conv_bias(x, w, b, c, pad=(1, 0))
        pm.relu(c, r)
        pm.elem_add(r, x, a)
        pm.max_pool(a, p, kernel_size=2, stride=2)
        pm.tensor_reshape(p, y, (batch, 18))
    return graph


X = np.random.default_rng(1).normal(size=(3, 3, 4, 6))
EXPECTED = block(3)("y", x=X)


@pytest.mark.parametrize("batch", [lambda: 1, lambda: 2, lambda: pm.parameter("n")])
def test_a_new_batch_size_computes_the_whole_batch(batch):
    graph = block(batch())
    before = graph.func_hash()
    changed = UpdateBatchSize(3, "block")(graph)
    assert (changed["y"].shape, changed["w"].shape) == ((3, 18), (3, 3, 3, 1))
    assert list(changed.nodes) == list(graph.nodes) and graph.func_hash() == before
    np.testing.assert_allclose(changed("y", x=X), EXPECTED)


def test_a_transformer_takes_a_new_batch_size(rng):
    sizes = {"tokens": 4, "width": 8, "heads": 2, "layers": 1}
    x = rng.standard_normal((3, 4, 8), np.float32)
    changed = UpdateBatchSize(3)(pm.models.transformer(**sizes))
    np.testing.assert_allclose(
        changed("output", input=x), pm.models.transformer(3, **sizes)("output", input=x)
    )


@pytest.mark.parametrize("change", [UpdateBatchSize(2), UpdateLayout("nchw", "nhwc")])
def test_a_formula_with_the_old_shape_built_in_is_refused(change):
    with block() as graph:
        at = pm.indices(1, 3, 4, 6)
        pm.output("z")[at] = graph["a"][at] + 1
    with pytest.raises(pm.UnsupportedError, match="'a' can't change"):
        change(graph)


def test_channels_last(tmp_path):
    changed = UpdateLayout("nchw", "nhwc")(block())
    assert (changed["x"].shape, changed["p"].shape, changed["w"].shape) == (
        (1, 4, 6, 3),
        (1, 2, 3, 3),
        (3, 1, 3, 3),
    )
    pm.pb_store(changed, tmp_path)
    larger = UpdateBatchSize(3)(pm.pb_load(tmp_path / "block.srdfg"))
    for graph in (larger, FuseOps([["Conv", "Relu"]])(larger)):
        y, pooled = graph(["y", "p"], x=X.transpose(0, 2, 3, 1))
        np.testing.assert_allclose(y, EXPECTED)
        np.testing.assert_allclose(pooled, block(3)("p", x=X).transpose(0, 2, 3, 1))
    with pytest.raises(pm.UnsupportedError, match="only from nchw to nhwc"):
        UpdateLayout("nhwc", "nchw")


def test_fusion_takes_the_longest_chain_and_keeps_values(tmp_path):
    with block(3) as graph:
        pm.output("z").write(graph["y"] * 2)
    fused = FuseOps([["Conv", "Relu"], ["Conv", "Relu", "Add", "MaxPool"]])(graph)
    assert op_names(fused) == ["conv_bias_relu_add_max_pool", "tensor_reshape"]
    pm.pb_store(fused, tmp_path)
    for each in (fused, pm.pb_load(tmp_path / "block.srdfg")):
        np.testing.assert_allclose(each("z", x=X), 2 * EXPECTED)


def test_fusion_leaves_a_value_that_something_else_needs():
    graph = block()
    graph.kwargs["outputs"].append("c")
    assert op_names(FuseOps([["Conv", "Relu"]])(graph)) == op_names(graph)


def test_splitting():
    split = SplitOps({"conv_bias": ("bias_add", 3, [("conv", 3, ([0, 1], {"pad": "pad"})), 2])})(block(3))
    assert op_names(split)[:3] == ["conv", "bias_add", "relu"]
    np.testing.assert_allclose(split("y", x=X), EXPECTED)


def test_shapes_are_collected_by_layer():
    collect = CollectDNNShapes()
    collect(pm.models.lenet())
    assert collect.shape_tracker["conv_bias1"] == [(1, 6, 14, 14), (16, 6, 5, 5), (16,), (1, 16, 10, 10)]


def test_unusual_ranks_are_marked():
    with block() as graph:
        pm.relu(graph["y"], pm.output("u"))
        pm.elem_mul(graph["y"], pm.parameter("k"), pm.output("v"))
    assert op_names(RenameMultiDimOps()(graph)) == [*op_names(block()), "relu2d", "elem_mul_const"]
