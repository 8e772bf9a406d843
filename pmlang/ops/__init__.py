"""The operator library. Each operator is a template whose body is its formula."""

# ruff: noqa: F403
from pmlang.ops import sparse as sparse  # its host steps must be known before a file is loaded
from pmlang.ops.algorithms import *
from pmlang.ops.attention import *
from pmlang.ops.convolution import *
from pmlang.ops.defining import TEMPLATES
from pmlang.ops.elementwise import *
from pmlang.ops.elementwise import _get_elem_indices
from pmlang.ops.indexing import *
from pmlang.ops.linear import *
from pmlang.ops.normalization import *
from pmlang.ops.pooling import *
from pmlang.ops.quantization import *
from pmlang.ops.random_numbers import *
from pmlang.ops.rearranging import *
from pmlang.ops.recurrent import *
from pmlang.ops.reducing import *
from pmlang.ops.resampling import *
from pmlang.ops.sorting import *
from pmlang.ops.training import *

__all__ = [*TEMPLATES, "_get_elem_indices"]
