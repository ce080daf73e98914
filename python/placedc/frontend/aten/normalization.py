"""Softmax and the norms, as reductions and broadcasts, so that they split along any dimension.

What is the same for a whole row is computed once for the row, and broadcast last.
"""

from collections.abc import Sequence

import numpy as np

from placedc.frontend.aten.reductions import mean_square, moments
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.value import Value, apply, full


def _shifted(x: Value, dim: int) -> Value:
    return x - x.reduce("max", [dim]).spread(x, [dim])


def softmax_of(x: Value, dim: int) -> Value:
    powers = apply("exp", _shifted(x, dim))
    return powers * (1 / powers.reduce("sum", [dim])).spread(x, [dim])


@lowers(aten._softmax)
def softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    return softmax_of(x.wide(), dim)


@lowers(aten._log_softmax)
def log_softmax(call: Call, x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = _shifted(x.wide(), dim)
    return shifted - apply("log", apply("exp", shifted).reduce("sum", [dim])).spread(x, [dim])


def _inverse_deviation(variance: Value, eps: float) -> Value:
    return 1 / apply("sqrt", variance + eps)


def _standardized(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """With mean 0 and variance 1 along `dims`; then the mean and the inverse deviation that it had."""
    mean, deviations, variance = moments(x.wide(), dims)
    scale = _inverse_deviation(variance, eps)
    return deviations * scale.spread(x, dims), mean, scale


def _affine(x: Value, weight: Value | None, bias: Value | None, dims: Sequence[int]) -> Value:
    if weight is not None:
        x *= weight.cast(x.dtype).broadcast(x.shape, dims)
    return x if bias is None else x + bias.cast(x.dtype).broadcast(x.shape, dims)


@lowers(aten.native_layer_norm)
def layer_norm(
    call: Call, x: Value, shape: list[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    dims = range(x.ndim - len(shape), x.ndim)
    result, mean, scale = _standardized(x, dims, eps)
    return _affine(result, weight, bias, dims), mean, scale


@lowers(aten.rms_norm)
def rms_norm(call: Call, x: Value, shape: list[int], weight: Value | None, eps: float | None) -> Value:
    x, dims = x.wide(), range(x.ndim - len(shape), x.ndim)
    scale = _inverse_deviation(mean_square(x, dims), float(np.finfo(x.dtype).eps) if eps is None else eps)
    return _affine(x * scale.spread(x, dims), weight, None, dims)


@lowers(aten.native_group_norm)
def group_norm(
    call: Call, x: Value, weight: Value | None, bias: Value | None, n: int, c: int, area: int, groups: int, eps: float
) -> tuple[Value, Value, Value]:
    grouped = x.reshape_dim(1, groups, c // groups)
    result, mean, scale = _standardized(grouped, range(2, grouped.ndim), eps)
    return _affine(result.reshape(x.shape), weight, bias, [1]), mean, scale


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm(
    call: Call, x: Value, weight: Value | None, bias: Value | None, mean: Value, var: Value, momentum: float, eps: float
) -> list[Value]:
    # The scale and the shift depend on weights alone, so they fold.
    x = x.wide()
    scale = _affine(_inverse_deviation(var.cast(x.dtype), eps), weight, None, [0])
    shift = _affine(-mean.cast(x.dtype) * scale, None, bias, [0])
    return [_affine(x, scale, shift, [1]), *(full(shape, 0, dtype) for shape, dtype in call.types[1:])]
