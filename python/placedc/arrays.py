"""Aligned host memory, and torch tensors seen as arrays without importing torch."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placedc import dtypes
from placedc.dtypes import UINT8, DType
from placedc.errors import InputError
from placedc.sizes import ceil_div

ALIGNMENT = 64  # a cache line, and the widest vector
HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000  # so that a block may be larger than the memory, as one for the bounds of a size can be
# Looked up once, because they are a large part of a small call.
_empty, _ndarray = np.empty, np.ndarray
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return ceil_div(size, multiple) * multiple


def empty(shape: Sequence[int], dtype: DType, size: int) -> tuple[np.ndarray, int]:
    """An aligned array of `size` bytes and its address. It is from the heap, whose pages are usually in already."""
    raw = _empty(size + ALIGNMENT, UINT8)
    address = ctypes.addressof(_first_byte(raw))
    skipped = -address % ALIGNMENT
    return _ndarray(shape, dtype, raw, skipped), address + skipped


def reserve(size: int) -> np.ndarray:
    """Zeroed bytes to keep for long. Large blocks get huge pages, and cost nothing until they are touched."""
    if size < HUGE_PAGE // 2:
        return _aligned(np.zeros(size + ALIGNMENT, np.uint8), size, ALIGNMENT)
    block = mmap.mmap(-1, round_up(size, HUGE_PAGE) + HUGE_PAGE, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return _aligned(prefer_huge_pages(block), size, HUGE_PAGE)


def prefer_huge_pages(block: mmap.mmap) -> np.ndarray:
    """Its bytes."""
    with contextlib.suppress(OSError):  # a kernel without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(block, np.uint8)


def address_of(array: np.ndarray) -> int:
    """Of a dense array. NumPy's own way takes a microsecond, which is a large part of a small call."""
    try:
        return ctypes.addressof(_first_byte(array))
    except (TypeError, ValueError):  # it is read-only, empty or of bfloat16
        return array.ctypes.data


def why_unwritable(array: np.ndarray) -> str:
    """Empty if each of its elements can be given a value of its own."""
    return why_unwritable_strides(array.shape, array.strides) if array.flags.writeable else "read-only"


def why_unwritable_strides(shape: Sequence[int], strides: Sequence[int]) -> str:
    repeats = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    return "expanded: pass a copy" if repeats and all(shape) else ""


def _aligned(raw: np.ndarray, size: int, alignment: int) -> np.ndarray:
    start = -address_of(raw) % alignment
    return raw[start : start + size]


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_to_numpy(tensor: Any) -> np.ndarray:
    """Shares the tensor's memory if that is on the host."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(dtypes.BFLOAT16)
    return tensor.numpy(force=True)


def numpy_to_torch(array: np.ndarray) -> Any:
    """Shares the array's memory. The caller has given us a tensor, so torch is loaded."""
    torch = sys.modules["torch"]
    if dtypes.is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_array(value: object) -> np.ndarray:
    return torch_to_numpy(value) if is_torch_tensor(value) else np.asarray(value)


def as_host_array(value: Any, name: str) -> np.ndarray:
    """Unlike `as_array`, it takes only what is an array already."""
    if is_torch_tensor(value) or isinstance(value, np.ndarray | np.generic):
        return as_array(value)
    if not hasattr(value, "__dlpack__"):
        kinds = "a NumPy array, a torch tensor, a GlobalTensor or a DLPack array"
        raise InputError(f"`{name}` must be {kinds}, not a {type(value).__name__}")
    return np.from_dlpack(value)


def without_loss(array: np.ndarray, dtype: DType, name: str, error: type[Exception]) -> np.ndarray:
    """A copy of `array` as `dtype`, if that changes no value."""
    with np.errstate(invalid="ignore", over="ignore"):
        if array.dtype.kind in "biuf" or dtypes.is_bfloat16(array.dtype):
            converted = array.astype(dtype)
            if array.dtype == dtype or (dtypes.is_float(array.dtype) and dtypes.accumulator(array.dtype) == dtype):
                return converted
            # Between signed and unsigned, a value wraps round on the way back too.
            is_kept = (converted.astype(array.dtype) == array) & ((converted < 0) == (array < 0))
            if (is_kept | (converted != converted)).all():
                return converted
    raise error(f"{name} is {array.dtype}, and cannot become {dtype} without loss")
