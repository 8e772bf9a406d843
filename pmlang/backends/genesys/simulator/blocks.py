"""Reading words as the machine does: into the tables that drive each block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.isa import (
    CASTS,
    MAX_LEFT_SHIFT,
    UNARY,
    USES_FRACTION,
    Formats,
    ProgramError,
    interleaved_rows,
    request_unit,
    signed,
)
from pmlang.backends.genesys.simulator.memories import Walk
from pmlang.errors import LimitError

MAX_TILES = 1 << 22


@dataclass(frozen=True)
class Transfer:
    """Moves `request` bytes at each point of `within`, starting from the tile's address in `tiles`."""

    is_load: bool
    buffer: str
    tiles: Walk
    within: Walk
    request: int
    bits: int
    rows: int
    first_row: int = 0
    order: str = "WBUF"  # of weights in DRAM: one of isa.WEIGHT_ORDERS

    @property
    def size(self) -> int:
        return self.within.points * self.request

    def bytes_from(self, address: int) -> Walk:
        return Walk(address, (*self.within.counts, self.request), (*self.within.strides, 1))


class Access(NamedTuple):
    memory: str
    rows: Walk


@dataclass(frozen=True)
class Operation:
    """A SIMD instruction. The first operand is its destination, and a number is an immediate value."""

    mnemonic: str
    operands: tuple[Access | int, ...]
    formats: Formats
    counts: tuple[int, ...]

    @property
    def points(self) -> int:
        return math.prod(self.counts)

    @property
    def reads(self) -> list[Access]:
        """The different walks that need a memory's read port."""
        operands = self.operands[0 if self.mnemonic == "MACC" else 1 :]
        return list(dict.fromkeys(operand for operand in operands if isinstance(operand, Access)))


class Release:
    """The point in a pass at which the SIMD unit gives the tile's half of OBUF back to the array."""


SimdStep = Transfer | Operation | Release


@dataclass(frozen=True)
class ArrayWork:
    transfers: dict[tuple[str, str], Transfer]
    rows: dict[tuple[str, str], Walk]  # by RD or WR, and buffer
    reduced: tuple[int, ...]  # positions in the inner nest
    resumes: Walk  # not 0 at a tile that continues earlier sums
    first_weight_row: int

    @property
    def steps(self) -> int:
        return self.rows["WR", "OBUF"].points


class Link(NamedTuple):
    """Where a block lies in DRAM."""

    address: int
    words: int


@dataclass(eq=False)
class Block:
    array: ArrayWork | None
    simd: list[SimdStep]
    simd_positions: list[int]  # how many words into the SIMD group each step is
    simd_words: int  # those that each pass reads: the group, without its START
    words: int
    link: Link | None  # to the next block
    is_entry: bool  # whether no block before it has fetched its words

    @property
    def tiles(self) -> int:
        if self.array:
            return self.array.resumes.points
        return max((step.tiles.points for step in self.simd if isinstance(step, Transfer)), default=1)

    @property
    def rows(self) -> int:
        """The most that it uses of any scratchpad."""
        steps = [*(self.array.transfers.values() if self.array else ()), *self.simd]
        operands = [operand for step in steps if isinstance(step, Operation) for operand in step.operands]
        walks = [operand.rows for operand in operands if isinstance(operand, Access)]
        walks += self.array.rows.values() if self.array else ()
        ends = [step.first_row + step.rows for step in steps if isinstance(step, Transfer)]
        return max([0, *ends, *(walk.bounds[1] + 1 for walk in walks)])


def block_length(words: Sequence[int]) -> int:
    """Of the first block."""
    code = isa.FORMATS["BLOCK_END"].code >> 4
    return next((length for length, word in enumerate(words, 1) if word >> 28 == code), len(words))


@contextmanager
def blaming(number: int) -> Iterator[None]:
    """Names the block in the faults that are raised within."""
    try:
        yield
    except ProgramError as error:
        raise ProgramError(f"block {number} {error}") from None


def read_blocks(words: Iterable[int], config: Config, is_entry: bool = True) -> Iterator[Block]:
    """The blocks of a listing, which lie one after another in DRAM. It may stop before the program does.

    The Codelets compiler leaves every link's address 0 unless it has placed the program in memory.
    """
    rest, links = iter(map(int, words)), list[Link | None]()
    for number, first in enumerate(rest, 1):
        block_words = [first]
        while isa.decode(block_words[-1])[0] != "BLOCK_END" and (word := next(rest, None)) is not None:
            block_words.append(word)
        with blaming(number):
            block = read_block(block_words, config, is_entry and number == 1)
            if links:
                _check_link(links[-2] if number > 2 else None, links[-1], block)
        links.append(block.link)
        yield block


