"""Images and clouds that are given in memory."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
from PIL import Image
from torch import Tensor

from surefoot._runtime.arguments import bad_argument

_OP = "predict"


def as_image(sample: object, name: str = "the image") -> np.ndarray:
    """`(H, W, 3)` RGB bytes. Floats are refused, since their scale could only be guessed."""
    image = _as_array(sample, name)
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
    points = _as_array(sample, "the cloud")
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
        hint = "For files and folders, use predict_files." if is_path else "Give one sample a call."
        raise bad_argument(_OP, name, type(sample).__name__, "an array or a tensor", hint)
    return sample
