"""The GPU's side of a port on a cuda placement. The port itself has the host's copy of each shard."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from placedc.runtime.cuda.blas import OPERAND_ALIGNMENT
from placedc.runtime.cuda.dlpack import DeviceArray
from placedc.runtime.cuda.gpu import DeviceCell, Gpu
from placedc.runtime.ports import Port

# From this size on, kernels use the caller's memory. A graph holds addresses, and below it a copy is far cheaper than
# another graph.
IN_PLACE_BYTES = 1 << 20


class Part(NamedTuple):
    host: np.ndarray
    own: int  # the address of our buffer
    cell: DeviceCell
    start: int | None  # in the whole array, in bytes, if the shard is one dense run of it


class Mirror:
    def __init__(self, port: Port, gpus: Mapping[int, Gpu]) -> None:
        """`gpus` has the GPU of each rank in this process. Ranks with one GPU and one host copy share a buffer."""
        self.cells: dict[int, DeviceCell] = {}
        parts, distinct, layout = {}, dict[object, Part](), port.layout
        for rank, host in port.cells.items():
            if (gpus[rank], host) not in parts:
                cell = gpus[rank].allocate(host.array.nbytes)
                parts[gpus[rank], host] = Part(host.array, cell.address, cell, _dense_start(port, rank))
            self.cells[rank] = parts[gpus[rank], host].cell
            distinct.setdefault(layout.contents(port.shape, rank), parts[gpus[rank], host])
        self._all, self._distinct = list(parts.values()), list(distinct.values())
        self._is_direct = layout.combiner is None and all(part.start is not None for part in self._all)

    def upload(self) -> None:
        for part in self._all:
            part.cell.gpu.upload(part.own, part.host)

    def download(self, replicas: bool = False) -> None:
        for part in self._all if replicas else self._distinct:
            part.cell.gpu.download(part.host, part.own)

    def fits(self, array: DeviceArray) -> bool:
        """Whether each shard is one run of its bytes."""
        return self._is_direct and array.is_dense

    def take(self, array: DeviceArray) -> None:
        for part in self._all:
            if not _use_in_place(part, array):
                part.cell.gpu.copy(part.cell, array.at(part.start or 0), part.host.nbytes)

    def aim_at(self, array: DeviceArray) -> None:
        """Has the kernels write straight into the array, where they can. `give` copies the rest."""
        for part in self._distinct:
            _use_in_place(part, array)

    def give(self, array: DeviceArray) -> None:
        for part in self._distinct:
            if part.cell.address == part.own:
                part.cell.gpu.copy(array.at(part.start or 0), part.cell, part.host.nbytes)

    def release(self) -> None:
        for part in self._all:
            part.cell.address = part.own


def _use_in_place(part: Part, array: DeviceArray) -> bool:
    address = array.address + (part.start or 0)
    if array.gpu is not part.cell.gpu or part.host.nbytes < IN_PLACE_BYTES or address % OPERAND_ALIGNMENT:
        return False
    part.cell.address = address
    return True


def _dense_start(port: Port, rank: int) -> int | None:
    start, size = 0, 1
    for whole, runs in zip(port.shape, port.layout.runs(port.shape, rank), strict=True):
        if not runs:
            return 0
        if len(runs) > 1 or (size > 1 and len(runs[0]) < whole):
            return None
        start, size = start * whole + runs[0].start, size * len(runs[0])
    return start * port.dtype.itemsize
