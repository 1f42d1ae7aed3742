"""facebookresearch/votenet: `train.py` and `eval.py`, on rooms laid out as its SUN RGB-D."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.projects import Project, last_number, main


def generate_rooms(folder: Path, count: int, points: int = 20_000, each: int = 3000) -> None:
    """A floor and three hollow boxes, whose size tells their class."""
    rng = np.random.default_rng(count)
    folder.mkdir()
    for room in range(count):
        cloud, votes, boxes = np.zeros((points, 6)), np.zeros((points, 10)), []
        cloud[:, :3] = rng.uniform([-3, 1, -1], [3, 6, -0.98], (points, 3))
        for place in range(3):
            label, rows = (3 * room + place) % 10, slice(place * each, (place + 1) * each)
            half = np.array([0.3 + 0.05 * label, 0.4, 0.7 - 0.04 * label])
            centre, inside = (
                np.array([2 * place - 2, rng.uniform(2, 5), half[2] - 1]),
                rng.uniform(-1, 1, (each, 3)),
            )
            cloud[rows, :3] = centre + half * inside / abs(inside).max(1, keepdims=True)
            votes[rows, 0], votes[rows, 1:] = 1, np.tile(centre - cloud[rows, :3], 3)
            boxes.append([*centre, *half, 0, label])
        np.savez(folder / f"{room:06d}_pc.npz", pc=cloud)
        np.savez(folder / f"{room:06d}_votes.npz", point_votes=votes)
        np.save(folder / f"{room:06d}_bbox.npy", boxes)


def train_and_evaluate(project: Project) -> str:
    """On a copy, since the data must lie inside the clone."""
    project = replace(project, clone=shutil.copytree(project.clone, project.work / "clone"))
    for split, count in (("train", 80), ("val", 4)):
        generate_rooms(project.clone / f"sunrgbd/sunrgbd_pc_bbox_votes_50k_v1_{split}", count)
    log = project.run("train.py", "--log_dir", "log", "--max_epoch", 1, "--batch_size", 4)
    scores = project.run(
        "eval.py", "--checkpoint_path", "log/checkpoint.tar", "--dump_dir", "dump", "--faster_eval"
    )
    return f"loss {last_number('(?<!eval )mean loss:', log)}, mAP {last_number('eval mAP:', scores)}"


if __name__ == "__main__":
    main({"votenet": train_and_evaluate})
