"""The SIMD unit's lanes: their arithmetic, their banks of the VMEMs, and the flow of operands."""

from __future__ import annotations

from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.isa import CASTS, MEANINGS, SIGMOID_EDGES, SIGMOID_LINES, Formats, limits
from pmlang.backends.genesys.rtl.sizes import Sizes
from pmlang.backends.genesys.rtl.units import (
    COUNT_BITS,
    AddressGenerator,
    Ram,
    Unit,
    add,
    choose,
    delayed,
    drive,
    is_any,
    matches,
    named,
    top_byte,
)

MEMORIES = ("OBUF", "VMEM1", "VMEM2")
REGISTERS = ("old", "a", "b")  # the destination's old value, and the two sources
OPERANDS = len(REGISTERS)
_SIGMOID_BITS = 5  # its constants are whole numbers of 32nds


def alu_control(sizes: Sizes) -> wiring.Signature:
    """What all the lanes share of an instruction. `one`, `edges` and `offsets` are in its format."""
    width = sizes.accumulator_bits
    ports = {"function": Out(8), "right": Out(6), "left": Out(5), "one": Out(width)}
    sigmoid = {
        "edges": Out(width + 3).array(len(SIGMOID_EDGES)),
        "offsets": Out(width).array(len(SIGMOID_LINES)),
    }
    return wiring.Signature(ports | sigmoid)


class AluDecoder(Unit):
    """Turns an instruction, and the integer bits from DTYPE_CFG, into shifts and constants at `start`."""

    def __init__(self, sizes: Sizes) -> None:
        self.width = sizes.accumulator_bits
        super().__init__(
            {"start": In(1), "word": In(32), "formats": In(8).array(3), "control": Out(alu_control(sizes))}
        )

    def build(self, m: Module) -> None:
        control, formats = self.control, Formats(self.width, *self.formats)
        casts = [
            (matches(self.word, mnemonic), formats.cast_shift(*widths)) for mnemonic, widths in CASTS.items()
        ]
        shift = named(
            m, "shift", choose([(is_any(self.word, ("MUL", "MACC")), formats.product_shift), *casts])
        )
        fraction = named(m, "fraction", Value.cast(formats.fraction)[:5])

        def fixed(value: float) -> Value:
            return (int(value * (1 << _SIGMOID_BITS)) << fraction).shift_right(_SIGMOID_BITS)

        with m.If(self.start):
            m.d.sync += [
                control.function.eq(self.word[24:]),
                control.right.eq(choose([(shift < 0, 0), (shift > 63, 63)], shift)),
                control.left.eq(Mux(shift < 0, -shift, 0)),
                control.one.eq(1 << fraction),
                *(port.eq(fixed(edge)) for port, edge in zip(control.edges, SIGMOID_EDGES)),
                *(port.eq(fixed(offset)) for port, (_, offset) in zip(control.offsets, SIGMOID_LINES)),
            ]


def _clipped(value: Value, bits: int) -> Value:
    if len(value) <= bits:
        return value
    top, (low, high) = value[bits - 1 :], limits(bits)
    return Mux(top.all() | ~top.any(), value[:bits].as_signed(), Mux(value[-1], low, high))


