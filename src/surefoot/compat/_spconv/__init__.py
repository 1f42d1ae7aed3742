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
HOMES |= {f"spconv.pytorch.{name}": "_spconv" for name in ("functional", "hash", "ops")}  # All lacking.
REMEDY = "install spconv's build for your CUDA, such as spconv-cu126"
# Callers try spconv 1's names first, such as `VoxelGeneratorV2`, so those must not import.
_LACKS = """
    SparseAvgPool SparseAvgPool1d SparseAvgPool2d SparseAvgPool3d SparseGlobalAvgPool SparseGlobalMaxPool
    SparseSyncBatchNorm AddTableMisaligned HashTable assign_name_for_sparse_modules is_sparse_conv
    IndiceData ImplicitGemmIndiceData scatter_nd expand_nd sparse_add sparse_add_hash_based
    get_conv_output_size get_deconv_output_size get_indice_pairs get_indice_pairs_implicit_gemm
    implicit_gemm indice_conv indice_inverse_conv indice_subm_conv indice_maxpool
    Point2VoxelCPU1d Point2VoxelCPU2d Point2VoxelCPU4d Point2VoxelGPU3d
    rbbox_iou rbbox_intersection rbbox_iou_loss non_max_suppression_cpu rotate_non_max_suppression_cpu
"""
PACKAGES = [Package("spconv", HOMES, REMEDY, lacks=_LACKS.split())]

__all__: list[str] = []
