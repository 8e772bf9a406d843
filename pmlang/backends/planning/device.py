"""What `pm.compile` needs from a target: a Device that compiles Programs into Runners."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from pmlang.ir import Program
from pmlang.ir.dtypes import Array, DType
from pmlang.ir.sizes import current
from pmlang.passes.optimise import Report


class DeviceArray(ABC):
    """An array in a device's memory. It never changes, and `np.asarray` waits for it and copies it."""

    __slots__ = ("device", "dtype", "shape")

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DType) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def numpy(self) -> Array:
        """A copy of the values, once they are ready."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a device can't be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device.name}>"


class HostArray(DeviceArray):
    """The array of a device that computes in ordinary memory. It owns `values`."""

    __slots__ = ("is_private", "previous", "values")

    def __init__(self, device: Device, values: Array, is_private: bool = False) -> None:
        self.device, self.shape, self.dtype, self.values = device, values.shape, values.dtype, values
        self.is_private = is_private  # to a state, so that the run which replaces it may overwrite it
        # At most one: the array that a run made it from, and the positions at which the two may differ.
        self.previous: list[tuple[Array, list[Array]]] = []

    def numpy(self) -> Array:
        return self.values.copy()


@dataclass(frozen=True)
class KernelInfo:
    """One dispatch of a compiled program."""

    name: str
    source: str
    schedule: object
    operations: int = 0  # arithmetic, counted before any padding
    bytes_moved: int = 0  # each tensor that it reads or writes, counted once

    def for_call(self) -> KernelInfo:
        """With the counts at the present values of open sizes."""
        return replace(self, operations=current(self.operations), bytes_moved=current(self.bytes_moved))


# A NumPy array, which may be strided or read-only, or one of the runner's own device's arrays.
Feed = Any


class Runner(Protocol):
    """A compiled Program. Its caller holds a lock, and gives values in the inputs' own shapes and types."""

    @property
    def kernels(self) -> Sequence[KernelInfo]: ...

    @property
    def report(self) -> Report | None:
        """What the optimiser did, if it ran."""

    @property
    def footprint(self) -> Mapping[int, int]:
        """The bytes of each buffer that it keeps between runs, by a number that its sharers give it too."""

    def hold(self, weights: Mapping[str, Array]) -> None:
        """Take values for inputs of role WEIGHT, the first time for all. May raise UnfoldableError."""

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        """Some outputs as NumPy arrays and some on the device. With nothing to fetch, it needn't wait."""

    def profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        """The seconds that each kernel takes."""


class Device(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_automatic(self) -> bool:
        """Whether the target "auto" may choose it."""

    @property
    def takes_open_sizes(self) -> bool:
        """Whether it may be given Programs that have them."""

    @property
    def is_host(self) -> bool:
        """Whether it computes in ordinary memory, so that its arrays are HostArrays."""

    def put(self, values: Array) -> DeviceArray:
        """A copy of an array on the device."""

    def compile(self, program: Program, tune: bool) -> Runner:
        """Raises UnsupportedError or LimitError if the program is beyond this device."""

    def wait(self) -> None:
        """Return when everything launched has run, or raise the error that it met."""
