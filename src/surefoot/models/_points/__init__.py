"""Networks that label every voxel of a point cloud."""
