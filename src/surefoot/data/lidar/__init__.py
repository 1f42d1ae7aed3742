"""Datasets of LiDAR scans with 3D boxes."""
