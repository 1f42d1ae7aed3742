"""Run code written for mmcv, detectron2, spconv and other compiled packages on Surefoot's operators."""

from surefoot.compat._installing import install

__all__ = ["install"]
