"""Datasets with a class for every pixel: finding everything wrong with one before training starts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from statistics import median_low

from surefoot.data._dataset import Dataset
from surefoot.data._io.cache import Progress
from surefoot.data._io.masks import unpack_colour
from surefoot.data._report import DatasetReport, Finding, first_few, shares, shorten
from surefoot.data._samples import OwnSplit, UserSplit, user_splits
from surefoot.data._segmentation.dataset import NEEDS, MaskFiles, SegmentationDataset, size_error
from surefoot.data._segmentation.labels import UNLABELLED, LabelMap, describe_values, plain_label_map
from surefoot.data._segmentation.scan import SampleFacts, Scan, Survey, Where
from surefoot.errors import InputError


@dataclass(frozen=True, kw_only=True)
class SegmentationReport(DatasetReport):
    """
    Attributes:
        images: The number of labelled images in each split.
        class_pixels: For each split, the number of pixels of each class.
        ignored_pixels: For each split, the number of unlabelled pixels.
        median_size: The (height, width) of a typical training image; (0, 0) if none can be read.
    """

    images: dict[str, int]
    class_pixels: dict[str, tuple[int, ...]]
    ignored_pixels: dict[str, int]
    median_size: tuple[int, int]

    def summary(self) -> str:
        height, width = self.median_size
        counts = ", ".join(f"{count:,} {split}" for split, count in self.images.items())
        return f"{counts} images, typically {width}x{height}"

    def class_columns(self) -> dict[str, list[str]]:
        return {
            f"{split} pixels": shares((*pixels, self.ignored_pixels[split]))
            for split, pixels in self.class_pixels.items()
        }


def check(
    dataset: Dataset, progress: Progress | None = None, *, only: str | None = None
) -> SegmentationDataset:
    """Read every mask and verify every image. With `only`, the result has just that split."""
    if isinstance(dataset, SegmentationDataset):
        return dataset
    labels = dataset.labels if isinstance(dataset, MaskFiles) else None
    sources: Mapping[str, UserSplit]
    if labels:
        sources = {split: OwnSplit(split, samples, NEEDS) for split, samples in dataset.splits.items()}
    else:
        sources, labels = user_splits(dataset, NEEDS), plain_label_map(dataset.classes)
        if len(dataset.classes) < 2:
            problem = "has fewer than the two classes that segmentation needs"
            raise InputError(problem, source=dataset._source, hint="The background is a class too.")
    wanted = {split: sources[split] for split in dataset._parts(only)} if only else sources
    # A format that has to infer its classes does so from every split.
    survey = Survey(wanted if isinstance(labels, LabelMap) else sources, dataset.root, progress)
    scan_all = cache(survey.scan)
    label_map, notes = (labels, []) if isinstance(labels, LabelMap) else labels(scan_all)

    checked = SegmentationDataset(wanted, label_map)
    checked._adopt(dataset)
    checked._findings = (*notes, *dataset._findings)
    scan = survey.scan(tuple(wanted)) if only else scan_all()
    checked.report = _report(checked, scan, {split: survey.splits[split] for split in wanted}, whole=not only)
    return checked


def _report(
    dataset: SegmentationDataset, scan: Scan, splits: dict[str, list[Where]], *, whole: bool
) -> SegmentationReport:
    pixels = {split: _count_pixels(dataset._label_map, scan, part) for split, part in splits.items()}
    findings = [
        *scan.failures,
        *_unknown_labels(dataset, scan),
        *_shifting_palettes(dataset, scan),
        *_misaligned_masks(scan),
        *dataset._findings,
        *(_absent_classes(dataset, pixels) if whole or "train" in pixels else ()),
        *_mixed_binary_masks(dataset, scan),
        *_blank_masks(dataset._label_map, scan),
    ]
    training = [scan.facts[sample] for sample in splits.get("train", ()) if sample in scan.facts]
    sizes = [facts.image_size for facts in training or scan.facts.values()] or [[0, 0]]
    return SegmentationReport(
        format=dataset.format,
        root=dataset.root,
        classes=dataset.classes,
        images={split: len(part) for split, part in dataset.splits.items()},
        class_pixels={split: tuple(counts[:UNLABELLED]) for split, counts in pixels.items()},
        ignored_pixels={split: counts[UNLABELLED] for split, counts in pixels.items()},
        median_size=(median_low(size[0] for size in sizes), median_low(size[1] for size in sizes)),
        findings=tuple(sorted(findings, key=lambda finding: finding.severity != "error")),
        cached=scan.cached,
    )


def _keys(label_map: LabelMap, facts: SampleFacts) -> list[int]:
    return facts.colours if label_map.by_colour else facts.values


def _count_pixels(label_map: LabelMap, scan: Scan, samples: list[Where]) -> list[int]:
    """The pixels of each class, then the unlabelled ones."""
    totals = [0] * (len(label_map.classes) + 1)
    for facts in filter(None, map(scan.facts.get, samples)):
        for key, count in zip(_keys(label_map, facts), facts.counts, strict=True):
            if key in label_map.meanings:
                totals[label_map.meanings[key]] += count
    return totals


def _unknown_labels(dataset: SegmentationDataset, scan: Scan) -> Iterator[Finding]:
    label_map = dataset._label_map
    allowed, hint = label_map.allowed, _likely_fix(dataset, scan)
    for sample, facts in scan.facts.items():
        if facts.is_colour and not label_map.by_colour:
            error = label_map.colour_error(sample.mask)
            yield Finding.of(sample.mask, error)
        elif unknown := [key for key in _keys(label_map, facts) if key not in label_map.meanings]:
            if label_map.by_colour:
                noun, shown = "colour", first_few([unpack_colour(key) for key in unknown], 3)
            else:
                noun, shown = "value", describe_values(unknown)
            subject = f"{noun} {shown} is" if len(unknown) == 1 else f"{noun}s {shown} are"
            yield Finding("error", sample.mask, f"{subject} not in the label map ({allowed})", hint)


def _likely_fix(dataset: SegmentationDataset, scan: Scan) -> str:
    label_map, count = dataset._label_map, len(dataset.classes)
    if not label_map.shifted_hint or label_map.by_colour or dataset.mask_values != tuple(range(count)):
        return label_map.hint
    seen = {value for facts in scan.facts.values() if not facts.is_colour for value in facts.values}
    seen = {value for value in seen if label_map.meanings.get(value) != UNLABELLED}
    if max(seen, default=0) != count:
        return label_map.hint
    problem = f"Mask values run {min(seen)}..{count} for {count} classes: 0 is probably unlabelled."
    return f"{problem} {label_map.shifted_hint.format(count=count)}"


def _shifting_palettes(dataset: SegmentationDataset, scan: Scan) -> Iterator[Finding]:
    """PNG optimisers and paint programs number each file's colours afresh, which scrambles the labels."""
    if dataset._label_map.by_colour:
        return
    hint = (
        "Palette masks are read by number, so they must share a palette. "
        "If their colours are the labels, give each class its colour, and no value, in classes.txt."
    )
    first: dict[int, tuple[int, Where]] = {}
    for sample, facts in scan.facts.items():
        if not facts.has_palette:
            continue
        for value, colour in zip(facts.values, facts.colours, strict=True):
            expected, other = first.setdefault(value, (colour, sample))
            if colour != expected:
                problem = (
                    f"palette entry {value} is {unpack_colour(colour)} here, "
                    f"but {unpack_colour(expected)} in {shorten(other.mask, dataset.root)}"
                )
                yield Finding("error", sample.mask, problem, hint)
                break


