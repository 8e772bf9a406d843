"""What fills and drains the array's scratchpads, each of which has two halves that tiles take in turn."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.isa import request_unit
from pmlang.backends.genesys.rtl.dma import BURSTS, BurstGenerator, rows_of
from pmlang.backends.genesys.rtl.sizes import Sizes, bits_for
from pmlang.backends.genesys.rtl.units import (
    DECODED,
    TILE_BITS,
    Ram,
    Unit,
    add,
    array_loops,
    base_address,
    choose,
    delayed,
    divide,
    drive,
    fields,
    halves_of,
    in_half,
    is_decoded,
    loop_table,
    named,
    part,
    resumes_sums,
    setting,
    split,
    value_of,
    was_seen,
)
from pmlang.ir.affine import ceil_div


def _burst_generator(
    m: Module, unit: Any, sizes: Sizes, key: tuple[str, str], request: Value
) -> BurstGenerator:
    ids = isa.DMA_LOOPS[key]
    lasts, (strides,) = loop_table(m, unit.decoded, "dma", ids, {key: 32})
    generator = add(
        m, "requests", BurstGenerator(sizes, len(ids)), lasts=lasts, strides=strides, request=request
    )
    wiring.connect(m, generator.bursts, wiring.flipped(unit.bursts))
    return generator


def request_size(m: Module, decoded: Any, direction: str, buffer: str) -> Signal:
    """0 if the block has no such transfer."""
    return value_of(m, decoded, "request_size", "LD_ST", direction, "BUFFER", buffer)


class Prefetcher(Unit):
    """Walks the tiles ahead of the array, and loads the next one that has a new address into the free half.

    It is `ready` when `half` holds what the tile after the `computed` ones needs.
    """

    def __init__(self, sizes: Sizes, buffer: str) -> None:
        self.sizes, self.buffer = sizes, buffer
        ports = {"decoded": In(DECODED), "start": In(1), "computed": In(TILE_BITS), "has_arrived": In(1)}
        ports |= {
            "request": In(32),
            "row_size": In(2),
            "bursts": Out(BURSTS),
            "ready": Out(1),
            "half": Out(1),
        }
        super().__init__(ports, buffer)

    def build(self, m: Module) -> None:
        key, is_used = ("LD", self.buffer), self.request != 0
        tiles = array_loops(m, self.decoded, "tiles", isa.TILE_LOOPS, {key: 32}, start=self.start & is_used)
        (walk,), requests = tiles.walks, _burst_generator(m, self, self.sizes, key, self.request)
        drive(m, walk, base=base_address(m, self.decoded, self.buffer))
        tile = Signal(TILE_BITS)
        last_address = Signal(32, reset_less=True)
        # A load is pending until the array reaches the first tile that needs it.
        is_pending = Signal()
        pending_tile = Signal(TILE_BITS)
        is_full = Signal(2)
        filling = Signal()

        is_new = named(m, "is_new", (tile == 0) | (walk.position != last_address))
        loads = named(m, "loads", tiles.valid & is_new & ~is_pending & ~self.bursts.valid)
        switches = named(m, "switches", is_pending & (self.computed == pending_tile))
        drive(m, requests, start=loads, address=walk.position, row_size=self.row_size)
        drive(m, tiles, advance=loads | tiles.valid & ~is_new)
        is_there = is_full.bit_select(self.half, 1) & (tile > self.computed) & ~switches
        m.d.comb += self.ready.eq(is_there | ~is_used)
        with m.If(tiles.advance):
            m.d.sync += tile.eq(tile + 1)
        with m.If(loads):
            m.d.sync += [is_pending.eq(1), pending_tile.eq(tile), last_address.eq(walk.position)]
            m.d.sync += is_full.bit_select(~self.half, 1).eq(0)
        with m.If(switches):
            m.d.sync += [is_pending.eq(0), self.half.eq(~self.half)]
        with m.If(self.has_arrived):
            m.d.sync += [is_full.bit_select(filling, 1).eq(1), filling.eq(~filling)]
        with m.If(self.start):
            # The first load goes to half 0, which is also what a block without a load reads.
            m.d.sync += [tile.eq(0), is_full.eq(0), filling.eq(0), self.half.eq(is_used)]


def fill_address(m: Module, name: str, rows: Any, clear: Value, depth: int) -> Value:
    """Where the next of `rows` goes, when transfers fill the halves of a RAM in turn."""
    address, half = Signal(bits_for(depth), name=f"{name}_row"), Signal(name=f"{name}_half")
    with m.If(clear):
        m.d.sync += half.eq(0)
    with m.Elif(rows.valid):
        m.d.sync += [address.eq(Mux(rows.is_last, 0, address + 1)), half.eq(half ^ rows.is_last)]
    return in_half(half, address, depth)


class WideBuffer(Unit):
    """IBUF, or the instruction memory: written `group` rows at a time, and read one at a time.

    `data` comes a cycle after `row`.
    """

    def __init__(self, name: str, row_bytes: int, group: int, rows: int) -> None:
        self.width, self.group, self.depth = 8 * row_bytes, group, ceil_div(rows, group)
        ports = {"clear": In(1), "rows": In(rows_of(row_bytes * group)), "half": In(1)}
        super().__init__(ports | {"row": In(bits_for(rows)), "data": Out(self.width)}, name)

    def build(self, m: Module) -> None:
        word, place = divide(self.row, self.group)
        ram = add(m, "ram", Ram(self.width * self.group, 2 * self.depth), read=1)
        drive(m, ram, read_address=in_half(self.half, word, self.depth), write_mask=self.rows.valid)
        drive(
            m,
            ram,
            write_address=fill_address(m, "fill", self.rows, self.clear, self.depth),
            write_data=self.rows.data,
        )
        m.d.comb += self.data.eq(
            part(ram.read_data, delayed(m, "place", place[: bits_for(self.group)]), self.width)
        )


def weight_words(sizes: Sizes) -> int:
    """In one half of a column's RAM."""
    return ceil_div(sizes.wbuf_rows, sizes.group)


