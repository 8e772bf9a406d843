"""Storing the images of a convolutional network with their channels last, where the vectors run."""

from __future__ import annotations

from pmlang.backends.kernel.contraction import reuses_both_ways
from pmlang.backends.kernel.layouts import follow_operands
from pmlang.ir import Affine, Apply, Index, Load, Program, Reduce, Statement
from pmlang.ir.inline import inline
from pmlang.ir.sizes import heuristic
from pmlang.ir.traverse import loads
from pmlang.passes.precompute import from_weights

_FEWEST_CHANNELS = 8


def slides(load: Load) -> bool:
    """Whether it reads windows that overlap."""
    return any(_is_window(subscript) for subscript in load.subscripts)


@heuristic
def _is_window(at: Affine) -> bool:
    if not at.is_linear or len(at.varying) != 2:
        return False
    (fine, small), (_, large) = sorted(at.varying, key=lambda term: abs(term[1]))
    return abs(large) <= abs(small) * fine.high


def with_whole_convolutions(program: Program) -> Program:
    """Each reduction has its products and its padding in its own body."""
    fixed = from_weights(program)

    def belongs(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        body = producer.body
        if isinstance(body, Apply) and body.op == "where" and not loads(body.operands[0]):
            return all(not isinstance(operand, Apply) for operand in body.operands[1:]) and any(
                map(slides, producer.loads)
            )
        is_term = isinstance(reader.body, Reduce) and producer.out.size == reader.points
        is_window = isinstance(body, Load) and slides(body)
        return producer.out not in fixed and (
            is_window or (is_term and uses == 1 and len(producer.loads) == 2)
        )

    return inline(program, belongs)


@heuristic
def with_channels_last(program: Program) -> Program:
    """A convolution puts its channels last, and whatever is computed from a value keeps its order."""
    images: set[str] = set()  # the names of those whose last axis is the channels

    def last_axis(statement: Statement) -> Index | None:
        channel = _channel(statement, images)
        images.update([statement.out.name] if channel else [])
        return channel

    return follow_operands(program, last_axis)


def _channel(statement: Statement, known: set[str]) -> Index | None:
    """The axis that the statement's result should have last, if it is part of an image."""
    images = [load for load in statement.loads if load.tensor.name in known]
    body = statement.body
    if isinstance(body, Reduce) and len(statement.loads) == 2:
        image = next(filter(slides, statement.loads), images[0] if images else None)
        own = [axis for axis in statement.axes if image and axis not in image.indices]
        if image and own and (images or reuses_both_ways(body)):
            widest = max(own, key=lambda axis: axis.extent)
            if widest.extent >= _FEWEST_CHANNELS and (
                slides(image) or sum(load.extent > 1 for load in own) == 1
            ):
                return widest
    for load in sorted(images, key=lambda load: -load.tensor.size):
        at = load.subscripts[-1]
        for axis in statement.axes:
            if (
                axis in at.indices
                and (at.coefficient(axis) == 1 or len(at.indices) > 1)
                and axis.extent >= _FEWEST_CHANNELS
            ):
                return axis
    return None
