"""How a kernel's loops are cut into vectors and tiles."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from pmlang.ir import Index
from pmlang.ir.affine import ceil_div
from pmlang.ir.sizes import hint


@dataclass(frozen=True)
class Schedule:
    """Indices go by their numbers, which a shortened or joined index keeps."""

    width: int  # lanes in a vector
    vectors: tuple[int, ...]  # the indices that run along the lanes; a loop nest has at most one
    blocks: tuple[tuple[int, int], ...]  # how many values, or vectors, of an index make a tile
    joined: tuple[int, ...] = ()  # axes that run as one, under the number of the last
    parts: int = 1  # the shares into which reductions are split
    cycles: float = field(default=0, compare=False)  # an estimate, on one core

    def block(self, index: Index) -> int:
        return next((count for number, count in self.blocks if number == index.number), 1)

    def lanes(self, index: Index) -> int:
        return self.width if index.number in self.vectors else 1

    def lane_index(self, loops: Iterable[Index]) -> Index | None:
        return next((index for index in loops if index.number in self.vectors), None)

    def tile(self, index: Index) -> int:
        return self.block(index) * self.lanes(index)

    def share(self, index: Index) -> int:
        """How many values of a reduced index each part takes, in whole tiles."""
        return ceil_div(hint(index.extent), self.parts * self.tile(index)) * self.tile(index)

    def __str__(self) -> str:
        counts = dict.fromkeys(self.vectors, 1) | dict(self.blocks)
        sides = [
            f"i{number}:{count}" + f"×{self.width}" * (number in self.vectors)
            for number, count in sorted(counts.items())
        ]
        return " ".join(sides or ["scalar"]) + f" in {self.parts} parts" * (self.parts > 1)
