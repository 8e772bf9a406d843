"""Each unit of the hardware alone, in Amaranth's simulator. These need no Verilator."""

import itertools

import numpy as np
import pytest
from amaranth.hdl import ClockDomain, Module
from amaranth.sim import Simulator

from pmlang.backends.genesys import define_genesys, isa
from pmlang.backends.genesys.isa import (
    CASTS,
    MEANINGS,
    Formats,
    limits,
    pack_weights,
    weights_of_vectors,
)
from pmlang.backends.genesys.rtl.array import Accumulator, Column, StepSequencer, SystolicArray
from pmlang.backends.genesys.rtl.buffers import Prefetcher, SumLoader, SumStorer, WeightWriter, WideBuffer
from pmlang.backends.genesys.rtl.dma import BurstGenerator, ReadDma, WriteDma
from pmlang.backends.genesys.rtl.lanes import Alu, AluDecoder, Lane, OperandSequencer
from pmlang.backends.genesys.rtl.simd import SimdTables, SimdUnit, StreamLoops, Streams, Transposer
from pmlang.backends.genesys.rtl.sizes import sizes_of
from pmlang.backends.genesys.rtl.top import Controller
from pmlang.backends.genesys.rtl.units import AddressGenerator, Ram, drive
from pmlang.backends.genesys.simulator.memories import Walk
from tests.backends.genesys.graphs import array_of
from tests.backends.genesys.words import assemble, block, instruction, program, transfer

DEPTHS = {f"{name}_DEPTH": 16 for name in ("IBUF", "WBUF", "OBUF", "BBUF", "VMEM")}
CONFIG = define_genesys(array_of(2, PARAM_BUF_CHANNEL_BW=32, INSTR_DEPTH=64, **DEPTHS)).config
SIZES = sizes_of(CONFIG)


class Pins:
    """A unit's ports by name, with `__` between the parts of a path."""

    def __init__(self, context, unit):
        self.context, self.unit = context, unit

    def port(self, path):
        port = self.unit
        for name in path.split("__"):
            port = getattr(port, name)
        return port

    def __getitem__(self, path):
        port = self.port(path)
        return [self.context.get(part) for part in port] if isinstance(port, list) else self.context.get(port)

    def set(self, **values):
        pending = [(self.port(path), value) for path, value in values.items()]
        for port, value in pending:
            if isinstance(port, list):
                pending += zip(port, value)
            else:
                self.context.set(port, value if isinstance(value, dict) else int(value))

    async def tick(self, cycles=1, **pulses):
        self.set(**pulses)
        await self.context.tick().repeat(cycles)
        self.set(**dict.fromkeys(pulses, 0))

    async def decode(self, text):
        await self.tick(decoded__clear=1)
        for word in assemble(text):
            await self.tick(decoded__valid=1, decoded__word=word)

    async def take_bursts(self, cycles=8, port="bursts"):
        """The address and the size of each."""
        bursts = []
        for _ in range(cycles):
            if is_valid := self[f"{port}__valid"]:
                bursts.append((self[f"{port}__address"], self[f"{port}__size"]))
            await self.tick(**{f"{port}__ready": is_valid})
        return bursts


def bench(unit, *others, wire=lambda m: None):
    """Runs the decorated coroutine at once, with the pins of each unit."""

    def run(coroutine):
        m = Module()
        m.domains.sync = ClockDomain()
        m.submodules += [unit, *others]
        wire(m)
        simulator = Simulator(m)
        simulator.add_clock(1e-6)

        async def testbench(context):
            await coroutine(*(Pins(context, part) for part in (unit, *others)))

        simulator.add_testbench(testbench)
        simulator.run()

    return run


def number(values, dtype=np.int8):
    return int.from_bytes(np.asarray(values).astype(dtype).tobytes(), "little")


def test_a_ram_writes_what_is_masked_and_holds_what_it_read():
    @bench(Ram(16, 4, 2))
    async def _(ram):
        await ram.tick(write_mask=3, write_address=2, write_data=0x1234)
        await ram.tick(write_mask=2, write_address=2, write_data=0xABCD)
        await ram.tick(read=1, read_address=2)
        await ram.tick(2)
        assert ram["read_data"] == 0xAB34


def test_an_address_generator_walks_its_nest():
    walk = Walk(100, (2, 1, 3), (50, 9, -7))

    @bench(AddressGenerator(3, [8]))
    async def _(loops):
        loops.set(lasts=[1, 0, 2], walk0__strides=walk.strides)
        await loops.tick(start=1, walk0__base=100)
        for point, position in enumerate(walk.positions().ravel()):
            assert (loops["valid"], loops["walk0__position"], loops["is_last"]) == (1, position, point == 5)
            await loops.tick(point % 2 + 1, advance=0)
            await loops.tick(advance=1)
        assert not loops["valid"]


