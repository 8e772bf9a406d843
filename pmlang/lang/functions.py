"""Functions of elements, conversions that follow an operand's type, and reductions over indices.

Some have the names of Python's own, such as `sum` and `abs`, which they hide in this module.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from pmlang import lang
from pmlang.errors import GraphError
from pmlang.lang.expressions import Operation, domain_of, index
from pmlang.lang.node import Node
from pmlang.lang.scope import refuse_misspelt, user_source
from pmlang.lang.variables import as_dtype


class NonLinear(Operation):
    """A function of one operand. The class's name is its `op_name`."""

    # The primitive of each function whose name is not that primitive's.
    PRIMITIVE_NAMES: ClassVar = {"minimum": "min", "maximum": "max", "equal": "eq"}

    def __init__(self, x: Any, name: str | None = None, **kwargs: Any) -> None:
        self._apply(x, name=name, **kwargs)

    def _apply(self, *operands: Any, **kwargs: Any) -> None:
        super().__init__(type(self).__name__, *operands, **kwargs)

    @property
    def op(self) -> str:
        return self.PRIMITIVE_NAMES.get(self.op_name, self.op_name)


class BinaryFunction(NonLinear):
    def __init__(self, a: Any, b: Any, name: str | None = None, **kwargs: Any) -> None:
        self._apply(a, b, name=name, **kwargs)


class where(NonLinear):
    """`a` where the condition holds, else `b`. Only the chosen one is read, so it can guard a subscript."""

    def __init__(self, condition: Any, a: Any, b: Any, name: str | None = None, **kwargs: Any) -> None:
        self._apply(condition, a, b, name=name, **kwargs)


class clip(NonLinear):
    """`x` limited to a range. Either end may be None."""

    def __init__(self, minval: Any, maxval: Any, x: Any, name: str | None = None, **kwargs: Any) -> None:
        if isinstance(minval, Node) and minval.dims and not isinstance(x, Node) and not np.ndim(x):
            raise GraphError("clip takes its limits first: pm.clip(low, high, x)", user_source())
        self._apply(x, minval, maxval, name=name, **kwargs)


class cast(NonLinear):
    """`x` in another type. A float that becomes an integer is truncated and saturates; NaN gives 0."""

    def __init__(self, dtype: Any, x: Any, name: str | None = None, **kwargs: Any) -> None:
        self._apply(x, name=name, dtype=as_dtype(dtype).name, **kwargs)


class sigmoid(NonLinear):
    """1 / (1 + exp(-x))."""


class tanh(NonLinear):
    """The hyperbolic tangent."""


class exp(NonLinear):
    """e to the power x."""


class expm1(NonLinear):
    """exp(x) - 1, accurate near 0."""


class log(NonLinear):
    """The natural logarithm."""


class log1p(NonLinear):
    """log(1 + x), accurate near 0."""


class log2(NonLinear):
    """The logarithm to base 2."""


class log10(NonLinear):
    """The logarithm to base 10."""


class sqrt(NonLinear):
    """The square root."""


class rsqrt(NonLinear):
    """1 / sqrt(x)."""


class square(NonLinear):
    """x * x."""


class abs(NonLinear):
    """The magnitude."""


class sign(NonLinear):
    """-1, 0 or 1."""


class floor(NonLinear):
    """Rounded down."""


class ceil(NonLinear):
    """Rounded up."""


class round(NonLinear):
    """Rounded to the nearest whole number, and ties to the even one."""


class erf(NonLinear):
    """The error function."""


class sin(NonLinear):
    """The sine of an angle in radians."""


class cos(NonLinear):
    """The cosine of an angle in radians."""


class isnan(NonLinear):
    """Whether x is NaN."""


class logical_not(NonLinear):
    """Whether x is zero."""


class minimum(BinaryFunction):
    """The lesser, or NaN if either is."""


class maximum(BinaryFunction):
    """The greater, or NaN if either is."""


class equal(BinaryFunction):
    """Whether they are equal."""


class atan2(BinaryFunction):
    """The angle of the point with ordinate `a` and abscissa `b`."""


class truncdiv(BinaryFunction):
    """The quotient, rounded towards zero."""


