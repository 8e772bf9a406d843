"""Calibration samples as users give them, made into the feeds of one run each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pmlang.errors import FeedError, ShapeError
from pmlang.lang import Node
from pmlang.lang.binding import shape_feeds
from pmlang.lang.feeds import infer_sizes, resolve, shape_of

Feeds = Mapping[Any, Any]


def single_samples(graph: Node, samples: Sequence[Feeds] | None, shapes: Mapping[str, Any]) -> list[Feeds]:
    """A sample that stacks several runs' inputs along its first axis is taken apart."""
    given = [samples] if isinstance(samples, Mapping) else list(samples if samples is not None else ())
    if not all(isinstance(sample, Mapping) for sample in given):
        raise FeedError("each sample must be a dict from the names of inputs to arrays")
    sizes = shape_feeds(graph, shapes) if given else {}
    sizes |= infer_sizes(sizes)
    return [run for sample in given for run in _runs(resolve(graph, sample), sizes)]


def _runs(sample: dict[Node, Any], sizes: Mapping[Node, Any]) -> list[Feeds]:
    stacks = {}
    for node, value in sample.items():
        if node.kind != "input" or (shape := _wanted_shape(node, value, sizes)) is None:
            continue
        if (found := shape_of(value, node.name)) == shape or math.prod(found + shape) == 1:
            continue
        is_joined = (
            len(found) == len(shape) and found[1:] == shape[1:] and shape[0] and found[0] % shape[0] == 0
        )
        if not (is_joined or found[1:] == shape) or not found[0]:
            raise ShapeError(
                f"a sample of '{node.name}' has shape {found}, but the model is compiled for {shape}; "
                "give it in that shape, or several such stacked along the first axis"
            )
        stacks[node] = np.reshape(value, (-1, *shape))
    counts = {len(stack) for stack in stacks.values()} or {1}
    if len(counts) > 1:
        listed = ", ".join(f"{len(stack)} of '{node.name}'" for node, stack in stacks.items())
        raise ShapeError(f"a stack of samples needs as many of each input, and this has {listed}")
    return [sample | {node: stack[run] for node, stack in stacks.items()} for run in range(counts.pop())]


def _wanted_shape(node: Node, value: Any, sizes: Mapping[Node, Any]) -> tuple[int, ...] | None:
    """That of an input in one run. Sizes that nothing else decides are the sample's own."""
    if node in sizes:
        return shape_of(sizes[node], node.name) or None
    found = shape_of(value, node.name)
    if not node.dims or len(found) not in (len(node.dims), len(node.dims) + 1):
        return None
    known = [sizes.get(size) if isinstance(size, Node) else size for size in node.dims]
    return tuple(int(fed if size is None else size) for size, fed in zip(known, found[-len(known) :]))
