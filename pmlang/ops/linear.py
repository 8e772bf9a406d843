"""Products, contractions and factorisations. A factored matrix has the last two axes, after a batch's."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError, ShapeError
from pmlang.lang.functions import cast_like, widened
from pmlang.lang.node import Size, is_concrete, show_shape
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import broadcast_size, matmul_shape, same_size
from pmlang.lang.template import give_shape
from pmlang.ops.defining import (
    Operand,
    axis_sizes,
    broadcast_at,
    dims_of,
    one_of,
    require_rank,
    result_indices,
    template,
)
from pmlang.ops.symbolic import is_number, scaled


def _matrix_vector(x: Operand, w: Operand, y: Operand) -> tuple[pm.index, Operand]:
    rows, columns = axis_sizes((w, "rows columns"), (x, "columns"))
    (i,), (j,) = result_indices(y, (rows,), "i"), pm.indices(columns, names="j")
    return i, pm.sum(j, w[i, j] * x[j])


@template
def dense(x: Operand, w: Operand, y: Operand) -> None:
    """w @ x, for a vector `x`."""
    i, product = _matrix_vector(x, w, y)
    y[i] = product


@template
def dense_sigmoid(x: Operand, w: Operand, y: Operand) -> None:
    """The sigmoid of `dense`."""
    i, product = _matrix_vector(x, w, y)
    y[i] = pm.sigmoid(product)


def _fits_only_transposed(a: Operand, w: Operand) -> bool:
    if not dims_of(a) or len(dims_of(w)) != 2:
        return False
    inner, (rows, columns) = a.dims[-1], w.dims
    return is_concrete((inner, rows)) and inner != rows and is_number(columns, inner)


@template
def matmul(a: Operand, w: Operand, out: Operand) -> None:
    """a @ w, as in NumPy; or a @ w.T if only that fits."""
    w = pm.transpose(w) if _fits_only_transposed(a, w) else w
    give_shape(out, matmul_shape(dims_of(a), dims_of(w)))
    out[()] = a @ w


def _general_product(
    a: Operand,
    b: Operand,
    c: Operand | None,
    y: Operand,
    alpha: Operand,
    beta: Operand,
    flips: tuple[Any, Any],
) -> None:
    a_order, b_order = (-1 if flip else 1 for flip in flips)  # the step through the last two axes
    sizes = require_rank(a, 1, None, "(..., rows, columns)")
    *rows, inner = *sizes[:-2], *sizes[-2:][::a_order]
    depth, columns = require_rank(b, 2, 2, "(rows, columns)")[::b_order]
    inner = same_size(inner, depth, f"the inner sizes of the product of '{a.name}' and '{b.name}'")
    *m, p = at = result_indices(y, (*rows, columns), "bmp"[-len(sizes) :])
    (n,) = pm.indices(inner, names="n")
    total = scaled(pm.sum(n, a[m[:-1], (*m[-1:], n)[::a_order]] * b[(n, p)[::b_order]]), alpha)
    if c is not None and not is_number(beta, 0):
        total = total + scaled(broadcast_at(c, at, (*rows, columns)), beta)
    y[m, p] = total


@template
def gemm(
    a: Operand,
    b: Operand,
    c: Operand | None,
    y: Operand,
    alpha: Operand = 1.0,
    beta: Operand = 1.0,
    transA: Any = None,
    transB: Any = None,
    strict_shapes: bool = False,
) -> None:
    """alpha * a @ b + beta * c, with either matrix transposed first. `c` broadcasts."""
    _general_product(a, b, c, y, alpha, beta, (transA, transB))


@template
def gemm_no_bias(
    a: Operand,
    b: Operand,
    y: Operand,
    alpha: Operand = 1.0,
    beta: Operand = 0.0,
    transA: Any = None,
    transB: Any = None,
    strict_shapes: bool = False,
) -> None:
    """alpha * a @ b, with either matrix transposed first."""
    _general_product(a, b, None, y, alpha, beta, (transA, transB))


@template
def svm_kernel(
    x: Operand,
    vectors: Operand,
    out: Operand,
    kernel: str = "rbf",
    gamma: float = 1.0,
    offset: float = 0.0,
    degree: float = 3,
) -> None:
    """How alike each row of `x` is to each support vector, by a linear, poly, rbf or sigmoid kernel."""
    one_of(kernel, ("linear", "poly", "rbf", "sigmoid"), "an SVM's kernel")
    samples, features, count = axis_sizes((x, "samples features"), (vectors, "vectors features"))
    (n, v), (f,) = result_indices(out, (samples, count), "nv"), pm.indices(features, names="f")
    if kernel == "rbf":
        alike: Operand = pm.exp(-gamma * pm.sum(f, pm.square(widened(x[n, f]) - vectors[v, f])))
    else:
        alike = pm.sum(f, widened(x[n, f]) * vectors[v, f])
        alike = alike if kernel == "linear" else gamma * alike + offset
        alike = pm.tanh(alike) if kernel == "sigmoid" else alike**degree if kernel == "poly" else alike
    out[n, v] = cast_like(alike, x, vectors)


_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _labels(term: str, spare: int) -> list[str]:
    """A term's letters. The axes under its dots are numbered from the right, so that they broadcast."""
    head, dots, tail = term.partition("...")
    return [*head, *(str(k) for k in reversed(range(spare if dots else 0))), *tail]


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes, and of the result's."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks) or not all(map(_TERM.fullmatch, [*terms, wanted])):
        raise GraphError(f"'{equation}' is not an einsum equation for {len(ranks)} operands", user_source())
    labels = [_labels(term, rank - len(term.replace("...", ""))) for term, rank in zip(terms, ranks)]
    known = {label for term in labels for label in term}
    once = sorted(letter for letter, count in Counter(given).items() if count == 1 and letter.isalpha())
    kept = _labels(wanted if arrow else "..." + "".join(once), sum(map(str.isdigit, known)))
    if len(set(kept)) != len(kept) or not known.issuperset(kept):
        raise GraphError(f"the result of '{equation}' repeats a letter or has a new one", user_source())
    return labels, kept


