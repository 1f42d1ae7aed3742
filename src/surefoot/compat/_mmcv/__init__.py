"""`mmcv._ext`. Arguments keep the names that mmcv passes them by, and results go in its tensors."""

from surefoot.compat._stand_ins import Package, never

PACKAGES = [Package("mmcv", {"mmcv._ext": "_mmcv.extension"}, keeps=never)]
