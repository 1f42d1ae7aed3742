"""detectron2's rotated IoU wrapped a 32-bit offset on an 8000 x 5000 image."""

import pytest
import torch

from surefoot import ops
from surefoot.ops._boxes import reference
from tests.ops.specs.boxes import scattered

ROWS, COLUMNS = 2049, 2**20


def test_matching_needs_no_matrix(device):
    torch.manual_seed(0)
    centres = torch.cartesian_prod(torch.arange(1024.0) * 5, torch.arange(1024.0) * 8)
    anchors = torch.cat([centres, torch.tensor([20, 9, 0.3]).expand(COLUMNS, 3)], 1).to(device)
    chosen = torch.cat([torch.randperm(COLUMNS - 1)[: ROWS - 1], torch.tensor([COLUMNS - 1])]).to(device)
    matches = ops.match_rotated(anchors[chosen], anchors)
    assert torch.equal(matches.target_anchor, chosen)
    assert torch.equal(matches.claimed_by[chosen], torch.arange(ROWS, device=device))
    assert (matches.anchor_iou[chosen] == 1).all()


@pytest.mark.gpu
def test_every_pair_of_the_matrix_is_right():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    torch.manual_seed(0)
    a, distinct = scattered(ROWS, 200.0).cuda(), scattered(509, 200.0).cuda()
    picks = torch.randint(509, (COLUMNS,), device="cuda")
    expected = reference.box_iou_rotated(a, distinct).float()
    iou = ops.box_iou_rotated(a, distinct[picks])
    for rows, right in zip(iou.split(128), expected.split(128), strict=True):
        assert (rows - right[:, picks]).abs().max() <= 2e-5
    del iou, rows
    torch.cuda.empty_cache()
