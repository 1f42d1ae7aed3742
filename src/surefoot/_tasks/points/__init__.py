"""Labelling each point of a cloud, by its shape and by the images that see it."""
