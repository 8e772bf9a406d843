"""The host's part of a program: what the instruction set can't express, and conversions at the ends."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from pmlang.backends.genesys.config import Config
from pmlang.backends.genesys.mapping.codelet import Codelet
from pmlang.backends.genesys.mapping.fusion import LOAD_INSTRUCTIONS
from pmlang.backends.genesys.mapping.placing import Placing
from pmlang.backends.genesys.mapping.simd import lane_operations
from pmlang.ir import Apply, Layer, Program, Reduce, Statement, Tensor
from pmlang.ir.affine import points
from pmlang.ir.definitions import copy_of
from pmlang.ir.dtypes import is_float
from pmlang.ir.expr import Counter
from pmlang.ir.padding import summed_factors
from pmlang.ir.traverse import loads, own_indices, postorder
from pmlang.passes.quantize.loops import (
    Edge,
    Entry,
    Return,
    Scopes,
    Trip,
    crosses,
    in_stretches,
    is_stacking,
    results_of,
)
from pmlang.passes.quantize.operands import Static, is_view, row_write
from pmlang.passes.quantize.placement import from_positions

_CONVERTING = ("mul", "truediv", "add", "sub", "round", "min", "max", "cast")


class Kind(Enum):
    INPUT = "converts an input on its way in"
    OUTPUT = "converts an output on its way out"
    STEP = "computes what the accelerator can't"
    STATE = "converts a cache for the simulation alone: between real runs it stays in DRAM as it is"


@dataclass(frozen=True, eq=False)
class HostStep:
    """Statements of one layer of the graph. Without any, it only lays `moved` out, or reads it back."""

    name: str
    operation: str
    kind: Kind
    statements: tuple[Statement, ...]
    moved: tuple[Tensor, ...] = ()
    is_carry: bool = False  # it runs between two trips, and its statements all read the earlier one's values

    @property
    def results(self) -> list[Tensor]:
        return [*(statement.out for statement in self.statements), *self.moved]

    def finished(self, trip: Trip | None) -> list[Tensor]:
        """Its results, but for those that later trips add rows to."""
        stacked = {statement.out for statement in self.statements if is_stacking(statement)}
        growing = stacked if trip and not trip.is_last else ()
        return [tensor for tensor in self.results if tensor not in growing]

    @property
    def sources(self) -> list[Tensor]:
        made = {statement.out for statement in self.statements if not self.is_carry}
        read = (tensor for statement in self.statements for tensor in statement.reads if tensor not in made)
        return list(dict.fromkeys([*read, *self.moved]))

    def elements_read(self, tensor: Tensor) -> int:
        """A gather reads only what it picks."""
        bases = [statement.write.base for statement in self.statements if statement.write]
        if tensor in self.moved or tensor in bases:
            return tensor.size
        picked = (load for statement in self.statements for load in statement.loads if load.tensor is tensor)
        return min(sum(points(own_indices(element)) for element in picked), tensor.size)


Stretch = tuple[Counter | None, list[Codelet | HostStep]]  # a loop's body, or what lies between loops


def host_cycles(operation_count: int, traffic: int, config: Config) -> int:
    busy = max(operation_count / config.host_ops_per_cycle, 8 * traffic / config.dram_bits)
    return config.host_latency + math.ceil(busy)


def _positions(program: Program, static: Static) -> set[Tensor]:
    """In a graph of integers alone, 64-bit ones and masks are data like any other."""
    has_reals = any(is_float(tensor.dtype) for tensor in (*program.inputs, *program.producers))
    has_cache = any(statement.write and not crosses(statement) for statement in program.statements)
    found = from_positions(program, static)
    return found if has_reals else {tensor for tensor in found if has_cache and tensor.dtype.itemsize == 8}


def instruction_counts(program: Program, placing: Placing, limit: int) -> dict[Tensor, int]:
    """The statements for the accelerator, and about how many instructions each takes.

    Light work that lies among the host's, such as the positions in a sort, stays with it.
    """
    static, width = placing.static, placing.config.accumulator_bits
    positions = _positions(program, static)
    counts: dict[Tensor, int] = {}
    crossed: set[Tensor] = set()  # the integers that a loop's edges may pass on where they lie
    at_hand = set(program.inputs) - static - positions  # the data that no host step has computed
    for statement in program.statements:
        out, sources = statement.out, static.varying(statement)
        is_for_the_host = out in static or out in positions
        count = None if is_for_the_host else lane_operations(statement, static, placing.ranges, width)
        if isinstance(write := statement.write, Edge):
            count = None
            if not is_float(out.dtype) and (isinstance(write, Entry) or write.base in counts):
                crossed.add(out)
                at_hand.add(out)
        elif is_stacking(statement):
            count = count if sources and (sources[0] in counts or sources[0] in crossed) else None
        elif write:
            rows = row_write(statement, program)
            is_known = rows and all(
                load.tensor in positions or load.tensor in static for load in loads(rows.check)
            )
            count = count if rows and is_known and rows.state not in counts else None
        elif only_converts(statement, static) and sources[0] not in counts and sources[0] not in crossed:
            readers = program.consumers.get(out, [])
            is_operand = bool(readers) and all(summed_factors(reader.body) for reader in readers)
            count = None if is_operand or is_view(statement) else count
            at_hand.update([out] if sources[0] in at_hand else [])
        elif is_view(statement):
            count = None
        if count is not None and count <= limit:
            counts[out] = count + LOAD_INSTRUCTIONS * len(statement.loads)
            is_heavy = isinstance(statement.body, Reduce) and (
                summed_factors(statement.body)
                or all(tensor.dtype.name == "int8" for tensor in statement.reads)
            )
            at_hand.update([out] if is_heavy or statement.write or not at_hand.isdisjoint(sources) else [])
    wanted = set(program.outputs.values())
    for statement in reversed(program.statements):
        if statement.out in counts and statement.out not in wanted and statement.out not in at_hand:
            del counts[statement.out]
        elif statement.out in counts or (statement.out in wanted and only_converts(statement, static)):
            wanted.update(statement.reads)
    return counts


def with_host_steps(
    work: Sequence[Codelet | Statement], program: Program, placing: Placing, converted: Collection[Tensor]
) -> list[Stretch]:
    """The host does at the start all that it can, and otherwise waits until a layer needs a result."""
    statements = [item for item in work if isinstance(item, Statement)]
    added = (statement for statement in statements if statement.out not in program.producers)
    positions = _positions(program.with_statements([*program.statements, *added]), placing.static)
    stretches = _around_loops(work)
    statements = [
        item for loop, items in stretches if not loop for item in items if isinstance(item, Statement)
    ]
    outside = {statement.out for statement in statements}
    kinds = _conversions(work, placing, positions, converted)
    kinds = {tensor: kind for tensor, kind in kinds.items() if tensor in outside}
    entries = {item.out for item in work if isinstance(item, Statement) and isinstance(item.write, Entry)}
    early = set(program.inputs) | placing.static
    for statement in statements:
        if early.issuperset(statement.reads):
            early.update({statement.out} - entries)
            kinds |= dict.fromkeys({statement.out} & entries, Kind.INPUT)
    at_start = early | (entries & kinds.keys())
    first = [statement for statement in statements if statement.out in at_start]
    first.sort(
        key=lambda statement: (
            statement.out not in positions,
            statement.out in entries or kinds.get(statement.out, Kind.STEP) in (Kind.STEP, Kind.OUTPUT),
        )
    )
    counting = tuple(statement for statement in first if statement.out in positions)
    needed = dict.fromkeys(tensor for item in work if isinstance(item, Codelet) for tensor in item.needs)
    laid_out = [tensor for tensor in needed if tensor in program.inputs and tensor not in placing.static]
    result: list[Codelet | HostStep] = [
        HostStep(tensor.name, "copy", Kind.INPUT, (), (tensor,)) for tensor in laid_out
    ]
    result += [HostStep("positions", "index", Kind.INPUT, counting)] if counting else []
    result += _steps(first[len(counting) :], kinds)
    done = set(first)
    listed: list[Stretch] = [(None, result)]
    for loop, items in stretches:
        listed.append((loop, list(_interleaved([item for item in items if item not in done], kinds))))
    caches = {layout.tensor for layout in placing.caches.values()}
    results = dict.fromkeys(results_of(program).values())
    read_back = [tensor for tensor in results if tensor in placing.produced and tensor not in caches]
    listed.append((None, [HostStep(tensor.name, "copy", Kind.OUTPUT, (), (tensor,)) for tensor in read_back]))
    return listed


def _around_loops(
    work: Sequence[Codelet | Statement],
) -> list[tuple[Counter | None, list[Codelet | Statement]]]:
    """The host copies first values before a loop, and last values after it."""
    scopes = Scopes()

    def loop_of(item: Codelet | Statement) -> Counter | None:
        if isinstance(item, Statement):
            return scopes.note(item)
        if item.counter and not is_stacking(item.statements[-1]):
            scopes[item.result.tensor] = item.counter
        return item.counter

    stretches: list[tuple[Counter | None, list[Codelet | Statement]]] = []
    for loop, items in in_stretches(work, loop_of):
        parts: dict[type, list[Codelet | Statement]] = {Entry: [], Statement: [], Edge: []}
        for item in items:
            if isinstance(item, Statement) and type(item.write) in parts:
                parts[type(item.write)].append(copy_of(item.reads[0], item.out, item.label))
            else:
                parts[Statement].append(item)
        stretches += zip((None, loop, None), parts.values())
    return stretches


def _interleaved(
    items: Sequence[Codelet | Statement], kinds: Mapping[Tensor, Kind]
) -> Iterator[Codelet | HostStep]:
    waiting: dict[Tensor, Statement] = {}
    carries = []
    for item in items:
        if isinstance(item, Codelet):
            if not waiting.keys().isdisjoint(item.needs):
                yield from _steps(list(waiting.values()), kinds)
                waiting.clear()
            yield item
        elif isinstance(item.write, Return):
            carries.append(copy_of(item.reads[0], item.write.current, item.label))
        else:
            waiting[item.out] = item
    yield from _steps(list(waiting.values()), kinds)
    if carries:
        yield HostStep(carries[0].label.name, "carry", Kind.STEP, tuple(carries), is_carry=True)


def _steps(statements: Sequence[Statement], kinds: Mapping[Tensor, Kind]) -> Iterator[HostStep]:
    titles = dict(zip(statements, _titles(statements, kinds)))
    for (kind, layer), group in itertools.groupby(statements, titles.__getitem__):
        members = tuple(group)
        name = layer.name if layer else members[-1].label.name or members[-1].out.name
        yield HostStep(name, layer.op_name if layer else _operation_name(members), kind, members)


def _titles(statements: Sequence[Statement], kinds: Mapping[Tensor, Kind]) -> list[tuple[Kind, Layer | None]]:
    """The kind and the layer under which each is listed. Scaling is listed with the step that it serves."""
    titles = [(kinds.get(statement.out, Kind.STEP), statement.label.layer) for statement in statements]
    for at, statement in enumerate(statements[1:], 1):
        if titles[at][0] == titles[at - 1][0] == Kind.INPUT and statements[at - 1].out in statement.reads:
            titles[at] = titles[at - 1]
    for scalings, order in ((("quantize", "rearrange"), 1), (("dequantize",), -1)):
        places = range(len(titles))[::order]
        for before, at in itertools.pairwise(places):
            kind, layer = titles[at]
            if layer and layer.op_name in scalings and kind == titles[before][0] == Kind.STEP:
                titles[at] = titles[before]
    return titles


def _operation_name(statements: Sequence[Statement]) -> str:
    parts = postorder(*(statement.body for statement in statements))
    names = [part.op for part in parts if isinstance(part, Apply | Reduce) and part.op != "cast"]
    names += ["scatter" for statement in statements if statement.write]
    if names:
        return "_".join(dict.fromkeys(names))
    return "gather" if any(statement.body.can_fail for statement in statements) else "copy"


def _conversions(
    work: Sequence[Codelet | Statement],
    placing: Placing,
    positions: set[Tensor],
    converted: Collection[Tensor],
) -> dict[Tensor, Kind]:
    """The statements that only scale or move an input on its way in, or an output on its way out."""
    static, statements = placing.static, [item for item in work if isinstance(item, Statement)]
    sources = {
        statement.out: static.varying(statement)[0]
        for statement in statements
        if statement.out in converted or only_converts(statement, static)
    }
    computed = {statement.out for statement in statements} | placing.produced.keys()
    kinds = dict.fromkeys(positions, Kind.INPUT)
    for tensor, source in sources.items():
        if source not in computed or source in kinds:
            kinds[tensor] = Kind.INPUT
    needed, kept = set[Tensor](), placing.caches.keys() | positions
    for item in reversed(work):
        if isinstance(item, Codelet):
            needed.update(item.needs)
        elif item.out in sources and item.out not in needed and item.out not in kept:
            kinds[item.out] = Kind.OUTPUT
        else:
            needed.update(item.reads)
    resident = {layout.tensor for layout in placing.caches.values()}
    for tensor, source in sources.items():
        if (tensor in placing.caches and tensor in kinds) or (
            source in resident and kinds.get(tensor) is Kind.OUTPUT
        ):
            kinds[tensor] = Kind.STATE
            resident.add(tensor)
    for tensor, source in reversed(sources.items()):
        if kinds.get(tensor) is Kind.STATE and kinds.get(source) is Kind.INPUT and source in sources:
            kinds[source] = Kind.STATE
    return kinds


def only_converts(statement: Statement, static: Static) -> bool:
    body = statement.body
    if len(static.varying(statement)) != 1 or statement.write or body.can_fail or isinstance(body, Reduce):
        return False
    if is_view(statement):
        return True
    parts = [part for part in postorder(body) if isinstance(part, Apply) and not static.covers(part)]
    scales = all(
        part.op in _CONVERTING
        and sum(not static.covers(operand) for operand in part.operands) == 1
        and (part.op != "truediv" or static.covers(part.operands[1]))
        for part in parts
    )
    return scales and all(tensor.size == 1 for tensor in statement.reads if tensor in static)
