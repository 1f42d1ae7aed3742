"""What else stops the OpenMMLab toolboxes on a current Python and torch."""

from surefoot.compat._openmmlab.versions import ALLOWANCES
from surefoot.compat._stand_ins import Package, never

_MENDS = {
    "mmengine.utils.package_utils": "_openmmlab.packages.find_without_setuptools",
    "mmengine": "_openmmlab.checkpoints.allow_in_checkpoints",
    "mmcv.parallel._functions": "_openmmlab.mmcv1.accept_device_numbers",
    "mmcv.parallel.distributed": "_openmmlab.mmcv1.restore_distributed_names",
    "mmcv.runner": "_openmmlab.mmcv1.restore_numpy_aliases",
    "mmrotate.models.task_modules.assigners.convex_assigner": "_openmmlab.reppoints.assign_on_device",
    "mmcv.utils.config": "_openmmlab.mmcv1.format_without_verifying",
}
PACKAGES = [
    Package("mmengine", mends=_MENDS, allowances=ALLOWANCES),
    Package(
        "mmdet3d", {"mmdet3d.evaluation.functional.kitti_utils.rotate_iou": "_openmmlab.kitti"}, keeps=never
    ),
]
