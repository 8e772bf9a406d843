"""Reading an ONNX file and its tensors."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, numpy_helper

from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.ir.dtypes import Array, DType, Sealed

_LFS_POINTER = b"version https://git-lfs"
_LINE = 64  # bytes of a cache line
# Of protobuf's encoding. A message of fewer bytes than this is left to the library.
_LARGE_MESSAGE = 1 << 12
_DELIMITED, _FIXED_WIDTHS, _LONGEST_VARINT = 2, {1: 8, 5: 4}, 10

_NATIVE = "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE"
DTYPES: dict[int, DType] = {
    code: onnx.helper.tensor_dtype_to_np_dtype(code)
    for code in map(TensorProto.DataType.Value, _NATIVE.split())
}
# Types that we can't compute in, but whose stored values a wider type holds exactly.
_WIDENED: dict[int, DType] = {
    TensorProto.INT4: np.dtype("int8"),
    TensorProto.UINT4: np.dtype("uint8"),
}


class MissingDataError(FileFormatError):
    """A tensor's external data file that isn't there."""


def dtype_of(code: int, what: str) -> DType:
    if code not in DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise UnsupportedError(f"{what} has the element type {name}, which pmlang doesn't compute in")
    return DTYPES[code]


def stored_dtype(tensor: TensorProto) -> DType:
    return _WIDENED.get(tensor.data_type) or dtype_of(tensor.data_type, f"the tensor '{tensor.name}'")


class Model(NamedTuple):
    """`contents` has the raw data of some of the main graph's initializers, by position. `proto` lacks it."""

    proto: onnx.ModelProto
    path: Path | None = None
    contents: Mapping[int, Array] = MappingProxyType({})

    @property
    def stem(self) -> str:
        return self.path.name.partition(".")[0] if self.path else ""


def open_model(given: str | os.PathLike[str] | onnx.ModelProto) -> Model:
    return Model(given) if isinstance(given, onnx.ModelProto) else read_model(Path(given))


def read_model(path: Path) -> Model:
    try:
        with path.open("rb") as file:
            stream = file if file.seekable() else io.BytesIO(file.read())
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FileFormatError(
                    f"'{path}' is a Git LFS pointer, not an ONNX model; fetch it with `git lfs pull`"
                )
            model, places = _parsed(stream)
            contents = dict(zip(places, _read_sealed(stream, list(places.values()))))
    except (DecodeError, EOFError):
        raise FileFormatError(f"'{path}' isn't an ONNX model, or is cut short") from None
    except OSError as error:
        raise FileFormatError(f"can't read '{path}': {error.strerror}") from error
    if not model.HasField("graph") or not model.opset_import:
        raise FileFormatError(f"'{path}' isn't an ONNX model: it lacks a graph or an opset")
    if _has_damaged_text(model):
        raise FileFormatError(f"'{path}' is damaged: a name in it isn't UTF-8 text")
    return Model(model, path, contents)


def _parsed(stream: BinaryIO) -> tuple[onnx.ModelProto, dict[int, range]]:
    """A model without large initializers' raw data, which protobuf would copy twice, and where that is."""
    model, places = onnx.ModelProto(), {}
    for graph in _fields(stream, range(stream.seek(0, os.SEEK_END)), model, model.GRAPH_FIELD_NUMBER):
        model.graph.SetInParent()
        for tensor in _fields(stream, graph, model.graph, model.graph.INITIALIZER_FIELD_NUMBER):
            initializer = model.graph.initializer.add()
            for data in _fields(stream, tensor, initializer, initializer.RAW_DATA_FIELD_NUMBER):
                places[len(model.graph.initializer) - 1] = data
    return model, places


def _fields(stream: BinaryIO, place: range, message: Message, number: int) -> list[range]:
    """Where the fields of one number lie in a large message. All else is merged into `message`."""
    found, others, position = [], [], place.start
    first = position  # of the fields that are yet to be read
    while position < place.stop and len(place) >= _LARGE_MESSAGE:
        stream.seek(start := position)
        key, position = _varint(stream, position)
        if (wire_type := key & 7) in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[wire_type]
            continue
        value, position = _varint(stream, position)
        position += value * (wire_type == _DELIMITED)
        if key == number << 3 | _DELIMITED:
            found.append(range(position - value, position))
            others.append(range(first, start))
            first = position
    if position > place.stop:
        raise DecodeError
    for part in filter(None, [*others, range(first, place.stop)]):
        stream.seek(part.start)
        message.MergeFromString(stream.read(len(part)))
    return found


