"""Reading words as the machine does: into the tables that drive each block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.conventions import UNARY, Formats, element_type, interleaved_rows
from pmlang.backends.genesys.isa import ProgramError, signed
from pmlang.backends.genesys.memories import Walk
from pmlang.errors import LimitError
from pmlang.ir.dtypes import DType

MAX_TILES = 1 << 22


@dataclass(frozen=True)
class Transfer:
    """Moves `request` bytes at each point of `within`, starting from the tile's address in `tiles`."""

    is_load: bool
    buffer: str
    tiles: Walk
    within: Walk
    request: int
    dtype: DType
    rows: int
    first_row: int = 0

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
    points: int
    starts_nest: bool


@dataclass(frozen=True)
class ArrayWork:
    transfers: dict[tuple[str, str], Transfer]
    rows: dict[tuple[str, str], Walk]  # by RD or WR, and buffer
    reduced: tuple[int, ...]  # positions in the inner nest
    resumes: Walk  # not 0 at a tile that continues earlier sums

    @property
    def steps(self) -> int:
        return self.rows["WR", "OBUF"].points


@dataclass
class Block:
    array: ArrayWork | None = None
    simd: list[Transfer | Operation] = field(default_factory=list)

    @property
    def tiles(self) -> int:
        if self.array:
            return self.array.resumes.points
        return max((each.tiles.points for each in self.simd if isinstance(each, Transfer)), default=1)

    @property
    def rows(self) -> int:
        """The most that it uses of any scratchpad."""
        steps = [*(self.array.transfers.values() if self.array else ()), *self.simd]
        operands = [each for step in steps if isinstance(step, Operation) for each in step.operands]
        walks = [each.rows for each in operands if isinstance(each, Access)]
        walks += self.array.rows.values() if self.array else ()
        ends = [step.first_row + step.rows for step in steps if isinstance(step, Transfer)]
        return max([0, *ends, *(walk.bounds[1] + 1 for walk in walks)])


def read_blocks(words: Iterable[int], config: Config) -> Iterator[Block]:
    """Each block in turn. One that overruns a buffer is refused here, before any data is needed."""
    array, simd, length, number = _ArrayTables(config), _SimdTables(config), 0, 1
    for word in words:
        mnemonic, *fields = isa.decode(int(word))
        length += 1
        try:
            if word >> 28 < isa.FIRST_ARRAY_OPCODE:
                simd.take(mnemonic, fields)
            elif mnemonic != "BLOCK_END":
                array.take(mnemonic, fields)
            else:
                _check_rows("INSTR_MEM", 0, length - 1, config)
                block = Block(array.finish(), simd.steps)
                if block.tiles > MAX_TILES:
                    raise LimitError(f"block {number} has {block.tiles} tiles, and the limit is {MAX_TILES}")
                yield block
                array, simd, length, number = _ArrayTables(config), _SimdTables(config), 0, number + 1
        except ProgramError as error:
            raise ProgramError(f"block {number} {error}") from None
    if length:
        raise ProgramError(f"block {number} has no BLOCK_END")


def _check_rows(buffer: str, low: int, high: int, config: Config) -> None:
    if low < 0 or high >= config.capacity(buffer):
        reach = f"row {low if low < 0 else high}"
        raise ProgramError(
            f"overruns {buffer}: it reaches {reach}, and may use {config.capacity(buffer)} rows"
        )


def _with_half(old: int, is_high: bool, value: int) -> int:
    return old & 0xFFFF | value << 16 if is_high else old & 0xFFFF0000 | value


def _whole_rows(buffer: str, size: int, unit: int) -> int:
    if size % unit:
        raise ProgramError(f"moves {size} bytes of {buffer}, which isn't a multiple of {unit}")
    return size // unit


