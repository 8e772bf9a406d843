"""The expressions that make up a statement's body.

They are immutable and interned, so equal means identical. Make them with `pmlang.ir.build`, which
simplifies, and read them with `match`. Hashes are addresses: never let the order of a set of them
reach a result.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from pmlang.errors import Source, SubscriptError
from pmlang.ir.dtypes import INT64, DType, Scalar
from pmlang.ir.primitives import SEARCHES
from pmlang.ir.sizes import OpenSize, SizeScope, rank, scope_of

if TYPE_CHECKING:
    from pmlang.ir.affine import Affine

_INSTANCES: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_NO_INDICES: frozenset[Index] = frozenset()


def _instance(cls: type[Any], key: tuple[Any, ...], fields: tuple[Any, ...]) -> Any:
    if (found := _INSTANCES.get(key)) is None:
        found = object.__new__(cls)
        found._fill(*fields)
        found = _INSTANCES.setdefault(key, found)
    return found


@lru_cache(1 << 12)  # which keeps short-lived indices and subscripts from being made again and again
def _recent_instance(cls: type[Any], *fields: Any) -> Any:
    return _instance(cls, (cls, *fields), fields)


class Interned:
    """A class with `__match_args__` is made once for each set of fields, which its `__init__` takes."""

    __slots__ = ("__weakref__",)
    __match_args__: ClassVar[tuple[str, ...]] = ()

    # A metaclass would be plainer, but makes every isinstance and `case` several times slower.
    if not TYPE_CHECKING:
        __new__ = staticmethod(_recent_instance)

        def __init_subclass__(cls):
            if "__match_args__" in vars(cls):
                cls._fill, cls.__init__ = cls.__init__, object.__init__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field) for field in self.__match_args__)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.__reduce__()[1]))})"


class Tensor(Interned):
    """An array that is defined once. Its name is unique in its Program."""

    __slots__ = ("dtype", "name", "shape", "size")
    __match_args__ = ("name", "shape", "dtype")

    def __init__(self, name: str, shape: tuple[int, ...], dtype: DType, /) -> None:
        self.name, self.shape, self.dtype, self.size = name, shape, dtype, math.prod(shape)


class Expr(Interned):
    """A scalar that may depend on loop indices."""

    __slots__ = ("below", "can_fail", "depth", "dtype", "indices", "operands", "scope")

    def __init__(self, dtype: DType, operands: tuple[Expr, ...] = ()) -> None:
        indices, depth, can_fail, scope = _NO_INDICES, 0, False, None
        for operand in operands:
            if not operand.indices <= indices:
                indices = indices | operand.indices if indices else operand.indices
            depth = depth if depth > operand.depth else operand.depth + 1
            can_fail, scope = can_fail or operand.can_fail, scope or operand.scope
        self.dtype, self.operands = dtype, operands
        self.indices: frozenset[Index] = indices  # the free ones
        self.depth: int = depth
        self.can_fail: bool = can_fail  # whether it holds a Checked subscript
        self.scope: SizeScope | None = scope  # that of its open sizes, if it has any
        self.below: tuple[Expr, ...] | None = None if operands else ()  # its parts, once they were asked for


class Const(Expr):
    __slots__ = ("value",)
    __match_args__ = ("value", "dtype")

    def __new__(cls, value: Scalar, dtype: DType, /) -> Const:
        # 0.0 equals -0.0 and NaN equals nothing, so constants go by their text.
        return _instance(cls, (repr(value), dtype), (value, dtype))

    def __init__(self, value: Scalar, dtype: DType, /) -> None:
        super().__init__(dtype)
        self.value: Any = value


class Load(Expr):
    """An element of a tensor. The subscripts are in range wherever the enclosing `where`s choose it."""

    __slots__ = ("subscripts", "tensor")
    __match_args__ = ("tensor", "subscripts")

    def __init__(self, tensor: Tensor, subscripts: tuple[Affine, ...], /) -> None:
        super().__init__(tensor.dtype, subscripts)
        self.tensor, self.subscripts = tensor, subscripts
        self.scope = self.scope or scope_of(*tensor.shape)


class Apply(Expr):
    """A primitive, `cast` or `where`. Operands have one type, but for the condition of `where`.

    `where` evaluates only the branch that it chooses.
    """

    __slots__ = ("op",)
    __match_args__ = ("op", "operands", "dtype")

    def __init__(self, op: str, operands: tuple[Expr, ...], dtype: DType, /) -> None:
        super().__init__(dtype, operands)
        self.op = op


class Reduce(Expr):
    """A fold or a search of `body` over a box of indices, accumulated in the body's type.

    In a Program it is a statement's whole body. In a kernel it may stand anywhere, and nest.
    """

    __slots__ = ("body", "op", "over")
    __match_args__ = ("op", "over", "body")

    def __init__(self, op: str, over: tuple[Index, ...], body: Expr, /) -> None:
        super().__init__(INT64 if op in SEARCHES else body.dtype, (body,))
        self.op, self.over, self.body = op, over, body
        self.indices = body.indices.difference(over)
        self.scope = self.scope or scope_of(*[index.extent for index in over])


class Atom(Expr):
    """An integer with known bounds. It occurs only as a term of an Affine."""

    __slots__ = ("high", "low", "order")

    def __init__(self, low: int, high: int, order: tuple[Any, ...], operands: tuple[Expr, ...] = ()) -> None:
        super().__init__(INT64, operands)
        self.low, self.high = low, high
        self.order = order  # sorts terms the same way in every process
        self.scope = self.scope or scope_of(low, high)


def last_position(extent: int) -> int:
    return extent - 1 if isinstance(extent, OpenSize) else max(extent - 1, 0)


class Index(Atom):
    """A loop counter from 0 to `extent - 1`. A statement numbers its own from 0, reduced ones last."""

    __slots__ = ("extent", "number")
    __match_args__ = ("number", "extent")

    def __init__(self, number: int, extent: int, /) -> None:
        super().__init__(0, last_position(extent), (0, number, rank(extent)))
        self.number, self.extent = number, extent
        self.indices = frozenset([self])


class Counter(Index):
    """How many trips a Loop has made, which is free in its body. Its extent is the cap on trips.

    Its number is negative, and lower than that of any enclosing Loop's counter.
    """

    __slots__ = ()


class Quotient(Atom):
    """Division by a positive constant or size, rounded down."""

    __slots__ = ("dividend", "divisor")
    __match_args__ = ("dividend", "divisor")

    def __init__(self, dividend: Affine, divisor: int, /) -> None:
        order = (1, dividend.order, rank(divisor))
        super().__init__(dividend.low // divisor, dividend.high // divisor, order, (dividend,))
        self.dividend, self.divisor, self.scope = dividend, divisor, self.scope or scope_of(divisor)


class Remainder(Atom):
    """What the Quotient of the same operands leaves."""

    __slots__ = ("dividend", "divisor")
    __match_args__ = ("dividend", "divisor")

    def __init__(self, dividend: Affine, divisor: int, /) -> None:
        super().__init__(0, divisor - 1, (2, dividend.order, rank(divisor)), (dividend,))
        self.dividend, self.divisor = dividend, divisor


class Symbol(Atom):
    """An integer below `extent` that a kernel is given, such as a Loop's counter. It depends on no index."""

    __slots__ = ("extent", "load")
    __match_args__ = ("load", "extent")

    def __init__(self, load: Load, extent: int, /) -> None:
        super().__init__(0, last_position(extent), (4, load.tensor.name), (load,))
        self.load, self.extent = load, extent


