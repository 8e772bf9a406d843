"""The layout of a file: its version, graph message, arrays and checksum; and Python values as messages."""

from __future__ import annotations

import hashlib
import math
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.files import PathLike, replacing
from pmlang.ir.dtypes import DTYPE_NAMES, Array, DType, dtype_named, is_numeric
from pmlang.lang.feeds import as_array
from pmlang.lang.node import MAX_RANK
from pmlang.lang.structure import Ref, canonical_text
from pmlang.proto import srdfg_pb2 as pb

VERSION = 2

_MAGIC = pb.File(format="pmlang").SerializeToString()
_VARINT, _BYTES, _FIXED32 = 0, 2, 5


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


_VERSION_TAG = _varint(pb.File.VERSION_FIELD_NUMBER << 3 | _VARINT)
_GRAPH_TAG = _varint(pb.File.GRAPH_FIELD_NUMBER << 3 | _BYTES)
_DATA_TAG = _varint(pb.File.DATA_FIELD_NUMBER << 3 | _BYTES)
_CHECKSUM_TAG = _varint(pb.File.CHECKSUM_FIELD_NUMBER << 3 | _FIXED32)


def as_bytes(array: Array) -> Array:
    """An array's bytes as a file holds them. There is no copy if it has them already."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


def stored_dtype(name: str) -> DType:
    if name not in DTYPE_NAMES:
        raise FileFormatError(f"it has the unknown element type {name[:40]!r}")
    return dtype_named(name)


def is_possible_shape(shape: Sequence[int]) -> bool:
    return len(shape) <= MAX_RANK and math.prod(filter(None, shape)) < 2**48


def is_pmlang_file(path: PathLike) -> bool:
    with open(path, "rb") as stream:
        start = stream.read(len(_MAGIC))
    return bool(start) and _MAGIC.startswith(start)


def write_file(path: PathLike, graph: pb.Graph, arrays: Sequence[Array]) -> None:
    message = graph.SerializeToString(deterministic=True)
    checksum = 0
    with replacing(path) as stream:

        def emit(*parts: Any) -> None:
            nonlocal checksum
            for part in parts:
                checksum = zlib.crc32(part, checksum)
                stream.write(part)

        emit(_MAGIC, _VERSION_TAG, _varint(VERSION), _GRAPH_TAG, _varint(len(message)), message)
        for array in arrays:
            emit(_DATA_TAG, _varint(array.nbytes), as_bytes(array).data)
        stream.write(_CHECKSUM_TAG + checksum.to_bytes(4, "little"))


def read_file(path: PathLike) -> tuple[int, pb.Graph, list[Array]]:
    """A file's version, its graph and its arrays."""
    with open(path, "rb") as stream:
        reader = _Reader(stream)
        reader.expect(_MAGIC + _VERSION_TAG)
        if not 1 <= (version := reader.varint()) <= VERSION:
            raise FileFormatError(
                f"it has format version {version}, and this pmlang reads up to {VERSION}; upgrade it"
            )
        reader.expect(_GRAPH_TAG)
        message, blobs = reader.take(reader.varint()), []
        while reader.remaining > len(_CHECKSUM_TAG) + 4:
            reader.expect(_DATA_TAG)
            blobs.append(reader.take(reader.varint()))
        checksum = reader.checksum
        reader.expect(_CHECKSUM_TAG)
        if reader.take(4).tobytes() != checksum.to_bytes(4, "little"):
            raise FileFormatError("its checksum is wrong, so it was damaged after it was written")
    try:
        graph = pb.Graph.FromString(message.tobytes())
    except DecodeError:
        raise FileFormatError("its graph is malformed or nested too deeply") from None
    if len(graph.arrays) != len(blobs):
        raise FileFormatError(f"it lists {len(graph.arrays)} arrays, and holds {len(blobs)}")
    return version, graph, list(map(_as_array, graph.arrays, blobs))


def _as_array(described: pb.Array, blob: Array) -> Array:
    dtype, shape = stored_dtype(described.dtype), tuple(described.shape)
    if not is_possible_shape(shape) or math.prod(shape) * dtype.itemsize != blob.size:
        raise FileFormatError(f"an array of shape {shape[:MAX_RANK]} has {blob.size} bytes")
    return blob.view(dtype.newbyteorder("<")).astype(dtype, copy=False).reshape(shape)


class _Reader:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.remaining = os.fstat(stream.fileno()).st_size
        self.checksum = 0

    def take(self, count: int) -> Array:
        if count > self.remaining:
            raise FileFormatError(f"it is cut short by at least {count - self.remaining:,} bytes")
        data = np.empty(count, np.uint8)
        self._stream.readinto(data.data)  # type: ignore[attr-defined]
        self.remaining -= count
        self.checksum = zlib.crc32(data.data, self.checksum)
        return data

    def expect(self, expected: bytes) -> None:
        if self.take(len(expected)).tobytes() != expected:
            raise FileFormatError("it is damaged: a field is not where it should be")

    def varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = int(self.take(1)[0])
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise FileFormatError("it is damaged: a length has too many digits")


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
            case np.generic() if is_numeric(value.dtype):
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
    """Nodes come back as themselves, so they must exist, if only as empty objects.

    Repeated fields are sliced into lists, since iterating one ends with an exception, which is slow.
    """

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

    def nodes(self, positions: Sequence[int]) -> list[Any]:
        return list(map(self.node, positions[:]))

    def read_all(self, messages: Sequence[pb.Value]) -> list[Any]:
        return list(map(self.read, messages[:]))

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
                return _composite(kind, self.read_all(value.items))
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