def _check_link(previous: Link | None, link: Link | None, block: Block) -> None:
    if link is None:
        raise ProgramError("comes after the BLOCK_END that ends the program")
    if link.words != block.words:
        raise ProgramError(f"has {block.words} words, and the block before it fetches {link.words}")
    if previous and (previous.address or link.address):
        address = previous.address + 4 * previous.words
        if link.address != address:
            raise ProgramError(f"lies at byte {address}, and the block before it fetches byte {link.address}")


def read_block(words: Sequence[int], config: Config, is_entry: bool) -> Block:
    """A block that overruns a buffer, or breaks a rule of the control words, is refused without any data."""
    _check_rows("INSTR_MEM", 0, len(words) - 1, config)
    array, simd, groups = _ArrayTables(config), _SimdTables(config), _Groups(len(words))
    for position, word in enumerate(words):
        mnemonic, *fields = isa.decode(word)
        if mnemonic == "BLOCK_END":
            break
        simd.position += groups.open == "SIMD"
        if mnemonic == "SYNC_INST":
            groups.sync(position, *fields)
            if fields[:2] == ["SIMD", "END"]:
                simd.release(fields[2])
        elif word >> 28 < isa.FIRST_ARRAY_OPCODE:
            groups.require("SIMD", mnemonic)
            simd.take(mnemonic, fields)
        else:
            groups.require("SYSTOLIC_ARRAY", mnemonic, or_outside="IMEM" in fields)
            array.take(mnemonic, fields)
    else:
        raise ProgramError("has no BLOCK_END")
    if groups.open:
        raise ProgramError(f"has no SYNC_INST that ends its {groups.open} group")
    if position + 1 != len(words):
        raise ProgramError(f"has {position + 1} words, and the block before it fetches {len(words)}")
    link = None if fields[0] else Link(array.bases["IMEM"], array.next_words)
    if link and (not 0 < link.words <= config.depths["INSTR_MEM"] or link.address % 4):
        raise ProgramError(f"isn't the last, and can't fetch {link.words} words from byte {link.address}")
    work = array.finish() if "SYSTOLIC_ARRAY" in groups.seen else None
    block = Block(work, simd.steps, simd.positions, simd.position, len(words), link, is_entry)
    if block.tiles > MAX_TILES:
        raise LimitError(f"a block has {block.tiles} tiles, and the limit is {MAX_TILES}")
    return block


class _Groups:
    """The brackets that SYNC_INST makes around the array's words, and then around the SIMD unit's."""

    def __init__(self, block_words: int) -> None:
        self.block_words, self.start, self.count = block_words, 0, 0
        self.open: str | None = None
        self.seen: list[str] = []

    def require(self, unit: str, mnemonic: str, or_outside: bool = False) -> None:
        if self.open != unit and not (or_outside and self.open is None):
            raise ProgramError(f"has {mnemonic} outside a {unit} group, which SYNC_INST starts and ends")

    def sync(self, position: int, unit: str, edge: str, what: str, _: int, group: int, count: int) -> None:
        if edge == "START":
            if self.open or what == "BUF" or unit in self.seen or "SIMD" in self.seen:
                raise ProgramError(f"has a SYNC_INST that starts a {unit} group out of turn")
            self.open, self.start, self.count = unit, position, count
            self.seen.append(unit)
            return
        self.require(unit, "SYNC_INST END")
        if what == "EXEC":
            self.open, length = None, position - self.start
            # Older programs give the array's group the length of the whole block.
            if self.count != length and (unit == "SIMD" or self.count != self.block_words):
                raise ProgramError(f"has {length} words in its {unit} group, and SYNC_INST says {self.count}")


def _check_rows(buffer: str, low: int, high: int, config: Config) -> None:
    if low < 0 or high >= config.capacity(buffer):
        reach = f"row {low if low < 0 else high}"
        raise ProgramError(
            f"overruns {buffer}: it reaches {reach}, and may use {config.capacity(buffer)} rows"
        )


def _check_loops(count: int, nest: str) -> None:
    if count > isa.SIMD_LOOPS:
        raise ProgramError(f"has {count} loops in {nest}, and the SIMD unit has {isa.SIMD_LOOPS}")


