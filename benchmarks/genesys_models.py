"""Trained transformers from the Hugging Face hub, with real inputs, and three that need only their sizes.

Each of `TRAINED` gives a graph, samples to calibrate on, and other feeds to test on.
"""

import pydoc_data.topics
from functools import partial

import numpy as np

import pmlang as pm
from pmlang import ops

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def imported(model, example):
    """A graph of the model's first result, under the names of the model's own modules."""
    import torch

    model.register_forward_hook(lambda module, arguments, results: results[0])
    model.config.use_cache = False
    return pm.from_pytorch(
        model.eval(), (), {name: torch.from_numpy(value) for name, value in example.items()}
    )


def prose():
    """Paragraphs of Python's own manual, which every installation has."""
    paragraphs = (
        " ".join(part.split()) for topic in pydoc_data.topics.topics.values() for part in topic.split("\n\n")
    )
    return list(dict.fromkeys(text for text in paragraphs if len(text) > 150 and text[0].isupper()))


def text_model(kind, name, tokens=64):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "truncation": True, "max_length": tokens, "return_tensors": "np"}
    feeds = [dict(tokenizer(text, return_token_type_ids=False, **options)) for text in prose()[::20][:8]]
    return imported(getattr(transformers, kind).from_pretrained(name), feeds[0]), feeds[:4], feeds[4:]


def picture_model(kind, name):
    import transformers
    from sklearn.datasets import load_sample_images

    photos = [(photo / 127.5 - 1).transpose(2, 0, 1).astype("f") for photo in load_sample_images().images]
    corners = ((0, 0), (0, 400), (150, 200))
    feeds = [
        {"pixel_values": photo[None, :, y : y + 224, x : x + 224].copy()}
        for y, x in corners
        for photo in photos
    ]
    return imported(getattr(transformers, kind).from_pretrained(name), feeds[0]), feeds[:4], feeds[4:]


def whisper(name="openai/whisper-tiny"):
    """On made-up sounds: a gliding voice-like tone with harmonics, in bursts, over noise."""
    import transformers

    def sound(seed):
        rng, time = np.random.default_rng(seed), np.arange(16000 * 20) / 16000
        phase = 2 * np.pi * np.cumsum(rng.uniform(100, 220) + 30 * np.sin(rng.uniform(2, 5) * time)) / 16000
        voice = sum(rng.uniform(0.2, 1) * np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
        return 0.1 * voice * np.sin(rng.uniform(6, 12) * time).clip(0) + 0.003 * rng.normal(size=time.size)

    features = partial(transformers.WhisperFeatureExtractor(), sampling_rate=16000, return_tensors="np")
    feeds = [{"input_features": features(sound(seed))["input_features"]} for seed in range(3)]
    return imported(transformers.AutoModel.from_pretrained(name).encoder, feeds[0]), feeds[:2], feeds[2:]


def language_model(name=SMOLLM2, tokens=100):
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(prose()[:40]))["input_ids"]
    feeds = [{"input_ids": row[None]} for row in np.reshape(ids[: 8 * tokens], (8, tokens))]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return imported(model, feeds[0]), feeds[:4], feeds[4:]


TRAINED = {
    "distilbert": partial(
        text_model,
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "minilm": partial(text_model, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "vit": partial(picture_model, "AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "dinov2": partial(picture_model, "AutoModel", "facebook/dinov2-small"),
    "whisper": whisper,
    "smollm2": language_model,
}


def bert_layer():
    """One layer of BERT-base, on 128 tokens."""
    import torch
    import transformers

    layer = transformers.AutoModel.from_config(transformers.BertConfig(num_hidden_layers=1)).encoder.layer[0]
    return pm.from_pytorch(layer.eval(), torch.zeros(1, 128, 768))


def lstm(steps=500, features=64, units=128):
    """One sequence through one layer. It has no weights."""
    shapes = {
        "w": (4 * units, features),
        "r": (4 * units, units),
        "b": (8 * units,),
        "h0": (1, units),
        "c0": (1, units),
    }
    with pm.Node(name="lstm") as graph:
        weights = [pm.state(name, shape=shape) for name, shape in shapes.items()]
        ops.lstm(pm.input("x", (steps, 1, features)), *weights, *map(pm.output, "yhc"))
    return graph


def decode_step(context=2048, layers=30, width=576, heads=9, groups=3, hidden=1536, vocabulary=49152):
    """One token through a model of SmolLM2-135M's sizes, with its caches. It has no weights."""

    def layer(operator, name, *operands, **settings):
        operator(*operands, out := pm.temp(f"{name}.out"), name=name, **settings)
        return out

    def linear(name, x, features):
        return layer(ops.matmul, name, x, pm.state(f"{name}.weight", shape=(x.dims[-1], features)))

    def norm(name, x):
        return layer(ops.rms_norm, name, x, pm.state(f"{name}.weight", shape=(width,)))

    def by_head(name, x, count):
        return layer(
            ops.tensor_reshape,
            f"{name}.heads",
            linear(name, x, count * depth),
            new_shape=(1, count, 1, depth),
        )

    depth = width // heads
    with pm.Node(name="decode_step") as graph:
        x = pm.input("embedded", (1, 1, width))
        for block in (f"layers.{number}" for number in range(layers)):
            length, normed = pm.state(f"{block}.length", np.array(0)), norm(f"{block}.input_norm", x)
            q, k = (
                layer(
                    ops.rotary_embedding,
                    f"{block}.{part}.rotary",
                    by_head(f"{block}.{part}", normed, count),
                    offset=length,
                )
                for part, count in (("q", heads), ("k", groups))
            )
            caches = [
                pm.state(f"{block}.{part}", shape=(1, groups, context, depth)) for part in ("keys", "values")
            ]
            mixed = layer(
                ops.cached_attention,
                f"{block}.attention",
                q,
                k,
                by_head(f"{block}.v", normed, groups),
                *caches,
                length,
            )
            mixed = layer(ops.tensor_reshape, f"{block}.joined", mixed, new_shape=x.dims)
            x = layer(ops.elem_add, f"{block}.skip", x, linear(f"{block}.o", mixed, width))
            normed = norm(f"{block}.mlp_norm", x)
            gated = layer(
                ops.swiglu,
                f"{block}.swiglu",
                *(linear(f"{block}.{part}", normed, hidden) for part in ("gate", "up")),
            )
            x = layer(ops.elem_add, f"{block}.mlp_skip", x, linear(f"{block}.down", gated, width))
        ops.matmul(
            norm("norm", x),
            pm.state("head.weight", shape=(width, vocabulary)),
            pm.output("logits"),
            name="head",
        )
    return graph
