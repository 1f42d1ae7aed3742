"""Surefoot's operators in a plain PyTorch loop: fit rotated boxes by their IoU, then drop the duplicates."""

import torch

import surefoot
from surefoot import ops

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
targets = torch.tensor(
    [[20, 20, 30, 10, 0.5], [70, 40, 16, 40, -0.3]], device=device
)  # cx, cy, w, h, radians
scales = torch.tensor([1, 1, 1, 1, 0.05], device=device)
guesses = targets.repeat(8, 1) + 2 * scales * torch.randn(16, 5, device=device)
shifts = torch.zeros_like(guesses, requires_grad=True)
optimizer = torch.optim.Adam([shifts], lr=0.1)

# Values are still checked in here, but the GPU is not made to wait for the answer.
with surefoot.deferred_checks():
    for _ in range(100):
        boxes = guesses + scales * shifts
        ious = ops.box_iou_rotated(boxes, targets.repeat(8, 1), aligned=True)
        optimizer.zero_grad()
        (1 - ious).mean().backward()
        optimizer.step()

kept = ops.nms_rotated(boxes.detach(), ious.detach(), iou_threshold=0.5)
print(f"Mean IoU {ious.mean():.2f}; NMS keeps {len(kept)} of {len(boxes)} boxes")
