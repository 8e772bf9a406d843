"""Templates: named pieces of a graph, defined once and used on any variables."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any

from pmlang.errors import DTypeError, GraphError, LimitError, ShapeError
from pmlang.lang.node import Node, Shape, is_concrete, nodes_in, show_shape
from pmlang.lang.scope import SCOPE, refuse_misspelt, user_source
from pmlang.lang.sizes import same_size
from pmlang.lang.variables import Writable, placeholder, write

MAX_NESTING = 100


class Template(Node):
    """Subclass it and write `define_graph`, whose results leave through writes to its arguments.

    Parameters without a default become `args`, and the others `kwargs`.
    """

    _reads_operands = False
    results: Sequence[write] = ()  # the body's last write to each argument

    def __init__(
        self,
        *args: Any,
        name: str | None = None,
        graph: Node | None = None,
        dependencies: Sequence[Node] | None = None,
        **kwargs: Any,
    ) -> None:
        op_name = type(self).__name__
        if len(SCOPE.graphs) >= MAX_NESTING:
            raise LimitError(f"templates nest more than {MAX_NESTING} deep at '{op_name}'", user_source())
        bound, operands, attributes = _bind(type(self), args, kwargs)
        super().__init__(*operands, name=name, graph=graph, dependencies=dependencies, op_name=op_name)
        self.kwargs = attributes
        given = nodes_in([operands, attributes])
        for node in given:
            for member in (*_size_parameters(node), node):
                self.nodes.add(member)
        before = {node: len(node.writes) for node in given if isinstance(node, Writable)}
        try:
            with self:
                self.define_graph(*bound.args[1:], **bound.kwargs)
        except BaseException as error:
            self._undo(before)
            if isinstance(error, ShapeError):
                error.name_operator(op_name)
            raise
        self.results = [
            variable.writes[-1] for variable, count in before.items() if len(variable.writes) > count
        ]
        for result in self.results if self.graph is not None else ():
            self.graph.nodes.add(result)  # type: ignore[union-attr]

    def define_graph(self, *args: Any, **kwargs: Any) -> None:
        raise GraphError(f"the template '{self.op_name}' has no define_graph method", user_source())

    def _undo(self, write_counts: dict[Writable, int]) -> None:
        for variable, count in write_counts.items():
            del variable.writes[count:]
        if self.graph is not None and (listed := self.graph.nodes.name_of(self)) is not None:
            del self.graph.nodes[listed]

    @property
    def outputs(self) -> tuple[Node, ...]:
        return tuple(result.variable for result in self.results)

    @property
    def inputs(self) -> tuple[Node, ...]:
        """The array arguments that the body doesn't write, and the states that it updates."""
        written = {output for output in self.outputs if output.op_name != "state"}
        return tuple(node for node in nodes_in(self.args) if node not in written)

    @property
    def signature(self) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
        ranks = [tuple(len(member.shape) for member in group) for group in (self.inputs, self.outputs)]
        return self.op_name, ranks[0], ranks[1]


def give_shape(out: Node, shape: Shape) -> Shape:
    """Give a template's result its shape, or check the declared one. Returns the sizes to index."""
    shape = tuple(shape)
    if not out.has_shape or (not shape and out.dims == (1,)):
        out.set_shape(shape, override=True)
        return shape
    if len(out.dims) != len(shape) or (is_concrete(out.dims + shape) and out.dims != shape):
        message = f"'{out.name}' has shape {show_shape(out.dims)}, but the result has {show_shape(shape)}"
        raise ShapeError(message, user_source())
    what = f"the declared and computed sizes of '{out.name}' on axis"
    return tuple(same_size(a, b, f"{what} {axis}") for axis, (a, b) in enumerate(zip(out.dims, shape)))


_signature = cache(inspect.signature)


def _bind(
    template: type[Template], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[inspect.BoundArguments, list[Any], dict[str, Any]]:
    """The call to `define_graph`, and its arguments sorted into operands and attributes."""
    parameters = _signature(template.define_graph).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    known = {key: value for key, value in kwargs.items() if takes_any or key in parameters}
    try:
        bound = _signature(template.define_graph).bind(None, *args, **known)
    except TypeError as error:
        usage = f"{template.__name__}({', '.join(list(parameters)[1:])})"
        raise DTypeError(f"{usage}: {error}", user_source()) from None
    refuse_misspelt(
        template.__name__,
        [key for key in kwargs if key not in known],
        [key for key in parameters if key not in bound.arguments],
    )
    bound.apply_defaults()
    operands: list[Any] = []
    attributes: dict[str, Any] = {}
    for key, value in list(bound.arguments.items())[1:]:
        parameter = parameters[key]
        if parameter.kind is parameter.VAR_POSITIONAL:
            operands += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            attributes |= value
        elif parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY:
            operands.append(value)
        else:
            attributes[key] = value
    return bound, operands, attributes | {key: value for key, value in kwargs.items() if key not in known}


def _size_parameters(node: Node) -> list[Node]:
    return [size for size in node._shape or () if isinstance(size, placeholder)]


def operands_of(node: Node) -> list[Node]:
    """The nodes whose values this one's value or shape is made from."""
    if isinstance(node, Template):
        return [*node.results, *node.dependencies]
    return nodes_in([node.args, node.kwargs, node._shape, node.dependencies])
