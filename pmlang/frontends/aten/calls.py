"""What the tables of operators share: calls of templates, and PyTorch's tensors and sizes in our terms.

An operator takes PyTorch's own arguments, with variables for tensors, and gives the results of templates.
A size may be a number or a node. No gradient is written by hand: those that PyTorch doesn't decompose are
derived from the forward formula.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from pmlang import lang as pm
from pmlang import ops
from pmlang.errors import DTypeError, UnsupportedError
from pmlang.ir.dtypes import Array, DType, dtype_named, is_bfloat16
from pmlang.lang.gradient import backward, gradient
from pmlang.lang.node import Shape, Size, map_nodes
from pmlang.lang.scope import listed
from pmlang.ops.defining import Operand, assign
from pmlang.ops.symbolic import choose, greatest, is_equal, least
from pmlang.passes.grad import weighted_sum

Operator = Callable[..., Any]


def call_for(
    count: int, template: type[pm.Template], /, *operands: Operand, **settings: Any
) -> list[Operand]:
    """A template's results. They and it join the graph, unlike the size arithmetic around them."""
    with listed():
        template(*operands, *(outs := [pm.output() for _ in range(count)]), **settings)
    return outs


def call(template: type[pm.Template], /, *operands: Operand, **settings: Any) -> Operand:
    return call_for(1, template, *operands, **settings)[0]


def formula(name: str, function: Operator) -> Operator:
    """A function of whole arrays that the library has no template for, as a layer of its own."""

    def define_graph(self: pm.Template, *operands: Operand) -> None:
        assign(operands[-1], function(*operands[:-1]))

    return partial(call, type(name, (pm.Template,), {"define_graph": define_graph}))


def map_tensors(change: Operator, arguments: Any) -> Any:
    """Sizes among the arguments may be nodes too, and stay."""
    return map_nodes(lambda x: change(x) if is_tensor(x) else x, arguments)


def is_tensor(value: Any) -> bool:
    return isinstance(value, pm.input | pm.state | pm.output)


def reshaped(x: Operand, shape: Sequence[Size]) -> Operand:
    return x if x.dims == tuple(shape) else call(ops.tensor_reshape, x, new_shape=tuple(shape))


def expanded(x: Operand, shape: Sequence[Size]) -> Operand:
    """A tensor or a number, broadcast to a shape."""
    is_full = is_tensor(x) and x.dims == tuple(shape)
    return x if is_full else call(ops.tensor_expand, x, new_shape=tuple(shape))


def transposed(x: Operand, order: Sequence[int]) -> Operand:
    return x if list(order) == list(range(len(order))) else call(ops.tensor_transpose, x, perm=tuple(order))


def cast(dtype: DType, x: Operand) -> Operand:
    """With a declared type, which the operators that read it may ask for."""
    if x.dtype is not None and x.dtype == dtype:
        return x
    converted = call(ops.elem_cast, x, to=dtype.name)
    converted.kwargs["dtype"] = dtype.name
    return converted


def along_axes(function: Operator) -> Operator:
    """An operator that takes axes. In PyTorch, a scalar has an axis 0 too."""

    def on_vectors(*args: Any, **named: Any) -> Any:
        return function(*map_tensors(lambda x: reshaped(x, x.dims or (1,)), args), **named)

    return on_vectors


def derived(function: Operator, incoming: Operand, *operands: Operand) -> list[Operand]:
    """The gradient of each operand of a function, given that of its result."""
    copies = [call(ops.tensor_copy, operand) for operand in operands]  # one tensor may be given twice
    sweep = backward(weighted_sum(function(*copies), incoming), copies)
    return [call(ops.tensor_copy, gradient(sweep, position)) for position in range(len(operands))]


def backward_of(function: Operator, unused: int = 0) -> Operator:
    """The operator that takes a gradient and then a function's own arguments, with a few more at the end."""
    return lambda g, x, *rest: derived(lambda x: function(x, *rest[: len(rest) - unused]), g, x)[0]


@cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return to_numpy(torch.empty(0, dtype=dtype, device="cpu")).dtype


def to_numpy(value: Any) -> Any:
    """A tensor's values, shared with it if it is in ordinary memory. Anything else stays."""
    if not isinstance(value, torch.Tensor):
        return value
    try:
        if value.dtype == torch.bfloat16:  # which NumPy itself lacks
            return value.view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
        return value.numpy(force=True)
    except TypeError:
        raise DTypeError(f"pmlang has no type for a {value.layout} tensor of {value.dtype}") from None


def from_numpy(array: Array) -> torch.Tensor:
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _as_traced(size: int | torch.SymInt) -> int:
    """The number that a size had during tracing. Unlike `int`, this doesn't pin it to that number."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The permutation that makes a tensor contiguous, or None if its elements overlap or have gaps."""
    sizes, strides = (list(map(_as_traced, sizes)) for sizes in (tensor.shape, tensor.stride()))
    long_axes = [axis for axis, size in enumerate(sizes) if size > 1 and 0 not in sizes]
    outermost_first, span = sorted(long_axes, key=lambda axis: -strides[axis]), 1
    for axis in reversed(outermost_first):
        if strides[axis] != span:
            return None
        span *= sizes[axis]
    moved = dict(zip(long_axes, outermost_first))
    return [moved.get(axis, axis) for axis in range(len(sizes))]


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
        names = {size: sympy.Symbol(parameter.name) for size, parameter in self.parameters.items()}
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
