"""A segmenter's logits for images of any size: whole or by sliding windows, with test-time augmentation."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from surefoot import ops
from surefoot._engine.transfers import upload
from surefoot._engine.user_code import unexpected
from surefoot._tasks.image_task import ImageTask
from surefoot._tasks.inputs import corner_of, resized
from surefoot._tasks.segmentation_batches import SegmentationSettings
from surefoot._tasks.sliding import slide
from surefoot.models import SegmenterOutput

PIXELS_A_BATCH = 2**21
MOST_PIXELS_WHOLE = 2**26  # The activations of a larger image would not fit in memory, so it is slid over.
MOST_PROBABILITIES = 2**29  # Of one image. With more, each window is augmented on its own.
# With inference=auto, an image is slid over if it has more pixels than each of these.
_WINDOWS_WHOLE, _PIXELS_ALWAYS_WHOLE = 2, 256 * 256


class SegmenterTask(ImageTask):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.align_corners = bool(getattr(self.model, "align_corners", False))

    def output(self, raw: Any, images: Tensor) -> SegmenterOutput:
        """What the model returned, in any of the usual forms."""
        logits, auxiliary = raw, tuple[Tensor, ...]()
        if isinstance(raw, SegmenterOutput):
            logits, auxiliary = raw
        elif isinstance(raw, Mapping):
            logits = raw.get("out", raw.get("logits", raw))
            auxiliary = (raw["aux"],) if raw.get("aux") is not None else ()
        for each in (logits, *auxiliary):
            fits = isinstance(each, Tensor) and each.is_floating_point() and each.ndim == 4
            if not (fits and each.shape[:2] == (images.shape[0], len(self.classes))):
                here = f"Here N is {len(images)}, with {len(self.classes)} classes, background included."
                raise unexpected(self.spec.name, each, f"{self.contract} {here}")
        return SegmenterOutput(logits, tuple(auxiliary))

    def _plan(self, height: int, width: int) -> tuple[SegmentationSettings, tuple[int, int]]:
        """The settings with `inference` decided for an image, and the size at which the network sees it."""
        settings = self.settings
        if (inference := self._inference(settings.input_size(height, width))) != settings.inference:
            settings = replace(settings, inference=inference)
        return settings, settings.input_size(height, width)

    def _inference(self, size: Sequence[int]) -> str:
        asked, pixels = self.settings.inference, math.prod(size)
        most = MOST_PIXELS_WHOLE
        if asked == "auto":
            most = max(_WINDOWS_WHOLE * math.prod(self.settings.window), _PIXELS_ALWAYS_WHOLE)
        return "sliding" if asked == "sliding" or pixels > min(most, MOST_PIXELS_WHOLE) else "whole"

    def _logit_bands(self, images: list[Any]) -> Iterator[tuple[slice, Tensor]]:
        """Rows of `(H, W, bands)` images, with logits that give their classes once resized to them."""
        height, width = images[0].shape[:2]
        settings, size = self._plan(height, width)
        values = len(self.classes) * math.prod(size) * max(settings.tta_scales, default=1) ** 2
        is_held = settings.has_tta and values <= MOST_PROBABILITIES

        def read(rows: slice = slice(None), _: object = None) -> Tensor:
            return self.normalize(upload([image[rows] for image in images], self.device))

        if settings.inference == "sliding" and size == (height, width) and not is_held:
            yield from self.slide(read, size)
        elif settings.has_tta:
            yield slice(None), self._augmented(read(), settings.inference, settings.resized(height, width))
        elif settings.inference == "sliding":
            yield slice(None), self._plain_logits(resized(read(), size), "sliding")
        else:
            yield slice(None), self.graphs(self._whole_logits, images, to_host=False, size=size)

    def _whole_logits(self, images: Tensor, size: tuple[int, int]) -> Tensor:
        return self._network_logits(resized(self.normalize(images), size))

    def logits_of(self, inputs: Tensor, inference: str) -> Tensor:
        inference = self._inference(inputs.shape[2:]) if inference == "auto" else inference
        return (self._augmented if self.settings.has_tta else self._plain_logits)(inputs, inference)

    def _augmented(self, inputs: Tensor, inference: str, size: tuple[int, int] | None = None) -> Tensor:
        """The logarithm of the mean probabilities over flips and scales, so that they serve as logits do.

        `size` is the result's, and that at which the network would see the inputs at a scale of 1.
        """
        settings, size = self.settings, size or (inputs.shape[2], inputs.shape[3])
        multiple = replace(settings, inference=inference).size_unit
        across = [[], [3]] if settings.tta_flip else [[]]
        down = [[], [2]] if settings.tta_flip and settings.vertical_flip else [[]]
        flips, total = [one + other for one, other in product(across, down)], torch.empty(0)
        scales = settings.tta_scales or (1,)
        for scale in scales:
            tall, wide = (math.ceil(max(1, round(side * scale)) / multiple) * multiple for side in size)
            view = resized(inputs, (tall, wide))
            for axes in flips:
                logits = self._plain_logits(view.flip(axes), inference).float().flip(axes)
                found = ops.resize_bilinear(logits, size, self.align_corners).softmax(1)
                total = total.add_(found) if len(total) else found
        return total.div_(len(flips) * len(scales)).clamp_(min=1e-30).log_()

    def _plain_logits(self, inputs: Tensor, inference: str) -> Tensor:
        if inference == "whole":
            return self._logits(inputs)
        size = inputs.shape[2], inputs.shape[3]
        bands = self.slide(lambda rows, _: inputs[:, :, rows], size, tta=False)
        return torch.cat([band for _, band in bands], dim=2)

    def _logits(self, inputs: Tensor) -> Tensor:
        return self.graphs(self._network_logits, inputs, to_host=False)

    def _network_logits(self, inputs: Tensor) -> Tensor:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        return self.output(self.network(inputs, trial=[corner_of(inputs)]), inputs).logits.detach()

    def slide(
        self, read: Callable[[slice, slice], Tensor], size: tuple[int, int], tta: bool = True, **options: Any
    ) -> Iterator[tuple[slice, Tensor]]:
        """With `tta`, any test-time augmentation is applied to each window."""
        return slide(
            partial(self.logits_of, inference="whole") if tta else self._logits,
            read,
            size,
            window=self.settings.window,
            overlap=self.settings.overlap,
            align_corners=self.align_corners,
            pixels_a_batch=PIXELS_A_BATCH,
            **options,
        )
