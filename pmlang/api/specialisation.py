"""What serves the calls of an executable that have one set of names, shapes, types and static values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pmlang.api.changing_sizes import OpenCalls
from pmlang.api.feed_values import fitted
from pmlang.api.state import State
from pmlang.backends.planning.device import Device, DeviceArray, Feed, Runner
from pmlang.errors import MissingValueError, advice
from pmlang.ir import Role, Tensor
from pmlang.lang.binding import Binding
from pmlang.lang.feeds import on_host


@dataclass
class Loaded:
    """A compiled program, and the weights that it was last given. Specialisations may share one."""

    digest: str
    device: Device
    runner: Runner
    weights: dict[str, Any] = field(default_factory=dict)
    weights_version: int = -1


class Specialisation:
    """Knows where each input of its program comes from.

    `keys` has the key in a call of each input that the call gives. `presets` are values given at compiling.
    One with open sizes has the `calls` that it could serve, and a copy for each set of their values.
    """

    calls: OpenCalls | None = None
    sizes: tuple[int, ...] = ()
    names: frozenset[Any] = frozenset()  # the keys that its calls give

    def __init__(
        self, binding: Binding, loaded: Loaded, keys: Mapping[Tensor, Any], presets: Mapping[str, Any]
    ) -> None:
        self.binding, self.loaded = binding, loaded
        roles, outputs = binding.program.inputs, binding.program.outputs
        self._weights = [tensor for tensor, role in roles.items() if role is Role.WEIGHT]
        self._fed = [(key, tensor) for tensor, key in keys.items()]
        self._resident = [
            tensor
            for tensor, role in roles.items()
            if role is not Role.WEIGHT and tensor not in keys and tensor.name not in binding.sizes
        ]
        self._changes_types = any(
            roles[tensor] is Role.SCALAR or tensor.dtype != outputs[tensor.name].dtype
            for tensor in self._resident
            if tensor.name in binding.states
        )
        self._presets = presets
        self._defaults_on_device: dict[str, Feed] = {}

    def at(self, sizes: tuple[int, ...]) -> Specialisation:
        own = copy.copy(self)
        own.sizes = sizes
        return own

    def admits(self, given: Mapping[Any, Any], state: State) -> bool:
        """Whether a call's Python integers lead to the types that the program was made with."""
        guards = self.binding.guards
        if not guards.ranges:
            return True
        held = {tensor: state.held[tensor.name] for tensor in guards.values if tensor.name in state.held}
        fed = {tensor: given[key] for key, tensor in self._fed if tensor in guards.values}
        return guards.hold_for(held | fed)

    def values(self, given: Mapping[Any, Any], state: State) -> dict[str, Feed]:
        """What the runner takes for a call. Whatever the call doesn't give stays on the device."""
        device = self.loaded.device
        if self.calls:
            self.calls.scope.bind(self.sizes)
        if self.loaded.weights_version != state.weights_version:
            self._hold_weights(state)
        values = {tensor.name: fitted(given[key], tensor, device) for key, tensor in self._fed}
        for tensor in self._resident:
            name = tensor.name
            store = state.held if name in state.held else self._defaults_on_device
            value = fitted(store[name] if name in store else self._default(name), tensor, device)
            is_kept = name not in state.lent and self.binding.program.inputs[tensor] is not Role.SCALAR
            if isinstance(value, np.ndarray) and is_kept:
                value = store[name] = device.put(value)
            values[name] = value
        for name, size in self.binding.sizes.items():
            values[name] = np.array(size.value, np.int64)
        return values

    def advance(self, state: State, written: Mapping[str, DeviceArray]) -> None:
        """Keep the states that a run wrote."""
        for name in written if self._defaults_on_device else ():
            self._defaults_on_device.pop(name, None)
        if self._changes_types:
            state.replace(written)
        else:
            state.held.update(written)

    def _default(self, name: str) -> Any:
        value = self.binding.defaults.get(name, self._presets.get(name))
        if value is None or isinstance(value, tuple | list):  # which is only a shape
            raise MissingValueError(f"'{name}' has no value: feed it with {advice('the call', '--input')}")
        return value

    def _hold_weights(self, state: State) -> None:
        loaded, defaults = self.loaded, self.binding.defaults
        changed = [
            (tensor, state.held.get(tensor.name))
            for tensor in self._weights
            if tensor.name not in loaded.weights
            or loaded.weights[tensor.name] is not state.held.get(tensor.name)
        ]
        loaded.runner.hold(
            {
                weight.name: defaults[weight.name] if fed is None else on_host(fed, weight)
                for weight, fed in changed
            }
        )
        loaded.weights.update((weight.name, fed) for weight, fed in changed)
        loaded.weights_version = state.weights_version