class fmod(BinaryFunction):
    """The remainder of `truncdiv`, which has the sign of `a`."""


# The functions above, by their `op_name`.
ELEMENTWISE = {kind.__name__: kind for base in (NonLinear, BinaryFunction) for kind in base.__subclasses__()}


class Conversion(Node):
    """Its first operand, in a type that it chooses."""

    def __init__(self, value: Any, *others: Any) -> None:
        super().__init__(value, *others, op_name=type(self).__name__)
        self.domain = value.domain if isinstance(value, Node) else ()
        self._shape = value.dims if isinstance(value, Node) and not value.domain else None


class widened(Conversion):
    """`widened(x)`: as a real number of 32 bits or more, whose squares and sums neither overflow nor wrap."""


class widened_if_real(Conversion):
    """`widened_if_real(x)`: a 16-bit float as float32, and any other type as it is."""


class cast_like(Conversion):
    """`cast_like(x, *models)`: in the type in which the models meet, if that is floating-point.

    A model that is None is left out.
    """

    def __init__(self, value: Any, *models: Any) -> None:
        super().__init__(value, [model for model in models if model is not None])


class lowest_of(Node):
    """The least value of an array's type."""

    def __init__(self, array: Any) -> None:
        super().__init__(array, op_name="lowest_of")
        self._shape = ()


class GroupNode(Node):
    """Combines an expression's values over some indices. The rest of its domain remains, in order.

    `dtype` names the accumulator's type. Without it, sums and products widen as NumPy's do.
    """

    takes_one_index: ClassVar[bool] = False

    def __init__(
        self,
        indices: index | Sequence[index],
        expr: Any = None,
        name: str | None = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        op_name = type(self).__name__
        is_listed = isinstance(indices, Iterable) and not isinstance(indices, Node)
        over: list[Any] = list(indices) if is_listed else [indices]
        usage = f"write pm.{op_name}([i], x[i])"
        if op_name in ("max", "min"):
            usage += f", or for two values pm.{op_name}imum(a, b)"
        for candidate in over:
            if not isinstance(candidate, index):
                message = f"{op_name} reduces over indices, and {lang.printer.mention(candidate)} isn't one"
                raise GraphError(f"{message}; {usage}", user_source())
        is_pair = op_name in ("max", "min") and not is_listed and over[0] not in set(domain_of([expr]))
        if expr is None or is_pair:
            raise GraphError(f"{op_name} needs an expression of its indices; {usage}", user_source())
        if len(set(over)) != len(over):
            raise GraphError(f"{op_name} is given the same index twice", user_source())
        if self.takes_one_index and len(over) != 1:
            raise GraphError(f"{op_name} takes one index, not {len(over)}", user_source())
        refuse_misspelt(op_name, kwargs, ("dtype", "name"))
        if dtype is not None:
            kwargs["dtype"] = as_dtype(dtype).name
        super().__init__(over, expr, name=name, op_name=op_name, **kwargs)
        reduced = set(over)
        self.domain = tuple(index for index in domain_of([expr, *over]) if index not in reduced)
        for kept in self.domain:
            if parent := next((other for other in kept.domain if other in reduced), None):
                message = f"the bounds of '{kept.name}' depend on '{parent.name}'"
                raise GraphError(f"{message}, so {op_name} must go over both or neither", user_source())
        self._shape = None if self.domain else ()


class sum(GroupNode):
    """The sum; 0 over an empty range."""


class prod(GroupNode):
    """The product; 1 over an empty range."""


class max(GroupNode):
    """The greatest value, or NaN if there is one."""


class min(GroupNode):
    """The least value, or NaN if there is one."""


class argmax(GroupNode):
    """The index's value at the first greatest element."""

    takes_one_index = True


class argmin(GroupNode):
    """The index's value at the first least element."""

    takes_one_index = True


class bitreverse(GroupNode):
    """The integer whose bits, from the highest, are the low bits of the values."""


def mean(indices: index | Sequence[index], expr: Any = None, name: str | None = None) -> Node:
    """The sum over some indices, divided by how many values it has; NaN over an empty range."""
    total = sum(indices, None if expr is None else widened(expr))
    result = cast_like(total / sum(total.args[0], 1), expr)
    return result if name is None else result.set_name(name)
