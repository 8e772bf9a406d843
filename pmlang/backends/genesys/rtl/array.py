"""The systolic array. A row of inputs and its step pass from column to column, one a cycle."""

from __future__ import annotations

from amaranth.hdl import Cat, Module, Mux, Signal, signed
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.rtl.buffers import weight_words, weight_writes
from pmlang.backends.genesys.rtl.sizes import Sizes, bits_for
from pmlang.backends.genesys.rtl.units import (
    DECODED,
    TILE_BITS,
    Ram,
    Unit,
    add,
    array_loops,
    choose,
    delayed,
    divide,
    drive,
    in_half,
    named,
    part,
    resumes_sums,
    split,
    was_seen,
)


def weight_read(sizes: Sizes) -> data.StructLayout:
    return data.StructLayout(
        {"valid": 1, "address": bits_for(2 * weight_words(sizes)), "place": bits_for(sizes.group)}
    )


def sum_step(sizes: Sizes) -> data.StructLayout:
    """A step starts from a bias, from the sum of the step before, from a row of OBUF, or else from 0."""
    row = bits_for(sizes.obuf_rows)
    flags = dict.fromkeys(("valid", "is_last", "from_bias", "from_previous", "from_row", "half"), 1)
    return data.StructLayout(
        flags | {"bias_address": bits_for(2 * sizes.bbuf_rows), "read_row": row, "write_row": row}
    )


def _dot_bits(sizes: Sizes) -> int:
    return 2 * sizes.data_bits + bits_for(sizes.lanes)


def sum_port(sizes: Sizes) -> wiring.Signature:
    return wiring.Signature({"enable": Out(1), "half": Out(1), "row": Out(bits_for(sizes.obuf_rows))})


class Column(Unit):
    """The processing elements of one output lane, with their weights and an adder tree.

    `inputs` come a cycle after `read`, and `dot` a cycle after them.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, vector = sizes, 8 * sizes.vector_bytes
        ports = {
            "writes": In(weight_writes(sizes)),
            "is_written": In(1),
            "written": In(sizes.group * sizes.data_bits),
        }
        ports |= {"read": In(weight_read(sizes)), "inputs": In(vector), "dot": Out(signed(_dot_bits(sizes)))}
        super().__init__(ports | {"next_read": Out(weight_read(sizes)), "next_inputs": Out(vector)})

    def build(self, m: Module) -> None:
        sizes, writes, bits = self.sizes, self.writes, self.sizes.data_bits
        ram = add(m, "wbuf", Ram(len(writes.data), 2 * weight_words(sizes), len(writes.mask)))
        spread = Cat(element.replicate(sizes.lanes) for element in split(self.written, bits))
        drive(m, ram, read=self.read.valid, read_address=self.read.address, write_address=writes.address)
        drive(
            m,
            ram,
            write_mask=Mux(self.is_written, writes.mask, 0),
            write_data=Mux(writes.across, spread, writes.data),
        )
        read = delayed(m, "passed_read", self.read)
        drive(m, self, next_read=read, next_inputs=delayed(m, "passed_inputs", self.inputs))
        weights = named(m, "weights", part(ram.read_data, read.place, len(self.inputs)))
        terms = [
            x.as_signed() * w.as_signed() for x, w in zip(split(self.inputs, bits), split(weights, bits))
        ]
        while len(terms) > 1:
            terms = [sum(terms[at + 1 : at + 2], terms[at]) for at in range(0, len(terms), 2)]
        with m.If(read.valid):
            m.d.sync += self.dot.eq(terms[0])


class Accumulator(Unit):
    """One output lane's banks of BBUF and OBUF, and the adder between them. `dot` comes a cycle after `step`.

    Each half of OBUF has one read port and one write port, which belong to whoever has its tile.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, width = sizes, sizes.accumulator_bits
        ports = {
            "step": In(sum_step(sizes)),
            "next_step": Out(sum_step(sizes)),
            "dot": In(signed(_dot_bits(sizes))),
        }
        ports |= {"writes_bias": In(1), "bias_address": In(bits_for(2 * sizes.bbuf_rows)), "bias": In(width)}
        ports |= {name: In(sum_port(sizes)) for name in ("load", "store", "simd")}
        ports |= {"loaded": In(width), "stored": Out(width), "simd_data": Out(width), "overflow": Out(1)}
        super().__init__(ports)

    def build(self, m: Module) -> None:
        sizes, width, step = self.sizes, self.sizes.accumulator_bits, self.step
        adding = delayed(m, "adding", step)
        previous = Signal(width, reset_less=True)
        biases = add(
            m, "bbuf", Ram(width, 2 * sizes.bbuf_rows), read=step.from_bias, read_address=step.bias_address
        )
        drive(m, biases, write_mask=self.writes_bias, write_address=self.bias_address, write_data=self.bias)
        halves = [add(m, f"obuf{half}", Ram(width, sizes.obuf_rows)) for half in range(2)]
        row, stored, simd_data = (
            Mux(half, halves[1].read_data, halves[0].read_data)
            for half in (adding.half, self.store.half, self.simd.half)
        )
        start = choose(
            [(adding.from_bias, biases.read_data), (adding.from_previous, previous), (adding.from_row, row)]
        )
        total = named(m, "total", start.as_signed() + self.dot)
        for half, ram in enumerate(halves):
            readers = [(step.valid & (step.half == half), step.read_row)]
            readers += [(port.enable & (port.half == half), port.row) for port in (self.store, self.simd)]
            drive(m, ram, read=Cat(reads for reads, _ in readers).any(), read_address=choose(readers))
            sums, loads = adding.valid & (adding.half == half), self.load.enable & (self.load.half == half)
            drive(m, ram, write_mask=sums | loads, write_address=Mux(sums, adding.write_row, self.load.row))
            drive(m, ram, write_data=Mux(sums, total[:width], self.loaded))
        m.d.sync += previous.eq(total)
        drive(m, self, next_step=adding, stored=stored, simd_data=simd_data)
        m.d.sync += self.overflow.eq(adding.valid & (total != total[:width].as_signed()))


