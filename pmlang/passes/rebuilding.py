"""Running a graph's templates again, after their variables, settings or arrangement have changed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.lang import Node, Template, loop, placeholder, write
from pmlang.lang.binding import descendants
from pmlang.lang.node import map_nodes, nodes_in
from pmlang.lang.scope import detached
from pmlang.lang.structure import canonical_text
from pmlang.lang.variables import Writable
from pmlang.passes.size_binding import bind_sizes


def layers_of(graph: Node) -> list[Template]:
    return [node for node in graph.nodes.values() if isinstance(node, Template)]


def is_library_layer(node: Node) -> bool:
    return ops.TEMPLATES.get(type(node).__name__) is type(node)


def is_defined(kind: type[Node]) -> bool:
    """Whether it is a template that can run again: one loaded without its class has only its body."""
    return issubclass(kind, Template) and kind.define_graph is not Template.define_graph


def operands_of(layer: Node) -> list[Node]:
    return nodes_in([layer.args, layer.kwargs])


def loose_nodes(graph: Node, is_layer: Callable[[Node], bool]) -> Iterator[Node]:
    """The graph's children other than its variables, its layers and their results."""
    results = {result for layer in layers_of(graph) if is_layer(layer) for result in layer.results}
    return (
        node
        for node in graph.nodes.values()
        if not (isinstance(node, placeholder) or is_layer(node) or node in results)
    )


def variables_under(node: Node) -> Iterator[Node]:
    """What a node and its descendants read, with each write as its variable."""
    for member in (node, *descendants(node)):
        yield from (used.variable if isinstance(used, write) else used for used in operands_of(member))


def refuse_loose_uses(graph: Node, changed: set[Node], is_layer: Callable[[Node], bool], change: str) -> None:
    """A formula outside any layer has the old shape built into its indices."""
    for node in loose_nodes(graph, is_layer):
        for variable in variables_under(node):
            if variable in changed:
                message = f"the {change} of '{variable.name}' can't change, because '{node.name}' uses it"
                raise UnsupportedError(f"{message} and isn't a library layer", node.source)


def add_again(layer: Template, args: Any = None, **settings: Any) -> None:
    """Add a layer like this one to the open graph."""
    made = type(layer)(*(layer.args if args is None else args), name=layer.name, **(layer.kwargs | settings))
    made.op_name, made.source = layer.op_name, layer.source


def rebuild(
    graph: Node,
    remade: Iterable[Template],
    remake: Callable[[Template], object],
    dropped: Iterable[Node] = (),
) -> Node:
    """Put what `remake` adds in the place of each layer in `remade`. Later nodes read the new results."""
    if isinstance(graph, Template):
        raise UnsupportedError(
            f"'{graph.name}' is a template itself; build it inside a pm.Node to change its layers"
        )
    if head := next((node for node in graph.nodes.values() if isinstance(node, loop)), None):
        raise UnsupportedError("the layers of a graph that has a loop can't be changed", head.source)
    children, remade = list(graph.nodes.values()), set(remade)
    gone = {*dropped, *(result for layer in remade for result in layer.results)}
    for node in descendants(graph):
        if isinstance(node, Writable):
            node.writes = []
    graph._children = None
    newer: dict[Node, Node] = {}
    seen: set[Node] = set()
    with detached(), graph:
        for node in (child for child in children if child not in gone):
            if isinstance(node, Template) and node in remade:
                _redirect(operands_of(node), newer, seen)
                remake(node)
                newer |= {result: result.variable.latest for result in node.results}
                continue
            graph.nodes.add(node)
            kept = [member for member in (node, *descendants(node)) if member not in seen]
            _redirect(kept, newer, seen)
            for survivor in kept:
                if isinstance(survivor, write):
                    survivor.variable.writes.append(survivor)
    return graph


def _redirect(nodes: Iterable[Node], newer: dict[Node, Node], seen: set[Node]) -> None:
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            node.args, node.kwargs = map_nodes(
                lambda operand: newer.get(operand, operand), (node.args, node.kwargs)
            )
            pending += [operand for operand in operands_of(node) if not isinstance(operand, write)]


class _Call(NamedTuple):
    """What a template was given. Keywords that its body doesn't take are only notes."""

    op_name: str
    values: str
    nodes: list[Node]


class TemplateEdits:
    """Remembers a graph's templates, to find the ones that have been changed since."""

    def __init__(self, graph: Node) -> None:
        templates = [node for node in (graph, *descendants(graph)) if isinstance(node, Template)]
        self._settings = {template: _settings(template) for template in templates}
        self._before = {template: self._call(template) for template in templates}

    def _call(self, template: Template) -> _Call:
        given = [template.args, [template.kwargs.get(key) for key in self._settings[template]]]
        return _Call(template.op_name, canonical_text(map_nodes(lambda _: Node, given)), nodes_in(given))

    def _kind(self, template: Template) -> type[Template]:
        """A new `op_name` is only a label, unless it is a library template's."""
        is_renamed = template.op_name != self._before[template].op_name
        return ops.TEMPLATES.get(template.op_name, type(template)) if is_renamed else type(template)

    def apply(self, graph: Node) -> None:
        """Run each changed template again."""
        changed = []
        for template, before in self._before.items():
            now, kind = self._call(template), self._kind(template)
            has_new_body = kind is not type(template) or now.values != before.values
            can_run = is_defined(kind) and template.graph is graph and not isinstance(graph, Template)
            if has_new_body and not can_run:
                raise UnsupportedError(
                    f"'{template.name}' was changed, but only a template that has its class and stands"
                    " directly in a pm.Node can run again; change the nodes in its body instead",
                    template.source,
                )
            if can_run and (has_new_body or now.nodes != before.nodes):
                changed.append(template)
        if changed:
            rebuild(graph, changed, self._run_again)
            if "populated" in graph.kwargs:  # it was normalized
                bind_sizes(graph, {})

    def _run_again(self, template: Template) -> None:
        kind = self._kind(template)
        dropped = set(self._settings[template]).difference(_parameters(kind))
        settings = {k: v for k, v in template.kwargs.items() if kind is type(template) or k not in dropped}
        made = kind(*template.args, name=template.name, **settings)
        made.op_name, made.source = template.op_name, template.source


def _parameters(kind: type[Template]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.define_graph).parameters


def _settings(template: Template) -> list[str]:
    parameters = _parameters(type(template))
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return [key for key in template.kwargs if takes_any or key in parameters]
