"""Scheduling scalar dataflow onto a model of TABLA, and simulating it."""

from pmlang.backends.tabla.compiler import compile_graph
from pmlang.backends.tabla.config import DEFAULT_CONFIG, KEYS, check_config, load_config
from pmlang.backends.tabla.generate import generate_tabla
from pmlang.backends.tabla.hardware import Tabla, define_tabla
from pmlang.backends.tabla.program import Simulation, TablaProgram
from pmlang.backends.tabla.reading import read_graph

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
