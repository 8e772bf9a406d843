"""Storing an operand that is made of weights in the layout that a kernel reads best."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence

from pmlang.backends.kernel.form import Kernel, flat, flat_position, position_in
from pmlang.ir import (
    Affine,
    Expr,
    Index,
    Load,
    Program,
    Reduce,
    Role,
    Statement,
    Tensor,
    Write,
    affine,
    box,
    build,
)
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.dtypes import Array
from pmlang.ir.traverse import in_order, loads, postorder, substitute

_MAX_GROWTH = 2


class Packer:
    """Collects the statements that the host runs when weights change. They read flat tensors."""

    def __init__(self, fixed: Collection[Tensor]) -> None:
        self.fixed = frozenset(map(flat, fixed))
        self._statements: dict[Hashable, Statement] = {}
        self._constants: dict[Tensor, Array] = {}
        self._counts = Counter[str]()

    def program(self, kernels: Iterable[Kernel]) -> Program:
        """What computes the tables that some kernels read."""
        statements, used = (
            tuple(self._statements.values()),
            {own for kernel in kernels for own in kernel.reads},
        )
        inputs = {
            own: Role.WEIGHT for statement in statements for own in statement.reads if own in self.fixed
        }
        tables = {
            statement.out.name: statement.out for statement in statements if flat(statement.out) in used
        }
        return Program("packing", inputs, statements, tables, self._constants).pruned()

    def constant(self, name: str, values: Array) -> Tensor:
        tensor = Tensor(f"\0{name}", values.shape, values.dtype)
        self._constants[tensor] = values
        return tensor

    def define(
        self, shape: tuple[int, ...], axes: tuple[Index, ...], body: Expr, write: Write | None = None
    ) -> Tensor:
        """A table, which is made once however often it is asked for."""
        if (key := (shape, axes, body, write)) not in self._statements:
            source = next(load.tensor.name for load in loads(body) if load.tensor not in self._constants)
            self._counts[source] += 1  # so plans for other sizes give the same names, and share the tables
            table = Tensor(f"{source}\0packed{self._counts[source]}", shape, body.dtype)
            self._statements[key] = Statement(table, axes, body, write)
        return self._statements[key].out

    def tabulate(self, value: Reduce) -> Load:
        """A load that equals a reduction of weights."""
        indices = in_order(value.indices)
        shape = tuple(index.extent for index in indices)
        axes, over = box(shape), box([index.extent for index in value.over], len(shape))
        term = substitute(value.body, dict(zip([*indices, *value.over], map(affine, [*axes, *over]))))
        table = self.define(shape, axes, Reduce(value.op, over, term))
        return Load(flat(table), (position_in(indices),))

    def can_pack(self, operand: Expr) -> bool:
        tensors = {load.tensor for load in loads(operand)}
        if operand.scope or operand.can_fail or any(isinstance(part, Reduce) for part in postorder(operand)):
            return False
        return tensors <= self.fixed and 0 < points(operand.indices) <= _MAX_GROWTH * sum(
            tensor.size for tensor in tensors
        )

    def pack(self, operand: Expr, order: Sequence[Index], multiple: int = 1, panels: bool = False) -> Load:
        """A load that equals `operand`, from a table whose axes are its indices in `order`.

        The last axis is padded with zeros to a `multiple`. With `panels` it is also cut into pieces of that
        length, and the piece becomes the outermost axis.
        """
        *outer, last = [index for index in order if index in operand.indices]
        pieces = ceil_div(last.extent, multiple)
        subscripts: list[Affine] = [affine(index) for index in outer]
        if panels:
            shape = (pieces, *(index.extent for index in outer), multiple)
            piece, *others, within = map(affine, box(shape))
            along = piece * multiple + within
            subscripts = [affine(last) // multiple, *subscripts, affine(last) % multiple]
        else:
            shape = (*(index.extent for index in outer), pieces * multiple)
            *others, along = map(affine, box(shape))
            subscripts.append(affine(last))
        value = substitute(operand, dict(zip(outer, others)) | {last: along})
        body = build.where(build.within(along, last.extent), value, build.constant(0, operand.dtype))
        table = self.define(shape, box(shape), body)
        return Load(flat(table), (flat_position(Load(table, tuple(subscripts))),))
