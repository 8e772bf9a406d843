"""Published models with branches, random numbers and sizes from data, against ONNX Runtime."""

import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import pmlang as pm

pytestmark = pytest.mark.slow
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.fixture(scope="module")
def voice():
    """The model's file, and its feeds for "Hello world", without noise."""
    from huggingface_hub import hf_hub_download

    path, settings = (hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json"))
    table = json.loads(Path(settings).read_text(encoding="utf-8"))["phoneme_id_map"]
    phonemes = "^h\u0259l\u02c8o\u028a w\u02c8\u025c\u02d0ld."
    ids = np.array(
        [[*(number for phoneme in phonemes for number in table[phoneme] + table["_"]), *table["$"]]]
    )
    return path, {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.float32([0, 1, 0])}


@pytest.fixture(scope="module")
def speech(voice):
    return onnxruntime.InferenceSession(voice[0]).run(None, voice[1])[0]


def test_a_piper_voice_speaks(voice, speech):
    path, feeds = voice
    run = pm.compile(pm.from_onnx(path), target="cpu")
    np.testing.assert_allclose(run(feeds)["output"], speech, atol=2e-4, strict=True)
    noisy = run(feeds | {"scales": np.float32([0.667, 1, 0])})["output"]
    assert 0.5 < noisy.std() / speech.std() < 2 and not np.allclose(noisy, speech, atol=0.01)


def test_silero_hears_speech_as_it_comes(speech, tmp_path):
    try:
        path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs `pip install --no-deps silero-vad`")
    session, run = onnxruntime.InferenceSession(path), pm.compile(pm.from_onnx(path), target="cpu")
    for rate, width in ((16000, 576), (8000, 288)):
        sound = np.interp(
            np.arange(-rate // 4, rate // 2) * 22050 / rate, np.arange(speech.size), speech.ravel()
        )
        state, heard = np.zeros((2, 1, 128), np.float32), []
        for window in np.lib.stride_tricks.sliding_window_view(np.float32(sound), width)[:: width * 8 // 9]:
            feeds = {"input": window[None], "state": state, "sr": np.array(rate)}
            (chance, state), expected = run(feeds).values(), session.run(None, feeds)
            np.testing.assert_allclose(chance, expected[0], atol=1e-4)
            np.testing.assert_allclose(state, expected[1], 1e-4, 1e-4)
            heard.append(chance.item())
        assert heard[3] < 0.1 and max(heard) > 0.9
    np.savez(tmp_path / "in.npz", **feeds)
    subprocess.run(
        [sys.executable, "-m", "pmlang", "run", path, "-i", "in.npz", "-o", "out.npz"],
        cwd=tmp_path,
        check=True,
    )
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["output"], expected[0], atol=1e-4)


def detr(folder):
    """Its published backbone is timm's, whose weights transformers' own ResNet takes under other names."""
    import safetensors.torch
    import transformers
    from huggingface_hub import hf_hub_download

    renamings = {
        r"model\.conv1\.": "model.embedder.embedder.convolution.",
        r"model\.bn1\.": "model.embedder.embedder.normalization.",
        r"model\.layer(\d)\.": lambda found: f"model.encoder.stages.{int(found[1]) - 1}.layers.",
        r"\.conv(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.convolution.",
        r"\.bn(\d)\.": lambda found: f".layer.{int(found[1]) - 1}.normalization.",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    weights = safetensors.torch.load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    for old, new in renamings.items():
        weights = {re.sub(old, new, name): value for name, value in weights.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    config = transformers.DetrConfig.from_pretrained("facebook/detr-resnet-50")
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        folder, config=config, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


@pytest.mark.filterwarnings("ignore")
def test_detr_detects(tmp_path):
    import sklearn.datasets
    import torch

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = detr(tmp_path)

        def forward(self, x):
            found = self.model(x)
            scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
            is_sure = scores > 0.3
            return scores[is_sure], labels[is_sure], found.pred_boxes[0][is_sure]

    picture = sklearn.datasets.load_sample_image("china.jpg") / 255
    x = np.float32((picture - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].copy()
    path, free = tmp_path / "detr.onnx", {"x": {2: "height", 3: "width"}}
    torch.onnx.export(
        Detector(), (torch.tensor(x),), path, input_names=["x"], dynamic_axes=free, dynamo=False
    )
    expected = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert 9 in expected[1]  # boats on the lake
    for got, theirs in zip(pm.compile(pm.from_onnx(path), target="cpu")(x=x).values(), expected):
        np.testing.assert_allclose(got, theirs, atol=1e-3, strict=True)
