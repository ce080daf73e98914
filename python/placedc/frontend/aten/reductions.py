"""Reductions and running reductions."""

import math
from collections.abc import Sequence

from placedc import dtypes
from placedc.frontend.aten.pointwise import power
from placedc.frontend.aten.table import Call, aten, lowers, prims
from placedc.frontend.conditions import require
from placedc.frontend.value import Value, apply, as_value, full, iota, positions, where
from placedc.ir import build
from placedc.sizes import is_static, upper

Dims = int | list[int] | None


def _reduced(x: Value, dims: Dims) -> list[int]:
    """To most reductions, an empty list means every dimension."""
    return x.dims(None if dims == [] else dims)


def _average(x: Value, dims: Sequence[int], correction: float = 0) -> Value:
    count = x.count(dims)
    divisor = max(count - correction, 0) if isinstance(count, int) else (as_value(count, x.dtype) - correction).max(0)
    return x.reduce("sum", dims) / divisor


def mean_of(x: Value, dims: Sequence[int]) -> Value:
    """The mean of a constant is that constant. A norm would blow the least error up to the size of its result."""
    mean = _average(x.cast(dtypes.FLOAT64), dims)
    if x.dtype != dtypes.FLOAT64:
        return mean.cast(x.dtype)
    # With no wider type to add in, a second pass finds the error of the first.
    error = _average(x - mean.spread(x, dims), dims)
    return where(apply("abs", error) < math.inf, mean + error, mean)


def mean_square(x: Value, dims: Sequence[int], correction: float = 0) -> Value:
    return _average(x * x, dims, correction)


