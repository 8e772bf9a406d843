"""From a region's rewritten term back to statements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pmlang.ir import Apply, Const, Expr, Index, Load, Reduce, Statement, affine, box, build
from pmlang.ir.definitions import Definitions
from pmlang.ir.traverse import in_order, postorder, substitute
from pmlang.passes.optimise.regions import Region
from pmlang.passes.optimise.terms import Term, members

_SHALLOW = 4


def emit(region: Region, term: Term, definitions: Definitions) -> None:
    """Add statements that give the region's result its value from `term`."""
    root = region.root
    body = _renumbered(_Writer(region, definitions).operation(term), root.axes)
    definitions.add(Statement(root.out, root.axes, body, None, replace(root.label, index_names=())))


def _renumbered(body: Expr, axes: Sequence[Index]) -> Expr:
    """A body over some of a region's indices, for a statement that has those as its axes."""
    loops = (*axes, *body.over) if isinstance(body, Reduce) else axes
    own = box([index.extent for index in loops])
    places = dict(zip(loops, map(affine, own)))
    plain = {affine(index): place for index, place in places.items()}

    def moved(expr: Expr) -> Expr:
        """As `substitute`, with a short cut for the plain loads and products that most bodies are."""
        match expr:
            case Load(tensor, subscripts) if all(each in plain for each in subscripts):
                return Load(tensor, tuple(plain[each] for each in subscripts))
            case Apply(op, operands, dtype) if expr.depth <= _SHALLOW:
                return Apply(op, tuple(map(moved, operands)), dtype)
        return substitute(expr, places)

    return Reduce(body.op, own[len(axes) :], moved(body.body)) if isinstance(body, Reduce) else moved(body)


def _layout(body: Expr) -> list[Index]:
    """The axes for a result. One that is elementwise keeps the order of its largest operand."""
    if isinstance(body, Reduce) or len(body.indices) < 2:
        return in_order(body.indices)
    largest_first = sorted(body.operands, key=lambda each: -math.prod(index.extent for index in each.indices))
    order = [each for each in postorder(*largest_first) if isinstance(each, Index)]
    return [index for index in order if index in body.indices]


class _Writer:
    def __init__(self, region: Region, definitions: Definitions) -> None:
        self._region, self._definitions, self._dtype = region, definitions, region.root.out.dtype
        self._stored: dict[Expr, Expr] = {}
        self._values: dict[Term, Expr] = {}
        # The new statements stand for the layer that did most of the work.
        definitions.serve(
            max(region.statements, key=lambda each: (each.points, isinstance(each.body, Reduce)))
        )

    def _store(self, body: Expr) -> Expr:
        if isinstance(body, Load | Const):
            return body
        if body not in self._stored:
            axes = _layout(body)
            shape = tuple(index.extent for index in axes)
            tensor = self._definitions.define(shape, box(shape), _renumbered(body, axes), note=".step")
            self._stored[body] = build.load(tensor, axes)
        return self._stored[body]

    def _value(self, term: Term) -> Expr:
        if term not in self._values:
            operation = self.operation(term)
            self._values[term] = operation if term.op == "Leaf" else self._store(operation)
        return self._values[term]

    def operation(self, term: Term) -> Expr:
        if term.op == "Leaf":
            return self._region.leaves[term.over]
        a, b = self._value(term.operands[0]), self._value(term.operands[-1])
        over = [self._region.indices[number] for number in members(term.over)]
        count = 1 << (math.prod(index.extent for index in over) - 1).bit_length()
        match term.op:
            case "Add" | "Div":
                return build.apply("add" if term.op == "Add" else "truediv", a, b)
            case "Dot" | "Sum":
                summand = build.apply("mul", a, b) if term.op == "Dot" else a
                return build.reduce("add", over, summand) if over else summand
            case "Level":
                a = build.apply("truediv", a, self._magnitude(a, over))
            case "Restore":
                a = build.apply("mul", a, self._magnitude(b, over))
        factor = 1 / count if term.op in ("Shrink", "Level") else count
        return build.apply("mul", a, build.constant(factor, self._dtype))

    def _magnitude(self, values: Expr, over: Sequence[Index]) -> Expr:
        """The greatest magnitude along some indices, kept where it and its reciprocal are normal numbers."""
        along = [index for index in over if index in values.indices]
        size = build.apply("abs", values)
        greatest = self._store(build.reduce("max", along, size)) if along else size
        least = float(np.finfo(self._dtype).tiny)
        floored = build.apply("max", greatest, build.constant(least, self._dtype))
        return self._store(build.apply("min", floored, build.constant(1 / least, self._dtype)))
