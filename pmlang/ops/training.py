"""Losses between two arrays, and Adam."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError, ShapeError, UnsupportedError
from pmlang.lang.node import is_numeric, show_shape
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.ops.defining import Operand, is_number, template
from pmlang.ops.learning import write_loss

# PyTorch's floor on a logarithm in binary cross-entropy.
_LEAST_LOG = -100


def _compare(
    loss: Callable[[Operand, Operand], Operand], x: Operand, target: Operand, out: Operand, reduction: str
) -> None:
    if len(x.dims) != len(target.dims):
        shapes = f"'{x.name}' has shape {show_shape(x.dims)}, and '{target.name}' {show_shape(target.dims)}"
        raise ShapeError(f"a loss compares arrays of one shape, but {shapes}", user_source())
    what = f"the sizes of '{x.name}' and '{target.name}'"
    at = pm.indices(*(same_size(a, b, what) for a, b in zip(x.dims, target.dims)))
    write_loss(out, at, loss(x[at], target[at]), reduction)


@template
def mse_loss(x: Operand, target: Operand, loss: Operand, reduction: str = "mean") -> None:
    """The squared difference."""
    _compare(lambda a, b: pm.square(a - b), x, target, loss, reduction)


@template
def l1_loss(x: Operand, target: Operand, loss: Operand, reduction: str = "mean") -> None:
    """The absolute difference."""
    _compare(lambda a, b: pm.abs(a - b), x, target, loss, reduction)


def _surprise(p: Operand, y: Operand) -> Operand:
    logs = [pm.where(each < _LEAST_LOG, _LEAST_LOG, each) for each in (pm.log(p), pm.log1p(-p))]
    return -(y * logs[0] + (1 - y) * logs[1])


@template
def binary_cross_entropy_loss(p: Operand, target: Operand, loss: Operand, reduction: str = "mean") -> None:
    """-(y log p + (1 - y) log(1 - p)), for probabilities. No logarithm is less than -100."""
    _compare(_surprise, p, target, loss, reduction)


def _surprise_at_logit(z: Operand, y: Operand) -> Operand:
    return pm.where(z > 0, z * (1 - y) + pm.log1p(pm.exp(-z)), pm.log1p(pm.exp(z)) - z * y)


@template
def logistic_loss(z: Operand, target: Operand, loss: Operand, reduction: str = "mean") -> None:
    """`binary_cross_entropy_loss` of sigmoid(z), which stays accurate where the sigmoid saturates."""
    _compare(_surprise_at_logit, z, target, loss, reduction)


def own_dtype(param: Operand) -> np.dtype:
    """The type in which a parameter is declared or initialised, else float32."""
    is_typed = param.default is not None and np.asarray(param.default).dtype.kind == "f"
    return param.dtype or (np.asarray(param.default).dtype if is_typed else np.dtype("float32"))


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
    if not all(0 <= each < 1 for each in betas):
        raise GraphError(f"adam's betas must be at least 0 and less than 1, not {betas}", user_source())
    shape = param.dims if param.default is None else np.shape(param.default)
    if not is_numeric(shape):
        raise UnsupportedError(f"adam needs numbers for the shape of '{param.name}'", user_source())
    dtype = np.promote_types(own_dtype(param), "float32")  # squared gradients vanish in float16
    if step is None:
        step = pm.state("step", init_value=dtype.type(0))
        step.write(step + 1)
    grad = pm.cast(dtype, grad) if dtype != own_dtype(param) else grad
    grad = grad if is_number(weight_decay, 0) else grad + weight_decay * param
    m, v = (pm.state(name, init_value=np.zeros(shape, dtype)) for name in "mv")
    m.write(betas[0] * m + (1 - betas[0]) * grad)
    v.write(betas[1] * v + (1 - betas[1]) * pm.square(grad))
    new = param - lr * _unbiased(m, betas[0], step) / (pm.sqrt(_unbiased(v, betas[1], step)) + eps)
    param.write(pm.cast(own_dtype(param), new) if dtype != own_dtype(param) else new)
