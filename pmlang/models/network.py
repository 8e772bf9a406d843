"""Putting a network together from library templates, with seeded or stored weights."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import FileFormatError, ShapeError, UnknownNameError
from pmlang.ir.dtypes import FLOAT32, Array, DType
from pmlang.lang import Node, Template
from pmlang.lang.scope import detached
from pmlang.ops.convolution import convolution_for
from pmlang.safetensors_file import read_safetensors

WeightsFile = str | os.PathLike[str] | None
EPSILON = 1e-5


class Network:
    """Adds layers to the open graph. Weights have the names and shapes that PyTorch gives them."""

    def __init__(
        self, graph: Node, seed: int, stored: Mapping[str, Array] | None, fold_batch_norm: bool
    ) -> None:
        self.graph, self._folds = graph, fold_batch_norm
        self._rng = np.random.default_rng(seed)
        self._stored = stored
        self._unread = {name for name in self._stored or () if not name.endswith(".num_batches_tracked")}

    def require_all_read(self) -> None:
        """A deeper network's file has every tensor that this one needs, and would give nonsense."""
        if self._unread:
            raise FileFormatError(
                f"the weights file is for another network: {self.graph.name} has no use for"
                f" {len(self._unread)} of its tensors, such as '{min(self._unread)}'"
            )

    def array(self, name: str, shape: tuple[int, ...], mean: float, spread: float, seeded: DType) -> Array:
        """A tensor of the file as it is stored, or else a `seeded` one of that type."""
        if self._stored is None:  # uniform, with the standard deviation `spread`
            values = (self._rng.random(shape, FLOAT32) - 0.5) * (spread * math.sqrt(12)) + mean
            return values.astype(seeded, copy=False)
        if name not in self._stored:
            raise UnknownNameError.among(name, self._stored, "the weights file has no tensor")
        if self._stored[name].shape != shape:
            raise ShapeError(
                f"'{name}' has shape {self._stored[name].shape} in the weights file, not {shape}"
            )
        self._unread.discard(name)
        return self._stored[name]

    def _array(self, name: str, shape: tuple[int, ...], mean: float, spread: float) -> Array:
        return self.array(name, shape, mean, spread, FLOAT32).astype(FLOAT32, copy=False)

    def _states(self, layer: str, **values: Array) -> list[Node]:
        return [pm.state(f"{layer}.{key}", init_value=array, dtype=FLOAT32) for key, array in values.items()]

    def weight(self, name: str, shape: tuple[int, ...], mean: float = 0.0, spread: float = 0.05) -> Node:
        return pm.state(name, init_value=self._array(name, shape, mean, spread), dtype=FLOAT32)

    def layer(self, template: type[Template], name: str, *operands: Any, **settings: Any) -> Node:
        """Add a template named `name`. Its result is `name.out`, or the network's own for "output"."""
        out = pm.output(name if name == "output" else f"{name}.out")
        template(*operands, out, name=None if name == "output" else name, **settings)
        return out

    def conv(
        self,
        name: str,
        x: Node,
        filters: int,
        width: int,
        stride: int = 1,
        pad: int | None = None,
        depthwise: bool = False,
        norm: str | None = None,
        gain: float = 1.0,
    ) -> Node:
        """A convolution with a bias, or with the batch norm `norm`, whose seeded scale is near `gain`."""
        axes, groups = len(x.dims) - 2, x.dims[1] if depthwise else 1
        shape = (filters, x.dims[1] // groups, *[width] * axes)
        w = self._array(f"{name}.weight", shape, 0, math.sqrt(2 / math.prod(shape[1:])))
        pad = width // 2 if pad is None else pad
        settings = {"stride": (stride,) * axes, "pad": (pad,) * 2 * axes, "groups": groups}
        template = convolution_for(x, groups, norm is None or self._folds)
        if norm is None:
            bias = self._array(f"{name}.bias", (filters,), 0, 0.05)
        elif self._folds:
            w, bias = _folded(w, **self._norm_vectors(norm, filters, gain))
        else:
            y = self.layer(template, name, x, *self._states(name, weight=w), **settings)
            vectors = self._states(norm, **self._norm_vectors(norm, filters, gain))
            return self.layer(ops.batch_norm, norm, y, *vectors, eps=EPSILON)
        return self.layer(template, name, x, *self._states(name, weight=w, bias=bias), **settings)

    def _norm_vectors(self, name: str, channels: int, gain: float) -> dict[str, Array]:
        seeded = {
            "weight": (gain, gain / 10),
            "bias": (0, 0.05),
            "running_mean": (0, 0.05),
            "running_var": (1, 0.1),
        }
        return {key: self._array(f"{name}.{key}", (channels,), *moments) for key, moments in seeded.items()}

    def linear(self, name: str, x: Node, features: int, is_output: bool = False) -> Node:
        """A product over the last axis, plus a bias. The weight is held (in, out), as an import holds it."""
        w = self._array(f"{name}.weight", (features, x.dims[-1]), 0, math.sqrt(1 / x.dims[-1]))
        weights = *self._states(name, weight=w.T.copy()), self.weight(f"{name}.bias", (features,))
        return self.layer(ops.gemm, "output" if is_output else name, x, *weights)

    def layer_norm(self, name: str, x: Node, is_output: bool = False) -> Node:
        scale = self.weight(f"{name}.weight", x.dims[-1:], 1, 0.1)
        bias = self.weight(f"{name}.bias", x.dims[-1:])
        return self.layer(ops.layer_norm, "output" if is_output else name, x, scale, bias, eps=EPSILON)


def _folded(
    w: Array, weight: Array, bias: Array, running_mean: Array, running_var: Array
) -> tuple[Array, Array]:
    """The filters and the bias of one convolution that does the work of `w` and a batch norm."""
    factor = weight / np.sqrt(running_var + EPSILON)
    return w * factor.reshape(-1, *[1] * (w.ndim - 1)), bias - running_mean * factor


@contextmanager
def network(
    name: str, shape: tuple[int, ...], seed: int, weights: WeightsFile, fold_batch_norm: bool = True
) -> Iterator[tuple[Network, Node]]:
    """A new network and its float32 "input". The block must give it an "output"."""
    with detached(), Node(name=name, outputs=["output"]) as graph:
        net = Network(graph, seed, None if weights is None else read_safetensors(weights), fold_batch_norm)
        yield net, pm.input("input", shape=shape, dtype=FLOAT32)
        net.require_all_read()
