"""What a pass over a split shows beyond its scores, in the same terms for every task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

Legend = Sequence[tuple[str, tuple[int, int, int]]]


class Picture(NamedTuple):
    """Titled RGB panels of one sample, and the names of the colours of its classes and of its errors."""

    name: str
    panels: Mapping[str, np.ndarray]
    legend: Legend = ()
    errors: Legend = ()


class SampleFacts(NamedTuple):
    """One row of the CSV.

    Attributes:
        badness: The greatest is the worst sample.
        suspicion: Above 0 if the model confidently contradicts the labels, in the way that `doubt` says.
    """

    name: str
    values: Mapping[str, float | None]
    badness: float
    suspicion: float = 0.0
    doubt: str = ""


class Operating(NamedTuple):
    """A detector at the score threshold with the best F1.

    Attributes:
        scores: F1, precision and recall there, in percent. `by_threshold` has each from 0 to 1.
        outcomes: The name, colour, meaning and count of each way in which a box can be right or wrong.
        curves: Recall and precision in percent, of all classes together and then of the commonest.
        rule: When a detection matches an object.
    """

    threshold: float
    scores: Mapping[str, float]
    by_threshold: Mapping[str, np.ndarray]
    outcomes: Sequence[tuple[str, tuple[int, int, int], str, int]]
    curves: Sequence[tuple[str, np.ndarray, np.ndarray]]
    rule: str


class Findings(NamedTuple):
    """
    Attributes:
        samples: In the split's order. `ranking` says what makes one bad, and `suspecting` what suspect.
        confusion: Counts of `unit` by ground truth and prediction, which index `classes`.
    """

    samples: Sequence[SampleFacts]
    ranking: str
    suspecting: str
    classes: Sequence[str]
    confusion: Mapping[tuple[int, int], float]
    unit: str
    operating: Operating | None = None


class Analysis(ABC):
    """A task's `score` fills it beside the metric. It keeps no predictions, and pickles for `merge`."""

    @abstractmethod
    def merge(self, other: Self) -> Self:
        """Add the samples of `other`, after this one's."""

    @abstractmethod
    def findings(self) -> Findings: ...
