"""Weights that are stored in fewer bits than the model has them in."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, Protocol, get_args, runtime_checkable

import numpy as np

from placedc import dtypes
from placedc.arrays import without_loss
from placedc.errors import PlacedError
from placedc.plan.block_format import BlockFormat
from placedc.plan.rounding import can_round, largest_weight, round_blocks, round_channels

Precision = Literal["bf16", "int8", "w8a8", "int4"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
NarrowForm = BlockFormat | Literal["bf16", "f16"]
_HALVES = {"bf16": "bfloat16", "f16": "float16"}  # by name, since bfloat16 takes a slow import

# Rounding makes a dozen passes over its weights, so it takes as many at a time as stay in the second-level cache.
PIECE = 1 << 17


@runtime_checkable
class NarrowArray(Protocol):
    """A lazy array that a plan should store as its file does, and not as the floats that it gives."""

    @property
    def narrow_form(self) -> NarrowForm | None: ...

    def words(self, rows: slice) -> np.ndarray:
        """If that form is blocks, which lie along the rows of a matrix."""


def narrow_forms(weights: object) -> dict[str, NarrowForm]:
    """By name, those of weights as a user gives them."""
    items = weights.items() if isinstance(weights, dict) else ()
    return {name: x.narrow_form for name, x in items if isinstance(x, NarrowArray) and x.narrow_form}


def has_blocks(forms: Mapping[str, NarrowForm]) -> bool:
    return any(isinstance(form, BlockFormat) for form in forms.values())


def rounds_activations(precision: object, forms: Mapping[str, NarrowForm]) -> bool:
    """To int8 for matmuls, and to bf16 for attention and its cache."""
    return precision in ("w8a8", "int4") or has_blocks(forms)


def scale_key(key: str) -> str:
    """Of the plan's own weight that holds a weight's scale for each channel."""
    return f"{key}:scale"


class Part(NamedTuple):
    """One of the arrays that an encoded weight is stored as."""

    shape: tuple[int, ...]
    dtype: dtypes.DType
    channel: int  # its dimension with a position for each of the weight's channels


class Encoding(NamedTuple):
    """A weight is stored as bf16, f16 or int8, or as the int32 words of a `format`, whose blocks lie along `depth`.

    A position along `channel` is a column of the matmul's result. Each is encoded by itself, so `encode` and `decode`
    take any piece of a weight that is cut along that dimension.
    """

    precision: Precision | Literal["f16"]
    channel: int
    dtype_name: str  # in the model
    depth: int = 0
    format: BlockFormat | None = None

    @property
    def stored_dtype(self) -> dtypes.DType:
        return dtypes.INT32 if self.format else dtypes.named(_HALVES.get(self.precision, "int8"))

    @property
    def has_channel_scales(self) -> bool:
        """They are f32, and a weight of their own."""
        return not self.format.run if self.format else self.precision not in _HALVES

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._rescaled(shape, self.format.block, self.format.words) if self.format else shape

    def model_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        return self._rescaled(stored, self.format.words, self.format.block) if self.format else stored

    def fits(self, stored: tuple[int, ...]) -> bool:
        """Whether a weight can be stored in this shape."""
        dims = range(len(stored))
        if not self.format:
            return self.channel in dims
        are_apart = self.channel in dims and self.depth in dims and self.channel != self.depth
        return are_apart and self.format.is_sound and stored[self.depth] % self.format.words == 0

    def parts(self, key: str, shape: tuple[int, ...]) -> dict[str, Part]:
        """What a weight of this shape is stored as, by key."""
        parts = {key: Part(self.stored_shape(shape), self.stored_dtype, self.channel)}
        if self.has_channel_scales:
            parts[scale_key(key)] = Part((shape[self.channel],), dtypes.FLOAT32, 0)
        return parts

    def encode(self, key: str, weight: np.ndarray, error: type[PlacedError]) -> dict[str, np.ndarray]:
        """What is stored, by key."""
        if self.precision == "f16":  # no precision asks for it, so it must not round
            return {key: without_loss(weight, dtypes.FLOAT16, f"the weight {key}", error)}
        if self.precision == "bf16":
            return {key: weight.astype(dtypes.BFLOAT16)}
        if self.format and not can_round(self.format):
            raise error(f"the weight {key} was compiled from a quantised file, and takes only values in its format")
        stored = np.empty(self.stored_shape(weight.shape), self.stored_dtype)
        scales = np.empty(weight.shape[self.channel], np.float32)
        source, target = self._by_channel(weight), self._by_channel(stored)
        step = max(PIECE // max(math.prod(source.shape[1:]), 1), 1)

        def encode_piece(start: int) -> None:
            piece = source[start : start + step].astype(np.float32, order="C", copy=False)
            if not np.isfinite(peak := np.abs(piece).max(initial=0)):
                raise error(f"the weight {key} holds an infinity or a NaN, which {self.precision} cannot")
            if self.format and peak > largest_weight(self.format):
                raise error(f"the weight {key} holds {peak:g}, which is too large for {self.precision}")
            codes, piece_scales = self._round(piece.reshape(len(piece), -1))
            target[start : start + step] = codes.reshape(len(piece), *target.shape[1:])
            scales[start : start + step] = piece_scales

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(encode_piece, range(0, len(source), step)))
        return {key: stored, scale_key(key): scales} if self.has_channel_scales else {key: stored}

    def decode(self, key: str, stored: Callable[[str], np.ndarray]) -> np.ndarray:
        weight = self.format.dequantize(stored(key), self.depth) if self.format else stored(key)
        if self.has_channel_scales:
            others = [dim for dim in range(weight.ndim) if dim != self.channel]
            weight = weight * np.expand_dims(stored(scale_key(key)), others)
        return weight.astype(dtypes.named(self.dtype_name), order="C", copy=False)

    def _round(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if not self.format:
            return round_channels(rows)
        numbers, scales = round_blocks(rows, self.format)
        return self.format.pack(numbers), scales

    def _by_channel(self, weight: np.ndarray) -> np.ndarray:
        """A view with the channels first, and the blocks last."""
        if self.format:
            return np.moveaxis(weight, (self.channel, self.depth), (0, -1))
        return np.moveaxis(weight, self.channel, 0)

    def _rescaled(self, shape: tuple[int, ...], old: int, new: int) -> tuple[int, ...]:
        return tuple(size // old * new if dim == self.depth else size for dim, size in enumerate(shape))


def coarsest_precision(encodings: Iterable[Encoding]) -> Precision | None:
    used = {encoding.precision for encoding in encodings}
    return next((precision for precision in reversed(PRECISIONS) if precision in used), None)
