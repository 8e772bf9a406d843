"""Mapping layers onto the array and the SIMD unit, by how their loads depend on their loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pmlang.backends.genesys.isa import limits
from pmlang.backends.genesys.mapping.codelet import ArrayPart, Buffer, Codelet, Operand, Packed, Rows, Span
from pmlang.backends.genesys.mapping.fusion import Group
from pmlang.backends.genesys.mapping.nest import (
    Nest,
    across_rows_first,
    in_two_stages,
    totals_first,
    useful_splits,
)
from pmlang.backends.genesys.mapping.placing import Placing, runs_along
from pmlang.backends.genesys.mapping.simd import Allocation, Selection, Value, lane_operations
from pmlang.ir import (
    Apply,
    Expr,
    Index,
    Label,
    Layer,
    Load,
    Program,
    Quotient,
    Reduce,
    Tensor,
    affine,
    box,
    ravel,
    unravel,
)
from pmlang.ir.affine import ceil_div, points
from pmlang.ir.build import apply, cast, constant, load, subscript, where
from pmlang.ir.dtypes import INT64
from pmlang.ir.padding import padded_load, product_of_views, summed_factors, uncast
from pmlang.ir.ranges import contains
from pmlang.ir.traverse import in_order, loads, postorder, replace_parts, substitute
from pmlang.passes.quantize.loops import is_stacking
from pmlang.passes.quantize.operands import element_of, is_linear, on_axes, row_write

# The host unrolls an operand's windows only if that leaves at most this share of the steps, and saves time.
_WORTH_UNROLLING = 0.5
_SPARE_ROWS = 8  # of a VMEM, for a reduction's tables and totals


def add_layer(group: Group, program: Program, placing: Placing) -> None:
    """A group's layer or, for a long reduction, its layers. Each follows what is rearranged for it."""
    pending = [group]
    while pending:
        mapping = _Mapping(pending.pop(), program, placing)
        if stages := mapping.stages():
            placing.ranges.tensors[stages[0].last.out] = placing.ranges.of(stages[0].last.body)
            pending += reversed(stages)
        else:
            placing.work.append(mapping.codelet())


