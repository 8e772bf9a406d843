"""Tables as plain text, which are never cut to a terminal's width."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """The first column and columns of words are aligned left, and the rest right."""
    cells = [
        list(header),
        *([f"{each:,}" if type(each) is int else str(each) for each in row] for row in rows),
    ]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    is_text = [k == 0 or not any(row[k][:1].isdigit() for row in cells) for k in range(len(header))]
    aligned = [
        [each.ljust(width) if left else each.rjust(width) for each, width, left in zip(row, widths, is_text)]
        for row in cells
    ]
    return "\n".join("  ".join(row).rstrip() for row in aligned)
