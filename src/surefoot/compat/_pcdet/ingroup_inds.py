"""`ingroup_inds_cuda`. It ranks a group's rows in any order, and ours in theirs."""

from torch import Tensor

from surefoot._runtime.arguments import INTEGERS, check_tensor
from surefoot.ops._groups import ranks_in_groups

__all__ = ["forward"]


def forward(groups: Tensor, ranks: Tensor) -> None:
    check_tensor("ingroup_inds", "group_inds", groups, ("N",), INTEGERS)
    ranks.copy_(ranks_in_groups(groups))
