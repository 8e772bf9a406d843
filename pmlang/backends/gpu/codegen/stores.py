"""Writing to memory: as vectors where they line up, and atomically where threads may share an element."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pmlang.backends.gpu.capabilities import atomic_word
from pmlang.backends.gpu.codegen.arithmetic import rounded
from pmlang.backends.gpu.codegen.emitter import Emitter, is_aligned
from pmlang.backends.gpu.codegen.shader import Value
from pmlang.backends.loops.nest import Store
from pmlang.ir import Affine, Tensor
from pmlang.ir.dtypes import is_float

_ATOMICS = {"add": "atomicAdd", "min": "atomicMin", "max": "atomicMax"}


class Placed(NamedTuple):
    """A store's value at one point."""

    position: Affine
    value: Value
    condition: Value | None


def write(emitter: Emitter, store: Store, placed: Sequence[Placed]) -> None:
    """One store at several points."""
    tensor = store.targets[0].tensor
    writes = [] if store.fold else _in_groups(emitter, tensor, placed)
    writes = writes or [(one.condition, _write(emitter, tensor, store.fold, one)) for one in placed]
    for condition, run in itertools.groupby(writes, key=lambda pair: pair[0]):
        lines = [text for _, text in run]
        if condition is not None:
            lines = [f"if ({condition}) {{", *(f"  {line}" for line in lines), "}"]
        for line in lines:
            emitter.shader.line(line)


def _in_groups(emitter: Emitter, tensor: Tensor, placed: Sequence[Placed]) -> list[tuple[Value | None, str]]:
    """The writes of whole vectors, or of whole words of narrow values, if all the points make those up."""
    is_packed = emitter.per_word(tensor) > 1
    count = emitter.per_word(tensor) if is_packed else 4
    if not (is_packed or emitter.has_vectors(tensor)):
        return []
    groups: dict[tuple[Affine, Value | None], dict[int, Value]] = {}
    for position, value, condition in placed:
        if not is_aligned(position, count):
            return []
        groups.setdefault((position // count, condition), {})[position.offset % count] = value
    if any(len(values) < count for values in groups.values()):
        return []
    writes, array = [], emitter.arrays.get(tensor)
    for (group, condition), values in groups.items():
        parts = [emitter.encoded(tensor, values[at]) for at in range(count)]
        if is_packed:
            word, bits = parts[0], 32 // count
            for at in range(1, count):
                word = f"insertBits({word}, {parts[at]}, {at * bits}u, {bits}u)"
            writes.append((condition, f"atomicStore({_word_at(emitter, tensor, group)}, {word});"))
        else:
            element = array.element if array else emitter.capabilities.element(tensor.dtype)
            writes.append(
                (condition, f"{emitter.vector(tensor, group)[0]} = vec4<{element}>({', '.join(parts)});")
            )
    return writes


def _word_at(emitter: Emitter, tensor: Tensor, position: Affine) -> str:
    return f"&{emitter.bindings.atomics(tensor, 'u32')}[{emitter.subscript(tensor, position)}]"


def _write(emitter: Emitter, tensor: Tensor, fold: str | None, placed: Placed) -> str:
    (position, value, _), dtype, array = placed, tensor.dtype, emitter.arrays.get(tensor)
    collides = any(store.collides and store.target.tensor is tensor for store in emitter.kernel.stores)

    def updated(old: str) -> str:
        if not fold:
            return value.text
        text = emitter.math.spell(fold, value.register).format(old, value)
        return text if array and is_float(dtype) else rounded(text, dtype)

    if (count := emitter.per_word(tensor)) > 1:
        place, shift = _word_at(emitter, tensor, position // count), emitter.shift(tensor, position)

        def bits(word: str) -> str:
            return emitter.encoded(tensor, updated(emitter.decoded(tensor, word, shift)))

        field = f"{shift}, {32 // count}u"
        if fold and collides:
            return _swapping(place, f"insertBits(old, {bits('old')}, {field})")
        # Other threads write the rest of the word meanwhile, and may write the same value here.
        return (
            f"{{ let bits = {bits(f'atomicLoad({place})')}; "
            f"atomicAnd({place}, insertBits(~0u, bits, {field})); "
            f"atomicOr({place}, insertBits(0u, bits, {field})); }}"
        )
    if array and array.atomic:
        name, word = array.name, array.atomic
    elif fold and collides:
        word = atomic_word(emitter.capabilities, dtype, fold, in_storage=True)
        name = emitter.bindings.atomics(tensor, word)
    else:
        target = emitter.element(tensor, position)[0]
        return f"{target} = {emitter.encoded(tensor, updated(emitter.decoded(tensor, target)))};"
    at = emitter.subscript(tensor, position)
    if word == "u32" and dtype.itemsize == 8:
        return _in_halves(value, f"&{name}[2u * {at}]", f"&{name}[2u * {at} + 1u]", bool(fold))
    place = f"&{name}[{at}]"
    if not fold:
        return f"atomicStore({place}, bitcast<{word}>({value}));"
    if word == value.register and fold in _ATOMICS and (dtype.itemsize >= 4 or fold != "add"):
        return f"{_ATOMICS[fold]}({place}, {value});"
    return _swapping(place, f"bitcast<{word}>({updated(f'bitcast<{value.register}>(old)')})")


def _in_halves(value: Value, low: str, high: str, adds: bool) -> str:
    """A 64-bit integer, stored or added as two words."""
    halves = value.text if value.register == "pair" else f"halves_{value.register}({value})"
    if not adds:
        return f"atomicStore({low}, {halves}.x); atomicStore({high}, {halves}.y);"
    return (
        f"{{ let parts = {halves}; let low = atomicAdd({low}, parts.x); "
        f"let high = parts.y + u32(low + parts.x < low); if (high != 0u) {{ atomicAdd({high}, high); }} }}"
    )


def _swapping(place: str, following: str) -> str:
    """Replace the word `old` by an expression of it, until no other thread has come between."""
    return (
        f"for (var old = atomicLoad({place});;) {{ let next = {following}; if (next == old) {{ break; }} "
        f"let swap = atomicCompareExchangeWeak({place}, old, next); "
        "if (swap.exchanged) { break; } old = swap.old_value; }"
    )
