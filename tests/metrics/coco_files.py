"""Generated COCO labels and results, for the tests and the benchmark."""

import numpy as np

# In the order of pycocotools' `stats`.
KEYS = ["map", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"]
KEYS += ["ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"]


def generate(rng, images, classes, objects, detections, step=0.01):
    """With crowds, gaps in the ids and tied scores. A coarse `step` puts IoUs and areas on thresholds."""

    def boxes(count):
        sides = np.exp(rng.uniform(2, 5.5, (count, 1)) + rng.normal(0, 0.3, (count, 2)))
        return np.hstack([rng.uniform(0, 300, (count, 2)), sides])

    def rows(image, labels, boxes, **columns):
        boxes = (np.maximum((boxes / step).round(), 0) * step).round(2)
        table = {"category_id": 2 * labels + 1, "bbox": boxes, **columns}
        values = zip(*(column.tolist() for column in table.values()), strict=True)
        return [{"image_id": image, **dict(zip(table, row, strict=True))} for row in values]

    ids, truth, found = rng.choice(100 * images, images, replace=False).tolist(), [], []
    for image in ids:
        count, present = rng.poisson(objects), rng.integers(classes, size=3)
        own, labels = boxes(count), rng.choice(present, count)
        own[1::4] = own[::4][: len(own[1::4])] + rng.normal(0, 3, own[1::4].shape)  # rivals for a detection
        truth += rows(image, labels, own, iscrowd=(rng.random(count) < 0.05).astype(int))
        near = rng.integers(count, size=detections // 2) if count else np.empty(0, int)
        errors = rng.uniform(0, 0.25, (len(near), 1))
        guesses = own[near] + errors * rng.normal(size=(len(near), 4)) * own[near][:, [2, 3, 2, 3]]
        found += rows(
            image, labels[near], guesses, score=(rng.uniform(0.5, 1, len(near)) - errors[:, 0]).round(2)
        )
        rest = detections - len(near)
        found += rows(
            image, rng.integers(classes, size=rest), boxes(rest), score=rng.beta(1, 4, rest).round(3)
        )
    for number, one in enumerate(truth, 1):
        one |= {"id": number, "area": one["bbox"][2] * one["bbox"][3] * (0.6 if number % 2 else 1)}
    labels = {
        "info": {},
        "images": [{"id": image, "file_name": f"photo{image}.jpg"} for image in ids],
        "annotations": truth,
        "categories": [{"id": 2 * label + 1, "name": f"c{label}"} for label in reversed(range(classes + 1))],
    }
    return labels, found
