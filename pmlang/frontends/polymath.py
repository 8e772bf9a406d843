"""PolyMath's .srdfg files, in both of its schemas.

A graph as it was written is rebuilt with its indices and templates, and a lowered one from its scalar
nodes. A normalized file has lost its indices, so it too opens as a lowered graph.
"""

from __future__ import annotations

import inspect
import io
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from pmlang import lang, ops
from pmlang.errors import FileFormatError, PmlangError
from pmlang.files import PathLike
from pmlang.ir.dtypes import Array, is_numeric
from pmlang.ir.scalars import Elements, Scalars, array_of, compact, split_name
from pmlang.lang import functions, transformations, variables
from pmlang.lang.binding import descendants
from pmlang.lang.expressions import OPERATORS, operation
from pmlang.lang.node import Node, nodes_in
from pmlang.lang.scope import detached, unlisted
from pmlang.lang.template import Template
from pmlang.lang.variables import placeholder, write
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.graph import OWN_KWARGS, write_node
from pmlang.passes.lowering.packing import Packing
from pmlang.proto import keep_operator, keep_zeros
from pmlang.proto import polymath_pb2 as pb

Lookup = Callable[[str], Any]

_OLDER_TYPE_FIELD = 23
INT, STRING, DOUBLE, ARRAY, NODE, INTS, STRINGS, DOUBLES = 6, 8, 11, 16, 17, 23, 25, 28
ARRAYS, NODES, DOMAIN, MAP = 33, 34, 35, 37

# What PolyMath keeps for its own use, and what the language works out again.
_BOOKKEEPING = {"alias", "axes", "domain", "graph", "layout", "name", "root_name", "target", "type_modifier"}
_BOOKKEEPING |= {"uid", "write_count", "write_graph"}

VARIABLES = ("placeholder", "parameter", "input", "state", "output", "temp")


def lookup_in(nodes: Mapping[str, Any]) -> Lookup:
    def lookup(name: str) -> Any:
        if name not in nodes:
            raise FileFormatError(f"it uses the node '{name[:80]}' without defining it first")
        return nodes[name]

    return lookup


def parse(path: PathLike) -> pb.Node:
    try:
        root = pb.Node.FromString(Path(path).read_bytes())
    except DecodeError:
        raise FileFormatError("it is cut short, damaged, nested too deeply, or not an .srdfg file") from None
    if not root.name or not root.python_class:
        raise FileFormatError("it is empty, cut short, or not an .srdfg file")
    return root


def class_of(node: pb.Node) -> tuple[str, str]:
    """The module, within PolyMath, and the class that a node claims. A user's module keeps its whole name."""
    module, _, name = node.python_class.removeprefix("polymath.srdfg.").rpartition(".")
    return module, name


def type_of(attribute: pb.Attribute) -> int:
    if attribute.type:
        return attribute.type
    unknown: Any = UnknownFieldSet(attribute)
    older = (field.data for field in unknown if field.field_number == _OLDER_TYPE_FIELD)
    return next((message for message in older if isinstance(message, int)), 0)


def value_of(attribute: pb.Attribute, lookup: Lookup) -> Any:
    """`lookup` gives the node with a name."""
    readers: dict[int, Callable[[], Any]] = {
        INT: lambda: attribute.integer,
        DOUBLE: lambda: attribute.real,
        STRING: lambda: attribute.text.decode(),
        NODE: lambda: lookup(attribute.text.decode()),
        ARRAY: lambda: _array(attribute.array.contents),
        INTS: lambda: tuple(attribute.integers),
        DOUBLES: lambda: tuple(attribute.reals),
        STRINGS: lambda: tuple(text.decode() for text in attribute.texts),
        NODES: lambda: [lookup(text.decode()) for text in attribute.texts],
        ARRAYS: lambda: [_array(array.contents) for array in attribute.arrays],
        DOMAIN: lambda: [value_of(index, lookup) for index in attribute.domain.indices],
        MAP: lambda: {key: value_of(attribute.mapping[key], lookup) for key in sorted(attribute.mapping)},
    }
    if (kind := type_of(attribute)) not in readers:
        raise FileFormatError(f"it has an attribute of the unknown type {kind}")
    return readers[kind]()


def settings_of(node: pb.Node, lookup: Lookup) -> dict[str, Any]:
    return {key: value_of(node.kwargs[key], lookup) for key in sorted(node.kwargs) if key not in _BOOKKEEPING}


