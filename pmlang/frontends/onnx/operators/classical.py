"""The linear models and support vector machines of the domain ai.onnx.ml."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from pmlang import ops
from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx.translation import Operator, translates
from pmlang.frontends.onnx.values import MAX_CLASSES, Value, require_at_most
from pmlang.ir.dtypes import BOOL, FLOAT32, INT64

_MODELS = ("LinearRegressor", "LinearClassifier", "SVMClassifier", "SVMRegressor")


def _rows(kind: str, attributes: Mapping[str, Any]) -> tuple[str, int]:
    """The attribute that holds a model's matrix of features, and its number of rows."""
    if vectors := sum(attributes.get("vectors_per_class", ())) or attributes.get("n_supports"):
        return "support_vectors", vectors
    if kind.endswith("Regressor"):
        return "coefficients", attributes.get("targets", 1)
    labels = attributes.get("classlabels_ints") or attributes.get("classlabels_strings", ())
    return "coefficients", len(attributes.get("intercepts") or labels) or 1


def feature_counts(graph: onnx.GraphProto) -> dict[str, int]:
    """How many features the models in a graph have weights for, by the name of what each reads."""
    counts = {}
    for node in (inner for inner in graph.node if inner.op_type in _MODELS and inner.input):
        attributes = {
            attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
        }
        name, rows = _rows(node.op_type, attributes)
        counts[node.input[0]] = len(attributes.get(name, ())) // (rows or 1)
    return counts


def _weight(op: Operator, name: str, values: Any) -> Value:
    value = op.builder.constant(op.builder.fresh(name), values, FLOAT32)
    value.stored_type = onnx.TensorProto.FLOAT
    return value


def _samples(op: Operator) -> Value:
    x = op.cast(op[0], FLOAT32)
    return op.reshape(x, (1, *x.dims)) if x.rank == 1 else x


def _matrix(op: Operator) -> Value:
    name, rows = _rows(op.kind, op.attributes)
    return _weight(op, name, np.reshape(op.attributes[name], (rows, -1)))


def _linear_scores(op: Operator) -> Value:
    intercepts = _weight(op, "intercepts", op.get("intercepts") or op.get("rho") or [0.0])
    return op.step(ops.gemm, _samples(op), _matrix(op), intercepts, transB=True)


def _transformed(op: Operator, scores: Value, result: int) -> Value:
    match op.get("post_transform", "NONE"):
        case "NONE":
            return scores
        case "LOGISTIC":
            return op.emit(ops.elem_sigmoid, scores, result=result)
        case "SOFTMAX":
            return op.emit(ops.softmax, scores, axis=1, result=result)
    raise UnsupportedError(f"pmlang has no post_transform '{op.get('post_transform')}'")


def _both_classes(op: Operator, score: Value) -> Value:
    return op.concat([op.step(ops.elem_neg, score), score], 1)


def _label(op: Operator, scores: Value) -> Value:
    if "classlabels_ints" not in op.attributes:
        raise UnsupportedError("its class labels are strings, and pmlang takes only numbers")
    winner = op.step(ops.reduce_argmax, scores, axis=1, keepdims=False, to_type=INT64)
    return op.emit(ops.tensor_gather, op.constant(op.get("classlabels_ints"), INT64), winner)


@translates("ai.onnx.ml.LinearRegressor")
def _linear_regressor(op: Operator) -> Value:
    return _transformed(op, _linear_scores(op), 0)


@translates("ai.onnx.ml.LinearClassifier")
def _linear_classifier(op: Operator) -> list[Value]:
    scores = _linear_scores(op)
    scores = _both_classes(op, scores) if scores.dims[1] == 1 else scores
    return [_label(op, scores), _transformed(op, scores, 1)]


def _similarities(op: Operator) -> Value:
    gamma, offset, degree = op.get("kernel_params") or (0.0, 0.0, 0.0)
    kernel, operands = op.get("kernel_type", "LINEAR").lower(), (_samples(op), _matrix(op))
    return op.step(ops.svm_kernel, *operands, kernel=kernel, gamma=gamma, offset=offset, degree=degree)