class SizeTerm(Atom):
    """A product of open sizes, which is its own bounds. An Affine's offset is always a number."""

    __slots__ = ("size",)
    __match_args__ = ("size",)

    def __init__(self, size: OpenSize, /) -> None:
        super().__init__(size, size, (5, size.text))
        self.size = size


class Clamped(Atom):
    """The lesser of a position and a limit. It keeps a tile that overhangs an open extent in range."""

    __slots__ = ("limit", "position")
    __match_args__ = ("position", "limit")

    def __init__(self, position: Affine, limit: int, /) -> None:
        super().__init__(0, limit, (6, position.order, rank(limit)), (position,))
        self.position, self.limit = position, limit


class Site(NamedTuple):
    """Where the user wrote a subscript or, with no axis, a bound. For a bound, `access` is the message."""

    access: str
    axis: int | None
    source: Source | None = None


class Checked(Atom):
    """A subscript that isn't known to be in range, such as a gather's.

    Its value is clamped to the axis. If that changed it, the run fails with `error()`.
    """

    __slots__ = ("extent", "site", "value")
    __match_args__ = ("value", "extent", "site")

    def __init__(self, value: Expr, extent: int, site: Site, /) -> None:
        super().__init__(0, last_position(extent), (3,), (value,))
        self.value, self.extent, self.site = value, extent, site
        self.can_fail = True

    def error(self, position: int | None = None) -> SubscriptError:
        reach = "is out of range" if position is None else f"reaches position {position}"
        access, axis, source = self.site
        if axis is None:
            return SubscriptError(access, source)
        return SubscriptError(f"{access} {reach} on axis {axis}, which has size {self.extent:d}", source)
