"""From an integer Program to Codelets and host steps.

`host` picks the accelerator's statements, and `fusion` groups them. `layers` maps each group's `nest` onto
the array and the `simd` unit, while `placing` gives each tensor a `layout`. Equal layers are mapped once: a
later one is the first, on other tensors.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from pmlang.backends.genesys.isa import limits
from pmlang.backends.genesys.mapping.codelet import Codelet, Operand, Packed
from pmlang.backends.genesys.mapping.fusion import Fusion, Group, groups, with_whole_products
from pmlang.backends.genesys.mapping.host import instruction_counts
from pmlang.backends.genesys.mapping.layers import add_layer
from pmlang.backends.genesys.mapping.layout import Layout
from pmlang.backends.genesys.mapping.placing import Placing
from pmlang.ir import Program, Statement, Tensor, box
from pmlang.ir.build import load
from pmlang.passes.quantize.loops import Edge, Entry, Return, Scopes, in_stretches

# A block's words: about this many for the array's tables and the store, and this many for each instruction.
_FIXED_WORDS, _INSTRUCTION_WORDS = 250, 10
_LEAST_INSTRUCTIONS = 12


def map_program(program: Program, placing: Placing) -> list[Codelet | Statement]:
    """Each layer, and each statement for the host, in the order in which they run."""
    room = placing.config.depths["INSTR_MEM"] - _FIXED_WORDS
    limit = max(room // _INSTRUCTION_WORDS, _LEAST_INSTRUCTIONS)
    stretches = in_stretches(with_whole_products(program).statements, Scopes().note)
    program = program.with_statements(
        statement
        for _, statements in stretches
        for statement in sorted(statements, key=lambda statement: isinstance(statement.write, Return))
    )
    precedents, scopes = _Precedents(program, placing), Scopes()
    looped = {statement for counter, statements in stretches if counter for statement in statements}
    for item in groups(program, placing.static, instruction_counts(program, placing, limit), limit):
        if isinstance(item, Statement):
            if not _stays_on_chip(item, program, placing):
                placing.work.append(item)
        elif item.last in looped:
            add_layer(item.group(), program, placing)
        else:
            precedents.add_layers(item)
    for work in placing.work:
        if isinstance(work, Statement):
            scopes.note(work)
        elif not work.renaming:
            work.counter = [scopes.note(statement) for statement in work.statements][-1]
    return placing.work


def _stays_on_chip(statement: Statement, program: Program, placing: Placing) -> bool:
    """Whether a layer's result can leave a loop, or reach the next trip, without the host."""
    write = statement.write
    if not isinstance(write, Edge) or isinstance(write, Entry) or write.base not in placing.produced:
        return False
    (base,) = statement.reads
    if not isinstance(write, Return):
        placing.produced[statement.out] = placing.produced[base]
        return True
    on_host = (item for item in placing.work if isinstance(item, Statement))
    if any(write.current in item.reads for item in on_host) or any(
        isinstance(reader.write, Edge) for reader in program.consumers.get(write.current, ())
    ):
        return False
    pairs: dict[Layout, Layout] = {}
    for old in placing.layouts(write.current):
        if not (new := placing.produced[base]).can_follow(old) or new in pairs:
            axes = box(base.shape)
            copy, _ = placing.names.tabulate(f"{base.name}.carried", load(base, axes), axes, statement.label)
            values = limits(old.bits) if old.bits > new.bits else placing.ranges.of_tensor(base)
            placing.ranges.tensors[copy.out] = values
            add_layer(Group(copy, None, (statement.label,), old.axis), program, placing)
            if not (new := placing.produced[copy.out]).can_follow(old):
                return False
        pairs[new] = old
    for new, old in pairs.items():
        new.twin, old.twin = (write.counter, old), (write.counter, new)
        new.feeds_array = old.feeds_array = True  # so that no step changes the bits of one alone
        new.fill = old.fill = new.fill if old.fill is None else old.fill
    return True


AnyOperand = TypeVar("AnyOperand", bound=Operand | Packed)


class _Precedent(NamedTuple):
    """What mapping some statements made, and how it left the layouts."""

    statements: Sequence[Statement]
    tensors: list[Tensor]  # that existed before
    codelets: list[Codelet]
    tables: list[Statement]
    layouts: dict[Tensor, list[tuple[Layout, Layout]]]  # each with a copy of it as it then was
    copies: dict[Tensor, dict[Hashable, Tensor]]


def _names(statements: Sequence[Statement]) -> list[str]:
    """Those that a layer may be named after."""
    return [
        name
        for statement in statements
        for name in (statement.label.name, getattr(statement.label.layer, "name", ""), statement.out.name)
    ]


