"""Programs that are written by hand, in words."""

import numpy as np

from pmlang.backends.genesys import Memory
from pmlang.backends.genesys.isa import encode


def assemble(text):
    """A negative number stands for its low 16 bits."""
    lines = (line.split() for line in text.replace(";", "\n").splitlines() if line.strip())
    return [
        encode(name, *(int(part) & 0xFFFF if part.lstrip("-").isdigit() else part for part in rest))
        for name, *rest in lines
    ]


def block(array="", simd="", link=None):
    words = []
    for unit, body in (("SYSTOLIC_ARRAY", assemble(array)), ("SIMD", assemble(simd))):
        if body:
            start, end = (f"SYNC_INST {unit} {edge} EXEC 0 0" for edge in ("START", "END"))
            words += [*assemble(f"{start} {len(body) + 1}"), *body, *assemble(f"{end} 0")]
    address, length = link or (0, 0)
    ending = (
        f"SET_BASE_ADDR LOW IMEM IBUF 0 {address}; LD_ST LD IMEM IBUF 0 {length}; BLOCK_END {int(not link)}"
    )
    return words + assemble(ending)


def program(address, *bodies):
    """Blocks that lie one after another from `address`. A body is the arguments of `block`."""
    lengths, words = [len(block(**body)) for body in bodies], []
    for number, body in enumerate(bodies, 1):
        link = (address + 4 * sum(lengths[:number]), lengths[number]) if number < len(bodies) else None
        words += block(**body, link=link)
    return words


def instruction(mnemonic, counts, *operands):
    """An operand is (memory, first row, a stride for each loop), or a number."""
    lines, names = [], []
    for place, operand in enumerate([*operands, 0][:3]):
        if isinstance(operand, int):
            lines.append(
                f"SET_IMM_LOW IMM {place} {operand & 0xFFFF}; SET_IMM_HIGH IMM {place} {operand >> 16}"
            )
            names.append([f"IMM {place}"] * len(counts))
            continue
        memory, first, *strides = operand
        names.append([f"{memory} {8 * place + level}" for level in range(len(counts))])
        lines += [
            f"BASE_SIGN_EXT {name} {first}; STRIDE_SIGN_EXT {name} {by}"
            for name, by in zip(names[-1], strides)
        ]
    for level, (count, *entries) in enumerate(zip(counts, *names)):
        lines.append(f"SET_ITER {level} 0 {count}; SET_INDEX {' '.join(entries)}")
    return "\n".join([*lines, "SET_INST 1 0 1", f"{mnemonic} {' '.join(name[0] for name in names)}\n"])


def transfer(direction, memory, address, rows, bits=32, first_row=0, loops=(), tiles=()):
    """`rows` at each point of `loops`. A loop is (count, stride in bytes)."""
    lines = [f"CONFIG_BASE_ADDR LSB {memory} 0 {address}", f"CONFIG_TILE_ADDR LSB {memory} 0 {first_row}"]
    for level, nest in (("BASE", tiles), ("TILE", loops)):
        for index, (count, stride) in enumerate(nest):
            lines.append(f"CONFIG_{level}_LOOP_ITER 0 {memory} {index} {count - 1}")
            lines.append(f"CONFIG_{level}_LOOP_STRIDE LSB {memory} {index} {stride & 0xFFFF}")
            lines.append(f"CONFIG_{level}_LOOP_STRIDE MSB {memory} {index} {stride >> 16}")
    lines.append(f"START 0 {memory} {bits - 1} {rows * max(bits // 8, 1)}")
    return "".join(f"{direction}_{line}\n" for line in lines)


def memory_with(contents, size=4096):
    """`contents` gives an array for each address."""
    memory = Memory(size)
    for address, values in contents.items():
        memory.write(address, np.asarray(values))
    return memory
