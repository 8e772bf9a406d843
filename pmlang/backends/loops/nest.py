"""The nodes of a loop nest. They are immutable, and hold the Program's expressions, without reductions.

A load is in range wherever it is reached, unless it stands in a branch of `where` that isn't chosen, or in
a store whose guard fails. An extent may be an open size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from pmlang.ir import Affine, Const, Expr, Index, Load, Tensor, affine, build
from pmlang.ir.build import TRUE, as_value
from pmlang.ir.dtypes import DType, is_float
from pmlang.ir.expr import Atom, last_position
from pmlang.ir.primitives import SEARCHES, identity
from pmlang.ir.sizes import rank
from pmlang.ir.traverse import loads, substitution, with_operands

ZERO = as_value(affine(0))
# A search that meets its terms in order needn't compare positions, since the first of equals stays.
IN_ORDER = {f"{search}_in_order": search for search in SEARCHES}
# Given a NaN, these may give either operand. That saves the test, which can cost more than the fold.
OF_NUMBERS = {f"{op}_of_numbers": op for op in ("min", "max")}


class LoopIndex(Index):
    """An index that transforms find by its name. Its `extent` is only a bound on its loop's range.

    Loops that stand side by side may share a name, as a split loop's whole tiles and its last one do.
    """

    __slots__ = ("name",)
    __match_args__ = ("name", "extent")

    def __init__(self, name: str, extent: int, /) -> None:
        Atom.__init__(self, 0, last_position(extent), (0, math.inf, name, rank(extent)))
        self.name, self.number, self.extent, self.indices = name, -1, extent, frozenset([self])


class Binding(Enum):
    """What runs a loop's iterations."""

    SERIAL = "one after another"
    UNROLLED = "one after another, written out"
    VECTOR = "the lanes of vectors"
    TASK = "a pool of threads"
    WORKGROUP = "a GPU's workgroups"
    THREAD = "the threads of a workgroup"
    PE = "an accelerator's processing elements, which may fold into one result"


class Memory(Enum):
    REGISTER = "variables, where the subscripts are constants once loops are written out"
    SCRATCH = "a thread's own memory, which stays in its cache"
    WORKGROUP = "what the threads of a workgroup share"


@dataclass(frozen=True)
class Scratchpad:
    """An accelerator's memory, as it holds one tensor. Only the elements that were stored take room.

    The tensor's first `instance_axes` choose among the memory's instances, each of `size` bits.
    """

    name: str
    size: float
    element_bits: int
    instance_axes: int = 0
    cleared_to: Const | None = None  # what an element holds until it is stored


@dataclass(frozen=True, eq=False)
class Node:
    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Those that it evaluates itself, which leaves out its children's."""
        return ()

    @property
    def children(self) -> tuple[Node, ...]:
        return ()

    def rebuilt(self, children: Sequence[Node], change: Callable[[Expr], Expr] = lambda expr: expr) -> Node:
        """With other children, and `change` applied to its own expressions."""
        return self

    @cached_property
    def indices(self) -> frozenset[Index]:
        """The indices that it uses and doesn't bind."""
        inner = frozenset[Index]().union(*[child.indices for child in self.children])
        if isinstance(self, For | Let):
            inner -= {self.index}
        return inner.union(*[expr.indices for expr in self.expressions])

    @cached_property
    def reads(self) -> frozenset[Tensor]:
        """The tensors that it loads and doesn't allocate. Folding into one doesn't count as loading it."""
        loaded = frozenset(load.tensor for load in loads(*self.expressions))
        found = loaded.union(*[child.reads for child in self.children])
        return found - {self.tensor} if isinstance(self, Allocate) else found

    @cached_property
    def writes(self) -> frozenset[Tensor]:
        """The tensors that it stores to and doesn't allocate."""
        if isinstance(self, Store):
            return frozenset(target.tensor for target in self.targets)
        found = frozenset[Tensor]().union(*[child.writes for child in self.children])
        return found - {self.tensor} if isinstance(self, Allocate) else found


