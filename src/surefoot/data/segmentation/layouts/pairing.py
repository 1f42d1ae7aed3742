"""Matching images with their masks, split by split."""

from dataclasses import dataclass, field
from pathlib import Path

from surefoot.data._io.folders import comparable
from surefoot.data._io.images import list_images
from surefoot.data._report import Finding
from surefoot.data.segmentation.dataset import Sample
from surefoot.errors import InputError

_MASK_ENDINGS = ("_mask", "-mask", "_label", "_labels", "_seg", "_segmentation", "_gt", "_l")
NO_MASK = "has no mask"
_SAME_NAME = "Images and masks are matched by file name."


@dataclass
class Pairs:
    """The samples of each split, and what did not pair up."""

    splits: dict[str, tuple[Sample, ...]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def add(self, split: str, images: Path, masks: Path | None, endings: tuple[str, str] = ("", "")) -> None:
        """Pair the files under two folders. With `endings`, only names that end so are images and masks."""
        image_files = self._by_name(images, endings[0])
        mask_files = self._by_name(masks, endings[1]) if masks else {}
        if not mask_files:
            if image_files and split != "test":  # test labels are often withheld
                problem = (
                    f"none of its {len(image_files)} images has a mask, so the {split} split is left out"
                )
                self.findings.append(Finding("warning", images, problem))
            return
        samples = []
        for key, (name, image) in image_files.items():
            candidates = [key + ending for ending in (image.suffix.lower(), *_MASK_ENDINGS)]
            candidates = [key, *(candidate for candidate in candidates if candidate not in image_files)]
            if match := next((candidate for candidate in candidates if candidate in mask_files), None):
                samples.append(Sample(name, image, mask_files.pop(match)[1]))
            else:
                hint = f"Add its mask to {masks}, or move the image away. {_SAME_NAME}"
                self.findings.append(Finding("error", image, NO_MASK, hint))
        self.findings += [
            Finding("warning", mask, "has no image, so it is left out", _SAME_NAME)
            for _, mask in mask_files.values()
        ]
        if samples:
            self.splits[split] = tuple(samples)

    def require_samples(self, root: Path, layout: str) -> None:
        if not self.splits:
            examples = {finding.problem: finding.file.name for finding in reversed(self.findings)}
            details = "".join(f"; {name}: {problem}" for problem, name in list(examples.items())[-3:])
            hint = f"Expected {layout}. {_SAME_NAME}"
            raise InputError(f"holds no image with a mask{details}", source=root, hint=hint)

    def _by_name(self, folder: Path, ending: str) -> dict[str, tuple[str, Path]]:
        files: dict[str, tuple[str, Path]] = {}
        depth = len(folder.parts)
        for path in list_images(folder, recursive=True):
            name = "/".join(path.parts[depth:]).rpartition(".")[0]
            if not name.lower().endswith(ending):
                continue
            name = name[: len(name) - len(ending)]
            if (other := files.setdefault(comparable(name), (name, path))[1]) is not path:
                problem = f"has the same name as {other.name}, so it is unclear which to use"
                self.findings.append(Finding("error", path, problem, "Remove or rename one of them."))
        return files
