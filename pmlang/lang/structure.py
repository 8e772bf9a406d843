"""A graph as a flat list of records. Copying, pickling, hashing and storing all go through it."""

from __future__ import annotations

import gc
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pmlang.lang.node import PLAIN_TYPES, Children, Node, map_nodes, nodes_in

AnyNode = TypeVar("AnyNode", bound=Node)

# A node's place in its graph, which its own hash leaves out.
_SURROUNDINGS = ("graph", "writes")
# What matters only while the user's Python runs.
_TRANSIENT = ("_is_augmented", "_compares_itself", "_rounded", "_ended")


@dataclass(slots=True, unsafe_hash=True)
class Ref:
    """Stands for the node with this position among the records."""

    number: int


class Record(NamedTuple):
    """A node's class and attributes. `_children` is a list of (name, Ref)."""

    kind: type[Node]
    fields: dict[str, Any]


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the cycle collector, which would rescan a large graph many times while it grows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@uncollected()
def flatten(root: Node, detach: bool = False, alone: bool = False) -> list[Record]:
    """Every node that `root` reaches, starting with itself.

    With `detach`, the graphs around `root` are left out. With `alone`, so are all parents and later writes.
    """
    numbers = itertools.count()
    described = _described(root, lambda _: Ref(next(numbers)), detach, alone)
    return [Record(type(node), fields) for node, _, fields in described]


def _described(
    root: Node, stand_in: Callable[[Node], Any], detach: bool, alone: bool = False
) -> Iterator[tuple[Node, Any, dict[str, Any]]]:
    """Each node, what stands for it, and its attributes with stand-ins in the place of nodes."""
    found = [root]
    stand_ins = {id(node): None for node in (_ancestors(root) if detach else ())} | {id(root): stand_in(root)}
    left_out = {*_TRANSIENT, *(_SURROUNDINGS if alone else ()), "_children"}

    def refer(node: Node) -> Any:
        if (key := id(node)) not in stand_ins:  # which is several times quicker than a node's own hash
            stand_ins[key] = stand_in(node)
            found.append(node)
        return stand_ins[key]

    for node in found:
        state: Any = node.__getstate__()
        fields, children = {}, state.get("_children")
        if isinstance(children, Children) and not children.is_view and children:
            fields["_children"] = list(zip(children, map(refer, children.values())))
        for key in sorted(state.keys() - left_out):
            value = state[key]
            fields[key] = value if type(value) in PLAIN_TYPES else map_nodes(refer, value)
        yield node, stand_ins[id(node)], fields


def reachable(root: Node) -> list[Node]:
    """The nodes in a graph, and the unlisted ones that they refer to."""
    found, seen = [root], {id(root)}
    for node in found:
        children = node._children
        needs = [] if children is None or children.is_view else children.values()
        needs += nodes_in((node.args, node.kwargs, node._shape, node.dependencies))
        for needed in needs:
            if id(needed) not in seen:
                seen.add(id(needed))
                found.append(needed)
    return found


def _ancestors(node: Node) -> Iterator[Node]:
    while node.graph is not None:
        node = node.graph
        yield node


@uncollected()
def rebuild_first(records: Sequence[Record]) -> Node:
    nodes = [kind.__new__(kind) for kind, _ in records]
    for node, (_, fields) in zip(nodes, records):
        _fill(node, map_nodes(lambda ref: nodes[ref.number], fields, Ref))
    return nodes[0]


@uncollected()
def copy_graph(graph: AnyNode) -> AnyNode:
    """A copy that shares only array data with the original."""
    described = _described(graph, lambda node: type(node).__new__(type(node)), detach=True)
    copies: list[Any] = [_fill(copy, fields) for _, copy, fields in described]
    return copies[0]


def _fill(node: Node, fields: dict[str, Any]) -> Node:
    children = fields.pop("_children", None)
    node.__dict__ = fields
    if children:
        node._children = Children(node, children)
    return node


def fingerprint(root: Node) -> str:
    digest = hashlib.sha256()
    for _, fields in flatten(root, alone=True):
        described = [
            fields.get(key) for key in ("_name", "op_name", "_shape", "args", "dependencies", "_table")
        ]
        described += [dict(sorted(fields["kwargs"].items())), fields.get("_children"), fields.get("function")]
        digest.update(canonical_text(described).encode(errors="surrogatepass"))
    return digest.hexdigest()


def canonical_text(value: Any) -> str:
    """Text that is the same for equal values in every process."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(canonical_text, value))}]"
    if isinstance(value, dict):
        return "{" + canonical_text(list(value.items())) + "}"
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        contents = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).hexdigest()
        return f"{value.dtype}{value.shape}{contents}"
    if isinstance(value, type) and issubclass(value, np.generic):
        return repr(np.dtype(value))
    if callable(value) or type(value).__repr__ is object.__repr__:
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{getattr(named, '__module__', '')}.{named.__qualname__}"
    return repr(value)
