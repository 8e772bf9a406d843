"""Declaring a model's inputs, and the dimensions that they name."""

from __future__ import annotations

import math
import warnings
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import onnx

from pmlang import lang as pm
from pmlang.errors import ShapeError, UnknownNameError, UnsupportedError, advice
from pmlang.frontends.onnx.builder import Builder, with_known_rank
from pmlang.frontends.onnx.operators.classical import feature_counts
from pmlang.frontends.onnx.reading import dtype_of
from pmlang.frontends.onnx.values import Value
from pmlang.lang.feeds import as_size, conform
from pmlang.lang.node import Shape, Size, is_concrete
from pmlang.lang.scope import listed

_ANONYMOUS = ("", "?", "None", "-1")
_MAX_SETTING = 16  # elements, as in the pads of an image with eight axes


def _dimension_name(info: onnx.ValueInfoProto, axis: int) -> str:
    name = info.type.tensor_type.shape.dim[axis].dim_param
    return f"{info.name}_dim{axis}" if name in _ANONYMOUS else name


def own_shapes(source: onnx.GraphProto, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `shapes` that name one of the graph's inputs or dimensions."""
    dimensions = {
        _dimension_name(info, axis)
        for info in source.input
        for axis in range(len(info.type.tensor_type.shape.dim))
    }
    own = {info.name: shapes[info.name] for info in source.input if info.name in shapes}
    return {name: np.squeeze(size)[()] for name, size in shapes.items() if name in dimensions} | own


class Inputs:
    def __init__(self, builder: Builder, shapes: Mapping[str, Any], constants: Mapping[str, Any]) -> None:
        self._builder, self._constants = builder, constants
        self._shapes = {**shapes, **{name: np.shape(value) for name, value in constants.items()}}
        self._dimensions: dict[str, Size] = {}

    def declare(
        self, source: onnx.GraphProto, weights: Container[str], states: Container[str]
    ) -> dict[str, Value]:
        inputs = [
            declared
            for declared in source.input
            if declared.name not in weights or declared.name in self._constants
        ]
        features, values = feature_counts(source), {}
        # A given shape fixes dimensions that other inputs may share, so those inputs come first.
        for info in sorted(inputs, key=lambda declared: declared.name not in self._shapes):
            values[info.name] = self._value(info, features.get(info.name))
        known = [*values, *self._dimensions]
        for key in sorted(self._shapes.keys() - known):
            raise UnknownNameError.among(key, known, "the model has no input or dimension")
        for value in (values[info.name] for info in inputs):
            if value.name in self._constants:
                value.known = conform(self._constants[value.name], value.dtype, value.name)
                continue
            kind = pm.state if value.name in states else pm.input
            with listed():
                value.node = with_known_rank(kind(value.name, shape=value.dims, dtype=value.dtype))
            value.feeds = value.data = frozenset([value.name])
            if is_concrete(value.dims) and math.prod(value.dims) <= _MAX_SETTING:
                self._builder.settings.add(value.name)
        return values

    def _value(self, info: onnx.ValueInfoProto, features: int | None) -> Value:
        """`features` is the length of the last axis that a classical model has weights for."""
        if not info.type.HasField("tensor_type"):
            kind = str(info.type.WhichOneof("value")).removesuffix("_type")
            raise UnsupportedError(f"the input '{info.name}' is a {kind}, and pmlang takes only tensors")
        dims = self._dims(info)
        if features is not None and dims and isinstance(dims[-1], int) and dims[-1] != features:
            message = f"'{info.name}' is declared with {dims[-1]} features, but the model has weights for"
            warnings.warn(f"{message} {features}, so it takes that many", stacklevel=6)
            dims = (*dims[:-1], features)
        return Value(info.name, dtype_of(info.type.tensor_type.elem_type, f"the input '{info.name}'"), dims)

    def _dims(self, info: onnx.ValueInfoProto) -> Shape:
        declared, given = info.type.tensor_type, self._shapes.get(info.name)
        given = getattr(given, "shape", given)
        if given is not None:
            given = tuple(as_size(size, info.name) for size in np.ravel(given))
        if not declared.HasField("shape"):
            if given is None:
                how = advice(f"shapes={{'{info.name}': (...)}}", f"--shape {info.name}=2x3")
                raise ShapeError(f"the input '{info.name}' has no shape; give one with {how}")
            return given
        dims = tuple(
            self._size(dim, _dimension_name(info, axis), given[axis] if given and axis < len(given) else None)
            for axis, dim in enumerate(declared.shape.dim)
        )
        if given is not None and given != dims:
            raise ShapeError(
                f"the input '{info.name}' is given the shape {given}, but the model needs {dims}"
            )
        return dims

    def _size(self, dim: Any, name: str, given: int | None) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if name not in self._dimensions:
            own = self._shapes.get(name)
            fixed = as_size(own, name) if own is not None and not np.ndim(own) else given
            self._dimensions[name] = self._dimension(name, fixed)
        return self._dimensions[name]

    def _dimension(self, name: str, fixed: int | None) -> Size:
        """A fixed dimension is a number, though it too leaves a parameter of its name in the graph."""
        with listed():
            if fixed is not None:
                pm.parameter(self._builder.fresh(name), fixed=fixed)
                return fixed
            parameter = pm.parameter(self._builder.fresh(name), unavailable="it is a dimension")
        self._builder.free_dimensions[parameter] = name
        return parameter
