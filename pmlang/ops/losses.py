"""Losses. A `reduction` takes their "mean" or their "sum", or with "none" keeps each."""

from __future__ import annotations

from collections.abc import Callable

from pmlang import lang as pm
from pmlang.lang.element_types import cast_like, widened
from pmlang.lang.template import give_shape
from pmlang.ops.activations import log_probabilities
from pmlang.ops.checks import one_of, require_rank, same_shape
from pmlang.ops.defining import Operand, extents_of, replaced, template
from pmlang.ops.reducing import mean_over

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
