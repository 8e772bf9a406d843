"""The SIMD unit's transfers: four streams' tables, and the addresses that they give in each pass."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Array, Cat, Module, Mux, Signal, Value
from amaranth.lib import data, fifo, memory
from amaranth.lib.wiring import In, Out

from pmlang.backends.genesys.architecture import isa
from pmlang.backends.genesys.conventions import request_unit
from pmlang.backends.genesys.rtl.dma import BURSTS, BurstGenerator
from pmlang.backends.genesys.rtl.loops import COUNT_BITS, DECODED
from pmlang.backends.genesys.rtl.sizes import Sizes, bits_for
from pmlang.backends.genesys.rtl.units import TILE_BITS, Ram, Unit, add, choose, drive, fields, is_any, named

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
