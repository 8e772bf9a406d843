"""Rewriting a program's floating-point statements as integer ones.

The statements that come out depend on the program's structure alone. Everything that depends on
data is a weight, whose value a recipe finds later.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pmlang.ir import Apply, Expr, Label, Layer, Load, Program, Reduce, Role, Statement, Tensor, box
from pmlang.ir.build import apply, cast, constant, load
from pmlang.ir.dtypes import FLOAT32, FLOAT64
from pmlang.ir.traverse import loads
from pmlang.passes.quantize.forms import ZERO, Calibration, Form, Stored, Term, Weights, Widths, chosen_if
from pmlang.passes.quantize.operands import Static, has_one_use, is_aligned, product_of_views, uncast, viewed
from pmlang.passes.quantize.placement import integer_statements
from pmlang.passes.quantize.rounding import FixedSum, Parameters

_INT8 = np.dtype("int8")
_MAX_TERMS = 3


class Rewriting:
    def __init__(self, source: Program, widths: Widths) -> None:
        self.source, self.widths = source, widths
        self.static = Static.of(source)
        self.parameters = Parameters(source)
        self.statements: list[Statement] = []
        self.pending: dict[Tensor, Form] = {}
        self.stored: dict[Tensor, Stored] = {}
        self.symmetric: dict[Tensor, Stored] = {}
        self.integer = integer_statements(source, self.static)
        self.restored: set[Tensor] = set()
        self.converted: list[Stored] = []  # the integer tensors that a real one is turned into or made from

    def run(self) -> Program:
        for statement in self.source.statements:
            if statement.out not in self.integer:
                for tensor in statement.reads:
                    self._restore(tensor)
                self.statements.append(statement)
            elif isinstance(statement.body, Reduce):
                self._reduce(statement, statement.body)
            else:
                self._round_what_cannot_wait(statement)
                form = self._form(statement.body)
                self.pending[statement.out] = replace(form, labels=(*form.labels, statement.label))
        for tensor in self.source.outputs.values():
            self._restore(tensor)
        inputs = {**self.source.inputs, **dict.fromkeys(self.parameters.tensors, Role.WEIGHT)}
        return replace(self.source, inputs=inputs, statements=tuple(self.statements)).pruned()

    def _emit(self, like: Tensor, suffix: str, body: Expr, label: Label) -> Tensor:
        out = self.parameters.names.tensor(f"{like.name}.{suffix}", like.shape, body.dtype)
        self.statements.append(Statement(out, box(like.shape), body, label=label))
        return out

    # Reductions

    def _reduce(self, statement: Statement, reduction: Reduce) -> None:
        out, wide = statement.out, self.widths.accumulator
        if reduction.op != "add":
            value, source = self._integer_view(reduction.body)
            result = self._emit(out, "int", Reduce(reduction.op, reduction.over, value), statement.label)
            self.stored[out] = replace(source, tensor=result)
            return
        operands = product_of_views(reduction.body)
        if operands is None:
            value, source = self._integer_view(reduction.body)
            term = Term(cast(value, wide), (source,), source.zero * statement.points // out.size)
        elif any(map(self.static.covers, operands)):
            data, fixed = sorted(operands, key=self.static.covers)
            axes = tuple(index for index in statement.axes if index in fixed.indices)
            rounded = self.parameters.declare(f"{out.name}.weights", axes + reduction.over, _INT8)
            real = self.parameters.probe(f"{out.name}.real", fixed, axes + reduction.over)
            value, source = self._integer_view(data)
            product = apply("mul", cast(value, wide), cast(rounded, wide))
            term = Term(product, (source,), source.zero, weights=Weights(real, rounded.tensor, axes))
        else:
            term = self._product(*operands)
        sums = self._emit(out, "sums", Reduce("add", reduction.over, term.value), statement.label)
        self.pending[out] = Form((replace(term, value=load(sums, statement.axes), reduction=statement),))

    def _product(self, first: Expr, second: Expr) -> Term:
        (a, one), (b, other) = (self._integer_view(each, symmetric=True) for each in (first, second))
        wide = self.widths.accumulator
        return Term(apply("mul", cast(a, wide), cast(b, wide)), (one, other))

    def _integer_view(self, expr: Expr, symmetric: bool = False) -> tuple[Expr, Stored]:
        view = viewed(expr)
        assert view is not None
        element, paddings = view
        source = self._symmetric(element.tensor) if symmetric else self._store(element.tensor)
        value: Expr = Load(source.tensor, element.subscripts)
        for condition, outcome, fill in reversed(paddings):
            extreme = self.widths.top if fill.value > 0 else self.widths.bottom
            number = constant(extreme if fill.value else source.zero, _INT8)
            value = chosen_if(condition, outcome, value, number)
        return value, source

    # Elementwise work

    def _round_what_cannot_wait(self, statement: Statement) -> None:
        """Store each pending operand that this statement can't simply extend."""
        waiting = [each for each in statement.loads if each.tensor in self.pending]
        waiting.sort(key=lambda each: -max(term.work for term in self.pending[each.tensor].all_terms))
        has_sums = has_bounds = False
        for each in waiting:
            if (form := self.pending.get(each.tensor)) is None:
                continue
            sums = any(term.work for term in form.all_terms)
            is_second = (sums and has_sums) or (form.bounds and has_bounds)
            if is_second or not self._extends(statement, each, form):
                self._store(each.tensor)
            else:
                has_sums, has_bounds = has_sums or sums, has_bounds or bool(form.bounds)

    def _extends(self, statement: Statement, element: Load, form: Form) -> bool:
        """Whether each operation between the load and the statement's result keeps the form a Form."""
        is_private = has_one_use(element.tensor, self.source) and is_aligned(element, statement)
        if not is_private or len(form.all_terms) + len(form.bounds) > _MAX_TERMS:
            return False
        channels = [set(term.weights.axes) for term in form.terms if term.weights]
        expr = outermost = uncast(statement.body)
        while expr is not element:
            inner = [each for each in expr.operands if element in loads(each)]
            others = [each for each in expr.operands if each not in inner]
            op, is_static = getattr(expr, "op", ""), all(map(self.static.covers, others))
            if op in ("max", "min"):
                is_kept = is_static or (expr is outermost and not _clamps(others[0]))
            elif op in ("mul", "truediv"):
                is_kept = is_static and all(each.indices <= axes for each in others for axes in channels)
            else:
                is_kept = op in ("add", "sub", "neg")
            if len(inner) > 1 or not is_kept or (form.bounds and op not in ("max", "min")):
                return False
            expr = uncast(inner[0])
        return True

    def _form(self, expr: Expr) -> Form:
        match expr := uncast(expr):
            case _ if self.static.covers(expr):
                return Form(offset=cast(expr, FLOAT64))
            case Load(tensor) if tensor in self.pending:
                return self.pending.pop(tensor)
            case _ if viewed(expr):
                value, source = self._integer_view(expr)
                return Form((Term(value, (source,), source.zero),))
            case Apply("mul" | "square", operands) if not any(map(self.static.covers, operands)):
                return Form((self._product(operands[0], operands[-1]),))
            case Apply("mul" | "truediv" as op, operands):
                data, factor = sorted(operands, key=self.static.covers)
                return self._form(data).map(lambda each: apply(op, each, cast(factor, FLOAT64)))
            case Apply("where", (condition, chosen, other)):
                first = self._form(chosen).only_if(condition, True)
                return first + self._form(other).only_if(condition, False)
        assert isinstance(expr, Apply)
        return self._combined(expr)

    def _combined(self, expr: Apply) -> Form:
        """The form of a sum, a difference, a negation, a magnitude or a clamp."""
        forms = [self._form(operand) for operand in expr.operands]
        if expr.op in ("max", "min"):
            forms.sort(key=lambda form: (not form.bounds, not form.terms))
            return forms[0].bounded(expr.op, forms[1])
        if expr.op == "add":
            return forms[0] + forms[1]
        negated = forms[-1].map(lambda each: apply("neg", each))
        if expr.op == "abs":
            return forms[0].bounded("max", negated)
        return negated if expr.op == "neg" else forms[0] + negated

    # Between real numbers and integers

    def _store(self, tensor: Tensor) -> Stored:
        if tensor not in self.stored:
            form = self.pending.pop(tensor, None)
            self.stored[tensor] = self._round(tensor, form) if form else self._quantize(tensor)
        return self.stored[tensor]

    def _symmetric(self, tensor: Tensor) -> Stored:
        source = self._store(tensor)
        if source.zero and tensor not in self.symmetric:
            term = Term(load(source.tensor, box(tensor.shape)), (source,), source.zero)
            self.symmetric[tensor] = self._round(
                tensor, Form((term,), labels=(_conversion(tensor, "requantize"),))
            )
        return self.symmetric.get(tensor, source)

    def _saturated(self, value: Expr) -> Expr:
        low, high = constant(self.widths.bottom, value.dtype), constant(self.widths.top, value.dtype)
        return cast(apply("min", apply("max", value, low), high), _INT8)

    def _round(self, tensor: Tensor, form: Form, keep_fraction: bool = False) -> Stored:
        """Emit a form. A range that starts at 0 is moved down, so that saturation does the clamping."""
        widths, ceiling = self.widths, None if keep_fraction else form.ceiling
        zero = 0 if ceiling is None else widths.bottom
        bounds = form.bounds if ceiling is None else ()
        sums = [
            FixedSum(each, tensor.name, len(tensor.shape), widths, self.parameters)
            for each in (form, *(bound for _, bound in bounds))
        ]
        value = sums[0].expr
        for (op, bound), fixed in zip(bounds, sums[1:]):
            is_zero = keep_fraction and not bound.terms and bound.offset is ZERO
            value = apply(op, value, constant(0, value.dtype) if is_zero else fixed.expr)
        if not keep_fraction:
            value = self._saturated(apply("rshift", value, constant(widths.fraction, value.dtype)))
        out = self._emit(tensor, "int", value, self._joined(tensor, form))

        def recipe(known: Calibration) -> None:
            step = known.step(tensor, widths.top - zero, ceiling or np.inf)
            step = max(step, *(each.least_step(known) for each in sums))
            known.scales[out] = step / 2**widths.fraction if keep_fraction else step
            for each in sums:
                each.calibrate(known, step, 0 if keep_fraction else (zero + 0.5) * 2**widths.fraction)

        self.parameters.watched.append(tensor)
        self.parameters.recipes.append(recipe)
        return Stored(out, zero, out)

    def _joined(self, tensor: Tensor, form: Form) -> Label:
        """One label for the statements in a form, whose layer names all that follow the reduction's."""
        named = [None, *(term.reduction.label.layer for term in form.all_terms if term.reduction)]
        layers = list(
            dict.fromkeys(each.layer for each in form.labels if each.layer and each.layer not in named)
        )
        label = form.labels[-1] if form.labels else self.source.producers[tensor].label
        if len(layers) < 2:
            return label
        return replace(label, layer=replace(layers[0], op_name="_".join(each.op_name for each in layers)))

    def _quantize(self, tensor: Tensor) -> Stored:
        self._restore(tensor)
        real = np.promote_types(tensor.dtype, FLOAT32)
        inverse = self.parameters.declare(f"{tensor.name}.inverse_scale", (), real)
        scaled = apply("mul", cast(load(tensor, box(tensor.shape)), real), inverse)
        value = self._saturated(apply("round", scaled))
        out = self._emit(tensor, "int", value, _conversion(tensor, "quantize"))

        def recipe(known: Calibration) -> None:
            known.scales[out] = known.step(tensor, self.widths.top)
            known.define(inverse.tensor, 1 / known.scales[out])

        self.parameters.watched.append(tensor)
        self.parameters.recipes.append(recipe)
        self.converted.append(Stored(out, 0, out))
        return self.converted[-1]

    def _restore(self, tensor: Tensor) -> None:
        """Define a rewritten tensor's real value. If no integer statement reads it, it keeps its fraction."""
        if tensor not in self.integer or tensor in self.restored:
            return
        self.restored.add(tensor)
        readers = self.source.consumers.get(tensor, [])
        if tensor in self.pending and not any(reader.out in self.integer for reader in readers):
            source = self._round(tensor, self.pending.pop(tensor), keep_fraction=True)
        else:
            source = self._store(tensor)
        self.converted.append(source)
        real, axes = np.promote_types(tensor.dtype, FLOAT32), box(tensor.shape)
        scale = self.parameters.declare(f"{tensor.name}.scale", (), real)
        self.parameters.recipes.append(lambda known: known.define(scale.tensor, known.scales[source.owner]))
        value = cast(load(source.tensor, axes), real)
        value = apply("sub", value, constant(source.zero, real)) if source.zero else value
        body = cast(apply("mul", value, scale), tensor.dtype)
        self.statements.append(Statement(tensor, axes, body, label=_conversion(tensor, "dequantize")))


def _clamps(expr: Expr) -> bool:
    return getattr(uncast(expr), "op", "") in ("max", "min", "abs")


def _conversion(tensor: Tensor, kind: str) -> Label:
    return Label(tensor.name, Layer(tensor.name, kind))
