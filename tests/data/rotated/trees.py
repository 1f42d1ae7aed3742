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


def labelme(*shapes, **changes):
    """The text of a LabelMe file. A shape is its type and points, and perhaps more fields."""
    shapes = [
        {"label": "ship", "shape_type": kind, "points": points, **dict(*more)}
        for kind, points, *more in shapes
    ]
    content = {
        "shapes": shapes,
        "imagePath": "a.png",
        "imageData": None,
        "imageHeight": 50,
        "imageWidth": 100,
    }
    return json.dumps(content | changes)


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def voc(*boxes):
    objects = "".join(tags(object=tags(name="ship") + box) for box in boxes)
    return tags(annotation=tags(filename="old", size=tags(width=100, height=50)) + objects)


# Each of these is a box of 50 x 10 around (50, 25), with its right end lower: its sine is 0.6.
BAR = [[33, 6], [73, 36], [67, 44], [27, 14]]
FLAT_BAR = [value for corner in BAR for value in corner]
RADIANS, DEGREES = 0.6435011088, 36.86989765
_DIOR = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]
VOC_BOXES = {
    "roLabelImg": tags(type="robndbox", robndbox=tags(cx=50, cy=25, w=50, h=10, angle=RADIANS)),
    "CVAT": tags(
        bndbox=tags(xmin=25, ymin=20, xmax=75, ymax=30),
        attributes=tags(attribute=tags(name="rotation", value=DEGREES)),
    ),
    "SSDD": tags(rotated_bndbox=tags(**{f"{'xy'[n % 2]}{n // 2 + 1}": v for n, v in enumerate(FLAT_BAR)})),
    "DIOR": tags(robndbox=tags(**dict(zip(_DIOR, FLAT_BAR, strict=True))), angle=7),
}
LABELME_SHAPES = [("rotation", BAR), ("polygon", [[1, 1], [9, 1], [5, 4]]), ("circle", [[9, 9], [9, 5]])]
COCO_SHAPES = [
    {"bbox": [50, 25, 50, 10, DEGREES], "segmentation": [FLAT_BAR]},
    {"bbox": [5, 20, 50, 10], "attributes": {"rotation": 30}},
    {"segmentation": {"size": SIZE, "counts": [60, 5, 45, 5, 4885]}},
]


def open_and_check(root, format=None):
    dataset = checked(read_dataset(root, "rotated", format))
    return dataset, dataset.report


def names(dataset):
    return {split: [sample.name for sample in samples] for split, samples in dataset.splits.items()}


def problems(root, severity, format=None):
    findings = open_and_check(root, format)[1].findings
    found = [f"{one.file.name}: {one.problem}" for one in findings if one.severity == severity]
    return [text for text in found if "there are no splits" not in text]
