"""What a detector finds."""

from typing import NamedTuple

from torch import Tensor


class Detections(NamedTuple):
    """The objects found in a batch, best first. Each sample is padded to `K` rows with label -1 and zeros.

    Attributes:
        boxes: `(B, K, 5)` rotated boxes or `(B, K, 7)` 3D ones, in float32.
        scores: `(B, K)`, from 0 to 1.
        labels: `(B, K)` int64 classes.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def per_sample(self) -> list["Detections"]:
        """Each sample's own, without the batch axis and the padding. This waits for the GPU, once."""
        counts = (self.labels >= 0).sum(1).tolist()
        return [Detections(*(field[sample, :count] for field in self)) for sample, count in enumerate(counts)]