def operation_of(node: pb.Node) -> str:
    """The name of an operator or a function. It is only ever looked up in a fixed table."""
    target = node.kwargs["target"].text.decode() if "target" in node.kwargs else node.op_name
    module, _, name = target.rpartition(".")
    if module not in ("", "_operator", "operator", "builtins", "numpy") and not module.startswith(
        "polymath."
    ):
        raise FileFormatError(
            f"its node '{node.name[:80]}' calls {target[:80]}, which isn't an operation of the language"
        )
    return name.lstrip("_")


def _array(contents: bytes) -> Array:
    try:
        array = np.load(io.BytesIO(contents), allow_pickle=False)
    except Exception:  # NumPy's header parser raises many kinds, and a false shape gives MemoryError
        array = None
    if not isinstance(array, np.ndarray) or not is_numeric(array.dtype):
        raise FileFormatError("it has an array that is damaged or doesn't hold numbers")
    return array


Scope = ChainMap[str, Node]
_MOST_LISTED = 12
_EXTREMES = {"max": "maximum", "min": "minimum"}


def read_indexed(root: pb.Node) -> Node:
    with Node(name=root.name, op_name=root.op_name) as graph:
        _read_children(root, ChainMap())
    read = {
        operand
        for node in descendants(graph)
        if not isinstance(node, Template)
        for operand in _operands(node)
    }
    written = [node for node in graph.nodes.values() if isinstance(node, variables.output) and node.writes]
    if unread := [node.name for node in written if node.latest not in read]:
        graph.kwargs["outputs"] = unread
    _explain_missing_weights(graph)
    keep_zeros(descendants(graph))
    return graph


def _explain_missing_weights(graph: Node) -> None:
    states = [node for node in graph.nodes.values() if isinstance(node, variables.state)]
    empty = [node for node in states if node.default is None]
    names = ", ".join(node.name for node in empty[:_MOST_LISTED]) + ", ..." * (len(empty) > _MOST_LISTED)
    for node in empty:
        node.kwargs["unavailable"] = f"the file holds no values for {len(empty)} of its states ({names})"


def _operands(node: Node) -> list[Node]:
    return nodes_in(node.args[:2] if isinstance(node, variables.write) else node.args)


def _read_children(parent: pb.Node, scope: Scope, given: frozenset[str] = frozenset()) -> None:
    """`given` has the names that a template lists, but that belong to the graph around it."""
    previous = None
    for message in parent.children:
        # A template's last writes are listed again after it.
        is_repeat = previous is not None and message.op_name == "write" and message.name in previous
        if is_repeat:
            scope[message.name] = lookup_in(scope)(message.kwargs["alias"].text.decode()).latest
        elif message.name not in given:
            scope[message.name] = _read_node(message, scope)
            previous = {child.name for child in message.children} if message.children else None


def _read_node(message: pb.Node, scope: Scope) -> Node:
    lookup = lookup_in(scope)
    module, kind = class_of(message)
    name, args = message.name, [value_of(argument, lookup) for argument in message.args]
    settings = settings_of(message, lookup)
    match module, kind:
        case "nodes", _ if kind in VARIABLES:
            shape = [
                size.number if size.WhichOneof("kind") != "node" else lookup(size.node)
                for size in message.shape
            ]
            return read_variable(kind, name, None if shape == [1] else shape, settings)
        case "nodes", "write":
            return variables.write(args[0], args[1], getattr(args[2], "variable", args[2]))
        case "index", "index":
            return lang.index(args[0], args[1], settings.get("stride", 1), name)
        case "base", "var_index":
            return lang.var_index(args[0], args[1], name=None if "(" in name else name)
        case ("index", "index_op") | ("base", "slice_op" | "func_op"):
            node = read_operator(operation_of(message), args, name)
            keep_operator(node)  # now, before it can serve as a subscript
            return node
        case "group_nodes", _ if _is_class(functions, kind, lang.GroupNode):
            return getattr(functions, kind)(args[0], args[1], name=name)
        case "nonlinear", _:
            return read_function(kind, args, name, settings)
        case "transformations", _ if _is_class(transformations, kind, lang.Transformation):
            return _call_known(getattr(transformations, kind), args, settings, name)
        case _ if module.startswith("templates") and kind in ops.TEMPLATES:
            return _read_library_template(kind, args, settings, name)
    if not message.children:
        raise FileFormatError(f"its node '{name[:80]}' is of the unknown kind {message.python_class[:80]!r}")
    return _read_body(message, args, settings, scope)