@template
def einsum(*operands: Operand, equation: str = "") -> None:
    """NumPy's `einsum` of every operand but the last, which receives the result."""
    factors = operands[:-1]
    labels, kept = _parsed(equation, [len(dims_of(x)) for x in factors])
    sizes: dict[str, Size] = {}
    for term, x in zip(labels, factors):
        for label, size in zip(term, require_rank(x, len(term), len(term), f"({', '.join(term)})")):
            sizes[label] = broadcast_size(sizes.get(label, size), size)
    out, summed = operands[-1], [label for label in sizes if label not in kept]
    outer = result_indices(out, [sizes[label] for label in kept], kept)
    inner = pm.indices(*(sizes[label] for label in summed), names=summed)
    at = dict(zip(kept + summed, outer + inner))
    elements = [
        broadcast_at(x, [at[k] for k in term], tuple(sizes[k] for k in term))
        for term, x in zip(labels, factors)
    ]
    product = reduce(operator.mul, elements)
    out[outer] = pm.sum(inner, product) if inner else product


Batch = tuple[pm.index, ...]


def _working_copy(a: Operand, name: str) -> tuple[pm.temp, Batch]:
    """A real copy of some matrices, of 32 bits or more, and an index for each axis of their batch."""
    if len(a.dims) < 2:
        raise ShapeError(f"expected a matrix, not an array of shape {show_shape(a.dims)}", user_source())
    copy = pm.temp(name, shape=a.dims)
    copy.write(widened(a))
    return copy, pm.indices(*a.dims[:-2])


def _order(a: Operand) -> Size:
    return same_size(a.dims[-2], a.dims[-1], "the rows and columns of a square matrix")


def _swap(array: pm.temp, one: tuple[Operand, ...], other: tuple[Operand, ...]) -> None:
    held = array[one]
    array[one] = array[other]
    array[other] = held


def _factored(a: Operand) -> tuple[pm.temp, pm.temp, pm.temp, Batch]:
    """(lu, rows, sign, batch): a[rows] = L U by partial pivoting, and the sign of that order of rows.

    Each trip finishes one column and one row, so a gradient saves no more than those.
    """
    lu, b = _working_copy(a, "lu")
    n = _order(a)
    rows, sign = pm.temp("rows", shape=a.dims[:-1]), pm.temp("sign", shape=a.dims[:-2])
    (every,) = pm.indices(n)
    rows[*b, every], sign[b] = every, 1
    with pm.loop(0, n - 1) as k:
        i, j, done = pm.index(k, n - 1), pm.index(k + 1, n - 1), pm.index(0, k - 1)
        lu[*b, i, k] -= pm.sum([done], lu[*b, i, done] * lu[*b, done, k])
        pivot = pm.argmax([i], pm.abs(lu[*b, i, k]))
        _swap(lu, (*b, k, every), (*b, pivot, every))
        _swap(rows, (*b, k), (*b, pivot))
        sign[b] = pm.where(pm.equal(pivot, k), sign[b], -sign[b])
        lu[*b, k, j] -= pm.sum([done], lu[*b, k, done] * lu[*b, done, j])
        lu[*b, j, k] = lu[*b, j, k] / pm.where(pm.equal(lu[*b, k, k], 0), 1, lu[*b, k, k])
    return lu, rows, sign, b


def _substitute(lu: pm.temp, x: pm.temp, b: Batch) -> None:
    """Replace x, a vector or columns of them, by the solution of L U y = x."""
    n, columns = lu.dims[-1], pm.indices(*x.dims[len(b) + 1 :])
    with pm.loop(1, n - 1) as i:
        j = pm.index(0, i - 1)
        x[*b, i, *columns] -= pm.sum([j], lu[*b, i, j] * x[*b, j, *columns])
    with pm.loop(n - 1, 0, -1) as i:
        j = pm.index(i + 1, n - 1)
        rest = pm.sum([j], lu[*b, i, j] * x[*b, j, *columns])
        x[*b, i, *columns] = (x[*b, i, *columns] - rest) / lu[*b, i, i]


