"""LiDAR scans with 3D boxes."""

from surefoot.data._lidar.checking import check

__all__ = ["check"]
