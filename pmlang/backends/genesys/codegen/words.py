"""The words of each block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.codegen.memory_plan import MemoryPlan, Piece
from pmlang.backends.genesys.isa import NARROWING_CASTS, encode, halves, request_unit
from pmlang.backends.genesys.mapping.codelet import (
    ArrayPart,
    Buffer,
    Codelet,
    Instruction,
    Operand,
    Packed,
    Region,
    Rows,
    bytes_of,
    bytes_of_sums,
)
from pmlang.backends.genesys.simulator.timing import bus_words
from pmlang.errors import ConfigError
from pmlang.ir import Index, Tensor
from pmlang.passes.quantize.loops import Trip

_ITERATORS = 32  # in each memory's table
_ONE_INSTRUCTION = encode("SET_INST", 1, 0, 1)


class Stream(NamedTuple):
    """A transfer: where it starts, its bytes from tile to tile, its loops in a tile and its request."""

    operand: int  # its place among the layer's origins
    offset: int
    between: Mapping[Index, int]
    within: Sequence[tuple[int, ...]]  # a count and a stride for each
    request_bytes: int

    def address(self, mnemonic: str, *fields: int | str) -> Iterator[int]:
        for half in (0, 1):
            word = _Relative(encode(mnemonic, half, *fields, 0))
            word.half, word.operand, word.offset = half, self.operand, self.offset
            yield word


class Patch(NamedTuple):
    """Half of the address of a store into a cache: base + stride * position, which the host fills in."""

    word: int  # its number in the program
    half: int
    base: int
    stride: int


class _Relative(int):
    """A word whose low bits are half of an address: `offset` bytes into one of its layer's `_origins`."""

    half: int
    operand: int
    offset: int


class Place(NamedTuple):
    """A block's words within the program's. Blocks of one `kind` take the same time."""

    start: int
    stop: int
    kind: Hashable


class Assembly:
    """Each layer's blocks for each time that it runs, linked from one to the next.

    Equal layers, and the trips of a loop, are the same words but for their addresses.
    """

    def __init__(self, turns: Sequence[tuple[Codelet, Trip | None]], plan: MemoryPlan) -> None:
        self.words: list[int] = []
        self.places: dict[tuple[Codelet, Trip | None], list[Place]] = {}
        self.patches: dict[Tensor, list[Patch]] = {}
        known: dict[Hashable, list[_Block]] = {}
        keys = {codelet: _words_key(codelet) for codelet in dict.fromkeys(turn[0] for turn in turns)}
        blocks = []
        for codelet, trip in turns:
            origins, key = _origins(codelet, trip, plan), (keys[codelet], codelet.has_weights(trip))
            if key not in known:
                known[key] = list(_blocks(codelet, plan, key[1]))
            blocks += [(codelet, trip, block, origins) for block in known[key]]
        lengths = [block.length for _, _, block, _ in blocks]
        self.entry = plan.allocate("instructions", "instructions", 4 * sum(lengths))
        for (codelet, trip, block, origins), following in zip(blocks, [*lengths[1:], 0]):
            start, bus = len(self.words), plan.config.bus_bytes
            self._add(codelet, block, origins)
            address = self.entry + 4 * (len(self.words) + isa.LINK_WORDS) if following else 0
            self.words += _base_address("IMEM", "IBUF", address)
            self.words.append(encode("LD_ST", "LD", "IMEM", "IBUF", 0, following))
            self.words.append(encode("BLOCK_END", int(not following)))
            fetched = bus_words(address, 4 * following, plan.config)
            kind = (block, not start, fetched, *(origin % bus for origin in origins))
            self.places.setdefault((codelet, trip), []).append(Place(start, len(self.words), kind))

    def _add(self, codelet: Codelet, block: _Block, origins: Sequence[int]) -> None:
        words, start, result = self.words, len(self.words), codelet.result
        words += block.words
        for place in block.syncs:
            words[start + place] |= encode("SYNC_INST", 0, 0, 0, 0, (codelet.instance_id - 1) % 64, 0)
        for place, word in block.addresses:
            address = origins[word.operand] + word.offset
            words[start + place] = word | halves(address)[word.half]
            if result.moved and word.operand == len(codelet.operands) - 1:
                position, axis = result.moved
                patch = Patch(start + place, word.half, address, result.layout.strides[axis])
                self.patches.setdefault(position, []).append(patch)


