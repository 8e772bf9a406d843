"""Llama from folders that Transformers saves, against its own logits."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch

import pmlang as pm
from pmlang.models.llama import quantised

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 80,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "biased": ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
    "llama3": ("Llama", {"rope_parameters": LLAMA_3, "num_key_value_heads": 4}),
    "linear": ("Llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    "mistral": ("Mistral", {"sliding_window": 5}),
    "qwen2": ("Qwen2", {}),
}
IDS = np.random.default_rng(0).integers(96, size=(2, 14))


def saved(folder, family="Llama", shard="1GB", **settings):
    """The float32 model of the bfloat16 weights that it saves."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.bfloat16().save_pretrained(folder, max_shard_size=shard)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits_of(model, ids):
    return model(torch.tensor(ids)).logits.detach().numpy()


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(), strict=True)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return folder, saved(folder, shard="20KB", tie_word_embeddings=True)


@pytest.mark.parametrize("target", ["reference", "cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_a_prompt_and_then_single_tokens_give_pytorch_s_logits(tied, target):
    folder, model = tied
    assert (folder / "model.safetensors.index.json").exists()
    exe, expected = pm.compile(pm.models.llama(folder, batch=2), target=target), logits_of(model, IDS)
    for _ in range(2):  # the second time, the cache is not empty
        close(exe(input=IDS[:, :9], position=np.int32(0))["output"], expected[:, 8])
        programs = []
        for at in range(9, 14):
            close(exe(input=IDS[:, at : at + 1])["output"], expected[:, at])
            programs.append(exe.program)
        assert all(program is programs[0] for program in programs) and exe.state["position"] == 14


@pytest.mark.slow
def test_prompts_of_any_length_share_one_compilation_and_the_cache(tied):
    exe, expected = (
        pm.compile(pm.models.llama(tied[0], capacity=2048), target="cpu"),
        logits_of(tied[1], IDS[:1]),
    )
    for cuts in ([0, 1, 4, 5, 6, 14], [0, 9, 10, 12, 14]):
        exe.state["position"] = np.int32(0)
        for start, stop in itertools.pairwise(cuts):
            close(exe(input=IDS[:1, start:stop])["output"], expected[:, stop - 1])
    assert exe.compilations == 2


@pytest.mark.parametrize("variant", VARIANTS)
def test_settings(variant, tmp_path):
    family, settings = VARIANTS[variant]
    expected = logits_of(saved(tmp_path, family, **settings), IDS[:1])
    close(pm.models.llama(tmp_path, all_positions=True)("output", input=IDS[:1]), expected)


def test_the_older_spelling_of_rotary_settings(tmp_path):
    expected = logits_of(saved(tmp_path, rope_parameters=dict(LLAMA_3)), IDS[:1])
    config = json.loads((path := tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    path.write_text(json.dumps(config | {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}))
    close(pm.models.llama(tmp_path)("output", input=IDS[:1]), expected[:, -1])


@pytest.mark.parametrize("bits", [8, 4])
def test_fewer_bits_give_the_model_of_the_rounded_weights(tied, bits):
    model = transformers.AutoModelForCausalLM.from_pretrained(tied[0], dtype=torch.float32)
    for weight in (parameter.detach().numpy() for parameter in model.parameters() if parameter.ndim == 2):
        codes, scales = quantised(weight, bits, 16)
        assert codes.nbytes == weight.size * bits // 8
        steps = codes.reshape(*scales.shape, -1).astype(np.float32)
        steps = steps if bits == 8 else np.concatenate([steps % 16, steps // 16], 2) - 8
        rounded = (steps * scales[..., None]).reshape(weight.shape)
        assert (np.abs(rounded - weight) <= 1.01 * np.abs(scales).repeat(16, 1)).all()
        weight[...] = rounded
    graph = pm.models.llama(tied[0], bits, group=16)
    close(graph("output", input=IDS[:1]), logits_of(model, IDS[:1])[:, -1])


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_full_cache_is_an_error_that_changes_nothing(tied, target):
    exe = pm.compile(pm.models.llama(tied[0], capacity=6), target=target)
    exe(input=IDS[:1, :4])
    with pytest.raises(pm.SubscriptError, match="the cache is full at 6 tokens"):
        exe(input=IDS[:1, 4:8])
    assert exe.state["position"] == 4
    close(exe(input=IDS[:1, 4:8], position=np.int32(0))["output"], logits_of(tied[1], IDS[:1, 4:8])[:, -1])


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model_type": "gemma"}, pm.UnsupportedError, "model_type to 'gemma'"),
        ({"hidden_act": "gelu"}, pm.UnsupportedError, "hidden_act to 'gelu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, pm.UnsupportedError, "rope_type to 'yarn'"),
        ({"quantization_config": {"bits": 4}}, pm.UnsupportedError, "quantization_config"),
        ({"hidden_size": None}, pm.FileFormatError, "has no hidden_size"),
        ({"num_attention_heads": 0}, pm.FileFormatError, "num_attention_heads to 0"),
        ({"num_hidden_layers": 1}, pm.FileFormatError, "no use for"),
        ({"num_hidden_layers": 10**9}, pm.UnknownNameError, "model.layers.2"),
        ({"intermediate_size": 65}, pm.ShapeError, "gate_proj"),
    ],
)
def test_what_it_lacks_is_refused_by_name(tied, tmp_path, change, error, words):
    folder = shutil.copytree(tied[0], tmp_path / "copy")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(error, match=words):
        pm.models.llama(folder)


def test_the_usual_mistakes_are_named(tied, tmp_path):
    with pytest.raises(
        pm.FileFormatError, match=r"isn't a folder that holds config\.json.*snapshot_download"
    ):
        pm.models.llama("HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.raises(pm.GraphError, match="not a LlamaForCausalLM"):
        pm.models.llama(tied[1])
    shutil.copy(tied[0] / "config.json", tmp_path)
    with pytest.raises(pm.FileFormatError, match=r"has neither model\.safetensors"):
        pm.models.llama(tmp_path)
    exe = pm.compile(pm.models.llama(tied[0]), target="reference")
    with pytest.raises(pm.ShapeError, match="number of tokens in 'input' must be at least 1"):
        exe(input=[[]])
    with pytest.raises(pm.SubscriptError, match="outside the vocabulary, 0 to 95"):
        exe(input=[[96]])


def test_an_index_may_name_only_files_in_its_folder(tied, tmp_path):
    shutil.copy(tied[0] / "config.json", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(pm.FileFormatError, match="its own folder"):
        pm.models.llama(tmp_path)


@pytest.mark.slow
def test_smollm2_s_greedy_tokens_are_pytorch_s():
    from examples.generate_text import MODEL, generate, snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("The history of the bicycle begins").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False)[0, len(prompt) :]
    ours = generate(pm.compile(pm.models.llama(folder), target="cpu"), prompt)
    assert [next(ours) for _ in theirs] == theirs.tolist() and len(theirs) > 20
