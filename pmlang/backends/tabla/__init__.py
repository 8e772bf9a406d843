"""Scheduling scalar dataflow onto a model of TABLA, and simulating it."""

from pmlang.backends.tabla.compiler import compile_graph
from pmlang.backends.tabla.hardware import (
    DEFAULT_CONFIG,
    KEYS,
    Tabla,
    check_config,
    define_tabla,
    load_config,
)
from pmlang.backends.tabla.json_graphs import generate_tabla, read_graph
from pmlang.backends.tabla.program import Simulation, TablaProgram

__all__ = [
    "DEFAULT_CONFIG",
    "KEYS",
    "Simulation",
    "Tabla",
    "TablaProgram",
    "check_config",
    "compile_graph",
    "define_tabla",
    "generate_tabla",
    "load_config",
    "read_graph",
]
