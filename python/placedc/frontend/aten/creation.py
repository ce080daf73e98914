"""Ops that make a tensor from numbers."""

import numpy as np

from placedc import dtypes
from placedc.frontend.aten.table import Call, aten, lowers, prims
from placedc.frontend.value import Operand, Value, as_value, full, iota, where
from placedc.sizes import Size, maximum


@lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, takes_numbers=True)
def filled(call: Call, *arguments: Operand) -> Value:
    return full(call.shape, arguments[-1], call.dtype)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@lowers(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided)
def zeros(call: Call, *_: object) -> Value:
    return full(call.shape, 0, call.dtype)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(call: Call, *_: object) -> Value:
    return full(call.shape, 1, call.dtype)


@lowers(aten.arange.start, aten.arange.start_step, takes_numbers=True)
def arange(call: Call, start: Operand, end: object, step: Operand = 1) -> Value:
    whole = not dtypes.is_float(call.dtype) or (isinstance(start, int) and isinstance(step, int))
    steps = iota(call.shape[0]).cast(dtypes.INT64 if whole else dtypes.FLOAT64)
    if step != 1:
        steps *= as_value(step, steps.dtype)
    return steps if start == 0 else steps + as_value(start, steps.dtype)


@lowers(aten.linspace.default)
def linspace(call: Call, start: float, end: float, steps: Size) -> Value:
    """As PyTorch's kernel does it: from the nearer end, with a rounded step and a fused multiply-add."""
    number = dtypes.accumulator(call.dtype).type if dtypes.is_float(call.dtype) else float
    start, end = (number(call.dtype.type(x)) for x in (start, end))
    is_early = iota(steps) < maximum(steps // 2, 1)
    distance = where(is_early, iota(steps), iota(steps) - (steps - 1)).cast(dtypes.FLOAT64)
    origin = where(is_early, float(start), as_value(float(end), dtypes.FLOAT64))
    dtype = np.dtype(number)
    step = (as_value(float(end - start), dtype) / maximum(steps - 1, 1)).cast(dtypes.FLOAT64)
    # In two parts, neither product is rounded.
    high = (step.bitcast(dtypes.INT64) & -(2**29)).bitcast(dtypes.FLOAT64)
    return origin + distance * high + distance * (step - high)


@lowers(aten.arange.default, takes_numbers=True)
def count(call: Call, end: object) -> Value:
    return iota(call.shape[0])


@lowers(prims.iota)
def progression(call: Call, length: int, start: int, step: int) -> Value:
    return arange(call, start, None, step)
