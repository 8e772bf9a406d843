"""Loop nests: the generator of their addresses, and the tables that the array's words fill."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from pmlang.backends.genesys.architecture import isa
from pmlang.backends.genesys.rtl.units import Unit, add, choose, drive, fields, matches, named

COUNT_BITS = isa.MAX_COUNT.bit_length()
# The decoder shows each word of a block to every table, after it has cleared them all.
DECODED = wiring.Signature({"clear": Out(1), "valid": Out(1), "word": Out(32)})


class AddressGenerator(Unit):
    """Walks a loop nest, a point for each `advance`, and gives base + the sum of index * stride.

    Loops are outermost first, and `lasts` are their counts less one. It gives one position for each width.
    """

    def __init__(self, loops: int, widths: Sequence[int]) -> None:
        self.loops, self.widths = loops, widths
        ports = {"start": In(1), "advance": In(1), "lasts": In(COUNT_BITS).array(loops)}
        ports |= {"valid": Out(1), "is_last": Out(1), "has_moved": Out(loops)}
        for number, width in enumerate(widths):
            walk = {"base": In(width), "strides": In(width).array(loops), "position": Out(width)}
            ports[f"walk{number}"] = Out(wiring.Signature(walk))
        super().__init__(ports, f"{loops}loops_{len(widths)}walks")
        self.walks = [getattr(self, f"walk{number}") for number in range(len(widths))]

    def build(self, m: Module) -> None:
        indices = [Signal(COUNT_BITS, name=f"index{level}", reset_less=True) for level in range(self.loops)]
        at_end = named(m, "at_end", Cat(index == last for index, last in zip(indices, self.lasts)))
        # A loop changes when all those within it are at their ends.
        changes = [named(m, f"changes{level}", at_end[level + 1 :].all()) for level in range(self.loops)]
        drive(m, self, is_last=at_end.all(), has_moved=Cat(index != 0 for index in indices))
        with m.If(self.start):
            m.d.sync += [self.valid.eq(1), *(index.eq(0) for index in indices)]
        with m.Elif(self.advance):
            m.d.sync += self.valid.eq(~self.is_last)
            for level, index in enumerate(indices):
                with m.If(changes[level]):
                    m.d.sync += index.eq(choose([(at_end[level], 0)], index + 1))

        for number, (walk, width) in enumerate(zip(self.walks, self.widths)):
            # Where each loop's present iteration began, so that no step needs a product.
            origins = [
                Signal(width, name=f"origin{number}_{at}", reset_less=True) for at in range(self.loops)
            ]
            moving = [(~at_end[level], level) for level in reversed(range(self.loops))]
            origin, stride = (
                choose((is_it, row[at]) for is_it, at in moving) for row in (origins, walk.strides)
            )
            following = named(m, f"following{number}", (origin + stride)[:width])
            m.d.comb += walk.position.eq(origins[-1])
            for level, register in enumerate(origins):
                with m.If(self.start):
                    m.d.sync += register.eq(walk.base)
                with m.Elif(self.advance & changes[level]):
                    m.d.sync += register.eq(following)


def is_decoded(decoded: Any, mnemonic: str, *values: int | str | None) -> Value:
    return decoded.valid & matches(decoded.word, mnemonic, *values)


def setting(m: Module, decoded: Any, name: str, width: int, *writes: tuple[Value, Value | int]) -> Signal:
    """A register that is 0 until a word sets it. Each write is a condition and the value of one half."""
    register = Signal(width, name=name, reset_less=True)
    with m.If(decoded.clear):
        m.d.sync += register.eq(0)
    for start, (condition, value) in zip(range(0, width, 16), writes):
        with m.Elif(condition):
            m.d.sync += register[start : start + 16].eq(value)
    return register


def value_of(m: Module, decoded: Any, name: str, mnemonic: str, *values: int | str | None) -> Signal:
    """What the last such word gave."""
    write = is_decoded(decoded, mnemonic, *values), fields(decoded.word, mnemonic)[-1]
    return setting(m, decoded, name, 16, write)


def was_seen(m: Module, decoded: Any, name: str, mnemonic: str, *values: int | str | None) -> Signal:
    return setting(m, decoded, name, 1, (is_decoded(decoded, mnemonic, *values), 1))


def halves_of(
    m: Module, decoded: Any, name: str, width: int, mnemonic: str, *values: int | str | None, when: Any = 1
) -> Signal:
    """What the last such pair of LOW and HIGH words gave."""
    value = fields(decoded.word, mnemonic)[-1]
    writes = ((when & is_decoded(decoded, mnemonic, half, *values), value) for half in ("LOW", "HIGH"))
    return setting(m, decoded, name, width, *writes)


def base_address(m: Module, decoded: Any, buffer: str) -> Signal:
    is_address = ~matches(decoded.word, "SET_BASE_ADDR", None, "BUFFER", "WBUF", isa.FIRST_ROW)
    return halves_of(m, decoded, "base_address", 32, "SET_BASE_ADDR", "BUFFER", buffer, when=is_address)


def loop_table(
    m: Module, decoded: Any, name: str, ids: range, walks: Mapping[tuple[str, str], int]
) -> tuple[list[Signal], list[list[Signal]]]:
    """The last index of each loop, and each walk's strides. `walks` gives the widths by access and buffer."""
    lasts = [value_of(m, decoded, f"{name}_last{loop}", "SA_LOOP_CFG", None, loop) for loop in ids]
    strides = [
        [
            halves_of(
                m, decoded, "_".join((*key, f"stride{loop}")).lower(), width, "SET_LOOP_STRIDE", *key, loop
            )
            for loop in ids
        ]
        for key, width in walks.items()
    ]
    return lasts, strides


def array_loops(
    m: Module, decoded: Any, name: str, ids: range, walks: Mapping[tuple[str, str], int], **inputs: Any
) -> AddressGenerator:
    """An address generator for some of the array's loops, with its table."""
    lasts, strides = loop_table(m, decoded, name, ids, walks)
    generator = add(m, name, AddressGenerator(len(ids), list(walks.values())), lasts=lasts, **inputs)
    for walk, row in zip(generator.walks, strides):
        drive(m, walk, strides=row)
    return generator


def resumes_sums(m: Module, decoded: Any, tiles: AddressGenerator) -> Value:
    """Whether the generator's tile continues the sums of an earlier one."""
    marks = (
        was_seen(m, decoded, f"outer{loop}", "SA_REDUCTION_LOOP", None, loop, "OUTER")
        for loop in isa.TILE_LOOPS
    )
    return named(m, "resumes", (Cat(marks) & tiles.has_moved).any())