class _Mapping:
    def __init__(self, group: Group, program: Program, placing: Placing) -> None:
        self.group, self.program, self.placing = group, program, placing
        self.lanes, self.width = placing.config.lanes, placing.config.accumulator_bits
        self.name, self.operation = layer_name(group)
        self.loads: list[Operand] = []
        # What transposed operands may take of a VMEM in the smallest tile.
        self.room = placing.config.capacity("VMEM1") - 2 * _SPARE_ROWS
        self.group = group = self._with_sums_split(group)
        nest = Nest.of(group).with_masked_factors(placing.static).with_rotations_as_choices(placing.produced)
        is_product = nest.op == "add" and product_of_views(nest.term) is not None
        self.nest, saving = nest.with_phases()
        self.macs = points(nest.axes + nest.reduced) // saving if is_product else 0
        self.nest = self.nest.map(self._enlarged) if saving == 1 and is_product else self.nest
        while split := next(self._splits(), None):
            self.nest = self.nest.split(*split)
        self.factors = self._array_factors()
        if not self.factors and not group.reduction and (loop := self._summed_by_the_array()):
            term = self.nest.term
            ones = placing.tabulate(f"{self.name}.ones", constant(1, uncast(term).dtype), [loop])
            self.nest = replace(self.nest, term=Apply("mul", (term, cast(ones, term.dtype)), term.dtype))
            self.factors = self._array_factors()

    def _summed_by_the_array(self) -> Index | None:
        """The loop, if it adds up many rows of narrow values. With weights of 1 a row takes one step."""
        nest, placing, element = self.nest, self.placing, uncast(self.nest.term)
        if nest.op != "add" or not isinstance(element, Load) or element.tensor not in placing.produced:
            return None
        is_exact = element.dtype.kind == "i" and 8 * nest.term.dtype.itemsize >= self.width
        is_long = points(nest.axes) >= self.lanes and self.room >= 2 * self.lanes
        loop = self._reduced_lane() if is_exact and is_long else None
        return loop if loop and placing.layout_for(element, loop, for_array=True) else None

    def _with_sums_split(self, group: Group) -> Group:
        """Split the summed loops in the statement itself, since its stages are cut from that."""
        source = group.statements[0]
        is_plain = all(is_linear(element.subscripts) for element in source.loads)
        if is_plain or not isinstance(source.body, Reduce) or summed_factors(source.body):
            return group
        self.nest = Nest.of(group)
        while split := next((split for split in self._splits() if split[0] in self.nest.reduced), None):
            self.nest = self.nest.split(*split)
        fold = Reduce(self.nest.op, self.nest.reduced, self.nest.term)
        return group.with_fold(on_axes(fold, {}, len(source.axes)))

    def _varying_loads(self) -> list[Load]:
        nest, static = self.nest, self.placing.static
        operands = (element for element in loads(nest.term, nest.result) if element.tensor is not nest.total)
        return [element for element in operands if element.tensor not in static]

    def _splits(self) -> Iterator[tuple[Index, int]]:
        elements, produced = self._varying_loads(), self.placing.produced
        is_bound = not self.nest.reduced and any(element.tensor in produced for element in elements)
        for element in elements:
            if layout := produced.get(element.tensor):
                yield from useful_splits(layout.place(element.subscripts))
            elif not is_bound:  # or else the host lays it out to suit the others
                yield from useful_splits(element.subscripts)

    def _lane_use(self, loop: Index) -> float:
        """The share of the lanes that a loop keeps busy."""
        return loop.extent / (ceil_div(loop.extent, self.lanes) * self.lanes)

    def _moving(self, lane: Index) -> tuple[Index, ...]:
        """The loops along which a tile of the result has rows."""
        return (*(loop for loop in self.nest.axes if loop is not lane and loop.extent > 1), lane)

    def _result_lanes(self) -> list[Index]:
        """The loops that may run across the lanes. In a cache, the position's may not."""
        write, wanted = self.group.last.write, self.group.lane_axis
        nest = self.nest
        axes = {
            loop: axis
            for loop in nest.axes
            if (axis := nest.axis_of(loop)) is not None and nest.subscripts[axis].high < nest.out.shape[axis]
        }
        return [
            loop
            for loop, axis in axes.items()
            if wanted in (None, axis) and not (write and write.subscripts[axis].can_fail)
        ]

    def stages(self) -> tuple[Group, Group] | None:
        """The halves of a reduction on the SIMD unit that runs along the lanes, or doesn't fit in VMEM."""
        if self.factors or not self.nest.reduced:
            return None
        placing, source = self.placing, self.group.statements[0]
        operations = lane_operations(source, placing.static, placing.ranges, self.width) or 0
        is_simple = bool(padded_load(self.nest.term)) and not placing.ranges.may_wrap(uncast(self.nest.term))
        buffers = 1 if is_simple else min(operations + len(source.loads), 6)
        limit = max((placing.config.capacity("VMEM1") - _SPARE_ROWS) // (buffers + 1), 2)
        if self.group.reduction and self._summed_by_the_array():
            # What follows has the totals along the lanes.
            return totals_first(self.group, placing.names)
        if loop := self._reduced_lane():
            return across_rows_first(self.group, loop, self.lanes, self.width, placing.names)
        if points(self.nest.reduced) <= limit:
            return None
        first, rest = in_two_stages(self.group, limit, self.width, placing.names)
        return replace(first, lane_axis=self.group.lane_axis), rest

    def _reduced_lane(self) -> Index | None:
        """The reduced loop along which the largest operand's rows run, or had better."""
        reduction, placing = self.group.statements[0].body, self.placing
        elements = [element for element in loads(self.nest.term) if element.tensor not in placing.static]
        if not elements or self.group.lane_axis is not None or reduction.dtype.kind == "b":
            return None
        element = max(elements, key=lambda element: points(element.indices))
        layout = next(iter(placing.layouts(element.tensor)), None)
        place = layout.place(element.subscripts) if layout else element.subscripts
        if not place:
            return None
        assert isinstance(reduction, Reduce)
        along = (loop for loop in self.nest.reduced if loop in reduction.over and loop.extent > self.lanes)
        return next((loop for loop in along if runs_along(place, loop)), None)

    def codelet(self) -> Codelet:
        self.nest = self.nest.map(self._with_axes_joined)
        array, lane = self._array() if self.factors else (None, self._simd_lane())
        nest, placing = self.nest, self.placing
        allocation, buffer = self._simd(array, self._moving(lane))
        axis = nest.axis_of(lane)
        is_cut = lane.extent % self.lanes and axis is not None and lane.extent < nest.out.shape[axis]
        layout = placing.new_layout(nest.out, axis, lane.extent if is_cut else None)
        layout.is_overrun = any(at.high >= size for at, size in zip(nest.subscripts, nest.out.shape))
        placing.produced[nest.out] = layout
        result = Operand("out", layout, layout.place(nest.subscripts), buffer, (lane,), is_result=True)
        if self.group.last.write and not is_stacking(self.group.last):
            self._write_in_place(result)
        passes = nest.passes if array else ()
        return Codelet(
            name=self.name,
            operation=self.operation,
            label=self.group.labels[0],
            statements=self.group.statements,
            loops=(*(loop for loop in nest.axes if loop is not lane), lane, *passes, *nest.reduced),
            names=loop_names(replace(nest, passes=passes), lane, array, self.group.labels[0]),
            reduced=nest.reduced,
            lane=lane,
            array=array,
            loads=self.loads,
            instructions=allocation.instructions,
            buffers=allocation.buffers,
            result=result,
            macs=self.macs,
            whole=passes,
        )

    def _write_in_place(self, result: Operand) -> None:
        """The cache's old value lies where the new one will. The host checks the position, and adds it."""
        rows, placing = row_write(self.program.producers[self.nest.out], self.program), self.placing
        assert rows
        check, span = rows.check, rows.counter.extent - 1 if rows.counter else 0
        ends = (substitute(check.value, dict.fromkeys(check.indices, affine(at))) for at in (0, span))
        first, last = (subscript(end, check.extent, check.site) for end in ends)
        position = placing.tabulate(f"{rows.state.name}.position", apply("min", first, last - span), ())
        result.moved = position.tensor, rows.axis
        result.layout.bits = placing.bits_for(placing.ranges.of_tensor(rows.state))
        placing.caches[rows.state] = result.layout

    # Copies that the SIMD unit makes

    def _copied(self, expr: Expr, indices: Sequence[Index], lane_axis: int | None) -> Load:
        """Store a view in a layer of its own."""
        placing = self.placing
        label = Label(self.name, Layer(self.name, "transpose"), source=self.group.labels[0].source)
        statement, element = placing.names.tabulate(
            f"{loads(expr)[0].tensor.name}.turned", expr, indices, label
        )
        copies, key = placing.copies.setdefault(statement.reads[0], {}), (placing.form(statement), lane_axis)
        if key not in copies:
            copies[key], placing.ranges.tensors[statement.out] = statement.out, placing.ranges.of(expr)
            add_layer(Group(statement, None, (label,), lane_axis), self.program, placing)
        return Load(copies[key], element.subscripts)

    def _enlarged(self, element: Load) -> Expr | None:
        """x[(i + k) // 2] -> y[i + k], for a window that slides over repeated elements."""
        if element.tensor not in self.placing.produced:
            return None
        times, subscripts = [], []
        for position in element.subscripts:
            match position.terms:
                case ((Quotient(dividend, divisor), 1),) if dividend.is_linear and len(dividend.terms) > 1:
                    times.append(divisor)
                    subscripts.append(dividend + position.offset * divisor)
                case _:
                    times.append(1)
                    subscripts.append(position)
        if math.prod(times) == 1:
            return None
        axes = box([size * by for size, by in zip(element.tensor.shape, times)])
        repeated = load(element.tensor, [affine(axis) // by for axis, by in zip(axes, times)])
        return Load(self._copied(repeated, axes, None).tensor, tuple(subscripts))

    def _with_axes_joined(self, element: Load) -> Expr | None:
        """x[i // 4, i % 4] -> y[i], where no split of the loop does it: patches after a class token."""
        if element.tensor not in self.placing.produced:
            return None
        subscripts, shape = element.subscripts, element.tensor.shape
        for axis in range(len(shape) - 1):
            pair, sizes = subscripts[axis : axis + 2], shape[axis : axis + 2]
            joined = ravel(pair, sizes)
            is_copy = element is self.nest.result and points(element.indices) == element.tensor.size
            if joined.is_linear and not any(position.is_linear for position in pair) and not is_copy:
                axes = box((*shape[:axis], math.prod(sizes), *shape[axis + 2 :]))
                parts = list(map(affine, axes))
                parts[axis : axis + 1] = unravel(affine(axes[axis]), sizes)
                copy = self._copied(load(element.tensor, parts), axes, None)
                return Load(copy.tensor, (*subscripts[:axis], joined, *subscripts[axis + 2 :]))
        return None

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
                position.indices & set(nest.reduced) and position.indices & set(nest.axes)
                for position in loads(weights)[0].subscripts
            )
            use = max(map(self._lane_use, self._own_lanes(weights, data)), default=0)
            lies_right = any(placing.layout_for(data, loop, for_array=True) for loop in nest.reduced)
            return placing.static.covers(weights), use > 0, not slides, use >= 0.5, lies_right, use > 0.25

        data, weights = max([factors, factors[::-1]], key=as_weights)
        shares_an_axis = bool(data.indices & weights.indices & set(nest.axes))
        if shares_an_axis and not self._own_lanes(weights, data) and not self._diagonal_lane(data, weights):
            return None
        return data, weights

    def _fits_the_array(self, factor: Expr) -> bool:
        """Whether its values are narrow enough. The host checks those of a wide type as it writes them."""
        tensor = loads(factor)[0].tensor
        is_narrow = contains(limits(self.placing.config.data_bits), self.placing.ranges.of(factor))
        return is_narrow or (tensor not in self.placing.produced and tensor.dtype.kind == "i")

    def _own_lanes(self, weights: Expr, data: Expr) -> list[Index]:
        return [loop for loop in self._result_lanes() if loop in weights.indices and loop not in data.indices]

    def _diagonal_lane(self, data: Expr, weights: Expr) -> Index | None:
        """The channel of a depthwise sum, if diagonal weights take no longer to load than to use.

        A step of the array does what two SIMD instructions would, and the lanes finish the sums meanwhile.
        """
        placing, config = self.placing, self.placing.config
        uses = points(loop for loop in self.nest.axes if loop not in weights.indices)
        is_reused = uses * config.bus_bytes >= self.lanes**2
        if not (placing.static.covers(weights) and is_reused and self.nest.reduced):
            return None
        channels = (loop for loop in self._result_lanes() if loop in weights.indices)
        usable = [loop for loop in channels if placing.layout_for(data, loop, for_array=True)]
        return max(usable, key=self._lane_use, default=None)

    def _array(self) -> tuple[ArrayPart, Index]:
        placing = self.placing
        self.factors = self._array_factors() or self.factors
        assert self.factors
        data, weights = self.factors
        input_lane: Index | None
        own_lanes = reversed(self._own_lanes(weights, data))
        lane = max(
            own_lanes, key=lambda loop: (self._lane_use(loop), loop.extent >= self.lanes), default=None
        )
        if lane is None and (lane := self._diagonal_lane(data, weights)):
            (input_lane,) = self.nest.fresh(self.lanes)
            self.nest = replace(self.nest, reduced=(*self.nest.reduced, input_lane))
            is_own = apply("eq", affine(lane) % self.lanes, affine(input_lane))
            weights = where(is_own, uncast(weights), constant(0, uncast(weights).dtype))
            operand = placing.operand("data", data, lane, "IBUF")
        else:
            if lane is None:
                self.nest, lane = self.nest.with_spare_lane()
            data = self._along_a_sum(data)
            if (input_lane := self._input_lane(data, lane)) is None:
                product = Apply("mul", (data, weights), data.dtype)
                self.nest = replace(self.nest, term=product).with_one_reduced_loop()
                (data, weights), (input_lane,) = self.nest.term.operands, self.nest.reduced
            operand = placing.operand("data", data, input_lane, "IBUF")
        nest = self.nest
        outer = [loop for loop in nest.axes + nest.passes if loop in weights.indices and loop is not lane]
        taps = [loop for loop in nest.reduced if loop in weights.indices and loop is not input_lane]
        weight, order = self._weights(uncast(weights), [*outer, *taps, input_lane, lane])
        bias = None if nest.passes else self._take_bias({*outer, lane})
        # Zeros stand in, as in the Codelets compiler's programs, but where each weight is used only once.
        if bias is None and isinstance(weight, Packed) and points(set(nest.axes) - {*outer, lane}) > 1:
            bias = constant(0, INT64)
        biases = self._packed("bias", bias, [*outer, lane], "BBUF") if bias else None
        sums = Buffer.dense("OBUF", self._moving(lane) + nest.passes)
        return ArrayPart(operand, weight, biases, sums, input_lane, order), lane

    def _packed(self, name: str, expr: Expr, loops: Sequence[Index], memory: str) -> Packed:
        stem = loads(expr)[0].tensor.name if loads(expr) else self.name
        table = self.placing.tabulate(f"{stem}.packed", uncast(expr), loops)
        return Packed(
            name, table.tensor, tuple(loops), Buffer.dense(memory, loops), self.placing.config.bits(memory)
        )

    def _weights(self, weights: Expr, loops: list[Index]) -> tuple[Operand | Packed, str]:
        """The host packs what it provides. A layer's result is loaded as it lies, or else from a copy."""
        placing, (*_, input_lane, lane) = self.placing, loops
        if loads(weights)[0].tensor in placing.produced:
            found = placing.as_weights(weights, input_lane, lane) if isinstance(weights, Load) else None
            if not found and (self.room >= self.lanes or lane.extent == 1):
                found = placing.as_weights(self._copied(weights, loops, len(loops) - 1), input_lane, lane)
            if found:
                return found
        return self._packed("weight", weights, loops, "WBUF"), "WBUF"

    def _along_a_sum(self, data: Expr) -> Expr:
        """The data or, if a layer has stored it with no summed loop along its rows, a copy that has one."""
        placing, element = self.placing, loads(data)[0]
        if element.tensor not in placing.produced or self.room < self.lanes:
            return data
        if any(
            placing.layout_for(data, loop, for_array=True) and loop.extent > 1 for loop in self.nest.reduced
        ):
            return data
        options = [
            (len(position.terms) == 1, self._lane_use(loop), axis)
            for loop in self.nest.reduced
            for axis, position in enumerate(element.subscripts)
            if loop.extent > 1
            and runs_along((*element.subscripts[:axis], *element.subscripts[axis + 1 :], position), loop)
        ]
        if not options:
            return data
        copy = self._copied(element_of(element.tensor), box(element.tensor.shape), max(options)[-1]).tensor
        return replace_parts(data, {element: Load(copy, element.subscripts)})

    def _input_lane(self, data: Expr, lane: Index) -> Index | None:
        """The reduced loop to run across the array's inputs, or None if the host should unroll them all."""
        nest, config = self.nest, self.placing.config
        usable = [loop for loop in nest.reduced if self.placing.layout_for(data, loop, for_array=True)]
        best = max(usable, key=self._lane_use, default=None)
        if best is None or loads(data)[0].tensor in self.placing.produced:
            return best
        terms, windows = points(nest.reduced), points(data.indices.intersection(nest.axes + nest.passes))
        rows = points(nest.axes + nest.passes) // lane.extent * ceil_div(lane.extent, self.lanes)
        steps, unrolled = terms / self.lanes / self._lane_use(best), ceil_div(terms, self.lanes)
        # The host writes the windows, and the array then loads them.
        added = 2 * (windows * terms - loads(data)[0].tensor.size) * config.data_bits / config.dram_bits
        return None if unrolled <= _WORTH_UNROLLING * steps and rows * (steps - unrolled) > added else best

    def _take_bias(self, loops: set[Index]) -> Expr | None:
        """Take out of the result a static value that is added to the sums, for the array to start from."""
        nest = self.nest
        sums = Load(nest.total, ())
        users = [
            part
            for part in postorder(nest.result)
            if uncast(part) is not sums and any(uncast(operand) is sums for operand in part.operands)
        ]
        match users:
            case [Apply("add", operands) as addition] if 8 * addition.dtype.itemsize >= self.width:
                bias, _ = sorted(operands, key=lambda operand: uncast(operand) is sums)
                if self.placing.static.covers(bias) and bias.indices <= loops:
                    total = Tensor("", (), addition.dtype)
                    result = replace_parts(nest.result, {addition: Load(total, ())})
                    self.nest = replace(nest, total=total, result=result)
                    return bias
        return None

    # The SIMD unit

    def _simd_lane(self) -> Index:
        """The loop that most operands lie along or, if the host writes them, one that fills the lanes."""
        placing, operands = self.placing, self._varying_loads()
        places = {
            element: layout.place(element.subscripts)
            for element in operands
            if (layout := placing.produced.get(element.tensor))
        }
        fixed = {element: place for element, place in places.items() if is_linear(place)}
        channel_axis = 1 if len(self.nest.subscripts) > 3 else len(self.nest.subscripts) - 1

        def turned(loop: Index) -> list[Load]:
            return [element for element, place in fixed.items() if not runs_along(place, loop)]

        def merit(loop: Index) -> tuple[float, ...]:
            rewritten = [
                element
                for element in operands
                if (layouts := placing.uploaded.get(element.tensor))
                and placing.layout_for(element, loop) not in layouts
            ]
            moved = sum(points(element.indices) for element in turned(loop) + rewritten)
            is_direct = all(placing.layout_for(element, loop) for element in operands)
            is_usual = self.nest.axis_of(loop) == channel_axis and self._lane_use(loop) >= 0.5
            return -moved, is_direct, is_usual, self._lane_use(loop)

        def is_usable(loop: Index) -> bool:
            loaded = [placing.transposed(element, loop) for element in turned(loop)]
            return all(loaded) and sum(map(self._least_rows, filter(None, loaded))) <= self.room

        is_forced = self.group.lane_axis is not None or self.group.last.write
        usable = [loop for loop in self._result_lanes() if is_forced or is_usable(loop)]
        lane = max(reversed(usable), key=merit, default=None)
        if lane is None:
            self.nest, lane = self.nest.with_spare_lane()
        return lane

    def _least_rows(self, operand: Operand) -> int:
        summed = () if self.factors else self.nest.reduced
        rows = operand.buffer.rows({loop: loop.extent if loop in summed else 1 for loop in self.nest.loops})
        return rows if operand.across[0] in operand.buffer.loops else rows * self.lanes

    def _simd(self, array: ArrayPart | None, loops: tuple[Index, ...]) -> tuple[Allocation, Buffer]:
        placing, nest, lane = self.placing, self.nest, loops[-1]
        tables: dict[tuple[tuple[Index, ...], bool], dict[Expr, Value]] = {}
        # The passes' sums take turns, row by row.
        sums = Buffer("OBUF", (*Buffer.dense("", loops).spans, Span((), least=nest.total.size)))

        def leaf(expr: Expr) -> Value | None:
            if placing.static.covers(expr):
                others = tuple(in_order(expr.indices - {lane}))
                return tables.setdefault((others, lane in expr.indices), {}).setdefault(expr, Value())
            if isinstance(expr, Load) and expr.tensor is nest.total:
                return Value(rows=Rows(sums, ravel(expr.subscripts, nest.total.shape).offset))
            if isinstance(expr, Load) or (expr is uncast(expr) and placing.layout_for(expr, lane)):
                name = "data" if nest.reduced and not (array or self.loads) else f"op{len(self.loads) + 1}"
                operand = self._load(name, expr, lane)
                return Value(rows=Rows(operand.transposed or operand.buffer))
            return None

        result = nest.result
        if nest.reduced and not array:
            fold = Reduce(nest.op, nest.reduced, nest.term)
            totals: dict[Expr, Expr] = {
                element: substitute(fold, dict(zip(nest.passes, element.subscripts)))
                for element in loads(result)
                if element.tensor is nest.total
            }
            result = replace_parts(result, totals)
        root = Selection(placing.ranges, self.width, leaf).value(result)
        for (others, has_lane), members in tables.items():
            self._stack(members, others, lane if has_lane else None)
        allocation = Allocation(nest.reduced + loops, lane, self.loads)
        return allocation, allocation.result(root, loops)

    def _load(self, name: str, expr: Expr, lane: Index) -> Operand:
        placing, operand = self.placing, None
        if (
            isinstance(expr, Load)
            and expr.tensor not in placing.static
            and not placing.layout_for(expr, lane)
        ):
            is_for_the_host = expr.tensor not in placing.produced and lane in expr.indices
            operand = None if is_for_the_host else placing.transposed(expr, lane)
        if operand and self._least_rows(operand) <= self.room:
            self.room -= self._least_rows(operand)
            placing.claim(operand.layout)
            self.loads.append(replace(operand, name=name))
        else:
            self.loads.append(placing.operand(name, expr, lane, ""))
        return self.loads[-1]

    def _stack(self, members: dict[Expr, Value], loops: tuple[Index, ...], lane: Index | None) -> None:
        """Load static values that vary alike as one table, which takes fewer words than a load for each."""
        which, row = self.nest.fresh(len(members), self.lanes)
        *firsts, stacked = (cast(member, INT64) for member in members)
        for number, member in enumerate(firsts):
            stacked = where(apply("eq", affine(which), affine(number)), member, stacked)
        table = self.placing.tabulate(f"{self.name}.constants", stacked, [*loops, which, lane or row])
        operand = self._load("constants", table, lane or row)
        operand.place = (*operand.place[: len(loops)], affine(0), *operand.place[len(loops) + 1 :])
        if lane is None:  # one row serves for all
            operand.place, operand.across = (*operand.place[:-1], affine(0)), ()
        spans = [span for span in operand.buffer.spans if span.terms[0][0] not in (which, row)]
        operand.buffer.spans = (*spans, Span((), len(loops), 1, len(members))) if firsts else tuple(spans)
        for number, value in enumerate(members.values()):
            value.rows = Rows(operand.buffer, number)


def layer_name(group: Group) -> tuple[str, str]:
    """A layer's name and its operation: those of its templates, or for a bare formula, its kind."""
    layers = list(dict.fromkeys(label.layer for label in group.labels if label.layer))
    if layers:
        main = group.statements[0].label.layer if isinstance(group.statements[0].body, Reduce) else None
        operations = dict.fromkeys(name for layer in layers for name in layer.op_name.split("+"))
        return (main or layers[-1]).name, "_".join(operations)
    body = group.statements[0].body
    if not isinstance(body, Reduce):
        kind = "elementwise"
    else:
        kind = "contraction" if summed_factors(body) else "sum" if body.op == "add" else body.op
    return group.labels[-1].name or group.last.out.name, kind


def loop_names(nest: Nest, lane: Index, array: ArrayPart | None, label: Label) -> dict[Index, str]:
    """GeneSys's usual names if the nest has a usual form, and otherwise the formula's own."""
    loops = nest.loops
    others = [loop for loop in nest.axes if loop is not lane]
    taps = [loop for loop in nest.reduced if not array or loop is not array.input_lane]
    passes = {loop: f"PASS{number}" for number, loop in enumerate(nest.passes, 1)}
    if array and len(others) == 3 and len(taps) in (0, 2):
        batch, row, column = others
        window = dict(zip(taps, ["KH", "KW"]))
        return {lane: "OC", batch: "N", array.input_lane: "IC", **window, row: "OH", column: "OW", **passes}
    if array and len(others) == 1 and not taps:
        return {lane: "P", array.input_lane: "N", others[0]: "M", **passes}
    if not array and len(nest.axes) == 4 and not passes and len(taps) in (0, 2):
        return dict(zip(loops, ["N", "C", "OH", "OW", "KH", "KW"] if taps else "NCHW"))
    written = dict(enumerate(label.index_names))
    fixed = {lane: "OC", array.input_lane: "IC"} if array else {}
    names = [fixed.get(loop) or written.get(loop.number, "").upper() for loop in loops]
    return {
        loop: name if name.isalpha() and names.count(name) == 1 else f"L{at}"
        for at, (loop, name) in enumerate(zip(loops, names))
    }
