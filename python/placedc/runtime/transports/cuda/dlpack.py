"""The caller's own arrays on a GPU, seen through DLPack."""

import ctypes
import math
import sys
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from placedc import dtypes
from placedc.arrays import is_torch_tensor
from placedc.dtypes import DType
from placedc.layout import Shape
from placedc.runtime.transports.cuda.gpu import Gpu

kDLCUDA = 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}  # by DLDataTypeCode

_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that holds `value`, if one does."""
    if is_torch_tensor(value):
        return value.device.index if value.is_cuda else None
    if not (hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")):
        return None
    kind, ordinal = value.__dlpack_device__()
    return ordinal if kind == kDLCUDA else None


def can_make(model: Any, dtype: DType) -> bool:
    """DLPack only lends memory. New arrays take the array API, which not every library has, nor for every dtype."""
    if is_torch_tensor(model):
        return True
    has_api = hasattr(model, "__array_namespace__") and hasattr(model, "device")
    return has_api and hasattr(model.__array_namespace__(), dtype.name)


def empty_like(model: Any, shape: Shape, dtype: DType) -> Any:
    """A new array from the library that `model` is from, on its GPU. So the caller's allocator owns the results."""
    if is_torch_tensor(model):
        return model.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
    library = model.__array_namespace__()
    return library.empty(shape, dtype=getattr(library, dtype.name), device=model.device)


class DeviceArray:
    """Later work on the GPU's stream waits for whatever the owner has under way on the array."""

    def __init__(self, owner: Any, gpu: Gpu) -> None:
        self.owner, self.gpu = owner, gpu
        # The capsule is never consumed, so it keeps the memory, and lets go of it when it is dropped.
        if is_torch_tensor(owner):
            with sys.modules["torch"].cuda.device_of(owner):
                self._capsule = owner.detach().__dlpack__(stream=gpu.stream)
        else:
            self._capsule = owner.__dlpack__(stream=gpu.stream)
        tensor = DLTensor.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        kind = _KINDS.get(tensor.code, f"code {tensor.code}, bits ")
        name = kind if kind == "bool" else f"{kind}{tensor.bits}"
        if name not in dtypes.NAMES or tensor.lanes != 1:
            raise TypeError(f"its dtype ({name}) is not supported")
        self.dtype, self.address = dtypes.named(name), (tensor.data or 0) + tensor.byte_offset
        self.shape: Shape = tuple(tensor.shape[dim] for dim in range(tensor.ndim))
        dense = [math.prod(self.shape[dim + 1 :]) for dim in range(tensor.ndim)]
        self._strides = tensor.strides[: tensor.ndim] if tensor.strides else dense
        steps = zip(self.shape, self._strides, dense, strict=True)
        self.is_dense = all(size == 1 or stride == wanted for size, stride, wanted in steps)

    @property
    def span(self) -> range:
        """The addresses from its lowest byte to its highest."""
        if not math.prod(self.shape):
            return range(self.address, self.address)
        reach = [(size - 1) * step * self.dtype.itemsize for size, step in zip(self.shape, self._strides, strict=True)]
        low, high = sum(min(x, 0) for x in reach), sum(max(x, 0) for x in reach)
        return range(self.address + low, self.address + high + self.dtype.itemsize)

    def read(self) -> np.ndarray:
        """A copy on the host."""
        return self._view(self._download())

    def copy_(self, values: np.ndarray) -> None:
        memory = np.empty(len(self.span), np.uint8) if self.is_dense else self._download()
        self._view(memory)[...] = values
        self.gpu.upload(self.span.start, memory)
        self.gpu.synchronize()

    def _download(self) -> np.ndarray:
        self.gpu.download(memory := np.empty(len(self.span), np.uint8), self.span.start)
        self.gpu.synchronize()
        return memory

    def _view(self, memory: np.ndarray) -> np.ndarray:
        strides = [stride * self.dtype.itemsize for stride in self._strides]
        return np.ndarray(self.shape, self.dtype, memory.data, self.address - self.span.start, strides)
