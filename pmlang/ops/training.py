"""Losses, and steps that update a state from its gradient.

A loss's `reduction` takes the "mean" or the "sum" of its terms, or with "none" keeps each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError, UnsupportedError
from pmlang.ir.dtypes import is_float
from pmlang.lang.functions import cast_like, widened, widened_if_real
from pmlang.lang.node import is_concrete
from pmlang.lang.scope import user_source
from pmlang.lang.template import give_shape
from pmlang.ops.defining import (
    Operand,
    dims_of,
    extents_of,
    one_of,
    replaced,
    require_rank,
    same_shape,
    template,
)
from pmlang.ops.normalization import channel_indices, log_probabilities
from pmlang.ops.reducing import mean_over
from pmlang.ops.symbolic import is_number

# PyTorch's floor on a logarithm in binary cross-entropy.
_LEAST_LOG = -100


def _write_loss(
    out: Operand, at: tuple[pm.index, ...], losses: Operand, reduction: str, *sources: Operand
) -> None:
    """Reduce the losses at the indices `at`, and write them in the type of their sources."""
    if one_of(reduction, ("mean", "sum", "none"), "a loss's reduction") == "none" or not at:
        give_shape(out, extents_of(at))
        out[at] = cast_like(losses, *sources)
    else:
        give_shape(out, ())
        out[()] = cast_like(mean_over(at, losses) if reduction == "mean" else pm.sum(at, losses), *sources)


def _class_axis(scores: Operand) -> int:
    return int(len(require_rank(scores, 1, None, "(batch, classes, ...) or (classes,)")) > 1)


def _negative_likelihood(logs: Operand, targets: Operand, out: Operand, reduction: str) -> None:
    axis = _class_axis(logs)
    samples = replaced(logs.dims, axis)
    if samples or targets.dims != (1,):
        samples = same_shape(targets, samples, "the batch of scores")
    at = pm.indices(*samples, names="n")
    _write_loss(out, at, -logs[at[:axis], targets[at], at[axis:]], reduction)


@template
def nll_loss(logs: Operand, targets: Operand, out: Operand, reduction: str = "mean") -> None:
    """Minus the log-probability of each sample's target class."""
    _negative_likelihood(logs, targets, out, reduction)


@template
def cross_entropy_loss(z: Operand, y: Operand, loss: Operand, reduction: str = "mean") -> None:
    """`nll_loss` of the log-softmax of the scores `z`."""
    logs = log_probabilities(z, pm.indices(*z.dims, names="nc"), _class_axis(z))
    logs.set_name("class_scores")  # for the error about a label that is out of range
    _negative_likelihood(logs, y, loss, reduction)


def _compare(
    loss: Callable[[Operand, Operand], Operand], x: Operand, target: Operand, out: Operand, reduction: str
) -> None:
    at = pm.indices(*same_shape(target, x.dims, f"'{x.name}'"))
    _write_loss(out, at, loss(widened(x[at]), target[at]), reduction, x, target)


@template
def mse_loss(x: Operand, target: Operand, loss: Operand, reduction: str = "mean") -> None:
    """The squared difference."""
    _compare(lambda a, b: pm.square(a - b), x, target, loss, reduction)


@template
def l1_loss(x: Operand, target: Operand, loss: Operand, reduction: str = "mean") -> None:
    """The absolute difference."""
    _compare(lambda a, b: pm.abs(a - b), x, target, loss, reduction)


def _cross_entropy(p: Operand, y: Operand) -> Operand:
    logs = [
        pm.where(logarithm < _LEAST_LOG, _LEAST_LOG, logarithm) for logarithm in (pm.log(p), pm.log1p(-p))
    ]
    return -(y * logs[0] + (1 - y) * logs[1])


@template
def binary_cross_entropy_loss(p: Operand, target: Operand, loss: Operand, reduction: str = "mean") -> None:
    """-(y log p + (1 - y) log(1 - p)), for probabilities. No logarithm is less than -100."""
    _compare(_cross_entropy, p, target, loss, reduction)


def _logit_cross_entropy(z: Operand, y: Operand) -> Operand:
    return pm.where(z > 0, z * (1 - y) + pm.log1p(pm.exp(-z)), pm.log1p(pm.exp(z)) - z * y)


@template
def logistic_loss(z: Operand, target: Operand, loss: Operand, reduction: str = "mean") -> None:
    """`binary_cross_entropy_loss` of sigmoid(z), which stays accurate where the sigmoid saturates."""
    _compare(_logit_cross_entropy, z, target, loss, reduction)


def own_dtype(param: Operand) -> np.dtype:
    """The type in which a parameter is declared or initialised, else float32."""
    is_typed = param.default is not None and is_float(np.asarray(param.default).dtype)
    return param.dtype or (np.asarray(param.default).dtype if is_typed else np.dtype("float32"))


def _require_fit(param: Operand, grad: Operand) -> None:
    """A gradient would otherwise broadcast."""
    if param.dims and dims_of(grad):
        same_shape(grad, param.dims, f"'{param.name}'")


def _running(name: str, param: Operand, op_name: str) -> pm.state:
    """A new state of zeros, shaped like a parameter. In float16, squared gradients would vanish."""
    shape = param.dims if param.default is None else np.shape(param.default)
    if not is_concrete(shape):
        raise UnsupportedError(f"{op_name} needs numbers for the shape of '{param.name}'", user_source())
    return pm.state(
        name, init_value=np.zeros(shape, np.promote_types(own_dtype(param), "float32")), wide=True
    )


def _decayed(grad: Operand, param: Operand, weight_decay: Operand) -> Operand:
    return grad if is_number(weight_decay, 0) else grad + weight_decay * param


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
    _require_fit(param, grad)
    step = _decayed(grad, param, weight_decay)
    if not is_number(momentum, 0):
        velocity = _running("velocity", param, "sgd with momentum")
        velocity.write(momentum * velocity + step)
        step = step + momentum * velocity if nesterov else velocity
    param.write(cast_like(param - lr * step, param, grad))


def _unbiased(moment: Operand, decay: float, step: Operand) -> Operand:
    """moment / (1 - decay ** step), without the cancellation in that difference."""
    return moment if decay == 0 else moment * (-1 / pm.expm1(step * math.log(decay)))


@template
def adam(
    param: Operand,
    grad: Operand,
    lr: Operand = 0.001,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Operand = 0.0,
    step: Operand = None,
) -> None:
    """One step of Adam on the state `param`, as in PyTorch. The moments `m` and `v` are its own states.

    `step` is the number of this step, from 1. Without it, the template counts for itself.
    """
    if not all(0 <= beta < 1 for beta in betas):
        raise GraphError(f"adam's betas must be at least 0 and less than 1, not {betas}", user_source())
    _require_fit(param, grad)
    dtype = np.promote_types(own_dtype(param), "float32")
    if step is None:
        step = pm.state("step", init_value=dtype.type(0), wide=True)
        step.write(step + 1)
    grad = _decayed(widened_if_real(grad), param, weight_decay)
    m, v = (_running(name, param, "adam") for name in "mv")
    m.write(betas[0] * m + (1 - betas[0]) * grad)
    v.write(betas[1] * v + (1 - betas[1]) * pm.square(grad))
    new = param - lr * _unbiased(m, betas[0], step) / (pm.sqrt(_unbiased(v, betas[1], step)) + eps)
    param.write(pm.cast(own_dtype(param), new) if dtype != own_dtype(param) else new)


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
