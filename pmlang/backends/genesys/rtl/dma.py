"""The DMA: strided transfers as AXI4 bursts, and the gearboxes between bus words and rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, fifo, wiring
from amaranth.lib.wiring import In, Out

from pmlang.backends.genesys.rtl.sizes import BURST_WORDS, Sizes, bits_for
from pmlang.backends.genesys.rtl.units import (
    COUNT_BITS,
    AddressGenerator,
    Unit,
    add,
    choose,
    drive,
    least,
    low_bits,
    named,
    rotated,
)

_SIZE_BITS = 11  # for the bytes of a burst on the widest bus
# `row_size` says which of the port's sizes of row the transfer has.
BURSTS = wiring.Signature(
    {
        "valid": Out(1),
        "ready": In(1),
        "address": Out(32),
        "size": Out(_SIZE_BITS),
        "is_last": Out(1),
        "row_size": Out(2),
    }
)
_ADDRESS_CHANNEL = {
    "valid": Out(1),
    "ready": In(1),
    "addr": Out(32),
    "len": Out(8),
    "size": Out(3),
    "burst": Out(2),
}
_INCREMENTING = 1  # AXI's code for the kind of burst


def read_channels(sizes: Sizes) -> dict[str, Any]:
    words = {
        "rvalid": In(1),
        "rready": Out(1),
        "rdata": In(8 * sizes.bus_bytes),
        "rresp": In(2),
        "rlast": In(1),
    }
    return {f"ar{name}": port for name, port in _ADDRESS_CHANNEL.items()} | words


def write_channels(sizes: Sizes) -> dict[str, Any]:
    words = {
        "wvalid": Out(1),
        "wready": In(1),
        "wdata": Out(8 * sizes.bus_bytes),
        "wstrb": Out(sizes.bus_bytes),
    }
    ending = {"wlast": Out(1), "bvalid": In(1), "bready": Out(1), "bresp": In(2)}
    return {f"aw{name}": port for name, port in _ADDRESS_CHANNEL.items()} | words | ending


def rows_of(size: int) -> wiring.Signature:
    """Rows of `size` bytes from the read DMA. A scratchpad takes one in any cycle."""
    return wiring.Signature({"valid": Out(1), "is_last": Out(1), "data": Out(8 * size)})


def source_of(size: int) -> wiring.Signature:
    """Rows for the write DMA. Each comes a cycle after `pull`, and stays until the next."""
    return wiring.Signature({"pull": In(1), "data": Out(8 * size), "is_done": In(1)})


class BurstGenerator(Unit):
    """Walks a transfer's loops from `address`, and cuts the request at each point into bursts."""

    def __init__(self, sizes: Sizes, loops: int) -> None:
        self.span, self.loops = BURST_WORDS * sizes.bus_bytes, loops
        self.request_bits = COUNT_BITS + bits_for(sizes.lanes**2)
        ports = {"start": In(1), "address": In(32), "request": In(self.request_bits), "row_size": In(2)}
        ports |= {"lasts": In(COUNT_BITS).array(loops), "strides": In(32).array(loops)}
        super().__init__(ports | {"bursts": Out(BURSTS)}, f"{loops}loops")

    def build(self, m: Module) -> None:
        points = add(m, "points", AddressGenerator(self.loops, [32]), start=self.start, lasts=self.lasts)
        drive(m, points.walks[0], base=self.address, strides=self.strides)
        sent = Signal(self.request_bits)
        address = named(m, "burst_address", (points.walks[0].position + sent)[:32])
        left = named(m, "left", (self.request - sent)[: self.request_bits])
        room = named(m, "room", (self.span - address[: bits_for(self.span)])[:_SIZE_BITS])
        ends_request, size = left <= room, least(left, room)
        drive(m, self.bursts, valid=points.valid, address=address, size=size, row_size=self.row_size)
        drive(m, self.bursts, is_last=points.is_last & ends_request)
        with m.If(self.bursts.valid & self.bursts.ready):
            m.d.comb += points.advance.eq(ends_request)
            m.d.sync += sent.eq(Mux(ends_request, 0, sent + room))


