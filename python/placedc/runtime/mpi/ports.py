"""Whole values from shards that lie in several processes."""

import numpy as np

from placedc.layout.shards import join_shards, shard_index
from placedc.plan.manifest import PlacedTensor
from placedc.runtime.mpi.group import Group
from placedc.runtime.ports import Port, Reserve


def gather_shards(
    group: Group, tensor: PlacedTensor, holders: list[list[int]], own: np.ndarray | None
) -> dict[int, np.ndarray]:
    """Every rank's shard, given this process's."""
    parts = [
        (
            ranks,
            own if own is not None and group.rank in ranks else np.empty(tensor.local_shape(ranks[0]), tensor.dtype),
        )
        for ranks in holders
    ]
    group.spread(parts)
    return {rank: shard for ranks, shard in parts for rank in ranks}


class MpiPort(Port):
    """Has the shard of this process's rank, if there is one. All processes must `read` together."""

    def __init__(self, tensor: PlacedTensor, is_written: bool, group: Group, reserve: Reserve) -> None:
        ranks = [rank for rank in tensor.layout.placement.ranks if rank == group.rank]
        super().__init__(tensor, is_written, ranks, reserve)
        self._group, self._holders = group, self.layout.replicas(self.shape)
        self._regions = [shard_index(self.layout, self.shape, ranks[0]) for ranks in self._holders]

    def read(self, borrowed: np.ndarray | None = None) -> np.ndarray:
        if self._is_partial:
            own = next((cell.array for cell in self.cells.values()), None)
            return join_shards(gather_shards(self._group, self.tensor, self._holders, own), self.layout, self.shape)
        whole = self._assemble(borrowed)
        # A part that is dense in the whole is sent from there and received there.
        parts = [np.require(whole[region], requirements="C") for region in self._regions]
        self._group.spread(zip(self._holders, parts, strict=True))
        for ranks, region, part in zip(self._holders, self._regions, parts, strict=True):
            if self._group.rank not in ranks and not np.may_share_memory(part, whole):
                whole[region] = part
        return whole
