"""`pm.grad`, and `pm.create_training_graph`, which adds a loss, gradients and updates to a model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang.errors import GraphError, UnknownNameError
from pmlang.ir.dtypes import is_float
from pmlang.lang import Node, indices
from pmlang.lang.binding import default_outputs, descendants, final_outputs
from pmlang.lang.feeds import find
from pmlang.lang.gradient import backward, gradient
from pmlang.lang.printer import mention
from pmlang.lang.scope import detached, user_source
from pmlang.lang.structure import copy_graph
from pmlang.ops import normalization, training
from pmlang.ops.defining import replaced
from pmlang.passes.lowering import as_ordinary


def grad(graph: Node, loss: str | Node, variables: str | Node | Sequence[str | Node]) -> Node:
    """A copy of the graph that also has an output NAME_grad for each variable: the derivative of `loss`.

    Sizes and types may be unbound. The loss must come out as one number.
    """
    loss_name, names = name_in(graph, loss), names_in(graph, variables)
    if not names:
        raise GraphError("grad needs at least one variable to differentiate by", user_source())
    copy = editable_copy(graph, [loss_name])
    declared = default_outputs(copy)
    added = add_gradients(copy, find(copy, loss_name), names)
    declare_outputs(copy, [*declared, *(result.name for result in added)])
    return copy


def add_gradients(graph: Node, loss: Node, names: Sequence[str]) -> list[pm.output]:
    """Give a graph the output NAME_grad for each of some variables."""
    for name in names:
        if f"{name}_grad" in graph.nodes:
            raise GraphError(
                f"the graph already has a node named '{name}_grad'; rename it first", user_source()
            )
    source = user_source()
    with detached(), graph:
        sweep = backward(loss, [find(graph, name) for name in names])
        sweep.source = source
        results = [pm.output(f"{name}_grad") for name in names]
        for position, result in enumerate(results):
            result.write(gradient(sweep, position))
    return results


def weighted_sum(value: Node, weights: Node) -> Node:
    """The loss whose gradient with respect to `value` is `weights`."""
    at = indices(*value.dims)
    return pm.sum(at, value[at] * weights[at]) if at else value * weights


def editable_copy(graph: Node, wanted: Sequence[str] | None = None) -> Node:
    """A copy of a graph of any granularity, to which formulas can be added."""
    ordinary, _ = as_ordinary(graph, wanted)
    return copy_graph(ordinary)


def declare_outputs(graph: Node, names: Sequence[str]) -> None:
    """Make these the results that a compiled graph gives by default."""
    if default_outputs(graph) != list(names):
        graph.kwargs["outputs"] = list(names)


def names_in(graph: Node, keys: str | Node | Sequence[str | Node]) -> list[str]:
    """The distinct paths of one node or of several."""
    listed = [keys] if isinstance(keys, str | Node) else keys
    return list(dict.fromkeys(name_in(graph, key) for key in listed))


def name_in(graph: Node, key: str | Node) -> str:
    """The path by which a node is found in the graph, and so in its copies."""
    if isinstance(key, str):
        return key
    parts, node = [], find(graph, key)
    while (listed := graph.nodes.name_of(node)) is None:
        if node.graph is None or (own := node.graph.nodes.name_of(node)) is None:
            raise GraphError(f"{mention(key)} has no name in the graph '{graph.name}'", user_source())
        parts.append(own)
        node = node.graph
    return "/".join([listed, *reversed(parts)])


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
        for (name, weight), slope in zip(weights.items(), gradients):
            multiplier = (rate_multipliers or {}).get(name)
            own_rate = shared_rate if multiplier is None else shared_rate * multiplier
            update(weight, slope, lr=own_rate, name=f"{name}_{optimizer}", **settings)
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
