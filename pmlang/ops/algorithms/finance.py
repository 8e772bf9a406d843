"""Pricing options."""

from __future__ import annotations

import math

from pmlang import lang as pm
from pmlang.ops.defining import Operand, assign, template


@template
def black_scholes(
    spot: Operand,
    strike: Operand,
    years: Operand,
    rate: Operand,
    volatility: Operand,
    call: Operand,
    put: Operand,
) -> None:
    """The prices of European options. The operands broadcast; with no time or volatility left, the payoff."""
    spread, discounted = volatility * pm.sqrt(years), strike * pm.exp(-rate * years)
    gain = pm.log(spot / discounted)
    middle = pm.where(pm.equal(gain, 0), 0, gain / spread)
    above, below = (pm.erf((middle + side * spread) / math.sqrt(2)) for side in (0.5, -0.5))
    assign(call, (spot * (1 + above) - discounted * (1 + below)) / 2)
    assign(put, (discounted * (1 - below) - spot * (1 - above)) / 2)
