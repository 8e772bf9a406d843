"""ONNX's standard Backend interface: `prepare(model).run(inputs)`."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from pmlang.api.executable import Executable, compile
from pmlang.errors import FeedError, MissingValueError, UnknownNameError, UnsupportedError
from pmlang.frontends.onnx import import_model
from pmlang.frontends.onnx.reading import Model, open_model, read_tensor
from pmlang.frontends.onnx.values import ValueNeededError
from pmlang.ir.dtypes import Array

MAX_IMPORTS = 16


def _as_array(value: Any) -> Array:
    return read_tensor(value, None) if isinstance(value, onnx.TensorProto) else np.asarray(value)


class PreparedModel(base.BackendRep):
    """A model, ready to run. Where a feed decides a rank, an axis or a branch, each case has its import."""

    def __init__(self, opened: Model, target: str) -> None:
        self._model, self._target, model = opened, target, opened.proto
        weights = {initializer.name for initializer in model.graph.initializer}
        self._offered = [declared.name for declared in model.graph.input]
        self._inputs = [name for name in self._offered if name not in weights]
        self._outputs = [declared.name for declared in model.graph.output]
        self._as_tuple = base.namedtupledict("Outputs", self._outputs)
        self._built_in: list[str] = []  # the inputs whose values an import has been found to need
        self._imports: dict[Hashable, Executable] = {}
        self._general: Executable | None = None  # serves every feed, if the model allows that
        declared = [
            declared.type.tensor_type for declared in model.graph.input if declared.name in self._inputs
        ]
        if all(entry.HasField("shape") or not entry.elem_type for entry in declared):
            with suppress(ValueNeededError):
                self._general = self._compile({}, {})

    def _compile(self, shapes: Mapping[str, Any], constants: Mapping[str, Array]) -> Executable:
        graph = import_model(
            self._model, self._model.proto.graph.name or "model", shapes, constants, verbatim=True
        )
        return compile(graph, target=self._target)

    def _specialised(self, feeds: Mapping[str, Array], overridden: Sequence[str]) -> Executable:
        shapes = {name: feeds[name].shape for name in self._inputs}
        while True:
            constants = {name: feeds[name] for name in (*self._built_in, *overridden)}
            key = (
                tuple(shapes.values()),
                *((name, array.dtype, array.tobytes()) for name, array in constants.items()),
            )
            try:
                executable = self._imports.pop(key, None) or self._compile(shapes, constants)
            except ValueNeededError as error:
                if not (fresh := [name for name in error.feeds if name in feeds and name not in constants]):
                    raise
                self._built_in += fresh
                continue
            self._imports = dict(list(self._imports.items())[1 - MAX_IMPORTS :]) | {key: executable}
            return executable

    def _feeds(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(inputs) != len(self._inputs):
                raise FeedError(
                    f"the model takes the inputs {self._inputs}, and is given {len(inputs)} values"
                )
            inputs = dict(zip(self._inputs, inputs))
        for name in inputs.keys() - set(self._offered):
            raise UnknownNameError.among(name, self._offered, "the model has no input")
        if missing := [name for name in self._inputs if name not in inputs]:
            raise MissingValueError(f"the input '{missing[0]}' needs a value, and none is given")
        return {name: _as_array(value) for name, value in inputs.items()}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """The outputs, by position or by name, for inputs in the model's order or by name."""
        feeds = self._feeds(inputs)
        overridden = sorted(feeds.keys() - set(self._inputs))
        executable = self._general
        if executable is None or overridden:
            executable = self._specialised(feeds, overridden)
            feeds = {name: feeds[name] for name in self._inputs if name not in self._built_in}
        results = executable(feeds)
        return self._as_tuple(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto | str | os.PathLike[str],
        device: str = "CPU",
        target: str = "auto",
        **kwargs: Any,
    ) -> PreparedModel:
        """`target` chooses where it runs, as in `pm.compile`."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"pmlang has no device '{device}'; choose one with target=")
        return PreparedModel(open_model(model), target)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Array, ...]:
        helper = onnx.helper
        feeds = dict(zip(filter(None, node.input), map(_as_array, inputs)))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        latest = 1 if node.domain else onnx.defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", latest))
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset]
        )
        return cls.prepare(model, device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
