"""Indices, subscripts and operators.

Between integers, on the way to a subscript, a bound or a shape, `/` rounds down. One node may serve both as a
value and as a position, so the position gets a copy that has `//` instead.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from pmlang import lang
from pmlang.errors import DTypeError, GraphError, ShapeError
from pmlang.ir.dtypes import dtype_named, is_float
from pmlang.ir.primitives import COMPARISONS, FUNCTIONS, PRIMITIVES
from pmlang.lang.node import Node, Shape, Size, as_position, bottom_up, enclosing_graph, map_nodes, nodes_in
from pmlang.lang.scope import (
    SCOPE,
    is_inspecting,
    place_in_loop,
    refuse_misspelt,
    unlisted,
    user_source,
)

# Python's operators, which work on whole arrays on every target.
OPERATORS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("abs", "pos", "matmul", *(name for name, row in PRIMITIVES.items() if row.symbol))
}


def domain_of(operands: Iterable[Any]) -> tuple[index, ...]:
    """The distinct indices of some operands, in order of first appearance."""
    domains = [operand.domain for operand in operands if isinstance(operand, Node) and operand.domain]
    return domains[0] if len(domains) == 1 else tuple(dict.fromkeys(chain(*domains)))


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, np.integer) else value


def as_range(owner: str, lbound: Any, ubound: Any, stride: Any) -> tuple[Size, Size, Size]:
    """The bounds and the stride of an index or a loop, as integers and nodes."""
    lbound, ubound, stride = map(as_position, (lbound, ubound, stride))
    for part in (lbound, ubound, stride):
        if not isinstance(part, int | Node):
            message = f"{owner}'s bounds must be integers or scalar nodes, not {lang.printer.mention(part)}"
            raise GraphError(message, user_source())
    if domain_of([stride]):
        raise GraphError(f"{owner}'s stride can't depend on an index", user_source())
    return lbound, ubound, stride


class index(Node):
    """Ranges over lbound, lbound + stride, ... up to ubound, which is included.

    A bound may depend on counters and on other indices, which then come before it in its domain.
    """

    def __init__(
        self, lbound: Size, ubound: Size = None, stride: Size = 1, name: str | None = None, **kwargs: Any
    ) -> None:
        if ubound is None:
            message = "an index takes its first and last values, as in pm.index(0, n - 1)"
            raise GraphError(f"{message}; or write (i,) = pm.indices(n)", user_source())
        refuse_misspelt("index", kwargs, ("stride", "name"))
        lbound, ubound, stride = as_range("an index", lbound, ubound, stride)
        super().__init__(lbound, ubound, name=name, op_name="index", stride=stride, **kwargs)
        self.domain = (*domain_of(self.args), self)

    @property
    def lbound(self) -> Size:
        return self.args[0]

    @property
    def ubound(self) -> Size:
        return self.args[1]

    @property
    def stride(self) -> Size:
        return self.kwargs["stride"]

    @property
    def extent(self) -> Size:
        """How many values it takes."""
        lbound, ubound, stride = self.lbound, self.ubound, self.stride
        if not any(isinstance(bound, Node) for bound in (lbound, ubound, stride)):
            return max((ubound - lbound) // (stride or 1) + 1, 0)
        is_last = isinstance(ubound, func_op) and ubound.op_name == "sub" and ubound.args[1] == 1
        if is_last and lbound == 0 and stride == 1:
            return ubound.args[0]
        with unlisted():
            return lang.functions.maximum((ubound - lbound) // stride + 1, 0)


def indices(*extents: Size, names: Sequence[str] = ()) -> tuple[index, ...]:
    """One index from 0 for each extent. `names` are suggestions, changed if they are taken."""
    made = []
    for position, extent in enumerate(extents):
        with unlisted():
            last = extent - 1
            made.append(index(0, last))
        if position < len(names):
            made[-1]._name = names[position]
        if made[-1].graph is not None:
            made[-1].graph.nodes.add(made[-1])
    return tuple(made)


class Operation(Node):
    """A primitive applied element by element."""

    prefix = ""

    def __init__(self, op: str, /, *operands: Any, **kwargs: Any) -> None:
        super().__init__(*operands, op_name=self.prefix + op, **kwargs)
        if domain := domain_of(self.args):
            self.domain = domain
        elif self._shape is None:
            self._shape = _whole_shape(op, self.args)
        _note_division(self)

    @property
    def op(self) -> str:
        return self.op_name.removeprefix(self.prefix)


def _whole_shape(op: str, operands: Sequence[Any]) -> Shape | None:
    shapes = [
        operand.dims if isinstance(operand, Node) else getattr(operand, "shape", ()) for operand in operands
    ]
    if not any(shapes):
        return ()
    try:
        with unlisted():
            return lang.sizes.matmul_shape(*shapes) if op == "matmul" else lang.sizes.broadcast_shape(*shapes)
    except ShapeError:
        return None  # `+` may yet join two lists; arrays that don't fit are refused when evaluated


class index_op(Operation):
    """Arithmetic on indices and scalars."""

    prefix = "index_"


class slice_op(Operation):
    """An operator on values that have a domain."""

    prefix = "slice_"


class HostObject(Node):
    """A node that may hold any Python object, whose attributes are read when the graph runs."""

    @property
    def holds_any_object(self) -> bool:
        return not self.dims

    def __call__(self, /, *args: Any, **kwargs: Any) -> Node:
        if isinstance(self, lang.variables.placeholder) and not self.holds_any_object:
            raise DTypeError(
                f"'{self.name}' can't be called; subscripts go in square brackets", user_source()
            )
        return lang.host.call(self, *args, **kwargs)

    def _defers_attributes(self) -> bool:
        may_hold_python = self.graph is None or self.graph._holds_python
        return self.holds_any_object and may_hold_python and not is_inspecting()

    if not TYPE_CHECKING:  # it would hide misspellings from type checkers too

        def __getattr__(self, attribute):
            if attribute.startswith("_") or "args" not in vars(self) or not self._defers_attributes():
                raise AttributeError(f"the node '{vars(self).get('_name')}' has no attribute '{attribute}'")
            return tentative(func_op, getattr, self, attribute)


class func_op(HostObject):
    """Calls a function on the values of its arguments.

    Python's operators and the functions of `BUILT_IN` are known by name, and `function` is None for them.
    """

    function: Callable[..., Any] | None = None

    def __init__(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(target):
            raise GraphError(f"func_op needs a function, not {target!r}", user_source())
        op = getattr(target, "__name__", type(target).__name__)
        super().__init__(*args, op_name=op, **kwargs)
        self.kwargs = map_nodes(lambda node: node.latest, self.kwargs)
        if OPERATORS.get(op) is target:
            if self._shape is None:
                self._shape = _whole_shape(op, self.args)
            _note_division(self)
        elif lang.host.BUILT_IN.get(op) is not target:
            self.function = target

    @property
    def is_operator(self) -> bool:
        return self.function is None and self.op_name in OPERATORS

    @property
    def holds_any_object(self) -> bool:
        return not self.is_operator or not self.dims

    @property
    def op(self) -> str:
        """The Python operator that it applies, if it is one."""
        return self.op_name if self.is_operator else ""


def operation(op: str, operands: tuple[Any, ...], **kwargs: Any) -> Node:
    """The node for one use of a Python operator."""
    indexed = [operand for operand in operands if isinstance(operand, Node) and operand.domain]
    if not indexed:
        return func_op(OPERATORS[op], *operands, **kwargs)
    if op == "matmul":
        raise GraphError("@ multiplies whole arrays; with subscripts, use pm.sum", user_source())
    for candidate in operands:
        if candidate is None or (type(candidate) is tuple and domain_of(candidate)):
            hint = (
                "does a function lack a return?"
                if candidate is None
                else "unpack it, as in (i,) = pm.indices(n)"
            )
            raise DTypeError(f"{lang.printer.mention(candidate)} can't be an operand; {hint}", user_source())
    if all(map(_is_index_arithmetic, operands)):
        return index_op(op, *map(_plain, operands), **kwargs)
    return slice_op(op, *operands, **kwargs)


def _is_index_arithmetic(operand: Any) -> bool:
    if isinstance(operand, Node):
        return isinstance(operand, index | index_op) or not (operand.domain or operand.dims)
    return isinstance(operand, int | np.integer)


def tentative(make: Callable[..., Node], *arguments: Any) -> Node:
    """A node that joins its graph only once it is used, since the caller may just be asking a question."""
    with unlisted():
        node = make(*arguments)
    if SCOPE.listing:
        node._is_tentative = True
    return node


class var_index(Node):
    """An array read at subscripts."""

    _follows_loops = True

    def __init__(self, array: Any, subscripts: Sequence[Any], name: str | None = None, **kwargs: Any) -> None:
        subscripts = as_subscripts(array, subscripts)
        if is_scalar_access(array, subscripts):
            kwargs["ignored"] = True
        elif isinstance(array, Node) and SCOPE.has_source:
            _refuse_reordering(array, subscripts)
        super().__init__(array, subscripts, name=name, op_name="var_index", **kwargs)
        self.domain = () if kwargs.get("ignored") else domain_of(subscripts)
        self._shape = None if self.domain else ()
        _note_division(self)

    def _default_name(self) -> str:
        return _access_name(*self.args)

    def _augmented(self, op: str, other: Any) -> Node:
        result = operation(op, (self, other))
        result._is_augmented = True  # so that the write which follows can tell
        return result


def _refuse_reordering(array: Node, subscripts: Sequence[Any]) -> None:
    """Subscripts are positional, so with `t = v[j] * a[i, j]`, `t[i, j]` would be a transpose."""
    axes = {index: axis for axis, index in enumerate(array.domain)}
    domains = [domain_of([subscript]) for subscript in subscripts] if len(axes) > 1 else []
    used = [axes[domain[0]] for domain in domains if len(domain) == 1 and domain[0] in axes]
    if any(earlier > later for earlier, later in pairwise(used)):
        order = ", ".join(index.name for index in array.domain)
        raise GraphError(
            f"{lang.printer.mention(array)} has its indices in the order ({order}), and is given them in"
            " another; use it without subscripts, or write it to a pm.temp, whose axes you choose",
            user_source(),
        )


def _access_name(array: Any, subscripts: Sequence[Any]) -> str:
    if not isinstance(array, Node):
        return "var_index"
    names = [subscript.name if isinstance(subscript, Node) else str(subscript) for subscript in subscripts]
    if isinstance(array, lang.variables.placeholder | lang.variables.write):
        return f"{array.name}({', '.join(names)}{',' if len(names) == 1 else ''})"
    return f"{array.name}{tuple(names)}"[:200]


def as_subscripts(array: Any, key: Any) -> list[Any]:
    """A key as a flat list of integers and nodes, one for each axis."""
    subscripts = _flatten(key)
    name = lang.printer.mention(array)
    for subscript in subscripts:
        if not isinstance(subscript, int | Node):
            message = (
                f"a subscript of {name} must be an integer or an expression of indices, not {subscript!r}"
            )
            raise GraphError(message, user_source())
    rank = len(array.domain or array.dims) if isinstance(array, Node) else np.ndim(array)
    if rank and subscripts and len(subscripts) != rank and not is_scalar_access(array, subscripts):
        raise ShapeError(f"{name} has {rank} axes, but is given {len(subscripts)} subscripts", user_source())
    return subscripts


def _flatten(key: Any) -> list[Any]:
    if isinstance(key, tuple | list):
        return [part for entry in key for part in _flatten(entry)]
    return [map_nodes(rounded_down, _plain(key))]


def is_scalar_access(array: Any, subscripts: Sequence[Any]) -> bool:
    """Whether subscripts are to be ignored. Shape (1,) is a scalar unless it's used as an array of one."""
    if not isinstance(array, Node) or array.domain or array.shape != (1,):
        return False
    if not array.dims:
        return array.has_shape or type(array) is not lang.variables.placeholder
    if len(subscripts) != 1:
        return True
    only = subscripts[0]
    if isinstance(only, index):
        return only.args != (0, 0)
    return isinstance(only, index_op)


