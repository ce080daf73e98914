"""Buffers whose address the executor looks up at each use, so that it can change between calls."""

import ctypes
from typing import Protocol

import numpy as np

from placedc.arrays import address_of, reserve


class Addressed(Protocol):
    """A Cell, or its like on a GPU."""

    address: int


class Cell:
    def __init__(self, array: np.ndarray | None = None) -> None:
        self.pointer = ctypes.c_void_p()
        self.address = ctypes.addressof(self.pointer)  # of the pointer, not of the array
        self.array = np.empty(0) if array is None else array
        self.point_at(self.array)

    @staticmethod
    def of_size(size: int) -> "Cell":
        return Cell(reserve(size))

    def point_at(self, array: np.ndarray) -> None:
        self.array = array  # keeps it alive
        self.pointer.value = address_of(array)
