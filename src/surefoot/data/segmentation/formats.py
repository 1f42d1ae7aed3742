"""Opening a segmentation dataset in any of its formats."""

from dataclasses import replace
from pathlib import Path

from surefoot._files import user_path
from surefoot.data._io.cache import Progress
from surefoot.data._locate import Layout, UnknownLayoutError, locate
from surefoot.data.segmentation.check import CheckReport, check_dataset
from surefoot.data.segmentation.dataset import SegmentationDataset
from surefoot.data.segmentation.layouts import ade20k, camvid, cityscapes, folder

# In the order that they are tried: a plain folder would also claim ADE20K.
LAYOUTS: dict[str, Layout] = {"ade20k": ade20k, "cityscapes": cityscapes, "camvid": camvid, "folder": folder}
_FIXED_READERS = {"ade20k": ade20k.read, "cityscapes": cityscapes.read, "camvid": camvid.read}


def open_dataset(
    path: Path | str, format: str | None = None, *, use_cache: bool = True, progress: Progress | None = None
) -> SegmentationDataset:
    """Open the dataset at, just above or just below `path`.

    `use_cache` and `progress` apply to a plain folder whose classes have to be read from its masks.
    """
    try:
        root, format, notes = locate(path, LAYOUTS, format)
    except UnknownLayoutError:
        ade20k.refuse_full_release(user_path(path).resolve())
        raise
    if format == "folder":
        dataset = folder.read(root, use_cache=use_cache, progress=progress)
    else:
        dataset = _FIXED_READERS[format](root)
    return replace(dataset, findings=(*notes, *dataset.findings))


def open_and_check(
    path: Path, format: str | None, progress: Progress | None
) -> tuple[SegmentationDataset, CheckReport]:
    dataset = open_dataset(path, format, progress=progress)
    return dataset, check_dataset(dataset, progress=progress)
