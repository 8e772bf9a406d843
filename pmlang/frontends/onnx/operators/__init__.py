"""The translators. Each turns an ONNX node's attributes into a call of the operator library."""

from pmlang.frontends.onnx.operators import (  # noqa: F401
    arithmetic,
    classical,
    control,
    layers,
    quantized,
    shapes,
    signals,
)
