"""Features on the occupied cells of a 3D grid."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from surefoot._runtime.arguments import FLOATS, check_devices, check_tensor
from surefoot.ops._coords import Triple, check_coords
from surefoot.ops._sparse_conv.maps import UNIT, Index, Sites

_NAME = "SparseTensor"

# From the finest resolution to the tensor's own, each with the stride that led to it.
Levels = tuple[tuple[Sites, Triple], ...]


@dataclass(frozen=True, eq=False, init=False)
class SparseTensor:
    """A row of features for each voxel. Tensors made from this one share its kernel maps.

    Args:
        features: `(N, C)`.
        coords: `(N, 4)` int32 as `(batch, x, y, z)`, of any sign. Do not change them in place afterwards.

    Raises:
        InputError: Two rows of `coords` are equal.

    Example:
        >>> coords = torch.tensor([[0, 0, 0, 0], [0, -3, 1, 2]], dtype=torch.int32)
        >>> voxels = SparseTensor(torch.tensor([[-1.0], [2.0]]), coords)
        >>> voxels.with_features(voxels.features.relu()).features.tolist(), voxels.stride
        ([[0.0], [2.0]], (1, 1, 1))
    """

    features: Tensor
    coords: Tensor
    _levels: Levels = field(repr=False)

    def __init__(self, features: Tensor, coords: Tensor) -> None:
        check_coords(_NAME, "coords", coords)
        _check_features(features, coords)
        _fill(self, features, ((Sites(Index(coords, _NAME)), UNIT),))

    @property
    def stride(self) -> Triple:
        """How many of the finest voxels one step of `coords` spans, along x, y and z."""
        x, y, z = UNIT
        for _, stride in self._levels:
            x, y, z = x * stride[0], y * stride[1], z * stride[2]
        return x, y, z

    @property
    def _real(self) -> Tensor | None:
        """In the padded form, how many rows count."""
        return self._levels[-1][0].index.real

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features, of any width, on the same voxels."""
        _check_features(features, self.coords)
        return on_levels(features, self._levels)


def padded_voxels(
    features: Tensor, coords: Tensor, real: Tensor, coarser: Iterable[tuple[Triple, Tensor, Tensor]] = ()
) -> SparseTensor:
    """The padded form of distinct voxels, which a CUDA graph can hold. Only our own models heed it.

    Args:
        coarser: The stride, `coords` and `real` of each further level that is known. The others are found
            on the device, and get as many rows as the one before.
    """
    sites = finest = Sites(Index(coords, real=real))
    for stride, cells, count in coarser:
        sites = sites.coarser(stride, Index(cells, real=count))
    return on_levels(features, ((finest, UNIT),))


def on_levels(features: Tensor, levels: Levels) -> SparseTensor:
    tensor = object.__new__(SparseTensor)
    _fill(tensor, features, levels)
    return tensor


def _fill(tensor: SparseTensor, features: Tensor, levels: Levels) -> None:
    object.__setattr__(tensor, "features", features)
    object.__setattr__(tensor, "coords", levels[-1][0].index.coords)
    object.__setattr__(tensor, "_levels", levels)


def _check_features(features: Tensor, coords: Tensor) -> None:
    check_tensor(_NAME, "features", features, (coords.shape[0], "C"), FLOATS)
    check_devices(_NAME, features=features, coords=coords)
