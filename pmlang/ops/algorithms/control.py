"""Model-predictive control."""

from __future__ import annotations

from pmlang import lang as pm
from pmlang.ops.checks import axis_sizes, known_size
from pmlang.ops.defining import Operand, dims_of, result_indices, template


@template
def mpc_step(
    x: Operand,
    a: Operand,
    b: Operand,
    q: Operand,
    r: Operand,
    low: Operand,
    high: Operand,
    rate: Operand,
    plan: Operand,
    action: Operand,
) -> None:
    """One step of projected gradient descent on the state `plan`, whose first move is the `action`.

    The plant goes from x to a x + b u. The cost is half the sum of x' q x after each move and of u' r u,
    for symmetric q and r. Each input stays from `low` to `high`, which are numbers or have one for each.
    """
    limits = [(bound, "inputs") for bound in (low, high) if dims_of(bound)]
    layouts = (a, "states states"), (q, "states states"), (b, "states inputs"), (r, "inputs inputs"), *limits
    horizon, inputs, states = axis_sizes((plan, "horizon inputs"), (x, "states"), *layouts)
    (u,), (v, i, j) = result_indices(action, [inputs], "u"), pm.indices(inputs, states, states, names="vij")
    path = [x]
    for t in range(known_size(horizon, "the horizon of mpc_step")):
        path.append(pm.sum([j], a[i, j] * path[t][j]) + pm.sum([v], b[i, v] * plan[t, v]))
    low, high = (bound[u] if dims_of(bound) else bound for bound in (low, high))
    pull: Operand = None  # the cost's slope in the state after move t
    moves = {}
    for t in reversed(range(len(path) - 1)):
        own = pm.sum([j], q[i, j] * path[t + 1][j])
        pull = own if pull is None else own + pm.sum([j], a[j, i] * pull[j])
        slope = pm.sum([v], r[u, v] * plan[t, v]) + pm.sum([j], b[j, u] * pull[j])
        moves[t] = pm.clip(low, high, plan[t, u] - rate * slope)
    for t, move in moves.items():
        plan[t, u] = move
    action[u] = plan[0, u]
