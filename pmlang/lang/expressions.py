"""Indices, subscripts and operators."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pmlang import lang
from pmlang.errors import DTypeError, GraphError, ShapeError
from pmlang.ir.dtypes import Array
from pmlang.ir.primitives import ORDERINGS, PRIMITIVES, Typing
from pmlang.lang.mistakes import decision_error, refuse_as_condition, refuse_misspelt
from pmlang.lang.node import Node, Shape, Size, enclosing_graph, map_nodes, nodes_in, whole_number
from pmlang.lang.scope import SCOPE, is_inspecting, is_users_call, unlisted, user_source

# Python's operators, which work on whole arrays on every target.
OPERATORS: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name)
    for name in ("abs", "pos", "matmul", *(name for name, row in PRIMITIVES.items() if row.symbol))
}
_LOGICAL = ("and_", "or_", "xor", "invert")
_TESTS = {name for name, row in PRIMITIVES.items() if row.typing is Typing.TEST}


def domain_of(operands: Iterable[Any]) -> tuple[index, ...]:
    """The distinct indices of some operands, in order of first appearance."""
    return tuple(
        dict.fromkeys(each for operand in operands if isinstance(operand, Node) for each in operand.domain)
    )


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, np.integer) else value


def _as_object_array(node: Node, *_: Any, **__: Any) -> Array:
    """NumPy asks this of a subscript too, and would then only say that it isn't an integer."""
    if is_users_call():
        message = f"{lang.printer.mention(node)} has no value until the graph is called"
        raise DTypeError(f"{message}; to subscript a constant, write pm.variable(array)[i]", user_source())
    return np.fromiter([node], object).reshape(())


class index(Node):
    """Ranges over lbound, lbound + stride, ... up to ubound, which is included."""

    __array__ = _as_object_array

    def __init__(
        self, lbound: Size, ubound: Size = None, stride: Size = 1, name: str | None = None, **kwargs: Any
    ) -> None:
        if ubound is None:
            message = "an index takes its first and last values, as in pm.index(0, n - 1)"
            raise GraphError(f"{message}; or write (i,) = pm.indices(n)", user_source())
        refuse_misspelt("index", kwargs, ("stride", "name"))
        lbound, ubound, stride = map(whole_number, (lbound, ubound, stride))
        for bound in (lbound, ubound, stride):
            if not isinstance(bound, int | Node) or (isinstance(bound, Node) and bound.domain):
                text = lang.printer.mention(bound)
                hint = "; for a triangle, go over the whole range and use pm.where" * isinstance(bound, Node)
                raise GraphError(
                    f"an index's bounds must be integers or scalar nodes, not {text}{hint}", user_source()
                )
        super().__init__(lbound, ubound, name=name, op_name="index", stride=stride, **kwargs)
        self.domain = (self,)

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
        if not any(isinstance(each, Node) for each in (lbound, ubound, stride)):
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


def _truth(node: Operation | func_op) -> bool:
    """A node is true, and as a condition `==` and `!=` go by identity. A formula can't mean either."""
    op = node.op
    if op in ("eq", "ne") and not isinstance(node, lang.functions.NonLinear):
        if any(map(_is_datum, node.args)):
            refuse_as_condition(branches_only=True)
        return (node.args[0] is node.args[-1]) == (op == "eq")
    if op in ORDERINGS and any(map(_is_element, nodes_in(node.args))):
        raise decision_error()
    if _is_condition(node):
        refuse_as_condition(branches_only=False)
    return True


def _is_condition(node: Node | None) -> bool:
    while isinstance(node, Operation | func_op) and node.op in _LOGICAL:
        node = next((each for each in node.args if isinstance(each, Node)), None)
    return isinstance(node, Operation | func_op) and node.op in _TESTS


class Operation(Node):
    """A primitive applied element by element."""

    prefix = ""

    def __init__(self, op: str, /, *operands: Any, **kwargs: Any) -> None:
        super().__init__(*operands, op_name=self.prefix + op, **kwargs)
        if domain := domain_of(self.args):
            self.domain = domain
        elif self._shape is None:
            self._shape = _whole_shape(op, self.args)

    @property
    def op(self) -> str:
        return self.op_name.removeprefix(self.prefix)

    __bool__ = _truth


def _whole_shape(op: str, operands: Sequence[Any]) -> Shape | None:
    shapes = [each.dims if isinstance(each, Node) else getattr(each, "shape", ()) for each in operands]
    if not any(shapes):
        return ()
    try:
        with unlisted():
            return lang.sizes.matmul_shape(*shapes) if op == "matmul" else lang.sizes.broadcast_shape(*shapes)
    except ShapeError:
        return None  # `+` may yet join two lists; arrays that don't fit are refused when evaluated


class index_op(Operation):
    """Arithmetic on indices and scalars. Between integers, `/` rounds down."""

    prefix = "index_"
    __array__ = _as_object_array


class slice_op(Operation):
    """An operator on values that have a domain."""

    prefix = "slice_"


class _Equality(slice_op):
    """`a == b`, where that compares values."""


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
            return _tentative(func_op, getattr, self, attribute)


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

    __bool__ = _truth


def operation(op: str, operands: tuple[Any, ...], **kwargs: Any) -> Node:
    """The node for one use of a Python operator."""
    indexed = [each for each in operands if isinstance(each, Node) and each.domain]
    if not indexed:
        return func_op(OPERATORS[op], *operands, **kwargs)
    if op == "matmul":
        raise GraphError("@ multiplies whole arrays; with subscripts, use pm.sum", user_source())
    for each in operands:
        if each is None or (type(each) is tuple and domain_of(each)):
            hint = (
                "does a function lack a return?" if each is None else "unpack it, as in (i,) = pm.indices(n)"
            )
            raise DTypeError(f"{lang.printer.mention(each)} can't be an operand; {hint}", user_source())
    if all(map(_is_index_arithmetic, operands)):
        return index_op(op, *map(_plain, operands), **kwargs)
    return slice_op(op, *operands, **kwargs)


