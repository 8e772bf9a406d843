"""An executable's programs: which serves a call, where its inputs come from, and which are dropped."""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from pmlang.api.changing_sizes import OpenCalls, SizeHistory, Sizes, Sources
from pmlang.api.state import State, content_of, fitted, type_of
from pmlang.api.targets import compile_with_fallback, on_first_able
from pmlang.backends.planning.cache import digest
from pmlang.backends.planning.device import Device, DeviceArray, Feed, Runner
from pmlang.errors import MissingValueError, PmlangError, advice
from pmlang.ir import Program, Role, Tensor
from pmlang.ir.dtypes import FLOAT32, Array, DType
from pmlang.ir.sizes import least, most
from pmlang.lang.binding import Binding, to_program
from pmlang.lang.feeds import on_host, resolve
from pmlang.lang.node import Node
from pmlang.lang.structure import uncollected
from pmlang.passes.optimise import UnfoldableError
from pmlang.progress import working

# Past this many sets of shapes and types, or this much device memory besides the latest's, the oldest go.
MAX_SPECIALISATIONS = 64
MAX_SPARE_BYTES = 1 << 29
_MAX_SUPERSEDED_BYTES = 1 << 24
_PLAIN = (np.ndarray, np.generic, DeviceArray, int, float, complex)


@dataclass(frozen=True)
class Settings:
    """What `pm.compile` was given."""

    graph: Node
    outputs: Sequence[str | Node]
    devices: Sequence[Device]
    shapes: Mapping[str, Any]
    dtype: DType | None
    tune: bool
    fast_math: bool


def node_of(graph: Node, key: Any) -> Node:
    """The node that a feed's key stands for."""
    return next(iter(resolve(graph, {key: None})))


@dataclass
class Loaded:
    """A compiled program, and the weights that it was last given. Specialisations may share one."""

    program: Program
    device: Device
    runner: Runner
    weights: dict[str, Any] = field(default_factory=dict)
    weights_version: int = -1


class Specialisation:
    """What serves the calls that have one set of names, shapes, types and static values.

    `keys` has the key in a call of each input that the call gives. `presets` are values given at compiling.
    One with open sizes has the `calls` that it could serve, and a copy for each set of their values.
    """

    calls: OpenCalls | None = None
    sizes: tuple[int, ...] = ()
    built_for: Sizes | None = None  # the sizes of its call, if none is open
    names: frozenset[Any] = frozenset()  # the keys that its calls give
    static: Collection[Any] = ()  # the keys and states whose values choose it

    def __init__(
        self, binding: Binding, loaded: Loaded, keys: Mapping[Tensor, Any], presets: Mapping[str, Any]
    ) -> None:
        self.binding, self.loaded = binding, loaded
        roles, outputs = binding.program.inputs, binding.program.outputs
        self._weights = [tensor for tensor, role in roles.items() if role is Role.WEIGHT]
        self.fed = {key: tensor for tensor, key in keys.items()}
        self.resident = {
            tensor.name: tensor
            for tensor, role in roles.items()
            if role is not Role.WEIGHT and tensor not in keys and tensor.name not in binding.sizes
        }
        self.retyped = [  # the states whose new values aren't like the old
            name
            for name in binding.states
            if (old := self.resident.get(name))
            if roles[old] is Role.SCALAR
            or (old.shape, old.dtype) != (outputs[name].shape, outputs[name].dtype)
        ]
        self._presets = presets
        self._defaults_on_device: dict[str, Feed] = {}

    def at(self, sizes: tuple[int, ...]) -> Specialisation:
        sized = copy.copy(self)
        sized.sizes = sizes
        return sized

    def supersedes(self, other: Specialisation, sizes: Sizes) -> bool:
        """Whether it serves the sizes of one that holds too much to be kept for its slightly better speed."""
        if self.calls is None or other.built_for is None or other.built_for.keys() != sizes.keys():
            return False
        values = {size: other.built_for[source] for source, size in self.calls.sources.items()}
        return (
            sum(other.loaded.runner.footprint.values()) > _MAX_SUPERSEDED_BYTES
            and all(other.built_for[source] == sizes[source] for source in sizes.keys() - self.calls.sources)
            and self.calls.scope.admits(tuple(values[size] for size in self.calls.scope.variables))
        )

    def admits(self, given: Mapping[Any, Any], state: State) -> bool:
        """Whether a call's Python integers lead to the types that the program was made with."""
        guards = self.binding.guards
        if not guards.ranges:
            return True
        held = {tensor: state.held[tensor.name] for tensor in guards.values if tensor.name in state.held}
        fed = {tensor: given[key] for key, tensor in self.fed.items() if tensor in guards.values}
        return guards.hold_for(held | fed)

    def values(self, given: Mapping[Any, Any], state: State) -> dict[str, Feed]:
        """What the runner takes for a call. Whatever the call doesn't give stays on the device."""
        device = self.loaded.device
        if self.calls:
            self.calls.scope.bind(self.sizes)
        if self.loaded.weights_version != state.weights_version:
            self._hold_weights(state)
        values = {tensor.name: fitted(given[key], tensor, device) for key, tensor in self.fed.items()}
        for name, tensor in self.resident.items():
            store = state.held if name in state.held else self._defaults_on_device
            value = fitted(store[name] if name in store else self._default(name), tensor, device)
            is_number = self.binding.program.inputs[tensor] is Role.SCALAR
            if isinstance(value, np.ndarray) and not is_number and name not in state.lent:
                if name in self.binding.states:
                    value = state.placed(name, value, device)
                else:
                    value = store[name] = device.put(value)
            values[name] = value
        for name, size in self.binding.sizes.items():
            values[name] = np.array(size.value, np.int64)
        return values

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


