"""From LLVM IR to an address. Another thread compiles while planning goes on, and the disk keeps its work."""

from __future__ import annotations

import ctypes
import itertools
import math
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import TypeAlias

import llvmlite
import llvmlite.binding as llvm

from pmlang.backends.cpu.codegen.convention import OPTIMISE
from pmlang.backends.cpu.machine import InstructionSet, host
from pmlang.backends.planning import cache as disk

Library: TypeAlias = llvm.ResourceTracker  # maps names to addresses, which are valid while it lives

_BRIEF_TURN = 5e-5  # seconds
_IN_LLVM = threading.Lock()
_LIBRARY_NUMBERS = itertools.count()
_usual_turn: float | None = None  # the switch interval that _BRIEF_TURN stands in for, while it does


def object_code(isa: InstructionSet, source: str) -> bytes:
    with _IN_LLVM, llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        machine = _target_machine(isa)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if source.startswith(OPTIMISE):
            _optimise(module, machine)
        return machine.emit_object(module)


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Whatever suits vectors has them already."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


@lru_cache(512)
def start_compiling(isa: InstructionSet, source: str) -> Future[bytes]:
    try:
        return _compiler().submit(_cached_object_code, isa, source)
    except RuntimeError:  # the main thread has ended, while others go on
        done: Future[bytes] = Future()
        done.set_result(_cached_object_code(isa, source))
        return done


def link(source: str, exports: list[str], imports: Mapping[str, int]) -> Library:
    image = start_compiling(host(), source).result()
    builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
    for name, address in {**_c_functions(source), **imports}.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    with _IN_LLVM:
        return builder.link(_linker(), f"pmlang{next(_LIBRARY_NUMBERS)}")


def _c_functions(source: str) -> dict[str, int]:
    """Several of Windows's libraries export C's mathematics, and only the newest keeps to the standard."""
    if sys.platform != "win32":
        return {}
    library = ctypes.cdll.ucrtbase
    names = ["fmod", "fmodf", *re.findall(r"^declare [^@]*@(\w+)\(", source, re.MULTILINE)]
    found = [name for name in names if hasattr(library, name)]
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in found}


@contextmanager
def _brief_turns() -> Iterator[None]:
    """Compiling needs the interpreter's lock dozens of times a kernel, and would wait 5 ms for each."""
    global _usual_turn
    if _usual_turn is None and (turn := sys.getswitchinterval()) > _BRIEF_TURN:
        _usual_turn = turn
        sys.setswitchinterval(_BRIEF_TURN)
    try:
        yield
    finally:
        _restore_turns()


def _restore_turns() -> None:
    """An interval that the program has set in the meantime stays."""
    global _usual_turn
    if (turn := _usual_turn) is not None and math.isclose(sys.getswitchinterval(), _BRIEF_TURN):
        sys.setswitchinterval(turn + 5e-7)  # Python rounds it down to microseconds
    _usual_turn = None


@_brief_turns()
def _cached_object_code(isa: InstructionSet, source: str) -> bytes:
    key = disk.key("object", str(isa), llvmlite.__version__, source)
    image = disk.read(key)
    if not isinstance(image, bytes):
        image = object_code(isa, source)
        disk.write(key, image)
    return image


@cache
def _compiler() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "pmlang-llvm")


@cache
def _target_machine(isa: InstructionSet) -> llvm.TargetMachine:
    if isa.triple == host().triple:  # the others' code then stays on the disk
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    triple, reloc, model = isa.triple, "pic", "small"
    if isa.is_windows:
        # llvmlite has only its older linker there, which may put an object's sections any distance apart, in
        # any order. COFF's unwind tables and the small model's 32-bit offsets would then abort the process.
        triple, reloc, model = f"{isa.triple}-elf", "static", "large"
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(isa.cpu, isa.features, opt=2, reloc=reloc, codemodel=model)


@cache
def _linker() -> llvm.LLJIT:
    _target_machine(host())
    return llvm.create_lljit_compiler(use_jit_link=not host().is_windows)


def _start_afresh() -> None:
    _IN_LLVM.release()
    _restore_turns()
    _compiler.cache_clear()
    start_compiling.cache_clear()


if hasattr(os, "register_at_fork"):  # a child has no thread to complete the work, or to release LLVM's lock
    os.register_at_fork(
        before=_IN_LLVM.acquire, after_in_parent=_IN_LLVM.release, after_in_child=_start_afresh
    )
