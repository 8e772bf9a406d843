"""The geometry of a window that slides over an image, for convolutions and pools of any rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pmlang.errors import ShapeError
from pmlang.lang import Node
from pmlang.lang.node import Shape, Size
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import checked_size
from pmlang.ops.defining import Operand, all_of, as_tuple, choose, is_number, scaled, shifted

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


def per_axis(setting: Any, rank: int, what: str, minimum: int | None = None) -> tuple[Size, ...]:
    """One value for each axis, from a scalar or a sequence."""
    values = tuple(each if isinstance(each, Node) else int(each) for each in as_tuple(setting))
    if len(values) != rank and len(set(values)) == 1:
        values = values[:1] * rank
    if len(values) != rank:
        raise ShapeError(f"{what} has {len(values)} values, but the image has {rank} axes", user_source())
    if minimum is None:
        return values
    with unlisted():
        return tuple(checked_size(k, k >= minimum, f"{what} must be at least {minimum}") for k in values)


def slides(
    image: Shape, kernel: Any, stride: Any, pad: Any, dilation: Any, rounds_up: bool = False
) -> list[Slide]:
    """`pad` is a scalar, one value for each axis, or every start followed by every end."""
    rank = len(image)
    pads = (
        per_axis(pad, 2 * rank, "pad") if len(as_tuple(pad)) == 2 * rank else per_axis(pad, rank, "pad") * 2
    )
    settings = {"the kernel size": kernel, "stride": stride, "dilation": dilation}
    columns = [per_axis(setting, rank, what, 1) for what, setting in settings.items()]
    return [
        Slide(image[k], columns[0][k], columns[1][k], columns[2][k], pads[k], pads[rank + k], bool(rounds_up))
        for k in range(rank)
    ]


def window(
    axes: Sequence[Slide], steps: Sequence[Operand], taps: Sequence[Operand]
) -> tuple[list[Operand], Operand]:
    """The image position under a tap, and the condition that it isn't padding, or None if it never is."""
    at = [axis.position(step, tap) for axis, step, tap in zip(axes, steps, taps)]
    return at, all_of(limit for axis, position in zip(axes, at) for limit in axis.limits(position))


def spatial_names(rank: int, prefix: str = "") -> list[str]:
    return [prefix + letter for letter in _SPATIAL_NAMES.get(rank, "")]
