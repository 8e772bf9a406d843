"""Building HTML and SVG so that text is escaped unless it is already markup."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any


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
