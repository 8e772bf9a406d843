"""Reading PolyMath's messages as Python values."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from pmlang.errors import FileFormatError
from pmlang.files import PathLike
from pmlang.ir.dtypes import Array, is_numeric
from pmlang.proto import polymath_pb2 as pb

Lookup = Callable[[str], Any]

_OLDER_TYPE_FIELD = 23
INT, STRING, DOUBLE, ARRAY, NODE, INTS, STRINGS, DOUBLES = 6, 8, 11, 16, 17, 23, 25, 28
ARRAYS, NODES, DOMAIN, MAP = 33, 34, 35, 37

# What PolyMath keeps for its own use, and what the language works out again.
_BOOKKEEPING = {"alias", "axes", "domain", "graph", "layout", "name", "root_name", "target", "type_modifier"}
_BOOKKEEPING |= {"uid", "write_count", "write_graph"}

VARIABLES = ("placeholder", "parameter", "input", "state", "output", "temp")


def lookup_in(nodes: Mapping[str, Any]) -> Lookup:
    def lookup(name: str) -> Any:
        if name not in nodes:
            raise FileFormatError(f"it uses the node '{name[:80]}' without defining it first")
        return nodes[name]

    return lookup


def parse(path: PathLike) -> pb.Node:
    try:
        root = pb.Node.FromString(Path(path).read_bytes())
    except DecodeError:
        raise FileFormatError("it is cut short, damaged, nested too deeply, or not an .srdfg file") from None
    if not root.name or not root.python_class:
        raise FileFormatError("it is empty, cut short, or not an .srdfg file")
    return root


def class_of(node: pb.Node) -> tuple[str, str]:
    """The module, within PolyMath, and the class that a node claims. A user's module keeps its whole name."""
    module, _, name = node.python_class.removeprefix("polymath.srdfg.").rpartition(".")
    return module, name


def type_of(attribute: pb.Attribute) -> int:
    if attribute.type:
        return attribute.type
    unknown: Any = UnknownFieldSet(attribute)
    older = (field.data for field in unknown if field.field_number == _OLDER_TYPE_FIELD)
    return next((message for message in older if isinstance(message, int)), 0)


def value_of(attribute: pb.Attribute, lookup: Lookup) -> Any:
    """`lookup` gives the node with a name."""
    readers: dict[int, Callable[[], Any]] = {
        INT: lambda: attribute.integer,
        DOUBLE: lambda: attribute.real,
        STRING: lambda: attribute.text.decode(),
        NODE: lambda: lookup(attribute.text.decode()),
        ARRAY: lambda: _array(attribute.array.contents),
        INTS: lambda: tuple(attribute.integers),
        DOUBLES: lambda: tuple(attribute.reals),
        STRINGS: lambda: tuple(text.decode() for text in attribute.texts),
        NODES: lambda: [lookup(text.decode()) for text in attribute.texts],
        ARRAYS: lambda: [_array(array.contents) for array in attribute.arrays],
        DOMAIN: lambda: [value_of(index, lookup) for index in attribute.domain.indices],
        MAP: lambda: {key: value_of(attribute.mapping[key], lookup) for key in sorted(attribute.mapping)},
    }
    if (kind := type_of(attribute)) not in readers:
        raise FileFormatError(f"it has an attribute of the unknown type {kind}")
    return readers[kind]()


def settings_of(node: pb.Node, lookup: Lookup) -> dict[str, Any]:
    return {key: value_of(node.kwargs[key], lookup) for key in sorted(node.kwargs) if key not in _BOOKKEEPING}


def operation_of(node: pb.Node) -> str:
    """The name of an operator or a function. It is only ever looked up in a fixed table."""
    target = node.kwargs["target"].text.decode() if "target" in node.kwargs else node.op_name
    module, _, name = target.rpartition(".")
    if module not in ("", "_operator", "operator", "builtins", "numpy") and not module.startswith(
        "polymath."
    ):
        raise FileFormatError(
            f"its node '{node.name[:80]}' calls {target[:80]}, which isn't an operation of the language"
        )
    return name.lstrip("_")


def _array(contents: bytes) -> Array:
    try:
        array = np.load(io.BytesIO(contents), allow_pickle=False)
    except Exception:  # NumPy's header parser raises many kinds, and a false shape gives MemoryError
        array = None
    if not isinstance(array, np.ndarray) or not is_numeric(array.dtype):
        raise FileFormatError("it has an array that is damaged or doesn't hold numbers")
    return array
