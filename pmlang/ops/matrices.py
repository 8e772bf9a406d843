"""Factorisations and linear systems. The last two axes are a matrix's, and any before them are a batch's."""

from __future__ import annotations

from pmlang import lang as pm
from pmlang.errors import ShapeError
from pmlang.lang.element_types import cast_like, widened
from pmlang.lang.node import Size, show_shape
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.lang.template import give_shape
from pmlang.ops.defining import Operand, result_indices, template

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
