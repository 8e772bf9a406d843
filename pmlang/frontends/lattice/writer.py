"""From a graph's calls of `pm.sparse` to an artifact's folder."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from pmlang import lang as pm
from pmlang.errors import MissingValueError, UnsupportedError
from pmlang.files import PathLike, replacing
from pmlang.frontends.lattice.reader import GRAPH_FILE, PACKED_SUFFIXES, RULES, SPARSE_ROLES, WEIGHT_FILE
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, Array, DType, is_float
from pmlang.ir.mlir_syntax import element_type, literal, quoted, tensor_type
from pmlang.lang.binding import default_outputs, descendants
from pmlang.lang.node import Node, nodes_in, require_graph
from pmlang.lang.scope import inspecting
from pmlang.lang.structure import reachable
from pmlang.ops.sparse import pack
from pmlang.ops.sparse.coordinates import Geometry, as_triple
from pmlang.ops.sparse.tensors import Call, calls_of

_DIGEST = "1380f1e819fc0eb1af587202ecec3c14ec2c981d249333c5061f0263f82072ad"  # of IR version 2's operations
_SPARSE = "!lattice.sparse_tensor<rank = 3, coord = batch_x_y_z, feature = row_channel, dtype = {}>"
_LAYOUTS = {"conv3d": "conv3d_o_xyz_i", "linear": "linear_o_i", "embedding": "embedding_n_c"}
_RENAMED = {"tensor": "sparse.make", "_decompose": "sparse.decompose"} | {
    operator: f"sparse.{operator}" for operator in ("with_features", "binary", "cat", "reindex")
}
_ENUMS = {
    "coord_order": "coord",
    "op": "binary_op",
    "join": "join",
    "mode": "pool_mode",
    "reduction": "voxel_reduction",
    "interpolation": "point_interpolation",
    "kind": "activation",
    "approximate": "gelu_approx",
}
# The operators' parameters that are operands, in the order that operations take them.
_INTEGERS = ("active", "batch_indices", "active_rows", "indices")
_TENSORS = ("self", "a", "b", "x", "points", "target", "voxels", "coords", "features", *_INTEGERS)
_FAMILIES = {"weight": "", "scale": "channel", "bias": "bias", "mean": "channel", "var": "channel"}


class _Value(NamedTuple):
    name: str
    type: str


class _Packing(NamedTuple):
    bits: int | None
    group_size: int
    scale_dtype: Any


@inspecting()
def to_lattice(
    graph: Node, folder: PathLike, bits: int | None = None, group_size: int = 32, scale_dtype: Any = "float16"
) -> Path:
    """Write a network of `pm.sparse`'s operators as an artifact of IR version 2. Returns the folder.

    With `bits`, 4 or 8, the weights of convolutions and linear layers are packed, as by `pm.sparse.pack`.
    """
    require_graph(graph, "to_lattice")
    if bits is not None:
        pack(np.zeros((1, 1)), bits, group_size, scale_dtype)  # which refuses bad settings
    writer = _Writer(graph, _Packing(bits, group_size, scale_dtype))
    text, folder = writer.module(), Path(folder)
    with replacing(folder / GRAPH_FILE) as graph_file, replacing(folder / WEIGHT_FILE) as weight_file:
        graph_file.write(text.encode())
        graph_file.flush()  # so that neither replaces an older file until both are whole
        weight_file.write(safetensors.numpy.save(writer.arrays))
    return folder


def _refusal(what: str, node: Node | None = None) -> UnsupportedError:
    return UnsupportedError(f"a lattice artifact can't hold {what}", node.source if node else None)


def _key(value: Any) -> Hashable:
    """What a sparse tensor, or a node, is known by."""
    return (value["sites"], value["features"]) if isinstance(value, dict) else value


class _Writer:
    def __init__(self, graph: Node, packing: _Packing) -> None:
        self.arrays: dict[str, Array] = {}
        self._graph, self._packing, self._calls = graph, packing, calls_of(graph)
        self._lines: list[str] = []
        self._symbols = Definitions(())
        self._weights: dict[Hashable, _Value] = {}
        self._inputs: dict[Hashable, tuple[str, _Value]] = {}
        self._runs: dict[Hashable, list[Hashable]] = {}  # the three inputs of a sparse tensor, for each
        inputs = [node for node in descendants(graph) if isinstance(node, pm.input)]
        floats = {node.dtype for node in inputs if node.dtype is None or is_float(node.dtype)}
        self._real = FLOAT16 if floats == {FLOAT16} else FLOAT32
        self._declared = inputs
        self._makers: dict[Hashable, list[int]] = {}
        for number, call in enumerate(self._calls):
            for result in call.results:
                for key in (_key(result), *([result["features"]] if isinstance(result, dict) else [])):
                    self._makers.setdefault(key, []).append(number)
        self._results: dict[int, list[_Value]] = {}

    def module(self) -> str:
        for node in descendants(self._graph):
            if isinstance(node, pm.state) and node.writes:
                raise _refusal(f"the state '{node.name}', which the graph writes", node.latest)
        outputs = self._outputs()
        for number in self._needed(outputs.values()):
            self._results[number] = self._operation(number, self._calls[number])
        returned = [self._value(value, len(self._calls)) for value in outputs.values()]
        for node in self._declared:
            self._input(node, node.dtype or FLOAT32)
        keys = [*self._declared, *self._inputs]
        order = list(dict.fromkeys(member for key in keys for member in self._runs.get(key, [key])))
        names, arguments = zip(*map(self._inputs.__getitem__, order)) if order else ((), ())
        roles = [SPARSE_ROLES[self._runs[key].index(key)] if key in self._runs else "tensor" for key in order]
        kinds = ["sparse_tensor" if isinstance(value, dict) else "tensor" for value in outputs.values()]
        lists = {"input_names": names, "input_roles": roles, "output_names": outputs, "output_roles": kinds}
        results = _types(returned) if len(returned) == 1 else f"({_types(returned)})"
        return "\n".join(
            [
                "module attributes {",
                "  lattice.ir_version = 2,",
                f'  lattice.schema_digest = "{_DIGEST}",',
                *(f"  lattice.{key} = [{', '.join(map(quoted, words))}]," for key, words in lists.items()),
                f'  lattice.weight_file = "{WEIGHT_FILE}"',
                "} {",
                "  func.func @forward(",
                ",\n".join(f"    {value.name}: {value.type}" for value in arguments),
                f"  ) -> {results} {{",
                *(f"    {line}" for line in self._lines),
                f"    return {_names(returned)} : {_types(returned)}",
                "  }",
                "}\n",
            ]
        )

    def _outputs(self) -> dict[str, Any]:
        """Each result's node, or its sparse tensor."""
        whole = {node: call for call in self._calls if call.operator == "output" for node in call.results}
        outputs = {}
        for name in default_outputs(self._graph):
            node = self._graph[name].latest
            if (call := whole.get(node)) and all(part.variable.latest is part for part in call.results):
                self._require_unedited(call)
                outputs[call.arguments["name"]] = call.arguments["x"]
            else:
                outputs[name] = node
        if not outputs:
            raise _refusal(f"'{self._graph.name}', which has no output", self._graph)
        return outputs

    def _require_unedited(self, call: Call) -> None:
        if call.is_edited:
            what = f"the formula of {call.operator} as a pass, or binding its sizes, has changed it"
            raise _refusal(f"{what}; export the graph as it was built", nodes_in(call.results)[-1])

    def _source(self, value: Any, before: int) -> tuple[int | None, Any]:
        """The number of the last call that gave a value, or None for an input. Copies are passed over."""
        while True:
            if makers := [number for number in self._makers.get(_key(value), ()) if number < before]:
                return makers[-1], value
            if isinstance(value, pm.input):
                return None, value
            node = value["features"] if isinstance(value, dict) else value
            if not self._is_copy(node):
                raise _refusal(f"{_described(node)}: it has only pm.sparse's operators", node)
            value = value | {"features": node.args[0]} if isinstance(value, dict) else node.args[0]

    def _is_copy(self, node: Node) -> bool:
        if not isinstance(node, pm.write) or node.args[1] or "combine" in node.kwargs:
            return False
        keeps_type = node.variable.kwargs.get("dtype", "float32") in ("float32", self._real.name)
        return keeps_type and isinstance(node.args[0], Node) and node.dims == node.args[0].dims

    def _needed(self, outputs: Iterable[Any]) -> list[int]:
        pending, needed = [(value, len(self._calls)) for value in outputs], set[int]()
        while pending:
            number, _ = self._source(*pending.pop())
            if number is not None and number not in needed:
                needed.add(number)
                self._require_unedited(call := self._calls[number])
                pending += [
                    (value, number)
                    for name, value in _operands(call)
                    if name not in _FAMILIES and isinstance(value, Node | dict)
                ]
        return sorted(needed)

    def _symbol(self, stem: str) -> str:
        return self._symbols.unused_name(re.sub(r"\W|^(?=\d)|^$", "_", stem, flags=re.ASCII))

    def _add(self, name: str, operands: Sequence[_Value], attributes: str, types: list[str]) -> list[_Value]:
        results = [_Value(f"%{self._symbol(name.removeprefix('sparse.'))}", kind) for kind in types]
        takes, gives = f"({_types(operands)})", _types(results)
        if name == "sparse.decompose":
            takes, gives = _types(operands), f"({gives})"
        braces = f" {{{attributes}}}" if attributes else ""
        self._lines.append(
            f"{_names(results)} = lattice.{name} {_names(operands)}{braces} : {takes} -> {gives}"
        )
        return results

    def _type(self, value: Any) -> str:
        if isinstance(value, dict):
            return _SPARSE.format(element_type(self._real))
        return tensor_type([None, *_sizes(value)[1:]][: len(value.dims)], element_type(self._real))

    def _decomposed(self, tensor: _Value, features: Node) -> list[_Value]:
        types = ["tensor<?x4xi32>", self._type(features), "tensor<1xi32>"]
        return self._add("sparse.decompose", [tensor], "", types)

    def _input(self, node: Node, assumed: DType) -> _Value:
        if node not in self._inputs:
            dtype = node.dtype or assumed  # type: ignore[attr-defined]
            if dtype.name not in ("float16", "float32", "int32", "int64"):
                raise _refusal(f"the input '{node.name}' of type {dtype}", node)
            self._add_input(node, node.name, tensor_type(_sizes(node), element_type(dtype)))
        return self._inputs[node][1]

    def _add_input(self, key: Hashable, name: str, kind: str) -> _Value:
        if key not in self._inputs:
            while any(name == other for other, _ in self._inputs.values()) or (
                key not in self._declared and name in self._graph.nodes
            ):
                name += "_"
            self._inputs[key] = name, _Value(f"%{self._symbol(name)}", kind)
        return self._inputs[key][1]

    def _value(self, value: Any, before: int, assumed: DType = FLOAT32) -> _Value:
        number, value = self._source(value, before)
        if number is None:
            return self._input(value, assumed)
        keys = list(map(_key, self._calls[number].results))
        if _key(value) in keys:
            return self._results[number][keys.index(_key(value))]
        return self._decomposed(self._results[number][0], value)[1]

    def _operation(self, number: int, call: Call) -> list[_Value]:
        name, settings = _name_of(call), dict(call.arguments)
        operands = []
        for role, value in _operands(call):
            if role in _FAMILIES:
                operands += self._weight(role, call, settings)
            elif isinstance(value, Node | dict):
                operands.append(
                    self._value(value, number, INT32 if role in ("coords", *_INTEGERS) else FLOAT32)
                )
            elif role != "target":
                operands.append(self._implied(role, value, call, number))
        if name == "sparse.decompose":
            return self._decomposed(operands[0], call.results[1])
        if name == "sparse.make":
            keys = [
                key for operand in operands for key, (_, value) in self._inputs.items() if value is operand
            ]
            if len(set(keys)) == len(SPARSE_ROLES) and self._runs.keys().isdisjoint(keys):
                self._runs |= dict.fromkeys(keys, keys)
        attributes = _attributes(name, _completed(call, settings), nodes_in(call.results)[-1])
        return self._add(name, operands, attributes, [self._type(call.results[0])])

    def _implied(self, role: str, value: Any, call: Call, number: int) -> _Value:
        """A new input, for an operand that the format requires and the graph left out."""
        _, rows = self._source(call.arguments["coords" if role == "active" else "points"], number)
        if value is not None:
            raise _refusal(f"the number {value} as the {role} of '{rows.name}': make it an input", rows)
        name = f"{rows.name[:-6]}active" if rows.name.endswith("coords") else f"{rows.name}.{role}"
        return self._add_input(
            (rows, role), name, "tensor<?xi32>" if role == "batch_indices" else "tensor<1xi32>"
        )

    def _weight(self, role: str, call: Call, settings: dict[str, Any]) -> list[_Value]:
        """A weight, or none for a bias that may be left out. A kernel's size is added to `settings`."""
        value, operator = settings[role], call.operator
        family = _FAMILIES[role] or ("conv3d" if "conv" in operator else operator.removesuffix("_lookup"))
        if value is None and not operator.endswith("norm"):
            return []
        if isinstance(value, dict):
            settings["kernel_size"] = value["kernel_size"]
        elif family == "conv3d":
            settings["kernel_size"] = value.dims[1:4]
        packs = bool(self._packing.bits) and family in ("conv3d", "linear") and not settings.get("normalized")
        key = (family, packs, *nodes_in(value if value is not None else call.results))
        if key not in self._weights:
            name, arrays, packing = self._stored(role, call, packs)
            while any(name + suffix in self.arrays for suffix in arrays):
                name += "_"
            self.arrays |= {name + suffix: np.ascontiguousarray(array) for suffix, array in arrays.items()}
            symbol, layout = self._symbol(name), _LAYOUTS.get(family, f"{family}_c")
            element = element_type(arrays[""].dtype if "" in arrays else self._real)
            weight = self._weights[key] = _Value(f"%{symbol}", f"!lattice.weight<{family}, {element}>")
            form = f"layout = #lattice.weight_layout<{layout}>, packing = #lattice.packing<{packing}>"
            attributes = f"{{storage_key = {quoted(name)}, {form}}}"
            self._lines.append(f"{weight.name} = lattice.weight @{symbol} {attributes} : {weight.type}")
        return [self._weights[key]]

    def _stored(self, role: str, call: Call, packs: bool) -> tuple[str, dict[str, Array], str]:
        """A weight's storage key, its arrays by what they add to the key, and its packing."""
        value, result = call.arguments[role], call.results[0]
        node = value["codes"] if isinstance(value, dict) else value
        name = node.name if isinstance(node, pm.state) else f"{call.operator}.{len(self._lines)}.{role}"
        if isinstance(value, dict):
            packed = value | {part: self._array(value[part]) for part in ("codes", "scales", "offsets")}
            name = name.removesuffix(".weight") if isinstance(node, pm.state) else name
        else:
            if value is None and _sizes(result)[-1] is None:
                raise _refusal(
                    f"{call.operator} without its {role}, on an unknown number of channels", result
                )
            values = np.full(result.dims[-1], role == "scale") if value is None else self._array(value)
            if not packs:
                return name, {"": _narrowed([values], self._real)[0]}, "dense"
            packed = vars(pack(values, *self._packing))  # type: ignore[arg-type]
        wanted = self._packing.scale_dtype if packs and not isinstance(value, dict) else FLOAT16
        scales, offsets = _narrowed([packed["scales"], packed["offsets"]], np.dtype(wanted))
        form = f"group_size = {packed['group_size']}, scale_dtype = {element_type(scales.dtype)}"
        arrays = dict(zip(PACKED_SUFFIXES, (packed["codes"], scales, offsets)))
        return name, arrays, f"int{packed['bits']}, {form}, mode = affine"

    def _array(self, weight: Node) -> Array:
        """Its value, which a formula may work out from other weights."""
        for node in reachable(weight):
            if isinstance(node, pm.input):
                raise _refusal(f"a weight that depends on the input '{node.name}'", weight)
        try:
            return np.asarray(self._graph(weight))
        except MissingValueError as error:
            raise _refusal(f"a weight without values: {error.message}", weight) from None


