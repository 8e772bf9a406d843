"""Node: every value in the language, and every graph."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import numpy as np

from pmlang import lang
from pmlang.errors import DTypeError, FeedError, GraphError, ShapeError, Source, UnknownNameError
from pmlang.lang.scope import SCOPE, inspecting, is_inspecting, is_users_call, place_in_loop, user_source
from pmlang.progress import PAINTERS

if TYPE_CHECKING:
    from pmlang.lang.expressions import index

UNSET_SHAPE: tuple[int, ...] = ()
DEFAULT_SHAPES = ((1,), UNSET_SHAPE)
MAX_RANK = 32
# Values of these types hold no node, and are most of what a node's attributes are.
PLAIN_TYPES = frozenset([str, int, float, bool, type(None), Source])

# An int, or a scalar node that gives one once sizes are bound.
Size = Any
Shape = tuple[Size, ...]

# The method that serves `array OP node`, by the name of the ufunc that NumPy tries.
_UFUNC_OPERATORS = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "floor_divide": "__rfloordiv__",
    "remainder": "__rmod__",
    "power": "__rpow__",
    "matmul": "__rmatmul__",
    "left_shift": "__rlshift__",
    "right_shift": "__rrshift__",
    "bitwise_and": "__rand__",
    "bitwise_or": "__ror__",
    "bitwise_xor": "__rxor__",
    "less": "__gt__",
    "less_equal": "__ge__",
    "greater": "__lt__",
    "greater_equal": "__le__",
    "equal": "__eq__",
    "not_equal": "__ne__",
}


def _operator(op: str, reflected: bool = False) -> Callable[..., Node]:
    def method(self: Node, *other: Any) -> Node:
        if len(other) > 1:
            raise DTypeError("pow takes no modulus here; write a ** b % m", user_source())
        operands = (*other, self) if reflected else (self, *other)
        if op == "add":
            lang.mistakes.refuse_builtin_sum(operands[0], operands[1], sys._getframe(1))
        return lang.expressions.operation(op, operands)

    return method


def _operator_forms(op: str) -> tuple[Callable[..., Node], Callable[..., Node], Callable[..., Node]]:
    """The methods for `node OP x`, `x OP node` and `node OP= x`."""

    def augmented(self: Node, other: Any) -> Node:
        return self._augmented(op, other)

    return _operator(op), _operator(op, reflected=True), augmented


class Children(MutableMapping[str, "Node"]):
    """An ordered mapping in which renaming and replacing keep a node's place.

    A name that the user chose for one of the graph's own nodes is never changed. Generated names
    give way to it, and so do guests: nodes that are listed here but belong to another graph.
    """

    is_view = False  # whether the children are worked out from something else, and not the node's own

    def __init__(self, owner: Node, entries: Iterable[tuple[str, Node]] = ()) -> None:
        self._owner = owner
        self._nodes = dict(entries)
        self._names = dict(zip(map(id, self._nodes.values()), self._nodes))
        self._new_places = itertools.count()
        self._places = dict(zip(self._nodes, self._new_places))
        self._suffixes: dict[str, int] = {}

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            raise UnknownNameError.among(name, self._nodes, f"the graph '{self._owner.name}' has no node")
        return self._nodes[name]

    def __setitem__(self, name: str, node: Node) -> None:
        place = next(self._new_places)
        if (old_name := self._names.get(id(node))) is not None:
            del self._nodes[old_name]
            place = self._places.pop(old_name)
        if name in self._nodes:  # the node takes the place of the one that it replaces
            del self._names[id(self._nodes[name])]
        self._places.setdefault(name, place)
        self._names[id(node)], self._nodes[name] = name, node

    def __delitem__(self, name: str) -> None:
        del self._names[id(self._nodes.pop(name))], self._places[name]

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._places, key=self._places.__getitem__))

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        return repr(dict(self))

    def get(self, name: str, default: Node | None = None) -> Node | None:  # type: ignore[override]
        return self[name] if name in self else default  # noqa: SIM401 (a miss would compose an error)

    def values(self) -> list[Node]:  # type: ignore[override]
        """A snapshot, so that a loop over it may change the graph."""
        return list(map(self.__getitem__ if self.is_view else self._nodes.__getitem__, self))

    def copy(self) -> dict[str, Node]:
        return dict(self)

    def name_of(self, node: Node) -> str | None:
        return self._names.get(id(node))

    def add(self, node: Node) -> None:
        """List a node under its name, or move it to its new one."""
        name = node.name
        holder = self._nodes.get(name)
        if holder is not None and holder is not node:
            if not self._has_claim(node):
                name = self._unused(name)
            elif self._has_claim(holder):
                raise GraphError(
                    f"the graph '{self._owner.name}' already has a node named '{name}'", node.source
                )
            else:
                self._list(holder, self._unused(name))
        self._list(node, name)

    def _has_claim(self, node: Node) -> bool:
        return node.is_named and node.graph is self._owner

    def _list(self, node: Node, name: str) -> None:
        self[name] = node
        if node.graph is self._owner:
            node._name = name

    def _unused(self, stem: str) -> str:
        suffix = self._suffixes.get(stem, 1)
        while f"{stem}_{suffix}" in self._nodes:
            suffix += 1
        self._suffixes[stem] = suffix
        return f"{stem}_{suffix}"


class SymbolicShape(tuple[Size, ...]):
    """A shape that holds nodes. It compares them by identity, even while a graph is being built."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        with inspecting():
            return tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __contains__(self, size: object) -> bool:
        return self.count(size) > 0

    def count(self, size: object) -> int:
        with inspecting():
            return super().count(size)

    def index(self, *args: Any) -> int:
        with inspecting():
            return super().index(*args)

    def __add__(self, other: Any) -> Any:
        return SymbolicShape(super().__add__(other))

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return SymbolicShape(found) if isinstance(key, slice) else found


