"""Contractions in Einstein's notation."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce

from pmlang import lang as pm
from pmlang.errors import GraphError
from pmlang.lang.node import Size
from pmlang.lang.scope import user_source
from pmlang.lang.sizes import broadcast_size
from pmlang.ops.checks import require_rank
from pmlang.ops.defining import Operand, broadcast_at, dims_of, result_indices, template

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _labels(term: str, spare: int) -> list[str]:
    """A term's letters. The axes under its dots are numbered from the right, so that they broadcast."""
    head, dots, tail = term.partition("...")
    return [*head, *(str(k) for k in reversed(range(spare if dots else 0))), *tail]


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes, and of the result's."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks) or not all(map(_TERM.fullmatch, [*terms, wanted])):
        raise GraphError(f"'{equation}' is not an einsum equation for {len(ranks)} operands", user_source())
    labels = [_labels(term, rank - len(term.replace("...", ""))) for term, rank in zip(terms, ranks)]
    known = {label for own in labels for label in own}
    once = sorted(letter for letter, count in Counter(given).items() if count == 1 and letter.isalpha())
    kept = _labels(wanted if arrow else "..." + "".join(once), sum(map(str.isdigit, known)))
    if len(set(kept)) != len(kept) or not known.issuperset(kept):
        raise GraphError(f"the result of '{equation}' repeats a letter or has a new one", user_source())
    return labels, kept


@template
def einsum(*operands: Operand, equation: str = "") -> None:
    """NumPy's `einsum` of every operand but the last, which receives the result."""
    factors = operands[:-1]
    labels, kept = _parsed(equation, [len(dims_of(x)) for x in factors])
    sizes: dict[str, Size] = {}
    for own, x in zip(labels, factors):
        for label, size in zip(own, require_rank(x, len(own), len(own), f"({', '.join(own)})")):
            sizes[label] = broadcast_size(sizes.get(label, size), size)
    out, summed = operands[-1], [label for label in sizes if label not in kept]
    outer = result_indices(out, [sizes[label] for label in kept], kept)
    inner = pm.indices(*(sizes[label] for label in summed), names=summed)
    at = dict(zip(kept + summed, outer + inner))
    elements = [
        broadcast_at(x, [at[k] for k in own], tuple(sizes[k] for k in own)) for own, x in zip(labels, factors)
    ]
    product = reduce(operator.mul, elements)
    out[outer] = pm.sum(inner, product) if inner else product
