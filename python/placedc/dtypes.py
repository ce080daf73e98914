"""The element types of tensors, as NumPy dtypes.

NumPy has bfloat16 from ml_dtypes, whose import takes longer than loading a model. So a process that never asks for
`BFLOAT16` or for `named("bfloat16")` does without it.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

DType = np.dtype[Any]

FLOAT64, FLOAT32, FLOAT16 = np.dtype("float64"), np.dtype("float32"), np.dtype("float16")
INT64, INT32, INT16, INT8 = np.dtype("int64"), np.dtype("int32"), np.dtype("int16"), np.dtype("int8")
UINT8, BOOL = np.dtype("uint8"), np.dtype("bool")

# NumPy and torch agree on these.
NAMES = ("float64", "float32", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")

if TYPE_CHECKING:
    BFLOAT16: DType
else:

    def __getattr__(name: str) -> DType:
        if name != "BFLOAT16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return named("bfloat16")


@functools.cache
def named(name: str) -> DType:
    """Raises KeyError unless the name is one of NAMES."""
    if name not in NAMES:
        raise KeyError(name)
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64, FLOAT16) or is_bfloat16(dtype)


def accumulator(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype == FLOAT16 or is_bfloat16(dtype) else dtype


def identity(combiner: str, dtype: DType) -> float | int:
    """The value that a sum, prod, max or min leaves its other operand unchanged with."""
    if combiner in ("sum", "prod"):
        return int(combiner == "prod")
    if is_float(dtype):
        return -np.inf if combiner == "max" else np.inf
    if dtype == BOOL:
        return int(combiner == "min")
    return np.iinfo(dtype).min if combiner == "max" else np.iinfo(dtype).max
