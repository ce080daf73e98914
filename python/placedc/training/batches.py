"""`pc.global_batches`."""

import inspect
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from placedc import layout as layouts
from placedc.arrays import as_array, is_torch_tensor
from placedc.errors import InputError
from placedc.layout import Layout, Placement, Split
from placedc.layout.global_tensor import GlobalTensor
from placedc.layout.shards import held_ranges
from placedc.runtime.global_tensors import from_local, global_tensor
from placedc.runtime.transports.mpi import Communicator

Shapes = list[list[int]]
# The options of a DataLoader that say which samples come when. Processes need their batches in order.
_SAMPLING = {"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "in_order"}


def global_batches(
    loader: Iterable[Any], placement: Placement | str | None = None, *, comm: object = None
) -> Iterable[Any]:
    """The batches of a DataLoader, with a GlobalTensor in place of each tensor, whose rows are split over `placement`.

    With an mpi4py communicator as `comm`, each process loads only its own rows, in the order that the first process
    draws. `placement` is by default all processes. It need not be the plan's: a call moves rows to where they are read.
    """
    job = None if comm is None else Communicator(comm)
    if not isinstance(loader, Iterable):
        raise InputError(f"`loader` must be a DataLoader or another iterable of batches, not a {type(loader).__name__}")
    processes = job.comm.size if job else 1
    where = layouts.placement("cpu", range(processes)) if placement is None else layouts.placement(placement)
    if job and max(where.ranks) >= processes:
        raise InputError(f"batches cannot be on {where}: the job has no rank {max(where.ranks)}")
    rows = Layout(where, (Split(0),) * len(where.mesh))
    return _OwnBatches(loader, rows, job) if job and _draws_indices(loader) else _WholeBatches(loader, rows, comm)


def _draws_indices(loader: Any) -> bool:
    is_plain = type(loader).__iter__ is DataLoader.__iter__
    return is_plain and loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


class _WholeBatches:
    """Where there are no indices to share out, each process reads whole batches and keeps its rows."""

    def __init__(self, loader: Any, rows: Layout, comm: object) -> None:
        self._loader, self._rows, self._comm = loader, rows, comm

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        def shared_out(x: np.ndarray) -> GlobalTensor:
            layout = self._rows if x.ndim else Layout.replicated(self._rows.placement)
            return global_tensor(x, layout.placement, layout.sbp, comm=self._comm)

        return (_map_arrays(shared_out, batch) for batch in self._loader)


class _OwnRows:
    """A batch sampler. It notes the size of each whole batch, which a loader with workers gives only later."""

    def __init__(self, batches: Iterable[Iterable[Any]], rows: Layout, job: Communicator) -> None:
        self._batches, self._rows, self._job = batches, rows, job
        self.sizes: deque[int] = deque()

    def __iter__(self) -> Iterator[list[Any]]:
        drawn = iter(self._batches if self._job.rank == 0 else ())
        while (indices := self._agreed(next(drawn, None))) is not None:
            self.sizes.append(len(indices))
            # A process without rows loads one, to learn what a batch holds.
            yield [indices[row] for row in _rows_of(self._rows, len(indices), self._job.rank)] or indices[:1]

    def _agreed(self, indices: Iterable[Any] | None) -> list[Any] | None:
        with self._job.meeting() as world:
            world.together("draws a batch", lambda: None)
            # A dataset's keys may be any objects.
            own = pickle.dumps(None if indices is None else list(indices))
            return pickle.loads(world.group.gather(own, bytes)[0])


class _OwnBatches:
    def __init__(self, loader: Any, rows: Layout, job: Communicator) -> None:
        sampler = getattr(loader.batch_sampler, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise InputError(
                "the loader must draw whole batches, which are shared out here: drop its DistributedSampler"
            )
        self._whole, self._rows, self._job = loader, rows, job
        self._sampler = _OwnRows(loader.batch_sampler, rows, job)
        kept = inspect.signature(DataLoader).parameters.keys() - _SAMPLING
        self._loader = DataLoader(**{name: getattr(loader, name) for name in kept}, batch_sampler=self._sampler)

    def __len__(self) -> int:
        return len(self._whole)

    def __iter__(self) -> Iterator[Any]:
        self._sampler.sizes.clear()
        return (self._as_global(batch, self._sampler.sizes.popleft()) for batch in self._loader)

    def _as_global(self, batch: Any, size: int) -> Any:
        rank, placement = self._job.rank, self._rows.placement
        own, arrays = len(_rows_of(self._rows, size, rank)), list[np.ndarray]()
        _map_arrays(arrays.append, batch)
        shapes = iter(self._agreed_shapes(arrays, own, size))

        def as_global(x: np.ndarray) -> GlobalTensor:
            shape = size, *next(shapes)
            shard = x if own else np.empty((0, *shape[1:]), x.dtype)
            shards = {rank: shard} if rank in placement.ranks else {}
            return from_local(shards, placement, self._rows.sbp, shape, x.dtype, comm=self._job.comm)

        return _map_arrays(as_global, batch)

    def _agreed_shapes(self, arrays: list[np.ndarray], own: int, size: int) -> Shapes:
        """That of a row of each array, as the processes that have rows find it."""

        def row_shapes() -> Shapes:
            for x in (x for x in arrays if x.shape[:1] != (own or 1,)):
                raise InputError(
                    f"a batch of {own or 1} samples has a tensor of shape {list(x.shape)}, which has no row for each. "
                    "Iterate over the loader itself: a call takes whole batches too"
                )
            return [list(x.shape[1:]) for x in arrays]

        with self._job.meeting() as world:
            found = world.group.gather(world.together("loads a batch", row_shapes), Shapes)
        first, *others = (shapes for rank, shapes in enumerate(found) if _rows_of(self._rows, size, rank))
        for other in (other for other in others if other != first):
            raise InputError(
                f"the rows of a batch have the shapes {first} in one process and {other} in another. "
                "Pad them to a fixed length, or let one process load all rows with placement='cpu:0'"
            )
        return first


def _rows_of(rows: Layout, size: int, rank: int) -> list[int]:
    runs = held_ranges(rows, (size,), rank)[0] if rank in rows.placement.ranks else []
    return [row for run in runs for row in run]


def _map_arrays(function: Callable[[np.ndarray], Any], batch: Any) -> Any:
    """Any mapping becomes a dict, as a tokenizer's BatchEncoding does."""

    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return _map_arrays(function, dict(leaf))
        return function(as_array(leaf)) if is_torch_tensor(leaf) or isinstance(leaf, np.ndarray) else leaf

    return pytree.tree_map(mapped, batch)
