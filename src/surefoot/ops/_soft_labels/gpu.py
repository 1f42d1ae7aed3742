"""RTMDet's assignment, losses and candidates on a GPU."""

from surefoot.ops._soft_labels.gpu_assign import assign
from surefoot.ops._soft_labels.gpu_losses import loss_gradients, loss_sums
from surefoot.ops._soft_labels.gpu_points import decode_best

__all__ = ["assign", "decode_best", "loss_gradients", "loss_sums"]
