"""Recurrent layers, unrolled over a known number of steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pmlang import lang as pm
from pmlang.errors import GraphError, LimitError
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import same_size
from pmlang.lang.template import give_shape
from pmlang.ops.defining import Operand, require_rank, template
from pmlang.ops.indexing import known_size

MAX_STEPS = 4096

_ACTIVATIONS: dict[str, Callable[[Operand], Operand]] = {
    "sigmoid": pm.sigmoid,
    "tanh": pm.tanh,
    "relu": lambda x: pm.maximum(x, 0),
}


class _Layer:
    """One direction of a layer. Its values have the domain (sample, unit)."""

    def __init__(
        self,
        x: Operand,
        w: Operand,
        r: Operand,
        bias: Operand,
        gates: int,
        activations: Sequence[str],
        limit: Any,
    ) -> None:
        if unknown := [name for name in activations if name not in _ACTIVATIONS]:
            raise GraphError(f"an activation is sigmoid, tanh or relu, not {unknown[0]!r}", user_source())
        steps, batch, features = require_rank(x, 3, 3, "(steps, batch, features)")
        self.steps = known_size(steps, "the number of steps of a recurrent layer")
        if self.steps > MAX_STEPS:
            raise LimitError(
                f"a recurrent layer unrolls to at most {MAX_STEPS} steps, not {steps}", user_source()
            )
        rows, self.units = require_rank(r, 2, 2, "(gates * units, units)")
        same_size(rows, gates * self.units, f"the rows of '{r.name}' and {gates} times its columns")
        features = same_size(features, w.dims[-1], f"the features in '{x.name}' and in '{w.name}'")
        self.r, self.bias, self.rows, self.activations, self.limit = r, bias, rows, activations, limit
        self.b, self.u, self.k = pm.indices(batch, self.units, self.units, names="buk")
        t, row, f = pm.indices(steps, rows, features, names="trf")
        driven = pm.sum(f, x[t, self.b, f] * w[row, f])
        self.driven = driven if bias is None else driven + bias[row]

    def from_input(self, t: int, gate: int) -> Operand:
        return self.driven[t, self.b, self.u + gate * self.units]

    def from_state(self, state: Operand, gate: int) -> Operand:
        row = self.u + gate * self.units
        product = pm.sum(self.k, state[self.b, self.k] * self.r[row, self.k])
        return product if self.bias is None else product + self.bias[row + self.rows]

    def activate(self, which: int, value: Operand) -> Operand:
        value = value if self.limit is None else pm.clip(-self.limit, self.limit, value)
        return _ACTIVATIONS[self.activations[which]](value)

    def gate(self, t: int, state: Operand, gate: int) -> Operand:
        return self.from_input(t, gate) + self.from_state(state, gate)

    def run(
        self,
        step: Callable[..., Sequence[Operand]],
        first: Sequence[Operand],
        lengths: Operand,
        reverse: bool,
        y: Operand,
        last: Sequence[Operand],
    ) -> None:
        b, u = self.b, self.u
        give_shape(y, (self.steps, b.extent, self.units))
        states = [each[b, u] for each in first]
        for t in reversed(range(self.steps)) if reverse else range(self.steps):
            new = step(t, *states)
            y[t, b, u] = new[0] if lengths is None else pm.where(lengths[b] > t, new[0], 0)
            states = [
                each if lengths is None else pm.where(lengths[b] > t, each, old)
                for each, old in zip(new, states)
            ]
        for out, state in zip(last, states):
            give_shape(out, (b.extent, self.units))
            out[b, u] = state


@template
def rnn(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand,
    h0: Operand,
    y: Operand,
    h: Operand,
    lengths: Operand = None,
    reverse: bool = False,
    activations: Sequence[str] = ("tanh",),
    limit: float | None = None,
) -> None:
    """h = tanh(w @ x[t] + r @ h + biases). `bias` holds those of `w`, then those of `r`, or is None."""
    layer = _Layer(x, w, r, bias, 1, activations, limit)
    layer.run(lambda t, state: [layer.activate(0, layer.gate(t, state, 0))], [h0], lengths, reverse, y, [h])


@template
def gru(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand,
    h0: Operand,
    y: Operand,
    h: Operand,
    lengths: Operand = None,
    reverse: bool = False,
    activations: Sequence[str] = ("sigmoid", "tanh"),
    limit: float | None = None,
    reset_after: bool = False,
) -> None:
    """A gated recurrent unit, with the gates in the order update, reset, new."""
    layer = _Layer(x, w, r, bias, 3, activations, limit)

    def step(t: int, state: Operand) -> list[Operand]:
        update, reset = (layer.activate(0, layer.gate(t, state, gate)) for gate in (0, 1))
        recalled = reset * layer.from_state(state, 2) if reset_after else layer.from_state(reset * state, 2)
        return [(1 - update) * layer.activate(1, layer.from_input(t, 2) + recalled) + update * state]

    layer.run(step, [h0], lengths, reverse, y, [h])


@template
def lstm(
    x: Operand,
    w: Operand,
    r: Operand,
    bias: Operand,
    h0: Operand,
    c0: Operand,
    y: Operand,
    h: Operand,
    c: Operand,
    lengths: Operand = None,
    reverse: bool = False,
    activations: Sequence[str] = ("sigmoid", "tanh", "tanh"),
    limit: float | None = None,
    peepholes: Operand = None,
) -> None:
    """Long short-term memory, with the gates in the order input, output, forget, cell."""
    layer = _Layer(x, w, r, bias, 4, activations, limit)

    def step(t: int, state: Operand, cell: Operand) -> list[Operand]:
        def opening(gate: int, seen: Operand) -> Operand:
            total = layer.gate(t, state, gate)
            return layer.activate(
                0, total if peepholes is None else total + seen * peepholes[layer.u + gate * layer.units]
            )

        new_cell = opening(2, cell) * cell + opening(0, cell) * layer.activate(1, layer.gate(t, state, 3))
        return [opening(1, new_cell) * _ACTIVATIONS[activations[2]](new_cell), new_cell]

    layer.run(step, [h0, c0], lengths, reverse, y, [h, c])
