"""The memory that a launch can reach, by the host's own addresses, and how much of it the launch touches."""

import ctypes
from dataclasses import dataclass

import numpy as np

SECTOR = 32  # bytes: the least that a GPU moves to or from its memory


class Fault(Exception):
    pass


@dataclass
class Traffic:
    """One launch's bytes of global memory."""

    kernel: str
    blocks: int
    read: int  # in distinct sectors, which is what must come from memory if the cache is perfect
    written: int
    requested: int  # by all loads, however often they meet the same bytes


class Memory:
    def __init__(self, allocations):
        self._allocations, self._scratch = list(allocations), []
        self._sectors, self._requested = {False: [], True: []}, 0  # by whether they are written
        self._index()

    def scratch(self, size, values=()):
        """The address of new memory, which is all ones but for `values`, or else zeros after them."""
        raw = np.full(size + 256, 0 if len(values) else 0xFF, np.uint8)
        self._scratch.append(array := raw[-raw.ctypes.data % 128 :][: max(size, 1)])
        array[: len(values)] = values
        self._index()
        return array.ctypes.data

    def drop_scratch(self):
        self._scratch = []
        self._sectors = {key: [np.unique(np.concatenate(x))] if x else [] for key, x in self._sectors.items()}

    def locate(self, addresses, dtype, count, is_written, is_global):
        """An array of `dtype`, and for each address the places in it of `count` elements."""
        size = dtype.itemsize * count
        if (addresses % size).any():
            raise Fault("an access is misaligned")
        if (addresses + size > self._ends[np.searchsorted(self._starts, addresses, "right")]).any():
            raise Fault("an access is out of bounds")
        if is_global:
            self._sectors[is_written].append(addresses // SECTOR)
            self._requested += 0 if is_written else size * len(addresses)
        return self._all.view(dtype), ((addresses - self._first) // dtype.itemsize)[:, None] + np.arange(count)

    def traffic(self, kernel, blocks):
        self.drop_scratch()
        read, written = (SECTOR * sum(map(len, self._sectors[key])) for key in (False, True))
        return Traffic(kernel, blocks, read, written, self._requested)

    def _index(self):
        spans = sorted((x.ctypes.data, x.ctypes.data + x.size) for x in (*self._allocations, *self._scratch))
        self._starts, self._ends = np.array([start for start, _ in spans]), np.array([0, *(end for _, end in spans)])
        # One array over all of them. The gaps in it are never touched.
        self._first = spans[0][0]
        self._all = np.frombuffer(
            (ctypes.c_uint8 * (spans[-1][1] - self._first + 7 & -8)).from_address(self._first), "u1"
        )
