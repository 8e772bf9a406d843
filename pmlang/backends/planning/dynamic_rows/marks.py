"""Telling the sizes that grow with a row count from those that don't.

A Program is bound with each count at BLOCK times a prime of its own, as if it had that many blocks. A
product of sizes has a prime factor only if one of them has, so the mark survives flattening and fusion.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping

import numpy as np

from pmlang.errors import UnsupportedError
from pmlang.ir import Affine, Const, Load, Program, Quotient, Remainder, Tensor, build
from pmlang.ir.affine import ceil_div
from pmlang.ir.dtypes import INT32, Array
from pmlang.ir.traverse import postorder
from pmlang.passes.optimise import optimise

BLOCK = 384  # tiles of 3 rows, and of any power of two up to 128, come out whole
_LEAST_PRIME = 1 << 15  # a count has room for at most as many blocks as its prime
_COUNTS = "\0counts"


def primes(count: int) -> list[int]:
    """The first few that can mark row counts."""
    numbers = range(_LEAST_PRIME, 2 * _LEAST_PRIME)
    return list(itertools.islice((n for n in numbers if all(n % by for by in range(2, 256))), count))


def count_feeds(rows: Mapping[int, int]) -> dict[str, Array]:
    """What a call feeds besides the Program's inputs, given each prime's true count, which isn't 0."""
    counts = [(ceil_div(rows[prime], BLOCK), rows[prime]) for prime in sorted(rows)]
    return {_COUNTS: np.array(counts, INT32).reshape(-1)}


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} can't be computed a block of rows at a time")


class Marks:
    """The primes of one Program, and the input from which kernels read what each stands for."""

    def __init__(self, primes: Collection[int]) -> None:
        self.primes = sorted(primes)
        self.counts = Tensor(_COUNTS, (2 * len(primes),), INT32)

    def true_blocks(self, prime: int) -> Load:
        return build.load(self.counts, [2 * self.primes.index(prime)])

    def true_rows(self, prime: int) -> Load:
        return build.load(self.counts, [2 * self.primes.index(prime) + 1])

    def of(self, size: int) -> int | None:
        """The prime of the count that a size is proportional to, if any."""
        found = [prime for prime in self.primes if size and size % prime == 0]
        if len(found) > 1 or (found and size % found[0] ** 2 == 0):
            raise refusal("an array with two axes of rows")
        return found[0] if found else None

    def require_proportional(self, program: Program, twin: Program) -> None:
        """That the marked sizes are all that differs in a `twin`, which was bound with other primes."""
        sizes = _sizes(program)
        if sizes & _sizes(twin) != {size for size in sizes if not self.of(size)}:
            raise refusal("a size that is neither fixed nor a multiple of the number of rows")
        if _numbers(program) != _numbers(twin):
            raise refusal("a formula in which the number of rows is a constant")


def _sizes(program: Program) -> set[int]:
    tensors = (*program.inputs, *program.constants, *program.producers)
    sizes = {size for tensor in tensors for size in tensor.shape}
    return sizes | {index.extent for statement in program.statements for index in statement.loops}


def _numbers(program: Program) -> set[Hashable]:
    """Those that kernels would be made from, sizes aside. The optimiser may turn a size into one."""
    program, _ = optimise(program)
    found: set[Hashable] = {values.tobytes() for values in program.constants.values()}
    bases = [statement.write.base for statement in program.statements if statement.write]
    for part in (
        *bases,
        *postorder(*(part for statement in program.statements for part in statement.expressions)),
    ):
        match part:
            case Const():
                found.add(part)
            case Affine(terms, offset):
                found.update([offset, *(by for _, by in terms)])
            case Quotient(_, divisor) | Remainder(_, divisor):
                found.add(divisor)
    return found