@dataclass(frozen=True, eq=False)
class For(Node):
    """Runs `body` for start <= index < min(stop, index.extent). The bounds may be any integer expressions.

    If it `is_independent`, no iteration touches an element that another one writes. A vector loop may be
    longer than `width`, and then takes several vectors.
    """

    index: LoopIndex
    body: Node
    is_independent: bool = False
    binding: Binding = Binding.SERIAL
    start: Expr = ZERO
    stop: Expr | None = None
    width: int = 1
    until: Expr | None = None  # it ends early once this holds after an iteration

    @property
    def is_whole(self) -> bool:
        """Whether its range is a known one: all of its index's extent."""
        return self.start is ZERO and self.stop is None and self.until is None

    @property
    def bounds(self) -> tuple[Expr, ...]:
        return (self.start,) if self.stop is None else (self.start, self.stop)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.bounds if self.until is None else (*self.bounds, self.until)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)

    def rebuilt(self, children: Sequence[Node], change: Callable[[Expr], Expr] = lambda expr: expr) -> Node:
        start, stop = as_value(change(self.start)), self.stop and as_value(change(self.stop))
        return For(
            self.index,
            children[0],
            self.is_independent,
            self.binding,
            start,
            stop,
            self.width,
            self.until and change(self.until),
        )


@dataclass(frozen=True, eq=False)
class Let(Node):
    """Gives `index` one value, which lies within its extent, so that subscripts can be affine in it."""

    index: LoopIndex
    value: Expr
    body: Node

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value,)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)

    def rebuilt(self, children: Sequence[Node], change: Callable[[Expr], Expr] = lambda expr: expr) -> Node:
        return Let(self.index, as_value(change(self.value)), children[0])


@dataclass(frozen=True, eq=False)
class Allocate(Node):
    """A tensor that lasts while `body` runs. An element must be stored before it is loaded."""

    tensor: Tensor
    memory: Memory | Scratchpad
    body: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)

    def rebuilt(self, children: Sequence[Node], change: Callable[[Expr], Expr] = lambda expr: expr) -> Node:
        return Allocate(self.tensor, self.memory, children[0])


@dataclass(frozen=True, eq=False)
class Store(Node):
    """targets = values, where `guard` holds. With a `fold`, the values are folded into what is there.

    There are several targets if the fold's state is a tuple, as a search's is.
    """

    targets: tuple[Load, ...]
    values: tuple[Expr, ...]
    fold: str | None = None
    guard: Expr = TRUE
    may_contract: bool = False  # whether any product in it may be added without being rounded first

    @cached_property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.values, self.guard, *(at for target in self.targets for at in target.subscripts))

    def rebuilt(self, children: Sequence[Node], change: Callable[[Expr], Expr] = lambda expr: expr) -> Node:
        targets = tuple([as_load(change(target)) for target in self.targets])
        values = tuple([as_value(change(value)) for value in self.values])
        return type(self)(targets, values, self.fold, change(self.guard), self.may_contract)


class Copy(Store):
    """Moves a load to its target, as a DMA engine does with each place in a window.

    The place may lie outside its tensor or hold nothing. It is then accessed, but the target gets no value.
    """


@dataclass(frozen=True, eq=False)
class If(Node):
    condition: Expr
    body: Node
    is_rare: bool = False

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.condition,)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)

    def rebuilt(self, children: Sequence[Node], change: Callable[[Expr], Expr] = lambda expr: expr) -> Node:
        return when(change(self.condition), children[0], self.is_rare)


@dataclass(frozen=True, eq=False)
class Block(Node):
    nodes: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.nodes

    def rebuilt(self, children: Sequence[Node], change: Callable[[Expr], Expr] = lambda expr: expr) -> Node:
        return block(*children)


@dataclass(frozen=True, eq=False)
class Barrier(Node):
    """Each thread of a workgroup waits here for the others."""


@dataclass(frozen=True, eq=False)
class AllReduce(Node):
    """Each element of some registers becomes its fold over a team of threads, in all of them.

    A team is `size` threads of a workgroup, `stride` apart; both are powers of two. Every thread must come
    here. Each of `states` is a fold, and the tensors that hold its state.
    """

    states: tuple[tuple[str, tuple[Tensor, ...]], ...]
    size: int
    stride: int = 1

    @cached_property
    def reads(self) -> frozenset[Tensor]:
        return frozenset(tensor for _, tensors in self.states for tensor in tensors)

    @cached_property
    def writes(self) -> frozenset[Tensor]:
        return self.reads


@dataclass(frozen=True, eq=False)
class Prefetch(Node):
    """A hint that an element is about to be loaded. It may be out of range, and it never fails."""

    load: Load

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.load.subscripts

    def rebuilt(self, children: Sequence[Node], change: Callable[[Expr], Expr] = lambda expr: expr) -> Node:
        return Prefetch(as_load(change(self.load)))


