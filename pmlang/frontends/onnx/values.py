"""What the importer knows of an ONNX value, and the limits on the work that a model may ask of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pmlang.errors import LimitError, UnsupportedError, advice
from pmlang.ir.dtypes import Array, DType, is_float
from pmlang.lang import Node, Template
from pmlang.lang.node import Shape
from pmlang.lang.scope import SCOPE

# Shape arithmetic works on small arrays. Anything larger is left to the compiler.
MAX_FOLDED = 256


class Origin(NamedTuple):
    """The call that gave a value."""

    template: type[Template]
    operands: Sequence[Any]
    settings: Mapping[str, Any]


@dataclass(eq=False)
class Value:
    """A tensor. It has a node once the graph needs one, and `known` elements if the file decides them."""

    name: str
    dtype: DType
    dims: Shape
    node: Node | None = None
    origin: Origin | None = None
    known: Array | None = None  # of objects, if some are symbolic sizes
    feeds: frozenset[str] = frozenset()  # the inputs whose values it depends on
    data: frozenset[str] = frozenset()  # those of them that it depends on other than through a size
    is_sized: bool = False  # whether it depends on a symbolic size
    varies: bool = False  # whether it belongs to a loop's body
    items: tuple[Value, ...] | None = None  # if it is a sequence, and no tensor at all
    rows: Value | None = None  # the rest of a sequence, as a loop stacked it
    stored_type: int | None = None  # an initializer's type in the file
    unavailable: str | None = None  # why an initializer has no data

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_initializer(self) -> bool:
        return self.stored_type is not None

    @property
    def is_constant(self) -> bool:
        return not self.feeds and not self.is_sized and not self.varies

    @property
    def is_foldable(self) -> bool:
        """Weights stay in the graph, so that they can be replaced. Integer vectors are taken as settings."""
        is_weight = self.is_initializer and (is_float(self.dtype) or self.dtype.itemsize < 4 or self.rank > 1)
        return self.known is not None and self.known.size <= MAX_FOLDED and not is_weight

    def followed_by(self, rows: Value) -> Value:
        """A sequence, with the slices of a tensor after its items."""
        if self.rows is not None:
            raise UnsupportedError(f"two loops append to the sequence '{self.name}'")
        return replace(self, dtype=rows.dtype, rows=rows)


def derived(node: Node, dtype: DType, sources: Sequence[Value]) -> Value:
    """The value of a node, which depends on all that its sources do."""
    return Value(
        node.name,
        dtype,
        node.dims,
        node,
        feeds=frozenset().union(*(source.feeds for source in sources)),
        data=frozenset().union(*(source.data for source in sources)),
        is_sized=any(source.is_sized for source in sources),
        varies=bool(SCOPE.loops),
    )


class ValueNeededError(UnsupportedError):
    """A rank, an axis or a branch that depends on the values of `feeds`, or on the named `dimensions`."""

    def __init__(self, what: str, feeds: Iterable[str], dimensions: Sequence[str]) -> None:
        self.feeds = sorted(feeds)
        if self.feeds:
            name = self.feeds[0]
            how = advice(f"constants={{'{name}': ...}}", f"--input {name}=VALUE")
            cause = f"the input '{name}'; give its value with {how}"
        else:
            names = " and ".join(map(repr, dimensions))
            entries = ", ".join(f"{name!r}: N" for name in dimensions)
            options = " ".join(f"--shape {name}=N" for name in dimensions)
            noun = "dimension" if len(dimensions) == 1 else "dimensions"
            cause = f"the named {noun} {names}; give " + advice(f"shapes={{{entries}}}", options)
        super().__init__(f"{what} must be known at import, but depends on {cause}")


def object_array(items: Any) -> Array:
    """A scalar or a vector of numbers and size nodes, which NumPy must not look inside."""
    is_vector = isinstance(items, tuple | list)
    array = np.empty(len(items) if is_vector else (), object)
    for position, item in enumerate(items if is_vector else [items]):
        array.flat[position] = item
    return array


MAX_DEPTH = 32
MAX_NODES = 500_000
MAX_LENGTH = 16_384  # of a sequence, or of a setting such as a list of sizes
MAX_EVALUATED = 2**28  # operations, over all the settings that are computed at import
MAX_UNROLLED_BYTES = 2**31  # of a loop's body, whose constants each step holds anew
MAX_CLASSES = 256  # of an SVM, whose table of votes grows as their cube


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"{what} would be {count:,}, and the limit is {limit:,}")


@dataclass
class Budget:
    limit: int
    what: str
    spent: int = 0

    def foresee(self, count: int) -> None:
        """Refuse now what is sure to be spent later."""
        if self.spent + count > self.limit:
            raise LimitError(f"{self.what} past {self.limit:,}")

    def spend(self, count: int) -> None:
        self.foresee(count)
        self.spent += count
