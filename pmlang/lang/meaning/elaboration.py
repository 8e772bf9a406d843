"""Giving each node of a graph its value: a Python object, or a Term in a growing Program.

One walk serves both calling a graph and compiling it. When calling, Python scalars are computed at
once, and a Term is evaluated whenever Python code needs it. When compiling, feeds stay symbolic, and
what must be known now, such as a size, is asked of a second elaboration that calls.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

import numpy as np

from pmlang import lang
from pmlang.errors import EvaluationError, FeedError, GraphError, MissingValueError, PmlangError, ShapeError
from pmlang.ir import Const, Label, Layer, Role, Tensor, affine
from pmlang.ir.build import whole
from pmlang.ir.dtypes import (
    INT64,
    OPEN,
    Array,
    DType,
    ValueType,
    dtype_named,
    is_numeric,
    is_python_number,
    python_dtype,
)
from pmlang.ir.sizes import OpenSize, as_extent, current_shape, is_equal, is_open, truncated_quotient
from pmlang.lang import sizes
from pmlang.lang.expressions import Operation, func_op
from pmlang.lang.feeds import ArraySpec, as_array, as_size, infer_sizes, on_host, shape_of
from pmlang.lang.meaning.builder import ProgramBuilder
from pmlang.lang.meaning.terms import Term
from pmlang.lang.node import Node, Size, bottom_up, map_nodes, nodes_in, path_in, show_shape
from pmlang.lang.scope import without_source
from pmlang.lang.template import Template
from pmlang.lang.variables import parameter, placeholder, state, write
from pmlang.reference import evaluate

Watcher = Callable[[Node], AbstractContextManager[Any]]


def is_array(value: Any) -> bool:
    """Whether a value is an array of numbers, here or on a device."""
    dtype = getattr(value, "dtype", None) if not isinstance(value, Node) else None
    return isinstance(dtype, np.dtype) and (is_numeric(dtype) or isinstance(value, ArraySpec))


class Elaboration:
    """The values of one graph's nodes under one set of feeds, each worked out when first needed.

    `assumed` is the type of an array that is neither fed nor declared; without it, that is an error.
    With `builds_in_integers`, Python's integers don't stay symbolic. `open_sizes` do.
    """

    def __init__(
        self,
        graph: Node,
        feeds: Mapping[Node, Any],
        compiling: bool = False,
        assumed: DType | None = None,
        real: DType | None = None,
        builds_in_integers: bool = False,
        open_sizes: Mapping[SizeSource, OpenSize] | None = None,
    ) -> None:
        self.graph, self.feeds, self.compiling, self.assumed = graph, feeds, compiling, assumed
        self.builds_in_integers = builds_in_integers
        self.watcher: Watcher | None = None
        variables = [node for node in graph.nodes.values() if isinstance(node, placeholder)]
        weights = [node for node in variables if isinstance(node, state) and node.init_value is not None]
        self.values: dict[Node, Any] = dict(infer_sizes(feeds, weights))
        self.open = OpenSettings(open_sizes, feeds, self.python) if open_sizes else None
        self.values |= {node: size for node, size in (open_sizes or {}).items() if isinstance(node, Node)}
        self.size_terms: dict[OpenSize, Term] = {}  # the inputs that carry open sizes as Python's numbers
        self.arrays: dict[Tensor, Any] = {}  # what each input of the Program was given
        self.origins: dict[Tensor, Node] = {}
        self.data_dependent: set[Node] = set()
        self.progress: dict[Node, lang.meaning.writes.WriteProgress] = {}  # of each output's writes
        self.variation = lang.loops.Variation()
        self.loops = lang.meaning.loops.LoopProgress()
        self._layers: dict[Node, Layer | None] = {}
        self._active: dict[int, Node] = {}  # by id, which is quicker than a node's own hash
        self._waiting: list[tuple[Node, Iterator[Node]]] = []  # the node in hand, after those that need it
        self._constants: dict[int, tuple[Any, Term]] = {}
        reserved = [self.path(node) for node in (*variables, *feeds)]
        self.builder = ProgramBuilder(reserved, assumed is not None and assumed == OPEN, real)

    @property
    def caller(self) -> Elaboration:
        """The elaboration that works out actual values. Keeping `self` would hold the feeds in a cycle."""
        return self._calling_twin if self.compiling else self

    @cached_property
    def _calling_twin(self) -> Elaboration:
        return Elaboration(self.graph, self.feeds)

    def value(self, operand: Any) -> Any:
        """The value of a node. Anything else is its own value."""
        if not isinstance(operand, Node):
            return operand
        if (value := self.values.get(operand, UNKNOWN)) is UNKNOWN:
            with without_source():  # an error belongs to the node's line, not to the caller's
                value = self._work_out(operand)
        return value

    def _work_out(self, root: Node) -> Any:
        builder, values, dependent = self.builder, self.values, self.data_dependent
        before, stack = (builder.label, builder.author), [self._entered(root)]
        try:
            while True:
                node, needs = stack[-1]
                for needed in needs:
                    if needed not in values:
                        stack.append(self._entered(needed))
                        break
                    if needed in dependent:
                        dependent.add(node)
                else:
                    self._waiting = stack
                    value = self._finish(node)
                    del self._active[id(node)], stack[-1]
                    if not stack:
                        return value
                    if node in dependent:
                        dependent.add(stack[-1][0])
        except Exception as error:
            _blame(error, stack[-1][0])
            for node, _ in stack:
                del self._active[id(node)]
            raise
        finally:
            builder.label, builder.author = before

    def is_for_an_array(self) -> bool:
        """Whether the node in hand is on its way into an array, with no `try_` to catch its error."""
        if any(isinstance(node, lang.host.try_) for node in self._active.values()):
            return False
        for node, _ in reversed(self._waiting):
            if isinstance(node, lang.var_index):  # it is a subscript
                return False
            if node.dims or isinstance(node, write):
                return True
        return False

    def varies(self, node: Node) -> bool:
        """Whether a node whose operands have values is part of a loop's body."""
        return bool(self.loops.heads and self.variation.of(node))

    def forget(self, loop: Node) -> None:
        """Drop the values of a loop's body, so that it is worked out again."""
        for node in list(takewhile(lambda later: later is not loop, reversed(self.values))):
            if loop in self.variation.of(node):
                del self.values[node]

    def _entered(self, node: Node) -> tuple[Node, Iterator[Node]]:
        """A node that is now being worked out, and what it needs first."""
        if id(node) in self._active:
            raise GraphError(f"'{node.name}' depends on itself")
        self._active[id(node)] = node
        is_fed = self.feeds and node in self.feeds
        return node, chain(node.dependencies, () if is_fed else lang.meaning.needs(self, node))

    def _finish(self, node: Node) -> Any:
        names = tuple([index.name for index in node.domain])
        self.builder.label = Label(self.path(node), self._layer(node.graph), names, node.source)
        self.builder.author = node
        if self.watcher is None:
            value = self.values[node] = self._compute(node)
            return value
        with self.watcher(node):
            value = self.values[node] = self._compute(node)
        return value

    def _compute(self, node: Node) -> Any:
        if self.feeds and node in self.feeds:
            return self.admit(node, self.feeds[node])
        if self.open and not node.dims:
            operands = [self.values.get(part) if isinstance(part, Node) else part for part in node.args]
            if self.open.behind(node) and (result := on_sizes(node, operands)) is not UNKNOWN:
                return result
        return lang.meaning.rule_for(type(node))(node, self)

    def path(self, node: Node) -> str:
        return path_in(self.graph, node)

    def _layer(self, scope: Node | None) -> Layer | None:
        if scope is None or (scope is self.graph and not isinstance(scope, Template)):
            return None
        if scope not in self._layers:
            layer = None if scope is self.graph else self._layer(scope.graph)
            if layer is None and isinstance(scope, Template):
                operands = tuple(self.path(node) for node in nodes_in(scope.args))
                attributes = map_nodes(self._attribute, scope.kwargs)
                layer = Layer(self.path(scope) or scope.name, scope.op_name, attributes, operands)
            self._layers[scope] = layer
        return self._layers[scope]

    def _attribute(self, node: Node) -> Any:
        known = self.caller.values.get(node, self.feeds.get(node))
        return known if is_python_number(known) else node.name

    def name_indices(self, indices: Mapping[Node, int]) -> None:
        """Label the next statement with these loop indices."""
        label = self.builder.label
        self.builder.label = Label(label.name, label.layer, tuple(i.name for i in indices), label.source)

    def term(self, operand: Any) -> Term:
        value = self.value(operand)
        if isinstance(value, Term):
            return value
        if is_python_number(value):
            return self.builder.constant(value)
        if isinstance(value, OpenSize):
            return self._size_term(value)
        if value is None and isinstance(operand, Template):
            message = f"the template '{operand.name}' has no value; its results leave through writes"
            raise GraphError(f"{message} to its arguments, not through return")
        if id(value) not in self._constants:
            self._constants[id(value)] = value, self.builder.constant(self.python(value))
        return self._constants[id(value)][1]

    def _size_term(self, size: OpenSize) -> Term:
        if size not in self.size_terms:
            tensor = Tensor(self.builder.unused_name(f"size {size}"), (), INT64)
            self.builder.inputs[tensor] = Role.SCALAR
            self.builder.integers.assume(tensor, affine(size))
            self.size_terms[size] = Term((), whole(tensor), (), weak=True)
        return self.size_terms[size]

    def setting(self, operand: Any) -> Any:
        """As `python`, but an integer may be an open size."""
        return map_nodes(self.open.value, operand) if self.open else self.python(operand)

    def python(self, operand: Any) -> Any:
        """The actual value of a node, or of a container of nodes. That fixes the open sizes behind it."""
        for node in nodes_in(operand) if self.open else ():
            for size in sorted(self.open.behind(node), key=str):  # type: ignore[union-attr]
                int(size)
        caller = self.caller
        return map_nodes(lambda node: caller.actual(caller.value(node)), operand)

    def actual(self, value: Any) -> Any:
        if not isinstance(value, Term):
            return value
        if isinstance(value.expr, Const) and not value.shape:
            return value.expr.value if value.weak else value.expr.dtype.type(value.expr.value)
        array = self.settle(value).copy()
        return array if array.ndim else array.item() if value.weak else array[()]

    def fetched(self, node: Node) -> Tensor:
        """The tensor that holds a node's value for the caller."""
        term = self.term(node)
        if self.varies(node):
            first = min(self.variation.of(node), key=lambda loop: self.loops.heads[loop].counter.number)
            raise lang.loops.escape_error(lang.printer.mention(node), first.source, node.source)
        try:
            return self.builder.tensor_of(term)
        except GraphError as error:
            _blame(error, node)
            raise

    def settle(self, term: Term) -> Array:
        """Evaluate a term now, and keep the result for whatever reads it later."""
        tensor = self.builder.tensor_of(term)
        if tensor in self.arrays:
            return self.arrays_by_name([tensor])[tensor.name]
        if tensor not in self.builder.constants:
            self.builder.constants[tensor] = self.evaluate([tensor])[0]
        return self.builder.constants[tensor]

    def evaluate(self, tensors: Sequence[Tensor]) -> list[Array]:
        program = self.builder.program(self.graph.name, {str(k): tensor for k, tensor in enumerate(tensors)})
        return list(evaluate(program, self.arrays_by_name(program.inputs)).values())

    def arrays_by_name(self, tensors: Iterable[Tensor]) -> dict[str, Array]:
        """The values of some inputs, in the shapes and types that the Program expects."""
        arrays = {}
        for tensor in tensors:
            if isinstance(self.arrays[tensor], ArraySpec):
                raise MissingValueError(f"the value of '{tensor.name}' decides a size, so it must be given")
            arrays[tensor.name] = on_host(self.arrays[tensor], tensor)
        return arrays

    def whole_setting(self, node: Node) -> int | None:
        """An integer that depends on parameters alone, such as a stride. It is then built in."""
        try:
            value = self.probe.value(node)
        except PmlangError:
            return None
        if node in self.probe.data_dependent or not isinstance(self.probe.actual(value), int | np.integer):
            return None
        value = self.setting(node)
        return value if isinstance(value, OpenSize) else int(value)

    @cached_property
    def probe(self) -> Elaboration:
        """Like `caller`, but asking it for a value doesn't make the Program depend on that value."""
        return Elaboration(self.graph, self.feeds)

    def size(self, size: Size) -> int:
        return as_size(self.setting(size), size.name) if isinstance(size, Node) else size

    def shape(self, node: Node) -> tuple[int, ...]:
        shape = tuple(map(self.size, node.dims))
        if any(size < 0 for size in shape):
            raise ShapeError(f"the shape of '{node.name}' comes out as {shape}", node.source)
        return tuple(map(as_extent, shape))

    def admit(self, node: Node, value: Any) -> Any:
        """Take a value that comes from outside the graph: a feed, a default, or a stand-in for one."""
        variable = node.variable if isinstance(node, write) else node
        declared = variable.dtype if isinstance(variable, placeholder) else None
        if not isinstance(node, parameter | lang.host.host_size):
            self.data_dependent.add(node)
        if is_python_number(value) and declared is None and not variable.dims:
            return self._number(node, value) if self.compiling else value
        if not is_array(value):
            holds_any = not variable.dims and (
                not isinstance(variable, placeholder) or variable.holds_any_object
            )
            if declared is None and holds_any and not hasattr(value, "__array__"):
                return value
            value = as_array(value, node.name)
            if not is_array(value):
                if declared is None and type(variable) is placeholder:
                    return self.feeds.get(node, value)
                raise FeedError(f"'{node.name}' takes numbers, and is given {value.dtype} values")
        dtype = value.dtype.newbyteorder("=") if declared is None else declared
        term = self._input(node, value, self.fed_shape(node, value), dtype, self._role(node))
        if declared is not None:
            self.builder.known_types[self.builder.tensor_of(term)] = ValueType(declared)
        return Term(term.shape, term.expr, node.domain) if node.domain else term

    def _number(self, node: Node, value: Any) -> Any:
        """A Python number that is fed to a compiled program."""
        is_integer = isinstance(value, int) and not isinstance(value, bool) and not self.builder.is_open
        if is_integer and self.builds_in_integers:
            self.data_dependent.discard(node)
            return self.python(node)
        term = self._input(node, value, (), python_dtype(value), Role.SCALAR)
        if is_integer:
            self.builder.integers.note_input(self.builder.tensor_of(term), value)
        return term

    def fed_shape(self, node: Node, value: Any) -> tuple[int, ...]:
        given = shape_of(value, node.name)
        is_declared = node.domain or isinstance(node, placeholder | write) or (self.open and node.dims)
        if not node.has_shape or not is_declared:
            sources = self.open.sources if self.open else {}
            return tuple(sources.get((node, axis), size) for axis, size in enumerate(given))
        if len(given) == len(node.dims) or {given, node.dims} <= {(), (1,)}:
            shape = self.shape(node)
            if given == current_shape(shape) or {given, shape} <= {(), (1,)}:
                return shape
        else:
            shape = node.dims
        raise ShapeError(
            f"'{node.name}' has shape {show_shape(shape)}, and is given an array of shape {given}"
        )

    def _role(self, node: Node) -> Role:
        if not isinstance(node, state):
            return Role.DATA
        return Role.STATE if node.writes else Role.WEIGHT

    def _input(self, node: Node, value: Any, shape: tuple[int, ...], dtype: DType, role: Role) -> Term:
        term = self.builder.input(self.path(node), shape, dtype, role, node)
        tensor = self.builder.tensor_of(term)
        self.arrays[tensor], self.origins[tensor] = value, node
        return term


