"""Statements as `linalg.generic`, and Loops and scatters in `scf`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pmlang.backends.mlir.operations import Block, Value
from pmlang.ir import (
    Affine,
    Apply,
    Checked,
    Const,
    Expr,
    Index,
    Label,
    Load,
    Loop,
    Quotient,
    Reduce,
    Remainder,
    Statement,
    Tensor,
    Write,
    affine,
    build,
    ravel,
)
from pmlang.ir.affine import linear
from pmlang.ir.dtypes import INT64, DType
from pmlang.ir.mlir_syntax import element_type, quoted, tensor_type
from pmlang.ir.padding import padded_load
from pmlang.ir.primitives import identity
from pmlang.ir.program import Step


class Array(NamedTuple):
    """A value of a tensor type."""

    name: str
    shape: tuple[int, ...]
    dtype: DType

    @property
    def type(self) -> str:
        return tensor_type(self.shape, element_type(self.dtype))


class Window(NamedTuple):
    """A slice's extent along one axis, and the subscript into it. Without one, the slice drops the axis."""

    start: Affine
    size: int
    stride: int
    subscript: Affine | Index | None


def listed(values: Iterable[Array | Value]) -> str:
    """%a, %b : types"""
    values = list(values)
    return f"{', '.join(value.name for value in values)} : {', '.join(value.type for value in values)}"


def location(name: str) -> str:
    return f" loc({quoted(name)})"


