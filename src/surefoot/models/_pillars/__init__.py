"""PointPillars, as mmdetection3d 1.4 defines it for KITTI."""
