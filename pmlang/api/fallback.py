"""Running a program in its padded form, and again as written if a padded zero met an infinity or a NaN."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from pmlang.backends.kernel.device import Device, DeviceArray, Feed, Runner
from pmlang.errors import SubscriptError
from pmlang.ir import Program, Role
from pmlang.ir.dtypes import Array
from pmlang.ir.padding import SPOILT, with_padding


def compile_with_fallback(device: Device, program: Program, tune: bool) -> Runner:
    padded = with_padding(program)
    runner = device.compile(padded, tune)
    return _FallbackRunner(runner, device, program) if SPOILT in padded.outputs else runner


class _FallbackRunner:
    """The program as written is compiled when it is first needed. A run leaves its feeds intact."""

    def __init__(self, padded: Runner, device: Device, program: Program) -> None:
        self._padded, self._device, self._program = padded, device, program
        self._weights: dict[str, Array] = {}
        self.report, self.kernels, self.profile = padded.report, padded.kernels, padded.profile

    @cached_property
    def _written(self) -> Runner:
        inputs = self._program.inputs
        roles = {tensor: Role.DATA if role is Role.WEIGHT else role for tensor, role in inputs.items()}
        runner = self._device.compile(replace(self._program, inputs=roles), False)
        runner.hold({})
        return runner

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._padded.hold(weights)
        self._weights |= weights

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        with suppress(SubscriptError):  # a stray NaN may have become a subscript
            fetched, kept = self._padded.run(feeds, [*fetch, SPOILT], keep)
            if fetched.pop(SPOILT) == 0:
                return fetched, kept
        return self._written.run({**self._weights, **feeds}, fetch, keep)