class _ArrayTables:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.counts: dict[int, int] = {}
        self.strides: dict[tuple[str, str, int], int] = defaultdict(int)
        self.bases: dict[str, int] = defaultdict(int)
        self.requests: dict[tuple[str, str], int] = {}
        self.reduced: dict[str, list[int]] = {"INNER": [], "OUTER": []}

    def take(self, mnemonic: str, fields: Sequence[Any]) -> None:
        match mnemonic, fields:
            case "SET_LOOP_STRIDE", (half, access, buffer, loop, value):
                key = (access, buffer, loop)
                self.strides[key] = _with_half(self.strides[key], half == "HIGH", value)
            case "SA_LOOP_CFG", (_, loop, last):
                self.counts[loop] = last + 1
            case "SA_REDUCTION_LOOP", (_, loop, level, _):
                self.reduced[level].append(loop)
            case "SET_BASE_ADDR", (half, "BUFFER", buffer, _, value):
                self.bases[buffer] = _with_half(self.bases[buffer], half == "HIGH", value)
            case "LD_ST", (direction, "BUFFER", buffer, _, request):
                self.requests[direction, buffer] = request

    def _walk(self, ids: range, access: str, buffer: str, base: int = 0) -> Walk:
        loops = [loop for loop in ids if loop in self.counts]
        strides = tuple(signed(self.strides[access, buffer, loop]) for loop in loops)
        return Walk(base, tuple(self.counts[loop] for loop in loops), strides)

    def _transfer(self, direction: str, buffer: str) -> Transfer:
        config = self.config
        if (direction, buffer) not in isa.DMA_LOOPS:
            raise ProgramError(f"stores {buffer}, which can only be loaded")
        banks, dtype = config.banks(buffer), element_type(config.bits(buffer))
        tiles = self._walk(isa.TILE_LOOPS, direction, buffer, self.bases[buffer])
        within = self._walk(isa.DMA_LOOPS[direction, buffer], direction, buffer)
        request = self.requests[direction, buffer] * banks
        group = interleaved_rows(config) if buffer == "WBUF" else 1
        rows = group * _whole_rows(buffer, within.points * request, group * banks * dtype.itemsize)
        _check_rows(buffer, 0, rows - 1, config)
        return Transfer(direction == "LD", buffer, tiles, within, request, dtype, rows)

    def finish(self) -> ArrayWork | None:
        if not self.counts:
            return None
        transfers = {key: self._transfer(*key) for key in self.requests}
        accesses = [*(("RD", buffer) for buffer in isa.BUFFERS), ("WR", "OBUF")]
        rows = {key: self._walk(isa.INNER_LOOPS, *key) for key in accesses}
        for (_, buffer), walk in rows.items():
            _check_rows(buffer, *walk.bounds, self.config)
            load = transfers.get(("LD", buffer))
            loaded = load.rows if load else 0
            if (buffer in ("IBUF", "WBUF") or (buffer == "BBUF" and load)) and walk.bounds[1] >= loaded:
                raise ProgramError(f"reads row {walk.bounds[1]} of {buffer}, which was never written")
        outer = [loop for loop in isa.TILE_LOOPS if loop in self.counts]
        marks = tuple(int(loop in self.reduced["OUTER"]) for loop in outer)
        resumes = Walk(0, tuple(self.counts[loop] for loop in outer), marks)
        return ArrayWork(transfers, rows, tuple(self.reduced["INNER"]), resumes)


@dataclass
class _Stream:
    """The state of the loads into one VMEM, or of the stores from it. A loop is [count, stride]."""

    address: int = 0
    row: int = 0
    loops: dict[str, dict[int, list[int]]] = field(default_factory=lambda: {"BASE": {}, "TILE": {}})

    def walk(self, level: str, base: int) -> Walk:
        loops = self.loops[level].values()
        return Walk(base, tuple(count for count, _ in loops), tuple(signed(stride) for _, stride in loops))