def weight_writes(sizes: Sizes) -> wiring.Signature:
    """`data` is `group` vectors. If they are `across` the columns, each column takes its element of each."""
    elements = sizes.group * sizes.lanes
    ports = {
        "address": bits_for(2 * weight_words(sizes)),
        "data": elements * sizes.data_bits,
        "mask": elements,
    }
    return wiring.Signature({name: Out(width) for name, width in ports.items()} | {"across": Out(1)})


class WeightWriter(Unit):
    """Steers weights into the columns' RAMs, from the packed order or from ordinary vectors."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        ports = {"decoded": In(DECODED), "rows": In(rows_of(sizes.group * sizes.vector_bytes))}
        ports |= {"request": Out(32), "row_size": Out(2), "first_row": Out(bits_for(sizes.wbuf_rows))}
        super().__init__(ports | {"writes": Out(weight_writes(sizes)), "columns": Out(sizes.lanes)})

    def build(self, m: Module) -> None:
        sizes, decoded, rows = self.sizes, self.decoded, self.rows
        lanes, group, row_bits = sizes.lanes, sizes.group, bits_for(sizes.wbuf_rows)
        orders = Cat(is_decoded(decoded, "LD_ST", "LD", "BUFFER", order) for order in isa.WEIGHT_ORDERS)
        is_packed, _, is_across = setting(m, decoded, "order", len(orders), (orders.any(), orders))
        size = setting(m, decoded, "request_size", 16, (orders.any(), fields(decoded.word, "LD_ST")[-1]))
        first_row = halves_of(m, decoded, "first", row_bits, "SET_BASE_ADDR", "BUFFER", "WBUF", isa.FIRST_ROW)
        request = size * Mux(is_packed, request_unit(lanes**2, sizes.data_bits), sizes.vector_bytes)
        # Packed weights come as if each request had `group` vectors.
        rows_a_line = named(m, "rows_a_line", Mux(is_packed, group, size))
        is_wide = named(m, "is_wide", divide(rows_a_line, group)[1] == 0)
        drive(m, self, request=request, row_size=~is_wide, first_row=first_row)

        line = Signal(range(lanes))
        done = Signal(row_bits)
        offset = Signal(row_bits)
        half = Signal()
        following = named(m, "following", offset + Mux(is_wide, group, 1))
        with m.If(decoded.clear):
            m.d.sync += half.eq(0)
        with m.Elif(rows.valid & rows.is_last):
            m.d.sync += [line.eq(0), done.eq(0), offset.eq(0), half.eq(~half)]
        with m.Elif(rows.valid & (following != rows_a_line)):
            m.d.sync += offset.eq(following)
        with m.Elif(rows.valid & (line != lanes - 1)):
            m.d.sync += [offset.eq(0), line.eq(line + 1)]
        with m.Elif(rows.valid):
            m.d.sync += [offset.eq(0), line.eq(0), done.eq(done + rows_a_line)]

        word, place = divide(named(m, "row", (first_row + done + offset)[:row_bits]), group)
        elements, one_line = split(rows.data, sizes.data_bits), named(m, "one_line", (1 << line)[:lanes])
        unpacked = Cat(elements[place::group] for place in range(group))
        vectors = Mux(is_wide, rows.data, Cat(elements[:lanes]).replicate(group))
        lines = named(m, "lines", Mux(is_across, one_line, (1 << lanes) - 1))
        drive(
            m,
            self.writes,
            address=in_half(half, word, weight_words(sizes)),
            data=Mux(is_packed, unpacked, vectors),
            mask=Cat(Mux(is_wide | (place == number), lines, 0) for number in range(group)),
            across=is_across,
        )
        cases = [(~rows.valid, 0), (is_across, (1 << lanes) - 1), (is_packed, one_line[::-1])]
        m.d.comb += self.columns.eq(choose(cases, one_line))


def _sums_request(m: Module, decoded: Any, sizes: Sizes, direction: str) -> Value:
    return request_size(m, decoded, direction, "OBUF") * sizes.lanes


class SumLoader(Unit):
    """Brings partial sums back to OBUF for each tile that continues them, and counts the ready tiles.

    It waits for the tile's half, and for the store of the tile before if that has the same address.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        ports = {"decoded": In(DECODED), "start": In(1), "stored": In(TILE_BITS), "released": In(TILE_BITS)}
        ports |= {"rows": In(rows_of(sizes.sum_bytes)), "bursts": Out(BURSTS), "loaded": Out(TILE_BITS)}
        super().__init__(ports | {"row": Out(bits_for(sizes.obuf_rows))})

    def build(self, m: Module) -> None:
        decoded, walks = self.decoded, {("LD", "OBUF"): 32, ("ST", "OBUF"): 32}
        tiles = array_loops(m, decoded, "tiles", isa.TILE_LOOPS, walks, start=self.start)
        (load, store), base = tiles.walks, base_address(m, decoded, "OBUF")
        m.d.comb += [load.base.eq(base), store.base.eq(base)]
        requests = _burst_generator(
            m, self, self.sizes, ("LD", "OBUF"), _sums_request(m, decoded, self.sizes, "LD")
        )
        is_loading = Signal()
        last_store = Signal(32, reset_less=True)
        resumes = resumes_sums(m, decoded, tiles)
        is_clear = (self.released + 1 >= self.loaded) & (
            (load.position != last_store) | (self.stored == self.loaded)
        )
        drive(m, requests, start=tiles.valid & resumes & is_clear & ~is_loading, address=load.position)
        drive(m, tiles, advance=tiles.valid & ~resumes | self.rows.valid & self.rows.is_last)
        with m.If(self.start):
            m.d.sync += self.loaded.eq(0)
        with m.Elif(tiles.advance):
            m.d.sync += [self.loaded.eq(self.loaded + 1), is_loading.eq(0), last_store.eq(store.position)]
        with m.Elif(requests.start):
            m.d.sync += [is_loading.eq(1), self.row.eq(0)]
        with m.Elif(self.rows.valid):
            m.d.sync += self.row.eq(self.row + 1)