class PreparedCall:
    """A call's specialisation, and the few tests that show the next call to have the same one.

    `state_keys` has the key in the call of each state that it feeds.
    """

    def __init__(self, chosen: Specialisation, state: State, state_keys: Mapping[str, Any]) -> None:
        self._chosen, self._state, self._state_keys = chosen, state, state_keys
        self.runner, self.outputs, self.states = (
            chosen.loaded.runner,
            chosen.binding.outputs,
            chosen.binding.states,
        )
        # The states whose types may differ after the call.
        self.typed = [*chosen.retyped, *(name for name in state_keys if name in self.states)]

    def remember(self, given: Mapping[Any, Any], values: Mapping[str, Feed]) -> bool:
        """Note what the call is like, if another can take the same way to its values."""
        chosen, state, fed_states = self._chosen, self._state, self._state_keys
        self._carried = [name for name in self.states if name in chosen.resident and name not in fed_states]
        if any(name not in self.states or name in chosen.static for name in fed_states) or any(
            name not in state.held or name in chosen.static for name in self._carried
        ):
            return False
        tensors = chosen.fed | {key: chosen.resident.get(name) for name, key in fed_states.items()}
        self._arrays: list[tuple[Any, str, tuple[int, ...], DType]] = []  # which the runner takes as they are
        self._settings: list[tuple[Any, int]] = []  # the integers that may have been built in
        self._others: list[tuple[Any, Tensor | None, type, Hashable]] = []
        for key, value in given.items():
            tensor = tensors.get(key)
            if isinstance(value, int) and (key in chosen.static or key not in chosen.fed):
                self._settings.append((key, value))
            elif key in chosen.static or not isinstance(value, _PLAIN):
                return False
            elif tensor and type(value) is np.ndarray and values[tensor.name] is value:
                self._arrays.append((key, tensor.name, value.shape, value.dtype))
            else:
                self._others.append((key, tensor, type(value), type_of(value)))
        changing = {*self._carried, *(name for _, name, _, _ in self._arrays)}
        changing |= {tensor.name for _, tensor, _, _ in self._others if tensor}
        self._fixed = {name: value for name, value in values.items() if name not in changing}
        self._version, self._count = state.version, len(given)
        return True

    def values_if_alike(self, given: Mapping[Any, Any]) -> dict[str, Feed] | None:
        """What the runner takes for a call, if it is like the one that was remembered."""
        if len(given) != self._count or self._state.version != self._version:
            return None
        values = self._fixed.copy()
        for key, name, shape, dtype in self._arrays:
            values[name] = value = given.get(key)
            if type(value) is not np.ndarray or value.shape != shape or value.dtype is not dtype:
                return None
        for key, number in self._settings:
            if type(value := given.get(key)) is not type(number) or value != number:
                return None
        for key, tensor, kind, form in self._others:
            if type(value := given.get(key)) is not kind or type_of(value) != form:
                return None
            if tensor:
                values[tensor.name] = fitted(value, tensor, self._chosen.loaded.device)
        if self._others and not self._chosen.admits(given, self._state):
            return None
        for name in self._carried:
            values[name] = self._state.held[name]
        return values


