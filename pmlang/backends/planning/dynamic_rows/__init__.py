"""Kernels that serve any number of rows: each is generated for one block of rows, and repeated.

A Program has no symbolic sizes, so `marks` tells the sizes that grow by a prime factor. `cutting` makes a
kernel over all rows into one over a block, `backend` hands that to a device's back end, and `plan` gives
the kernels buffers with room for some number of blocks.

Each call feeds the true numbers of rows. Kernels skip the blocks past them, and check every gathered row
against them. The rest of the last block is computed too, so the caller fills it with rows that do no harm.
"""

from pmlang.backends.planning.dynamic_rows.marks import BLOCK, count_feeds, primes
from pmlang.backends.planning.dynamic_rows.plan import BlockDevice, BlockPlan

__all__ = ["BLOCK", "BlockDevice", "BlockPlan", "count_feeds", "primes"]
