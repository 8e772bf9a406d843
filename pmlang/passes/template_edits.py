"""Making a pass's edits to templates take effect. A template's body was made from what it was first given."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.lang.binding import descendants
from pmlang.lang.node import Node, map_nodes, nodes_in
from pmlang.lang.structure import canonical_text
from pmlang.lang.template import Template
from pmlang.passes.rebuilding import is_defined, rebuild
from pmlang.passes.size_binding import bind_sizes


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
