"""Kernels for one block of rows, which serve every capacity."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pmlang.api.specialisation import Loaded
from pmlang.backends.planning.cache import digest
from pmlang.backends.planning.device import Device, Feed
from pmlang.backends.planning.dynamic_rows import BLOCK, BlockDevice, BlockPlan, count_feeds, primes
from pmlang.errors import LimitError, UnsupportedError
from pmlang.ir import Program
from pmlang.lang.feeds import ArraySpec
from pmlang.lang.node import Node, nodes_in

# Gives the graph's Program for some feeds.
Bind = Callable[[Mapping[Node, Any]], Program]


class BlockCompiler:
    """Marks each group of row counts with a prime, and keeps the plans that it has made."""

    def __init__(self, groups: Sequence[Sequence[Node]], grains: Sequence[int]) -> None:
        self._groups, self._grains = groups, grains
        both = primes(2 * len(groups))
        self._primes, self._twin_primes = both[: len(groups)], both[len(groups) :]
        self._plans: dict[Hashable, BlockPlan | None] = {}

    def _by_prime(self, rows: Sequence[int]) -> dict[int, int]:
        """The rows of each group that is taken in blocks."""
        groups = zip(self._primes, rows, self._grains)
        return {prime: count for prime, count, grain in groups if count and grain == BLOCK}

    def count_feeds(self, counts: Sequence[int]) -> Mapping[str, Feed]:
        return count_feeds(self._by_prime(counts))

    def load(
        self,
        program: Program,
        feeds: Mapping[Node, Any],
        room: Sequence[int],
        bind: Bind,
        devices: Sequence[Device],
    ) -> Loaded | None:
        """A runner in blocks for the program that `feeds` gave, on the first device that can make one."""
        blocks = {prime: rows // BLOCK for prime, rows in self._by_prime(room).items()}

        def marked(marks: Sequence[int]) -> Program:
            made = bind(self._marked_feeds(feeds, blocks, marks))
            roles = {tensor.name: role for tensor, role in program.inputs.items()}
            return replace(made, inputs={tensor: roles[tensor.name] for tensor in made.inputs})

        for device in devices if blocks else ():
            with suppress(UnsupportedError, LimitError):
                if plan := self._plan(marked, list(blocks), device):
                    return Loaded(digest(program) + " in blocks", device, plan.runner(blocks))
        return None

    def _plan(
        self, marked: Callable[[Sequence[int]], Program], used: list[int], device: Device
    ) -> BlockPlan | None:
        if not isinstance(device, BlockDevice):
            return None
        program = marked(self._primes)
        if (key := (digest(program), device.name)) not in self._plans:
            self._plans[key] = None  # if it is refused
            self._plans[key] = BlockPlan(program, marked(self._twin_primes), used, device)
        return self._plans[key]

    def _marked_feeds(
        self, feeds: Mapping[Node, Any], used: Collection[int], marks: Sequence[int]
    ) -> dict[Node, Any]:
        """Stand-ins for the feeds, in which each group whose prime is used has as many blocks as its mark."""
        groups = zip(self._primes, marks, self._groups)
        sizes = {size: mark * BLOCK for prime, mark, group in groups if prime in used for size in group}
        marked = {node: sizes.get(node, value) for node, value in feeds.items()}
        for node, value in feeds.items():
            if sizes.keys() & nodes_in(node.dims):
                marked[node] = ArraySpec(tuple(map(sizes.get, node.dims, value.shape)), value.dtype)
        return marked
