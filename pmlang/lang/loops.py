"""Loops, whose trips run in order.

A loop's body is listed in the graph around it. What belongs to the body is what depends on the counter, or on
a `trip_start`: the version of a carried variable that each trip begins with. Its version after the loop is
an `after_loop`, which reads the `loop_end` that gathers the body's writes and exits.
"""

from __future__ import annotations

import dis
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType, UnionType
from typing import Any, NoReturn, Self

from pmlang.errors import GraphError, LimitError, Source
from pmlang.lang.expressions import as_range, domain_of, var_index
from pmlang.lang.node import Node, Size, bottom_up, map_nodes, nodes_in
from pmlang.lang.scope import SCOPE, unlisted, user_source
from pmlang.lang.template import Template
from pmlang.lang.variables import Writable, temp, write

MAX_LOOP_NESTING = 20


@dataclass
class OpenLoop:
    """A body that is being built."""

    place: Node  # the loop, or its latest `break_if`
    made: dict[Node, None] = field(default_factory=dict)  # in order, with the nodes of the loops inside it
    names: dict[str, Any] = field(default_factory=dict)  # Python's variables as it began
    first_instruction: int = 0


class loop(Node):
    """`with loop(lbound, ubound) as t:` runs its block for t = lbound, lbound + stride, ... up to ubound.

    Each trip sees what the one before wrote. A temp that is declared in the block starts each trip as zero.
    """

    _follows_loops = True

    def __init__(self, lbound: Size, ubound: Size = None, stride: Size = 1, name: str | None = None) -> None:
        if ubound is None:
            raise GraphError("a loop takes its first and last values, as in pm.loop(0, n - 1)", user_source())
        lbound, ubound, stride = as_range("a loop", lbound, ubound, stride)
        if used := domain_of([lbound, ubound]):
            message = f"a loop's bounds are scalars, so they can't depend on the index '{used[0].name}'"
            raise GraphError(message, user_source())
        if isinstance(stride, int) and stride == 0:
            raise GraphError("a loop can't have a stride of 0", user_source())
        super().__init__(lbound, ubound, name=name, op_name="loop", stride=stride)
        self._shape = ()

    @property
    def stride(self) -> Size:
        return self.kwargs["stride"]

    def __enter__(self) -> Self:
        is_open = any(loop_of(body.place) is self for body in SCOPE.loops)
        if is_open or self._ended or place_of(self) is not (SCOPE.loops[-1].place if SCOPE.loops else None):
            raise GraphError("a loop is entered once, where it is made: `with pm.loop(...)`", user_source())
        if len(SCOPE.loops) >= MAX_LOOP_NESTING:
            raise LimitError(f"loops nest more than {MAX_LOOP_NESTING} deep", user_source())
        frame = sys._getframe(1)
        SCOPE.loops.append(OpenLoop(self, names=dict(frame.f_locals), first_instruction=frame.f_lasti))
        return self

    def __iter__(self) -> NoReturn:
        raise GraphError("a loop is a block: write `with pm.loop(0, n - 1) as i:`, not `for`", user_source())

    def __exit__(self, *exception: object) -> None:
        body = SCOPE.loops.pop()
        written = dict.fromkeys(node.variable for node in body.made if isinstance(node, write))
        counts = {variable: _count_before(variable, body) for variable in written}
        if exception[0] is not None:
            for variable, count in counts.items():
                del variable.writes[count:]
            return
        for name in _seemingly_carried(body, sys._getframe(1)):
            if not any(variable is body.names[name] for variable in written):
                warnings.warn(
                    f"`{name} = ...` in this loop only binds a Python name, so every trip starts from what"
                    f" it was before the loop; to carry it, make it a pm.temp and use {name}.write(...)",
                    stacklevel=2,
                )
        if SCOPE.loops:
            SCOPE.loops[-1].made |= body.made
        carried = [
            variable
            for variable, count in counts.items()
            if count < len(variable.writes) and not (isinstance(variable, temp) and variable in body.made)
        ]
        starts = [trip_start(self, variable, counts[variable]) for variable in carried]
        _read_from(starts, body)
        writes = {version for variable in carried for version in variable.writes[counts[variable] + 1 :]}
        steps = [node for node in body.made if node in writes or isinstance(node, break_if)]
        steps = _with_early_reads([node for node in steps if _is_directly_in(node, self)], body)
        end = loop_end(self, starts, [variable.latest for variable in carried], steps)
        for position, variable in enumerate(carried):
            after_loop(end, variable, position)
        variation = Variation()
        for node in (self, *starts, *body.made):
            if node._ended is None and self in variation.of(node):
                node._ended = self


def _seemingly_carried(body: OpenLoop, frame: FrameType) -> list[str]:
    """The Python variables that a body reads and then binds to another node, as in `s = s + x[i]`."""
    now = frame.f_locals
    rebound = [
        name for name, old in body.names.items() if isinstance(new := now.get(name), Node) and new is not old
    ]
    first_uses: dict[str, str] = {}
    for instruction in dis.get_instructions(frame.f_code) if rebound else ():
        if body.first_instruction < instruction.offset < frame.f_lasti:
            names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            for use, name in zip(re.findall("(LOAD|STORE)_(?:FAST|NAME|DEREF)", instruction.opname), names):
                first_uses.setdefault(name, use)
    return [name for name in rebound if first_uses.get(name) == "LOAD"]


def _count_before(variable: Writable, body: OpenLoop) -> int:
    """How many of a variable's writes were made before a loop."""
    count = len(variable.writes)
    while count and variable.writes[count - 1] in body.made:
        count -= 1
    return count