def _blame(error: Exception, node: Node) -> None:
    """Point an error at the node where it arose."""
    if isinstance(error, PmlangError):
        error.at = error.at or node.source
        if isinstance(error, ShapeError) and isinstance(node.graph, Template):
            error.name_operator(node.graph.op_name)
    elif not isinstance(error.__cause__, EvaluationError):
        cause = EvaluationError(f"while evaluating '{node.name}'", node.source)
        cause.__cause__, error.__cause__ = error.__cause__, cause


# A size parameter, or an axis of an array that has no declared shape.
SizeSource = Node | tuple[Node, int]
UNKNOWN: Any = object()
_EXACT = 2**24  # up to which float32 has every whole number
_SMALL_POWERS = (1, 2, 3)  # as in the area of a square


# What Python's integers and NumPy's int64 agree on. Each comparison leaves a guard.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod", "neg", "pos", "abs")},
    **{op: getattr(operator, op) for op in ("lt", "le", "gt", "ge", "and_", "or_")},
    "eq": is_equal,
    "ne": lambda a, b: not is_equal(a, b),
    "min": min,
    "max": max,
    "truncdiv": truncated_quotient,
    "where": lambda condition, chosen, other: chosen if condition else other,
    "logical_not": operator.not_,
    "identity": lambda value: value,
    "int": operator.pos,
    **{rule.__name__: rule for rule in (sizes.same_size, sizes.checked_size, sizes.broadcast_size)},
}