def _is_class(module: Any, name: str, base: type) -> bool:
    found = vars(module).get(name)
    return isinstance(found, type) and issubclass(found, base) and found is not base


def read_variable(kind: str, name: str, shape: Any, settings: dict[str, Any]) -> Node:
    settings = {key: value for key, value in settings.items() if key in ("default", "init_value", "dtype")}
    if kind == "state" and "init_value" in settings:
        shape = None
    return getattr(variables, kind)(name, shape=shape, **settings)


def read_operator(op: str, args: list[Any], name: str) -> Node:
    if op in OPERATORS:
        return operation(op, tuple(args), name=name)
    return read_function(_EXTREMES.get(op, op), args, name, {})


def read_function(op: str, args: list[Any], name: str, settings: dict[str, Any]) -> Node:
    if not _is_class(functions, op, lang.NonLinear):
        raise FileFormatError(f"its node '{name[:80]}' has the unknown operation {op[:40]!r}")
    if op == "clip":
        limits = [settings.get(key) for key in ("minval", "maxval")] if len(args) == 1 else args[:2]
        return functions.clip(limits[0], limits[1], args[-1], name=name)
    if op == "cast":
        return functions.cast(settings.get("np_dtype", settings.get("dtype", args[0])), args[-1], name=name)
    return getattr(functions, op)(*args, name=name)


def _call_known(kind: type[Node], args: list[Any], settings: dict[str, Any], name: str) -> Node:
    parameters = list(inspect.signature(kind).parameters)
    return kind(
        *args, name=name, **{key: value for key, value in settings.items() if key in parameters[len(args) :]}
    )


def _read_library_template(kind: str, args: list[Any], settings: dict[str, Any], name: str) -> Node:
    if kind in ("max_pool", "avg_pool") and len(args) == 4:  # the older form: data, out, kh, kw
        args, settings = args[:2], settings | {"kernel_size": tuple(args[2:])}
    if kind == "gemm" and "beta" in settings and not settings["beta"]:
        settings["beta"] = 1.0  # PolyMath adds its third operand whatever beta is
    return ops.TEMPLATES[kind](*args, name=name, **settings)


def _read_body(message: pb.Node, args: list[Any], settings: dict[str, Any], scope: Scope) -> Node:
    """A nested graph, or a template whose class we don't have: the file holds what it did."""
    inner = {child.name for child in message.children if child.id and child.parent_id == message.id}
    given = frozenset(
        child.name for child in message.children if child.name in scope and child.name not in inner
    )
    if class_of(message) == ("base", "Node"):
        with Node(name=message.name, op_name=message.op_name) as graph:
            _read_children(message, scope, given)
        return graph

    class Stored(Template):
        def define_graph(self, *operands: Any, **attributes: Any) -> None:
            _read_children(message, scope.new_child(), given)

    template = Stored(*args, name=message.name, **settings)
    template.__class__ = Template  # type: ignore[assignment]  # so that it pickles, and holds no message
    template.op_name = message.op_name
    return template


def _is_array(message: pb.Node) -> bool:
    """Whether a node's children are its elements, and not a template's body."""
    module, kind = class_of(message)
    return module in ("nodes", "group_nodes", "nonlinear") or kind in ("var_index", "slice_op", "func_op")


def is_scalar_level(root: pb.Node) -> bool:
    for message in root.children:
        parts = split_name(message.name)
        is_element = parts is not None and array_of(parts[0]) is not None
        if is_element or (message.children and _is_array(message)):
            return True
        if any(type_of(argument) == ARRAYS for argument in message.args):
            raise FileFormatError("it was normalized without scalar children, so its subscripts are lost")
    return False


def _scalar_nodes(
    parent: pb.Node, prefix: str, shapes: dict[str, tuple[int, ...]]
) -> Iterator[tuple[str, pb.Node]]:
    """Each scalar node with its lowered name. `shapes` gains that of each array on the way."""
    for message in parent.children:
        is_guest = message.id and message.parent_id != parent.id
        if class_of(message)[1] == "var_index" or (is_guest and (prefix or message.op_name != "write")):
            continue
        # A template's last writes go by the name that they have outside it.
        path = (
            message.name
            if message.op_name == "write" and not _is_array(parent) and _is_result(parent, message)
            else prefix + message.name
        )
        if not message.children:
            yield path, message
            continue
        if _is_array(message):
            shapes[path] = tuple(size.number for size in message.shape)
        yield from _scalar_nodes(message, path + "/", shapes)


