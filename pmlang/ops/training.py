"""Being replaced by `losses` and `optimizers`."""

from pmlang.ops.losses import binary_cross_entropy_loss, l1_loss, logistic_loss, mse_loss  # noqa: F401
from pmlang.ops.optimizers import adam, own_dtype  # noqa: F401
