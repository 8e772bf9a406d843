"""How much work a model may ask of the importer. A few bytes of a file can ask for any amount."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import onnx

from pmlang.errors import LimitError
from pmlang.ops.recurrent import MAX_STEPS

MAX_DEPTH = 32
MAX_NODES = 500_000
MAX_LENGTH = 16_384  # of a sequence, or of a setting such as a list of sizes
MAX_EVALUATED = 2**28  # operations, over all the settings that are computed at import
MAX_UNROLLED_BYTES = 2**31  # of a loop's body, whose constants each step holds anew
MAX_RECURRENT_STEPS = 2**17  # over all layers; that many of an LSTM stay within MAX_NODES
MAX_CLASSES = 256  # of an SVM, whose table of votes grows as their cube


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"{what} would be {count:,}, and the limit is {limit:,}")


def require_few_recurrent_steps(model: onnx.ModelProto) -> None:
    """Count the steps of the recurrent layers whose lengths the file tells, before any is unrolled."""
    layers = [node for node in model.graph.node if node.op_type in ("RNN", "GRU", "LSTM") and node.input]
    if 2 * len(layers) * MAX_STEPS <= MAX_RECURRENT_STEPS:
        return
    graph = model.graph
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):  # the import says more
        graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*graph.input, *graph.value_info)}
    steps = 0
    for layer in layers:
        settings, dims = (
            {setting.name: setting for setting in layer.attribute},
            shapes.get(layer.input[0], ()),
        )
        directions = 2 if "direction" in settings and settings["direction"].s == b"bidirectional" else 1
        time_axis = int("layout" in settings and settings["layout"].i == 1)
        steps += directions * dims[time_axis].dim_value if len(dims) == 3 else 0
    require_at_most(steps, MAX_RECURRENT_STEPS, "the steps of the model's recurrent layers")


@dataclass
class Budget:
    limit: int
    what: str
    spent: int = 0

    def foresee(self, count: int) -> None:
        """Refuse now what is sure to be spent later."""
        if self.spent + count > self.limit:
            raise LimitError(f"{self.what} past {self.limit:,}")

    def spend(self, count: int) -> None:
        self.foresee(count)
        self.spent += count
