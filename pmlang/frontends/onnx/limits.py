"""How much work a model may ask of the importer. A few bytes of a file can ask for any amount."""

from __future__ import annotations

from dataclasses import dataclass

from pmlang.errors import LimitError

MAX_DEPTH = 32
MAX_NODES = 500_000
MAX_LENGTH = 16_384  # of a sequence, or of a setting such as a list of sizes
MAX_EVALUATED = 2**28  # operations, over all the settings that are computed at import
MAX_UNROLLED_BYTES = 2**31  # of a loop's body, whose constants each step holds anew
MAX_CLASSES = 256  # of an SVM, whose table of votes grows as their cube


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"{what} would be {count:,}, and the limit is {limit:,}")


@dataclass
class Budget:
    limit: int
    what: str
    spent: int = 0

    def foresee(self, count: int) -> None:
        """Refuse now what is sure to be spent later."""
        if self.spent + count > self.limit:
            raise LimitError(f"{self.what} past {self.limit:,}")

    def spend(self, count: int) -> None:
        self.foresee(count)
        self.spent += count
