"""Normalizations, softmax and recurrent layers."""

from __future__ import annotations

from typing import Any

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx.reading import dtype_of
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import Value
from pmlang.ops.recurrent import ACTIVATIONS


def _normalize(op: Operator, template: Any, *others: Value | None, **settings: Any) -> Value:
    return op.emit(
        template, op.widened(), *others, to_type=op[0].dtype, eps=op.get("epsilon", 1e-5), **settings
    )


@translates("Softmax", "LogSoftmax")
def _softmax(op: Operator) -> Value:
    axes = range(op.axis(1), op[0].rank) if op.opset < 13 else [op.axis(-1)]
    template = ops.softmax if op.kind == "Softmax" else ops.log_softmax
    return op.emit(template, op[0], axis=axes[0] if len(axes) == 1 else tuple(axes))


@translates("BatchNormalization")
def _batch_norm(op: Operator) -> list[Value]:
    if not op.get("spatial", 1):
        raise UnsupportedError("pmlang has no batch norm with spatial=0")
    if op.get("training_mode", op.opset < 14 and op.wants(1)):
        results = [(0, op[0].dtype), (1, op[3].dtype), (2, op[4].dtype)]
        settings = {"eps": op.get("epsilon", 1e-5), "momentum": op.get("momentum", 0.9), "unbiased": False}
        return op.emit_many(ops.batch_norm_training, [op.widened(), *op.inputs(1)], results, **settings)
    return [_normalize(op, ops.batch_norm, *op.inputs(1), momentum=op.get("momentum", 0.9))]


@translates("LayerNormalization")
def _layer_norm(op: Operator) -> list[Value]:
    results = [_normalize(op, ops.layer_norm, op[1], op.optional(2), axis=op.axis(-1))]
    if op.wants(1) or op.wants(2):
        settings = {"axes": tuple(range(op.axis(-1), op[0].rank)), "eps": op.get("epsilon", 1e-5)}
        dtype = dtype_of(op.get("stash_type", 1), "its mean")
        results += op.emit_many(ops.moments, [op.widened()], [(1, dtype), (2, dtype)], **settings)
    return results


@translates("RMSNormalization")
def _rms_norm(op: Operator) -> Value:
    return _normalize(op, ops.rms_norm, op[1], axis=op.axis(-1))


@translates("InstanceNormalization")
def _instance_norm(op: Operator) -> Value:
    return _normalize(op, ops.group_norm, op[1], op[2], groups=op[0].dims[1])


@translates("GroupNormalization")
def _group_norm(op: Operator) -> Value | list[Value | None]:
    if op.opset < 21:  # one scale and one bias for each group, not for each channel
        return op.expand()
    return _normalize(op, ops.group_norm, op[1], op[2], groups=op.attributes["num_groups"])


@translates("LpNormalization")
def _lp_norm(op: Operator) -> Value:
    return op.emit(ops.lp_norm, op.widened(), axis=op.axis(-1), p=op.get("p", 2), to_type=op[0].dtype)


@translates("LRN")
def _lrn(op: Operator) -> Value:
    size = op.attributes["size"]
    factors = {"alpha": op.get("alpha", 1e-4), "beta": op.get("beta", 0.75), "bias": op.get("bias", 1.0)}
    return op.emit(ops.lrn, op[0], nsize=size, before=(size - 1) // 2, **factors)


def _activations(op: Operator) -> list[Any]:
    """Those that have settings take the next alpha and beta, while there are any."""
    lists, found = [iter(op.get(f"activation_{name}", ())) for name in ("alpha", "beta")], []
    for name in map(str.lower, op.get("activations", ())):
        defaults = ACTIVATIONS[name].__defaults__ if name in ACTIVATIONS else None
        found.append((name, *map(next, lists, defaults)) if defaults else name)
    return found


def _one_direction(op: Operator, x: Value, direction: int, count: int) -> list[Value]:
    """A recurrent layer's outputs at each step, then its last states."""

    def own(position: int, axis: int = 0) -> Value | None:
        return None if op.optional(position) is None else op.pick(op[position], axis, direction)

    settings = {
        "lengths": op.optional(4),
        "limit": op.get("clip"),
        "reverse": direction == 1 or op.get("direction") == "reverse",
    }
    if activations := _activations(op):
        used = {"RNN": 1, "GRU": 2, "LSTM": 3}[op.kind]
        settings["activations"] = tuple(activations[direction * used :][:used])
    if op.kind == "GRU":
        settings["reset_after"] = bool(op.get("linear_before_reset"))
    if op.kind == "LSTM":
        settings["peepholes"], settings["coupled"] = own(7), bool(op.get("input_forget"))
    shape = x.dims[1], op[2].dims[2]
    states = [
        own(position, op.get("layout", 0))
        or op.step(ops.tensor_expand, op.constant(0, x.dtype), new_shape=shape)
        for position in range(5, 5 + count)
    ]
    operands = [x, own(1), own(2), own(3), *states]
    return op.emit_many(ops.TEMPLATES[op.kind.lower()], operands, [(None, x.dtype)] * (1 + count), **settings)


@translates("RNN", "GRU", "LSTM")
def _recurrent(op: Operator) -> list[Value | None]:
    batch_first = op.get("layout", 0)
    x = op.transpose(op[0], (1, 0, 2)) if batch_first else op[0]
    directions = range(2 if op.get("direction") == "bidirectional" else 1)
    steps, *states = zip(
        *(_one_direction(op, x, direction, 2 if op.kind == "LSTM" else 1) for direction in directions)
    )
    y = op.transpose(op.stack(steps, 1), (2, 0, 1, 3), 0) if batch_first else op.stack(steps, 1, 0)
    return [
        y,
        *(op.stack(state, batch_first, k) if op.wants(k) else None for k, state in enumerate(states, 1)),
    ]
