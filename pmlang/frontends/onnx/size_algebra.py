"""Arithmetic on sizes that may be symbolic. It cancels what it can, so that numbers stay numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from pmlang import lang as pm
from pmlang.ir import sizes
from pmlang.lang import Node
from pmlang.lang.expressions import Operation, func_op
from pmlang.lang.node import Size
from pmlang.lang.sizes import element_count
from pmlang.ops.symbolic import choose, is_equal, is_number, scaled, shifted

_MAX_TERMS = 64
_KEEPS_SIGN = ("add", "mul", "floordiv", "maximum", "minimum")
_SAME_AS = {"same_size": 2, "broadcast_size": 2, "checked_size": 1}  # how many operands each stands for


def _leaves(size: Size, through: tuple[str, ...]) -> list[Size]:
    found: list[Size] = []
    pending = [size]
    while pending:
        term = pending.pop()
        if isinstance(term, Node) and term.op_name in through and len(found) + len(pending) < _MAX_TERMS:
            pending += term.args
        else:
            found.append(term)
    return found


def is_length(size: Size) -> bool:
    """Whether it is certain not to be negative."""
    return all(
        leaf.op_name in ("parameter", "same_size", "broadcast_size", "column_length")
        if isinstance(leaf, Node)
        else leaf >= 0
        for leaf in _leaves(size, _KEEPS_SIGN)
    )


def are_alike(a: Size, b: Size) -> bool:
    """Whether two sizes are written alike, or are said to equal or broadcast with sizes that are."""
    pending = [(a, b)]
    for count, pair in enumerate(pending):
        ones, others = (_equals(size) for size in pair)
        if any(is_equal(one, other) is True for one in ones for other in others):
            continue
        forms = [(one, other) for one in ones for other in others if _is_same_operation(one, other)]
        if not forms or count > _MAX_TERMS**2:
            return False
        pending += zip(forms[0][0].args, forms[0][1].args)
    return True


def _equals(size: Size) -> list[Size]:
    found, pending = [], [size]
    for term in itertools.islice(pending, _MAX_TERMS**2):
        operands = _SAME_AS.get(term.op_name, 0) if isinstance(term, Node) else 0
        pending += (
            [part for part in term.args[:operands] if not any(part is seen for seen in pending)]
            if operands
            else []
        )
        found += [] if operands else [term]
    return found


def _is_same_operation(a: Size, b: Size) -> bool:
    are_formulas = all(isinstance(size, func_op | Operation) for size in (a, b))
    return are_formulas and a.op_name == b.op_name and len(a.args) == len(b.args)


def add(a: Size, b: Size) -> Size:
    return shifted(b, a) if is_number(a, 0) else shifted(a, b)


def subtract(a: Size, b: Size) -> Size:
    return 0 if a is b else a if is_number(b, 0) else a - b


def multiply(a: Size, b: Size) -> Size:
    return scaled(b, a) if is_number(a, 1) else scaled(a, b)


def equal(a: Size, b: Size) -> Size:
    for number, size in ((a, b), (b, a)):
        if not isinstance(number, Node) and number < 0 and is_length(size):
            return False
    return is_equal(a, b)


def from_start(position: Size, size: Size) -> Size:
    return position if is_length(position) else choose(position < 0, position + size, position)


def quotient(dividends: Iterable[Size], divisors: Iterable[Size]) -> Size:
    """One product of lengths divided by another, and rounded down."""
    above, below = ([f for size in sizes for f in _leaves(size, ("mul",))] for sizes in (dividends, divisors))
    numerator, denominator = (
        math.prod(f for f in side if not isinstance(f, Node)) for side in (above, below)
    )
    common = math.gcd(numerator, denominator) or 1
    symbols, uncancelled = [f for f in above if isinstance(f, Node)], []
    for factor in (f for f in below if isinstance(f, Node)):
        if any(factor is symbol for symbol in symbols):
            del symbols[next(k for k, symbol in enumerate(symbols) if symbol is factor)]
        else:
            uncancelled.append(factor)
    top = multiply(element_count(tuple(symbols)), numerator // common)
    bottom = multiply(element_count(tuple(uncancelled)), denominator // common)
    return top if is_number(bottom, 1) else top // bottom


def truncated_quotient(a: Size, b: Size) -> Size:
    if is_length(a) and is_length(b):
        return quotient([a], [b])
    if isinstance(a, Node) or isinstance(b, Node):
        return pm.truncdiv(a, b)
    return sizes.truncated_quotient(a, b)
