"""The WGSL for a loop nest, which has at most one loop over workgroups and one over threads.

Beyond the nest's own rules, an access to a kernel's argument may be out of range: it is clamped to the
buffer, which is padded to whole vectors. Folds into workgroup memory, and stores that collide, are atomic.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import Capabilities, atomic_word
from pmlang.backends.gpu.codegen import folds
from pmlang.backends.gpu.codegen.arithmetic import rounded
from pmlang.backends.gpu.codegen.emitter import FIRST_WORKGROUP, Emitter, Point, fault_code, is_aligned
from pmlang.backends.gpu.codegen.shader import Value, Variables
from pmlang.backends.kernel.form import Kernel
from pmlang.backends.loops.nest import (
    Allocate,
    AllReduce,
    Barrier,
    Binding,
    Block,
    For,
    If,
    Let,
    Memory,
    Node,
    Store,
    stores,
    walk,
)
from pmlang.backends.planning.backend import Code
from pmlang.errors import LimitError
from pmlang.ir import Affine, Apply, Checked, Expr, Load, Reduce, Tensor, affine, build
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import FALSE, TRUE, as_affine
from pmlang.ir.dtypes import FLOAT64, is_float
from pmlang.ir.primitives import FUNCTIONS
from pmlang.ir.sizes import is_at_most, is_open, least
from pmlang.ir.traverse import loads

# Rough costs, in float32 operations, that lean to the high side: consumer GPUs run float64 at about 1/32
# of the rate, and a load may miss every cache.
_FUNCTION, _DOUBLE, _LOAD, _STORE, _ATOMIC = 16, 32, 32, 32, 256
_DIVISIONS = {"truediv", "floordiv", "truncdiv", "mod", "fmod"}

MAX_PER_AXIS = 65535  # workgroups
_ATOMICS = {"add": "atomicAdd", "min": "atomicMin", "max": "atomicMax"}


class Launch(NamedTuple):
    """Its bindings are `reads` arguments, then `writes`, then the error word if it `has_checks`."""

    grid: tuple[int, int]
    reads: int
    writes: int
    # By the code that each leaves in the error word. A cached plan keeps its codes when its lines have moved.
    checks: tuple[tuple[int, Checked], ...] = ()
    group_work: int = 0  # of one workgroup, as `work` counts it
    # With open sizes: those that the shader reads. Its grid is then one row, of any length.
    sizes: tuple[int, ...] | None = None

    @property
    def has_checks(self) -> bool:
        return bool(self.checks)


class StorageBarrier(Barrier):
    """After it, a workgroup's threads also see each other's stores to the kernel's arguments."""


def render(nest: Node, kernel: Kernel, schedule: Hashable, capabilities: Capabilities) -> Code:
    """`kernel` gives the arguments."""
    loops = [node for node in walk(nest) if isinstance(node, For)]
    counts = {loop.binding: loop.index.extent for loop in loops}
    groups, threads = counts.get(Binding.WORKGROUP, 1), counts.get(Binding.THREAD, 1)
    if groups * threads >= 2**32:
        raise LimitError(f"a kernel would need {groups * threads:,} threads, and the limit is {2**32 - 1:,}")
    renderer = _Renderer(Emitter(kernel, capabilities, nest.writes), threads)
    if not capabilities.writes_components:  # one access by vectors would make every store a component's
        is_revisited = any(isinstance(node, StorageBarrier) for node in walk(nest))
        shared = nest.writes if is_revisited else itertools.chain(*kernel.aliases)
        renderer.emitter.without_vectors = frozenset(shared)
    extents = [*(loop.index.extent for loop in loops), *(tensor.size for tensor in kernel.tensors)]
    has_sizes = is_open(*extents) or any(part.scope for part in kernel.parts)
    columns, rows = renderer.enter_row(groups) if has_sizes else renderer.enter_grid(groups)
    renderer.visit(nest, {})
    renderer.flush()
    group_work = ceil_div(work(kernel), columns * rows)
    reads = len(kernel.reads) - len(kernel.aliases)
    checks = tuple((fault_code(check), check) for check in kernel.checks)
    sizes = tuple(renderer.emitter.sizes) if has_sizes else None
    launch = Launch((columns, rows), reads, len(kernel.writes), checks, group_work, sizes)
    return Code(kernel, schedule, renderer.emitter.source(threads), launch, nest)


