"""Writing a kernel's results: as vectors where they line up, and atomically where they may collide."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import Capabilities, padded
from pmlang.backends.gpu.emitter import Emitter, Point, is_aligned
from pmlang.backends.gpu.shader import Value
from pmlang.backends.kernel.form import Store
from pmlang.ir import Affine
from pmlang.ir.build import TRUE
from pmlang.ir.dtypes import BOOL, FLOAT16, FLOAT32, DType

_ATOMICS = {"add": "atomicAdd", "min": "atomicMin", "max": "atomicMax"}


class Placed(NamedTuple):
    """A store's value at one point."""

    position: Affine
    value: Value
    condition: Value | None


def evaluate(emitter: Emitter, store: Store, point: Point, active: Value | None) -> Placed:
    guard = None if store.guard is TRUE else emitter.value(store.guard, point)
    position = emitter.position(store.position, point)
    emitter.report_faults(store.position, point, store.guard)
    value = emitter.math.wide(emitter.value(store.value, point, store.guard))
    return Placed(position, value, emitter.math.both(active, guard))


def write_stores(emitter: Emitter, block: Sequence[Point], active: Sequence[Value | None]) -> None:
    """All of the kernel's stores, at each point whose condition holds."""
    for store in emitter.kernel.stores:
        placed = [evaluate(emitter, store, point, each) for point, each in zip(block, active, strict=True)]
        writes = _as_vectors(emitter, store, placed) or [
            (each.condition, _write(emitter, store, each)) for each in placed
        ]
        distinct = writes if store.combine else list(dict.fromkeys(writes))
        for condition, run in itertools.groupby(distinct, key=lambda write: write[0]):
            when(emitter, condition, [text for _, text in run])


def when(emitter: Emitter, condition: Value | None, lines: Sequence[str]) -> None:
    if condition is not None:
        lines = [f"if ({condition}) {{", *(f"  {each}" for each in lines), "}"]
    for line in lines:
        emitter.shader.line(line)


def _encoded(text: object, dtype: DType) -> str:
    return f"u32({text})" if dtype == BOOL else f"f16({text})" if dtype == FLOAT16 else str(text)


def _as_vectors(emitter: Emitter, store: Store, placed: Sequence[Placed]) -> list[tuple[Value | None, str]]:
    """The writes of whole vectors, if that is what all of the points make up."""
    tensor, element = store.target.tensor, emitter.capabilities.element(store.target.dtype)
    if store.combine or element == "vec2u" or not all(is_aligned(each.position) for each in placed):
        return []
    vectors: dict[tuple[Affine, Value | None], dict[int, Value]] = {}
    for position, value, condition in placed:
        vectors.setdefault((position // 4, condition), {})[position.offset % 4] = value
    if any(len(each) < 4 for each in vectors.values()):
        return []
    writes = []
    for (group, condition), values in vectors.items():
        target = emitter.bindings.vector(tensor, _word(emitter, group, padded(tensor.size) // 4))
        components = ", ".join(_encoded(values[at], tensor.dtype) for at in range(4))
        writes.append((condition, f"{target} = vec4<{element}>({components});"))
    return writes


def _word(emitter: Emitter, position: Affine, extent: int) -> Value:
    return emitter.word(emitter.bounded(position, extent))


def _write(emitter: Emitter, store: Store, placed: Placed) -> str:
    tensor, dtype = store.target.tensor, store.target.dtype
    position = _word(emitter, placed.position, padded(tensor.size))
    if store.collides:
        return combine_in_storage(emitter, store, position, placed.value)
    target = emitter.bindings.element(tensor, position)
    text = (
        placed.value.text
        if store.combine is None
        else _combined(emitter, store, _decoded(target, dtype), placed.value)
    )
    return f"{target} = {_encoded(text, dtype)};"


def _decoded(text: str, dtype: DType) -> str:
    return f"({text} != 0u)" if dtype == BOOL else f"f32({text})" if dtype == FLOAT16 else text


def _combined(emitter: Emitter, store: Store, old: str, value: Value) -> str:
    assert store.combine is not None
    dtype = store.target.dtype
    text = emitter.math.spell(store.combine, value.register).format(old, value)
    return (
        f"extractBits({text}, 0u, {8 * dtype.itemsize}u)"
        if dtype.kind in "iu" and dtype.itemsize < 4
        else text
    )


def adds_in_halves(dtype: DType, op: str | None) -> bool:
    """Whether it is a 64-bit sum, which is made of two 32-bit ones and a carry."""
    return dtype.kind in "iu" and dtype.itemsize == 8 and op == "add"


def atomic_word(capabilities: Capabilities, dtype: DType, op: str, in_storage: bool) -> str:
    """The type of the atomics that hold elements which are combined by `op`."""
    if adds_in_halves(dtype, op):
        return "u32"
    if dtype.itemsize == 8:
        capabilities.require(
            f"combining colliding {dtype} values", "shader-int64", "shader-int64-atomic-all-ops"
        )
    if dtype == FLOAT32 and op == "add" and in_storage and "shader-float32-atomic" in capabilities.features:
        return "f32"
    return capabilities.element(dtype).replace("f", "u")


def combine_in_storage(emitter: Emitter, store: Store, position: Value, value: Value) -> str:
    assert store.combine is not None
    tensor, bindings = store.target.tensor, emitter.bindings
    word = atomic_word(emitter.capabilities, tensor.dtype, store.combine, in_storage=True)
    array = bindings.atomics(tensor, word)
    return combine_atomically(emitter, store, array, word, bindings.in_block(tensor, position), value)


def combine_atomically(
    emitter: Emitter, store: Store, array: str, word: str, position: str, value: Value
) -> str:
    dtype, op, place = store.target.dtype, store.combine, f"&{array}[{position}]"
    if adds_in_halves(dtype, op):
        halves = value.text if value.register == "pair" else f"halves_{value.register}({value})"
        return (
            f"{{ let parts = {halves}; let low = atomicAdd(&{array}[2u * {position}], parts.x); "
            "let high = parts.y + u32(low + parts.x < low); "
            f"if (high != 0u) {{ atomicAdd(&{array}[2u * {position} + 1u], high); }} }}"
        )
    if word == value.register and op in _ATOMICS and (dtype.itemsize >= 4 or op != "add"):
        return f"{_ATOMICS[op]}({place}, {value});"
    is_float = dtype.kind == "f"
    result = _combined(
        emitter, store, f"bitcast<{value.register}>(old)" if is_float else _decoded("old", dtype), value
    )
    return (
        f"for (var old = atomicLoad({place});;) {{ "
        f"let next = {f'bitcast<{word}>({result})' if is_float else _encoded(result, dtype)}; "
        "if (next == old) { break; } "
        f"let swap = atomicCompareExchangeWeak({place}, old, next); "
        "if (swap.exchanged) { break; } old = swap.old_value; }"
    )
