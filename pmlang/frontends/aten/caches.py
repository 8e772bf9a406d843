"""The key/value caches of the `transformers` package, as containers that `torch.export` can look into."""

from __future__ import annotations

import sys
from typing import Any

from pmlang.errors import UnsupportedError

_HALVES = ("self_attention_cache", "cross_attention_cache")
_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def _is_a(value: Any, name: str) -> bool:
    return type(value) is getattr(sys.modules.get("transformers.cache_utils"), name, None)


def unpacked(value: Any) -> Any:
    """The tensors of a cache. Any other value stays."""
    if _is_a(value, "EncoderDecoderCache"):
        return {half.partition("_")[0]: unpacked(getattr(value, half)) for half in _HALVES}
    if not _is_a(value, "DynamicCache"):
        return value
    for layer in value.layers:
        if not any(_is_a(layer, name) for name in _LAYERS):
            raise UnsupportedError(f"pmlang can't pass a cache that has a {type(layer).__name__}")
    return [{"keys": layer.keys, "values": layer.values} for layer in value.layers if layer.keys is not None]


def packed(example: Any, contents: Any) -> Any:
    """A cache like the example. It keeps every position, and leaves sliding windows to the model's masks."""
    if _is_a(example, "EncoderDecoderCache"):
        return type(example)(
            *(packed(getattr(example, half), own) for half, own in zip(_HALVES, contents.values()))
        )
    if any(
        layer.get_seq_length() != own["keys"].shape[-2]
        for layer, own in zip(example.layers, unpacked(example))
    ):
        raise UnsupportedError("the example's cache has dropped positions; give one shorter than its window")
    return type(example)([(layer["keys"], layer["values"]) for layer in contents])