def test_requests_are_cut_where_bursts_end():
    @bench(BurstGenerator(SIZES, 1))
    async def _(requests):
        requests.set(lasts=[1], strides=[100], request=40)
        await requests.tick(start=1, address=30)
        assert await requests.take_bursts() == [(30, 2), (32, 32), (64, 6), (130, 30), (160, 10)]


def test_the_read_dma_gathers_each_ports_rows_from_bursts_that_alternate(rng):
    memory = rng.integers(0, 256, 64, np.uint8)
    bursts = [("b", 1, 4, 0), ("a", 22, 7, 0), ("b", 40, 5, 1), ("a", 3, 5, 1)]

    @bench(ReadDma(SIZES, {"a": [6], "b": [3]}))
    async def _(dma):
        dma.set(window=4, axi__arready=1)
        waiting, words, got = list(bursts), [], {"a": b"", "b": b""}
        for _ in range(40):
            dma.set(a_bursts__valid=0, b_bursts__valid=0, axi__rvalid=bool(words) and rng.random() < 0.7)
            dma.set(axi__rdata=number(memory[words[0] : words[0] + 4]) if words else 0)
            if waiting:
                port, *values = waiting[0]
                names = (f"{port}_bursts__{name}" for name in ("address", "size", "is_last", "valid"))
                dma.set(**dict(zip(names, [*values, 1])))
                waiting = waiting[dma[f"{port}_bursts__ready"] :]
            words = words[dma["axi__rvalid"] & dma["axi__rready"] :]
            words += [dma["axi__araddr"] + 4 * at for at in range(dma["axi__arlen"] + 1)] * dma[
                "axi__arvalid"
            ]
            for port, size in (("a", 6), ("b", 3)):
                got[port] += dma[f"{port}_rows__data"].to_bytes(size, "little") * dma[f"{port}_rows__valid"]
            await dma.tick()
        for port, data in got.items():
            assert data == b"".join(
                bytes(memory[at : at + size]) for name, at, size, _ in bursts if name == port
            )


def test_the_write_dma_changes_only_the_bytes_of_its_bursts(rng):
    rows, memory, bursts = (
        rng.integers(1, 256, (8, 3), np.uint8),
        np.zeros(32, np.uint8),
        [(3, 7, 0), (17, 5, 1)],
    )

    @bench(WriteDma(SIZES, {"a": [3]}))
    async def _(dma):
        dma.set(axi__awready=1)
        waiting, words, pulled, answers, endings = list(bursts), [], 0, 0, 0
        for _ in range(30):
            dma.set(a_bursts__valid=bool(waiting), axi__wready=bool(words) and rng.random() < 0.7)
            dma.set(axi__bvalid=answers)
            if waiting:
                dma.set(**dict(zip(("a_bursts__address", "a_bursts__size", "a_bursts__is_last"), waiting[0])))
                waiting = waiting[dma["a_bursts__ready"] :]
            if answers := dma["axi__wvalid"] & dma["axi__wready"]:
                for lane, byte in enumerate(dma["axi__wdata"].to_bytes(4, "little")):
                    if dma["axi__wstrb"] >> lane & 1:
                        memory[words[0] + lane] = byte
                words, answers = words[1:], dma["axi__wlast"]
            words += [dma["axi__awaddr"] + 4 * at for at in range(dma["axi__awlen"] + 1)] * dma[
                "axi__awvalid"
            ]
            pulled, endings = pulled + dma["a_source__pull"], endings + dma["a_source__is_done"]
            await dma.tick()
            dma.set(a_source__data=number(rows[(pulled - 1) % 8]))
        assert memory[memory > 0].tolist() == rows.ravel()[:12].tolist() and endings == 1
        assert np.flatnonzero(memory).tolist() == [*range(3, 10), *range(17, 22)]


def test_a_prefetcher_loads_each_new_address_when_a_half_is_free():
    @bench(Prefetcher(SIZES, "IBUF"))
    async def _(loader):
        await loader.decode("SA_LOOP_CFG 0 0 2; SA_LOOP_CFG 0 1 1; SET_LOOP_STRIDE LOW LD IBUF 0 64")
        loader.set(request=4)
        await loader.tick(start=1)
        assert await loader.take_bursts(12) == [(0, 4), (64, 4)] and not loader["ready"]
        await loader.tick(2, has_arrived=1)
        for computed, half, loads in ((1, 0, []), (2, 1, [(128, 4)])):
            loader.set(computed=computed)
            assert await loader.take_bursts() == loads and (loader["ready"], loader["half"]) == (1, half)