def subscripted(array: Node, key: Any) -> Node:
    """`array[key]`. Reading the same version at the same subscripts again gives the same node."""
    parts = _flatten(key)
    if not parts:
        return array
    if isinstance(key, Node) and array.dims and lang.host.is_mask(key.latest):
        return lang.host.masked(array, key)
    is_table = SCOPE.loops and isinstance(array, lang.variables.variable) and nodes_in(parts)
    is_python = _is_python_container(array) and not is_table
    if not domain_of(parts) and (is_python or not all(isinstance(part, int | Node) for part in parts)):
        key = map_nodes(rounded_down, key)
        return func_op(
            operator.getitem,
            array,
            key,
            shape=_sliced_shape(array, parts),
            dependencies=place_in_loop() if nodes_in(key) else None,
        )
    version, graph = array.latest, enclosing_graph([array, *parts])
    earlier = graph.nodes.get(_access_name(version, parts)) if graph is not None else None
    if (
        isinstance(earlier, var_index)
        and earlier.args[0] is version
        and lang.loops.place_of(earlier) is next(iter(place_in_loop()), None)
        and same_subscripts(earlier.args[1], parts)
    ):
        return earlier
    return var_index(array, parts)


def _sliced_shape(array: Node, parts: Sequence[Any]) -> Shape | None:
    """The shape of an array's slice, where that can be told now."""
    dims = array.dims
    if len(parts) > len(dims):
        return None
    shape = []
    for size, part in zip(dims, parts):
        if type(part) is slice and not nodes_in([part, size]):
            shape.append(len(range(size)[part]))
        elif type(part) is slice and (part.start, part.stop, part.step) == (None, None, None):
            shape.append(size)
        elif type(part) is not int and not (SCOPE.loops and isinstance(part, Node) and not part.dims):
            return None
    return (*shape, *dims[len(parts) :])


