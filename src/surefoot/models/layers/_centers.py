"""CenterPoint's head: a heatmap of the objects' centres, and a box at each cell that is asked for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot._runtime.hoisting import hoisted
from surefoot._runtime.layout import arithmetic_dtype, as_autocast_wants
from surefoot.models.layers._assigners import checked_targets_3d, mean_over_ranks, with_total
from surefoot.models.layers._blocks import ConvNorm, Exact, initialise_predictor
from surefoot.models.layers._center_targets import (
    draw_peaks,
    gaussian_focal_loss,
    nearness,
    quality_focal_loss,
    windows,
)
from surefoot.models.layers._heads import VELOCITY_WEIGHT, best_rows
from surefoot.models.layers._postprocessing import best_survivors, highest, kept_rows, take
from surefoot.ops import box_iou_3d
from surefoot.structures import Detections

_FIRST_LOGIT = -2.19  # A score of 0.1.
_BOX_WEIGHT = 0.25
_MOST_LOG_SIDE = 10.0
_VOTING_REACH = 0.25  # Of a box's shorter side.


class CenterMaps(NamedTuple):
    """`(B, H, W, classes)` logits, and the `(B, H, W, groups, C)` features that boxes are made from."""

    logits: Tensor
    features: Tensor


class CenterHead(nn.Module):
    """In the paper each group of classes has a branch of two convolutions for its heatmap, and one for each
    part of a box. Here the first layers of all are joined, and a box's last ones run only where it is read.

    A box's code is its centre from the cell's corner, its `z`, the logs of its sides, the sine and cosine of
    its yaw, then if `iou_aware` those of twice the yaw, and then any velocity.

    Args:
        groups: How many classes each has, in the order of the labels.
        origin: The `(x, y)` of the first cell's corner, and the `z` that boxes start at.
        most_a_group: How many detections each group may have.
    """

    def __init__(
        self, in_channels: int, width: int, groups: Sequence[int], origin: Sequence[float], cell_size: float,
        *, velocity: bool, iou_aware: bool, most_a_group: int | None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.groups, self.cell_size, self.most_a_group = tuple(groups), cell_size, most_a_group
        self.num_classes, self.velocity, self.iou_aware = sum(groups), velocity, iou_aware
        parts = torch.tensor([2, 1, 3, 2 + 2 * iou_aware, *[2] * velocity])
        sizes, count, code = torch.tensor(groups), len(groups), int(parts.sum())
        self.shared = ConvNorm(in_channels, width, 3)
        self.for_classes, self.for_boxes = (
            ConvNorm(width, each * count * width, 3) for each in (1, len(parts))
        )
        # These two only hold weights: each of their outputs reads its own `width` channels.
        self.classify, self.regress = (nn.Conv2d(width, each, 3) for each in (self.num_classes, count * code))
        for block in (self.shared, self.for_classes, self.for_boxes):
            nn.init.kaiming_normal_(block.conv.weight)  # By its inputs, so that joining changes nothing.
        initialise_predictor(self.classify, bias=_FIRST_LOGIT)
        initialise_predictor(self.regress)
        first = self.regress.get_parameter("bias").detach().view(count, code)
        first[:, 2], first[:, 9 : 9 + iou_aware] = origin[2], 0.1  # A zero vector's angle has no gradient.

        self.origin = Exact(origin[:2])
        self.class_groups = Exact(torch.eye(count).repeat_interleave(sizes, 0))
        self.code_parts = Exact(torch.eye(len(parts)).repeat_interleave(parts, 0).repeat(count, 1))
        self.code_weights = Exact([1.0] * (code - 2 * velocity) + [VELOCITY_WEIGHT] * 2 * velocity)
        places = torch.arange(max(groups))
        members = torch.where(
            places < sizes[:, None], (sizes.cumsum(0) - sizes)[:, None] + places, sum(groups)
        )
        self.members = Exact(members)  # Each group's labels, then one that no class has.

    def forward(self, maps: Tensor) -> CenterMaps:
        shared = self.shared(maps)
        weight, bias = hoisted(_spread, self.classify, self.class_groups)
        logits = F.conv2d(self.for_classes(shared), weight, padding=1).permute(0, 2, 3, 1)
        features = self.for_boxes(shared).permute(0, 2, 3, 1).unflatten(3, (len(self.groups), -1))
        return CenterMaps(logits[..., : self.num_classes] + bias, features)

    def _codes(self, features: Tensor, cells: Tensor, groups: Tensor, reach: int) -> Tensor:
        """`(B, N, window, code)` at the cells within `reach` of `(B, N, 2)` `(x, y)`, for those groups."""
        (batch, height, width, count, channels), side = features.shape, 2 * reach + 3
        places, inside = windows(cells, reach + 1, height, width)
        samples = torch.arange(batch, device=cells.device)[:, None, None]
        rows = (samples * (height * width) + places) * count + groups[..., None]
        patches = features.reshape(-1, channels).index_select(0, rows.flatten()) * inside.view(-1, 1)
        weight, bias = hoisted(_spread, self.regress, self.code_parts)
        codes = F.conv2d(patches.view(-1, side, side, channels).permute(0, 3, 1, 2), weight)
        codes = (codes.permute(0, 2, 3, 1)[..., : len(bias)] + bias).view(
            *groups.shape, (side - 2) ** 2, count, -1
        )
        return codes.gather(3, groups[..., None, None, None].expand_as(codes[..., :1, :]))[..., 0, :]

    def _decoded(self, codes: Tensor, cells: Tensor) -> Tensor:
        centres = (cells + codes[..., :2]) * self.cell_size + self.origin()
        if self.iou_aware:  # Few points show an object's axis, but not which way it heads.
            yaw = _yaw(*codes[..., 6:10].split(1, -1))
        else:
            yaw = codes[..., 6:7].atan2(codes[..., 7:8])
        sides = codes[..., 3:6].clamp(max=_MOST_LOG_SIDE).exp()
        return torch.cat([centres, codes[..., 2:3], sides, yaw, *[codes[..., -2:]] * self.velocity], -1)

    def detect(
        self, maps: CenterMaps, *,
        score_threshold: float, nms_threshold: float, max_detections: int | None, candidates: int,
    ) -> Detections:  # fmt: skip
        """NMS is within each group, among its best `candidates` pairs of a cell and a class."""
        (batch, _, width, _), members = maps.logits.shape, hoisted(_labels, self.members)
        (count, size), logits = members.shape, maps.logits.flatten(1, 2)
        if count > 1:
            logits = F.pad(logits, (0, 1), value=-math.inf)[..., members].transpose(1, 2)
        logits = logits.reshape(batch * count, -1)
        best = best_rows(logits.to(maps.features.dtype), min(candidates, logits.shape[1]))
        groups = (torch.arange(batch * count, device=best.device) % count)[:, None].expand_as(best)
        scores, labels = logits.gather(1, best).float().sigmoid(), members[groups, best % size]
        cells = torch.stack([best // size % width, best // (size * width)], -1)
        codes = self._codes(maps.features, cells.view(batch, -1, 2), groups.reshape(batch, -1), 0)
        boxes = self._decoded(codes.view(*best.shape, -1).float(), cells)

        most = count * best.shape[1] if max_detections is None else max_detections
        valid = ~(scores <= score_threshold)  # NaN stays valid, so that NMS names it.
        limits = nms_threshold, min(most, self.most_a_group or most)
        found = kept_rows(
            boxes, scores, labels, *best_survivors(boxes[..., :7], scores, groups, valid, *limits)
        )
        if self.iou_aware:
            found = _voted(found, boxes, scores)
        if count == 1:
            return found
        joined = Detections(*(field.unflatten(0, (batch, count)).flatten(1, 2) for field in found))
        rows = highest(joined.scores, most)
        return Detections(*(take(field, rows) for field in joined))

    def _checked(self, source: str, batch: int, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return checked_targets_3d(source, boxes, labels, batch, self.num_classes, self.velocity)

    def _losses(self, maps: CenterMaps, boxes: Tensor, labels: Tensor) -> dict[str, Tensor]:
        (height, width), count, reach = maps.logits.shape[1:3], len(self.groups), int(self.iou_aware)
        centres, sides = (boxes[..., :2] - self.origin()) / self.cell_size, boxes[..., 3:5] / self.cell_size
        real, cells, heatmaps = draw_peaks(centres, sides, labels, maps.logits.shape[1:])
        classes = labels.clamp(min=0)
        groups, per_class, shares = self._weights(classes, real, heatmaps)

        codes = self._codes(maps.features, cells, groups, reach)
        places, inside = windows(cells, reach, height, width)
        around, usable = torch.stack([places % width, places // width], -1), inside & real[..., None]
        offsets, others = centres[:, :, None] - around, self._encoded(boxes)[:, :, None]
        wanted = torch.cat([offsets, others.expand(*places.shape, -1)], -1)
        errors = (codes - wanted).where(wanted.isfinite() & usable[..., None], 0)  # A velocity may be NaN.
        errors = _BOX_WEIGHT * (errors.abs() * self.code_weights()).sum(-1)
        if not self.iou_aware:
            heat = gaussian_focal_loss(maps.logits, heatmaps)
            return with_total({"heatmap": (heat * per_class).sum(), "box": (errors * shares).sum()})

        is_own, slots = (around == cells[:, :, None]).all(-1), places * count + groups[..., None]
        shares = shares * nearness(offsets, slots, usable, is_own, height * width * count)
        # An overflow in float16 is no bad box: it must reach the other losses, for the step to be skipped.
        found = self._decoded(codes.nan_to_num(0, 0, 0), around)[..., :7]
        truth = boxes[:, :, None, :7].expand_as(found)
        iou = box_iou_3d(found.flatten(0, 2), truth.flatten(0, 2), aligned=True).view_as(shares)
        slots = places * self.num_classes + classes[..., None]
        heat = quality_focal_loss(maps.logits, heatmaps, slots, iou, shares > 0, is_own)
        terms = {"heatmap": heat * per_class, "box": errors * shares, "iou": (1 - iou) * shares}
        return with_total({name: term.sum() for name, term in terms.items()})

    def _weights(self, classes: Tensor, real: Tensor, heatmaps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each object's group, and the factors of each class's heatmap and each object's box."""
        table = self.class_groups()
        membership = table[classes] * real[..., None]
        peaks, groups = ((heatmaps == 1).sum((0, 1, 2))[:, None] * table).sum(0), membership.argmax(-1)
        counts = mean_over_ranks(torch.stack([peaks, membership.sum((0, 1))]), self.training)
        per_peak, per_object = counts.clamp(min=1).reciprocal()
        return groups, (table * per_peak).sum(1), (per_object[groups] * real)[..., None]

    def _encoded(self, boxes: Tensor) -> Tensor:
        """The code from `z` on."""
        yaws = [boxes[..., 6:7], *[2 * boxes[..., 6:7]] * self.iou_aware]
        angles = (part for yaw in yaws for part in (yaw.sin(), yaw.cos()))
        return torch.cat([boxes[..., 2:3], boxes[..., 3:6].log(), *angles, boxes[..., 7:]], -1)