def _operands(call: Call) -> list[tuple[str, Any]]:
    """The arguments that are operands, in the operation's order."""
    return [(role, call.arguments[role]) for role in (*_TENSORS, *_FAMILIES) if role in call.arguments]


def _name_of(call: Call) -> str:
    arguments, name = call.arguments, _RENAMED.get(call.operator, call.operator)
    if name == "activation" and arguments["kind"] in ("exp", "round"):
        return "elementwise"
    if "conv" in name:
        name = f"normalized_{name}" if arguments["normalized"] else name
        name = name if arguments.get("target") is None else f"target_{name}"
    if f"lattice.{name}" not in RULES:
        raise _refusal(f"{call.operator} with normalized=True", call.results[0]["features"])
    return name


def _completed(call: Call, settings: dict[str, Any]) -> dict[str, Any]:
    """With what the operator took from its defaults or from a spatial range, which isn't stored."""
    extent = settings["x"]["extent"] if isinstance(settings.get("x"), dict) else None
    if call.operator == "binary" and settings["join"] is None:
        settings["join"] = "outer" if settings["op"] in ("add", "sub") else "inner"
    if call.operator == "global_pool" and settings["batch_size"] in (None, -1):
        settings["batch_size"] = extent[0] if extent else -1
    if call.operator == "activation" and settings["kind"] != "gelu":
        settings["approximate"] = "none"
    if extent and call.operator in ("conv3d", "pool3d") and settings.get("target") is None:
        geometry = Geometry.of(*(settings[key] for key in ("kernel_size", "stride", "padding", "dilation")))
        ends = zip(extent[1:], geometry.stride, geometry.padding, call.results[0]["extent"][1:])
        if any((size - 1 + padding) // stride >= kept for size, stride, padding, kept in ends):
            raise _refusal(f"the spatial range at which {call.operator} clips", call.results[0]["features"])
    return settings | {"coord_order": "batch_x_y_z", "accumulation": "canonical_f32", "axis": -1}


def _attributes(name: str, settings: dict[str, Any], result: Node) -> str:
    entries = []
    for key in RULES[f"lattice.{name}"].attributes.replace("?", "").split():
        value = settings[key]
        if nodes_in(value):
            raise _refusal(f"'{nodes_in(value)[0].name}' as the {key} of {name}: it must be a number", result)
        if key in _ENUMS and name != "elementwise":
            text = f"#lattice.{_ENUMS[key]}<{value}>"
        elif key in ("voxel_size", "origin"):
            text = (
                f"array<f64: {', '.join(literal(length, FLOAT64) for length in np.broadcast_to(value, 3))}>"
            )
        elif key in ("kernel_size", "stride", "padding", "dilation"):
            text = f"array<i64: {', '.join(map(str, as_triple(value, key, 0)))}>"
        elif key in ("batch_size", "axis"):
            text = str(value)
        elif isinstance(value, str):
            text = quoted(value)
        elif np.ndim(value):
            raise _refusal(f"an array as the {key} of {name}: it must be a number", result)
        else:
            text = f"{literal(value, FLOAT64 if math.isfinite(value) else FLOAT32)} : f32"
        entries.append(f"{key} = {text}")
    return ", ".join(entries)


def _narrowed(arrays: Sequence[Array], dtype: DType) -> list[Array]:
    """In float32, or in float16 if that is wanted and holds them."""
    singles = [array.astype(FLOAT32) for array in arrays]
    with np.errstate(over="ignore"):
        halves = [array.astype(FLOAT16) for array in singles] if dtype == FLOAT16 else singles
    return halves if all(map(np.array_equal, halves, singles)) else singles


def _described(node: Node) -> str:
    """A node in the user's terms: by its layer, or its variable."""
    if isinstance(node.graph, pm.Template):
        return f"the layer '{node.graph.name}' ({node.graph.op_name})"
    if isinstance(node, pm.write):
        return f"the formula of '{node.variable.name}'"
    return f"'{node.name}' ({node.op_name.removeprefix('slice_')})"


def _sizes(node: Node) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in node.dims]


def _names(values: Iterable[_Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Iterable[_Value]) -> str:
    return ", ".join(value.type for value in values)
