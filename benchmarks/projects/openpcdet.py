"""open-mmlab/OpenPCDet on the KITTI frames in `$SUREFOOT_SAMPLES/kitti`.

`pointpillars` runs `tools/train.py` and `tools/test.py`. The other cases take steps and predict.
"""

import os
import shutil
from functools import partial
from pathlib import Path

import yaml
from PIL import Image

from benchmarks.projects import Project, last_number, main

_STEPS = Path(__file__).with_name("openpcdet_steps.py")


def lay_out(folder: Path) -> None:
    """As OpenPCDet's own download, with flat roads, and no frame to test on."""
    sample, training = Path(os.environ["SUREFOOT_SAMPLES"], "kitti").resolve(), folder / "training"
    shutil.copytree(sample / "ImageSets", folder / "ImageSets")
    (folder / "ImageSets/test.txt").write_text("")
    for name in ("image_2", "planes"):
        (training / name).mkdir(parents=True)
    for name, source in {"calib": "calib", "label_2": "label_2", "velodyne": "velodyne_reduced"}.items():
        (training / name).symlink_to(sample / "training" / source)
    for image in (sample / "training/image_2").iterdir():
        Image.open(image).save(training / f"image_2/{image.stem}.png", compress_level=0)
        (training / f"planes/{image.stem}.txt").write_text("# Plane\nWidth 4\nHeight 1\n0 -1 0 1.65\n")


def train_and_test(project: Project) -> str:
    lay_out(data := project.work / "kitti")
    project.run(_STEPS, data, folder="tools")
    common = ("--cfg_file", "cfgs/kitti_models/pointpillar.yaml", "--batch_size", 2, "--workers", 1)
    common += ("--extra_tag", project.work / "run")  # As an absolute path, it keeps results out of the clone.
    # So short a training is sure of nothing.
    settings = ("--set", "DATA_CONFIG.DATA_PATH", data, "MODEL.POST_PROCESSING.SCORE_THRESH", 0.001)
    trained = project.run("train.py", *common, "--epochs", 2, "--wo_gpu_stat", *settings, folder="tools")
    checkpoint = project.work / "run/ckpt/checkpoint_epoch_2.pth"
    tested = project.run("test.py", *common, "--ckpt", checkpoint, *settings, folder="tools")
    boxes, score = last_number(r"samples\):", tested), last_number("3d   AP:", tested)
    return f"loss {last_number('Loss:', trained)}, {boxes} boxes a frame, AP {score}"


def take_steps(names: list[str], project: Project) -> str:
    lay_out(data := project.work / "kitti")
    configs = [project.clone / f"tools/cfgs/kitti_models/{name}.yaml" for name in names]
    if "centerpoint" in names:
        configs[names.index("centerpoint")] = centerpoint_for_kitti(project)
    log = project.run(_STEPS, data, *configs, folder="tools")
    return "".join(f"\n  {line}" for line in log.splitlines() if line.partition(":")[0] in names)


def centerpoint_for_kitti(project: Project) -> Path:
    """The project has no such config, so Waymo's gets KITTI's data and classes."""
    text = (project.clone / "tools/cfgs/waymo_models/centerpoint.yaml").read_text()
    config = yaml.safe_load(text.replace("Vehicle", "Car").replace("waymo_dataset", "kitti_dataset"))
    (path := project.work / "centerpoint.yaml").write_text(yaml.safe_dump(config))
    return path


if __name__ == "__main__":
    voxels = ["second", "centerpoint", "pv_rcnn"]
    others = [
        "PartA2",
        "pointrcnn",
        "voxel_rcnn_car",
        "pv_rcnn_plusplus_reproduced_by_community",
    ]
    main(
        {
            "pointpillars": train_and_test,
            "voxels": partial(take_steps, voxels),
            "others": partial(take_steps, others),
        }
    )
