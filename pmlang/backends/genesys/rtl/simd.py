"""The SIMD unit and its transfers. It reads its group's words again for each pass, one a cycle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib import data, fifo, memory, wiring
from amaranth.lib.wiring import In, Out

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.isa import MEANINGS, UNARY, request_unit
from pmlang.backends.genesys.rtl.array import sum_port
from pmlang.backends.genesys.rtl.dma import BURSTS, BurstGenerator, rows_of, source_of
from pmlang.backends.genesys.rtl.lanes import (
    MEMORIES,
    OPERANDS,
    AluDecoder,
    Lane,
    OperandSequencer,
    lane_control,
)
from pmlang.backends.genesys.rtl.sizes import Sizes, bits_for
from pmlang.backends.genesys.rtl.units import (
    COUNT_BITS,
    DECODED,
    TILE_BITS,
    Ram,
    Unit,
    add,
    choose,
    drive,
    fields,
    is_any,
    matches,
    named,
    rotated,
    split,
)

_STREAMS = 4  # loads and stores, of each VMEM
_LOADS_IN_FLIGHT = 16  # at about ten words each, these cover the default latency
_LOOP_BITS = bits_for(isa.SIMD_LOOPS)


def is_transfer(word: Value, name: str) -> Value:
    return is_any(word, [f"LD_{name}", f"ST_{name}"])


def _is_store(word: Value) -> Value:
    return is_any(word, [mnemonic for mnemonic in isa.FORMATS if mnemonic.startswith("ST_")])


def _stream(m: Module, word: Value) -> Value:
    is_second = fields(word, "LD_START")[1] == isa.NAMESPACES.index("VMEM2")
    return named(m, "stream", Cat(is_second, _is_store(word)))


class StreamLoops(Unit):
    """The BASE or the TILE loops of every stream, in the order in which words first name them.

    It shows the stream of the present word: its number of loops, and the one at `place`.
    """

    def __init__(self, level: str) -> None:
        self.level = level
        ports = {"decoded": In(DECODED), "place": In(_LOOP_BITS), "count": Out(_LOOP_BITS + 1)}
        super().__init__(ports | {"last": Out(COUNT_BITS), "stride": Out(32)}, level)

    def build(self, m: Module) -> None:
        word, valid, stream = self.decoded.word, self.decoded.valid, _stream(m, self.decoded.word)
        is_high, _, index, value = fields(word, "LD_START")
        counts = Array(Signal(_LOOP_BITS + 1, name=f"count{number}") for number in range(_STREAMS))
        names = add(
            m,
            "names",
            memory.Memory(shape=data.ArrayLayout(len(index), isa.SIMD_LOOPS), depth=_STREAMS, init=[]),
        )
        loops = add(m, "loops", memory.Memory(shape=3 * 16, depth=_STREAMS * isa.SIMD_LOOPS, init=[]))
        known, naming = names.read_port(domain="comb"), names.write_port(granularity=1)
        shown, setting = loops.read_port(domain="comb"), loops.write_port(granularity=16)
        drive(m, known, addr=stream)
        drive(m, shown, addr=Cat(self.place, stream))
        drive(m, self, count=counts[stream], last=shown.data[:16], stride=shown.data[16:])

        hits = [((known.data[at] == index) & (self.count > at), at) for at in range(isa.SIMD_LOOPS)]
        place = named(m, "found", choose(hits, self.count))
        sets_count, sets_stride = (
            valid & is_transfer(word, f"CONFIG_{self.level}_LOOP_{name}") for name in ("ITER", "STRIDE")
        )
        parts = named(m, "parts", Cat(sets_count, sets_stride & ~is_high, sets_stride & is_high))
        is_new = named(m, "is_new", parts.any() & (place == self.count))
        drive(m, naming, addr=stream, data=index.replicate(isa.SIMD_LOOPS), en=is_new << place[:_LOOP_BITS])
        drive(
            m,
            setting,
            addr=Cat(place[:_LOOP_BITS], stream),
            data=Cat(Mux(is_set, value, 0) for is_set in parts),
        )
        drive(m, setting, en=parts | is_new.replicate(3))
        with m.If(self.decoded.clear):
            m.d.sync += [count.eq(0) for count in counts]
        with m.Elif(is_new):
            m.d.sync += counts[stream].eq(self.count + 1)
        if self.level == "TILE":
            with m.Elif(valid & is_transfer(word, "START")):
                m.d.sync += counts[stream].eq(0)


def vmem_access(sizes: Sizes) -> data.StructLayout:
    """`row_size` is the place of the elements' width in `sizes.element_bits`."""
    return data.StructLayout({"is_second": 1, "row_size": 2, "row": bits_for(sizes.vmem_rows)})


