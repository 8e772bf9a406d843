import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.genesys import GENESYS_CFG, compile_graph
from pmlang.models.images import align_regions, maskrcnn, select_regions, upsample_conv


def run(template, *arrays, **settings):
    with pm.Node(name="part") as graph:
        template(*(pm.variable(each.astype(np.float32)) for each in arrays), pm.output("y"), **settings)
    return graph("y")


def test_selection_skips_a_box_that_a_better_one_hides():
    scores, offsets = np.zeros((1, 3, 32, 32)), np.zeros((1, 12, 32, 32))
    scores[0, 1, [8, 8, 20], [8, 9, 20]] = 3, 2, 1  # square anchors, 32 wide and 4 apart
    offsets[0, 4, 20, 20], offsets[0, 7, 20, 20] = 0.25, np.log(0.5)
    boxes = run(select_regions, scores, offsets, size=128, regions=2)
    np.testing.assert_allclose(boxes, [[18, 18, 50, 50], [74, 74, 106, 90]], atol=1e-4)


def test_alignment_samples_the_level_that_suits_the_box():
    def ramp(side, offset):
        """A map whose value is the image's x, plus `offset`."""
        return np.broadcast_to((np.arange(side) + 0.5) * 256 / side + offset, (1, 1, side, side))

    boxes = np.array([[40, 8, 80, 48], [16, 16, 176, 176]])
    got = run(align_regions, boxes, ramp(64, 0), ramp(32, 1000), size=256, side=2)
    np.testing.assert_allclose(got[:, 0, 1], [[50, 70], [1056, 1136]], atol=1e-3)


def test_upsampling_is_a_transposed_convolution(rng):
    x, w, bias = rng.normal(size=(2, 3, 4, 5)), rng.normal(size=(3, 6, 2, 2)), rng.normal(size=6)
    expected = np.einsum("nchw,coyx->nohywx", x, w).reshape(2, 6, 8, 10) + bias[:, None, None]
    np.testing.assert_allclose(run(upsample_conv, x, w, bias), expected, atol=1e-5)


@pytest.mark.slow
def test_only_selection_and_alignment_are_left_to_the_host(tmp_path, rng):
    pm.pb_store(maskrcnn(size=128, regions=2), tmp_path)
    graph = pm.pb_load(tmp_path / "maskrcnn.srdfg")
    feeds = {"input": rng.normal(size=(1, 3, 128, 128)).astype(np.float32)}
    simulation = compile_graph(graph, GENESYS_CFG, samples=[feeds]).simulate(feeds)
    layers = {step.name.partition("/")[0] for step in simulation.host_steps}
    assert layers == {"select", "box_head.align", "mask_head.align"}
    assert simulation.outputs["output"].shape == (2, 91, 28, 28)
    np.testing.assert_array_equal(simulation.outputs["output"], pm.quantize(graph, [feeds])("output", feeds))
