"""3D boxes from LiDAR scans."""
