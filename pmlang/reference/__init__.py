"""The NumPy evaluators, which define what Programs and Scalars mean."""

from pmlang.reference.program import evaluate, run_statements

__all__ = ["evaluate", "run_statements"]
