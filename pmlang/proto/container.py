"""The top level of a file: its version, its graph message, its arrays and its checksum."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from pmlang.errors import FileFormatError
from pmlang.files import PathLike, replacing
from pmlang.ir.dtypes import DTYPES, Array, DType
from pmlang.lang.node import MAX_RANK
from pmlang.proto import srdfg_pb2 as pb

VERSION = 2
DTYPE_NAMES = frozenset(dtype.name for dtype in DTYPES)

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
    return np.dtype(name)


def is_possible_shape(shape: Sequence[int]) -> bool:
    return len(shape) <= MAX_RANK and math.prod(extent or 1 for extent in shape) < 2**48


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