def _varint(stream: BinaryIO, position: int) -> tuple[int, int]:
    """The number at which a stream stands, and the position after it."""
    value = 0
    for count in range(_LONGEST_VARINT):
        if not (read := stream.read(1)):
            break
        value |= (read[0] & 0x7F) << 7 * count
        if read[0] < 0x80:
            return value, position + count + 1
    raise DecodeError


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """All of them, even in branches and functions that are never imported."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:
        nodes += (inner for attribute in node.attribute for inner in attribute.g.node)
    return nodes


def _has_damaged_text(model: onnx.ModelProto) -> bool:
    """Protobuf gives bytes for a string that it can't decode."""
    graph = model.graph
    names = [value.name for value in (*graph.input, *graph.output)]
    names += (tensor.name for tensor in graph.initializer)
    for node in _nodes(model):
        names += (node.op_type, node.domain, *node.input, *node.output)
    return bytes in map(type, names)


def lacks_data(tensor: TensorProto) -> bool:
    """Whether it has only a shape, as in the workloads that hardware designers share."""
    lists = (tensor.float_data, tensor.int32_data, tensor.int64_data, tensor.double_data, tensor.uint64_data)
    is_empty = not any(lists) and not tensor.external_data and not tensor.raw_data
    return is_empty and min(tensor.dims, default=1) > 0


def read_tensor(tensor: TensorProto, model_path: Path | None, data: Array | None = None) -> Array:
    """`data` is its raw data, if that was read apart."""
    dtype = stored_dtype(tensor)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location == TensorProto.EXTERNAL:
            data = _external_bytes(tensor, model_path)
        if data is not None and tensor.data_type in DTYPES:
            return data.view(dtype).reshape(tuple(tensor.dims))
        if data is not None:  # several elements share a byte
            tensor = TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data)
            )
        return numpy_helper.to_array(tensor).astype(dtype, copy=False)
    except FileFormatError:
        raise
    except (ValueError, OSError, EOFError) as error:
        message = (
            f"the data of the tensor '{tensor.name}', of shape {tuple(tensor.dims)}, is damaged: {error}"
        )
        raise FileFormatError(message) from None


def external_files(model: onnx.ModelProto, model_path: Path) -> set[Path]:
    tensors = list(model.graph.initializer)
    for node in _nodes(model):
        for attribute in node.attribute:
            tensors += [attribute.t, *attribute.g.initializer]
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {model_path.parent / entry.value for entry in entries if entry.key == "location"}


def _external_bytes(tensor: TensorProto, model_path: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model_path is None:
        message = (
            f"the data of '{tensor.name}' is in the file '{location}', so give from_onnx the model's path"
        )
        raise MissingDataError(message)
    path = Path(os.path.realpath(model_path.parent / location))
    # In a model hub's cache, the model and its data are both links into one other folder.
    if not (path.is_relative_to(model_path.parent.resolve()) or path.parent == model_path.resolve().parent):
        raise FileFormatError(
            f"the data file '{location}' of '{tensor.name}' lies outside the model's folder"
        )
    if not path.is_file():
        raise MissingDataError(f"the external data file '{model_path.parent / location}' doesn't exist")
    offset, size = int(entries.get("offset", 0)), path.stat().st_size
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise FileFormatError(f"the data file '{location}' is too short to hold the tensor '{tensor.name}'")
    with path.open("rb") as file:
        return _read_sealed(file, [range(offset, offset + length)])[0]


def _read_sealed(stream: BinaryIO, places: Sequence[range]) -> list[Array]:
    """Ranges of a file's bytes, each on a cache line. They share a block, for which NumPy asks huge pages."""
    *starts, end = itertools.accumulate((len(place) + -len(place) % _LINE for place in places), initial=0)
    owner = Sealed(end + _LINE, np.uint8)
    whole = np.asarray(owner)
    parts = [
        whole[-owner.ctypes.data % _LINE + start :][: len(place)] for start, place in zip(starts, places)
    ]
    for part, place in zip(parts, places):
        stream.seek(place.start)
        if stream.readinto(part.data) != len(place):  # type: ignore[attr-defined]
            raise EOFError("the file was cut short while it was read")
    for array in (*parts, whole, owner):
        array.flags.writeable = False
    return parts
