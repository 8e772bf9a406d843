"""Repeating a loop's kernels from the host, without waiting for its exits or its inner loops' bounds.

The steps of such a loop fall into basic blocks, each of which ends in a branch. The device notes which block
is due, and the kernels of any other do nothing. So whatever sequence of blocks the host submits, the right
ones run: it only guesses the trips, and now and then reads how far the device has come.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pmlang.backends.gpu.codegen.render import Launch
from pmlang.backends.gpu.runtime.native import GATE
from pmlang.backends.planning.steps import Step
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import Array
from pmlang.ir.sizes import current

# A wait costs about as much as 30 idle dispatches, on an H100.
_FIRST_TRIPS, _TRIPS_AHEAD = 4, 16
_SURPLUS = 8  # a long loop is at most one part in so many ahead
_DUE, _RUNS, _WORDS = 0, 1, 4  # a block's words in the table

_BRANCH = """
@group(0) @binding(0) var<storage, read> jumps: u32;
@group(0) @binding(1) var<storage, read_write> blocks: array<vec4u>;
@compute @workgroup_size(1)
fn main() {{
  if (blocks[{block}].x == 0u) {{ return; }}
  blocks[{block}] = vec4u(0u, blocks[{block}].y + 1u, 0u, 0u);
  blocks[select({following}, {target}, (jumps & 255u) != 0u)].x = 1u;
}}
"""


def body_of(steps: Sequence[Step], header: int) -> range:
    """The places of a loop's steps after its first."""
    return range(header + 1, header + steps[header].jump)


def _is_foreseen(steps: Sequence[Step], header: int) -> bool:
    """Whether the host knows all of a loop's trips, and those of the loops inside it."""
    loops = [step for step in steps[header : header + steps[header].jump] if step.jump > 0]
    return all(step.trips is not None and not step.exits for step in loops)


def in_order(steps: Sequence[Step], places: range, trips: Callable[[int], int]) -> Iterator[int]:
    """The places as they are run. `trips` is asked, after a loop's first step, how often to repeat it."""
    place = places.start
    while place < places.stop:
        yield place
        for _ in range(trips(place) if steps[place].jump > 0 else 0):
            yield from in_order(steps, body_of(steps, place), trips)
        place += max(steps[place].jump, 1)


def gated_loops(steps: Sequence[Step]) -> dict[int, GatedLoop]:
    """By the place of its first step, each outermost loop whose course the host can't know as it starts."""
    loops = {}
    for header in in_order(steps, range(len(steps)), lambda _: 0):
        body = body_of(steps, header)
        inner = [place for place in body if steps[place].jump > 0 and not _is_foreseen(steps, place)]
        if inner or steps[header].exits:
            loops[header] = GatedLoop(steps, header, inner)
    return loops


class GatedLoop:
    """Its table has a row for each block, and a last row that is due once the loop has ended."""

    def __init__(self, steps: Sequence[Step], header: int, inner: Sequence[int]) -> None:
        self._steps, self._header, self.body = steps, header, body_of(steps, header)
        self._guesses = dict.fromkeys(inner, 1)  # kept from call to call
        self.branches = sorted([*inner, *(body_of(steps, loop)[-1] for loop in (header, *inner))])
        self.shape = len(self.branches) + 1, _WORDS

    def _block(self, place: int) -> int:
        return int(np.searchsorted(self.branches, place))

    def with_gate(self, place: int, source: str) -> str:
        """A step's shader, which does nothing unless its block is due. The table is its last binding."""
        block, binding = self._block(place), source.count("@group(0)")
        test = f"group: vec3u) {{\n  if (blocks[{block}].x == 0u) {{ return; }}"
        declaration = f"@group(0) @binding({binding}) {GATE} array<vec4u, {block + 1}>;\n"
        return source.replace("group: vec3u) {", test) + declaration

    def branch(self, place: int) -> tuple[str, Launch]:
        """The kernel that ends a block. It takes the step's last argument, and the table."""
        block, target = self._block(place), self._block(place + self._steps[place].jump)
        return _BRANCH.format(block=block, following=block + 1, target=target), Launch((1, 1), 1, 1)

    def table(self, due: int | slice) -> Array:
        table = np.zeros(self.shape, np.uint32)
        table[due, _DUE] = 1
        return table

    def runs(self, table: Array, place: int) -> int:
        """How often a step has run."""
        steps, count = self._steps, int(table[self._block(place), _RUNS])
        for header in self.body:
            if header not in self._guesses and place in body_of(steps, header):
                count *= max(current(steps[header].trips or 0), 0)
        return count

    def places(self, trips: int, read: Callable[[], Array]) -> Iterator[int]:
        """The steps to submit for a loop of at most `trips`. `read` waits for them, and gives the table."""
        steps, exits = self._steps, self._steps[self._header].exits
        submitted = made = 0

        def guess(header: int) -> int:
            return self._guesses.get(header) or current(steps[header].trips or 0)

        while made < trips:
            # A submitted trip makes only part of a real one if an inner loop outlasts its guess.
            expected = (trips - made) * max(ceil_div(submitted, max(made, 1)), 1)
            ahead = max(_TRIPS_AHEAD, submitted // _SURPLUS, 0 if exits else trips - made)
            count = min(expected, max(submitted, _FIRST_TRIPS), ahead)
            for _ in range(count):
                yield from in_order(steps, self.body, guess)
            submitted += count
            if submitted == trips and not self._guesses:
                return
            table = read()
            made = trips if table[-1, _DUE] else int(table[-2, _RUNS])
            for header in self._guesses:
                entries, total = (
                    table[self._block(at), _RUNS] for at in (header, body_of(steps, header)[-1])
                )
                mean = max(ceil_div(int(total), max(int(entries), 1)), 1)
                self._guesses[header] = ceil_div(mean, ceil_div(mean, _TRIPS_AHEAD))
