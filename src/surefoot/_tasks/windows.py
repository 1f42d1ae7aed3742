"""Covering an image with overlapping windows."""


def window_starts(length: int, window: int, overlap: float) -> list[int]:
    """Evenly strided, with the last pulled back to end at the edge."""
    return [*range(0, length - window, max(1, round(window * (1 - overlap)))), length - window]
