"""Files that pmlang 0.1.0 wrote. `values-0.1.0.safetensors` has their feeds, and the results that it gave."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import pmlang as pm

FIXTURES = Path(__file__).parent / "fixtures"
BATCH = {"input": np.sin(np.arange(32, dtype="f4")).reshape(2, 1, 4, 4), "target": np.int32([2, 0])}


def recorded(prefix):
    values = load_file(FIXTURES / "values-0.1.0.safetensors")
    return {name.removeprefix(prefix): array for name, array in values.items() if name.startswith(prefix)}


@pytest.mark.parametrize("name", ["equality", "sparse"])
@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_graphs_keep_their_values(name, target):
    compiled = pm.compile(pm.pb_load(FIXTURES / f"{name}.graph.v1.srdfg"), target=target)
    got, wanted = compiled(recorded(f"{name}/feed/")), recorded(f"{name}/result/")
    assert got.keys() == wanted.keys()
    for key, values in wanted.items():
        np.testing.assert_allclose(got[key], values, 1e-5, 1e-5, err_msg=key, strict=True)


@pytest.mark.parametrize("level", ["graph", "normalized", "lowered"])
def test_templates_that_were_rewritten_since_keep_their_values(level):
    """The file has a conv_transpose, a concat and a top_k."""
    x, more = np.float32([[[[1, -4], [2.5, 7]]]]), np.float32([[[[0.5], [9], [-1], [30]]]])
    joined = np.concatenate([np.kron(x, np.float32([[1, -2], [3, 5]])), more], axis=3)
    expected = np.argsort(-joined)[..., :2]
    graph = pm.pb_load(FIXTURES / f"upsampling.{level}.v1.srdfg")
    for target in ("reference", "cpu"):
        got = pm.compile(graph, target=target)(x=x, more=more)
        np.testing.assert_array_equal(got["positions"], expected)
        np.testing.assert_array_equal(got["values"], np.take_along_axis(joined, expected, 3))


def own_model():
    with pm.Node(name="own") as graph:
        pm.coarse_flatten(pm.input("input", (2, 1, 4, 4)), flat := pm.temp())
        pm.output("scores").write(flat @ pm.state("w", np.zeros((16, 3), "f4")))
    return graph


def imported_model():
    nn = torch.nn
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3, bias=False)
    return pm.from_pytorch(nn.Sequential(*layers, nn.LayerNorm(3)).eval(), (torch.tensor(BATCH["input"]),))


MODELS = {"checkpoint": own_model, "imported-checkpoint": imported_model}


def trainer_of(model):
    return pm.Trainer(pm.create_training_graph(model, "cross_entropy", "adam", lr=0.05), target="reference")


@pytest.mark.parametrize("name", ["checkpoint", pytest.param("imported-checkpoint", marks=pytest.mark.slow)])
def test_training_goes_on_from_a_checkpoint(name):
    trainer = trainer_of(MODELS[name]())
    trainer.load(FIXTURES / f"{name}-0.1.0.safetensors")
    assert len(trainer.history) == 2
    np.testing.assert_allclose([trainer.step(BATCH), trainer.step(BATCH)], recorded(name)["/losses"], 1e-4)
