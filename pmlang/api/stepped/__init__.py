"""Compiling a graph that has host steps, such as a sparse network, for any number of rows.

A call runs the steps first (`step_cache`), and feeds their results to the compiled part. So that another
number of rows needs no new program, each count (`row_counts`) is rounded up (`capacities`) and the spare
rows are masked out (`padding`), unless a formula could tell (`obstacles`). Where a device can repeat a
kernel over blocks of rows, another capacity needs no new kernels either (`blocks`).
"""

from pmlang.api.stepped.executable import SteppedExecutable

__all__ = ["SteppedExecutable"]
