"""Questions about the operands of a statement, once `exposed` has written them into it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pmlang.ir import (
    Apply,
    Const,
    Expr,
    Index,
    Label,
    Load,
    Program,
    Role,
    Statement,
    Tensor,
    affine,
    box,
)
from pmlang.ir.build import as_value, load
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import DType
from pmlang.ir.traverse import loads, substitute
from pmlang.passes.precompute import static_tensors

_ALWAYS_EXACT = {("f", "f"), ("b", "i")}


def uncast(expr: Expr) -> Expr:
    """Without the outer casts that keep an integer's value, or go from one float to another."""
    while isinstance(expr, Apply) and expr.op == "cast":
        source, target = expr.operands[0].dtype, expr.dtype
        widens = source.kind in "iu" and target.kind == "i" and target.itemsize > source.itemsize
        if not widens and (source.kind, target.kind) not in _ALWAYS_EXACT:
            break
        expr = expr.operands[0]
    return expr


class Padding(NamedTuple):
    condition: Expr
    outcome: bool  # the one that leads to the load
    fill: Const


class View(NamedTuple):
    element: Load
    paddings: list[Padding]  # the outermost first


def viewed(expr: Expr) -> View | None:
    """The parts of an expression that only moves or pads a tensor."""
    paddings: list[Padding] = []
    while True:
        match expr := uncast(expr):
            case Load() if not expr.can_fail:
                return View(expr, paddings)
            case Apply("where", (condition, chosen, Const() as fill)) if not loads(condition):
                paddings.append(Padding(condition, True, fill))
                expr = chosen
            case Apply("where", (condition, Const() as fill, other)) if not loads(condition):
                paddings.append(Padding(condition, False, fill))
                expr = other
            case _:
                return None


def is_view(statement: Statement) -> bool:
    return statement.write is None and viewed(statement.body) is not None


def product_of_views(body: Expr) -> tuple[Expr, Expr] | None:
    match uncast(body):
        case Apply("mul", (first, second)) if viewed(first) and viewed(second):
            return first, second
    return None


def is_aligned(load: Load, reader: Statement) -> bool:
    """Whether each point of the reader reads the element at the same place."""
    return (
        reader.write is None
        and load.tensor.shape == reader.out.shape
        and load.subscripts == tuple(map(affine, reader.axes))
    )


def has_one_use(tensor: Tensor, program: Program) -> bool:
    readers = program.consumers.get(tensor, [])
    uses = sum(each.tensor is tensor for reader in readers for each in reader.loads)
    return len(readers) == uses == 1 and tensor not in program.outputs.values()


def fixed_inputs(program: Program) -> list[Tensor]:
    """The weights, and the Python numbers, which count as weights here."""
    return [tensor for tensor, role in program.inputs.items() if role in (Role.WEIGHT, Role.SCALAR)]


class Static(set[Tensor]):
    """The tensors that follow from the weights alone."""

    @classmethod
    def of(cls, program: Program) -> Static:
        return cls(static_tensors(program, fixed_inputs(program)))

    def covers(self, expr: Expr) -> bool:
        return all(each.tensor in self for each in loads(expr))

    def varying(self, statement: Statement) -> list[Tensor]:
        return [tensor for tensor in statement.reads if tensor not in self]


class Names:
    """Makes tensors whose names a program doesn't have yet."""

    def __init__(self, program: Program) -> None:
        tensors = (*program.inputs, *program.constants, *program.producers)
        self._unused = Definitions([*(tensor.name for tensor in tensors), *program.outputs]).unused_name

    def tensor(self, stem: str, shape: Iterable[int], dtype: DType) -> Tensor:
        return Tensor(self._unused(stem), tuple(shape), dtype)

    def tabulate(
        self, stem: str, expr: Expr, indices: Sequence[Index], label: Label
    ) -> tuple[Statement, Load]:
        """A statement that stores `expr` at each value of `indices`, and the load that gives it back."""
        out = self.tensor(stem, (index.extent for index in indices), expr.dtype)
        axes = box(out.shape)
        body = substitute(expr, dict(zip(indices, map(affine, axes))))
        return Statement(out, axes, as_value(body), label=label), load(out, indices)