def _origins(codelet: Codelet, trip: Trip | None, plan: MemoryPlan) -> list[int]:
    """The address of each operand on a trip, of the partial sums, and of the rider's operands."""

    def origin(operand: Operand | Packed) -> int:
        if isinstance(operand, Packed):
            return next(iter(plan.pieces.get(operand, {}).values()), 0)
        if trip is None:
            return operand.layout.origin
        step = operand.layout.whole_bytes(operand.steps([trip.counter])[trip.counter])
        return operand.layout.on(trip).origin + step * trip.number

    ridden = codelet.rider.operands if codelet.rider else []
    return [*map(origin, codelet.operands), plan.partial_sums.get(codelet, 0), *map(origin, ridden)]


def _words_key(codelet: Codelet) -> Hashable:
    """Layers that follow one precedent share their list of instructions."""
    array, operands = codelet.array, codelet.operands
    return (
        id(codelet.instructions),
        *codelet.tile.items(),
        codelet.order,
        codelet.rider and _words_key(codelet.rider),
        array and (array.first_row, array.is_resident),
        *((operand.bits, operand.layout.strides) for operand in operands if isinstance(operand, Operand)),
    )


def _base_address(memory: str, buffer: str, address: int, kind: int = 0) -> list[int]:
    return [
        encode("SET_BASE_ADDR", half, memory, buffer, kind, part) for half, part in enumerate(halves(address))
    ]


