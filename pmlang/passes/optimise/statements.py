"""From a region's rewritten term back to statements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pmlang.ir import Expr, Index, Load, Reduce, Statement, Tensor, affine, box, build
from pmlang.ir.affine import points
from pmlang.ir.definitions import Definitions
from pmlang.ir.traverse import postorder, substitute
from pmlang.passes.optimise import scaling
from pmlang.passes.optimise.folding import keeps_its_digits, stays_finite
from pmlang.passes.optimise.regions import Places, Region
from pmlang.passes.optimise.terms import Term, members

_PRIMITIVES = {"Add": "add", "Div": "truediv", "Dot": "mul"}


class _Array(NamedTuple):
    """A leaf or a stored result, and the region's indices that it varies along, in the order of its axes."""

    source: Expr | Tensor
    axes: Sequence[Index]

    def at(self, places: Places) -> Expr:
        if isinstance(self.source, Tensor):
            return Load(self.source, tuple([places[index] for index in self.axes]))
        return substitute(self.source, places)


class _Step(NamedTuple):
    """An elementwise function of some arrays, which `fold` then reduces over some indices, if any."""

    function: Callable[..., Expr]
    operands: Sequence[_Array]
    over: Sequence[Index] = ()
    fold: str = "add"

    @property
    def axes(self) -> list[Index]:
        """Those of its result. One that is elementwise keeps the order of its largest operand."""
        if self.over:
            kept = {index for each in self.operands for index in each.axes}.difference(self.over)
            return sorted(kept, key=lambda index: index.number)
        largest_first = sorted(self.operands, key=lambda each: -points(each.axes))
        return list(dict.fromkeys([index for each in largest_first for index in each.axes]))

    def body(self, axes: Sequence[Index]) -> Expr:
        """For a statement whose axes stand for these indices of the region."""
        loops = [*axes, *self.over]
        own = box([index.extent for index in loops])
        places = dict(zip(loops, map(affine, own)))
        value = self.function(*[each.at(places) for each in self.operands])
        return Reduce(self.fold, own[len(axes) :], value) if self.over else value


class RegionWriter:
    """`fold_tests` collects one boolean for each folded weight and bias, which is true if it can be used."""

    def __init__(self, region: Region, definitions: Definitions) -> None:
        self._region, self._definitions = region, definitions
        self._arrays: dict[Term, _Array] = {}
        self._units: dict[tuple[Term, int], _Array] = {}
        self.fold_tests: list[Tensor] = []

    def write(self, term: Term) -> None:
        """Add statements that give the region's result its value from `term`."""
        root = self._region.root
        # The new statements stand for the layer that did most of the work.
        busiest = max(self._region.statements, key=lambda each: (each.points, isinstance(each.body, Reduce)))
        self._definitions.serve(busiest)
        body = self._step(term).body(root.axes)
        self._definitions.add(Statement(root.out, root.axes, body, None, replace(root.label, index_names=())))

    def _indices(self, mask: int) -> list[Index]:
        return [self._region.indices[number] for number in members(mask)]

    def _store(self, step: _Step) -> _Array:
        axes = step.axes
        shape = tuple([index.extent for index in axes])
        return _Array(self._definitions.tabulate(shape, step.body(axes), ".step"), axes)

    def _array(self, term: Term, is_addend: bool = False) -> _Array:
        if term.op == "Leaf":
            leaf = self._region.leaves[term.over]
            return _Array(leaf, [each for each in postorder(leaf) if isinstance(each, Index)])
        if term not in self._arrays:
            step = self._step(term, is_addend)
            self._arrays[term] = self._store(step)
            if term.is_fixed and term.op in _PRIMITIVES and not term.over:
                test = stays_finite if is_addend else keeps_its_digits
                everywhere = _Step(test, [self._arrays[term], *step.operands], step.axes, "min")
                self.fold_tests.append(self._definitions.tabulate((), everywhere.body(()), ".is_foldable"))
        return self._arrays[term]

    def _step(self, term: Term, is_addend: bool = False) -> _Step:
        over, first, last = self._indices(term.over), term.operands[0], term.operands[-1]
        count = 1 << (points(over) - 1).bit_length()
        match term.op:
            case "Sum":
                return _Step(lambda value: value, [self._array(first)], over)
            case "Shrink" | "Grow":
                factor = 1 / count if term.op == "Shrink" else count
                return _Step(partial(scaling.times, factor), [self._array(first)])
            case "Level" | "Restore":
                function = scaling.levelled if term.op == "Level" else scaling.restored
                return _Step(partial(function, count), [self._array(first), self._unit(last, term.over)])
        operands = [self._array(each, term.op == "Add" or (is_addend and not over)) for each in term.operands]
        return _Step(partial(build.apply, _PRIMITIVES[term.op]), operands, over)

    def _unit(self, term: Term, over: int) -> _Array:
        """What a term is divided by, to level it along some indices."""
        key = term, over & term.free
        if key not in self._units:
            greatest = _Step(partial(build.apply, "abs"), [self._array(term)], self._indices(key[1]), "max")
            self._units[key] = self._store(_Step(scaling.unit, [self._store(greatest)]))
        return self._units[key]
