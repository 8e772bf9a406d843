"""From an artifact's folder to a graph."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pmlang import lang as pm
from pmlang.errors import FileFormatError, PmlangError, Source, UnsupportedError
from pmlang.files import PathLike
from pmlang.frontends.lattice.operations import operands_of, translate
from pmlang.frontends.lattice.syntax import Module, Type, read_module
from pmlang.frontends.lattice.weights import WeightFile
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.scope import detached
from pmlang.lang.structure import uncollected
from pmlang.ops import sparse
from pmlang.ops.defining import assign
from pmlang.progress import working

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
