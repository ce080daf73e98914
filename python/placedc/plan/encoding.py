"""Weights that are stored in fewer bits than the model has them in."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from placedc import dtypes
from placedc.errors import PlacedError

Precision = Literal["bf16", "int8"]


def stored_dtype(precision: Precision) -> dtypes.DType:
    return dtypes.BFLOAT16 if precision == "bf16" else dtypes.INT8


def scale_key(key: str) -> str:
    """Of the plan's own weight that holds an int8 weight's scales."""
    return f"{key}:scale"


class Part(NamedTuple):
    """One of the arrays that an encoded weight is stored as."""

    shape: tuple[int, ...]
    dtype: dtypes.DType
    channel: int  # its dimension with a position for each of the weight's channels


class Encoding(NamedTuple):
    """int8 is symmetric, with an f32 scale for each position along `channel`: a column of the matmul's result."""

    precision: Precision
    channel: int
    dtype_name: str  # in the model

    @property
    def stored_dtype(self) -> dtypes.DType:
        return stored_dtype(self.precision)

    def parts(self, key: str, shape: tuple[int, ...]) -> dict[str, Part]:
        """What a weight of this shape is stored as, by key. `encode` and `decode` take any run of whole channels."""
        parts = {key: Part(shape, self.stored_dtype, self.channel)}
        if self.precision == "int8":
            parts[scale_key(key)] = Part((shape[self.channel],), dtypes.FLOAT32, 0)
        return parts

    def encode(self, key: str, weight: np.ndarray, error: type[PlacedError]) -> dict[str, np.ndarray]:
        """What is stored, by key."""
        if self.precision == "bf16":
            return {key: weight.astype(dtypes.BFLOAT16)}
        wide = weight.astype(np.float32, copy=False)
        scale = np.abs(wide).max(self._others(weight), keepdims=True, initial=0) / np.float32(127)
        if not np.isfinite(scale).all():
            raise error(f"the weight {key} holds an infinity or a NaN, which int8 cannot")
        steps = np.rint(wide / np.where(scale == 0, 1, scale)).clip(-127, 127)
        return {key: steps.astype(np.int8), scale_key(key): scale.reshape(-1)}

    def decode(self, key: str, stored: Callable[[str], np.ndarray]) -> np.ndarray:
        weight = stored(key)
        if self.precision == "int8":
            weight = weight * np.expand_dims(stored(scale_key(key)), self._others(weight))
        return weight.astype(dtypes.named(self.dtype_name), copy=False)

    def _others(self, weight: np.ndarray) -> tuple[int, ...]:
        return tuple(dim for dim in range(weight.ndim) if dim != self.channel)
