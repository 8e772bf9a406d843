"""How a formula becomes a library template, and how it checks and subscripts its operands and results.

A check of symbolic sizes is made only if the size that it returns is used.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from pmlang import lang
from pmlang.errors import DTypeError, GraphError, ShapeError, UnsupportedError
from pmlang.ir.dtypes import DType
from pmlang.lang import Template
from pmlang.lang.feeds import as_array
from pmlang.lang.node import Node, Shape, Size, map_nodes, nodes_in, show_shape
from pmlang.lang.printer import mention
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_axis, as_sizes, checked_size, same_size
from pmlang.lang.template import give_shape
from pmlang.ops.symbolic import choose, is_equal, is_number, scaled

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
    is_blank = isinstance(variable, lang.output | lang.temp) and not variable.writes
    if not is_blank:
        view.write(lang.transpose(variable, order))
    return view


def _checked_operand(value: Any, parameter: inspect.Parameter, op_name: str) -> Any:
    if value is None and parameter.annotation == "Operand" and parameter.default is parameter.empty:
        raise DTypeError(f"{op_name} needs a value for '{parameter.name}', not None", user_source())
    is_array = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if is_array and parameter.annotation in ("Operand", "Operand | None") and not nodes_in(value):
        return as_node(value)
    return value


def _run_channels_first(formula: Callable[..., None], args: list[Any], kwargs: dict[str, Any]) -> None:
    variables = nodes_in([args, kwargs])
    views = {
        variable: _channels_first(variable)
        for variable in dict.fromkeys(variables)
        if variable.kwargs.get("layout") in LAYOUTS
    }
    written = {variable: view.write_count for variable, view in views.items()}
    if views:
        args, kwargs = map_nodes(lambda operand: views.get(operand, operand), (args, kwargs))
    formula(*args, **kwargs)
    for variable, view in views.items():
        if view.write_count > written[variable]:
            assign(variable, lang.transpose(view, LAYOUTS[variable.kwargs["layout"]]))


def template(formula: Callable[..., None]) -> type[Template]:
    """Make a library template whose body is a function.

    An array or a list that is given for a parameter of type `Operand` reaches the function as a constant
    node. None does only if the parameter has a default, or its type is `Operand | None`.
    """
    return named_template(formula, formula.__name__, formula.__doc__)


def named_template(formula: Callable[..., None], name: str, meaning: str | None) -> type[Template]:
    """`template`, for a formula that a function makes for each of a family of operators."""
    signature = inspect.signature(formula)
    positional = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind is not parameter.KEYWORD_ONLY
    ]

    def define_graph(self: Template, /, *args: Any, **kwargs: Any) -> None:
        parameters = chain(positional, repeat(positional[-1]))  # the last may be *operands
        _run_channels_first(formula, list(map(_checked_operand, args, parameters, repeat(name))), kwargs)

    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(define_graph)["__signature__"] = signature.replace(
        parameters=[receiver, *signature.parameters.values()]
    )
    members = {"define_graph": define_graph, "__doc__": meaning, "__module__": formula.__module__}
    TEMPLATES[name] = type(name, (Template,), members)
    return TEMPLATES[name]


def dims_of(operand: Operand) -> Shape:
    return operand.dims if isinstance(operand, Node) else np.shape(operand)


def extents_of(indices: Sequence[lang.index]) -> Shape:
    return tuple(index.extent for index in indices)


def as_node(operand: Operand) -> Node:
    """A node as it is now, or an array as a constant."""
    return operand.latest if isinstance(operand, Node) else lang.variable(as_array(operand, "an operand"))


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
    out[()] = value


def as_axes(axes: Any, rank: int) -> list[int]:
    """Distinct positions, in order. None stands for every axis."""
    return list(range(rank)) if axes is None else sorted({as_axis(k, rank) for k in as_sizes(axes)})


def reduced_place(
    out: Operand, at: Sequence[lang.index], axes: Sequence[int], keepdims: bool = True
) -> list[Any]:
    """Give the result of a reduction over some axes its shape, and return its subscripts."""
    remaining = [k for k in range(len(at)) if keepdims or k not in axes]
    give_shape(out, tuple(1 if k in axes else at[k].extent for k in remaining))
    return [0 if k in axes else at[k] for k in remaining]


def replaced(items: Sequence[Any], position: int, *others: Any) -> tuple[Any, ...]:
    """With `others` in place of the item at a position, which counts from the start."""
    return (*items[:position], *others, *items[position + 1 :])


def stretched(at: Sequence[Operand], result: Shape, source: Shape) -> tuple[Operand, ...]:
    """The subscripts at which an array of shape `source` is read when it broadcasts to `result`."""
    start = len(result) - len(source)
    problem = f"the shape {show_shape(source)} doesn't broadcast to {show_shape(result)}"
    checked_size(start, start >= 0, problem)
    subscripts = []
    for k, full, size in zip(at[start:], result[start:], source):
        with unlisted():
            is_single = size is not full and is_equal(size, 1)
            step = checked_size(choose(is_single, 0, 1), is_single | is_equal(size, full), problem)
        subscripts.append(0 if is_number(step, 0) else scaled(k, step))
    return tuple(subscripts)


def broadcast_at(operand: Operand, at: Sequence[Operand], shape: Shape) -> Operand:
    """An element of an array or a number that is broadcast to `shape`."""
    return operand[stretched(at, shape, operand.dims)] if isinstance(operand, Node) else operand


def biased(value: Operand, bias: Operand | None, at: Operand) -> Operand:
    return value if bias is None else value + bias[at]


class SizeNeededError(UnsupportedError):
    """A symbolic size where only a number will do."""


def known_size(size: Size, what: str) -> int:
    """A size that decides how many statements there are, and so can't wait until the graph is called."""
    if isinstance(size, Node):
        raise SizeNeededError(f"{what} must be a number, but is the size '{size.name}'", user_source())
    return size