class Streams(Unit):
    """Runs the START that is `offered`: it finds the pass's address, a loop a cycle, and starts the DMA.

    The sequencer may go on once it is `accepted`. Loads follow one another; a store waits for all before it.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        ports = {"decoded": In(DECODED), "is_first_pass": In(1), "offered": In(1), "accepted": Out(1)}
        ports |= {"passes": Out(TILE_BITS), "is_idle": Out(1), "loads": Out(BURSTS), "stores": Out(BURSTS)}
        ports |= {"row_arrives": In(1), "is_last_row": In(1), "load": Out(vmem_access(sizes))}
        super().__init__(ports | {"pull": In(1), "is_stored": In(1), "store": Out(vmem_access(sizes))})

    def _settings(self, m: Module, name: str, width: int) -> Any:
        """The present stream's value of a setting that comes in halves."""
        word, registers = (
            self.decoded.word,
            [Signal(32, name=f"{name.lower()}{at}") for at in range(_STREAMS)],
        )
        is_high, _, _, value = fields(word, "LD_START")
        for number, register in enumerate(registers):
            with m.If(self.decoded.clear):
                m.d.sync += register[:width].eq(0)
            with m.Elif(self.decoded.valid & is_transfer(word, f"CONFIG_{name}") & (self._stream == number)):
                m.d.sync += register[:width].eq(
                    Mux(is_high, Cat(register[:16], value), Cat(value, register[16:]))
                )
        return Array(register[:width] for register in registers)[self._stream]

    def build(self, m: Module) -> None:
        sizes, word = self.sizes, self.decoded.word
        self._stream = stream = _stream(m, word)
        is_store, (_, _, last_bit, size) = stream[1], fields(word, "LD_START")
        base, first_row = (
            self._settings(m, "BASE_ADDR", 32),
            self._settings(m, "TILE_ADDR", bits_for(sizes.vmem_rows)),
        )
        step = Signal(_LOOP_BITS + 1)
        is_walking = Signal()
        is_storing = Signal()
        outer = add(m, "base_loops", StreamLoops("BASE"), decoded=self.decoded)
        inner = add(m, "tile_loops", StreamLoops("TILE"), decoded=self.decoded, place=step)
        drive(m, outer, place=outer.count - 1 - step)
        requests = add(m, "requests", BurstGenerator(sizes, isa.SIMD_LOOPS), start=self.accepted)
        access = Signal(vmem_access(sizes))
        loading = fifo.SyncFIFO(width=vmem_access(sizes).size, depth=_LOADS_IN_FLIGHT)
        widths = [(last_bit == bits - 1, bits) for bits in sizes.element_bits]
        drive(m, access, is_second=stream[0], row=first_row)
        drive(m, access, row_size=choose((is_it, code) for code, (is_it, _) in enumerate(widths)))
        add(m, "loading", loading, w_data=access, w_en=self.accepted & ~is_store)
        m.d.comb += self.is_idle.eq(~is_storing & ~loading.r_rdy)

        # Each transfer of the pass has its own counters, which hold the indices of its BASE loops.
        pointer = Signal(bits_for(sizes.block_words))
        carry = Signal()
        points = Signal(TILE_BITS)
        counts_loop = named(m, "counts_loop", is_walking & (step < outer.count))
        next_pointer = named(m, "next_pointer", Mux(self.decoded.clear, 0, pointer + counts_loop))
        counters = add(m, "counters", Ram(COUNT_BITS, sizes.block_words), read=1, read_address=next_pointer)
        index = named(m, "index", Mux(self.is_first_pass, 0, counters.read_data))
        wraps = carry & (index == outer.last)
        drive(
            m,
            counters,
            write_mask=counts_loop,
            write_address=pointer,
            write_data=Mux(wraps, 0, index + carry),
        )
        m.d.sync += pointer.eq(next_pointer)
        m.d.comb += self.accepted.eq(is_walking & (step >= outer.count) & (step >= inner.count))

        may_start = Mux(is_store, self.is_idle, ~is_storing & loading.w_rdy & ~requests.bursts.valid)
        with m.If(self.offered & ~is_walking & may_start):
            unit = choose((is_it, request_unit(sizes.lanes, bits)) for is_it, bits in widths)
            m.d.sync += [is_walking.eq(1), step.eq(0), carry.eq(1), points.eq(1), requests.address.eq(base)]
            m.d.sync += [requests.request.eq(size * unit), requests.row_size.eq(access.row_size)]
            m.d.sync += [last.eq(0) for last in requests.lasts]
        with m.Elif(self.accepted):
            m.d.sync += [is_walking.eq(0), is_storing.eq(is_store), self.store.eq(access)]
            m.d.sync += self.passes.eq(Mux(points > self.passes, points, self.passes))
        with m.Elif(is_walking):
            m.d.sync += step.eq(step + 1)
            with m.If(counts_loop):
                m.d.sync += requests.address.eq(requests.address + index * outer.stride)
                m.d.sync += [carry.eq(wraps), points.eq(points * (outer.last + 1))]
            for level, (last, stride) in enumerate(zip(requests.lasts, requests.strides)):
                with m.If((step == level) & (step < inner.count)):
                    m.d.sync += [last.eq(inner.last), stride.eq(inner.stride)]
        with m.If(self.decoded.clear):
            m.d.sync += self.passes.eq(0)

        for port, is_used in ((self.loads, ~is_storing), (self.stores, is_storing)):
            drive(
                m,
                port,
                **{
                    name: getattr(requests.bursts, name)
                    for name in ("address", "size", "is_last", "row_size")
                },
            )
            drive(m, port, valid=requests.bursts.valid & is_used)
        drive(m, requests.bursts, ready=self.loads.ready | self.stores.ready)
        with m.If(self.is_stored):
            m.d.sync += is_storing.eq(0)
        with m.If(self.pull):
            m.d.sync += self.store.row.eq(self.store.row + 1)
        oldest = vmem_access(sizes)(loading.r_data)
        arrived = Signal(bits_for(sizes.vmem_rows))
        drive(m, self.load, is_second=oldest.is_second, row_size=oldest.row_size, row=oldest.row + arrived)
        with m.If(self.row_arrives):
            m.d.comb += loading.r_en.eq(self.is_last_row)
            m.d.sync += arrived.eq(Mux(self.is_last_row, 0, arrived + 1))


