"""The WGSL functions of library.wgsl, filled in for each type."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache
from importlib import resources
from string import Template

_CALL = re.compile(r"\b(\w+_(?:[fiu](?:32|64)|pair|bool))\(")

# The n-th coefficient in z, and how many are needed for f32 and for f64.
_SERIES: dict[str, tuple[Callable[[int], float], int, int]] = {
    "EXPM1_SERIES": (lambda n: 1 / math.factorial(n + 1), 7, 13),
    "ATANH_SERIES": (lambda n: 1 / (2 * n + 1), 5, 11),
    "ATAN_SERIES": (lambda n: (-1) ** n / (2 * n + 1), 9, 20),
    "SINE_SERIES": (lambda n: (-1) ** n / math.factorial(2 * n + 1), 5, 9),
    "COSINE_SERIES": (lambda n: (-1) ** n / math.factorial(2 * n), 5, 9),
}

# The most times that a function's own loop goes round.
LOOP_TRIPS = {"fmod_f32": 33, "fmod_f64": 257, "erf_f64": 150, "shifted_sine_f64": 7} | {
    f"pow_{kind}{width}": width + 1 for kind in "iu" for width in (32, 64)
}


@cache
def _turn_words(count: int) -> str:
    """The bits of 1 / (2 pi) as words, the first being its whole part. Pi is by Machin's formula."""
    bits = 32 * (count - 1)
    one = 1 << bits + 64

    def arc_cotangent(x: int) -> int:
        return sum((-1) ** n * (one // ((2 * n + 1) * x ** (2 * n + 1))) for n in range(bits // 4 + 16))

    turn = (one << bits) // (32 * arc_cotangent(5) - 8 * arc_cotangent(239))
    return ", ".join(f"{turn >> shift & 0xFFFFFFFF:#x}u" for shift in range(bits, -1, -32))


def _constants(register: str) -> dict[str, object]:
    width = 64 if register.endswith("64") else 32
    suffix, fraction = ("lu", 52) if width == 64 else ("u", 23)
    magnitude = 2 ** (width - 1) - 1
    infinite = magnitude >> fraction << fraction
    constants: dict[str, object] = {
        "T": register,
        "U": f"u{width}",
        "WIDTH": width,
        "FRACTION": f"{fraction}u",
        "EPSILON": repr(2.0**-fraction),
        "MAGNITUDE": f"{magnitude:#x}{suffix}",
        "INFINITE": f"{infinite:#x}{suffix}",
        "INF": f"from_bits_{register}({infinite:#x}{suffix})",
        "NAN": f"from_bits_{register}({magnitude:#x}{suffix})",
        "TURN_WORDS": _turn_words(7 if width == 32 else 39),
    }
    for name, (coefficient, *counts) in _SERIES.items():
        count = counts[width == 64]
        constants[name] = "".join(f"({float(coefficient(n))!r} + z * " for n in range(count - 1))
        constants[name] = f"{constants[name]}{coefficient(count - 1)!r}{')' * (count - 1)}"
    return constants


@cache
def functions() -> dict[str, str]:
    """The text of each function, by its name."""
    found = {}
    text = resources.files(__package__).joinpath("library.wgsl").read_text(encoding="utf-8")
    for block in text.split("\n// for ")[1:]:
        registers, template = block.split("\n", 1)
        for register in registers.split():
            source = Template(template.strip()).substitute(_constants(register))
            found[_CALL.findall(source)[0]] = source
    return found


def needed_by(code: str) -> list[str]:
    """The names of the functions that some code calls, directly or not."""
    names = list(dict.fromkeys(_CALL.findall(code)))
    for name in names:
        names += [callee for callee in dict.fromkeys(_CALL.findall(functions()[name])) if callee not in names]
    return names
