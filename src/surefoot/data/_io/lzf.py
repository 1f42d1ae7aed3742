"""LZF, the compression in PCD files."""

import numpy as np

from surefoot._runtime.pool import cpu_kernel

_GREATEST_RATIO = 88  # three bytes can stand for 264


def decompress(packed: np.ndarray, size: int) -> np.ndarray | None:
    """The `size` bytes that `packed` stands for, or None if it stands for anything else."""
    if size > _GREATEST_RATIO * len(packed):
        return None
    content = np.empty(size, np.uint8)
    return content if _unpack(packed, content) else None


@cpu_kernel
def _unpack(packed: np.ndarray, content: np.ndarray) -> bool:
    read = written = np.int64(0)
    while read < len(packed):
        code = np.int64(packed[read])
        kind, low = code >> 5, code & 31
        read += 1
        if kind == 0:  # bytes as they are
            length = low + 1
            if read + length > len(packed) or written + length > len(content):
                return False
            for step in range(length):
                content[written + step] = packed[read + step]
            read += length
        else:  # a repeat of earlier bytes, which may overlap itself
            extra = 1 if kind == 7 else 0
            if read + extra >= len(packed):
                return False
            length = kind + 2 + extra * np.int64(packed[read])
            source = written - 1 - (low << 8) - np.int64(packed[read + extra])
            read += extra + 1
            if source < 0 or written + length > len(content):
                return False
            for step in range(length):
                content[written + step] = content[source + step]
        written += length
    return written == len(content)
