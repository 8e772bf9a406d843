"""`pm.compile`, and the executable that it returns."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pmlang.api.feed_values import content_of, fitted, type_of
from pmlang.api.profile import Profile, Timing
from pmlang.api.snapshot import Snapshot
from pmlang.api.targets import devices_for
from pmlang.backends.kernel.cache import digest
from pmlang.backends.kernel.device import Device, DeviceArray, Feed, KernelInfo, Runner, UnfoldableError
from pmlang.errors import DTypeError, FeedError, GraphError, LimitError, UnknownNameError, UnsupportedError
from pmlang.ir import Program, Role, Tensor
from pmlang.ir.dtypes import FLOAT32, Array, DType, is_numeric, is_python_number
from pmlang.lang.binding import Binding, default_outputs, descendants, to_program
from pmlang.lang.elaboration import Elaboration
from pmlang.lang.feeds import as_array, conform, on_host, resolve
from pmlang.lang.host_steps import host_step
from pmlang.lang.node import Node
from pmlang.lang.structure import uncollected
from pmlang.lang.variables import as_dtype
from pmlang.lang.variables import state as StateNode
from pmlang.passes.lowering import LoweredGraph, as_ordinary, whole_feeds
from pmlang.passes.optimise import Report

# Past this many sets of shapes and types, the oldest is forgotten, with its device memory.
MAX_SPECIALISATIONS = 64


def compile(
    graph: Node,
    outputs: str | Node | Sequence[str | Node] | None = None,
    target: str | Device = "auto",
    shapes: Mapping[str, Any] | None = None,
    dtype: Any = None,
    tune: bool = False,
) -> Executable:
    """A graph as a function that runs on `target`: "gpu", "cpu", "reference" or "auto".

    `shapes` gives sizes, or the shapes of variables, ahead of the first call. `dtype` is the type of
    every floating-point array. With `tune`, schedules are timed on the device, and the best remembered.
    Weights are copied now. The graph is read for each new set of shapes, and an edit is then an error.
    """
    if not isinstance(graph, Node):
        raise GraphError(f"compile takes a graph, not {type(graph).__name__}")
    wanted = [outputs] if isinstance(outputs, str | Node) else outputs
    real = None if dtype is None else as_dtype(dtype)
    ordinary, wanted = as_ordinary(graph, wanted)
    kind: type[Executable] = Executable
    if any(isinstance(node, host_step) for node in descendants(ordinary)):
        kind = importlib.import_module("pmlang.api.host_steps").SteppedExecutable
    executable = kind(ordinary, wanted, devices_for(target), shapes, real, tune)
    executable.lowered = graph if isinstance(graph, LoweredGraph) else None
    return executable


@dataclass
class _Loaded:
    """A compiled program, and the weights that it was last given."""

    digest: str
    device: Device
    runner: Runner
    weights: dict[str, Any] = field(default_factory=dict)
    version: int = -1


@dataclass
class _Specialisation:
    """What serves calls with one set of names, shapes, types and static values."""

    binding: Binding
    loaded: _Loaded
    fed: list[tuple[Any, Tensor]]  # the inputs that a call gives, each with its key in the call
    resident: list[Tensor]  # those that come from the state, or from a default
    weights: list[Tensor]
    changes_types: bool  # whether a state comes out in another type than it went in
    defaults: dict[str, Feed] = field(default_factory=dict)


class Executable:
    """Call it with feeds. It compiles once for each set of shapes and types, and keeps the graph's state."""

    def __init__(
        self,
        graph: Node,
        outputs: Sequence[str | Node] | None,
        devices: Sequence[Device],
        shapes: Mapping[str, Any] | None,
        dtype: DType | None,
        tune: bool,
    ) -> None:
        self.graph = graph
        self.lowered: LoweredGraph | None = None  # what the user compiled, if `graph` stands in for it
        self._snapshot = Snapshot(graph)
        self._outputs = default_outputs(graph) if outputs is None else list(outputs)
        self._shapes, self._dtype, self._tune, self._devices = dict(shapes or {}), dtype, tune, devices
        self._lock = threading.RLock()
        self._held: dict[str, Any] = {}  # the states that were fed or written
        self._held_types: dict[str, Hashable] = {}
        self._weights_version = 0
        self._folds_weights = True
        self._state_of_key: dict[Any, str | None] = {}
        self._static: dict[Hashable, tuple[Any, ...]] = {}
        self._specialisations: dict[Hashable, _Specialisation] = {}
        self._latest: _Specialisation | None = None

    def __call__(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        """Run, wait, and return the outputs as NumPy arrays."""
        with self._lock:
            chosen, values = self._prepare(feeds, named)
            results, states = chosen.loaded.runner.run(values, chosen.binding.outputs, chosen.binding.states)
            self._advance(chosen, states)
            return results

    def launch(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, DeviceArray]:
        """Start a run, and return its outputs on the device. `np.asarray` of one waits."""
        with self._lock:
            chosen, values = self._prepare(feeds, named)
            binding = chosen.binding
            _, results = chosen.loaded.runner.run(values, (), tuple(binding.program.outputs))
            if not binding.states:
                return results
            self._advance(chosen, {name: results[name] for name in binding.states})
            return {name: results[name] for name in binding.outputs}

    def wait(self) -> None:
        """Return when every launched run has ended."""
        for device in self._devices:
            device.wait()

    def put(self, values: Any) -> DeviceArray:
        """A copy of an array on the device, to be fed any number of times."""
        array = as_array(values, "the array")
        if not is_numeric(array.dtype):
            raise DTypeError(f"only numbers can be put on a device, not {array.dtype} values")
        if self._dtype is not None and array.dtype.kind == "f":
            array = conform(array, self._dtype, "the array")
        return self.device.put(array)

    @property
    def state(self) -> State:
        return State(self)

    @property
    def device(self) -> Device:
        """Where the latest call ran, or else where the first will be tried."""
        return self._latest.loaded.device if self._latest else self._devices[0]

    @property
    def program(self) -> Program:
        """The Program of the latest call, or else of the declared shapes."""
        return self._current().binding.program

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        """The kernels of the latest call, or else of the declared shapes, in the order that they run."""
        return self._current().loaded.runner.kernels

    @property
    def report(self) -> Report | None:
        """Which of the optimiser's rules fired and what they saved; None on the reference target."""
        return self._current().loaded.runner.report

    def profile(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> Profile:
        """Time each kernel on these feeds. No state is written."""
        with self._lock:
            chosen, values = self._prepare(feeds, named)
            runner = chosen.loaded.runner
            timings = map(Timing, runner.kernels, runner.profile(values, repeats=5))
            return Profile(chosen.loaded.device.name, tuple(timings))

    def _current(self) -> _Specialisation:
        with self._lock:
            if self._latest is None:
                self._latest = self._specialise(self._bind({}, FLOAT32), {})
            return self._latest

    @cached_property
    def _states(self) -> dict[str, StateNode]:
        path = Elaboration(self.graph, {}).path
        return {path(node): node for node in self._snapshot.nodes if isinstance(node, StateNode)}

    @cached_property
    def _state_names(self) -> dict[Node, str]:
        return {node: name for name, node in self._states.items()}

    def _node(self, key: Any) -> Node:
        return next(iter(resolve(self.graph, {key: None})))

    def _prepare(
        self, feeds: Mapping[Any, Any] | None, named: dict[str, Any]
    ) -> tuple[_Specialisation, dict[str, Feed]]:
        """The specialisation for a call, and the values to run it on."""
        given = named if feeds is None else _merged(feeds, named)
        if self.lowered is not None:
            given = whole_feeds(self.lowered, given)
        for key, value in given.items():
            if not isinstance(value, np.ndarray | DeviceArray) and not is_python_number(value):
                given[key] = _as_feed(value, key)
            if key not in self._state_of_key:
                self._state_of_key[key] = self._state_names.get(self._node(key))
        if states := {name: given.pop(key) for key in list(given) if (name := self._state_of_key[key])}:
            before = dict(self._held), dict(self._held_types)
            try:
                self._replace_states(states)
                chosen = self._choose(given)
            except Exception:  # a value that doesn't fit must not displace one that did
                self._held, self._held_types = before
                self._latest = None
                raise
        else:
            chosen = self._choose(given)
        try:
            return chosen, self._values(chosen, given)
        except UnfoldableError:  # compile again, with the weights as ordinary inputs
            self._folds_weights = False
            self._specialisations.clear()
            self._latest = None
            return self._prepare(given, {})

    def _replace_states(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._held[name] = np.array(value) if isinstance(value, np.ndarray) else value
            self._held_types[name] = type_of(value)
            self._weights_version += not self._states[name].writes

    def _choose(self, given: Mapping[Any, Any]) -> _Specialisation:
        types = (*[(key, type_of(value)) for key, value in given.items()], *self._held_types.items())
        static = self._static.get(types)
        chosen = None if static is None else self._specialisations.get(self._key(types, static, given))
        if chosen is None:
            binding = self._bind(given, None)
            keys = {self._node(key): key for key in [*given, *self._held]}
            static = tuple(keys[node] for node in map(self._node, binding.static) if node in keys)
            # Other values may lead to other feeds being static, so the set only grows.
            static = self._static[types] = tuple(dict.fromkeys(self._static.get(types, ()) + static))
            chosen = self._specialisations[self._key(types, static, given)] = self._specialise(binding, given)
            if len(self._specialisations) > MAX_SPECIALISATIONS:
                del self._specialisations[next(iter(self._specialisations))]
        self._latest = chosen
        return chosen

    def _key(self, types: Hashable, static: tuple[Any, ...], given: Mapping[Any, Any]) -> Hashable:
        if not static:
            return types
        return types, static, *(content_of(given[key] if key in given else self._held[key]) for key in static)

    def _bind(self, given: Mapping[Any, Any], assumed: DType | None) -> Binding:
        self._snapshot.require_unedited()
        feeds, kept = {**self._held, **given}, self._snapshot.defaults
        binding = to_program(self.graph, self._outputs, feeds, self._shapes, self._dtype, assumed)
        defaulted = [each for each in binding.program.inputs if each.name in binding.defaults]
        return replace(
            binding, defaults={each.name: on_host(kept[self._node(each.name)], each) for each in defaulted}
        )

    @uncollected()
    def _specialise(self, binding: Binding, given: Mapping[Any, Any]) -> _Specialisation:
        program = binding.program
        # A state without an init_value may be fed with every call, so nothing is computed ahead from it.
        foldable = binding.defaults if self._folds_weights else {}
        roles = {
            tensor: Role.DATA if role is Role.WEIGHT and tensor.name not in foldable else role
            for tensor, role in program.inputs.items()
        }
        weights = [tensor for tensor, role in roles.items() if role is Role.WEIGHT]
        keys = {self._node(key): key for key in given}
        fed, resident = [], []
        for tensor in (tensor for tensor, role in roles.items() if role is not Role.WEIGHT):
            key = tensor.name if tensor.name in given else keys.get(self._node(tensor.name))
            if key is None:
                resident.append(tensor)
            else:
                fed.append((key, tensor))
        changes_types = any(
            roles[tensor] is Role.SCALAR or tensor.dtype != program.outputs[tensor.name].dtype
            for tensor in resident
            if tensor.name in binding.states
        )
        loaded = self._load(replace(program, inputs=roles))
        return _Specialisation(binding, loaded, fed, resident, weights, changes_types)

    def _load(self, program: Program) -> _Loaded:
        name = digest(program)
        others = [*self._specialisations.values(), *filter(None, [self._latest])]
        for other in others:
            if other.loaded.digest == name:
                return other.loaded
        for device in self._devices:
            try:
                return _Loaded(name, device, device.compile(program, self._tune))
            except (UnsupportedError, LimitError):
                if device is self._devices[-1]:
                    raise
        raise AssertionError("there is always a device")

    def _values(self, chosen: _Specialisation, given: Mapping[Any, Any]) -> dict[str, Feed]:
        loaded, device = chosen.loaded, chosen.loaded.device
        if loaded.version != self._weights_version:
            self._hold_weights(chosen)
        values = {tensor.name: fitted(given[key], tensor, device) for key, tensor in chosen.fed}
        for tensor in chosen.resident:
            name = tensor.name
            store = self._held if name in self._held else chosen.defaults
            value = store[name] if name in store else self._default(chosen, name)
            values[name] = fitted(value, tensor, device)
            if (
                isinstance(values[name], np.ndarray)
                and chosen.binding.program.inputs[tensor] is not Role.SCALAR
            ):
                values[name] = store[name] = device.put(values[name])
        return values

    def _default(self, chosen: _Specialisation, name: str) -> Any:
        if name in chosen.binding.defaults:
            return chosen.binding.defaults[name]
        value = self._shapes.get(name)
        if value is None or isinstance(value, tuple | list):
            raise FeedError(f"'{name}' has no value: feed it with the call")
        return value

    def _hold_weights(self, chosen: _Specialisation) -> None:
        loaded, defaults = chosen.loaded, chosen.binding.defaults
        changed = [
            (tensor, self._held.get(tensor.name))
            for tensor in chosen.weights
            if tensor.name not in loaded.weights
            or loaded.weights[tensor.name] is not self._held.get(tensor.name)
        ]
        loaded.runner.hold(
            {each.name: defaults[each.name] if fed is None else on_host(fed, each) for each, fed in changed}
        )
        loaded.weights.update((each.name, fed) for each, fed in changed)
        loaded.version = self._weights_version

    def _advance(self, chosen: _Specialisation, states: Mapping[str, DeviceArray]) -> None:
        for name in states if chosen.defaults else ():
            chosen.defaults.pop(name, None)  # the device's copy of an initial value has served
        if chosen.changes_types:
            self._replace_states(states)
        else:
            self._held.update(states)


class State(Mapping[str, Array]):
    """The current value of each state, read from the device on request. Assigning replaces one."""

    def __init__(self, owner: Executable) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Array:
        owner = self._owner
        with owner._lock:
            value = owner._held.get(name, owner._snapshot.defaults.get(self._variable(name)))
        if value is None:
            raise UnknownNameError(
                f"the state '{name}' has no value yet: it has no init_value and wasn't fed"
            )
        return value.numpy() if isinstance(value, DeviceArray) else np.array(value)

    def __setitem__(self, name: str, value: Any) -> None:
        self._variable(name)
        with self._owner._lock:
            self._owner._replace_states({name: _as_feed(value, name)})

    def _variable(self, name: str) -> StateNode:
        if name not in self._owner._states:
            raise UnknownNameError.among(name, self._owner._states, "the graph has no state")
        return self._owner._states[name]

    def __contains__(self, name: object) -> bool:
        variable = self._owner._states.get(str(name))
        return name in self._owner._held or variable in self._owner._snapshot.defaults

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._owner._states if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _merged(feeds: Mapping[Any, Any], named: Mapping[str, Any]) -> dict[Any, Any]:
    if not isinstance(feeds, Mapping):
        raise FeedError(
            f"feeds are given by name, as in exe(x=a) or exe({{'x': a}}), not as {type(feeds).__name__}"
        )
    for name in named:
        if name in feeds:
            raise FeedError(f"'{name}' is given a value twice")
    return {**feeds, **named}


def _as_feed(value: Any, key: Any) -> Any:
    """Sequences and other libraries' arrays become NumPy's. Other objects stay, for host-only nodes."""
    if isinstance(value, DeviceArray) or not (isinstance(value, list | tuple) or hasattr(value, "__array__")):
        return value
    return as_array(value, getattr(key, "name", key))