def as_load(expr: Expr) -> Load:
    assert isinstance(expr, Load)
    return expr


def block(*nodes: Node) -> Node:
    flat = [inner for node in nodes for inner in (node.nodes if isinstance(node, Block) else [node])]
    return flat[0] if len(flat) == 1 else Block(tuple(flat))


def when(condition: Expr, body: Node, is_rare: bool = False) -> Node:
    return (
        body if condition is TRUE else Block(()) if condition is build.FALSE else If(condition, body, is_rare)
    )


def assign(target: Load, value: Expr, fold: str | None = None, guard: Expr = TRUE) -> Store:
    return Store((target,), (as_value(value),), fold, guard)


def for_each(
    indices: Sequence[LoopIndex], body: Node, binding: Binding = Binding.SERIAL, width: int = 1
) -> Node:
    """Independent loops, outermost first. An index with one value needs none."""
    for index in reversed(indices):
        body = body if index.extent == 1 else For(index, body, True, binding, width=width)
    return body


def allocate(tensors: Sequence[Tensor], memory: Memory, *body: Node) -> Node:
    node = block(*body)
    for tensor in reversed(tensors):
        node = Allocate(tensor, memory, node)
    return node


def walk(root: Node) -> Iterator[Node]:
    """Every node, each before its children."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def stores(root: Node) -> list[Store]:
    return [node for node in walk(root) if isinstance(node, Store)]


def accesses(root: Node) -> Iterator[Load]:
    """Every load, and every store's target."""
    for node in walk(root):
        yield from loads(*node.expressions)
        yield from node.targets if isinstance(node, Store) else ()


def substituted(root: Node, values: Mapping[Index, Affine]) -> Node:
    """With some free indices replaced."""
    change, keys = substitution(values), frozenset(values)

    def visit(node: Node) -> Node:
        if keys.isdisjoint(node.indices):
            return node
        return node.rebuilt([visit(child) for child in node.children], change)

    return visit(root)


def relocated(root: Node, moves: Mapping[Tensor, Callable[[Load], Load]]) -> Node:
    """With each access to some tensors replaced by one elsewhere."""
    done: dict[Expr, Expr] = {}
    moved = frozenset(moves)

    def change(expr: Expr) -> Expr:
        if (found := done.get(expr)) is None:
            operands = tuple([change(operand) for operand in expr.operands])
            found = expr if operands == expr.operands else with_operands(expr, operands)
            if isinstance(found, Load) and found.tensor in moved:
                found = moves[found.tensor](found)
            done[expr] = found
        return found

    def visit(node: Node) -> Node:
        if moved.isdisjoint(node.reads) and moved.isdisjoint(node.writes) and not isinstance(node, Prefetch):
            return node
        return node.rebuilt([visit(child) for child in node.children], change)

    return visit(root)


def in_any_order(fold: str) -> str:
    """The fold that gives the same result whatever the order of its terms, and so merges partial results."""
    return IN_ORDER.get(fold) or OF_NUMBERS.get(fold, fold)


def initial_state(fold: str, dtypes: Sequence[DType]) -> tuple[Expr, ...]:
    """A search starts at position 0, which is right if no term beats the identity."""
    op = SEARCHES.get(in_any_order(fold), in_any_order(fold))
    return tuple(map(build.constant, (identity(op, dtypes[0]), 0), dtypes))


def next_state(fold: str, state: Sequence[Expr], values: Sequence[Expr]) -> tuple[Expr, ...]:
    search = in_any_order(fold)
    if search not in SEARCHES:
        return (build.apply(search, state[0], values[0]),)

    def holds_against(held: Expr, other: Expr) -> Expr:
        is_as_good = build.apply("ge" if search == "argmax" else "le", held, other)
        return (
            build.apply("or_", is_as_good, build.apply("isnan", held)) if is_float(held.dtype) else is_as_good
        )

    stays = holds_against(state[0], values[0])
    if fold not in IN_ORDER:
        loses_tie = build.all_of([holds_against(values[0], state[0]), build.apply("lt", values[1], state[1])])
        stays = build.all_of([stays, build.negate(loses_tie)])
    return tuple(build.where(stays, old, new) for old, new in zip(state, values))
