"""A sweep's CSV file, with whatever a user, a spreadsheet or another sweep has added to it."""

from __future__ import annotations

import codecs
import csv
import io
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from pmlang.errors import FileFormatError
from pmlang.files import PathLike, require_writable, write_atomically

_SIGNATURE = {"model", "cycles", "fingerprint"}  # columns that every sweep's header has
_DELIMITERS = ",;\t"
_ENCODINGS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16"}


def check_sweep_file(path: PathLike) -> None:
    """Refuse a path that a sweep can't write, or where it would replace something else."""
    require_writable(path)
    Sheet(path)


class Sheet:
    """The lines of cells below a header. It is saved in the encoding and the dialect that it was found in."""

    def __init__(self, path: PathLike) -> None:
        real = Path(os.path.realpath(path))
        contents = real.read_bytes() if real.is_file() else b""
        self._path, self._delimiter = path, ","
        self._encoding = next(
            (name for mark, name in _ENCODINGS.items() if contents.startswith(mark)), "utf-8"
        )
        self._titles: list[list[str]] = []
        self._header: list[str] = []
        self.lines: list[list[str]] = []
        self._ending = "\n" if b"\n" in contents and b"\r" not in contents else "\r\n"
        with suppress(UnicodeError):
            text = contents.decode(self._encoding, "surrogateescape")  # other encodings pass through as bytes
            if not text.strip() or any(self._parse(text, delimiter) for delimiter in _DELIMITERS):
                return
        raise FileFormatError(
            f"{path} exists and isn't a sweep's file, which has the columns {', '.join(sorted(_SIGNATURE))};"
            " give the sweep another name"
        )

    def _parse(self, text: str, delimiter: str) -> bool:
        with suppress(csv.Error):
            lines = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
            for number, line in enumerate(lines):
                if _SIGNATURE.issubset(line):
                    self._titles, self._header, self.lines = lines[:number], line, lines[number + 1 :]
                    self._delimiter = delimiter
                    return True
        return False

    def add_columns(self, names: Sequence[str]) -> None:
        """Each that is missing goes after the one that precedes it in `names`."""
        position = 0
        for name in names:
            if name not in self._header:
                self._header.insert(position, name)
                for line in self.lines:
                    line[position:position] = [""] * (len(line) >= position)
            position = self._header.index(name) + 1

    def cells(self, line: Sequence[str]) -> dict[str, str]:
        """By column. Of two columns with one name, the first counts."""
        return dict(reversed(list(zip_longest(self._header, line, fillvalue=""))))

    def updated(self, line: Sequence[str], cells: Mapping[str, str]) -> list[str]:
        changed = [*line, *[""] * (len(self._header) - len(line))]
        for name, cell in cells.items():
            changed[self._header.index(name)] = cell
        return changed

    def save(self) -> None:
        writer = csv.writer(text := io.StringIO(), delimiter=self._delimiter, lineterminator=self._ending)
        writer.writerows([*self._titles, self._header, *self.lines])
        write_atomically(self._path, text.getvalue().encode(self._encoding, "surrogateescape"))
