"""Llama, and the models that share its layers, from a Hugging Face folder."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import FileFormatError, GraphError, UnsupportedError
from pmlang.ir.dtypes import FLOAT16, FLOAT32, INT32, INT64, Array, dtype_named
from pmlang.lang import Node
from pmlang.lang.scope import detached, user_source
from pmlang.models.network import Network
from pmlang.ops.defining import at_least
from pmlang.ops.quantization import nibble_at, pack_nibbles
from pmlang.safetensors_file import read_safetensors

_DEFAULT_CAPACITY = 2048  # positions

# The only values with which these keys of config.json describe the layers that are written here.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama", "mistral", "qwen2"),
    "hidden_act": ("silu", "swish"),
    "rope_type": ("default", "linear", "llama3"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "quantization_config": (),
    "per_layer_config": (),
}


@dataclass(frozen=True)
class Config:
    """The keys of config.json that matter, with the defaults that Transformers gives Llama."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    model_type: str
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    rope_theta: float = 10000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def frequencies(self) -> Array:
        """The radians that each pair of features turns from one position to the next."""
        plain = 1 / np.float32(self.rope_theta) ** (
            np.arange(0, self.head_dim, 2, dtype=FLOAT32) / self.head_dim
        )
        if self.rope_type != "llama3":
            return plain / self.factor if self.rope_type == "linear" else plain
        # Pairs that turn few times in the first context are slowed, and those that turn often are kept.
        turns = plain * (self.original_max_position_embeddings / (2 * math.pi))
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
        return (1 - kept) * plain / self.factor + kept * plain


_SMOLLM2_135M = Config(49152, 576, 1536, 30, 9, 3, 64, "llama", 8192, 1e-5, True, rope_theta=1e5)


def llama(
    folder: str | os.PathLike[str] | None = None,
    bits: int | None = None,
    group: int = 32,
    capacity: int | None = None,
    batch: int = 1,
    all_positions: bool = False,
    seed: int = 0,
) -> Node:
    """From the next token numbers, "input", to the logits that follow the last, or each with `all_positions`.

    The state "position" counts the tokens in the cache, which holds `capacity`. It computes in float32.
    Matrices keep the file's type, or have 8 or 4 `bits` and a scale for each `group` of a row's elements.
    Without a folder, it has the sizes of SmolLM2-135M and seeded weights.
    """
    folder = None if folder is None else _model_folder(folder)
    config = _SMOLLM2_135M if folder is None else _read_config(folder / "config.json")
    capacity = min(config.max_position_embeddings, _DEFAULT_CAPACITY) if capacity is None else capacity
    if bits not in (None, 8, 4):
        raise GraphError(f"bits is 8, 4 or None, which keeps the file's type; not {bits!r}", user_source())
    for name, size in {"group": group, "capacity": capacity, "batch": batch}.items():
        if not isinstance(size, int | np.integer) or size < 1:
            raise GraphError(f"{name} must be a positive whole number, not {size!r}", user_source())
    with detached(), Node(name="llama", outputs=["output"]) as graph:
        net = Network(graph, seed, None if folder is None else _read_weights(folder, config), False)
        _Decoder(net, config, bits, group, capacity, batch).define(all_positions)
        net.require_all_read()
    return graph


