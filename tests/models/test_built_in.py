import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import save_file

import pmlang as pm
from pmlang import models


def weights_of(graph):
    return {name: node.init_value for name, node in graph.nodes.items() if node.op_name == "state"}


def forward(graph):
    x = np.random.default_rng(0).standard_normal(graph["input"].dims, np.float32)
    return x, graph("output", input=x)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18", 11_689_512),
        pytest.param("resnet50", 25_557_032, marks=pytest.mark.slow),
        ("mobilenet_v2", 3_504_872),
    ],
)
def test_classifiers_have_the_published_sizes_and_fold_their_batch_norms(name, parameters):
    unfolded = models.BUILT_IN[name](size=32, fold_batch_norm=False)
    assert sum(each.size for key, each in weights_of(unfolded).items() if "running" not in key) == parameters
    _, scores = forward(models.BUILT_IN[name](size=32))
    assert scores.dtype == np.float32 and 0.05 < scores.std() < 20
    np.testing.assert_allclose(scores, forward(unfolded)[1], atol=1e-4)


def linear(w, name, x):
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def norm(w, name, x):
    return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])


def lenet(w, x):
    for k in (1, 2, 3):
        x = F.conv2d(x, w[f"conv{k}.weight"], w[f"conv{k}.bias"]).tanh()
        x = F.avg_pool2d(x, 2) if k < 3 else x.flatten(1)
    return linear(w, "fc2", linear(w, "fc1", x).tanh())


def whisper_stem(w, x):
    for k in (1, 2):
        x = F.gelu(F.conv1d(x, w[f"conv{k}.weight"], w[f"conv{k}.bias"], k, 1))
    return norm(w, "final_ln", x.mT + linear(w, "fc2", F.gelu(linear(w, "fc1", norm(w, "ln", x.mT)))))


def transformer(w, x):
    for layer in ("layers.0", "layers.1"):
        normal = norm(w, f"{layer}.ln1", x)
        parts = [linear(w, f"{layer}.attention.{part}", normal) for part in ("query", "key", "value")]
        mixed = F.scaled_dot_product_attention(
            *(each.unflatten(2, (4, -1)).transpose(1, 2) for each in parts)
        )
        x = x + linear(w, f"{layer}.attention.project", mixed.transpose(1, 2).flatten(2))
        x = x + linear(w, f"{layer}.fc2", F.gelu(linear(w, f"{layer}.fc1", norm(w, f"{layer}.ln2", x))))
    return norm(w, "final_ln", x)


@pytest.mark.parametrize("theirs", [lenet, whisper_stem, transformer])
def test_small_networks_match_pytorch(theirs):
    graph = models.BUILT_IN[theirs.__name__](batch=2)
    x, got = forward(graph)
    weights = {name: torch.tensor(each) for name, each in weights_of(graph).items()}
    np.testing.assert_allclose(got, theirs(weights, torch.tensor(x)), atol=1e-4)


def test_weights_come_from_a_safetensors_file(tmp_path):
    seeded, path = models.lenet(seed=5), tmp_path / "w.safetensors"
    save_file(
        {name: each.T.copy() if each.ndim == 2 else each for name, each in weights_of(seeded).items()}, path
    )
    np.testing.assert_array_equal(forward(models.lenet(weights=path))[1], forward(seeded)[1])
    with pytest.raises(pm.ShapeError, match=r"'fc2\.weight' has shape"):
        models.lenet(classes=3, weights=path)
    with pytest.raises(pm.FileFormatError, match="absent can't be read"):
        models.lenet(weights=tmp_path / "absent")


def test_a_deeper_networks_weights_are_refused(tmp_path):
    weights, path = weights_of(models.transformer(layers=2)), tmp_path / "w.safetensors"
    save_file({name: each.T.copy() for name, each in weights.items()}, path)
    models.transformer(layers=2, weights=path)
    with pytest.raises(pm.FileFormatError, match=r"another network.*'layers\.1\."):
        models.transformer(layers=1, weights=path)
