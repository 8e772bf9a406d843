"""Writing one function of LLVM IR as text.

An instruction without effects is placed in the outermost loop that has its operands, and only once.
That is all the optimisation that vector code gets before instruction selection.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partialmethod, reduce
from typing import Any, NamedTuple

import numpy as np

from pmlang.backends.cpu.machine import InstructionSet
from pmlang.ir.dtypes import BOOL, INT32, INT64, UINT64, DType, Scalar, is_bfloat16
from pmlang.ir.sizes import Factor, OpenSize, Variable, least

POINTER: DType = np.dtype("V8")
BYTE: DType = np.dtype("uint8")

_FLOATS = {2: "half", 4: "float", 8: "double"}
# The spellings for floats, for signed integers, and for unsigned ones and booleans.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """A bfloat16 is its bits, since LLVM would call a library to round one."""
    if lanes > 1:
        return f"<{lanes} x {type_name(dtype)}>"
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return "ptr" if dtype == POINTER else "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def _literal(number: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        return f"0x{int(np.float64(dtype.type(number)).view(np.uint64)):016X}"
    return str(int(dtype.type(number).view(np.uint16) if is_bfloat16(dtype) else number))


class Value:
    """A scalar or a vector. `depth` counts the loops and branches around its definition."""

    __slots__ = ("code", "depth", "dtype", "lanes", "text")

    def __init__(self, code: Function, text: str, dtype: DType, lanes: int = 1, depth: int = 0) -> None:
        self.code, self.text, self.dtype, self.lanes, self.depth = code, text, dtype, lanes, depth

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells its type."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else type_name(self.dtype)
        return f"v{self.lanes}{element}" if self.lanes > 1 else element

    @property
    def is_constant(self) -> bool:
        return self.text[0] not in "%@"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def binary(self, op: str, other: Value | float) -> Value:
        a, b = self.code.alike(self, other)
        spelling = _BINARY[op][{"f": 0, "i": 1}.get(a.dtype.kind, 2)]
        return self.code.pure(
            f"{spelling} {a}, {b.text}", BOOL if "cmp" in spelling else a.dtype, a.lanes, a, b
        )

    __add__ = __radd__ = partialmethod(binary, "add")
    __mul__ = __rmul__ = partialmethod(binary, "mul")
    __sub__ = partialmethod(binary, "sub")
    __truediv__ = partialmethod(binary, "div")  # integers are truncated
    __mod__ = partialmethod(binary, "rem")
    __and__ = partialmethod(binary, "and")
    __or__ = partialmethod(binary, "or")
    __xor__ = partialmethod(binary, "xor")
    __lshift__ = partialmethod(binary, "shl")
    __rshift__ = partialmethod(binary, "shr")
    __lt__ = partialmethod(binary, "lt")
    __le__ = partialmethod(binary, "le")
    __gt__ = partialmethod(binary, "gt")
    __ge__ = partialmethod(binary, "ge")
    equals = partialmethod(binary, "eq")
    differs = partialmethod(binary, "ne")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return (
            self.code.pure(f"fneg {self}", self.dtype, self.lanes, self)
            if self.dtype.kind == "f"
            else 0 - self
        )

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self

    def like(self, number: Scalar) -> Value:
        return self.code.constant(number, self.dtype)

    def select(self, chosen: Value | float, other: Value | float) -> Value:
        a, b = self.code.alike(chosen, other, lanes=self.lanes)
        mask = self.spread(a.lanes)  # a scalar condition on vectors would become a branch
        return self.code.pure(f"select {mask}, {a}, {b}", a.dtype, a.lanes, mask, a, b)

    def select_without_branch(self, chosen: Value, other: Value) -> Value:
        """In a loop, LLVM would bet on predicting a scalar's choice. Frozen, it doesn't see a minimum."""
        mask = self.code.pure(f"freeze {self}", BOOL, 1, self)
        text = f"select {mask}, {chosen}, {other}, !unpredictable !{{}}"
        return self.code.pure(text, chosen.dtype, 1, mask, chosen, other)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """An intrinsic whose operands and result have one type."""
        first, *rest = self.code.alike(self, *others)
        return self.code.call(f"llvm.{name}.{first.suffix}", first.dtype, first.lanes, first, *rest)

    def muladd(self, factor: Value | float, term: Value | float) -> Value:
        return self.intrinsic("fmuladd", factor, term)

    def to(self, dtype: DType) -> Value:
        """C's conversion, so a float must fit in the integer."""
        source = self.dtype
        if source.kind == dtype.kind == "f":
            op = "fpext" if source.itemsize < dtype.itemsize else "fptrunc"
        elif dtype.kind == "f":
            op = "sitofp" if source.kind == "i" else "uitofp"
        elif source.kind == "f":
            op = "fptosi" if dtype.kind == "i" else "fptoui"
        else:
            op = "trunc" if source.itemsize > dtype.itemsize else "sext" if source.kind == "i" else "zext"
        return self.converted(op, dtype)

    def bits_as(self, dtype: DType) -> Value:
        return self.converted("bitcast", dtype)

    def converted(self, op: str, dtype: DType) -> Value:
        if type_name(dtype) == type_name(self.dtype):
            return Value(self.code, self.text, dtype, self.lanes, self.depth)
        return self.code.pure(f"{op} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes, self)

    def spread(self, lanes: int) -> Value:
        """A scalar in every lane; a vector as it is."""
        if self.lanes >= lanes:
            return self
        if self.is_constant:
            return Value(self.code, f"splat ({self})", self.dtype, lanes)
        first = f"insertelement {type_name(self.dtype, lanes)} poison, {self}, i32 0"
        return self.code.pure(first, self.dtype, lanes, self).shuffled([0] * lanes)

    def lane(self, number: int) -> Value:
        if self.lanes == 1:
            return self
        return self.code.pure(f"extractelement {self}, i32 {number}", self.dtype, 1, self)

    def shuffled(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Lanes picked from this vector followed by `other`."""
        if len(order) == 1 and other is None:
            return self.lane(order[0])
        second = (
            Value(self.code, "poison", self.dtype, self.lanes) if other is None else other.spread(self.lanes)
        )
        text = f"shufflevector {self}, {second}, {self.code.vector(order, INT32)}"
        return self.code.pure(text, self.dtype, len(order), self, second)

    def padded(self, lanes: int, filler: Value) -> Value:
        """A longer vector, whose other lanes hold a scalar."""
        if self.lanes == lanes:
            return self
        if self.lanes == 1:
            rest = filler.spread(lanes)
            return self.code.pure(f"insertelement {rest}, {self}, i32 0", self.dtype, lanes, rest, self)
        return self.shuffled([min(lane, self.lanes) for lane in range(lanes)], filler)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.suffix}", BOOL, 1, self)

    def offset(self, elements: Value | int, dtype: DType) -> Value:
        """A pointer moved by some elements."""
        if not isinstance(elements, Value):
            if elements == 0:
                return self
            elements = self.code.constant(elements, INT64)
        text = f"getelementptr [{dtype.itemsize} x i8], {self}, {elements}"
        return self.code.pure(text, POINTER, 1, self, elements)

    def read(self, dtype: DType, lanes: int = 1) -> Value:
        return self.code.load(f"load {type_name(dtype, lanes)}, {self}, align 1", dtype, lanes, self)

    def write(self, value: Value) -> None:
        self.code.do(f"store {value}, {self}, align 1")


def joined(vectors: Sequence[Value]) -> Value:
    """End to end. The last is repeated until their number is a power of two."""
    while len(vectors) > 1:
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
        vectors = [low.shuffled(range(2 * low.lanes), high) for low, high in pairs]
    return vectors[0]


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)  # what is forgotten when it closes


@dataclass
class Loop:
    """Whoever writes the body replaces `carried` by the next values, which are the results afterwards."""

    counter: Value
    carried: list[Value]
    is_done: Value | None = None  # which ends it early


class Fence(NamedTuple):
    """A load is shared only with those of the same `version` of its memory, and stays within `depth`."""

    version: int
    depth: int


class Function:
    def __init__(self, name: str, parameters: Sequence[DType], isa: InstructionSet) -> None:
        self.name, self.isa = name, isa
        self.parameters = [Value(self, f"%a{number}", dtype) for number, dtype in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self.known: dict[Hashable, Value] = {}
        self.fence = Fence(0, 0)  # of the loads that are written next
        self.sizes: Value | None = None  # the address of the values of open sizes' variables
        self.prefers_branches = False  # to choices that a chain of dependent instructions would wait for
        self._scopes = [_Scope()]
        self._numbers = itertools.count()

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def text(self, apart: Sequence[Value] = ()) -> str:
        """A whole module. What it writes through a parameter that is `apart`, it reaches in no other way."""
        parameters = ", ".join(
            f"ptr noalias {value.text}" if value in apart else str(value) for value in self.parameters
        )
        linkage = "internal " if apart else ""
        lines = [
            f"define {linkage}void @{self.name}({parameters}) nounwind {self.isa.attributes} {{",
            *(line if line.endswith(":") else f"  {line}" for line in self._scopes[0].lines),
            "  ret void\n}",
            *self.declarations.values(),
            "",
        ]
        return "\n".join(lines)

    def constant(self, number: Any, dtype: DType) -> Value:
        """An open size is as constant as a number: it is worked out on entry."""
        if not isinstance(number, OpenSize):
            return Value(self, _literal(number, dtype), dtype)
        if (total := self.known.get(number)) is None:
            terms = [
                reduce(operator.mul, map(self._factor, own), self.constant(by, INT64))
                for own, by in number.terms
            ]
            total = self.remember(number, reduce(operator.add, terms))
        return total.to(dtype)

    def _factor(self, factor: Factor) -> Value:
        if isinstance(factor, Variable):
            assert self.sizes is not None
            place = self.sizes.offset(factor.number, INT64)
            return self.pure(f"load i64, {place}", INT64, 1, place)
        dividend, divisor = (self.constant(size, INT64) for size in (factor.dividend, factor.divisor))
        if least(factor.dividend) >= 0:
            return (dividend.to(UINT64) / divisor.to(UINT64)).to(INT64)
        return dividend / divisor - (dividend % divisor < 0).to(INT64)

    def vector(self, numbers: Sequence[Any], dtype: DType) -> Value:
        elements = ", ".join(f"{type_name(dtype)} {_literal(number, dtype)}" for number in numbers)
        return Value(self, f"<{elements}>", dtype, len(numbers))

    def vector_of(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        result = Value(self, "poison", scalars[0].dtype, len(scalars))
        for lane, scalar in enumerate(scalars):
            result = self.pure(
                f"insertelement {result}, {scalar}, i32 {lane}", scalar.dtype, result.lanes, result, scalar
            )
        return result

    def alike(self, *operands: Value | float, lanes: int = 1) -> list[Value]:
        """Values of one type and width. Python numbers take the type of the others."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max(lanes, *[value.lanes for value in values])
        return [
            (operand if isinstance(operand, Value) else values[0].like(operand)).spread(lanes)
            for operand in operands
        ]

    def by_registers(self, instruction: Callable[..., Value], lanes: int, *operands: Value) -> Value:
        """What takes vectors of just so many `lanes`, applied to values with any number."""
        count = max(operand.lanes for operand in operands)

        def piece(operand: Value, first: int) -> Value:
            if operand.lanes in (1, lanes):
                return operand.spread(lanes)
            return operand.shuffled([min(first + lane, count - 1) for lane in range(lanes)])

        result = joined([instruction(*[piece(own, at) for own in operands]) for at in range(0, count, lanes)])
        return result if result.lanes == count else result.shuffled(range(count))

    def remember(self, key: Hashable, value: Value) -> Value:
        self.known[key] = value
        self._scopes[value.depth].keys.append(key)
        return value

    def forget_all_but(self, keys: Collection[Hashable]) -> None:
        for key in [key for key in self.known if key not in keys]:
            del self.known[key]

    def pure(self, instruction: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        key = instruction, dtype
        if (found := self.known.get(key)) is not None:
            return found
        result = Value(
            self, f"%v{next(self._numbers)}", dtype, lanes, max([operand.depth for operand in operands])
        )
        self._scopes[result.depth].lines.append(f"{result.text} = {instruction}")
        return self.remember(key, result)

    def load(self, instruction: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        version, depth = self.fence
        floor = Value(self, "", dtype, depth=depth)
        return self.pure(
            f"{instruction} ; {version}" if version else instruction, dtype, lanes, *operands, floor
        )

    def here(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        """An instruction that runs where it is written, and whose users stay there too."""
        result = Value(self, f"%v{next(self._numbers)}", dtype, lanes, self.depth)
        self.do(f"{result.text} = {instruction}")
        return result

    def pinned(self, value: Value) -> Value:
        """The same value, but nothing made from it is moved out of the current scope."""
        return self.here(f"freeze {value}", value.dtype, value.lanes)

    def do(self, *lines: str) -> None:
        self._scopes[-1].lines += lines

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def callee(self, name: str, result: str, arguments: Sequence[Value]) -> str:
        """The text of a call to a function, which is declared on the way."""
        types = ", ".join(argument.type for argument in arguments)
        self.declarations[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, dtype: DType, lanes: int, *arguments: Value) -> Value:
        return self.pure(self.callee(name, type_name(dtype, lanes), arguments), dtype, lanes, *arguments)

    def prefetch(self, pointer: Value) -> None:
        """Start to bring a line into the second cache. Any address will do."""
        settings = [self.constant(place, INT32) for place in (0, 2, 1)]
        self.do(self.callee("llvm.prefetch.p0", "void", [pointer, *settings]))

    @contextmanager
    def at(self, depth: int) -> Iterator[None]:
        """Write before the loops that are open beyond `depth`."""
        inner = self._scopes[depth + 1 :]
        del self._scopes[depth + 1 :]
        yield
        self._scopes += inner

    def _close(self) -> list[str]:
        scope = self._scopes.pop()
        for key in scope.keys:
            self.known.pop(key, None)
        return scope.lines

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, carried: Sequence[Value] = (), is_opaque: bool = False
    ) -> Iterator[Loop]:
        """A loop that runs at least once. LLVM can't see that the counter of an opaque one steps evenly."""
        first, last = (
            self.constant(bound, INT64) if isinstance(bound, int) else bound for bound in (start, stop)
        )
        before, head, latch, after = (self.label() for _ in range(4))
        self._scopes.append(_Scope())
        initial = [first, *carried]
        counter, *phis = (
            Value(self, f"%v{next(self._numbers)}", value.dtype, value.lanes, self.depth) for value in initial
        )
        loop = Loop(counter, list(phis))
        yield loop
        following = self.here(f"add nuw nsw {counter}, 1", INT64)
        following = self.pinned(following) if is_opaque else following
        more = self.here(f"icmp ne {following}, {last.text}", BOOL)
        more = more if loop.is_done is None else more & ~loop.is_done
        body = self._close()
        self.do(f"br label %{before}", f"{before}:", f"br label %{head}", f"{head}:")
        for phi, old, new in zip([counter, *phis], initial, [following, *loop.carried], strict=True):
            self.do(f"{phi.text} = phi {phi.type} [{old.text}, %{before}], [{new.text}, %{latch}]")
        self.do(
            *body, f"br label %{latch}", f"{latch}:", f"br {more}, label %{head}, label %{after}", f"{after}:"
        )
        loop.carried = [
            Value(self, carried.text, carried.dtype, carried.lanes, self.depth) for carried in loop.carried
        ]

    @contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[tuple[str, str]]:
        """A branch. It gives the labels of the blocks that lead past it, and out of it."""
        before, inside, end, after = (self.label() for _ in range(4))
        self._scopes.append(_Scope())
        if is_rare and self.prefers_branches:  # or the optimiser would make it a choice again
            self.do(self.callee("llvm.sideeffect", "void", []))
        yield before, end
        body, weights = self._close(), ', !prof !{!"branch_weights", i32 1, i32 2000}' * is_rare
        self.do(
            f"br label %{before}", f"{before}:", f"br {condition}, label %{inside}, label %{after}{weights}"
        )
        self.do(f"{inside}:", *body, f"br label %{end}", f"{end}:", f"br label %{after}", f"{after}:")

    def merged(self, branch: tuple[str, str], skipped: Value, taken: Value) -> Value:
        """Just after a branch, one value or the other."""
        sources = f"[{skipped.text}, %{branch[0]}], [{taken.text}, %{branch[1]}]"
        return self.here(f"phi {taken.type} {sources}", taken.dtype, taken.lanes)

    def patched(self, usual: Value, is_odd: Value, slow: Callable[[], Value]) -> Value:
        """`usual`, but in the rare odd lanes `slow()`, which must pin its operands."""
        with self.at(max(usual.depth, is_odd.depth)):
            with self.when(is_odd.any(), is_rare=True) as branch:
                chosen = is_odd.select(slow(), usual)
            return self.merged(branch, usual, chosen)
