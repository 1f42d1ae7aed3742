"""OpenPCDet's extensions but PointNet++'s, and what else stops an unbuilt clone."""

from importlib.util import find_spec

from surefoot.compat._stand_ins import Package, never

_EXTENSIONS = {
    "pcdet.ops.iou3d_nms.iou3d_nms_cuda": "_pcdet.iou3d_nms",
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": "_pcdet.roiaware_pool3d",
    "pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda": "_pcdet.roipoint_pool3d",
    "pcdet.ops.bev_pool.bev_pool_ext": "_pcdet.bev_pool",
    "pcdet.ops.ingroup_inds.ingroup_inds_cuda": "_pcdet.ingroup_inds",
    "pcdet.version": "_pcdet.version",
}
_MENDS = {
    "pcdet": "_openmmlab.mmcv1.restore_numpy_aliases",
    "pcdet.models": "_openmmlab.checkpoints.allow_numpy",  # Its learning rates are NumPy's floats.
    "pcdet.models.roi_heads.roi_head_template": "_pcdet.old_code.accept_ignored_rois",
}
PACKAGES = [
    Package("pcdet", _EXTENSIONS, "build OpenPCDet", mends=_MENDS),
    Package("det3d", {"det3d.ops.iou3d_nms.iou3d_nms_cuda": "_pcdet.iou3d_nms"}, "build CenterPoint"),
    Package(
        "pcdet.datasets.kitti",
        {"pcdet.datasets.kitti.kitti_object_eval_python.rotate_iou": "_openmmlab.kitti"},
        "run without --drop-in and install(), on numba.cuda",
        keeps=never,
    ),
    # Every model imports the reader of Argoverse 2, which alone needs these.
    Package(
        "pcdet.datasets.argo2",
        {"pcdet.datasets.argo2.argo2_dataset": "_pcdet"},
        "pip install av2 kornia",
        keeps=lambda _original: all(map(find_spec, ("av2", "kornia"))),
    ),
    Package("SharedArray", {"SharedArray": "_pcdet.shared_array"}, "install SharedArray"),
]

__all__: list[str] = []  # What is left of that reader.
