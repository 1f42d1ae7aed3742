"""detectron2's compiled COCO evaluation only speeds up that of pycocotools, which stands in for it."""

from pycocotools.cocoeval import COCOeval as COCOeval_opt

__all__ = ["COCOeval_opt"]
