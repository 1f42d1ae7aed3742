"""Datasets of rotated boxes."""
