"""Lattice artifacts: folders with a graph.mlir and a weights.safetensors, as torch-lattice exports them."""

from pmlang.frontends.lattice.reader import from_lattice
from pmlang.frontends.lattice.writer import to_lattice

__all__ = ["from_lattice", "to_lattice"]
