"""torchsparse 1.1 and 1.4 as one package. Coordinates are `(x, y, z, batch)`, in the finest voxels."""

from surefoot.compat._stand_ins import Package
from surefoot.compat._torchsparse.release import is_left_in_place

_MODULES = {
    "tensors": ("", ".tensor", ".operators", ".version", ".sparse_tensor", ".point_tensor"),
    "layers": (".nn", ".nn.modules", *(f".nn.modules.{name}" for name in ("activation", "conv", "norm"))),
    "functional": (
        ".nn.functional",
        *(f".nn.functional.{name}" for name in ("conv", "count", "devoxelize", "hash", "query", "voxelize")),
    ),
    "offsets": (".nn.utils", ".nn.utils.apply", ".nn.utils.kernel", ".utils.kernel_region"),
    "batches": (".utils.collate", ".utils.quantize"),
    "old_batches": (".utils", ".utils.helpers"),
}
HOMES = {f"torchsparse{name}": f"_torchsparse.{home}" for home, names in _MODULES.items() for name in names}
_LACKS = (
    "SparseCrop",
    "spcrop",
    "ToBEVConvolution",
    "ToBEVHeightCompression",
    "ToBEVReduction",
    "ToDenseBEVConvolution",
)
PACKAGES = [Package("torchsparse", HOMES, lacks=_LACKS, keeps=is_left_in_place)]
