"""Matrix products and other contractions."""

from __future__ import annotations

from typing import Any

from pmlang import lang as pm
from pmlang.lang.element_types import cast_like, widened
from pmlang.lang.node import is_concrete
from pmlang.lang.sizes import matmul_shape, same_size
from pmlang.lang.template import give_shape
from pmlang.ops.checks import axis_sizes, one_of, require_rank
from pmlang.ops.defining import Operand, broadcast_at, dims_of, result_indices, template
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
