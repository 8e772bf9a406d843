"""What the benchmarks of compiled targets share: timing, checking and tables."""

import math
import statistics
import time

import numpy as np


def median_seconds(run, wait=lambda: None, seconds=0.5, batched=False):
    """The time of one call of `run`. With `batched`, several are started before each `wait`."""

    def sample(count):
        start = time.perf_counter()
        for _ in range(count):
            run()
        wait()
        return (time.perf_counter() - start) / count

    sample(1)
    once = sample(1)
    count = min(max(int(0.02 / once), 1), 50) if batched else 1
    return statistics.median(sample(count) for _ in range(min(max(int(seconds / (once * count)), 3), 300)))


def check(name, result, expected, tolerance=1e-4):
    """Floats must agree to `tolerance` of the largest value. Of integers, near ties may change 1 in 1,000."""
    result, expected = np.asarray(result), np.asarray(expected)
    if result.shape != expected.shape:
        raise AssertionError(f"{name} has shape {result.shape}, not {expected.shape}")
    if expected.dtype.kind == "f":
        error = np.abs(result - expected).max() / np.abs(expected).max()
    else:
        error, tolerance = np.mean(result != expected), 1e-3
    if not error <= tolerance:
        raise AssertionError(f"{name} is off by {error:.2g}, and the tolerance is {tolerance:g}")


def geometric_mean(ratios):
    return math.exp(statistics.fmean(map(math.log, ratios)))


def milliseconds(seconds):
    return "–" if seconds is None else f"{seconds * 1e3:.4g}"


class Table:
    """A Markdown table that is printed as it grows."""

    def __init__(self, title, *columns):
        self.lines = []
        for line in (f"## {title}", ""):
            self.note(line)
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells):
        self.note(f"| {' | '.join(map(str, cells))} |")

    def note(self, line):
        print(line, flush=True)
        self.lines.append(line)

    def __str__(self):
        return "\n".join(self.lines) + "\n"
