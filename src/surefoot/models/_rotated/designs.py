"""The two detectors, which differ mostly in how they propose."""

import math

from surefoot.models._rotated.box_head import HeadDesign
from surefoot.models._rotated.coders import MidpointCoder, TurnCoder
from surefoot.models._rotated.detector import RotatedDetector
from surefoot.models._rotated.proposer import ProposerDesign


class OrientedRCNN(RotatedDetector):
    """Xie et al., 2021. Three upright anchors a cell propose rotated boxes by their midpoint offsets."""

    _name = "oriented_rcnn"
    _proposer_design = ProposerDesign((0.0,), MidpointCoder(), upright=True, nms_threshold=0.8, beta=1 / 9)
    _head_design = HeadDesign(box_per_class=False, beta=1.0)


class RotatedFasterRCNN(RotatedDetector):
    """Faster R-CNN with rotated anchors: nine a cell, whose long sides point every 30 degrees."""

    _name = "rotated_faster_rcnn"
    _proposer_design = ProposerDesign(
        (-math.pi / 6, 0.0, math.pi / 6), TurnCoder(), upright=False, nms_threshold=0.7, beta=0.0
    )
    _head_design = HeadDesign(box_per_class=True, beta=0.0)
