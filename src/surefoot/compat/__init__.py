"""Run code written for mmcv, detectron2 and torchsparse on Surefoot's operators."""

from surefoot.compat._installing import install

__all__ = ["install"]
