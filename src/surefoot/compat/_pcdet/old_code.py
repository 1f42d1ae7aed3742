"""What OpenPCDet's Python needs from a current torch."""

import sys
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import functional


def accept_ignored_rois() -> None:
    """A RoI head gives -1 as the target of RoIs whose loss it then drops, and torch now refuses that."""

    def binary_cross_entropy(scores: Tensor, target: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        return functional.binary_cross_entropy(
            scores, target.masked_fill(target == -1, 0), *arguments, **keywords
        )

    module: Any = sys.modules["pcdet.models.roi_heads.roi_head_template"]
    module.F = SimpleNamespace(**vars(functional) | {"binary_cross_entropy": binary_cross_entropy})
