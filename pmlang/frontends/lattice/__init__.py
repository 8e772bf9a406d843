"""Lattice artifacts: folders with a graph.mlir and a weights.safetensors, as torch-lattice exports them."""

from pmlang.frontends.lattice.reader import from_lattice

__all__ = ["from_lattice"]
