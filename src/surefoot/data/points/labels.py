"""Which stored values mean which class."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from surefoot.data._classes import UNLABELLED_NAMES
from surefoot.data._report import first_few
from surefoot.errors import InputError

UNLABELLED = -1
Colour = tuple[int, int, int]

_USUAL_VOID = 255


@dataclass(frozen=True)
class LabelTable:
    """
    Attributes:
        values: Those of each class. Predictions are written as the first.
        ignored: The values that are neither trained on nor scored. The first marks a point with no place.
        colours: The dataset's own, if it has any.
    """

    classes: tuple[str, ...]
    values: tuple[tuple[int, ...], ...]
    ignored: tuple[int, ...]
    colours: tuple[Colour, ...] | None = None

    def labels(self, stored: np.ndarray, source: Path) -> np.ndarray:
        """The int16 class of each value, or `UNLABELLED`."""
        meanings = dict.fromkeys(self.ignored, UNLABELLED)
        meanings |= {value: label for label, values in enumerate(self.values) for value in values}
        known, labels = np.array(sorted(meanings.items())).T
        places = np.searchsorted(known, stored).clip(max=len(known) - 1)
        if len(unknown := stored[known[places] != stored]):
            raise InputError(
                f"has labels that mean no class: {first_few(np.unique(unknown).tolist())}",
                source=source,
                value=unknown[0].item(),
                hint=f"The classes are {self._described()}; {first_few(self.ignored)} mean no label.",
            )
        return labels.astype(np.int16)[places]

    def to_json(self) -> dict[str, Any]:
        """Without the classes, which every run stores."""
        return {"values": self.values, "ignored": self.ignored, "colours": self.colours}

    @classmethod
    def from_json(cls, classes: Sequence[str], stored: Mapping[str, Any]) -> Self:
        colours = tuple(map(tuple, stored["colours"])) if stored["colours"] else None
        return cls(tuple(classes), tuple(map(tuple, stored["values"])), tuple(stored["ignored"]), colours)

    def _described(self) -> str:
        return first_few(
            [f"{own[0]} {name}" for name, own in zip(self.classes, self.values, strict=True)], 20
        )


def numbered_classes(names: Sequence[str]) -> LabelTable:
    """Values count from 0. -1 means no label, as do "unlabelled" and, unless it is a class, 255."""
    classes = {number: name for number, name in enumerate(names) if name.lower() not in UNLABELLED_NAMES}
    listed = [number for number in range(len(names)) if number not in classes]
    ignored = (*listed, UNLABELLED, *([_USUAL_VOID] if len(names) <= _USUAL_VOID else []))
    return LabelTable(tuple(classes.values()), tuple((number,) for number in classes), ignored)


def published_classes(
    rows: Mapping[str, tuple[tuple[int, ...], Colour]], others: Iterable[int]
) -> LabelTable:
    """`rows` has each class's values and colour. Those of `others` that no class has are ignored."""
    values, colours = zip(*rows.values(), strict=True)
    ignored = tuple(value for value in others if not any(value in own for own in values))
    return LabelTable(tuple(rows), values, ignored, colours)
