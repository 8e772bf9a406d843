"""Matrix products and other contractions."""

from __future__ import annotations

import operator
import re
from collections import Counter
from functools import reduce
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError, ShapeError
from pmlang.lang.node import Size, is_numeric
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import broadcast_size, matmul_shape, same_size
from pmlang.lang.template import give_shape
from pmlang.ops.defining import Operand, is_number, require_rank, result_indices, scaled, stretched, template

_MATRIX = "(rows, columns)"


def _matrix_vector(x: Operand, w: Operand, y: Operand) -> tuple[pm.index, Operand]:
    rows, columns = require_rank(w, 2, 2, _MATRIX)
    (length,) = require_rank(x, 1, 1, "(columns,)")
    (i,) = result_indices(y, (rows,), "i")
    (j,) = pm.indices(
        same_size(columns, length, f"the columns of '{w.name}' and the length of '{x.name}'"), names="j"
    )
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
    if not a.dims or len(w.dims) != 2:
        return False
    inner, (rows, columns) = a.dims[-1], w.dims
    return inner == columns and not (inner == rows) and is_numeric((inner, rows))  # noqa: SIM201


@template
def matmul(a: Operand, w: Operand, out: Operand) -> None:
    """a @ w, as in NumPy; or a @ w.T if only that fits."""
    w = pm.transpose(w) if _fits_only_transposed(a, w) else w
    give_shape(out, matmul_shape(a.dims, w.dims))
    out.write(a @ w)


def _general_product(
    a: Operand, b: Operand, c: Operand, y: Operand, alpha: Operand, beta: Operand, flips: tuple[Any, Any]
) -> None:
    first, second = (-1 if flip else 1 for flip in flips)
    sizes = require_rank(a, 1, None, "(..., rows, columns)")
    *rows, inner = *sizes[:-2], *sizes[-2:][::first]
    depth, columns = require_rank(b, 2, 2, _MATRIX)[::second]
    inner = same_size(inner, depth, f"the inner sizes of the product of '{a.name}' and '{b.name}'")
    *m, p = at = result_indices(y, (*rows, columns), "bmp"[-len(sizes) :])
    (n,) = pm.indices(inner, names="n")
    total = scaled(pm.sum(n, a[m[:-1], (*m[-1:], n)[::first]] * b[(n, p)[::second]]), alpha)
    if c is not None and not is_number(beta, 0):
        total = total + scaled(c[stretched(at, (*rows, columns), c.dims)], beta)
    y[m, p] = total


@template
def gemm(
    a: Operand,
    b: Operand,
    c: Operand,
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


def _labels(term: str, spare: int) -> list[str]:
    """A term's letters. The axes under its dots are numbered from the right, so that they broadcast."""
    head, dots, tail = term.partition("...")
    return [*head, *(str(k) for k in reversed(range(spare if dots else 0))), *tail]


@template
def einsum(*operands: Operand, equation: str = "") -> None:
    """NumPy's `einsum` of every operand but the last, which receives the result."""
    *factors, out = operands
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(factors) or not all(
        re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in [*terms, wanted]
    ):
        raise GraphError(f"'{equation}' is not an einsum equation for {len(factors)} operands", user_source())
    labels = [_labels(term, len(x.dims) - len(term) + 3) for term, x in zip(terms, factors)]
    sizes: dict[str, Size] = {}
    for own, x in zip(labels, factors):
        if len(own) != len(x.dims):
            raise ShapeError(
                f"'{equation}' gives {len(own)} axes to '{x.name}', which has {len(x.dims)}", user_source()
            )
        for label, size in zip(own, x.dims):
            sizes[label] = broadcast_size(sizes.get(label, size), size)
    once = sorted(letter for letter, count in Counter(given).items() if count == 1 and letter.isalpha())
    kept = _labels(wanted if arrow else "..." + "".join(once), sum(map(str.isdigit, sizes)))
    if len(set(kept)) != len(kept) or not sizes.keys() >= set(kept):
        raise GraphError(f"the result of '{equation}' repeats a letter or has a new one", user_source())
    at = dict(zip(kept, result_indices(out, [sizes[label] for label in kept], kept)))
    summed = [label for label in sizes if label not in at]
    at |= zip(summed, pm.indices(*(sizes[label] for label in summed), names=summed))
    loads = [
        x[stretched([at[k] for k in own], tuple(sizes[k] for k in own), x.dims)]
        for own, x in zip(labels, factors)
    ]
    product = reduce(operator.mul, loads)
    out[[at[label] for label in kept]] = (
        pm.sum([at[label] for label in summed], product) if summed else product
    )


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
    if kernel not in ("linear", "poly", "rbf", "sigmoid"):
        raise GraphError(f"an SVM's kernel is linear, poly, rbf or sigmoid, not {kernel!r}", user_source())
    (samples, features), (count, width) = (require_rank(each, 2, 2, _MATRIX) for each in (x, vectors))
    n, v = result_indices(out, (samples, count), "nv")
    (f,) = pm.indices(
        same_size(features, width, f"the features in '{x.name}' and in '{vectors.name}'"), names="f"
    )
    if kernel == "rbf":
        out[n, v] = pm.exp(-gamma * pm.sum(f, pm.square(x[n, f] - vectors[v, f])))
        return
    product: Operand = pm.sum(f, x[n, f] * vectors[v, f])
    product = product if kernel == "linear" else gamma * product + offset
    out[n, v] = pm.tanh(product) if kernel == "sigmoid" else product**degree if kernel == "poly" else product
