"""mmrotate's RepPoints index a CPU tensor with a mask on the GPU, which torch 1.13 came to refuse."""

import sys
from functools import wraps
from typing import Any

import torch


def assign_on_device() -> None:
    assigner = sys.modules["mmrotate.models.task_modules.assigners.convex_assigner"].ConvexAssigner
    real = assigner.assign

    @wraps(real)
    def assign(self: Any, pred_instances: Any, *arguments: Any, **keywords: Any) -> Any:
        with torch.device(pred_instances.priors.device):
            return real(self, pred_instances, *arguments, **keywords)

    assigner.assign = assign
