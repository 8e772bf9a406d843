"""A compiled program: its words, its memory plan, and what the host must provide."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any

from pmlang.backends.genesys.codegen.memory_plan import MemoryPlan
from pmlang.backends.genesys.codegen.words import Assembly
from pmlang.backends.genesys.mapping.codelet import Codelet, Operand, Packed
from pmlang.backends.genesys.mapping.host import HostStep, Kind, Stretch
from pmlang.backends.genesys.mapping.layout import Layout
from pmlang.backends.genesys.mapping.placing import Placing
from pmlang.backends.genesys.simulator.blocks import Block, read_block
from pmlang.errors import LimitError
from pmlang.ir import Program, Tensor
from pmlang.ir.definitions import renamed
from pmlang.ir.dtypes import Array
from pmlang.ir.printer import format_statement
from pmlang.passes.quantize.loops import Trip, in_turns, is_stacking, results_of
from pmlang.passes.quantize.network import Network, compute

# Each takes about 2 kB of DRAM for its words, and has a row in the report.
MAX_LAYER_RUNS = 200_000


class Compiled:
    def __init__(self, network: Network, placing: Placing, stretches: list[Stretch]) -> None:
        self.network, self.placing, self.stretches, self.config = network, placing, stretches, placing.config
        self.quantized = network.quantized(self.config.data_bits)
        self.program = self.quantized.program
        self.work = [item for _, items in stretches for item in items]
        carriers = [item for item in self.work if isinstance(item, Codelet)]
        self.codelets = [part for carrier in carriers for part in carrier.parts]
        for number, codelet in enumerate(self.codelets, 1):
            codelet.instance_id = number
        if (
            runs := sum(len(items) * (loop.extent if loop else 1) for loop, items in stretches)
        ) > MAX_LAYER_RUNS:
            message = f"the loops run {runs:,} layers and host steps, and the limit is {MAX_LAYER_RUNS:,}"
            raise LimitError(f"{message}: use fewer trips")
        self.turns = [
            (item, trip)
            for item, trip in in_turns(stretches)
            if not (isinstance(item, HostStep) and item.is_carry and trip and trip.is_last)
        ]
        self.results = results_of(self.program)
        sources = (tensor for item in self.work if isinstance(item, HostStep) for tensor in item.sources)
        # What outlives the step or the layer that makes it, apart from what layers read.
        self.host_reads = dict.fromkeys([*sources, *self.results.values()])
        self.plan = MemoryPlan(carriers, placing.static, self._transient(), self.config)
        self.assembly = Assembly(
            [(item, trip) for item, trip in self.turns if isinstance(item, Codelet)], self.plan
        )
        self.words, self.entry, self.patches = self.assembly.words, self.assembly.entry, self.assembly.patches
        self._blocks: dict[Hashable, Block] = {}

    def _transient(self) -> set[Tensor]:
        """The results that are dead once the last layer in the list has read them."""
        produced = self.placing.produced
        lasting = [produced[tensor] for tensor in self.host_reads if tensor in produced]
        lasting += self.placing.caches.values()
        loops = {codelet.result.tensor: codelet.counter for codelet in self.codelets}
        for codelet in (codelet for codelet in self.codelets if codelet.counter):
            lasting += [
                produced[tensor]
                for tensor in codelet.needs
                if loops.get(tensor, codelet.counter) is not codelet.counter
            ]
            if codelet.result.layout.twin or is_stacking(codelet.statements[-1]):
                lasting.append(codelet.result.layout)
        return loops.keys() - {layout.tensor for layout in lasting}

    def blocks(self, codelet: Codelet, trip: Trip | None) -> list[Block]:
        """As the machine reads them from the words. One stands for all that take the same time."""
        places = self.assembly.places[codelet, trip]
        for start, stop, kind in places:
            if kind not in self._blocks:
                self._blocks[kind] = read_block(self.words[start:stop], self.config, is_entry=not start)
        return [self._blocks[place.kind] for place in places]

    @cached_property
    def uploads(self) -> dict[Tensor, list[Layout | Packed]]:
        """Where the host writes each tensor that it provides."""
        uploads: dict[Tensor, list[Layout | Packed]] = {
            state: [layout] for state, layout in self.placing.caches.items()
        }
        items = (
            operand.layout if isinstance(operand, Operand) else operand
            for codelet in self.codelets
            for operand in codelet.inputs
        )
        for item in dict.fromkeys(items):
            if item.tensor not in self.placing.produced and (
                isinstance(item, Layout) or item in self.plan.pieces
            ):
                twins = [item.twin[1]] if isinstance(item, Layout) and item.twin else []
                uploads.setdefault(item.tensor, []).extend([item, *twins])
        return uploads

    def host_work(self) -> dict[str, list[dict[str, Any]]]:
        """The loops, and all that someone would need to implement the host's part."""
        described: dict[str, list[dict[str, Any]]] = {}
        done = 0
        loops = [(loop, items) for loop, items in self.stretches if loop]
        numbers = {item: number for number, (_, items) in enumerate(loops) for item in items}
        for loop, items in loops:
            layers = [part.instance_id for item in items if isinstance(item, Codelet) for part in item.parts]
            described.setdefault("loops", []).append({"trips": loop.extent, "instance_ids": layers})
        for item in self.work:
            if isinstance(item, Codelet):
                done += len(item.parts)
                continue
            results = [
                tensor
                for tensor in item.results
                if tensor in self.uploads or tensor in self.host_reads or tensor in self.patches
            ]
            described.setdefault("host_steps" if item.kind is Kind.STEP else "conversions", []).append(
                {
                    "name": item.name,
                    "operation": item.operation,
                    "after_instance_id": done,
                    **({"once": True} if item.kind is Kind.STATE else {}),
                    **({"loop": numbers[item]} if item in numbers else {}),
                    "inputs": [self._operand(tensor, is_result=False) for tensor in item.sources],
                    "outputs": [self._operand(tensor, is_result=True) for tensor in results],
                    "statements": [format_statement(statement) for statement in item.statements],
                }
            )
        return described

    def _operand(self, tensor: Tensor, is_result: bool) -> dict[str, Any]:
        """Without `places`, it is in the host's own memory."""
        produced = self.placing.produced
        items = (
            self.uploads.get(tensor, []) if is_result else [produced[tensor]] if tensor in produced else []
        )
        facts = {"name": tensor.name, "dtype": tensor.dtype.name, "shape": list(tensor.shape)}
        patches = [
            {"word_address": self.entry + 4 * word, "half": half, "base": base, "stride": stride}
            for word, half, base, stride in (self.patches.get(tensor, ()) if is_result else ())
        ]
        return (
            facts
            | {"places": [self.plan.entry_of[item] for item in items]}
            | ({"patches": patches} if patches else {})
        )

    @cached_property
    def weights(self) -> dict[Tensor, Array]:
        """The static values that a run starts from."""
        return self.static_values([*self.uploads, *self.host_reads])

    def static_values(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        """Of those among `tensors` that follow from the weights."""
        wanted = [tensor for tensor in tensors if tensor in self.placing.static]
        return compute(self._with_tables, wanted, self.quantized.weights)

    @cached_property
    def _with_tables(self) -> Program:
        tables = (renamed(table, renaming) for table, renaming in self.placing.tables)
        return self.program.with_statements([*self.program.statements, *tables])
