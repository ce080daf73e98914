"""Boxing outside a plan: carries out the transfers of `transfer.py` on NumPy's arrays."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple, Protocol

import numpy as np

from placedc import dtypes
from placedc.dtypes import DType
from placedc.layout.layout import Layout, Shape, share
from placedc.layout.routes import route
from placedc.layout.shards import COMBINE
from placedc.layout.transfer import Transfer
from placedc.sizes import ceil_div, static, static_shape

# A large piece goes in chunks of about this size, since those that are not dense are copied at either end.
CHUNK_BYTES = 2 << 20

Shards = dict[int, np.ndarray]  # by rank
Bytes = tuple[int, np.ndarray]  # after the rank that they go to or come from
Region = tuple[slice, ...]


class Mail(Protocol):
    """How a process that has one rank reaches the others."""

    rank: int

    def swap(self, sent: Sequence[Bytes], received: Sequence[Bytes]) -> None:
        """Between two ranks, the messages arrive in order."""


class _Move(NamedTuple):
    sender: int
    source: Region
    receiver: int
    target: Region


def redistribute(
    shards: Mapping[int, np.ndarray], shape: Shape, dtype: DType, source: Layout, target: Layout, mail: Mail | None
) -> Shards:
    """New shards in the `target` layout. Without `mail`, this process has all ranks."""
    for transfer in route(shape, source, target):
        shards = run_transfer(transfer, _reshaped(shards, transfer.source, transfer.shape), dtype, mail)
    return _reshaped(shards, target, shape)


def run_transfer(transfer: Transfer, shards: Mapping[int, np.ndarray], dtype: DType, mail: Mail | None) -> Shards:
    """In each round, a cell gets one chunk of one term. So a process holds little besides its shard and its result."""
    target = transfer.target
    ranks = (rank for rank in target.placement.ranks if mail is None or rank == mail.rank)
    results = {rank: np.empty(static_shape(target.local_shape(transfer.shape, rank)), dtype) for rank in ranks}
    for result in results.values() if target.combiner else ():
        result[...] = dtypes.identity(target.combiner or "sum", dtype)
    for (term, _), moves in sorted(_rounds(transfer, dtype.itemsize).items()):
        combiner = transfer.source.combiner if term else None
        for region, piece in _delivered(moves, shards, results, mail, in_place=not term):
            if combiner:
                COMBINE[combiner](region, piece, out=region)
            elif piece is not region:
                region[...] = piece
    return results


def _rounds(transfer: Transfer, itemsize: int) -> dict[tuple[int, int], list[_Move]]:
    """By the numbers of the term and of the chunk."""
    rounds = defaultdict(list)
    for worker, (sizes, cells) in transfer.assemblies.items():
        edges = (itertools.pairwise(itertools.accumulate(static_shape(line), initial=0)) for line in sizes)
        regions = itertools.product(*(itertools.starmap(slice, line) for line in edges))
        for region, cell in zip(regions, cells, strict=True):
            for term, (owner, box) in enumerate(cell):
                source = tuple(slice(static(part.start), static(part.stop)) for part in box)
                for chunk, parts in enumerate(zip(_chunks(source, itemsize), _chunks(region, itemsize), strict=True)):
                    rounds[term, chunk].append(_Move(owner.rank, parts[0], worker.rank, parts[1]))
    return rounds


def _chunks(region: Region, itemsize: int) -> Iterator[Region]:
    """Cuts the first dimension that is long enough, which keeps the chunks of a dense region dense."""
    sizes = [part.stop - part.start for part in region]
    count = min(ceil_div(math.prod(sizes) * itemsize, CHUNK_BYTES), max(sizes, default=1))
    if count <= 1:
        yield region
        return
    dim = next(dim for dim, size in enumerate(sizes) if size >= count)
    for part in (share(sizes[dim], count, chunk) for chunk in range(count)):
        yield (*region[:dim], slice(region[dim].start + part.start, region[dim].start + part.stop), *region[dim + 1 :])


def _delivered(
    moves: Sequence[_Move], shards: Mapping[int, np.ndarray], results: Shards, mail: Mail | None, in_place: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each piece that comes to this process, after its region of a result. With `in_place`, it may be there already."""
    sent, received, arrivals = [], [], []
    dense: dict[str, np.ndarray] = {}  # one copy serves all the ranks that need a piece
    for sender, source, receiver, target in moves:
        is_sender = mail is None or sender == mail.rank
        if receiver in results:
            region = _view(results[receiver], target)
            if is_sender:
                piece = _view(shards[sender], source)
            else:
                piece = region if in_place and region.flags.c_contiguous else np.empty(region.shape, region.dtype)
                received.append((sender, _bytes(piece)))
            arrivals.append((region, piece))
        elif is_sender:
            if (key := str(source)) not in dense:
                dense[key] = _bytes(np.ascontiguousarray(_view(shards[sender], source)))
            sent.append((receiver, dense[key]))
    if mail:
        mail.swap(sent, received)
    return iter(arrivals)


def _view(shard: np.ndarray, region: Sequence[slice]) -> np.ndarray:
    """The ellipsis keeps it an array even without dimensions."""
    index: list[slice | EllipsisType] = [*region, ...]
    return shard[tuple(index)]


def _bytes(dense: np.ndarray) -> np.ndarray:
    return dense.reshape(-1).view(np.uint8)


def _reshaped(shards: Mapping[int, np.ndarray], layout: Layout, shape: Shape) -> Shards:
    """A transfer has its own view of the shape, in which a split's outer is a dimension."""
    return {rank: shard.reshape(static_shape(layout.local_shape(shape, rank))) for rank, shard in shards.items()}
