"""PyTorch's symbolic sizes, as parameters of a graph and arithmetic on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from pmlang import lang as pm
from pmlang.errors import UnsupportedError
from pmlang.lang.node import Shape, Size
from pmlang.lang.scope import listed
from pmlang.ops.symbolic import choose, greatest, is_equal, least

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def _whole(rounding: Callable[[Size], Size]) -> Callable[[Size], Size]:
    return lambda x: pm.int_(rounding(x))


# By the name of the class, in SymPy or in PyTorch's additions to it.
_FOLDS = {"Add": operator.add, "Mul": operator.mul, "Max": greatest, "Min": least}
_FOLDS |= {"And": operator.and_, "Or": operator.or_}
_FUNCTIONS: dict[str, Callable[..., Size]] = {
    **{name: partial(lambda fold, *terms: reduce(fold, terms), fold) for name, fold in _FOLDS.items()},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), _whole(pm.floor)),
    **dict.fromkeys(("ceiling", "CeilToInt"), _whole(pm.ceil)),
    **{f"OpaqueUnaryFn_{name}": getattr(pm, name) for name in ("exp", "log", "log2", "sqrt")},
    "RoundToInt": _whole(pm.round),
    "TruncToInt": pm.int_,
    "ToFloat": lambda x: x * 1.0,
    "Abs": abs,
    "Equality": is_equal,
    "Unequality": lambda a, b: (a < b) | (a > b),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "Not": lambda x: choose(x, False, True),
    "ExprCondPair": lambda value, condition: (value, condition),
    "Piecewise": lambda *cases: reduce(lambda rest, case: choose(case[1], case[0], rest), cases[::-1], 0),
}


def expression(size: Any) -> sympy.Basic:
    return size.node.expr if isinstance(size, Symbolic) else sympy.sympify(size)


class Sizes:
    """Equal expressions are one node, so that templates see that they are equal."""

    def __init__(self) -> None:
        self.parameters: dict[sympy.Basic, pm.parameter] = {}
        self.nodes: dict[sympy.Basic, Size] = {}
        self._aliases: dict[sympy.Basic, sympy.Basic] = {}

    def declare(self, named: Iterable[tuple[Any, str]]) -> None:
        """Make parameters from which the given sizes follow. Symbols of one name are one parameter."""
        by_name: dict[str, sympy.Basic] = {}
        given = [(expression(size), name) for size, name in named if isinstance(size, Symbolic | sympy.Basic)]
        for expr, name in sorted(given, key=lambda pair: not pair[0].is_Symbol):
            expr = expr.xreplace(self._aliases)
            if not (unknown := expr.free_symbols - self.nodes.keys()) or expr in self.nodes:
                by_name.setdefault(name, expr)
            elif by_name.setdefault(name, expr) != expr and expr.is_Symbol:
                self._aliases[expr] = by_name[name]
            else:
                with listed():
                    self.nodes[expr] = pm.parameter(name, unavailable="it is a dimension")
                self.parameters[expr] = self.nodes[expr]
                if len(unknown) == 1 and not expr.is_Symbol:
                    self._solve(expr, *unknown)

    def _solve(self, expr: sympy.Basic, symbol: sympy.Symbol) -> None:
        """A symbol that is no axis's length follows from one such as 2 * symbol + 1."""
        offset, term = expr.as_independent(symbol, as_Add=True)
        if not (factor := term / symbol).has(symbol):
            self.nodes[symbol] = (self.nodes[expr] - self.of(offset)) // self.of(factor)

    def are_known(self, size: Any) -> bool:
        expr = expression(size).xreplace(self._aliases)
        return expr in self.nodes or expr.free_symbols <= self.nodes.keys()

    def text(self, expr: sympy.Basic) -> str:
        """An expression, in the names of the parameters."""
        names = {own: sympy.Symbol(parameter.name) for own, parameter in self.parameters.items()}
        return PythonPrinter().doprint(expr.xreplace(self._aliases).xreplace(names))

    def shape(self, tensor: torch.Tensor) -> Shape:
        """None stands for a size that depends on data, and that no operator has given yet."""
        return tuple(self.of(size) if self.are_known(size) else None for size in tensor.shape)

    def of(self, size: Any) -> Size:
        if not isinstance(size, Symbolic | sympy.Basic):
            return size
        return self._node(expression(size).xreplace(self._aliases))

    def _node(self, expr: sympy.Basic) -> Size:
        if not expr.free_symbols and not isinstance(expr, sympy.Tuple):
            return number(expr)
        if expr not in self.nodes:
            if (function := _FUNCTIONS.get(type(expr).__name__)) is None:
                raise UnsupportedError(f"pmlang can't compute the size {expr}")
            self.nodes[expr] = function(*map(self._node, expr.args))
        return self.nodes[expr]


def number(expr: sympy.Basic) -> bool | int | float:
    return bool(expr) if expr.is_Boolean else int(expr) if expr.is_integer else float(expr)