@template
def solve(a: Operand, b: Operand, out: Operand) -> None:
    """The x for which a @ x = b, by LU with partial pivoting. `b` has a's axes, or one fewer for vectors.

    A singular matrix gives infinities or NaNs.
    """
    lu, rows, _, batch = _factored(a)
    if len(b.dims) - len(batch) not in (1, 2):
        message = f"a has shape {show_shape(a.dims)}, so b can't have {show_shape(b.dims)}"
        raise ShapeError(message, user_source())
    leading = [same_size(*sizes, "the batch and rows of a and b") for sizes in zip(a.dims[:-1], b.dims)]
    shape = give_shape(out, (*leading, *b.dims[len(leading) :]))
    x, (i, *columns) = pm.temp("x", shape=shape), pm.indices(*shape[len(batch) :])
    x[*batch, i, *columns] = widened(b[*batch, rows[*batch, i], *columns])
    _substitute(lu, x, batch)
    out[()] = cast_like(x, a, b)


@template
def inv(a: Operand, out: Operand) -> None:
    """The inverse, by LU with partial pivoting. A singular matrix gives infinities or NaNs."""
    lu, rows, _, b = _factored(a)
    x, (i, j) = pm.temp("x", shape=give_shape(out, a.dims)), pm.indices(*a.dims[-2:])
    x[*b, i, j] = cast_like(pm.cast("float32", pm.equal(rows[*b, i], j)), lu)
    _substitute(lu, x, b)
    out[()] = cast_like(x, a)


@template
def det(a: Operand, out: Operand) -> None:
    """The determinant, by LU with partial pivoting."""
    lu, _, sign, b = _factored(a)
    (k,) = pm.indices(a.dims[-1])
    give_shape(out, a.dims[:-2])
    out[b] = cast_like(sign[b] * pm.prod([k], lu[*b, k, k]), a)


@template
def cholesky(a: Operand, out: Operand) -> None:
    """The lower triangular L for which L @ L.T = a, from the lower half of a real matrix.

    One that isn't positive definite gives NaNs.
    """
    lower, b = _working_copy(a, "lower")
    n = _order(a)
    with pm.loop(0, n - 1) as j:
        i, k = pm.index(j, n - 1), pm.index(0, j - 1)
        lower[*b, i, j] -= pm.sum([k], lower[*b, i, k] * lower[*b, j, k])
        lower[*b, i, j] = lower[*b, i, j] / pm.sqrt(lower[*b, j, j])
    at = result_indices(out, a.dims)
    out[at] = cast_like(pm.where(at[-2] >= at[-1], lower[at], 0), a)


@template
def qr(a: Operand, q: Operand, r: Operand) -> None:
    """The reduced factors of a real matrix, a = q @ r, by Householder reflections with LAPACK's signs."""
    upper, b = _working_copy(a, "upper")
    m, n = a.dims[-2:]
    rank = min(m, n) if isinstance(m, int) and isinstance(n, int) else pm.minimum(m, n)
    v, basis = (pm.temp(name, shape=(*a.dims[:-2], m, rank)) for name in ("v", "basis"))
    tau = pm.temp("tau", shape=(*a.dims[:-2], rank))

    def reflect(x: pm.temp, k: pm.loop) -> None:
        i, row, j = pm.index(k, m - 1), pm.index(k, m - 1), pm.index(k, x.dims[-1] - 1)
        x[*b, i, j] -= v[*b, i, k] * (tau[*b, k] * pm.sum([row], v[*b, row, k] * x[*b, row, j]))

    with pm.loop(0, rank - 1) as k:
        below, whole, head = pm.index(k + 1, m - 1), pm.index(k, m - 1), upper[*b, k, k]
        is_done = pm.max([below], pm.abs(upper[*b, below, k])) <= 0
        scale = pm.stop_gradient(pm.max([whole], pm.abs(upper[*b, whole, k])))  # so no square overflows
        length = scale * pm.sqrt(pm.sum([whole], pm.square(upper[*b, whole, k] / scale)))
        peak = pm.where(head < 0, length, -length)
        tau[*b, k] = pm.where(is_done, 0, (peak - head) / peak)
        v[*b, below, k] = pm.where(is_done, 0, upper[*b, below, k] / (head - peak))
        v[*b, k, k] = 1
        reflect(upper, k)
    at = result_indices(q, basis.dims)
    basis[at] = cast_like(pm.cast("float32", pm.equal(at[-2], at[-1])), upper)
    with pm.loop(rank - 1, 0, -1) as k:
        reflect(basis, k)
    q[at] = cast_like(basis[at], a)
    at = result_indices(r, (*a.dims[:-2], rank, n))
    r[at] = cast_like(pm.where(at[-2] <= at[-1], upper[at], 0), a)