class _Renderer:
    """Registers are values of the shader. Other stores wait, so that neighbours can leave as one vector."""

    def __init__(self, emitter: Emitter, threads: int) -> None:
        self.emitter, self.shader, self.math = emitter, emitter.shader, emitter.math
        self._threads = threads
        self._ids = {Binding.THREAD: Value("thread", "u32")}
        self._waiting: dict[Tensor, tuple[Store, list[Placed]]] = {}

    def enter_row(self, groups: int) -> tuple[int, int]:
        """A row that is cut into slices for each call."""
        self._ids[Binding.WORKGROUP] = self.shader.fresh(f"{FIRST_WORKGROUP} + group.x", "u32")
        return groups, 1

    def enter_grid(self, groups: int) -> tuple[int, int]:
        """Workgroups are folded into two axes if one can't hold them."""
        rows = ceil_div(groups, MAX_PER_AXIS)
        columns = ceil_div(groups, rows)
        number = self.shader.fresh("group.x" if rows == 1 else f"group.y * {columns}u + group.x", "u32")
        if rows * columns > groups:
            self.shader.line(f"if ({number} >= {groups}u) {{ return; }}")
        self._ids[Binding.WORKGROUP] = number
        return columns, rows

    def visit(self, node: Node, point: Point) -> None:
        emitter = self.emitter
        if self._waiting and not node.reads.isdisjoint(self._waiting):
            self.flush()
        match node:
            case Store():
                self._store(node, point)
            case For(index, body, _, Binding.UNROLLED | Binding.VECTOR):
                for step in range(index.extent):
                    self.visit(body, {**point, index: affine(step)})
            case For():
                self._loop(node, point)
            case Let(index, value, body):
                self.visit(body, {**point, index: self._position(value, index.extent, point)})
            case Allocate(tensor, Memory.REGISTER, body):
                emitter.registers[tensor] = {}
                self.visit(body, point)
                del emitter.registers[tensor]
            case Allocate(tensor, Memory() as memory, body):
                folded = {store.fold for store in stores(body) if tensor in store.writes} - {None}
                emitter.declare(tensor, memory, next(iter(folded), None))
                self.visit(body, point)
            case If():
                self._branch([node], point)
            case Block(nodes):
                for run in _with_alternatives(nodes):
                    self.visit(run[0], point) if len(run) == 1 else self._branch(run, point)
            case StorageBarrier():
                self.flush()
                self.shader.line("storageBarrier();")
                emitter.changed(emitter.kernel.writes)
            case Barrier():
                self.flush()
                self.shader.barrier()
                emitter.changed(emitter.arrays)
            case AllReduce():
                self.flush()
                self._all_reduce(node)

    def flush(self) -> None:
        for store, placed in self._waiting.values():
            write(self.emitter, store, placed)
        self._waiting.clear()

    def _position(self, value: Expr, extent: int, point: Point) -> Affine:
        """An integer that lies below `extent` here. A clamp that its bounds settle costs nothing."""
        emitter = self.emitter
        match value:
            case Apply("min", (Affine() as position, last)) if least(position.low) >= 0:
                if (limit := as_affine(last)) and not limit.varying and is_at_most(limit.high + 1, extent):
                    return emitter.bounded(emitter.position(position, point), limit.high + 1)
        word, is_proved = self._word(value, point), False
        if (given := as_affine(value)) is not None:
            position = emitter.position(given, point)
            if not position.terms:
                return position
            is_proved = position.is_within(extent)
        # Otherwise its range rests on the conditions around it, so nothing that uses it may leave them.
        return emitter.variable(word if is_proved else self.shader.fresh(word.text, "u32"), extent)

    def _word(self, value: Expr, point: Point, most: int | None = None) -> Value:
        """An integer as a u32, or the nearest one from 0 to `most`."""
        emitter, position = self.emitter, as_affine(value)
        if position is not None and (most is None or least(position.low) >= 0):
            position = emitter.position(position, point)
            emitter.report_faults(value, point, TRUE)
            return emitter.word(position if most is None else emitter.bounded(position, most + 1))
        if most is not None:
            value = build.apply("min", build.apply("max", value, affine(0)), affine(most))
        return emitter.value(build.cast(value, folds.WORD), point)

    def _loop(self, loop: For, point: Point) -> None:
        extent = loop.index.extent
        start = self._word(loop.start, point, extent)
        stop = self._word(loop.stop or affine(extent), point, extent)
        if loop.stop and any(load.tensor in self.emitter.kernel.writes for load in loads(loop.stop)):
            stop = self._agreed(stop)
        if (number := self._ids.get(loop.binding)) is not None:
            if loop.is_whole:
                self.visit(loop.body, {**point, loop.index: self.emitter.variable(number, extent)})
                return
            header = f"if ({start} <= {number} && {number} < {stop})"
        else:
            number = Value(self.shader.name("n"), "u32")
            header = f"for (var {number}: u32 = {start}; {number} < {stop}; {number}++)"
        with self._carrying(loop.writes) as variables, self._block(header, variables, not loop.is_whole):
            counter = self.emitter.variable(number._replace(level=self.shader.level), extent)
            self.visit(loop.body, {**point, loop.index: counter})
            if loop.until:
                ends = self._agreed(self.emitter.value(build.cast(loop.until, folds.WORD), point))
                self.shader.line(f"if ({ends} != 0u) {{ break; }}")

    def _agreed(self, word: Value) -> Value:
        """What was read from memory that changes, as a value on which a barrier may depend."""
        self.emitter.declarations["agreed"] = "var<workgroup> agreed: u32;"
        self.shader.line(f"if (thread == 0u) {{ agreed = {word}; }}")
        return self.shader.fresh("workgroupUniformLoad(&agreed)", "u32")

    def _branch(self, arms: Sequence[If], point: Point) -> None:
        """A second arm has the opposite condition."""
        self.flush()
        condition = self.emitter.value(arms[0].condition, point)
        if condition.const is not None:
            for arm in arms[:1] if condition.const.value else arms[1:]:
                self.visit(arm.body, point)
            return
        with self._carrying(frozenset().union(*(arm.writes for arm in arms))) as variables:
            for header, arm in zip((f"if ({condition})", "else"), arms):
                with self._block(header, variables, is_conditional=True):
                    self.visit(arm.body, point)

    @contextmanager
    def _carrying(self, written: frozenset[Tensor]) -> Iterator[dict[Tensor, Variables]]:
        """The registers that blocks write are variables meanwhile."""
        self.flush()
        variables = {}
        for tensor, values in self.emitter.registers.items():
            if tensor in written:
                zero = self.math.wide(self.math.constant(0, tensor.dtype))
                variables[tensor] = Variables(
                    self.shader, [values.get(at, zero) for at in range(tensor.size)]
                )
        self.emitter.changed(written)
        yield variables
        self._read(variables)
        self.emitter.changed(written)

    def _read(self, variables: dict[Tensor, Variables]) -> None:
        self.emitter.registers |= {
            tensor: dict(enumerate(variable.read())) for tensor, variable in variables.items()
        }
        self.emitter.changed(variables)

    @contextmanager
    def _block(self, header: str, variables: dict[Tensor, Variables], is_conditional: bool) -> Iterator[None]:
        emitter, outer = self.emitter, self.emitter.conditional_level
        with self.shader.block(header):
            emitter.conditional_level = self.shader.level if is_conditional else outer
            self._read(variables)
            yield
            self.flush()
            Variables.assign(
                {variable: list(emitter.registers[tensor].values()) for tensor, variable in variables.items()}
            )
        emitter.conditional_level = outer

    def _store(self, store: Store, point: Point) -> None:
        emitter, (target, *_) = self.emitter, store.targets
        guard = None if store.guard is TRUE else emitter.value(store.guard, point)
        if guard is not None and guard.const is not None:
            if guard.const is FALSE:
                return
            guard = None
        for expr in store.values:
            emitter.report_faults(expr, point, store.guard)
        if target.tensor not in emitter.registers:
            if self._waiting.get(target.tensor, (store,))[0] is not store:
                self.flush()
            for subscript in target.subscripts:
                emitter.report_faults(subscript, point, store.guard)
            value = self.math.wide(emitter.unchecked(store.values[0], point))
            placed = Placed(emitter.place(target, point), value, guard)
            self._waiting.setdefault(target.tensor, (store, []))[1].append(placed)
            emitter.changed([target.tensor])
            return
        at, files = emitter.slot(target, point), [emitter.registers[part.tensor] for part in store.targets]
        old = tuple(file[at] for file in files if at in file)
        if store.fold:
            new = folds.step(emitter, store.fold, old, store.values, point)
        else:
            new = tuple(self.math.wide(emitter.unchecked(value, point)) for value in store.values)
        for file, value in zip(files, folds.choose(emitter, guard, new, old) if old else new):
            file[at] = value
        emitter.changed(store.writes)

    def _all_reduce(self, node: AllReduce) -> None:
        registers = self.emitter.registers
        places = [(fold, tensors, at) for fold, tensors in node.states for at in range(tensors[0].size)]
        states = [
            (fold, tensors[0].dtype, tuple(registers[tensor][at] for tensor in tensors))
            for fold, tensors, at in places
        ]
        joined = folds.join_team(self.emitter, node.size, node.stride, self._threads, states)
        for (_, tensors, at), state in zip(places, joined):
            for tensor, value in zip(tensors, state):
                registers[tensor][at] = value
        self.emitter.changed(node.writes)


