"""Boxes and arrows, and summarising them until they are few enough to draw."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pmlang.api.pictures.wording import counted, shortened
from pmlang.lang.node import Node

MAX_BOXES = 300
# Graphviz takes time by the levels that arrows cross, so a few long ones cost as much as many short ones.
_MAX_CROSSED_LEVELS = 4000
_MAX_PARTS = 48
VARIABLE_KINDS = ("input", "state", "parameter", "output")


@dataclass
class Box:
    kind: str  # one of VARIABLE_KINDS, "operation", "layer" or "summary"
    title: str
    details: Sequence[str] = ()
    reads: Iterable[int] = ()  # positions of boxes
    group: str = ""  # boxes of one group are the first to be merged
    counts: Counter[str] = field(default_factory=Counter)  # of what it stands for
    name: str = ""  # for a summary, if not the title


@dataclass
class Diagram:
    """Its boxes mostly come after those that they read."""

    title: str
    boxes: list[Box]
    note: str = ""

    def is_drawable(self) -> bool:
        if len(self.boxes) > MAX_BOXES:
            return False
        levels = [0] * len(self.boxes)
        for at, box in enumerate(self.boxes):
            levels[at] = 1 + max((levels[tensor] for tensor in box.reads), default=0)
        arrows = [(source, at) for at, box in enumerate(self.boxes) for source in box.reads]
        for source, at in sorted(arrows, key=lambda arrow: -levels[arrow[1]]):
            if not self.boxes[source].reads:  # it is drawn just above its first reader
                levels[source] = levels[at] - 1
        return sum(abs(levels[at] - levels[source]) for source, at in arrows) <= _MAX_CROSSED_LEVELS


def format_shape(dims: Sequence[Any]) -> str:
    sizes = [shortened(size.name, 20) if isinstance(size, Node) else str(size) for size in dims]
    return f"[{', '.join(sizes)}]" if sizes else ""


def variable_kind(kind: str) -> str:
    return kind if kind in VARIABLE_KINDS else "state" if kind == "temp" else "input"


def without_unread(boxes: Sequence[Box], optional: set[int]) -> list[Box]:
    """Leave out each optional box that no remaining one reads."""
    needed: set[int] = set()
    for at, box in reversed(list(enumerate(boxes))):
        if at in needed or at not in optional:
            needed |= {at, *box.reads}
    places = {old: new for new, old in enumerate(sorted(needed))}
    return [replace(boxes[at], reads=[places[tensor] for tensor in boxes[at].reads]) for at in places]


def summarised(diagram: Diagram) -> Diagram:
    """As it is if it can be drawn; else with a box for each group; else for each run of neighbours."""
    if diagram.is_drawable():
        return diagram
    boxes, note = diagram.boxes, "Too large to draw in full: each box stands for "
    if any(box.group for box in boxes):
        diagram = replace(diagram, boxes=by_group(boxes), note=note + "a layer or a variable.")
    boxes, parts = diagram.boxes, _MAX_PARTS
    while not diagram.is_drawable():
        computing = [at for at, box in enumerate(boxes) if box.kind not in VARIABLE_KINDS]
        keys: list[Hashable] = [box.kind for box in boxes]
        for position, at in enumerate(computing):
            keys[at] = position * parts // len(computing)
        diagram = replace(diagram, boxes=_merged(boxes, keys), note=note + "a run of steps.")
        parts //= 2
    return diagram


def by_group(boxes: Sequence[Box]) -> list[Box]:
    return _merged(boxes, [box.group or at for at, box in enumerate(boxes)])


def tally(counts: Counter[str], most: int = 4) -> str:
    listed = [f"{count:,} {name}" for name, count in counts.most_common(most)]
    return ", ".join(listed + ["…"] * (len(counts) > most))


def _merged(boxes: Sequence[Box], keys: Sequence[Hashable]) -> list[Box]:
    members: dict[Hashable, list[Box]] = {}
    for box, key in zip(boxes, keys):
        members.setdefault(key, []).append(box)
    places = {key: at for at, key in enumerate(members)}
    merged = []
    for at, group in enumerate(members.values()):
        reads = sorted({places[keys[source]] for box in group for source in box.reads} - {at})
        merged.append(replace(group[0] if len(group) == 1 else _summary(group), reads=reads))
    return merged


def _name(box: Box) -> str:
    return box.group or box.name or box.title


def _summary(boxes: Sequence[Box]) -> Box:
    first, last = boxes[0], boxes[-1]
    counts: Counter[str] = Counter()
    for box in boxes:
        counts.update(box.counts)
    if first.kind in VARIABLE_KINDS and not first.group:
        return Box(first.kind, counted(len(boxes), first.kind), [f"{first.title} … {last.title}"])
    is_one_group = first.group and first.group == last.group
    title = first.group if is_one_group else f"{_name(first)} … {_name(last)}"
    return Box("summary", title, [tally(counts)], group=first.group if is_one_group else "", counts=counts)