def _read_from(starts: Sequence[trip_start], body: OpenLoop) -> None:
    """Until a loop ends it isn't known what it carries, so its body has read the versions from before it."""
    instead = {start.args[2]: start for start in starts}
    for node in body.made:
        if node._reads_operands or isinstance(node, trip_start):
            node.args, node.kwargs = map_nodes(lambda read: instead.get(read, read), (node.args, node.kwargs))


def _with_early_reads(steps: Sequence[Node], body: OpenLoop) -> list[Node]:
    """Add what reads a version that is overwritten before the value is used, as in a swap.

    It is then computed where it was written, so that the write can be made in place.
    """
    chosen, seen, replaced = set(steps), set(steps), set[Node]()

    def visit(root: Node, seen: set[Node], opaque: type | UnionType) -> None:
        pending = [root]
        while pending:
            operands = nodes_in((node := pending.pop()).args)
            if (
                node not in chosen
                and not isinstance(node, write | loop_end)
                and not replaced.isdisjoint(operands)
            ):
                chosen.add(node)
                node.kwargs |= {"held": True} if isinstance(node, var_index) else {}
            fresh = [operand for operand in operands if operand in body.made and operand not in seen]
            seen.update(fresh)
            pending += [operand for operand in fresh if not isinstance(operand, opaque)]

    for step in steps:
        if not isinstance(step, after_loop):
            visit(step, seen, loop_end | Template)
            replaced.update(step.args[2:3] if isinstance(step, write) else ())
        elif step.kwargs["position"] == 0:  # an inner loop overwrites what it carries as it goes
            replaced.update(start.args[2] for start in step.args[0].args[1])
            visit(step.args[0], {*steps}, Template)
    return [node for node in body.made if node in chosen]


def _is_directly_in(step: Node, owner: loop) -> bool:
    if isinstance(step, trip_start):
        return False
    place = place_of(step.args[0].args[0] if isinstance(step, after_loop) else step)
    return place is not None and loop_of(place) is owner


class break_if(Node):
    """Ends the innermost loop here if a scalar condition holds, keeping the writes made so far."""

    _follows_loops = True

    def __init__(self, condition: Any) -> None:
        if not SCOPE.loops:
            raise GraphError("pm.break_if must be inside a `with pm.loop(...)`", user_source())
        if used := domain_of([condition]):
            message = f"pm.break_if needs one value, and its condition has the index '{used[0].name}'"
            raise GraphError(f"{message}; reduce it, as in pm.max([i], condition)", user_source())
        super().__init__(condition, op_name="break_if")
        self._shape = ()
        SCOPE.loops[-1].place = self


class _Seam(write):
    """A version of a variable at the start of a trip or after a loop. Its args are as a whole write's."""

    _follows_loops = _reads_operands = False

    def __init__(self, source: Node, variable: Writable, count: int, **kwargs: Any) -> None:
        self.variable = variable
        previous = variable.writes[count - 1] if count else variable
        Node.__init__(self, source, [], previous, op_name="write", alias=variable.name, **kwargs)
        self.source = source.source
        variable.writes.insert(count, self)
        variable.kwargs["write_count"] = len(variable.writes)


class trip_start(_Seam):
    """A carried variable as a trip begins. Its source is the loop."""

    def _default_name(self) -> str:
        return f"{self.variable.name}_in_{self.args[0].name}"


class after_loop(_Seam):
    """A carried variable when its loop has ended. Its source is the `loop_end`."""

    def __init__(self, end: loop_end, variable: Writable, position: int) -> None:
        super().__init__(end, variable, len(variable.writes), position=position)


class loop_end(Node):
    """Its args are the loop, each carried variable's first and last version, and the body's steps."""

    _reads_operands = False

    def __init__(
        self, head: loop, starts: Sequence[trip_start], lasts: Sequence[Node], steps: Sequence[Node]
    ) -> None:
        with unlisted():
            super().__init__(head, list(starts), list(lasts), list(steps), op_name="loop_end")
        self._name, self.source = f"end_{head.name}", head.source
        if self.graph is not None and SCOPE.listing:
            self.graph.nodes.add(self)


def place_of(node: Node) -> Node | None:
    """The innermost loop around a read, a write, a loop or an exit, or that loop's last exit before it."""
    for place in node.dependencies:
        if isinstance(place, (loop, break_if)):
            return place
    return None


def loop_of(place: Node) -> Node:
    while isinstance(place, break_if) and (earlier := place_of(place)) is not None:
        place = earlier
    return place


class Variation:
    """Knows the loops from whose trips a node takes its value."""

    def __init__(self) -> None:
        self._loops: dict[Node, frozenset[Node]] = {}

    def of(self, root: Any) -> frozenset[Node]:
        if not isinstance(root, Node):
            return frozenset()
        if (found := self._loops.get(root)) is None:
            for node in bottom_up([root], _operands, self._loops.__contains__):
                found = frozenset([node] if isinstance(node, loop) else [])
                found = found.union(*map(self._loops.__getitem__, _operands(node)))
                self._loops[node] = found - {node.args[0]} if isinstance(node, loop_end) else found
            return self._loops[root]
        return found


def _operands(node: Node) -> list[Node]:
    if isinstance(node, Template):
        return list(node.results)
    if isinstance(node, _Seam | loop_end):  # a loop depends on its place, so these lead to the outer loops
        return [node.args[0]]
    return nodes_in([node.args, node.kwargs, node.dependencies])


def escape_error(what: str, loop_source: Source | None, at: Source | None) -> GraphError:
    place = f"the loop at line {loop_source.line}" if loop_source else "a loop"
    return GraphError(
        f"{what} changes with each trip of {place}, so it has no value outside the loop, or for a size or"
        " Python code; write it to a state, an output or a temp that is declared before the loop",
        at,
    )
