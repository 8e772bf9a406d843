"""Writing to memory: as vectors where they line up, and atomically where they may collide."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import adds_in_halves, atomic_word, padded
from pmlang.backends.gpu.codegen.emitter import Emitter, is_aligned
from pmlang.backends.gpu.codegen.shader import Value
from pmlang.backends.loops.nest import Store
from pmlang.ir import Affine, Tensor
from pmlang.ir.dtypes import BOOL, FLOAT16, FLOAT32, DType, is_float

_ATOMICS = {"add": "atomicAdd", "min": "atomicMin", "max": "atomicMax"}


class Placed(NamedTuple):
    """A store's value at one point."""

    position: Affine
    value: Value
    condition: Value | None


def write(emitter: Emitter, store: Store, placed: Sequence[Placed]) -> None:
    """One store at several points."""
    tensor = store.targets[0].tensor
    writes = [] if store.fold else _as_vectors(emitter, tensor, placed)
    writes = writes or [(own.condition, _write(emitter, tensor, store.fold, own)) for own in placed]
    for condition, run in itertools.groupby(writes, key=lambda pair: pair[0]):
        lines = [text for _, text in run]
        for line in (
            lines if condition is None else [f"if ({condition}) {{", *(f"  {own}" for own in lines), "}"]
        ):
            emitter.shader.line(line)


def _encoded(text: object, dtype: DType) -> str:
    return f"u32({text})" if dtype == BOOL else f"f16({text})" if dtype == FLOAT16 else str(text)


def _decoded(text: str, dtype: DType) -> str:
    return f"({text} != 0u)" if dtype == BOOL else f"f32({text})" if dtype == FLOAT16 else text


def _held_as(emitter: Emitter, tensor: Tensor) -> DType:
    return FLOAT32 if tensor.dtype == FLOAT16 and tensor in emitter.arrays else tensor.dtype


def _as_vectors(emitter: Emitter, tensor: Tensor, placed: Sequence[Placed]) -> list[tuple[Value | None, str]]:
    """The writes of whole vectors, if that is what all of the points make up."""
    if not emitter.has_vectors(tensor) or not all(is_aligned(own.position) for own in placed):
        return []
    vectors: dict[tuple[Affine, Value | None], dict[int, Value]] = {}
    for position, value, condition in placed:
        vectors.setdefault((position // 4, condition), {})[position.offset % 4] = value
    if any(len(values) < 4 for values in vectors.values()):
        return []
    writes, dtype = [], _held_as(emitter, tensor)
    for (group, condition), values in vectors.items():
        components = ", ".join(_encoded(values[at], dtype) for at in range(4))
        vector = f"vec4<{emitter.capabilities.element(dtype)}>({components})"
        writes.append((condition, f"{emitter.vector(tensor, group)[0]} = {vector};"))
    return writes


def _write(emitter: Emitter, tensor: Tensor, fold: str | None, placed: Placed) -> str:
    (position, value, _), dtype, array = placed, _held_as(emitter, tensor), emitter.arrays.get(tensor)
    if array and array.atomic:
        at = emitter.word(emitter.bounded(position, tensor.size)).text
        if fold:
            return _atomically(emitter, fold, dtype, array.name, array.atomic, at, value)
        if array.atomic == "u32" and dtype.itemsize == 8:
            halves = value.text if value.register == "pair" else f"halves_{value.register}({value})"
            return " ".join(f"atomicStore(&{array.name}[2u * {at} + {n}u], {halves}[{n}]);" for n in range(2))
        return f"atomicStore(&{array.name}[{at}], bitcast<{array.atomic}>({value}));"
    if fold and any(store.collides and store.target.tensor is tensor for store in emitter.kernel.stores):
        word = atomic_word(emitter.capabilities, dtype, fold, in_storage=True)
        at = emitter.word(emitter.bounded(position, padded(tensor.size))).text
        return _atomically(emitter, fold, dtype, emitter.bindings.atomics(tensor, word), word, at, value)
    target = emitter.element(tensor, position)[0]
    text = _combined(emitter, fold, dtype, _decoded(target, dtype), value) if fold else value.text
    return f"{target} = {_encoded(text, dtype)};"


def _combined(emitter: Emitter, op: str, dtype: DType, old: str, value: Value) -> str:
    text = emitter.math.spell(op, value.register).format(old, value)
    is_short = dtype.kind in "iu" and dtype.itemsize < 4
    return f"extractBits({text}, 0u, {8 * dtype.itemsize}u)" if is_short else text


def _atomically(
    emitter: Emitter, op: str, dtype: DType, array: str, word: str, position: str, value: Value
) -> str:
    place = f"&{array}[{position}]"
    if adds_in_halves(dtype, op):
        halves = value.text if value.register == "pair" else f"halves_{value.register}({value})"
        return (
            f"{{ let parts = {halves}; let low = atomicAdd(&{array}[2u * {position}], parts.x); "
            "let high = parts.y + u32(low + parts.x < low); "
            f"if (high != 0u) {{ atomicAdd(&{array}[2u * {position} + 1u], high); }} }}"
        )
    if word == value.register and op in _ATOMICS and (dtype.itemsize >= 4 or op != "add"):
        return f"{_ATOMICS[op]}({place}, {value});"
    result = _combined(
        emitter,
        op,
        dtype,
        f"bitcast<{value.register}>(old)" if is_float(dtype) else _decoded("old", dtype),
        value,
    )
    return (
        f"for (var old = atomicLoad({place});;) {{ "
        f"let next = {f'bitcast<{word}>({result})' if is_float(dtype) else _encoded(result, dtype)}; "
        "if (next == old) { break; } "
        f"let swap = atomicCompareExchangeWeak({place}, old, next); "
        "if (swap.exchanged) { break; } old = swap.old_value; }"
    )
