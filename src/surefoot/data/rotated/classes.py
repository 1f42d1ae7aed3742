"""The classes of DOTA."""

from collections.abc import Iterable

from surefoot.data._classes import distinct_classes

# Version 1.0 has the first 15, and 1.5 the first 16.
DOTA_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle", "ship"),
    *("tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout", "harbor"),
    *("swimming-pool", "helicopter", "container-crane", "airport", "helipad"),
)


def classes_among(names: Iterable[str]) -> tuple[str, ...]:
    return distinct_classes(names, DOTA_CLASSES)
