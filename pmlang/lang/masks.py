"""Reading through a mask, and the host steps that give lists of positions whose length the data decides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pmlang.errors import ShapeError
from pmlang.ir.dtypes import BOOL, INT32, INT64, Array
from pmlang.ir.primitives import PRIMITIVES, Typing
from pmlang.lang.expressions import Operation, func_op, indices, var_index
from pmlang.lang.host_steps import host_size, host_step, step
from pmlang.lang.node import Node, show_shape
from pmlang.lang.printer import mention
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.lang.variables import placeholder, temp, write

Columns = tuple[Array, ...]  # vectors of integers


@step
def column_length(columns: Columns, *checked_sizes: int) -> int:
    return len(columns[0])


@step
def column_of(columns: Columns, position: int) -> Array:
    return columns[position].astype(INT32 if columns[position].max(initial=0) < 2**31 else INT64)


def found(function: Callable[..., Columns], count: int, *operands: Any, checks: Any = ()) -> list[host_step]:
    """The first `count` columns that a step gives, which have one length. `checks` are sizes to work out."""
    columns = host_step(function, *operands)
    length = host_size(column_length, columns, *checks)
    return [host_step(column_of, columns, position, shape=(length,)) for position in range(count)]


@step
def nonzero_places(data: Any) -> Columns:
    return np.nonzero(np.atleast_1d(data))


def is_mask(key: Any) -> bool:
    """Whether it is a whole array that is evidently boolean: declared so, or made by a test."""
    if not isinstance(key, Node) or key.domain or not key.dims:
        return False
    while True:
        if isinstance(key, write):
            key = key.variable if key.variable.dtype else key.args[0]
        elif isinstance(key, placeholder):
            return key.dtype == BOOL
        elif not isinstance(key, Operation | func_op) or key.op not in PRIMITIVES:
            return False
        elif PRIMITIVES[key.op].typing is Typing.BITS:
            key = key.args[0]
        else:
            return PRIMITIVES[key.op].typing is Typing.TEST


def masked(array: Node, mask: Node) -> Node:
    """NumPy's array[mask], for a mask that has the shape of the leading axes."""
    rank = len(mask.dims)
    if not 0 < rank <= len(array.dims):
        message = f"a mask of shape {show_shape(mask.dims)} doesn't fit {mention(array)}"
        raise ShapeError(f"{message}, of shape {show_shape(array.dims)}", user_source())
    what = f"the sizes of {mention(array)} and of its mask"
    checks = [same_size(*sizes, what) for sizes in zip(array.dims, mask.dims)]
    places = found(nonzero_places, rank, mask, checks=checks)
    result = temp(shape=(*places[0].dims, *array.dims[rank:]))
    k, *rest = indices(*result.dims)
    result[k, rest] = var_index(array, [*(place[k] for place in places), *rest])
    return result.latest
