"""`pm.compile`, and the executable that it returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pmlang.api.changing_sizes import SizeHistory
from pmlang.api.specialisation import PreparedCall, Settings, Specialisations, node_of
from pmlang.api.state import State, as_feed, merged
from pmlang.api.targets import TARGETS, devices_for
from pmlang.backends.planning.device import Device, DeviceArray, Feed, HostArray, KernelInfo
from pmlang.errors import DTypeError, GraphError, UnknownNameError, advice
from pmlang.ir import Program
from pmlang.ir.definitions import for_call
from pmlang.ir.dtypes import Array, is_float, is_numeric
from pmlang.lang.binding import default_outputs, descendants
from pmlang.lang.feeds import as_array, conform
from pmlang.lang.host import host_step
from pmlang.lang.node import Node
from pmlang.lang.variables import as_dtype
from pmlang.passes.lowering import LoweredGraph, as_ordinary, whole_feeds
from pmlang.passes.optimise import Report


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
    sizes = [dynamic] if isinstance(dynamic, str | Node) else dynamic
    history = SizeHistory(ordinary, [size.name if isinstance(size, Node) else size for size in sizes])
    fetched = default_outputs(ordinary) if wanted is None else list(wanted)
    settings = Settings(
        ordinary, fetched, devices_for(target), dict(shapes or {}), real, tune, bool(fast_math)
    )
    programs = Specialisations(settings, State(ordinary), history)
    kind: type[Executable] = Executable
    if any(isinstance(node, host_step) for node in descendants(ordinary)):
        from pmlang.api.stepped import SteppedExecutable  # which extends this module's class

        kind = SteppedExecutable
    return kind(programs, graph if isinstance(graph, LoweredGraph) else None)


class Executable:
    """Call it with feeds. It compiles when first given some types and sizes, and keeps the graph's state."""

    def __init__(self, programs: Specialisations, lowered: LoweredGraph | None = None) -> None:
        self.graph, self._programs, self._state = programs.settings.graph, programs, programs.state
        self.lowered = lowered  # what the user compiled, if `graph` stands in for it
        self._state_of_key: dict[Any, str | None] = {}
        self._last: PreparedCall | None = None

    def __call__(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        """Run, wait, and return the outputs as NumPy arrays."""
        with self._state.lock:
            call, values = self._prepare(named if feeds is None else merged(feeds, named))
            results, states = call.runner.run(values, call.outputs, call.states)
            if states:
                self._state.advance(states, call.typed)
            return results

    def launch(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> dict[str, DeviceArray]:
        """Start a run, and return its outputs on the device. `np.asarray` of one waits."""
        with self._state.lock:
            call, values = self._prepare(merged(feeds, named))
            _, results = call.runner.run(values, (), tuple(dict.fromkeys(call.outputs + call.states)))
            self._state.advance({name: results[name] for name in call.states}, call.typed)
            for name in call.outputs:
                if isinstance(array := results[name], HostArray):
                    array.is_private = False
            return {name: results[name] for name in call.outputs}

    def wait(self) -> None:
        """Return when every launched run has ended."""
        for device in self._programs.settings.devices:
            device.wait()

    def put(self, values: Any) -> DeviceArray:
        """A copy of an array on the device, to be fed any number of times."""
        array, real = as_array(values, "the array"), self._programs.settings.dtype
        if not is_numeric(array.dtype):
            raise DTypeError(f"only numbers can be put on a device, not {array.dtype} values")
        if real is not None and is_float(array.dtype):
            array = conform(array, real, "the array")
        return self.device.put(array)

    @property
    def state(self) -> State:
        return self._state

    @property
    def device(self) -> Device:
        """Where the latest call ran, or else where the first will be tried."""
        return self._programs.device

    @property
    def compilations(self) -> int:
        return self._programs.compilations

    @property
    def program(self) -> Program:
        """The Program of the latest call, or else of the declared shapes."""
        with self._state.lock:
            program = self._programs.current().binding.program
            return for_call(program) if program.scope else program

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        """The kernels of the latest call, or else of the declared shapes, in the order that they run."""
        return self._programs.current().loaded.runner.kernels

    @property
    def report(self) -> Report | None:
        """Which of the optimiser's rules fired and what they saved; None on the reference target."""
        return self._programs.current().loaded.runner.report

    def profile(self, feeds: Mapping[Any, Any] | None = None, /, **named: Any) -> Profile:
        """Time each kernel on these feeds. No state is written."""
        with self._state.lock:
            call, values = self._prepare(merged(feeds, named))
            timings = map(Timing, call.runner.kernels, call.runner.profile(values, repeats=5))
            return Profile(self.device.name, tuple(timings))

    def _prepare(self, given: Mapping[Any, Any]) -> tuple[PreparedCall, dict[str, Feed]]:
        """What runs a call, and the values to run it on."""
        if (last := self._last) and (values := last.values_if_alike(given)) is not None:
            return last, values
        self._last = last = None  # its program may be dropped, to make room for another
        feeds, states, keys = {}, {}, {}
        for key, value in (given if self.lowered is None else whole_feeds(self.lowered, given)).items():
            if key not in self._state_of_key:
                self._state_of_key[key] = self._state.names.get(node_of(self.graph, key))
            if name := self._state_of_key[key]:
                states[name], keys[name] = as_feed(value, key), key
            else:
                feeds[key] = as_feed(value, key)
        with self._state.fed(states):
            chosen, values = self._programs.prepare(feeds)
        call = PreparedCall(chosen, self._state, keys)
        if self.lowered is None and call.remember(given, values):
            self._last = call
        return call, values


class Timing(NamedTuple):
    kernel: KernelInfo
    seconds: float

    @property
    def name(self) -> str:
        return self.kernel.name


@dataclass(frozen=True)
class Profile:
    """A Timing for each kernel, in the order that they run."""

    device: str
    timings: tuple[Timing, ...]

    @property
    def seconds(self) -> float:
        return sum(timing.seconds for timing in self.timings)

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.timings)

    def __len__(self) -> int:
        return len(self.timings)

    def __getitem__(self, position: int) -> Timing:
        return self.timings[position]

    def __str__(self) -> str:
        width = max((len(timing.name) for timing in self.timings), default=0)
        lines = [f"{'kernel':{width}} {'µs':>10} {'GFLOP/s':>9} {'GB/s':>8}  schedule"]
        for kernel, seconds in self.timings:
            figures = f"{'–':>10} {'':18}"  # it didn't run, or was timed with the first step of its loop
            if nanoseconds := seconds * 1e9:
                rates = f"{kernel.operations / nanoseconds:9.1f} {kernel.bytes_moved / nanoseconds:8.1f}"
                figures = f"{seconds * 1e6:10.1f} {rates}"
            lines.append(f"{kernel.name:{width}} {figures}  {kernel.schedule}")
        return "\n".join([*lines, f"{len(self)} kernels, {self.seconds * 1e3:.3f} ms on {self.device}"])

    def trace(self) -> dict[str, Any]:
        """The kernels end to end, in the JSON trace format that Perfetto opens."""
        events: list[dict[str, Any]] = [
            {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": self.device}}
        ]
        start = 0.0
        for kernel, seconds in self.timings:
            facts = {
                "schedule": str(kernel.schedule),
                "operations": kernel.operations,
                "bytes": kernel.bytes_moved,
            }
            place = {"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": seconds * 1e6}
            events.append({"name": kernel.name, "args": facts} | place)
            start += seconds * 1e6
        return {"traceEvents": events, "displayTimeUnit": "ns"}
