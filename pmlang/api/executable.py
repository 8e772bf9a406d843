"""`pm.compile`, and the executable that it returns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pmlang.api.changing_sizes import OpenCalls, SizeHistory, Sizes, Sources
from pmlang.api.fallback import compile_with_fallback
from pmlang.api.feed_values import as_feed, content_of, merged, type_of
from pmlang.api.profile import Profile, Timing
from pmlang.api.snapshot import Snapshot
from pmlang.api.specialisation import Loaded, Specialisation
from pmlang.api.state import State
from pmlang.api.targets import TARGETS, devices_for, on_first_able
from pmlang.backends.planning.cache import digest
from pmlang.backends.planning.device import Device, DeviceArray, Feed, KernelInfo, Runner
from pmlang.errors import DTypeError, GraphError, UnknownNameError, advice
from pmlang.ir import Program, Role, Tensor
from pmlang.ir.definitions import for_call
from pmlang.ir.dtypes import FLOAT32, Array, DType, is_float, is_numeric, is_python_number
from pmlang.ir.sizes import least, most
from pmlang.lang.binding import Binding, default_outputs, descendants, to_program
from pmlang.lang.feeds import as_array, conform, on_host, resolve
from pmlang.lang.host import host_step
from pmlang.lang.node import Node
from pmlang.lang.structure import uncollected
from pmlang.lang.variables import as_dtype
from pmlang.passes.lowering import LoweredGraph, as_ordinary, whole_feeds
from pmlang.passes.optimise import Report, UnfoldableError
from pmlang.progress import working

# Past this many sets of shapes and types, or this much device memory besides the latest's, the oldest go.
MAX_SPECIALISATIONS = 64
MAX_SPARE_BYTES = 1 << 29
# Whatever stops a compilation with open sizes, the same with numbers may work, or will name them.
_REFUSALS: tuple[type[Exception], ...] = (Exception,)


def compile(
    graph: Node,
    outputs: str | Node | Sequence[str | Node] | None = None,
    target: str | Device = "auto",
    shapes: Mapping[str, Any] | None = None,
    dtype: Any = None,
    tune: bool = False,
    fast_math: bool = False,
    dynamic: str | Node | Sequence[str | Node] = (),
) -> Executable:
    """A graph as a function that runs on `target`: "gpu", "cpu", "reference" or "auto".

    `shapes` gives sizes, or the shapes of variables, ahead of the first call. `dtype` is the type of
    every floating-point array. With `tune`, schedules are timed on the device, and the best remembered.
    `fast_math` allows rewrites that may lose small values beside large ones, or turn a NaN into a number.
    A size is open, so that one compilation serves many values, once it has changed or if it is in `dynamic`.
    Weights are copied now. The graph is read for each new set of shapes, and an edit is then an error.
    """
    if not isinstance(graph, Node):
        raise GraphError(f"compile takes a graph, not {type(graph).__name__}")
    wanted = [outputs] if isinstance(outputs, str | Node) else outputs
    real = None if dtype is None else as_dtype(dtype)
    ordinary, wanted = as_ordinary(graph, wanted)
    for key in wanted or ():
        if isinstance(key, str) and key in ("auto", *TARGETS) and key not in ordinary.nodes:
            python = f"compile's second argument is its outputs; write target='{key}'"
            raise UnknownNameError(advice(python, f"--fetch names a node; write --target {key}"))
    kind: type[Executable] = Executable
    if any(isinstance(node, host_step) for node in descendants(ordinary)):
        from pmlang.api.stepped import SteppedExecutable  # which extends this module's class

        kind = SteppedExecutable
    sizes = [dynamic] if isinstance(dynamic, str | Node) else dynamic
    names = [size.name if isinstance(size, Node) else size for size in sizes]
    executable = kind(ordinary, wanted, devices_for(target), shapes, real, tune, fast_math, names)
    executable.lowered = graph if isinstance(graph, LoweredGraph) else None
    return executable


class Executable:
    """Call it with feeds. It compiles when first given some types and sizes, and keeps the graph's state."""

    def __init__(
        self,
        graph: Node,
        outputs: Sequence[str | Node] | None,
        devices: Sequence[Device],
        shapes: Mapping[str, Any] | None,
        dtype: DType | None,
        tune: bool,
        fast_math: bool,
        dynamic: Sequence[str] = (),
        parent: Executable | None = None,
    ) -> None:
        self.graph = graph
        self.lowered: LoweredGraph | None = None  # what the user compiled, if `graph` stands in for it
        self._snapshot: Snapshot = parent._snapshot if parent else Snapshot(graph)
        self._outputs = default_outputs(graph) if outputs is None else list(outputs)
        self._shapes, self._dtype, self._tune, self._devices = dict(shapes or {}), dtype, tune, devices
        self._fast_math = bool(fast_math)
        self._state: State = parent._state if parent else State(self._snapshot)
        self._unfolded: set[str] = set()  # the weights that nothing may be computed ahead from
        self._state_of_key: dict[Any, str | None] = {}
        self._static: dict[Hashable, tuple[Any, ...]] = {}
        self._specialisations: dict[Hashable, Specialisation] = {}
        self._history: SizeHistory = parent._history if parent else SizeHistory(graph, dynamic)
        self._defaults: dict[Tensor, Array] = {}  # converted once, so that programs can share their packing
        self._open: list[Specialisation] = []  # those with open sizes
        self._latest: Specialisation | None = None
        self.compilations = 0

    def __call__(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        """Run, wait, and return the outputs as NumPy arrays."""
        with self._state:
            chosen, values = self._prepare(feeds, named)
            results, states = chosen.loaded.runner.run(values, chosen.binding.outputs, chosen.binding.states)
            chosen.advance(self._state, states)
            return results

    def launch(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, DeviceArray]:
        """Start a run, and return its outputs on the device. `np.asarray` of one waits."""
        with self._state:
            chosen, values = self._prepare(feeds, named)
            binding = chosen.binding
            _, results = chosen.loaded.runner.run(values, (), tuple(binding.program.outputs))
            if not binding.states:
                return results
            chosen.advance(self._state, {name: results[name] for name in binding.states})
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
        if self._dtype is not None and is_float(array.dtype):
            array = conform(array, self._dtype, "the array")
        return self.device.put(array)

    @property
    def state(self) -> State:
        return self._state

    @property
    def device(self) -> Device:
        """Where the latest call ran, or else where the first will be tried."""
        return self._latest.loaded.device if self._latest else self._devices[0]

    @property
    def program(self) -> Program:
        """The Program of the latest call, or else of the declared shapes."""
        with self._state.lock:
            program = self._current().binding.program
            return for_call(program) if program.scope else program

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
        with self._state:
            chosen, values = self._prepare(feeds, named)
            runner = chosen.loaded.runner
            timings = map(Timing, runner.kernels, runner.profile(values, repeats=5))
            return Profile(chosen.loaded.device.name, tuple(timings))

    def _for_outputs(self, outputs: Sequence[Node]) -> Executable:
        """A plain executable of other nodes, with the same state, weights and open sizes."""
        settings = self._devices, self._shapes, self._dtype, self._tune, self._fast_math
        return Executable(self.graph, outputs, *settings, parent=self)

    def _current(self) -> Specialisation:
        with self._state.lock:
            if self._latest is None:
                with working("Compiling"):
                    self._latest = self._specialise(self._bind({}, FLOAT32), {})
            return self._latest

    def _node(self, key: Any) -> Node:
        return next(iter(resolve(self.graph, {key: None})))

    def _prepare(
        self, feeds: Mapping[Any, Any] | None, named: dict[str, Any]
    ) -> tuple[Specialisation, dict[str, Feed]]:
        """The specialisation for a call, and the values to run it on."""
        given = named if feeds is None else merged(feeds, named)
        if self.lowered is not None:
            given = whole_feeds(self.lowered, given)
        for key, value in given.items():
            if not isinstance(value, np.ndarray | DeviceArray) and not is_python_number(value):
                given[key] = as_feed(value, key)
            if key not in self._state_of_key:
                self._state_of_key[key] = self._state.names.get(self._node(key))
        if states := {name: given.pop(key) for key in list(given) if (name := self._state_of_key[key])}:
            with self._state.replaced_unless_refused(states):
                return Executable._prepare(self, given, {})
        chosen = self._choose(given)
        try:
            return chosen, chosen.values(given, self._state)
        except UnfoldableError as error:  # compile again, with those weights as ordinary inputs
            self._unfolded |= (error.weights - self._unfolded) or chosen.binding.defaults.keys()
            self._specialisations.clear()
            self._open.clear()
            self._latest = None
            return Executable._prepare(self, given, {})

    def _choose(self, given: Mapping[Any, Any]) -> Specialisation:
        types = (*[(key, type_of(value)) for key, value in given.items()], *self._state.held_types.items())
        static = self._static.get(types)
        chosen = None if static is None else self._specialisations.get(self._key(types, static, given))
        if chosen is None:
            chosen = self._add_specialisation(types, given)
        self._latest = chosen
        return chosen

    def _add_specialisation(self, types: Hashable, given: Mapping[Any, Any]) -> Specialisation:
        fed = {**self._state.held, **given}
        feeds = resolve(self.graph, fed)
        keys = dict(zip(feeds, fed))
        feeds = {**resolve(self.graph, self._state.initial), **feeds}  # so a first call is like the next
        sizes = self._history.sizes_in(feeds)
        chosen = self._among_open(given, feeds, sizes) or self._compile(given, feeds, sizes)
        built_in = [*map(self._node, chosen.binding.static), *(chosen.calls.sources if chosen.calls else ())]
        static = tuple(keys[node] for node in built_in if node in keys)
        # Other values may lead to other feeds being static, so the set only grows.
        static = self._static[types] = tuple(dict.fromkeys(self._static.get(types, ()) + static))
        self._specialisations[self._key(types, static, given)] = chosen
        for table in (self._specialisations, self._static):
            if len(table) > MAX_SPECIALISATIONS:
                del table[next(iter(table))]
        return chosen

    def _among_open(
        self, given: Mapping[Any, Any], feeds: Mapping[Node, Any], sizes: Sizes
    ) -> Specialisation | None:
        for own in self._open:
            values = own.calls and own.names == given.keys() and own.calls.values_for(feeds, sizes)
            if values and own.admits(given, self._state):
                return own.at(values)
        return None

    @working("Compiling")
    def _compile(self, given: Mapping[Any, Any], feeds: Mapping[Node, Any], sizes: Sizes) -> Specialisation:
        self._forget_beyond(MAX_SPARE_BYTES)
        refused = []
        if getattr(self.device, "takes_open_sizes", False):
            try:
                if chosen := self._compile_open(given, feeds, sizes):
                    return chosen
            except _REFUSALS:
                refused = self._history.to_open(sizes)
        chosen = self._specialise(self._bind(given, None), given)
        self._history.note_settings(feeds, list(map(self._node, chosen.binding.static)))
        self._history.give_up(refused)
        return chosen

    def _forget_beyond(self, room: int) -> None:
        """Weights that several programs share count once."""
        newest = [
            *filter(None, [self._latest]),
            *reversed(self._specialisations.values()),
            *reversed(self._open),
        ]
        arrays: dict[int, int] = {}
        kept: set[Runner] = set()
        for runner in dict.fromkeys(own.loaded.runner for own in newest):
            footprint = getattr(runner, "footprint", {})
            room += 0 if kept else sum(footprint.values())
            if sum((arrays | footprint).values()) <= room:
                arrays |= footprint
                kept.add(runner)
        self._open = [own for own in self._open if own.loaded.runner in kept]
        self._specialisations = {
            key: own for key, own in self._specialisations.items() if own.loaded.runner in kept
        }

    def _compile_open(
        self, given: Mapping[Any, Any], feeds: Mapping[Node, Any], sizes: Sizes
    ) -> Specialisation | None:
        if (found := self._history.bind(sizes, partial(self._bind, given, None))) is None:
            return None
        binding, sources = found
        chosen = self._specialise(binding, given)
        chosen.calls = OpenCalls.like(feeds, sizes, sources, binding, self.graph)
        self._history.give_up([source for source, size in sources.items() if least(size) == most(size)])
        self._open = [*self._open[1 - MAX_SPECIALISATIONS :], chosen]
        return chosen.at(chosen.calls.scope.values)

    def _key(self, types: Hashable, static: tuple[Any, ...], given: Mapping[Any, Any]) -> Hashable:
        """Calls of one form may need several specialisations, for integers of different ranges."""
        key = self._form(types, static, given)
        while (found := self._specialisations.get(key)) and not found.admits(given, self._state):
            key = (key,)
        return key

    def _form(self, types: Hashable, static: tuple[Any, ...], given: Mapping[Any, Any]) -> Hashable:
        if not static:
            return types
        values = [given[key] if key in given else self._state.held[key] for key in static]
        return types, static, *map(content_of, values)

    def _bind(self, given: Mapping[Any, Any], assumed: DType | None, sizes: Sources | None = None) -> Binding:
        self._snapshot.require_unedited()
        initial = self._state.initial if sizes else {}
        feeds, kept = {**initial, **self._state.held, **given}, self._snapshot.defaults
        binding = to_program(self.graph, self._outputs, feeds, self._shapes, self._dtype, assumed, sizes)
        defaulted = [tensor for tensor in binding.program.inputs if tensor.name in binding.defaults]
        for tensor in defaulted:
            if tensor not in self._defaults:
                self._defaults[tensor] = on_host(kept[self._node(tensor.name)], tensor)
        defaults = {tensor.name: self._defaults[tensor] for tensor in defaulted}
        program = replace(binding.program, fast_math=self._fast_math)
        return replace(binding, program=program, defaults=defaults)

    @uncollected()
    def _specialise(self, binding: Binding, given: Mapping[Any, Any]) -> Specialisation:
        program = binding.program
        # A state without an init_value may be fed with every call, so nothing is computed ahead from it.
        foldable = binding.defaults.keys() - self._unfolded
        roles = {
            tensor: Role.DATA if role is Role.WEIGHT and tensor.name not in foldable else role
            for tensor, role in program.inputs.items()
        }
        program = replace(program, inputs=roles)
        key_of = {self._node(key): key for key in given}
        keys = {
            tensor: tensor.name if tensor.name in given else key_of[node]
            for tensor in program.inputs
            if tensor.name not in binding.sizes
            if tensor.name in given or (node := self._node(tensor.name)) in key_of
        }
        chosen = Specialisation(replace(binding, program=program), self._load(program), keys, self._shapes)
        chosen.names = frozenset(given)
        return chosen

    def _load(self, program: Program) -> Loaded:
        name = digest(program)
        others = [*self._specialisations.values(), *filter(None, [self._latest])]
        for other in others:
            if other.loaded.digest == name and not program.scope:
                return other.loaded
        self.compilations += 1
        return on_first_able(
            [own for own in self._devices if not program.scope or getattr(own, "takes_open_sizes", False)],
            program,
            lambda device: Loaded(name, device, compile_with_fallback(device, program, self._tune)),
        )