class _Precedents:
    """Maps each group, unless an equal one has been mapped."""

    def __init__(self, program: Program, placing: Placing) -> None:
        self.program, self.placing = program, placing
        self._known: dict[Hashable, _Precedent] = {}

    def add_layers(self, fusion: Fusion) -> None:
        placing, statements = self.placing, fusion.members
        key, tensors = self._situation(statements)
        if precedent := self._known.get(key):
            self._follow(precedent, statements, tensors)
            return
        work, tables = len(placing.work), len(placing.requested)
        add_layer(fusion.group(), self.program, placing)
        codelets = [item for item in placing.work[work:] if isinstance(item, Codelet)]
        if len(codelets) == len(placing.work) - work and not any(member.write for member in statements):
            made = [table.out for table in placing.requested[tables:]]
            made += [codelet.result.tensor for codelet in codelets]
            layouts = {
                tensor: [(layout, replace(layout)) for layout in placing.layouts(tensor)]
                for tensor in (*tensors, *made)
            }
            copies = {tensor: dict(placing.copies[tensor]) for tensor in layouts if tensor in placing.copies}
            self._known[key] = _Precedent(
                statements, tensors, codelets, placing.requested[tables:], layouts, copies
            )

    def _situation(self, statements: Sequence[Statement]) -> tuple[Hashable, list[Tensor]]:
        """All that the mapping depends on, and the tensors that it may touch."""
        placing = self.placing
        used = [tensor for statement in statements for tensor in (*statement.reads, statement.out)]
        tensors = list(dict.fromkeys(used))
        for tensor in tensors:
            tensors += [copy for copy in placing.copies.get(tensor, {}).values() if copy not in tensors]
        facts = (
            (
                tensor in placing.static,
                tensor in placing.produced,
                placing.ranges.tensors.get(tensor),
                *((layout.axis, layout.geometry) for layout in placing.layouts(tensor)),
                *placing.copies.get(tensor, ()),
            )
            for tensor in tensors
        )
        labels = (
            (statement.label.index_names, getattr(statement.label.layer, "op_name", None))
            for statement in statements
        )
        names = _names(statements)
        pattern = (*map(tensors.index, used), *map(names.index, names))
        return (*map(placing.form, statements), *pattern, *labels, *facts), tensors

    def _follow(self, precedent: _Precedent, statements: Sequence[Statement], tensors: list[Tensor]) -> None:
        placing, renaming = self.placing, dict(zip(precedent.tensors, tensors))
        names = {old.name: new.name for old, new in renaming.items()}
        names |= zip(_names(precedent.statements), _names(statements))
        labels = {old.label: new.label for old, new in zip(precedent.statements, statements)}

        def like(tensor: Tensor) -> Tensor:
            stem = tensor.name
            while stem not in names and "." in stem:
                stem = stem.rpartition(".")[0]
            name = names.get(stem, stem) + tensor.name.removeprefix(stem)
            made = placing.names.tensor(name, tensor.shape, tensor.dtype)
            placing.ranges.tensors[made] = placing.ranges.of_tensor(tensor)
            return made

        for table in precedent.tables:
            key = (placing.form(table), *(renaming[tensor] for tensor in table.reads))
            if key not in placing.tabulated:
                placing.tabulated[key] = made = like(table.out)
                placing.static.add(made)
                placing.tables.append((table, renaming))
            renaming[table.out] = placing.tabulated[key]
        layouts: dict[Layout, Layout] = {}
        for tensor, versions in precedent.layouts.items():
            new = renaming[tensor] = renaming.get(tensor) or like(tensor)
            for number, (layout, then) in enumerate(versions):
                if number == len(placing.layouts(new)):
                    if tensor in placing.produced:
                        placing.produced[new] = replace(then, tensor=new)
                    else:
                        placing.uploaded.setdefault(new, []).append(replace(then, tensor=new))
                layouts[layout] = twin = placing.layouts(new)[number]
                twin.fill, twin.feeds_array = then.fill, twin.feeds_array or then.feeds_array
        for tensor, copies in precedent.copies.items():
            placing.copies[renaming[tensor]] = {key: renaming[copy] for key, copy in copies.items()}

        def moved(operand: AnyOperand) -> AnyOperand:
            if isinstance(operand, Packed):
                return replace(operand, tensor=renaming[operand.tensor])
            return replace(operand, layout=layouts[operand.layout])

        for codelet in precedent.codelets:
            if array := codelet.array:
                bias = array.bias and moved(array.bias)
                array = replace(array, data=moved(array.data), weight=moved(array.weight), bias=bias)
            placing.work.append(
                replace(
                    codelet,
                    name=names[codelet.name],
                    label=labels.get(codelet.label, statements[0].label),
                    renaming=renaming,
                    array=array,
                    loads=list(map(moved, codelet.loads)),
                    result=moved(codelet.result),
                    extents={},
                    tile={},
                )
            )
