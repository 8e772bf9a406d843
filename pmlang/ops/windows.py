"""The geometry of a window that slides over an image, for convolutions and pools of any rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pmlang.errors import ShapeError
from pmlang.lang.node import Node, Size, nodes_in
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_sizes, as_tuple, checked_size
from pmlang.ops.checks import at_least
from pmlang.ops.defining import Operand
from pmlang.ops.symbolic import all_of, choose, is_number, scaled, shifted

IMAGE_AXES = "(batch, channels, *positions)"
_SPATIAL_NAMES = {1: "x", 2: "yx", 3: "zyx"}


class Slide(NamedTuple):
    """A window's movement along one axis of `size` elements."""

    size: Size
    width: Size
    stride: Size
    dilation: Size
    before: Size
    after: Size
    rounds_up: bool = False

    @property
    def span(self) -> Size:
        with unlisted():
            return (self.width - 1) * self.dilation + 1

    @property
    def steps(self) -> Size:
        with unlisted():
            if (
                isinstance(self.size, Node)
                and is_number(self.stride, 1)
                and is_number(self.before + self.after + 1 - self.span, 0)
            ):
                return self.size  # the same node, which needs no check where it meets its like
            room = self.size + self.before + self.after - self.span
            room = room + self.stride - 1 if self.rounds_up else room
            steps = checked_size(room, room >= 0, "the window is larger than the padded image") // self.stride
            if self.rounds_up:  # a last window may not start in the padding
                steps = choose(steps * self.stride >= self.size + self.before, steps - 1, steps)
            return steps + 1

    def position(self, step: Operand, tap: Operand) -> Operand:
        with unlisted():
            start = -self.before
        return shifted(scaled(step, self.stride) + scaled(tap, self.dilation), start)

    def limits(self, position: Operand) -> list[Operand]:
        """The conditions under which a position is in the image, leaving out those that always hold."""
        low = [] if is_number(self.before, 0) else [position >= 0]
        return low + ([] if is_number(self.after, 0) and not self.rounds_up else [position < self.size])

    def covered(self, extra: Size) -> Size:
        """For a transposed window: the length that `size` steps cover, less the padding, plus `extra`."""
        with unlisted():
            length = (self.size - 1) * self.stride + self.span - self.before - self.after + extra
            return checked_size(length, length >= 0, "pad removes more than the whole result")

    def step_reaching(self, position: Operand, tap: Operand) -> tuple[Operand, list[Operand]]:
        """For a transposed window: the step at which a tap is over a position, if the conditions hold."""
        step, conditions = shifted(position - scaled(tap, self.dilation), self.before), []
        if not is_number(self.stride, 1):
            conditions.append(step % self.stride < 1)
            step = step // self.stride
        return step, [*conditions, step >= 0, step < self.size]


def per_axis(setting: Any, rank: int, what: str, minimum: int | None = None) -> tuple[Size, ...]:
    """One value for each axis, from a scalar or a sequence. The defaults (0, 0) and (1, 1) suit any rank."""
    try:
        values = as_sizes(setting)
    except ShapeError:
        raise ShapeError(f"{what} must hold whole numbers, not {setting!r}", user_source()) from None
    if len(values) == 1 or (not nodes_in(values) and values in ((0, 0), (1, 1))):
        values = values[:1] * rank
    if len(values) != rank:
        raise ShapeError(f"{what} has {len(values)} values, but the image has {rank} axes", user_source())
    return values if minimum is None else tuple(at_least(value, minimum, what) for value in values)


def slides(
    image: Sequence[Size], kernel: Any, stride: Any, pad: Any, dilation: Any, rounds_up: bool = False
) -> list[Slide]:
    """`pad` is a scalar, one value for each axis, or every start followed by every end."""
    rank = len(image)
    has_ends = len(as_tuple(pad)) == 2 * rank
    pads = per_axis(pad, 2 * rank, "pad") if has_ends else per_axis(pad, rank, "pad") * 2
    settings = {"the kernel size": kernel, "stride": stride, "dilation": dilation}
    widths, strides, dilations = (per_axis(setting, rank, what, 1) for what, setting in settings.items())
    return list(map(Slide, image, widths, strides, dilations, pads, pads[rank:], [bool(rounds_up)] * rank))


def window(
    axes: Sequence[Slide], steps: Sequence[Operand], taps: Sequence[Operand]
) -> tuple[list[Operand], Operand]:
    """The image position under a tap, and the condition that it isn't padding, or None if it never is."""
    at = [axis.position(step, tap) for axis, step, tap in zip(axes, steps, taps)]
    return at, all_of(limit for axis, position in zip(axes, at) for limit in axis.limits(position))


def spatial_names(rank: int, prefix: str = "") -> list[str]:
    return [prefix + letter for letter in _SPATIAL_NAMES.get(rank, "")]
