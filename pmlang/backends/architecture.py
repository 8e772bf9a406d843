"""An accelerator as a graph of memories and compute units, joined by links."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import networkx as nx

from pmlang.errors import ConfigError, UnknownNameError


@dataclass(frozen=True)
class Storage:
    """A memory. A row is one element of `width` bits from each bank."""

    name: str
    depth: int
    width: int
    banks: int = 1
    on_chip: bool = True
    _: KW_ONLY
    copies: int = 1  # each is of the full size
    is_double_buffered: bool = False  # whether it keeps half of its rows for the next tile
    area: float | None = None  # of one copy, where the energy table isn't to give it
    component: str = ""  # the name in reports, which like parts share, if it isn't their own

    @property
    def size(self) -> int:
        """In bits."""
        return self.depth * self.width * self.banks

    @property
    def size_bytes(self) -> int:
        return self.size // 8


class Circuit(NamedTuple):
    """Arithmetic that the energy table prices. A fractional count is a share of what several elements use."""

    kind: Literal["multiplier", "adder", "register"]
    bits: float
    times: float = 1


@dataclass(frozen=True)
class Compute:
    """A grid of processing elements. Each has the `circuits`, and an event switches those that it lists."""

    name: str
    dimensions: tuple[int, ...]
    _: KW_ONLY
    circuits: tuple[Circuit, ...] = ()
    events: Mapping[str, tuple[Circuit, ...]] = field(default_factory=dict, hash=False)
    area: float | None = None  # of one element, in place of its circuits'
    component: str = ""


class Architecture:
    """A named group of parts, which may be groups too.

    `graph` has a node for each Storage and Compute at any depth, under its name and with the attribute
    `part`. Each edge has a `bandwidth`, in bits a cycle, and a `latency`, in cycles. Compilers, simulators
    and prices all take their facts from that graph.
    """

    def __init__(self, name: str, *parts: Storage | Compute | Architecture) -> None:
        self.name = name
        self.parts = parts
        self.graph: nx.DiGraph[str] = nx.DiGraph(name=name)
        for part in parts:
            if isinstance(part, Architecture):
                self.graph.update(part.graph.edges(data=True), part.graph.nodes(data=True))
            else:
                self.graph.add_node(part.name, part=part)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}: {', '.join(part.name for part in self.parts)})"

    def connect(self, source: str, target: str, bandwidth: int, latency: int = 0, both: bool = False) -> None:
        self.graph.add_edge(source, target, bandwidth=bandwidth, latency=latency)
        if both:
            self.graph.add_edge(target, source, bandwidth=bandwidth, latency=latency)

    @property
    def graph_parts(self) -> list[Storage | Compute]:
        """Those at any depth, as the graph has them now."""
        return [facts["part"] for facts in self.graph.nodes.values()]

    def descendants(self) -> Iterator[Storage | Compute | Architecture]:
        pending = list(reversed(self.parts))
        while pending:
            yield (part := pending.pop())
            if isinstance(part, Architecture):
                pending += reversed(part.parts)

    def get_subgraph_node(self, name: str) -> Any:
        """The part with this name, at any depth."""
        if name in self.graph:
            return self.graph.nodes[name]["part"]
        groups = {part.name: part for part in self.descendants() if isinstance(part, Architecture)}
        if name not in groups:
            known = [*self.graph, *groups]
            raise UnknownNameError.among(name, known, f"the architecture '{self.name}' has no part")
        return groups[name]

    def link(self, source: str, target: str) -> Mapping[str, Any]:
        if not self.graph.has_edge(source, target):
            raise ConfigError(f"the architecture '{self.name}' has lost its link from {source} to {target}")
        return self.graph.edges[source, target]

    def check_edits(self, built: nx.DiGraph[str]) -> None:
        """`built` is the graph that this one's facts make. An edit that it doesn't repeat would be lost."""
        for ours, theirs in ((self.graph.nodes, built.nodes), (self.graph.edges, built.edges)):
            for key in (*ours, *theirs):
                if key not in ours or key not in theirs or not theirs[key].items() <= ours[key].items():
                    what = f"part {key}" if isinstance(key, str) else "link from {} to {}".format(*key)
                    raise ConfigError(
                        f"the architecture '{self.name}' was edited, and its {what} doesn't agree with the "
                        "rest: change the config or the file that it was made from"
                    )

    def route(self, *stops: str) -> list[str]:
        """The shortest way for data to visit some parts in turn."""
        path = list(stops[:1])
        for stop in stops[1:]:
            try:
                path += nx.shortest_path(self.graph, path[-1], stop)[1:]
            except nx.NetworkXNoPath:
                raise ConfigError(f"'{self.name}' has no path from {path[-1]} to {stop}") from None
        return path

    @property
    def on_chip_bytes(self) -> int:
        memories = (part for part in self.graph_parts if isinstance(part, Storage) and part.on_chip)
        return sum(memory.size * memory.copies for memory in memories) // 8
