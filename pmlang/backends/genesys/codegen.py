"""The words of each block."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.codelet import (
    ArrayPart,
    Buffer,
    Codelet,
    Instruction,
    Operand,
    Packed,
    Region,
    Rows,
)
from pmlang.backends.genesys.conventions import NARROWING_CASTS, SETTLING_CYCLES, request_unit
from pmlang.backends.genesys.footprint import bytes_of, bytes_of_sums
from pmlang.backends.genesys.isa import encode, halves
from pmlang.backends.genesys.memory_plan import MemoryPlan, Piece
from pmlang.errors import ConfigError
from pmlang.ir import Index

_LINK_WORDS = 4  # those that end a block and name the next
_NOP = encode("NOP", *[0] * 6)
_ONE_INSTRUCTION = encode("SET_INST", 1, 0, 1)


class Stream(NamedTuple):
    """A transfer: its first address, its bytes from tile to tile, its loops in a tile and its request."""

    base: int
    between: Mapping[Index, int]
    within: Sequence[tuple[int, int]]
    request_bytes: int


def assemble(codelets: Sequence[Codelet], plan: MemoryPlan) -> tuple[list[list[int]], int]:
    """The words of each layer, with each block linked to the next, and the address of the first."""
    bodies = [
        (number, _Block(codelet, region, plan).words())
        for number, codelet in enumerate(codelets)
        for region in codelet.regions()
    ]
    lengths = [len(body) + _LINK_WORDS for _, body in bodies]
    start = address = plan.allocate("instructions", "instructions", 4 * sum(lengths))
    layers: list[list[int]] = [[] for _ in codelets]
    for (number, body), length, following in zip(bodies, lengths, [*lengths[1:], 0]):
        if length > (depth := plan.config.depths["INSTR_MEM"]):
            message = f"a block of the layer '{codelets[number].name}' has {length} words"
            raise ConfigError(f"{message}, and INSTR_DEPTH is {depth}", codelets[number].label.source)
        address += 4 * length
        layers[number] += [
            *body,
            *_base_address("IMEM", "IBUF", address if following else 0),
            encode("LD_ST", "LD", "IMEM", "IBUF", 0, following),
            encode("BLOCK_END", int(not following)),
        ]
    return layers, start


def _base_address(memory: str, buffer: str, address: int) -> list[int]:
    return [
        encode("SET_BASE_ADDR", half, memory, buffer, 0, part) for half, part in enumerate(halves(address))
    ]


def _stride(access: str, buffer: str, loop: int, stride: int) -> list[int]:
    return [
        encode("SET_LOOP_STRIDE", half, access, buffer, loop, part)
        for half, part in enumerate(halves(stride))
    ]


def _merged(loops: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Loops as (count, *strides), less those of one point, with each that continues the next joined to it."""
    result: list[tuple[int, ...]] = []
    for count, *strides in loops:
        if count == 1:
            continue
        continues = result and list(result[-1][1:]) == [count * stride for stride in strides]
        if continues and result[-1][0] * count <= isa.MAX_COUNT:
            count *= result.pop()[0]
        result.append((count, *strides))
    return result


