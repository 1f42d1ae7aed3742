"""detectron2's compiled module, and the operators that it declares."""

from surefoot.compat._stand_ins import Package, never

_HOMES = {"detectron2._C": "_detectron2.extension", "detectron2.evaluation.fast_eval_api": "_detectron2.coco"}
PACKAGES = [Package("detectron2", _HOMES, keeps=never, mends={"torch": "_detectron2.declarations.declare"})]