def _spread(conv: nn.Conv2d, branches: Exact) -> tuple[Tensor, Tensor]:
    """The weight over all branches' channels, padded for tensor cores; and the bias, which stays exact."""
    weight = (branches()[:, :, None, None, None] * conv.weight[:, None]).flatten(1, 2).to(conv.weight.dtype)
    if weight.is_cuda:
        weight = F.pad(weight, (0, 0) * 3 + (0, -len(weight) % 8))
    weight, bias = as_autocast_wants(weight), conv.get_parameter("bias")
    return weight.contiguous(memory_format=torch.channels_last), bias.to(arithmetic_dtype(bias))


def _labels(members: Exact) -> Tensor:
    return members().long()


def _yaw(sine: Tensor, cosine: Tensor, double_sine: Tensor, double_cosine: Tensor) -> Tensor:
    """The end of the axis that the doubled angle gives which is nearer to the plain one."""
    axis = double_sine.atan2(double_cosine) / 2
    behind = torch.where(axis < 0, axis + math.pi, axis - math.pi)
    return torch.where(sine * axis.sin() + cosine * axis.cos() < 0, behind, axis)


def _voted(found: Detections, boxes: Tensor, scores: Tensor) -> Detections:
    """Each box becomes the mean of the candidates at its centre, weighted by their squared scores."""
    kept, boxes = found.boxes, boxes.nan_to_num(0, 0, 0)
    reach = _VOTING_REACH * kept[..., 3:4].minimum(kept[..., 4:5])
    across, along = (kept[..., axis, None] - boxes[:, None, :, axis] for axis in range(2))
    weights = (across.square() + along.square() <= reach.square()) * scores.square()[:, None]
    doubled = 2 * boxes[..., 6:7]
    votes = torch.cat([torch.ones_like(doubled), doubled.sin(), doubled.cos(), boxes], -1)
    sums = (weights.double() @ votes.double()).float()  # Which neither autocast nor TF32 rounds.
    means = sums[..., 3:] / sums[..., :1]
    yaw = _yaw(kept[..., 6:7].sin(), kept[..., 6:7].cos(), sums[..., 1:2], sums[..., 2:3])
    means = torch.cat([means[..., :6], yaw, means[..., 7:]], -1)
    return found._replace(boxes=means.where((found.labels[..., None] >= 0) & (sums[..., :1] > 0), kept))
