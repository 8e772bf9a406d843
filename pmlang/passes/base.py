"""Passes over graphs: the base class that users extend, and the passes that count nodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from typing import Any

from pmlang.errors import DTypeError, GraphError
from pmlang.lang.node import Node, require_graph
from pmlang.lang.scope import inspecting, user_source
from pmlang.lang.structure import copy_graph, uncollected
from pmlang.passes.lowering import LoweredGraph
from pmlang.passes.lowering.lower import attach_elements
from pmlang.passes.rebuilding import TemplateEdits
from pmlang.progress import counting, working

Hook = Callable[[Node, Any], Any]

_HOOKS = ("initialize_pass", "apply_pass", "finalize_pass", "package_pass")

pass_registry: dict[str, Any] = {}


class Pass:
    """Calling a pass copies a graph, runs the four hooks on the copy, and returns it.

    On a lowered graph the hooks see ordinary nodes, which are packed into a table again afterwards.
    If they edit the scalar children of a normalized graph, the result is that edited, lowered graph.
    """

    ctx: Any = None
    debug = False

    def __init__(self, ctx: Any = None, debug: bool = False) -> None:
        refuse_graph(ctx, f"{type(self).__name__}()")
        self.ctx = {} if ctx is None else ctx
        self.debug = debug

    def initialize_pass(self, node: Node, ctx: Any) -> Node | None:
        """Runs once, on the root, and returns the graph to work on."""
        return node

    def apply_pass(self, node: Node, ctx: Any) -> Any:
        """Runs on the root, then on its children in order, depth first."""

    def finalize_pass(self, node: Node, ctx: Any) -> Any:
        """Runs on every node, in a second walk."""

    def package_pass(self, node: Node, ctx: Any) -> Any:
        """Runs once, on the root, and returns the pass's result."""
        return node

    @uncollected()
    def __call__(self, graph: Node, ctx: Any = None) -> Any:
        require_graph(graph, type(self).__name__)
        self._require_a_hook()
        if ctx is not None or self.ctx is None:
            self.ctx = {} if ctx is None else ctx
        with nullcontext() if self.debug else working(type(self).__name__), inspecting():
            return self._run_hooks(graph)

    def _run_hooks(self, graph: Node) -> Any:
        walks = [name for name in ("apply_pass", "finalize_pass") if self._overrides(name)]
        copy = copy_graph(graph)
        elements = attach_elements(copy)
        if elements is not None and walks:
            elements.prepare()  # before any hook changes the arrays that they come from
        may_edit = (walks or self._overrides("initialize_pass")) and not isinstance(copy, LoweredGraph)
        edits = TemplateEdits(copy) if may_edit else None
        first, copy = copy, self.initialize_pass(copy, self.ctx) or copy
        for hook in walks:
            self._walk(copy, hook)
        if edits is not None and copy is first:
            edits.apply(copy)
        if elements is not None:
            copy = elements.edited() or copy
            attach_elements(copy)
        result = self.package_pass(copy, self.ctx)
        if isinstance(copy, LoweredGraph):
            copy.pack()
        return copy if result is None else result

    def _require_a_hook(self) -> None:
        """A class that has methods of its own and no hook has most likely misnamed one."""
        own = [name for name, member in vars(type(self)).items() if callable(member) and name[0] != "_"]
        if own and type(self) is not Pass and not any(map(self._overrides, (*_HOOKS, "__call__"))):
            message = f"{type(self).__name__} defines '{own[0]}', and none of the hooks: {', '.join(_HOOKS)}"
            raise GraphError(message, user_source())

    def _overrides(self, hook: str) -> bool:
        return hook in vars(self) or getattr(type(self), hook) is not getattr(Pass, hook)

    def _walk(self, graph: Node, hook: str) -> None:
        visit = getattr(self, hook)
        if not self.debug:
            for node in walk(graph):
                visit(node, self.ctx)
            return
        total = sum(1 for _ in walk(graph))
        with counting(f"{type(self).__name__}.{hook}") as report:
            for done, node in enumerate(walk(graph), 1):
                visit(node, self.ctx)
                report(done, max(done, total))


def refuse_graph(settings: object, example: str) -> None:
    if isinstance(settings, Node):
        raise DTypeError(f"make the pass first, then call it: {example}(graph)", user_source())


def walk(root: Node) -> Iterator[Node]:
    """The root, then its children depth first. Each comes once, unless it is removed before its turn."""
    for _, node in walk_with_parents(root):
        yield node


def walk_with_parents(root: Node) -> Iterator[tuple[Node | None, Node]]:
    yield None, root
    seen = {root}
    stack = [(root, iter(list(root.nodes.values())))]
    while stack:
        parent, children = stack[-1]
        for node in children:
            if node not in seen and parent.nodes.name_of(node) is not None:
                seen.add(node)
                yield parent, node
                if node._children:
                    stack.append((node, iter(list(node.nodes.values()))))
                    break
        else:
            stack.pop()


def register_pass(
    target: Any = None,
    /,
    analysis: bool = False,
    name: str | None = None,
    init_pass: Hook | None = None,
    fin_pass: Hook | None = None,
) -> Any:
    """Record a Pass class and return it, or turn a function `(node, ctx)` into a ready pass."""

    def register(target: Any) -> Any:
        registered = target
        if not isinstance(target, type):
            hooks = {"apply_pass": target, "initialize_pass": init_pass, "finalize_pass": fin_pass}
            methods = {key: staticmethod(hook) for key, hook in hooks.items() if hook is not None}
            registered = type(name or target.__name__, (Pass,), {**methods, "__doc__": target.__doc__})()
        pass_registry[name or target.__name__] = registered
        return registered

    return register(target) if callable(target) else register


@register_pass
class CountNodes(Pass):
    """`ctx["count"]` is all nodes, `ctx["global"]` the roots, and `ctx[name]` the children of each parent."""

    def __init__(self, debug: bool = False) -> None:
        super().__init__(defaultdict(int), debug)

    def package_pass(self, node: Node, ctx: Any) -> Node:
        if isinstance(node, LoweredGraph):
            counts = Counter({"global": 1, node.name: len(node.nodes)})
        else:
            counts = Counter(
                "global" if parent is None else parent.name for parent, _ in walk_with_parents(node)
            )
        ctx.clear()
        ctx.update(counts, count=counts.total())
        return node


@register_pass
class CountOpTypes(Pass):
    """`op_types` maps each `op_name` to its number of nodes, leaving out those in `skip`."""

    def __init__(self, skip: Collection[str] | None = None, debug: bool = False) -> None:
        super().__init__(debug=debug)
        self.skip = {skip} if isinstance(skip, str) else set(skip or ())
        self.op_types: dict[str, int] = defaultdict(int)

    def package_pass(self, node: Node, ctx: Any) -> Node:
        if isinstance(node, LoweredGraph):
            counts = Counter([node.op_name]) + node.op_counts()
        else:
            counts = Counter(member.op_name for member in walk(node))
        self.op_types = defaultdict(int, {op: count for op, count in counts.items() if op not in self.skip})
        return node
