"""Published networks, against ONNX Runtime or PyTorch."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import pmlang as pm

pytestmark = pytest.mark.slow
LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def check(got, expected):
    assert got.shape == tuple(expected.shape)
    np.testing.assert_allclose(got, expected, atol=1e-4 * max(1, float(abs(expected).max())))


def check_file(path, graph, feeds):
    session = onnxruntime.InferenceSession(path)
    results = pm.compile(graph, target="reference")(feeds)
    for output, expected in zip(session.get_outputs(), session.run(None, feeds)):
        check(results[output.name], expected)


@pytest.mark.parametrize("path", LIGHT_MODELS, ids=lambda path: path.stem)
def test_light_model(path, rng):
    graph = pm.from_onnx(path)
    inputs = [node for node in graph.nodes.values() if node.op_name == "input"]
    check_file(path, graph, {each.name: rng.random(each.dims, np.float32) for each in inputs})


def test_minilm_as_published(rng, tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    pm.pb_store(pm.from_onnx(path), tmp_path)
    graph = pm.pb_load(tmp_path / "model.srdfg")
    for shape in [(1, 7), (3, 20)]:
        ids, mask = rng.integers(0, 30000, shape), np.ones(shape, np.int64)
        mask[0, -2:] = 0
        check_file(path, graph, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})


class FirstResult(torch.nn.Module):
    def __init__(self, model, **settings):
        super().__init__()
        self.model, self.settings = model, settings

    def forward(self, x):
        return self.model(x, **self.settings)[0]


def resnet50(transformers):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return FirstResult(model), torch.randn(1, 3, 224, 224)


def whisper_encoder(transformers):
    return FirstResult(transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder), torch.randn(
        1, 80, 3000
    )


def distilgpt2(transformers):
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    return FirstResult(model, use_cache=False), torch.randint(50257, (1, 12))


def mobilenet_v2(transformers):
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config())
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):  # as initialised, the activations fade to nothing
            torch.nn.init.kaiming_normal_(layer.weight)
    return FirstResult(model), torch.randn(1, 3, 224, 224)


@pytest.mark.parametrize("make", [resnet50, whisper_encoder, distilgpt2, mobilenet_v2])
def test_hub_model(make):
    import transformers

    torch.manual_seed(0)
    module, x = make(transformers)
    graph = pm.from_pytorch(module.eval(), (x,))
    with torch.no_grad():
        check(pm.compile(graph, target="reference")(x=x.numpy())["output"], module(x).numpy())