class _Decoder:
    """Its activations are (batch, tokens, features)."""

    def __init__(
        self, net: Network, config: Config, bits: int | None, group: int, capacity: int, batch: int
    ) -> None:
        self.net, self.config, self.bits, self.group, self.capacity = net, config, bits, group, capacity
        self.tokens = pm.parameter("tokens", default=1)
        self.ids = pm.input("input", shape=(batch, self.tokens), dtype=INT64)
        self.position = pm.state("position", np.zeros((), INT32), dtype=INT32)
        self.b, self.t = pm.indices(batch, self.tokens, names="bt")
        self.rows = batch, self.tokens

    def define(self, all_positions: bool) -> None:
        config, b, t = self.config, self.b, self.t
        unknown = f"a token number in 'input' is outside the vocabulary, 0 to {config.vocab_size - 1}"
        table = self.matrix("model.embed_tokens", config.vocab_size, config.hidden_size, out_of_range=unknown)
        (c,) = pm.indices(config.hidden_size, names="c")
        x: Node = pm.temp("embedded", shape=(*self.rows, config.hidden_size))
        x[b, t, c] = table(self.ids[b, t], c)
        rotation = self.rotation()
        for layer in (f"model.layers.{number}" for number in range(config.num_hidden_layers)):
            attended = self.attention(
                f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x), rotation
            )
            x = self.net.layer(ops.elem_add, f"{layer}.attended", x, attended)
            mixed = self.feed_forward(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
            x = self.net.layer(ops.elem_add, f"{layer}.mixed", x, mixed)
        if not all_positions:
            last = pm.temp("last", shape=(self.rows[0], config.hidden_size))
            count = at_least(self.tokens, 1, "the number of tokens in 'input'")
            last[b, c] = x[b, count - 1, c]
            x = last
        if not config.tie_word_embeddings:
            table = self.matrix("lm_head", config.vocab_size, config.hidden_size)
        _project(self.norm("model.norm", x), table, pm.output("output", (*x.dims[:-1], config.vocab_size)))
        self.position.write(self.position + self.tokens)

    def matrix(self, name: str, rows: int, columns: int, **settings: Any) -> Callable[[Node, Node], Node]:
        """A function from a row and a column to that weight, in float32."""
        values = self.net.array(f"{name}.weight", (rows, columns), 0, columns**-0.5, dtype_named("bfloat16"))
        if self.bits is None:
            weight = pm.state(f"{name}.weight", values, **settings)
            return lambda row, column: pm.cast(FLOAT32, weight[row, column])
        group = self.group
        if columns % group or (self.bits == 4 and group % 2):
            message = f"group must divide the {columns} columns of '{name}', and be even for 4 bits"
            raise GraphError(f"{message}; {group} doesn't suit", user_source())
        parts = zip(("codes", "scales"), quantised(values, self.bits, group))
        codes, scales = (pm.state(f"{name}.{part}", array, **settings) for part, array in parts)

        def element(row: Node, column: Node) -> Node:
            steps = codes[row, column] if self.bits == 8 else nibble_at(codes, (row, column), 1, group) - 8
            return pm.cast(FLOAT32, steps) * pm.cast(FLOAT32, scales[row, column // group])

        return element

    def linear(self, name: str, x: Node, features: int, has_bias: bool) -> Node:
        y = pm.temp(f"{name}.out", shape=(*self.rows, features))
        bias = self.net.weight(f"{name}.bias", (features,)) if has_bias else None
        _project(x, self.matrix(name, features, x.dims[-1]), y, bias)
        return y

    def norm(self, name: str, x: Node) -> Node:
        scale = self.net.weight(f"{name}.weight", x.dims[-1:], 1, 0.1)
        return self.net.layer(ops.rms_norm, name, x, scale, eps=self.config.rms_norm_eps)

    def feed_forward(self, name: str, x: Node) -> Node:
        config = self.config
        gate, up = (
            self.linear(f"{name}.{part}_proj", x, config.intermediate_size, config.mlp_bias)
            for part in ("gate", "up")
        )
        gated = self.net.layer(ops.swiglu, f"{name}.gated", gate, up)
        return self.linear(f"{name}.down_proj", gated, config.hidden_size, config.mlp_bias)

    def rotation(self) -> tuple[Node, Node]:
        """The cosine and the sine of each pair's angle at each new position."""
        frequencies, t = self.config.frequencies(), self.t
        (k,) = pm.indices(len(frequencies), names="k")
        angle = pm.cast(FLOAT32, self.position + t) * pm.variable(frequencies)[k]
        cos, sin = (pm.temp(name, shape=(self.tokens, len(frequencies))) for name in ("cos", "sin"))
        cos[t, k], sin[t, k] = pm.cos(angle), pm.sin(angle)
        return cos, sin

    def attention(self, name: str, x: Node, rotation: tuple[Node, Node]) -> Node:
        config, b, t, depth = self.config, self.b, self.t, self.config.head_dim
        (batch, tokens), (d,), half = self.rows, pm.indices(depth, names="d"), depth // 2

        def by_head(part: str, heads: int, h: Node) -> Node:
            has_bias = config.attention_bias or config.model_type == "qwen2"
            y = self.linear(f"{name}.{part}_proj", x, heads * depth, has_bias)
            if part == "v":
                return y[b, t, h * depth + d]
            cos, sin = (table[t, d % half] for table in rotation)
            partner = y[b, t, h * depth + (1 - d // half) * half + d % half]
            return y[b, t, h * depth + d] * cos + pm.where(d < half, -partner, partner) * sin

        heads, groups = config.num_attention_heads, config.num_key_value_heads
        h, g, side = pm.indices(heads, groups, 2)
        queries = pm.temp(f"{name}.queries", shape=(batch, heads, tokens, depth))
        queries[b, h, t, d] = by_head("q", heads, h)
        # Keys and values share a state, since each state adds to the time of a call.
        full = f"the cache is full at {self.capacity:,} tokens; set 'position' to 0, or raise capacity"
        empty = np.zeros((2, batch, groups, self.capacity, depth), FLOAT32)
        cache = pm.state(f"{name}.cache", empty, out_of_range=full)
        new = pm.where(side < 1, by_head("k", groups, g), by_head("v", groups, g))
        cache[side, b, g, self.position + t, d] = new
        operands = queries, cache[0, :, :, :, :], cache[1, :, :, :, :], self.position
        mixed = self.net.layer(ops.attention_to_cache, name, *operands, window=config.sliding_window)
        joined = pm.temp(f"{name}.joined", shape=(batch, tokens, heads * depth))
        (c,) = pm.indices(joined.dims[-1], names="c")
        joined[b, t, c] = mixed[b, c // depth, t, c % depth]
        return self.linear(f"{name}.o_proj", joined, config.hidden_size, config.attention_bias)


def _project(x: Node, weight: Callable[[Node, Node], Node], y: Node, bias: Node | None = None) -> None:
    *rows, o, k = pm.indices(*y.dims, x.dims[-1])
    total = pm.sum([k], x[rows, k] * weight(o, k), name=f"{y.name}.product")
    y[rows, o] = total if bias is None else total + bias[o]


def quantised(values: Array, bits: int, group: int) -> tuple[Array, Array]:
    """A matrix's codes, two to a byte at 4 bits, and its groups' scales."""
    groups = values.astype(FLOAT32).reshape(len(values), -1, group)
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(2, keepdims=True), 2)
    # With so few codes, the peak gets the one that has no opposite.
    scales = (np.abs(peaks) / 127 if bits == 8 else peaks / -8).astype(FLOAT16)
    groups /= np.where(scales == 0, np.float32(1), scales)
    steps = np.rint(groups, out=groups).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).astype(np.int8)
    steps = steps.reshape(values.shape)
    return steps if bits == 8 else pack_nibbles(steps + 8, 1, group), scales[..., 0]


def _model_folder(given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        message = f"llama takes a folder, such as save_pretrained writes, not a {type(given).__name__}"
        raise GraphError(message, user_source())
    folder = Path(given).expanduser()
    if not (folder / "config.json").is_file():
        advice = "for a model on Hugging Face, give the folder that huggingface_hub.snapshot_download returns"
        raise FileFormatError(f"'{given}' isn't a folder that holds config.json; {advice}", user_source())
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} can't be read: {getattr(error, 'strerror', error)}") from None
    if not isinstance(contents, dict):
        raise FileFormatError(f"{path} holds no JSON object")
    return contents


def _read_config(path: Path) -> Config:
    written = _read_json(path)
    for rope in (written.get("rope_parameters"), written.get("rope_scaling")):  # the second is the older name
        written |= {"rope_type": rope.get("type"), **rope} if isinstance(rope, dict) else {}
    given = {key: value for key, value in written.items() if value is not None}
    for key, supported in _SUPPORTED.items():
        if key in given and given[key] not in supported:
            others = f"; it takes {', '.join(map(repr, supported))}" * bool(supported)
            raise UnsupportedError(f"{path} sets {key} to {given[key]!r}, which llama lacks{others}")
    if given.get("model_type") != "mistral":  # the others ignore it
        given.pop("sliding_window", None)
    kinds: dict[str, Any] = {"int": int, "int | None": int, "float": int | float, "bool": bool, "str": str}
    settings: dict[str, Any] = {}
    for field in fields(Config):
        if field.name in ("num_key_value_heads", "head_dim"):
            heads = settings["num_attention_heads"]
            given = {"num_key_value_heads": heads, "head_dim": settings["hidden_size"] // heads} | given
        value, kind = given.get(field.name, field.default), kinds[str(field.type)]
        if value is not None and not (isinstance(value, kind) and (kind in (bool, str) or value > 0)):
            problem = f"sets {field.name} to {value!r}" if field.name in given else f"has no {field.name}"
            raise FileFormatError(f"{path} {problem}")
        settings[field.name] = value
    return Config(**settings)


def _read_weights(folder: Path, config: Config) -> Mapping[str, Array]:
    index, names = folder / "model.safetensors.index.json", ["model.safetensors"]
    if not (folder / names[0]).exists():
        if not index.exists():
            advice = "Transformers' save_pretrained converts weights of another format"
            raise FileFormatError(f"{folder} has neither {names[0]} nor {index.name}; {advice}")
        places = _read_json(index).get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not names or any(Path(name).name != name for name in names):
            raise FileFormatError(f"{index} must have a weight_map that names files in its own folder")
    arrays = {key: array for name in names for key, array in read_safetensors(folder / name).items()}
    # Older files have tables that follow from the settings, and some repeat the tied embeddings.
    spare = ("rotary_emb.inv_freq", *["lm_head.weight"] * config.tie_word_embeddings)
    return {key: array for key, array in arrays.items() if not key.endswith(spare)}
