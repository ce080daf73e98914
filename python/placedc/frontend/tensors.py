"""The edge between PyTorch's tensors and NumPy's arrays."""

from collections.abc import Hashable

import numpy as np
import torch

from placedc import dtypes
from placedc.arrays import numpy_to_torch, torch_to_numpy
from placedc.dtypes import DType
from placedc.errors import CompileError
from placedc.layout import Shape
from placedc.layout.limits import shape_problem
from placedc.sizes import upper


def dtype_from(dtype: torch.dtype) -> DType | None:
    """None if the dialect has no such type."""
    name = str(dtype).removeprefix("torch.")
    return dtypes.named(name) if name in dtypes.NAMES else None


def element_of(tensor: torch.Tensor, name: str, shape: Shape | None = None) -> DType:
    """The dtype of a weight or an input. `shape` is for one whose sizes vary."""
    dtype = dtype_from(tensor.dtype)
    if dtype is None:
        raise CompileError(f"`{name}` has the dtype {tensor.dtype}; supported are {', '.join(dtypes.NAMES)}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CompileError(f"`{name}` is a sparse or nested tensor; only dense ones are supported")
    if problem := shape_problem(tensor.shape if shape is None else list(map(upper, shape))):
        raise CompileError(f"`{name}` {problem}")
    return dtype


def type_text(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A copy, whatever the array's strides and byte order."""
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return numpy_to_torch(np.array(array, native, order="C"))


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for views of one allocation, even on the meta device, where there are no addresses."""
    return tensor.untyped_storage()._cdata


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are tied."""
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if storage_of(a) != storage_of(b):
        return False
    return not a.is_cpu or np.shares_memory(torch_to_numpy(a), torch_to_numpy(b))
