"""A tensor with a layout, outside a plan: what `run.sharded` returns, and what any call accepts."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from placedc import dtypes
from placedc.arrays import as_array, numpy_to_torch, without_loss
from placedc.dtypes import DType
from placedc.errors import InputError
from placedc.layout import Layout, Placement, Sbp, Shape, Split, broadcast, sbp_text
from placedc.layout.redistribute import Mail, Shards, redistribute, run_transfer
from placedc.layout.shards import join_shards, take_shard
from placedc.layout.slices import Selection, SlicedLayout
from placedc.layout.transfer import intersect
from placedc.sizes import static_shape


class Peers(Mail, Protocol):
    """The processes of a job, while they work in step."""

    size: int

    def together[T](self, purpose: str, work: Callable[[], T]) -> T:
        """If the work fails in any process, or their purposes differ, it fails in all."""


class Job(Protocol):
    def meeting(self) -> AbstractContextManager[Peers]: ...


class GlobalTensor:
    """Has a `shape`, a `dtype` and a `layout`. Under MPI, a process has only its own rank's shard.

    `t[1:6, :2]` gives a copy, and `t[2:5] = value` writes in place. All processes slice and move it together.
    """

    def __init__(self, shards: Shards, layout: Layout, shape: Shape, dtype: DType, job: Job | None = None) -> None:
        self._shards, self.layout, self.shape, self.dtype = shards, layout, static_shape(shape), dtype
        self.job = job  # that has the other shards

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

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def numpy(self) -> np.ndarray:
        """A new array with the whole value, if this process has all of it."""
        return join_shards(self._shards_for(None), self.layout, self.shape)

    def gather(self) -> np.ndarray:
        """A new array with the whole value. Under MPI all processes call this, and each gets it."""
        with self._meeting() as peers:
            return gathered(self, peers)

    def to_local(self, rank: int) -> np.ndarray:
        """The rank's shard itself, not a copy."""
        if rank not in self.placement.ranks:
            raise InputError(f"rank {rank} is not in the tensor's placement, {self.placement}")
        if rank not in self._shards:
            raise InputError(f"this process has the shards of ranks {self.local_ranks}, and not that of rank {rank}")
        return self._shards[rank]

    def to_global(self, placement: Placement | str | None = None, sbp: object = None) -> "GlobalTensor":
        """A copy in another layout. What is left out stays as it is."""
        layout = Layout.of(placement or self.placement, self.sbp if sbp is None else sbp, self.shape)
        with self._meeting() as peers:
            return GlobalTensor(moved_shards(self, layout, peers), layout, self.shape, self.dtype, self.job)

    def copy_(self, other: object) -> "GlobalTensor":
        """Takes the values of a GlobalTensor in any layout, an array or a torch tensor, and keeps its own layout."""
        value = other if isinstance(other, GlobalTensor) else as_array(other)
        if value.shape != self.shape:
            raise InputError(f"cannot copy a tensor of shape {list(value.shape)} into one of shape {list(self.shape)}")
        self._assign(..., value, lambda x: without_loss(x, self.dtype, "the copied tensor", InputError))
        return self

    def __getitem__(self, index: object) -> "GlobalTensor":
        selection = Selection.of(index, self.shape)
        picks, _, dropped = selection
        whole = self._with_dimensions(selection.added)

        def after(sbp: Sbp) -> Sbp:
            if isinstance(sbp, Split) and sbp.dim in dropped:
                return broadcast
            is_cut = isinstance(sbp, Split) and len(picks[sbp.dim]) != whole.shape[sbp.dim]
            return Split(sbp.dim) if isinstance(sbp, Split) and is_cut else sbp  # its outer and unit no longer fit

        source, target = whole._sliced(picks), Layout(self.placement, tuple(map(after, whole.sbp)))
        with self._meeting() as peers:
            held = _agreed(peers, f"takes {selection} of {self._text}", lambda: whole._shards_for(peers))
            picked = {rank: shard[source.local_index(rank)] for rank, shard in held.items()}
            shards = run_transfer(intersect(tuple(map(len, picks)), source, target), picked, self.dtype, peers)
        kept = [dim for dim in range(len(picks)) if dim not in dropped]
        squeezed = {rank: shard.squeeze(dropped) for rank, shard in shards.items()}
        return GlobalTensor(squeezed, _renumbered(target, kept.index), selection.shape, self.dtype, self.job)

    def __setitem__(self, index: object, value: object) -> None:
        def convert(x: np.ndarray) -> np.ndarray:
            is_real = x.dtype.kind in "biuf" or dtypes.is_float(x.dtype)
            if is_real and dtypes.is_float(self.dtype):  # floats round, as in NumPy and torch
                return x.astype(self.dtype)
            return without_loss(x, self.dtype, "the assigned value", InputError)

        self._assign(index, value if isinstance(value, GlobalTensor) else as_array(value), convert)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a GlobalTensor without dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["GlobalTensor"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        """A model that holds one runs eagerly on its whole value."""
        map_only = sys.modules["torch"].utils._pytree.tree_map_only
        args, kwargs = map_only(cls, lambda x: numpy_to_torch(x.numpy()), (args, kwargs or {}))
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        prefix = "GlobalTensor("
        if self._all_shards() is None:
            values = f"local={self._shards}"
        else:
            values = np.array2string(self.numpy(), separator=", ", prefix=prefix)
        layout = f"placement='{self.placement}', sbp='{sbp_text(self.sbp)}'"
        return f"{prefix}{values}, shape={self.shape}, dtype={self.dtype}, {layout})"

    @property
    def _text(self) -> str:
        return f"a {self.dtype}{list(self.shape)} in {self.layout}"

    def _meeting(self) -> AbstractContextManager[Peers | None]:
        return self.job.meeting() if self.job else nullcontext()

    def _all_shards(self) -> Shards | None:
        """A replica stands in for a shard that is elsewhere."""
        contents = {rank: self.layout.contents(self.shape, rank) for rank in self.placement.ranks}
        here = {contents[rank]: shard for rank, shard in reversed(self._shards.items())}
        return {rank: here[key] for rank, key in contents.items()} if set(here) == set(contents.values()) else None

    def _shards_for(self, peers: Peers | None, *others: Placement) -> Shards:
        """Those that this process must bring: its own rank's, or all if it is alone. The job must have `others` too."""
        if peers:
            for where in (self.placement, *others):
                if (last := max(where.ranks)) >= peers.size:
                    raise InputError(f"a GlobalTensor cannot be on {where}: the job has no rank {last}")
            return {rank: self.to_local(rank) for rank in self.placement.ranks if rank == peers.rank}
        if (shards := self._all_shards()) is None:
            raise InputError(
                f"this process has only the shards of ranks {self.local_ranks} of a tensor in {self.layout}: "
                "under MPI, `tensor.gather()` or `run.gather(tensor)` in every process gives the whole"
            )
        return shards

    def _sliced(self, picks: tuple[range, ...]) -> SlicedLayout:
        return SlicedLayout(self.placement, self.sbp, self.shape, picks)

    def _with_dimensions(self, added: Sequence[int]) -> "GlobalTensor":
        """A view that has these dimensions too, of size 1."""
        own = [dim for dim in range(self.ndim + len(added)) if dim not in added]
        shape = tuple(1 if dim in added else self.shape[own.index(dim)] for dim in range(self.ndim + len(added)))
        shards = {rank: np.expand_dims(shard, tuple(added)) for rank, shard in self._shards.items()}
        return GlobalTensor(shards, _renumbered(self.layout, own.__getitem__), shape, self.dtype, self.job)

    def _assign(
        self, index: object, value: "GlobalTensor | np.ndarray", convert: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """`convert` gives a copy in this tensor's dtype. All is read before anything is written."""
        wanted = Selection.of(index, self.shape).shape
        # As in NumPy, the value may have more dimensions than the slice, of size 1.
        extra = (None,) * max(value.ndim - len(wanted), 0)
        selection = Selection.of((*extra, *(index if isinstance(index, tuple) else (index,))), self.shape)
        if any(size not in (1, full) for size, full in zip(value.shape[::-1], selection.shape[::-1], strict=False)):
            raise InputError(f"cannot assign a value of shape {list(value.shape)} to a slice of shape {list(wanted)}")
        kept = [dim for dim in range(len(selection.picks)) if dim not in selection.dropped]
        lacking = (*selection.dropped, *kept[: len(kept) - value.ndim])
        whole = self._with_dimensions(selection.added)
        target = whole._sliced(selection.picks)
        if isinstance(value, GlobalTensor) and bool(value.job) == bool(self.job):
            parts = whole._fetched(value._with_dimensions(lacking), target, convert)
        else:
            array = np.expand_dims(value.gather() if isinstance(value, GlobalTensor) else value, lacking)
            array = array if array.dtype == self.dtype else convert(array)
            parts = {rank: take_shard(array, target, rank).copy() for rank in self._shards}
        for rank, part in parts.items():
            if rank in whole._shards:
                whole._shards[rank][target.local_index(rank)] = part

    def _fetched(
        self, value: "GlobalTensor", target: SlicedLayout, convert: Callable[[np.ndarray], np.ndarray]
    ) -> Shards:
        """What each rank that is here needs of `value`, to write it to the slice `target` of this tensor."""
        if value.dtype != self.dtype and value.layout.combiner:  # a term may not fit the dtype where the value does
            value = value.to_global(sbp=value.layout.combined().sbp)

        def brought() -> Shards:
            shards = value._shards_for(peers, self.placement)
            return shards if value.dtype == self.dtype else {rank: convert(x) for rank, x in shards.items()}

        with self._meeting() as peers:
            shards = _agreed(peers, f"writes {value._text} to {target.picks} of {self._text}", brought)
            return run_transfer(intersect(value.shape, value.layout, target), shards, self.dtype, peers)


def moved_shards(tensor: GlobalTensor, layout: Layout, peers: Peers | None) -> Shards:
    """This process's shards of the tensor in another layout."""
    purpose = f"moves {tensor._text} to {layout}"
    shards = _agreed(peers, purpose, lambda: tensor._shards_for(peers, layout.placement))
    return redistribute(shards, tensor.shape, tensor.dtype, tensor.layout, layout, peers)


def gathered(tensor: GlobalTensor, peers: Peers | None) -> np.ndarray:
    if peers is None:
        return tensor.numpy()
    everywhere = Placement(tensor.placement.device, (peers.size,), tuple(range(peers.size)))
    return moved_shards(tensor, Layout.replicated(everywhere), peers)[peers.rank]


def _agreed[T](peers: Peers | None, purpose: str, work: Callable[[], T]) -> T:
    return peers.together(purpose, work) if peers else work()


def _renumbered(layout: Layout, new_dim: Callable[[int], int]) -> Layout:
    axes = (replace(sbp, dim=new_dim(sbp.dim)) if isinstance(sbp, Split) else sbp for sbp in layout.sbp)
    return Layout(layout.placement, tuple(axes))
