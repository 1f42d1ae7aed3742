"""Two-stage detectors of rotated boxes."""
