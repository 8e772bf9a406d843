"""A compiler and a simulator for GeneSys, an accelerator with a systolic array and a SIMD unit."""

from pmlang.backends.genesys.config import (
    DEFAULT_CONFIG,
    GENESYS_CFG,
    GENESYS_DTYPES,
    Genesys,
    define_genesys,
    generate_genesys,
    load_config,
    parse_cfg,
    update_genesys_cfg_from_dtypes,
)
from pmlang.backends.genesys.isa import ProgramError
from pmlang.backends.genesys.program import (
    EMIT_KINDS,
    GenesysProgram,
    compile,
    compile_graph,
    hoist,
    initialize_program,
    pad_operands,
    tile,
    update_operand_dtypes,
)
from pmlang.backends.genesys.rtl.verilator import Rtl, save_rtl
from pmlang.backends.genesys.simulator.machine import run_words
from pmlang.backends.genesys.simulator.memories import Memory
from pmlang.backends.genesys.simulator.report import Simulation
from pmlang.passes.quantize import Network

__all__ = [
    "DEFAULT_CONFIG",
    "EMIT_KINDS",
    "GENESYS_CFG",
    "GENESYS_DTYPES",
    "Genesys",
    "GenesysProgram",
    "Memory",
    "Network",
    "ProgramError",
    "Rtl",
    "Simulation",
    "compile",
    "compile_graph",
    "define_genesys",
    "generate_genesys",
    "hoist",
    "initialize_program",
    "load_config",
    "pad_operands",
    "parse_cfg",
    "run_words",
    "save_rtl",
    "tile",
    "update_genesys_cfg_from_dtypes",
    "update_operand_dtypes",
]
