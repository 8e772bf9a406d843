"""Importing ONNX models."""

from pmlang.frontends.onnx.model import from_onnx, from_onnx_as_needed

__all__ = ["from_onnx", "from_onnx_as_needed"]
