"""Small datasets of rotated boxes."""

import json

import numpy as np

from surefoot.data._registry import checked, read_dataset
from tests.data.trees import save, seed_of

SIZE = (50, 100)
SHIP = "10 10 40 10 40 20 10 20 ship 0"
SHIP_IN_YOLO = "0 0.1 0.2 0.4 0.2 0.4 0.4 0.1 0.4"
SHIP_CORNERS = [[10, 10], [40, 10], [40, 20], [10, 20]]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture(path, **options):
    pixels = np.zeros((*SIZE, 3), np.uint8)
    pixels[0, :8] = np.random.default_rng(seed_of(path)).integers(0, 256, (8, 3))
    return save(path, pixels, **options)


def labelled(root, text=SHIP, name="a", images="images", labels="labelTxt"):
    picture(root / images / f"{name}.png")
    write(root / labels / f"{name}.txt", text)
    return root


def coco(*boxes, file_name="a.png", **changes):
    """The text of a COCO file with one image. A box is its five numbers, or an annotation's fields."""
    fields = [box if isinstance(box, dict) else {"bbox": box} for box in boxes or [[25, 15, 30, 10, 0]]]
    content = {
        "images": [{"id": 5, "file_name": file_name, "height": SIZE[0], "width": SIZE[1]}],
        "annotations": [{"id": n, "image_id": 5, "category_id": 3, **one} for n, one in enumerate(fields, 1)],
        "categories": [{"id": 3, "name": "ship"}],
    }
    return json.dumps(content | changes, indent=1)


def open_and_check(root, format=None):
    dataset = checked(read_dataset(root, "rotated", format))
    return dataset, dataset.report


def names(dataset):
    return {split: [sample.name for sample in samples] for split, samples in dataset.splits.items()}


def problems(root, severity, format=None):
    findings = open_and_check(root, format)[1].findings
    found = [f"{one.file.name}: {one.problem}" for one in findings if one.severity == severity]
    return [text for text in found if "there are no splits" not in text]
