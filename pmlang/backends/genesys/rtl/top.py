"""Fetch and decode, and the whole accelerator."""

from __future__ import annotations

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from pmlang.backends.genesys.rtl.array import StepSequencer, SystolicArray
from pmlang.backends.genesys.rtl.buffers import (
    Prefetcher,
    SumLoader,
    SumStorer,
    WeightWriter,
    WideBuffer,
    fill_address,
    request_size,
)
from pmlang.backends.genesys.rtl.dma import (
    BURSTS,
    BurstGenerator,
    ReadDma,
    WriteDma,
    read_channels,
    rows_of,
    write_channels,
)
from pmlang.backends.genesys.rtl.simd import SimdUnit
from pmlang.backends.genesys.rtl.sizes import Sizes, bits_for
from pmlang.backends.genesys.rtl.units import (
    DECODED,
    Unit,
    add,
    drive,
    fields,
    halves_of,
    is_decoded,
    matches,
    setting,
    value_of,
    was_seen,
)
from pmlang.backends.genesys.simulator.timing import READ_PORTS, WRITE_PORTS

_HOST_PORTS = {
    "start": In(1),
    "entry_address": In(32),
    "entry_words": In(16),
    "pause": In(1),
    "done": Out(1),
    "paused": Out(1),
    "fault": Out(1),
}


