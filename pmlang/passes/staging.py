from pmlang.passes.precompute import split, static_tensors

__all__ = ["split", "static_tensors"]
