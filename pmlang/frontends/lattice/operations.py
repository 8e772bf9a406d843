"""Each operation of the lattice dialect, as a call of `pm.sparse`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pmlang import lang as pm
from pmlang.errors import FileFormatError, UnknownNameError, UnsupportedError
from pmlang.frontends.lattice.syntax import Choice, Operation
from pmlang.frontends.lattice.weights import Weight, WeightFile
from pmlang.lang.node import Node
from pmlang.ops import sparse
from pmlang.ops.checks import one_of
from pmlang.ops.sparse.calls import recorded
from pmlang.ops.sparse.geometry import as_triple

# A sparse tensor, a dense tensor and a weight. In a signature, a lowercase letter is optional.
_KINDS: dict[str, tuple[type, str]] = {
    "S": (sparse.SparseTensor, "a sparse tensor"),
    "T": (Node, "a dense tensor"),
    "W": (Weight, "a weight"),
}
_NUMBER = (int | float, "a number")
_TRIPLE = (tuple, "an array")
_WORD = (str, "a name")
_ATTRIBUTES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(["kernel_size", "stride", "padding", "dilation", "voxel_size", "origin"], _TRIPLE),
    **dict.fromkeys(["eps", "alpha", "beta", "threshold", "fill", "lhs_fill", "rhs_fill"], _NUMBER),
    **dict.fromkeys(["batch_size", "axis"], (int, "a whole number")),
    "packing": (Choice, "a packing"),
}


class Rule(NamedTuple):
    """`translate` takes the weight file, the operands, and the attributes by name."""

    signature: str
    attributes: str  # separated by spaces; one that ends in ? may be left out
    translate: Callable[..., Any]


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda weights, *operands, **attributes: function(*operands, **attributes)


def _vector(weights: WeightFile, weight: Weight | None) -> Node | None:
    return None if weight is None else weights.value(weight, "bias_c", "channel_c")


def _with_vectors(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda weights, x, *rest, eps: function(
        x, *(_vector(weights, operand) for operand in rest), eps=eps
    )


def _make(coords: Node, features: Node, active: Node, stride: Any, coord_order: str) -> sparse.SparseTensor:
    one_of(coord_order, ["batch_x_y_z"], "the coordinate order")
    return sparse.tensor(coords, features, active, stride)


@recorded
def _decompose(x: sparse.SparseTensor) -> tuple[Node, ...]:
    (active := pm.temp(shape=(1,), dtype="int32")).write(x.rows)
    return x.coords, x.features, active.latest


def _convolution(
    function: Callable[..., Any], weights: WeightFile, x: Any, *rest: Any, kernel_size: Any, **settings: Any
) -> sparse.SparseTensor:
    one_of(settings.pop("accumulation", "canonical_f32"), ["canonical_f32"], "the accumulation")
    *target, weight, bias = rest
    settings |= {"target": target[0]} if target else {}
    kernel = weights.kernel(weight, as_triple(kernel_size, "kernel size"))
    return function(x, kernel, _vector(weights, bias), normalized="eps" in settings, **settings)


def _linear(weights: WeightFile, x: Node, weight: Weight, bias: Weight | None) -> Node:
    return sparse.linear(x, weights.value(weight, "linear_o_i"), _vector(weights, bias))


def _softmax(x: Node, axis: int) -> Node:
    if axis not in (-1, len(x.dims) - 1):
        raise UnsupportedError(f"softmax works on the last axis only, not on axis {axis}")
    return sparse.softmax(x)


def _elementwise(x: Node, kind: str) -> Node:
    return sparse.activation(x, one_of(kind, ("exp", "round"), "the kind"))


def _embedding(weights: WeightFile, indices: Node, weight: Weight) -> Node:
    return sparse.embedding_lookup(indices, weights.value(weight, "embedding_n_c"))


def _convolution_rule(function: Callable[..., Any], attributes: str, signature: str = "SWw") -> Rule:
    return Rule(signature, f"{attributes} accumulation?", partial(_convolution, function))


_GEOMETRY = "kernel_size stride padding dilation"
_GRID = "voxel_size origin"

RULES: dict[str, Rule] = {
    "weight": Rule(
        "",
        "storage_key layout packing",
        lambda weights, storage_key, layout, packing: weights.declare(storage_key, layout, packing),
    ),
    "sparse.make": Rule("TTT", "stride coord_order", _plain(_make)),
    "sparse.decompose": Rule("S", "", _plain(_decompose)),
    "sparse.with_features": Rule("ST", "", _plain(sparse.SparseTensor.with_features)),
    "sparse.binary": Rule("SS", "op join lhs_fill? rhs_fill?", _plain(sparse.binary)),
    "sparse.cat": Rule("SS", "join", _plain(sparse.cat)),
    "sparse.reindex": Rule("SS", "fill?", _plain(sparse.reindex)),
    "conv3d": _convolution_rule(sparse.conv3d, _GEOMETRY),
    "target_conv3d": _convolution_rule(sparse.conv3d, _GEOMETRY, "SSWw"),
    "subm_conv3d": _convolution_rule(sparse.subm_conv3d, "kernel_size dilation"),
    "normalized_subm_conv3d": _convolution_rule(sparse.subm_conv3d, "kernel_size dilation eps"),
    "conv_transpose3d": _convolution_rule(sparse.conv_transpose3d, _GEOMETRY),
    "normalized_conv_transpose3d": _convolution_rule(sparse.conv_transpose3d, f"{_GEOMETRY} eps"),
    "target_conv_transpose3d": _convolution_rule(sparse.conv_transpose3d, _GEOMETRY, "SSWw"),
    "target_normalized_conv_transpose3d": _convolution_rule(
        sparse.conv_transpose3d, f"{_GEOMETRY} eps", "SSWw"
    ),
    "generative_conv_transpose3d": _convolution_rule(
        sparse.generative_conv_transpose3d, "kernel_size stride"
    ),
    "normalized_generative_conv_transpose3d": _convolution_rule(
        sparse.generative_conv_transpose3d, "kernel_size stride eps"
    ),
    "pool3d": Rule("S", f"mode {_GEOMETRY}", _plain(sparse.pool3d)),
    "pool_transpose3d": Rule("Ss", _GEOMETRY, _plain(sparse.pool_transpose3d)),
    "trilinear_upsample3d": Rule("Ss", "stride", _plain(sparse.trilinear_upsample3d)),
    "global_pool": Rule("S", "mode batch_size", _plain(sparse.global_pool)),
    "voxelize": Rule("TTTT", f"{_GRID} reduction stride", _plain(sparse.voxelize)),
    "devoxelize": Rule("TSTT", f"{_GRID} interpolation", _plain(sparse.devoxelize)),
    "linear": Rule("TWw", "", _linear),
    "activation": Rule("T", "kind approximate? alpha? beta? threshold?", _plain(sparse.activation)),
    "batch_norm": Rule("TWWWW", "eps", _with_vectors(sparse.batch_norm)),
    "layer_norm": Rule("TWW", "eps", _with_vectors(sparse.layer_norm)),
    "rms_norm": Rule("TW", "eps", _with_vectors(sparse.rms_norm)),
    "softmax": Rule("T", "axis", _plain(_softmax)),
    "elementwise": Rule("T", "kind", _plain(_elementwise)),
    "embedding_lookup": Rule("TW", "", _embedding),
}
RULES = {f"lattice.{name}": rule for name, rule in RULES.items()}


def operands_of(operation: Operation, signature: str, values: Mapping[str, Any]) -> list[Any]:
    """One value for each letter of the signature, with None for an optional one that is absent."""
    least, given = sum(map(str.isupper, signature)), operation.operands
    if not least <= len(given) <= len(signature):
        counts = f"{least}" if least == len(signature) else f"{least} or {len(signature)}"
        raise FileFormatError(f"{operation.name} takes {counts} operands, not {len(given)}")
    for name, letter in zip(given, signature):
        kind, description = _KINDS[letter.upper()]
        if name not in values:
            raise FileFormatError(f"{name} is used before it is defined")
        if not isinstance(values[name], kind):
            raise FileFormatError(f"{operation.name} needs {description} in the place of {name}")
    return [*(values[name] for name in given), *[None] * (len(signature) - len(given))]


def _attributes_of(operation: Operation, listed: list[str]) -> dict[str, Any]:
    for name in listed:
        if not name.endswith("?") and name not in operation.attributes:
            raise FileFormatError(f"{operation.name} lacks the attribute '{name}'")
    found, known = {}, [name.rstrip("?") for name in listed]
    for name, value in operation.attributes.items():
        if name not in known:
            raise FileFormatError(
                UnknownNameError.among(name, known, f"{operation.name} has no attribute").message
            )
        kind, description = _ATTRIBUTES.get(name, _WORD)
        found[name] = value.value if isinstance(value, Choice) and kind is not Choice else value
        if not isinstance(found[name], kind):
            raise FileFormatError(f"the attribute '{name}' must be {description}, not {found[name]!r}")
    return found


def translate(operation: Operation, values: Mapping[str, Any], weights: WeightFile) -> tuple[Any, ...]:
    """The values of an operation's results, as nodes of the open graph."""
    if operation.name not in RULES:
        raise UnsupportedError(UnknownNameError.among(operation.name, RULES, "there is no operation").message)
    rule = RULES[operation.name]
    operands = operands_of(operation, rule.signature, values)
    made = rule.translate(weights, *operands, **_attributes_of(operation, rule.attributes.split()))
    results = made if isinstance(made, tuple) else (made,)
    if len(results) != len(operation.results):
        raise FileFormatError(f"{operation.name} has {len(results)} results, not {len(operation.results)}")
    return results