def _with_alternatives(nodes: Iterable[Node]) -> Iterator[list]:
    """Each node alone, but for pairs that are an `if` and its `else`."""
    is_taken = False
    for node, following in itertools.pairwise([*nodes, None]):
        if is_taken:
            is_taken = False
            continue
        if isinstance(node, If) and isinstance(following, If):
            is_opposite = following.condition is build.negate(node.condition)
            is_taken = is_opposite and node.writes.isdisjoint(If(node.condition, Block(())).reads)
        yield [node, following] if is_taken else [node]


def work(kernel: Kernel) -> int:
    """About how long a kernel takes, in float32 operations."""
    stores = sum(_ATOMIC if store.collides else _STORE for store in kernel.stores)
    return points(kernel.axes) * stores + sum(points(part.indices) * _cost(part) for part in kernel.parts)


def _cost(part: Expr) -> int:
    if isinstance(part, Load):
        return _LOAD
    if not isinstance(part, Apply | Reduce):
        return 0
    rate = _DOUBLE if part.operands[0].dtype == FLOAT64 else 1
    if isinstance(part, Reduce):
        return rate * points(part.over)
    return rate * (_FUNCTION if part.op in FUNCTIONS or part.op in _DIVISIONS else 1)


class Placed(NamedTuple):
    """A store's value at one point."""

    position: Affine
    value: Value
    condition: Value | None


