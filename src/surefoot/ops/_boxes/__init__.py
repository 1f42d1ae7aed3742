"""Overlap of rotated boxes, and the operators built on it."""
