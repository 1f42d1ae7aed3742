"""Train a segmenter of your own with Surefoot's data, loss, checkpoints and report."""

from pathlib import Path

from new_dataset import write_dataset
from torch import Tensor, nn

import surefoot
from surefoot.models import Segmenter, SegmenterOutput, add_segmenter


class TinyNet(Segmenter):
    def __init__(self, num_classes: int, *, width: int = 16) -> None:
        super().__init__(num_classes, width=width)  # Runs store these options, and rebuild the model by them.
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 4, stride=2, padding=1),
            surefoot.nn.SyncBatchNorm(width),
            nn.ReLU(),
            nn.Conv2d(width, num_classes, 3, padding=1),
        )

    def forward(self, images: Tensor) -> SegmenterOutput:
        return SegmenterOutput(self.layers(images), auxiliary=())  # The loss enlarges logits as it goes.


add_segmenter("tiny_net", TinyNet)

if __name__ == "__main__":
    out = Path("runs/examples")
    write_dataset(out / "balls")
    surefoot.train("tiny_net", out / "balls", out / "tiny_net", steps=40, batch_size=4, overwrite=True)
    print(f"mIoU {surefoot.load(out / 'tiny_net').evaluate(out / 'balls')['miou']:.0f}")