def _is_python_container(node: Node) -> bool:
    if isinstance(node, func_op):
        return not node.is_operator
    is_bare_placeholder = type(node) is lang.variables.placeholder and not node.has_shape
    return is_bare_placeholder or isinstance(node, lang.variables.variable)


def same_subscripts(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(
        a is b or (isinstance(a, int) and isinstance(b, int) and a == b) for a, b in zip(these, those)
    )


def element(array: Node, position: int) -> Node:
    """One of the nodes that unpacking gives."""
    if len(array.dims) == 1 and not isinstance(array, HostObject):
        return array[position]
    return func_op(operator.getitem, array, position)


# What these are given is a value, even on the way to a subscript: `ceil(n / 2)` must see the fraction.
_TAKE_VALUES = {"cast", "floor", "ceil", "round", *COMPARISONS, *FUNCTIONS} - {"pow"}


def _op(node: Node) -> str:
    return node.op if hasattr(type(node), "op") else ""  # type: ignore[attr-defined]


def _note_division(node: Node) -> None:
    """Mark a new operation or read that holds a division, so that other subscripts need no search."""
    op = _op(node)
    if op == "truediv" or (op not in _TAKE_VALUES and any(map(_divides, node.args))):
        node._divides = True


def _divides(operand: Any) -> bool:
    return isinstance(operand, Node) and operand._divides


def rounded_down(root: Any) -> Any:
    """What stands for an expression as a subscript, a bound or a size."""
    if not _divides(root):
        return root
    for node in bottom_up(
        [root], lambda node: filter(_divides, node.args), lambda node: node._rounded is not None
    ):
        node._rounded = _rounding_copy(node)
    return root._rounded


def _rounding_copy(node: Node) -> Node:
    args = tuple(operand._rounded if _divides(operand) else operand for operand in node.args)
    copy = node._copy(args=args, _divides=False)
    if _op(node) == "truediv" and not _is_real(copy):
        copy.op_name = node.op_name.replace("truediv", "floordiv")
    copy._name = copy._default_name()
    node._withdraw()
    for body in SCOPE.loops:
        if node in body.made:
            body.made[copy] = None
    if copy.graph is not None and SCOPE.listing:
        copy.graph.nodes.add(copy)
    return copy


def _is_real(division: Node) -> bool:
    """Whether an operand is written as a real number, as in `i / 2.0`. A parameter's value doesn't count."""
    pending, seen = [division], {division}
    while pending:
        node = pending.pop()
        if "dtype" in node.kwargs:
            if is_float(dtype_named(node.kwargs["dtype"])):
                return True
        elif _op(node) in FUNCTIONS - {"pow"} or any(isinstance(a, float | np.floating) for a in node.args):
            return True
        elif _op(node) and _op(node) not in COMPARISONS:
            fresh = [operand for operand in nodes_in(node.args) if operand not in seen]
            seen.update(fresh)
            pending += fresh
    return False
