"""Recurrent layers as one operator for each direction. PyTorch would trace every step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pmlang.errors import UnsupportedError
from pmlang.frontends.aten.modules import TRAINING_ADVICE

# For each of the library's gates, its place among PyTorch's.
_GATES = {torch.lstm: (0, 3, 1, 2), torch.gru: (1, 0, 2), torch.rnn_tanh: (0,), torch.rnn_relu: (0,)}

torch.library.define(
    "pmlang::recurrent",
    "(str kind, Tensor x, Tensor w, Tensor r, Tensor? bias, Tensor[] states, bool reverse) -> Tensor[]",
)


@torch.library.register_fake("pmlang::recurrent")
def _results(kind: str, x: Tensor, w: Any, r: Any, bias: Any, states: list[Tensor], reverse: bool) -> Any:
    return [
        x.new_empty(shape) for shape in [(x.shape[0], *states[0].shape), *(state.shape for state in states)]
    ]


def is_layer(function: Any, args: Sequence[Any]) -> bool:
    """An LSTM with projections, whose states differ in size, is left to PyTorch."""
    if function not in _GATES:
        return False
    if not isinstance(args[3], bool):
        raise UnsupportedError("pmlang's recurrent layers take no PackedSequence")
    return function is not torch.lstm or args[1][0].shape[-1] == args[1][1].shape[-1]


def layers(
    function: Any,
    x: Tensor,
    first: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    def reordered(weight: Tensor) -> Tensor:
        gates = weight.chunk(len(_GATES[function]))
        return torch.cat([gates[place] for place in _GATES[function]])

    if dropout and is_training and count > 1:
        raise UnsupportedError(f"pmlang's recurrent layers have no dropout; {TRAINING_ADVICE}")
    directions, last = 1 + is_bidirectional, []
    own_count = len(weights) // (count * directions)
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(count):
        sequences = []
        for direction in range(directions):
            number = layer * directions + direction
            w, r, *biases = map(reordered, weights[number * own_count :][: 4 if has_biases else 2])
            states = [state[number] for state in (first if function is torch.lstm else [first])]
            bias = torch.cat(biases) if biases else None
            y, *states = torch.ops.pmlang.recurrent(function.__name__, x, w, r, bias, states, bool(direction))
            sequences.append(y)
            last.append(states)
        x = torch.cat(sequences, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last))
