"""`pc.global_tensor` and `pc.from_local`."""

from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from placedc import dtypes
from placedc import layout as layouts
from placedc.arrays import as_array
from placedc.dtypes import DType
from placedc.errors import InputError, LayoutError
from placedc.layout import Layout, Placement, Shape, Split
from placedc.layout.global_tensor import GlobalTensor
from placedc.layout.shards import take_shard
from placedc.runtime.transports.mpi import Communicator


def global_tensor(array: object, placement: Placement | str, sbp: object, *, comm: object = None) -> GlobalTensor:
    """Shares a whole array out. Each rank gets a copy of its part.

    With an mpi4py communicator as `comm`, a process keeps only its own rank's part, and reads no more of the array.
    """
    whole = as_array(array)
    layout, dtype = Layout.of(placement, sbp, whole.shape), _native(whole.dtype)
    job = None if comm is None else Communicator(comm)
    ranks = (rank for rank in layout.placement.ranks if job is None or rank == job.rank)
    shards = {rank: np.array(take_shard(whole, layout, rank), dtype, order="C") for rank in ranks}
    return GlobalTensor(shards, layout, whole.shape, dtype, job)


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
    *,
    comm: object = None,
) -> GlobalTensor:
    """The tensor that has copies of these shards. They must be what the layout gives each rank.

    Under MPI a process gives its own shard. All must then give `shape` if the split is uneven, and `dtype` too if one
    of them has no shard. `comm` is by default that of the latest open runner, or else MPI.COMM_WORLD.
    """
    where = layouts.placement(placement)
    if not isinstance(shards, Mapping) or not set(shards) <= set(where.ranks):
        given = f"ranks {list(shards)}" if isinstance(shards, Mapping) else f"a {type(shards).__name__}"
        raise InputError(f"from_local needs a dict with the shards of ranks of {where}, not {given}")
    if not shards and (shape is None or dtype is None):
        raise InputError("from_local needs `shape` and `dtype` in a process that has no shard")
    given_arrays = {rank: as_array(shards[rank]) for rank in where.ranks if rank in shards}
    arrays = {rank: np.array(x, _native(x.dtype), order="C") for rank, x in given_arrays.items()}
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
    job = Communicator.default() if comm is None else Communicator(comm)
    if job and comm is None and len(arrays) == len(where.ranks):
        # It has all shards. Only the owner of a lone one may still have peers, and then it gives what they have to.
        has_peers = list(arrays) == [job.rank] and shape is not None and dtype is not None
        job = job if has_peers else None
    return GlobalTensor(arrays, layout, whole, element, job)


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


def _native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
