"""The part of an exchange that does not stay on one GPU: peer copies, copies to and from the host, NCCL and MPI."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placedc.layout import Worker
from placedc.runtime.cuda.devices import Devices
from placedc.runtime.cuda.gpu import DeviceCell, Gpu
from placedc.runtime.memory import Addressed, Cell
from placedc.runtime.world import World


class End(NamedTuple):
    """Where a piece comes from or goes to. It has no cell if it is in another process."""

    worker: Worker
    cell: Addressed | None = None
    offset: int = 0

    @property
    def gpu(self) -> Gpu | None:
        return self.cell.gpu if isinstance(self.cell, DeviceCell) else None

    def on_gpu(self) -> DeviceCell:
        assert isinstance(self.cell, DeviceCell)
        return DeviceCell(self.cell.gpu, self.cell.address + self.offset)


class Move(NamedTuple):
    source: End
    target: End
    size: int

    @property
    def stays(self) -> bool:
        return self.source.gpu is not None and self.source.gpu is self.target.gpu

    def copy(self) -> None:
        """Between two GPUs of this process, or within one, on the source's stream."""
        source = self.source.on_gpu()
        source.gpu.copy(self.target.on_gpu(), source, self.size)


class Transfer:
    def __init__(self, moves: Sequence[Move], devices: Devices, world: World) -> None:
        self._devices, self._world = devices, world
        between_gpus = [move for move in moves if move.source.worker.device == move.target.worker.device == "cuda"]
        self._peer_moves = [move for move in between_gpus if move.source.gpu and move.target.gpu]
        self._pairs = dict.fromkeys((x.source.on_gpu().gpu, x.target.on_gpu().gpu) for x in self._peer_moves)
        self._sent = [move for move in between_gpus if move.target.cell is None]
        self._received = [move for move in between_gpus if move.source.cell is None]
        own_ends = [*(move.source for move in self._sent), *(move.target for move in self._received)]
        # NCCL's part is still under way when the call returns: the GPU, and the event that it must wait for.
        self.under_way = next(((end.gpu, end.gpu.new_event()) for end in own_ends if end.gpu), None)
        # A piece with a cpu at either end goes by the host, and if a GPU is at the other, through pinned memory.
        self._host_moves = [move for move in moves if "cpu" in (move.source.worker.device, move.target.worker.device)]
        ends = [(end, move.size) for move in self._host_moves for end in (move.source, move.target)]
        self._pinned = {(end, size): end.gpu.allocate_pinned(size) for end, size in dict.fromkeys(ends) if end.gpu}

    def __call__(self) -> None:
        for source, target in self._pairs:
            source.follow(target)  # which may still be using the memory that the piece will land in
        for move in self._peer_moves:
            move.copy()
        for source, target in self._pairs:
            target.follow(source)
        if self.under_way:
            assert self._devices.nccl is not None
            self._devices.nccl.swap(
                [(move.source.on_gpu().address, move.size, move.target.worker.rank) for move in self._sent],
                [(move.target.on_gpu().address, move.size, move.source.worker.rank) for move in self._received],
                self.under_way[1],
            )
        if self._host_moves:
            self._move_by_host()

    def _move_by_host(self) -> None:
        leaving = dict.fromkeys((source, size) for source, _, size in self._host_moves if source.gpu)
        for source, size in leaving:
            source.on_gpu().gpu.download(self._pinned[source, size], source.on_gpu().address)
        if leaving:
            self._devices.synchronize()

        sent, received = [], []
        for source, target, size in self._host_moves:
            if source.cell is None:
                received.append((source.worker.rank, self._host_side(target, size)))
            elif target.cell is None:
                sent.append((target.worker.rank, self._host_side(source, size)))
            else:
                self._host_side(target, size)[...] = self._host_side(source, size)
        self._world.swap(sent, received)

        for _, target, size in self._host_moves:
            if target.gpu:
                target.gpu.upload(target.on_gpu().address, self._pinned[target, size])

    def _host_side(self, end: End, size: int) -> np.ndarray:
        if isinstance(end.cell, Cell):
            return end.cell.array.reshape(-1).view(np.uint8)[end.offset : end.offset + size]
        return self._pinned[end, size]
