"""mmdetection 2.x on mmcv 1.x: `train.py` trains Mask R-CNN and validates, and `test.py` scores it.

CLONE is a folder that holds the package `mmdet`, as pip installs it, and mmcv's unbuilt `mmcv`.
"""

from functools import partial

from benchmarks.projects import Project, last_number, main
from benchmarks.projects.coco import generate_coco

CONFIG = """
_base_ = [{base!r}]
model = dict(backbone=dict(init_cfg=None), test_cfg=dict(rcnn=dict(score_thr=0.0, max_per_img=10)))
model['test_cfg']['rpn'], model['train_cfg'] = dict(max_per_img=50), dict(rcnn=dict(sampler=dict(num=32)))
runner, log_config = dict(max_epochs=1), dict(interval=1)
"""


def train_and_test(distributed: bool, project: Project) -> str:
    generate_coco(project.work / "data/coco", _class_names(project), images=2)
    shipped, config, run = project.clone / "mmdet/.mim", project.work / "short.py", project.work / "run"
    config.write_text(CONFIG.format(base=str(shipped / "configs/mask_rcnn/mask_rcnn_r50_fpn_1x_coco.py")))
    sizes = [f"data.{split}.pipeline.{step}.img_scale=(320,240)" for split, step in _RESIZING]
    options = ["--cfg-options", "data.workers_per_gpu=0", *sizes]
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 1] * distributed
    launcher = ["--launcher", "pytorch"] * distributed
    script = partial(project.run, *launch, folder=str(project.work))
    trained = script(shipped / "tools/train.py", config, "--work-dir", run, *launcher, *options)
    tested = script(
        shipped / "tools/test.py", config, run / "latest.pth", "--eval", "segm", *launcher, *options
    )
    return f"loss {last_number(' loss:', trained)}, mask AP {last_number('segm_mAP.[,:]', tested)}"


_RESIZING = (("train", 2), ("val", 1), ("test", 1))


def _class_names(project: Project) -> dict[int, str]:
    source = (project.clone / "mmdet/datasets/coco.py").read_text()
    return dict(enumerate(source.partition("CLASSES = (")[2].partition(")")[0].split("'")[1::2], 1))


if __name__ == "__main__":
    main({"mask_rcnn": partial(train_and_test, False), "distributed": partial(train_and_test, True)})