class _Block:
    def __init__(self, codelet: Codelet, region: Region, plan: MemoryPlan) -> None:
        self.codelet, self.region, self.plan, self.config = codelet, region, plan, plan.config
        self.tile = {loop: cut.length for loop, cut in region.items()}
        self.outer = [loop for loop, cut in region.items() if cut.trips > 1] or [codelet.lane]
        self.first_rows: dict[Buffer, int] = {}
        used = {"VMEM1": 0, "VMEM2": 0}
        for buffer in codelet.buffers:
            self.first_rows[buffer] = used[buffer.memory]
            used[buffer.memory] += buffer.rows(self.tile)

    def words(self) -> list[int]:
        array = self.codelet.array
        first = self._group("SYSTOLIC_ARRAY", list(self._array(array))) if array else []
        return first + self._group("SIMD", list(self._simd()))

    def _sync(self, unit: str, edge: str, what: str, count: int = 0) -> int:
        return encode("SYNC_INST", unit, edge, what, 0, (self.codelet.instance_id - 1) % 64, count)

    def _group(self, unit: str, body: list[int]) -> list[int]:
        return [self._sync(unit, "START", "EXEC", len(body) + 1), *body, self._sync(unit, "END", "EXEC")]

    # Addresses

    def _stream(self, operand: Operand) -> Stream:
        layout, lanes = operand.layout, self.config.lanes
        strides, row = layout.strides, lanes * layout.bits // 8
        array = self.codelet.array
        lane = array.input_lane if array and operand is array.data else self.codelet.lane
        steps = {
            loop: sum(each.coefficient(loop) * by for each, by in zip(operand.place, strides))
            for loop in self.region
        }
        steps = {loop: layout.whole_bytes(step) for loop, step in (steps | {lane: row}).items()}
        base = layout.origin + layout.whole_bytes(
            sum(each.offset * by for each, by in zip(operand.place, strides))
        )
        base += sum(cut.start * steps[loop] for loop, cut in self.region.items())
        is_store = operand is self.codelet.result
        within = _merged(
            (
                span.length(self.tile),
                steps[span.terms[0][0]] if is_store else layout.whole_bytes(span.step * strides[span.axis]),
            )
            for span in operand.buffer.spans
        )
        request = row * within.pop()[0] if within and within[-1][1] == row else row
        between = {loop: cut.length * steps[loop] for loop, cut in self.region.items()}
        return Stream(base, between, [(count, stride) for count, stride in within] or [(1, request)], request)

    def _tile_by_tile(self, base: int, loops: Sequence[Index], size: int) -> Stream:
        trips = [self.region[loop].trips for loop in loops]
        between = {loop: size * math.prod(trips[at + 1 :]) for at, loop in enumerate(loops)}
        return Stream(base, between, [(1, size)], size)

    def _packed(self, table: Packed) -> Stream:
        base = self.plan.pieces[table][Piece.of(table, self.region)]
        return self._tile_by_tile(base, table.loops, bytes_of(table, self.tile, self.config))

    # The array

    def _array(self, array: ArrayPart) -> Iterator[int]:
        streams = {
            ("LD", "IBUF"): self._stream(array.data),
            ("LD", "WBUF"): self._packed(array.weight),
            ("LD", "BBUF"): self._packed(array.bias),
        }
        if self.codelet in self.plan.partial_sums:
            size = bytes_of_sums(array, self.tile, self.config)
            sums = self._tile_by_tile(self.plan.partial_sums[self.codelet], array.sums.loops, size)
            streams |= {("LD", "OBUF"): sums, ("ST", "OBUF"): sums}
        for buffer, base in {buffer: stream.base for (_, buffer), stream in streams.items()}.items():
            yield from _base_address("BUFFER", buffer, base)
        for number, loop in zip(isa.TILE_LOOPS, self.outer):
            yield from self._loop(number, self.region[loop].trips, loop, "OUTER", number)
            for (direction, buffer), stream in streams.items():
                yield from _stride(direction, buffer, number, stream.between.get(loop, 0))
        for (direction, buffer), stream in streams.items():
            numbers = isa.DMA_LOOPS[direction, buffer][: len(stream.within)]
            for number, (count, stride) in zip(numbers, stream.within, strict=True):
                yield encode("SA_LOOP_CFG", 0, number, count - 1)
                yield from _stride(direction, buffer, number, stride)
            unit = request_unit(self.config.banks(buffer), self.config.bits(buffer))
            yield encode("LD_ST", direction, "BUFFER", buffer, numbers[-1], stream.request_bytes // unit)
        yield from self._inner_loops(array)

    def _inner_loops(self, array: ArrayPart) -> Iterator[int]:
        # Reductions go outside, so that a row's next sum comes long after its last.
        nest = self.codelet.reduced + self.codelet.kept
        buffers = [array.data.buffer, array.weight.buffer, array.bias.buffer, array.sums]
        accesses = [*(("RD", each) for each in buffers), ("WR", array.sums)]
        strides = {each: each.row_strides(self.tile) for each in buffers}
        inner = [loop for loop in nest if self.tile[loop] > 1] or [self.codelet.lane]
        for position, (number, loop) in enumerate(zip(isa.INNER_LOOPS, inner)):
            yield from self._loop(number, self.tile[loop], loop, "INNER", position)
            for access, buffer in accesses:
                yield from _stride(access, buffer.memory, number, strides[buffer].get(loop, 0))

    def _loop(self, number: int, count: int, loop: Index, level: str, marker: int) -> Iterator[int]:
        yield encode("SA_LOOP_CFG", 0, number, count - 1)
        if loop in self.codelet.reduced:
            taps = [each for each in reversed(self.codelet.reduced) if each not in self.codelet.lane_loops]
            kind = "IC" if loop not in taps else "KW" if loop is taps[0] else "KH"
            yield encode("SA_REDUCTION_LOOP", 32, marker, level, kind)

    # The SIMD unit

    def _simd(self) -> Iterator[int]:
        codelet = self.codelet
        for operand in codelet.loads:
            yield from self._transfer("LD", operand)
        readers = [
            number
            for number, each in enumerate(codelet.instructions)
            if any(isinstance(source, Rows) and source.buffer.memory == "OBUF" for source in each.sources)
        ]
        for number, instruction in enumerate(codelet.instructions):
            yield from self._instruction(instruction)
            if readers and number == readers[-1]:
                yield self._sync("SIMD", "END", "BUF")
        yield from self._transfer("ST", codelet.result)

    def _transfer(self, direction: str, operand: Operand) -> Iterator[int]:
        stream, memory = self._stream(operand), operand.buffer.memory

        def setting(name: str, index: int, value: int) -> list[int]:
            return [
                encode(f"{direction}_CONFIG_{name}", half, memory, index, part)
                for half, part in enumerate(halves(value))
            ]

        yield from setting("BASE_ADDR", 0, stream.base)
        between = [(self.region[loop].trips, stream.between[loop]) for loop in self.outer]
        for level, first, loops in (("BASE", 0, between), ("TILE", len(between), stream.within)):
            for index, (count, stride) in enumerate(loops, first):
                yield encode(f"{direction}_CONFIG_{level}_LOOP_ITER", 0, memory, index, count - 1)
                yield from setting(f"{level}_LOOP_STRIDE", index, stride)
        yield from setting("TILE_ADDR", 0, self.first_rows[operand.buffer])
        request = stream.request_bytes // request_unit(self.config.lanes, operand.bits)
        yield encode(f"{direction}_START", 0, memory, operand.bits - 1, request)
        yield _NOP

    def _instruction(self, instruction: Instruction) -> Iterator[int]:
        operands = [instruction.target, *instruction.sources, None][:3]
        numbers = list(dict.fromkeys(each for each in operands if isinstance(each, int)))
        yield from self._formats(instruction)
        for slot, value in enumerate(numbers):
            for half, part in zip(("LOW", "HIGH"), halves(value)):
                yield encode(f"SET_IMM_{half}", "IMM", slot, part)
        fields = [
            (each.buffer.memory, place)
            if isinstance(each, Rows)
            else ("IMM", 0 if each is None else numbers.index(each))
            for place, each in enumerate(operands)
        ]
        iterators, loops = self._nest(instruction.loops, operands, fields)
        yield from (*iterators, *loops, _ONE_INSTRUCTION, encode(instruction.mnemonic, *chain(*fields)))
        if pause := SETTLING_CYCLES.get(instruction.mnemonic):
            yield from (encode("SET_ITER", 0, 0, pause), loops[1], _ONE_INSTRUCTION, _NOP)

    def _formats(self, instruction: Instruction) -> Iterator[int]:
        """The integer bits that make a product or a narrowing cast shift as far as it should."""
        mnemonic, width = instruction.mnemonic, self.config.accumulator_bits
        whole = width - instruction.shift
        if mnemonic in ("MUL", "MACC"):
            yield encode("DTYPE_CFG", f"{width}FXP", whole, whole, whole)
        elif mnemonic in NARROWING_CASTS:
            yield encode("DTYPE_CFG", "32FXP", NARROWING_CASTS[mnemonic], whole, whole)

    def _nest(
        self, loops: Sequence[Index], operands: Sequence[Rows | int | None], fields: Sequence[tuple[str, int]]
    ) -> tuple[list[int], list[int]]:
        """The words that fill an iterator for each operand in each loop, and those that set the loops."""
        strides = [each.buffer.row_strides(self.tile) if isinstance(each, Rows) else {} for each in operands]
        nest = _merged((self.tile[loop], *(each.get(loop, 0) for each in strides)) for loop in loops)
        iterators: list[int] = []
        looping: list[int] = []
        for level, (count, *steps) in enumerate(nest or [(1, 0, 0, 0)]):
            entries: list[str | int] = []
            for operand, (memory, index), step in zip(operands, fields, steps):
                if isinstance(operand, Rows):
                    index, first = 3 * level + index, self.first_rows.get(operand.buffer, 0) + operand.first
                    iterators.append(encode("BASE_SIGN_EXT", memory, index, first))
                    iterators.append(encode("STRIDE_SIGN_EXT", memory, index, step))
                entries += [memory, index]
            looping += [encode("SET_ITER", level, 0, count), encode("SET_INDEX", *entries)]
        return iterators, looping
