"""Batches given as the cloud of each point."""

import torch
from torch import Tensor

from surefoot._runtime.arguments import INTEGERS, bad_argument, check_tensor


def cloud_lengths(op: str, clouds: int | None, **batches: tuple[Tensor, Tensor | None]) -> list[Tensor]:
    """For each named `(points, batch)`, the sizes of its clouds. With no `batch` there is one."""
    given = {name: batch for name, (_, batch) in batches.items() if batch is not None and batch.numel()}
    for name, batch in given.items():
        check_tensor(op, name, batch, (len(batches[name][0]),), (torch.int64, *INTEGERS[:-1]))
    facts = [
        fact
        for batch in given.values()
        for fact in (batch[-1], (batch[1:] < batch[:-1]).any() | (batch[0] < 0))
    ]
    read = torch.stack(facts).tolist() if facts else []
    for name, falls in zip(given, read[1::2], strict=True):
        if falls:
            raise bad_argument(
                op, name, "not sorted, or negative", "sorted from 0", "Sort the points by their cloud."
            )
    clouds = max(clouds or 1, max(read[::2], default=0) + 1)
    return [
        torch.bucketize(
            torch.arange(clouds + 1, device=given[name].device), given[name].long().contiguous()
        ).diff()
        if name in given
        else torch.tensor([len(points)] + [0] * (clouds - 1))
        for name, (points, _) in batches.items()
    ]
