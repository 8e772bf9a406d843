"""Losses, and steps of training."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError, UnsupportedError
from pmlang.lang.node import Size, is_numeric
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.lang.template import give_shape
from pmlang.ops.activations import log_probabilities
from pmlang.ops.defining import Operand, is_number, replaced, require_rank, template
from pmlang.ops.normalization import channel_indices, mean_over


def write_loss(out: Operand, at: tuple[pm.index, ...], losses: Operand, reduction: str) -> None:
    """Write the losses at the indices `at`: their "mean", their "sum", or with "none" each of them."""
    if reduction not in ("mean", "sum", "none"):
        raise GraphError(f"a loss's reduction is 'mean', 'sum' or 'none', not {reduction!r}", user_source())
    if reduction == "none" or not at:
        give_shape(out, tuple(k.extent for k in at))
        out[at] = losses
    else:
        give_shape(out, ())
        out.write(mean_over(at, losses) if reduction == "mean" else pm.sum(at, losses))


def _class_axis(scores: Operand) -> int:
    return int(len(require_rank(scores, 1, None, "(batch, classes, ...) or (classes,)")) > 1)


def _negative_likelihood(logs: Operand, targets: Operand, out: Operand, reduction: str) -> None:
    axis = _class_axis(logs)
    samples = replaced(logs.dims, axis)
    if samples:
        given = require_rank(targets, len(samples), len(samples), "of the scores, without the classes")
        samples = tuple(
            same_size(a, b, "the numbers of scored samples and of targets") for a, b in zip(samples, given)
        )
    at = pm.indices(*samples, names="n")
    write_loss(out, at, -logs[at[:axis], targets[at], at[axis:]], reduction)


@template
def nll_loss(logs: Operand, targets: Operand, out: Operand, reduction: str = "mean") -> None:
    """Minus the log-probability of each sample's target class."""
    _negative_likelihood(logs, targets, out, reduction)


@template
def cross_entropy_loss(z: Operand, y: Operand, loss: Operand, reduction: str = "mean") -> None:
    """`nll_loss` of the log-softmax of the scores `z`."""
    logs = log_probabilities(z, pm.indices(*z.dims, names="nc"), _class_axis(z))
    _negative_likelihood(logs, y, loss, reduction)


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
def sgd(
    param: Operand,
    grad: Operand,
    lr: Operand = 0.01,
    momentum: Operand = 0.0,
    weight_decay: Operand = 0.0,
    dampening: float = 0.0,
    nesterov: bool = False,
) -> None:
    """One step of gradient descent on the state `param`, as in PyTorch. Momentum has its own state."""
    if not is_number(dampening, 0):
        raise UnsupportedError("sgd has no dampening", user_source())
    step = grad if is_number(weight_decay, 0) else grad + weight_decay * param
    if not is_number(momentum, 0):
        if not is_numeric(param.dims):
            raise UnsupportedError(
                f"sgd with momentum needs numbers for the shape of '{param.name}'", user_source()
            )
        velocity = pm.state("velocity", init_value=np.zeros(param.dims, param.dtype or "float32"))
        velocity.write(momentum * velocity + step)
        step = step + momentum * velocity if nesterov else velocity
    param.write(param - lr * step)


@template
def batchnorm_grad(
    x: Operand,
    scale: Operand,
    b: Operand,
    mean: Operand,
    var: Operand,
    grad: Operand,
    x_grad: Operand,
    scale_grad: Operand,
    b_grad: Operand,
    optimizer: str,
    optimizer_kwargs: Mapping[str, Any],
    eps: float = 1e-5,
) -> None:
    """The gradients of batch norm, given the batch's own `mean` and `var`; then a step on `scale` and `b`."""
    if optimizer != "sgd":
        raise UnsupportedError(f"batchnorm_grad's optimizer must be 'sgd', not {optimizer!r}", user_source())
    n, c, *places = at = channel_indices(x, x_grad, scale, b, mean, var)
    samples, inverse_std = [n, *places], pm.rsqrt(var[c] + eps)
    normal = (x[at] - mean[c]) * inverse_std
    along_normal = grad[at] * normal
    for result, terms in ((scale_grad, along_normal), (b_grad, grad[at])):
        give_shape(result, (c.extent,))
        result[c] = pm.sum(samples, terms)
    spread = grad[at] - mean_over(samples, grad[at]) - normal * mean_over(samples, along_normal)
    x_grad[at] = spread * (scale[c] * inverse_std)
    sgd(scale, scale_grad, **optimizer_kwargs)
    sgd(b, b_grad, **optimizer_kwargs)
