"""The operators of opsets 1 to 6, in the terms of opset 7.

ONNX's own converter needs every size as a number, and refuses much that is valid, such as a Gemm's bias.
"""

from __future__ import annotations

import onnx

from pmlang.errors import UnsupportedError
from pmlang.frontends.onnx.translation import Operator


def modernize(op: Operator) -> None:
    """Change the attributes and operands that meant something else. Translators ignore the rest."""
    attributes = op.attributes
    if (op.get("broadcast") and "axis" in attributes) or (
        op.kind == "PRelu" and op[1].rank == 1 < op[0].rank
    ):
        after = op[0].rank - op.axis(1) - op[1].rank
        op.operands[1] = op.reshape(op[1], (*op[1].dims, *[1] * after))
    elif op.kind == "Cast" and isinstance(op.get("to"), str):
        attributes["to"] = onnx.TensorProto.DataType.Value(op.get("to"))
    elif op.kind == "Concat":
        attributes.setdefault("axis", 1)
    elif "paddings" in attributes:
        attributes["pads"] = attributes["paddings"]
    elif op.kind == "Upsample":
        attributes["scales"] = 1, 1, attributes["height_scale"], attributes["width_scale"]
    elif op.kind == "Tile" and op.opset < 6:
        (tiles,), (axis,) = op.numbers(1, "tiles"), op.numbers(2, "axis")
        op.operands[1] = op.constant([int(tiles) if k == axis % op[0].rank else 1 for k in range(op[0].rank)])
    elif op.kind == "Dropout" and not op.get("is_test"):
        raise UnsupportedError("before opset 7, pmlang has it only with is_test=1")
