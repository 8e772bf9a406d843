"""Choosing, before each call, between a program as written and a faster form that suits ordinary numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from pmlang.backends.planning.device import Device, DeviceArray, Feed, KernelInfo, Runner
from pmlang.errors import SubscriptError
from pmlang.ir import Program, Role
from pmlang.ir.dtypes import Array
from pmlang.ir.padding import with_padding


def compile_with_fallback(device: Device, program: Program, tune: bool) -> Runner:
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
    def footprint(self) -> dict[int, int]:
        return getattr(self._fast, "footprint", {})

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
