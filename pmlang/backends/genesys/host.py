"""The host's part of a program: what the instruction set can't express, and conversions at the ends."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from pmlang.backends.genesys.codelet import Codelet
from pmlang.ir import Apply, Layer, Reduce, Statement, Tensor
from pmlang.ir.traverse import postorder
from pmlang.passes.quantize.operands import Static, is_view

_CONVERTING = ("mul", "sub", "round", "min", "max", "cast")


class Kind(Enum):
    INPUT = "converts an input on its way in"
    OUTPUT = "converts an output on its way out"
    STEP = "computes what the accelerator can't"


@dataclass(frozen=True)
class HostStep:
    """Statements of one layer of the graph."""

    name: str
    operation: str
    kind: Kind
    statements: tuple[Statement, ...]


def with_host_steps(work: Sequence[Codelet | Statement], static: Static) -> list[Codelet | HostStep]:
    """The host waits until a layer needs one of its results, so that it breaks in seldom."""
    kinds = _conversions(work, static)
    result: list[Codelet | HostStep] = []
    waiting: dict[Tensor, Statement] = {}
    for each in work:
        if isinstance(each, Statement):
            waiting[each.out] = each
            continue
        if any(operand.tensor in waiting for operand in each.inputs):
            result += _steps(list(waiting.values()), kinds)
            waiting.clear()
        result.append(each)
    return [*result, *_steps(list(waiting.values()), kinds)]


def _steps(statements: Sequence[Statement], kinds: Mapping[Tensor, Kind]) -> Iterator[HostStep]:
    titles = dict(zip(statements, _titles(statements, kinds)))
    for (kind, layer), group in itertools.groupby(statements, titles.__getitem__):
        members = tuple(group)
        name = layer.name if layer else members[-1].label.name or members[-1].out.name
        yield HostStep(name, layer.op_name if layer else _operation_name(members), kind, members)


def _titles(statements: Sequence[Statement], kinds: Mapping[Tensor, Kind]) -> list[tuple[Kind, Layer | None]]:
    """The kind and the layer under which each is listed. Scaling is listed with the step that it serves."""
    titles = [(kinds.get(each.out, Kind.STEP), each.label.layer) for each in statements]
    for scaling, order in (("quantize", 1), ("dequantize", -1)):
        places = range(len(titles))[::order]
        for before, at in itertools.pairwise(places):
            kind, layer = titles[at]
            if layer and layer.op_name == scaling and kind == titles[before][0] == Kind.STEP:
                titles[at] = titles[before]
    return titles


def _operation_name(statements: Sequence[Statement]) -> str:
    parts = postorder(*(each.body for each in statements))
    names = [part.op for part in parts if isinstance(part, Apply | Reduce) and part.op != "cast"]
    names += ["scatter" for each in statements if each.write]
    if names:
        return "_".join(dict.fromkeys(names))
    return "gather" if any(each.body.can_fail for each in statements) else "copy"


def _conversions(work: Sequence[Codelet | Statement], static: Static) -> dict[Tensor, Kind]:
    """The statements that only scale or move an input on its way in, or an output on its way out."""
    statements = [each for each in work if isinstance(each, Statement)]
    sources = {each.out: static.varying(each)[0] for each in statements if only_converts(each, static)}
    computed = {each.out for each in statements} | {
        each.result.layout.tensor for each in work if isinstance(each, Codelet)
    }
    kinds: dict[Tensor, Kind] = {}
    for tensor, source in sources.items():
        if source not in computed or source in kinds:
            kinds[tensor] = Kind.INPUT
    needed: set[Tensor] = set()
    for each in reversed(work):
        if isinstance(each, Codelet):
            needed.update(operand.tensor for operand in each.inputs)
        elif each.out in sources and each.out not in needed:
            kinds[each.out] = Kind.OUTPUT
        else:
            needed.update(each.reads)
    return kinds


def only_converts(statement: Statement, static: Static) -> bool:
    body = statement.body
    if len(static.varying(statement)) != 1 or statement.write or body.can_fail or isinstance(body, Reduce):
        return False
    operations = [part for part in postorder(body) if isinstance(part, Apply)]
    scales = all(
        part.op in _CONVERTING and sum(not static.covers(each) for each in part.operands) <= 1
        for part in operations
    )
    return is_view(statement) or (
        scales and all(tensor.size == 1 for tensor in statement.reads if tensor in static)
    )
