"""The targets of `pm.compile`, the choice among them, and the reference evaluator as one."""

from __future__ import annotations

import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import TypeVar

import numpy as np

from pmlang.backends.planning.device import Device, DeviceArray, Feed, HostArray, KernelInfo, Runner
from pmlang.errors import DeviceError, LimitError, SubscriptError, UnknownNameError, UnsupportedError
from pmlang.ir import Program, Role
from pmlang.ir.checks import with_needed_checks
from pmlang.ir.dtypes import Array
from pmlang.ir.inline import inline
from pmlang.ir.padding import with_padding
from pmlang.ir.phases import with_phased_sums
from pmlang.ir.printer import format_step
from pmlang.reference import run_statements

Result = TypeVar("Result")

# In the order that "auto" prefers. Each module has a function `default_device()`.
TARGETS = {
    "gpu": "pmlang.backends.gpu",
    "cpu": "pmlang.backends.cpu",
    "reference": __name__,
}


def devices_for(target: str | Device) -> list[Device]:
    """The devices to try, in order. Only "auto" has more than one."""
    if not isinstance(target, str):
        return [target]
    if target == "auto":
        return list(_automatic_devices())
    name, colon, choice = target.partition(":")
    if name not in TARGETS or (colon and (name != "gpu" or not choice)):
        raise UnknownNameError(
            f"there is no target named '{target}'; the targets are auto, {', '.join(TARGETS)}, "
            "and gpu:NUMBER or gpu:NAME for one of several GPUs"
        )
    return [importlib.import_module(TARGETS[name]).default_device(*[choice] * bool(colon))]


def on_first_able(devices: Sequence[Device], program: Program, attempt: Callable[[Device], Result]) -> Result:
    """The result on the first device that doesn't refuse a program, or the last one's error."""
    if program.loops and len(devices) > 1:  # on a GPU a small trip uses one core at most
        devices = [device for device in devices if device.is_host]
    for device in devices[:-1]:
        with suppress(UnsupportedError, LimitError):
            return attempt(device)
    return attempt(devices[-1])


def _automatic_devices() -> Iterator[Device]:
    for home in TARGETS.values():
        with suppress(DeviceError):
            if (device := importlib.import_module(home).default_device()).is_automatic:
                yield device


def compile_with_fallback(device: Device, program: Program, tune: bool) -> Runner:
    """Before each call, it chooses the program as written or a faster form that suits ordinary numbers."""
    program = with_phased_sums(program)
    padded, padding_test = with_padding(program)
    runner = device.compile(replace(padded, has_fallback=True), tune)
    tests = [test for test in (padding_test, runner.report and runner.report.call_test) if test]
    return _FallbackRunner(runner, device, program, tests) if tests else runner


class _Test:
    """A program whose outputs are true if the fast form is right. If it reads only weights, it runs once."""

    def __init__(self, device: Device, program: Program) -> None:
        self._runner, self._outputs = device.compile(program, False), list(program.outputs)
        self._weights = {tensor.name for tensor, role in program.inputs.items() if role is Role.WEIGHT}
        self._fed = [tensor.name for tensor in program.inputs if tensor.name not in self._weights]
        self._verdict: bool | None = None

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._runner.hold({name: weights[name] for name in weights if name in self._weights})
        self._verdict = None

    def passes(self, feeds: Mapping[str, Feed]) -> bool:
        if self._fed or self._verdict is None:
            try:
                results, _ = self._runner.run({name: feeds[name] for name in self._fed}, self._outputs, ())
            except SubscriptError:  # which may be the fast form's alone
                return False
            self._verdict = all(results.values())
        return self._verdict


class _FallbackRunner:
    """The program as written is compiled when it is first needed."""

    def __init__(self, fast: Runner, device: Device, program: Program, tests: Sequence[Program]) -> None:
        self._fast, self._device, self._program = fast, device, program
        self._tests = [_Test(device, test) for test in tests]
        self._weights: dict[str, Array] = {}
        self.report, self.profile = fast.report, fast.profile

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        return self._fast.kernels

    @property
    def footprint(self) -> Mapping[int, int]:
        return self._fast.footprint

    @cached_property
    def _written(self) -> Runner:
        inputs = self._program.inputs
        roles = {tensor: Role.DATA if role is Role.WEIGHT else role for tensor, role in inputs.items()}
        runner = self._device.compile(replace(self._program, inputs=roles), False)
        runner.hold({})
        return runner

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._fast.hold(weights)
        for test in self._tests:
            test.hold(weights)
        self._weights |= weights

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        if all(test.passes(feeds) for test in self._tests):
            return self._fast.run(feeds, fetch, keep)
        return self._written.run({**self._weights, **feeds}, fetch, keep)


class ReferenceDevice:
    name = "reference"
    is_automatic, is_host, takes_open_sizes = True, True, False

    def put(self, values: Array) -> DeviceArray:
        return HostArray(self, np.array(values))

    def compile(self, program: Program, tune: bool) -> ReferenceRunner:
        return ReferenceRunner(self, inline(with_needed_checks(program)))

    def wait(self) -> None:
        """Nothing is ever under way."""


@cache
def default_device() -> ReferenceDevice:
    return ReferenceDevice()


class ReferenceRunner:
    """Each statement or Loop that is left after inlining counts as a kernel."""

    report = None

    def __init__(self, device: ReferenceDevice, program: Program) -> None:
        self._device, self._program = device, program
        self._weights: dict[str, Array] = {}

    @property
    def footprint(self) -> dict[int, int]:
        return {id(array): array.nbytes for array in self._weights.values()}

    @cached_property
    def kernels(self) -> list[KernelInfo]:
        return [KernelInfo(step.results[0].name, format_step(step), "NumPy") for step in self._program.steps]

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._weights.update(weights)

    def _arrays(self, feeds: Mapping[str, Feed]) -> dict[str, Array]:
        given = {name: feed.values if isinstance(feed, HostArray) else feed for name, feed in feeds.items()}
        return self._weights | given

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        results = run_statements(self._program, self._arrays(feeds))
        fetched = {name: results[name].copy() if name in keep else results[name] for name in fetch}
        return fetched, {name: HostArray(self._device, results[name]) for name in keep}

    def profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        values = self._arrays(feeds) | {
            tensor.name: array for tensor, array in self._program.constants.items()
        }
        seconds = []
        for step in self._program.steps:
            alone = Program(
                "", dict.fromkeys(step.reads, Role.DATA), (step,), {t.name: t for t in step.results}
            )
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                values |= run_statements(alone, values)
                times.append(time.perf_counter() - start)
            seconds.append(statistics.median(times))
        return seconds
