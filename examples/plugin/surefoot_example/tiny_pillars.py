"""A small LiDAR detector, from Surefoot's shared layers and a trunk of its own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from surefoot.models import DatasetStatistics, register_model
from surefoot.models.layers import Anchor3DHead, AnchorGenerator3D, ConvNorm, PillarEncoder
from surefoot.structures import Detections


class TinyPillars(nn.Module):
    """Its arguments are its options: `surefoot train tiny_pillars model.width=64`.

    Args:
        point_range: The least x, y and z, then the greatest. Training takes it from the data.
        anchors: For each class, its `(dx, dy, dz)` and the `z` of its centre. Training fits them.
        pillar_size: A pillar's side, in metres.
        width: Channels of every layer.
    """

    def __init__(
        self,
        num_classes: int,
        point_range: Sequence[float],
        anchors: Sequence[Sequence[float]],
        pillar_size: float = 0.3,
        width: int = 32,
    ) -> None:
        super().__init__()
        self.encoder = PillarEncoder(point_range, pillar_size, width)
        self.backbone = nn.Sequential(*(ConvNorm(width, width, 3, dilation=step) for step in (1, 2, 4, 1)))
        self.head = Anchor3DHead(
            width, AnchorGenerator3D(anchors, point_range[:2], pillar_size, self.encoder.size)
        )

    def forward(
        self, points: Tensor, boxes: Tensor | None = None, labels: Tensor | None = None, **thresholds: float
    ) -> dict[str, Tensor] | Detections:
        predictions = self.head(self.backbone(self.encoder(points)))
        if boxes is None:
            return self.head.detect(predictions, **thresholds, candidates=1000)
        return self.head.losses(predictions, boxes, labels)


def fit(options: dict[str, Any], statistics: DatasetStatistics) -> dict[str, Any]:
    """Give each class its mean box as an anchor, unless the user chose otherwise."""
    if statistics.same_classes:  # A run is being fine-tuned, and its head suits its own anchors.
        return options
    boxes = [statistics.boxes[statistics.labels == label] for label in range(len(statistics.classes))]
    anchors = [(own if len(own) else statistics.boxes)[:, [3, 4, 5, 2]].mean(0).tolist() for own in boxes]
    return {"point_range": statistics.point_range, "anchors": anchors} | options


register_model(
    "tiny_pillars",
    TinyPillars,
    task="lidar",
    description="A small pillar detector, as an example of a plugin.",
    recipe={"lr": 0.01, "batch_size": 2},
    fit=fit,
    class_layers=r"head\.",
    cuda_graph=True,
)
