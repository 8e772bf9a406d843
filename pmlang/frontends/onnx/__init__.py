"""Importing ONNX models."""

from pmlang.frontends.onnx.model import from_onnx

__all__ = ["from_onnx"]
