"""Rewrites of the real Program, after which each statement shows its operands and has a rule in integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pmlang.errors import MissingValueError
from pmlang.ir import Apply, Const, Expr, Index, Load, Program, Reduce, Statement, Tensor, affine, box
from pmlang.ir.affine import points
from pmlang.ir.build import apply, cast, constant, load, where
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import is_float, kind_of
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import inline
from pmlang.ir.padding import View, padded, padded_product, product_of_views, summed_factors, uncast, viewed
from pmlang.ir.traverse import in_order, loads, own_indices, postorder, replace_parts, rewrite, substitute
from pmlang.passes.quantize.calibration import StaticValues
from pmlang.passes.quantize.fixed_point import type_of
from pmlang.passes.quantize.operands import (
    Names,
    Static,
    element_of,
    has_one_use,
    is_aligned,
    is_one_to_one,
    is_view,
    on_axes,
    opened,
)
from pmlang.passes.quantize.placement import Placement, function_of


def exposed(program: Program) -> Program:
    """Views are written into their readers, and the terms of a reduction into the reduction."""

    def policy(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        view = viewed(reader.body.body) if uses == 1 and isinstance(reader.body, Reduce) else None
        if view is None or view.element is not load:
            return False
        is_square = getattr(producer.body, "op", "") == "square"
        expands = all(producer.out.size > tensor.size for tensor in producer.reads)
        return product_of_views(producer.body) is not None or (not view.paddings and (is_square or expands))

    def is_free(producer: Statement, reader: Statement, load: Load, uses: int) -> bool:
        is_negation = getattr(producer.body, "op", "") == "neg" and is_float(producer.out.dtype)
        is_choice = getattr(reader.body, "op", "") == "where" and not is_aligned(load, reader)
        return is_view(producer) or (is_negation and is_choice)  # as in a rotation's other half

    flattened = inline(_aligned(program), is_free)
    summed = inline(flattened, policy)
    return _aligned(summed.with_statements(map(_with_guard_on_a_factor, summed.statements)))


def _with_guard_on_a_factor(statement: Statement) -> Statement:
    body = statement.body
    if isinstance(body, Reduce) and body.op == "add" and (term := padded_product(body.body)):
        return replace(statement, body=Reduce("add", body.over, term))
    return statement


def _aligned(program: Program) -> Program:
    """Give a result that is read once, and whole, the axes of its reader. A copy of it then is it."""
    statements = dict(program.producers)
    for out in reversed(list(statements)):
        if (reader := statements.get(out)) is None:
            continue
        while isinstance(reader.body, Load) and _can_align(reader.body, reader, program):
            reader = _on_axes(statements.pop(reader.body.tensor), reader.body, reader.axes, reader.out)
        for access in reader.loads:
            if not is_aligned(access, reader) and _can_align(access, reader, program):
                moved = Tensor(access.tensor.name, reader.out.shape, access.dtype)
                statements[access.tensor] = _on_axes(statements[access.tensor], access, reader.axes, moved)
                reader = reader.map(partial(replace_parts, values={access: load(moved, reader.axes)}))
        statements[out] = reader
    return program.with_statements(statements.values())


def _can_align(element: Load, reader: Statement, program: Program) -> bool:
    producer = program.producers.get(element.tensor)
    if not producer or producer.write or reader.write or isinstance(reader.body, Reduce):
        return False
    most = 1 if is_view(reader) else len(reader.axes)  # a view that cuts an axis up would leave lanes idle
    if not all(subscript.is_linear and len(subscript.terms) <= most for subscript in element.subscripts):
        return False
    is_inside = all(
        subscript.low == 0 and subscript.high == n - 1
        for subscript, n in zip(element.subscripts, element.tensor.shape)
    )
    is_whole = is_inside and is_one_to_one(element.subscripts, element.tensor.shape, reader)
    return is_whole and has_one_use(element.tensor, program)


def _on_axes(producer: Statement, element: Load, axes: tuple[Index, ...], out: Tensor) -> Statement:
    body = on_axes(producer.body, dict(zip(producer.axes, element.subscripts)), len(axes))
    moved = Statement(out, axes, body)
    places = (*element.subscripts, *map(affine, moved.loops[len(axes) :]))
    names = {
        at.terms[0][0]: name for at, name in zip(places, producer.label.index_names) if len(at.terms) == 1
    }
    label = replace(producer.label, index_names=tuple(names.get(index, "") for index in moved.loops))
    return replace(moved, label=label)


_INT8, _INT32 = type_of(8), type_of(32)


def _factor_views(statement: Statement) -> list[View] | None:
    views = [] if statement.write else list(filter(None, map(viewed, summed_factors(statement.body) or ())))
    is_zero_padded = all(padding.fill.value == 0 for view in views for padding in view.paddings)
    return views if views and is_zero_padded else None


class _Quantized(NamedTuple):
    """scale * (element - zero), of 8-bit integers."""

    element: Load
    zero: Expr
    scale: Expr | None


def _as_quantized(expr: Expr, program: Program, over: tuple[Index, ...]) -> _Quantized | None:
    def source(part: Expr) -> Expr:
        while True:
            match opened(part, program):
                case Apply("cast", (operand,)) if np.can_cast(operand.dtype, part.dtype):
                    part = operand
                case _:
                    return part

    scale: Expr | None = None
    zero: Expr = constant(0, _INT32)
    if is_float(expr.dtype):
        match opened(source(expr), program):
            case Apply("mul", (steps, factor)) if factor.indices.isdisjoint(over):
                expr, scale = steps, factor
    match opened(source(expr), program):
        case Apply("sub", (steps, point)) as difference if difference.dtype.itemsize > 1:
            is_whole = source(point).dtype.kind in "iu" or (isinstance(point, Const) and point.value % 1 == 0)
            if is_whole and point.indices.isdisjoint(over):
                expr, zero = steps, cast(source(point), _INT32)
    element = source(expr)
    if isinstance(element, Load) and element.dtype.name in ("int8", "uint8") and not element.can_fail:
        return _Quantized(element, zero, scale)
    return None


def without_zero_points(program: Program, statics: StaticValues) -> Program:
    """Sums of products of quantised integers, as products of int8 values and corrections.

    sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * sum(b) + p * q * n.
    Where `b` is static, `p` ends up in the bias.
    """
    expansion = _Expansion(program, statics)
    for statement in program.statements:
        views, body = _factor_views(statement), statement.body
        over = body.over if isinstance(body, Reduce) else ()
        found = [factor for view in views or () if (factor := _as_quantized(view.element, program, over))]
        is_plain = not is_float(body.dtype) and all(
            factor.element.dtype == _INT8 and getattr(factor.zero, "value", 1) == 0 for factor in found
        )
        if views and len(found) == 2 and not is_plain and body.dtype.itemsize >= 4:
            expansion.add(statement, over, views, found)
        else:
            expansion.statements.append(statement)
    return program.with_statements(expansion.statements).pruned()


class _Expansion:
    def __init__(self, program: Program, statics: StaticValues) -> None:
        self.static, self.statics, self.names = Static.of(program), statics, Names(program)
        self.statements: list[Statement] = []
        self._signed: dict[Tensor, Tensor] = {}

    def _signed_bytes(self, factor: _Quantized, statement: Statement) -> tuple[Load, Expr]:
        """The element and the zero point, both less 128 if they were unsigned."""
        tensor, zero = factor.element.tensor, self._as_number(factor.zero)
        if tensor.dtype == _INT8:
            return factor.element, zero
        middle = constant(128, _INT32)
        if tensor not in self._signed:
            axes = box(tensor.shape)
            body = cast(apply("sub", cast(load(tensor, axes), _INT32), middle), _INT8)
            self._signed[tensor] = self.names.tensor(f"{tensor.name}.signed", tensor.shape, _INT8)
            self.statements.append(
                Statement(self._signed[tensor], axes, body, label=replace(statement.label, layer=None))
            )
        return Load(self._signed[tensor], factor.element.subscripts), apply("sub", zero, middle)

    def _as_number(self, zero: Expr) -> Expr:
        try:
            values = self.statics.table(zero, in_order(zero.indices)) if self.static.covers(zero) else None
        except MissingValueError:
            return zero
        return zero if values is None or np.ptp(values) else constant(int(values.flat[0]), _INT32)

    def add(
        self, statement: Statement, over: tuple[Index, ...], views: list[View], factors: list[_Quantized]
    ) -> None:
        def total(note: str, first: Expr, second: Expr) -> Expr:
            term = second if first is one else first if second is one else apply("mul", first, second)
            if term is one:
                return constant(statement.points // statement.out.size, _INT32)
            axes = [index for index in own_indices(term) if index not in over]
            made, element = self.names.tabulate(
                f"{statement.out.name}.{note}", Reduce("add", over, term), axes, statement.label
            )
            self.statements.append(made)
            return element

        one, sides = constant(1, _INT32), []
        for view, factor in zip(views, factors):
            element, zero = self._signed_bytes(factor, statement)
            # Padding with the zero point adds nothing. One that isn't known needs a count of the real terms.
            fill = zero.value if isinstance(zero, Const) and -128 <= zero.value < 128 else None
            inside = padded(one, view.paddings) if fill is None else one
            sides.append((cast(padded(element, view.paddings, fill or 0), _INT32), zero, inside))
        (a, p, in_a), (b, q, in_b) = sides
        value, has_p, has_q = total("sums", a, b), *(getattr(zero, "value", 1) != 0 for zero in (p, q))
        if has_p:
            centred = total("right", in_a, b)
            if has_q:
                centred = apply("sub", centred, apply("mul", q, total("count", in_a, in_b)))
            value = apply("add", value, apply("mul", apply("neg", p), centred))
        channels = in_order(b.indices.difference(over, a.indices))
        if has_q and channels and self.static.covers(q) and in_b is one:
            # As weights of their own, the zero points take the array as long as the others do.
            table, points = self.names.tabulate(
                f"{statement.out.name}.zero", cast(q, _INT8), channels, statement.label
            )
            self.statements.append(table)
            value = apply("sub", value, total("left", a, cast(points, _INT32)))
        elif has_q:
            value = apply("sub", value, apply("mul", q, total("left", a, in_b)))
        if is_float(statement.out.dtype):
            whole = self.names.tensor(f"{statement.out.name}.steps", statement.out.shape, _INT32)
            self.statements.append(replace(statement, out=whole, body=value))
            value = load(whole, statement.axes)
        value = cast(value, statement.out.dtype)
        for factor in factors:
            value = apply("mul", value, cast(factor.scale, value.dtype)) if factor.scale else value
        self.statements.append(replace(statement, body=value))


def with_one_function_each(program: Program) -> Program:
    """Give a statement, and so a calibrated range, to each function or clamp within an expression."""
    static, names, statements = Static.of(program), Names(program), list[Statement]()

    def apart(statement: Statement, part: Expr) -> Expr:
        fits = points(part.indices) <= max(tensor.size for tensor in (statement.out, *statement.reads))
        if viewed(part) or static.covers(part) or not fits or not all(map(is_in_range, loads(part))):
            return part
        axes = [index for index in statement.loops if index in part.indices or index.extent == 1]
        made, element = names.tabulate(f"{statement.out.name}.part", part, axes, statement.label)
        statements.append(replace(made, label=replace(statement.label, index_names=())))
        return element

    def is_curved(part: Expr) -> bool:
        is_real = any(is_float(operand.dtype) for operand in part.operands) and kind_of(part.dtype) in "fb"
        return is_real and (
            function_of(part, static) is not None or getattr(part, "op", "") in ("max", "min", "abs")
        )

    def flattened(statement: Statement, part: Expr) -> Expr | None:
        if not isinstance(part, Apply) or part.op == "cast" or static.covers(part):
            return None
        is_division = part.op == "truediv" and not static.covers(part.operands[1])
        operands = tuple(
            apart(statement, operand)
            if is_curved(uncast(operand)) or (is_division and place == 1) or part.op == "abs"
            else operand
            for place, operand in enumerate(part.operands)
        )
        return None if operands == part.operands else Apply(part.op, operands, part.dtype)

    for statement in program.statements:
        is_compound = is_float(statement.out.dtype) and statement.out not in static and not statement.write
        is_compound &= not statement.body.can_fail
        if is_compound and sum(isinstance(part, Apply) for part in postorder(statement.body)) > 1:
            statement = statement.map(partial(rewrite, rule=partial(flattened, statement)))
        statements.append(statement)
    return program.with_statements(statements)


def with_finite_divisors(program: Program) -> Program:
    """x / where(c, s, inf) -> where(c, x / s, 0), since no integer stands for infinity."""
    definitions = Definitions.rewriting(program)
    for statement in program.statements:
        match statement.body:
            case Apply("truediv", (Load() as dividend, divisor)) if not statement.write:
                match opened(uncast(divisor), program):
                    case Apply("where", (test, Load() as finite, Const(math.inf))) if is_in_range(finite):
                        definitions.serve(statement)
                        quotient = apply("truediv", dividend, cast(finite, dividend.dtype))
                        kept = element_of(definitions.tabulate(statement.out.shape, quotient, ".kept"))
                        statement = replace(statement, body=where(test, kept, constant(0, kept.dtype)))
        definitions.add(statement)
    return program.with_statements(definitions).pruned()


def with_added_masks(program: Program) -> Program:
    """Brings a masked softmax into the form whose scores take 16 bits: exp(s - max(s)), for one stored s.

    A mask of positions is added, once. With an added mask no score is -inf, so the peak needs no guard.
    """
    definitions = Definitions.rewriting(program)
    masked: dict[Expr, Tensor] = {}

    def plain(expr: Expr) -> Expr | None:
        match expr:
            case Apply("where", (seen, Load() as score, Const() as fill)) if fill.value == -math.inf:
                axes = box(score.tensor.shape)
                moved = {
                    at: affine(axis) for axis, place in zip(axes, score.subscripts) for at in place.indices
                }
                is_whole = all(not place.indices or place in map(affine, moved) for place in score.subscripts)
                if is_whole and not loads(seen) and seen.indices <= moved.keys() and is_in_range(score):
                    seen = substitute(seen, moved)
                    total = apply("add", load(score.tensor, axes), where(seen, constant(0, fill.dtype), fill))
                    if total not in masked:
                        masked[total] = definitions.tabulate(score.tensor.shape, total, ".masked")
                    return load(masked[total], score.subscripts)
            case Load():
                match opened(expr, program):
                    case Apply("where", (test, Load() as peak, Const(0))) if _is_peak_of_sums(peak, program):
                        if opened(test, program) is apply("gt", peak, constant(-math.inf, peak.dtype)):
                            return peak
        return None

    for statement in program.statements:
        definitions.serve(statement)
        definitions.add(statement.map(partial(rewrite, rule=plain)))
    return program.with_statements(definitions).pruned()


def _is_peak_of_sums(peak: Load, program: Program) -> bool:
    match getattr(program.producers.get(peak.tensor), "body", None):
        case Reduce("max", _, score):
            return getattr(opened(score, program), "op", "") == "add"
    return False


def with_factors_outside(program: Program) -> Program:
    """sum(c * a * b) -> c * sum(a * b), for a static number `c`, and for the divisor of an `exp`.

    The first saves a layer. The second leaves 1 as a softmax's largest term, which 8 bits can hold.
    """
    static, definitions = Static.of(program), Definitions.rewriting(program)
    for statement in program.statements:
        body, views = statement.body, _factor_views(statement)
        if not views or not is_float(body.dtype) or statement.out in static:
            definitions.add(statement)
            continue
        assert isinstance(body, Reduce)
        factors, outside = [], list[tuple[str, Expr]]()
        for element, paddings in views:
            while found := _peeled(element, program, static, set(body.over).isdisjoint, bool(paddings)):
                element, op, factor = found
                outside.append((op, cast(factor, body.dtype)))
            factors.append(cast(padded(element, paddings), body.dtype))
        if outside:
            definitions.serve(statement)
            sums = Reduce("add", body.over, apply("mul", *factors))
            value: Expr = load(definitions.tabulate(statement.out.shape, sums, ".sums"), statement.axes)
            for op, factor in sorted(outside, key=lambda pair: not static.covers(pair[1])):
                if not isinstance(value, Load) and not static.covers(factor):
                    value = load(definitions.tabulate(statement.out.shape, value, ".scaled"), statement.axes)
                value = apply(op, value, factor)
            statement = replace(statement, body=value)
        definitions.add(statement)
    return program.with_statements(definitions).pruned()


def _peeled(
    element: Load,
    program: Program,
    static: Static,
    is_common: Callable[[frozenset[Index]], bool],
    is_padded: bool,
) -> tuple[Load, str, Expr] | None:
    if element.tensor in static:
        return None
    value = uncast(opened(element, program))
    match value:
        case Apply("where", (test, Const(0), shares)) if opened(test, program) is apply("isnan", shares):
            value = uncast(opened(shares, program))  # PyTorch's guard for a row that sees nothing
        case Apply("mul", (number, Load() as data)) if static.covers(number):
            value = Apply("mul", (data, number), value.dtype)
    match value:
        case Apply("mul" | "truediv" as op, (Load() as data, factor)) if not value.can_fail:
            if static.covers(factor) and not factor.indices and has_one_use(element.tensor, program):
                return data, op, factor
            is_share = op == "truediv" and getattr(opened(data, program), "op", "") == "exp"
            if is_share and loads(factor) and is_common(factor.indices) and not is_padded:
                return data, op, factor
    return None


def with_clamps(program: Program) -> Program:
    """where(x < 0, a * x, x) -> max(x, a * x). They differ at NaN, so only where x will be an integer."""
    changed = {
        statement.out: clamp for statement in program.statements if (clamp := _as_clamp(statement, program))
    }
    if not changed:
        return program

    def clamping(tensors: Container[Tensor]) -> Program:
        clamps = {out: clamp for out, clamp in changed.items() if out in tensors}
        return program.with_statements((dict(program.producers) | clamps).values()).pruned()

    return clamping(Placement(clamping(changed)).chosen)


def _as_clamp(statement: Statement, program: Program) -> Statement | None:
    match statement.body:
        case Apply("where", (condition, chosen, other)) if is_float(statement.out.dtype):
            test = opened(condition, program)
        case _:
            return None
    match test:
        case Apply("gt" | "ge", (x, Const(0))) | Apply("lt" | "le", (Const(0), x)):
            positive, negative = chosen, other
        case Apply("lt" | "le", (x, Const(0))) | Apply("gt" | "ge", (Const(0), x)):
            positive, negative = other, chosen
        case _:
            return None
    match opened(negative, program) if positive is x else None:
        case Const(0):
            return replace(statement, body=apply("max", x, negative))
        case (Apply("mul", (Const(slope), same)) | Apply("mul", (same, Const(slope)))) as scaled if same is x:
            return replace(statement, body=apply("max" if slope <= 1 else "min", x, scaled))
    return None