def write(emitter: Emitter, store: Store, placed: Sequence[Placed]) -> None:
    """One store at several points."""
    tensor = store.targets[0].tensor
    writes = [] if store.fold else _in_groups(emitter, tensor, placed)
    writes = writes or [(one.condition, _write(emitter, tensor, store.fold, one)) for one in placed]
    for condition, run in itertools.groupby(writes, key=lambda pair: pair[0]):
        lines = [text for _, text in run]
        if condition is not None:
            lines = [f"if ({condition}) {{", *(f"  {line}" for line in lines), "}"]
        for line in lines:
            emitter.shader.line(line)


def _in_groups(emitter: Emitter, tensor: Tensor, placed: Sequence[Placed]) -> list[tuple[Value | None, str]]:
    """The writes of whole vectors, or of whole words of narrow values, if all the points make those up."""
    is_packed = emitter.per_word(tensor) > 1
    count = emitter.per_word(tensor) if is_packed else 4
    if not (is_packed or emitter.has_vectors(tensor)):
        return []
    groups: dict[tuple[Affine, Value | None], dict[int, Value]] = {}
    for position, value, condition in placed:
        if not is_aligned(position, count):
            return []
        groups.setdefault((position // count, condition), {})[position.offset % count] = value
    if any(len(values) < count for values in groups.values()):
        return []
    writes, array = [], emitter.arrays.get(tensor)
    for (group, condition), values in groups.items():
        parts = [emitter.encoded(tensor, values[at]) for at in range(count)]
        if is_packed:
            word, bits = parts[0], 32 // count
            for at in range(1, count):
                word = f"insertBits({word}, {parts[at]}, {at * bits}u, {bits}u)"
            writes.append((condition, f"atomicStore({_word_at(emitter, tensor, group)}, {word});"))
        else:
            element = array.element if array else emitter.capabilities.element(tensor.dtype)
            writes.append(
                (condition, f"{emitter.vector(tensor, group)[0]} = vec4<{element}>({', '.join(parts)});")
            )
    return writes


def _word_at(emitter: Emitter, tensor: Tensor, position: Affine) -> str:
    return f"&{emitter.bindings.atomics(tensor, 'u32')}[{emitter.subscript(tensor, position)}]"


def _write(emitter: Emitter, tensor: Tensor, fold: str | None, placed: Placed) -> str:
    (position, value, _), dtype, array = placed, tensor.dtype, emitter.arrays.get(tensor)
    collides = any(store.collides and store.target.tensor is tensor for store in emitter.kernel.stores)

    def updated(old: str) -> str:
        if not fold:
            return value.text
        text = emitter.math.spell(fold, value.register).format(old, value)
        return text if array and is_float(dtype) else rounded(text, dtype)

    if (count := emitter.per_word(tensor)) > 1:
        place, shift = _word_at(emitter, tensor, position // count), emitter.shift(tensor, position)

        def bits(word: str) -> str:
            return emitter.encoded(tensor, updated(emitter.decoded(tensor, word, shift)))

        field = f"{shift}, {32 // count}u"
        if fold and collides:
            return _swapping(place, f"insertBits(old, {bits('old')}, {field})")
        # Other threads write the rest of the word meanwhile, and may write the same value here.
        return (
            f"{{ let bits = {bits(f'atomicLoad({place})')}; "
            f"atomicAnd({place}, insertBits(~0u, bits, {field})); "
            f"atomicOr({place}, insertBits(0u, bits, {field})); }}"
        )
    if array and array.atomic:
        name, word = array.name, array.atomic
    elif fold and collides:
        word = atomic_word(emitter.capabilities, dtype, fold, in_storage=True)
        name = emitter.bindings.atomics(tensor, word)
    else:
        target = emitter.element(tensor, position)[0]
        return f"{target} = {emitter.encoded(tensor, updated(emitter.decoded(tensor, target)))};"
    at = emitter.subscript(tensor, position)
    if word == "u32" and dtype.itemsize == 8:
        return _in_halves(value, f"&{name}[2u * {at}]", f"&{name}[2u * {at} + 1u]", bool(fold))
    place = f"&{name}[{at}]"
    if not fold:
        return f"atomicStore({place}, bitcast<{word}>({value}));"
    if word == value.register and fold in _ATOMICS and (dtype.itemsize >= 4 or fold != "add"):
        return f"{_ATOMICS[fold]}({place}, {value});"
    return _swapping(place, f"bitcast<{word}>({updated(f'bitcast<{value.register}>(old)')})")


def _in_halves(value: Value, low: str, high: str, adds: bool) -> str:
    """A 64-bit integer, stored or added as two words."""
    halves = value.text if value.register == "pair" else f"halves_{value.register}({value})"
    if not adds:
        return f"atomicStore({low}, {halves}.x); atomicStore({high}, {halves}.y);"
    return (
        f"{{ let parts = {halves}; let low = atomicAdd({low}, parts.x); "
        f"let high = parts.y + u32(low + parts.x < low); if (high != 0u) {{ atomicAdd({high}, high); }} }}"
    )


def _swapping(place: str, following: str) -> str:
    """Replace the word `old` by an expression of it, until no other thread has come between."""
    return (
        f"for (var old = atomicLoad({place});;) {{ let next = {following}; if (next == old) {{ break; }} "
        f"let swap = atomicCompareExchangeWeak({place}, old, next); "
        "if (swap.exchanged) { break; } old = swap.old_value; }"
    )