class SumStorer(Unit):
    """Stores each computed tile of OBUF, if the block asks for that, and counts those that are through."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        ports = {
            "decoded": In(DECODED),
            "start": In(1),
            "computed": In(TILE_BITS),
            "pull": In(1),
            "is_done": In(1),
        }
        ports |= {"bursts": Out(BURSTS), "stored": Out(TILE_BITS), "row": Out(bits_for(sizes.obuf_rows))}
        super().__init__(ports)

    def build(self, m: Module) -> None:
        decoded, key = self.decoded, ("ST", "OBUF")
        tiles = array_loops(
            m, decoded, "tiles", isa.TILE_LOOPS, {key: 32}, start=self.start, advance=self.is_done
        )
        drive(m, tiles.walks[0], base=base_address(m, decoded, "OBUF"))
        requests = _burst_generator(m, self, self.sizes, key, _sums_request(m, decoded, self.sizes, "ST"))
        is_used = was_seen(m, decoded, "is_used", "LD_ST", "ST", "BUFFER", "OBUF")
        is_storing = Signal()
        count = Signal(TILE_BITS)
        m.d.comb += self.stored.eq(Mux(is_used, count, self.computed))
        drive(m, requests, start=(self.computed > self.stored) & ~is_storing, address=tiles.walks[0].position)
        with m.If(decoded.clear):
            m.d.sync += count.eq(0)
        with m.Elif(self.is_done):
            m.d.sync += [count.eq(count + 1), is_storing.eq(0)]
        with m.Elif(requests.start):
            m.d.sync += [is_storing.eq(1), self.row.eq(0)]
        with m.Elif(self.pull):
            m.d.sync += self.row.eq(self.row + 1)
