"""A compiled program: its words, its memory plan, and what the host must provide."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property

from pmlang.backends.genesys.blocks import Block, read_blocks
from pmlang.backends.genesys.codegen import assemble
from pmlang.backends.genesys.codelet import Codelet, Operand, Packed
from pmlang.backends.genesys.host import HostStep, Kind
from pmlang.backends.genesys.layout import Layout
from pmlang.backends.genesys.memory_plan import MemoryPlan
from pmlang.backends.genesys.placing import Placing
from pmlang.ir import Tensor
from pmlang.ir.dtypes import Array
from pmlang.passes.quantize.network import Network, compute


class Compiled:
    def __init__(self, network: Network, placing: Placing, work: list[Codelet | HostStep]) -> None:
        self.network, self.placing, self.work, self.config = network, placing, work, placing.config
        self.program = network.integer_program(self.config.data_bits)
        self.codelets = [each for each in work if isinstance(each, Codelet)]
        on_host = [statement for each in work if isinstance(each, HostStep) for statement in each.statements]
        self._host_reads = [
            *(tensor for each in on_host for tensor in each.reads),
            *self.program.outputs.values(),
        ]
        transient = placing.produced.keys() - self._host_reads
        self.plan = MemoryPlan(self.codelets, placing.static, transient, self.config)
        self.layer_words, self.entry = assemble(self.codelets, self.plan)
        self.words = [word for layer in self.layer_words for word in layer]
        self._weights: dict[Tensor, Array] | None = None

    @cached_property
    def blocks(self) -> dict[Codelet, list[Block]]:
        """As the machine reads them from the words."""
        return {
            codelet: list(read_blocks(words, self.config, is_entry=codelet is self.codelets[0]))
            for codelet, words in zip(self.codelets, self.layer_words)
        }

    @cached_property
    def uploads(self) -> dict[Tensor, list[Layout | Packed]]:
        """Where the host writes each tensor that it provides."""
        uploads: dict[Tensor, list[Layout | Packed]] = {}
        items = (
            each.layout if isinstance(each, Operand) else each
            for codelet in self.codelets
            for each in codelet.inputs
        )
        for item in dict.fromkeys(items):
            if item.tensor not in self.placing.produced:
                uploads.setdefault(item.tensor, []).append(item)
        return uploads

    def host_steps(self) -> list[dict[str, str | int]]:
        """Each step between layers, with the number of layers that run before it."""
        steps: list[dict[str, str | int]] = []
        done = 0
        for each in self.work:
            if isinstance(each, Codelet):
                done += 1
            elif each.kind is Kind.STEP:
                steps.append({"name": each.name, "operation": each.operation, "after_instance_id": done})
        return steps

    def weights(self, arrays: Mapping[str, Array]) -> dict[Tensor, Array]:
        """The static values that a run starts from. They are kept, unless `arrays` has other weights."""
        wanted = [*self.uploads, *self._host_reads]
        if self.network.replaces_weights(arrays):
            return self.static_values(wanted, arrays)
        if self._weights is None:
            self._weights = self.static_values(wanted, arrays)
        return self._weights

    def static_values(self, tensors: Iterable[Tensor], arrays: Mapping[str, Array]) -> dict[Tensor, Array]:
        """Of those among `tensors` that follow from the weights."""
        wanted = [each for each in tensors if each in self.placing.static]
        program = self.program.with_statements([*self.program.statements, *self.placing.tables])
        return compute(program, wanted, self.network.weights(self.config.data_bits, arrays))
