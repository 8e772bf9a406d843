"""Which floating-point statements become integer ones, and how wide their results must be."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Collection
from functools import cached_property

from pmlang.ir import (
    Apply,
    Const,
    Expr,
    Load,
    Program,
    Quotient,
    Reduce,
    Remainder,
    Role,
    Statement,
    Tensor,
    affine,
)
from pmlang.ir.dtypes import is_float
from pmlang.ir.guards import is_in_range
from pmlang.ir.inline import is_elementwise
from pmlang.ir.padding import summed_factors, uncast, viewed
from pmlang.ir.primitives import COMPARISONS, identity
from pmlang.ir.traverse import postorder
from pmlang.passes.quantize.loops import Entry, Return, crosses, is_stacking
from pmlang.passes.quantize.operands import Static, has_one_use, is_aligned, is_view, opened, row_write

# The terms of a sum that can't overflow 32 bits: 8-bit values, or their products with 7-bit magnitudes.
_MAX_SUMMANDS, _MAX_PRODUCTS = 1 << 23, 1 << 16
# A constant this large is taken for a mask. One this large only in a part that is added to an exponent.
_HUGE, _LARGE = 1e8, 1e3
BOUNDED = ("tanh", "sigmoid", "erf", "sin", "cos")  # whose results lie in [-1, 1]
STEPS = ("round", "floor", "ceil")
_FUNCTIONS = (*BOUNDED, "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "rsqrt")


def function_of(expr: Expr, static: Static) -> str | None:
    """The operation at the top of an expression, unless it is linear up to clamps."""
    match expr := uncast(expr):
        case _ if static.covers(expr):
            return None
        case Apply("add" | "sub" | "neg" | "max" | "min" | "abs"):
            return None
        case Apply("cast", (operand,)) if not is_float(operand.dtype):
            return None
        case Apply("mul", operands) if any(map(static.covers, operands)):
            return None
        case Apply("truediv", (_, setting)) | Apply("where", (setting, _, _)) if static.covers(setting):
            return None
        case Apply(op):
            return op
    return None


def is_contraction(statement: Statement, static: Static) -> bool:
    """Whether it sums products in which an operand is static or is used more than once."""
    body = statement.body
    if (factors := summed_factors(body)) is None or not isinstance(body, Reduce):
        return False
    first, second = (factor.indices for factor in factors)
    is_summed = not first.isdisjoint(body.over) and not second.isdisjoint(body.over)
    return any(map(static.covers, factors)) or (first != second and is_summed)


class Placement:
    """`on_host` statements stay in floating point. 16-bit lanes have no functions."""

    def __init__(
        self, program: Program, has_functions: bool = True, on_host: Collection[Tensor] = ()
    ) -> None:
        self.program, self.static, self.has_functions = program, Static.of(program), has_functions
        self.varying = [statement for statement in program.statements if statement.out not in self.static]
        self.outputs = set(program.outputs.values())
        self.contractions = {
            statement.out for statement in self.varying if is_contraction(statement, self.static)
        }
        # Whether the model brings its own scales. What follows from its integers alone is then `unscaled`.
        self.is_quantized = any(tensor.dtype.kind == "i" for tensor in self.contractions)
        self.unscaled: set[Tensor] = set()
        self.exponents = self._exponents() if has_functions else set()
        on_host = {*on_host, *self._state_updates(), *from_positions(program, self.static)}
        self.chosen = self._chosen(on_host)
        while halved := self._half_carried():
            self.chosen = self._chosen(on_host := on_host | halved)
        self.by_array: set[Tensor] = set()  # the operands of contractions
        self.signed: set[Tensor] = set()  # those of them whose zero must be 0
        self.shared: set[Tensor] = set()  # the contractions whose weights others use too
        self.precise = self.exponents | self.unscaled  # what elementwise readers need at the lanes' width
        self._find_widths()

    def keeping_wide(self, tensors: Collection[Tensor]) -> Placement:
        other = copy.copy(self)
        other.precise = self.precise.union(tensors)
        return other

    @cached_property
    def channels(self) -> dict[Tensor, tuple[int, ...]]:
        """For each activation that the array multiplies only by weights, the axes along which those vary."""
        found = {}
        for tensor in (self.by_array & self.chosen) - self.signed:
            axes = {axis for axis, size in enumerate(tensor.shape) if size > 1}
            for reader in self.program.consumers[tensor]:
                if reader.out in self.contractions and (weights := _static_operand(reader, self.static)):
                    (data,) = (element for element in reader.loads if element.tensor is tensor)
                    shared, place = [affine(index) for index in weights.indices], data.subscripts
                    axes = {at for at in axes if place[at] in shared and place[at].high < tensor.shape[at]}
            if axes:
                found[tensor] = tuple(sorted(axes))
        return found

    def classifier_of(self, tensor: Tensor) -> Statement | None:
        """The linear layer that gives an output, with its features last. The largest is then its choice."""
        producers = self.program.producers
        while tensor in producers and tensor not in self.contractions:
            sources = self.static.varying(statement := producers[tensor])
            is_linear = is_elementwise(statement) and not function_of(statement.body, self.static)
            if not is_linear or len(sources) != 1 or sources[0].shape[-1:] != tensor.shape[-1:]:
                return None
            tensor = sources[0]
        weights = tensor in producers and _static_operand(producers[tensor], self.static)
        has_features_last = weights and not weights.indices.isdisjoint(producers[tensor].axes[-1:])
        return producers[tensor] if has_features_last else None

    def _exponents(self) -> set[Tensor]:
        """The tensors that only make up an argument of `exp`, where large negatives are all alike."""
        found: set[Tensor] = set()

        def passes_on(reader: Statement) -> bool:
            match uncast(reader.body):
                case Apply("exp") if not reader.write:
                    return True
                case Apply("mul" | "truediv" as op, operands):
                    numbers = [
                        abs(number.value) for number in operands[op != "mul" :] if isinstance(number, Const)
                    ]
                    return reader.out in found and bool(numbers) and 1 / 64 <= numbers[0] <= 64
                case Apply("add" | "sub" | "neg" | "max" | "min" | "where") | Reduce("max" | "min") | Load():
                    return reader.out in found and not reader.write
            return False

        for tensor in (*(statement.out for statement in reversed(self.varying)), *self.program.inputs):
            readers = [
                reader
                for reader in self.program.consumers.get(tensor, ())
                if not (reader.out.dtype.kind == "b" and _largest_constant(reader.body) >= _HUGE)
            ]
            is_inner = is_float(tensor.dtype) and tensor not in self.outputs
            if is_inner and readers and all(map(passes_on, readers)):
                found.add(tensor)
        return found

    def below_peak(self, element: Expr) -> bool:
        """Whether it is x - max(x), as in a softmax, and so never above 0."""
        match opened(uncast(element), self.program):
            case Apply("sub", (Load() as value, Load() as peak)) if peak.tensor in self.program.producers:
                match largest := self.program.producers[peak.tensor]:
                    case Statement(body=Reduce("max", over, Load(value.tensor, subscripts))):
                        kept = dict(zip(map(affine, largest.axes), peak.subscripts))
                        folded = [at for at in subscripts if at in map(affine, over)]
                        return len(set(folded)) == len(folded) and all(
                            kept.get(at, at) is place or (at in folded and at.high + 1 == size)
                            for at, place, size in zip(subscripts, value.subscripts, value.tensor.shape)
                        )
        return False

    def _state_updates(self) -> set[Tensor]:
        """The elementwise steps from a state's old value to its new one. Rounding there would pile up."""
        program = self.program
        states = {tensor for tensor, role in program.inputs.items() if role is Role.STATE}
        leading = {program.outputs[state.name] for state in states if state.name in program.outputs}
        for statement in reversed(self.varying):
            if statement.out in leading and is_elementwise(statement):
                leading.update(statement.reads)
        for statement in self.varying:
            follows_a_state = not states.isdisjoint(statement.reads)
            if statement.out in leading and is_elementwise(statement) and follows_a_state:
                states.add(statement.out)
        return states

    def _half_carried(self) -> set[Tensor]:
        """A carried array is an integer one only if the body both reads it and makes it as one."""
        ends = [
            {statement.out, statement.write.current}
            for statement in self.varying
            if isinstance(statement.write, Return)
        ]
        return {tensor for pair in ends if len(pair & self.chosen) == 1 for tensor in pair}

    def _chosen(self, on_host: set[Tensor]) -> set[Tensor]:
        static = self.static
        chosen: set[Tensor] = set()
        cheap: dict[Tensor, bool] = {}  # those that finish a contraction, and whether it has weights
        for statement in self.varying:
            out = statement.out
            if out in on_host or not self._has_rule(statement):
                continue
            if out in self.contractions:
                cheap[out] = not static.isdisjoint(statement.reads)
            elif self._finishes(statement, cheap, chosen):
                cheap[out] = any(map(cheap.get, statement.reads))
            elif not self._is_worth_rounding(statement, chosen):
                continue
            chosen.add(out)
        wanted = {tensor for tensor in self.outputs if tensor.dtype.kind != "b"}
        for statement in reversed(self.varying):
            out = statement.out
            if out not in wanted and out not in cheap and (out.dtype.kind not in "iu" or out not in chosen):
                chosen.discard(out)  # it would serve only the host, so rounding it would save nothing
            is_logic = out.dtype.kind == "b" and all(tensor.dtype.kind == "b" for tensor in statement.reads)
            if out in chosen or (out in wanted and (is_view(statement) or is_logic)):
                wanted.update(statement.reads)
        self.unscaled &= chosen
        return chosen

    def _is_worth_rounding(self, statement: Statement, chosen: set[Tensor]) -> bool:
        body, sources = statement.body, self.static.varying(statement)
        function = function_of(body.body if isinstance(body, Reduce) else body, self.static)
        if crosses(statement):
            return not self.is_quantized and (
                isinstance(statement.write, Entry) or not chosen.isdisjoint(sources)
            )
        if self.is_quantized and all(
            tensor.dtype.kind in "iu" or tensor in self.unscaled for tensor in sources
        ):
            # No samples are needed where the ranges follow from the integers'.
            is_bounded = (
                function in (None, "mul", "square", "round", "cast", *BOUNDED) and not statement.write
            )
            self.unscaled.update([statement.out] if is_bounded else [])
            return is_bounded
        if self.is_quantized or function == "cast":
            return False
        if any(tensor.dtype.kind in "iu" for tensor in sources):
            return statement.write is not None  # its position
        if not chosen.isdisjoint(sources) or isinstance(body, Reduce):
            return True
        # The host has all its operands, and is left what is light or must be exact.
        if function in STEPS:
            return False
        if function in COMPARISONS:
            return any(getattr(operand, "value", 1) == 0 for operand in body.operands)
        if statement.out in self.exponents and _largest_constant(body) >= _LARGE:
            return False
        reals = [tensor for tensor in sources if is_float(tensor.dtype)]
        is_light = function in (None, "where", "isnan")
        return any(tensor in self.program.inputs for tensor in reals) or not is_light

    def _finishes(self, statement: Statement, cheap: dict[Tensor, bool], chosen: set[Tensor]) -> bool:
        """Whether it adds a bias, a scale, a clamp or a residual to a contraction, and not a mask."""
        program = self.program

        def is_mild(operand: Load) -> bool:
            if operand.tensor in self.static:
                return len(operand.indices) <= (1 if any(map(cheap.get, statement.reads)) else 0)
            readers = program.consumers[operand.tensor]
            is_rounded = operand.tensor in chosen or any(
                reader.out in self.contractions for reader in readers
            )
            return is_rounded and is_aligned(operand, statement)

        follows = any(tensor in cheap and has_one_use(tensor, program) for tensor in statement.reads)
        is_linear = is_elementwise(statement) and not function_of(statement.body, self.static)
        return follows and is_linear and all(map(is_mild, statement.loads))

    def _has_rule(self, statement: Statement) -> bool:
        body, out, static = statement.body, statement.out, self.static
        if not statement.points or body.can_fail:
            return False
        if crosses(statement):
            is_plain = not is_stacking(statement) or _is_padded_with(body, 0)
            return is_float(out.dtype) and out.size > 0 and is_plain
        if statement.write:
            is_cache = is_float(out.dtype) and row_write(statement, self.program) is not None
            return is_cache and _is_padded_with(body, 0)
        is_exponent = out in self.exponents or (
            out.dtype.kind == "b" and self.exponents.issuperset(statement.reads)
        )
        if _largest_constant(body.body if isinstance(body, Reduce) else body) >= _HUGE and not is_exponent:
            return isinstance(body, Reduce) and _is_padded_with(body.body, identity(body.op, body.dtype))
        if not isinstance(body, Reduce):
            is_real = is_float(out.dtype) or any(is_float(tensor.dtype) for tensor in statement.reads)
            readers = self.program.consumers.get(out, ())
            is_carried = any(isinstance(reader.write, Return) for reader in readers)
            return is_real and (is_carried or not is_view(statement)) and self._has_function(uncast(body))
        terms = statement.points // out.size
        if not is_float(out.dtype) or body.op not in ("add", "max", "min"):
            return False
        if out in self.contractions:
            factors = summed_factors(body) or ()
            return terms <= _MAX_PRODUCTS and all(_is_padded_with(factor, 0) for factor in factors)
        is_simple = function_of(body.body, static) in (None, "mul", "square")
        return terms <= _MAX_SUMMANDS and is_simple and self._has_function(uncast(body.body))

    def _has_function(self, expr: Expr) -> bool:
        static, function = self.static, function_of(expr, self.static)
        if function is None:
            return _is_linear(expr, static)
        operands = expr.operands[function == "where" :]
        if not all(is_float(operand.dtype) and _is_linear(operand, static, False) for operand in operands):
            return False
        if function in ("mul", "square"):
            return True
        if not self.has_functions:
            return False
        match expr:
            case Apply("truediv", (_, divisor)):
                return isinstance(uncast(divisor), Load) and is_in_range(uncast(divisor))  # type: ignore[arg-type]
            case Apply("pow", (base, exponent)):
                return isinstance(exponent, Const) or (isinstance(base, Const) and base.value > 0)
            case Apply("where", (condition, _, _)):
                return viewed(condition) is not None
            case Apply("eq" | "ne", sides):
                return any(isinstance(side, Const) for side in sides)
            case Apply("cast", _, dtype):
                return dtype.kind in "iu" and dtype.itemsize <= 2 and self._is_whole(expr.operands[0])
        return function in (*_FUNCTIONS, *COMPARISONS, *STEPS, "isnan")

    def _is_whole(self, expr: Expr) -> bool:
        match opened(uncast(expr), self.program):
            case Apply("add" | "sub", (steps, zero)) if self.static.covers(zero):
                return self._is_whole(steps)
            case Apply("cast", (steps,)):
                return self._is_whole(steps)
            case value:
                return getattr(value, "op", "") == "round"

    def _find_widths(self) -> None:
        static = self.static
        chosen = [statement for statement in self.varying if statement.out in self.chosen]
        products = {
            statement.out: _static_operand(statement, static)
            for statement in chosen
            if statement.out in self.contractions
        }
        uses = Counter(products.values())
        self.shared = {out for out, weights in products.items() if weights and uses[weights] > 1}
        for statement in chosen:
            if statement.out in self.contractions:
                operands = static.varying(statement)
                self.by_array.update(operands)
                has_own_weights = len(operands) < len(statement.reads) and statement.out not in self.shared
                if not has_own_weights or _has_holes(statement.body):
                    self.signed.update(operands)
        for statement in chosen:  # rounding would pile up from trip to trip
            results = {reader.out for reader in self.program.consumers.get(statement.out, ())}
            if isinstance(statement.write, Entry) and not results <= self.contractions:
                self.precise.add(statement.out)
        for statement in reversed(chosen):
            body, write = statement.body, statement.write
            carried = write.current if isinstance(write, Return) else statement.out
            if crosses(statement) and (carried in self.precise or not isinstance(write, Entry | Return)):
                self.precise.update(static.varying(statement))
            if statement.out in self.contractions or statement.write:
                continue
            operands, term = static.varying(statement), body.body if isinstance(body, Reduce) else body
            if function_of(term, static):
                self.precise.update(operands)
            elif statement.out in self.precise:
                # A softmax's total is best taken of the very terms that the array is given.
                is_total = isinstance(body, Reduce) and body.op == "add"
                self.precise.update(tensor for tensor in operands if not (is_total and tensor in self.signed))


