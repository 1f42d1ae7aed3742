"""`ingroup_inds_cuda`."""

from functools import partial

from surefoot.ops._groups import fill_ranks

__all__ = ["forward"]

forward = partial(fill_ranks, "ingroup_inds")