class SystolicArray(Unit):
    """The columns and their accumulators. `inputs` come a cycle after `read` and `step`."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, row, lanes = sizes, 8 * sizes.sum_bytes, sizes.lanes
        ports = {
            "read": In(weight_read(sizes)),
            "step": In(sum_step(sizes)),
            "inputs": In(8 * sizes.vector_bytes),
        }
        ports |= {"writes": In(weight_writes(sizes)), "columns": In(lanes)}
        ports |= {"writes_bias": In(1), "bias_address": In(bits_for(2 * sizes.bbuf_rows)), "biases": In(row)}
        ports |= {
            "load": In(sum_port(sizes)),
            "loaded": In(row),
            "store": In(sum_port(sizes)),
            "stored": Out(row),
        }
        ports |= {
            "simd": In(sum_port(sizes)).array(lanes),
            "simd_data": Out(sizes.accumulator_bits).array(lanes),
        }
        super().__init__(ports | {"ends_tile": Out(1), "overflow": Out(1)})

    def build(self, m: Module) -> None:
        sizes, width = self.sizes, self.sizes.accumulator_bits
        read, inputs, step = self.read, self.inputs, delayed(m, "first_step", self.step)
        elements, accumulators = split(self.writes.data, sizes.data_bits), []
        for lane, (bias, loaded) in enumerate(zip(split(self.biases, width), split(self.loaded, width))):
            column = add(m, f"column{lane}", Column(sizes), read=read, inputs=inputs, writes=self.writes)
            drive(m, column, is_written=self.columns[lane], written=Cat(elements[lane :: sizes.lanes]))
            sums = add(m, f"accumulator{lane}", Accumulator(sizes), step=step, dot=column.dot)
            drive(m, sums, writes_bias=self.writes_bias, bias_address=self.bias_address, bias=bias)
            drive(m, sums, load=self.load, loaded=loaded, store=self.store, simd=self.simd[lane])
            read, inputs, step = column.next_read, column.next_inputs, sums.next_step
            accumulators.append(sums)
        drive(m, self, stored=Cat(sums.stored for sums in accumulators), ends_tile=step.valid & step.is_last)
        drive(m, self, simd_data=[sums.simd_data for sums in accumulators])
        drive(m, self, overflow=Cat(sums.overflow for sums in accumulators).any())


class StepSequencer(Unit):
    """Starts each tile when its operands are `ready`, issues a step a cycle, and counts the tiles."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        ports = {
            "decoded": In(DECODED),
            "start": In(1),
            "ready": In(1),
            "ends_tile": In(1),
            "has_bias": In(1),
        }
        ports |= {"weight_half": In(1), "bias_half": In(1), "first_weight_row": In(bits_for(sizes.wbuf_rows))}
        ports |= {
            "input_row": Out(bits_for(sizes.ibuf_rows)),
            "read": Out(weight_read(sizes)),
            "step": Out(sum_step(sizes)),
        }
        super().__init__(ports | {"computed": Out(TILE_BITS), "has_tiles": Out(1), "is_computing": Out(1)})

    def build(self, m: Module) -> None:
        sizes, decoded = self.sizes, self.decoded
        tiles = array_loops(m, decoded, "tiles", isa.TILE_LOOPS, {}, start=self.start, advance=self.ends_tile)
        depths = {
            "IBUF": sizes.ibuf_rows,
            "WBUF": sizes.wbuf_rows,
            "BBUF": sizes.bbuf_rows,
            "OBUF": sizes.obuf_rows,
        }
        walks = {("RD", buffer): bits_for(rows) for buffer, rows in depths.items()}
        steps = array_loops(
            m, decoded, "steps", isa.INNER_LOOPS, walks | {("WR", "OBUF"): walks["RD", "OBUF"]}
        )
        drive(m, steps, start=tiles.valid & self.ready & ~self.is_computing, advance=steps.valid)
        drive(m, steps.walks[1], base=self.first_weight_row)
        input_row, weight_row, bias_row, read_row, write_row = (walk.position for walk in steps.walks)
        with m.If(decoded.clear):
            m.d.sync += self.computed.eq(0)
        with m.Elif(self.ends_tile):
            m.d.sync += [self.computed.eq(self.computed + 1), self.is_computing.eq(0)]
        with m.Elif(steps.start):
            m.d.sync += self.is_computing.eq(1)

        # An INNER marker counts only the loops that the block has configured.
        exists = [
            was_seen(m, decoded, f"exists{loop}", "SA_LOOP_CFG", None, loop) for loop in isa.INNER_LOOPS
        ]
        marks = Cat(
            was_seen(m, decoded, f"inner{at}", "SA_REDUCTION_LOOP", None, at, "INNER")
            for at in range(len(exists))
        )
        reduced = Cat(marks.bit_select(sum(exists[:level]), 1) for level in range(len(exists)))
        continues = named(
            m,
            "continues",
            resumes_sums(m, decoded, tiles) | (delayed(m, "reduced", reduced) & steps.has_moved).any(),
        )
        follows = delayed(m, "was_valid", steps.valid) & (delayed(m, "last_row", write_row) == read_row)
        word, place = divide(weight_row, sizes.group)
        drive(m, self, input_row=input_row, has_tiles=tiles.valid)
        drive(
            m,
            self.read,
            valid=steps.valid,
            address=in_half(self.weight_half, word, weight_words(sizes)),
            place=place,
        )
        drive(
            m,
            self.step,
            valid=steps.valid,
            is_last=steps.is_last,
            from_bias=~continues & self.has_bias,
            from_previous=continues & follows,
            from_row=continues,
            half=self.computed[0],
            bias_address=in_half(self.bias_half, bias_row, sizes.bbuf_rows),
            read_row=read_row,
            write_row=write_row,
        )
