"""The part of a config that shapes the hardware, and the configs that can't be built."""

from __future__ import annotations

import math
from typing import NamedTuple

from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.isa import interleaved_rows
from pmlang.errors import ConfigError

# Bursts are cut at multiples of this many bus words. So none crosses 4 KiB, and no port waits long.
BURST_WORDS = 8
_AXI_WIDTHS = (32, 64, 128, 256, 512, 1024)
_MAX_LANES = 128  # the largest of the GeneSys project's designs
_MAX_ROWS = 1 << 16  # an iterator's base and stride are held in one half of a word
_MAX_LATENCY = 50_000  # so that the reads in flight can be counted in 16 bits
_ROUND_TRIP = 8  # cycles from the arbiter to DRAM and back, besides DRAM's latency
_LEAST_READS = 128  # enough for the default latency, so that designs which differ only below it are one


class Sizes(NamedTuple):
    """Rows are those of one half, where a buffer has two."""

    lanes: int
    data_bits: int
    accumulator_bits: int
    bus_bytes: int
    group: int  # the rows of IBUF, or of a column of WBUF, that one word of its RAM holds
    ibuf_rows: int
    wbuf_rows: int
    bbuf_rows: int
    obuf_rows: int
    vmem_rows: int
    immediates: int
    block_words: int
    reads_in_flight: int

    @property
    def vector_bytes(self) -> int:
        """Of a row of IBUF."""
        return self.lanes * self.data_bits // 8

    @property
    def sum_bytes(self) -> int:
        """Of a row of BBUF, OBUF or a VMEM."""
        return self.lanes * self.accumulator_bits // 8

    @property
    def element_bits(self) -> list[int]:
        """The widths in which the SIMD unit loads and stores."""
        return [
            bits for bits in (4, 8, 16, 32) if bits <= self.accumulator_bits and self.lanes * bits % 8 == 0
        ]

    @property
    def simd_row_bits(self) -> int:
        return bits_for(max(self.vmem_rows, self.obuf_rows))


def bits_for(count: int) -> int:
    """The width of a number below `count`. It is never 0, which Verilog can't declare."""
    return max((count - 1).bit_length(), 1)


def read_window(config: Config) -> int:
    """The bus words in flight that keep DRAM busy. More would only delay an urgent load."""
    return math.ceil((config.dram_latency + _ROUND_TRIP) * config.dram_rate)


def sizes_of(config: Config) -> Sizes:
    def require(holds: bool, key: str, value: int, rule: str) -> None:
        if not holds:
            raise ConfigError(f"{key} is {value}, but the generated hardware {rule}")

    bus, latency = 8 * config.bus_bytes, config.dram_latency
    require(2 <= config.lanes <= _MAX_LANES, "ARRAY_M", config.lanes, f"has 2 to {_MAX_LANES} lanes")
    require(bus in _AXI_WIDTHS, "PARAM_BUF_CHANNEL_BW", bus, "has an AXI4 port of 32, 64, ... or 1024 bits")
    one_port = f"has one AXI4 port, of PARAM_BUF_CHANNEL_BW = {bus} bits"
    require(config.dram_bits <= bus, "DRAM_BW", config.dram_bits, one_port)
    require(latency <= _MAX_LATENCY, "DRAM_LATENCY", latency, f"covers at most {_MAX_LATENCY} cycles")
    for buffer in ("IBUF", "WBUF", "BBUF", "OBUF", "VMEM1", "INSTR_MEM"):
        key, rule = buffer.removesuffix("1").removesuffix("_MEM"), f"gives a tile at most {_MAX_ROWS} rows"
        require(config.capacity(buffer) <= _MAX_ROWS, f"{key}_DEPTH", config.depths[buffer], rule)
    return Sizes(
        lanes=config.lanes,
        data_bits=config.data_bits,
        accumulator_bits=config.accumulator_bits,
        bus_bytes=config.bus_bytes,
        group=interleaved_rows(config),
        ibuf_rows=config.capacity("IBUF"),
        wbuf_rows=config.capacity("WBUF"),
        bbuf_rows=config.capacity("BBUF"),
        obuf_rows=config.capacity("OBUF"),
        vmem_rows=config.capacity("VMEM1"),
        immediates=min(config.depths["IMM"], 32),  # an operand's index has five bits
        block_words=config.depths["INSTR_MEM"],
        reads_in_flight=max(1 << bits_for(read_window(config)), _LEAST_READS),
    )


def reset_cycles(config: Config) -> int:
    """The registers between the columns have no reset, and take this long to flush."""
    return config.lanes + 8
