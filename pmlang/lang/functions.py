"""Functions that work element by element, and keep their operands' domain."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from pmlang.errors import GraphError
from pmlang.lang.expressions import Operation
from pmlang.lang.node import Node
from pmlang.lang.scope import user_source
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
