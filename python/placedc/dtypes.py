"""The element types of tensors, as NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

FLOAT64, FLOAT32, FLOAT16 = np.dtype("float64"), np.dtype("float32"), np.dtype("float16")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INT64, INT32, INT16, INT8 = np.dtype("int64"), np.dtype("int32"), np.dtype("int16"), np.dtype("int8")
UINT8, BOOL = np.dtype("uint8"), np.dtype("bool")

FLOATS: tuple[DType, ...] = (FLOAT64, FLOAT32, BFLOAT16, FLOAT16)
# NumPy and torch agree on these names.
BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in (*FLOATS, INT64, INT32, INT16, INT8, UINT8, BOOL)}


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def accumulator(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return FLOAT32 if dtype in (BFLOAT16, FLOAT16) else dtype


def identity(combiner: str, dtype: DType) -> float | int:
    """The value that a sum, prod, max or min leaves its other operand unchanged with."""
    if combiner in ("sum", "prod"):
        return int(combiner == "prod")
    if is_float(dtype):
        return -np.inf if combiner == "max" else np.inf
    if dtype == BOOL:
        return int(combiner == "min")
    return np.iinfo(dtype).min if combiner == "max" else np.iinfo(dtype).max
