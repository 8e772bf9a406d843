"""`pm.create_training_graph`: a model, its loss, its gradients and its updates, as one graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError, UnknownNameError
from pmlang.ir.dtypes import is_float
from pmlang.lang.binding import descendants, final_outputs
from pmlang.lang.feeds import find
from pmlang.lang.node import Node
from pmlang.lang.scope import detached, user_source
from pmlang.ops import normalization, training
from pmlang.ops.defining import replaced
from pmlang.passes.grad import add_gradients, declare_outputs, editable_copy, name_in, names_in

LOSSES = {
    "cross_entropy": training.cross_entropy_loss,
    "nll": training.nll_loss,
    "binary_cross_entropy": training.binary_cross_entropy_loss,
    "logistic": training.logistic_loss,
    "mse": training.mse_loss,
    "l1": training.l1_loss,
}
OPTIMIZERS = {"sgd": training.sgd, "adam": training.adam}
_TAKE_CLASSES = (training.cross_entropy_loss, training.nll_loss)


def create_training_graph(
    graph: Node,
    loss_func: str | Callable[..., Any] | None = "cross_entropy",
    optimizer: str = "sgd",
    parameters: str | Node | Sequence[str | Node] | None = None,
    output: str | Node | None = None,
    rate_multipliers: Mapping[str, float] | None = None,
    **settings: Any,
) -> Node:
    """A copy of a model in which each call is one step of training, and gives the output "loss".

    `loss_func` is a name, or a template (prediction, target, loss), and adds the input "target". If it is
    None, the model's output is the loss. `settings` go to the optimizer; its `lr` becomes the state
    "learning_rate". The parameters are by default the floating-point states that nothing writes.
    """
    update = _named(optimizer, OPTIMIZERS, "optimizer")
    if isinstance(loss_func, str):
        loss_func = _named(loss_func.removesuffix("_loss"), LOSSES, "loss")
    known = inspect.signature(update.define_graph).parameters
    rate = settings.pop("learning_rate", settings.pop("lr", known["lr"].default))
    _require_known(settings, known, f"{optimizer} has no setting")
    model = editable_copy(graph)
    names = _trainable(model) if parameters is None else names_in(graph, parameters)
    weights = {name: _as_parameter(model, name) for name in names}
    if not weights:
        raise GraphError(f"the graph '{model.name}' has no state to train", user_source())
    _require_known(rate_multipliers or (), weights, "there is no parameter")
    prediction = find(model, _only_output(model) if output is None else name_in(graph, output))
    with detached(), model:
        gradients = add_gradients(model, _loss(prediction, loss_func), list(weights))
        dtype = np.promote_types(training.own_dtype(next(iter(weights.values()))), "float32")
        shared_rate = pm.state("learning_rate", init_value=dtype.type(rate), wide=True)
        if update is training.adam:
            settings["step"] = pm.state("adam_step", init_value=dtype.type(0), wide=True)
            settings["step"].write(settings["step"] + 1)
        for (name, weight), gradient in zip(weights.items(), gradients):
            multiplier = (rate_multipliers or {}).get(name)
            own_rate = shared_rate if multiplier is None else shared_rate * multiplier
            update(weight, gradient, lr=own_rate, name=f"{name}_{optimizer}", **settings)
    declare_outputs(model, ["loss"])
    return model


def _require_known(names: Iterable[str], known: Collection[str], complaint: str) -> None:
    for name in names:
        if name not in known:
            raise UnknownNameError.among(name, known, complaint)


def _named(name: str, table: Mapping[str, Any], kind: str) -> Any:
    _require_known([name], table, f"among {', '.join(table)} there is no {kind}")
    return table[name]


def _trainable(model: Node) -> list[str]:
    nodes = list(descendants(model))
    statistics = {
        argument
        for node in nodes
        if isinstance(node, normalization.batch_norm)
        for argument in node.args[3:5]
    }
    weights = [node for node in nodes if isinstance(node, pm.state) and not node.writes and _is_real(node)]
    return [
        name_in(model, node)
        for node in weights
        if node not in statistics and node.kwargs.get("trainable", True)
    ]


def _is_real(weight: pm.state) -> bool:
    if weight.dtype is not None:
        return is_float(weight.dtype)
    return weight.default is None or is_float(np.asarray(weight.default).dtype)


def _as_parameter(model: Node, name: str) -> pm.state:
    node = find(model, name)
    if not isinstance(node, pm.state):
        raise GraphError(f"only a state can be trained, and '{name}' is not one", user_source())
    return node


def _only_output(model: Node) -> str:
    names = final_outputs(model)
    if len(names) != 1:
        message = f"the graph '{model.name}' has the outputs {names}: choose the one to train with output="
        raise GraphError(message, user_source())
    return names[0]


def _loss(prediction: Node, loss_func: Callable[..., Any] | None) -> Node:
    if loss_func is None and prediction.name == "loss":
        return prediction
    loss = pm.output("loss")
    if loss_func is None:
        loss.write(prediction)
        return loss
    shape, dtype = prediction.dims, None
    if loss_func in _TAKE_CLASSES:
        shape, dtype = replaced(shape, int(len(shape) > 1)), "int64"
    loss_func(prediction, pm.input("target", shape, dtype=dtype), loss)
    return loss