@translates("ai.onnx.ml.SVMRegressor")
def _svm_regressor(op: Operator) -> Value:
    if op.get("one_class"):
        raise UnsupportedError("pmlang has no one-class SVM")
    if not op.get("n_supports"):
        return _transformed(op, _linear_scores(op), 0)
    weights = _weight(op, "coefficients", np.reshape(op.get("coefficients"), (-1, 1)))
    return _transformed(
        op, op.step(ops.gemm, _similarities(op), weights, _weight(op, "rho", op.get("rho"))), 0
    )


@translates("ai.onnx.ml.SVMClassifier")
def _svm_classifier(op: Operator) -> list[Value]:
    counts = op.get("vectors_per_class")
    if not counts or op.get("prob_a"):
        raise UnsupportedError(
            "pmlang has it only with support vectors, and without calibrated probabilities"
        )
    # Each pair of classes holds a vote, in which only their own support vectors have a say.
    require_at_most(len(counts), MAX_CLASSES, "the number of classes")
    pairs = list(itertools.combinations(range(len(counts)), 2))
    stored = np.reshape(op.get("coefficients"), (len(counts) - 1, sum(counts)))
    owners = np.repeat(np.arange(len(counts)), counts)
    columns = [
        np.where(owners == a, stored[b - 1], 0) + np.where(owners == b, stored[a], 0) for a, b in pairs
    ]
    weights = _weight(op, "coefficients", np.stack(columns, 1))
    margins = op.step(ops.gemm, _similarities(op), weights, _weight(op, "rho", op.get("rho")))
    first, second = (np.eye(len(counts))[list(side)] for side in zip(*pairs))
    first_wins = op.cast(op.step(ops.elem_greater, margins, 0, to_type=BOOL), FLOAT32)
    votes = op.step(
        ops.gemm, first_wins, op.constant(first - second, FLOAT32), op.constant(second.sum(0), FLOAT32)
    )
    return [
        _label(op, votes),
        _transformed(op, _both_classes(op, margins) if len(pairs) == 1 else margins, 1),
    ]


@translates("ai.onnx.ml.Normalizer")
def _normalizer(op: Operator) -> Value:
    x, norm = op.cast(op[0], FLOAT32), op.get("norm", "MAX")
    if norm != "MAX":
        return op.emit(ops.lp_norm, x, axis=-1, p={"L1": 1, "L2": 2}[norm])
    peak = op.step(ops.reduce_max, x, axes=(-1,))
    is_zero = op.step(ops.elem_equal, peak, 0, to_type=BOOL)
    return op.emit(ops.elem_div, x, op.step(ops.elem_where, is_zero, 1, peak, to_type=FLOAT32))


@translates("ai.onnx.ml.Scaler")
def _scaler(op: Operator) -> Value:
    centred = op.step(ops.elem_sub, op.cast(op[0], FLOAT32), _weight(op, "offset", op.get("offset", [0.0])))
    return op.emit(ops.elem_mul, centred, _weight(op, "scale", op.get("scale", [1.0])))


@translates("ai.onnx.ml.Binarizer")
def _binarizer(op: Operator) -> Value:
    return op.cast(op.step(ops.elem_greater, op[0], op.get("threshold", 0.0), to_type=BOOL), op[0].dtype, 0)


@translates("ai.onnx.ml.ArrayFeatureExtractor")
def _select_features(op: Operator) -> Value:
    x = op.reshape(op[0], (1, *op[0].dims)) if op[0].rank == 1 else op[0]
    return op.emit(ops.tensor_gather, x, op.reshape(op[1], (-1,)), axis=-1)


@translates("ai.onnx.ml.ZipMap")
def _zip_map(op: Operator) -> Value:
    """A list of maps from labels to scores stays a matrix, with a column for each label."""
    return op[0]
