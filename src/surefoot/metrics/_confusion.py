"""Counts of (ground truth, prediction) pairs: a matrix for few classes, and the pairs that occur for many."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from surefoot import ops
from surefoot.ops._segmentation.labels import check_labels, check_logits_and_target

MOST_DENSE_CLASSES = 2048  # Their matrix takes 32 MiB.


class DenseConfusion:
    """Logits are counted on their own device, where the matrix then stays."""

    def __init__(self, classes: int) -> None:
        self._matrix = torch.zeros(classes, classes, dtype=torch.int64)

    def add_labels(self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray | None) -> None:
        size = len(self._matrix)
        self._add(torch.from_numpy(np.bincount(rows * size + columns, weights, size**2).reshape(size, size)))

    def add_logits(self, logits: Tensor, target: Tensor, ignore_index: int, align_corners: bool) -> None:
        self._add(
            ops.resize_confusion_matrix(
                logits, target, ignore_index=ignore_index, align_corners=align_corners
            )
        )

    def merge(self, other: Self) -> None:
        self._add(other._matrix.to(self._matrix.device))

    def counts(self) -> np.ndarray:
        return self._matrix.numpy(force=True).copy()

    def __getstate__(self) -> dict[str, Any]:
        return {"_matrix": self._matrix.cpu()}  # Another rank must not touch this one's GPU.

    def _add(self, counts: Tensor) -> None:
        self._matrix = self._matrix.to(counts.device) + counts


class SparseConfusion:
    """A sum of SciPy's sparse arrays, each under half the size of the last, so adding copies little."""

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._parts: list[Any] = []
        self.add_labels(np.empty(0), np.empty(0), None)

    def add_labels(self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray | None) -> None:
        from scipy.sparse import csr_array

        counts = np.ones(len(rows), np.int64) if weights is None else weights
        places = rows.astype(np.int32), columns.astype(np.int32)
        self._add(csr_array((counts, places), (self._classes, self._classes)))  # It sums duplicates.

    def add_logits(self, logits: Tensor, target: Tensor, ignore_index: int, align_corners: bool) -> None:
        """As `resize_confusion_matrix` counts them, and with its errors."""
        check_logits_and_target("resize_confusion_matrix", logits, target, ignore_index)
        if not target.numel():
            return
        check_labels("resize_confusion_matrix", target.contiguous(), self._classes, ignore_index)
        predicted = ops.resize_argmax(logits, target.shape[1:], align_corners=align_corners)
        target = target.long()
        scored = (target != ignore_index) & (target >= 0) & (target < self._classes)
        pairs, counts = (target * self._classes + predicted)[scored].unique(return_counts=True)
        rows, columns = np.divmod(pairs.numpy(force=True), self._classes)
        self.add_labels(rows, columns, counts.numpy(force=True))

    def merge(self, other: Self) -> None:
        self._add(other.counts())

    def counts(self) -> Any:
        return sum(self._parts[1:], self._parts[0])

    def _add(self, part: Any) -> None:
        while self._parts and self._parts[-1].nnz <= 2 * part.nnz:
            part = self._parts.pop() + part
        self._parts.append(part)
