"""Recurrent layers, each as one loop over its steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.scope import unlisted, user_source
from pmlang.lang.sizes import as_tuple, same_size
from pmlang.lang.template import give_shape
from pmlang.ops.defining import Operand, axis_sizes, biased, one_of, same_shape, template
from pmlang.ops.elementwise import smooth_relu
from pmlang.ops.symbolic import guarded

Activation = Callable[[Operand], Operand]

ACTIVATIONS: dict[str, Any] = {
    "sigmoid": lambda x: pm.sigmoid(x),
    "tanh": lambda x: pm.tanh(x),
    "relu": lambda x: pm.maximum(x, 0),
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "leakyrelu": lambda x, alpha=0.01: pm.where(x >= 0, x, alpha * x),
    "thresholdedrelu": lambda x, alpha=1.0: pm.where(x > alpha, x, 0),
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * pm.tanh(beta * x),
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: pm.clip(0, 1, alpha * x + beta),
    "elu": lambda x, alpha=1.0: pm.where(x >= 0, x, alpha * pm.expm1(x)),
    "softsign": lambda x: x / (1 + pm.abs(x)),
    "softplus": smooth_relu,
}


def _activation(name: str, *settings: float) -> Activation:
    function = ACTIVATIONS[one_of(name, ACTIVATIONS, "an activation")]
    return lambda x: function(x, *settings)


def _activations(chosen: Sequence[Any], count: Operand) -> list[Activation]:
    """Each is a name, or a tuple of a name, an alpha and perhaps a beta."""
    if len(chosen) != count:
        raise GraphError(f"this layer takes a list of {count} activations, not {chosen!r}", user_source())
    return [_activation(*as_tuple(choice)) for choice in chosen]


def _limited(value: Operand, limit: float | None) -> Operand:
    return value if limit is None else pm.clip(-limit, limit, value)


class _Layer:
    """One direction of a layer, from the states `first`. Its values have the domain (sample, unit)."""

    def __init__(
        self,
        gates: int,
        x: Operand,
        w: Operand,
        r: Operand,
        bias: Operand,
        first: Sequence[Operand],
        lengths: Operand,
    ) -> None:
        weights = (w, "rows features"), (r, "rows units")
        per_sample = *((initial, "samples units") for initial in first), (lengths, "samples")
        steps, batch, features, rows, self.units = axis_sizes(
            (x, "steps samples features"), *weights, *per_sample
        )
        self.steps = steps
        with unlisted():
            rows = same_size(
                rows, gates * self.units, f"the rows of '{r.name}' and {gates} times its columns"
            )
            self.rows = rows if bias is None else same_shape(bias, (2 * rows,), "the pair of biases")[0] // 2
        self.r, self.bias, self.first, self.lengths = r, bias, first, lengths
        self.b, self.u, self.k = pm.indices(batch, self.units, self.units, names="buk")
        t, row, f = pm.indices(steps, self.rows, features, names="trf")
        self.every_row = row
        self.driven = biased(pm.sum(f, x[t, self.b, f] * w[row, f]), bias, row)

    def row(self, gate: int) -> Operand:
        return self.u + gate * self.units

    def from_input(self, t: Operand, gate: int) -> Operand:
        return self.driven[t, self.b, self.row(gate)]

    def from_state(self, state: Operand, gate: int | None = None) -> Operand:
        """Without a gate, the rows of them all, as one product."""
        row = self.every_row if gate is None else self.row(gate)
        product = pm.sum(self.k, state[self.b, self.k] * self.r[row, self.k])
        return product if self.bias is None else product + self.bias[row + self.rows]

    def gate(self, t: Operand, state: Operand, gate: int) -> Operand:
        return self.from_input(t, gate) + self.from_state(state, gate)

    def run(self, step: Callable[..., Sequence[Operand]], reverse: bool, y: Operand, *last: Operand) -> None:
        """`step(t, *states)` gives the next states. `y` receives the first of them at each step."""
        b, u = self.b, self.u
        give_shape(y, (self.steps, b.extent, self.units))
        states = [pm.temp(name, shape=(b.extent, self.units)) for name in ("hidden", "cell")[: len(last)]]
        for state, first in zip(states, self.first):
            state[b, u] = first[b, u]
        with pm.loop(self.steps - 1, 0, -1) if reverse else pm.loop(0, self.steps - 1) as t:
            old = [state[b, u] for state in states]
            new = step(t, *old)
            is_running = None if self.lengths is None else self.lengths[b] > t
            y[t, b, u] = guarded(is_running, new[0], 0)
            for state, value, kept in zip(states, new, old):
                state[b, u] = guarded(is_running, value, kept)
        for out, state in zip(last, states):
            give_shape(out, (b.extent, self.units))
            out[b, u] = state[b, u]


@template
def rnn(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None,
    h0: Operand,
    y: Operand,
    h: Operand,
    lengths: Operand = None,
    reverse: bool = False,
    activations: Sequence[Any] = ("tanh",),
    limit: float | None = None,
) -> None:
    """h = tanh(w @ x[t] + r @ h + biases). `bias` holds those of `w`, then those of `r`, or is None."""
    (squash,), layer = _activations(activations, 1), _Layer(1, x, w, r, bias, [h0], lengths)
    layer.run(lambda t, state: [squash(_limited(layer.gate(t, state, 0), limit))], reverse, y, h)


@template
def gru(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None,
    h0: Operand,
    y: Operand,
    h: Operand,
    lengths: Operand = None,
    reverse: bool = False,
    activations: Sequence[Any] = ("sigmoid", "tanh"),
    limit: float | None = None,
    reset_after: bool = False,
) -> None:
    """A gated recurrent unit, with the gates in the order update, reset, new."""
    (open_gate, squash), layer = _activations(activations, 2), _Layer(3, x, w, r, bias, [h0], lengths)

    def step(t: Operand, state: Operand) -> list[Operand]:
        update, reset = (open_gate(_limited(layer.gate(t, state, gate), limit)) for gate in (0, 1))
        recalled = reset * layer.from_state(state, 2) if reset_after else layer.from_state(reset * state, 2)
        return [(1 - update) * squash(_limited(layer.from_input(t, 2) + recalled, limit)) + update * state]

    layer.run(step, reverse, y, h)


@template
def lstm(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand | None,
    h0: Operand,
    c0: Operand,
    y: Operand,
    h: Operand,
    c: Operand,
    lengths: Operand = None,
    reverse: bool = False,
    activations: Sequence[Any] = ("sigmoid", "tanh", "tanh"),
    limit: float | None = None,
    peepholes: Operand = None,
    coupled: bool = False,
) -> None:
    """Long short-term memory, with the gates in the order input, output, forget, cell.

    If `coupled`, the forget gate is 1 less the input gate.
    """
    open_gate, squash_input, squash_output = _activations(activations, 3)
    layer = _Layer(4, x, w, r, bias, [h0, c0], lengths)
    if peepholes is not None:
        with unlisted():
            same_shape(peepholes, (3 * layer.units,), "the units of three gates")

    def step(t: Operand, state: Operand, cell: Operand) -> list[Operand]:
        recalled = layer.from_state(state)

        def summed(gate: int) -> Operand:
            return layer.from_input(t, gate) + recalled[layer.b, layer.row(gate)]

        def opening(gate: int, seen: Operand) -> Operand:
            total = summed(gate)
            total = total if peepholes is None else total + seen * peepholes[layer.row(gate)]
            return open_gate(_limited(total, limit))

        taken = opening(0, cell)
        kept = 1 - taken if coupled else opening(2, cell)
        new = kept * cell + taken * squash_input(_limited(summed(3), limit))
        return [opening(1, new) * squash_output(new), new]

    layer.run(step, reverse, y, h, c)
