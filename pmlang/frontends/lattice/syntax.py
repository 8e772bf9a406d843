"""The text of graph.mlir, as records."""

from __future__ import annotations

import re
import struct
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import lark

from pmlang.errors import FileFormatError, LimitError, Source

MAX_BYTES = 64 << 20


class Choice(NamedTuple):
    """`#lattice.KIND<value, key = setting, ...>`."""

    value: str
    settings: dict[str, Any]


class Type(NamedTuple):
    kind: str  # "tensor", "lattice.sparse_tensor" or "lattice.weight"
    element: str
    shape: tuple[int | None, ...] = ()


class Operation(NamedTuple):
    results: list[str]
    name: str
    operands: list[str]
    attributes: dict[str, Any]
    source: Source


class Module(NamedTuple):
    attributes: dict[str, Any]
    attribute_sources: dict[str, Source]
    arguments: list[tuple[str, Type]]
    operations: list[Operation]
    returned: Operation
    result_types: list[Type]
    source: Source


@cache
def _parser() -> lark.Lark:
    return lark.Lark.open("grammar.lark", rel_to=__file__, start="module", parser="lalr")


@lark.v_args(inline=True)
class _Records(lark.Transformer):
    def __init__(self, file: str) -> None:
        super().__init__()
        self._file = file

    def _at(self, token: lark.Token) -> Source:
        return Source(self._file, token.line or 1)

    def _listed(self, *items: Any) -> list[Any]:
        return [item for item in items if item is not None]

    arguments = operations = values = types = settings = _listed

    def module(self, _: Any, attributes: tuple[Any, Any], function: tuple[Any, ...]) -> Module:
        return Module(*attributes, *function)

    def function(self, name: lark.Token, arguments: Any, types: Any, body: Any, end: Operation) -> Any:
        if name != "@forward":
            raise FileFormatError(f"the function must be named @forward, not {name}", self._at(name))
        return arguments, body, end, types, self._at(name)

    def argument(self, name: lark.Token, declared: Type) -> tuple[str, Type]:
        return str(name), declared

    def operation(self, results: Any, name: Any, _: Any, operands: Any, attributes: Any, *types: Any) -> Any:
        names = [list(map(str, values or ())) for values in (results, operands)]
        return Operation(
            names[0], str(name), names[1], attributes[0] if attributes else {}, self._at(results[0])
        )

    def returned(self, values: list[lark.Token], *_: Type) -> Operation:
        return Operation([], "return", list(map(str, values)), {}, self._at(values[0]))

    def tensor_type(self, text: lark.Token) -> Type:
        match = re.fullmatch(r"tensor<((?:(?:\?|[0-9]{1,18})x)*)([a-z]+[0-9]+)>", "".join(text.split()))
        if match is None:
            raise FileFormatError(f"syntax error: {text} is not a tensor type", self._at(text))
        return Type("tensor", match[2], tuple(None if n == "?" else int(n) for n in match[1].split("x")[:-1]))

    def lattice_type(self, name: lark.Token, settings: list[tuple[str, Any]]) -> Type:
        return Type(str(name), str(dict(settings).get("dtype", settings[-1][0])))

    def attributes(self, *entries: Any) -> tuple[dict[str, Any], dict[str, Source]]:
        found, sources = {}, {}
        for name, value in filter(None, entries):
            if (key := name.strip('"')) in found:
                raise FileFormatError(f"the attribute '{key}' is given twice", self._at(name))
            found[key], sources[key] = value, self._at(name)
        return found, sources

    def entry(self, name: lark.Token, value: Any) -> tuple[lark.Token, Any]:
        return name, value

    def typed(self, number: float, kind: str | None) -> float:
        return float(number) if kind and kind.startswith("f") and abs(number) < 2**63 else number

    def string(self, token: lark.Token) -> str:
        """An escape is two hexadecimal digits for a byte, or one character."""

        def unescaped(match: re.Match[bytes]) -> bytes:
            code = match[1]
            return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

        return re.sub(rb"\\([0-9A-Fa-f]{2}|.)", unescaped, token[1:-1].encode()).decode(errors="replace")

    def strings(self, *tokens: lark.Token) -> list[str]:
        return [self.string(token) for token in tokens if token is not None]

    def array(self, _: str, *numbers: float) -> tuple[float, ...]:
        return numbers

    def choice(self, _: str, settings: list[tuple[str, Any]]) -> Choice:
        return Choice(settings[0][0], dict(settings[1:]))

    def setting(self, name: lark.Token, value: Any) -> tuple[str, Any]:
        return str(name), str(value) if isinstance(value, str) else value

    def number(self, token: lark.Token) -> float:
        if token.type == "BITS":  # how MLIR prints the floats that aren't finite
            return struct.unpack(">f", bytes.fromhex(token[2:]))[0]
        return int(token) if token.lstrip("+-").isdigit() else float(token)


def _syntax_error(error: lark.UnexpectedInput, file: str) -> FileFormatError:
    found = getattr(error, "token", None) or getattr(error, "char", None)
    what = f"unexpected {str(found)[:40]!r} in column {error.column}" if found else "the file ends too early"
    return FileFormatError(f"syntax error: {what}", Source(file, max(error.line, 1)))


def read_module(path: Path) -> Module:
    if path.stat().st_size > MAX_BYTES:
        raise LimitError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    try:
        tree = _parser().parse(path.read_text(encoding="utf-8-sig"))
        return _Records(str(path)).transform(tree)
    except UnicodeDecodeError as error:
        raise FileFormatError(f"{path} is not UTF-8 text: {error}") from None
    except lark.UnexpectedInput as error:
        raise _syntax_error(error, str(path)) from None
    except lark.exceptions.VisitError as error:
        raise error.orig_exc from None