def _with_half(old: int, is_high: bool, value: int) -> int:
    return old & 0xFFFF | value << 16 if is_high else old & 0xFFFF0000 | value


def _whole_rows(buffer: str, size: int, unit: int) -> int:
    if size % unit or not size:
        raise ProgramError(f"moves {size} bytes of {buffer}, which isn't a positive multiple of {unit}")
    return size // unit


class _ArrayTables:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.counts: dict[int, int] = {}
        self.strides: dict[tuple[str, str, int], int] = defaultdict(int)
        self.bases: dict[str, int] = defaultdict(int)
        self.requests: dict[tuple[str, str], int] = {}
        self.reduced: dict[str, list[int]] = {"INNER": [], "OUTER": []}
        self.order, self.first_row, self.next_words = "WBUF", 0, 0

    def take(self, mnemonic: str, fields: Sequence[Any]) -> None:
        match mnemonic, fields:
            case "SET_LOOP_STRIDE", (half, access, buffer, loop, value):
                key = (access, buffer, loop)
                self.strides[key] = _with_half(self.strides[key], half == "HIGH", value)
            case "SA_LOOP_CFG", (_, loop, last):
                self.counts[loop] = last + 1
            case "SA_REDUCTION_LOOP", (_, loop, level, _):
                self.reduced[level].append(loop)
            case "SET_BASE_ADDR", (half, "BUFFER", "WBUF", isa.FIRST_ROW, value):
                self.first_row = _with_half(self.first_row, half == "HIGH", value)
            case "SET_BASE_ADDR", (half, memory, buffer, _, value):
                name = "IMEM" if memory == "IMEM" else buffer
                self.bases[name] = _with_half(self.bases[name], half == "HIGH", value)
            case "LD_ST", (_, "IMEM", _, _, words):
                self.next_words = words
            case "LD_ST", (direction, "BUFFER", buffer, _, request):
                if buffer in isa.WEIGHT_ORDERS:
                    buffer, self.order = "WBUF", buffer
                self.requests[direction, buffer] = request

    def _walk(self, ids: range, access: str, buffer: str, base: int = 0) -> Walk:
        loops = [loop for loop in ids if loop in self.counts]
        strides = tuple(signed(self.strides[access, buffer, loop]) for loop in loops)
        return Walk(base, tuple(self.counts[loop] for loop in loops), strides)

    def _transfer(self, direction: str, buffer: str) -> Transfer:
        config = self.config
        if (direction, buffer) not in isa.DMA_LOOPS:
            raise ProgramError(f"stores {buffer}, which can only be loaded")
        banks, bits = config.banks(buffer), config.bits(buffer)
        tiles = self._walk(isa.TILE_LOOPS, direction, buffer, self.bases[buffer])
        within = self._walk(isa.DMA_LOOPS[direction, buffer], direction, buffer)
        size, unit, group, first = self.requests[direction, buffer], banks, 1, 0
        if buffer == "WBUF":
            group, first = interleaved_rows(config), self.first_row
            if self.order != "WBUF":
                unit, group = config.lanes, max(size, 1)
        request = size * request_unit(unit, bits)
        rows = group * _whole_rows(buffer, within.points * request, group * banks * bits // 8)
        _check_rows(buffer, first, first + rows - 1, config)
        return Transfer(direction == "LD", buffer, tiles, within, request, bits, rows, first, self.order)

    def finish(self) -> ArrayWork:
        transfers = {key: self._transfer(*key) for key in self.requests}
        accesses = [*(("RD", buffer) for buffer in isa.BUFFERS), ("WR", "OBUF")]
        rows = {key: self._walk(isa.INNER_LOOPS, *key) for key in accesses}
        if self.first_row % (group := interleaved_rows(self.config)):
            raise ProgramError(f"starts at row {self.first_row} of WBUF, which isn't a multiple of {group}")
        for (_, buffer), walk in rows.items():
            _check_rows(buffer, *walk.bounds, self.config)
            load = transfers.get(("LD", buffer))
            if (buffer == "IBUF" or (load and buffer != "OBUF")) and walk.bounds[1] >= (
                load.rows if load else 0
            ):
                raise ProgramError(f"reads row {walk.bounds[1]} of {buffer}, which was never written")
        outer = [loop for loop in isa.TILE_LOOPS if loop in self.counts]
        marks = tuple(int(loop in self.reduced["OUTER"]) for loop in outer)
        resumes = Walk(0, tuple(self.counts[loop] for loop in outer), marks)
        if resumes.bounds[1] and ("LD", "OBUF") not in transfers:
            raise ProgramError(
                "continues sums from tile to tile, and has no load of OBUF that brings them back"
            )
        return ArrayWork(transfers, rows, tuple(self.reduced["INNER"]), resumes, self.first_row)


@dataclass
class _Stream:
    """The state of the loads into one VMEM, or of the stores from it. A loop is [count, stride]."""

    address: int = 0
    row: int = 0
    loops: dict[str, dict[int, list[int]]] = field(default_factory=lambda: {"BASE": {}, "TILE": {}})

    def walk(self, level: str, base: int) -> Walk:
        loops = self.loops[level].values()
        _check_loops(len(loops), f"a stream's {level} nest")
        return Walk(base, tuple(count for count, _ in loops), tuple(signed(stride) for _, stride in loops))


class _SimdTables:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.steps: list[SimdStep] = []
        self.positions: list[int] = []
        self.position = self.counters = 0
        self.is_released = False
        self.streams: dict[tuple[str, str], _Stream] = defaultdict(_Stream)
        self.registers: dict[tuple[str, str, int], int] = {}  # BASE, STRIDE or IMM; namespace; index
        self.formats = Formats(config.accumulator_bits, *[config.accumulator_bits // 2] * 3)
        self.counts: list[int] = []
        self.entries: list[list[tuple[int, int] | None]] = []  # by loop and operand: a base and a stride
        self.body = self.done = 0

    def take(self, mnemonic: str, fields: Sequence[Any]) -> None:
        if mnemonic in isa.ARITHMETIC or mnemonic in ("NOP", "TRANSPOSE"):
            self._operate(mnemonic, fields)
        elif mnemonic.startswith(("LD_", "ST_")):
            self._configure(mnemonic[:2], mnemonic[3:].removeprefix("CONFIG_"), *fields)
        elif mnemonic == "SET_ITER":
            self.counts.append(fields[2])
        elif mnemonic == "SET_INDEX":
            self.entries.append([self._iterator(*fields[at : at + 2]) for at in (0, 2, 4)])
        elif mnemonic == "SET_INST":
            self.body = fields[2]
        elif mnemonic == "DTYPE_CFG":
            self.formats = Formats(self.config.accumulator_bits, *fields[1:])
        elif mnemonic.startswith("PERM"):
            raise ProgramError(f"uses {mnemonic}, and the permute unit has no published definition")
        else:
            kind, part = mnemonic.removeprefix("SET_").split("_", 1)
            self._set_register(kind, part, *fields)

    def release(self, what: str) -> None:
        """At END BUF, or failing that at the group's END."""
        if what == "BUF" and self.is_released:
            raise ProgramError("frees OBUF twice")
        if not self.is_released:
            self._add(Release())
        self.is_released = True

    def _add(self, step: SimdStep) -> None:
        self.steps.append(step)
        self.positions.append(self.position)

    def _set_register(self, kind: str, part: str, namespace: str, index: int, value: int) -> None:
        key = (kind, "IMM" if kind == "IMM" else namespace, index)
        if kind == "IMM":
            _check_rows("IMM", 0, index, self.config)
        elif part == "HIGH":
            self._register(*key)
        if part in ("LOW", "HIGH"):
            self.registers[key] = signed(_with_half(self.registers.get(key, 0), part == "HIGH", value))
        else:
            self.registers[key] = signed(value, 16) if part == "SIGN_EXT" else value

    def _register(self, kind: str, namespace: str, index: int) -> int:
        if (kind, namespace, index) not in self.registers:
            raise ProgramError(f"reads entry {index} of {namespace}'s {kind} table, which was never written")
        return self.registers[kind, namespace, index]

    def _iterator(self, namespace: str, index: int) -> tuple[int, int] | None:
        """SET_INDEX may name an entry that isn't set, for an operand that the instruction doesn't have."""
        base, stride = (self.registers.get((kind, namespace, index)) for kind in ("BASE", "STRIDE"))
        return None if base is None or stride is None or namespace in ("IBUF", "IMM") else (base, stride)

    def _configure(self, direction: str, name: str, half: Any, buffer: str, index: int, value: int) -> None:
        stream = self.streams[direction, buffer]
        if name == "BASE_ADDR":
            stream.address = _with_half(stream.address, half == "MSB", value)
        elif name == "TILE_ADDR":
            stream.row = _with_half(stream.row, half == "MSB", value)
        elif name == "START":
            self._add(self._transfer(direction == "LD", buffer, stream, index + 1, value))
            stream.loops["TILE"] = {}
        elif name.endswith("ITER"):
            stream.loops[name[:4]].setdefault(index, [1, 0])[0] = value + 1
        else:
            loop = stream.loops[name[:4]].setdefault(index, [1, 0])
            loop[1] = _with_half(loop[1], half == "MSB", value)

    def _transfer(self, is_load: bool, buffer: str, stream: _Stream, bits: int, request: int) -> Transfer:
        lanes, width = self.config.lanes, self.config.accumulator_bits
        if bits not in (4, 8, 16, 32) or bits > width or lanes * bits % 8 or not buffer.startswith("VMEM"):
            raise ProgramError(f"moves {bits}-bit elements of {buffer}, which the SIMD unit can't do")
        tiles, within = stream.walk("BASE", stream.address), stream.walk("TILE", 0)
        self.counters += len(tiles.counts)
        if self.counters > self.config.depths["INSTR_MEM"]:
            raise ProgramError("has more BASE loops in its transfers than INSTR_DEPTH gives it counters")
        request *= request_unit(lanes, bits)
        rows = _whole_rows(buffer, within.points * request, lanes * bits // 8)
        _check_rows(buffer, stream.row, stream.row + rows - 1, self.config)
        return Transfer(is_load, buffer, tiles, within, request, bits, rows, stream.row)

    def _operate(self, mnemonic: str, fields: Sequence[Any]) -> None:
        if mnemonic == "NOP" and not self.body:
            return
        if not self.counts or len(self.counts) != len(self.entries) or 0 in self.counts:
            raise ProgramError(f"runs {mnemonic} without a SET_ITER from 1 up and a SET_INDEX for each loop")
        _check_loops(len(self.counts), f"the nest of {mnemonic}")
        used = 0 if mnemonic == "NOP" else 2 if mnemonic in UNARY or mnemonic == "TRANSPOSE" else 3
        operands = tuple(self._operand(2 * place, fields) for place in range(used))
        if operands and not fields[0].startswith("VMEM"):
            raise ProgramError(f"writes the result of {mnemonic} to {fields[0]}, and can only write a VMEM")
        if mnemonic == "TRANSPOSE" and (
            fields[2] in (fields[0], "IMM") or self.counts[-1] != self.config.lanes
        ):
            raise ProgramError("runs TRANSPOSE, which goes from one memory to another, a row for each lane")
        self._check_formats(mnemonic)
        self._add(Operation(mnemonic, operands, self.formats, tuple(self.counts)))
        self.done += 1
        if self.done >= self.body:
            self.counts, self.entries, self.body, self.done = [], [], 0, 0

    def _check_formats(self, mnemonic: str) -> None:
        formats, right = self.formats, 0
        if mnemonic in CASTS:
            right = formats.cast_shift(*CASTS[mnemonic])
        elif mnemonic in ("MUL", "MACC"):
            right = formats.product_shift
        if right < -MAX_LEFT_SHIFT:
            raise ProgramError(f"shifts {mnemonic} left by {-right}, and the limit is {MAX_LEFT_SHIFT}")
        if mnemonic in USES_FRACTION and not 0 <= formats.fraction < formats.width:
            raise ProgramError(
                f"runs {mnemonic} on {formats.first} integer bits, in lanes of {formats.width}"
            )

    def _operand(self, at: int, fields: Sequence[Any]) -> Access | int:
        namespace, index = fields[at : at + 2]
        if namespace == "IMM":
            return signed(self._register("IMM", namespace, index), self.config.accumulator_bits)
        if namespace == "IBUF":
            raise ProgramError("uses IBUF from the SIMD unit, which has no port to it")
        if namespace == "OBUF" and self.is_released:
            raise ProgramError("reads OBUF after the SYNC_INST that frees it")
        entries = [entry for loop in self.entries if (entry := loop[at // 2])]
        if len(entries) < len(self.entries):
            raise ProgramError(f"has an operand in {namespace} whose iterator wasn't set before SET_INDEX")
        walk = Walk(entries[-1][0], tuple(self.counts), tuple(stride for _, stride in entries))
        _check_rows(namespace, *walk.bounds, self.config)
        return Access(namespace, walk)
