"""A compiled program: its words, its memory plan, and what the host must provide."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from pmlang.backends.genesys.blocks import Block, read_blocks
from pmlang.backends.genesys.codegen import AddressWord, assemble
from pmlang.backends.genesys.codelet import Codelet, Operand, Packed
from pmlang.backends.genesys.host import HostStep, Kind
from pmlang.backends.genesys.layout import Layout
from pmlang.backends.genesys.memory_plan import MemoryPlan
from pmlang.backends.genesys.placing import Placing
from pmlang.ir import Program, Tensor
from pmlang.ir.dtypes import Array
from pmlang.ir.printer import format_statement
from pmlang.ir.renaming import renamed
from pmlang.passes.quantize.network import Network, compute


class Compiled:
    def __init__(self, network: Network, placing: Placing, work: list[Codelet | HostStep]) -> None:
        self.network, self.placing, self.work, self.config = network, placing, work, placing.config
        self.quantized = network.quantized(self.config.data_bits)
        self.program = self.quantized.program
        self.codelets = [item for item in work if isinstance(item, Codelet)]
        steps = [item for item in work if isinstance(item, HostStep)]
        # What outlives the step or the layer that makes it, apart from what layers read.
        self.host_reads = dict.fromkeys(
            [*(tensor for step in steps for tensor in step.sources), *self.program.outputs.values()]
        )
        caches = {layout.tensor for layout in placing.caches.values()}
        transient = placing.produced.keys() - self.host_reads.keys() - caches
        self.plan = MemoryPlan(self.codelets, placing.static, transient, self.config)
        self.layer_words, self.entry = assemble(self.codelets, self.plan)
        self.words = [int(word) for layer in self.layer_words for word in layer]

    @cached_property
    def blocks(self) -> dict[Codelet, list[Block]]:
        """As the machine reads them from the words."""
        return {
            codelet: list(read_blocks(words, self.config, is_entry=codelet is self.codelets[0]))
            for codelet, words in zip(self.codelets, self.layer_words)
        }

    @cached_property
    def patches(self) -> dict[Tensor, list[tuple[int, AddressWord]]]:
        """For each position in a cache, the words that the host adds it to, and their addresses."""
        patches: dict[Tensor, list[tuple[int, AddressWord]]] = {}
        for number, word in enumerate(word for layer in self.layer_words for word in layer):
            if isinstance(word, AddressWord):
                patches.setdefault(word.position, []).append((self.entry + 4 * number, word))
        return patches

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
                uploads.setdefault(item.tensor, []).append(item)
        return uploads

    def host_work(self) -> dict[str, list[dict[str, Any]]]:
        """All that someone would need to implement the host's part."""
        described: dict[str, list[dict[str, Any]]] = {}
        done = 0
        for item in self.work:
            if isinstance(item, Codelet):
                done += 1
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
            {"word_address": address, "half": word.half, "base": word.base, "stride": word.stride}
            for address, word in (self.patches.get(tensor, ()) if is_result else ())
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
