"""The caller's own arrays on a GPU: torch tensors, and whatever speaks DLPack."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from placedc import dtypes
from placedc.arrays import is_torch_tensor, numpy_to_torch, torch_to_numpy
from placedc.dtypes import DType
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


class DeviceArray:
    owner: Any
    gpu: Gpu
    stream: int | None  # on which the owner may have work under way that the GPU's own stream does not wait for yet
    address: int
    shape: tuple[int, ...]
    dtype: DType
    is_dense: bool

    @property
    def strides(self) -> Sequence[int]:
        raise NotImplementedError

    def new(self, shape: tuple[int, ...], dtype: DType) -> "DeviceArray | None":
        """From the same library and on the same GPU, so that the caller's allocator owns the results."""
        raise NotImplementedError

    def dense(self) -> "DeviceArray":
        """With the same values, if its library can do that. It lasts as long as this one."""
        return self

    @property
    def span(self) -> range:
        """The addresses from its lowest byte to its highest."""
        if not math.prod(self.shape):
            return range(self.address, self.address)
        reach = [(size - 1) * step * self.dtype.itemsize for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(x, 0) for x in reach), sum(max(x, 0) for x in reach)
        return range(self.address + low, self.address + high + self.dtype.itemsize)

    def read(self) -> np.ndarray:
        """A copy on the host."""
        raise NotImplementedError

    def copy_(self, values: np.ndarray) -> None:
        raise NotImplementedError


def device_array(value: Any, open_gpu: Callable[[int], Gpu]) -> DeviceArray | None:
    """If `value` is on a GPU."""
    if is_torch_tensor(value):
        return TorchArray(value, open_gpu(value.get_device())) if value.is_cuda else None
    if not (hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")):
        return None
    kind, ordinal = value.__dlpack_device__()
    return DlpackArray(value, open_gpu(ordinal)) if kind == kDLCUDA else None


@functools.cache
def _dtype_named(name: object) -> DType:
    if (name := str(name).removeprefix("torch.")) not in dtypes.NAMES:
        raise TypeError(f"its dtype ({name}) is not supported")
    return dtypes.named(name)


@functools.cache
def _torch_dtype(dtype: DType) -> object:
    return getattr(sys.modules["torch"], dtype.name)


def _current_stream(ordinal: int) -> int:
    torch = sys.modules["torch"]
    if raw := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # the public way builds an object, which is slow
        return raw(ordinal)
    return torch.cuda.current_stream(ordinal).cuda_stream


class TorchArray(DeviceArray):
    """PyTorch's export to DLPack makes a stream object and an event each time, which a short call would feel."""

    def __init__(self, owner: Any, gpu: Gpu) -> None:
        self.owner, self.gpu, self.stream = owner, gpu, _current_stream(gpu.ordinal)
        self.address, self.shape, self.dtype = owner.data_ptr(), owner.shape, _dtype_named(owner.dtype)
        self.is_dense = owner.is_contiguous() and not owner.is_neg()
        if not self.address and owner.numel():
            raise TypeError(f"a {type(owner).__name__} has no memory of its own")

    @property
    def strides(self) -> Sequence[int]:
        return self.owner.stride()

    def new(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        return TorchArray(self.owner.new_empty(shape, dtype=_torch_dtype(dtype)), self.gpu)

    def dense(self) -> DeviceArray:
        if self.is_dense:
            return self
        self._copy = TorchArray(self.owner.detach().resolve_neg().contiguous(), self.gpu)
        return self._copy

    def read(self) -> np.ndarray:
        return torch_to_numpy(self.owner)

    def copy_(self, values: np.ndarray) -> None:
        self.owner.detach().copy_(numpy_to_torch(values))


class DlpackArray(DeviceArray):
    def __init__(self, owner: Any, gpu: Gpu) -> None:
        self.owner, self.gpu, self.stream = owner, gpu, None
        # The capsule is never consumed, so it keeps the memory, and lets go of it when it is dropped.
        self._capsule = owner.__dlpack__(stream=gpu.stream)
        tensor = DLTensor.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        kind = _KINDS.get(tensor.code, f"code {tensor.code}, bits ")
        name = kind if kind == "bool" else f"{kind}{tensor.bits}"
        self.dtype = _dtype_named(name if tensor.lanes == 1 else f"{name} x {tensor.lanes}")
        self.address, self.shape = (
            (tensor.data or 0) + tensor.byte_offset,
            tuple(tensor.shape[dim] for dim in range(tensor.ndim)),
        )
        dense = [math.prod(self.shape[dim + 1 :]) for dim in range(tensor.ndim)]
        self._strides = tensor.strides[: tensor.ndim] if tensor.strides else dense
        steps = zip(self.shape, self._strides, dense, strict=True)
        self.is_dense = all(size == 1 or stride == wanted for size, stride, wanted in steps)

    @property
    def strides(self) -> Sequence[int]:
        return self._strides

    def new(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray | None:
        """DLPack only lends memory. New arrays take the array API, which not every library has, nor for every dtype."""
        if not (hasattr(self.owner, "__array_namespace__") and hasattr(self.owner, "device")):
            return None
        if not hasattr(library := self.owner.__array_namespace__(), dtype.name):
            return None
        return DlpackArray(library.empty(shape, dtype=getattr(library, dtype.name), device=self.owner.device), self.gpu)

    def read(self) -> np.ndarray:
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