def one_of(value: str, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise GraphError(f"{what} must be one of {', '.join(choices)}, not {value!r}", user_source())
    return value


def at_least(size: Size, minimum: int, what: str) -> Size:
    with unlisted():
        return checked_size(size, size >= minimum, f"{what} must be at least {minimum}")


def per_group(count: Size, groups: Size, what: str, groups_are: str = "groups") -> Size:
    """`count / groups`, which must be whole."""
    if is_number(groups, 1):
        return count
    groups = at_least(groups, 1, groups_are)
    with unlisted():
        return checked_size(
            count // groups, count % groups < 1, f"{groups_are} must divide the number of {what}"
        )


def require_rank(operand: Operand, fewest: int, most: int | None, layout: str) -> Shape:
    """The operand's sizes, which must be as many as `layout` describes."""
    dims = dims_of(operand)
    if len(dims) < fewest or (most is not None and len(dims) > most):
        message = f"{mention(operand)} must have the axes {layout}, but has shape {show_shape(dims)}"
        raise ShapeError(message, user_source())
    return dims


def same_shape(operand: Operand, shape: Shape, what: str) -> Shape:
    """The operand's sizes, which must be `shape`. `what` says whose shape that is."""
    dims = dims_of(operand)
    if len(dims) != len(shape):
        message = f"{mention(operand)} has shape {show_shape(dims)}, but {what} has {show_shape(shape)}"
        raise ShapeError(message, user_source())
    sizes = f"the sizes of {what} and {mention(operand)} on axis"
    return tuple(same_size(a, b, f"{sizes} {axis}") for axis, (a, b) in enumerate(zip(shape, dims)))


def per_channel(vector: Operand | None, channels: Size) -> Size:
    """The number of channels, for each of which `vector` must hold one value unless it is None."""
    if vector is None:
        return channels
    is_scalar = isinstance(vector, Node) and not vector.dims
    (length,) = (1,) if is_scalar else require_rank(vector, 1, 1, "(channels,)")
    return same_size(channels, length, f"the number of channels and the length of '{vector.name}'")


def axis_sizes(*layouts: tuple[Operand | None, str]) -> list[Size]:
    """The size of each axis, in order of appearance. A layout such as "rows columns" names an operand's.

    Axes of one name must agree. An operand that is None is left out.
    """
    sizes: dict[str, Size] = {}
    owners: dict[str, str] = {}
    for operand, layout in layouts:
        if operand is None:
            continue
        axes = layout.split()
        for axis, size in zip(axes, require_rank(operand, len(axes), len(axes), f"({', '.join(axes)})")):
            what = f"the {axis} of '{owners.setdefault(axis, operand.name)}' and of '{operand.name}'"
            sizes[axis] = same_size(sizes.get(axis, size), size, what)
    return list(sizes.values())
