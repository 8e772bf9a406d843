"""From an artifact's folder to a graph: its weights as states, and its operations as calls of `pm.sparse`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pmlang import lang as pm
from pmlang.errors import FileFormatError, PmlangError, Source, UnknownNameError, UnsupportedError
from pmlang.files import PathLike
from pmlang.frontends.lattice.syntax import Choice, Module, Operation, Type, read_module
from pmlang.ir.dtypes import is_float
from pmlang.lang.node import Node, Size, nodes_in
from pmlang.lang.scope import detached
from pmlang.lang.structure import uncollected
from pmlang.ops import sparse
from pmlang.ops.defining import assign, one_of
from pmlang.ops.sparse import PackedWeight
from pmlang.ops.sparse.coordinates import as_triple
from pmlang.ops.sparse.tensors import recorded
from pmlang.progress import working
from pmlang.safetensors_file import read_safetensors

PACKED_SUFFIXES = [".weight", ".scales", ".biases"]  # of the codes, the scales and the offsets
_BITS = {"int4": 4, "int8": 8}
_RANKS = {"linear_o_i": 2, "embedding_n_c": 2, "bias_c": 1, "channel_c": 1}


@dataclass(frozen=True)
class Weight:
    """What `lattice.weight` yields. The operation that uses it says what it must be."""

    key: str
    layout: str
    packing: Choice


class WeightFile:
    def __init__(self, path: Path, version: int) -> None:
        self._arrays = read_safetensors(path)
        self._name, self._version = path.name, version
        self._kernel_layout = "conv3d_o_zyx_i" if version == 0 else "conv3d_o_xyz_i"
        self._states: dict[str, Node] = {}

    def declare(self, storage_key: str, layout: str, packing: Choice) -> Weight:
        key = storage_key
        if layout not in (known := [self._kernel_layout, *_RANKS]):
            message = f"'{key}' has the layout {layout}, but those of IR version {self._version} are"
            raise FileFormatError(f"{message} {', '.join(known)}")
        if packing.value not in ("dense", *_BITS) or packing.settings.get("mode", "affine") != "affine":
            raise UnsupportedError(f"'{key}' must have the packing dense, or int4 or int8 in affine mode")
        weight = Weight(key, layout, packing)
        for name in _stored_names(weight):
            if name not in self._arrays:
                missing = UnknownNameError.among(name, self._arrays, f"{self._name} has no weight")
                raise FileFormatError(missing.message)
        rank, shape = _RANKS.get(layout, 5), np.shape(self._arrays.get(key, ()))
        if packing.value == "dense" and len(shape) != rank:
            raise FileFormatError(f"'{key}' has shape {shape}, but the layout {layout} has {rank} axes")
        return weight

    def _state(self, name: str, is_code: bool = False) -> Node:
        if name not in self._states:
            array = self._arrays[name]
            if (array.dtype != np.uint32) if is_code else (not is_float(array.dtype)):
                wanted = "uint32" if is_code else "floating-point"
                raise FileFormatError(f"'{name}' must hold {wanted} values, not {array.dtype} ones")
            values = array if is_code else array.astype(np.float32, copy=False)
            self._states[name] = pm.state(name, values, dtype=values.dtype)
        return self._states[name]

    def value(self, weight: Weight, *layouts: str, size: Any = 1) -> Any:
        """A state, or a PackedWeight of states."""
        if weight.layout not in layouts:
            wanted = " or ".join(layouts)
            raise FileFormatError(
                f"'{weight.key}' has the layout {weight.layout}, but {wanted} is needed here"
            )
        if weight.packing.value == "dense":
            return self._state(weight.key)
        if weight.layout not in (self._kernel_layout, "linear_o_i"):
            raise FileFormatError(
                f"'{weight.key}' is packed, which only convolution and linear weights can be"
            )
        codes, scales, offsets = _stored_names(weight)
        parts = self._state(codes, is_code=True), self._state(scales), self._state(offsets)
        group_size = weight.packing.settings.get("group_size", 32)
        return PackedWeight(*parts, _BITS[weight.packing.value], group_size, size)

    def kernel(self, weight: Weight, size: tuple[Size, ...]) -> Any:
        if self._version == 0 and math.prod(size) % 2 and sum(extent > 1 for extent in size) > 1:
            raise UnsupportedError(
                f"IR version 0 doesn't say in which order the taps of the {size} kernel '{weight.key}' are"
                " stored; export the model again in version 1 or 2"
            )
        value = self.value(weight, self._kernel_layout, size=size)
        if isinstance(value, Node) and value.dims[1:4] != size:
            raise FileFormatError(
                f"'{weight.key}' has shape {value.dims}, but the layout {weight.layout} for a kernel of size"
                f" {size} is (out, {', '.join(map(str, size))}, in)"
            )
        return value


def _stored_names(weight: Weight) -> list[str]:
    suffixes = [""] if weight.packing.value == "dense" else PACKED_SUFFIXES
    return [weight.key + suffix for suffix in suffixes]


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
    "weight": Rule("", "storage_key layout packing", WeightFile.declare),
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


GRAPH_FILE, WEIGHT_FILE = "graph.mlir", "weights.safetensors"

_DIGESTS = {0: "314833e3", 1: "eb5aaff9", 2: "1380f1e8"}  # how that of each IR version starts
_ELEMENTS = {"f16": "float16", "f32": "float32", "i32": "int32", "i64": "int64"}
SPARSE_ROLES = ["sparse_coords", "sparse_features", "sparse_active"]
_OUTPUT_KINDS = {"tensor": "T", "sparse_tensor": "S"}


@working("Importing")
@uncollected()
def from_lattice(folder: PathLike) -> Node:
    """The graph of an artifact of IR version 0, 1 or 2. Coordinates are in lattice units.

    Inputs keep their names, and weights become states named by their storage keys. A sparse result
    NAME becomes the outputs NAME.coords, NAME.features and NAME.active.
    """
    folder = Path(folder)
    for name in (GRAPH_FILE, WEIGHT_FILE):
        if not (folder / name).is_file():
            raise FileFormatError(f"{folder} is not a lattice artifact: it isn't a folder that holds {name}")
    module = read_module(folder / GRAPH_FILE)
    starts: dict[int, Source] = {}  # the line of the nodes from each position on

    @contextmanager
    def line(source: Source) -> Iterator[None]:
        starts[len(graph.nodes)] = source
        try:
            yield
        except PmlangError as error:
            error.at = error.at or source
            raise

    with detached(), Node(name=folder.resolve().name or "lattice") as graph:
        with line(module.attribute_sources.get("lattice.ir_version", module.source)):
            version = _version(module)
        weights = WeightFile(folder / WEIGHT_FILE, version)
        with line(module.source):
            values = _inputs(module)
        for operation in module.operations:
            with line(operation.source):
                for name, value in zip(operation.results, translate(operation, values, weights)):
                    _define(values, name, value)
        with line(module.returned.source):
            _outputs(module, values)
    _give_sources(graph, starts)
    return graph


def _give_sources(graph: Node, starts: dict[int, Source]) -> None:
    source = None
    for position, listed in enumerate(graph.nodes.values()):
        source, pending = starts.get(position, source), [listed]
        while pending:
            if (node := pending.pop()).source is None:
                node.source = source
                pending += [
                    *nodes_in([node.args, node.dims, node.dependencies]),
                    *(node._children or {}).values(),
                ]


def _define(values: dict[str, Any], name: str, value: Any) -> None:
    if name in values:
        raise FileFormatError(f"{name} is defined twice")
    values[name] = value


def _version(module: Module) -> int:
    version, digest = (module.attributes.get(f"lattice.{key}") for key in ("ir_version", "schema_digest"))
    if version is None:
        raise FileFormatError("the module lacks the attribute 'lattice.ir_version'")
    if type(version) is not int or version not in _DIGESTS:
        raise UnsupportedError(f"the IR version is {version!r}, and only 0, 1 and 2 can be read")
    if not isinstance(digest, str) or not re.fullmatch(_DIGESTS[version] + "[0-9a-f]{56}", digest):
        message = f"the schema digest {digest!r} is not that of IR version {version}"
        at = module.attribute_sources.get("lattice.schema_digest")
        raise UnsupportedError(f"{message}, which starts with {_DIGESTS[version]}", at)
    if (named := module.attributes.get("lattice.weight_file", WEIGHT_FILE)) != WEIGHT_FILE:
        at = module.attribute_sources["lattice.weight_file"]
        raise FileFormatError(f"the weight file must be '{WEIGHT_FILE}', not {named!r}", at)
    return version


def _names_and_roles(module: Module, side: str, count: int) -> tuple[list[str], list[str]]:
    keys = f"lattice.{side}_names", f"lattice.{side}_roles"
    for key in keys:
        listed = module.attributes.get(key)
        if not isinstance(listed, list) or len(listed) != count:
            message = f"'{key}' must list {count} strings, one for each {side} of the function"
            raise FileFormatError(message, module.attribute_sources.get(key))
    names, roles = (module.attributes[key] for key in keys)
    if len(set(names)) != count:
        raise FileFormatError(f"'{keys[0]}' repeats a name", module.attribute_sources[keys[0]])
    return names, roles


def _dtype(declared: Type) -> str:
    if declared.element not in _ELEMENTS:
        raise UnsupportedError(f"the element type {declared.element} is none of {', '.join(_ELEMENTS)}")
    return _ELEMENTS[declared.element]


def _check_input_roles(roles: Sequence[str], at: Source) -> None:
    position = 0
    while position < len(roles):
        if roles[position : position + 3] == SPARSE_ROLES:
            position += 2
        elif roles[position] != "tensor":
            message = f"input {position} has the role '{roles[position]}'; the roles are tensor, and the run"
            raise FileFormatError(f"{message} {', '.join(SPARSE_ROLES)}", at)
        position += 1


def _inputs(module: Module) -> dict[str, Any]:
    names, roles = _names_and_roles(module, "input", len(module.arguments))
    _check_input_roles(roles, module.attribute_sources["lattice.input_roles"])
    values: dict[str, Any] = {}
    shape: list[Any] = []
    for (argument, declared), name, role in zip(module.arguments, names, roles):
        if declared.kind != "tensor":
            raise FileFormatError(f"the argument {argument} must be a tensor, not a {declared.kind}")
        shared = shape[:1] if role == "sparse_features" and declared.shape[:1] == (None,) else []
        sizes = list(enumerate(declared.shape))[len(shared) :]
        shape = shared + [pm.parameter(f"{name}.size{axis}") if n is None else n for axis, n in sizes]
        variable = pm.input(name, shape, dtype=_dtype(declared))
        _define(values, argument, _converted(variable, "float32") if declared.element == "f16" else variable)
    return values


def _converted(array: Node, dtype: str) -> Node:
    """Between the inputs and the outputs, all arithmetic is in float32."""
    assign(out := pm.temp(dtype=dtype), array)
    return out.latest


def _outputs(module: Module, values: dict[str, Any]) -> None:
    returned = module.returned
    names, roles = _names_and_roles(module, "output", len(module.result_types))
    if unknown := [role for role in roles if role not in _OUTPUT_KINDS]:
        message = f"an output has the role '{unknown[0]}'; the roles are {' and '.join(_OUTPUT_KINDS)}"
        raise FileFormatError(message, module.attribute_sources["lattice.output_roles"])
    results = operands_of(returned, "".join(_OUTPUT_KINDS[role] for role in roles), values)
    for name, declared, result in zip(names, module.result_types, results):
        if not isinstance(result, sparse.SparseTensor):
            assign(pm.output(name, dtype=_dtype(declared)), result)
        elif declared.element == "f16":
            sparse.output(name, sparse.SparseTensor(result.support, _converted(result.features, "float16")))
        else:
            sparse.output(name, result)
