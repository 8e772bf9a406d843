"""Writing WGSL so that each value is computed once, in the outermost block that has its operands."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pmlang.ir import Const


class Value(NamedTuple):
    text: str  # a name, a literal, a vector's component or something in parentheses
    register: str
    level: int = 0  # how many blocks deep it is defined
    const: Const | None = None
    span: tuple[int, int] | None = None  # the bounds of an int64 that is held in an i32
    origin: str | None = None  # the operation that made a float, if the driver's compiler can see it
    factors: frozenset[str] = frozenset()  # those that it can see in a product, or in a running sum's terms

    def __str__(self) -> str:
        return self.text


def type_name(register: str) -> str:
    return "vec2u" if register == "pair" else register


class Shader:
    """The body of an entry point. A value is safe to compute early, since no load can leave its buffer."""

    def __init__(self) -> None:
        self._lines: list[list[str]] = [[]]  # of each open block
        self._keys: list[list[Hashable]] = [[]]
        self._numbers = itertools.count()
        self.known: dict[Hashable, Any] = {}

    @property
    def level(self) -> int:
        return len(self._lines) - 1

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def remember(self, key: Hashable, value: Any, level: int) -> Any:
        """Keep something in `known` until the block at `level` ends."""
        self.known[key] = value
        self._keys[level].append(key)
        return value

    def let(self, text: str, register: str, operands: Iterable[Value], level: int = 0) -> Value:
        if text in self.known:
            return self.known[text]
        for operand in operands:
            level = max(level, operand.level)
        name = self.name("v")
        self._lines[level].append(f"let {name} = {text};")
        return self.remember(text, Value(name, register, level), level)

    def fresh(self, text: str, register: str) -> Value:
        """A value that is computed here and now, such as one read from memory that changes."""
        name = self.name("v")
        self.line(f"let {name} = {text};")
        return Value(name, register, self.level)

    def line(self, text: str, level: int = -1) -> None:
        self._lines[level].append(text)

    def barrier(self) -> None:
        self.line("workgroupBarrier();")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """An `else` must come straight after its `if`, whatever is meanwhile computed ahead of both."""
        outer = self._lines[-1]
        first = (
            max(at for at, line in enumerate(outer) if line.startswith("if"))
            if header == "else"
            else len(outer)
        )
        before, outer[first:] = outer[first:], []
        self._lines.append([])
        self._keys.append([])
        yield
        for key in self._keys.pop():
            self.known.pop(key, None)
        outer += [*before, f"{header} {{", *(f"  {line}" for line in self._lines.pop()), "}"]

    def text(self) -> str:
        return "\n".join(f"  {line}" for line in self._lines[0])


class Variables:
    """Values that are carried out of a block, or round a loop. A block assigns them only as it ends."""

    def __init__(self, shader: Shader, values: Sequence[Value]) -> None:
        self._shader = shader
        self._values = [Value(shader.name("r"), value.register, span=value.span) for value in values]
        for variable, value in zip(self._values, values):
            shader.line(f"var {variable}: {type_name(value.register)} = {value};")

    def read(self) -> list[Value]:
        level = self._shader.level
        return [value._replace(level=level) for value in self._values]

    @staticmethod
    def assign(results: Mapping[Variables, Sequence[Value]]) -> None:
        """All at once: a result that is another of the variables is copied before any changes."""
        moves = [
            (variables._shader, *pair)
            for variables, values in results.items()
            for pair in zip(variables._values, values, strict=True)
        ]
        moves = [
            (shader, variable, value) for shader, variable, value in moves if variable.text != value.text
        ]
        changed = {variable.text for _, variable, _ in moves}
        copies = [
            shader.fresh(value.text, "") if value.text in changed else value for shader, _, value in moves
        ]
        for (shader, variable, _), value in zip(moves, copies):
            shader.line(f"{variable} = {value};")
