"""Scalar dataflow for TABLA."""

from pmlang.backends.tabla.generate import generate_tabla

__all__ = ["generate_tabla"]
