"""Being replaced by `losses` and `optimizers`."""

from pmlang.ops.losses import cross_entropy_loss, nll_loss  # noqa: F401
from pmlang.ops.optimizers import sgd  # noqa: F401
