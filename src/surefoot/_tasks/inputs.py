"""What is given to predict on, as files or in memory, and turning image bytes into a network's input."""

from collections.abc import Sequence
from os import PathLike

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from surefoot._runtime.arguments import bad_argument
from surefoot.data import Sample

_OP = "predict"


def as_image(sample: object, name: str = "the image") -> np.ndarray:
    """`(H, W, 3)` RGB bytes. Floats are refused, since their scale could only be guessed."""
    image = _as_array(sample.image if isinstance(sample, Sample) else sample, name)
    if image.dtype != np.uint8:
        hint = "Scale its pixels to run from 0 to 255, with no normalising, and then convert them."
        raise bad_argument(_OP, name, image.dtype, "uint8", hint)
    if image.ndim == 2:
        image = np.repeat(image[..., None], 3, 2)
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        hint = "Give one RGB image, channels last: image.permute(1, 2, 0), or image[..., :3] to drop alpha."
        raise bad_argument(_OP, name, f"of shape {image.shape}", "(H, W, 3) or (H, W)", hint)
    return np.ascontiguousarray(image)


def as_points(sample: object, widths: Sequence[int], columns: str) -> np.ndarray:
    points = _as_array(sample.points if isinstance(sample, Sample) else sample, "the cloud")
    if points.ndim != 2 or points.shape[1] not in widths or points.dtype.kind not in "fiu":
        allowed = f"numbers of shape (N, {' or '.join(map(str, widths))}): {columns}"
        raise bad_argument(_OP, "the cloud", f"{points.dtype} of shape {points.shape}", allowed)
    return points


def _as_array(sample: object, name: str) -> np.ndarray:
    if isinstance(sample, Tensor):
        return (sample.double() if sample.is_floating_point() else sample).numpy(force=True)
    if isinstance(sample, Image.Image):
        is_deep = sample.mode.startswith(("I", "F"))  # Pillow would clip these to 255.
        return np.asarray(sample if is_deep else sample.convert("RGB"))
    if not isinstance(sample, np.ndarray):
        is_path = isinstance(sample, str | PathLike)
        hint = (
            "For files and folders, use predict_files."
            if is_path
            else "Give an image or a cloud, or a list of them."
        )
        raise bad_argument(_OP, name, type(sample).__name__, "an array or a tensor", hint)
    return sample


IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)
_LUMA = np.array([0.299, 0.587, 0.114])
_MID_GREY = 115


class Normalizer:
    """Turns `(N, H, W, 3)` RGB bytes into channels-last floats, in one kernel."""

    def __init__(
        self, device: torch.device, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        self.mean, self.std = tuple(mean), tuple(std)
        self._scale = 1 / torch.tensor(self.std, device=device)
        self._offset = -torch.tensor(self.mean, device=device) * self._scale

    def __call__(self, images: Tensor) -> Tensor:
        return torch.addcmul(self._offset, images, self._scale).permute(0, 3, 1, 2)


def jitter_colours(image: np.ndarray, rng: np.random.Generator, strength: float) -> None:
    """Vary brightness, contrast and saturation in place, as one affine map, so that they cost one pass."""
    if not strength:
        return
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    mixing = saturation * np.eye(3) + (1 - saturation) * _LUMA
    offset = np.full((3, 1), (1 - contrast) * _MID_GREY)
    cv2.transform(image, brightness * np.hstack([contrast * mixing, offset]), dst=image)
