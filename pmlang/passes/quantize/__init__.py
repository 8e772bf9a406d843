"""Quantisation: from floats to 8-bit data and 32-bit sums, with explicit multiply, shift and clamp."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pmlang.errors import FeedError
from pmlang.lang import Node, to_graph
from pmlang.passes.quantize.accuracy import TOLERANCE
from pmlang.passes.quantize.loops import closed_loops
from pmlang.passes.quantize.network import Feeds, Network
from pmlang.progress import working

__all__ = ["quantize"]


@working("Quantizing")
def quantize(
    graph: Node,
    samples: Sequence[Feeds],
    shapes: Mapping[str, Any] | None = None,
    tolerance: float = TOLERANCE,
) -> Node:
    """A graph with the same inputs and outputs that computes in integers, at scales found from `samples`.

    If its outputs come out badly on the samples, the layers at fault are widened. An `AccuracyError` names
    them if the relative error still exceeds `tolerance`.
    """
    network = Network(graph, shapes, samples, tolerance)
    if not network.samples:
        raise FeedError("quantize needs at least one sample: a dict with a value for each input")
    quantized = network.quantized(8)
    return to_graph(closed_loops(quantized.program), {**network.defaults, **quantized.weights})
