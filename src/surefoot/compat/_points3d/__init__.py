"""What else stops DeepViewAgg, a fork of torch-points3d."""

from surefoot.compat._stand_ins import Package

_PROJECT = "torch_points3d"
_KEOPS_USERS = (
    "core.data_transform.features",
    "core.data_transform.multimodal.image",
    "core.multimodal.visibility",
    "models.segmentation.multimodal.no3d",
)
PACKAGES = [
    Package(_PROJECT, mends={_PROJECT: "_points3d.old_code.restore_old_names"}),
    Package(
        "pykeops",
        {"pykeops": "_points3d", "pykeops.torch": "_points3d.keops"},
        "install pykeops",
        only_for=tuple(f"{_PROJECT}.{user}" for user in _KEOPS_USERS),
    ),
    Package(
        "faiss",
        {"faiss": "_points3d"},
        "install faiss",
        only_for=(f"{_PROJECT}.core.spatial_ops.neighbour_finder",),
    ),
    # The project's meters come from torchnet, whose plots need a package that pip can no longer build.
    Package("visdom", {"visdom": "_points3d"}, "install visdom", only_for=("torchnet.logger.visdomlogger",)),
]

__all__: list[str] = []  # The project imports faiss and visdom, but its configs use neither.
