"""Names and numbers spelled to fit a picture, and HTML and SVG in which any text is escaped."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any


def shortened(text: str, limit: int) -> str:
    """Cut in the middle, since names of layers differ at either end."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"


def brief(number: float) -> str:
    """Three digits and a prefix, as in 1.94M."""
    rounded = float(f"{number:.3g}")
    for size, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g}{prefix}"
    return f"{rounded:g}"


def brief_bytes(count: float) -> str:
    for size, unit in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= 999.5 * size / 1024:
            return f"{float(f'{count / size:.3g}'):g} {unit}"
    return f"{count:g} B"


def brief_energy(picojoules: float) -> str:
    return _with_prefix(picojoules, "J")


def brief_time(seconds: float) -> str:
    return _with_prefix(seconds * 1e12, "s")


def _with_prefix(trillionths: float, unit: str) -> str:
    rounded = float(f"{trillionths:.3g}")
    power = sum(rounded >= 1000**power for power in range(1, 5))
    return f"{rounded / 1000**power:g} {('p', 'n', 'µ', 'm', '')[power]}{unit}"


def ratio(cycles: int, bound: int) -> str:
    return f"{cycles / bound:,.2f}×" if bound else "–"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Markup(str):
    """Text that has been escaped."""


def printable(text: str) -> str:
    """Without the control characters that XML forbids."""
    return (
        text
        if text.isprintable()
        else "".join(character if character.isprintable() else "\ufffd" for character in text)
    )


def tag(name: str, *children: str | Iterable[str], **attributes: Any) -> Markup:
    """An element. In an attribute's name, `_` stands for `-`, and `kind` for `class`."""
    settings = "".join(
        f' {"class" if key == "kind" else key.replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    return Markup(f"<{name}{settings}>{''.join(map(_escaped, parts))}</{name}>")


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(text))


def _attribute(value: Any) -> str:
    return f"{value:.1f}" if isinstance(value, float) else _escaped(str(value))
