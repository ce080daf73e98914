"""A tensor with a layout, outside a plan: what `run.sharded` returns, and what any call accepts."""

from collections.abc import Mapping, Sequence

import numpy as np

from placedc import layout as layouts
from placedc.arrays import as_array
from placedc.dtypes import DType
from placedc.errors import InputError, LayoutError
from placedc.layout import Layout, Placement, Sbp, Shape, Split, sbp_text
from placedc.layout.shards import join_shards, take_shard


class GlobalTensor:
    def __init__(self, shards: dict[int, np.ndarray], layout: Layout, shape: Shape) -> None:
        self._shards, self.layout, self.shape = shards, layout, shape

    @property
    def dtype(self) -> DType:
        return next(iter(self._shards.values())).dtype

    @property
    def placement(self) -> Placement:
        return self.layout.placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        return self.layout.sbp

    def numpy(self) -> np.ndarray:
        """A new array with the whole value."""
        return join_shards(self._shards, self.layout, self.shape)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def to_local(self, rank: int) -> np.ndarray:
        """The rank's shard itself, not a copy."""
        if rank not in self._shards:
            raise InputError(f"rank {rank} is not in the tensor's placement, {self.placement}")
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
        values = np.array2string(self.numpy(), separator=", ", prefix=prefix)
        layout = f"placement='{self.placement}', sbp='{sbp_text(self.sbp)}'"
        return f"{prefix}{values}, shape={self.shape}, dtype={self.dtype}, {layout})"


def without_loss(array: np.ndarray, dtype: DType, name: str, error: type[Exception]) -> np.ndarray:
    """A copy of `array` as `dtype`, if that changes no value."""
    with np.errstate(invalid="ignore", over="ignore"):
        if array.dtype.kind in "biufV" and not array.dtype.names:
            converted = array.astype(dtype)
            if array.dtype == dtype or ((converted.astype(array.dtype) == array) | (converted != converted)).all():
                return converted
    raise error(f"{name} is {array.dtype}, and cannot become {dtype} without loss")


def global_tensor(array: object, placement: Placement | str, sbp: object) -> GlobalTensor:
    """Shares a whole array out. Each rank gets a copy of its part."""
    whole = _native(as_array(array))
    layout = Layout.of(placement, sbp, whole.shape)
    shards = {rank: np.array(take_shard(whole, layout, rank), order="C") for rank in layout.placement.ranks}
    return GlobalTensor(shards, layout, whole.shape)


def from_local(
    shards: Mapping[int, object], placement: Placement | str, sbp: object, shape: Sequence[int] | None = None
) -> GlobalTensor:
    """The tensor that has copies of these shards. They must be what the layout gives each rank."""
    where = layouts.placement(placement)
    if not isinstance(shards, Mapping) or set(shards) != set(where.ranks):
        given = f"ranks {sorted(shards)}" if isinstance(shards, Mapping) else f"a {type(shards).__name__}"
        raise InputError(f"from_local needs a dict with a shard for each rank of {where}, not {given}")
    arrays = {rank: np.array(_native(as_array(shards[rank])), order="C") for rank in where.ranks}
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
        twin = first_with.setdefault((layout.term(rank), layout.runs(whole, rank)), rank)
        if twin != rank and array.tobytes() != arrays[twin].tobytes():
            raise InputError(f"ranks {twin} and {rank} must hold the same values under {layout}, but differ")
    return GlobalTensor(arrays, layout, whole)


def _whole_shape(arrays: Mapping[int, np.ndarray], placement: Placement, sbp: object) -> Shape:
    """Along each dimension, the sum over the ranks that differ only on the axes that split it."""
    first = arrays[placement.ranks[0]].shape
    axes = Layout.of(placement, sbp, [0] * len(first)).sbp
    shape = []
    for dim in range(len(first)):
        others = [axis for axis, each in enumerate(axes) if not (isinstance(each, Split) and each.dim == dim)]
        line = [rank for rank, at in placement.coordinates.items() if not any(at[axis] for axis in others)]
        shape.append(sum(arrays[rank].shape[dim] for rank in line))
    return tuple(shape)


def _native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
