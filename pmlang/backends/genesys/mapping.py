"""Mapping layers onto the array and the SIMD unit, by how their loads depend on their loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pmlang.backends.genesys.allocation import VMEMS, Allocation
from pmlang.backends.genesys.codelet import ArrayPart, Buffer, Codelet, Operand, Packed, Rows, Span
from pmlang.backends.genesys.conventions import limits
from pmlang.backends.genesys.fusion import Group, groups
from pmlang.backends.genesys.host import only_converts
from pmlang.backends.genesys.naming import layer_name, loop_names
from pmlang.backends.genesys.nest import Nest, in_two_stages, padded_load, useful_splits
from pmlang.backends.genesys.placing import Placing, runs_along
from pmlang.backends.genesys.selection import Selection, Value, lane_operations
from pmlang.ir import Apply, Expr, Index, Load, Program, Reduce, Statement, Tensor, affine
from pmlang.ir.affine import ceil_div
from pmlang.ir.build import apply, cast, constant, where
from pmlang.ir.dtypes import INT64
from pmlang.ir.ranges import contains
from pmlang.ir.traverse import in_order, loads, postorder, replace_parts
from pmlang.passes.quantize.operands import product_of_views, uncast

# The host unrolls an operand's windows only if that leaves at most this share of the array's steps.
_WORTH_UNROLLING = 0.5


def map_program(program: Program, placing: Placing) -> Iterator[Codelet | Statement]:
    """Each layer, and each statement for the host, in the order in which they run."""
    static, outputs = placing.static, set(program.outputs.values())
    at_hand = set(program.inputs) - static  # the tensors that no host step has computed
    for each in groups(program, static, placing.config.accumulator_bits):
        if isinstance(each, Statement):
            if only_converts(each, static) and at_hand.issuperset(static.varying(each)):
                at_hand.add(each.out)
            yield each
        elif _is_worth_sending(each, at_hand, outputs):
            at_hand.add(each.last.out)
            yield from _layers(each, placing)
        else:
            yield from each.statements


def _layers(group: Group, placing: Placing) -> Iterator[Codelet | Statement]:
    """A group's layer or, for a long reduction, its layers. Each follows what the host rearranges for it."""
    pending = [group]
    while pending:
        mapping = _Mapping(pending.pop(), placing)
        if stages := mapping.stages():
            pending += reversed(stages)
        else:
            codelet = mapping.codelet()
            yield from placing.host
            placing.host.clear()
            yield codelet


def _is_worth_sending(group: Group, at_hand: set[Tensor], outputs: set[Tensor]) -> bool:
    """Light work among host steps, such as the positions in a sort, stays with them."""
    first = group.statements[0]
    is_heavy = isinstance(first.body, Reduce) and (
        product_of_views(first.body.body) is not None
        or all(each.dtype.name == "int8" for each in first.reads)
    )
    reads = (tensor for statement in group.statements for tensor in statement.reads)
    return is_heavy or group.last.out in outputs or not at_hand.isdisjoint(reads)