def _send_address(m: Module, axi: Any, channel: str, sizes: Sizes, burst: dict[str, Any], go: Any) -> Any:
    """Puts a burst on the AR or the AW channel, and gives its number of words."""
    port = {name: getattr(axi, channel + name) for name in _ADDRESS_CHANNEL}
    shift = bits_for(sizes.bus_bytes)
    last_word = named(m, "last_word", (burst["address"][:shift] + burst["size"] - 1)[shift:_SIZE_BITS])
    m.d.comb += [port["size"].eq(shift), port["burst"].eq(_INCREMENTING)]
    with m.If(go):
        m.d.sync += [port["valid"].eq(1), port["len"].eq(last_word)]
        m.d.sync += port["addr"].eq(burst["address"][shift:].shift_left(shift))
    with m.Elif(port["ready"]):
        m.d.sync += port["valid"].eq(0)
    return last_word + 1


def _chosen_burst(m: Module, ports: Sequence[Any], conditions: Sequence[Any]) -> dict[str, Any]:
    def chosen(name: str) -> Any:
        return named(m, f"chosen_{name}", choose(zip(conditions, (getattr(port, name) for port in ports))))

    return {name: chosen(name) for name in ("address", "size", "is_last", "row_size")}


def _burst_queue(
    m: Module, sizes: Sizes, depth: int, burst: dict[str, Any], port: Any, go: Any
) -> tuple[Any, Any]:
    """The bursts whose addresses are sent and whose data isn't, and the oldest of them."""
    shift = bits_for(sizes.bus_bytes)
    layout = data.StructLayout({"offset": shift, "size": _SIZE_BITS, "is_last": 1, "row_size": 2, "port": 3})
    kind = fifo.SyncFIFOBuffered if depth > 4 else fifo.SyncFIFO
    entry = Cat(burst["address"][:shift], burst["size"], burst["is_last"], burst["row_size"], port)
    queue = add(m, "queue", kind(width=layout.size, depth=depth), w_data=entry, w_en=go)
    return queue, layout(queue.r_data)