def _stride(access: str, buffer: str, loop: int, stride: int) -> list[int]:
    return [
        encode("SET_LOOP_STRIDE", half, access, buffer, loop, part)
        for half, part in enumerate(halves(stride) if stride else ())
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
    """A block's words, without its link, its addresses and its groups' number."""

    def __init__(self, *regions: _Region, has_weights: bool = False) -> None:
        """Each pass does a tile of each region in turn. Only the last may have work for the array."""
        last = regions[-1]
        for region in regions:
            region.levels = max(len(other.outer) for other in regions)
            region.settings, region.iterators = last.settings, last.iterators
        array = last.codelet.array
        self.words = _group("SYSTOLIC_ARRAY", list(last.array_words(array, has_weights))) if array else []
        self.words += _group("SIMD", [word for region in regions for word in region.simd_words()])
        self.length = len(self.words) + isa.LINK_WORDS
        self.addresses = [(at, word) for at, word in enumerate(self.words) if isinstance(word, _Relative)]
        self.syncs = [
            at for at, word in enumerate(self.words) if word >> 28 == _sync("SIMD", "END", "BUF") >> 28
        ]


def _sync(unit: str, edge: str, what: str, count: int = 0) -> int:
    return encode("SYNC_INST", unit, edge, what, 0, 0, count)


def _group(unit: str, body: list[int]) -> list[int]:
    return [_sync(unit, "START", "EXEC", len(body) + 1), *body, _sync(unit, "END", "EXEC")]


def _blocks(codelet: Codelet, plan: MemoryPlan, has_weights: bool) -> Iterator[_Block]:
    """A rider's first region shares the layer's first block, if their words fit in one."""
    depth, regions = plan.config.depths["INSTR_MEM"], [(codelet, region, 0) for region in codelet.regions()]
    if rider := codelet.rider:
        ridden = [(rider, region, len(codelet.operands) + 1) for region in rider.regions()]
        if (shared := _Block(_Region(*ridden[0], plan), _Region(*regions[0], plan))).length <= depth:
            yield shared
            del ridden[0], regions[0]
        regions += ridden
    for layer, region, first_operand in regions:
        block = _Block(_Region(layer, region, first_operand, plan), has_weights=has_weights)
        if block.length > depth:
            message = (
                f"a block of the layer '{layer.name}' has {block.length} words, and INSTR_DEPTH is {depth}"
            )
            raise ConfigError(message, layer.label.source)
        yield block


class _Region:
    """Writes the words for a layer's tiles of one size."""

    def __init__(self, codelet: Codelet, region: Region, first_operand: int, plan: MemoryPlan) -> None:
        self.codelet, self.region, self.plan, self.config = codelet, region, plan, plan.config
        self.numbers = {operand: number for number, operand in enumerate(codelet.operands, first_operand)}
        self.tile = {loop: cut.length for loop, cut in region.items()}
        self.outer = [loop for loop, cut in region.items() if cut.trips > 1] or [codelet.lane]
        self.levels = 0  # of a stream's loops over tiles. Those of an earlier transfer stay set.
        self.first_rows: dict[Buffer, int] = {}
        # What the SIMD unit's tables hold so far. It reads a word a cycle, so none is set twice.
        self.settings: dict[tuple[str, str, int, int], int] = {}
        self.iterators: dict[str, dict[tuple[int, int], int]] = defaultdict(dict)
        self.row_strides = cache(lambda buffer: buffer.row_strides(self.tile))
        used = {"VMEM1": 0, "VMEM2": 0}
        for buffer in codelet.buffers:
            self.first_rows[buffer] = used[buffer.memory]
            used[buffer.memory] += buffer.rows(self.tile)

    # Addresses

    def _stream(self, operand: Operand) -> Stream:
        layout = operand.layout
        row = self.config.lanes * layout.bits // 8
        steps = {loop: layout.whole_bytes(step) for loop, step in operand.steps(self.region).items()}
        offset = sum(position.offset * stride for position, stride in zip(operand.place, layout.strides))
        base = layout.whole_bytes(offset)
        base += sum(cut.start * steps[loop] for loop, cut in self.region.items())
        strides = map(layout.whole_bytes, operand.span_strides(self.region))
        loops = [(span.length(self.tile), stride) for span, stride in zip(operand.buffer.spans, strides)]
        if operand.buffer.memory == "WBUF":  # a request fills one line of several rows
            *outer, (squares, stride), (vectors, _) = loops
            within = [*_merged([*outer, (squares, stride)]), (self.config.lanes, stride // self.config.lanes)]
            request = row * vectors
        else:
            within = _merged(loops)
            request = row * within.pop()[0] if within and within[-1][1] == row else row
        between = {loop: cut.length * steps[loop] for loop, cut in self.region.items()}
        return Stream(self.numbers[operand], base, between, within, request)

    def _tile_by_tile(self, operand: int, base: int, loops: Sequence[Index], size: int) -> Stream:
        trips = [self.region[loop].trips for loop in loops]
        between = {loop: size * math.prod(trips[at + 1 :]) for at, loop in enumerate(loops)}
        return Stream(operand, base, between, [], size)

    def _packed(self, table: Packed) -> Stream:
        pieces = self.plan.pieces[table]
        base = pieces[Piece.of(table, self.region)] - next(iter(pieces.values()))
        return self._tile_by_tile(
            self.numbers[table], base, table.loops, bytes_of(table, self.tile, self.config)
        )

    # The array

    def array_words(self, array: ArrayPart, has_weights: bool) -> Iterator[int]:
        is_first = not any(cut.start for cut in self.region.values())
        has_weights |= array.is_resident and not is_first
        streams = {
            ("LD", operand.buffer.memory): self._stream(operand)
            if isinstance(operand, Operand)
            else self._packed(operand)
            for operand in array.operands
            if operand is not array.weight or not has_weights
        }
        if array.first_row:
            yield from _base_address("BUFFER", "WBUF", array.first_row, isa.FIRST_ROW)
        if self.codelet in self.plan.partial_sums:
            size = bytes_of_sums(array, self.tile, self.config)
            sums = self._tile_by_tile(len(self.codelet.operands), 0, array.sums.loops, size)
            streams |= {("LD", "OBUF"): sums, ("ST", "OBUF"): sums}
        for buffer, stream in {buffer: stream for (_, buffer), stream in streams.items()}.items():
            yield from stream.address("SET_BASE_ADDR", "BUFFER", buffer, 0)
        for number, loop in zip(isa.TILE_LOOPS, self.outer):
            yield from self._loop(number, self.region[loop].trips, loop, "OUTER", number)
            for (direction, buffer), stream in streams.items():
                yield from _stride(direction, buffer, number, stream.between.get(loop, 0))
        for (direction, buffer), stream in streams.items():
            numbers = isa.DMA_LOOPS[direction, buffer][: len(stream.within) or 1]
            for number, (count, stride) in zip(numbers, stream.within or [(1, 0)], strict=True):
                yield encode("SA_LOOP_CFG", 0, number, count - 1)
                yield from _stride(direction, buffer, number, stride)
            target = array.order if buffer == "WBUF" else buffer
            banks = self.config.banks(buffer) if target == buffer else self.config.lanes
            request = stream.request_bytes // request_unit(banks, self.config.bits(buffer))
            yield encode("LD_ST", direction, "BUFFER", target, numbers[-1], request)
        yield from self._inner_loops(array)

    def _inner_loops(self, array: ArrayPart) -> Iterator[int]:
        # Reductions go outside, so that a row's next sum comes long after its last.
        nest = self.codelet.reduced + self.codelet.kept
        buffers = [*(operand.buffer for operand in array.operands), array.sums]
        accesses = [*(("RD", buffer) for buffer in buffers), ("WR", array.sums)]
        strides = {buffer: buffer.row_strides(self.tile) for buffer in buffers}
        inner = [loop for loop in nest if self.tile[loop] > 1] or [self.codelet.lane]
        for position, (number, loop) in enumerate(zip(isa.INNER_LOOPS, inner)):
            yield from self._loop(number, self.tile[loop], loop, "INNER", position)
            for access, buffer in accesses:
                yield from _stride(access, buffer.memory, number, strides[buffer].get(loop, 0))

    def _loop(self, number: int, count: int, loop: Index, level: str, marker: int) -> Iterator[int]:
        yield encode("SA_LOOP_CFG", 0, number, count - 1)
        if loop in self.codelet.reduced:
            taps = [loop for loop in reversed(self.codelet.reduced) if loop not in self.codelet.lane_loops]
            kind = "IC" if loop not in taps else "KW" if loop is taps[0] else "KH"
            yield encode("SA_REDUCTION_LOOP", 32, marker, level, kind)

    # The SIMD unit

    def simd_words(self) -> Iterator[int]:
        codelet = self.codelet
        for operand in codelet.loads:
            yield from self._transfer("LD", operand)
        readers = [number for number, step in enumerate(codelet.instructions) if step.reads_sums]
        for number, instruction in enumerate(codelet.instructions):
            yield from self._instruction(instruction)
            if readers and number == readers[-1]:
                yield _sync("SIMD", "END", "BUF")
        yield from self._transfer("ST", codelet.result)

    def _transfer(self, direction: str, operand: Operand) -> Iterator[int]:
        stream, memory = self._stream(operand), operand.buffer.memory

        def setting(name: str, index: int, value: int) -> Iterator[int]:
            """A loop's count is one word, and the others two."""
            mnemonic, is_count = f"{direction}_CONFIG_{name}", name.endswith("ITER")
            for half, part in enumerate([value] if is_count else halves(value)):
                key = (mnemonic, memory, index, half)
                if self.settings.get(key, None if is_count else 0) != part:
                    yield encode(mnemonic, half, memory, index, part)
                if not name.startswith("TILE_LOOP"):  # those are used up
                    self.settings[key] = part

        yield from stream.address(f"{direction}_CONFIG_BASE_ADDR", memory, 0)
        between = [(self.region[loop].trips, stream.between[loop]) for loop in self.outer]
        between += [(1, 0)] * (self.levels - len(between))
        for level, first, loops in (("BASE", 0, between), ("TILE", len(between), stream.within or [(1, 0)])):
            for index, (count, stride) in enumerate(loops, first):
                yield from setting(f"{level}_LOOP_ITER", index, count - 1)
                yield from setting(f"{level}_LOOP_STRIDE", index, stride)
        yield from setting("TILE_ADDR", 0, self.first_rows[operand.buffer])
        request = stream.request_bytes // request_unit(self.config.lanes, operand.bits)
        yield encode(f"{direction}_START", 0, memory, operand.bits - 1, request)

    def _instruction(self, instruction: Instruction) -> Iterator[int]:
        """Its numbers are always set in full, so that samples don't change the timing."""
        operands = [instruction.target, *instruction.sources, None][:3]
        yield from self._formats(instruction)
        for slot, value in enumerate(operands[1:]):
            for half, part in zip(("LOW", "HIGH"), halves(value) if isinstance(value, int) else ()):
                yield encode(f"SET_IMM_{half}", "IMM", slot, part)
        fields: list[str | int] = []
        for level, (count, *steps) in enumerate(self._nest(instruction, operands)):
            fields = []
            for place, (operand, step) in enumerate(zip(operands, steps)):
                if isinstance(operand, Rows):
                    first = self.first_rows.get(operand.buffer, 0) + operand.first
                    iterator = yield from self._iterator(operand.buffer.memory, first, step)
                    fields += operand.buffer.memory, iterator
                else:
                    fields += "IMM", place - 1 if operand is not None else 0
            yield from (encode("SET_ITER", level, 0, count), encode("SET_INDEX", *fields))
        yield from (_ONE_INSTRUCTION, encode(instruction.mnemonic, *fields))

    def _formats(self, instruction: Instruction) -> Iterator[int]:
        """The integer bits that make a product or a narrowing cast shift as far as it should."""
        mnemonic, shift, width = instruction.mnemonic, instruction.shift, self.config.accumulator_bits
        if mnemonic in ("MUL", "MACC"):
            whole, half = width - shift, shift // 2
            bits = (whole,) * 3 if whole > 0 else (width, width - half, whole + half)
            yield encode("DTYPE_CFG", f"{width}FXP", *bits)
        elif mnemonic in NARROWING_CASTS:
            yield encode("DTYPE_CFG", "32FXP", NARROWING_CASTS[mnemonic], width - shift, width - shift)

    def _nest(self, instruction: Instruction, operands: Sequence[Rows | int | None]) -> list[tuple[int, ...]]:
        """Each loop's count, and each operand's stride in it."""
        if instruction.mnemonic != "TRANSPOSE":
            strides: list[dict[Index, int]] = [
                self.row_strides(operand.buffer) if isinstance(operand, Rows) else {} for operand in operands
            ]
            loops = (
                (self.tile[loop], *(stride.get(loop, 0) for stride in strides)) for loop in instruction.loops
            )
            return _merged(loops) or [(1, 0, 0, 0)]
        (source,), lanes = instruction.sources, self.config.lanes
        assert isinstance(source, Rows)
        rows, width = source.buffer.rows(self.tile), source.buffer.spans[-1].length(self.tile)
        if self.codelet.lane not in source.buffer.loops:
            # A square of one row, repeated, spreads its elements.
            return [(rows, lanes, 1, 0), (lanes, 1, 0, 0)]
        square = width * lanes
        return [*_merged([(rows // square, square, square, 0), (width, lanes, 1, 0)]), (lanes, 1, width, 0)]

    def _iterator(self, memory: str, base: int, stride: int) -> Generator[int, None, int]:
        """The entry that has this base and stride. A new one replaces the least recently used."""
        table = self.iterators[memory]
        if (index := table.pop((base, stride), None)) is None:
            index = len(table) if len(table) < _ITERATORS else table.pop(next(iter(table)))
            yield encode("BASE_SIGN_EXT", memory, index, base)
            yield encode("STRIDE_SIGN_EXT", memory, index, stride)
        table[base, stride] = index
        return index
