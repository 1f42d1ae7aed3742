"""Pointcept/Pointcept: `tools/train.py` trains on rooms laid out as ScanNet, validates and tests."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.projects import Project, last_number, main


def generate_rooms(folder: Path, points: int = 20_000) -> None:
    """A floor and two walls, each a class."""
    rng = np.random.default_rng(0)
    for room in ("train/0", "train/1", "train/2", "train/3", "val/4"):
        side = rng.integers(0, 3, points)
        normal = np.eye(3)[side]
        coord = rng.uniform(0, (points / 5000) ** 0.5, (points, 3)) * (1 - normal)
        color = 100 * normal + rng.uniform(0, 150, (points, 3))
        (folder / room).mkdir(parents=True)
        for name, values in {"coord": coord, "normal": normal, "color": color, "segment20": side}.items():
            np.save(folder / room / name, values)


def train_and_test(config: str, project: Project) -> str:
    generate_rooms(project.work / "rooms")
    options = [f"data.{split}.data_root={project.work / 'rooms'}" for split in ("train", "val", "test")]
    options += ["epoch=2", "eval_epoch=1", "batch_size=2", "num_worker=1", "enable_wandb=False"]
    # One view of the test's 13. The command line cannot give a list of lists.
    views = "data = dict(test=dict(test_cfg=dict(aug_transform=[[]])))"
    (project.work / "short.py").write_text(
        f"_base_ = [{str(project.clone / 'configs/scannet' / config)!r}]\n{views}"
    )
    words = ("--config-file", project.work / "short.py", "--options", f"save_path={project.work / 'run'}")
    log = project.run("tools/train.py", *words, *options)
    if "End Evaluation" not in log.partition("Precise Evaluation")[2]:
        raise RuntimeError(f"the test did not end:\n{log[-6000:]}")
    return f"loss {last_number('Train result: loss:', log)}, mIoU {last_number('mIoU/mAcc/allAcc', log)}"


if __name__ == "__main__":
    configs = {"spunet": "semseg-spunet-v1m1-0-base.py", "ptv3": "semseg-pt-v3m1-0-base.py"}
    main({name: partial(train_and_test, config) for name, config in configs.items()})
