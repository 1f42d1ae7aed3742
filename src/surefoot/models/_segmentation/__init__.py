"""Semantic segmentation networks. Each computes the same function as its namesake in mmsegmentation 1.2.2."""
