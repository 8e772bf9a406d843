"""The points of a sweep: every combination of the varied keys' values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pmlang.api.explore.accelerators import Accelerator
from pmlang.backends.documents import Field, suggestion
from pmlang.backends.genesys.architecture.config import RATES
from pmlang.backends.settings import Settings, unknown_key, whole_number
from pmlang.errors import ConfigError, LimitError

MAX_POINTS = 100_000

Vary = Mapping[Any, Any]  # a key, or a tuple of keys that change together, and the values


class Grid:
    """With `fields`, the names that an architecture has, values needn't be whole."""

    def __init__(self, vary: Vary, fields: Sequence[str] | None = None) -> None:
        groups = [tuple(_key(str(key).strip(), fields) for key in _listed(group)) for group in vary]
        self.keys = [key for group in groups for key in group]
        if not self.keys:
            raise ConfigError("a sweep needs a key to vary, and its values")
        if repeated := [key for key in self.keys if self.keys.count(key) > 1]:
            raise ConfigError(f"{repeated[0]} is varied twice; list all of its values in one place")
        axes = [_axis(group, values, fields is None) for group, values in zip(groups, vary.values())]
        if (count := math.prod(map(len, axes))) > MAX_POINTS:
            raise LimitError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
        self.points = [dict(zip(self.keys, itertools.chain(*steps))) for steps in itertools.product(*axes)]

    def check_keys(self, accelerator: Accelerator) -> None:
        for key in self.keys:
            if key not in accelerator.keys:
                raise unknown_key(key, accelerator.keys, accelerator.title)


def settings_at(point: Mapping[str, int], base: Settings, accelerator: Accelerator) -> dict[str, Any]:
    """The config at a point. Keys that the hardware ties to a varied key follow it."""
    followers: dict[str, int] = {}
    for ratios in accelerator.tied:
        if leader := next((key for key in ratios if key in point), None):
            followers |= {key: point[leader] // ratios[leader] * ratio for key, ratio in ratios.items()}
    return {**base, **followers, **point}


def _key(name: str, fields: Sequence[str] | None) -> str:
    if fields is None:
        return name.upper()
    name = name.removeprefix("memories.")
    if (
        field := name if name in fields else {known.lower(): known for known in fields}.get(name.lower())
    ) is None:
        raise ConfigError(f"the architecture has no field '{name}'; {suggestion(name, fields)}")
    return field


def read_number(key: str, value: Any, is_whole: bool) -> Any:
    if is_whole and key not in RATES:
        return whole_number(key, value, 0)
    number = Field(value, key).real()
    return int(number) if number.is_integer() else number


def _listed(value: Any) -> tuple[Any, ...]:
    """A single value, or the items of an iterable. An endless one is cut just past the limit."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)
    return tuple(itertools.islice(value, MAX_POINTS + 1))


def _axis(keys: tuple[str, ...], values: Any, is_whole: bool) -> list[tuple[int, ...]]:
    """The distinct steps along one axis, each with a value for every key."""
    steps = []
    for step in map(_listed, _listed(values)):
        if len(step) not in (1, len(keys)):
            raise ConfigError(f"{' and '.join(keys)} can't take the {len(step)} values {step} at once")
        steps.append(
            tuple(read_number(key, value, is_whole) for key, value in zip(keys, itertools.cycle(step)))
        )
    if not steps:
        raise ConfigError(f"{keys[0]} is given no values")
    return list(dict.fromkeys(steps))
