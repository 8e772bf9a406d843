"""A loop nest as text."""

from __future__ import annotations

from collections.abc import Iterator

from pmlang.backends.loops.nest import (
    Allocate,
    AllReduce,
    Barrier,
    Binding,
    For,
    If,
    Let,
    LoopIndex,
    Node,
    Prefetch,
    Scratchpad,
    Store,
)
from pmlang.ir import Index
from pmlang.ir.build import TRUE
from pmlang.ir.printer import ExpressionPrinter


class _Printer(ExpressionPrinter):
    def index_name(self, index: Index) -> str:
        return index.name if isinstance(index, LoopIndex) else super().index_name(index)


def format_nest(nest: Node) -> str:
    return "\n".join(_lines(nest, "")).replace("\0", ".")


def _lines(node: Node, indent: str) -> Iterator[str]:
    accessed = node.targets if isinstance(node, Store) else (node.load,) if isinstance(node, Prefetch) else ()
    printer = _Printer([*accessed, *node.expressions], ())
    if heading := _heading(node, printer):
        yield indent + heading
        yield from (f"{indent}    {definition}" for definition in printer.definitions)
    for child in node.children:
        yield from _lines(child, indent + "  " * isinstance(node, For | If))


def _heading(node: Node, printer: _Printer) -> str:
    text = printer.text
    match node:
        case For(index, _, _, binding, start, stop, width):
            kind = (
                "" if binding is Binding.SERIAL else binding.name.lower() + f"[{width}]" * (width > 1) + " "
            )
            end = index.extent if stop is None else f"min({text[stop]}, {index.extent})"
            return f"{kind}for {index.name} in [{text[start]}, {end})" + (
                f" until {text[node.until]}" if node.until else ""
            )
        case Let(index, value):
            return f"let {index.name} = {text[value]}"
        case Allocate(tensor, memory):
            kind = memory.name if isinstance(memory, Scratchpad) else memory.name.lower()
            return f"{kind} {tensor.name}: {tensor.dtype}{list(tensor.shape)}"
        case Store(targets, values, fold, guard):
            sides = [", ".join(text[expr] for expr in side) for side in (targets, values)]
            return f" {fold or ''}= ".join(sides) + ("" if guard is TRUE else f"  if {text[guard]}")
        case If(condition, _, is_rare):
            return f"if {'rarely ' * is_rare}{text[condition]}"
        case AllReduce(states, size, stride):
            folded = (f"{fold} of {', '.join(tensor.name for tensor in tensors)}" for fold, tensors in states)
            return f"all-reduce {'; '.join(folded)} over {size} threads" + f", {stride} apart" * (stride > 1)
        case Prefetch(load):
            return f"prefetch {text[load]}"
    return "barrier" if isinstance(node, Barrier) else ""