class ReadDma(Unit):
    """Serves its ports' bursts, the first port's first, and gathers the bus words into each port's rows.

    It keeps `window` words in flight, and handles a bus word or a row a cycle, whichever is slower.
    """

    def __init__(self, sizes: Sizes, row_sizes: dict[str, list[int]]) -> None:
        self.sizes, self.row_sizes = sizes, list(row_sizes.values())
        ports = {"window": In(16), "is_busy": Out(1), "has_error": Out(1)}
        for name, options in row_sizes.items():
            ports |= {f"{name}_bursts": In(BURSTS), f"{name}_rows": Out(rows_of(max(options)))}
        super().__init__(ports | {"axi": Out(wiring.Signature(read_channels(sizes)))})
        self.bursts = [getattr(self, f"{name}_bursts") for name in row_sizes]
        self.rows = [getattr(self, f"{name}_rows") for name in row_sizes]

    def build(self, m: Module) -> None:
        axi = self.axi
        in_flight = Signal(17)
        go = Signal()
        wants = [port.valid for port in self.bursts]
        burst = _chosen_burst(m, self.bursts, wants)
        port = named(m, "chosen_port", choose((wanted, number) for number, wanted in enumerate(wants)))
        queue, head = _burst_queue(m, self.sizes, self.sizes.reads_in_flight, burst, port, go)
        has_room = (in_flight < self.window) & queue.w_rdy & (~axi.arvalid | axi.arready)
        m.d.comb += [go.eq(Cat(wants).any() & has_room), self.is_busy.eq(in_flight != 0)]
        m.d.comb += [bursts.ready.eq(go & (port == number)) for number, bursts in enumerate(self.bursts)]
        words = _send_address(m, axi, "ar", self.sizes, burst, go)
        m.d.sync += in_flight.eq(in_flight + Mux(go, words, 0) - (axi.rvalid & axi.rready))
        m.d.sync += self.has_error.eq(axi.rvalid & (axi.rresp != 0))
        self._gather(m, queue, head)

    def _gather(self, m: Module, queue: Any, head: Any) -> None:
        axi, bus, widest = self.axi, self.sizes.bus_bytes, max(map(max, self.row_sizes))
        shift, is_port = bits_for(bus), [head.port == number for number in range(len(self.rows))]
        # Each port keeps the bytes that it has of its next row, since another's burst may come between.
        fills = [Signal(range(max(row) + 1), name=f"fill{at}") for at, row in enumerate(self.row_sizes)]
        kept = [
            Signal(8 * max(row), name=f"kept{at}", reset_less=True) for at, row in enumerate(self.row_sizes)
        ]
        fill = named(m, "fill", choose(zip(is_port, fills)))

        def by_size(values: Sequence[Any]) -> Any:
            return choose(
                ((head.row_size == code, value) for code, value in enumerate(values[:-1])), values[-1]
            )

        row_size = named(m, "row_size", choose(zip(is_port, map(by_size, self.row_sizes))))
        used = Signal(_SIZE_BITS)
        position = named(m, "position", (head.offset + used)[:shift])
        left = named(m, "left", (head.size - used)[:_SIZE_BITS])
        offered = named(m, "offered", least(left, (bus - position)[: shift + 1]))
        missing = named(m, "missing", (row_size - fill)[: len(row_size)])
        # It may run on into the next row, unless that would end the row too, or the transfer.
        is_final_word = head.is_last & (offered == left)
        takes_all = named(
            m, "takes_all", Mux(is_final_word, offered <= missing, offered < missing + row_size)
        )
        ends_burst = named(m, "ends_burst", takes_all & (offered == left))
        ends_transfer, ends_row = ends_burst & head.is_last, offered >= missing

        aligned = named(m, "aligned", rotated(axi.rdata, (position - fill)[:shift], 8))
        stream = aligned.replicate(2 * widest // bus + 1)
        is_kept = named(m, "is_kept", low_bits(fill, widest, 8))
        row = named(m, "row", choose(zip(is_port, kept)) & is_kept | stream[: 8 * widest] & ~is_kept)
        finished_row = Signal(8 * widest, reset_less=True)
        is_moving = axi.rvalid & queue.r_rdy
        m.d.comb += [axi.rready.eq(queue.r_rdy & takes_all), queue.r_en.eq(is_moving & ends_burst)]
        with m.If(is_moving):
            m.d.sync += used.eq(choose([(ends_burst, 0), (takes_all, used + offered)], used + missing))
            m.d.sync += finished_row.eq(row)
        next_fill = choose([(ends_transfer | ~takes_all, 0), (ends_row, offered - missing)], fill + offered)
        for number, (rows, options) in enumerate(zip(self.rows, self.row_sizes)):
            is_mine = is_moving & is_port[number]
            m.d.comb += rows.data.eq(finished_row)
            m.d.sync += [rows.valid.eq(is_mine & (ends_row | ends_transfer)), rows.is_last.eq(ends_transfer)]
            with m.If(is_mine):
                spilled = by_size([stream[8 * size : 16 * size] for size in options])
                m.d.sync += [fills[number].eq(next_fill), kept[number].eq(Mux(ends_row, spilled, row))]


class WriteDma(Unit):
    """Serves one transfer at a time: it pulls the port's rows into a ring, and sends bus words from it.

    A transfer is done when memory has answered all its bursts.
    """

    def __init__(self, sizes: Sizes, row_sizes: dict[str, list[int]]) -> None:
        self.sizes, self.row_sizes = sizes, list(row_sizes.values())
        ports = {"is_busy": Out(1), "has_error": Out(1)}
        for name, options in row_sizes.items():
            ports |= {f"{name}_bursts": In(BURSTS), f"{name}_source": In(source_of(max(options)))}
        super().__init__(ports | {"axi": Out(wiring.Signature(write_channels(sizes)))})
        self.bursts = [getattr(self, f"{name}_bursts") for name in row_sizes]
        self.sources = [getattr(self, f"{name}_source") for name in row_sizes]

    def build(self, m: Module) -> None:
        axi = self.axi
        go = Signal()
        owner = Signal(len(self.bursts))
        is_all_sent = Signal()
        unanswered = Signal(8)
        wants = Cat(port.valid for port in self.bursts)
        burst = _chosen_burst(m, self.bursts, list(owner))
        queue, head = _burst_queue(m, self.sizes, 4, burst, 0, go)
        has_room = queue.w_rdy & (~axi.awvalid | axi.awready) & ~unanswered.all()
        m.d.comb += [go.eq((wants & owner).any() & has_room), axi.bready.eq(1), self.is_busy.eq(owner.any())]
        _send_address(m, axi, "aw", self.sizes, burst, go)
        m.d.sync += [
            unanswered.eq(unanswered + go - axi.bvalid),
            self.has_error.eq(axi.bvalid & (axi.bresp != 0)),
        ]
        is_done = named(m, "is_done", is_all_sent & (unanswered == 0))
        with m.If(~self.is_busy):
            m.d.sync += owner.eq(wants & -wants)
        with m.Elif(is_done):
            m.d.sync += [owner.eq(0), is_all_sent.eq(0)]
        with m.Elif(go & burst["is_last"]):
            m.d.sync += is_all_sent.eq(1)
        for is_owner, bursts, source in zip(owner, self.bursts, self.sources):
            m.d.comb += [bursts.ready.eq(go & is_owner), source.is_done.eq(is_done & is_owner)]
        self._scatter(m, queue, head, owner, burst["row_size"])

    def _scatter(self, m: Module, queue: Any, head: Any, owner: Signal, code: Any) -> None:
        axi, bus, widest = self.axi, self.sizes.bus_bytes, max(map(max, self.row_sizes))
        shift, ring_bits, row_bits = bits_for(bus), bits_for(widest + bus), bits_for(widest)
        ring = Signal(8 << ring_bits, reset_less=True)
        first = Signal(ring_bits)
        fill = Signal(ring_bits + 1)
        used = Signal(_SIZE_BITS)
        is_pulled = Signal()
        position = named(m, "position", (head.offset + used)[:shift])
        left = named(m, "left", (head.size - used)[:_SIZE_BITS])
        wanted = named(m, "wanted", least(left, (bus - position)[: shift + 1])[: shift + 1])
        sends = named(m, "sends", queue.r_rdy & (fill >= wanted) & (~axi.wvalid | axi.wready))
        m.d.comb += queue.r_en.eq(sends & (wanted == left))
        with m.If(sends):
            m.d.sync += [
                axi.wvalid.eq(1),
                axi.wdata.eq(rotated(ring, (first - position)[:ring_bits], 8, 8 * bus)),
                axi.wstrb.eq(low_bits(wanted, bus) << position),
                axi.wlast.eq(wanted == left),
                used.eq(Mux(wanted == left, 0, used + wanted)),
                first.eq(first + wanted),
            ]
        with m.Elif(axi.wready):
            m.d.sync += axi.wvalid.eq(0)

        options = [
            (is_owner & (code == number), size)
            for is_owner, row in zip(owner, self.row_sizes)
            for number, size in enumerate(row)
        ]
        row_size = named(m, "row_size", choose(options))
        staying = named(m, "staying", (fill - Mux(sends, wanted, 0))[: ring_bits + 1])
        takes = named(m, "takes", is_pulled & (staying + row_size <= 1 << ring_bits))
        back = named(m, "back", (-(first + fill))[:ring_bits])
        row = Signal(8 << row_bits)
        m.d.comb += row.eq(choose(zip(owner, (source.data for source in self.sources))))
        m.d.comb += [
            source.pull.eq(is_owner & (~is_pulled | takes)) for is_owner, source in zip(owner, self.sources)
        ]
        m.d.sync += is_pulled.eq(self.is_busy)
        m.d.sync += fill.eq(choose([(~self.is_busy, 0), (takes, staying + row_size)], staying))
        with m.If(takes):
            span = Cat(low_bits(row_size, widest), Const(0, (1 << ring_bits) - widest))
            is_new = Cat(bit.replicate(8) for bit in named(m, "is_new", rotated(span, back, 1)))
            placed = named(m, "placed", rotated(row, back[:row_bits], 8)).replicate(1 << ring_bits - row_bits)
            m.d.sync += ring.eq(ring & ~is_new | placed & is_new)
