"""The sites of a sparse tensor as a graph holds them: host steps, and the tables that link two sets."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pmlang.errors import ShapeError
from pmlang.lang.host_steps import host_size, host_step
from pmlang.lang.node import Node, Shape, Size
from pmlang.lang.scope import user_source
from pmlang.ops.sparse import steps
from pmlang.ops.sparse.geometry import Geometry, Triple


@dataclass(eq=False)
class Support:
    """A set of sites in some order. What is derived from it is made once, and shared by its users."""

    sites: Node
    rows: Size
    stride: Triple
    extent: tuple[int, ...] | None = None  # the declared (batches, X, Y, Z)
    made_from: tuple[Support, Geometry] | None = None
    is_sorted: bool = True
    _derived: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, sites: Node, *settings: Any) -> Support:
        return cls(sites, host_size(steps.site_count, sites), *settings)

    def derived(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    @cached_property
    def coords(self) -> Node:
        return host_step(steps.site_coordinates, self.sites, shape=(self.rows, 4))

    @cached_property
    def sorted(self) -> tuple[Support, Node]:
        """The same sites in order, and the row here of each."""
        support = Support(host_step(steps.sorted_sites, self.sites), self.rows, self.stride, self.extent)
        return support, host_step(steps.sorted_rows, self.sites, shape=(self.rows,))

    def coarser_stride(self, geometry: Geometry) -> Triple:
        return tuple(own * by for own, by in zip(self.stride, geometry.stride))

    def finer_stride(self, geometry: Geometry) -> Triple:
        if any(own % by for own, by in zip(self.stride, geometry.stride)):
            message = f"a transposed stride of {geometry.stride} doesn't divide the tensor's, {self.stride}"
            raise ShapeError(message, user_source())
        return tuple(own // by for own, by in zip(self.stride, geometry.stride))

    def _resized(self, geometry: Geometry, rule: Callable[..., int]) -> tuple[int, ...] | None:
        if self.extent is None:
            return None
        return self.extent[0], *(max(rule(n, *axis), 0) for n, axis in zip(self.extent[1:], geometry.axes))

    def coarser(self, geometry: Geometry) -> Support:
        def make() -> Support:
            extent = self._resized(geometry, lambda n, k, s, p, d: (n + 2 * p - d * (k - 1) - 1) // s + 1)
            sites = host_step(steps.coarser_sites, self.sites, tuple(geometry), extent and extent[1:])
            return Support.of(sites, self.coarser_stride(geometry), extent, (self, geometry))

        return self if geometry.is_identity else self.derived(("coarser", geometry), make)

    def finer(self, geometry: Geometry) -> Support:
        def make() -> Support:
            extent = self._resized(geometry, lambda n, k, s, p, d: (n - 1) * s + d * (k - 1) - p + 1)
            sites = host_step(steps.finer_sites, self.sites, tuple(geometry))
            return Support.of(sites, self.finer_stride(geometry), extent)

        return self if geometry.is_identity else self.derived(("finer", geometry), make)

    def windows(self, coarse: Support, geometry: Geometry) -> Node:
        """table[c, t]: the row here that tap `t` links with row `c` of `coarse`, or -1."""
        operands, shape = (self.sites, coarse.sites, tuple(geometry)), (coarse.rows, geometry.taps)
        return self.derived(
            ("windows", coarse, geometry), lambda: host_step(steps.window_table, *operands, shape=shape)
        )

    def grouped_windows(self, coarse: Support, geometry: Geometry) -> tuple[Node, ...]:
        """The table of `windows` in an order that suits tiles, and where each row of `coarse` is in it."""

        def make() -> tuple[Node, ...]:
            both = host_step(steps.grouped_windows, self.sites, coarse.sites, tuple(geometry))
            return parts_of(both, (coarse.rows, geometry.taps), (coarse.rows,))

        return self.derived(("grouped", coarse, geometry), make)

    def spread(self, coarse: Support, geometry: Geometry) -> tuple[Node, ...]:
        """rows[f, m] and taps[f, m]: a row of `coarse` and the tap that links it with row `f`, or -1."""

        def make() -> tuple[Node, ...]:
            both = host_step(steps.spread_tables, self.windows(coarse, geometry), self.sites, tuple(geometry))
            return parts_of(both, *[(self.rows, math.prod(geometry.overlap))] * 2)

        return self.derived(("spread", coarse, geometry), make)


def parts_of(tables: Node, *shapes: Shape) -> tuple[Node, ...]:
    """The arrays of a step that yields several."""
    return tuple(host_step(steps.part_of, tables, k, shape=shape) for k, shape in enumerate(shapes))
