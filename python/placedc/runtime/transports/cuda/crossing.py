"""The part of an exchange that does not stay on one GPU: peer copies, copies to and from the host, NCCL and MPI."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from placedc.layout import Worker

if TYPE_CHECKING:
    from placedc.runtime.transports.cuda.machine import CudaMachine


class End(NamedTuple):
    """Where a piece comes from or goes to. It has no buffer if it is in another process."""

    worker: Worker
    buffer: Any = None
    offset: int = 0

    @property
    def gpu(self) -> Any:
        return getattr(self.buffer, "gpu", None)

    @property
    def address(self) -> int:
        return self.buffer.address + self.offset


class Move(NamedTuple):
    source: End
    target: End
    size: int

    def copy(self) -> None:
        """Between two GPUs of this process, or within one, on the source's stream."""
        source, target, size = self
        source.gpu.copy((target.gpu, target.address), (source.gpu, source.address), size)


class Crossing:
    def __init__(self, moves: Sequence[Move], machine: "CudaMachine") -> None:
        self._machine = machine
        between_gpus = [move for move in moves if move.source.worker.device == move.target.worker.device == "cuda"]
        self._peer_moves = [move for move in between_gpus if move.source.gpu and move.target.gpu]
        self._pairs = dict.fromkeys((move.source.gpu, move.target.gpu) for move in self._peer_moves)
        self._sent = [move for move in between_gpus if move.target.buffer is None]
        self._received = [move for move in between_gpus if move.source.buffer is None]
        own_ends = [*(move.source for move in self._sent), *(move.target for move in self._received)]
        # NCCL's part is still under way when the call returns: the GPU, and the event that it must wait for.
        self.under_way = (own_ends[0].gpu, own_ends[0].gpu.new_event()) if own_ends else None
        # A piece with a cpu at either end goes by the host, and if a GPU is at the other, through pinned memory.
        self._host_moves = [move for move in moves if "cpu" in (move.source.worker.device, move.target.worker.device)]
        ends = [(end, move.size) for move in self._host_moves for end in (move.source, move.target)]
        self._pinned = {(end, size): end.gpu.allocate_pinned(size) for end, size in dict.fromkeys(ends) if end.gpu}

    def __call__(self) -> None:
        for source, target in self._pairs:
            source.follow(target)  # which may still be using the memory that the piece will arrive in
        for move in self._peer_moves:
            move.copy()
        for source, target in self._pairs:
            target.follow(source)
        if self.under_way and self._machine.nccl:
            self._machine.nccl.swap(
                [(source.address, size, target.worker.rank) for source, target, size in self._sent],
                [(target.address, size, source.worker.rank) for source, target, size in self._received],
                self.under_way[1],
            )
        if self._host_moves:
            self._move_by_host()

    def _move_by_host(self) -> None:
        leaving = dict.fromkeys((source, size) for source, _, size in self._host_moves if source.gpu)
        for source, size in leaving:
            source.gpu.download(self._pinned[source, size], source.address)
        if leaving:
            self._machine.synchronize()

        sent, received = [], []
        for source, target, size in self._host_moves:
            if source.buffer is None:
                received.append((source.worker.rank, self._host_side(target, size)))
            elif target.buffer is None:
                sent.append((target.worker.rank, self._host_side(source, size)))
            else:
                self._host_side(target, size)[...] = self._host_side(source, size)
        if job := self._machine.world.job:
            job.group.swap(sent, received)

        for _, target, size in self._host_moves:
            if target.gpu:
                target.gpu.upload(target.address, self._pinned[target, size])

    def _host_side(self, end: End, size: int) -> np.ndarray:
        if end.gpu:
            return self._pinned[end, size]
        return end.buffer.array.reshape(-1).view(np.uint8)[end.offset : end.offset + size]
