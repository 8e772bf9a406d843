"""Complex numbers as pairs of real ones: two tensors inside a program, and a last axis of 2 at its edges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from pmlang.backends.planning.device import DeviceArray, Feed, HostArray, Runner
from pmlang.errors import UnsupportedError, advice
from pmlang.ir import Apply, Const, Expr, Load, Program, Reduce, Statement, Tensor, affine, box, build
from pmlang.ir.definitions import Definitions
from pmlang.ir.dtypes import BOOL, Array, DType
from pmlang.ir.program import walk
from pmlang.ir.sizes import current_shape
from pmlang.ir.traverse import postorder, with_operands

Pair = tuple[Expr, Expr]
_add, _sub, _mul, _div = (partial(build.apply, op) for op in ("add", "sub", "mul", "truediv"))
_LONGEST_PRODUCT = 8


def has_complex(program: Program) -> bool:
    tensors = program.tensors
    parts = (part for step in walk(program.steps) for part in postorder(*step.expressions))
    return any(tensor.dtype.kind == "c" for tensor in tensors) or any(
        part.dtype.kind == "c" for part in parts
    )


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _interleaved(tensor: Tensor) -> Tensor:
    return (
        Tensor(tensor.name, (*tensor.shape, 2), _real(tensor.dtype)) if tensor.dtype.kind == "c" else tensor
    )


def _as_pairs(values: Array) -> Array:
    if values.dtype.kind != "c":
        return values
    return np.ascontiguousarray(values).view(_real(values.dtype)).reshape(*values.shape, 2)


def with_real_numbers(program: Program) -> Program:
    lowering = _Lowering(program)
    for statement in program.statements:
        lowering.add(statement)
    outputs = {name: lowering.result(tensor) for name, tensor in program.outputs.items()}
    return Program(
        program.name,
        {_interleaved(tensor): role for tensor, role in program.inputs.items()},
        tuple(lowering.definitions),
        outputs,
        {_interleaved(tensor): _as_pairs(values) for tensor, values in program.constants.items()},
    )


class _Lowering:
    def __init__(self, program: Program) -> None:
        self.program, self.definitions = program, Definitions.rewriting(program)
        self.planes: dict[Tensor, list[Tensor]] = {}

    def add(self, statement: Statement) -> None:
        self.definitions.serve(statement)
        done: dict[Expr, tuple[Expr, ...]] = {}
        for expr in postorder(*statement.expressions):
            done[expr] = self._parts(expr, [done[operand] for operand in expr.operands])
        real = statement.map(lambda expr: done[expr][0])
        out, write = statement.out, real.write
        if out.dtype.kind != "c":
            self.definitions.add(real)
            return
        if write and write.combine not in (None, "add"):
            raise self._refusal(f"a scatter by '{write.combine}'")
        writes = [write and replace(write, base=self._base(write.base, side)) for side in (0, 1)]
        self.planes[out] = [
            self.definitions.define(out.shape, real.axes, body, own, note)
            for body, own, note in zip(done[statement.body], writes, (".real", ".imag"))
        ]

    def _base(self, base: Tensor | Const, side: int) -> Tensor | Const:
        if isinstance(base, Const):
            return _constant(base.value, base.dtype)[side]
        axes = box(base.shape)
        return self.definitions.define(
            base.shape, axes, self._load(build.load(base, axes))[side], note=".base"
        )

    def result(self, tensor: Tensor) -> Tensor:
        if tensor not in self.planes:
            return _interleaved(tensor)
        self.definitions.serve(self.program.producers[tensor])
        *axes, side = box((*tensor.shape, 2))
        body = build.where(build.apply("eq", affine(side), affine(0)), *self._load(build.load(tensor, axes)))
        return self.definitions.define((*tensor.shape, 2), (*axes, side), body, note=".pairs")

    def _load(self, load: Load) -> list[Load]:
        if load.tensor in self.planes:
            return [Load(plane, load.subscripts) for plane in self.planes[load.tensor]]
        return [Load(_interleaved(load.tensor), (*load.subscripts, affine(side))) for side in (0, 1)]

    def _refusal(self, what: str) -> UnsupportedError:
        reference = advice('target="reference"', "--target reference")
        message = f"compiled code and MLIR have no {what} for complex numbers; {reference} has"
        return UnsupportedError(message, self.definitions.label.source)

    def _parts(self, expr: Expr, operands: Sequence[tuple[Expr, ...]]) -> tuple[Expr, ...]:
        """An expression's real and imaginary parts, or just itself if it isn't complex."""
        is_complex = expr.dtype.kind == "c"
        if all(len(operand) == 1 for operand in operands) and (not is_complex or isinstance(expr, Load)):
            own = with_operands(expr, [operand for (operand,) in operands])
            return tuple(self._load(own)) if is_complex and isinstance(own, Load) else (own,)
        match expr:
            case Const(value, dtype):
                return _constant(value, dtype)
            case Reduce("add", over):
                return tuple(build.reduce("add", over, part) for part in operands[0])
            case Apply("where"):
                return tuple(build.where(operands[0][0], *parts) for parts in zip(*operands[1:]))
            case Apply("cast", _, dtype) if dtype == BOOL:
                return (build.apply("or_", *(build.cast(part, BOOL) for part in operands[0])),)
            case Apply("cast", _, dtype):
                sides = (*operands[0], build.FALSE)[: 1 + is_complex]
                return tuple(build.cast(side, _real(dtype) if is_complex else dtype) for side in sides)
            case Apply("pow", (_, Const(power))) if power in range(1, _LONGEST_PRODUCT + 1):
                return reduce(_product, [operands[0]] * int(power.real))
            case Apply(op) if op in _OPERATIONS:
                return tuple(_OPERATIONS[op](*operands))
        assert isinstance(expr, Apply | Reduce)
        raise self._refusal(f"'{expr.op}'" + " reduction" * isinstance(expr, Reduce))


def _constant(value: complex, dtype: DType) -> tuple[Const, Const]:
    return build.constant(value.real, _real(dtype)), build.constant(value.imag, _real(dtype))


def _number(value: float, like: Expr) -> Const:
    return build.constant(value, like.dtype)


def _product(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, ...]:
    return _sub(_mul(a[0], b[0]), _mul(a[1], b[1])), _add(_mul(a[0], b[1]), _mul(a[1], b[0]))


def _magnitude(z: Pair) -> Expr:
    """The parts are scaled, so that squaring them neither overflows nor underflows."""
    sizes, endless = [build.apply("abs", part) for part in z], _number(np.inf, z[0])
    size = build.apply("max", *sizes)
    scale = build.where(build.apply("gt", size, _number(0, size)), size, _number(1, size))
    x, y = (_div(part, scale) for part in z)
    is_endless = build.apply("or_", *(build.apply("eq", size, endless) for size in sizes))
    return build.where(is_endless, endless, _mul(scale, build.apply("sqrt", _add(_mul(x, x), _mul(y, y)))))


def _quotient(a: Pair, b: Pair) -> list[Expr]:
    """Smith's method, which first divides by the larger part of `b`."""
    is_wide = build.apply("ge", *(build.apply("abs", part) for part in b))
    large, small = build.where(is_wide, *b), build.where(is_wide, *b[::-1])
    ratio, one = _div(small, large), _number(1, large)
    conjugate = build.where(is_wide, one, ratio), build.apply("neg", build.where(is_wide, ratio, one))
    divisor, zero = _add(large, _mul(small, ratio)), _number(0, large)
    is_zero = build.apply("and_", is_wide, build.apply("eq", large, zero))
    return [
        build.where(is_zero, _div(own, zero), _div(part, divisor))
        for own, part in zip(a, _product(a, conjugate))
    ]


