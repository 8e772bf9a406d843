"""Reading an ONNX file and its tensors."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from pmlang.errors import FileFormatError, UnsupportedError
from pmlang.ir.dtypes import Array, DType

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


def open_model(given: str | os.PathLike[str] | onnx.ModelProto) -> tuple[onnx.ModelProto, Path | None]:
    """A model, and the file that it came from, if any."""
    return (given, None) if isinstance(given, onnx.ModelProto) else (read_model(Path(given)), Path(given))


def read_model(path: Path) -> onnx.ModelProto:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FileFormatError(f"can't read '{path}': {error.strerror}") from error
    if data.startswith(b"version https://git-lfs"):
        raise FileFormatError(
            f"'{path}' is a Git LFS pointer, not an ONNX model; fetch it with `git lfs pull`"
        )
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise FileFormatError(f"'{path}' isn't an ONNX model, or is cut short") from None
    if not model.HasField("graph") or not model.opset_import:
        raise FileFormatError(f"'{path}' isn't an ONNX model: it lacks a graph or an opset")
    if _has_damaged_text(model):
        raise FileFormatError(f"'{path}' is damaged: a name in it isn't UTF-8 text")
    return model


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


def read_tensor(tensor: TensorProto, model_path: Path | None) -> Array:
    dtype = stored_dtype(tensor)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            data = _external_bytes(tensor, model_path)
            tensor = TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
            )
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return numpy_helper.to_array(tensor).astype(dtype, copy=False)
    except FileFormatError:
        raise
    except (ValueError, OSError) as error:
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


def _external_bytes(tensor: TensorProto, model_path: Path | None) -> bytes:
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
        file.seek(offset)
        return file.read(length)
