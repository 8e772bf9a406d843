"""What lets a write be made where its base lies: nothing may read an old element after it is overwritten."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from pmlang.backends.kernel.form import Store, table_over
from pmlang.ir import Checked, Expr, Index, Load, Tensor
from pmlang.ir.affine import points
from pmlang.ir.build import TRUE
from pmlang.ir.guards import Guard, facts, is_in_range, paths_to
from pmlang.ir.sizes import hint
from pmlang.ir.traverse import in_order, loads, postorder, replace_parts
from pmlang.passes.loops.dependence import Access, may_meet

_FEW = 4  # points for each element that is copied


def without_hazards(
    store: Store, axes: Sequence[Index], base: Tensor
) -> list[tuple[tuple[Index, ...], Store]]:
    """Stores, each with its axes, in none of which a point loads an element that another may overwrite.

    The first ones keep such elements if they are few, and else whatever is computed from the base.
    Tensors aren't yet flat.
    """
    reads = paths_to(base, [store.value, *store.target.subscripts], store.guard)
    hazards = list(dict.fromkeys(load for load, guards in reads if _may_meet(store, load, guards or ())))
    if not hazards:
        return [(tuple(axes), store)]
    is_few = hint(_FEW * sum(points(load.indices) for load in hazards) - points(axes)) <= 0
    if all(map(is_in_range, hazards)) and is_few:
        names = (f"{store.target.tensor.name}\0old{number}" for number in itertools.count())
        tables = [table_over(in_order(load.indices), name, load.dtype) for load, name in zip(hazards, names)]
        copies = [(tuple(in_order(load.indices)), Store(table, load)) for table, load in zip(tables, hazards)]
        return [*copies, (tuple(axes), store.map(partial(replace_parts, values=dict(zip(hazards, tables)))))]
    checks = [atom for at in store.target.subscripts for atom, _ in at.terms if isinstance(atom, Checked)]
    kept: dict[Expr, Expr] = {}
    first = []
    for part in dict.fromkeys([store.guard, store.value, *(check.value for check in checks)]):
        if any(load.tensor is base for load in loads(part)):
            kept[part] = table = table_over(axes, f"{store.target.tensor.name}\0kept{len(kept)}", part.dtype)
            first.append(Store(table, part, TRUE if part is store.guard else store.guard))
    return [(tuple(axes), own) for own in (*first, store.map(partial(replace_parts, values=kept)))]


def _may_meet(store: Store, load: Load, guards: Sequence[Guard]) -> bool:
    """Whether one point may load what another stores."""
    if (
        not store.collides
        and store.target.subscripts == load.subscripts
        and not store.target.indices - {atom for at in store.target.subscripts for atom, _ in at.terms}
    ):
        return False
    writing = Access(store.target, tuple(facts([(store.guard, True)])))
    reading = Access(load, tuple(facts(guards)))
    parts = postorder(store.target, load, *writing.known, *reading.known)
    return may_meet(writing, reading, frozenset(part for part in parts if not part.indices))
