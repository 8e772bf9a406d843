"""Sparse 3-D tensors and their operators, reached as `pm.sparse`.

Coordinate work is done by host steps (`coordinates.py`), which yield tables. Feature work is formulas that
gather through those tables.
"""

from pmlang.ops.sparse.convolution import (
    PackedWeight,
    conv3d,
    conv_transpose3d,
    generative_conv_transpose3d,
    pack,
    subm_conv3d,
)
from pmlang.ops.sparse.features import (
    activation,
    batch_norm,
    binary,
    cat,
    embedding_lookup,
    layer_norm,
    linear,
    reindex,
    rms_norm,
    softmax,
)
from pmlang.ops.sparse.pooling import (
    devoxelize,
    global_pool,
    pool3d,
    pool_transpose3d,
    trilinear_upsample3d,
    voxelize,
)
from pmlang.ops.sparse.tensors import SparseTensor, input, output, tensor

__all__ = [
    "PackedWeight",
    "SparseTensor",
    "activation",
    "batch_norm",
    "binary",
    "cat",
    "conv3d",
    "conv_transpose3d",
    "devoxelize",
    "embedding_lookup",
    "generative_conv_transpose3d",
    "global_pool",
    "input",
    "layer_norm",
    "linear",
    "output",
    "pack",
    "pool3d",
    "pool_transpose3d",
    "reindex",
    "rms_norm",
    "softmax",
    "subm_conv3d",
    "tensor",
    "trilinear_upsample3d",
    "voxelize",
]
