"""Random programs in words, which use the machine in ways that the compiler doesn't."""

import math

import numpy as np

from pmlang.backends.genesys import isa
from pmlang.backends.genesys.isa import CASTS, MEANINGS, UNARY, interleaved_rows, request_unit
from tests.backends.genesys.words import instruction, program, transfer

# Inputs lie below SUMS, and each later region is written by one unit.
SUMS, RESULTS, WORDS, SIZE = 0x8000, 0xC000, 0xF000, 0x20000
ROWS = 24  # of each VMEM, all of which a pass loads and stores


def random_memory(rng):
    """Bytes in which small numbers and extreme ones are common, at any width."""
    data = rng.integers(0, 256, SIZE, np.uint8).reshape(-1, 4)
    for kept in (0, 1, 2):
        chosen = rng.random(len(data)) < 0.15
        data[chosen, kept:] = rng.choice([0, 255], (chosen.sum(), 1))
    data[rng.random(len(data)) < 0.03] = (0, 0, 0, 128)
    return data.ravel()


def pick(rng, options):
    return options[rng.integers(len(options))]


def walk(rng, counts, rows):
    """A first row and strides that stay within `rows`."""
    while True:
        strides = [pick(rng, [0, 0, 1, 1, 1, 2, 3, -1]) for _ in counts]
        reaches = [(count - 1) * stride for count, stride in zip(counts, strides)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        if high - low < rows:
            return int(rng.integers(-low, min(rows - high, 3 - low))), *strides


def random_instruction(rng, config, obuf_rows):
    mnemonic, width = pick(rng, [*MEANINGS, "MUL", "MACC", "MACC", "TRANSPOSE"]), config.accumulator_bits
    counts = rng.integers(1, 4, rng.integers(1, 4)).tolist()
    memories = [("VMEM1", ROWS), ("VMEM2", ROWS), *([("OBUF", obuf_rows)] if obuf_rows else [])]
    target = pick(rng, memories[:2])
    if mnemonic == "TRANSPOSE":
        if config.lanes > ROWS:
            return ""
        name, rows = pick(rng, [memory for memory in memories if memory != target])
        source = (name, *walk(rng, [2, config.lanes], rows))
        return instruction(
            mnemonic, [2, config.lanes], (target[0], 0, min(ROWS - config.lanes, 4), 1), source
        )
    operands = []
    for name, rows in (target, *(pick(rng, memories) for _ in range(1 if mnemonic in UNARY else 2))):
        is_number = operands and rng.random() < 0.2
        number = int(rng.integers(-(2**31), 2**31)) >> int(rng.integers(32))
        operands.append(number if is_number else (name, *walk(rng, counts, rows)))
    formats = rng.integers(1, width + 1, 3)
    if mnemonic in CASTS:
        source, result = CASTS[mnemonic]
        formats[:2] = max(result - source // 2 + rng.integers(-8, 24), 0), source // 2
    elif mnemonic in ("MUL", "MACC"):
        formats[0] = max(formats[0], 2)
    return f"DTYPE_CFG 32FXP {' '.join(map(str, formats))}\n" + instruction(mnemonic, counts, *operands)


def random_simd(rng, config, tiles, obuf_rows=0):
    """Fills both VMEMs in pieces, runs instructions, and stores both, at any address and width."""
    widths = [
        bits
        for bits in (4, 8, 16, 32, 32)
        if bits <= config.accumulator_bits and config.lanes * bits % 8 == 0
    ]

    def pieces(direction, memory, address):
        first = 0
        for rows in pick(rng, [[24], [12, 12], [1, 8, 15]]):
            bits, points = pick(rng, widths), pick(rng, [n for n in (1, 2, 3, 4) if rows % n == 0])
            pitch = rows // points * config.lanes * bits // 8 + pick(rng, [0, 0, 1, 16])
            start = address + first * (4 * config.lanes + 16) + pick(rng, [0, 0, 0, 3])
            outer = [(count, pick(rng, [0, 4, 64, 67])) for count in tiles]
            yield transfer(direction, memory, start, rows // points, bits, first, [(points, pitch)], outer)
            first += rows

    loads = [
        *pieces("LD", "VMEM1", 0),
        *pieces("LD", "VMEM2", pick(rng, [0x1000, 0x1000 if obuf_rows else RESULTS])),
    ]
    before, after = (
        [random_instruction(rng, config, rows) for _ in range(rng.integers(5))] for rows in (obuf_rows, 0)
    )
    frees = ["SYNC_INST SIMD END BUF 0 0 0\n"] * int(rng.integers(2))
    stores = [*pieces("ST", "VMEM1", RESULTS), *pieces("ST", "VMEM2", RESULTS + 0x1400)]
    return "".join([*loads, *before, *frees, *after, *stores])


def random_array(rng, config, tiles, stores):
    """Gives the words, and the rows of OBUF that each tile writes."""
    lanes, bits, lines = config.lanes, config.data_bits, []

    def loop(number, count, **strides):
        lines.append(f"SA_LOOP_CFG 0 {number} {count - 1}")
        for name, stride in strides.items():
            for half, value in zip(("LOW", "HIGH"), isa.halves(stride)):
                lines.append(f"SET_LOOP_STRIDE {half} {name.replace('_', ' ')} {number} {value}")

    def dma(direction, buffer, address, points, size, unit, order=None):
        number = isa.DMA_LOOPS[direction, buffer][-1]
        gap = 0 if buffer == "OBUF" else pick(rng, [0, 0, 5])
        loop(number, points, **{f"{direction}_{buffer}": size * unit + gap})
        lines.append(f"SET_BASE_ADDR LOW BUFFER {buffer} 0 {address}")
        lines.append(f"LD_ST {direction} BUFFER {order or buffer} {number} {size}")

    vector, sums, group = request_unit(lanes, bits), config.accumulator_bits // 8, interleaved_rows(config)
    terms, outputs = (int(count) for count in rng.integers(1, 4, 2))
    dma("LD", "IBUF", pick(rng, [0, 1, 64]), 3, 3, vector)
    order, per_request = pick(rng, isa.WEIGHT_ORDERS), pick(rng, [1, 3, group])
    if order == "WBUF":
        dma("LD", "WBUF", 0x2000, 1, weight_rows := group, lanes * vector)
    else:
        dma("LD", "WBUF", 0x2003, 2 * lanes, per_request, vector, order)
        weight_rows = 2 * per_request
    lines.append(f"SET_BASE_ADDR LOW BUFFER WBUF 1 {group * rng.integers(2)}")
    if rng.random() < 0.8:
        dma("LD", "BBUF", 0x100, 2, 2 * sums, lanes)
    reduced = int(rng.integers(-1, len(tiles))) if stores else -1
    if stores:
        dma("LD", "OBUF", SUMS, outputs, sums, lanes)
        dma("ST", "OBUF", SUMS, 1, outputs * sums, lanes)
    for level, count in enumerate(tiles):
        step = 0 if level == reduced else outputs * sums * lanes * math.prod(tiles[level + 1 :])
        loads = {f"LD_{buffer}": pick(rng, [0, 0, 16, 33]) for buffer in ("IBUF", "WBUF", "BBUF")}
        loop(2 * level, count, **loads, LD_OBUF=step, ST_OBUF=step)
        lines += [f"SA_REDUCTION_LOOP 32 {2 * level} OUTER IC"] * (level == reduced)
    for position, is_reduced in enumerate(rng.permutation([True, False])):
        count, row = (terms, 0) if is_reduced else (outputs, 1)
        weights = int(weight_rows >= 5 or (weight_rows >= 3 and is_reduced))
        loop(
            8 + 3 * position,
            count,
            RD_IBUF=rng.integers(3),
            RD_WBUF=weights,
            RD_BBUF=row,
            RD_OBUF=row,
            WR_OBUF=row,
        )
        lines += [f"SA_REDUCTION_LOOP 32 {position} INNER IC"] * int(is_reduced)
    return "\n".join(lines), outputs


def random_words(rng, config, blocks=4):
    bodies = []
    for _ in range(blocks):
        tiles, kind = (
            rng.integers(1, 4, rng.integers(1, 3)).tolist(),
            pick(rng, ["simd", "array", "fused", "both"]),
        )
        array, rows = ("", 0) if kind == "simd" else random_array(rng, config, tiles, stores=kind != "fused")
        bodies.append(
            {"array": array, "simd": "" if kind == "array" else random_simd(rng, config, tiles, rows)}
        )
    return program(WORDS, *bodies)
