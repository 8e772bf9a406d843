"""How a formula becomes a library template, and what the formulas share."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from pmlang import lang
from pmlang.errors import ShapeError
from pmlang.ir.dtypes import DType
from pmlang.lang import Node, Template
from pmlang.lang.node import Shape, Size, map_nodes, show_shape
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_axis, checked_size, same_size
from pmlang.lang.template import give_shape

# A template's operand: usually a variable, but a size, a number or an expression may stand in.
Operand = Any

TEMPLATES: dict[str, type[Template]] = {}

# Formulas are written for NCHW images and OIHW filters. A variable whose "layout" is one of these
# holds those axes in another order.
LAYOUTS = {"nhwc": (0, 2, 3, 1), "hwoi": (2, 3, 0, 1), "hwio": (2, 3, 0, 1)}


def _channels_first(variable: Operand) -> lang.temp:
    """A stand-in for a variable, with the axes in the order that formulas expect."""
    order = np.argsort(LAYOUTS[variable.kwargs["layout"]]).tolist()
    view = lang.temp(
        shape=[variable.dims[axis] for axis in order] if variable.dims else None, dtype=variable.dtype
    )
    if variable.writes if isinstance(variable, lang.output | lang.temp) else True:
        view.write(lang.transpose(variable, order))
    return view


def template(formula: Callable[..., None]) -> type[Template]:
    """Make a library template whose body is a function."""

    def define_graph(self: Template, /, *args: Any, **kwargs: Any) -> None:
        views = {
            each: _channels_first(each)
            for each in self.nodes.values()
            if each.kwargs.get("layout") in LAYOUTS
        }
        written = {variable: view.write_count for variable, view in views.items()}
        if views:
            args, kwargs = map_nodes(lambda each: views.get(each, each), (args, kwargs))
        formula(*args, **kwargs)
        for variable, view in views.items():
            if view.write_count > written[variable]:
                assign(variable, lang.transpose(view, LAYOUTS[variable.kwargs["layout"]]))

    own = inspect.signature(formula)
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(define_graph)["__signature__"] = own.replace(parameters=[receiver, *own.parameters.values()])
    members = {"define_graph": define_graph, "__doc__": formula.__doc__, "__module__": formula.__module__}
    TEMPLATES[formula.__name__] = type(formula.__name__, (Template,), members)
    return TEMPLATES[formula.__name__]


def dims_of(operand: Operand) -> Shape:
    return operand.dims if isinstance(operand, Node) else np.shape(operand)


def declared_dtype(operand: Operand) -> DType | None:
    if isinstance(operand, lang.placeholder):
        return operand.dtype
    return np.asarray(operand.args[0]).dtype if isinstance(operand, lang.variable) else None


def result_indices(out: Node, shape: Sequence[Size], names: Sequence[str] = ()) -> tuple[lang.index, ...]:
    """Give a result its shape, or check the declared one, and return an index for each axis."""
    return lang.indices(*give_shape(out, tuple(shape)), names=names)


def assign(out: Operand, value: Operand) -> None:
    """Write a whole array, whose shape becomes the result's."""
    give_shape(out, dims_of(value))
    out.write(value)


def require_rank(operand: Node, least: int, most: int | None, layout: str) -> Shape:
    """The operand's sizes, which must be as many as `layout` describes."""
    if len(operand.dims) < least or (most is not None and len(operand.dims) > most):
        message = f"'{operand.name}' must have the axes {layout}, but has shape {show_shape(operand.dims)}"
        raise ShapeError(message, user_source())
    return operand.dims


def per_channel(vector: Node, channels: Size) -> Size:
    """The number of channels, for each of which `vector` must hold one value."""
    (length,) = require_rank(vector, 1, 1, "(channels,)") if vector.dims else (1,)
    return same_size(channels, length, f"the number of channels and the length of '{vector.name}'")


def as_tuple(value: Any) -> tuple[Any, ...]:
    values = np.ravel(value).tolist() if isinstance(value, np.ndarray | np.generic) else value
    return tuple(values) if isinstance(values, tuple | list | range) else (values,)


def as_axes(axes: Any, rank: int) -> list[int]:
    """Distinct positions, in order. None stands for every axis."""
    return list(range(rank)) if axes is None else sorted({as_axis(int(k), rank) for k in as_tuple(axes)})


def replaced(items: Sequence[Any], position: int, *others: Any) -> tuple[Any, ...]:
    return (*items[:position], *others, *items[position + 1 :])


def all_of(conditions: Iterable[Operand]) -> Operand:
    """The conjunction, or None if there is no condition."""
    listed = list(conditions)
    return reduce(operator.and_, listed) if listed else None


def guarded(condition: Operand, value: Operand, otherwise: Operand) -> Operand:
    return value if condition is None else lang.where(condition, value, otherwise)


def is_number(size: Size, number: float) -> bool:
    return not isinstance(size, Node) and size == number


def scaled(value: Operand, factor: Operand) -> Operand:
    return value if is_number(factor, 1) else value * factor


def shifted(value: Operand, offset: Operand) -> Operand:
    return value if is_number(offset, 0) else value + offset


def choose(condition: Size, a: Size, b: Size) -> Size:
    """`a if condition else b`, for sizes that may be symbolic."""
    if not isinstance(condition, Node):
        return a if condition else b
    with unlisted():
        return lang.where(condition, a, b)


def is_equal(a: Size, b: Size) -> Size:
    with unlisted():
        return a is b or (lang.equal(a, b) if isinstance(a, Node) or isinstance(b, Node) else a == b)


def greatest(a: Size, b: Size) -> Size:
    with unlisted():
        return lang.maximum(a, b) if isinstance(a, Node) or isinstance(b, Node) else max(a, b)


def least(a: Size, b: Size) -> Size:
    with unlisted():
        return lang.minimum(a, b) if isinstance(a, Node) or isinstance(b, Node) else min(a, b)


def stretched(at: Sequence[Operand], result: Shape, source: Shape) -> tuple[Operand, ...]:
    """The subscripts at which an array of shape `source` is read when it broadcasts to `result`."""
    start = len(result) - len(source)
    problem = f"the shape {show_shape(source)} doesn't broadcast to {show_shape(result)}"
    checked_size(start, start >= 0, problem)
    subscripts = []
    for k, full, own in zip(at[start:], result[start:], source):
        with unlisted():
            is_single = own is not full and is_equal(own, 1)
            step = checked_size(choose(is_single, 0, 1), is_single | is_equal(own, full), problem)
        subscripts.append(0 if is_number(step, 0) else scaled(k, step))
    return tuple(subscripts)