def _is_result(template: pb.Node, message: pb.Node) -> bool:
    return message.kwargs["alias"].text in {argument.text for argument in template.args}


def read_scalars(root: pb.Node) -> LoweredGraph:
    shapes: dict[str, tuple[int, ...]] = {}
    nodes: dict[str, Node] = {}
    latest: dict[str, Node] = {}  # by the name that the file uses: a short one, if it is normalized
    with unlisted():
        for path, message in _scalar_nodes(root, "", shapes):
            if path not in nodes:  # graphs from generate_tabla repeat a node in place of each write
                nodes[path] = _read_scalar(path, message, lookup_in(latest))
            latest[message.name] = nodes[path]
    packing = Packing(nodes.values())
    table = packing.table(shapes, _arrays(packing, shapes))
    graph = LoweredGraph(table, root.name, root.op_name, {"outputs": _results(packing, table)})
    graph.annotations = packing.annotations
    return graph


def _results(packing: Packing, table: Scalars) -> list[str]:
    """The outputs that nothing reads; or else the written states; or else any array that nothing reads."""
    is_read = np.zeros(len(table) + 1, bool)  # the spare row stands for constants
    for node in packing.rows:
        operands = nodes_in(node.args[:1] if isinstance(node, write) else node.args)
        is_read[[packing.rows[operand] for operand in operands]] = True
    written = {name: variable.kind for name, variable in table.variables.items() if variable.is_written}
    unread = [
        name
        for name, array in table.arrays.items()
        if (name in written or name not in table.variables)
        and not is_read[np.maximum(array.references, -1)].any()
    ]
    outputs = [name for name in unread if written.get(name) == "output"]
    return outputs or [name for name, kind in written.items() if kind == "state"] or unread


def _read_scalar(path: str, message: pb.Node, lookup: Lookup) -> Node:
    module, kind = class_of(message)
    settings = settings_of(message, lookup)
    if module == "nodes" and kind in VARIABLES:
        if math.prod(size.number for size in message.shape) != 1:
            raise FileFormatError(f"it mixes scalars with the whole array '{path[:80]}'")
        node = read_variable(kind, path, None, settings)
    elif (module, kind) == ("nodes", "write"):
        source, previous = value_of(message.args[0], lookup), value_of(message.args[2], lookup)
        node = write_node(path, source, previous, None)
    else:
        args = [value_of(argument, lookup) for argument in message.args]
        is_function = module == "nonlinear"
        node = (
            read_function(kind, args, path, settings)
            if is_function
            else read_operator(operation_of(message), args, path)
        )
    node.kwargs |= {key: value for key, value in settings.items() if key not in OWN_KWARGS}
    return node


def _arrays(packing: Packing, shapes: dict[str, tuple[int, ...]]) -> dict[str, Elements]:
    """The arrays that operations make, found from the names of their elements."""
    groups: dict[str, list[tuple[tuple[int, ...], Node]]] = {}
    arrays = {}
    for node, row in packing.rows.items():
        parts = split_name(node.name)
        if isinstance(node, placeholder | write):
            continue
        if parts is not None and (path := array_of(parts[0])) is not None:
            groups.setdefault(path, []).append((parts[1], node))
        elif parts is None:
            arrays[node.name] = Elements((), range(row, row + 1))
    for path, elements in groups.items():
        members = [node for _, node in elements]
        shape = tuple(1 + max(axis) for axis in zip(*(coordinates for coordinates, _ in elements)))
        is_reduction = math.prod(shape) != len(members)
        if is_reduction:  # its answers are the nodes that no other node of it reads
            inner = {operand for node in members for operand in nodes_in(node.args)}
            members = [node for node in members if node not in inner]
            shape = shapes[path] if math.prod(shapes.get(path, (0,))) == len(members) else (len(members),)
        else:
            members = [node for _, node in sorted(elements, key=lambda element: element[0])]
        arrays[path] = Elements(
            shape, compact(np.array([packing.rows[member] for member in members])), not is_reduction
        )
    return arrays


def load(path: PathLike) -> Node:
    root = parse(path)
    try:
        with detached():
            return read_scalars(root) if is_scalar_level(root) else read_indexed(root)
    except PmlangError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        # Nodes are rebuilt by the language's own constructors, from whatever operands the file has.
        raise FileFormatError(f"it has a malformed node ({type(error).__name__}: {error})") from None
