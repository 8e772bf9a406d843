"""Sparse 3-D tensors and their operators, reached as `pm.sparse`.

Coordinate work is done by host steps (`steps.py`), which yield tables. Feature work is formulas that
gather through those tables.
"""

from pmlang.ops.sparse.convolution import conv3d, conv_transpose3d, generative_conv_transpose3d, subm_conv3d
from pmlang.ops.sparse.features import (
    activation,
    batch_norm,
    embedding_lookup,
    layer_norm,
    linear,
    rms_norm,
    softmax,
)
from pmlang.ops.sparse.joins import binary, cat, reindex
from pmlang.ops.sparse.points import devoxelize, voxelize
from pmlang.ops.sparse.pooling import global_pool, pool3d, pool_transpose3d, trilinear_upsample3d
from pmlang.ops.sparse.tensors import SparseTensor, input, output, tensor
from pmlang.ops.sparse.weights import PackedWeight, pack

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
