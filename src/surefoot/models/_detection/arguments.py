"""Checks of the plain arguments that every detector's `forward` takes."""

from numbers import Integral, Real

from surefoot._runtime.arguments import bad_argument
from surefoot.errors import InputError


def check_together(source: str, boxes: object, labels: object) -> None:
    if (boxes is None) != (labels is None):
        hint = "Pass both for the losses, or neither for detections."
        raise InputError("boxes and labels go together", source=source, hint=hint)


def check_limits(source: str, score_threshold: object, nms_threshold: object, most: object) -> None:
    for name, value in (("score_threshold", score_threshold), ("nms_threshold", nms_threshold)):
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise bad_argument(source, name, repr(value), "a number from 0 to 1")
    if most is not None and not (isinstance(most, Integral) and int(most) >= 0):
        raise bad_argument(source, "max_detections", repr(most), "a count of at least 0, or None")
