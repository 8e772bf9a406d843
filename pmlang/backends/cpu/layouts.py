"""Storing the images of a convolutional network with their channels last, where the vectors run."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pmlang.backends.kernel.contraction import reuses_both_ways
from pmlang.ir import Affine, Apply, Expr, Index, Load, Program, Reduce, Role, Statement, Tensor, affine, box
from pmlang.ir.inline import inline
from pmlang.ir.traverse import loads, rewrite, substitute
from pmlang.passes.staging import static_tensors

_FEWEST_CHANNELS = 8


def slides(load: Load) -> bool:
    """Whether it reads windows that overlap."""
    return any(_is_window(each) for each in load.subscripts)


def _is_window(at: Affine) -> bool:
    if not at.is_linear or len(at.terms) != 2:
        return False
    (fine, small), (_, large) = sorted(at.terms, key=lambda term: abs(term[1]))
    return abs(large) <= abs(small) * fine.high


def with_whole_convolutions(program: Program) -> Program:
    """Each reduction has its products and its padding in its own body."""
    fixed = static_tensors(program, [each for each, role in program.inputs.items() if role is Role.WEIGHT])

    def belongs(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        body = producer.body
        if isinstance(body, Apply) and body.op == "where" and not loads(body.operands[0]):
            return all(not isinstance(each, Apply) for each in body.operands[1:]) and any(
                map(slides, producer.loads)
            )
        is_term = isinstance(reader.body, Reduce) and producer.out.size == reader.points
        is_window = isinstance(body, Load) and slides(body)
        return producer.out not in fixed and (
            is_window or (is_term and uses == 1 and len(producer.loads) == 2)
        )

    return inline(program, belongs)


def with_channels_last(program: Program) -> Program:
    """A convolution puts its channels last, and whatever is computed from it follows."""
    pinned = {*program.outputs.values(), *(each.write.base for each in program.statements if each.write)}
    channels: dict[Tensor, int] = {}
    moved: dict[Tensor, Tensor] = {}

    def redirect(expr: Expr) -> Expr | None:
        if not isinstance(expr, Load) or expr.tensor not in moved:
            return None
        return Load(moved[expr.tensor], _last(expr.subscripts, channels[expr.tensor]))

    statements = []
    for statement in program.statements:
        channel = None if statement.write or statement.out in pinned else _channel(statement, channels)
        if not moved.keys().isdisjoint(statement.reads):
            statement = statement.map(partial(rewrite, rule=redirect))
        if channel is not None:
            out, axis = statement.out, statement.axes.index(channel)
            channels[out] = axis
            if axis != len(out.shape) - 1:
                moved[out] = Tensor(out.name, _last(out.shape, axis), out.dtype)
                axes = box(moved[out].shape)
                body = substitute(statement.body, dict(zip(_last(statement.axes, axis), map(affine, axes))))
                statement = Statement(moved[out], axes, body, None, replace(statement.label, index_names=()))
        statements.append(statement)
    return program.with_statements(statements)


def _last(items: tuple, axis: int) -> tuple:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _channel(statement: Statement, channels: dict[Tensor, int]) -> Index | None:
    """The axis that the statement's result should have last, if it is part of an image."""
    images = [each for each in statement.loads if each.tensor in channels]
    body = statement.body
    if isinstance(body, Reduce) and len(statement.loads) == 2:
        image = next(filter(slides, statement.loads), images[0] if images else None)
        own = [axis for axis in statement.axes if image and axis not in image.indices]
        if image and own and (images or reuses_both_ways(body)):
            widest = max(own, key=lambda axis: axis.extent)
            if widest.extent >= _FEWEST_CHANNELS and (
                slides(image) or sum(each.extent > 1 for each in own) == 1
            ):
                return widest
    for load in sorted(images, key=lambda each: -each.tensor.size):
        at = load.subscripts[channels[load.tensor]]
        for axis in statement.axes:
            if (
                axis in at.indices
                and (at.coefficient(axis) == 1 or len(at.indices) > 1)
                and axis.extent >= _FEWEST_CHANNELS
            ):
                return axis
    return None