class Scope(Block):
    """A block that knows the values of tensors, and of the counters of the loops around it."""

    def __init__(self, outer: Scope | None = None, counters: Mapping[Index, Value] | None = None) -> None:
        super().__init__(outer)
        self.arrays: dict[Tensor, Array] = outer.arrays if outer else {}
        self.counters: dict[Index, Value] = {**(outer.counters if outer else {}), **(counters or {})}
        self.location = outer.location if outer else ""
        self._values: dict[Expr, Value] = dict(self.counters.items())

    def value(self, expr: Expr) -> Value:
        """Both branches of a `where` are computed, so every operation is one that can't trap."""
        if expr not in self._values:
            self._values[expr] = self._compute(expr)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Value:
        match expr:
            case Const(number, dtype):
                return self.constant(number, dtype)
            case Load(tensor) if not tensor.size:
                return self.constant(0, tensor.dtype)
            case Load(tensor, subscripts):
                place = ", ".join(map(self._position, subscripts, tensor.shape))
                array = self.arrays[tensor]
                return Value(
                    self.define(f"tensor.extract {array.name}[{place}] : {array.type}"), tensor.dtype
                )
            case Apply("cast", (operand,), dtype):
                return self.cast(self.value(operand), dtype)
            case Apply("where", operands):
                return self.select(*map(self.value, operands))
            case Apply(op, operands):
                return self(op, *map(self.value, operands))
            case Affine(terms, offset):
                parts = [
                    self.value(atom) if by == 1 else self("mul", self.value(atom), by) for atom, by in terms
                ]
                total, *others = parts + ([self.constant(offset, INT64)] if offset or not terms else [])
                for other in others:
                    total = self("add", total, other)
                return total
            case Quotient(dividend, divisor):  # whole periods are added, so that it rounds down
                periods = max(-(dividend.low // divisor), 0)
                quotient = self.native("arith.divui", self.value(dividend + periods * divisor), divisor)
                return self("sub", quotient, periods) if periods else quotient
            case Remainder(dividend, divisor):
                periods = max(-(dividend.low // divisor), 0)
                return self.native("arith.remui", self.value(dividend + periods * divisor), divisor)
        assert isinstance(expr, Checked), expr
        return self("min", self("max", self.cast(self.value(expr.value), INT64), 0), expr.high)

    def _position(self, subscript: Affine, extent: int) -> str:
        """As an `index`, which stays on the axis at the points where a guard fails."""
        value = self.value(subscript)
        value = self("max", value, 0) if subscript.low < 0 else value
        value = self("min", value, extent - 1) if subscript.high >= extent else value
        return self.define(f"arith.index_cast {value.name} : i64 to index")

    def array(self, operation: str, shape: Sequence[int], dtype: DType) -> Array:
        """The result of an operation whose text ends with its type."""
        typed = Array("", tuple(shape), dtype)
        return typed._replace(name=self.define(f"{operation} {typed.type}"))

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        return self.array("tensor.empty() :", shape, dtype)

    def filled(self, shape: Sequence[int], fill: Const) -> Array:
        number, empty = self.value(fill), self.empty(shape, fill.dtype)
        return self.array(
            f"linalg.fill ins({listed([number])}) outs({listed([empty])}) ->", shape, fill.dtype
        )

    def padded(self, array: Array, margins: Sequence[tuple[int, int]], fill: Const) -> Array:
        if not any(before or after for before, after in margins):
            return array
        number, inner = self.value(fill), Block(self)
        region = inner.region(
            f"tensor.yield {listed([number])}", *(f"{self.new_name()}: index" for _ in margins)
        )
        low, high = map(list, zip(*margins))
        shape = [size + before + after for size, (before, after) in zip(array.shape, margins)]
        return self.array(
            f"tensor.pad {array.name} low{low} high{high} {region} : {array.type} to", shape, array.dtype
        )

    def _slice(self, array: Array, windows: Sequence[Window]) -> str:
        starts = [
            self._position(window.start, extent)
            if window.start.terms
            else str(min(max(window.start.offset, 0), extent - 1))
            for window, extent in zip(windows, array.shape)
        ]
        sizes, strides = [window.size for window in windows], [window.stride for window in windows]
        return f"{array.name}[{', '.join(starts)}] {sizes} {strides}"

    def sliced(self, array: Array, windows: Sequence[Window]) -> Array:
        shape = tuple(window.size for window in windows if window.subscript is not None)
        if shape == array.shape:
            return array
        return self.array(
            f"tensor.extract_slice {self._slice(array, windows)} : {array.type} to", shape, array.dtype
        )

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self.location = location(_layer_name(step.label) or step.results[0].name)
            if isinstance(step, Loop):
                self._loop(step)
            else:
                self.arrays[step.out] = self._statement(step)

    def _statement(self, statement: Statement) -> Array:
        out, body, write = statement.out, statement.body, statement.write
        if not out.size:
            return self.empty(out.shape, out.dtype)
        if write:
            base = write.base
            start = self.filled(out.shape, base) if isinstance(base, Const) else self.arrays[base]
            return self._scattered(statement, write, start) if statement.points else start
        if isinstance(body, Const):
            return self.filled(out.shape, body)
        if isinstance(body, Reduce):
            start = self.filled(out.shape, build.constant(identity(body.op, out.dtype), out.dtype))
            return _Generic(self, statement.axes, body.over).onto(start, body.body, body.op)
        if isinstance(body, Load) and is_reshape(statement):
            return self._reshaped(self.arrays[body.tensor], out.shape)
        return _Generic(self, statement.axes).onto(self.empty(out.shape, out.dtype), body)

    def _reshaped(self, array: Array, shape: tuple[int, ...]) -> Array:
        """By way of a vector, or of a scalar if there is one element."""
        if array.shape == shape:
            return array
        flat = () if max(shape, default=1) == 1 else (math.prod(shape),)
        if array.shape != flat:
            groups = [list(range(len(array.shape)))] * len(flat)
            array = self.array(
                f"tensor.collapse_shape {array.name} {groups} : {array.type} into", flat, array.dtype
            )
        if shape == flat:
            return array
        expansion = f"{array.name} {[list(range(len(shape)))] * len(flat)} output_shape {list(shape)}"
        return self.array(f"tensor.expand_shape {expansion} : {array.type} into", shape, array.dtype)

    def _scattered(self, statement: Statement, write: Write, array: Array) -> Array:
        """Indices that step along an axis of their own make a slice. The others are loops, in their order."""
        axes = [axis for axis in statement.axes if axis.extent > 1 and axis not in self.counters]
        along: list[Index] = []
        for subscript, extent in zip(write.subscripts, array.shape):
            used = [axis for axis in axes if axis in subscript.indices]
            is_alone = len(used) == 1 and sum(used[0] in other.indices for other in write.subscripts) == 1
            if is_alone and _window(subscript, used) and subscript.low >= 0 and subscript.high < extent:
                along += used
        if (serial := next((axis for axis in axes if axis not in along), None)) is not None:
            counter, current = Value(self.new_name(), INT64), array._replace(name=self.new_name())
            body = Scope(self, {serial: counter})
            updated = body._scattered(statement, write, current)
            return self._repeated(
                counter, self.constant(serial.extent, INT64), body, [(array, current, updated)]
            )[0]
        windows = [window for subscript in write.subscripts if (window := _window(subscript, along))]
        old = self.sliced(array, windows)
        new = _Generic(self, along).onto(old, statement.body, write.combine, write.guard)
        if old is array:
            return new
        insertion = f"tensor.insert_slice {new.name} into {self._slice(array, windows)} : {new.type} into"
        return self.array(insertion, array.shape, array.dtype)

    def _loop(self, loop: Loop) -> None:
        trips, counter = self.value(loop.trips), Value(self.new_name(), INT64)
        for carry in loop.carried:
            self.arrays[carry.current] = self.arrays[carry.initial]._replace(name=self.new_name())
        body = Scope(self, {loop.counter: counter})
        body.run(loop.body)
        body.location = self.location
        carried = [tuple(self.arrays[tensor] for tensor in carry[:3]) for carry in loop.carried]
        if loop.exit is None:
            finals = self._repeated(counter, trips, body, carried)
        else:
            finals = self._repeated_until(body.value(Load(loop.exit, ())), counter, trips, body, carried)
        self.arrays.update(zip(loop.results, finals))

    def _repeated(
        self, counter: Value, trips: Value, body: Scope, carried: Sequence[Sequence[Array]]
    ) -> list[Array]:
        """Each of `carried` is an array before the loop, as a trip starts, and as it ends."""
        zero, one = self.constant(0, INT64), self.constant(1, INT64)
        initials, currents, updates = zip(*carried)
        counting = f"{counter.name} = {zero.name} to {trips.name} step {one.name}"
        header = f"scf.for {counting} iter_args({_starts(currents, initials)}) -> ({_types(initials)}) : i64"
        return self._results(f"{header} {body.region(f'scf.yield {listed(updates)}')}", initials)

    def _repeated_until(
        self, ends: Value, counter: Value, trips: Value, body: Scope, carried: Sequence[Sequence[Array]]
    ) -> list[Array]:
        """A trip that exits moves the counter to the end."""
        initials, currents, updates = zip(*carried, (self.constant(0, INT64), counter, None))
        tested, test = [value._replace(name=self.new_name()) for value in initials], Block(self)
        goes_on = test.native("arith.cmpi slt,", tested[-1], trips)
        before = test.region(f"scf.condition({goes_on.name}) {listed(tested)}")
        following = body.select(ends, trips, body("add", counter, 1))
        after = body.region(f"scf.yield {listed([*updates[:-1], following])}", *_declared(currents))
        header = f"scf.while ({_starts(tested, initials)}) : ({_types(tested)}) -> ({_types(tested)})"
        return self._results(f"{header} {before} do {after}", initials)[:-1]

    def _results(self, operation: str, like: Sequence[Array]) -> list[Array]:
        name = self.new_name()
        self.add(f"{name}:{len(like)} = {operation}")
        return [array._replace(name=f"{name}#{position}") for position, array in enumerate(like)]


class _Generic(Scope):
    """The body of a `linalg.generic`. A load is one of its operands wherever an affine map can say how."""

    def __init__(self, outer: Scope, axes: Sequence[Index], over: Sequence[Index] = ()) -> None:
        super().__init__(outer)
        self.location = ""
        self._outer, self._loops, self._rank = outer, [*axes, *over], len(axes)
        self._operands: list[tuple[Array, Sequence[Affine | Index], Value]] = []

    def onto(self, start: Array, body: Expr, fold: str | None = None, guard: Expr = build.TRUE) -> Array:
        """`start`, with the body stored in each element or folded into it, where the guard holds."""
        old, new = Value(self.new_name(), start.dtype), self.value(body)
        new = self(fold, old, new) if fold else new
        new = new if guard is build.TRUE else self.select(self.value(guard), new, old)
        if any("tensor.extract " in line for line in self.lines):
            self._extract_scalars()
        # Each loop takes its extent from an axis that it alone subscripts.
        plain = {place for _, places, _ in self._operands for place in places}
        if unsized := [index for index in self._loops[self._rank :] if index not in plain]:
            self._operand(self._outer.empty([index.extent for index in unsized], start.dtype), unsized)
        arrays, places, elements = zip(*self._operands, (start, self._loops[: self._rank], old))
        maps = ", ".join(map(self._map, places))
        kinds = ", ".join(['"parallel"'] * self._rank + ['"reduction"'] * (len(self._loops) - self._rank))
        header = f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
        operands = f"ins({listed(arrays[:-1])}) " * bool(self._operands) + f"outs({listed([start])})"
        region = self.region(f"linalg.yield {listed([new])}", *_declared(elements))
        return self._outer.array(f"{header} {operands} {region} ->", start.shape, start.dtype)

    def _extract_scalars(self) -> None:
        """MLIR's vectorizer gives operands of rank 0 the wrong type where they meet an extracted element."""
        for array, _, element in self._operands:
            if not array.shape:
                self._outer.add(f"{element.name} = tensor.extract {array.name}[] : {array.type}")
        self._operands = [operand for operand in self._operands if operand[0].shape]

    def _map(self, subscripts: Sequence[Affine | Index]) -> str:
        names: dict[Expr, str] = {index: f"d{position}" for position, index in enumerate(self._loops)}
        results = [
            " + ".join(names[index] + f" * {by}" * (by != 1) for index, by in subscript.terms)
            if isinstance(subscript, Affine)
            else names[subscript]
            for subscript in subscripts
        ]
        return f"affine_map<({', '.join(names.values())}) -> ({', '.join(results)})>"

    def _operand(self, array: Array, subscripts: Sequence[Affine | Index]) -> Value:
        self._operands.append((array, subscripts, element := Value(self.new_name(), array.dtype)))
        return element

    def _compute(self, expr: Expr) -> Value:
        found = None
        match expr:
            case Index():
                position = self.define(f"linalg.index {self._loops.index(expr)} : index")
                found = Value(self.define(f"arith.index_cast {position} : index to i64"), INT64)
            case Load():
                found = self._mapped(expr)
            case Apply("where", (_, Load() as load, Const() as fill)) if padded_load(expr) == (load, fill):
                found = self._mapped(load, fill)
        return found or super()._compute(expr)

    def _mapped(self, load: Load, fill: Const | None = None) -> Value | None:
        """A slice of the tensor as an operand. A reduction may also slide windows over it, and pad it."""
        shape, is_reduction = load.tensor.shape, self._rank < len(self._loops)
        used = [index for subscript in load.subscripts for index in self._loops if index in subscript.indices]
        if len(set(used)) < len(used) or 0 in shape:
            return None
        windows, margins = [], []
        for axis, (subscript, extent) in enumerate(zip(load.subscripts, shape)):
            if (window := _window(subscript, self._loops)) is None:
                return None
            if window.stride > 1:  # in the map, as a convolution's stride is
                steps = subscript - window.start
                window = Window(window.start, steps.high + 1, 1, steps)
            before, after = max(-subscript.low, 0), max(subscript.high + 1 - extent, 0)
            if window.subscript is None and fill is None:
                before = after = 0  # one position is clamped instead
            if (before or after) and (window.start.terms or not is_reduction):
                return None
            if isinstance(window.subscript, Affine) and not is_reduction:
                return None
            if extent == 1 and subscript is affine(0) and axis < self._rank and self._loops[axis].extent == 1:
                window = window._replace(subscript=self._loops[axis])  # a batch of one stays a batch
            windows.append(window._replace(start=window.start + before))
            margins.append((before, after))
        padded = self._outer.padded(self.arrays[load.tensor], margins, fill or build.constant(0, load.dtype))
        subscripts = [window.subscript for window in windows if window.subscript is not None]
        return self._operand(self._outer.sliced(padded, windows), subscripts)


def _window(subscript: Affine, indices: Sequence[Index]) -> Window | None:
    """What a subscript covers while some indices vary, if it only steps forwards with them."""
    varying = [(atom, by) for atom, by in subscript.terms if not atom.indices.isdisjoint(indices)]
    if not all(isinstance(atom, Index) and by > 0 for atom, by in varying):
        return None
    steps = linear(varying)
    if len(varying) == 1:
        ((index, stride),) = varying
        assert isinstance(index, Index)
        return Window(subscript - steps, index.high + 1, stride, index)
    return Window(subscript - steps, steps.high + 1, 1, steps if varying else None)


def _layer_name(label: Label) -> str:
    return label.layer.name if label.layer else label.name


def _types(values: Iterable[Array | Value]) -> str:
    return ", ".join(value.type for value in values)


def _declared(values: Iterable[Array | Value]) -> list[str]:
    return [f"{value.name}: {value.type}" for value in values]


def _starts(arguments: Iterable[Array | Value], values: Iterable[Array | Value]) -> str:
    return ", ".join(f"{argument.name} = {value.name}" for argument, value in zip(arguments, values))


def is_reshape(statement: Statement) -> bool:
    """Whether it only copies all of a tensor's elements, in their order."""
    body, out = statement.body, statement.out
    if statement.write or not isinstance(body, Load) or body.tensor.size != out.size:
        return False
    return ravel(body.subscripts, body.tensor.shape) is ravel(list(map(affine, statement.axes)), out.shape)