class Alu(Unit):
    """One lane's arithmetic, within a cycle. A conditional move that doesn't move has no result."""

    def __init__(self, sizes: Sizes) -> None:
        self.width, number = sizes.accumulator_bits, signed(sizes.accumulator_bits)
        ports = {"control": In(alu_control(sizes)), "old": In(number), "a": In(number), "b": In(number)}
        super().__init__(ports | {"result": Out(number), "has_result": Out(1), "overflow": Out(1)})

    def build(self, m: Module) -> None:
        control, a, b, width = self.control, self.a, self.b, self.width

        def is_function(*mnemonics: str) -> Value:
            return control.function.matches(*map(top_byte, mnemonics))

        # The sigmoid's lines are symmetric, and ~a is below an edge just where a is above its negative.
        magnitude, middle = named(m, "magnitude", Mux(a < 0, ~a, a).as_unsigned()), len(SIGMOID_LINES) // 2
        within = [named(m, f"within{at}", magnitude < edge) for at, edge in enumerate(control.edges)]
        slope = choose((holds, SIGMOID_LINES[middle + at][0]) for at, holds in enumerate(within))
        offset = choose(
            (holds, Mux(a < 0, control.offsets[middle - at], control.offsets[middle + at]))
            for at, holds in enumerate(within)
        )

        # One multiplier and one pair of shifters serve all the instructions.
        wide = named(m, "wide", Mux(is_function("MUL", "MACC"), a * b, a))
        right = choose([(is_function("RSHIFT"), b[:5]), (is_function("SIGMOID"), slope)], control.right)
        left = Mux(is_function("LSHIFT"), b[:5], control.left)
        raised = named(m, "raised", _clipped(wide, width + 1) << left)
        scaled = named(
            m,
            "scaled",
            _clipped(named(m, "shifted", Mux(control.left != 0, raised, wide >> right)), width + 2),
        )
        fraction = named(m, "fraction", (control.one - 1)[:width].as_signed())
        results: dict[str, Any] = {
            **dict.fromkeys(("MOVE", "COND_MOVE_TRUE", "COND_MOVE_FALSE"), a),
            **dict.fromkeys(("MUL", "RSHIFT"), scaled),
            **{mnemonic: _clipped(scaled, bits) for mnemonic, (_, bits) in CASTS.items()},
            "ADD": a + b,
            "SUB": a - b,
            "MACC": self.old + scaled,
            "MAX": Mux(a < b, b, a),
            "MIN": Mux(a < b, a, b),
            "LSHIFT": raised[:width].as_signed(),
            "NOT": ~a,
            "AND": a & b,
            "OR": a | b,
            "RELU": Mux(a < 0, 0, a),
            "ABS": Mux(a < 0, -a, a),
            "TANH": choose([(within[0], a), (a < 0, -control.one)], control.one),
            "SIGMOID": choose([(within[-1], scaled + offset), (a < 0, 0)], control.one),
            "FLOOR": a & ~fraction,
            "CEIL": a + fraction & ~fraction,
            "EQUAL": a == b,
            "NEQ": a != b,
            "GT": (a >= b) & (a != b),
            "GTE": a >= b,
            "LT": a < b,
            "LTE": (a < b) | (a == b),
        }
        exact = Signal(signed(width + 3))
        with m.Switch(control.function):
            for mnemonic in MEANINGS:
                with m.Case(top_byte(mnemonic)):
                    m.d.comb += exact.eq(results[mnemonic])
        skips = is_function("COND_MOVE_TRUE") & (b == 0) | is_function("COND_MOVE_FALSE") & (b != 0)
        drive(m, self, result=_clipped(exact, width), has_result=~skips, overflow=self.result != exact)


def operand_flow(sizes: Sizes) -> wiring.Signature:
    """Where an operand's register takes its next value from. With none of these, it keeps its value."""
    flags = dict.fromkeys(("is_immediate", "from_result", "from_previous"), Out(1))
    return wiring.Signature(
        flags | {"from_memory": Out(len(MEMORIES)), "immediate": Out(sizes.accumulator_bits)}
    )


def lane_control(sizes: Sizes) -> wiring.Signature:
    """Rows are read in one cycle, reach the operands' registers in the next, and give a result next."""
    ports = {"reads": Out(len(MEMORIES)), "read_rows": Out(sizes.simd_row_bits).array(len(MEMORIES))}
    ports |= dict.fromkeys(REGISTERS, Out(operand_flow(sizes)))
    return wiring.Signature(ports | {"writes": Out(len(MEMORIES)), "write_row": Out(sizes.simd_row_bits)})


