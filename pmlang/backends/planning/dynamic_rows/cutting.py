"""From work on all the rows to work on one block of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pmlang.backends.kernel.form import Kernel
from pmlang.backends.planning.dynamic_rows.marks import BLOCK, Marks, refusal
from pmlang.ir import (
    Checked,
    Expr,
    Index,
    Load,
    Program,
    Reduce,
    Statement,
    Tensor,
    Write,
    affine,
    box,
    build,
)
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import INT32, INT64
from pmlang.ir.primitives import FOLDS, identity
from pmlang.ir.traverse import rewrite, substitute

ALIGNMENT = 4  # elements; every block of a tensor starts at a multiple of it


def with_folds_by_block(program: Program, marks: Marks) -> Program:
    """A fold over rows becomes a fold over each block's, which is scattered into the result."""
    definitions = Definitions.rewriting(program)
    for statement in program.statements:
        fold = statement.body
        if isinstance(fold, Reduce) and (rows := [index for index in fold.over if marks.of(index.extent)]):
            definitions.serve(statement)
            total = _total_of_blocks(statement, fold, rows[0], definitions)
            statement = replace(statement, body=build.load(total, statement.axes))
        definitions.add(statement)
    return program.with_statements(definitions)


def _total_of_blocks(statement: Statement, fold: Reduce, row: Index, definitions: Definitions) -> Tensor:
    is_guarded = statement.write and statement.write.guard is not build.TRUE
    if fold.op not in FOLDS or is_guarded or row.extent % BLOCK:
        raise refusal(f"'{statement.out.name}'")
    block, *loops = box([row.extent // BLOCK, *(BLOCK if k is row else k.extent for k in statement.loops)])
    moved = {old: affine(new) for old, new in zip(statement.loops, loops)}
    moved[row] += affine(block) * BLOCK
    axes, over = loops[: len(statement.axes)], loops[len(statement.axes) :]
    start = build.constant(identity(fold.op, fold.dtype), fold.dtype)
    return definitions.define(
        tuple(axis.extent for axis in axes),
        (block, *axes),
        build.reduce(fold.op, over, substitute(fold.body, moved)),
        Write(tuple(map(affine, axes)), start, fold.op),
        ".blocks",
    )


class Cut:
    """A `kernel` for the first block, which serves any other once its `blockwise` tensors are moved on.

    A tensor that grows is replaced by a view of it: one block, the first row, or for a gather all that it
    could hold, which is `most_rows`. `prime` marks the axis that was cut, and is None if there is none.
    """

    def __init__(self, kernel: Kernel, marks: Marks, most_rows: Callable[[Tensor], int]) -> None:
        self._marks, self._most_rows = marks, most_rows
        self._axis = axis = _growing_axis(kernel, marks)
        self.prime = marks.of(axis.extent) if axis else None
        self.origins: dict[Tensor, Tensor] = {}  # of the views, and of the tensors that need none
        self.blockwise: set[Tensor] = set()
        kernel = kernel.map(partial(rewrite, rule=self._viewed))
        stores = tuple(replace(store, base=store.base and store.target.tensor) for store in kernel.stores)
        self.kernel = replace(kernel, stores=stores)
        if axis and self.prime:
            own = Index(axis.number, axis.extent // self.prime)
            self.kernel = self.kernel.reindexed({axis: affine(own)}, {axis: [own] * (own.extent > 1)})

    def _viewed(self, load: Expr) -> Load | None:
        if not isinstance(load, Load):
            return None
        tensor, (position,), axis = load.tensor, load.subscripts, self._axis
        prime, step = self._marks.of(tensor.size), position.coefficient(axis) if axis else 0
        if not step:
            viewed = self._from_any_block(load, prime) if prime else load
        elif axis and prime and step * axis.extent == tensor.size and tensor.size // prime % ALIGNMENT == 0:
            viewed = Load(Tensor(f"{tensor.name}.block", (tensor.size // prime,), tensor.dtype), (position,))
            self.blockwise.add(viewed.tensor)
        else:
            raise refusal("an array whose rows aren't its first axis")
        self.origins[viewed.tensor] = tensor
        return viewed

    def _from_any_block(self, load: Load, prime: int) -> Load:
        """Kernels load even under a guard that fails, so no position may leave the real rows."""
        tensor, (position,) = load.tensor, load.subscripts
        width, rest = divmod(tensor.size, prime * BLOCK)
        if not rest and position.low >= 0 and position.high < width:  # the first row is always there
            return Load(Tensor(f"{tensor.name}.first", (width,), tensor.dtype), (position,))
        rows = [atom for atom, by in position.terms if by == width and atom.high + 1 == prime * BLOCK]
        if rest or len(rows) != 1 or not isinstance(row := rows[0], Checked):
            raise refusal("a row that is picked by its number")
        column, most = position - affine(row) * width, self._most_rows(tensor)
        if column.low < 0 or column.high >= width:
            column %= width
        dtype = INT32 if row.value.dtype == INT32 else INT64
        number, count = build.cast(row.value, dtype), build.cast(self._marks.true_rows(prime), dtype)
        real = build.where(build.apply("lt", number, count), number, build.constant(-1, dtype))
        view = Tensor(f"{tensor.name}.whole", (most * width,), tensor.dtype)
        return Load(view, (affine(Checked(real, most, row.site)) * width + column,))


def _growing_axis(kernel: Kernel, marks: Marks) -> Index | None:
    folded = [index for reduction in kernel.all_reductions for index in reduction.over]
    growing = [index for index in (*kernel.axes, *folded) if marks.of(index.extent)]
    if not growing:
        return None
    if len(growing) > 1 or growing[0] not in kernel.axes:
        raise refusal("a loop over pairs of rows")
    values = [store.value for store in kernel.stores]
    values += [operand for part in kernel.parts if not isinstance(part, Load) for operand in part.operands]
    if any(growing[0] in value.operands for value in values):  # every block would see the first one's numbers
        raise refusal("a row's number")
    return growing[0]
