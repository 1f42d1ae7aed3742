"""The ways in which LiDAR datasets are laid out on disk."""