class Lane(Unit):
    """A bank of each VMEM, the operands' registers and an ALU. Results are forwarded, so nothing waits.

    The offsets give each lane a row of its own in a transposition. With `takes_given` it writes that value.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, width, row = sizes, sizes.accumulator_bits, sizes.simd_row_bits
        ports = {"flow": In(lane_control(sizes)), "control": In(alu_control(sizes)), "sum": In(width)}
        ports |= {"read_offset": In(row), "write_offset": In(row), "takes_given": In(1), "given": In(width)}
        super().__init__(
            ports | {"banks": Out(width).array(2), "first_source": Out(width), "overflow": Out(1)}
        )

    def build(self, m: Module) -> None:
        sizes, flow, width = self.sizes, self.flow, self.sizes.accumulator_bits
        registers = [Signal(width, name=name, reset_less=True) for name in REGISTERS]
        alu = add(
            m, "alu", Alu(sizes), control=self.control, **{register.name: register for register in registers}
        )
        result = named(m, "result", Mux(self.takes_given, self.given, alu.result.as_unsigned()))
        has_result = named(m, "has_result", self.takes_given | alu.has_result)
        previous, had_result = delayed(m, "previous", result), delayed(m, "had_result", has_result)
        for at, (name, bank) in enumerate(zip(MEMORIES[1:], self.banks), 1):
            ram = add(m, name.lower(), Ram(width, sizes.vmem_rows), read=flow.reads[at], write_data=result)
            drive(
                m,
                ram,
                read_address=flow.read_rows[at] + self.read_offset,
                write_mask=flow.writes[at] & has_result,
            )
            drive(m, ram, write_address=flow.write_row + self.write_offset)
            m.d.comb += bank.eq(ram.read_data)
        for register in registers:
            operand = getattr(flow, register.name)
            sources = [
                (operand.is_immediate, operand.immediate),
                (operand.from_result & has_result, result),
                (operand.from_previous & had_result, previous),
                *zip(operand.from_memory, [self.sum, *self.banks]),
            ]
            m.d.sync += register.eq(choose(sources, register))
        m.d.comb += self.first_source.eq(registers[1])
        m.d.sync += self.overflow.eq(flow.writes.any() & ~self.takes_given & alu.overflow)


class OperandSequencer(Unit):
    """Walks an instruction's nest, and shares each memory's one read port among the operands.

    An operand is read only when its row changes, or `always_reads`. Its memory is a one-hot code, or 0 if it
    isn't read. The inputs stay as they are from `start` until `is_done`.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, row, loops = sizes, sizes.simd_row_bits, isa.SIMD_LOOPS
        ports = {"start": In(1), "always_reads": In(1), "lasts": In(COUNT_BITS).array(loops)}
        ports |= {"bases": In(row).array(OPERANDS), "strides": In(row).array(OPERANDS, loops)}
        ports |= {"memories": In(len(MEMORIES)).array(OPERANDS), "target": In(len(MEMORIES))}
        ports |= {"is_immediate": In(OPERANDS), "immediates": In(sizes.accumulator_bits).array(OPERANDS)}
        super().__init__(ports | {"flow": Out(lane_control(sizes)), "is_done": Out(1)})

    def build(self, m: Module) -> None:
        flow, row_bits = self.flow, self.sizes.simd_row_bits
        points = add(
            m,
            "points",
            AddressGenerator(isa.SIMD_LOOPS, [row_bits] * OPERANDS),
            start=self.start,
            lasts=self.lasts,
        )
        for walk, base, strides in zip(points.walks, self.bases, self.strides):
            drive(m, walk, base=base, strides=strides)
        rows = [walk.position for walk in points.walks]
        held = [Signal(row_bits, name=f"held{at}", reset_less=True) for at in range(OPERANDS)]
        holds = Signal(OPERANDS)
        needs = [
            named(
                m,
                f"needs{at}",
                Mux(points.valid & (self.always_reads | ~holds[at] | (held[at] != rows[at])), memory, 0),
            )
            for at, memory in enumerate(self.memories)
        ]
        for at, port in enumerate(flow.read_rows):
            m.d.comb += flow.reads[at].eq(Cat(need[at] for need in needs).any())
            m.d.comb += port.eq(choose((need[at], row) for need, row in zip(needs, rows)))
        served = [
            named(m, f"served{at}", need & Cat(port == row for port in flow.read_rows))
            for at, (need, row) in enumerate(zip(needs, rows))
        ]
        m.d.comb += points.advance.eq(
            points.valid & Cat(got == need for got, need in zip(served, needs)).all()
        )

        def in_two_cycles(name: str, value: Value) -> Value:
            return delayed(m, name, delayed(m, f"next_{name}", value))

        drive(m, flow, writes=in_two_cycles("writes", Mux(points.advance, self.target, 0)))
        drive(m, flow, write_row=in_two_cycles("write_row", rows[0]))
        drive(m, self, is_done=in_two_cycles("ends", points.advance & points.is_last))
        wrote, written_row = delayed(m, "wrote", flow.writes), delayed(m, "written_row", flow.write_row)
        for at, operand in enumerate(getattr(flow, name) for name in REGISTERS):
            with m.If(self.start):
                m.d.sync += [holds[at].eq(0), operand.is_immediate.eq(self.is_immediate[at])]
                m.d.sync += operand.immediate.eq(self.immediates[at])
            with m.Elif(served[at].any()):
                m.d.sync += [holds[at].eq(1), held[at].eq(rows[at])]
            m.d.sync += operand.from_memory.eq(served[at])
            drive(
                m, operand, from_result=(flow.writes & self.memories[at]).any() & (flow.write_row == held[at])
            )
            drive(m, operand, from_previous=(wrote & operand.from_memory).any() & (written_row == held[at]))
