"""An array library on the stand-in's GPUs. Like CuPy, it speaks DLPack."""

import math

import numpy as np


class Arrays:
    def __init__(self, driver):
        self.driver, self.streams = driver, driver.default_streams

    def __getattr__(self, name):
        return np.dtype(name)

    def empty(self, shape, dtype, device):
        size = math.prod(shape) * dtype.itemsize
        memory, _ = self.driver.blocks[self.driver.allocate(max(size, 1), device)]
        return Array(self, memory[:size].view(dtype).reshape(shape), device)

    def asarray(self, values, device=0):
        """The values only arrive once something waits for the library's stream."""
        array = self.empty(values.shape, values.dtype, device)
        self.streams[device].add(lambda: np.copyto(array.memory, values))
        return array


class Array:
    def __init__(self, library, memory, device):
        self.library, self.memory, self.device = library, memory, device

    def __getitem__(self, index):
        return Array(self.library, self.memory[index], self.device)

    def __array_namespace__(self):
        return self.library

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream):
        consumer = self.library.driver.objects[stream]
        assert consumer.gpu == self.device
        consumer.add(self.library.streams[self.device].mark())
        return self.memory.__dlpack__()  # NumPy's own export, whose device field the runtime does not read
