"""Classical learners, each as one step of training on its states."""

from __future__ import annotations

from collections.abc import Callable

from pmlang import lang as pm
from pmlang.lang.element_types import cast_like, widened
from pmlang.lang.node import Size
from pmlang.ops.checks import axis_sizes
from pmlang.ops.defining import Operand, result_indices, template


def _regression_step(
    error: Callable[[Operand], Operand], x: Operand, w: Operand, mu: Operand, m: Size
) -> None:
    i = pm.index(0, (m - 1).set_name("m-1") if isinstance(m, pm.Node) else m - 1, name="i")
    h = pm.sum([i], x[i] * w[i], name="h")
    gradient = (error(h) * x[i]).set_name("d*x")
    w[i] = w[i] - mu * gradient[i]


@template
def linear_regressor_train(x: Operand, w: Operand, y: Operand, mu: Operand, m: Size) -> None:
    """One step of least squares on the state `w`, from a sample of `m` features."""
    _regression_step(lambda h: (h - y).set_name("h-y"), x, w, mu, m)


@template
def logistic_regressor_train(x: Operand, w: Operand, y: Operand, mu: Operand, m: Size) -> None:
    """One step of logistic regression on the state `w`."""
    _regression_step(lambda h: (pm.sigmoid(h) - y).set_name("h-y"), x, w, mu, m)


@template
def svm_classifier_train(x: Operand, w: Operand, y: Operand, mu: Operand, m: Size) -> None:
    """One step on the state `w`, with the error -y * (y * w.x > 1)."""
    _regression_step(lambda h: (0 - y) * (y * h > 1), x, w, mu, m)


@template
def recommender_train(
    x1: Operand,
    x2: Operand,
    r1: Operand,
    y1: Operand,
    r2: Operand,
    y2: Operand,
    w1: Operand,
    w2: Operand,
    mu: Operand,
) -> None:
    """One step of matrix factorisation on the states `w1` and `w2`.

    `y1` has the ratings of the rows of `w1` against the factor `x2`, and `r1` is 1 where there is a rating.
    """
    for w, x, r, y in ((w1, x2, r1, y1), (w2, x1, r2, y2)):
        sizes = axis_sizes((w, "rows factors"), (x, "factors"), (r, "rows"), (y, "rows"))
        i, f = pm.indices(*sizes, names="if")
        error = pm.sum([f], w[i, f] * x[f]) * r[i] - y[i]
        w[i, f] = w[i, f] - mu * (error[i] * x[f])


@template
def backprop_train(x: Operand, y: Operand, w1: Operand, w2: Operand, mu: Operand) -> None:
    """One step on the weights of two sigmoid layers, down the gradient of half the squared error."""
    sizes = axis_sizes((x, "inputs"), (w1, "hidden inputs"), (w2, "outputs hidden"), (y, "outputs"))
    i, h, o = pm.indices(*sizes, names="iho")
    hidden = pm.sigmoid(pm.sum([i], w1[h, i] * x[i]))
    guess = pm.sigmoid(pm.sum([h], w2[o, h] * hidden[h]))
    late = (guess[o] - y[o]) * (guess[o] * (1 - guess[o]))
    early = pm.sum([o], w2[o, h] * late[o]) * (hidden[h] * (1 - hidden[h]))
    w1[h, i] = w1[h, i] - mu * (early[h] * x[i])
    w2[o, h] = w2[o, h] - mu * (late[o] * hidden[h])


@template
def kmeans_step(points: Operand, centres: Operand, labels: Operand) -> None:
    """Lloyd's step: label each point with its nearest centre, and move each centre to the mean of its points.

    A centre that has none stays where it is.
    """
    count, features, clusters = axis_sizes((points, "points features"), (centres, "clusters features"))
    (n,), (k, d) = result_indices(labels, [count], "n"), pm.indices(clusters, features, names="kd")
    labels[n] = pm.argmin([k], pm.sum([d], pm.square(widened(points[n, d]) - centres[k, d])))
    is_member = pm.equal(labels[n], k)
    size = pm.sum([n], pm.where(is_member, 1.0, 0.0))
    total = pm.sum([n], pm.where(is_member, widened(points[n, d]), 0))
    centres[k, d] = pm.where(size[k] > 0, cast_like(total[k, d] / size[k], points), centres[k, d])
