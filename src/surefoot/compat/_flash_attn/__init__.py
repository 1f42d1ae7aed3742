"""flash_attn 2, on the copy of its kernels that torch carries."""

from surefoot.compat._stand_ins import Package

_HOMES = dict.fromkeys(("flash_attn", "flash_attn.flash_attn_interface"), "_flash_attn.functions")
_PROBES = ("transformers.utils.import_utils", "diffusers.utils.import_utils", "xformers.ops.fmha.flash")
PACKAGES = [Package("flash_attn", _HOMES, "install flash-attn", hidden_from=_PROBES)]
