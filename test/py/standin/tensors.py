"""Torch tensors on the stand-in's GPUs."""

import torch


class Tensor(torch.Tensor):
    """As far as the runtime looks, it is on a GPU. PyTorch's own operations on it wait for the library's stream."""

    is_cuda = True

    @staticmethod
    def of(library, values, device=0):
        """The values only arrive once something waits for the library's stream."""
        array = library.asarray(values.numpy(), device)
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
                return Tensor.of(array.library, result, array.device)
        return result

    def get_device(self):
        return self.array.device

    def new_empty(self, shape, dtype):
        """Like a block from PyTorch's cache, its memory may still be in use by earlier work on the stream."""
        return Tensor.of(self.array.library, torch.zeros(shape, dtype=dtype), self.array.device)
