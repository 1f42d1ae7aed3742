"""Opening a dataset of labelled clouds in any of its formats."""

from itertools import chain
from pathlib import Path
from typing import Any

from surefoot.data._io.cache import Progress
from surefoot.data._locate import locate
from surefoot.data._report import Finding, raise_for_errors
from surefoot.data.points.check import PointReport, check_dataset
from surefoot.data.points.dataset import PointDataset
from surefoot.data.points.layouts import kitti360, plain, semantickitti
from surefoot.data.points.photos import PhotoChoice
from surefoot.data.points.scan import choose_photos, scan_clouds
from surefoot.data.points.scenes import Listing
from surefoot.errors import InputError

# Each is a `Layout` that also has `read`, `with_photos` and `result_file`, as `plain` has.
LAYOUTS: dict[str, Any] = {"kitti360": kitti360, "semantickitti": semantickitti, "labelled-clouds": plain}
_USUAL_PHOTOS = PhotoChoice()


def open_and_check(
    path: Path | str,
    format: str | None = None,
    progress: Progress | None = None,
    choice: PhotoChoice | None = _USUAL_PHOTOS,
) -> tuple[PointDataset, PointReport]:
    """Read the dataset at, just above or just below `path`. With no `choice`, its cameras are left alone."""
    root, format, notes = locate(path, LAYOUTS, format)
    listing: Listing = LAYOUTS[format].read(root)
    findings: list[Finding] = [*notes, *listing.findings]
    listed = list(dict.fromkeys(chain.from_iterable(listing.splits.values())))
    if not listed:
        raise_for_errors(findings, root)
        causes = "".join(f"; {finding.file.name}: {finding.problem}" for finding in findings[:3])
        raise InputError(f"holds no labelled cloud{causes}", source=root)
    posed = LAYOUTS[format].with_photos(root, listed, choice.cameras, findings) if choice else listed

    scan = scan_clouds(root, posed, progress)
    findings += scan.failures
    final, cached = {scene: scene for scene in scan.facts}, True
    if choice:
        bounds = {scene: facts.bounds for scene, facts in scan.facts.items()}
        final, cached = choose_photos(root, bounds, choice, findings, progress)
    sound = {one: final[other] for one, other in zip(listed, posed, strict=True) if other in final}
    splits = {
        split: tuple(sound[scene] for scene in listing.splits[split] if scene in sound)
        for split in ("train", "val", "test")
        if listing.splits.get(split)
    }
    dataset = PointDataset(format, root, listing.table, splits)
    facts = {final[scene]: own for scene, own in scan.facts.items()}
    report = check_dataset(
        dataset,
        facts,
        findings,
        unlabelled=len(listing.unlabelled),
        with_images=choice is not None,
        cached=cached and scan.cached,
    )
    return dataset, report
