"""Instruction sets, and LLVM: from IR to object code, and from object code to an address."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

_LIBRARY_NUMBERS = itertools.count()


@dataclass(frozen=True)
class InstructionSet:
    triple: str
    cpu: str
    features: str = ""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def has_masks(self) -> bool:
        """Whether one instruction loads some lanes of a vector."""
        return self.has("avx")

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or self.has("f16c")

    @property
    def attributes(self) -> str:
        """Those of a kernel: whole vectors, which never straddle a cache line when they go to the stack."""
        return f'alignstack({self.vector_bytes}) "min-legal-vector-width"="{8 * self.vector_bytes}"'

    def compile(self, source: str) -> bytes:
        machine = _target_machine(self)
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = self.triple, str(machine.target_data)
            module.verify()
            return machine.emit_object(module)


@cache
def host() -> InstructionSet:
    return InstructionSet(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


@cache
def _target_machine(isa: InstructionSet) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(isa.cpu, isa.features, opt=2, reloc="pic", codemodel="small")


@cache
def _linker() -> Any:
    _target_machine(host())
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(image: bytes, *names: str, imports: Mapping[str, int] | None = None) -> Any:
    """Link object code into the process. The result maps names to addresses, valid while it lives."""
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name, address in (imports or {}).items():
        builder.import_symbol(name, address)
    for name in names:
        builder.export_symbol(name)
    return builder.link(_linker(), f"pmlang{next(_LIBRARY_NUMBERS)}")
