"""Python values as messages, and back."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.ir.dtypes import Array
from pmlang.lang.arrays import as_array
from pmlang.lang.structure import Ref, canonical_text
from pmlang.proto import srdfg_pb2 as pb
from pmlang.proto.container import DTYPE_NAMES, as_bytes, stored_dtype

MAX_VALUE_DEPTH = 32


@dataclass(frozen=True)
class Opaque:
    """Stands for a setting of a user's template, such as a function, that its body no longer needs."""

    description: str

    def __repr__(self) -> str:
        return self.description


class ValueWriter:
    def __init__(self, graph: pb.Graph) -> None:
        self._graph = graph
        self.arrays: list[Array] = []
        self._by_identity: dict[int, tuple[int, Array]] = {}
        self._by_sample: dict[tuple[Any, ...], list[int]] = {}

    def array(self, array: Array) -> int:
        """The position of an array among those stored, which it joins unless an equal one is there."""
        if id(array) not in self._by_identity:
            if array.dtype.name not in DTYPE_NAMES:
                raise UnsupportedError(f"an array of {array.dtype} values")
            self._by_identity[id(array)] = self._position(array), array
        return self._by_identity[id(array)][0]

    def _position(self, array: Array) -> int:
        sample = array.flat[:: array.size // 256 + 1]
        similar = self._by_sample.setdefault(
            (array.dtype.name, array.shape, hashlib.sha1(sample.tobytes()).digest()), []
        )
        for position in similar:
            if np.array_equal(as_bytes(self.arrays[position]), as_bytes(array)):
                return position
        similar.append(len(self.arrays))
        self.arrays.append(array)
        self._graph.arrays.add(dtype=array.dtype.name, shape=array.shape)
        return similar[-1]

    def write_all(
        self, message: pb.Sequence, values: Iterable[Any], lenient: bool = False, depth: int = 0
    ) -> None:
        message.SetInParent()
        for value in values:
            self.write(message.items.add(), value, lenient, depth + 1)

    def write(self, message: pb.Value, value: Any, lenient: bool = False, depth: int = 0) -> None:
        """With `lenient`, a value that can't be stored is described instead."""
        if depth > MAX_VALUE_DEPTH:
            raise UnsupportedError(f"a value nested more than {MAX_VALUE_DEPTH} deep")
        match value:
            case Ref(number):
                message.node = number
            case None:
                message.SetInParent()
            case np.ndarray():
                message.array = self.array(as_array(value, "a constant"))
            case np.number() | np.bool_() | ml_dtypes.bfloat16():
                message.numpy_scalar = self.array(np.asarray(value))
            case bool():
                message.truth = value
            case int() if -(2**63) <= value < 2**63:
                message.integer = value
            case int():
                message.wide_integer = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            case float():
                message.real = value
            case str():
                message.text = value
            case bytes():
                message.raw = value
            case list() | tuple():
                self.write_all(
                    message.list if isinstance(value, list) else message.tuple, value, lenient, depth
                )
            case dict():
                self.write_all(
                    message.dict, (part for pair in value.items() for part in pair), lenient, depth
                )
            case complex():
                self.write_all(message.complex, (value.real, value.imag))
            case slice() | range():
                parts = value.start, value.stop, value.step
                self.write_all(
                    message.slice if isinstance(value, slice) else message.range, parts, lenient, depth
                )
            case np.dtype() if value.name in DTYPE_NAMES:
                message.dtype = value.name
            case type() if issubclass(value, np.generic) and np.dtype(value).name in DTYPE_NAMES:
                message.dtype = np.dtype(value).name
            case _ if lenient or isinstance(value, Opaque):
                message.opaque = canonical_text(value)
            case _:
                raise UnsupportedError(f"a Python object of type {type(value).__name__}")


class ValueReader:
    """Nodes come back as themselves, so they must exist, if only as empty objects."""

    def __init__(self, nodes: Sequence[Any], arrays: Sequence[Array]) -> None:
        self._nodes, self._arrays = nodes, arrays

    def node(self, position: int) -> Any:
        if position >= len(self._nodes):
            raise FileFormatError(f"it refers to node {position}, and has only {len(self._nodes)}")
        return self._nodes[position]

    def array(self, position: int, dtype: str | None = None) -> Array:
        """With `dtype`, it must be a column of that type."""
        if position >= len(self._arrays):
            raise FileFormatError(f"it refers to array {position}, and has only {len(self._arrays)}")
        array = self._arrays[position]
        if dtype is not None and (array.dtype.name, array.ndim) != (dtype, 1):
            raise FileFormatError(f"array {position} should be a column of {dtype}")
        return array

    def read_all(self, message: pb.Sequence) -> list[Any]:
        return [self.read(item) for item in message.items]

    def read(self, message: pb.Value) -> Any:
        kind = message.WhichOneof("kind")
        if kind is None:
            return None
        value = getattr(message, kind)
        match kind:
            case "node":
                return self.node(value)
            case "array":
                return self.array(value)
            case "numpy_scalar":
                return self.array(value)[()]
            case "wide_integer":
                return int.from_bytes(value, "little", signed=True)
            case "dtype":
                return stored_dtype(value)
            case "opaque":
                return Opaque(value)
            case "list" | "tuple" | "dict" | "complex" | "slice" | "range":
                return _composite(kind, self.read_all(value))
        return value


def _composite(kind: str, items: list[Any]) -> Any:
    try:
        match kind:
            case "list":
                return items
            case "tuple":
                return tuple(items)
            case "dict":
                return dict(zip(items[::2], items[1::2], strict=True))
        return {"complex": complex, "slice": slice, "range": range}[kind](*items)
    except (TypeError, ValueError, OverflowError):
        raise FileFormatError(f"it has a malformed {kind}") from None
