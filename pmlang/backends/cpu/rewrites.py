"""Rewrites of one kernel that fit it to its schedule. Each leaves its values as they were."""

from __future__ import annotations

from dataclasses import replace

from pmlang.backends.cpu.schedule import Schedule
from pmlang.backends.cpu.spaces import TINY, is_inside, is_long, spaces_of
from pmlang.backends.kernel.form import Kernel, Store, padding_test, position_in
from pmlang.ir import Affine, Apply, Expr, Index, Load, Quotient, Reduce, Tensor, affine, box, build, unravel
from pmlang.ir.affine import points
from pmlang.ir.dtypes import BOOL, FLOAT16
from pmlang.ir.traverse import loads

_REUSE_TO_TEST = 256  # of each weight, which then costs little to look at once more


def with_idle_axes_folded(kernel: Kernel) -> Kernel:
    """out[ids[i]] += x[i, k] -> out[ids[i]] += sum(k, x[i, k]), which stays in registers."""
    store = kernel.stores[0]
    idle = tuple(axis for axis in kernel.axes if axis not in store.position.indices | store.guard.indices)
    has_folds = bool(kernel.all_reductions)
    if len(kernel.stores) > 1 or not store.combine or not idle or has_folds:
        return kernel
    is_safe = not store.value.can_fail and all(map(is_inside, loads(store.value)))
    if store.guard is not build.TRUE and not is_safe:  # a reduction is evaluated whatever the guard
        return kernel
    folded = replace(store, value=Reduce(store.combine, idle, store.value))
    return Kernel(tuple(axis for axis in kernel.axes if axis not in idle), (folded,), kernel.label)


def with_phases(kernel: Kernel) -> Kernel:
    """An axis i that is read at (i + 1) // 2 becomes 2 * q + p, so that vectors can run along q."""
    for part in kernel.parts:
        match part:
            case Quotient(Affine(((Index() as axis, 1),)), period) if axis in kernel.axes:
                if period <= TINY < axis.extent and axis.extent % period == 0:
                    pair = box((axis.extent // period, period), kernel.unused_number())
                    return with_phases(kernel.reindexed({axis: position_in(pair)}, {axis: pair}))
    return kernel


def with_wide_products(kernel: Kernel) -> Kernel:
    """float32(a * b) -> float32(a) * float32(b) in a long sum, which fuses a float16 product into it."""
    wide: dict[Expr, Expr] = {}
    for reduction in filter(is_long, kernel.all_reductions):
        match reduction:
            case Reduce("add", over, Apply("cast", (Apply("mul", factors) as product,), dtype)) if (
                product.dtype == FLOAT16
            ):
                wide[reduction] = Reduce(
                    "add", over, build.apply("mul", *(build.cast(own, dtype) for own in factors))
                )
    return kernel.replaced(wide) if wide else kernel


def with_joined_axes(kernel: Kernel, schedule: Schedule) -> Kernel:
    run = [axis for axis in kernel.axes if axis.number in schedule.joined]
    if not run:
        return kernel
    joined = Index(run[-1].number, points(run))
    values = dict(zip(run, unravel(affine(joined), [axis.extent for axis in run])))
    return kernel.reindexed(values, {axis: [joined] if axis is run[-1] else [] for axis in run})


def with_absent_rows_skipped(kernel: Kernel) -> tuple[list[Kernel], Kernel]:
    """where(c, x[ids], 0) * w -> where(c, ..., 0), so that a tile without rows can skip its products.

    That holds only if every w is finite, which a first kernel finds out.
    """
    space = spaces_of(kernel)[0]
    match space.reduction:
        case Reduce("add", over, Apply("mul", factors) as product) as fold if len(over) > 1:
            pass
        case _:
            return [], kernel
    for rows, weight in (factors, factors[::-1]):
        test = padding_test(rows)
        if not test or not rows.can_fail or over[-1] in test.indices or not isinstance(weight, Load):
            continue
        if weight.can_fail or weight.tensor.size * _REUSE_TO_TEST > points(space.loops):
            continue
        zero, every = build.constant(0, weight.dtype), Index(0, weight.tensor.size)
        spoiled = Reduce("add", (every,), build.apply("mul", build.load(weight.tensor, [every]), zero))
        flag = build.load(Tensor("\0spoiled", (1,), BOOL), [0])
        gated = Reduce("add", over, build.where(build.apply("or_", test, flag), product, zero))
        return [Kernel((), (Store(flag, build.apply("isnan", spoiled)),))], kernel.replaced({fold: gated})
    return [], kernel
