"""One ONNX node, as its translator sees it, and the table of translators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx import size_algebra
from pmlang.frontends.onnx.builder import Builder
from pmlang.frontends.onnx.values import Value, object_array
from pmlang.ir.dtypes import FLOAT32, Array, DType, is_float, is_half
from pmlang.lang import Template
from pmlang.lang.node import Size, is_concrete
from pmlang.lang.sizes import as_axis

Translator = Callable[["Operator"], Value | Sequence[Value | None]]
Subgraph = Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]

# By name, which has its domain in front unless that is ONNX's own.
TRANSLATORS: dict[str, Translator] = {}


def translates(*names: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register


@dataclass
class Operator:
    builder: Builder
    kind: str
    name: str
    opset: int
    operands: list[Value | None]
    attributes: dict[str, Any]
    results: list[str]  # empty for one that isn't wanted
    run_subgraph: Subgraph
    expand: Callable[[], list[Value | None]]  # translates the function that ONNX defines the operator by

    def __getitem__(self, position: int) -> Value:
        value = self.operands[position]
        if value is None:
            raise IndexError(f"input {position} is missing")
        return value

    def optional(self, position: int) -> Value | None:
        return self.operands[position] if position < len(self.operands) else None

    def inputs(self, first: int = 0) -> list[Value]:
        """The inputs from `first` on, none of which may be left out."""
        return [self[position] for position in range(first, len(self.operands))]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def axis(self, default: int) -> int:
        return as_axis(self.get("axis", default), self[0].rank)

    def wants(self, position: int) -> bool:
        return position < len(self.results) and bool(self.results[position])

    def numbers(self, position: int, what: str, default: Any = None) -> Any:
        """A setting as a list of numbers. It is the attribute `what` in early opsets, and later an input."""
        if what in self.attributes:
            return np.ravel(self.attributes[what]).tolist()
        value = self.optional(position)
        return default if value is None else self.builder.array(value, f"its input '{what}'").ravel().tolist()

    def sizes(self, position: int, what: str, default: Any = None) -> Any:
        """Like `numbers`, for a setting that may be symbolic."""
        value = self.optional(position)
        return (
            self.numbers(position, what, default)
            if value is None
            else self.builder.sizes(value, f"its input '{what}'")
        )

    def declared_shape(self, position: int) -> list[int] | None:
        """The shape that the file declares for the result, if the setting that decides it has no data."""
        setting, shape = self.optional(position), self.builder.declared.get(self.results[0])
        if setting is None or not setting.unavailable or shape is None:
            return None
        return [dim.dim_value for dim in shape.dim] if all(dim.dim_value for dim in shape.dim) else None

    def scalar(self, position: int, default: Any = None) -> Any:
        """An optional input of one element: a number if the file holds it, else the value."""
        value = self.optional(position)
        if value is None or 0 in value.dims:
            return default
        return value.known.item() if value.known is not None and value.is_constant else value

    def length(self, size: Size, what: str) -> int:
        """A size that must be a number."""
        if not is_concrete((size,)):
            raise self.builder.needed_error(what, self.builder.size_feeds, [size])
        return size

    def _result_name(self, result: int | None) -> str:
        if result is not None and self.wants(result):
            return self.results[result]
        return self.builder.fresh(f"{next(filter(None, self.results), self.kind)}.step")

    def constant(self, elements: Any, dtype: DType | None = None, result: int | None = None) -> Value:
        return self.builder.constant(self._result_name(result), elements, dtype)

    def emit_many(
        self,
        template: type[Template],
        operands: Sequence[Any],
        results: Sequence[tuple[int | None, DType]],
        **settings: Any,
    ) -> list[Value]:
        """Add a template. Each result has a type, and is one of the node's outputs or, for None, a step."""
        named = [(self._result_name(result), dtype) for result, dtype in results]
        return self.builder.call(template, operands, named, settings, self.name if results[0][0] == 0 else "")

    def emit(
        self,
        template: type[Template],
        *operands: Any,
        to_type: DType | None = None,
        result: int | None = 0,
        fold: Callable[..., Any] | None = None,
        **settings: Any,
    ) -> Value:
        """Add a template of one result, whose type is by default that of the first operand.

        If the operands are known, `fold` works the result out from their elements instead.
        """
        dtype = to_type or operands[0].dtype
        values = [operand for operand in operands if isinstance(operand, Value)]
        if fold is not None and all(value.is_foldable for value in values):
            # What can't be folded is left to the template, which has the meaning and the error messages.
            with suppress(ArithmeticError, LookupError, TypeError, ValueError):
                folded = fold(*(value.known for value in values))
                return self.constant(
                    folded if isinstance(folded, np.ndarray) else object_array(folded), dtype, result
                )
        return self.emit_many(template, operands, [(result, dtype)], **settings)[0]

    def step(self, template: type[Template], *operands: Any, **settings: Any) -> Value:
        return self.emit(template, *operands, result=None, **settings)

    def select(
        self, template: type[Template], operands: Sequence[Any], dtypes: Sequence[DType], **settings: Any
    ) -> list[Value]:
        """Add a template that has host steps, whose results are the node's first outputs."""
        results = self.emit_many(template, operands, list(enumerate(dtypes)), **settings)
        for result in results:
            self.builder.count_rows(result)
        return results

    def draw(self, template: type[Template], shape: Sequence[Size]) -> Value:
        """Random numbers, which are new on each call and each trip."""
        seed, stream = self.builder.random_key(self.get("seed"))
        return self.step(template, seed, stream=stream, shape=tuple(shape), to_type=FLOAT32)

    def cast(self, x: Value, dtype: DType, result: int | None = None) -> Value:
        if x.dtype == dtype:
            return x
        is_exact = (not is_float(x.dtype) or is_float(dtype)) and (
            x.is_constant or (dtype.kind == "i" and dtype.itemsize >= 4)
        )
        fold = (lambda a: _converted(a, dtype)) if is_exact else None
        return self.emit(ops.elem_cast, x, to=dtype.name, to_type=dtype, result=result, fold=fold)

    def widened(self, position: int = 0) -> Value:
        """An input, in a type in which its products and sums keep their range and precision."""
        return self.cast(self[position], FLOAT32) if is_half(self[position].dtype) else self[position]

    def reshape(self, x: Value, shape: Sequence[Size], result: int | None = None) -> Value:
        shape = tuple(shape)
        fold = (lambda a: a.reshape(shape)) if is_concrete(shape) else None
        return self.emit(ops.tensor_reshape, x, new_shape=shape, result=result, fold=fold)

    def transpose(self, x: Value, order: Sequence[int] | None, result: int | None = None) -> Value:
        return self.emit(
            ops.tensor_transpose, x, perm=order, result=result, fold=lambda a: a.transpose(order)
        )

    def concat(self, parts: Sequence[Value], axis: int, result: int | None = None) -> Value:
        return self.emit(
            ops.concat, *parts, axis=axis, result=result, fold=lambda *arrays: np.concatenate(arrays, axis)
        )

    def stack(self, parts: Sequence[Value], axis: int, result: int | None = None) -> Value:
        shape = (*parts[0].dims[:axis], 1, *parts[0].dims[axis:])
        return self.concat([self.reshape(part, shape) for part in parts], axis, result)

    def slice(self, x: Value, ranges: dict[int, tuple[Size, Size, Size]], result: int | None = None) -> Value:
        """`ranges` has the (start, count, step) of each axis that is cut."""
        starts, counts, steps = zip(*(ranges.get(k, (0, size, 1)) for k, size in enumerate(x.dims)))

        def fold(array: Array) -> Array:
            return array[np.ix_(*(a + np.arange(n) * by for a, n, by in zip(starts, counts, steps)))]

        can_fold = is_concrete(starts + counts + steps)
        return self.emit(
            ops.tensor_slice,
            x,
            starts=starts,
            counts=counts,
            steps=steps,
            result=result,
            fold=fold if can_fold else None,
        )

    def pick(self, x: Value, axis: int, position: Size, result: int | None = None) -> Value:
        """One position of an axis, without that axis."""
        part = self.slice(x, {axis: (size_algebra.from_start(position, x.dims[axis]), 1, 1)})
        return self.reshape(part, (*x.dims[:axis], *x.dims[axis + 1 :]), result)