def on_sizes(node: Node, operands: list[Any]) -> Any:
    """A node's value from its operands', if they are whole numbers or sizes and it has a rule for them."""
    op = node.op if isinstance(node, Operation) else node.op_name
    is_plain = isinstance(node, Operation) or (isinstance(node, func_op) and node.function is None)
    if not is_plain or node.dims or not all(isinstance(part, int | OpenSize | str) for part in operands):
        return UNKNOWN
    if op in ("and_", "or_") and is_open(*operands):
        return UNKNOWN
    if op in ("floordiv", "mod", "truncdiv") and not operands[1]:
        return UNKNOWN
    if op == "pow" and isinstance(operands[0], OpenSize) and operands[1] in _SMALL_POWERS:
        return operands[0] ** operands[1]
    return _OPERATIONS[op](*operands) if op in _OPERATIONS else UNKNOWN


def _as_setting(node: Node, operands: list[Any]) -> Any:
    """As `on_sizes`, where types don't matter. A size stays open in any type that holds it exactly."""
    first = operands[0] if operands else None
    if isinstance(first, OpenSize):
        dtype = node.variable.dtype if isinstance(node, write) else node.kwargs.get("dtype")
        is_copy = node.op_name == "cast" or (isinstance(node, write) and "combine" not in node.kwargs)
        is_same = (
            is_copy or node.op_name in ("floor", "ceil") or (node.op_name == "truediv" and operands[1] == 1)
        )
        is_wide = dtype is None or (dtype_named(dtype).kind in "if" and dtype_named(dtype).itemsize >= 4)
        if is_same and is_wide and 0 <= first <= _EXACT:
            return first
    return on_sizes(node, [int(part) if isinstance(part, np.integer) else part for part in operands])


