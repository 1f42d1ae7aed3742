"""detectron2's rotated operators: degrees, anticlockwise on the screen."""

import pytest
import torch
from torch.testing import assert_close

from surefoot.compat._detectron2 import extension


def test_iou_and_nms(device):
    # Turned anticlockwise, the long box reaches up and to the right, where y is less.
    boxes = torch.tensor([[0, 0, 8, 1, 45], [2, -2, 1, 1, -315], [2, 2, 1, 1, 45]], device=device).float()
    assert_close(extension.box_iou_rotated(boxes[:1], boxes), boxes.new_tensor([[1, 1 / 8, 0]]))
    assert extension.nms_rotated(boxes, boxes.new_tensor([0.9, 0.8, 0.95]), 0.1).tolist() == [2, 0]
    assert extension.box_iou_rotated(boxes, boxes[:0]).shape == (3, 0)


@pytest.mark.parametrize("quarters", range(4))
def test_roi_align_turns_the_picture_back(device, quarters):
    picture, incoming = torch.rand(2, 1, 3, 4, 4, device=device)
    rois = picture.new_tensor([[0, 2, 2, 4, 4, 90 * quarters]])
    assert_close(
        extension.roi_align_rotated_forward(picture, rois, 1.0, 4, 4, 1), picture.rot90(-quarters, (2, 3))
    )
    gradient = extension.roi_align_rotated_backward(incoming, rois, 1.0, 4, 4, 1, 3, 4, 4, 1)
    assert_close(gradient, incoming.rot90(quarters, (2, 3)))


def test_an_unclipped_proposal_far_larger_than_the_map_is_pooled(device):
    picture, rois = (
        torch.ones(1, 1, 4, 4, device=device),
        torch.tensor([[0, 2, 2, 3000, 1, 0]], device=device).float(),
    )
    assert_close(
        extension.roi_align_rotated_forward(picture, rois, 1.0, 1, 1, 0).item(), 6 / 3000, atol=7e-4, rtol=0
    )
    assert (
        extension.roi_align_rotated_backward(picture[..., :1, :1], rois, 1.0, 1, 1, 1, 1, 4, 4, 0).sum() > 0
    )