def _exp(z: Pair) -> list[Expr]:
    size = build.apply("exp", z[0])
    is_real = build.apply("eq", z[1], _number(0, size))
    return [
        _mul(size, build.apply("cos", z[1])),
        build.where(is_real, z[1], _mul(size, build.apply("sin", z[1]))),
    ]


_OPERATIONS: dict[str, Callable[..., Iterable[Expr]]] = {
    **{op: partial(map, partial(build.apply, op)) for op in ("add", "sub", "neg")},
    "mul": _product,
    "square": lambda z: _product(z, z),
    "truediv": _quotient,
    "abs": lambda z: (_magnitude(z), _number(0, z[0])),
    "exp": _exp,
    "log": lambda z: (build.apply("log", _magnitude(z)), build.apply("atan2", z[1], z[0])),
    "eq": lambda a, b: [build.apply("and_", *map(partial(build.apply, "eq"), a, b))],
    "ne": lambda a, b: [build.apply("or_", *map(partial(build.apply, "ne"), a, b))],
    "isnan": lambda z: [build.apply("or_", *(build.apply("isnan", part) for part in z))],
}


class PairedRunner:
    """Takes and gives complex arrays, for the runner of `with_real_numbers(program)`."""

    def __init__(self, inner: Runner, program: Program) -> None:
        self._inner, self._outputs = inner, program.outputs
        self.report, self.kernels = inner.report, inner.kernels

    @property
    def footprint(self) -> Mapping[int, int]:
        return self._inner.footprint

    def hold(self, weights: Mapping[str, Array]) -> None:
        self._inner.hold(self._paired(weights))

    def _paired(self, feeds: Mapping[str, Feed]) -> dict[str, Array]:
        return {
            name: _as_pairs(feed.values if isinstance(feed, HostArray) else feed)
            for name, feed in feeds.items()
        }

    def _whole(self, name: str, pairs: Array) -> Array:
        return pairs.view(self._outputs[name].dtype).reshape(current_shape(self._outputs[name].shape))

    def run(
        self, feeds: Mapping[str, Feed], fetch: Sequence[str], keep: Sequence[str]
    ) -> tuple[dict[str, Array], dict[str, DeviceArray]]:
        fetched, kept = self._inner.run(self._paired(feeds), fetch, keep)
        return (
            {name: self._whole(name, pairs) for name, pairs in fetched.items()},
            {name: HostArray(array.device, self._whole(name, array.numpy())) for name, array in kept.items()},
        )

    def profile(self, feeds: Mapping[str, Feed], repeats: int) -> list[float]:
        return self._inner.profile(self._paired(feeds), repeats)