def _is_node(value: Any) -> bool:
    return isinstance(value, Node)


class OpenSettings:
    """The values of the nodes that depend on open sizes. `actual` gives that of any other node."""

    def __init__(
        self, sources: Mapping[SizeSource, OpenSize], fed: Collection[Node], actual: Callable[[Node], Any]
    ) -> None:
        self.sources, self._fed, self._actual = sources, fed, actual
        self._values: dict[Node, Any] = {
            node: size for node, size in sources.items() if isinstance(node, Node)
        }
        self._behind: dict[Node, frozenset[OpenSize]] = {}

    def behind(self, root: Node) -> frozenset[OpenSize]:
        """The open sizes on which a node's value depends."""
        for node in bottom_up([root], self._operands, self._behind.__contains__):
            sources = self.sources.items() if node in self._fed or isinstance(node, placeholder) else ()
            given = [
                size
                for source, size in sources
                if node is (source if isinstance(source, Node) else source[0])
            ]
            self._behind[node] = frozenset(given).union(*map(self._behind.__getitem__, self._operands(node)))
        return self._behind[root]

    def _operands(self, node: Node) -> list[Node]:
        if node in self._fed:
            return nodes_in(node._shape)
        shape = node._shape if isinstance(node, placeholder) else ()
        return nodes_in(
            [node.args, node.kwargs, shape, node.results[-1:] if isinstance(node, Template) else ()]
        )

    def value(self, root: Node) -> Any:
        """Where an operation has no rule for sizes, it is given their actual values."""
        known = self._values
        for node in bottom_up(
            [root], lambda node: filter(_is_node, self._arguments(node)), known.__contains__
        ):
            arguments = [known[part] if _is_node(part) else part for part in self._arguments(node)]
            result = _as_setting(node, arguments) if arguments else UNKNOWN
            known[node] = self._actual(node) if result is UNKNOWN else result
        return known[root]

    def _arguments(self, node: Node) -> Sequence[Any]:
        """Those of arithmetic on open sizes. Any other node has none."""
        is_arithmetic = isinstance(node, Operation | func_op | write) and not node.dims
        if not is_arithmetic or node in self._fed or not self.behind(node):
            return ()
        return node.args[:1] if isinstance(node, write) else node.args
