"""The ways in which the pieces of an exchange leave a GPU: by peer copies, by NCCL, and by the host."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from placedc.layout import Worker
from placedc.runtime.transports.cuda.collectives import Collective
from placedc.runtime.transports.cuda.graphs import GpuWork
from placedc.runtime.transports.cuda.nccl import Message, Nccl
from placedc.runtime.transports.cuda.piece_sizes import PieceSize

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
    size: PieceSize

    def copy(self) -> None:
        """Between two GPUs of this process, or within one, on the source's stream."""
        self.source.gpu.copy(self.target.address, self.source.address, self.size.now)


class PeerCopies(GpuWork):
    def __init__(self, moves: Sequence[Move]) -> None:
        self._moves, self._pairs = moves, dict.fromkeys((move.source.gpu, move.target.gpu) for move in moves)
        self.gpus = [gpu for pair in self._pairs for gpu in pair]

    def __call__(self) -> None:
        for source, target in self._pairs:
            source.follow(target)  # which may still be using the memory that the piece will arrive in
        for move in self._moves:
            move.copy()
        for source, target in self._pairs:
            target.follow(source)


class NcclMoves(GpuWork):
    """They go on beside the GPU's later kernels, until it is told to `wait`."""

    def __init__(self, moves: Sequence[Move], collective: Collective | None, nccl: Nccl) -> None:
        self.gpus, self._nccl, self._collective, self._end = [nccl.gpu], nccl, collective, nccl.gpu.new_event()
        self._sent = [(source, size, target.worker.rank) for source, target, size in moves if source.buffer]
        self._received = [(target, size, source.worker.rank) for source, target, size in moves if target.buffer]
        self.wait = _Wait(nccl, self._end)

    def __call__(self) -> None:
        sent, received = (
            [Message(end.address, size.now, rank) for end, size, rank in side if size.now]
            for side in (self._sent, self._received)
        )
        self._nccl.swap(sent, received, self._collective, self._end)


class _Wait(GpuWork):
    def __init__(self, nccl: Nccl, event: int) -> None:
        self.gpus, self._event = [nccl.gpu], event

    def __call__(self) -> None:
        self.gpus[0].wait_for(self._event)


class HostMoves:
    """For pieces with a cpu at either end. If a GPU is at the other, they go through pinned memory."""

    def __init__(self, moves: Sequence[Move], machine: "CudaMachine") -> None:
        self._moves, self._machine = moves, machine
        ends = dict.fromkeys((end, move.size) for move in moves for end in (move.source, move.target) if end.gpu)
        self._pinned = {(end, size): end.gpu.allocate_pinned(size.most) for end, size in ends}

    def __call__(self) -> None:
        leaving = dict.fromkeys((source, size) for source, _, size in self._moves if source.gpu)
        for source, size in leaving:
            source.gpu.download(self._host_side(source, size), source.address)
        if leaving:
            self._machine.synchronize()

        sent, received = [], []
        for source, target, size in self._moves:
            if source.buffer is None:
                received.append((source.worker.rank, self._host_side(target, size)))
            elif target.buffer is None:
                sent.append((target.worker.rank, self._host_side(source, size)))
            else:
                self._host_side(target, size)[...] = self._host_side(source, size)
        if job := self._machine.world.job:
            job.group.swap(sent, received)

        for _, target, size in self._moves:
            if target.gpu:
                target.gpu.upload(target.address, self._host_side(target, size))

    def _host_side(self, end: End, size: PieceSize) -> np.ndarray:
        if end.gpu:
            return self._pinned[end, size][: size.now]
        return end.buffer.array.reshape(-1).view(np.uint8)[end.offset : end.offset + size.now]
