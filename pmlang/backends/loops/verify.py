"""The rules that every loop nest keeps, and on which renderers rely."""

from __future__ import annotations

from collections.abc import Collection

from pmlang.backends.loops.nest import (
    Allocate,
    AllReduce,
    Barrier,
    Binding,
    For,
    If,
    Let,
    LoopIndex,
    Node,
    Store,
    in_any_order,
)
from pmlang.backends.loops.printer import format_nest
from pmlang.ir import Index, Load, Reduce, Tensor
from pmlang.ir.dtypes import BOOL, INT64
from pmlang.ir.primitives import FOLDS, SEARCHES
from pmlang.ir.traverse import postorder

_STATE_SIZES = dict.fromkeys(FOLDS, 1) | dict.fromkeys(SEARCHES, 2)


def verify_nest(
    nest: Node, arguments: Collection[Tensor], sizes: Collection[Index] = (), around: Collection[Binding] = ()
) -> None:
    """Raises AssertionError with the node at fault. A part of a nest has the bindings `around` it."""
    pending = [(nest, frozenset(arguments), frozenset(sizes), frozenset(around))]
    while pending:
        node, tensors, indices, bindings = pending.pop()
        if fault := _fault(node, tensors, indices, bindings):
            raise AssertionError(f"{fault}:\n{format_nest(node)}")
        tensors |= {node.tensor} if isinstance(node, Allocate) else set()
        indices |= {node.index} if isinstance(node, For | Let) else set()
        bindings |= {node.binding} if isinstance(node, For) else set()
        pending += [(child, tensors, indices, bindings) for child in node.children]


def _fault(
    node: Node, tensors: frozenset[Tensor], indices: frozenset[Index], bindings: frozenset[Binding]
) -> str | None:
    for part in postorder(*node.expressions, *(node.targets if isinstance(node, Store) else ())):
        if isinstance(part, Reduce) or (isinstance(part, Index) and part not in indices):
            return f"{part} has no value here"
        if isinstance(part, Load) and (
            part.tensor not in tensors or len(part.subscripts) != len(part.tensor.shape)
        ):
            return f"{part.tensor} doesn't exist here with these axes"
    match node:
        case For(index) | Let(index) if any(
            isinstance(at, LoopIndex) and at.name == index.name for at in indices
        ):
            return "a loop has the name of one around it"
        case For(bounds=bounds) | Let(expressions=bounds) if any(bound.dtype != INT64 for bound in bounds):
            return "a bound isn't an int64"
        case For(binding=Binding.UNROLLED | Binding.VECTOR) if not node.is_whole:
            return "a loop of unknown length is written out"
        case For(binding=Binding.TASK | Binding.WORKGROUP | Binding.THREAD) if not node.is_independent:
            return "iterations that depend on each other run at once"
        case Allocate(tensor) if any(outer.name == tensor.name for outer in tensors):
            return "an allocation has the name of another tensor"
        case If(condition) | Store(guard=condition) if condition.dtype != BOOL:
            return "a condition isn't boolean"
        case Store(targets, values) if [target.dtype for target in targets] != [
            target.dtype for target in values
        ]:
            return "the values haven't the targets' types"
        case Store(targets, _, str(fold)) if len(targets) != _STATE_SIZES.get(in_any_order(fold)):
            return "the fold has another state"
        case AllReduce() if not node.reads <= tensors:
            return "a team folds a tensor that doesn't exist here"
        case Barrier() | AllReduce() if Binding.THREAD not in bindings:
            return "a barrier is outside any loop over threads"
    return None