def moments(x: Value, dims: Sequence[int], correction: float = 0) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the variance."""
    mean = mean_of(x, dims)
    deviations = x - mean.spread(x, dims)
    return mean, deviations, mean_square(deviations, dims, correction)


def _require_elements(x: Value, dims: Sequence[int]) -> None:
    """Tracing has checked the sizes that are constant."""
    for size in (x.shape[dim] for dim in dims if not is_static(x.shape[dim])):
        require(size - 1, ">=", "there is no largest or smallest of no elements")


def _reduction(combiner: str, *ops: object) -> None:
    @lowers(*ops)
    def reduce(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        x = x.cast(call.dtype)
        if combiner in ("max", "min"):
            _require_elements(x, _reduced(x, dims))
        return (x.wide() if combiner in ("sum", "prod") else x).reduce(combiner, _reduced(x, dims))


def _quantifier(combiner: str, *ops: object) -> None:
    lowers(*ops)(lambda call, x, dims=None, keepdim=False: x.cast(dtypes.BOOL).reduce(combiner, x.dims(dims)))


def first_extreme(combiner: str, x: Value, dims: Sequence[int], places: Value) -> tuple[Value, Value]:
    """The max or min, which is NaN if any element is, and the lowest of `places` at which it stands."""
    extreme = x.reduce(combiner, dims)
    found = x.eq(extreme.spread(x, dims))
    if x.is_float:
        found |= x.is_nan()
    return extreme, where(found, places, dtypes.identity("min", dtypes.INT64)).reduce("min", dims)


def _extreme(combiner: str, with_indices: object, indices_only: object) -> None:
    @lowers(with_indices)
    def extreme(call: Call, x: Value, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
        x = x.flatten() if dim is None else x.at_least_1d()
        _require_elements(x, [dim or 0])
        return first_extreme(combiner, x, [dim or 0], positions(x.shape, dim or 0))

    lowers(indices_only)(lambda *arguments: extreme(*arguments)[1])


def _scan(combiner: str, x: Value, dim: int) -> Value:
    return x.at_least_1d().move(dim, -1).scan(combiner).move(-1, dim)


def _running(combiner: str, op: object) -> None:
    lowers(op)(lambda call, x, dim: _scan(combiner, x.cast(call.dtype).wide(), dim))


def _running_extreme(combiner: str, op: object) -> None:
    @lowers(op)
    def running(call: Call, x: Value, dim: int) -> tuple[Value, Value]:
        x = x.at_least_1d()
        extremes = _scan(combiner, x, dim)
        return extremes, _scan("max", where(x.eq(extremes) | x.is_nan(), positions(x.shape, dim), 0), dim)


_reduction("sum", aten.sum, prims.sum)
_reduction("prod", aten.prod)
_reduction("max", aten.amax, aten.max.default)
_reduction("min", aten.amin, aten.min.default)
_quantifier("max", aten.any)
_quantifier("min", aten.all)
_extreme("max", aten.max.dim, aten.argmax)
_extreme("min", aten.min.dim, aten.argmin)
_running("sum", aten.cumsum)
_running("prod", aten.cumprod)
_running_extreme("max", aten.cummax)
_running_extreme("min", aten.cummin)


@lowers(aten.mean)
def mean(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return mean_of(x.cast(dtypes.accumulator(call.dtype)), _reduced(x, dims))


@lowers(aten.var_mean.correction)
def var_mean(call: Call, x: Value, dims: Dims, correction: float | None, keepdim: bool = False) -> tuple[Value, Value]:
    mean, _, variance = moments(x.wide(), _reduced(x, dims), 1 if correction is None else correction)
    return variance, mean


@lowers(aten.var.correction, prims.var)
def var(call: Call, x: Value, dims: Dims, correction: float | None, keepdim: bool = False) -> Value:
    return var_mean(call, x, dims, correction)[0]


@lowers(aten.logcumsumexp)
def logcumsumexp(call: Call, x: Value, dim: int) -> Value:
    # No one shift keeps every prefix in range, so the prefixes are doubled by logaddexp.
    x, reach = x.wide().at_least_1d(), 1
    while reach < upper(x.shape[dim]):
        earlier = x.pad(dim, reach, -reach, -math.inf)
        high, low = x.max(earlier), x.min(earlier)
        x = where(apply("abs", high).eq(math.inf), high, high + apply("log1p", apply("exp", low - high)))
        reach *= 2
    return x


def norm_of(x: Value, order: float) -> Value:
    """Along the last dimension."""
    magnitudes = apply("abs", x.wide())
    if order == math.inf:
        return magnitudes.reduce("max", [-1]).max(0)
    if order == 0:
        return magnitudes.ne(0).cast(magnitudes.dtype).reduce("sum", [-1])
    return power(power(magnitudes, order).reduce("sum", [-1]), 1 / order)


@lowers(aten._cdist_forward)
def cdist(call: Call, a: Value, b: Value, order: float, mode: int | None) -> Value:
    return norm_of(a.wide().reshape_dim(-1, 1, a.shape[-1]) - b.wide().reshape_dim(-2, 1, b.shape[-2]), order)


@lowers(aten._pdist_forward)
def pdist(call: Call, x: Value, order: float) -> Value:
    rows, (pairs,) = x.shape[0], call.shape
    row, column = positions((rows, rows), 0), positions((rows, rows), 1)
    # The pairs above the diagonal, in row-major order.
    place = where(row < column, row * (-row + (2 * rows - 3)) / 2 + column - 1, -1)
    first, second = (iota(pairs).scatter("set", [place], index) for index in (row, column))
    return norm_of(x.gather(first) - x.gather(second), order)


@lowers(aten.histc)
def histc(call: Call, x: Value, bins: int, low: float, high: float) -> Value:
    x, dims = x if x.is_float else x.cast(dtypes.FLOAT64), range(x.ndim)
    first, last = as_value(low, x.dtype), as_value(high, x.dtype)
    if low == high and x.size:
        first, last = x.reduce("min", dims), x.reduce("max", dims)
    call.check(Value(build.is_finite((last - first).ir)) & (first <= last), "the range of histc must be finite")
    first, last = where(first.eq(last), first - 1, first), where(first.eq(last), last + 1, last)
    places = ((x - first) * bins / (last - first)).cast(dtypes.INT64).min(bins - 1)
    return full([bins], 0, dtypes.INT64).scatter("sum", [where((x >= first) & (x <= last), places, -1)], 1)