_EXECUTED = (*MEANINGS, "TRANSPOSE")
_ENTRIES = 32  # in each memory's table of iterators


def _operands(word: Value) -> list[tuple[Value, Value]]:
    """The namespace and the index of each."""
    parts = fields(word, "ADD")
    return list(zip(parts[::2], parts[1::2]))


def _one_hot(namespace: Value) -> Value:
    return Cat(namespace == isa.NAMESPACES.index(name) for name in MEMORIES)


class SimdTables(Unit):
    """The iterators, immediates, formats and loops that a pass's words have set so far.

    A new loop shifts in as the innermost, and `ends_instruction` clears the nest after its body.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, row, loops = sizes, sizes.simd_row_bits, isa.SIMD_LOOPS
        ports = {
            "decoded": In(DECODED),
            "ends_instruction": In(1),
            "has_body": Out(1),
            "formats": Out(8).array(3),
        }
        ports |= {"lasts": Out(COUNT_BITS).array(loops), "bases": Out(row).array(OPERANDS)}
        ports |= {"strides": Out(row).array(OPERANDS, loops), "immediates": Out(32).array(OPERANDS - 1)}
        super().__init__(ports)

    def _takes(self, *mnemonics: str) -> Value:
        return self.decoded.valid & is_any(self.decoded.word, mnemonics)

    def _iterators(self, m: Module, kind: str) -> list[Value]:
        """Each operand's entry. Rows have at most 16 bits, so a HIGH word changes none."""
        word, bits = self.decoded.word, self.sizes.simd_row_bits
        table = add(
            m, f"{kind.lower()}_table", memory.Memory(shape=bits, depth=len(MEMORIES) * _ENTRIES, init=[])
        )
        operands, readers = _operands(word), [table.read_port(domain="comb") for _ in range(OPERANDS)]
        for reader, (namespace, index) in zip(readers, operands):
            drive(m, reader, addr=Cat(index, _one_hot(namespace)[1:]))
        writes = (
            self._takes(f"{kind}_SIGN_EXT", f"{kind}_LOW", f"{kind}_ZEROFILL")
            & _one_hot(operands[0][0]).any()
        )
        drive(m, table.write_port(), addr=readers[0].addr, data=fields(word, "BASE_LOW")[-1], en=writes)
        return [reader.data for reader in readers]

    def _immediates(self, m: Module) -> None:
        word, count = self.decoded.word, self.sizes.immediates
        table = add(m, "imm", memory.Memory(shape=32, depth=max(count, 2), init=[]))
        is_set = Signal(count)
        for port, (_, index) in zip(self.immediates, _operands(word)[1:]):
            reader = table.read_port(domain="comb")
            m.d.comb += [reader.addr.eq(index), port.eq(reader.data)]
        _, slot, value = fields(word, "SET_IMM_LOW")
        low, high, whole = (
            self._takes(mnemonic) for mnemonic in ("SET_IMM_LOW", "SET_IMM_HIGH", "IMM_SIGN_EXT")
        )
        # The first half that a pass sets makes the other 0.
        writes_both = whole | (low | high) & ~is_set.bit_select(slot, 1)
        halves = Cat(Mux(high, 0, value), choose([(high, value), (whole, value[-1].replicate(16))]))
        drive(
            m,
            table.write_port(granularity=16),
            addr=slot,
            data=halves,
            en=Cat(low, high) | writes_both.replicate(2),
        )
        m.d.sync += is_set.eq(Mux(self.decoded.clear, 0, is_set | (low | high | whole) << slot))

    def build(self, m: Module) -> None:
        word = self.decoded.word
        body = Signal(COUNT_BITS)
        bases, strides, count = (
            self._iterators(m, "BASE"),
            self._iterators(m, "STRIDE"),
            fields(word, "SET_ITER")[-1],
        )
        self._immediates(m)

        def shift_in(registers: Sequence[Signal], value: Value) -> None:
            m.d.sync += [register.eq(inner) for register, inner in zip(registers, [*registers[1:], value])]

        m.d.comb += self.has_body.eq(body != 0)
        with m.If(self.decoded.clear | self.ends_instruction & (body <= 1)):
            m.d.sync += [body.eq(0), *(last.eq(0) for last in self.lasts)]
        with m.Elif(self.ends_instruction):
            m.d.sync += body.eq(body - 1)
        with m.Elif(self._takes("SET_INST")):
            m.d.sync += body.eq(count)
        with m.Elif(self._takes("SET_ITER")):
            shift_in(self.lasts, count - 1)
        with m.If(self._takes("SET_INDEX")):
            m.d.sync += [port.eq(base) for port, base in zip(self.bases, bases)]
            for row, stride in zip(self.strides, strides):
                shift_in(row, stride)
        with m.If(self.decoded.clear):
            m.d.sync += [port.eq(self.sizes.accumulator_bits // 2) for port in self.formats]
        with m.Elif(self._takes("DTYPE_CFG")):
            m.d.sync += [port.eq(bits) for port, bits in zip(self.formats, fields(word, "DTYPE_CFG")[1:])]


class Transposer(Unit):
    """Moves a square of rows by its diagonals, so that every bank gives and takes one element a cycle.

    At step s, lane l reads row l + s. Lane l + s then writes that element to row l, all modulo the lanes.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.lanes, row, width = sizes.lanes, sizes.simd_row_bits, sizes.accumulator_bits
        ports = {"start": In(1), "stop": In(1), "reads": In(1), "writes": In(1), "is_active": Out(1)}
        ports |= {"read_stride": In(row), "write_stride": In(row), "diagonal": In(width).array(self.lanes)}
        ports |= {name: Out(row).array(self.lanes) for name in ("read_offsets", "write_offsets")}
        super().__init__(ports | {"turned": Out(width).array(self.lanes)})

    def build(self, m: Module) -> None:
        lanes = self.lanes
        width = len(self.diagonal[0])
        turn = Signal(range(self.lanes))
        drive(m, self, turned=split(named(m, "row", rotated(Cat(self.diagonal), turn, width)), width))
        with m.If(self.start | self.stop):
            m.d.sync += [self.is_active.eq(self.start), turn.eq(0)]
        with m.Elif(self.writes & self.is_active):
            m.d.sync += turn.eq(Mux(turn == 0, lanes - 1, turn - 1))
        rings = (
            (self.read_offsets, self.read_stride, self.reads, 1),
            (self.write_offsets, self.write_stride, self.writes, -1),
        )
        for offsets, stride, moves, direction in rings:
            with m.If(self.start):
                m.d.sync += [offset.eq(lane * stride) for lane, offset in enumerate(offsets)]
            with m.Elif(self.stop):
                m.d.sync += [offset.eq(0) for offset in offsets]
            with m.Elif(moves):
                m.d.sync += [
                    offset.eq(offsets[(lane + direction) % lanes]) for lane, offset in enumerate(offsets)
                ]


class SimdUnit(Unit):
    """Runs the words from `first_word` once for each of the array's tiles, or else of its streams' tiles.

    `word` is the one at the `address` of the cycle before. It may read the tiles of OBUF that are `stored`,
    and counts those that it has `released`.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, address = sizes, bits_for(sizes.block_words)
        ports = {"start": In(1), "first_word": In(address), "address": Out(address), "word": In(32)}
        ports |= {"has_array": In(1), "has_tiles": In(1), "computed": In(TILE_BITS), "stored": In(TILE_BITS)}
        ports |= {"released": Out(TILE_BITS), "obuf": Out(sum_port(sizes)).array(sizes.lanes)}
        ports |= {"sums": In(sizes.accumulator_bits).array(sizes.lanes)}
        ports |= {"loads": Out(BURSTS), "rows": In(rows_of(sizes.sum_bytes))}
        ports |= {"stores": Out(BURSTS), "source": Out(source_of(sizes.sum_bytes))}
        super().__init__(
            ports | dict.fromkeys(("is_busy", "is_computing", "overflow", "is_undefined"), Out(1))
        )

    def build(self, m: Module) -> None:
        sizes = self.sizes
        word = self.word
        decoded = DECODED.create()
        is_running = Signal()
        passes_done = Signal(TILE_BITS)
        counter = Signal.like(self.address)
        tables = add(m, "tables", SimdTables(sizes), decoded=decoded)
        streams = add(m, "streams", Streams(sizes), decoded=decoded, is_first_pass=passes_done == 0)
        operands = add(m, "operands", OperandSequencer(sizes))
        begins = Signal()
        drive(m, streams, row_arrives=self.rows.valid, is_last_row=self.rows.is_last)
        drive(m, streams, pull=self.source.pull, is_stored=self.source.is_done)
        wiring.connect(m, streams.loads, wiring.flipped(self.loads))
        wiring.connect(m, streams.stores, wiring.flipped(self.stores))

        is_executed = named(m, "is_executed", is_any(word, _EXECUTED))
        is_instruction = is_executed | matches(word, "NOP") & tables.has_body
        is_start, is_end = is_transfer(word, "START"), matches(word, "SYNC_INST", "SIMD", "END")
        frees = named(m, "frees", is_end & (self.released == passes_done))
        has_tile = named(m, "has_tile", ~self.has_array | (self.stored > passes_done))
        reads_sums = self._issue(m, tables, operands, is_executed, begins)
        with m.If(
            is_running & is_instruction & ~self.is_computing & streams.is_idle & (has_tile | ~reads_sums)
        ):
            m.d.comb += begins.eq(1)
            m.d.sync += self.is_computing.eq(1)
        with m.Elif(operands.is_done):
            m.d.sync += self.is_computing.eq(0)
        is_over = choose(
            [(is_instruction, operands.is_done), (is_start, streams.accepted), (frees, has_tile)], 1
        )
        ends_pass = decoded.valid & matches(word, "SYNC_INST", "SIMD", "END", "EXEC")
        drive(m, decoded, word=word, valid=is_running & is_over, clear=self.start | ends_pass)
        drive(m, streams, offered=is_running & is_start)
        drive(m, tables, ends_instruction=operands.is_done)
        m.d.comb += self.address.eq(Mux(decoded.clear, self.first_word, counter + decoded.valid))
        m.d.sync += counter.eq(self.address)

        follows = passes_done + 1
        has_more = Mux(self.has_array, self.has_tiles | (self.computed > follows), streams.passes > follows)
        with m.If(self.start):
            m.d.sync += [is_running.eq(1), passes_done.eq(0), self.released.eq(0)]
        with m.If(decoded.valid & frees):
            m.d.sync += self.released.eq(follows)
        with m.If(ends_pass):
            m.d.sync += [is_running.eq(has_more), passes_done.eq(follows)]
        undefined = [
            name for name in isa.FORMATS if name.startswith("PERM") or name in isa.ARITHMETIC - set(MEANINGS)
        ]
        drive(
            m, self, is_busy=is_running | ~streams.is_idle, is_undefined=is_running & is_any(word, undefined)
        )
        self._lanes(m, tables, streams, operands, begins)

    def _issue(
        self, m: Module, tables: SimdTables, operands: OperandSequencer, is_executed: Value, begins: Value
    ) -> Value:
        """Shows the sequencer the present instruction, and gives whether that reads OBUF."""
        word, transposes = self.word, matches(self.word, "TRANSPOSE")
        is_read = [matches(word, "MACC"), is_executed, is_executed & ~is_any(word, [*UNARY, "TRANSPOSE"])]
        namespaces = [namespace for namespace, _ in _operands(word)]
        memories = [Mux(reads, _one_hot(namespace), 0) for reads, namespace in zip(is_read, namespaces)]
        # The transposer's offsets take the place of the innermost strides.
        strides = [[*row[:-1], Mux(transposes, 0, row[-1])] for row in tables.strides]
        drive(
            m,
            operands,
            start=begins,
            always_reads=transposes,
            lasts=tables.lasts,
            bases=tables.bases,
            strides=strides,
        )
        drive(m, operands, memories=memories, target=Mux(is_executed, _one_hot(namespaces[0]), 0))
        drive(
            m,
            operands,
            is_immediate=Cat(namespace == isa.NAMESPACES.index("IMM") for namespace in namespaces),
        )
        drive(m, operands, immediates=[0, *tables.immediates])
        return Cat(memory[0] for memory in operands.memories).any()

    def _lanes(
        self, m: Module, tables: SimdTables, streams: Streams, operands: OperandSequencer, begins: Value
    ) -> None:
        """Transfers and instructions never run together, so they share the VMEMs' ports."""
        sizes = self.sizes
        width = self.sizes.accumulator_bits
        issued = operands.flow
        flow = lane_control(self.sizes).create()
        load, store, arrives, pull = streams.load, streams.store, self.rows.valid, self.source.pull
        decoder = add(
            m, "alu_decoder", AluDecoder(sizes), start=begins, word=self.word, formats=tables.formats
        )
        transposer = add(m, "transposer", Transposer(sizes), start=begins & matches(self.word, "TRANSPOSE"))
        drive(m, transposer, stop=operands.is_done, reads=issued.reads.any(), writes=issued.writes.any())
        drive(m, transposer, read_stride=tables.strides[1][-1], write_stride=tables.strides[0][-1])
        drive(m, flow, old=issued.old, a=issued.a, b=issued.b)
        drive(m, flow, reads=Mux(pull, Cat(0, ~store.is_second, store.is_second), issued.reads))
        drive(m, flow, read_rows=[Mux(pull, store.row, row) for row in issued.read_rows])
        drive(m, flow, writes=Mux(arrives, Cat(0, ~load.is_second, load.is_second), issued.writes))
        drive(m, flow, write_row=Mux(arrives, load.row, issued.write_row))

        def by_width(access: Any, value: Any) -> Value:
            return choose(
                (access.row_size == code, value(bits)) for code, bits in enumerate(sizes.element_bits)
            )

        lanes, stored = [add(m, f"lane{number}", Lane(sizes)) for number in range(sizes.lanes)], []
        for number, lane in enumerate(lanes):
            offset, loaded = transposer.read_offsets[number], Signal(width, name=f"loaded{number}")
            m.d.comb += loaded.eq(
                by_width(load, lambda bits, at=number: self.rows.data.word_select(at, bits).as_signed())
            )
            drive(m, lane, flow=flow, control=decoder.control, sum=self.sums[number])
            drive(m, lane, read_offset=offset, write_offset=transposer.write_offsets[number])
            drive(
                m,
                lane,
                takes_given=arrives | transposer.is_active,
                given=Mux(arrives, loaded, transposer.turned[number]),
            )
            drive(
                m,
                self.obuf[number],
                enable=issued.reads[0],
                half=self.released[0],
                row=issued.read_rows[0] + offset,
            )
            stored.append(named(m, f"stored{number}", Mux(store.is_second, lane.banks[1], lane.banks[0])))
        drive(m, transposer, diagonal=[lane.first_source for lane in lanes])
        drive(m, self.source, data=by_width(store, lambda bits: Cat(value[:bits] for value in stored)))
        m.d.comb += self.overflow.eq(Cat(lane.overflow for lane in lanes).any())
