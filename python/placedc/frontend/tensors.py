"""The edge between PyTorch's tensors and NumPy's arrays."""

from collections.abc import Hashable

import numpy as np
import torch

from placedc import dtypes
from placedc.dtypes import DType
from placedc.errors import CompileError


def dtype_from(dtype: torch.dtype) -> DType | None:
    """None if the dialect has no such type."""
    return dtypes.BY_NAME.get(str(dtype).removeprefix("torch."))


def element_of(tensor: torch.Tensor, name: str) -> DType:
    """The dtype of a weight or an input."""
    dtype = dtype_from(tensor.dtype)
    if dtype is None:
        raise CompileError(f"`{name}` has the dtype {tensor.dtype}; supported are {', '.join(dtypes.BY_NAME)}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CompileError(f"`{name}` is a sparse or nested tensor; only dense ones are supported")
    return dtype


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares the tensor's memory if that is on the host."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(dtypes.BFLOAT16)
    return tensor.numpy(force=True)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A copy, whatever the array's strides and byte order."""
    if array.dtype == dtypes.BFLOAT16:
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for views of one allocation, even on the meta device, where there are no addresses."""
    return tensor.untyped_storage()._cdata


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are tied."""
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
