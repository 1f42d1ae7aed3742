"""Point clouds with a label a point, and the images that see them."""

from surefoot.data._points.checking import check

__all__ = ["check"]
