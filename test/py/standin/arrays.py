"""An array library on the stand-in's GPUs. Like CuPy, it speaks DLPack. It also imitates torch's CUDA tensors."""

import math

import numpy as np
import torch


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

    def tensor(self, values, device=0):
        """Like `asarray`, for torch."""
        return Tensor.of(self.asarray(values.numpy(), device))


class Tensor(torch.Tensor):
    """As far as the runtime looks, it is on a GPU. PyTorch's own operations on it wait for the library's stream."""

    is_cuda = True

    @staticmethod
    def of(array):
        tensor = torch.from_numpy(array.memory).as_subclass(Tensor)
        tensor.array = array
        return tensor

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        array = getattr(arguments[0], "array", None)
        if array and function.__name__ in ("numpy", "copy_", "contiguous"):
            array.library.streams[array.device].mark()()
        result = super().__torch_function__(function, types, arguments, options or {})
        if array and isinstance(result, Tensor):
            result.array = array
            if function.__name__ == "contiguous":
                return array.library.tensor(result, array.device)
        return result

    def get_device(self):
        return self.array.device

    def new_empty(self, shape, dtype):
        """Like a block from PyTorch's cache, its memory may still be in use by earlier work on the stream."""
        return self.array.library.tensor(torch.zeros(shape, dtype=dtype), self.array.device)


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