def _is_index_arithmetic(operand: Any) -> bool:
    if isinstance(operand, Node):
        return isinstance(operand, index | index_op) or not (operand.domain or operand.dims)
    return isinstance(operand, int | np.integer)


def _tentative(make: Callable[..., Node], *arguments: Any) -> Node:
    """A node that joins its graph only once it is used, since the caller may just be asking a question."""
    with unlisted():
        node = make(*arguments)
    if SCOPE.listing:
        node._is_tentative = True
    return node


def compared(node: Node, other: object) -> Node | bool:
    """`node == other`, where they are not the same object."""
    if isinstance(other, Node):
        compares_values = _is_element(node) or _is_element(other)
    else:
        compares_values = isinstance(other, numbers.Number | np.ndarray) and type(node) is not Node
    return compares_values and not is_inspecting() and _tentative(_Equality, "eq", node, other)


def contrasted(node: Node, other: object) -> Node | bool:
    """`node != other`."""
    if is_inspecting() or (node.domain and (other is None or type(other) in (str, tuple))):
        return node is not other
    return _tentative(operation, "ne", (node, other))


def _is_datum(operand: Any) -> bool:
    """Whether it is an element or a scalar variable, and not a setting such as a size."""
    if isinstance(operand, lang.variables.input | lang.variables.Writable | lang.variables.write):
        return not operand.dims
    return isinstance(operand, Node) and _is_element(operand)


def _is_element(node: Node) -> bool:
    return bool(node.domain) or isinstance(node, var_index | lang.reductions.GroupNode)


class var_index(Node):
    """An array read at subscripts."""

    def __init__(self, array: Any, subscripts: Sequence[Any], name: str | None = None, **kwargs: Any) -> None:
        subscripts = as_subscripts(array, subscripts)
        if is_scalar_access(array, subscripts):
            kwargs["ignored"] = True
        super().__init__(array, subscripts, name=name, op_name="var_index", **kwargs)
        self.domain = () if kwargs.get("ignored") else domain_of(subscripts)
        self._shape = None if self.domain else ()

    def _default_name(self) -> str:
        return _access_name(*self.args)

    def __bool__(self) -> bool:
        refuse_as_condition(branches_only=True)  # as in `a if mask[i] else b`
        return True


def _access_name(array: Any, subscripts: Sequence[Any]) -> str:
    if not isinstance(array, Node):
        return "var_index"
    names = [each.name if isinstance(each, Node) else str(each) for each in subscripts]
    if isinstance(array, lang.variables.placeholder | lang.variables.write):
        return f"{array.name}({', '.join(names)}{',' if len(names) == 1 else ''})"
    return f"{array.name}{tuple(names)}"[:200]


def as_subscripts(array: Any, key: Any) -> list[Any]:
    """A key as a flat list of integers and nodes, one for each axis."""
    subscripts = _flatten(key)
    name = lang.printer.mention(array)
    for each in subscripts:
        if not isinstance(each, int | Node):
            message = f"a subscript of {name} must be an integer or an expression of indices, not {each!r}"
            raise GraphError(message, user_source())
    rank = len(array.domain or array.dims) if isinstance(array, Node) else np.ndim(array)
    if rank and subscripts and len(subscripts) != rank and not is_scalar_access(array, subscripts):
        raise ShapeError(f"{name} has {rank} axes, but is given {len(subscripts)} subscripts", user_source())
    return subscripts


def _flatten(key: Any) -> list[Any]:
    return (
        [part for each in key for part in _flatten(each)] if isinstance(key, tuple | list) else [_plain(key)]
    )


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
    if not domain_of(parts) and (
        _is_python_container(array) or not all(isinstance(p, int | Node) for p in parts)
    ):
        return func_op(operator.getitem, array, key, shape=_sliced_shape(array, parts))
    version, graph = array.latest, enclosing_graph([array, *parts])
    earlier = graph.nodes.get(_access_name(version, parts)) if graph is not None else None
    if (
        isinstance(earlier, var_index)
        and earlier.args[0] is version
        and _same_subscripts(earlier.args[1], parts)
    ):
        return earlier
    return var_index(array, parts)


def _sliced_shape(array: Node, parts: Sequence[Any]) -> Shape | None:
    """The shape of an array's slice, where that can be told now."""
    dims = array.dims
    is_plain = all(type(each) in (int, slice) for each in parts) and not nodes_in([parts, dims[: len(parts)]])
    if not is_plain or len(parts) > len(dims):
        return None
    return (
        *(len(range(size)[part]) for size, part in zip(dims, parts) if type(part) is slice),
        *dims[len(parts) :],
    )


def _is_python_container(node: Node) -> bool:
    if isinstance(node, func_op):
        return not node.is_operator
    is_bare_placeholder = type(node) is lang.variables.placeholder and not node.has_shape
    return is_bare_placeholder or isinstance(node, lang.variables.variable)


def _same_subscripts(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(
        a is b or (isinstance(a, int) and isinstance(b, int) and a == b) for a, b in zip(these, those)
    )


def element(array: Node, position: int) -> Node:
    """One of the nodes that unpacking gives."""
    if len(array.dims) == 1 and not isinstance(array, HostObject):
        return array[position]
    return func_op(operator.getitem, array, position)