_CONTAINERS = frozenset([tuple, list, dict, slice, SymbolicShape])  # which may hold nodes


class Node:
    """A value or, with children, a graph. Nodes made inside `with node:` become its children."""

    _unknown_shape: ClassVar[tuple[int, ...]] = UNSET_SHAPE
    _reads_operands: ClassVar[bool] = True
    _holds_python: ClassVar[bool] = True  # whether its children's values may be any objects
    _follows_loops: ClassVar[bool] = False  # whether it acts or may fail, so that its place in a loop matters

    # Defaults that most nodes never replace.
    domain: tuple[index, ...] = ()
    value: Any = None
    source: Source | None = None
    _shape: Shape | None = None
    _children: Children | None = None
    _is_tentative = False  # whether it waits to join its graph until it is used
    _is_augmented = False  # whether `element OP= value` made it
    _compares_itself = False  # whether `==` or `!=` made it from one node on both sides
    _divides = False  # whether it holds a `/` that would round down in a subscript
    _rounded: Node | None = None  # what stands for it there
    _ended: Node | None = None  # the loop that it belonged to, once that has ended

    def __init__(
        self,
        *args: Any,
        name: str | None = None,
        shape: Any = None,
        graph: Node | None = None,
        dependencies: Sequence[Node] | None = None,
        op_name: str | None = None,
        value: Any = None,
        **kwargs: Any,
    ) -> None:
        if name is not None:
            _require_text(name)
        self.args: tuple[Any, ...] = map_nodes(_as_operand, args) if self._reads_operands else args
        self.kwargs: dict[str, Any] = kwargs
        self.dependencies: list[Node] = [*(dependencies or ()), *SCOPE.dependencies]
        if SCOPE.loops:
            SCOPE.loops[-1].made[self] = None
            self.dependencies += place_in_loop() if self._follows_loops else []
        self.source = user_source()
        self.op_name: str = op_name or name or "graph"
        self.is_named: bool = name is not None
        self._name: str = self._default_name() if name is None else name
        self.graph: Node | None = enclosing_graph(args) if graph is None else graph
        if value is not None:
            self.value = value
        if shape is not None:
            self._shape = as_shape(shape, self._name) or None
        if self.graph is not None and SCOPE.listing:
            self.graph.nodes.add(self)

    def _default_name(self) -> str:
        return self.op_name

    def _copy(self, **changes: Any) -> Self:
        """An unnamed, childless node like this one, which no graph lists yet."""
        copy = type(self).__new__(type(self))
        vars(copy).update(vars(self), is_named=False, kwargs=dict(self.kwargs))
        vars(copy).update(changes)
        vars(copy).pop("_children", None)
        return copy

    def _on_use(self) -> None:
        """Called when the node becomes an operand."""
        if self._is_tentative:
            del self._is_tentative
            if self.graph is not None and self.graph.nodes.name_of(self) is None:
                self.graph.nodes.add(self)

    def _withdraw(self) -> None:
        """Leave the graph until it is next used, since another node has taken its place."""
        if not self.is_named and self.graph is not None and self.graph.nodes.name_of(self) is not None:
            del self.graph.nodes[self.name]
            self._is_tentative = True

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self.set_name(name)

    def set_name(self, name: str) -> Self:
        """Rename in place, keeping the node's position in its graph."""
        _require_text(name)
        before = self._name, self.is_named
        self._name, self.is_named = name, True
        try:
            graph = self.graph
            while graph is not None and graph.nodes.name_of(self) is not None:
                graph.nodes.add(self)
                graph = graph.graph
        except GraphError as error:
            self._name, self.is_named = before
            error.at = user_source()
            raise
        self._on_use()
        return self

    @property
    def nodes(self) -> Children:
        if self._children is None:
            self._children = Children(self)
        return self._children

    @property
    def latest(self) -> Node:
        """What a read of this node sees now: for a variable, its last write."""
        return self

    @property
    def dims(self) -> Shape:
        """The length of each axis. Unlike `shape`, it is empty for a scalar."""
        return tuple([index.extent for index in self.domain]) if self.domain else self._shape or ()

    @property
    def has_shape(self) -> bool:
        return self._shape is not None or bool(self.domain)

    @property
    def shape(self) -> Shape:
        shape = self.dims or ((1,) if self.has_shape else self._unknown_shape)
        return shape if is_concrete(shape) else SymbolicShape(shape)

    @property
    def T(self) -> Node:
        """A whole array with its axes reversed."""
        if self.domain:
            raise GraphError(".T is for whole arrays; with subscripts, swap the indices", user_source())
        if not self.dims or is_inspecting():
            raise AttributeError("T")  # a node that holds a Python object has the object's
        return lang.transformations.transpose(self)

    def set_shape(self, shape: Any, override: bool = False) -> None:
        """Set the shape; `()` makes it a scalar. Changing one that is all numbers needs `override`."""
        new, old = as_shape(shape, self._name), self._shape
        if old is not None and not override and is_concrete(old) and (new or (1,)) != (old or (1,)):
            raise ShapeError(f"'{self.name}' has shape {self.shape}, not {show_shape(new)}", user_source())
        self._shape = new

    def func_hash(self) -> str:
        """A hash of the structure, the same in every process and after copying or reloading."""
        return lang.structure.fingerprint(self)

    def run(
        self,
        fetches: str | Node | Sequence[str | Node] | None = None,
        context: Mapping[Any, Any] | None = None,
        /,
        *,
        callback: Callable[..., Any] | None = None,
        **values: Any,
    ) -> Any:
        """Evaluate one node or several, given values for others by name or by node."""
        if fetches is None and (fetches := values.pop("fetches", None)) is None:
            raise FeedError('say what to fetch first, as in graph("y", x=...)', user_source())
        if context is None and "context" in values and "context" not in self.nodes:
            context = values.pop("context")
        return self._run(fetches, context, callback, values)

    def _run(self, fetches: Any, context: Any, callback: Any, values: Mapping[str, Any]) -> Any:
        return lang.binding.run(self, fetches, context, callback, values)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __enter__(self) -> Self:
        SCOPE.graphs.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        SCOPE.graphs.pop()

    def __getitem__(self, key: Any) -> Node:
        if isinstance(key, str) and (type(self) is Node or self._children):
            return self.nodes[key]
        return lang.expressions.subscripted(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        message = f"'{self.name}' is read-only: only a state, an output or a temp can be written"
        raise GraphError(message, user_source())

    def __delitem__(self, key: Any) -> NoReturn:
        message = f"nothing can be deleted from '{self.name}'; a graph's children are in .nodes"
        raise DTypeError(message, user_source())

    def _augmented(self, op: str, other: Any) -> Node:
        """`node OP= other`. Only a variable that can be written changes; any other name is bound anew."""
        return lang.expressions.operation(op, (self, other))

    def __len__(self) -> int:
        if not self.dims or not isinstance(self.dims[0], int):
            message = f"the length of {lang.printer.mention(self)} isn't a known number"
            raise DTypeError(f"{message}; use .shape[0], or for a graph len(graph.nodes)", user_source())
        return self.dims[0]

    def __contains__(self, item: object) -> NoReturn:
        message = f"`in` can't look inside {lang.printer.mention(self)}"
        advice = "write pm.max([i], x[i] == value), or for a graph's children `name in graph.nodes`"
        raise DTypeError(f"{message}; {advice}", user_source())

    def __iter__(self) -> Iterator[Node]:
        if self._children and not self.dims:
            raise DTypeError(f"'{self.name}' is a graph, whose children are in .nodes", user_source())
        if not self.dims or not isinstance(self.dims[0], int):
            message = f"'{self.name}' can't be unpacked, because its length isn't a known number"
            raise DTypeError(f"{message}; to go over it, use pm.index and pm.sum", user_source())
        return (lang.expressions.element(self, position) for position in range(self.dims[0]))

    def __bool__(self) -> bool:
        return lang.mistakes.truth(self, sys._getframe(1))

    def _refuse_number(self) -> NoReturn:
        message = f"{lang.printer.mention(self)} has no value until the graph is called"
        if self.domain:
            advice = "use pm's functions, not math's, and subscript a list as pm.variable(list)[i]"
        else:
            advice = "use pm.index or pm.loop for a range, and pm's functions, not math's"
        raise DTypeError(f"{message}; {advice}", user_source())

    __index__ = __float__ = __trunc__ = _refuse_number

    def __round__(self, digits: int | None = None) -> Node:
        if not digits:
            return lang.functions.round(self)
        scale, wide = 10.0 ** abs(digits), lang.functions.widened(self)
        if digits > 0:
            return lang.functions.cast_like(lang.functions.round(wide * scale) / scale, self)
        return lang.functions.cast_like(lang.functions.round(wide / scale) * scale, self)

    def __divmod__(self, other: Any) -> tuple[Node, Node]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Node, Node]:
        return other // self, other % self

    def __array__(self, *_: Any, **__: Any) -> Any:
        """A size may stand in an array of objects, as in `np.prod(x.shape)`; an array would be one object."""
        is_numpys = sys._getframe(1).f_globals.get("__name__", "").startswith("numpy.")
        if (self.domain or self.dims) and is_users_call() and not is_numpys:
            message = f"{lang.printer.mention(self)} has no value until the graph is called"
            advice = "use pm's functions, and to subscript a constant write pm.variable(array)[i]"
            raise DTypeError(f"{message}; {advice}", user_source())
        return np.fromiter([self], object).reshape(())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **kwargs: Any) -> Any:
        op = _UFUNC_OPERATORS.get(ufunc.__name__) if method == "__call__" and not kwargs else None
        if op is None or operands[-1] is not self:
            name = ufunc.__name__
            raise self._numpy_error(
                name, f"pm.{name}" if name in lang.__all__ else "operators and pm's functions"
            )
        left = (
            operands[0][()] if isinstance(operands[0], np.ndarray) and not operands[0].ndim else operands[0]
        )
        return getattr(self, op)(left)  # as for `array * node`

    def _numpy_error(self, function: str, instead: str) -> DTypeError:
        message = f"np.{function} needs values, and {lang.printer.mention(self)} is a formula"
        return DTypeError(f"{message}; use {instead}", user_source())

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # NumPy would take a node for one opaque element, so that np.dot(x, x) meant x * x.
        if is_users_call() and function is np.ndim:
            return len(self.dims)
        if is_users_call() and function is not np.shape:
            raise self._numpy_error(function.__name__, "pm's functions and reductions")
        return function.__wrapped__(*args, **kwargs)

    def __hash__(self) -> int:
        if SCOPE.graphs:
            lang.mistakes.refuse_set_of_constants(sys._getframe(1))
        return id(self) >> 4  # the low bits of an address are zeros

    def __eq__(self, other: object) -> Any:
        return lang.mistakes.compared("eq", self, other, sys._getframe(1))

    def __ne__(self, other: object) -> Any:
        return lang.mistakes.compared("ne", self, other, sys._getframe(1))

    def __reduce__(self) -> tuple[Any, ...]:
        return lang.structure.rebuild_first, (lang.structure.flatten(self),)

    def __repr__(self) -> str:
        return lang.printer.describe(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """A graph's picture, for notebooks. Without one they show the listing."""
        return {mime: picture for paint in PAINTERS for mime, picture in paint(self).items()}

    def __pos__(self) -> Node:
        return lang.expressions.operation("pos", (self,))

    __add__, __radd__, __iadd__ = _operator_forms("add")
    __sub__, __rsub__, __isub__ = _operator_forms("sub")
    __mul__, __rmul__, __imul__ = _operator_forms("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator_forms("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator_forms("floordiv")
    __mod__, __rmod__, __imod__ = _operator_forms("mod")
    __pow__, __rpow__, __ipow__ = _operator_forms("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operator_forms("matmul")
    __lshift__, __rlshift__, __ilshift__ = _operator_forms("lshift")
    __rshift__, __rrshift__, __irshift__ = _operator_forms("rshift")
    __and__, __rand__, __iand__ = _operator_forms("and_")
    __or__, __ror__, __ior__ = _operator_forms("or_")
    __xor__, __rxor__, __ixor__ = _operator_forms("xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __neg__, __invert__, __abs__ = _operator("neg"), _operator("invert"), _operator("abs")


def _require_text(name: object) -> None:
    if not isinstance(name, str):
        raise GraphError(f"a node's name must be a string, not {name!r}", user_source())


def require_graph(graph: object, taker: str) -> None:
    if not isinstance(graph, Node):
        raise DTypeError(f"{taker} takes a graph, not a {type(graph).__name__}", user_source())


def _as_operand(node: Node) -> Node:
    node._on_use()
    if (latest := node.latest)._ended is not None and SCOPE.listing:
        raise lang.loops.escape_error(lang.printer.mention(node), latest._ended.source, user_source())
    return latest


def enclosing_graph(operands: Sequence[Any]) -> Node | None:
    """The graph that a new node joins: the innermost open one, else that of its operands."""
    if SCOPE.graphs:
        return SCOPE.graphs[-1]
    return next((node.graph for node in nodes_in(operands) if node.graph is not None), None)


def map_nodes(change: Callable[[Any], Any], value: Any, kind: type = Node) -> Any:
    """A value with `change` applied to each node in it, inside tuples, lists, dicts and slices too."""
    container = type(value)
    if container not in _CONTAINERS:
        return change(value) if isinstance(value, kind) else value
    if container is slice:
        return slice(*map_nodes(change, (value.start, value.stop, value.step), kind))
    if container is dict:
        if PLAIN_TYPES.issuperset(map(type, itertools.chain(value, value.values()))):
            return value.copy()
        return {map_nodes(change, key, kind): map_nodes(change, item, kind) for key, item in value.items()}
    items = []
    for item in value:
        is_plain = type(item) in PLAIN_TYPES
        items.append(
            item if is_plain else change(item) if isinstance(item, kind) else map_nodes(change, item, kind)
        )
    return items if container is list else tuple(items)


def nodes_in(value: Any) -> list[Node]:
    """The nodes that `map_nodes` would change, in order."""
    return _gathered(value if type(value) in (tuple, list) else (value,), [])


def _gathered(items: Iterable[Any], found: list[Node]) -> list[Node]:
    for item in items:
        container = type(item)
        if container not in _CONTAINERS:
            if container not in PLAIN_TYPES and isinstance(item, Node):
                found.append(item)
        elif container is slice:
            _gathered((item.start, item.stop, item.step), found)
        elif item:
            _gathered(itertools.chain(*item.items()) if container is dict else item, found)
    return found


def bottom_up(
    roots: Iterable[Node],
    operands_of: Callable[[Node], Iterable[Node]],
    is_done: Callable[[Node], bool],
    relation: str = "depends on",
) -> Iterator[Node]:
    """Each node that isn't done, after its operands. The caller must make it so before taking the next."""
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(roots))]
    waiting: set[int] = set()
    while True:
        for operand in stack[-1][1]:
            if not is_done(operand):
                if id(operand) in waiting:
                    raise GraphError(f"'{operand.name[:80]}' {relation} itself", operand.source)
                waiting.add(id(operand))
                stack.append((operand, iter(operands_of(operand))))
                break
        else:
            if (node := stack.pop()[0]) is None:
                return
            waiting.remove(id(node))
            yield node


def path_in(graph: Node, node: Node) -> str:
    """A node's name within a graph: that of each template it is in, then its own."""
    if (listed := graph.nodes.name_of(node)) is not None or node is graph:
        return listed or ""
    parent = "" if node.graph is None or node.graph is graph.graph else path_in(graph, node.graph)
    return f"{parent}/{node.name}" if parent else node.name


def whole_number(value: Any) -> Any:
    """A number such as 6 / 2 as an int. Anything else comes back as it is."""
    return int(value) if isinstance(value, np.integer | np.floating | float) and value % 1 == 0 else value


def as_position(value: Any) -> Any:
    """A size or a bound as an int if it is a whole number, and with any integer `/` rounding down."""
    return lang.expressions.rounded_down(whole_number(value))


def as_shape(shape: Any, name: str) -> Shape:
    sizes = tuple(map(as_position, shape if isinstance(shape, tuple | list | np.ndarray) else (shape,)))
    if len(sizes) > MAX_RANK:
        raise ShapeError(f"'{name}' has {len(sizes)} axes, and the limit is {MAX_RANK}", user_source())
    for size in sizes:
        if not isinstance(size, Node) and not (isinstance(size, int) and size >= 0):
            message = f"the shape of '{name}' must hold whole numbers from 0 up or size nodes, not {size!r}"
            raise ShapeError(message, user_source())
    return sizes


def is_concrete(shape: Shape) -> bool:
    """Whether every size is a number."""
    return not any(isinstance(size, Node) for size in shape)


def show_shape(shape: Shape) -> str:
    sizes = [size.name if isinstance(size, Node) else str(size) for size in shape]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''})"
