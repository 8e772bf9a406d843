"""A graph as MLIR text, in the upstream `linalg`, `tensor`, `arith`, `math` and `scf` dialects."""

from pmlang.backends.mlir.function import to_mlir

__all__ = ["to_mlir"]
