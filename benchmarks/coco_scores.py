"""`surefoot score coco` beside pycocotools, on generated files. Times are whole commands' CPU time."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.camvid import timed
from benchmarks.measure import Table
from tests.metrics.coco_files import KEYS, generate

# Classes, objects an image and detections an image. The first is like COCO's val2017 with a model's results.
CASES = ((80, 7, 100), (3, 7, 15))
LEAST_SPEED_UP, MOST_DIFFERENCE = 5, 0.01
PEER = """
import json, sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
labels = COCO(sys.argv[1])
job = COCOeval(labels, labels.loadRes(sys.argv[2]), "bbox")
job.evaluate(), job.accumulate(), job.summarize()
print(json.dumps(job.stats.tolist()))
"""


def cpu_timed(*arguments: object, **environment: str) -> tuple[str, float]:
    """Both commands use one core, so this is their time on an idle machine."""
    before = sum(os.times()[2:4])
    return timed(*arguments, **environment)[0], sum(os.times()[2:4]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    images = parser.parse_args().images
    columns = ("Classes", "Objects", "Detections", "pycocotools, s", "Surefoot, s", "Speed-up", "Difference")
    table = Table(*columns, hardware="CPU")
    for classes, objects, detections in CASES:
        truth, found = generate(np.random.default_rng(0), images, classes, objects, detections)
        with tempfile.TemporaryDirectory() as folder:
            labels, results, peer = (Path(folder, name) for name in ("labels.json", "found.json", "peer.py"))
            for path, text in (labels, json.dumps(truth)), (results, json.dumps(found)), (peer, PEER):
                path.write_text(text)
            theirs, slow = cpu_timed("peer", labels, results, PYTHONPATH=folder)
            ours, fast = cpu_timed(
                "surefoot", "score", "coco", "--labels", labels, "--results", results, "--json"
            )
        expected = 100 * np.array(json.loads(theirs.splitlines()[-1]))
        difference = np.abs([json.loads(ours)[key] for key in KEYS] - expected).max()
        counts = (f"{count:,}" for count in (classes, len(truth["annotations"]), len(found)))
        figures = f"{slow:.1f}", f"{fast:.1f}", f"{slow / fast:.1f}x", f"{difference:.0e}"
        table.add(*counts, *figures, met=slow >= LEAST_SPEED_UP * fast and difference <= MOST_DIFFERENCE)
    table.finish()


if __name__ == "__main__":
    main()
