"""Geometry that follows a model to its device, but not into half precision."""

import torch
from torch import Tensor, nn


class Exact(nn.Module):
    """Call it for its float32 values. It holds their bits as integers, which `half()` leaves alone."""

    bits: Tensor

    def __init__(self, values: object) -> None:
        super().__init__()
        bits = torch.as_tensor(values, dtype=torch.float32).contiguous().view(torch.int32)
        self.register_buffer("bits", bits, persistent=False)

    def forward(self) -> Tensor:
        return self.bits.view(torch.float32)
