"""An accelerator as a graph of memories and compute units, joined by links."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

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

    @property
    def size(self) -> int:
        """In bits."""
        return self.depth * self.width * self.banks

    @property
    def size_bytes(self) -> int:
        return self.size // 8


@dataclass(frozen=True)
class Compute:
    """A grid of processing elements."""

    name: str
    dimensions: tuple[int, ...]


class Architecture:
    """A named group of parts, which may be groups too.

    `graph` has a node for each Storage and Compute at any depth, under its name and with the attribute
    `part`. Each edge has a `bandwidth`, in bits a cycle, and a `latency`, in cycles.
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
        parts = {part.name: part for part in self.descendants()}
        if name not in parts:
            raise UnknownNameError.among(name, parts, f"the architecture '{self.name}' has no part")
        return parts[name]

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
        return sum(
            part.size_bytes for part in self.descendants() if isinstance(part, Storage) and part.on_chip
        )