class _SimdTables:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.steps: list[Transfer | Operation] = []
        self.streams: dict[tuple[str, str], _Stream] = defaultdict(_Stream)
        self.registers: dict[tuple[str, str, int], int] = {}  # BASE, STRIDE or IMM; namespace; index
        self.formats = Formats(config.accumulator_bits, *[config.accumulator_bits // 2] * 3)
        self.counts: list[int] = []
        self.entries: list[Sequence[Any]] = []
        self.body = self.done = 0

    def take(self, mnemonic: str, fields: Sequence[Any]) -> None:
        if mnemonic in isa.ARITHMETIC or mnemonic == "NOP":
            self._operate(mnemonic, fields)
        elif mnemonic.startswith(("LD_", "ST_")):
            self._configure(mnemonic[:2], mnemonic[3:].removeprefix("CONFIG_"), *fields)
        elif mnemonic == "SET_ITER":
            self.counts.append(fields[2])
        elif mnemonic == "SET_INDEX":
            self.entries.append(fields)
        elif mnemonic == "SET_INST":
            self.body = fields[2]
        elif mnemonic == "DTYPE_CFG":
            self.formats = Formats(self.config.accumulator_bits, *fields[1:])
        elif mnemonic.startswith("PERM"):
            raise ProgramError(f"uses {mnemonic}, and the permute unit has no published definition")
        else:
            kind, part = mnemonic.removeprefix("SET_").split("_", 1)
            self._set_register(kind, part, *fields)

    def _set_register(self, kind: str, part: str, namespace: str, index: int, value: int) -> None:
        key = (kind, namespace, index)
        if kind == "IMM":
            _check_rows("IMM", 0, index, self.config)
        if part in ("LOW", "HIGH"):
            self.registers[key] = signed(_with_half(self.registers.get(key, 0), part == "HIGH", value))
        else:
            self.registers[key] = signed(value, 16) if part == "SIGN_EXT" else value

    def _register(self, kind: str, namespace: str, index: int) -> int:
        if (kind, namespace, index) not in self.registers:
            raise ProgramError(f"reads entry {index} of {namespace}'s {kind} table, which was never written")
        return self.registers[kind, namespace, index]

    def _configure(self, direction: str, name: str, half: Any, buffer: str, index: int, value: int) -> None:
        stream = self.streams[direction, buffer]
        if name == "BASE_ADDR":
            stream.address = _with_half(stream.address, half == "MSB", value)
        elif name == "TILE_ADDR":
            stream.row = _with_half(stream.row, half == "MSB", value)
        elif name == "START":
            self.steps.append(self._transfer(direction == "LD", buffer, stream, index + 1, value))
            stream.loops["TILE"] = {}
        elif name.endswith("ITER"):
            stream.loops[name[:4]].setdefault(index, [1, 0])[0] = value + 1
        else:
            loop = stream.loops[name[:4]].setdefault(index, [1, 0])
            loop[1] = _with_half(loop[1], half == "MSB", value)

    def _transfer(self, is_load: bool, buffer: str, stream: _Stream, bits: int, request: int) -> Transfer:
        if bits not in (4, 8, 16, 32) or not buffer.startswith("VMEM"):
            raise ProgramError(f"moves {bits}-bit elements of {buffer}, which the SIMD unit can't do")
        lanes, dtype = self.config.lanes, element_type(bits)
        tiles, within = stream.walk("BASE", stream.address), stream.walk("TILE", 0)
        rows = _whole_rows(buffer, within.points * request * lanes, lanes * dtype.itemsize)
        _check_rows(buffer, stream.row, stream.row + rows - 1, self.config)
        return Transfer(is_load, buffer, tiles, within, request * lanes, dtype, rows, stream.row)

    def _operate(self, mnemonic: str, fields: Sequence[Any]) -> None:
        if mnemonic == "NOP" and not self.body:
            return
        if not self.counts or len(self.counts) != len(self.entries):
            raise ProgramError(f"runs {mnemonic} without a SET_ITER and a SET_INDEX for each loop")
        used = 0 if mnemonic == "NOP" else 2 if mnemonic in UNARY else 3
        operands = tuple(self._operand(2 * place, fields) for place in range(used))
        if operands and isinstance(operands[0], int):
            raise ProgramError(f"writes the result of {mnemonic} to IMM")
        self.steps.append(Operation(mnemonic, operands, self.formats, math.prod(self.counts), not self.done))
        self.done += 1
        if self.done >= self.body:
            self.counts, self.entries, self.body, self.done = [], [], 0, 0

    def _operand(self, at: int, fields: Sequence[Any]) -> Access | int:
        namespace, index = fields[at : at + 2]
        if namespace == "IMM":
            return self._register("IMM", namespace, index)
        entries = [entry[at : at + 2] for entry in self.entries]
        strides = tuple(self._register("STRIDE", *entry) for entry in entries)
        walk = Walk(self._register("BASE", *entries[-1]), tuple(self.counts), strides)
        _check_rows(namespace, *walk.bounds, self.config)
        return Access(namespace, walk)
