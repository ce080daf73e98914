"""The `quantized_decomposed` ops, which PT2E writes: integer tensors, with their scales and zero points beside them.

Each rounds where PyTorch's does, in the same type, since one rounding elsewhere is a whole step of the grid.
"""

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed  # defines the ops

from placedc import dtypes
from placedc.dtypes import DType
from placedc.frontend.aten.table import Call, lowers
from placedc.frontend.value import Operand, Value, apply, as_value, full, where
from placedc.sizes import static

quantized = torch.ops.quantized_decomposed


def _promoted(*values: Value) -> DType:
    """The widest of their floating-point types, and at least float32."""
    return dtypes.FLOAT64 if any(x.dtype == dtypes.FLOAT64 for x in values) else dtypes.FLOAT32


def _clamped(x: Value, low: Operand, high: Operand) -> Value:
    return x.max(_number(low, x.dtype)).min(_number(high, x.dtype))


def _number(x: Operand, dtype: DType) -> Value:
    """A number may come as a tensor of one element, with any number of dimensions."""
    return as_value(x, dtype).reshape(())


@lowers(quantized.quantize_per_tensor)
def quantize(call: Call, x: Value, scale: Operand, zero: Operand, low: Operand, high: Operand) -> Value:
    x = x.wide()
    inverse = (1 / _number(scale, dtypes.FLOAT64)).cast(x.dtype)
    return _saturated(call, apply("round", x * inverse) + _number(zero, x.dtype), low, high)


def _saturated(call: Call, steps: Value, low: Operand, high: Operand) -> Value:
    # float32 rounds the largest int32 up, out of range.
    return _clamped(steps.cast(dtypes.FLOAT64) if call.dtype.itemsize >= 4 else steps, low, high)


@lowers(quantized.dequantize_per_tensor)
def dequantize(call: Call, x: Value, scale: Operand, zero: Operand, *limits: Operand, out_dtype: object) -> Value:
    steps = x.cast(call.dtype) - _number(zero, call.dtype)
    return steps.wide() * _number(scale, dtypes.accumulator(call.dtype))


@lowers(quantized.quantize_per_channel)
def quantize_channels(call: Call, x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int) -> Value:
    dtype = _promoted(x, scales)
    inverses, zeros = (each.cast(dtype).flatten().broadcast(x.shape, [axis]) for each in (1 / scales, zeros))
    return _saturated(call, apply("round", x.cast(dtype) * inverses) + zeros, low, high)


def _scaled(steps: Value, scales: Value, zeros: Value | None) -> Value:
    dtype = _promoted(scales)
    return (steps.cast(dtype) if zeros is None else steps.cast(dtype) - zeros.cast(dtype)) * scales.cast(dtype)


@lowers(quantized.dequantize_per_channel)
def dequantize_channels(
    call: Call, x: Value, scales: Value, zeros: Value | None, axis: int, *limits: int, out_dtype: object
) -> Value:
    zeros = None if zeros is None else zeros.flatten().broadcast(x.shape, [axis])
    return _scaled(x, scales.flatten().broadcast(x.shape, [axis]), zeros)


@lowers(quantized.quantize_per_token)
def quantize_tokens(call: Call, x: Value, scales: Value, zeros: Value, low: int, high: int) -> Value:
    dtype = scales.dtype if x.dtype == scales.dtype else _promoted(x, scales)
    return _saturated(call, apply("round", x.cast(dtype) * (1 / scales).cast(dtype) + zeros.cast(dtype)), low, high)


@lowers(quantized.dequantize_per_token)
def dequantize_tokens(call: Call, x: Value, scales: Value, zeros: Value, *_: object) -> Value:
    return _scaled(x, scales, zeros)


def _grouped(x: Value, size: int) -> Value:
    """With the last dimension cut into groups. One that is shorter than a group is one group."""
    size = min(size, static(x.shape[-1]))
    return x.reshape_dim(-1, x.shape[-1] // size, size)


def _per_group(x: Value, groups: Value) -> Value:
    return x.reshape(()) if x.size == 1 else x.reshape((*groups.shape[:-1], 1))


@lowers(quantized.quantize_per_channel_group)
def quantize_groups(call: Call, x: Value, scales: Value, zeros: Value, low: int, high: int, size: int) -> Value:
    groups = _grouped(x, size)
    steps = quantize_tokens(call, groups, _per_group(scales, groups), _per_group(zeros, groups), low, high)
    return steps.reshape(x.shape)


@lowers(quantized.dequantize_per_channel_group)
def dequantize_groups(
    call: Call, x: Value, scales: Value, zeros: Value | None, low: int, high: int, size: int, output_dtype: object
) -> Value:
    groups = _grouped(x, size)
    zeros = None if zeros is None else _per_group(zeros, groups)
    return _scaled(groups, _per_group(scales, groups), zeros).reshape(x.shape)


@lowers(quantized.convert_element_type)
def convert(call: Call, x: Value) -> Value:
    return x


# ---- Dynamic quantization: the grid is chosen from the data


def _range_with_zero(x: Value, dims: range | list[int]) -> tuple[Value, Value]:
    return x.reduce("min", dims).min(0), x.reduce("max", dims).max(0)


def _divided(x: Value, divisor: float) -> Value:
    return (x.wide() / divisor).cast(x.dtype)


@lowers(quantized.choose_qparams)
def choose_grid(call: Call, x: Value, low: int, high: int, eps: float) -> tuple[Value, Value]:
    least, most = _range_with_zero(x, range(x.ndim))
    scale = _divided(most - least, high - low).wide().max(eps)
    return scale, _clamped(low - apply("round", least.wide() / scale), low, high)


@lowers(quantized.choose_qparams_symmetric)
def choose_symmetric_grid(call: Call, x: Value, low: int, high: int, eps: float) -> tuple[Value, Value]:
    least, most = _range_with_zero(x, range(x.ndim))
    is_unsigned = call.node.args[4] in (torch.uint8, torch.quint8)
    return _divided(most.max(-least), (high - low) / 2).wide().max(eps), as_value(128 * is_unsigned, dtypes.INT64)


@lowers(quantized.choose_qparams_per_token)
def choose_token_grids(call: Call, x: Value) -> tuple[Value, Value]:
    largest = apply("abs", x.wide() if x.dtype == dtypes.FLOAT16 else x).reduce("max", [-1])
    return _divided(largest.max(1e-5), 127), full(largest.shape, 0, dtypes.INT64)


@lowers(quantized.choose_qparams_per_token_asymmetric)
def choose_asymmetric_token_grids(call: Call, x: Value) -> tuple[Value, Value]:
    low, high = -128, 127
    least, most = _range_with_zero(x, [-1])
    scale = _divided(most - least, high - low).max(float(np.finfo(np.float32).eps))
    least, most = least / scale, most / scale
    zero = where((low + least) + (high + most) > 0, low - least, high - most)
    return scale, apply("round", _clamped(zero, low, high))
