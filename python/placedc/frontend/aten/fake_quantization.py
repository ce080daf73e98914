"""Fake quantization: floats rounded to a grid of integers, as quantization-aware training does.

Each op also gives a mask of the elements that were not clamped, by which autograd multiplies the gradient.
"""

import math

from placedc import dtypes
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers
from placedc.frontend.value import Operand, Value, apply, as_value, where

_SMALLEST_SCALE = 6.1e-5  # of the fused observer
_SCALE_OF_ZEROS = 0.1


def _steps(x: Value, scale: Value, zero: Value) -> Value:
    """The nearest point of the grid, before clamping."""
    x, inverse = x.wide(), 1 / scale.cast(dtypes.FLOAT32)
    if not zero.is_float:
        return apply("round", x * inverse.cast(x.dtype)) + zero.cast(x.dtype)
    # A fractional zero point is added first, in a fused multiply-add.
    exact = x.cast(dtypes.FLOAT64) * inverse.cast(dtypes.FLOAT64) + zero.cast(dtypes.FLOAT64)
    return apply("round", exact.cast(dtypes.FLOAT32)).cast(x.dtype)


def _rounded(x: Value, scale: Value, zero: Value, low: int, high: int) -> tuple[Value, Value]:
    steps = _steps(x, scale, zero)
    clamped = where(steps >= low, steps.min(high), low)  # as in PyTorch, a NaN becomes the lowest value
    result = (clamped - zero.cast(steps.dtype)) * scale.cast(dtypes.FLOAT32).cast(steps.dtype)
    return result, (steps >= low) & (steps <= high)


def _if_enabled(is_enabled: Value, x: Value, result: Value, mask: Value) -> tuple[Value, Value]:
    return where(is_enabled, result, x.wide()), mask | ~is_enabled


def _flag(x: Value) -> Value:
    return x.reshape(()).ne(0)


@lowers(aten.fake_quantize_per_tensor_affine_cachemask)
def per_tensor(call: Call, x: Value, scale: Operand, zero: Operand, low: int, high: int) -> tuple[Value, Value]:
    scale, zero = as_value(scale, dtypes.FLOAT32), as_value(zero, dtypes.INT64)
    result, mask = _rounded(x, scale.reshape(()), zero.reshape(()), low, high)
    return result.cast(dtypes.FLOAT32).cast(result.dtype), mask  # PyTorch's kernel works in float32, even for float64


@lowers(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def per_tensor_if_enabled(
    call: Call, x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int
) -> tuple[Value, Value]:
    return _if_enabled(_flag(enabled), x, *per_tensor(call, x, scale, zero, low, high))


@lowers(aten.fake_quantize_per_channel_affine_cachemask)
def per_channel(call: Call, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int) -> tuple[Value, Value]:
    if not zero.is_float:
        call.check((zero >= low) & (zero <= high), f"a zero point is outside [{low}, {high}]")
    return _rounded(x, scale.broadcast(x.shape, [axis]), zero.broadcast(x.shape, [axis]), low, high)


@lowers(aten._fused_moving_avg_obs_fq_helper_functional)
def observed(
    call: Call,
    x: Value,
    observes: Value,
    quantizes: Value,
    least: Value,
    most: Value,
    scale: Value,
    zero: Value,
    rate: float,
    low: int,
    high: int,
    axis: int,
    is_per_channel: bool,
    is_symmetric: bool,
) -> list[Value]:
    """Follows the range of `x` with a moving average, fits the grid to that range, and rounds `x` to the grid."""
    if is_per_channel and least.size != x.shape[axis]:
        raise Unsupported("an observer that has yet to size its buffers; call the model once before compiling it")
    dims = x.others([axis]) if is_per_channel else range(x.ndim)
    least, most = (
        where(_flag(observes), _averaged(old, x.reduce(combiner, dims).cast(old.dtype), rate), old)
        for old, combiner in ((least, "min"), (most, "max"))
    )
    fitted = _fitted_grid(least, most, low, high, is_symmetric)
    scale, zero = (
        where(_flag(quantizes), new.cast(old.dtype).reshape(old.shape), old)
        for new, old in zip(fitted, (scale, zero), strict=True)
    )
    if is_per_channel:
        rounded = _rounded(x, scale.broadcast(x.shape, [axis]), zero.broadcast(x.shape, [axis]), low, high)
    else:
        rounded = per_tensor(call, x, scale, zero, low, high)
    return [*_if_enabled(_flag(quantizes), x, *rounded), least, most, scale, zero]


def _averaged(old: Value, new: Value, rate: float) -> Value:
    """An average starts as an infinity."""
    return where(apply("abs", old).eq(math.inf), new, old + (new - old) * rate)


def _fitted_grid(least: Value, most: Value, low: int, high: int, is_symmetric: bool) -> tuple[Value, Value]:
    """The scale and zero point of a grid that covers the range and has 0 on it."""
    least, most = least.cast(dtypes.FLOAT32).min(0), most.cast(dtypes.FLOAT32).max(0)
    is_centred = (least < 0) & (most > 0) & is_symmetric
    half = (high - low) // 2
    step = (least / -(half + 1)).max(most / half)
    least, most = where(is_centred, step * -(half + 1), least), where(is_centred, step * half, most)
    least, most = least.cast(dtypes.FLOAT64), most.cast(dtypes.FLOAT64)
    scale = ((most - least) / (high - low)).cast(dtypes.FLOAT32)
    scale = where((1 / scale).eq(math.inf), _SCALE_OF_ZEROS, scale)
    # Raising a tiny scale stretches the range with it, and so leaves the zero point where it is.
    zero = where(is_centred, (low + high) / 2, low - least / scale.cast(dtypes.FLOAT64))
    return scale.max(_SMALLEST_SCALE), apply("round", zero.max(low).min(high))