def from_positions(program: Program, static: Static) -> set[Tensor]:
    """What follows, element by element, from inputs that are positions, counts or masks."""
    found = {tensor for tensor in program.inputs if tensor.dtype.kind == "b" or tensor.dtype.name == "int64"}
    found |= {tensor for tensor in program.inputs if tensor.dtype.kind == "i" and tensor.size == 1}
    for statement in program.statements:
        is_lookup = statement.body.can_fail and is_float(statement.out.dtype)
        sources = static.varying(statement)
        if sources and found.issuperset(sources) and is_elementwise(statement) and not is_lookup:
            found.add(statement.out)
    return found


def _static_operand(contraction: Statement, static: Static) -> Expr | None:
    return next(filter(static.covers, summed_factors(contraction.body) or ()), None)


def _largest_constant(expr: Expr) -> float:
    numbers = [part.value for part in postorder(expr) if isinstance(part, Const) and is_float(part.dtype)]
    return max((math.inf if math.isnan(number) else abs(number) for number in numbers), default=0)


def _has_holes(expr: Expr) -> bool:
    """Whether padding lies between an operand's elements, as in a strided transposed convolution."""
    conditions = [part.operands[0] for part in postorder(expr) if getattr(part, "op", "") == "where"]
    return any(isinstance(part, Quotient | Remainder) for part in postorder(*conditions))


def _is_padded_with(expr: Expr, *allowed: complex) -> bool:
    view = viewed(expr)
    return view is not None and all(padding.fill.value in allowed for padding in view.paddings)


def _is_linear(expr: Expr, static: Static, may_clamp: bool = True) -> bool:
    match expr := uncast(expr):
        case Const(value):
            return is_float(expr.dtype) and not math.isnan(value)
        case _ if static.covers(expr) or _is_padded_with(expr, 0):
            return is_float(expr.dtype)
        case Apply("cast", (Load() as whole,), dtype):
            return is_float(dtype) and whole.dtype.kind in "biu" and whole.dtype.itemsize <= 4
        case _ if function_of(expr, static):
            return False
        case Apply("max" | "min", operands) if may_clamp:
            first, second = sorted(operands, key=static.covers)
            return _is_linear(first, static) and (static.covers(second) or _is_linear(second, static, False))
        case Apply("abs", (operand,)) if may_clamp:
            return _is_padded_with(operand, 0)
        case Apply("add" | "sub" | "neg" | "mul" | "truediv", parts) | Apply("where", (_, *parts)):
            return all(_is_linear(part, static, False) for part in parts)
    return False