class Specialisations:
    """Those of one executable. Executables for other outputs of its graph may share `state` and `history`."""

    def __init__(self, settings: Settings, state: State, history: SizeHistory) -> None:
        self.settings, self.state, self.history = settings, state, history
        self.compilations = 0
        self._node = partial(node_of, settings.graph)
        self._unfolded: set[str] = set()  # the weights that nothing may be computed ahead from
        self._static: dict[
            Hashable, tuple[Any, ...]
        ] = {}  # the keys whose values matter, by the feeds' types
        self._by_key: dict[Hashable, Specialisation] = {}
        self._open: list[Specialisation] = []  # those with open sizes
        self._defaults: dict[Tensor, Array] = {}  # converted once, so that programs can share their packing
        self._latest: Specialisation | None = None

    @property
    def device(self) -> Device:
        return self._latest.loaded.device if self._latest else self.settings.devices[0]

    def current(self) -> Specialisation:
        """That of the latest call, or else of the declared shapes."""
        with self.state.lock:
            if self._latest is None:
                with working("Compiling"):
                    self._latest = self._specialise(self._bind({}, FLOAT32), {})
            return self._latest

    def prepare(self, given: Mapping[Any, Any]) -> tuple[Specialisation, dict[str, Feed]]:
        """The one for a call that feeds no state, and the values to run it on."""
        types = (*[(key, type_of(value)) for key, value in given.items()], *self.state.held_types.items())
        static = self._static.get(types)
        chosen = None if static is None else self._by_key.get(self._key(types, static, given))
        chosen = self._latest = chosen or self._add(types, given)
        chosen.static = self._static[types]
        try:
            return chosen, chosen.values(given, self.state)
        except UnfoldableError as error:  # compile again, with those weights as ordinary inputs
            self._unfolded |= (error.weights - self._unfolded) or chosen.binding.defaults.keys()
            self._by_key, self._open, self._latest = {}, [], None
            return self.prepare(given)

    def _key(self, types: Hashable, static: tuple[Any, ...], given: Mapping[Any, Any]) -> Hashable:
        """Calls of one form may need several specialisations, for integers of different ranges."""
        values = [given[key] if key in given else self.state.held[key] for key in static]
        key: Hashable = (types, static, *map(content_of, values))
        while (found := self._by_key.get(key)) and not found.admits(given, self.state):
            key = (key,)
        return key

    def _add(self, types: Hashable, given: Mapping[Any, Any]) -> Specialisation:
        graph, fed = self.settings.graph, {**self.state.held, **given}
        feeds = resolve(graph, fed)
        keys = dict(zip(feeds, fed))
        feeds = {**resolve(graph, self.state.initial), **feeds}  # so a first call is like the next
        sizes = self.history.sizes_in(feeds)
        chosen = self._among_open(given, feeds, sizes) or self._compile(given, feeds, sizes)
        built_in = [*map(self._node, chosen.binding.static), *(chosen.calls.sources if chosen.calls else ())]
        static = tuple(keys[node] for node in built_in if node in keys)
        # Other values may lead to other feeds being static, so the set only grows.
        static = self._static[types] = tuple(dict.fromkeys(self._static.get(types, ()) + static))
        self._by_key[self._key(types, static, given)] = chosen
        for table in (self._by_key, self._static):
            if len(table) > MAX_SPECIALISATIONS:
                del table[next(iter(table))]
        return chosen

    def _among_open(
        self, given: Mapping[Any, Any], feeds: Mapping[Node, Any], sizes: Sizes
    ) -> Specialisation | None:
        for known in self._open:
            values = known.calls and known.names == given.keys() and known.calls.values_for(feeds, sizes)
            if values and known.admits(given, self.state):
                return known.at(values)
        return None

    @working("Compiling")
    def _compile(self, given: Mapping[Any, Any], feeds: Mapping[Node, Any], sizes: Sizes) -> Specialisation:
        self._forget_beyond(MAX_SPARE_BYTES)
        refused = []
        if self.device.takes_open_sizes:
            try:
                if chosen := self._compile_open(given, feeds, sizes):
                    return chosen
            except PmlangError:  # the same with numbers may be within a limit, or else its error names them
                refused = self.history.to_open(sizes)
        chosen = self._specialise(self._bind(given, None), given)
        chosen.built_for = sizes
        self.history.note_settings(feeds, list(map(self._node, chosen.binding.static)))
        self.history.give_up(refused)
        return chosen

    def _forget_beyond(self, room: int) -> None:
        """Drop the oldest that don't fit beside the latest. Weights that several share count once."""
        newest = [*filter(None, [self._latest]), *reversed(self._by_key.values()), *reversed(self._open)]
        arrays: dict[int, int] = {}
        kept: set[Runner] = set()
        for runner in dict.fromkeys(known.loaded.runner for known in newest):
            footprint = dict(runner.footprint)
            room += 0 if kept else sum(footprint.values())
            if sum((arrays | footprint).values()) <= room:
                arrays |= footprint
                kept.add(runner)
        self._open = [known for known in self._open if known.loaded.runner in kept]
        self._by_key = {key: known for key, known in self._by_key.items() if known.loaded.runner in kept}

    def _compile_open(
        self, given: Mapping[Any, Any], feeds: Mapping[Node, Any], sizes: Sizes
    ) -> Specialisation | None:
        if (found := self.history.bind(sizes, partial(self._bind, given, None))) is None:
            return None
        binding, sources = found
        chosen = self._specialise(binding, given)
        chosen.calls = OpenCalls.like(feeds, sizes, sources, binding, self.settings.graph)
        self.history.give_up([source for source, size in sources.items() if least(size) == most(size)])
        self._open = [*self._open[1 - MAX_SPECIALISATIONS :], chosen]
        values = chosen.calls.scope.values
        self._by_key = {
            key: known for key, known in self._by_key.items() if not chosen.supersedes(known, sizes)
        }
        return chosen.at(values)

    def _bind(self, given: Mapping[Any, Any], assumed: DType | None, sizes: Sources | None = None) -> Binding:
        settings, state = self.settings, self.state
        state.snapshot.require_unedited()
        feeds = {**(state.initial if sizes else {}), **state.held, **given}
        binding = to_program(
            settings.graph, settings.outputs, feeds, settings.shapes, settings.dtype, assumed, sizes
        )
        defaulted = [tensor for tensor in binding.program.inputs if tensor.name in binding.defaults]
        for tensor in defaulted:
            if tensor not in self._defaults:
                self._defaults[tensor] = on_host(state.snapshot.defaults[self._node(tensor.name)], tensor)
        defaults = {tensor.name: self._defaults[tensor] for tensor in defaulted}
        program = replace(binding.program, fast_math=settings.fast_math)
        return replace(binding, program=program, defaults=defaults)

    @uncollected()
    def _specialise(self, binding: Binding, given: Mapping[Any, Any]) -> Specialisation:
        # A state without an init_value may be fed with every call, so nothing is computed ahead from it.
        foldable = binding.defaults.keys() - self._unfolded
        roles = {
            tensor: Role.DATA if role is Role.WEIGHT and tensor.name not in foldable else role
            for tensor, role in binding.program.inputs.items()
        }
        program = replace(binding.program, inputs=roles)
        key_of = {self._node(key): key for key in given}
        keys = {
            tensor: tensor.name if tensor.name in given else key_of[node]
            for tensor in program.inputs
            if tensor.name not in binding.sizes
            if tensor.name in given or (node := self._node(tensor.name)) in key_of
        }
        chosen = Specialisation(
            replace(binding, program=program), self._load(program), keys, self.settings.shapes
        )
        chosen.names = frozenset(given)
        return chosen

    def _load(self, program: Program) -> Loaded:
        for known in () if program.scope else [*self._by_key.values(), *filter(None, [self._latest])]:
            if digest(known.loaded.program) == digest(program):
                return known.loaded
        self.compilations += 1
        return on_first_able(
            [device for device in self.settings.devices if not program.scope or device.takes_open_sizes],
            program,
            lambda device: Loaded(
                program, device, compile_with_fallback(device, program, self.settings.tune)
            ),
        )
