"""Buffers whose addresses are looked up at each use, so that they can change between calls."""

import ctypes
from dataclasses import dataclass, field

import numpy as np

from placedc.arrays import address_of, reserve
from placedc.plan.program import Place, Program, Space


class Buffer:
    def __init__(self, array: np.ndarray) -> None:
        self.pointer = ctypes.c_void_p()
        self.hold(array)

    @property
    def address(self) -> int:
        return self.pointer.value or 0

    def hold(self, array: np.ndarray) -> None:
        """From now on the buffer has this array's bytes."""
        self.array, self.pointer.value = array, address_of(array)


class Memory:
    """The host's. A GPU has its own."""

    def allocate(self, size: int) -> Buffer:
        return Buffer(reserve(size))

    def constant(self, array: np.ndarray) -> Buffer:
        return Buffer(array)


HOST = Memory()


@dataclass
class Binding:
    """One worker's program, and the memory that its places stand for."""

    worker: int
    program: Program
    position: int  # of the worker in the program's class
    buffers: dict[Space, list[Buffer]] = field(default_factory=dict)
    received: list[tuple[Buffer, int]] = field(default_factory=list)  # where the transport has put each piece

    def locate(self, place: Place) -> tuple[Buffer, int]:
        """The buffer, and the offset into it."""
        if place.space == "received":
            buffer, start = self.received[place.number]
            return buffer, start + place.offset
        return self.buffers[place.space][place.number], place.offset
