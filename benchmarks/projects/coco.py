"""A few pictures of rectangles, laid out as COCO 2017."""

import json
from pathlib import Path

import cv2
import numpy as np

_UNUSED = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def generate_coco(folder: Path, names: dict[int, str] | None = None, images: int = 4) -> None:
    rng = np.random.default_rng(0)
    names = names or {number: str(number) for number in range(1, 91) if number not in _UNUSED}
    (folder / "annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        (folder / split).mkdir()
        content = {"info": {}, "images": [], "annotations": []}
        for image in range(1, images + 1):
            pixels = rng.integers(0, 80, (240, 320, 3), dtype=np.uint8)
            for category in (1, 2, 3):
                x, y, width, height = rng.integers(30, 120, 4).tolist()
                pixels[y : y + height, x : x + width, category - 1] = 255
                outline = [x, y, x + width, y, x + width, y + height, x, y + height]
                shape = {"bbox": [x, y, width, height], "segmentation": [outline], "area": width * height}
                numbers = {"id": 3 * image + category, "image_id": image, "category_id": category}
                content["annotations"].append(numbers | shape | {"iscrowd": 0})
            cv2.imwrite(str(folder / split / f"{image}.jpg"), pixels)
            content["images"].append({"id": image, "file_name": f"{image}.jpg", "height": 240, "width": 320})
        content["categories"] = [{"id": number, "name": name} for number, name in names.items()]
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(content))