class Controller(Unit):
    """Fetches each block while the one before it runs, shows its words to the tables, and starts its units.

    It skips the SIMD group, whose words the SIMD unit then reads through `simd_address` and `word`.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, address = sizes, bits_for(sizes.block_words)
        ports = {"bursts": Out(BURSTS), "rows": In(rows_of(sizes.bus_bytes)), "decoded": Out(DECODED)}
        ports |= {
            "first_simd_word": Out(address),
            "simd_address": In(address),
            "is_working": In(1),
            "has_error": In(1),
        }
        super().__init__(
            _HOST_PORTS | ports | dict.fromkeys(("has_array", "has_simd", "starts_block"), Out(1))
        )

    def build(self, m: Module) -> None:
        sizes, decoded, word = self.sizes, self.decoded, self.decoded.word
        words = add(
            m, "words", WideBuffer("instr_mem", 4, sizes.bus_bytes // 4, sizes.block_words), rows=self.rows
        )
        fetch = add(m, "fetch", BurstGenerator(sizes, 1))
        wiring.connect(m, fetch.bursts, wiring.flipped(self.bursts))
        link = halves_of(m, decoded, "link", 32, "SET_BASE_ADDR", "IMEM")
        link_words = value_of(m, decoded, "link_words", "LD_ST", None, "IMEM")
        is_last = value_of(m, decoded, "is_last", "BLOCK_END").any()
        is_fetching = Signal()
        counter = Signal(17)
        fetched_words = Signal(16)
        block_words = Signal(16)
        next_counter = Signal(17)
        starts_simd = is_decoded(decoded, "SYNC_INST", "SIMD", "START")
        first_simd_word = setting(
            m, decoded, "simd_start", len(self.first_simd_word), (starts_simd, counter + 1)
        )
        drive(
            m,
            self,
            first_simd_word=first_simd_word,
            has_simd=was_seen(m, decoded, "saw_simd", "SYNC_INST", "SIMD"),
        )
        drive(m, self, has_array=was_seen(m, decoded, "saw_array", "SYNC_INST", "SYSTOLIC_ARRAY"))
        drive(m, words, row=self.simd_address)
        m.d.comb += [word.eq(words.data), fetch.request.eq(4 * fetched_words)]
        m.d.sync += counter.eq(next_counter)

        def start_fetch(address: Signal, length: Signal) -> None:
            m.d.comb += [fetch.start.eq(1), fetch.address.eq(address)]
            m.d.sync += [is_fetching.eq(1), fetched_words.eq(length)]

        with m.If(self.rows.valid & self.rows.is_last):
            m.d.sync += is_fetching.eq(0)
        half = Signal()
        drive(m, words, half=half)
        with m.FSM():
            with m.State("IDLE"):
                m.d.comb += self.done.eq(1)
                with m.If(self.start & self.paused):
                    m.next = "CLEAR"
                with m.Elif(self.start):
                    start_fetch(self.entry_address, self.entry_words)
                    m.d.comb += words.clear.eq(1)
                    m.d.sync += half.eq(0)
                    m.next = "FETCH"
            with m.State("FETCH"), m.If(~is_fetching):
                m.next = "CLEAR"
            with m.State("CLEAR"):
                m.d.comb += [decoded.clear.eq(1), words.row.eq(0)]
                m.d.sync += [block_words.eq(fetched_words), self.paused.eq(0)]
                m.next = "DECODE"
            with m.State("DECODE"):
                skipped = Mux(starts_simd, fields(word, "SYNC_INST")[-1], 0)
                m.d.comb += [
                    decoded.valid.eq(1),
                    next_counter.eq(counter + skipped + 1),
                    words.row.eq(next_counter),
                ]
                with m.If(counter >= block_words):
                    m.d.sync += self.fault.eq(1)
                with m.Elif(matches(word, "BLOCK_END")):
                    m.next = "LAUNCH"
            with m.State("LAUNCH"):
                m.d.comb += self.starts_block.eq(1)
                with m.If(~is_last):
                    start_fetch(link, link_words)
                m.next = "RUN"
            with m.State("RUN"), m.If(~self.is_working & ~is_fetching):
                m.d.sync += [half.eq(~half), self.paused.eq(~is_last & self.pause)]
                with m.If(is_last | self.pause):
                    m.next = "IDLE"
                with m.Else():
                    m.next = "CLEAR"
        with m.If(self.has_error):
            m.d.sync += self.fault.eq(1)


def _port_name(port: str) -> str:
    return port.split()[1].lower()


class Top(Unit):
    """The accelerator. A pulse on `start` runs the block of `entry_words` at `entry_address`, and the rest.

    With `pause` it is `done` and `paused` after each block but the last, and `start` goes on from there.
    `fault` stays high until reset. `overflow` says that a sum wrapped or a lane saturated since `start`.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        axi = {f"m_axi_{name}": port for name, port in (read_channels(sizes) | write_channels(sizes)).items()}
        status = {"cycles": Out(64), "overflow": Out(1), "activity": Out(3)}
        super().__init__(_HOST_PORTS | {"read_window": In(16)} | status | axi)

    def build(self, m: Module) -> None:
        sizes, vector = self.sizes, self.sizes.vector_bytes
        row_sizes = {
            "simd": [sizes.lanes * bits // 8 for bits in sizes.element_bits],
            "obuf": [sizes.sum_bytes],
            "ibuf": [sizes.group * vector],
            "bbuf": [sizes.sum_bytes],
            "wbuf": [sizes.group * vector, vector],
            "imem": [sizes.bus_bytes],
        }
        reads, writes = (
            {name: row_sizes[name] for name in map(_port_name, ports)} for ports in (READ_PORTS, WRITE_PORTS)
        )
        reader = add(m, "read_dma", ReadDma(sizes, reads), window=self.read_window)
        writer = add(m, "write_dma", WriteDma(sizes, writes))
        control = add(m, "controller", Controller(sizes), rows=reader.imem_rows)
        outside = [
            ("", control, _HOST_PORTS),
            ("m_axi_", reader.axi, read_channels(sizes)),
            ("m_axi_", writer.axi, write_channels(sizes)),
        ]
        for prefix, inner, ports in outside:
            for name, port in ports.items():
                ours, theirs = getattr(self, prefix + name), getattr(inner, name)
                m.d.comb += theirs.eq(ours) if port.flow == In else ours.eq(theirs)

        decoded, starts_array = control.decoded, control.starts_block & control.has_array
        common = {"decoded": decoded, "start": starts_array}
        steps = add(m, "step_sequencer", StepSequencer(sizes), **common)
        weights = add(m, "weight_writer", WeightWriter(sizes), decoded=decoded, rows=reader.wbuf_rows)
        requests = {
            "IBUF": request_size(m, decoded, "LD", "IBUF") * vector,
            "WBUF": weights.request,
            "BBUF": request_size(m, decoded, "LD", "BBUF") * sizes.lanes,
        }
        prefetchers = {}
        for buffer, request in requests.items():
            name, rows = buffer.lower(), getattr(reader, f"{buffer.lower()}_rows")
            prefetchers[buffer] = prefetcher = add(
                m, f"{name}_prefetcher", Prefetcher(sizes, buffer), **common
            )
            drive(
                m, prefetcher, computed=steps.computed, request=request, has_arrived=rows.valid & rows.is_last
            )
            wiring.connect(m, prefetcher.bursts, getattr(reader, f"{name}_bursts"))
        drive(m, prefetchers["WBUF"], row_size=weights.row_size)
        ibuf = add(m, "ibuf", WideBuffer("ibuf", vector, sizes.group, sizes.ibuf_rows), clear=decoded.clear)
        drive(m, ibuf, rows=reader.ibuf_rows, half=prefetchers["IBUF"].half, row=steps.input_row)

        # A tile's half of OBUF passes from the loader to the array, the storer and the SIMD unit, by counts.
        simd = add(
            m, "simd", SimdUnit(sizes), start=control.starts_block & control.has_simd, word=decoded.word
        )
        storer = add(m, "sum_storer", SumStorer(sizes), **common, computed=steps.computed)
        released = Mux(control.has_simd, simd.released, storer.stored)
        loader = add(m, "sum_loader", SumLoader(sizes), **common, stored=storer.stored, released=released)
        has_half = (loader.loaded > steps.computed) & (released + 1 >= steps.computed)
        drive(m, steps, ready=has_half & Cat(prefetcher.ready for prefetcher in prefetchers.values()).all())
        drive(m, steps, weight_half=prefetchers["WBUF"].half, first_weight_row=weights.first_row)
        drive(m, steps, bias_half=prefetchers["BBUF"].half, has_bias=prefetchers["BBUF"].request != 0)
        drive(m, loader, rows=reader.obuf_rows)
        drive(m, storer, pull=writer.obuf_source.pull, is_done=writer.obuf_source.is_done)

        array = add(m, "array", SystolicArray(sizes), read=steps.read, step=steps.step, inputs=ibuf.data)
        drive(
            m,
            array,
            writes=weights.writes,
            columns=weights.columns,
            simd=simd.obuf,
            loaded=reader.obuf_rows.data,
        )
        drive(m, array, writes_bias=reader.bbuf_rows.valid, biases=reader.bbuf_rows.data)
        drive(
            m, array, bias_address=fill_address(m, "bias", reader.bbuf_rows, decoded.clear, sizes.bbuf_rows)
        )
        drive(m, array.load, enable=reader.obuf_rows.valid, half=loader.loaded[0], row=loader.row)
        drive(m, array.store, enable=writer.obuf_source.pull, half=storer.stored[0], row=storer.row)
        drive(m, writer.obuf_source, data=array.stored)
        drive(m, steps, ends_tile=array.ends_tile)
        drive(
            m,
            simd,
            first_word=control.first_simd_word,
            has_array=control.has_array,
            has_tiles=steps.has_tiles,
        )
        drive(
            m,
            simd,
            computed=steps.computed,
            stored=storer.stored,
            sums=array.simd_data,
            rows=reader.simd_rows,
        )
        for ends in (
            (control.bursts, reader.imem_bursts),
            (loader.bursts, reader.obuf_bursts),
            (storer.bursts, writer.obuf_bursts),
            (simd.loads, reader.simd_bursts),
            (simd.stores, writer.simd_bursts),
            (simd.source, writer.simd_source),
        ):
            wiring.connect(m, *ends)

        drive(m, control, is_working=steps.has_tiles | (storer.stored != steps.computed) | simd.is_busy)
        drive(
            m,
            control,
            simd_address=simd.address,
            has_error=reader.has_error | writer.has_error | simd.is_undefined,
        )
        is_draining = writer.is_busy | control.has_array & simd.is_computing
        drive(
            m,
            self,
            activity=Cat(
                reader.is_busy, Mux(control.has_array, steps.is_computing, simd.is_computing), is_draining
            ),
        )
        with m.If(~self.done):
            m.d.sync += [
                self.cycles.eq(self.cycles + 1),
                self.overflow.eq(self.overflow | array.overflow | simd.overflow),
            ]
        with m.Elif(self.start):
            m.d.sync += self.overflow.eq(0)