def _misaligned_masks(scan: Scan) -> Iterator[Finding]:
    for sample, facts in scan.facts.items():
        height, width = facts.image_size
        if facts.mask_size != facts.image_size:
            error = size_error(tuple(facts.mask_size), (height, width), sample.image, facts.orientation)
            yield Finding.of(sample.mask, error)
        elif facts.orientation in (2, 3, 4) or (facts.orientation >= 5 and height == width):
            problem = "has an EXIF rotation that keeps its size; its mask is taken to fit the upright picture"
            hint = "If the mask was drawn on the picture as stored, remove the EXIF tag."
            yield Finding("warning", sample.image, problem, hint)


def _absent_classes(dataset: SegmentationDataset, pixels: dict[str, list[int]]) -> Iterator[Finding]:
    if "train" not in pixels:
        yield Finding(
            "warning", dataset._source, "there is no training split, so it can only be evaluated on"
        )
        return
    counts = pixels["train"][:UNLABELLED]
    absent = [name for name, count in zip(dataset.classes, counts, strict=True) if not count]
    if not any(counts):
        yield Finding("error", dataset._source, "no training mask has a labelled pixel")
    elif absent:
        problem = f"{len(absent)} of {len(counts)} classes never occur in training: {first_few(absent)}"
        yield Finding("warning", dataset._source, problem, "They cannot be learnt. Is the class list right?")


def _mixed_binary_masks(dataset: SegmentationDataset, scan: Scan) -> Iterator[Finding]:
    if dataset.mask_values != (0, 1) or dataset._label_map.meanings.get(255) != UNLABELLED:
        return
    masks = [(sample.mask, facts.values) for sample, facts in scan.facts.items() if 255 in facts.values]
    if masks and not any(1 in values for _, values in masks):
        problem = "255 is read as unlabelled, but no mask with 255 also has 1: it may be the foreground"
        hint = dataset._label_map.foreground_hint.format(first=dataset.classes[0])
        yield Finding("warning", masks[0][0], problem, hint)


def _blank_masks(label_map: LabelMap, scan: Scan) -> Iterator[Finding]:
    for sample, facts in scan.facts.items():
        if all(label_map.meanings.get(key) == UNLABELLED for key in _keys(label_map, facts)):
            hint = "Such a mask does no harm, but teaches nothing."
            yield Finding("warning", sample.mask, "has only ignored pixels", hint)
