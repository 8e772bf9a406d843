from pmlang.passes.normalize_and_lower import Lower, NormalizeGraph

__all__ = ["Lower", "NormalizeGraph"]
