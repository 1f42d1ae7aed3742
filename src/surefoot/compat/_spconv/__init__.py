"""spconv 2.3.8, and the little of cumm that its callers use."""

from surefoot.compat._stand_ins import Package

_MODULES = {
    "release": ("spconv", "spconv.constants", "spconv.core", "cumm"),
    "package": ("spconv.pytorch",),
    "tensors": ("spconv.pytorch.core",),
    "containers": ("spconv.pytorch.modules", "spconv.pytorch.identity", "spconv.pytorch.tables"),
    "layers": ("spconv.pytorch.conv", "spconv.pytorch.pool"),
    "voxels": ("spconv.utils", "spconv.pytorch.utils", "cumm.tensorview"),
}
HOMES = {name: f"_spconv.{home}" for home, names in _MODULES.items() for name in names}
HOMES["spconv.pytorch.ops"] = "_spconv"  # CenterPoint imports it, and uses none of it.
PACKAGES = [Package("spconv", HOMES)]

__all__: list[str] = []