class _Mapping:
    def __init__(self, group: Group, placing: Placing) -> None:
        self.group, self.placing = group, placing
        self.lanes, self.width = placing.config.lanes, placing.config.accumulator_bits
        self.name, self.operation = layer_name(group)
        self.nest = Nest.of(group).with_masked_factors(placing.static)
        while split := next(self._splits(), None):
            self.nest = self.nest.split(*split)
        self.factors = self._array_factors()
        self.loads: list[Operand] = []

    def _varying_loads(self) -> list[Load]:
        found = loads(self.nest.term, self.nest.result)
        return [
            each for each in found if each is not self.nest.total and each.tensor not in self.placing.static
        ]

    def _splits(self) -> Iterator[tuple[Index, int]]:
        for each in self._varying_loads():
            layout = self.placing.produced.get(each.tensor)
            yield from useful_splits(layout.place(each.subscripts) if layout else each.subscripts)

    def _lane_use(self, loop: Index) -> float:
        """The share of the lanes that a loop keeps busy."""
        return loop.extent / (ceil_div(loop.extent, self.lanes) * self.lanes)

    def _moving(self, lane: Index) -> tuple[Index, ...]:
        """The loops along which a tile of the result has rows."""
        return (*(loop for loop in self.nest.axes if loop is not lane and loop.extent > 1), lane)

    def _result_lanes(self) -> list[Index]:
        return [loop for loop in self.nest.axes if self.nest.axis_of(loop) is not None]

    def stages(self) -> tuple[Group, Group] | None:
        """The halves of a reduction on the SIMD unit whose terms can't all be in VMEM at once."""
        if self.factors or not self.nest.reduced:
            return None
        config, source = self.placing.config, self.group.statements[0]
        operations = lane_operations(source, self.placing.static, self.width) or 0
        is_simple = all(map(padded_load, product_of_views(self.nest.term) or [self.nest.term]))
        is_simple = is_simple and not self.placing.ranges.may_wrap(uncast(self.nest.term))
        limit = max((config.capacity("VMEM1") - 8) // (2 if is_simple else operations + 3), 2)
        if math.prod(loop.extent for loop in self.nest.reduced) <= limit:
            return None
        return in_two_stages(self.group, limit, self.width, self.placing.names)

    def codelet(self) -> Codelet:
        macs = math.prod(loop.extent for loop in self.nest.axes + self.nest.reduced)
        is_product = self.nest.op == "add" and product_of_views(self.nest.term) is not None
        array, lane = self._array(*self.factors) if self.factors else (None, self._simd_lane())
        nest = self.nest
        loops = (*(loop for loop in nest.axes if loop is not lane), lane)
        allocation, buffer = self._simd(array, self._moving(lane))
        axis = nest.axis_of(lane)
        layout = self.placing.new_layout(nest.out, axis, lane.extent if lane.extent % self.lanes else None)
        self.placing.produced[nest.out] = layout
        place = layout.place(nest.subscripts)
        return Codelet(
            name=self.name,
            operation=self.operation,
            label=self.group.labels[0],
            statements=self.group.statements,
            loops=loops + nest.reduced,
            names=loop_names(nest, lane, array, self.group.labels[0]),
            reduced=nest.reduced,
            lane=lane,
            array=array,
            loads=self.loads,
            instructions=allocation.instructions,
            buffers=allocation.buffers,
            result=Operand("out", layout, place, buffer),
            macs=macs if is_product else 0,
        )

    # The array

    def _array_factors(self) -> tuple[Expr, Expr] | None:
        """(data, weights), if the reduction is one for the array."""
        nest, placing = self.nest, self.placing
        factors = product_of_views(nest.term) if nest.op == "add" else None
        if factors is None or not all(map(self._fits_the_array, factors)):
            return None
        for expr in (uncast(nest.term), Reduce("add", nest.reduced, nest.term)):
            if 8 * expr.dtype.itemsize < self.width and placing.ranges.may_wrap(expr):
                return None

        def as_weights(pair: tuple[Expr, Expr]) -> tuple[bool, ...]:
            data, weights = pair
            slides = any(
                each.indices & set(nest.reduced) and each.indices & set(nest.axes)
                for each in loads(weights)[0].subscripts
            )
            return placing.static.covers(weights), bool(self._own_lanes(weights, data)), not slides

        data, weights = max([factors, factors[::-1]], key=as_weights)
        shares_an_axis = bool(data.indices & weights.indices & set(nest.axes))
        return None if shares_an_axis and not self._own_lanes(weights, data) else (data, weights)

    def _fits_the_array(self, factor: Expr) -> bool:
        """Whether its values are narrow enough. The host checks those of a wide type as it writes them."""
        tensor = loads(factor)[0].tensor
        is_narrow = contains(limits(self.placing.config.data_bits), self.placing.ranges.of(factor))
        return is_narrow or (tensor not in self.placing.produced and tensor.dtype.kind == "i")

    def _own_lanes(self, weights: Expr, data: Expr) -> list[Index]:
        return [loop for loop in self._result_lanes() if loop in weights.indices and loop not in data.indices]

    def _array(self, data: Expr, weights: Expr) -> tuple[ArrayPart, Index]:
        placing, config = self.placing, self.placing.config
        lane = max(reversed(self._own_lanes(weights, data)), key=self._lane_use, default=None)
        if lane is None:
            self.nest, lane = self.nest.with_spare_lane()
        if (input_lane := self._input_lane(data)) is None:
            product = Apply("mul", (data, weights), data.dtype)
            self.nest = replace(self.nest, term=product).with_one_reduced_loop()
            (data, weights), (input_lane,) = self.nest.term.operands, self.nest.reduced
        own = [loop for loop in self.nest.axes if loop in weights.indices and loop is not lane]
        taps = [loop for loop in self.nest.reduced if loop in weights.indices and loop is not input_lane]
        bias = self._take_bias({*own, lane})

        def packed(name: str, expr: Expr, loops: Sequence[Index], memory: str) -> Packed:
            stem = loads(expr)[0].tensor.name if loads(expr) else self.name
            table = placing.tabulate(f"{stem}.packed", uncast(expr), loops)
            return Packed(name, table.tensor, tuple(loops), Buffer.dense(memory, loops), config.bits(memory))

        part = ArrayPart(
            placing.operand("data", data, input_lane, "IBUF"),
            packed("weight", weights, [*own, *taps, input_lane, lane], "WBUF"),
            packed("bias", bias or constant(0, INT64), [*own, lane], "BBUF"),
            Buffer.dense("OBUF", self._moving(lane)),
            input_lane,
        )
        return part, lane

    def _input_lane(self, data: Expr) -> Index | None:
        """The reduced loop to run across the array's inputs, or None if the host should unroll them all."""
        usable = [loop for loop in self.nest.reduced if self.placing.layout_for(data, loop, for_array=True)]
        best = max(usable, key=self._lane_use, default=None)
        if best is None or loads(data)[0].tensor in self.placing.produced:
            return best
        terms = math.prod(loop.extent for loop in self.nest.reduced)
        steps = terms / self.lanes / self._lane_use(best)
        return None if ceil_div(terms, self.lanes) <= _WORTH_UNROLLING * steps else best

    def _take_bias(self, loops: set[Index]) -> Expr | None:
        """Take out of the result a static value that is added to the sums, for the array to start from."""
        nest = self.nest
        users = [
            part
            for part in postorder(nest.result)
            if uncast(part) is not nest.total and any(uncast(each) is nest.total for each in part.operands)
        ]
        match users:
            case [Apply("add", operands) as addition] if 8 * addition.dtype.itemsize >= self.width:
                bias, _ = sorted(operands, key=lambda each: uncast(each) is nest.total)
                if self.placing.static.covers(bias) and bias.indices <= loops:
                    total = Load(Tensor("", (), addition.dtype), ())
                    self.nest = replace(
                        nest, total=total, result=replace_parts(nest.result, {addition: total})
                    )
                    return bias
        return None

    # The SIMD unit

    def _simd_lane(self) -> Index:
        """The loop that the operands lie along, or if the host writes them, one that fills the lanes."""
        operands, produced = self._varying_loads(), self.placing.produced
        fixed = [produced[each.tensor].place(each.subscripts) for each in operands if each.tensor in produced]
        fixed = [place for place in fixed if all(each.is_linear for each in place)]
        channel_axis = 1 if len(self.nest.subscripts) > 3 else len(self.nest.subscripts) - 1

        def merit(loop: Index) -> tuple[float, ...]:
            is_direct = all(self.placing.layout_for(each, loop) for each in operands)
            is_usual = self.nest.axis_of(loop) == channel_axis and self._lane_use(loop) >= 0.5
            return is_direct, is_usual, self._lane_use(loop)

        usable = [loop for loop in self._result_lanes() if all(runs_along(place, loop) for place in fixed)]
        lane = max(reversed(usable), key=merit, default=None)
        if lane is None:
            self.nest, lane = self.nest.with_spare_lane()
        return lane

    def _simd(self, array: ArrayPart | None, loops: tuple[Index, ...]) -> tuple[Allocation, Buffer]:
        placing, nest, lane = self.placing, self.nest, loops[-1]
        tables: dict[tuple[Index, ...], dict[Expr, Value]] = {}

        def leaf(expr: Expr) -> Value | None:
            if placing.static.covers(expr):
                others = tuple(in_order(expr.indices - {lane}))
                return tables.setdefault(others, {}).setdefault(expr, Value())
            if expr is nest.total:
                assert array
                return Value(rows=Rows(array.sums))
            if isinstance(expr, Load) or (expr is uncast(expr) and placing.layout_for(expr, lane)):
                name = "data" if nest.reduced and not (array or self.loads) else f"op{len(self.loads) + 1}"
                return Value(rows=Rows(self._load(name, expr, lane).buffer))
            return None

        result = nest.result
        if nest.reduced and not array:
            result = replace_parts(result, {nest.total: Reduce(nest.op, nest.reduced, nest.term)})
        root = Selection(placing.ranges, self.width, leaf).value(result)
        for others, members in tables.items():
            self._stack(members, others, lane)
        allocation = Allocation(nest.reduced + loops, lane, [each.buffer for each in self.loads])
        return allocation, allocation.result(root, loops)

    def _load(self, name: str, expr: Expr, lane: Index) -> Operand:
        self.loads.append(self.placing.operand(name, expr, lane, VMEMS[len(self.loads) % 2]))
        return self.loads[-1]

    def _stack(self, members: dict[Expr, Value], loops: tuple[Index, ...], lane: Index) -> None:
        """Load static values that vary alike as one table, since each VMEM has only one stream of loads."""
        (which,) = self.nest.fresh(len(members))
        *firsts, stacked = (cast(each, INT64) for each in members)
        for number, each in enumerate(firsts):
            stacked = where(apply("eq", affine(which), affine(number)), each, stacked)
        table = self.placing.tabulate(f"{self.name}.constants", stacked, [*loops, which, lane])
        operand = self._load("constants", table, lane)
        operand.place = (*operand.place[: len(loops)], affine(0), *operand.place[len(loops) + 1 :])
        spans = [span for span in operand.buffer.spans if span.terms[0][0] is not which]
        operand.buffer.spans = (*spans, Span((), len(loops), 1, len(members))) if firsts else tuple(spans)
        for number, value in enumerate(members.values()):
            value.rows = Rows(operand.buffer, number)