def test_a_wide_buffer_fills_its_halves_in_turn():
    @bench(WideBuffer("test", 1, 3, 6))
    async def _(buffer):
        for at, data in enumerate(np.arange(12).reshape(4, 3)):
            await buffer.tick(rows__valid=1, rows__data=number(data), rows__is_last=at % 2)
        for half, row in itertools.product(range(2), range(6)):
            await buffer.tick(half=half, row=row)
            assert buffer["data"] == 6 * half + row


@pytest.mark.parametrize(("order", "size"), [("WBUF", 4), *itertools.product(isa.WEIGHT_ORDERS[1:], (1, 2))])
def test_the_array_multiplies_by_weights_in_any_order(order, size, rng):
    stream, inputs = rng.integers(-128, 128, 16), rng.integers(-128, 128, (4, 2))
    weights = stream.reshape(4, 2, 2) if order == "WBUF" else weights_of_vectors(stream, order, size, 2)
    stream = pack_weights(weights, CONFIG) if order == "WBUF" else stream
    writer, array = WeightWriter(SIZES), SystolicArray(SIZES)

    @bench(writer, array, wire=lambda m: drive(m, array, writes=writer.writes, columns=writer.columns))
    async def _(writer, array):
        await writer.decode(f"LD_ST LD BUFFER {order} 20 {size}")
        for data in stream.reshape(-1, 2 if writer["row_size"] else 4):
            await writer.tick(rows__valid=1, rows__data=number(data))
        for row in range(4):
            array.set(
                read={"valid": 1, "address": row // 2, "place": row % 2}, step={"valid": 1, "write_row": row}
            )
            await array.tick()
            array.set(inputs=number(inputs[row]), read={}, step={})
        await array.tick(4)
        for row in range(4):
            await array.tick(store__enable=1, store__row=row)
            assert array["stored"] == number(inputs[row] @ weights[row], "<i4")


def test_a_column_gives_a_dot_product_and_passes_its_inputs_on():
    @bench(Column(SIZES))
    async def _(column):
        await column.tick(is_written=1, writes__mask=15, writes__data=number([1, 2, -128, -128]))
        column.set(read={"valid": 1, "place": 1})
        await column.tick()
        await column.tick(inputs=number([-128, -128]))
        assert (column["dot"], column["next_inputs"]) == (32768, 0x8080)


def test_an_accumulator_starts_from_a_bias_or_an_earlier_sum_and_wraps():
    @bench(Accumulator(SIZES))
    async def _(sums):
        await sums.tick(writes_bias=1, bias=2**31 - 25)
        for start, row in (("from_bias", 1), ("from_previous", 2), ("from_row", 3)):
            sums.set(step={"valid": 1, start: 1, "read_row": 1, "write_row": row}, dot=10 * (row - 1))
            await sums.tick()
        sums.set(step={}, dot=30)
        assert sums["overflow"] == 1
        await sums.tick()
        for row, added in ((1, 10), (2, 30), (3, 40)):
            await sums.tick(simd__enable=1, simd__row=row)
            assert sums["simd_data"] == 2**31 - 25 + added


def test_steps_start_from_the_bias_only_where_every_reduction_index_is_zero():
    @bench(StepSequencer(SIZES))
    async def _(steps):
        await steps.decode("""SA_LOOP_CFG 0 0 1; SA_REDUCTION_LOOP 32 0 OUTER IC; SA_LOOP_CFG 0 9 1
            SA_LOOP_CFG 0 12 1; SA_REDUCTION_LOOP 32 1 INNER IC; SET_LOOP_STRIDE LOW RD IBUF 9 5""")
        steps.set(has_bias=1, ready=1)
        await steps.tick(start=1)
        for biases in ([1, 0, 1, 0], [0] * 4):
            issued = []
            for _ in range(6):
                issued += [(steps["input_row"], steps["step__from_bias"])] * steps["step__valid"]
                await steps.tick()
            assert issued == list(zip([0, 0, 5, 5], biases))
            await steps.tick(ends_tile=1)
        assert (steps["computed"], steps["has_tiles"]) == (2, 0)


SPLIT_SUMS = """SA_LOOP_CFG 0 0 1; SA_REDUCTION_LOOP 32 0 OUTER IC; SET_BASE_ADDR LOW BUFFER OBUF 0 64
    LD_ST LD BUFFER OBUF 24 4; LD_ST ST BUFFER OBUF 29 4"""


def test_partial_sums_are_loaded_only_once_they_are_stored():
    @bench(SumLoader(SIZES))
    async def _(loader):
        await loader.decode(SPLIT_SUMS)
        await loader.tick(start=1)
        assert await loader.take_bursts() == [] and loader["loaded"] == 1
        loader.set(stored=1)
        assert await loader.take_bursts() == [(64, 8)]
        await loader.tick(rows__valid=1, rows__is_last=1)
        assert loader["loaded"] == 2


def test_each_computed_tile_is_stored_once():
    @bench(SumStorer(SIZES))
    async def _(storer):
        await storer.decode(f"{SPLIT_SUMS}; SET_LOOP_STRIDE LOW ST OBUF 0 8")
        await storer.tick(start=1)
        storer.set(computed=2)
        for tile in range(2):
            assert await storer.take_bursts() == [(64 + 8 * tile, 8)] and storer["stored"] == tile
            await storer.tick(is_done=1)
        assert await storer.take_bursts() == []


@pytest.mark.parametrize("data_bits", [8, 4])
def test_the_alu_gives_every_instruction_its_meaning(data_bits, rng):
    sizes = SIZES._replace(accumulator_bits=(width := 4 * data_bits))
    decoder, alu, (low, high) = AluDecoder(sizes), Alu(sizes), limits(width)

    @bench(decoder, alu, wire=lambda m: drive(m, alu, control=decoder.control))
    async def _(decoder, alu):
        for (mnemonic, meaning), _ in itertools.product(MEANINGS.items(), range(3)):
            formats = Formats(width, *rng.integers(4, width + 1, 3).tolist())
            if mnemonic in CASTS:
                formats = formats._replace(destination=CASTS[mnemonic][1], first=int(rng.integers(4, 30)))
            decoder.set(formats=formats[1:])
            await decoder.tick(start=1, word=isa.encode(mnemonic, *[0] * 6))
            near_one = rng.integers(-48, 48, 6) * 2 ** max(formats.fraction, 0) // 8 + rng.integers(-1, 2, 6)
            values = [
                low,
                high,
                0,
                -1,
                *(rng.integers(low, high, 4) >> rng.integers(width, size=4)),
                *near_one,
            ]
            for a, b, old in np.clip([[a, *rng.choice(values, 2)] for a in values], low, high):
                alu.set(a=a, b=b, old=old)
                exact = meaning(a, b, old, formats)
                assert (alu["result"] if alu["has_result"] else old) == np.clip(exact, low, high), mnemonic
                assert alu["overflow"] == (not low <= exact <= high), mnemonic


@pytest.mark.parametrize(
    ("strides", "cycles", "sums"), [((1, 1), 6, [1, 3, 6, 10]), ((1, 0), 4, [1, 3, 4, 5])]
)
def test_a_lane_sees_its_last_result_and_operands_share_a_port(strides, cycles, sums):
    """Row i + 1 gains row i, or row 0, of the same VMEM."""
    operands, lane = OperandSequencer(SIZES), Lane(SIZES)

    @bench(lane)
    async def _(lane):
        await lane.tick(flow__writes=4, flow__write_row=3, write_offset=2, takes_given=1, given=77)
        await lane.tick(flow__reads=4, read_offset=5)
        assert lane["banks"] == [0, 77]

    lane = Lane(SIZES)

    @bench(operands, lane, wire=lambda m: drive(m, lane, flow=operands.flow))
    async def _(operands, lane):
        async def run(count, bases, steps, **settings):
            operands.set(
                lasts=[0] * 7 + [count - 1], bases=bases, strides=[[by] * 8 for by in steps], **settings
            )
            await operands.tick(start=1)
            reads, values = 0, []
            while not operands["is_done"]:
                reads += operands["flow__reads"] != 0
                await operands.tick()
                values += [lane["first_source"]] * (operands["flow__writes"] != 0)
            await operands.tick()
            return reads, values

        for row in range(4):
            await run(1, [row, 0, 0], [0] * 3, target=2, is_immediate=6, immediates=[0, row, 1])
        assert (await run(3, [1, 1, 0], [1, *strides], memories=[0, 2, 2], is_immediate=0))[0] == cycles
        assert (await run(4, [0] * 3, [1] * 3, memories=[0, 2, 0], target=4))[1] == sums


def test_a_transposer_moves_each_element_across_the_diagonal():
    source, target = np.arange(9).reshape(3, 3), np.zeros((6, 3), int)

    @bench(Transposer(SIZES._replace(lanes=3)))
    async def _(unit):
        await unit.tick(start=1, read_stride=1, write_stride=2)
        for _ in range(3):
            unit.set(diagonal=source[unit["read_offsets"], range(3)])
            target[unit["write_offsets"], range(3)] = unit["turned"]
            await unit.tick(reads=1, writes=1)

    np.testing.assert_array_equal(target[::2], source.T)


def test_the_simd_tables_hold_a_nest_until_its_body_ends():
    @bench(SimdTables(SIZES))
    async def _(tables):
        nest = instruction("ADD", [2, 3], ("VMEM1", 4, 3, 1), ("OBUF", 5, 0, 2), -7)
        await tables.decode(f"{nest}; SET_INST 1 0 2; SET_IMM_HIGH IMM 9 1")
        tables.set(decoded__word=isa.encode("ADD", "VMEM1", 0, "IMM", 9, "IMM", 2))
        assert tables["bases"][:2] == [4, 5] and tables["immediates"] == [1 << 16, 2**32 - 7]
        for lasts in ([1, 2], [1, 2], [0, 0]):
            assert tables["lasts"] == [0] * 6 + lasts
            await tables.tick(ends_instruction=1)


def test_a_streams_loops_nest_as_they_are_first_named():
    @bench(StreamLoops("BASE"))
    async def _(loops):
        await loops.decode("""ST_CONFIG_BASE_LOOP_STRIDE MSB VMEM2 9 1; LD_CONFIG_BASE_LOOP_ITER 0 VMEM2 9 8
            ST_CONFIG_BASE_LOOP_ITER 0 VMEM2 2 5; ST_CONFIG_BASE_LOOP_ITER 0 VMEM2 9 3""")
        for place, loop in enumerate([(3, 1 << 16), (5, 0)]):
            loops.set(decoded__word=isa.encode("ST_START", 0, "VMEM2", 31, 4), place=place)
            assert (loops["count"], loops["last"], loops["stride"]) == (2, *loop)


def test_each_pass_takes_the_next_point_of_a_streams_tiles():
    *settings, start = transfer("LD", "VMEM1", 64, 1, tiles=[(2, 128), (2, 8)]).splitlines()

    @bench(Streams(SIZES))
    async def _(streams):
        for number, address in enumerate([64, 72, 192, 200, 64]):
            await streams.decode("\n".join(settings))
            streams.set(is_first_pass=number == 0, decoded__word=assemble(start)[0])
            await streams.tick(offered=1)
            assert await streams.take_bursts(port="loads") == [(address, 8)] and streams["passes"] == 4


def test_the_simd_unit_waits_for_each_tile_and_gives_it_back():
    words = block(simd=instruction("RELU", [1], ("VMEM1", 0, 0), ("OBUF", 0, 0)))[1:]

    @bench(SimdUnit(SIZES))
    async def _(simd):
        async def run(cycles):
            for _ in range(cycles):
                address = simd["address"]
                await simd.tick()
                simd.set(word=words[address], start=0)
            return simd["released"], simd["is_busy"]

        simd.set(has_array=1, has_tiles=1, start=1)
        assert await run(25) == (0, 1)
        simd.set(computed=1, stored=1)
        assert await run(25) == (1, 1)
        simd.set(computed=2, stored=2, has_tiles=0)
        assert await run(10) == (2, 0)


def test_the_controller_follows_links_and_skips_the_simd_group():
    words = program(64, {"simd": "NOP 0 0 0 0 0 0"}, {"array": "SA_LOOP_CFG 0 0 1"})

    @bench(Controller(SIZES))
    async def _(control):
        await control.tick(start=1, entry_address=64, entry_words=6)
        fetching, decoded, starts = [], [], []
        while not control["done"]:
            first, size = control["bursts__address"] // 4 - 16, control["bursts__size"] // 4
            ends = control["bursts__is_last"]
            fetching += [
                (words[first + at], ends and at == size - 1) for at in range(size * control["bursts__valid"])
            ]
            word, is_last = fetching[0] if fetching else (0, 0)
            decoded += [control["decoded__word"]] * control["decoded__valid"]
            starts += [(control["has_array"], control["has_simd"])] * control["starts_block"]
            control.set(bursts__ready=1)
            await control.tick(rows__valid=bool(fetching), rows__data=word, rows__is_last=is_last)
            fetching = fetching[1:]
        assert decoded == words[:1] + words[3:] and starts == [(0, 1), (1, 0)] and not control["fault"]