def _converted(array: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return array if array.dtype == object else array.astype(dtype)


def modernize(op: Operator) -> None:
    """Put an operator of opsets 1 to 6 in the terms of opset 7. Translators ignore its other attributes.

    ONNX's own converter needs every size as a number, and refuses much that is valid, such as a Gemm's bias.
    """
    attributes = op.attributes
    if (op.get("broadcast") and "axis" in attributes) or (
        op.kind == "PRelu" and op[1].rank == 1 < op[0].rank
    ):
        after = op[0].rank - op.axis(1) - op[1].rank
        op.operands[1] = op.reshape(op[1], (*op[1].dims, *[1] * after))
    elif op.kind == "Cast" and isinstance(op.get("to"), str):
        attributes["to"] = onnx.TensorProto.DataType.Value(op.get("to"))
    elif op.kind == "Concat":
        attributes.setdefault("axis", 1)
    elif "paddings" in attributes:
        attributes["pads"] = attributes["paddings"]
    elif op.kind == "Upsample":
        attributes["scales"] = 1, 1, attributes["height_scale"], attributes["width_scale"]
    elif op.kind == "Tile" and op.opset < 6:
        (tiles,), (axis,) = op.numbers(1, "tiles"), op.numbers(2, "axis")
        op.operands[1] = op.constant([int(tiles) if k == axis % op[0].rank else 1 for k in range(op[0].rank)])
    elif op.kind == "Dropout" and not op.get("is_test"):
        raise UnsupportedError("before opset 7, pmlang has it only with is_test=1")
