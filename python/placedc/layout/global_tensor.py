"""A tensor with a layout, outside a plan: what `run.sharded` returns, and what any call accepts."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from placedc import dtypes
from placedc import layout as layouts
from placedc.arrays import as_array, without_loss
from placedc.dtypes import DType
from placedc.errors import InputError, LayoutError
from placedc.layout import Layout, Placement, Sbp, Shape, Split, sbp_text
from placedc.layout.shards import join_shards, take_shard


class GlobalTensor:
    """Has a `shape`, a `dtype` and a `layout`. Under MPI, a process has only its own rank's shard."""

    def __init__(self, shards: dict[int, np.ndarray], layout: Layout, shape: Shape, dtype: DType) -> None:
        self._shards, self.layout, self.shape, self.dtype = shards, layout, shape, dtype

    @property
    def local_ranks(self) -> list[int]:
        """The ranks whose shards this process has."""
        return list(self._shards)

    @property
    def placement(self) -> Placement:
        """Where it lives."""
        return self.layout.placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """One for each mesh axis."""
        return self.layout.sbp

    def numpy(self) -> np.ndarray:
        """A new array with the whole value."""
        if (shards := self._all_shards()) is None:
            raise InputError(
                f"this process has only the shards of ranks {self.local_ranks} of a tensor in {self.layout}: "
                "under MPI, `run.gather(tensor)` in every process gives the whole"
            )
        return join_shards(shards, self.layout, self.shape)

    def _all_shards(self) -> dict[int, np.ndarray] | None:
        """A replica stands in for a shard that is elsewhere."""
        contents = {rank: self.layout.contents(self.shape, rank) for rank in self.placement.ranks}
        here = {contents[rank]: shard for rank, shard in reversed(self._shards.items())}
        return {rank: here[key] for rank, key in contents.items()} if set(here) == set(contents.values()) else None

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def to_local(self, rank: int) -> np.ndarray:
        """The rank's shard itself, not a copy."""
        if rank not in self.placement.ranks:
            raise InputError(f"rank {rank} is not in the tensor's placement, {self.placement}")
        if rank not in self._shards:
            raise InputError(f"this process has the shards of ranks {self.local_ranks}, and not that of rank {rank}")
        return self._shards[rank]

    def to_global(self, placement: Placement | str | None = None, sbp: object = None) -> "GlobalTensor":
        """A copy in another layout. What is left out stays as it is."""
        return global_tensor(self.numpy(), placement or self.placement, self.sbp if sbp is None else sbp)

    def copy_(self, other: object) -> "GlobalTensor":
        """Takes the values of a GlobalTensor in any layout, an array or a torch tensor, and keeps its own layout."""
        whole = as_array(other)
        if whole.shape != self.shape:
            raise InputError(f"cannot copy a tensor of shape {list(whole.shape)} into one of shape {list(self.shape)}")
        whole = without_loss(whole, self.dtype, "the copied tensor", InputError)
        for rank, shard in self._shards.items():
            shard[...] = take_shard(whole, self.layout, rank)
        return self

    def __repr__(self) -> str:
        prefix = "GlobalTensor("
        if self._all_shards() is None:
            values = f"local={self._shards}"
        else:
            values = np.array2string(self.numpy(), separator=", ", prefix=prefix)
        layout = f"placement='{self.placement}', sbp='{sbp_text(self.sbp)}'"
        return f"{prefix}{values}, shape={self.shape}, dtype={self.dtype}, {layout})"


def global_tensor(array: object, placement: Placement | str, sbp: object) -> GlobalTensor:
    """Shares a whole array out. Each rank gets a copy of its part."""
    whole = _native(as_array(array))
    layout = Layout.of(placement, sbp, whole.shape)
    shards = {rank: np.array(take_shard(whole, layout, rank), order="C") for rank in layout.placement.ranks}
    return GlobalTensor(shards, layout, whole.shape, whole.dtype)


def _as_dtype(given: npt.DTypeLike) -> DType:
    name = str(given).removeprefix("torch.")
    try:
        # NumPy does not know the name bfloat16 until ml_dtypes is imported.
        return dtypes.named(name) if name in dtypes.NAMES else np.dtype(given)
    except TypeError:
        raise InputError(f"`dtype` must be a NumPy or torch dtype, or its name, not {given!r}") from None


def from_local(
    shards: Mapping[int, object],
    placement: Placement | str,
    sbp: object,
    shape: Sequence[int] | None = None,
    dtype: npt.DTypeLike | None = None,
) -> GlobalTensor:
    """The tensor that has copies of these shards. They must be what the layout gives each rank.

    Under MPI a process gives its own shard. It must then give `shape` if the split is uneven, and `dtype` too if it has
    no shard.
    """
    where = layouts.placement(placement)
    if not isinstance(shards, Mapping) or not set(shards) <= set(where.ranks):
        given = f"ranks {list(shards)}" if isinstance(shards, Mapping) else f"a {type(shards).__name__}"
        raise InputError(f"from_local needs a dict with the shards of ranks of {where}, not {given}")
    if not shards and (shape is None or dtype is None):
        raise InputError("from_local needs `shape` and `dtype` in a process that has no shard")
    arrays = {rank: np.array(_native(as_array(shards[rank])), order="C") for rank in where.ranks if rank in shards}
    element = next(iter(arrays.values())).dtype if dtype is None else _as_dtype(dtype)
    if any(array.dtype != element for array in arrays.values()) and dtype is not None:
        raise InputError(f"`dtype` is {element}, but the shards are not")
    if len({(array.ndim, array.dtype) for array in arrays.values()}) > 1:
        found = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays.values())
        raise InputError(f"the shards must have one dtype and one number of dimensions, not {found}")
    try:
        whole = tuple(shape) if shape is not None else _whole_shape(arrays, where, sbp)
        layout = Layout.of(where, sbp, whole)
    except LayoutError as error:
        raise InputError(str(error)) from None
    first_with: dict[object, int] = {}
    for rank, array in arrays.items():
        if array.shape != (expected := layout.local_shape(whole, rank)):
            raise InputError(
                f"rank {rank} has a shard of shape {list(array.shape)}, but {layout} gives it {list(expected)} of "
                f"{list(whole)}: where a split is uneven, the first ranks hold one more"
            )
        twin = first_with.setdefault(layout.contents(whole, rank), rank)
        if twin != rank and array.tobytes() != arrays[twin].tobytes():
            raise InputError(f"ranks {twin} and {rank} must hold the same values under {layout}, but differ")
    return GlobalTensor(arrays, layout, whole, element)


def _whole_shape(arrays: Mapping[int, np.ndarray], placement: Placement, sbp: object) -> Shape:
    """Along each dimension, the sum over the ranks that differ only on the axes that split it.

    If some shards are elsewhere, they are taken to be as large as the first that is here.
    """
    first = next(iter(arrays.values())).shape
    axes = Layout.of(placement, sbp, [0] * len(first)).sbp
    shape = []
    for dim in range(len(first)):
        others = [axis for axis, each in enumerate(axes) if not (isinstance(each, Split) and each.dim == dim)]
        line = [rank for rank, at in placement.coordinates.items() if not any(at[axis] for axis in others)]
        shape.append(sum((arrays[rank].shape if rank in arrays else first)[dim] for rank in line))
    return tuple(shape)


def _native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
